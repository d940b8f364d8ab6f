//! Tests operators against a real etcd and kube-apiserver, which listen on loopback.
//!
//! ```no_run
//! use lapstrake::{
//!     k8s_openapi::api::core::v1::{ConfigMap, Secret},
//!     prelude::*,
//!     testkit::Sandbox,
//! };
//!
//! async fn reconcile(_: Arc<ConfigMap>, cx: Context) -> Result<Action> {
//!     cx.apply_owned(Secret::default()).await?;
//!     Ok(Action::Done)
//! }
//!
//! # async fn test() -> Result<()> {
//! let sandbox = Sandbox::new().await?;
//! let operator = Controller::<ConfigMap>::new("mirror", sandbox.client())
//!     .namespaces([sandbox.namespace()])
//!     .build(ServiceBuilder::new(), reconcile)?
//!     .into_operator();
//! tokio::spawn(operator.run_until(std::future::pending()));
//!
//! let settings = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}";
//! sandbox.apply_yaml(settings).await?;
//! let is_owned = |secret: &Secret| secret.owner_references().len() == 1;
//! sandbox.wait_for("settings", is_owned).await?;
//! # Ok(()) }
//! ```
//!
//! | Type | What it does |
//! |---|---|
//! | [`Sandbox`] | Gives a test its own namespace, and methods to apply and wait for objects |
//! | [`Traffic`] | Records the operator's requests, and can hold them back or make them fail |
//! | [`ControlPlane`] | Runs the servers, which all the tests in a test binary can share |
//! | [`Kubelet`] | Runs and finishes pods as the test says, and binds their claims |
//! | [`Explorer`] | Plays a scenario under crashes, stale caches and other faults; [`explore`] makes one |
//! | [`Trial`] | Runs one reconcile over objects that the test makes up, with no server |
//!
//! The test kit runs on Linux and macOS. It never reads your kubeconfig. The servers stop when the
//! test process ends, even if that process is killed.

mod binaries;
mod control_plane;
mod exchange;
mod explore;
mod interception;
mod kubelet;
mod process;
mod ready;
mod release;
#[cfg(feature = "webhook")]
mod round_trips;
mod samples;
mod sandbox;
mod server_config;
mod settle;
mod stand_in;
mod traffic;
mod trial;
#[cfg(feature = "webhook")]
mod webhooks;
mod workloads;

use std::{fmt, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    error::{Error, ErrorKind, error_chain},
    object::{Key, Kind},
};
pub use control_plane::ControlPlane;
pub use exchange::Exchange;
pub use explore::{ClusterState, Exploration, Explorer, Fault, Scenario, explore};
pub use interception::Interception;
pub use kubelet::{Kubelet, PodFate};
#[cfg(feature = "webhook")]
pub use round_trips::check_round_trips;
pub use sandbox::Sandbox;
pub use traffic::Traffic;
pub use trial::{Trial, Tried};

/// How long the test kit waits for a condition. The limit is generous because it only delays a test
/// that is going to fail anyway, whereas a tight limit would fail good tests on a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// Calls `check` repeatedly until it returns `Ok`, and returns the value in that `Ok`.
///
/// `what` completes the sentence "waited 60s for ..." in the error message.
///
/// # Errors
///
/// Fails with [`ErrorKind::Testkit`] if `check` still returns `Err` after 60 seconds. The message
/// shows the last `Err`.
#[doc(alias = "poll")]
pub async fn eventually<T, E: fmt::Debug, F>(
    what: &str,
    check: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
{
    within(DEADLINE, what, check).await
}

/// Calls `check` repeatedly, with a growing pause, until it returns `Ok` or `deadline` has passed.
/// After the deadline, the error message names `what` and shows the last `Err`.
async fn within<T, E: fmt::Debug, F>(
    deadline: Duration,
    what: &str,
    mut check: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
{
    let began = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(state) if began.elapsed() >= deadline => {
                let message = format!("waited {deadline:?} for {what}; last state: {state:?}");
                return Err(Error::new(ErrorKind::Testkit, message));
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

/// Returns a function for `map_err` that turns any error into an [`ErrorKind::Testkit`] error, with
/// the message "cannot `operation`: " followed by the chain of causes.
fn failed<E: Into<tower::BoxError>>(operation: impl fmt::Display) -> impl FnOnce(E) -> Error {
    move |error| {
        let cause = error_chain(&*error.into());
        Error::new(ErrorKind::Testkit, format!("cannot {operation}: {cause}"))
    }
}

/// Returns the full key of the object of `kind` that a test has named with `key`. The key of a
/// namespaced kind gets `default_namespace` if it has no namespace, and the key of a cluster-scoped
/// kind never has a namespace.
fn resolve_key(kind: &Kind, key: &Key, default_namespace: &str) -> Key {
    let namespace = key.namespace().unwrap_or(default_namespace);
    Key::new(kind.is_namespaced().then_some(namespace), key.name())
}
