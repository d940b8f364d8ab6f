//! Label selectors, field selectors and shards.

use std::collections::{HashMap, HashSet};

use crate::support::*;

fn selecting(world: &World, selector: &str) -> Controller<Foo> {
    world.controller().primaries(Source::new().labels(selector))
}

async fn create_labelled(world: &World, name: &str, value: &str) {
    let mut object = Foo::new(
        name,
        FooSpec {
            value: "first".into(),
            count: None,
        },
    );
    object.labels_mut().insert("touched".into(), value.into());
    world.post(object).await;
}

#[tokio::test]
async fn the_controllers_selector_and_the_flags_both_narrow_the_primaries() {
    let world = World::new().await;
    world.create("a").await;
    for (name, value) in [("b", "x"), ("c", "z"), ("d", "y")] {
        create_labelled(world, name, value).await;
    }
    let controller = selecting(world, "touched in (x, y)").concurrency(1);
    launch(
        world.build(controller, filtered(), mirror),
        "--selector touched!=x",
    );
    world.served("d").await;
    assert_eq!(world.all_runs().len(), 1);
}

#[tokio::test]
async fn field_selectors_narrow_primaries_and_secondaries() {
    let world = World::new().await;
    for (name, kind) in [
        ("a", "Opaque"),
        ("b", "example.com/second,ary=1&x"),
        ("c", "example.com/primary"),
    ] {
        world
            .post(Secret {
                metadata: named(name),
                type_: Some(kind.into()),
                ..Default::default()
            })
            .await;
    }
    let source = |selector| Source::<Secret>::new().fields(selector);
    let controller = world
        .controller_of()
        .primaries(source("type=example.com/primary"));
    let controller = controller
        .watches(source(r"type=example.com/second\,ary\=1&x"))
        .concurrency(1);
    world.start(controller, filtered(), |_, cx: Context| async move {
        // Written, but outside both selectors, and so no more cached than before.
        cx.apply(Secret {
            metadata: named("d"),
            ..Default::default()
        })
        .await?;
        let names: Vec<String> = cx
            .list::<Secret>()
            .await?
            .iter()
            .map(|secret| secret.name_any())
            .collect();
        cx.apply(config_map("seen", &names.join(","))).await?;
        Result::<_>::Ok(Action::Done)
    });
    assert_eq!(value_of(&world.get("seen").await), "b,c");
    assert_eq!((world.runs("c").len(), world.all_runs().len()), (1, 1));
}

#[tokio::test]
async fn a_primary_that_leaves_the_selector_keeps_its_finalizer_unless_told_otherwise() {
    for release in [false, true] {
        let (world, cleanups) = (World::new().await, leak(AtomicUsize::new(0)));
        let finalizer = FinalizerLayer::new(FINALIZER).cleanup(move |object: Arc<Foo>, cx| {
            cleanups.fetch_add(1, SeqCst);
            no_handler(object, cx)
        });
        let finalizer = if release {
            finalizer.release_unwatched()
        } else {
            finalizer
        };
        world.start(
            selecting(world, "touched=in"),
            filtered().layer(finalizer),
            mirror,
        );
        for name in ["deleted", "leaver"] {
            create_labelled(world, name, "in").await;
            world.served(name).await;
        }
        world.delete::<Foo>("deleted").await;
        world.wait_gone::<Foo>("deleted").await.unwrap();
        world.label::<Foo>("leaver", "out").await;
        if release {
            world
                .wait_for("leaver", |object: &Foo| object.finalizers().is_empty())
                .await
                .unwrap();
        } else {
            assert!(until_logged("keeps its finalizer").await.contains("leaver"));
            assert_eq!(world.get::<Foo>("leaver").await.finalizers(), [FINALIZER]);
        }
        assert_eq!(
            (cleanups.load(SeqCst), logged("keeps its finalizer").len()),
            (1, usize::from(!release))
        );
        world.edit("leaver", "back").await;
        world.label::<Foo>("leaver", "in").await;
        assert_eq!(world.served("leaver").await.finalizers(), [FINALIZER]);

        // Deleted while outside, it goes at once if it was released, and otherwise when it is selected again.
        world.label::<Foo>("leaver", "out").await;
        if release {
            world
                .wait_for("leaver", |object: &Foo| object.finalizers().is_empty())
                .await
                .unwrap();
            world.delete::<Foo>("leaver").await;
        } else {
            world.delete::<Foo>("leaver").await;
            world.label::<Foo>("leaver", "in").await;
        }
        world.wait_gone::<Foo>("leaver").await.unwrap();
        assert_eq!(cleanups.load(SeqCst), if release { 1 } else { 2 });
    }
}

