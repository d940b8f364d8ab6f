//! Writes land on the uid that they were meant for, and on objects that are the primary's.

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::Resource;
use lapstrake::testkit::ControlPlane;

use crate::support::*;

#[tokio::test]
async fn a_late_write_neither_brings_the_primary_back_nor_lands_on_its_successor() {
    for (has_successor, cache_knows) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let world = World::new().await;
        let (kinds, successor) = world
            .in_pass(
                world.controller(),
                ServiceBuilder::new(),
                move |object, cx| async move {
                    let _held = (!cache_knows).then(|| world.traffic().hold_events(|_| true));
                    world.delete::<Foo>("a").await;
                    let successor = if has_successor {
                        Some(world.create("a").await)
                    } else {
                        None
                    };
                    if cache_knows {
                        world.sync().await;
                    }
                    let bare = Foo::new(
                        "a",
                        FooSpec {
                            value: "late".into(),
                            count: None,
                        },
                    );
                    let results = [
                        cx.apply(bare.clone()).await,
                        cx.apply_status(&bare, object.served()).await,
                        cx.update(bare.clone()).await,
                        cx.update(Foo {
                            status: Some(object.served()),
                            ..bare.clone()
                        })
                        .status()
                        .await,
                        cx.patch(&bare, |object| object.spec.count = Some(1)).await,
                        cx.merge_patch(&bare, json!({"spec": {"count": 1}})).await,
                        cx.merge_patch(&bare, json!({"status": {"count": 1}}))
                            .status()
                            .await,
                    ];
                    cx.delete(&bare).await?;
                    Ok((
                        results.map(|result| result.map(drop).map_err(|error| error.kind())),
                        successor,
                    ))
                },
            )
            .await;
        assert_eq!(kinds, [Err(ErrorKind::Gone); 7]);
        assert_eq!(json!(world.find::<Foo>("a").await), json!(successor));
    }
}

#[tokio::test]
async fn a_context_refuses_writes_once_its_pass_has_ended() {
    let world = World::new().await;
    let cx = world
        .in_pass(world.controller(), ServiceBuilder::new(), |_, cx| async {
            Ok(cx)
        })
        .await;
    world.settle().await;
    assert_eq!(
        cx.apply_owned(config_map("a", "late"))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::PassEnded
    );
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test]
async fn owner_references_that_kubernetes_would_punish_are_refused() {
    let world = World::new().await;
    let errors = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            |object, cx| async move {
                let mut elsewhere = config_map("a", "");
                elsewhere.metadata.namespace = Some("default".into());
                let mut by_hand = elsewhere.clone();
                by_hand.owner_references_mut().extend(object.owner_ref(&()));
                Ok([
                    cx.apply_owned(elsewhere).await.unwrap_err(),
                    cx.create(by_hand).await.unwrap_err(),
                    cx.apply_owned(ClusterRole::default()).await.unwrap_err(),
                ])
            },
        )
        .await;
    for (error, cause) in
        errors
            .iter()
            .zip(["another namespace", "another namespace", "cluster-scoped"])
    {
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Ownership
                && text.contains(cause)
                && text.contains("finalizer"),
            "{error}"
        );
    }
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test]
async fn an_object_that_is_not_the_primarys_is_left_alone_unless_adopted() {
    for watched in [true, false] {
        let world = World::new().await;
        let mut theirs = config_map("theirs", "theirs");
        theirs
            .owner_references_mut()
            .extend(world.create("other").await.controller_owner_ref(&()));
        world.post(theirs).await;
        let controller = if watched {
            world.controller()
        } else {
            world.controller_of()
        };
        let errors = world
            .in_pass(controller, ServiceBuilder::new(), move |_, cx| async move {
                // The cache does not even know of this one.
                let _held = world.traffic().hold_events(|_| true);
                world.post(config_map("nobodys", "nobody's")).await;
                let errors = [
                    cx.apply_owned(config_map("theirs", "ours"))
                        .adopt()
                        .await
                        .unwrap_err(),
                    cx.delete(&config_map("theirs", ""))
                        .owned()
                        .await
                        .unwrap_err(),
                    cx.apply_owned(config_map("nobodys", "ours"))
                        .await
                        .unwrap_err(),
                ];
                assert_eq!(value_of(&world.get("nobodys").await), "nobody's");
                cx.apply_owned(config_map("nobodys", "ours"))
                    .adopt()
                    .await?;
                Ok(errors)
            })
            .await;
        for (error, cause) in errors.iter().zip([
            "controlled by Foo other",
            "controlled by Foo other",
            ".adopt()",
        ]) {
            assert!(
                error.kind() == ErrorKind::Ownership && error.to_string().contains(cause),
                "{error}"
            );
        }
        let adopted: ConfigMap = world.get("nobodys").await;
        assert_eq!(
            (value_of(&adopted), &*adopted.owner_references()[0].name),
            ("ours", "a")
        );
        assert_eq!(value_of(&world.get("theirs").await), "theirs");
    }
}

#[tokio::test]
async fn a_reference_that_the_garbage_collector_removed_is_not_put_back() {
    let world = World::new().await;
    let error = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            move |_, cx| async move {
                cx.apply_owned(config_map("a", "first")).await?;
                world.sync().await;
                let _held = world.traffic().hold_events(|_| true);
                world
                    .patch::<ConfigMap>("a", json!({"metadata": {"ownerReferences": null}}))
                    .await;
                Ok(cx.apply_owned(config_map("a", "second")).await.unwrap_err())
            },
        )
        .await;
    assert_eq!(error.kind(), ErrorKind::Ownership);
    assert!(
        world
            .get::<ConfigMap>("a")
            .await
            .owner_references()
            .is_empty()
    );
}

