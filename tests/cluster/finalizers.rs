//! Adding, keeping and releasing finalizers.

use kube::{
    Api,
    api::{Patch, PatchParams},
};

use crate::support::*;

/// A layer whose cleanup counts its calls.
fn counting<K: Object>(name: &str) -> (FinalizerLayer<K>, &'static AtomicUsize) {
    let cleanups = leak(AtomicUsize::new(0));
    let cleanup = move |object, cx| {
        cleanups.fetch_add(1, SeqCst);
        no_handler(object, cx)
    };
    (FinalizerLayer::new(name).cleanup(cleanup), cleanups)
}

async fn create_with(world: &World, finalizers: &[&str]) {
    let mut object = Foo::new("a", FooSpec::default());
    object
        .finalizers_mut()
        .extend(finalizers.iter().map(ToString::to_string));
    world.post(object).await;
}

#[tokio::test]
async fn the_first_run_has_the_finalizer_and_a_deletion_runs_the_cleanup() {
    let (world, (layer, cleanups)) = (World::new().await, counting(FINALIZER));
    world.run(filtered().layer(layer), mirror).await;
    world.create("a").await;
    world.served("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    assert_eq!(
        world.runs("a")[0].object["metadata"]["finalizers"],
        json!([FINALIZER])
    );

    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(
        (world.settled_runs("a").await, cleanups.load(SeqCst)),
        (1, 1)
    );
    assert_eq!(
        world.writes(),
        [
            "patch foos a: 200",
            "apply configmaps a: 201",
            "apply foos/status a: 200",
            "patch foos a: 200"
        ]
    );
    assert_eq!(world.requests(|request| request.verb == "get"), [""; 0]);
}

#[tokio::test]
async fn a_cleanup_that_says_not_yet_keeps_the_finalizer_and_is_no_failure() {
    let (world, rounds) = (World::new().await, leak(Mutex::new(Vec::new())));
    let cleanup = move |_, cx: Context| async move {
        let held = world.get::<Foo>("a").await.finalizers() == [FINALIZER];
        rounds.lock().push((held, cx.attempt()));
        Result::<_>::Ok(if rounds.lock().len() < 3 {
            Action::Requeue(20 * MS)
        } else {
            Action::Done
        })
    };
    world
        .run(
            ServiceBuilder::new()
                .layer(TraceLayer::new())
                .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup)),
            no_handler,
        )
        .await;
    world.create("a").await;
    world.settle().await;
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(*rounds.lock(), [(true, 0); 3]);
    assert_eq!(logged("WARN"), [""; 0]);
}

#[tokio::test]
async fn a_failed_cleanup_is_retried_and_a_layer_below_can_hold_the_release() {
    let (world, calls, frozen) = (
        World::new().await,
        leak(AtomicUsize::new(0)),
        leak(AtomicBool::new(true)),
    );
    let cleanup = move |object, cx| async move {
        if calls.fetch_add(1, SeqCst) == 0 {
            failing(object, cx).await
        } else {
            no_handler(object, cx).await
        }
    };
    let freeze = move |req: Request<Foo>, next: Next<Foo>| async move {
        if frozen.load(SeqCst) && req.phase() == Phase::Terminating {
            Ok(Action::Skipped)
        } else {
            next.run(req).await
        }
    };
    let retry = RetryLayer::new().policy(|_, _: &_| Some(MS));
    world
        .run(
            ServiceBuilder::new()
                .layer(retry)
                .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup))
                .layer(from_fn(freeze)),
            no_handler,
        )
        .await;
    world.create("a").await;
    world.settle().await;
    world.delete::<Foo>("a").await;
    world.settle().await;
    assert_eq!(calls.load(SeqCst), 0);

    frozen.store(false, SeqCst);
    world.label::<Foo>("a", "thaw").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(calls.load(SeqCst), 2);
}

