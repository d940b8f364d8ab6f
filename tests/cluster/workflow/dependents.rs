//! The kinds of node that write or read objects beside the primary.

use lapstrake::{
    MANAGED_BY,
    layers::workflow::{compute, compute_all},
};

use super::*;

#[tokio::test]
async fn dependents_of_one_kind_share_a_watch_follow_the_spec_and_are_repaired_with_one_pass_each_time()
 {
    let (world, mut flow) = (World::new().await, Flow::new());
    let first = flow.apply("first", (), copy("one")).node();
    flow.apply("second", first, |_, first: Arc<ConfigMap>| {
        config_map("two", &first.uid().unwrap())
    });
    let app = flow.apply("app", (), |object, ()| {
        let mut app = workload("Deployment", "one");
        app["spec"]["replicas"] = object.spec.count.unwrap_or(1).into();
        serde_json::from_value::<Deployment>(app)
    });
    let app = app.node();
    let running = world.start(
        world.controller_of(),
        full_stack().layer(flow),
        move |object: Arc<Foo>, cx: Context| async move {
            let (reported, read) = (cx.report()?.get(app), cx.get::<Deployment>("one").await?);
            assert_eq!(
                (json!(read)["spec"]["replicas"].clone(), reported),
                (json!(object.spec.count.unwrap_or(1)), read)
            );
            Result::<_>::Ok(Action::Done)
        },
    );
    running.until_ready().await;
    world.create_ready("a").await;
    let one = world.holds("one", "first").await;
    world.holds("two", &one.uid().unwrap()).await;
    assert_eq!(
        (one.owner_references().len(), &*one.labels()[MANAGED_BY]),
        (1, "operator")
    );
    assert_eq!(world.settled_runs("a").await, 1);

    world
        .patch::<Foo>("a", json!({"spec": {"value": "second", "count": 3}}))
        .await;
    world.ready("a").await;
    world.holds("one", "second").await;
    assert_eq!(world.settled_runs("a").await, 2);
    world
        .patch::<ConfigMap>("one", json!({"data": {"value": "damaged"}}))
        .await;
    world.holds("one", "second").await;
    assert_eq!(world.settled_runs("a").await, 3);
    assert_eq!(
        world.requests(|request| request.name == "two"),
        ["apply configmaps two: 201"]
    );

    world
        .patch::<ConfigMap>("one", json!({"metadata": {"labels": null}, "data": null}))
        .await;
    assert_eq!(
        world.holds("one", "second").await.labels()[MANAGED_BY],
        "operator"
    );
    let lists: Vec<_> = world
        .traffic()
        .requests()
        .into_iter()
        .filter(|request| request.is("list", "configmaps"))
        .collect();
    assert!(
        lists.len() == 1 && lists[0].query.contains("managed-by%3Doperator"),
        "{lists:?}"
    );

    // The same pipeline, run again, finds nothing to do.
    world.settle().await;
    let (operator, writes, runs) = (
        running.operator.clone(),
        world.writes(),
        world.runs("a").len(),
    );
    running.stop().await;
    let _running = Running::new(operator);
    world.until_runs("a", runs + 1).await;
    world.settle().await;
    assert_eq!(world.writes(), writes);
}

#[tokio::test]
async fn independent_nodes_run_at_once_and_one_that_needs_both_waits_for_the_slower() {
    let (world, mut flow, pauses) = (
        World::new().await,
        Flow::new(),
        [Pause::new(), Pause::new()],
    );
    let steps = [0, 1].map(|index| {
        let step = flow.step(format!("step-{index}"), (), move |_, (), _| async move {
            pauses[index].here().await;
            Ok(index + 1)
        });
        step.node()
    });
    flow.apply("early", steps[0], copy("early"));
    flow.apply("sum", steps.to_vec(), |_, values| {
        config_map("sum", &(*values[0] * 10 + *values[1]).to_string())
    });
    world.flow(flow);
    world.create("a").await;
    pauses[0].reached().await;
    pauses[1].reached().await;
    pauses[0].release();
    world.get::<ConfigMap>("early").await;
    assert_eq!(world.names::<ConfigMap>().await, ["early"]);
    pauses[1].release();
    world.holds("sum", "12").await;
}

