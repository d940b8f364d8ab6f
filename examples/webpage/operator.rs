//! The operator: a handler, a cleanup, one layer of its own, and the stack.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use lapstrake::prelude::*;

use crate::{
    journal::Journal,
    page::{WebPage, WebPageStatus},
};

pub(crate) const FINALIZER: &str = "example.com/webpage";
pub(crate) const PAUSED: &str = "example.com/paused";

async fn reconcile(page: Arc<WebPage>, cx: Context) -> Result<Action> {
    cx.apply_owned(page.config_map()).await?;
    let deployment = cx.apply_owned(page.deployment()?).await?.object()?;
    cx.apply_owned(page.service()?).await?;
    let ready_replicas = deployment.status.as_ref().and_then(|status| status.ready_replicas);
    cx.set_status(WebPageStatus { url: Some(page.url()), ready_replicas, ..WebPageStatus::default() })?;
    if ready_replicas.unwrap_or(0) < page.spec.replicas.into() {
        cx.set_condition("Ready", false, "RollingOut", "waiting for the Deployment's pods")?;
    }
    Ok(Action::Done)
}

/// Takes the page off the network before it goes. The garbage collector removes the other children afterwards.
async fn withdraw(_: Arc<WebPage>, cx: Context) -> Result<Action> {
    for service in cx.list::<Service>().owned().await? {
        cx.delete(&service).await?;
    }
    Ok(Action::Done)
}

/// A custom layer, for any kind: leaves a live object alone while it is annotated as paused.
async fn pause<K: Object>(req: Request<K>, next: Next<K>) -> Result<Action> {
    if req.phase() == Phase::Live && req.object().annotations().contains_key(PAUSED) {
        return Ok(Action::Skipped);
    }
    next.run(req).await
}

/// The demo gives a `journal`, to see the passes.
pub(crate) fn build(client: kube::Client, journal: Option<Journal>) -> Result<Operator, lapstrake::Error> {
    let stack = ServiceBuilder::new()
        .option_layer(journal.map(|journal| from_fn(move |req, next| journal.clone().record(req, next))))
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RateLimitLayer::new(10, Duration::from_secs(1)))
        .layer(RetryLayer::new())
        .layer(StatusLayer::new().ready_condition())
        .timeout(Duration::from_secs(30))
        .layer(FinalizerLayer::new(FINALIZER).cleanup(withdraw))
        .layer(from_fn(pause));
    let controller = Controller::<WebPage>::new("webpage", client);
    Ok(controller.owns::<ConfigMap>().owns::<Deployment>().owns::<Service>().build(stack, reconcile)?.into_operator())
}
