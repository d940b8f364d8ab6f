//! Copies of the state objects that stand for external resources.

use super::*;

async fn only_config_map(world: &World) -> ConfigMap {
    let names = world.names::<ConfigMap>().await;
    assert_eq!(names.len(), 1, "{names:?}");
    world.get(&names[0]).await
}

/// Creates a primary with a resource in `home`, and copies it and its state object to `away`.
async fn copy_across(home: &'static World, away: &'static World, shop: &'static Shop) {
    serve(&[home, away], shop.flow());
    let mut primary = backup_of(&create_and_wait(home, "a").await);
    away.post(backup_of(&only_config_map(home).await)).await;
    primary.spec.value = "the copy's".into();
    away.post(primary).await;
}

#[tokio::test]
async fn a_copy_of_a_primary_neither_changes_nor_deletes_the_original_s_resource() {
    let (home, away, shop) = (World::new().await, World::new().await, Shop::new(true));
    copy_across(home, away, shop).await;
    let said = away.says("a", "").await;
    assert_eq!(shop.contents(), ["1=first"]);
    let whose = format!("carries the state of Foo {}/a", home.namespace());
    assert!(said.starts_with("False") && said.contains(&whose), "{said}");

    // A confirmation does not help while the original is there to use the resource.
    confirm_restore(away, "a").await;
    away.says("a", "that primary still exists").await;

    delete_and_wait(away, "a").await;
    assert_eq!(shop.contents(), ["1=first"]);
    assert_eq!(only_config_map(away).await.finalizers(), [""; 0]);
    away.until_event("Kept: kept external resource \"1\"").await;
    delete_and_wait(home, "a").await;
    assert_eq!(shop.contents(), [""; 0]);
}

#[tokio::test]
async fn a_copy_gets_a_resource_of_its_own_once_its_copied_state_is_deleted() {
    let (home, away, shop) = (World::new().await, World::new().await, Shop::new(true));
    copy_across(home, away, shop).await;
    away.says("a", "it is a copy").await;
    away.delete::<ConfigMap>(&only_config_map(away).await.name_any())
        .await;
    away.ready("a").await;
    assert_eq!(shop.contents(), ["1=first", "2=the copy's"]);
    delete_and_wait(away, "a").await;
    assert_eq!(shop.contents(), ["1=first"]);
}

#[tokio::test]
async fn a_restored_primary_keeps_its_resource_once_a_person_has_confirmed_the_restore() {
    for damage in ["none", "collected", "annotations", "format 1"] {
        let (world, shop) = (World::new().await, Shop::new(false));
        let running = serve(&[world], shop.flow());
        create_and_wait(world, "a").await;
        running.stop().await;
        let name = only_config_map(world).await.name_any();
        let lost: ConfigMap = lose(world, &name).await;
        let old: Foo = lose(world, "a").await;

        // The backup holds a confirmation that was meant for the old uid.
        let mut primary = backup_of(&old);
        primary
            .annotations_mut()
            .insert(ADOPT.into(), old.uid().unwrap());
        primary.spec.value = "second".into();
        world.post(primary).await;
        let mut record = backup_of(&lost);
        match damage {
            "collected" => {
                record.metadata.owner_references = lost.metadata.owner_references.clone()
            }
            "annotations" => {
                record.metadata.annotations = None;
                record.metadata.owner_references = lost.metadata.owner_references.clone();
            }
            "format 1" => drop(record.annotations_mut().remove("lapstrake.dev/state-uid")),
            _ => {}
        }
        world.post(record).await;
        if damage == "collected" {
            world.delete::<ConfigMap>(&name).await;
        }

        serve(&[world], shop.flow());
        let said = world.says("a", "").await;
        assert!(said.contains(ADOPT), "{damage}: {said}");
        assert_eq!(shop.contents(), ["1=first"]);
        confirm_restore(world, "a").await;
        world.ready("a").await;
        assert_eq!(shop.contents(), ["1=second"]);
        delete_and_wait(world, "a").await;
        assert_eq!((shop.contents().len(), shop.count("create")), (0, 1));
    }
}

#[tokio::test]
async fn a_restored_state_object_in_format_1_is_a_copy_whatever_its_managed_fields_say() {
    // Some backup tools put `managedFields` back. An orphaned state object has no finalizer.
    for (was_orphaned, time) in [(true, None), (true, Some("2020")), (false, Some("2100"))] {
        let (world, shop) = (World::new().await, Shop::new(false));
        let running = serve(&[world], shop.flow());
        create_and_wait(world, "a").await;
        running.stop().await;
        let name = only_config_map(world).await.name_any();
        let lost: ConfigMap = lose(world, &name).await;
        lose::<Foo>(world, "a").await;

        let mut record = backup_of(&lost);
        record.annotations_mut().remove("lapstrake.dev/state-uid");
        if was_orphaned {
            record.finalizers_mut().clear();
        }
        world.post(record).await;
        if let Some(year) = time {
            let mut entries = json!(lost.metadata.managed_fields);
            entries[0]["time"] = format!("{year}-01-01T00:00:00Z").into();
            world
                .patch::<ConfigMap>(&name, json!({"metadata": {"managedFields": entries}}))
                .await;
        }
        world.create("a").await;
        serve(&[world], shop.flow());
        let said = world.says("a", "").await;
        assert!(said.contains("it is a copy"), "{time:?}: {said}");
    }
}