#[tokio::test]
async fn a_secret_is_created_once_and_its_child_reads_it_at_once_for_many_primaries() {
    let (world, mut flow, made) = (World::new().await, Flow::new(), leak(AtomicUsize::new(0)));
    let password = flow.create_once("password", (), |object, ()| {
        typed::<Secret>(json!({"metadata": {"name": object.name_any()}, "stringData": {"key": made.fetch_add(1, SeqCst).to_string()}}))
    });
    let password = password.node();
    flow.apply("digest", password, |object, password| {
        config_map(
            &object.name_any(),
            &format!("{}{}", json!(password.data), object.spec.value),
        )
    });
    let running = world.flow(flow);
    running.until_ready().await;
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "secrets");
    world
        .create_many((0..20).map(|index| format!("p{index}")))
        .await;
    for index in 0..20 {
        world.ready(&format!("p{index}")).await;
    }
    held.release();
    assert_eq!(world.failed_requests(), [""; 0]);

    let data = json!(world.get::<Secret>("p0").await.data);
    world
        .patch::<Secret>("p0", json!({"metadata": {"labels": null}}))
        .await;
    world.edit("p0", "second").await;
    world.holds("p0", &format!("{data}second")).await;
    let secret = world
        .wait_for("p0", |secret: &Secret| {
            secret.labels().contains_key(MANAGED_BY)
        })
        .await
        .unwrap();
    assert_eq!(json!(secret.data), data);
    world.delete::<Secret>("p0").await;
    world
        .wait_for("p0", |secret: &Secret| json!(secret.data) != data)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_desired_state_that_reads_the_live_object_never_writes_from_a_stale_one() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("kept", (), |object, ()| {
        let value = object.spec.value.clone();
        compute(|cx, live: Option<Arc<ConfigMap>>| async move {
            let origin = live.map_or(json!(format!("{} {value}", cx.state::<&str>()?)), |live| {
                json!(live.data)["origin"].clone()
            });
            Ok(typed(
                json!({"metadata": {"name": "kept"}, "data": {"value": value, "origin": origin}}),
            ))
        })
    });
    flow.apply("set", (), |object, ()| {
        let fresh = config_map("member", &object.spec.value);
        compute_all(|_, live: Vec<Arc<ConfigMap>>| async move {
            Ok(vec![live.first().map_or(fresh, |live| {
                config_map("member", value_of(live))
            })])
        })
    });
    world.start(
        world.controller_of().state("state"),
        full_stack().layer(flow),
        no_handler,
    );
    let origin = async |value| json!(world.holds("kept", value).await.data)["origin"].clone();
    world.create_ready("a").await;
    world.edit("a", "second").await;
    assert_eq!(origin("second").await, "state first");

    world.settle().await;
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world
        .patch::<ConfigMap>("kept", json!({"data": {"origin": "edited"}}))
        .await;
    world.edit("a", "third").await;
    assert_eq!(origin("third").await, "edited");
    held.release();
    world
        .patch::<ConfigMap>(
            "kept",
            json!({"metadata": {"labels": null}, "data": {"value": "damaged"}}),
        )
        .await;
    assert_eq!(origin("third").await, "edited");
    world.holds("member", "first").await;
    assert_eq!(logged("pass failed"), [""; 0]);
}

#[tokio::test]
async fn a_set_grows_shrinks_and_changes_and_prunes_nothing_of_others() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("items", (), many)
        .ready_when(|object, items| items.len() == object.spec.count.unwrap_or(0) as usize);
    flow.apply("single", (), |object, ()| {
        config_map(&object.name_any(), "")
    });
    world.flow(flow);
    world.create_ready("a").await;
    world.create_ready("b").await;
    // With our marks, but another's; and ours, but not a node's.
    let marks =
        json!({"labels": {MANAGED_BY: "operator"}, "annotations": {"lapstrake.dev/node": "items"}});
    let mut foreign = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": marks});
    foreign["metadata"]["name"] = "foreign".into();
    world.apply(&foreign).await.unwrap();
    let owners = world.get::<ConfigMap>("a").await.metadata.owner_references;
    foreign["metadata"] =
        json!({"name": "handler", "labels": marks["labels"], "ownerReferences": owners});
    world.apply(&foreign).await.unwrap();

    let runs = world.settled_runs("a").await;
    for count in [3, 1, 5, 0, 2] {
        world.set_count("a", count).await;
        world.ready("a").await;
        let items = (0..count).map(|index| format!("item-{index}"));
        let expected: Vec<_> = ["a", "b", "foreign", "handler"]
            .map(String::from)
            .into_iter()
            .chain(items)
            .collect();
        assert_eq!(world.names::<ConfigMap>().await, expected);
    }
    world.edit("a", "second").await;
    world.holds("item-0", "second").await;
    world.holds("item-1", "second").await;
    assert_eq!(
        (world.settled_runs("a").await, world.failed_requests().len()),
        (runs + 6, 0)
    );
}

