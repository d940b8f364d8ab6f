//! A whole operator: each `Hello` gets a ConfigMap with a greeting.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::CustomResource;
use lapstrake::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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

fn operator(client: Client) -> Result<Operator> {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .timeout(Duration::from_secs(30));
    let controller = Controller::<Hello>::new("hello", client).owns::<ConfigMap>();
    Ok(controller.build(stack, reconcile)?.into_operator().crd(Hello::crd()))
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    // The commands are `run`, `manifests`, `crds` and `check`.
    Cli::parse().execute(operator).await
}
