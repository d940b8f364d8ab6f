//! Operators that several tests install on one control plane.

use kube::CustomResource;
use lapstrake::testkit::Sandbox;

use crate::support::*;

/// A kind that no other test has, so that an operator which is not confined disturbs none.
#[derive(
    CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
)]
#[kube(
    group = "sandboxes.example.com",
    version = "v1",
    kind = "Plot",
    namespaced
)]
struct PlotSpec {}

/// Builds an operator that writes its own namespace into a ConfigMap for each Plot.
fn operator(client: Client) -> Result<Operator> {
    let home = client.default_namespace().to_owned();
    let mut flow = WorkflowLayer::<Plot>::new();
    flow.apply("sign", (), move |_, ()| config_map("sign", &home));
    let pipeline =
        Controller::<Plot>::new("plots", client).build(filtered().layer(flow), no_handler)?;
    Ok(pipeline.into_operator().crd(Plot::crd()))
}

#[tokio::test]
async fn an_installed_operator_keeps_to_its_sandbox() {
    let ours = Sandbox::new().await.unwrap();
    let theirs = Sandbox::new().await.unwrap();
    // Replacing the settings must not undo the confinement.
    let operator = ours.install(operator).await.unwrap().settings(flags(""));
    for sandbox in [&theirs, &ours] {
        sandbox
            .apply(&json!(Plot::new("a", PlotSpec {})))
            .await
            .unwrap();
    }
    let running = Running::new(operator);
    let is_ours = |sign: &ConfigMap| value_of(sign) == ours.namespace();
    ours.wait_for("sign", is_ours).await.unwrap();
    ours.assert_settled(&running.operator).await.unwrap();

    let mut strays = ours.traffic().requests();
    strays.retain(|request| request.namespace == theirs.namespace());
    assert!(strays.is_empty(), "{strays:?}");
}
