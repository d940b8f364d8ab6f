//! What a workflow deletes, and what it says about it.

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use lapstrake::layers::workflow::compute_all;

use super::*;

/// Returns a workflow that keeps one ConfigMap for each word of the primary's value.
fn one_for_each_word() -> Flow {
    let mut flow = Flow::new();
    flow.apply("items", (), |primary, ()| {
        let words = primary.spec.value.split_whitespace();
        Vec::from_iter(words.map(|word| config_map(word, "")))
    });
    flow
}

#[tokio::test]
async fn nothing_is_pruned_when_the_list_that_a_set_is_computed_from_fails() {
    let world = World::new().await;
    world.post(secret("east", "")).await;
    let mut flow = Flow::new();
    flow.apply("members", (), move |_, ()| {
        compute_all(move |cx, _: Vec<Arc<ConfigMap>>| async move {
            let secrets = cx.list::<Secret>().in_namespace(world.namespace());
            let clusters = secrets.from_server().await?;
            let names = clusters.iter().map(|cluster| cluster.name_any());
            Ok(names.map(|name| config_map(&name, "")).collect())
        })
    });
    run(world, flow);
    world.create("a").await;
    until_ready(world).await;

    let traffic = world.traffic();
    let _outage = traffic.fail(500, |request| request.resource == "secrets");
    world.edit("a", "second").await;
    until_says::<Foo>(world, &["False ", "members"]).await;
    assert_eq!(world.names::<ConfigMap>().await, ["east"]);
}

#[tokio::test]
async fn an_object_survives_a_release_that_changes_its_api_version_and_its_node() {
    let world = World::new().await;
    let flow = |node: &str, api_version: &'static str| {
        let name = "HorizontalPodAutoscaler";
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        let scaler: DynamicObject = typed(json!({
            "apiVersion": api_version, "kind": name, "metadata": {"name": "web"},
            "spec": {"scaleTargetRef": target, "maxReplicas": 3},
        }));
        let mut flow = Flow::new();
        flow.apply(node, (), move |_, ()| scaler.clone())
            .of_kind(&Kind::new(api_version, name, "horizontalpodautoscalers"));
        flow
    };
    run_once(world, flow("scaler", "autoscaling/v1")).await;
    let before = world.get::<HorizontalPodAutoscaler>("web").await;

    world.edit("a", "second").await;
    run(world, flow("autoscaler", "autoscaling/v2"));
    until_ready(world).await;
    let after = world.get::<HorizontalPodAutoscaler>("web").await;
    assert_eq!(after.uid(), before.uid());
}

#[tokio::test]
async fn an_object_that_left_a_failing_set_is_pruned_after_a_restart() {
    let world = World::new().await;
    let running = run(world, one_for_each_word());
    world.create("a").await;
    until_ready(world).await;
    world.edit("a", "second NOT_A_NAME").await;
    until_says::<Foo>(world, &["False ", "items"]).await;
    running.stop().await;

    world.edit("a", "third").await;
    run(world, one_for_each_word());
    until_ready(world).await;
    assert_eq!(world.names::<ConfigMap>().await, ["third"]);
}

#[tokio::test]
async fn a_primary_can_be_deleted_after_the_crd_of_its_dependent_is_removed() {
    let world = World::new().await;
    let group = "removed.reports.example.com";
    let crd = open_crd(group, "Layer", &["v1"]);
    world.apply(&crd).await.unwrap();
    let kind = Kind::new(format!("{group}/v1"), "Layer", "layers");
    let layer: DynamicObject = typed(json!({"metadata": {"name": "base"}}));
    let mut flow = Flow::new();
    flow.apply("layer", (), move |_, ()| layer.clone())
        .of_kind(&kind)
        .if_installed()
        .delete_in_order();
    run(world, flow);
    world.create("a").await;
    until_ready(world).await;

    let name = format!("layers.{group}");
    world.delete::<Crd>(&name).await;
    world.wait_gone::<Crd>(&name).await.unwrap();
    delete_primary::<Foo>(world).await;
}

#[tokio::test]
async fn an_event_names_the_generated_secret_that_a_rename_deletes() {
    let world = World::new().await;
    let mut flow = Flow::new();
    flow.create_once("login", (), |primary, ()| {
        secret(&format!("login-{}", primary.spec.value), "generated")
    });
    run(world, flow);
    world.create("a").await;
    until_ready(world).await;

    world.edit("a", "second").await;
    until_ready(world).await;
    assert_eq!(world.names::<Secret>().await, ["login-second"]);
    until_told::<Foo>(world, "login-first").await;
}

#[tokio::test]
async fn a_prune_that_the_server_forbids_shows_in_ready_and_is_tried_again() {
    let world = World::new().await;
    run(world, one_for_each_word());
    world.create("a").await;
    until_ready(world).await;

    let ban = world
        .traffic()
        .fail(403, |request| request.verb == "delete");
    world.edit("a", "second").await;
    until_says::<Foo>(world, &["False ", "first"]).await;
    ban.release();
    until_ready(world).await;
    assert_eq!(world.names::<ConfigMap>().await, ["second"]);
}