#[tokio::test]
async fn a_copy_of_a_state_object_under_another_name_deletes_nothing_and_hides_nothing() {
    let (world, shop) = (World::new().await, Shop::new(true));
    serve(&[world], shop.flow());
    create_and_wait(world, "a").await;
    let mut copy = backup_of(&only_config_map(world).await);
    copy.metadata.name = Some("zz-backup".into());
    world.post(copy).await;
    world.settle().await;
    world.edit("a", "second").await;
    world.ready("a").await;
    assert_eq!(
        (shop.contents(), shop.count("delete")),
        (vec!["1=second".into()], 0)
    );

    // The copy has no ownerReference, which must not pass for a deletion with the orphan policy.
    delete_and_wait(world, "a").await;
    assert_eq!(shop.contents(), [""; 0]);
    let copy = only_config_map(world).await;
    assert_eq!(
        (copy.name_any(), copy.finalizers().len()),
        ("zz-backup".into(), 0)
    );
}

#[tokio::test]
async fn a_state_object_that_has_lost_every_mark_is_recognised_by_its_key() {
    let (world, shop) = (World::new().await, Shop::new(false));
    let running = serve(&[world], shop.flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    let name = only_config_map(world).await.name_any();
    let stripped = json!({"labels": null, "annotations": null, "ownerReferences": null});
    world
        .patch::<ConfigMap>(&name, json!({"metadata": stripped}))
        .await;
    world.edit("a", "second").await;
    serve(&[world], shop.flow());
    assert_eq!(world.says("a", "").await, "True Reconciled: ");
    assert_eq!(shop.contents(), ["1=second"]);
}

#[tokio::test]
async fn a_new_primary_takes_over_an_orphaned_resource_only_if_it_asks_for_it() {
    let (world, shop) = (World::new().await, Shop::new(false));
    let flow = || {
        let mut flow = Flow::new();
        flow.external("thing", (), shop, |object, ()| {
            Ok(object.spec.value.clone())
        })
        .only_if(|object| object.spec.value != "off");
        flow
    };
    let running = serve(&[world], flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    lose::<Foo>(world, "a").await;
    let orphaned = json!({"metadata": {"ownerReferences": null, "finalizers": null}});
    world
        .patch::<ConfigMap>(&only_config_map(world).await.name_any(), orphaned)
        .await;

    serve(&[world], flow());
    world
        .post(Foo::new(
            "a",
            FooSpec {
                value: "off".into(),
                count: None,
            },
        ))
        .await;
    world.ready("a").await;
    delete_and_wait(world, "a").await;
    assert_eq!(shop.contents(), ["1=first"]);

    create_and_wait(world, "a").await;
    delete_and_wait(world, "a").await;
    assert_eq!((shop.contents().len(), shop.count("create")), (0, 1));
}

#[tokio::test]
async fn a_state_object_that_is_replaced_by_a_copy_is_not_overwritten() {
    for (before_creation, names_primary) in [(true, false), (true, true), (false, false)] {
        let (world, shop) = (World::new().await, Shop::new(true));
        let creation = world
            .traffic()
            .hold_requests(|request| request.is("apply", "configmaps"));
        world.flow(shop.flow());
        let primary = world.create("a").await;
        creation.reached().await.unwrap();
        let request = world
            .traffic()
            .requests()
            .into_iter()
            .find(|request| request.is("apply", "configmaps"));
        let name = request.unwrap().name;
        let mut copy = config_map(&name, "theirs");
        copy.annotations_mut()
            .insert("lapstrake.dev/state-of-uid".into(), "other".into());
        if names_primary {
            let reference = kube::Resource::controller_owner_ref(&primary, &());
            copy.owner_references_mut().extend(reference);
        }
        if before_creation {
            world.post(copy).await;
            creation.release();
            world.says("a", "it is a copy").await;
        } else {
            creation.release();
            world.ready("a").await;
            world.settle().await;
            // The cache still shows our own record when a lost resource makes the node write it.
            let _held = world
                .traffic()
                .hold_events(|watch| watch.resource == "configmaps");
            lose::<ConfigMap>(world, &name).await;
            world.post(copy).await;
            shop.things.lock().clear();
            world.edit("a", "second").await;
            assert!(world.says("a", "").await.starts_with("False"));
        }
        let stored: ConfigMap = world.get(&name).await;
        assert_eq!(stored.data.unwrap().len(), 1);
    }
}

#[tokio::test]
async fn a_deletion_releases_no_state_object_of_another_primary() {
    let (world, shop) = (World::new().await, Shop::new(true));
    let running = serve(&[world], shop.flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    lose::<Foo>(world, "a").await;
    let left = only_config_map(world).await;
    let mut copy = backup_of(&left);
    copy.metadata.name = Some("renamed".into());
    world.post(copy).await;

    let mut flow = Flow::new();
    flow.external("other", (), shop, |_, ()| Ok(String::new()));
    serve(&[world], flow);
    create_and_wait(world, "a").await;
    delete_and_wait(world, "a").await;
    for name in [left.name_any(), "renamed".into()] {
        assert_eq!(
            world.get::<ConfigMap>(&name).await.finalizers().len(),
            1,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_primary_that_failed_to_take_over_a_state_object_has_no_claim_to_its_resource() {
    let world = World::new().await;
    let shop = Shop::new(false);
    let running = serve(&[world], shop.flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    lose::<Foo>(world, "a").await;

    let refusal = world
        .traffic()
        .fail(403, |request| request.is("patch", "configmaps"));
    world.flow(shop.flow());
    world.create("a").await;
    world.says("a", "False").await;
    lose::<ConfigMap>(world, &only_config_map(world).await.name_any()).await;
    drop(refusal);

    world.edit("a", "second").await;
    until("the new value", || {
        shop.contents().iter().any(|line| line.ends_with("second"))
    })
    .await;
    assert_eq!(shop.contents(), ["1=first", "2=second"]);
}
