//! An operator that is given several CRDs of one name.

use lapstrake::Install;

use crate::support::*;

/// Returns a CRD with the one version `version`, which is stored, as kube's derive makes it.
fn crd(version: &str) -> Value {
    open_crd("versions.example.com", "Gadget", &[version])
}

fn with_other_schema(mut crd: Value) -> Value {
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = json!({"type": "object"});
    crd
}

fn operator(world: &World, crds: [Value; 2]) -> Operator {
    let [first, second] = crds.map(typed);
    Operator::new("gadgets", world.client())
        .crd(first)
        .crd(second)
}

#[tokio::test]
async fn two_versions_become_one_crd_that_the_server_accepts() {
    let world = World::new().await;
    let mut not_stored = with_other_schema(crd("v1"));
    not_stored["spec"]["versions"][0]["storage"] = json!(false);
    for (crds, expected) in [
        ([crd("v1"), crd("v1")], json!([["v1", true]])),
        (
            [crd("v1"), crd("v1alpha1")],
            json!([["v1", true], ["v1alpha1", false]]),
        ),
        (
            [crd("v1alpha1"), crd("v1")],
            json!([["v1alpha1", false], ["v1", true]]),
        ),
        (
            [not_stored, crd("v1alpha1")],
            json!([["v1", false], ["v1alpha1", true]]),
        ),
    ] {
        let operator = operator(world, crds);
        let printed = documents(&operator.crds().unwrap());
        assert_eq!(printed.len(), 1);
        let versions = printed[0]["spec"]["versions"].as_array().unwrap();
        let summary = |version: &Value| json!([version["name"], version["storage"]]);
        assert_eq!(Value::from_iter(versions.iter().map(summary)), expected);
        world.apply(&printed[0]).await.unwrap();

        let mut manifests = documents(&operator.manifests(&Install::new("image")).unwrap());
        manifests.retain(|object| object["kind"] == "CustomResourceDefinition");
        assert_eq!(manifests, printed);
    }
}

#[tokio::test]
async fn crds_that_cannot_be_merged_are_refused_with_the_cause() {
    let world = World::new().await;
    let mut cluster_scoped = crd("v2");
    cluster_scoped["spec"]["scope"] = json!("Cluster");
    for (other, cause) in [
        (
            with_other_schema(crd("v2")),
            "v1 and v2 have different schemas",
        ),
        (with_other_schema(crd("v1")), "disagree on version v1"),
        (cluster_scoped, "disagree on the scope"),
    ] {
        let operator = operator(world, [crd("v1"), other]);
        for result in [operator.crds(), operator.manifests(&Install::new("image"))] {
            let parts = ["gadgets.versions.example.com", cause];
            assert_says(&result.unwrap_err(), ErrorKind::Config, &parts);
        }
    }
}
