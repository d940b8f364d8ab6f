//! The operator of `examples/site`, with `ignore_unread_status` on its workflow.

#[path = "../../../examples/site/site.rs"]
mod site;

use lapstrake::{Pipeline, prelude::*};
use site::{Site, SiteStatus};

async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
    println!("reconcile");
    if cx.phase() == Phase::Live {
        let status = SiteStatus {
            observed_generation: site.metadata.generation,
            config_map: Some(site.name_any()),
        };
        cx.apply_status(&site, status).await?;
    }
    Ok(Action::Done)
}

pub(crate) fn pipeline(client: Client) -> Result<Pipeline> {
    let mut flow = WorkflowLayer::<Site>::new().ignore_unread_status();
    flow.apply("html", (), |site, ()| site.config_map());
    flow.apply("server", (), |site, ()| site.deployment());
    flow.apply("service", (), |site, ()| site.service());
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(MetricsLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(60))
        .layer(FinalizerLayer::new("bench.example.com/cleanup").cleanup(reconcile))
        .layer(flow);
    let controller = Controller::<Site>::new("site-operator", client);
    Ok(controller.build(stack, reconcile)?)
}
