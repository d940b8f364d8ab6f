//! A bundle's objects are installed, repaired and pruned, and cost nothing at rest.

use k8s_openapi::api::core::v1::ServiceAccount;

use super::*;

fn three_kinds() -> [Value; 3] {
    [
        json!(config_map("same", "wanted")),
        with(plain("Secret", "same"), json!({"data": {"key": "eA=="}})),
        plain("ServiceAccount", "same"),
    ]
}

#[tokio::test]
async fn objects_are_repaired_by_event_and_cost_no_request_at_rest() {
    let world = World::new().await;
    world.flow(bundle_flow());
    world.install_bundle(&three_kinds()).await;
    world.settle().await;

    let about_members = |request: &Exchange| {
        request.verb != "watch" && !request.resource.starts_with("foos") && request.name != "marker"
    };
    let (requests, runs) = (world.requests(about_members), world.runs("a").len());
    world.label::<Foo>("a", "again").await;
    world.until_runs("a", runs + 1).await;
    world.settle().await;
    assert_eq!(world.requests(about_members), requests);

    let drift = json!({"data": {"value": "drifted"}});
    world.patch::<ConfigMap>("same", drift).await;
    let is_repaired = |map: &ConfigMap| value_of(map) == "wanted";
    world.wait_for("same", is_repaired).await.unwrap();
    world.delete::<ServiceAccount>("same").await;
    world.get::<ServiceAccount>("same").await;
}

#[tokio::test]
async fn a_dropped_kind_is_pruned_and_then_neither_listed_nor_watched() {
    let world = World::new().await;
    world.flow(bundle_flow());
    world.install_bundle(&three_kinds()).await;
    assert_eq!(
        world.listed_kinds().await,
        "ConfigMap,Secret,ServiceAccount"
    );

    world.install_bundle(&three_kinds()[..2]).await;
    assert_eq!(world.sent("delete"), ["serviceaccounts same"]);
    assert_eq!(world.listed_kinds().await, "ConfigMap,Secret");
    world
        .until_event("same of node \"all\", because the node no longer")
        .await;
    let cx = world.mark_primaries().await;
    let is_watched = |kind| !cx.watches(&kind, None).is_empty();
    until("the watch to stop", || {
        !is_watched(Kind::of::<ServiceAccount>())
    })
    .await;
    assert!(is_watched(Kind::of::<Secret>()));

    world.delete_primary().await;
    assert!(world.names::<ConfigMap>().await.is_empty());
    assert!(world.names::<Secret>().await.is_empty());
}

#[tokio::test]
async fn kubectl_recognises_the_inventory_as_the_apply_set_of_another_tool() {
    let world = World::new().await;
    world.flow(bundle_flow());
    world.install_bundle(&three_kinds()).await;
    let inventory = world.inventory().await.unwrap();
    let member: Secret = world.get("same").await;
    assert_eq!(
        member.labels()["applyset.kubernetes.io/part-of"],
        inventory.labels()["applyset.kubernetes.io/id"]
    );

    let parent = format!("--applyset=configmap/{}", inventory.name_any());
    let prune = async || {
        let arguments = ["apply", "--prune", &parent, "--dry-run=server"];
        kubectl(world, &arguments, &yaml(&[plain("ConfigMap", "other")])).await
    };
    let refusal = prune().await.unwrap_err();
    assert!(
        refusal.contains("managed by tooling \"lapstrake\""),
        "{refusal}"
    );

    // kubectl checks the id and the list of kinds only in a set of its own.
    world.stop_all();
    let tooling = "applyset.kubernetes.io/tooling";
    world
        .annotate::<ConfigMap>(&inventory.name_any(), tooling, "kubectl/v1.34.0")
        .await;
    let output = prune().await.unwrap();
    assert!(output.contains("serviceaccount/same pruned"), "{output}");
}

#[tokio::test]
async fn an_empty_render_deletes_nothing_and_only_if_deletes_everything() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow).only_if(|primary| primary.spec.value != "off");
    world.flow(flow);
    world.install_bundle(&three_kinds()).await;

    world
        .render_text("---\n# Source: chart/templates/all.yaml\n")
        .await;
    world.says("a", "it has no objects").await;
    assert!(world.sent("delete").is_empty());

    world.render_text("off").await;
    world.ready("a").await;
    assert_eq!(world.sent("delete").len(), 3);
    assert!(world.inventory().await.is_none());
    world.until_event("the node's `only_if` is false").await;
}

