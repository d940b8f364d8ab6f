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

/// A handle to a Kubernetes cluster, with the client that reaches it.
///
/// Use a `Cluster` to watch, read and write objects in a cluster other than the controller's own.
/// Cloning is cheap. A `Cluster` is equal only to its clones, so create one handle for each cluster
/// and share it.
///
/// ```
/// # use lapstrake::{Cluster, Source, k8s_openapi::api::core::v1::ConfigMap, prelude::*};
/// # async fn example(client: Client, cx: Context, settings: ConfigMap) -> Result<()> {
/// let edge = Cluster::new("edge", client);
/// let source = Source::<ConfigMap>::new()
///     .in_cluster(&edge)
///     .by_annotation("example.com/site");
/// cx.apply(settings).in_cluster(&edge).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster(Arc<Inner>);

/// The state that all clones of a [`Cluster`] share.
struct Inner {
    name: String,
    client: Client,
    discovered: Mutex<HashMap<(String, String), Kind>>,
    last_unauthorized: Mutex<Option<Unauthorized>>,
}

/// A 401 Unauthorized response from the API server.
pub(crate) struct Unauthorized {
    pub(crate) received_at: Instant,
    pub(crate) error: Error,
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
    /// Creates a handle to the cluster that `client` reaches. `name` identifies the cluster in
    /// health reports and logs.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        Self(Arc::new(Inner {
            name: name.into(),
            client,
            discovered: Mutex::default(),
            last_unauthorized: Mutex::default(),
        }))
    }

    /// Creates the handle to the own cluster of the operator called `_operator`.
    pub(crate) fn of_operator(_operator: &str, client: Client) -> Self {
        Self::new("", client)
    }

    /// Returns the handle through which one controller reaches this cluster, with its own `client`.
    pub(crate) fn for_controller(&self, client: Client) -> Self {
        Self::new("", client)
    }

    /// Returns the handle through which leader election reaches this cluster with `client`.
    pub(crate) fn for_election(&self, client: Client) -> Self {
        Self::new("", client)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    /// Returns the cache of API discovery results. Its keys are pairs of an `apiVersion` and a
    /// kind's name.
    pub(crate) fn discovered(&self) -> &Mutex<HashMap<(String, String), Kind>> {
        &self.0.discovered
    }

    /// Returns the record of the latest 401 Unauthorized response. A successful response clears the
    /// record.
    pub(crate) fn last_unauthorized(&self) -> &Mutex<Option<Unauthorized>> {
        &self.0.last_unauthorized
    }
}
