//! A whole operator: each `Hello` gets a ConfigMap with a greeting.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{CustomResource, CustomResourceExt};
use lapstrake::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing_subscriber::EnvFilter;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Hello", plural = "hellos", namespaced, status = "HelloStatus")]
struct HelloSpec {
    name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct HelloStatus {
    greeting: String,
}

async fn reconcile(hello: Arc<Hello>, cx: Context) -> Result<Action> {
    let greeting = format!("Hello, {}!", hello.spec.name);
    let data = Some([("greeting".into(), greeting.clone())].into());
    // The name, the namespace and the owner are the primary's.
    cx.apply_owned(ConfigMap { data, ..Default::default() }).await?;
    cx.apply_status(&hello, HelloStatus { greeting }).await?;
    Ok(Action::Done)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // To install the CRD: `hello crd | kubectl apply -f -`
    if std::env::args().nth(1).as_deref() == Some("crd") {
        println!("{}", serde_json::to_string_pretty(&Hello::crd())?);
        return Ok(());
    }
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30));
    let controller = Controller::<Hello>::new("hello", lapstrake::client().await?).owns::<ConfigMap>();
    Ok(controller.build(stack, reconcile)?.run().await?)
}
