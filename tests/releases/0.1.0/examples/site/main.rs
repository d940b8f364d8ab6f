//! The operator of the benchmark: the standard stack, with no tuning. It prints a line per call of its own code.

mod site;

use lapstrake::{Settings, clap::Parser, prelude::*};
use site::{Site, SiteStatus};

async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
    println!("reconcile");
    if cx.phase() == Phase::Live {
        let status = SiteStatus { observed_generation: site.metadata.generation, config_map: Some(site.name_any()) };
        cx.apply_status(&site, status).await?;
    }
    Ok(Action::Done)
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let _telemetry = lapstrake::telemetry::init()?;

    let mut flow = WorkflowLayer::<Site>::new();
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
    let controller = Controller::<Site>::new("site-operator", lapstrake::client().await?);
    Ok(controller.build(stack, reconcile)?.into_operator().settings(settings).run().await?)
}
