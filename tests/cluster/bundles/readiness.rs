//! The readiness check for any kind, by itself and in a bundle.

use kube::api::{Patch, PatchParams};
use lapstrake::layers::workflow::{Readiness, ready::settled};

use super::*;

#[test]
fn settled_follows_kstatus_without_its_traps() {
    let is = |name: &str, status: &str| json!({"conditions": [{"type": name, "status": status}]});
    let stale =
        json!({"conditions": [{"type": "Stalled", "status": "True", "observedGeneration": 1}]});
    let crashing =
        json!({"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]});
    let rolled_out = json!({"observedGeneration": 2, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1});
    let (custom, crds) = ("example.com/v1", "apiextensions.k8s.io/v1");
    for (api_version, kind, status, expected) in [
        (custom, "Widget", is("Ready", "True"), "ready"),
        (custom, "Widget", is("Ready", "Unknown"), "waiting"),
        (custom, "Widget", is("Available", "False"), "waiting"),
        (custom, "Widget", is("Reconciling", "True"), "waiting"),
        (custom, "Widget", is("Stalled", "True"), "failed"),
        (custom, "Widget", is("Stalled", "False"), "ready"),
        (custom, "Widget", stale, "waiting"),
        (
            custom,
            "Widget",
            json!({"observedGeneration": "1"}),
            "waiting",
        ),
        (custom, "Widget", json!({"observedGeneration": 2}), "ready"),
        (custom, "Widget", json!({}), "waiting"),
        (custom, "Job", json!({"active": 1}), "ready"),
        ("batch/v1", "Job", json!({"active": 1}), "waiting"),
        ("batch/v1", "Job", is("Complete", "True"), "ready"),
        ("batch/v1", "Job", is("Failed", "True"), "failed"),
        ("v1", "Pod", json!({"phase": "Failed"}), "failed"),
        ("v1", "Pod", crashing, "failed"),
        ("v1", "Service", json!({"loadBalancer": {}}), "waiting"),
        (
            "v1",
            "PersistentVolumeClaim",
            json!({"phase": "Pending"}),
            "waiting",
        ),
        ("v1", "ConfigMap", json!(null), "ready"),
        ("apps/v1", "Deployment", json!({}), "waiting"),
        ("apps/v1", "Deployment", rolled_out.clone(), "ready"),
        (
            "apps/v1",
            "ReplicaSet",
            json!({"observedGeneration": 2}),
            "waiting",
        ),
        ("apps/v1", "ReplicaSet", rolled_out, "ready"),
        (crds, "CustomResourceDefinition", json!({}), "waiting"),
        (
            crds,
            "CustomResourceDefinition",
            is("NamesAccepted", "False"),
            "failed",
        ),
        (
            "apiregistration.k8s.io/v1",
            "APIService",
            json!({}),
            "waiting",
        ),
    ] {
        let rest = json!({"metadata": {"generation": 2}, "spec": {"type": "LoadBalancer"}, "status": status});
        let subject: DynamicObject = typed(with(object(api_version, kind, "a"), rest));
        let outcome = match settled(&(), &subject) {
            Readiness::Ready => "ready",
            Readiness::Waiting(_) => "waiting",
            _ => "failed",
        };
        assert_eq!(outcome, expected, "{kind} with {status}");
    }

    let mut map = config_map("a", "");
    assert_eq!(settled(&(), &map), Readiness::Ready);
    map.metadata.deletion_timestamp = typed(json!("2020-01-01T00:00:00Z"));
    assert_eq!(
        settled(&(), &map),
        Readiness::Waiting("it is terminating".into())
    );
}

/// A CRD whose status has conditions.
fn reporting_crd(group: &str) -> Value {
    let mut crd = open_crd(group, "Report", &["v1"]);
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let status =
        json!({"type": "object", "properties": {"conditions": {"type": "array", "items": open}}});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"status": status}});
    crd
}

async fn report(world: &World, condition: &str) {
    let version = kube::core::GroupVersionKind::gvk(&world.group(), "v1", "Report");
    let resource = kube::core::ApiResource::from_gvk(&version);
    let status = json!({"status": {"conditions": [{"type": condition, "status": "True", "message": "why"}]}});
    Api::<DynamicObject>::default_namespaced_with(world.admin(), &resource)
        .patch_status("first", &PatchParams::default(), &Patch::Merge(status))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_bundle_waits_for_a_first_status_only_if_the_schema_promises_one() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let (group, version) = (world.group(), format!("{}/v1", world.group()));
    let ignored = annotated(
        object(&version, "Report", "ignored"),
        "lapstrake.dev/wait",
        "false",
    );
    let objects = [
        reporting_crd(&group),
        open_crd(&group, "Widget", &["v1"]),
        object(&version, "Report", "first"),
        object(&version, "Widget", "silent"),
        ignored,
    ];
    world.render(&objects).await;
    world
        .says("a", "/first: no controller has given it a status)")
        .await;
    report(world, "Stalled").await;
    let message = world.says("a", "/first: Stalled is True: why").await;
    assert!(message.starts_with("False Failed"), "{message}");
    report(world, "Ready").await;
    world.ready("a").await;
}

#[tokio::test]
async fn settled_reads_the_schema_of_a_kind_from_the_api_server() {
    let world = World::new().await;
    let (group, version) = (world.group(), format!("{}/v1", world.group()));
    world.apply(&reporting_crd(&group)).await.unwrap();
    world
        .apply(&open_crd(&group, "Widget", &["v1"]))
        .await
        .unwrap();
    let mut flow = Flow::new();
    let first = |kind| typed::<DynamicObject>(object(&version, kind, "first"));
    let (widget, reported) = (first("Widget"), first("Report"));
    let silent = flow
        .apply("silent", (), move |_, ()| widget.clone())
        .of_kind(&Kind::new(&version, "Widget", "widgets"))
        .ready_when(settled)
        .node();
    flow.apply("reported", silent, move |_, _| reported.clone())
        .of_kind(&Kind::new(&version, "Report", "reports"))
        .ready_when(settled);
    world.flow(flow);
    world.create("a").await;
    world
        .says("a", "reported: waiting (no controller has")
        .await;
    report(world, "Ready").await;
    world.ready("a").await;
}

#[tokio::test]
async fn the_message_names_a_few_objects_and_counts_the_rest() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let objects = Vec::from_iter((0..8).map(|it| workload("Deployment", &format!("web-{it}"))));
    world.render(&objects).await;
    let message = world.says("a", "and 3 more").await;
    assert!(
        message.contains("/web-4") && !message.contains("/web-5"),
        "{message}"
    );
}

#[tokio::test]
async fn later_nodes_receive_the_objects() {
    let world = World::new().await;
    let mut flow = Flow::new();
    let all = add_bundle(&mut flow).node();
    flow.apply("names", all, |_, objects| {
        let names = Vec::from_iter(objects.iter().map(ResourceExt::name_any));
        config_map("names", &names.join(","))
    });
    world.flow(flow);
    world
        .install_bundle(&[plain("Secret", "x"), plain("Secret", "y")])
        .await;
    assert_eq!(value_of(&world.get("names").await), "x,y");
}
