//! Nodes that wait for a maintenance window.

use k8s_openapi::{api::batch::v1::Job, jiff::Timestamp};
use lapstrake::{
    layers::{
        schedule::{Cron, Window},
        workflow::Rollout,
    },
    testkit::PodFate,
};

use super::*;

/// Runs `flow` below a window that is open from 03:00 to 04:00. Returns the clock, which shows 03:30.
fn start(world: &'static World, flow: Flow) -> (Running, &'static Mutex<Timestamp>) {
    let clock = leak(Mutex::new(at("03:30")));
    let schedules = ScheduleLayer::<Foo>::new()
        .window("night", |_| Some(Window::new(Cron::new("0 3 * * *"), HOUR)))
        .clock(|| *clock.lock());
    let stack = full_stack().layer(schedules).layer(flow);
    (world.start(world.controller_of(), stack, no_handler), clock)
}

fn at(time: &str) -> Timestamp {
    format!("2027-01-01T{time}:00Z").parse().unwrap()
}

#[tokio::test]
async fn a_closed_window_holds_back_changes_of_the_named_nodes_and_nothing_else() {
    let world = World::new().await;
    let mut flow = Flow::new();
    let copy = |name| move |object: &Foo, ()| config_map(name, &object.spec.value);
    flow.apply("free", (), copy("free"));
    flow.apply("held", (), copy("held"))
        .during("night")
        .ready_within(MS);
    let sealed = move |object: &Foo, ()| ConfigMap {
        immutable: Some(true),
        ..copy("sealed")(object, ())
    };
    flow.apply("sealed", (), sealed)
        .replace_if_immutable()
        .during("night");
    let (running, clock) = start(world, flow);

    // Objects are created at any time, and a node with nothing to do is ready.
    *clock.lock() = at("02:00");
    world.create_ready("a").await;
    world.assert_settled(&running.operator).await.unwrap();

    world.edit("a", "second").await;
    let message = world.says("a", "False Waiting").await;
    let reason = "is held back: window \"night\" is closed until 2027-01-01T03:00:00Z";
    assert_eq!(message.matches(reason).count(), 2, "{message}");
    assert_eq!(value_of(&world.get("free").await), "second");
    assert_eq!(value_of(&world.get("held").await), "first");
    assert!(world.removed().is_empty());

    // The window's own timer ends the wait.
    *clock.lock() = at("03:00") - Duration::from_secs(1);
    world.set_count("a", 1).await;
    world.says("a", "False Waiting").await;
    *clock.lock() = at("03:00");
    world.ready("a").await;
    assert_eq!(value_of(&world.get("held").await), "second");
    assert_eq!(value_of(&world.get("sealed").await), "second");
}

#[tokio::test]
async fn a_closed_window_holds_back_each_deletion_but_that_of_the_primary() {
    let world = World::new().await;
    let mut flow = Flow::new();
    flow.apply("renamed", (), |object, ()| {
        config_map(&object.spec.value, "")
    })
    .delete_in_order()
    .during("night");
    flow.apply("extra", (), |_, ()| config_map("extra", ""))
        .only_if(|object| object.spec.count.is_none())
        .during("night");
    let (running, clock) = start(world, flow);
    *clock.lock() = at("02:00");
    world.create_ready("a").await;

    world.edit("a", "second").await;
    let message = world.says("a", "True Reconciled").await;
    assert!(message.contains("/first is held back"), "{message}");
    world.set_count("a", 1).await;
    world.says("a", "/extra is held back").await;
    world.assert_settled(&running.operator).await.unwrap();
    assert!(world.removed().is_empty());

    *clock.lock() = at("03:00");
    world.set_count("a", 2).await;
    assert_eq!(world.says("a", "True").await, "True Reconciled: ");
    assert_eq!(world.names::<ConfigMap>().await, ["second"]);

    *clock.lock() = at("04:00");
    world.delete::<Foo>("a").await;
    world.wait_gone::<ConfigMap>("second").await.unwrap();
}

