//! Which changes to a dependent trigger a reconcile, with and without `ignore_unread_status`.

use k8s_openapi::api::batch::v1::Job;
use kube::api::{Patch, PatchParams};
use lapstrake::layers::workflow::ready::rolled_out;

use super::*;

fn app(_: &Foo, (): ()) -> Deployment {
    typed(workload("Deployment", "app"))
}

/// Returns how many reconciles follow when only the status of the Deployment changes.
async fn runs_for_a_new_status(world: &'static World, flow: Flow) -> usize {
    world.flow(flow);
    world.create_ready("a").await;
    let before = world.settled_runs("a").await;
    let status = Patch::Merge(json!({"status": {"replicas": 7}}));
    let api = kube::Api::<Deployment>::default_namespaced(world.admin());
    let params = PatchParams::default();
    api.patch_status("app", &params, &status).await.unwrap();
    world.settled_runs("a").await - before
}

#[tokio::test]
async fn by_default_a_status_triggers_although_no_node_reads_it() {
    let mut flow = Flow::new();
    flow.apply("app", (), app);
    assert_eq!(runs_for_a_new_status(World::new().await, flow).await, 1);
}

#[tokio::test]
async fn the_status_of_a_node_with_a_handle_still_triggers() {
    let mut flow = Flow::new().ignore_unread_status();
    flow.apply("html", (), copy("html"));
    _ = flow.apply("app", (), app).node();
    assert_eq!(runs_for_a_new_status(World::new().await, flow).await, 1);
}

#[tokio::test]
async fn an_unread_status_is_ignored_and_every_other_change_triggers() {
    let (world, mut flow) = (World::new().await, Flow::new().ignore_unread_status());
    flow.apply("app", (), app);
    assert_eq!(runs_for_a_new_status(world, flow).await, 0);

    let before = world.settled_runs("a").await;
    world.annotate::<Deployment>("app", "note", "one").await;
    assert_eq!(world.settled_runs("a").await, before + 1);

    let wanted: Deployment = world.get("app").await;
    let label = json!({"spec": {"template": {"metadata": {"labels": {"extra": "yes"}}}}});
    world.patch::<Deployment>("app", label).await;
    assert_eq!(world.settled_runs("a").await, before + 2);

    world.delete::<Deployment>("app").await;
    let is_new = |found: &Deployment| found.uid() != wanted.uid();
    world.wait_for("app", is_new).await.unwrap();
}

#[tokio::test]
async fn nodes_that_wait_for_a_status_still_see_it() {
    let (world, mut flow) = (World::new().await, Flow::new().ignore_unread_status());
    flow.apply("app", (), app).ready_when(rolled_out);
    flow.run_once("migrate", (), |_, ()| batch_job("migrate", None));
    world.flow(flow);
    world.create("a").await;
    world.says("a", "migrate: waiting").await;
    world.mark_ready::<Deployment>("app").await.unwrap();
    world.settle().await;
    world.mark_ready::<Job>("migrate").await.unwrap();
    world.ready("a").await;
}
