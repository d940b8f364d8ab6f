//! The operator that the benchmarks measure. It uses the standard stack of layers, with no tuning.
//!
//! It prints a line each time that `reconcile` is called, so that a benchmark can count the calls.

mod site;

use lapstrake::{Settings, clap::Parser, prelude::*};
use site::{Site, SiteStatus};

/// Writes the status of a Site. This function is also the finalizer's cleanup, and has nothing to
/// do when it is called for a Site that is being deleted.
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

pub(crate) fn operator(client: Client) -> Result<Operator> {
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

    let controller = Controller::<Site>::new("site-operator", client)
        .strict()
        .build(stack, reconcile)?;
    Ok(controller.into_operator())
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let _telemetry = lapstrake::telemetry::init()?;
    let client = lapstrake::client().await?;
    operator(client)?.settings(settings).run().await?;
    Ok(())
}
