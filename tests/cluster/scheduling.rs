//! When passes run.

use futures::future::join_all;
use kube::api::{DeleteParams, Preconditions};

use crate::support::*;

#[tokio::test]
async fn a_primary_gets_its_child_and_a_status_that_follows_its_generation() {
    let world = World::new().await;
    world.run(ServiceBuilder::new(), mirror).await;
    let created = world.create("a").await;
    assert_eq!(
        world.served("a").await.status().observed_generation,
        Some(1)
    );
    let child: ConfigMap = world.get("a").await;
    assert_eq!(value_of(&child), "first");
    assert_eq!(
        (
            child.owner_references()[0].controller,
            Some(&child.owner_references()[0].uid)
        ),
        (Some(true), created.uid().as_ref())
    );

    world.edit("a", "second").await;
    assert_eq!(
        world.served("a").await.status().observed_generation,
        Some(2)
    );
    assert_eq!(value_of(&world.get("a").await), "second");
}

#[tokio::test]
async fn with_no_filter_a_status_write_brings_one_more_pass() {
    let world = World::new().await;
    world
        .run(ServiceBuilder::new(), |object, cx| async move {
            if object.name_any() == "writes" {
                cx.apply_status(&object, object.served()).await?;
            }
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.create("writes").await;
    world.create("idle").await;
    assert_eq!(
        (world.settled_runs("writes").await, world.runs("idle").len()),
        (2, 1)
    );
}

#[tokio::test]
async fn edits_during_a_pass_bring_one_more_that_sees_the_last() {
    let (world, pause) = (World::new().await, Pause::new());
    world
        .run(ServiceBuilder::new(), move |_, _| async move {
            pause.here().await;
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.create("a").await;
    pause.reached().await;
    for value in ["second", "third", "last"] {
        world.edit("a", value).await;
    }
    world.sync().await;
    pause.release();
    assert_eq!(world.settled_runs("a").await, 2);
    assert_eq!(world.runs("a")[1].object["spec"]["value"], "last");
}

#[tokio::test]
async fn a_burst_of_creations_edits_and_deletions_converges() {
    let world = World::new().await;
    let cleanup = |object: Arc<Foo>, cx: Context| async move {
        cx.delete(&config_map(&object.name_any(), "")).await?;
        Result::<_>::Ok(Action::Done)
    };
    world
        .run(
            ServiceBuilder::new()
                .layer(RetryLayer::new())
                .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup)),
            mirror,
        )
        .await;
    let names: Vec<String> = (10..60).map(|n| format!("foo-{n}")).collect();
    world.create_many(names.iter().cloned()).await;
    let (kept, deleted) = names.split_at(20);
    // With no precondition, the server can remove an object that gains its first finalizer at the same moment.
    let foos = kube::Api::<Foo>::default_namespaced(world.admin());
    let delete = async |name: &String| {
        let attempt = || async {
            let preconditions = Preconditions {
                resource_version: foos.get(name).await?.resource_version(),
                uid: None,
            };
            foos.delete(
                name,
                &DeleteParams::background().preconditions(preconditions),
            )
            .await
        };
        eventually("a deletion", attempt).await.unwrap()
    };
    tokio::join!(
        join_all(kept.iter().map(|name| world.edit(name, "second"))),
        join_all(deleted.iter().map(delete))
    );
    for name in kept {
        assert_eq!(world.served(name).await.spec.value, "second");
    }
    world.settle().await;
    assert_eq!(world.names::<Foo>().await, kept);
    assert_eq!(world.names::<ConfigMap>().await, kept);
}

#[tokio::test]
async fn a_requeue_keeps_passes_coming_at_its_pace() {
    let world = World::new().await;
    world
        .run(ServiceBuilder::new(), |_, _| async {
            Result::<_>::Ok(Action::Requeue(50 * MS))
        })
        .await;
    world.create("a").await;
    assert!(
        world
            .until_runs("a", 5)
            .await
            .windows(2)
            .all(|pair| pair[1].at - pair[0].at >= 50 * MS)
    );
}

#[tokio::test]
async fn the_maximum_interval_brings_passes_with_no_event() {
    let world = World::new().await;
    world.start(
        world.controller().max_interval(50 * MS),
        ServiceBuilder::new(),
        no_handler,
    );
    world.create("a").await;
    assert!(
        world
            .until_runs("a", 4)
            .await
            .windows(2)
            .all(|pair| pair[1].at - pair[0].at >= 45 * MS)
    );
}

#[tokio::test]
async fn debounce_holds_a_change_back() {
    let world = World::new().await;
    world.start(
        world.controller().debounce(200 * MS),
        ServiceBuilder::new(),
        no_handler,
    );
    world.mark_primaries().await;
    let before = std::time::Instant::now();
    world.create("a").await;
    assert!(world.until_runs("a", 1).await[0].at - before >= 200 * MS);
}

#[tokio::test]
async fn a_pass_can_leave_its_status_to_the_one_that_is_due() {
    let (world, pause) = (World::new().await, Pause::new());
    world
        .run(ServiceBuilder::new(), move |object, cx| async move {
            cx.apply_owned(config_map("a", "fixed")).await?;
            pause.here().await;
            if !cx.is_another_pass_due() && object.status() != object.served() {
                cx.apply_status(&object, object.served()).await?;
            }
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.create("a").await;
    pause.reached().await;
    world.edit("a", "second").await;
    world.sync().await;
    pause.release();
    world.served("a").await;
    world.settle().await;
    assert_eq!(
        world.requests(|request| request.resource == "foos/status"),
        ["apply foos/status a: 200"]
    );
}

#[tokio::test]
async fn the_rate_limit_postpones_and_merges_edits() {
    let (world, pause) = (World::new().await, Pause::new());
    let began = std::time::Instant::now();
    world
        .run(
            ServiceBuilder::new().layer(RateLimitLayer::new(1, 1500 * MS)),
            move |_, _| async move {
                pause.here().await;
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    world.create("a").await;
    pause.reached().await;
    for n in 1..=5 {
        world.edit("a", &format!("edit {n}")).await;
    }
    world.sync().await;
    pause.release();
    let runs = world.until_runs("a", 2).await;
    assert_eq!(runs[1].object["spec"]["value"], "edit 5");
    assert!(runs[1].at - began >= 1500 * MS);
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn the_overall_rate_limit_drops_no_primary() {
    let world = World::new().await;
    world.create_many((0..6).map(|n| format!("foo-{n}"))).await;
    let began = std::time::Instant::now();
    world
        .run(
            ServiceBuilder::new().layer(RateLimitLayer::new(10, HOUR).overall(2, 200 * MS)),
            no_handler,
        )
        .await;
    until("six runs", || world.all_runs().len() == 6).await;
    assert!(world.all_runs()[5].at - began >= 400 * MS);
}

#[tokio::test]
async fn a_re_created_object_is_new_and_inherits_nothing() {
    for watch_is_held in [false, true] {
        let (world, passes_seen) = (World::new().await, leak(Mutex::new(Vec::new())));
        let stack = ServiceBuilder::new()
            .layer(RateLimitLayer::new(1, HOUR))
            .layer(RetryLayer::new().policy(|_, _: &_| Some(HOUR)));
        world
            .run(stack, move |object, cx| {
                passes_seen
                    .lock()
                    .push(cx.object_state::<AtomicUsize>().fetch_add(1, SeqCst));
                failing(object, cx)
            })
            .await;
        world.create("a").await;
        world.until_runs("a", 1).await;

        let held = watch_is_held.then(|| {
            world
                .traffic()
                .hold_events(|watch| watch.resource == "foos")
        });
        world.delete::<Foo>("a").await;
        let successor = world.create("a").await;
        if held.is_some() {
            world
                .traffic()
                .expire_watches(|watch| watch.resource == "foos")
                .await
                .unwrap();
        }
        let runs = world.until_runs("a", 2).await;
        assert_eq!(runs[1].object["metadata"]["uid"], json!(successor.uid()));
        assert_eq!(
            (world.attempts("a"), passes_seen.lock().clone()),
            (vec![0, 0], vec![0, 0])
        );
    }
}

#[tokio::test]
async fn a_re_created_object_waits_for_its_predecessors_pass() {
    let (world, pause) = (World::new().await, Pause::new());
    world
        .run(ServiceBuilder::new(), move |_, _| async move {
            pause.here().await;
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.create("a").await;
    pause.reached().await;
    world.delete::<Foo>("a").await;
    world.create("a").await;
    world.sync().await;
    assert_eq!(pause.arrivals(), 1);
    pause.release();
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn under_load_no_object_is_lost() {
    let (world, busiest) = (World::new().await, leak(AtomicUsize::new(0)));
    let names: Vec<String> = (0..100).map(|n| format!("foo-{n}")).collect();
    world.start(
        world.controller().concurrency(2),
        ServiceBuilder::new(),
        move |object: Arc<Foo>, cx| async move {
            busiest.fetch_max(world.probe.in_flight.lock().len(), SeqCst);
            if object.status() != object.served() {
                mirror(object, cx).await?;
            }
            Result::<_>::Ok(Action::Requeue(200 * MS))
        },
    );
    world.create_many(names.iter().cloned()).await;
    for round in [["one", "two"].as_slice(), &["later"]] {
        for value in round {
            join_all(names.iter().map(|name| world.edit(name, value))).await;
        }
        for name in &names {
            world.served(name).await;
        }
    }
    assert_eq!(busiest.load(SeqCst), 2);
    assert!(!world.probe.overlapped.load(SeqCst));
}

#[tokio::test]
async fn objects_that_panic_hang_or_sleep_for_years_hurt_no_other() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(RetryLayer::new().policy(|_, _: &_| Some(MS)).max_retries(1))
        .timeout(200 * MS);
    world.start(
        world.controller().concurrency(1),
        stack,
        |object: Arc<Foo>, _| async move {
            match object.name_any().as_str() {
                "panics" => panic!("a bug in the handler"),
                "hangs" => std::future::pending().await,
                "sleeps" => Result::<_>::Ok(Action::Requeue(10 * 365 * 24 * HOUR)),
                "sleeps-for-ever" => Ok(Action::Requeue(Duration::MAX)),
                _ => Ok(Action::Done),
            }
        },
    );
    for name in ["panics", "hangs", "sleeps", "sleeps-for-ever", "normal"] {
        world.create(name).await;
    }
    world.until_runs("hangs", 2).await;
    world.until_runs("panics", 2).await;
    assert_eq!(world.settled_runs("normal").await, 1);
    assert_eq!(
        [
            world.attempts("panics"),
            world.attempts("hangs"),
            world.attempts("sleeps")
        ],
        [vec![0, 1], vec![0, 1], vec![0]]
    );
    assert_eq!(
        (
            warned("panicked: a bug in the handler").len(),
            warned("request timed out").len()
        ),
        (2, 2)
    );
}

#[tokio::test]
async fn an_edit_overtakes_the_start_up_backlog_which_still_drains() {
    let (world, pause) = (World::new().await, Pause::new());
    world
        .create_many(
            (100..250)
                .map(|n| format!("old-{n}"))
                .chain((0..3).map(|n| format!("busy-{n}"))),
        )
        .await;
    let watch = leak(Mutex::new(None));
    world.start(
        world.controller().concurrency(1),
        ServiceBuilder::new(),
        move |object: Arc<Foo>, cx: Context| async move {
            *watch.lock() = cx.watches(cx.primary().kind(), None).pop();
            pause.here().await;
            Result::<_>::Ok(if object.name_any().starts_with("busy") {
                Action::Requeue(Duration::ZERO)
            } else {
                Action::Done
            })
        },
    );
    pause.reached().await;
    world.edit("old-249", "second").await;
    let edited = world
        .get::<Foo>("old-249")
        .await
        .resource_version()
        .unwrap();
    until("the edit to arrive", || {
        watch.lock().as_ref().unwrap().position() >= edited.as_str().into()
    })
    .await;
    pause.release();

    world.until_runs("old-248", 1).await;
    let order: Vec<Value> = world
        .all_runs()
        .iter()
        .map(|run| run.object["metadata"]["name"].clone())
        .collect();
    assert_eq!(order[1], "old-249");
    assert_eq!(
        order
            .iter()
            .filter(|name| name.as_str().unwrap().starts_with("old"))
            .count(),
        150
    );
}