#[tokio::test]
async fn retained_objects_outlast_the_render_and_the_primary() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let [late, dropped, plain_one] = ["late", "dropped", "plain"].map(|it| plain("ConfigMap", it));
    let dropped = annotated(dropped, "helm.sh/resource-policy", "keep");
    world
        .install_bundle(&[late.clone(), dropped, plain_one.clone()])
        .await;
    let late = annotated(late, "lapstrake.dev/retain", "true");
    world.install_bundle(&[late, plain_one]).await;
    world.delete_primary().await;

    assert_eq!(world.maps().await, ["dropped", "late"]);
    for name in world.maps().await {
        let kept: ConfigMap = world.get(&name).await;
        assert!(kept.owner_references().is_empty());
    }
}

#[tokio::test]
async fn a_node_that_retains_deletes_nothing_and_a_new_primary_takes_its_objects() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow).retain();
    world.flow(flow);
    world.install_bundle(&three_kinds()).await;
    world.install_bundle(&three_kinds()[..1]).await;
    assert_eq!(world.listed_kinds().await, "ConfigMap");
    world.delete_primary().await;
    assert!(world.sent("delete").is_empty());
    world.install_bundle(&three_kinds()).await;
}

#[tokio::test]
async fn a_deleted_inventory_is_written_again() {
    let world = World::new().await;
    world.flow(bundle_flow());
    world.install_bundle(&three_kinds()).await;
    let name = world.inventory().await.unwrap().name_any();
    world.delete::<ConfigMap>(&name).await;
    let again: ConfigMap = world.get(&name).await;
    assert_eq!(
        again.annotations()[KINDS],
        "ConfigMap,Secret,ServiceAccount"
    );
}

#[tokio::test]
async fn an_immutable_object_is_replaced_on_request() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow).replace_if_immutable();
    world.flow(flow);
    let frozen = |value| {
        with(
            json!(config_map("frozen", value)),
            json!({"immutable": true}),
        )
    };
    world.install_bundle(&[frozen("first")]).await;
    world.install_bundle(&[frozen("second")]).await;
    assert_eq!(value_of(&world.get("frozen").await), "second");
}

#[tokio::test]
async fn a_dry_run_shows_objects_whose_crd_or_namespace_does_not_exist_yet() {
    let world = World::new().await;
    let running = world.flow(cluster_wide_flow());
    world.install_bundle(&[plain("Secret", "old")]).await;
    running.stop().await;

    let (group, namespace) = (world.group(), format!("{}-new", world.namespace()));
    let objects = [
        open_crd(&group, "Widget", &["v1"]),
        plain("Namespace", &namespace),
        placed(plain("ConfigMap", "inside"), &namespace),
        object(&format!("{group}/v1"), "Widget", "first"),
        annotated(plain("ConfigMap", "later"), "lapstrake.dev/wave", "1"),
    ];
    world.render(&objects).await;
    let stack = full_stack().layer(cluster_wide_flow());
    let pipeline = world
        .build(world.controller_of(), stack, no_handler)
        .unwrap();
    let report = pipeline.into_operator().dry_run().await.unwrap();

    let text = report.to_string();
    assert_eq!(report.failures(), 0, "{text}");
    for part in [
        &format!("widgets.{group}"),
        "/inside once its Namespace exists",
        "/first once its CRD is installed",
        "/later",
        "/old",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert!(
        world
            .find::<Crd>(&format!("widgets.{group}"))
            .await
            .is_none()
    );
    assert!(world.maps().await.is_empty());
    assert_eq!(world.names::<Secret>().await, ["old"]);
    assert_eq!(world.listed_kinds().await, "Secret");
}

#[tokio::test]
async fn an_inactive_bundle_stops_watching_and_reports_what_it_leaves() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow)
        .in_all_namespaces()
        .active_if(|primary| primary.spec.value != "inactive");
    world.flow(flow);
    world.install_bundle(&[plain("Secret", "left")]).await;
    world.render_text("inactive").await;
    let cx = world.mark_primaries().await;
    until("the watch to stop", || {
        cx.watches(&Kind::of::<Secret>(), None).is_empty()
    })
    .await;

    world.delete_primary().await;
    world
        .until_event("Kept: kept any objects of bundle \"all\"")
        .await;
    assert_eq!(world.names::<Secret>().await, ["left"]);
    assert!(world.inventory().await.unwrap().finalizers().is_empty());
}
