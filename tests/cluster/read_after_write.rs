//! Reads show our own writes while the watch is behind.

use lapstrake::{Source, layers::retry::Backoff};

use crate::support::*;

/// Keeps one child with a generated name, whose name goes in the status.
async fn keep_one(object: Arc<Foo>, cx: Context) -> Result<Action> {
    if cx.list::<ConfigMap>().owned().await?.is_empty() {
        let metadata = ObjectMeta {
            generate_name: Some("child-".into()),
            ..Default::default()
        };
        let name = cx
            .create(ConfigMap {
                metadata,
                ..Default::default()
            })
            .owned()
            .await?
            .object()?
            .name_any();
        cx.apply_status(&object, json!({"value": name})).await?;
    }
    Ok(Action::Done)
}

#[tokio::test]
async fn gets_lists_and_indexes_show_each_write_at_once() {
    let (world, checked) = (World::new().await, leak(AtomicUsize::new(0)));
    let by_version = Source::<ConfigMap>::new().index("version", |child| child.resource_version());
    world.start(
        world.controller_of::<Foo>().watches(by_version),
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            let mut older = String::new();
            for value in ["one", "two"] {
                let written = cx
                    .apply_owned(config_map(&object.name_any(), value))
                    .await?
                    .object()?;
                let version = written.resource_version().unwrap();
                assert_eq!(
                    cx.get::<ConfigMap>(object.name_any()).await?.as_ref(),
                    Some(&written)
                );
                assert!(cx.list::<ConfigMap>().await?.contains(&written));
                assert_eq!(
                    cx.list::<ConfigMap>().owned().await?,
                    std::slice::from_ref(&written)
                );
                assert_eq!(
                    cx.list::<ConfigMap>().index("version", &version).await?,
                    [written]
                );
                assert_eq!(
                    cx.list::<ConfigMap>()
                        .index("version", std::mem::replace(&mut older, version))
                        .await?,
                    []
                );
            }
            checked.fetch_add(1, SeqCst);
            Result::<_>::Ok(Action::Done)
        },
    );
    world.mark_primaries().await;
    // Half of them with the watch held, and half in a race with it.
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world
        .create_many((0..30).map(|n| format!("held-{n}")))
        .await;
    until("the first half", || {
        checked.load(SeqCst) + logged("WARN").len() >= 30
    })
    .await;
    held.release();
    world
        .create_many((0..30).map(|n| format!("racing-{n}")))
        .await;
    world.settle().await;
    assert_eq!((checked.load(SeqCst), logged("WARN")), (60, vec![]));
}

