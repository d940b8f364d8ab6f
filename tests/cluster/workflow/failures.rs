//! Nodes that fail.

use lapstrake::layers::retry::permanent;

use super::*;

#[tokio::test]
async fn a_failure_or_a_panic_blocks_only_what_comes_after_it_and_all_are_gathered() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let is_broken = |object: &Foo| object.spec.value == "first";
    let fails = flow.apply("fails", (), move |object, ()| {
        if is_broken(object) {
            Err("no luck")
        } else {
            Ok(config_map("x", ""))
        }
    });
    let fails = fails.node();
    flow.apply("after", fails, copy("after"));
    flow.step("panics", (), move |object, (), _| async move {
        assert!(!is_broken(&object), "oops");
        Ok(())
    });
    let sound = flow.apply("sound", (), copy("sound")).node();
    let doubt = flow
        .apply("doubt", sound, copy("doubt"))
        .only_if(move |object| !is_broken(object) || panic!("unsure"))
        .node();
    flow.apply("after doubt", doubt, copy("after-doubt"));
    flow.apply("sibling", sound, copy("sibling"));
    world.flow(flow);
    world.create("a").await;
    assert_eq!(
        world.says("a", "False").await,
        "False Failed: fails: failed (no luck); after: blocked by fails; panics: failed (panicked: oops); \
         doubt: failed (panicked: unsure); after doubt: blocked by doubt"
    );
    assert_eq!(world.names::<ConfigMap>().await, ["sibling", "sound"]);
    until_logged(
        "node fails failed: no luck; node panics failed: panicked: oops; node doubt failed",
    )
    .await;
    assert!(world.runs("a").is_empty());

    world.edit("a", "second").await;
    world.ready("a").await;
    // A condition that cannot answer deletes nothing.
    world.edit("a", "first").await;
    world.says("a", "doubt: failed").await;
    assert_eq!(world.deletes(), [""; 0]);
}

#[tokio::test]
async fn tolerated_failures_reach_the_handler_but_a_failed_deletion_keeps_the_finalizer() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.step("broken", (), async |_, (), _| {
        Err::<(), _>("no luck".into())
    });
    flow.apply("child", (), copy("child")).delete_in_order();
    world.start(
        world.controller_of(),
        full_stack().layer(flow.tolerate_failures()),
        |_, cx: Context| async move {
            let report = cx.report()?;
            cx.set_status(
                json!({"value": format!("{}, {}", report.all_ready(), report.failures().unwrap())}),
            )?;
            Result::<_>::Ok(Action::Done)
        },
    );
    world.create("a").await;
    world.shows("a", "false, node broken failed: no luck").await;
    until_logged("going on with failed nodes").await;
    assert_eq!(world.settled_runs("a").await, 1);

    let refused = world
        .traffic()
        .fail(500, |request| request.verb == "delete");
    world.delete::<Foo>("a").await;
    world
        .says("a", "False Failed: child: failed (cannot delete")
        .await;
    refused.release();
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}

#[tokio::test]
async fn a_pass_is_retried_unless_every_failure_is_permanent() {
    let (world, mut flow, tries) = (World::new().await, Flow::new(), leak(AtomicUsize::new(0)));
    flow.step("hopeless", (), async |_, (), _| {
        Err::<(), _>(permanent("bad spec").into())
    });
    flow.step("flaky", (), move |_, (), _| async move {
        if tries.fetch_add(1, SeqCst) < 2 {
            Err("busy".into())
        } else {
            Ok(())
        }
    });
    world.flow(flow);
    world.create("a").await;
    until_logged("asking for no further retry").await;
    assert_eq!(tries.load(SeqCst), 3);
}

#[tokio::test]
async fn a_handler_s_failure_takes_the_ready_condition_back_and_the_condition_can_be_left_out() {
    let world = World::new().await;
    let running = world.start(
        world.controller_of(),
        full_stack().layer(Flow::new()),
        failing,
    );
    world.create("a").await;
    assert_eq!(world.says("a", "False").await, "False Failed: out of order");
    running.stop().await;
    world.flow(Flow::new().without_ready_condition());
    world.create("b").await;
    let served = world
        .wait_for("b", |object: &Foo| {
            object.status().observed_generation.is_some()
        })
        .await
        .unwrap();
    assert_eq!(served.status().conditions, None);
}

#[tokio::test]
async fn objects_with_no_name_one_name_or_out_of_reach_are_refused_by_the_names_of_their_nodes() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("nameless", (), |_, ()| ConfigMap::default());
    let first = flow
        .apply("first", (), |_, ()| config_map("same", "first"))
        .node();
    flow.apply("second", first, |_, _| config_map("same", "second"));
    flow.apply("twice", (), |_, ()| {
        vec![config_map("twin", "1"), config_map("twin", "2")]
    });
    flow.apply("far", (), |_, ()| {
        typed::<ConfigMap>(json!({"metadata": {"name": "x", "namespace": "far"}}))
    });
    world.flow(flow);
    world.create("a").await;
    let line = world.says("a", "False").await;
    for part in [
        r#"a ConfigMap for node "nameless": it has no name"#,
        r#"/same for node "second": node "first" wants it too"#,
        r#"/twin for node "twice": its set has that name twice"#,
        r#"far/x for node "far": the node does not reach that namespace; add `.in_namespaces"#,
    ] {
        assert!(line.contains(part), "{line}");
    }
    assert_eq!(
        world.requests(|request| request.is("apply", "configmaps")),
        ["apply configmaps same: 201"]
    );
}
