//! Statuses that the server refuses, or that have gone stale.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    CustomResource,
    api::{Patch, PatchParams},
};
use lapstrake::layers::workflow::ready::condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::*;

/// A kind whose status schema is strict.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "reports.example.com", version = "v1", kind = "Machine")]
#[kube(namespaced, status = "MachineStatus")]
struct MachineSpec {
    interfaces: usize,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct MachineStatus {
    addresses: Option<Vec<String>>,
    observed_generation: Option<i64>,
    conditions: Option<Vec<Condition>>,
}

/// A kind whose CRD has a status, but no status subresource.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "reports.example.com", version = "v1", kind = "Relic")]
#[kube(namespaced, status = "FooStatus")]
struct RelicSpec {}

/// Creates a Machine. Its status takes at most two addresses, and no condition without a message.
async fn create_machine(world: &World) {
    static CRD: OnceCell<()> = OnceCell::const_new();
    let install = || async {
        let mut crd = json!(Machine::crd());
        let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        let status = &mut schema["properties"]["status"]["properties"];
        status["addresses"]["maxItems"] = 2.into();
        status["conditions"]["items"]["properties"]["message"]["minLength"] = 1.into();
        world.apply(&crd).await.unwrap();
    };
    CRD.get_or_init(install).await;
    let machine = Machine::new("a", MachineSpec { interfaces: 1 });
    world.post(machine).await;
}

/// Returns a workflow with one step that does nothing, for tests in which the handler acts.
fn idle<K: Object>() -> WorkflowLayer<K> {
    let mut flow = WorkflowLayer::new();
    flow.step("idle", (), |_, (), _| async { Ok(()) });
    flow.without_ready_condition()
}

/// Writes a Foo's status as another field manager, with a `Ready` condition that is true.
async fn mark_ready_at(world: &World, name: &str, generation: i64) {
    let status = json!({"status": {"observedGeneration": generation, "conditions": [{
        "type": "Ready", "status": "True", "reason": "Reconciled", "message": "",
        "observedGeneration": generation, "lastTransitionTime": "2024-01-01T00:00:00Z",
    }]}});
    Api::<Foo>::default_namespaced(world.admin())
        .patch_status(name, &PatchParams::apply("other"), &Patch::Merge(status))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_status_list_that_outgrows_its_schema_turns_ready_false() {
    let world = World::new().await;
    create_machine(world).await;
    let handler = |machine: Arc<Machine>, cx: Context| async move {
        cx.set_status(json!({"addresses": vec!["192.0.2.1"; machine.spec.interfaces]}))?;
        cx.set_condition("Ready", true, "Running", "the machine is up")?;
        Result::<_>::Ok(Action::Done)
    };
    start(world, world.controller_of(), idle(), handler);
    until_says::<Machine>(world, &["True "]).await;

    let grow = json!({"spec": {"interfaces": 3}});
    world.patch::<Machine>("a", grow).await;
    until_says::<Machine>(world, &["False ", "addresses"]).await;
}

#[tokio::test]
async fn a_status_that_is_too_large_for_etcd_turns_ready_false() {
    let world = World::new().await;
    let handler = |primary: Arc<Foo>, cx: Context| async move {
        let length = primary.spec.count.unwrap_or(1) as usize;
        cx.set_status(json!({"value": "x".repeat(length)}))?;
        Result::<_>::Ok(Action::Done)
    };
    let running = start(world, world.controller_of(), idle(), handler);
    world.create("a").await;
    until_ready(world).await;

    let grow = json!({"spec": {"count": 1_700_000}});
    world.patch::<Foo>("a", grow).await;
    until_says::<Foo>(world, &["False "]).await;
    running.stop().await;
}

#[tokio::test]
async fn ready_becomes_true_although_the_schema_forbids_an_empty_message() {
    let world = World::new().await;
    create_machine(world).await;
    start(world, world.controller_of::<Machine>(), idle(), no_handler);
    until_says::<Machine>(world, &["True "]).await;
}

#[tokio::test]
async fn reverting_a_bad_edit_clears_the_failure_although_no_dependent_changes() {
    let world = World::new().await;
    let mut flow = Flow::new();
    flow.apply("settings", (), |primary, ()| {
        let mut child = config_map("settings", "");
        let tier = primary.spec.value.clone();
        child.labels_mut().insert("tier".into(), tier);
        child
    });
    run(world, flow);
    world.create("a").await;
    until_ready(world).await;

    world.edit("a", "not a label value").await;
    until_says::<Foo>(world, &["False ", "settings"]).await;
    world.edit("a", "first").await;
    until_ready(world).await;
}

#[tokio::test]
async fn an_error_that_has_ended_leaves_ready_while_a_later_node_still_waits() {
    let world = World::new().await;
    let is_down = leak(AtomicBool::new(true));
    let mut flow = Flow::new();
    let fetch = move |_, (), _| async move {
        if is_down.load(SeqCst) {
            return Err("the registry is down".into());
        }
        Ok(())
    };
    let fetched = flow.step("fetch", (), fetch).node();
    flow.apply("settings", fetched, |_, _| config_map("settings", ""))
        .ready_when(|_, _| false);
    run(world, flow);
    world.create("a").await;
    until_says::<Foo>(world, &["False ", "the registry is down"]).await;

    is_down.store(false, SeqCst);
    let line = until_says::<Foo>(world, &["False ", "settings: waiting"]).await;
    assert!(!line.contains("registry"), "{line}");
}

#[tokio::test]
async fn a_failure_is_reported_and_deletion_ends_without_a_status_subresource() {
    let world = World::new().await;
    let mut crd = Relic::crd();
    crd.spec.versions[0].subresources = None;
    world.install_crd(&crd).await.unwrap();
    world.post(Relic::new("a", RelicSpec {})).await;
    let handler = |_: Arc<Relic>, _| async { Result::<Action>::Err("out of order".into()) };
    start(world, world.controller_of(), idle(), handler);

    until_told::<Relic>(world, "out of order").await;
    delete_primary::<Relic>(world).await;
}

#[tokio::test]
async fn a_restored_status_from_a_later_generation_gives_way_to_a_failure() {
    let world = World::new().await;
    world.create("a").await;
    mark_ready_at(world, "a", 7).await;
    start(world, world.controller_of(), idle(), failing);

    until_says::<Foo>(world, &["False ", "out of order"]).await;
    let status = world.get::<Foo>("a").await.status();
    assert_eq!(status.conditions.unwrap().len(), 1);
    assert_eq!(status.observed_generation, Some(1));
}

#[tokio::test]
async fn a_dependent_that_was_ready_at_its_previous_generation_is_waited_for() {
    let world = World::new().await;
    let mut flow = Flow::new();
    flow.apply("route", (), |primary, ()| {
        Foo::new("route", primary.spec.clone())
    })
    .ready_when(condition("Ready"));
    let only_the_primary = Source::new().fields("metadata.name=a");
    let controller = world.controller_of().primaries(only_the_primary);
    start(world, controller, flow, no_handler);
    world.create("a").await;
    world.get::<Foo>("route").await;
    mark_ready_at(world, "route", 1).await;
    until_ready(world).await;

    world.edit("a", "second").await;
    until_says::<Foo>(world, &["False ", "route"]).await;
    mark_ready_at(world, "route", 2).await;
    until_ready(world).await;
}
