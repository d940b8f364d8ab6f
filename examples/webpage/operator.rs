//! Builds the WebPage operator from a workflow, a handler that sets the status, and a custom layer.

use k8s_openapi::api::apps::v1::Deployment;
use lapstrake::{
    Kind,
    layers::workflow::{Node, ready::rolled_out},
    prelude::*,
};

use super::{
    journal::Journal,
    page::{WebPage, WebPageStatus},
};

pub(crate) const FINALIZER: &str = "example.com/webpage";
/// The image of the web server that serves each page.
pub(crate) const IMAGE: &str = "nginx:1.29";
/// The annotation that tells the operator to leave a WebPage alone.
pub(crate) const PAUSED: &str = "example.com/paused";

/// Returns the workflow that keeps the dependents of a WebPage, and the node of the Deployment,
/// with which the handler can look up that Deployment.
///
/// The second argument of each `apply` lists the nodes that must be ready first, and the closure
/// receives their objects.
pub(crate) fn workflow(image: &'static str) -> (WorkflowLayer<WebPage>, Node<Deployment>) {
    let mut flow = WorkflowLayer::<WebPage>::new();
    let html = flow.apply("html", (), |page, ()| page.config_map()).node();
    let server = flow
        .apply("server", html, move |page, html| {
            page.deployment(&html, image)
        })
        .ready_when(rolled_out)
        .node();
    // When a WebPage is deleted, the operator deletes the Service before it removes the finalizer,
    // so that traffic stops first. The garbage collector then removes the remaining dependents.
    let service = flow
        .apply("service", (), |page, ()| page.service())
        .delete_in_order()
        .node();
    // ServiceMonitor has no Rust type here, and the cluster may lack its CRD. With `recheck`, the
    // node is left out until that CRD is installed.
    let monitor_kind = Kind::new(
        "monitoring.coreos.com/v1",
        "ServiceMonitor",
        "servicemonitors",
    );
    flow.apply("monitor", (server, service), |page, (_, service)| {
        page.monitor(&service)
    })
    .of_kind(&monitor_kind)
    .recheck(recheck_delay);
    (flow, server)
}

/// Returns how long to wait before looking again for a CRD that has been missing for `missing_for`.
fn recheck_delay(missing_for: Duration) -> Duration {
    if missing_for < Duration::from_secs(60) {
        Duration::from_secs(1)
    } else {
        Duration::from_secs(60)
    }
}

/// The handler, which runs after the workflow. It sets the status of the WebPage, and publishes an
/// Event when the number of ready replicas rises from zero.
async fn show_status(page: Arc<WebPage>, cx: Context, server: Node<Deployment>) -> Result<Action> {
    let deployment = cx.report()?.get(server);
    let ready_replicas = deployment.and_then(|server| server.status.as_ref()?.ready_replicas);
    let previously_ready = page.status.as_ref().and_then(|old| old.ready_replicas);

    let is_served = ready_replicas.unwrap_or(0) > 0;
    let was_served = previously_ready.unwrap_or(0) > 0;
    if is_served && !was_served {
        let note = format!("the page is at {}", page.url());
        cx.event(EventType::Normal, "Serving", note);
    }
    // `StatusLayer` adds the conditions and `observedGeneration`, and sends one status write.
    cx.set_status(WebPageStatus {
        url: Some(page.url()),
        ready_replicas,
        ..WebPageStatus::default()
    })?;
    Ok(Action::Done)
}

/// A custom layer that works for any kind. It skips the reconcile of an object that has the
/// [`PAUSED`] annotation, unless that object is being deleted.
async fn pause<K: Object>(req: Request<K>, next: Next<K>) -> Result<Action> {
    if req.phase() == Phase::Live && req.object().annotations().contains_key(PAUSED) {
        return Ok(Action::Skipped);
    }
    next.run(req).await
}

/// Builds the operator, whose Deployments run `image`. The demo gives a `journal`, in which each
/// reconcile is then recorded.
pub(crate) fn build(
    client: Client,
    image: &'static str,
    journal: Option<Journal>,
) -> Result<Operator, lapstrake::Error> {
    let (flow, server) = workflow(image);
    let journal_layer =
        journal.map(|journal| from_fn(move |req, next| journal.clone().record(req, next)));
    let stack = ServiceBuilder::new()
        .option_layer(journal_layer)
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
    let controller = Controller::<WebPage>::new("webpage", client)
        .strict()
        .build(stack, move |page, cx| show_status(page, cx, server))?;
    Ok(controller.into_operator().crd(WebPage::crd()))
}
