//! Echoes bring no pass, and nobody else's change is taken for one.

use kube::Resource;

use crate::support::*;

#[tokio::test]
async fn one_pass_per_change_and_no_needless_request() {
    let world = World::new().await;
    let running = world.run(filtered(), mirror).await;
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world.edit("a", "second").await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (2, 4)
    );
    world.label::<Foo>("a", "yes").await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (3, 4)
    );
    assert_eq!(
        world.runs("a")[2].object["metadata"]["labels"]["touched"],
        "yes"
    );
    world
        .patch::<ConfigMap>("a", json!({"data": {"foreign": "key"}}))
        .await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (4, 4)
    );
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (5, 5)
    );
    assert!(
        logged("a field differs")
            .pop()
            .unwrap()
            .contains("field=\"/data/value\"")
    );
    assert_eq!(
        json!(world.get::<ConfigMap>("a").await.data),
        json!({"value": "second", "foreign": "key"})
    );

    running.stop().await;
    world.run(filtered(), mirror).await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (6, 5)
    );
    assert_eq!(world.requests(|request| request.verb == "get"), [""; 0]);
}

#[tokio::test]
async fn many_writes_in_one_pass_bring_no_other_but_a_requeue_still_does() {
    for (action, runs) in [(Action::Done, 1), (Action::Requeue(Duration::ZERO), 2)] {
        let world = World::new().await;
        world
            .run(
                filtered(),
                move |object: Arc<Foo>, cx: Context| async move {
                    let now = format!("{:?}", std::time::Instant::now());
                    for value in ["one", "two", &now] {
                        cx.apply_owned(config_map("a", value)).await?;
                    }
                    let brief = cx.create(config_map("brief", "")).owned().await?.object()?;
                    cx.delete(&brief).await?;
                    cx.apply_status(&object, json!({"value": now})).await?;
                    Result::<_>::Ok(if object.status.is_none() {
                        action
                    } else {
                        Action::Done
                    })
                },
            )
            .await;
        world.create("a").await;
        assert_eq!(world.settled_runs("a").await, runs);
    }
}

#[tokio::test]
async fn a_change_between_two_of_our_writes_is_seen_and_survives() {
    for (kind, with_relist) in [
        ("Foo", false),
        ("Foo", true),
        ("ConfigMap", false),
        ("ConfigMap", true),
    ] {
        let (world, pause, seen) = (
            World::new().await,
            Pause::new(),
            leak(Mutex::new(Vec::new())),
        );
        world
            .run(
                filtered(),
                move |object: Arc<Foo>, cx: Context| async move {
                    let child = cx.get::<ConfigMap>("a").await?;
                    seen.lock().push(
                        object.labels().len() + child.map_or(0, |child| child.labels().len()),
                    );
                    for count in 1..=2 {
                        cx.apply_owned(config_map("a", &count.to_string())).await?;
                        cx.apply_status(&object, json!({"count": count})).await?;
                        pause.here().await;
                    }
                    Result::<_>::Ok(Action::Done)
                },
            )
            .await;
        world.create("a").await;
        pause.reached().await;
        let held = world.traffic().hold_events(|_| true);
        if kind == "Foo" {
            world.label::<Foo>("a", "yes").await
        } else {
            world.label::<ConfigMap>("a", "yes").await
        }
        pause.release();
        until("both writes", || pause.arrivals() == 2).await;
        if with_relist {
            world.traffic().expire_watches(|_| true).await.unwrap();
        }
        held.release();
        world.settle().await;
        assert_eq!(seen.lock()[..2], [0, 1], "{kind}");
        assert_eq!(
            world.get::<Foo>("a").await.labels().len()
                + world.get::<ConfigMap>("a").await.labels().len(),
            1
        );
    }
}