/// A bundle with a sealed ConfigMap that holds the primary's value, and `count` other ConfigMaps.
fn sealed_bundle() -> Flow {
    let render = |object: &Foo, ()| {
        let mut sealed = config_map("sealed", &object.spec.value);
        sealed.immutable = Some(true);
        let names = (0..object.spec.count.unwrap_or(2)).map(|index| format!("item-{index}"));
        let mut items = Vec::from_iter(names.map(|name| config_map(&name, "")));
        items.push(sealed);
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
    };
    let mut flow = Flow::new();
    flow.bundle("all", (), render)
        .sample(json!(config_map("sample", "")).to_string())
        .only_if(|object| object.spec.value != "off")
        .replace_if_immutable()
        .during("night");
    flow
}

#[tokio::test]
async fn a_bundle_is_pruned_replaced_and_removed_only_in_its_window() {
    let world = World::new().await;
    let (running, clock) = start(world, sealed_bundle());
    *clock.lock() = at("02:00");
    world.create_ready("a").await;

    world.set_count("a", 1).await;
    let message = world.says("a", "True Reconciled").await;
    assert!(message.contains("/item-1 is held back"), "{message}");
    world.assert_settled(&running.operator).await.unwrap();
    world.edit("a", "second").await;
    world.says("a", "/sealed is held back").await;
    assert!(world.removed().is_empty());

    *clock.lock() = at("03:00");
    world.label::<Foo>("a", "open").await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["sealed", "item-1"]);
    assert_eq!(value_of(&world.get("sealed").await), "second");

    *clock.lock() = at("04:00");
    world.edit("a", "off").await;
    world.says("a", "/item-0 is held back").await;
    assert_eq!(world.removed().len(), 2);
    *clock.lock() = at("03:00");
    world.label::<Foo>("a", "open-again").await;
    world.ready("a").await;
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}

#[tokio::test]
async fn work_that_has_not_begun_waits_for_the_window() {
    let world = World::new().await;
    let steps = leak(AtomicUsize::new(0));
    let step = move |_, (), _| async move {
        steps.fetch_add(1, SeqCst);
        std::io::Result::Ok(())
    };
    let mut flow = Flow::new();
    flow.try_step("step", (), step).during("night");
    flow.step_once("once", (), step).during("night");
    flow.run_once("job", (), |_, ()| batch_job("job", None))
        .during("night");
    let (_running, clock) = start(world, flow);

    *clock.lock() = at("04:00");
    world.create("a").await;
    let message = world.says("a", "False Waiting").await;
    assert_eq!(message.matches("is held back").count(), 3, "{message}");
    assert_eq!(steps.load(SeqCst), 0);
    assert!(world.find::<Job>("job").await.is_none());

    *clock.lock() = at("03:59");
    world.set_count("a", 1).await;
    world.says("a", "has not finished").await;
    assert!(steps.load(SeqCst) >= 2);
}

#[tokio::test]
async fn a_node_that_names_a_window_needs_a_schedule_layer() {
    let world = World::new().await;
    let mut flow = Flow::new();
    flow.step("step", (), |_, (), _| async { Ok(()) })
        .during("night");
    let built = world
        .controller()
        .build(full_stack().layer(flow), no_handler);
    assert_says(
        &built.unwrap_err(),
        ErrorKind::Config,
        &["ScheduleLayer", "night"],
    );
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_rollout_evicts_only_while_its_window_is_open() {
    let world = World::bare(plane().await).await;
    let _kubelet = world.kubelet(PodFate::healthy).await.unwrap();
    let mut flow = Flow::new();
    let db = flow
        .apply("db", (), |object, ()| {
            typed::<StatefulSet>(database(object))
        })
        .node();
    flow.rollout("upgrade", db, |_, db| Rollout::of(db))
        .during("night");
    let (_running, clock) = start(world, flow);
    *clock.lock() = at("02:00");
    world.create_ready("a").await;

    world.edit("a", "second").await;
    world.says("a", "the update of pod db-2 is held back").await;
    assert!(world.removed().is_empty());
    *clock.lock() = at("03:00");
    world.set_count("a", 1).await;
    world.ready("a").await;
    assert_eq!(world.removed(), ["db-2", "db-1", "db-0"]);
}
