//! Copies and restores of the Kubernetes objects that a workflow writes.

use lapstrake::Cluster;

use super::*;

fn flow() -> Flow {
    let mut flow = Flow::new();
    flow.create_once("password", (), |_, ()| {
        config_map("password", &fastrand::u64(..).to_string())
    });
    flow.apply("settings", (), |object, ()| {
        config_map("settings", &object.spec.value)
    });
    flow
}

async fn owner_of(world: &World, name: &str) -> Option<String> {
    let object: ConfigMap = world.get(name).await;
    object
        .owner_references()
        .first()
        .map(|owner| owner.uid.clone())
}

/// Returns a node's desired object `far`, which is in the namespace of `world`.
fn far(world: &'static World) -> impl Fn(&Foo, ()) -> ConfigMap {
    |object, ()| {
        let mut far = config_map("far", &object.spec.value);
        far.metadata.namespace = Some(world.namespace().into());
        far
    }
}

#[tokio::test]
async fn after_a_restore_a_primary_owns_its_children_again_and_keeps_its_password() {
    for is_format_1 in [false, true] {
        let world = World::new().await;
        let running = serve(&[world], flow());
        create_and_wait(world, "a").await;
        running.stop().await;
        let password = value_of(&world.get("password").await).to_owned();
        let mut primary = backup_of(&lose::<Foo>(world, "a").await);
        for name in ["password", "settings"] {
            let mut child = backup_of(&lose::<ConfigMap>(world, name).await);
            if is_format_1 {
                child.annotations_mut().remove("lapstrake.dev/origin");
            }
            world.post(child).await;
        }
        primary.spec.value = "second".into();
        let uid = world.post(primary).await.uid();

        serve(&[world], flow());
        assert_eq!(world.says("a", "").await, "True Reconciled: ");
        assert_eq!(value_of(&world.get("password").await), password);
        assert_eq!(value_of(&world.get("settings").await), "second");
        assert_eq!(owner_of(world, "password").await, uid);
        assert_eq!(owner_of(world, "settings").await, uid);
    }
}

#[tokio::test]
async fn children_that_a_deletion_is_orphaning_are_left_alone() {
    let world = World::new().await;
    serve(&[world], flow());
    create_and_wait(world, "a").await;
    world.settle().await;

    // The operator hears that a child has lost its owner before it hears of the deletion.
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "foos");
    let foos = kube::Api::<Foo>::default_namespaced(world.admin());
    foos.delete("a", &kube::api::DeleteParams::orphan())
        .await
        .unwrap();
    let orphaned = json!({"metadata": {"ownerReferences": null}});
    world.patch::<ConfigMap>("settings", orphaned).await;
    until_logged("its owner-to-be").await;
    held.release();
    world
        .wait_for("a", |object: &Foo| object.finalizers() == ["orphan"])
        .await
        .unwrap();
    assert_eq!(owner_of(world, "settings").await, None);
}

#[tokio::test]
async fn a_child_that_is_stripped_of_every_mark_is_taken_back() {
    for while_down in [false, true] {
        let world = World::new().await;
        let running = serve(&[world], flow());
        let uid = create_and_wait(world, "a").await.uid();
        // While the operator runs, the uid is proof although someone else has set a field too.
        let mut stripped = json!({"labels": {lapstrake::MANAGED_BY: "someone"}, "annotations": null, "ownerReferences": null});
        if while_down {
            running.stop().await;
            stripped["labels"] = Value::Null;
        }
        for name in ["password", "settings"] {
            world
                .patch::<ConfigMap>(name, json!({"metadata": stripped}))
                .await;
        }
        world.edit("a", "second").await;
        if while_down {
            serve(&[world], flow());
        }
        assert_eq!(world.says("a", "").await, "True Reconciled: ");
        assert_eq!(owner_of(world, "password").await, uid);
        assert_eq!(owner_of(world, "settings").await, uid);
    }
}

#[tokio::test]
async fn children_from_another_namespace_are_taken_over_only_after_a_confirmation() {
    let (home, away) = (World::new().await, World::new().await);
    serve(&[home, away], flow());
    let mut primary = backup_of(&create_and_wait(home, "a").await);
    for name in ["password", "settings"] {
        away.post(backup_of(&home.get::<ConfigMap>(name).await))
            .await;
    }
    primary.spec.value = "second".into();
    let uid = away.post(primary).await.uid();
    let said = away.says("a", "False").await;
    assert!(
        said.contains(&format!("{ADOPT}={}", uid.as_ref().unwrap())),
        "{said}"
    );
    assert_eq!(value_of(&away.get("settings").await), "first");

    confirm_restore(away, "a").await;
    away.ready("a").await;
    assert_eq!(owner_of(away, "password").await, uid);
    assert_eq!(
        value_of(&away.get("password").await),
        value_of(&home.get("password").await)
    );
}

#[tokio::test]
async fn neither_a_confirmation_nor_our_label_alone_takes_over_a_stranger_s_object() {
    let world = World::new().await;
    let mut labelled = config_map("settings", "theirs");
    labelled
        .labels_mut()
        .insert(lapstrake::MANAGED_BY.into(), "operator".into());
    world.post(labelled).await;
    // Having once set a field of a stranger's object does not make it ours.
    let field = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"more": "ours"}});
    let as_operator = kube::api::PatchParams::apply("operator");
    let api = kube::Api::<ConfigMap>::default_namespaced(world.admin());
    api.patch("settings", &as_operator, &kube::api::Patch::Apply(field))
        .await
        .unwrap();
    let mut annotated = config_map("password", "theirs");
    annotated
        .annotations_mut()
        .insert("lapstrake.dev/node".into(), "password".into());
    world.post(annotated).await;
    let no_writers = json!({"metadata": {"managedFields": [{}]}});
    world.patch::<ConfigMap>("password", no_writers).await;
    world.create("a").await;
    confirm_restore(world, "a").await;
    serve(&[world], flow());
    assert_eq!(
        world
            .says("a", "")
            .await
            .matches("has no controller")
            .count(),
        2
    );
    assert_eq!(value_of(&world.get("settings").await), "theirs");
    assert_eq!(owner_of(world, "password").await, None);
}

