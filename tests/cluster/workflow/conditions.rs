//! `only_if` and `active_if`.

use super::*;

#[tokio::test]
async fn only_if_deletes_a_node_and_all_after_it_leaves_first_and_counts_as_ready() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let always = flow.apply("always", (), copy("always")).node();
    let root = flow.apply("root", (), copy("root")).only_if(is_on).node();
    let middle = flow.apply("middle", root, copy("middle")).node();
    flow.apply("leaf", (always, middle), copy("leaf"));
    world.flow(flow);
    world
        .post(Foo::new(
            "a",
            FooSpec {
                value: "off".into(),
                count: None,
            },
        ))
        .await;
    world.ready("a").await;
    assert_eq!(world.names::<ConfigMap>().await, ["always"]);
    world.edit("a", "on").await;
    world.ready("a").await;
    assert_eq!(
        world.names::<ConfigMap>().await,
        ["always", "leaf", "middle", "root"]
    );

    world
        .set_finalizers::<ConfigMap>("middle", &["other.example.com/hold"])
        .await;
    world.edit("a", "off").await;
    let line = world
        .says("a", "root: blocked by middle; middle: deleting")
        .await;
    assert!(
        line.contains("is terminating, held by other.example.com/hold"),
        "{line}"
    );
    world.settle().await;
    assert_eq!(world.deletes(), ["leaf", "middle"]);

    // Wanted again, it is not ready while it is on its way out.
    world.edit("a", "on").await;
    world.says("a", "middle: waiting (ConfigMap").await;
    world.edit("a", "off").await;
    world.says("a", "middle: deleting").await;
    world.set_finalizers::<ConfigMap>("middle", &[]).await;
    world.ready("a").await;
    assert_eq!(world.names::<ConfigMap>().await, ["always"]);
}

#[tokio::test]
async fn an_inactive_node_needs_no_kind_and_has_no_value() {
    for alone in [true, false] {
        let (world, mut flow) = (World::new().await, Flow::new());
        let root = flow
            .step("root", (), async |_, (), _| Ok(()))
            .only_if(move |_| alone)
            .node();
        let route = flow.apply("route", root, |_, _| {
            typed::<DynamicObject>(json!({"metadata": {"name": "r"}}))
        });
        let route = route
            .of_kind(&Kind::new("missing.example.com/v1", "Route", "routes"))
            .active_if(|_| false)
            .node();
        flow.apply("other", (), copy("other"))
            .only_if(move |_| !alone);
        let running = world.start(world.controller_of(), full_stack().layer(flow), move |_, cx: Context| async move {
            let report = cx.report()?;
            cx.set_status(json!({"value": format!("{} {:?}", report.outcome(route).unwrap(), report.get(route))}))?;
            Result::<_>::Ok(Action::Done)
        });
        world.create_ready("a").await;
        world.shows("a", "inactive None").await;
        running.until_ready().await;
        assert_eq!(
            (
                world.names::<ConfigMap>().await.len(),
                world.failed_requests().len()
            ),
            (usize::from(!alone), 0)
        );
    }
}

#[tokio::test]
async fn activation_is_per_primary_and_leaves_the_node_s_own_object_alone() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let child = |suffix| {
        move |object: &Foo| {
            config_map(
                &format!("{}-{suffix}", object.name_any()),
                &object.spec.value,
            )
        }
    };
    let (one, two) = (child("one"), child("two"));
    let first = flow
        .apply("one", (), move |object, ()| one(object))
        .active_if(is_on)
        .delete_in_order()
        .node();
    flow.apply("two", (), move |object, ()| two(object))
        .active_if(is_on);
    flow.apply("after", first, |object, _| Secret {
        metadata: named(&object.name_any()),
        ..Default::default()
    });
    world.flow(flow);
    world
        .create_many(["a", "b"].map(String::from).into_iter())
        .await;
    for name in ["a-one", "a-two", "b-one", "b-two"] {
        world.holds(name, "first").await;
    }

    world.edit("a", "off").await;
    world.wait_gone::<Secret>("a").await.unwrap();
    world
        .patch::<ConfigMap>("b-one", json!({"data": {"value": "damaged"}}))
        .await;
    world.holds("b-one", "first").await;
    world.edit("b", "off").await;
    world.ready("b").await;
    let marker = world.mark_primaries().await;
    until("the watch to stop", || {
        marker.watches(&Kind::of::<ConfigMap>(), None).is_empty()
    })
    .await;
    let runs = world.settled_runs("a").await;
    world
        .patch::<ConfigMap>("a-one", json!({"data": {"value": "damaged"}}))
        .await;
    assert_eq!(world.settled_runs("a").await, runs);

    world.delete_for_good("a").await;
    world.holds("a-one", "damaged").await;
    world.edit("b", "on").await;
    world.holds("b-one", "on").await;
    world.holds("b-two", "on").await;
}

#[tokio::test]
async fn a_conditional_node_is_deleted_by_an_operator_that_has_never_watched_it() {
    for terminating in [false, true] {
        let (world, mut flow) = (World::new().await, Flow::new());
        let root = flow
            .step("root", (), async |_, (), _| Ok(()))
            .only_if(is_on)
            .node();
        flow.apply("items", root, many)
            .active_if(|_| true)
            .delete_in_order();
        let running = world.flow(flow.clone());
        world.create("a").await;
        world.set_count("a", 2).await;
        world.ready("a").await;
        running.stop().await;
        if terminating {
            world.delete::<Foo>("a").await
        } else {
            world.edit("a", "off").await
        }
        world.flow(flow);
        if terminating {
            world.wait_gone::<Foo>("a").await.unwrap()
        } else {
            world.ready("a").await
        }
        assert_eq!(
            (
                world.names::<ConfigMap>().await.len(),
                logged("pass failed").len()
            ),
            (0, 0)
        );
    }
}

#[tokio::test]
async fn nodes_that_have_never_run_hold_up_no_deletion_and_create_once_they_are_active() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let gate = flow
        .apply("gate", (), copy("gate"))
        .only_if(is_on)
        .delete_in_order()
        .node();
    flow.apply("behind", gate, |_, _| Secret {
        metadata: named("behind"),
        ..Default::default()
    })
    .active_if(|_| true);
    for name in ["one", "two"] {
        flow.apply(name, (), copy(name)).active_if(is_on);
    }
    world.flow(flow);
    for name in ["gone", "a"] {
        world
            .post(Foo::new(
                name,
                FooSpec {
                    value: "off".into(),
                    count: None,
                },
            ))
            .await;
        world.ready(name).await;
    }
    world.delete_for_good("gone").await;
    assert_eq!(
        (
            world.names::<ConfigMap>().await.len(),
            world.deletes().len(),
            warned("pass failed").len()
        ),
        (0, 0, 0)
    );
    world.edit("a", "on").await;
    world.ready("a").await;
    assert_eq!(world.names::<ConfigMap>().await, ["gate", "one", "two"]);
    assert_eq!(world.names::<Secret>().await, ["behind"]);
}
