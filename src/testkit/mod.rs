//! Tests operators against a real etcd and kube-apiserver, on loopback.
//!
//! ```no_run
//! use lapstrake::{k8s_openapi::api::core::v1::{ConfigMap, Secret}, prelude::*, testkit::Sandbox};
//!
//! async fn reconcile(_: Arc<ConfigMap>, cx: Context) -> Result<Action> {
//!     cx.apply_owned(Secret::default()).await?;
//!     Ok(Action::Done)
//! }
//!
//! # async fn test() -> Result<()> {
//! let sandbox = Sandbox::new().await?;
//! let controller = Controller::<ConfigMap>::new("mirror", sandbox.client()).namespaces([sandbox.namespace()]);
//! tokio::spawn(controller.build(ServiceBuilder::new(), reconcile)?.into_operator().run_until(std::future::pending()));
//!
//! sandbox.apply_yaml("{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}").await?;
//! sandbox.wait_for("settings", |secret: &Secret| secret.owner_references().len() == 1).await?;
//! # Ok(()) }
//! ```
//!
//! | Type | Gives |
//! |---|---|
//! | [`Sandbox`] | A namespace of the test's own, and ways to set things up and wait for them |
//! | [`Traffic`] | A record of the operator's requests, and ways to hold, fail or silence them |
//! | [`ControlPlane`] | The servers. One serves a whole test binary |
//! | [`Trial`] | One pass over made-up objects, with no server |
//!
//! The kit runs on Linux and macOS. It never reads your kubeconfig, and leaves no process behind, even when killed.

mod binaries;
mod control_plane;
mod exchange;
mod process;
mod ready;
mod release;
mod sandbox;
mod settle;
mod stand_in;
mod traffic;
mod trial;

use std::{fmt, time::Duration};

use tokio::time::{Instant, sleep};

use crate::error::{Error, ErrorKind};
pub use control_plane::ControlPlane;
pub use exchange::Exchange;
pub use sandbox::Sandbox;
pub use traffic::{Interception, Traffic};
pub use trial::{Trial, Tried};

/// Generous, since a deadline only matters to a test that is failing anyway.
const DEADLINE: Duration = Duration::from_secs(60);

/// Runs `check` until it gives `Ok`. After 60 s it fails, saying `what` it waited for and showing the last `Err`.
pub async fn eventually<T, E: fmt::Debug, F>(
    what: &str,
    check: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
{
    within(DEADLINE, what, check).await
}

async fn within<T, E: fmt::Debug, F>(
    deadline: Duration,
    what: &str,
    mut check: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
{
    let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(state) if began.elapsed() >= deadline => {
                return Err(Error::new(
                    ErrorKind::Testkit,
                    format!("waited {deadline:?} for {what}; last state: {state:?}"),
                ));
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

/// Words a failure of the kit's own plumbing.
fn failed<E: Into<tower::BoxError>>(doing: impl fmt::Display) -> impl FnOnce(E) -> Error {
    move |error| {
        Error::new(
            ErrorKind::Testkit,
            format!(
                "cannot {doing}: {}",
                crate::error::error_chain(&*error.into())
            ),
        )
    }
}