#[tokio::test]
async fn an_orphan_of_one_primary_is_not_taken_by_another() {
    let world = World::new().await;
    let running = serve(&[world], flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    lose::<Foo>(world, "a").await;
    for name in ["password", "settings"] {
        world
            .patch::<ConfigMap>(name, json!({"metadata": {"ownerReferences": null}}))
            .await;
    }
    serve(&[world], flow());
    world.create("b").await;
    assert!(world.says("b", "").await.starts_with("False"));
    assert_eq!(owner_of(world, "settings").await, None);
    confirm_restore(world, "b").await;
    world.ready("b").await;
}

#[tokio::test]
async fn a_reference_to_an_old_version_of_the_primary_s_kind_is_brought_up_to_date() {
    let world = World::new().await;
    let running = serve(&[world], flow());
    create_and_wait(world, "a").await;
    running.stop().await;
    for name in ["password", "settings"] {
        let mut owners = json!(world.get::<ConfigMap>(name).await.owner_references());
        owners[0]["apiVersion"] = "test.example.com/v1alpha1".into();
        world
            .patch::<ConfigMap>(name, json!({"metadata": {"ownerReferences": owners}}))
            .await;
    }
    world.edit("a", "second").await;
    serve(&[world], flow());
    world.ready("a").await;
    for name in ["password", "settings"] {
        let owners = world
            .get::<ConfigMap>(name)
            .await
            .owner_references()
            .to_vec();
        let versions: Vec<&str> = owners.iter().map(|owner| &*owner.api_version).collect();
        assert_eq!(versions, ["test.example.com/v1"], "{name}");
    }
}

#[tokio::test]
async fn a_primary_recovers_as_soon_as_a_stranger_s_object_leaves_its_child_s_name() {
    let world = World::new().await;
    for name in ["password", "settings"] {
        world.post(config_map(name, "theirs")).await;
    }
    serve(&[world], flow());
    world.create("a").await;
    world.says("a", "has no controller").await;
    // The probe also counts the passes for echoes, and that of the status may still be on its way.
    world.settle().await;
    let passes = world.probe.begun.load(SeqCst);
    world
        .patch::<ConfigMap>("settings", json!({"data": {"value": "edited"}}))
        .await;
    world.settle().await;
    assert_eq!(world.probe.begun.load(SeqCst), passes);
    for name in ["password", "settings"] {
        world.delete::<ConfigMap>(name).await;
    }
    world.ready("a").await;
}

#[tokio::test]
async fn a_replicator_s_copy_under_a_name_that_a_node_wants_is_not_overwritten() {
    let (home, away, mut flow) = (World::new().await, World::new().await, Flow::new());
    let in_both = |object: &Foo, ()| {
        let mut objects = vec![far(home)(object, ())];
        if object.spec.value == "both" {
            objects.push(far(away)(object, ()));
        }
        objects
    };
    flow.apply("far", (), in_both)
        .in_namespaces([home.namespace(), away.namespace()]);
    serve(&[home], flow);
    create_and_wait(home, "a").await;
    away.post(backup_of(&home.get::<ConfigMap>("far").await))
        .await;
    home.edit("a", "both").await;
    let said = home.says("a", "").await;
    assert!(said.contains("it is a copy"), "{said}");
    delete_and_wait(home, "a").await;
    assert_eq!(value_of(&away.get("far").await), "first");
    assert!(home.find::<ConfigMap>("far").await.is_none());
}

#[tokio::test]
async fn an_object_in_another_cluster_passes_to_a_successor_but_not_to_a_copy_of_its_primary() {
    for case in ["successor", "copy", "copy of an ownerless object"] {
        let (home, edge, mut flow) = (World::new().await, World::new().await, Flow::new());
        flow.apply("far", (), far(edge))
            .in_cluster(&Cluster::new("edge", edge.client()))
            .in_namespaces([edge.namespace()]);
        let running = serve(&[home], flow.clone());
        create_and_wait(home, "a").await;
        running.stop().await;
        let mut primary = backup_of(&lose::<Foo>(home, "a").await);
        let witness = home.names::<ConfigMap>().await.remove(0);
        home.patch::<ConfigMap>(&witness, json!({"metadata": {"ownerReferences": null}}))
            .await;
        // To the operator, a restore cannot be told from a copy in a cluster of its own.
        if case != "successor" {
            home.post(backup_of(&lose::<ConfigMap>(home, &witness).await))
                .await;
        }
        if case == "copy of an ownerless object" {
            edge.annotate::<ConfigMap>("far", "lapstrake.dev/owner", Value::Null)
                .await;
        }
        primary.spec.value = "second".into();
        home.post(primary).await;

        serve(&[home], flow);
        let said = home.says("a", "").await;
        if case != "successor" {
            assert!(said.contains("another cluster"), "{case}: {said}");
            assert_eq!(value_of(&edge.get("far").await), "first");
            confirm_restore(home, "a").await;
        }
        home.ready("a").await;
        assert_eq!(value_of(&edge.get("far").await), "second");
    }
}
