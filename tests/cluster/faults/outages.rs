//! Faults of the real servers and of the network, met by an operator with default settings. Each gives how long the
//! recovery took, which the tests leave aside and the benchmark `recovery` reports.

use std::time::Instant;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use lapstrake::{
    prelude::*,
    testkit::{ControlPlane, Sandbox, eventually},
};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::relay::Relay;

/// An operator that copies each ConfigMap into a Secret.
struct Rig {
    plane: ControlPlane,
    sandbox: Sandbox,
    relay: Relay,
    operator: Operator,
    _running: AbortOnDropHandle<Result<(), lapstrake::Error>>,
}

impl Rig {
    async fn new() -> Self {
        let plane = ControlPlane::start(&[]).await.unwrap();
        let (sandbox, mut config) = (
            Sandbox::on(&plane).await.unwrap(),
            plane.config().await.unwrap(),
        );
        let relay = Relay::to(&config).await;
        config.cluster_url = relay.url.parse().unwrap();
        let client = sandbox
            .traffic()
            .wrap(lapstrake::client_for(config).unwrap());
        let stack = ServiceBuilder::new()
            .layer(ReadAfterWriteLayer::new())
            .layer(OwnEventsLayer::new())
            .layer(RetryLayer::new());
        let controller = Controller::<ConfigMap>::new("copy", client)
            .namespaces([sandbox.namespace()])
            .owns::<Secret>();
        let copy = async |source: Arc<ConfigMap>, cx: Context| {
            cx.apply_owned(Secret {
                string_data: source.data.clone(),
                ..Default::default()
            })
            .await
            .map(|_| Action::Done)
        };
        let operator = controller.build(stack, copy).unwrap().into_operator();
        let running =
            AbortOnDropHandle::new(tokio::spawn(operator.run_until(std::future::pending())));
        let rig = Self {
            plane,
            sandbox,
            relay,
            operator,
            _running: running,
        };
        rig.serve("a", "first").await;
        rig
    }

    async fn edit(&self, name: &str, value: &str) {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"value": value}});
        eventually("an edit to land", || self.sandbox.apply(&object))
            .await
            .unwrap();
    }

    async fn until_served(&self, name: &str, value: &str) {
        let has_it = |copy: &Secret| {
            copy.data
                .as_ref()
                .is_some_and(|data| data["value"].0 == value.as_bytes())
        };
        self.sandbox.wait_for(name, has_it).await.unwrap();
    }

    async fn serve(&self, name: &str, value: &str) {
        self.edit(name, value).await;
        self.until_served(name, value).await;
    }

    async fn until_ready_is(&self, ready: bool) {
        let check = || async {
            Some(self.operator.health())
                .filter(|health| health.is_ready() != ready)
                .map_or(Ok(()), Err)
        };
        eventually("readiness to change", check).await.unwrap();
    }
}

/// From the server's return until both a new edit is served, and one whose pass had been failing all along.
pub(crate) async fn outage(length: Duration) -> Duration {
    let rig = Rig::new().await;
    let held = rig
        .sandbox
        .traffic()
        .hold_requests(|request| request.is_write());
    rig.edit("pending", "first").await;
    held.reached().await.unwrap();
    rig.plane.kill_api_server().await.unwrap();
    held.release();
    rig.until_ready_is(false).await;
    tokio::time::sleep(length).await;
    rig.plane.resume().await.unwrap();
    let back = Instant::now();
    rig.serve("a", "second").await;
    rig.until_served("pending", "first").await;
    let took = back.elapsed();
    rig.until_ready_is(true).await;
    took
}

/// From the start of the silence until an edit is served.
pub(crate) async fn silence(under_a_write: bool) -> Duration {
    let rig = Rig::new().await;
    let held = rig
        .sandbox
        .traffic()
        .hold_requests(move |request| under_a_write && request.is_write());
    if under_a_write {
        rig.edit("a", "second").await;
        held.reached().await.unwrap();
    }
    rig.relay.silence();
    let began = Instant::now();
    held.release();
    rig.serve("a", "second").await;
    began.elapsed()
}

/// From the servers' return until an edit is served. With `overtaken`, versions are past the operator's by then.
pub(crate) async fn restore(overtaken: bool) -> Duration {
    let rig = Rig::new().await;
    // The backup has an edit that is not served yet.
    rig.relay.cut(true);
    rig.edit("undone", "first").await;
    rig.plane.back_up().await.unwrap();
    rig.relay.cut(false);
    rig.until_served("undone", "first").await;
    for round in 0..20 {
        rig.serve("a", &round.to_string()).await;
    }
    // So that a write is still in the overlay.
    let held = rig
        .sandbox
        .traffic()
        .hold_events(|watch| watch.resource == "secrets");
    rig.serve("a", "last").await;

    rig.relay.cut(overtaken);
    held.release();
    rig.plane.restore().await.unwrap();
    if overtaken {
        for round in 0..100 {
            rig.edit("other", &round.to_string()).await;
        }
        rig.relay.cut(false);
    }
    let back = Instant::now();
    rig.serve("a", "last").await;
    rig.until_served("undone", "first").await;
    let took = back.elapsed();
    rig.until_ready_is(true).await;
    took
}
