//! What the operator keeps for each Site, and what it refuses.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use lapstrake::{
    layers::workflow::ready::rolled_out,
    prelude::*,
    webhook::{Review, Validator, Verdict},
};
use serde_json::{from_value, json};

use crate::api::{Site, SiteStatus};

/// Builds the operator. The commands and the tests all call this, so the manifests match the code.
pub fn operator(client: Client) -> Result<Operator> {
    let mut flow = WorkflowLayer::<Site>::new();
    let page = flow.apply("page", (), page).node();
    flow.apply("server", page, server).ready_when(rolled_out);

    // Each reconcile goes down through these layers in order, and then reaches `reconcile`.
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(StatusLayer::new())
        .timeout(Duration::from_secs(30))
        .layer(flow);

    // The name is the field manager of the operator's writes, so keep it once it has been released.
    let controller = Controller::<Site>::new(env!("CARGO_PKG_NAME"), client).strict();
    Ok(controller
        .build(stack, reconcile)?
        .into_operator()
        .crd(Site::crd())
        .validator(Validator::new("site", validate)))
}

fn page(site: &Site, (): ()) -> serde_json::Result<ConfigMap> {
    from_value(json!({
        "metadata": {"name": site.name_any()},
        "data": {"index.html": site.spec.html},
    }))
}

fn server(site: &Site, page: Arc<ConfigMap>) -> serde_json::Result<Deployment> {
    let labels = json!({"example.com/site": site.name_any()});
    let mounts = json!([{"name": "page", "mountPath": "/usr/share/nginx/html"}]);
    let pod = json!({
        "containers": [{"name": "nginx", "image": "nginx", "volumeMounts": mounts}],
        "volumes": [{"name": "page", "configMap": {"name": page.name_any()}}],
    });
    from_value(json!({
        "metadata": {"name": site.name_any()},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }))
}

/// Sets this function's part of the status. `StatusLayer` sends the whole of it in one write.
async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
    cx.set_status(SiteStatus {
        bytes: Some(site.spec.html.len().try_into()?),
        ..Default::default()
    })?;
    Ok(Action::Done)
}

/// Refuses a Site that could never be served, since its name goes into a label.
async fn validate(review: Review<Site>) -> Result<Verdict> {
    let is_too_long = review.object().name_any().len() > 63;
    let rule = "must be no more than 63 characters";
    Ok(Verdict::allow().deny_if(is_too_long, "metadata.name", rule))
}
