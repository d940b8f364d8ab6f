//! How slots change hands.

use super::*;
use crate::election;

#[tokio::test]
async fn replicas_share_the_primaries_and_a_move_writes_to_none() {
    let world = World::new().await;
    let names = create_some(world, 40).await;
    let first = Replica::usual(world, "first", LONG);
    until_even(world.admin(), 1).await;
    edit_all(world, &names, "alone").await;
    let writes_alone = first.writes().len();

    let second = Replica::usual(world, "second", LONG);
    let two = until_even(world.admin(), 2).await;
    let third = Replica::usual(world, "third", LONG);
    let three = until_even(world.admin(), 3).await;
    let moved = (0..256).filter(|slot| two[*slot] != three[*slot]).count();
    assert!((85..=100).contains(&moved), "{moved}");

    // Each replica ends up with its own primaries and their dependents, and with nothing else.
    let replicas = [("first", &first), ("second", &second), ("third", &third)];
    let seats = seats(world.admin()).await;
    for ((replica_name, replica), (_, slots)) in replicas.into_iter().zip(&seats) {
        let mut own = names.clone();
        own.retain(|name| slots.contains(&slot_of(world.namespace(), name)));
        let is_served = |name: &String| callers(name).last() == Some(&replica_name);
        until("the moved primaries", || own.iter().all(is_served)).await;
        assert_eq!(replica.cached::<Foo>().await, own);
        assert_eq!(replica.cached::<ConfigMap>().await, own);
        let asks_for_own = || {
            let watch = replica.requests(|request| request.is("watch", "configmaps"));
            watch.last().unwrap().query.matches("%2C").count() == 255 - slots.len()
        };
        until("a watch that leaves out the others", asks_for_own).await;
    }
    assert_eq!(first.writes().len(), writes_alone);
    assert_eq!([second.writes(), third.writes()].concat(), [""; 0]);

    // Drift is repaired by the one replica that is sent the dependent.
    for name in &names {
        world
            .patch::<ConfigMap>(name, json!({"data": {"value": "drift"}}))
            .await;
        let is_repaired = |child: &ConfigMap| value_of(child) == "alone";
        let child = world.wait_for(name.as_str(), is_repaired).await.unwrap();
        let slot = slot_of(world.namespace(), name);
        assert_eq!(child.labels()[SLOT_LABEL], slot.to_string());
    }

    second.running.stop().await;
    first.running.stop().await;
    until_even(world.admin(), 1).await;
    edit_all(world, &names, "last").await;
    assert!(!world.probe.overlapped.load(SeqCst));
    third.running.stop().await;
    assert_eq!(election::holder(world, "operator").await, "");
}

#[tokio::test]
async fn a_slow_pass_holds_back_only_its_slot_and_the_next_primary_of_its_name() {
    let (world, pause) = (World::new().await, Pause::new());
    let [_, slow] = one_for_each(world);
    let _first = Replica::start(world, "first", LONG, |controller| {
        let handler = async |_, _| {
            pause.here().await;
            Result::<_>::Ok(Action::Done)
        };
        world.build(controller, filtered(), handler)
    });
    world.create(&slow).await;
    pause.reached().await;

    let second = Replica::usual(world, "second", LONG);
    let has_kept_one = || async {
        let kept = seats(world.admin()).await.remove(0).1.len();
        (kept == 129).then_some(()).ok_or(kept)
    };
    eventually("all other slots to move", has_kept_one)
        .await
        .unwrap();
    world.delete::<Foo>(&slow).await;
    world.create(&slow).await;
    second.until_more_rounds().await;
    assert_eq!(callers(&slow), [""; 0]);

    pause.release();
    world.served(&slow).await;
    assert_eq!((callers(&slow), pause.arrivals()), (vec!["second"], 1));
    assert!(!world.probe.overlapped.load(SeqCst));
}

