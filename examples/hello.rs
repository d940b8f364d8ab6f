//! A complete operator, which keeps a ConfigMap with a greeting for each `Hello` object.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::CustomResource;
use lapstrake::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Hello",
    plural = "hellos",
    namespaced,
    status = "HelloStatus"
)]
struct HelloSpec {
    name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct HelloStatus {
    greeting: String,
}

async fn reconcile(hello: Arc<Hello>, cx: Context) -> Result<Action> {
    let greeting = format!("Hello, {}!", hello.spec.name);
    let config_map = ConfigMap {
        data: Some([("greeting".into(), greeting.clone())].into()),
        ..Default::default()
    };
    // The ConfigMap gets the name and namespace of the `Hello`, and an owner reference to it.
    cx.apply_owned(config_map).await?;
    cx.apply_status(&hello, HelloStatus { greeting }).await?;
    Ok(Action::Done)
}

pub(crate) fn operator(client: Client) -> Result<Operator> {
    // Each reconcile goes through these layers from the top down, and then reaches `reconcile`.
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30));
    let controller = Controller::<Hello>::new("hello", client)
        .strict()
        .owns::<ConfigMap>()
        .build(stack, reconcile)?;
    Ok(controller.into_operator().crd(Hello::crd()))
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    // `Cli` gives the program the commands `run`, `manifests`, `crds` and `check`.
    Cli::parse().execute(operator).await
}