#[tokio::test]
async fn a_label_or_a_deletion_during_our_status_write_is_acted_on() {
    for deleted in [false, true] {
        let (world, cleanups) = (World::new().await, leak(AtomicUsize::new(0)));
        let finalizer = FinalizerLayer::new(FINALIZER).cleanup(move |object: Arc<Foo>, cx| {
            cleanups.fetch_add(1, SeqCst);
            no_handler(object, cx)
        });
        world.run(filtered().layer(finalizer), mirror).await;
        let held = world
            .traffic()
            .hold_requests(|request| request.resource == "foos/status");
        world.create("a").await;
        held.reached().await.unwrap();
        if deleted {
            world.delete::<Foo>("a").await
        } else {
            world.label::<Foo>("a", "yes").await
        }
        held.release();
        world.settle().await;
        assert_eq!(
            (
                world.find::<Foo>("a").await.is_none(),
                cleanups.load(SeqCst)
            ),
            (deleted, deleted.into())
        );
        assert_eq!(
            world
                .runs("a")
                .iter()
                .map(|run| run.object["metadata"]["labels"].is_null())
                .collect::<Vec<_>>(),
            if deleted {
                vec![true]
            } else {
                vec![true, false]
            }
        );
    }
}

#[tokio::test]
async fn an_echo_is_dropped_unless_a_relist_overlaps_its_write() {
    for (relist, runs) in [("before", 1..=1), ("around", 2..=3), ("during", 2..=3)] {
        let world = World::new().await;
        world.run(filtered(), mirror).await;
        let traffic = world.traffic();
        let expire = || traffic.expire_watches(|watch| watch.resource == "configmaps");
        let list = (relist == "around")
            .then(|| traffic.hold_responses(|request| request.is("list", "configmaps")));
        let response = (relist == "during")
            .then(|| traffic.hold_responses(|request| request.is("apply", "configmaps")));
        if relist != "during" {
            expire().await.unwrap();
        }
        match &list {
            Some(list) => list.reached().await.unwrap(),
            None => world.sync().await,
        }
        world.create("a").await;
        if let Some(response) = response {
            response.reached().await.unwrap();
            expire().await.unwrap();
            world.sync().await;
        }
        world.served("a").await;
        // The relist makes the layer forget every echo that it awaits, so the echo of the status
        // must have arrived by then. Otherwise it would bring one more pass.
        world.mark_primaries().await;
        drop(list);
        // The relist wakes the writer, and an echo that comes after that pass brings another.
        let actual = world.settled_runs("a").await;
        assert!(
            runs.contains(&actual),
            "{actual} runs with a relist {relist} the write"
        );
    }
}

#[tokio::test]
async fn a_deletion_that_only_a_relist_finds_is_repaired_while_an_echo_is_awaited() {
    let world = World::new().await;
    world.run(filtered(), mirror).await;
    world.create("a").await;
    world.settle().await;
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world.edit("a", "second").await;
    world.served("a").await;
    world.delete::<ConfigMap>("a").await;
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    held.release();
    assert_eq!(value_of(&world.get("a").await), "second");
}