#[tokio::test]
async fn a_pass_that_outlasts_the_drain_limit_is_cancelled_and_can_write_nothing() {
    let (world, context) = (World::new().await, leak(Mutex::new(None)));
    let [_, hung] = one_for_each(world);
    let line = format!("{LONG} --drain-limit 200ms");
    let _first = Replica::start(world, "first", &line, |controller| {
        let handler = |_, cx: Context| {
            *context.lock() = Some(cx);
            std::future::pending::<Result<Action>>()
        };
        world.build(controller, filtered(), handler)
    });
    world.create(&hung).await;
    world.until_runs(&hung, 1).await;

    let _second = Replica::usual(world, "second", LONG);
    world.served(&hung).await;
    assert!(!world.probe.overlapped.load(SeqCst));
    assert_eq!(
        warned("cancelling passes that have held up a move").len(),
        1
    );
    let cx = context.lock().take().unwrap();
    let error = cx.apply(config_map("late", "")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PassEnded);
}

#[tokio::test]
async fn a_taker_sees_the_last_holders_writes_in_its_first_pass_even_in_caches_of_all_slots() {
    let world = World::new().await;
    let [moving, _] = one_for_each(world);
    world.post(config_map("shared", "old")).await;
    let [first, second] = start_two(world, |name| {
        Replica::start(world, name, LONG, |controller| {
            let controller = controller.refers_to(Source::<ConfigMap>::new(), |_| ["shared"]);
            world.build(
                controller,
                filtered(),
                move |object: Arc<Foo>, cx: Context| async move {
                    let shared = cx
                        .get::<ConfigMap>("shared")
                        .await?
                        .ok_or("it is missing")?;
                    show(&object, &cx, format!("{name} saw {}", value_of(&shared))).await
                },
            )
        })
    })
    .await;
    world.create(&moving).await;
    world.shows(&moving, "first saw old").await;

    let _late = second
        .traffic
        .hold_events(|watch| watch.resource == "configmaps");
    world
        .patch::<ConfigMap>("shared", json!({"data": {"value": "new"}}))
        .await;
    world.shows(&moving, "first saw new").await;
    let lists = second
        .traffic
        .hold_responses(|request| request.is("list", "configmaps"));
    first.running.stop().await;
    lists.reached().await.unwrap();
    second.until_more_rounds().await;
    assert_eq!(second.writes(), [""; 0]);
    lists.release();
    world.shows(&moving, "second saw new").await;
    assert_eq!(second.writes().len(), 1);
}

#[tokio::test]
async fn a_replica_that_cannot_renew_stops_before_its_slots_are_taken_and_comes_back() {
    let (world, hangs) = (World::new().await, leak(AtomicBool::new(true)));
    let [own, _] = one_for_each(world);
    let [first, _second] = start_two(world, |name| {
        Replica::start(world, name, SHORT, |controller| {
            world.build(controller, filtered(), move |object, cx| async move {
                if name == "first" && hangs.load(SeqCst) {
                    std::future::pending::<()>().await;
                }
                noting(object, cx).await
            })
        })
    })
    .await;
    world.create(&own).await;
    world.until_runs(&own, 1).await;

    let partition = first
        .traffic
        .hold_requests(|request| request.resource == "leases");
    world.served(&own).await;
    assert!(!world.probe.overlapped.load(SeqCst) && !first.running.leads());
    first.running.until_health("Lease").await;
    assert_eq!(first.cached::<Foo>().await, [""; 0]);

    hangs.store(false, SeqCst);
    partition.release();
    until("its return", || callers(&own).last() == Some(&"first")).await;
    first.running.until_ready().await;
}

#[tokio::test]
async fn deleted_leases_come_back_and_one_that_only_has_the_name_of_a_seat_is_left_alone() {
    let world = World::new().await;
    let foreign = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "operator-replica-0"}, "spec": {"holderIdentity": "somebody"}});
    let foreign = world.apply(&foreign).await.unwrap();
    let names = create_some(world, 10).await;
    let _replicas = start_two(world, |name| Replica::usual(world, name, LONG)).await;

    for name in ["operator", "operator-replica-1", "operator-replica-2"] {
        world.delete::<Lease>(name).await;
    }
    until_even(world.admin(), 2).await;
    edit_all(world, &names, "again").await;
    let stored = world.get::<Lease>("operator-replica-0").await;
    assert_eq!(
        stored.resource_version().unwrap(),
        foreign.version().as_str()
    );
    assert_eq!(world.names::<Lease>().await.len(), 4);
}

