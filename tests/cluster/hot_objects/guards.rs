//! What others do to a hot object just before a request that has no resourceVersion.

use super::*;

#[tokio::test]
async fn a_hot_workload_is_scaled_and_one_that_is_created_again_is_not() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let new = || typed::<Deployment>(workload("Deployment", "web"));
    let web = world.post(new()).await;
    let replicas = || async { world.get::<Deployment>("web").await.spec.unwrap().replicas };
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        rival.start();
        cx.scale(&web, 3).await?;
        assert_eq!(replicas().await, Some(3));
        let recreate = async {
            world.delete::<Deployment>("web").await;
            world.post(new()).await;
        };
        Ok(interleave(world, is_guarded, cx.scale(&web, 4), recreate).await)
    });
    assert_eq!(pass.await.unwrap_err().kind(), ErrorKind::Gone);
    assert_eq!(replicas().await, Some(1));
}

#[tokio::test]
async fn a_child_that_stops_being_ours_just_before_a_guarded_request_is_left_alone() {
    let other =
        json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    let is_preview = |request: &Exchange| request.query.contains("dryRun");
    let moments: [fn(&Exchange) -> bool; 2] = [is_preview, is_guarded];
    for change in [
        Some(json!({"ownerReferences": null})),
        Some(json!({"ownerReferences": [other]})),
        Some(json!({"annotations": {OWNER: "elsewhere/b"}})),
        None,
    ] {
        for moment in moments {
            let world = World::new().await;
            let rival = Rival::new(world);
            let change = change.clone();
            let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
                let is_annotated = change
                    .as_ref()
                    .is_some_and(|it| it["annotations"].is_object());
                let apply = |value| match cx.apply(config_map("child", value)) {
                    call if is_annotated => call.owned_by_annotation(OWNER),
                    call => call.owned(),
                };
                apply("old").await?;
                rival.start();
                let mut left = None;
                let take = async {
                    if let Some(change) = change {
                        world
                            .patch::<ConfigMap>("child", json!({"metadata": change}))
                            .await;
                    } else {
                        world.delete::<ConfigMap>("child").await;
                        world.post(config_map("child", "old")).await;
                    }
                    left = world.find::<ConfigMap>("child").await;
                };
                let result = interleave(world, moment, apply("new"), take).await;
                Ok((result.unwrap_err(), left.unwrap()))
            });
            let (error, left) = pass.await;
            assert_eq!(error.kind(), ErrorKind::Ownership, "{error}");
            let now = world.get::<ConfigMap>("child").await;
            assert_eq!(value_of(&now), "old");
            assert_eq!(now.owner_references(), left.owner_references());
            assert_eq!(now.annotations().get(OWNER), left.annotations().get(OWNER));
        }
    }
}

#[tokio::test]
async fn no_guarded_write_reaches_a_primary_that_was_deleted_or_created_again() {
    for (form, is_recreated) in [(0, false), (0, true), (1, true), (2, true), (3, true)] {
        let world = World::new().await;
        let rival = Rival::new(world);
        let pass = world.in_pass(
            rival.controller(),
            filtered(),
            move |object, cx| async move {
                rival.start();
                let spec = json!({"value": "stray"});
                let write = match form {
                    0 => cx.apply(Foo::new("a", typed(spec))),
                    1 => cx.apply_status(&object, spec),
                    2 => cx.merge_patch(&object, json!({"status": spec})).status(),
                    _ => cx.patch(&object, |it| it.spec.value = "stray".into()),
                };
                let replace = async {
                    world.delete::<Foo>("a").await;
                    if is_recreated {
                        world.create("a").await;
                    }
                };
                Ok(interleave(world, is_guarded, write, replace).await)
            },
        );
        assert_eq!(pass.await.unwrap_err().kind(), ErrorKind::Gone, "{form}");
        let now = world.find::<Foo>("a").await;
        assert_eq!(now.is_some(), is_recreated);
        assert!(!json!(now).to_string().contains("stray"), "{now:?}");
    }
}

#[tokio::test]
async fn a_change_to_our_field_between_the_two_patches_is_repaired_by_the_next_apply() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        cx.apply_owned(config_map("child", "old")).await?;
        rival.start();
        let drift = world.patch::<ConfigMap>("child", json!({"data": {"value": "drift"}}));
        let apply = || cx.apply_owned(config_map("child", "new"));
        let written = interleave(world, settles, apply(), drift).await?;
        assert_eq!(value_of(&*written.object()?), "new");
        until_cached(&cx, |child| value_of(child) == "drift").await;
        apply().await?;
        Ok(())
    });
    pass.await;
    assert_eq!(value_of(&world.get("child").await), "new");
}

#[tokio::test]
async fn a_callers_resource_version_conflicts_even_on_an_object_that_is_known_to_be_hot() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let pass = world.in_pass(rival.controller(), filtered(), move |_, cx| async move {
        cx.apply_owned(config_map("child", "old")).await?;
        rival.start();
        let written = cx.apply_owned(config_map("child", "new")).await?;
        let mut locked = config_map("child", "locked");
        locked.metadata.resource_version = Some(written.version().to_string());
        Ok(cx.apply_owned(locked).await)
    });
    assert_eq!(pass.await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(value_of(&world.get("child").await), "new");
}

#[tokio::test]
async fn a_workflow_with_a_finalizer_and_a_status_serves_hot_objects_and_keeps_others_finalizers() {
    let world = World::new().await;
    let rival = Rival::new(world);
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("child", (), |primary, ()| {
        config_map("child", &primary.spec.value)
    })
    .delete_in_order();
    world.create("a").await;
    rival.start();
    let changes_finalizers = |request: &Exchange| is_guarded(request) && request.resource == "foos";
    let start = async {
        world.start(rival.controller(), full_stack().layer(flow), no_handler);
    };
    let add_theirs = world.set_finalizers::<Foo>("a", &[THEIRS]);
    interleave(world, changes_finalizers, start, add_theirs).await;
    world.ready("a").await;
    assert_eq!(
        world.get::<Foo>("a").await.finalizers(),
        [THEIRS, FINALIZER]
    );

    world.edit("a", "second").await;
    world.ready("a").await;
    assert_eq!(value_of(&world.get("child").await), "second");
    // The rival writes only when we do, so this shows that the echoes cause no further writes.
    world.settle().await;

    let removes_ours = |request: &Exchange| {
        is_guarded(request)
            && request.resource == "foos"
            && has_step(request, "remove", "/metadata/finalizers/1")
    };
    let swap_theirs = world.set_finalizers::<Foo>("a", &[FINALIZER]);
    interleave(world, removes_ours, world.delete::<Foo>("a"), swap_theirs).await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(world.find::<ConfigMap>("child").await, None);
}