#[tokio::test]
async fn ours_is_released_although_another_went_during_the_cleanup() {
    let (world, pause) = (World::new().await, Pause::new());
    let cleanup = move |_, _| async move {
        pause.here().await;
        Result::<_>::Ok(Action::Done)
    };
    world
        .run(
            filtered().layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup)),
            no_handler,
        )
        .await;
    create_with(
        world,
        &[
            "other.example.com/first",
            FINALIZER,
            "other.example.com/last",
        ],
    )
    .await;
    world.delete::<Foo>("a").await;
    pause.reached().await;
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "foos");
    world
        .patch::<Foo>(
            "a",
            json!({"metadata": {"finalizers": [FINALIZER, "other.example.com/last"]}}),
        )
        .await;
    pause.release();
    world
        .wait_for("a", |object: &Foo| {
            object.finalizers() == ["other.example.com/last"]
        })
        .await
        .unwrap();
    held.release();
    world.settle().await;
    assert_eq!(pause.arrivals(), 1);
    assert_eq!(logged("WARN"), [""; 0]);
}

#[tokio::test]
async fn two_controllers_add_and_release_at_once_and_touch_only_their_own() {
    let world = World::new().await;
    let names = ["test.example.com/one", "test.example.com/two"];
    for name in names {
        let pipeline = world.controller().build(
            ServiceBuilder::new().layer(counting::<Foo>(name).0),
            no_handler,
        );
        launch(pipeline, "");
    }
    for _ in 0..10 {
        // Both patches are made from one version before either is sent.
        let adding = world
            .traffic()
            .hold_requests(|request| request.is("patch", "foos"))
            .times(2);
        world.create("a").await;
        until("both to add", || adding.hits() == 2).await;
        adding.release();
        let mut both = world
            .wait_for("a", |object: &Foo| object.finalizers().len() >= 2)
            .await
            .unwrap();
        both.finalizers_mut().sort();
        assert_eq!(both.finalizers(), names);

        let removes =
            |request: &lapstrake::testkit::Exchange| request.body.to_string().contains("remove");
        let releasing = world.traffic().hold_requests(removes).times(2);
        world.delete::<Foo>("a").await;
        until("both to release", || releasing.hits() == 2).await;
        releasing.release();
        world.wait_gone::<Foo>("a").await.unwrap();
    }
    assert!(world.failed_requests().len() >= 20);
    assert_eq!(logged("WARN"), [""; 0]);
}

#[tokio::test]
async fn a_built_in_primary_gets_a_finalizer_and_a_cleanup() {
    let (world, (layer, cleanups)) = (World::new().await, counting::<Service>(FINALIZER));
    world.start(
        world.controller_of(),
        ServiceBuilder::new().layer(layer),
        no_handler,
    );
    world
        .apply_yaml("{apiVersion: v1, kind: Service, metadata: {name: a}, spec: {clusterIP: None}}")
        .await
        .unwrap();
    world
        .wait_for("a", |service: &Service| service.finalizers() == [FINALIZER])
        .await
        .unwrap();
    world.delete::<Service>("a").await;
    world.wait_gone::<Service>("a").await.unwrap();
    assert_eq!(cleanups.load(SeqCst), 1);
}

#[tokio::test]
async fn neither_the_finalizer_nor_a_spec_under_the_same_manager_erases_the_other() {
    // The second case is an object that an earlier operator left, with the finalizer applied beside the spec.
    for applied_finalizers in [None, Some(vec![FINALIZER.to_owned()])] {
        let world = World::new().await;
        let mut object = Foo::new(
            "a",
            FooSpec {
                value: "first".into(),
                count: None,
            },
        );
        object.metadata.finalizers = applied_finalizers;
        let api = Api::<Foo>::default_namespaced(world.admin());
        api.patch("a", &PatchParams::apply("operator"), &Patch::Apply(&object))
            .await
            .unwrap();

        let stack = ServiceBuilder::new().layer(FinalizerLayer::new(FINALIZER));
        let (seen, applied) = world
            .in_pass(world.controller(), stack, |object, cx| async move {
                let applied = cx
                    .apply(Foo::new(
                        "a",
                        FooSpec {
                            value: "second".into(),
                            count: None,
                        },
                    ))
                    .await?;
                Ok((object, applied.object()?))
            })
            .await;
        assert_eq!(
            (&*seen.spec.value, seen.finalizers()),
            ("first", &[FINALIZER.to_owned()][..])
        );
        assert_eq!(
            (&*applied.spec.value, applied.finalizers()),
            ("second", &[FINALIZER.to_owned()][..])
        );
    }
}

