//! What a workflow does when its primary is deleted.

use lapstrake::layers::workflow::Readiness;

use super::*;

#[tokio::test]
async fn what_is_left_to_the_garbage_collector_costs_no_request() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let first = flow.apply("first", (), copy("first")).node();
    flow.apply("second", first, copy("second"));
    world.flow(flow);
    world.create_ready("a").await;
    world.settle().await;
    let before = world.requests(|_| true).len();
    world.delete_for_good("a").await;
    world.settle().await;
    assert_eq!(
        world
            .requests(|request| request.verb != "watch")
            .last()
            .unwrap(),
        "patch foos a: 200"
    );
    assert_eq!(world.requests(|_| true).len(), before + 1);
}

#[tokio::test]
async fn ordered_deletion_goes_backwards_and_waits_for_each_to_be_gone() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let collected = flow.apply("collected", (), copy("collected")).node();
    let parent = flow
        .apply("parent", collected, copy("parent"))
        .delete_in_order()
        .node();
    let child = flow.apply("child", parent, copy("child")).node();
    flow.apply("items", child, many);
    world.flow(flow);
    world.create("a").await;
    world.set_count("a", 1).await;
    world.ready("a").await;
    world
        .set_finalizers::<ConfigMap>("child", &["other.example.com/hold"])
        .await;
    world.delete::<Foo>("a").await;
    world
        .says(
            "a",
            "False Terminating: parent: blocked by child; child: deleting",
        )
        .await;
    world.settle().await;
    assert_eq!(world.deletes(), ["item-0", "child"]);
    world.set_finalizers::<ConfigMap>("child", &[]).await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(world.deletes(), ["item-0", "child", "parent"]);
}

#[tokio::test]
async fn deleted_when_says_when_a_node_counts_as_gone() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let gated = flow
        .apply("gated", (), copy("gated"))
        .deleted_when(|object, _| match object.annotations().get("drained") {
            Some(_) => Readiness::Ready,
            None => Readiness::Waiting("still draining".into()),
        });
    let gated = gated.node();
    flow.apply("lingering", gated, copy("lingering"))
        .deleted_when(|_, left| left.is_some_and(|left| value_of(left) == "done"));
    world.flow(flow);
    world.create_ready("a").await;
    world
        .set_finalizers::<ConfigMap>("lingering", &["other.example.com/hold"])
        .await;
    world.delete::<Foo>("a").await;
    world.says("a", "lingering: deleting").await;
    world
        .patch::<ConfigMap>("lingering", json!({"data": {"value": "done"}}))
        .await;
    world.says("a", "gated: deleting (still draining)").await;
    world.annotate::<Foo>("a", "drained", "yes").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(world.names::<ConfigMap>().await, ["lingering"]);
}

#[tokio::test]
async fn a_workflow_that_is_run_by_hand_waits_for_the_call_and_still_deletes_in_order() {
    for with_cleanup in [false, true] {
        let (world, mut flow, cleaned) = (
            World::new().await,
            Flow::new(),
            leak(Mutex::new(Vec::new())),
        );
        flow.apply("child", (), copy("child")).delete_in_order();
        let cleanup = move |_, cx: Context| async move {
            let report = cx.run_workflow().await?;
            cleaned.lock().push(format!("{report:?}"));
            Result::<_>::Ok(Action::Done)
        };
        let finalizer = FinalizerLayer::new(FINALIZER);
        let stack = filtered().layer(if with_cleanup {
            finalizer.cleanup(cleanup)
        } else {
            finalizer
        });
        world.start(
            world.controller_of(),
            stack.layer(flow.by_hand()),
            |object: Arc<Foo>, cx: Context| async move {
                assert_says(
                    &cx.report().unwrap_err(),
                    ErrorKind::Usage,
                    &["no workflow has run"],
                );
                if object.spec.value == "go" {
                    cx.run_workflow().await?;
                }
                show(&object, &cx, &object.spec.value).await
            },
        );
        world.create("a").await;
        world.shows("a", "first").await;
        assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
        world.edit("a", "go").await;
        world.holds("child", "go").await;
        world.delete_for_good("a").await;
        assert_eq!(world.deletes(), ["child"]);
        assert_eq!(
            *cleaned.lock(),
            vec![r#"{"child": Deleted}"#; usize::from(with_cleanup)]
        );
    }
}