#[tokio::test]
async fn a_renamed_dependent_is_deleted_even_if_it_lost_its_marks_and_one_that_moves_between_nodes_is_kept()
 {
    let world = World::new().await;
    let flow = |node: &str, with_extra: bool| {
        let mut flow = Flow::new();
        flow.apply(node, (), |object, ()| config_map(&object.spec.value, ""));
        if with_extra {
            flow.apply("extra", (), copy("extra"));
        }
        flow
    };
    let running = world.flow(flow("old", true));
    world.create_ready("a").await;
    world.edit("a", "second").await;
    world.ready("a").await;
    assert_eq!(world.names::<ConfigMap>().await, ["extra", "second"]);

    let held = world
        .traffic()
        .hold_requests(|request| request.name == "second");
    world
        .patch::<ConfigMap>(
            "second",
            json!({"metadata": {"labels": null, "annotations": null}}),
        )
        .await;
    held.reached().await.unwrap();
    world.edit("a", "third").await;
    let refused = world.traffic().fail(500, |request| {
        request.is("apply", "configmaps") && request.name == "second"
    });
    held.release();
    world.ready("a").await;
    refused.release();
    assert_eq!(world.names::<ConfigMap>().await, ["extra", "third"]);

    let uid = world.get::<ConfigMap>("third").await.uid();
    running.stop().await;
    world.flow(flow("new", false));
    world.wait_gone::<ConfigMap>("extra").await.unwrap();
    let moved = world.get::<ConfigMap>("third").await;
    assert_eq!(
        (moved.uid(), &*moved.annotations()["lapstrake.dev/node"]),
        (uid, "new")
    );
}

#[tokio::test]
async fn untyped_dependents_of_one_name_and_two_kinds_are_told_apart() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let untyped = |field: &'static str| {
        move |object: &Foo, ()| {
            typed::<DynamicObject>(
                json!({"metadata": {"name": "x"}, field: {"value": object.spec.value}}),
            )
        }
    };
    flow.apply("plain", (), untyped("data"))
        .of_kind(&Kind::new("v1", "ConfigMap", "configmaps"));
    flow.apply("secret", (), untyped("stringData"))
        .of_kind(&Kind::new("v1", "Secret", "secrets"))
        .only_if(is_on);
    world.flow(flow);
    world.create_ready("a").await;
    world.get::<Secret>("x").await;
    world.edit("a", "off").await;
    world.wait_gone::<Secret>("x").await.unwrap();
    world.holds("x", "off").await;
}

#[tokio::test]
async fn an_object_that_exists_is_taken_over_only_with_adopt() {
    let (world, mut flow) = (World::new().await, Flow::new());
    for name in ["adopted", "once", "refused"] {
        world.post(config_map(name, "theirs")).await;
    }
    flow.apply("adopts", (), copy("adopted")).adopt();
    flow.create_once("keeps", (), copy("once")).adopt();
    flow.create_once("asks", (), copy("refused"));
    world.flow(flow);
    world.create("a").await;
    assert!(
        world
            .says("a", "False Failed: asks: failed")
            .await
            .contains("it exists and has no controller")
    );
    assert_eq!(
        world
            .holds("adopted", "first")
            .await
            .owner_references()
            .len(),
        1
    );
    assert_eq!(
        world.holds("once", "theirs").await.owner_references().len(),
        1
    );
    assert_eq!(world.holds("refused", "theirs").await.metadata.labels, None);
}

