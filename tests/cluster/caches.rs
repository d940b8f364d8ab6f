//! Watches, and what a pass reads from them.

use futures::StreamExt;
use kube::Resource;
use lapstrake::Source;

use crate::support::*;

async fn add_children(world: &World, owner: &Foo, names: impl Iterator<Item = String>) {
    let create = |name: String| async move {
        let mut child = config_map(&name, "shared");
        child.owner_references_mut().extend(owner.owner_ref(&()));
        world.post(child).await;
    };
    futures::stream::iter(names)
        .for_each_concurrent(8, create)
        .await;
}

#[tokio::test]
async fn editing_or_deleting_either_of_two_children_brings_one_pass() {
    let world = World::new().await;
    add_children(
        world,
        &world.create("a").await,
        ["one", "two"].map(String::from).into_iter(),
    )
    .await;
    world.post(config_map("unowned", "")).await;
    world.run(ServiceBuilder::new(), no_handler).await;
    assert_eq!(world.settled_runs("a").await, 1);
    for (child, runs) in [("one", 2), ("two", 3), ("unowned", 3)] {
        world.label::<ConfigMap>(child, "yes").await;
        assert_eq!(world.settled_runs("a").await, runs);
    }
    world.delete::<ConfigMap>("one").await;
    assert_eq!(world.settled_runs("a").await, 4);
}

#[tokio::test]
async fn every_pass_sees_all_children_at_start_up_and_through_a_relist() {
    let (world, seen) = (World::new().await, leak(Mutex::new(Vec::new())));
    add_children(
        world,
        &world.create("a").await,
        (0..600).map(|n| format!("child-{n}")),
    )
    .await;
    let second_page = || {
        world.traffic().hold_requests(|request| {
            request.is("list", "configmaps") && request.query.contains("continue")
        })
    };
    let source = Source::<ConfigMap>::new().index("value", |child| [value_of(child).to_owned()]);

    let held = second_page();
    world.start(
        world.controller_of::<Foo>().watches(source),
        ServiceBuilder::new(),
        move |_, cx: Context| async move {
            let (owned, indexed) = (
                cx.list::<ConfigMap>().owned().await?,
                cx.list::<ConfigMap>().index("value", "shared").await?,
            );
            seen.lock().push((owned.len(), indexed.len()));
            Result::<_>::Ok(Action::Done)
        },
    );
    held.reached().await.unwrap();
    until("the Foos to be cached", || {
        !world
            .requests(|request| request.is("watch", "foos") && request.code.is_some())
            .is_empty()
    })
    .await;
    held.release();
    world.until_runs("a", 1).await;

    let held = second_page();
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    held.reached().await.unwrap();
    world.edit("a", "during the relist").await;
    until("a pass during the relist", || seen.lock().len() == 2).await;
    held.release();
    world.settle().await;
    assert_eq!(*seen.lock(), [(600, 600); 2]);
}