#[tokio::test]
async fn a_write_to_a_shared_secondary_or_to_another_primary_wakes_the_others() {
    let world = World::new().await;
    let mut shared = config_map("shared", "");
    for name in ["writer", "reader"] {
        shared
            .owner_references_mut()
            .extend(world.create(name).await.owner_ref(&()));
    }
    world.create("neighbour").await;
    world.post(shared).await;
    world
        .run(filtered(), |object: Arc<Foo>, cx: Context| async move {
            if object.spec.value == "write" {
                cx.apply(config_map("shared", "new")).await?;
                cx.apply_status(
                    &Foo::new("neighbour", FooSpec::default()),
                    json!({"count": 1}),
                )
                .await?;
            }
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.settle().await;
    world.edit("writer", "write").await;
    world.settle().await;
    assert_eq!(
        ["writer", "reader", "neighbour"].map(|name| world.runs(name).len()),
        [2, 2, 2]
    );
}

#[tokio::test]
async fn a_write_that_fails_or_loses_its_response_hides_no_event() {
    for landed in [false, true] {
        let world = World::new().await;
        world
            .run(filtered().layer(RetryLayer::new().max_retries(0)), mirror)
            .await;
        let (traffic, is_status) = (world.traffic(), |request: &lapstrake::testkit::Exchange| {
            request.resource == "foos/status"
        });
        let fault = if landed {
            traffic.lose_responses(is_status)
        } else {
            traffic.fail(500, is_status)
        }
        .times(1);
        world.create("a").await;
        assert_eq!(
            (world.settled_runs("a").await, fault.hits()),
            (if landed { 2 } else { 1 }, 1)
        );
        world.label::<Foo>("a", "yes").await;
        assert_eq!(world.settled_runs("a").await, if landed { 3 } else { 2 });
        world.served("a").await;
    }
}

#[tokio::test]
async fn a_stale_lock_is_a_conflict_even_where_the_write_would_match() {
    let world = World::new().await;
    let error = world
        .in_pass(world.controller(), filtered(), move |_, cx| async move {
            let stale = cx.create(config_map("child", "same")).await?.object()?;
            assert_eq!(
                cx.update((*stale).clone()).await?.outcome(),
                Outcome::Skipped
            );
            world.label::<ConfigMap>("child", "yes").await;
            world.sync().await;
            Ok(cx
                .merge_patch(&stale, json!({"data": {"value": "same"}}))
                .mode(Mode::OptimisticLock)
                .await
                .unwrap_err())
        })
        .await;
    assert_eq!(error.kind(), ErrorKind::Conflict);
}

#[tokio::test]
async fn a_write_that_keeps_losing_the_race_lands_without_its_proof() {
    let world = World::new().await;
    world.create("a").await;
    let traffic = world.traffic();
    let is_patch = |request: &lapstrake::testkit::Exchange| request.verb == "patch";
    let mut held = traffic.hold_requests(is_patch).times(1);
    let writing = world.in_pass(world.controller(), filtered(), |object, cx| async move {
        let written = cx
            .merge_patch(&object, json!({"metadata": {"labels": {"ours": "yes"}}}))
            .await?;
        Ok((written.outcome(), written.own_versions().len()))
    });
    let racing = async {
        for round in 0..3 {
            held.reached().await.unwrap();
            world.label::<Foo>("a", &round.to_string()).await;
            // The request that is let go would meet the next hold too, so that is laid only on a later one.
            let sent = world.writes().len();
            let body = traffic.requests().into_iter().rfind(is_patch).unwrap().body;
            held = traffic
                .hold_requests(move |request| is_patch(request) && request.body != body)
                .times(1);
            assert_eq!(sent, round + 1);
        }
    };
    assert_eq!(tokio::join!(writing, racing).0, (Outcome::Changed, 0));
    assert_eq!(world.failed_requests(), ["patch foos a: 409"; 2]);
}

#[tokio::test]
async fn a_pass_that_was_told_another_is_due_gets_it_though_the_trigger_was_an_echo() {
    let (world, pause, answers) = (
        World::new().await,
        Pause::new(),
        leak(Mutex::new(Vec::new())),
    );
    world
        .run(
            filtered(),
            move |object: Arc<Foo>, cx: Context| async move {
                cx.apply_owned(config_map("a", "fixed")).await?;
                if object.spec.value == "second" {
                    pause.here().await;
                    answers.lock().push(cx.is_another_pass_due());
                }
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world.create("a").await;
    world.get::<ConfigMap>("a").await;
    world.edit("a", "second").await;
    pause.reached().await;
    held.release();
    world.sync().await;
    pause.release();
    world.settle().await;
    assert_eq!(*answers.lock(), [true, false]);
}

#[tokio::test]
async fn a_fight_is_named_and_slowed_down_but_an_edit_does_not_wait() {
    let world = World::new().await;
    world.run(filtered(), mirror).await;
    world.create("a").await;
    let mut repaired_at = Vec::new();
    for round in 0..7 {
        world
            .wait_for("a", |child| value_of(child) == "first")
            .await
            .unwrap();
        until("the repair to end", || {
            world.probe.in_flight.lock().is_empty()
        })
        .await;
        repaired_at.push(world.runs("a").pop().unwrap().at);
        assert_eq!(logged("keeps being undone").is_empty(), round < 5);
        world
            .patch::<ConfigMap>("a", json!({"data": {"value": "mine"}}))
            .await;
    }
    assert!(repaired_at[6] - repaired_at[5] >= 1000 * MS);
    let warning = logged("keeps being undone").remove(0);
    assert!(
        warning.contains("WARN")
            && warning.contains("by=\"user\"")
            && warning.contains("apply ConfigMap"),
        "{warning}"
    );

    world.edit("a", "second").await;
    world.settle().await;
    assert_eq!(value_of(&world.get("a").await), "second");
}

/// On several threads, a pass can start while the watch is still handing an event over.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn an_event_that_maps_to_a_primary_twice_is_one_trigger() {
    let world = World::new().await;
    let slow = Source::<ConfigMap>::new().map(|child| {
        // Leaves a pass time to start, if the first route has already queued one.
        tokio::task::block_in_place(|| std::thread::sleep(50 * MS));
        child.metadata.name.clone()
    });
    world.start(world.controller().watches(slow), filtered(), mirror);
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn a_write_that_changed_nothing_does_not_make_the_next_echo_look_foreign() {
    let world = World::new().await;
    world
        .run(filtered(), |object: Arc<Foo>, cx: Context| async move {
            cx.apply_owned(config_map("a", &object.spec.value))
                .mode(Mode::Force)
                .await
                .map(|_| Action::Done)
        })
        .await;
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world.label::<Foo>("a", "changes-no-child").await;
    assert_eq!(world.settled_runs("a").await, 2);
    world.edit("a", "second").await;
    assert_eq!(
        (world.settled_runs("a").await, world.writes().len()),
        (3, 3)
    );
}

#[tokio::test]
async fn drift_behind_an_apply_whose_response_is_lost_is_repaired_with_no_retry() {
    let world = World::new().await;
    world
        .run(filtered().layer(RetryLayer::new().max_retries(0)), mirror)
        .await;
    let events = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    let _lost = world
        .traffic()
        .lose_responses(|request| request.is("apply", "configmaps"))
        .times(1);
    world.create("a").await;
    until_logged("no further retry").await;
    let landed: ConfigMap = world.get("a").await;
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    events.release();
    world.served("a").await;
    let repaired: ConfigMap = world.get("a").await;
    assert_eq!(
        (value_of(&repaired), repaired.uid()),
        ("first", landed.uid())
    );
}

#[tokio::test]
async fn a_spec_edit_between_two_of_our_writes_is_served() {
    for with_relist in [false, true] {
        let (world, pause) = (World::new().await, Pause::new());
        world
            .run(
                filtered(),
                move |object: Arc<Foo>, cx: Context| async move {
                    cx.apply_status(&object, json!({"count": 1})).await?;
                    pause.here().await;
                    mirror(object, cx).await
                },
            )
            .await;
        let held = world
            .traffic()
            .hold_requests(|request| request.resource == "foos/status")
            .times(1);
        world.create("a").await;
        held.reached().await.unwrap();
        let events = world.traffic().hold_events(|_| true);
        held.release();
        pause.reached().await;
        world.edit("a", "second").await;
        pause.release();
        world.shows("a", "first").await;
        if with_relist {
            world.traffic().expire_watches(|_| true).await.unwrap();
        }
        events.release();
        assert_eq!(world.served("a").await.spec.value, "second");
    }
}