#[tokio::test]
async fn read_only_nodes_gate_others_and_are_never_written() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let input = flow.read("input", (), Source::<ConfigMap>::new(), |object| {
        object.spec.value.clone()
    });
    let input = input
        .ready_when(|_, input| value_of(input) == "go")
        .delete_in_order()
        .node();
    let parts = flow.read_all(
        "parts",
        (),
        Source::<ConfigMap>::new().labels("part").by_label("part"),
    );
    let parts = parts.ready_when(|_, parts| parts.len() == 2).node();
    flow.apply("output", (input, parts), |_, (input, parts)| {
        let text = format!(
            "{}{}",
            value_of(&input),
            parts.iter().map(value_of).collect::<String>()
        );
        Secret {
            metadata: named("output"),
            type_: Some(text),
            ..Default::default()
        }
    });
    world.flow(flow);
    world.create("a").await;
    world
        .says(
            "a",
            "input: waiting (ConfigMap first is not there); parts: waiting",
        )
        .await;
    world.post(config_map("first", "wait")).await;
    world.says("a", "input: waiting (its condition").await;
    world
        .patch::<ConfigMap>("first", json!({"data": {"value": "go"}}))
        .await;
    world.says("a", "Waiting: parts: waiting").await;
    assert_eq!(world.names::<Secret>().await, [""; 0]);
    for (name, primary) in [("x", "a"), ("y", "other"), ("z", "a")] {
        let mut part = config_map(name, name);
        part.labels_mut().insert("part".into(), primary.into());
        world.post(part).await;
    }
    assert_eq!(world.get::<Secret>("output").await.type_.unwrap(), "goxz");
    world.delete_for_good("a").await;
    assert_eq!(world.deletes(), ["output"]);
    assert_eq!(
        world.requests(|request| request.is_write() && request.resource == "configmaps"),
        [""; 0]
    );
}

#[tokio::test]
async fn a_node_that_has_read_what_is_then_pruned_reads_again() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let items = flow.apply("items", (), many).node();
    let all = flow.read_all("all", items, Source::<ConfigMap>::new());
    all.ready_when(|object, all| all.len() == object.spec.count.unwrap_or(0) as usize);
    world.flow(flow);
    world.create("a").await;
    for count in [3, 1] {
        world.set_count("a", count).await;
        world.ready("a").await;
    }
}

#[tokio::test]
async fn a_read_node_s_object_serves_two_primaries_through_its_filter_and_a_set_run_by_hand_follows_it()
 {
    let (world, mut flow) = (World::new().await, Flow::new());
    let source =
        Source::<ConfigMap>::new().filter(lapstrake::Filter::new(|old: &ConfigMap, new| {
            old.data != new.data
        }));
    let count = flow.read("count", (), source, |_| "count").node();
    let secrets = |object: &Foo, count: Arc<ConfigMap>| {
        let secret = |index| Secret {
            metadata: named(&format!("{}-{index}", object.name_any())),
            ..Default::default()
        };
        Vec::from_iter((0..value_of(&count).parse().unwrap()).map(|index: usize| secret(index)))
    };
    flow.apply("secrets", count, secrets).delete_in_order();
    let by_hand = async |_, cx: Context| cx.run_workflow().await.map(|_| Action::Done);
    world.start(
        world.controller_of(),
        full_stack().layer(flow.by_hand()),
        by_hand,
    );
    world.post(config_map("count", "0")).await;
    world
        .create_many(["a", "b"].map(String::from).into_iter())
        .await;
    for count in [3, 1, 5, 0] {
        world
            .patch::<ConfigMap>("count", json!({"data": {"value": count.to_string()}}))
            .await;
        world.settle().await;
        let expected = Vec::from_iter(
            ["a", "b"]
                .iter()
                .flat_map(|name| (0..count).map(move |index| format!("{name}-{index}"))),
        );
        assert_eq!(world.names::<Secret>().await, expected);
    }
    let runs = world.settled_runs("a").await;
    world.label::<ConfigMap>("count", "yes").await;
    assert_eq!(world.settled_runs("a").await, runs);
}
