//! The identity of a cluster. The methods that send requests to it are in `api/cluster.rs`.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
};

use http::{HeaderValue, header::USER_AGENT};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Kind;
use crate::{error::Error, util::Limiter};

/// An operator's name is cut to this many characters in `User-Agent`.
const MAX_AGENT_NAME: usize = 64;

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
    shared: Shared,
    /// Whether the requests are those of leader election, which never wait for others.
    is_urgent: bool,
    identified_client: OnceLock<Client>,
}

/// What the handles of one operator to one cluster have in common.
#[derive(Clone)]
struct Shared {
    user_agent: Option<HeaderValue>,
    limiter: Arc<Limiter>,
    /// The hashes of the API server's warnings that have been logged.
    logged_warnings: Arc<Mutex<HashSet<u64>>>,
}

impl Shared {
    fn new(cluster: String, user_agent: Option<HeaderValue>) -> Self {
        let report = move |limit| report_limit(&cluster, limit);
        Self {
            user_agent,
            limiter: Limiter::new(report),
            logged_warnings: Arc::default(),
        }
    }
}

/// Sets the gauge of how many requests may be in flight to `cluster`.
fn report_limit(cluster: &str, limit: Option<usize>) {
    let gauge = metrics::gauge!("lapstrake_api_concurrency_limit", "cluster" => cluster.to_owned());
    gauge.set(limit.unwrap_or(0) as f64);
}

/// Returns the `User-Agent` of the operator called `operator`. The name may be any text, so whatever
/// could not be part of a product's name in that header becomes a hyphen.
fn user_agent(operator: &str) -> Option<HeaderValue> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_');
    let name = operator.chars().take(MAX_AGENT_NAME);
    let name: String = name.map(|c| if is_allowed(c) { c } else { '-' }).collect();
    let agent = format!("{name} lapstrake/{}", env!("CARGO_PKG_VERSION"));
    agent.trim_start().parse().ok()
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
        let name = name.into();
        let shared = Shared::new(name.clone(), None);
        Self::from_parts(name, client, shared, false)
    }

    fn from_parts(name: String, client: Client, shared: Shared, is_urgent: bool) -> Self {
        Self(Arc::new(Inner {
            name,
            client,
            discovered: Mutex::default(),
            last_unauthorized: Mutex::default(),
            shared,
            is_urgent,
            identified_client: OnceLock::new(),
        }))
    }

    /// Creates the handle to the own cluster of the operator called `operator`.
    pub(crate) fn of_operator(operator: &str, client: Client) -> Self {
        report_limit("", None);
        let shared = Shared::new(String::new(), user_agent(operator));
        Self::from_parts(String::new(), client, shared, false)
    }

    /// Returns the handle through which one controller reaches this cluster, with its own `client`.
    pub(crate) fn for_controller(&self, client: Client) -> Self {
        Self::from_parts(String::new(), client, self.0.shared.clone(), false)
    }

    /// Returns the handle through which leader election reaches this cluster with `client`.
    pub(crate) fn for_election(&self, client: Client) -> Self {
        Self::from_parts(String::new(), client, self.0.shared.clone(), true)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    /// Gives `headers` the operator's `User-Agent`, if this is the handle of an operator.
    pub(crate) fn identify(&self, headers: &mut http::HeaderMap) {
        if let Some(agent) = &self.0.shared.user_agent {
            headers.insert(USER_AGENT, agent.clone());
        }
    }

    /// Returns a client that sends the operator's `User-Agent`, for use with kube's `Api`.
    pub(crate) fn identified_client(&self) -> &Client {
        self.0.identified_client.get_or_init(|| {
            let client = self.0.client.clone();
            let mut headers = http::HeaderMap::new();
            self.identify(&mut headers);
            let send = move |mut request: http::Request<Body>| {
                request.headers_mut().extend(headers.clone());
                let client = client.clone();
                async move { client.send(request).await }
            };
            Client::new(tower::service_fn(send), self.0.client.default_namespace())
        })
    }

    /// Returns the limit on requests in flight, which all of an operator's controllers share.
    pub(crate) fn limiter(&self) -> &Arc<Limiter> {
        &self.0.shared.limiter
    }

    /// Returns `true` if requests through this handle go ahead of all others.
    pub(crate) fn is_urgent(&self) -> bool {
        self.0.is_urgent
    }

    pub(crate) fn logged_warnings(&self) -> &Mutex<HashSet<u64>> {
        &self.0.shared.logged_warnings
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_of_an_operator_makes_a_valid_user_agent() {
        let library = concat!("lapstrake/", env!("CARGO_PKG_VERSION"));
        assert_eq!(user_agent("").unwrap(), library);
        assert_eq!(
            user_agent("a/b ü\r\n").unwrap(),
            format!("a-b---- {library}")
        );
    }
}
