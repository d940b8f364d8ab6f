//! The operator: a workflow, a handler for the status, one layer of its own, and the stack.

use k8s_openapi::api::apps::v1::Deployment;
use lapstrake::{
    Kind,
    layers::workflow::{Node, ready::rolled_out},
    prelude::*,
};

use crate::{
    journal::Journal,
    page::{WebPage, WebPageStatus},
};

pub(crate) const FINALIZER: &str = "example.com/webpage";
pub(crate) const IMAGE: &str = "nginx:1.29";
pub(crate) const PAUSED: &str = "example.com/paused";

pub(crate) fn workflow(image: &'static str) -> (WorkflowLayer<WebPage>, Node<Deployment>) {
    let mut flow = WorkflowLayer::<WebPage>::new();
    let html = flow.apply("html", (), |page, ()| page.config_map()).node();
    let server =
        flow.apply("server", html, move |page, html| page.deployment(&html, image)).ready_when(rolled_out).node();
    // The page leaves the network before it goes. The garbage collector removes the rest afterwards.
    let service = flow.apply("service", (), |page, ()| page.service()).delete_in_order().node();
    flow.apply("monitor", (server, service), |page, (_, service)| page.monitor(&service))
        .of_kind(&Kind::new("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors"))
        .recheck(|missing| Duration::from_secs(if missing.as_secs() < 60 { 1 } else { 60 }));
    (flow, server)
}

async fn show_status(page: Arc<WebPage>, cx: Context, server: Node<Deployment>) -> Result<Action> {
    let ready_replicas = cx.report()?.get(server).and_then(|server| server.status.as_ref()?.ready_replicas);
    let was_served = page.status.as_ref().is_some_and(|status| status.ready_replicas > Some(0));
    if ready_replicas > Some(0) && !was_served {
        cx.event(EventType::Normal, "Serving", format!("the page is at {}", page.url()));
    }
    cx.set_status(WebPageStatus { url: Some(page.url()), ready_replicas, ..WebPageStatus::default() })?;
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
pub(crate) fn build(
    client: Client,
    image: &'static str,
    journal: Option<Journal>,
) -> Result<Operator, lapstrake::Error> {
    let (flow, server) = workflow(image);
    let stack = ServiceBuilder::new()
        .option_layer(journal.map(|journal| from_fn(move |req, next| journal.clone().record(req, next))))
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(EventsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RateLimitLayer::new(10, Duration::from_secs(1)))
        .layer(RetryLayer::new())
        .layer(StatusLayer::new().ready_condition())
        .timeout(Duration::from_secs(30))
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(from_fn(pause))
        .layer(flow);
    let controller = Controller::<WebPage>::new("webpage", client);
    Ok(controller.build(stack, move |page, cx| show_status(page, cx, server))?.into_operator().crd(WebPage::crd()))
}