/// The Leases are written out here as format 2 has them. Every later release must honour them.
#[tokio::test]
async fn a_replica_joins_one_that_wrote_its_leases_in_format_2_and_writes_the_same() {
    let world = World::new().await;
    let lease = |name: &str, holder: &str, annotations: Value| {
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {"name": name, "annotations": annotations},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": 3600,
                "renewTime": "2026-01-01T00:00:00.000000Z"}})
    };
    let seat = |slots: &str, available: &str| {
        json!({"lapstrake.dev/replica-of": "operator", "lapstrake.dev/slots": slots,
            "lapstrake.dev/available": available})
    };
    // The other replica is on its way out, and still holds the slots 0 to 127.
    let (none, all) = ("0".repeat(32), "f".repeat(32));
    let elder = seat(&format!("{none}{all}"), "false");
    let gate = lease("operator", "balanced-replicas", json!({}));
    world.apply(&gate).await.unwrap();
    let elder = lease("operator-replica-0", "elder", elder);
    let elder = world.apply(&elder).await.unwrap();
    let names = create_some(world, 40).await;

    let replica = Replica::usual(world, "newer", LONG);
    let is_free = |name: &&String| slot_of(world.namespace(), name) >= 128;
    for name in names.iter().filter(is_free) {
        world.served(name).await;
    }
    replica.until_more_rounds().await;
    for name in &names {
        assert_eq!(!callers(name).is_empty(), is_free(&name), "{name}");
    }
    // A replica claims the slots that it waits for, as well as those that it serves.
    let ours = world.get::<Lease>("operator-replica-1").await;
    assert_eq!(json!(ours.annotations()), seat(&all.repeat(2), "true"));
    let theirs = world.get::<Lease>("operator-replica-0").await;
    assert_eq!(theirs.resource_version().unwrap(), elder.version().as_str());
}

/// Replaces replicas that run with the flags in `before` by balanced ones, and then goes back. Each
/// new replica starts before an old one stops.
async fn roll_to_balance_and_back(before: [&str; 2]) {
    let world = World::new().await;
    let names = create_some(world, 12).await;
    let start_old = |name| before.map(|line| Replica::usual(world, name, line));
    let mut old = start_old("old");
    edit_all(world, &names, "old").await;
    // A standby stops first. Otherwise it would race with the new replicas for the leader's Lease,
    // and either may win.
    old.sort_by_key(|replica| replica.running.leads());

    // A sharded replica's Lease makes a balanced replica wait out its own renew deadline.
    let line = "--balance --lease-duration 1h --renew-deadline 5s --retry-period 400ms";
    let new = ["new", "new"].map(|name| Replica::usual(world, name, line));
    for replica in old {
        new[0].until_more_rounds().await;
        new[0].running.until_health("ready, standing by").await;
        assert!(names.iter().all(|name| !callers(name).contains(&"new")));
        replica.running.stop().await;
    }
    until_even(world.admin(), 2).await;
    edit_all(world, &names, "new").await;

    // Whichever balanced replica stops first, the other still keeps the old kind out.
    let back = start_old("back");
    for replica in new {
        back[0].until_more_rounds().await;
        edit_all(world, &names, &format!("edit {}", world.all_runs().len())).await;
        assert!(names.iter().all(|name| !callers(name).contains(&"back")));
        replica.running.stop().await;
    }
    edit_all(world, &names, "back").await;
    assert!(!world.probe.overlapped.load(SeqCst));
    let child = world.get::<ConfigMap>(&names[0]).await;
    assert!(!child.labels().contains_key(SLOT_LABEL));
}

#[tokio::test]
async fn a_rolling_update_goes_from_an_election_to_balance_and_back() {
    roll_to_balance_and_back([election::LONG; 2]).await;
}

#[tokio::test]
async fn a_rolling_update_goes_from_shards_to_balance_and_back() {
    let lines = [0, 1].map(|index| format!("{} --shard {index}/2", election::LONG));
    roll_to_balance_and_back([&lines[0], &lines[1]]).await;
}
