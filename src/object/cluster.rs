//! The identity of a cluster. The methods that send requests to it are in `api/cluster.rs`.

use std::{
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Kind;
use crate::error::Error;

/// Another cluster, to watch, read and write through its own client. Cheap to clone; clones are the same cluster.
///
/// ```
/// # use lapstrake::{Cluster, Source, k8s_openapi::api::core::v1::ConfigMap, prelude::*};
/// # async fn example(client: lapstrake::kube::Client, cx: Context, settings: ConfigMap) -> Result<()> {
/// let edge = Cluster::new("edge", client);
/// let source = Source::<ConfigMap>::new().in_cluster(&edge).by_annotation("example.com/site");
/// cx.apply(settings).in_cluster(&edge).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster(Arc<Inner>);

struct Inner {
    name: String,
    client: Client,
    discovered: Mutex<HashMap<(String, String), Kind>>,
    last_unauthorized: Mutex<Option<(Instant, Error)>>,
}

impl PartialEq for Cluster {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Cluster {}

impl Hash for Cluster {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name.hash(state);
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.0.name).finish()
    }
}

impl Cluster {
    /// The cluster that `client` reaches. `name` is for health and logs.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        Self(Arc::new(Inner {
            name: name.into(),
            client,
            discovered: Mutex::default(),
            last_unauthorized: Mutex::default(),
        }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    /// The kinds that discovery has found, by `apiVersion` and name.
    pub(crate) fn discovered(&self) -> &Mutex<HashMap<(String, String), Kind>> {
        &self.0.discovered
    }

    /// The last response and its time, if that response was 401 Unauthorized.
    pub(crate) fn last_unauthorized(&self) -> &Mutex<Option<(Instant, Error)>> {
        &self.0.last_unauthorized
    }
}