#[tokio::test]
async fn each_pass_sees_the_status_that_the_last_one_wrote() {
    let world = World::new().await;
    world
        .run(filtered(), |object: Arc<Foo>, cx: Context| async move {
            let count = object.status().count.unwrap_or(0);
            cx.apply_status(&object, json!({"count": count + 1}))
                .await?;
            Result::<_>::Ok(if count < 30 {
                Action::Requeue(Duration::ZERO)
            } else {
                Action::Done
            })
        })
        .await;
    world.create("a").await;
    for n in 0..10 {
        let _held = (n % 2 == 0).then(|| world.traffic().hold_events(|_| true));
        world.edit("a", &n.to_string()).await;
    }
    world.until_runs("a", 31).await;
    world.settle().await;
    let counts: Vec<u64> = world
        .runs("a")
        .iter()
        .map(|run| run.object["status"]["count"].as_u64().unwrap_or(0))
        .collect();
    assert_eq!(counts, (0..counts.len() as u64).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_next_pass_sees_a_generated_child_its_id_and_a_delete_with_every_event_held() {
    let (world, seen) = (World::new().await, leak(Mutex::new(Vec::new())));
    world.create("a").await;
    let mut old = config_map("old", "");
    old.finalizers_mut().push(FINALIZER.into());
    world.post(old).await;
    world.post(config_map("older", "")).await;
    let held = world.traffic().hold_events(|_| true);
    world.start(
        world.controller(),
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            if let Some(name) = object.status().value {
                let all: Vec<String> = cx
                    .list::<ConfigMap>()
                    .await?
                    .iter()
                    .map(|child| child.name_any())
                    .collect();
                let found = (
                    cx.get::<ConfigMap>(&name).await?.is_some(),
                    cx.get::<ConfigMap>("older").await?.is_some(),
                );
                seen.lock().push((all == [name], found));
                return keep_one(object, cx).await;
            }
            cx.delete(&config_map("older", "")).await?;
            // Left terminating, it is still there; without its last finalizer it is gone.
            cx.delete(&config_map("old", "")).await?;
            assert!(
                cx.get::<ConfigMap>("old")
                    .await?
                    .unwrap()
                    .metadata
                    .deletion_timestamp
                    .is_some()
            );
            cx.patch(&config_map("old", ""), |old| old.finalizers_mut().clear())
                .await?;
            keep_one(object, cx)
                .await
                .map(|_| Action::Requeue(Duration::ZERO))
        },
    );
    until("the second pass", || !seen.lock().is_empty()).await;
    held.release();
    assert_eq!(world.settled_runs("a").await, 2);
    assert_eq!(world.names::<ConfigMap>().await.len(), 1);
    assert_eq!(*seen.lock(), [(true, (true, false))]);
}

#[tokio::test]
async fn a_child_that_came_and_went_before_its_response_leaves_no_ghost() {
    for (by_relist, response_is_late) in [(false, true), (true, true), (true, false)] {
        let world = World::new().await;
        world.run(filtered(), keep_one).await;
        let is_child = |request: &lapstrake::testkit::Exchange| request.resource == "configmaps";
        world.sync().await;
        let events = by_relist.then(|| world.traffic().hold_events(is_child));
        let response = response_is_late.then(|| {
            world
                .traffic()
                .hold_responses(move |request| is_child(request) && request.is_write())
                .times(1)
        });
        world.create("a").await;
        match &response {
            Some(response) => response.reached().await.unwrap(),
            None => drop(
                world
                    .wait_for("a", |object: &Foo| object.status.is_some())
                    .await
                    .unwrap(),
            ),
        }
        let first = world.names::<ConfigMap>().await.remove(0);
        world.delete::<ConfigMap>(&first).await;
        if by_relist {
            world.traffic().expire_watches(is_child).await.unwrap();
        }
        drop(events);
        world.sync().await;
        drop(response);

        world
            .wait_for("a", |object: &Foo| {
                object.status().value.is_some_and(|name| name != first)
            })
            .await
            .unwrap();
        world.settle().await;
        assert_eq!(world.names::<ConfigMap>().await.len(), 1);
    }
}

#[tokio::test]
async fn a_create_whose_response_is_lost_or_late_is_not_made_twice() {
    for timed_out in [false, true] {
        let (world, cut) = (World::new().await, Pause::new());
        // Stands for a time-out, at a moment that the test chooses.
        let deadline = move |req: Request<Foo>, next: Next<Foo>| async move {
            let first = req.context().attempt() == 0 && cut.arrivals() == 0;
            tokio::select! {
                result = next.run(req) => result,
                () = cut.here(), if first && timed_out => Err("timed out".into()),
            }
        };
        world
            .run(
                filtered()
                    .layer(RetryLayer::new().policy(Backoff::new(MS, MS)))
                    .layer(from_fn(deadline)),
                keep_one,
            )
            .await;
        let (traffic, is_create) = (world.traffic(), |request: &lapstrake::testkit::Exchange| {
            request.verb == "create"
        });
        let events = traffic.hold_events(|watch| watch.resource == "configmaps");
        let fault = if timed_out {
            traffic.hold_responses(is_create)
        } else {
            traffic.lose_responses(is_create)
        }
        .times(1);
        world.create("a").await;
        fault.reached().await.unwrap();
        cut.release();
        world.until_runs("a", 2).await;
        events.release();

        // Nothing proved the child ours, so its event brings a pass.
        assert_eq!(world.settled_runs("a").await, 3);
        assert_eq!(world.names::<ConfigMap>().await.len(), 1);
    }
}

#[tokio::test]
async fn two_sources_of_one_kind_give_one_object_the_newest() {
    let world = World::new().await;
    let listed = world
        .in_pass(
            world.controller().watches(Source::<ConfigMap>::new()),
            filtered(),
            |_, cx| async move {
                cx.apply_owned(config_map("child", "one")).await?;
                cx.apply_owned(config_map("child", "two")).await?;
                Ok(cx.list::<ConfigMap>().owned().await?)
            },
        )
        .await;
    assert_eq!(
        listed
            .iter()
            .map(|child| value_of(child))
            .collect::<Vec<_>>(),
        ["two"]
    );
    assert_eq!(world.settled_runs("a").await, 1);
}

#[tokio::test]
async fn two_watches_that_overlap_give_the_newest_object_while_one_is_behind() {
    let world = World::new().await;
    let controller = world
        .controller()
        .watches(Source::<ConfigMap>::new().fields("metadata.name!=other"));
    let listed = world
        .in_pass(controller, filtered(), move |_, cx| async move {
            cx.apply_owned(config_map("child", "one")).await?;
            world.sync().await;
            let _held = world
                .traffic()
                .hold_events(|watch| watch.query.contains("fieldSelector"));
            cx.apply_owned(config_map("child", "two")).await?;
            Ok(cx.list::<ConfigMap>().owned().await?)
        })
        .await;
    assert_eq!(
        listed
            .iter()
            .map(|child| value_of(child))
            .collect::<Vec<_>>(),
        ["two"]
    );
    assert_eq!(world.settled_runs("a").await, 1);
    assert_eq!(
        world
            .requests(|request| request.is("watch", "configmaps"))
            .len(),
        2
    );
}