#[tokio::test]
async fn a_relist_finds_what_was_edited_and_deleted_and_wakes_no_one_else() {
    let (world, children) = (World::new().await, leak(Mutex::new(Vec::new())));
    for name in ["edited", "bereft", "deleted", "untouched"] {
        add_children(
            world,
            &world.create(name).await,
            [name.to_owned()].into_iter(),
        )
        .await;
    }
    world
        .run(ServiceBuilder::new(), move |_, cx: Context| async move {
            let (own, primaries) = (
                cx.list::<ConfigMap>().owned().await?.len(),
                cx.get::<Foo>("deleted").await?.is_some(),
            );
            children
                .lock()
                .push((cx.primary().key().name().to_owned(), own, primaries));
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world
        .label::<ConfigMap>("untouched", "cached-from-an-event")
        .await;
    world.settle().await;
    children.lock().clear();

    let held = world.traffic().hold_events(|_| true);
    world.edit("edited", "second").await;
    world.delete::<Foo>("deleted").await;
    world.delete::<ConfigMap>("bereft").await;
    for (resource, passes) in [("foos", 1), ("configmaps", 2)] {
        world
            .traffic()
            .expire_watches(|watch| watch.resource == resource)
            .await
            .unwrap();
        until("the relist's pass", || children.lock().len() == passes).await;
    }
    held.release();
    world.settle().await;
    assert_eq!(
        *children.lock(),
        [("edited".into(), 1, false), ("bereft".into(), 0, false)]
    );
}

#[tokio::test]
async fn an_object_that_does_not_decode_is_set_aside_until_it_is_mended() {
    let (world, passes) = (World::new().await, leak(Mutex::new(Vec::new())));
    let (damage, mend) = (
        json!({"spec": {"count": -5}}),
        json!({"spec": {"count": 5}}),
    );
    for name in ["bad-at-start", "goes-bad", "good"] {
        world.create(name).await;
    }
    world.patch::<Foo>("bad-at-start", damage.clone()).await;
    world
        .run(
            ServiceBuilder::new(),
            move |object, cx: Context| async move {
                let count = cx.object_state::<AtomicUsize>().fetch_add(1, SeqCst);
                let read = cx
                    .get::<Foo>("bad-at-start")
                    .await
                    .map(|found| found.is_some())
                    .map_err(|error| error.kind());
                passes.lock().push((object.name_any(), count, read));
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    world.settle().await;
    world.patch::<Foo>("goes-bad", damage).await;
    world.settle().await;
    let warnings = logged("set aside");
    assert!(
        warnings.len() == 2
            && warnings[0].contains("/bad-at-start")
            && warnings[1].contains("/goes-bad"),
        "{warnings:?}"
    );
    assert!(
        warnings[0].contains("`spec.count`") && warnings[0].contains("-5"),
        "{warnings:?}"
    );

    for name in ["bad-at-start", "goes-bad"] {
        world.patch::<Foo>(name, mend.clone()).await;
        world.settle().await;
    }
    // Not taken for deleted: a read is an error and not `None`, and the object keeps its state.
    let expected = [
        ("goes-bad", 0, Err(ErrorKind::Decode)),
        ("good", 0, Err(ErrorKind::Decode)),
        ("bad-at-start", 0, Ok(true)),
        ("goes-bad", 1, Ok(true)),
    ];
    assert_eq!(
        *passes.lock(),
        expected.map(|(name, count, read)| (name.to_owned(), count, read))
    );
}

#[tokio::test]
async fn an_index_follows_edits_and_survives_its_functions_panic() {
    let world = World::new().await;
    for name in ["b", "c", "d"] {
        world.create(name).await;
    }
    let controller = world
        .controller()
        .primaries(Source::<Foo>::new().index("value", |object| {
            assert_ne!(object.spec.value, "poison");
            [object.spec.value.clone()]
        }));
    let found = world
        .in_pass(controller, ServiceBuilder::new(), move |_, cx| async move {
            world.edit("c", "poison").await;
            world.edit("d", "second").await;
            world.sync().await;
            let mut found = Vec::new();
            for value in ["first", "second"] {
                found.push(
                    cx.list::<Foo>()
                        .index("value", value)
                        .await?
                        .iter()
                        .map(|object| object.name_any())
                        .collect::<String>(),
                );
            }
            Ok(found)
        })
        .await;
    assert_eq!(found, ["ab", "d"]);
    assert!(logged("the index function")[0].contains("/c"));
}

#[tokio::test]
async fn a_failing_watch_holds_up_no_other_and_recovers() {
    let world = World::new().await;
    world.run(ServiceBuilder::new(), mirror).await;
    world.create("a").await;
    world.served("a").await;
    let failing = world.traffic().fail(500, |request| {
        request.resource == "configmaps" && !request.is_write()
    });
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "configmaps")
        .await
        .unwrap();
    assert!(
        until_logged("the watch is down")
            .await
            .contains("ConfigMap")
    );
    failing.release();
    let failing = world
        .traffic()
        .fail(500, |request| request.is("list", "configmaps"));

    world.edit("a", "second").await;
    world.served("a").await;
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    failing.release();
    world
        .wait_for("a", |child| value_of(child) == "second")
        .await
        .unwrap();
    until_logged("the watch is back").await;
}

#[tokio::test]
async fn a_controller_watches_all_namespaces_or_the_given_ones() {
    let worlds = [World::new().await, World::new().await, World::new().await];
    let (some, all) = (leak(Mutex::new(Vec::new())), leak(Mutex::new(Vec::new())));
    let controller = || Controller::<Secret>::new("operator", worlds[0].client());
    for (controller, seen) in [
        (
            controller().namespaces(worlds[..2].iter().map(|world| world.namespace())),
            some,
        ),
        (controller(), all),
    ] {
        let handler = move |secret: Arc<Secret>, cx| {
            seen.lock().extend(
                worlds
                    .iter()
                    .position(|world| Some(world.namespace()) == secret.namespace().as_deref()),
            );
            no_handler(secret, cx)
        };
        launch(controller.build(ServiceBuilder::new(), handler), "");
    }
    for (count, world) in worlds.iter().rev().enumerate() {
        world
            .post(Secret {
                metadata: named("a"),
                ..Default::default()
            })
            .await;
        until("both to see it", || {
            all.lock().len() == count + 1 && some.lock().len() >= count
        })
        .await;
    }
    assert_eq!(
        (some.lock().clone(), all.lock().clone()),
        (vec![1, 0], vec![2, 1, 0])
    );
}

#[tokio::test]
async fn reads_that_cannot_be_answered_say_what_to_add() {
    let world = World::new().await;
    let errors = world
        .in_pass(
            world.controller().state(7u8),
            ServiceBuilder::new(),
            |_, cx| async move {
                assert_eq!(*cx.state::<u8>()?, 7);
                Ok([
                    cx.get::<Secret>("a").await.unwrap_err(),
                    cx.get::<ConfigMap>("a")
                        .in_namespace("default")
                        .await
                        .unwrap_err(),
                    cx.list::<ConfigMap>().index("nope", "").await.unwrap_err(),
                    cx.state::<u16>().unwrap_err(),
                    cx.get::<Secret>("../../../nodes")
                        .from_server()
                        .await
                        .unwrap_err(),
                ])
            },
        )
        .await;
    for (error, remedy) in errors.iter().zip([
        "Controller::owns",
        "namespace default",
        "Source::index",
        "Controller::state",
        "no `/`",
    ]) {
        assert!(
            error.kind() == ErrorKind::Usage && error.to_string().contains(remedy),
            "{error}"
        );
    }
}
