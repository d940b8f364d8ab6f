//! The operator of the benchmark: the standard stack, with no tuning. It prints a line per call of its own code.

mod site;

use clap::Parser;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use lapstrake::prelude::*;
use site::{MANAGER, Site, SiteStatus};
use tracing_subscriber::EnvFilter;

async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
    println!("reconcile");
    cx.apply_owned(site.config_map()?).await?;
    cx.apply_owned(site.deployment()?).await?;
    cx.apply_owned(site.service()?).await?;
    let status = SiteStatus { observed_generation: site.metadata.generation, config_map: Some(site.name_any()) };
    cx.apply_status(&site, status).await?;
    Ok(Action::Done)
}

async fn cleanup(_: Arc<Site>, _: Context) -> Result<Action> {
    println!("reconcile");
    Ok(Action::Done)
}

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    settings: lapstrake::Settings,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { settings } = Args::parse();
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(60))
        .layer(FinalizerLayer::new("bench.example.com/cleanup").cleanup(cleanup));
    let controller = Controller::<Site>::new(MANAGER, lapstrake::client().await?);
    let pipeline = controller.owns::<ConfigMap>().owns::<Deployment>().owns::<Service>().build(stack, reconcile)?;
    Ok(pipeline.into_operator().settings(settings).run().await?)
}
