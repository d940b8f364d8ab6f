//! A test that asks for more than its own sandbox.

use kube::CustomResource;
use lapstrake::testkit::Sandbox;

use crate::support::*;

/// A kind that no other test has, because the operator here reconciles all objects of it.
#[derive(
    CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
)]
#[kube(
    group = "sandboxes.example.com",
    version = "v1",
    kind = "Field",
    namespaced
)]
struct FieldSpec {}

fn operator(client: Client) -> Result<Operator> {
    let mut flow = WorkflowLayer::<Field>::new();
    flow.apply("sign", (), |_, ()| config_map("sign", ""));
    let controller = Controller::<Field>::new("fields", client);
    let pipeline = controller.build(filtered().layer(flow), no_handler)?;
    Ok(pipeline.into_operator().crd(Field::crd()))
}

#[tokio::test]
async fn an_operator_that_is_installed_cluster_wide_serves_other_namespaces() {
    let home = Sandbox::new().await.unwrap();
    let other = Sandbox::new().await.unwrap();
    let _running = Running::new(home.install_cluster_wide(operator).await.unwrap());
    other
        .apply(&json!(Field::new("a", FieldSpec {})))
        .await
        .unwrap();
    other.wait_for("sign", |_: &ConfigMap| true).await.unwrap();
}
