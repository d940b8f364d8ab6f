//! The fault explorer, on operators with known bugs and on the examples.

mod bugs;
mod examples;
mod field_bugs;
mod options;
mod site;

use lapstrake::{
    PassFuture,
    testkit::{Explorer, Scenario, explore},
};

use crate::support::*;

/// Returns the step that creates the primary `a` with the value `first` and a count of 2.
fn created() -> Scenario {
    let spec = json!({"value": "first", "count": 2});
    let primary = json!({"apiVersion": "test.example.com/v1", "kind": "Foo",
        "metadata": {"name": "a"}, "spec": spec});
    Scenario::new().apply(primary.to_string())
}

fn spec(spec: Value) -> Value {
    json!({"spec": spec})
}

/// Returns a controller that watches ConfigMaps and Secrets in its client's namespace.
fn controller(client: Client) -> Controller<Foo> {
    let namespace = client.default_namespace().to_owned();
    Controller::new("twin", client).namespaces([namespace])
}

/// Builds an operator with the usual layers, whose handler is `reconcile`.
fn operator<F>(
    client: Client,
    reconcile: impl Fn(Arc<Foo>, Context) -> F + Send + Sync + 'static,
) -> Result<Operator>
where
    F: Future<Output = Result<Action>> + Send + 'static,
{
    let controller = controller(client).owns::<ConfigMap>().owns::<Secret>();
    let handler = move |object, cx| -> PassFuture { Box::pin(reconcile(object, cx)) };
    let stack = filtered().layer(RetryLayer::new());
    Ok(controller.build(stack, handler)?.into_operator())
}

/// Explores on the shared control plane, which has the tests' CRDs.
async fn explorer(
    build: impl Fn(Client) -> Result<Operator> + Send + Sync + 'static,
    scenario: Scenario,
) -> Explorer<'static> {
    World::new().await;
    explore(build, scenario).on(ControlPlane::shared().await.unwrap())
}

/// Explores an operator with its bug and mended. The first must fail with a report that has each of
/// `words`, and the second must pass.
async fn twins(explorer: impl AsyncFn(bool) -> Explorer<'static>, words: &[&str]) {
    let report = explorer(false).await.report().await.unwrap();
    let text = report.to_string();
    assert!(!report.failed_plans().is_empty(), "{text}");
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
    explorer(true).await.await.unwrap();
}

fn secret(name: &str, password: &str) -> Secret {
    typed(json!({"metadata": {"name": name}, "stringData": {"password": password}}))
}

fn random_password() -> String {
    format!("{:016x}", fastrand::u64(..))
}
