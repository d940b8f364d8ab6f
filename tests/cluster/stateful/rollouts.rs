//! Rollouts, under the real StatefulSet and disruption controllers.

use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::api::Patch;
use lapstrake::{
    layers::workflow::{Readiness, Rollout},
    testkit::{Kubelet, PodFate},
};

use super::*;

/// A workflow with the StatefulSet `db`, and a rollout with the options that `options` sets.
fn rolling(options: impl Fn(Rollout) -> Rollout + Send + Sync + 'static) -> Flow {
    let mut flow = Flow::new();
    let db = flow
        .apply("db", (), |object, ()| {
            typed::<StatefulSet>(database(object))
        })
        .node();
    flow.rollout("upgrade", db, move |_, db| options(Rollout::of(db)));
    flow
}

fn image_of(pod: &Pod) -> String {
    let containers = &pod.spec.as_ref().unwrap().containers;
    containers[0].image.clone().unwrap()
}

/// Starts a kubelet under which pods with the image `unready` run but never become ready.
async fn cluster() -> (&'static World, Kubelet) {
    let world = World::bare(plane().await).await;
    let rule = |pod: &Pod| match &*image_of(pod) {
        "unready" => PodFate::Unready,
        _ if pod.labels().contains_key("touched") => PodFate::Unready,
        _ => PodFate::Ready,
    };
    (world, world.kubelet(rule).await.unwrap())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn members_go_one_at_a_time_in_the_given_order_across_restarts_and_stale_caches() {
    let (world, _kubelet) = cluster().await;
    let flow = || rolling(|rollout| rollout.order_by(|pod| pod.name_any() == "db-1"));
    let _running = world.flow(flow());
    world.create_ready("a").await;

    let is_eviction = |sent: &lapstrake::testkit::Exchange| sent.resource == "pods/eviction";
    let eviction = world.traffic().hold_responses(is_eviction).times(1);
    world.edit("a", "second").await;
    eviction.reached().await.unwrap();
    world.stop_all();
    let running = world.flow(flow());
    world.ready("a").await;
    let evicted = world.traffic().requests().into_iter().filter(is_eviction);
    let evicted: Vec<String> = evicted.map(|sent| sent.name).collect();
    assert_eq!(evicted, ["db-2", "db-0", "db-1"]);
    world.until_event("Evicted: evicted pod db-1").await;

    // At rest the rollout reads no pods.
    let before = world.traffic().requests().len();
    world.assert_settled(&running.operator).await.unwrap();
    let later = world.traffic().requests().split_off(before);
    assert!(later.iter().all(|sent| sent.resource != "pods"));
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_rollout_stops_at_a_bad_member_and_a_corrected_template_replaces_that_first() {
    let (world, _kubelet) = cluster().await;
    let _running = world.flow(rolling(|rollout| rollout));
    world.create_ready("a").await;

    world.edit("a", "unready").await;
    world
        .says("a", "1 of 3 pods are updated; db-2 is not ready")
        .await;
    world.set_count("a", 1).await;
    world.says("a", "db-2 is not ready").await;
    assert_eq!(world.removed(), ["db-2"]);

    world.edit("a", "corrected").await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["db-2", "db-2", "db-1", "db-0"]);
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_member_that_is_unready_out_of_turn_holds_the_rollout_until_it_counts_as_down() {
    let (world, _kubelet) = cluster().await;
    let flow = rolling(|rollout| rollout.order_by(|pod| pod.name_any() == "db-0"));
    let _running = world.flow(flow);
    world.create_ready("a").await;
    world.label::<Pod>("db-0", "yes").await;
    world.says("a", "db-0 is not ready").await;

    world.edit("a", "second").await;
    world
        .says("a", "0 of 3 pods are updated; db-0 is not ready")
        .await;
    assert!(world.removed().is_empty());

    let ready = json!({"type": "Ready", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let backdated = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
    let pods = kube::Api::<Pod>::default_namespaced(world.admin());
    let options = Default::default();
    pods.patch_status("db-0", &options, &backdated)
        .await
        .unwrap();
    world.ready("a").await;
    assert_eq!(world.removed(), ["db-0", "db-2", "db-1"]);
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_disruption_budget_holds_the_rollout_and_a_copy_of_a_pod_is_left_alone() {
    let (world, _kubelet) = cluster().await;
    let _running = world.flow(rolling(|rollout| rollout));
    world.create_ready("a").await;
    let mut copy = backup_of(&world.get::<Pod>("db-0").await);
    copy.metadata.name = Some("debug-0".into());
    world.post(copy).await;
    let spec = json!({"minAvailable": 4, "selector": {"matchLabels": {"app": "db"}}});
    let budget = json!({"metadata": {"name": "db"}, "spec": spec});
    world.post(typed::<PodDisruptionBudget>(budget)).await;

    world.edit("a", "second").await;
    world
        .says("a", "db-2 is next, but may not be evicted")
        .await;
    assert!(world.removed().is_empty());
    world.delete::<PodDisruptionBudget>("db").await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["db-2", "db-1", "db-0"]);
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_users_checks_gate_each_member_and_the_end() {
    let (world, _kubelet) = cluster().await;
    let health = |pod: &Pod| match pod.annotations().get("health").map(String::as_str) {
        _ if image_of(pod) == "first" => Readiness::Ready,
        Some("good") => Readiness::Ready,
        Some(other) => Readiness::Failed(other.into()),
        None => Readiness::Waiting("it is catching up".into()),
    };
    let hand_over = |pod: Arc<Pod>, _| async move {
        let has_handed_over = pod.annotations().contains_key("follower");
        std::io::Result::Ok(pod.name_any() != "db-0" || has_handed_over)
    };
    let flow = rolling(move |rollout| rollout.healthy_when(health).before_eviction(hand_over));
    let _running = world.flow(flow);
    world.create_ready("a").await;

    let annotate = async |pod, key, value: &str| {
        world.annotate::<Pod>(pod, key, value).await;
        world.label::<Foo>("a", &format!("{pod}-{value}")).await;
    };
    world.edit("a", "second").await;
    world
        .says("a", "db-2 is not healthy (it is catching up)")
        .await;
    annotate("db-2", "health", "corrupt").await;
    world.says("a", "False Failed: upgrade: failed").await;
    annotate("db-2", "health", "good").await;
    world.says("a", "db-1 is not healthy").await;
    annotate("db-1", "health", "good").await;
    world.says("a", "db-0 cannot be evicted yet").await;
    assert_eq!(world.removed(), ["db-2", "db-1"]);
    annotate("db-0", "follower", "yes").await;
    world
        .says("a", "3 of 3 pods are updated; db-0 is not healthy")
        .await;
    annotate("db-0", "health", "good").await;
    world.ready("a").await;
}

#[tokio::test]
async fn a_stateful_set_that_kubernetes_updates_by_itself_is_refused() {
    let world = World::new().await;
    let mut flow = Flow::new();
    let db = flow
        .apply("db", (), |_, ()| {
            typed::<StatefulSet>(workload("StatefulSet", "db"))
        })
        .node();
    flow.rollout("upgrade", db, |_, db| Rollout::of(db));
    let _running = world.flow(flow);
    world.create("a").await;
    world.says("a", "`OnDelete`").await;
}