#[tokio::test]
async fn three_shards_serve_each_object_once_and_repair_every_child() {
    let world = World::new().await;
    let served = leak(Mutex::new(HashMap::<String, HashSet<u32>>::new()));
    let applies = leak(AtomicUsize::new(0));
    let _shards = [0, 1, 2].map(|shard| {
        let handler = move |object: Arc<Foo>, cx: Context| async move {
            served
                .lock()
                .entry(object.name_any())
                .or_default()
                .insert(shard);
            cx.apply_owned(config_map(&object.name_any(), "wanted"))
                .await?;
            applies.fetch_add(1, SeqCst);
            Result::<_>::Ok(Action::Done)
        };
        launch(
            world.controller().build(filtered(), handler),
            &format!("--shard {shard}/3 --leader-elect"),
        )
    });
    let names = || (0..600).map(|n| format!("foo-{n}"));
    let all_wanted = || async {
        let children = kube::Api::<ConfigMap>::default_namespaced(world.admin())
            .list(&Default::default())
            .await
            .unwrap();
        let count = children
            .iter()
            .filter(|child| value_of(child) == "wanted")
            .count();
        (count == 600).then_some(()).ok_or(count)
    };
    world.create_many(names()).await;
    // Polling with a list of 600 objects would slow the operators down, so count their calls first.
    until("600 applies", || applies.load(SeqCst) >= 600).await;
    eventually("every child", all_wanted).await.unwrap();
    let damage = |name: String| async move {
        world
            .patch::<ConfigMap>(&name, json!({"data": {"value": "drift"}}))
            .await
    };
    futures::StreamExt::for_each_concurrent(futures::stream::iter(names()), 8, damage).await;
    until("600 more applies", || applies.load(SeqCst) >= 1200).await;
    eventually("every repair", all_wanted).await.unwrap();

    assert!(served.lock().values().all(|shards| shards.len() == 1));
    for shard in 0..3 {
        assert!(
            served
                .lock()
                .values()
                .filter(|shards| shards.contains(&shard))
                .count()
                > 120
        );
    }
    let leases = world
        .names::<k8s_openapi::api::coordination::v1::Lease>()
        .await;
    assert_eq!(
        leases,
        ["operator-0-of-3", "operator-1-of-3", "operator-2-of-3"]
    );
    for request in world
        .traffic()
        .requests()
        .iter()
        .filter(|request| matches!(request.verb, "list" | "watch"))
    {
        assert_eq!(
            request.query.contains("shardSelector=shardRange"),
            request.resource == "foos",
            "{request}"
        );
    }
}

#[tokio::test]
async fn malformed_selectors_are_refused_with_the_cause() {
    let world = World::new().await;
    for (source, cause) in [
        (Source::<Foo>::new().labels("a=b&limit=1"), "a=b&limit=1"),
        (Source::new().labels("a in (b"), "label selector"),
        (Source::new().fields("type"), "field selector"),
        (
            Source::new().in_namespaces(["a"]),
            "set those on the controller",
        ),
    ] {
        let error = world
            .controller()
            .primaries(source)
            .build(filtered(), no_handler)
            .unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause]);
    }
    let unknown = world
        .controller()
        .primaries(Source::new().fields("spec.nothing=1"));
    let error = launch(unknown.build(filtered(), no_handler), "")
        .failure()
        .await;
    assert_says(
        &error,
        ErrorKind::Api,
        &["field label not supported: spec.nothing"],
    );
}
