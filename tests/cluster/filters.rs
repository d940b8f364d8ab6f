//! Filters choose which changes trigger, and never hide a step in an object's life.

use lapstrake::Filter;

use crate::support::*;

fn with_filter(world: &World, filter: Filter<Foo>) -> Controller<Foo> {
    world
        .controller_of()
        .primaries(Source::new().filter(filter))
}

#[tokio::test]
async fn under_the_generation_filter_a_status_write_brings_no_pass() {
    for finalizer in [None, Some(FinalizerLayer::new(FINALIZER))] {
        let world = World::new().await;
        world.start(
            with_filter(world, Filter::generation()),
            ServiceBuilder::new().option_layer(finalizer),
            mirror,
        );
        world.create("a").await;
        world.served("a").await;
        world.label::<Foo>("a", "unheard").await;
        assert_eq!(world.settled_runs("a").await, 1);
    }
}

#[tokio::test]
async fn a_filter_sees_old_and_new_and_filters_combine() {
    let world = World::new().await;
    let marked = Filter::new(|_, new: &Foo| new.annotations().contains_key("marker"));
    let spec = Filter::generation().and(Filter::new(|_, new: &Foo| new.spec.value != "rejected"));
    world.start(
        with_filter(
            world,
            spec.or(Filter::annotations().and(marked))
                .or(Filter::labels()),
        ),
        filtered(),
        no_handler,
    );
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world.edit("a", "rejected").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world.edit("a", "accepted").await;
    assert_eq!(world.settled_runs("a").await, 2);
    world.annotate::<Foo>("a", "marker", "").await;
    assert_eq!(world.settled_runs("a").await, 3);
    world.annotate::<Foo>("a", "marker", Value::Null).await;
    assert_eq!(world.settled_runs("a").await, 3);
    world.label::<Foo>("a", "").await;
    assert_eq!(world.settled_runs("a").await, 4);
}

#[tokio::test]
async fn no_filter_hides_a_new_uid_a_lost_finalizer_or_a_deletion() {
    let world = World::new().await;
    let controller = with_filter(
        world,
        Filter::new(|_, new: &Foo| new.name_any() == "marker"),
    );
    world.start(
        controller,
        filtered().layer(FinalizerLayer::new(FINALIZER)),
        mirror,
    );
    world.create("a").await;
    world.served("a").await;
    world.set_finalizers::<Foo>("a", &[]).await;
    world
        .wait_for("a", |object: &Foo| object.finalizers() == [FINALIZER])
        .await
        .unwrap();
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    world.create("a").await;
    world.served("a").await;
    world.settle().await;

    // A relist shows the next one as a mere change, at the same generation.
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "foos");
    world.set_finalizers::<Foo>("a", &[]).await;
    world.delete::<Foo>("a").await;
    world.create("a").await;
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "foos")
        .await
        .unwrap();
    world.served("a").await;
    held.release();
}

#[tokio::test]
async fn a_filter_on_a_secondary_drops_the_trigger_but_not_the_change() {
    let world = World::new().await;
    let source = Source::new().filter(Filter::new(|_, new: &ConfigMap| {
        value_of(new) != "rejected"
    }));
    world.start(world.controller_of().watches(source), filtered(), mirror);
    world.create("a").await;
    world.settle().await;
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "rejected"}}))
        .await;
    assert_eq!(world.settled_runs("a").await, 1);
    assert_eq!(
        value_of(
            &world
                .mark_primaries()
                .await
                .get("a")
                .await
                .unwrap()
                .unwrap()
        ),
        "rejected"
    );
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn a_childs_deletion_gets_through_filters_to_every_controller_on_its_watch() {
    let world = World::new().await;
    let calls = leak([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let pipeline = |number: usize| {
        let controller = Controller::<Foo>::new(number.to_string(), world.client())
            .namespaces([world.namespace()]);
        let handler = move |_, cx: Context| async move {
            if number == 0 {
                cx.apply_owned(serde_json::from_value::<Deployment>(workload(
                    "Deployment",
                    "a",
                ))?)
                .await?;
            }
            calls[number].fetch_add(1, SeqCst);
            Result::<_>::Ok(Action::Done)
        };
        controller
            .watches(Source::<Deployment>::new().filter(Filter::generation()))
            .build(filtered(), handler)
            .unwrap()
    };
    world.create("a").await;
    Running::new(
        Operator::new("both", world.client())
            .controller(pipeline(0))
            .controller(pipeline(1)),
    );
    let first = world.get::<Deployment>("a").await;
    until("both to have run", || {
        calls.iter().all(|count| count.load(SeqCst) > 0)
    })
    .await;

    // The child cannot return yet, so only its deletion can be what the second controller hears of.
    let held = world
        .traffic()
        .hold_requests(|request| request.is("apply", "deployments"));
    let before = calls[1].load(SeqCst);
    world.delete::<Deployment>("a").await;
    until("the second controller to run", || {
        calls[1].load(SeqCst) > before
    })
    .await;
    held.release();
    world
        .wait_for("a", |child: &Deployment| child.uid() != first.uid())
        .await
        .unwrap();
    assert_eq!(
        world
            .requests(|request| request.is("watch", "deployments"))
            .len(),
        1
    );
}

#[tokio::test]
async fn a_filter_or_a_mapping_that_panics_hurts_no_other_object() {
    let world = World::new().await;
    let source =
        Source::new().map(|child: &ConfigMap| [child.data.as_ref().unwrap()["value"].clone()]);
    let filter = Filter::new(|_, new: &Foo| new.spec.count.unwrap() < u32::MAX);
    world.start(
        with_filter(world, filter).watches(source),
        filtered(),
        gather,
    );
    world.create("a").await;
    world
        .post(ConfigMap {
            metadata: named("empty"),
            ..Default::default()
        })
        .await;
    world.post(config_map("good", "a")).await;
    world.shows("a", "a").await;
    let before = world.settled_runs("a").await;
    world.edit("a", "second").await;
    assert_eq!(world.settled_runs("a").await, before + 1);
    assert!(logged("mapping function gave no answer")[0].contains("empty"));
}

#[tokio::test]
async fn a_filter_judges_a_foreign_change_apart_from_the_echoes_around_it() {
    let (world, pause) = (World::new().await, Pause::new());
    let source = Source::<ConfigMap>::new().filter(Filter::labels());
    world.start(
        world.controller_of().watches(source),
        filtered(),
        move |_: Arc<Foo>, cx: Context| async move {
            for value in ["one", "two"] {
                cx.apply_owned(config_map("a", value)).await?;
                pause.here().await;
            }
            Result::<_>::Ok(Action::Done)
        },
    );
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world.create("a").await;
    pause.reached().await;
    world.label::<ConfigMap>("a", "theirs").await;
    pause.release();
    until("both writes", || pause.arrivals() == 2).await;
    held.release();
    assert_eq!(world.settled_runs("a").await, 2);
}