#[tokio::test]
async fn an_older_finalizer_is_replaced_on_live_objects_and_released_on_terminating_ones() {
    let (world, (layer, cleanups)) = (World::new().await, counting(FINALIZER));
    create_with(world, &["legacy", "other.example.com/hold"]).await;
    let mut terminating = Foo::new("b", FooSpec::default());
    terminating.finalizers_mut().push("legacy".into());
    world.post(terminating).await;
    world.delete::<Foo>("b").await;

    world
        .run(
            ServiceBuilder::new().layer(layer.replaces("legacy")),
            no_handler,
        )
        .await;
    world
        .wait_for("a", |object: &Foo| {
            object.finalizers() == ["other.example.com/hold", FINALIZER]
        })
        .await
        .unwrap();
    world.wait_gone::<Foo>("b").await.unwrap();
    assert_eq!(cleanups.load(SeqCst), 1);
}

#[tokio::test]
async fn an_object_deleted_before_it_gets_the_finalizer_is_not_handled() {
    for others in [&[][..], &["other.example.com/hold"]] {
        let (world, (layer, cleanups)) = (World::new().await, counting(FINALIZER));
        world
            .run(ServiceBuilder::new().layer(layer), no_handler)
            .await;
        let held = world
            .traffic()
            .hold_requests(|request| request.is("patch", "foos"));
        create_with(world, others).await;
        held.reached().await.unwrap();
        world.delete::<Foo>("a").await;
        held.release();
        assert_eq!(
            (world.settled_runs("a").await, cleanups.load(SeqCst)),
            (0, 0)
        );
        assert_eq!(
            world
                .find::<Foo>("a")
                .await
                .map(|object| object.finalizers().to_vec())
                .unwrap_or_default(),
            others
        );
        assert_eq!(logged("WARN"), [""; 0]);
    }
}

#[tokio::test]
async fn a_late_release_leaves_the_successor_alone() {
    let (world, (layer, _)) = (World::new().await, counting(FINALIZER));
    world
        .run(ServiceBuilder::new().layer(layer), no_handler)
        .await;
    create_with(world, &[FINALIZER]).await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("patch", "foos"));
    world.delete::<Foo>("a").await;
    held.reached().await.unwrap();
    world
        .patch::<Foo>("a", json!({"metadata": {"finalizers": null}}))
        .await;
    create_with(world, &[FINALIZER]).await;
    let successor: Foo = world.get("a").await;
    held.release();
    world.settle().await;
    assert_eq!(world.get::<Foo>("a").await.metadata, successor.metadata);
}

#[tokio::test]
async fn status_writes_in_a_cleanup_do_not_bring_the_next_round_forward() {
    let (world, rounds) = (World::new().await, leak(Mutex::new(Vec::new())));
    let cleanup = move |object: Arc<Foo>, cx: Context| async move {
        rounds.lock().push(std::time::Instant::now());
        let count = object.status().count.unwrap_or(0) + 1;
        cx.apply_status(&object, json!({"count": count})).await?;
        Result::<_>::Ok(if count < 3 {
            Action::Requeue(150 * MS)
        } else {
            Action::Done
        })
    };
    world
        .run(
            filtered().layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup)),
            no_handler,
        )
        .await;
    world.create("a").await;
    world.settle().await;
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    let rounds = rounds.lock();
    assert!(
        rounds.len() == 3 && rounds.windows(2).all(|pair| pair[1] - pair[0] >= 150 * MS),
        "{rounds:?}"
    );
}