#[tokio::test]
async fn a_re_created_primary_takes_over_its_predecessors_children_unless_they_are_terminating() {
    let world = World::new().await;
    let predecessor = world.create("a").await;
    for name in ["left", "terminating"] {
        let mut child = config_map(name, "old");
        child
            .owner_references_mut()
            .extend(predecessor.controller_owner_ref(&()));
        child.finalizers_mut().push("other.example.com/hold".into());
        world.post(child).await;
    }
    world.delete::<ConfigMap>("terminating").await;
    world.delete::<Foo>("a").await;

    let (uid, taken, refused) = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            |object, cx| async move {
                let taken = cx.apply_owned(config_map("left", "new")).await?.object()?;
                Ok((
                    object.uid().unwrap(),
                    taken,
                    cx.apply_owned(config_map("terminating", "new"))
                        .await
                        .unwrap_err(),
                ))
            },
        )
        .await;
    assert_eq!(
        (
            value_of(&taken),
            taken.owner_references().len(),
            &taken.owner_references()[0].uid
        ),
        ("new", 1, &uid)
    );
    assert_eq!(refused.kind(), ErrorKind::Ownership);
}

#[tokio::test]
async fn a_deleted_primary_does_not_take_its_successors_child() {
    let world = World::new().await;
    let error = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            move |_, cx| async move {
                world.delete::<Foo>("a").await;
                let mut child = config_map("a", "the successor's");
                child
                    .owner_references_mut()
                    .extend(world.create("a").await.controller_owner_ref(&()));
                world.post(child).await;
                Ok(cx.apply_owned(config_map("a", "late")).await.unwrap_err())
            },
        )
        .await;
    assert_eq!(error.kind(), ErrorKind::Gone);
    assert_eq!(value_of(&world.get("a").await), "the successor's");
}

#[tokio::test]
async fn a_primary_that_is_deleted_terminating_or_replaced_adopts_nothing() {
    for fate in ["deleted", "terminating", "replaced"] {
        let world = World::new().await;
        let orphan = world.post(config_map("orphan", "nobody's")).await;
        let error = world
            .in_pass(world.controller(), filtered(), move |_, cx| async move {
                let _held = world.traffic().hold_events(|_| true);
                if fate == "terminating" {
                    world
                        .set_finalizers::<Foo>("a", &["other.example.com/hold"])
                        .await;
                }
                world.delete::<Foo>("a").await;
                if fate == "replaced" {
                    world.create("a").await;
                }
                Ok(cx
                    .apply_owned(config_map("orphan", "ours"))
                    .adopt()
                    .await
                    .unwrap_err())
            })
            .await;
        assert_says(&error, ErrorKind::Gone, &["owner-to-be"]);
        assert_eq!(world.get::<ConfigMap>("orphan").await, orphan, "{fate}");
    }
}

/// Gives the Globe that is named after the first namespace a ConfigMap in each, and a ClusterRole.
fn serve_globe(worlds: [&'static World; 2]) {
    let [home, _] = worlds;
    let controller = Controller::<Globe>::new("operator", home.client())
        .namespaces(worlds.map(|world| world.namespace()));
    home.start(
        controller.owns::<ConfigMap>().owns::<ClusterRole>(),
        ServiceBuilder::new(),
        move |globe: Arc<Globe>, cx: Context| async move {
            for world in worlds
                .iter()
                .filter(|_| globe.name_any() == home.namespace())
            {
                let mut child = config_map("child", &globe.spec.value);
                child.metadata.namespace = Some(world.namespace().into());
                cx.apply_owned(child).await?;
                cx.apply_owned(ClusterRole::default()).await?;
            }
            Result::<_>::Ok(Action::Done)
        },
    );
}

#[tokio::test]
async fn a_cluster_scoped_primary_hears_of_children_in_two_namespaces_one_pass_at_a_time() {
    let worlds = [World::new().await, World::new().await];
    let ([home, away], name) = (worlds, worlds[0].namespace());
    serve_globe(worlds);
    home.post(Globe::new(
        name,
        GlobeSpec {
            value: "first".into(),
        },
    ))
    .await;
    for value in ["first", "second"] {
        home.patch::<Globe>(name, json!({"spec": {"value": value}}))
            .await;
        for _ in 0..5 {
            for world in worlds {
                world
                    .wait_for("child", |child| value_of(child) == value)
                    .await
                    .unwrap();
            }
            let drift = json!({"data": {"value": "drift"}});
            tokio::join!(
                home.patch::<ConfigMap>("child", drift.clone()),
                away.patch::<ConfigMap>("child", drift)
            );
        }
    }
    home.delete::<ClusterRole>(name).await;
    home.get::<ClusterRole>(name).await;
    assert!(!home.probe.overlapped.load(SeqCst));
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_children_of_a_cluster_scoped_primary_are_garbage_collected() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    let worlds = [World::on(&plane).await, World::on(&plane).await];
    let ([home, away], name) = (worlds, worlds[0].namespace());
    plane
        .start_controller_manager(&["garbage-collector-controller"], &[])
        .unwrap();
    serve_globe(worlds);
    home.post(Globe::new(name, GlobeSpec::default())).await;
    away.get::<ConfigMap>("child").await;
    home.delete::<Globe>(name).await;
    for world in worlds {
        world.wait_gone::<ConfigMap>("child").await.unwrap();
    }
    home.wait_gone::<ClusterRole>(name).await.unwrap();
}
