//! Each check that stands between a workflow and the deletion of an object that it should keep.

use kube::Resource;

use super::*;

fn named_by_value(object: &Foo, _: ()) -> ConfigMap {
    config_map(&object.spec.value, "")
}

/// Runs a node whose object is named by the spec, until it has written `first`.
async fn with_first(by_annotation: bool) -> &'static World {
    let (world, mut flow) = (World::new().await, Flow::new());
    let node = flow.apply("named", (), named_by_value);
    if by_annotation {
        node.owned_by_annotation("example.com/owner");
    }
    world.flow(flow);
    world.create_ready("a").await;
    world.settle().await;
    world
}

/// Runs `meddle`, and then makes `first` unwanted before the operator has heard of the meddling.
async fn rename_after(world: &World, meddle: impl Future<Output = ()>) {
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    meddle.await;
    world.edit("a", "second").await;
    world.ready("a").await;
    held.release();
    world.settle().await;
}

#[tokio::test]
async fn an_object_that_has_changed_hands_since_it_was_cached_is_not_deleted() {
    let reference = |name: &str| json!([{"apiVersion": "test.example.com/v1", "kind": "Foo", "name": name, "uid": "other", "controller": true}]);
    for (by_annotation, metadata) in [
        (false, json!({"ownerReferences": null})),
        (false, json!({"ownerReferences": reference("b")})),
        (false, json!({"ownerReferences": reference("a")})),
        (
            true,
            json!({"annotations": {"example.com/owner-uid": "other"}}),
        ),
        (
            true,
            json!({"annotations": {"example.com/owner": "elsewhere/b"}}),
        ),
    ] {
        let world = with_first(by_annotation).await;
        rename_after(
            world,
            world.patch::<ConfigMap>("first", json!({"metadata": metadata})),
        )
        .await;
        assert!(
            world.find::<ConfigMap>("first").await.is_some(),
            "{metadata}"
        );
    }
}

#[tokio::test]
async fn a_stranger_s_object_under_a_name_that_a_node_once_wrote_is_not_deleted() {
    for has_heard in [false, true] {
        let world = with_first(true).await;
        let replace = async {
            world.delete::<ConfigMap>("first").await;
            world.post(config_map("first", "theirs")).await;
        };
        if has_heard {
            let held = world
                .traffic()
                .hold_events(|watch| watch.resource == "configmaps");
            replace.await;
            held.release();
            world.says("a", "has no controller").await;
            world.edit("a", "second").await;
            world.ready("a").await;
        } else {
            rename_after(world, replace).await;
        }
        assert_eq!(
            world.find("first").await.as_ref().map(value_of),
            Some("theirs")
        );
    }
}

#[tokio::test]
async fn a_node_does_not_delete_the_objects_of_a_blocked_node_or_those_that_it_may_take_over() {
    let world = World::new().await;
    let flow = |names: &[&'static str]| {
        let mut flow = Flow::new();
        flow.apply("running", (), copy("running"));
        let gate = flow
            .step("gate", (), async |_, (), _| Ok(()))
            .ready_when(|object, _| is_on(object))
            .node();
        for name in names {
            flow.apply(*name, gate, copy(name));
        }
        flow
    };
    let running = world.flow(flow(&["blocked", "dropped"]));
    world.create_ready("a").await;
    running.stop().await;
    world.edit("a", "off").await;
    world.flow(flow(&["blocked"]));
    world.says("a", "blocked by gate").await;
    assert_eq!(world.deletes(), [""; 0]);

    world.edit("a", "on").await;
    world.ready("a").await;
    assert_eq!(world.deletes(), ["dropped"]);
    world
        .until_event("the workflow no longer has that node")
        .await;
}

#[tokio::test]
async fn an_object_that_has_moved_to_another_node_is_not_deleted_by_the_node_that_wrote_it_first() {
    for has_label in [true, false] {
        let (world, mut flow) = (World::new().await, Flow::new());
        let while_value = |value: &'static str| {
            move |object: &Foo, _| (object.spec.value == value).then(|| config_map("moving", ""))
        };
        let old_gate = flow
            .step("old gate", (), async |_, (), _| Ok(()))
            .ready_when(|object, _| object.spec.value != "second")
            .node();
        flow.apply("old", old_gate, while_value("first"));
        let new_gate = flow
            .step("new gate", (), async |_, (), _| Ok(()))
            .ready_when(|object, _| object.spec.value != "third")
            .node();
        flow.apply("new", new_gate, while_value("second"));
        world.flow(flow);
        world.create_ready("a").await;
        // The old node is blocked while the new one takes the object, so it still remembers the uid.
        world.edit("a", "second").await;
        world.says("a", "old: blocked").await;
        let _refused = world
            .traffic()
            .fail(500, |request| request.is("apply", "configmaps"));
        if !has_label {
            world
                .patch::<ConfigMap>("moving", json!({"metadata": {"labels": null}}))
                .await;
            world.says("a", "new: failed").await;
        }
        world.edit("a", "third").await;
        world.says("a", "new: blocked").await;
        assert_eq!(world.deletes(), [""; 0]);
    }
}

#[tokio::test]
async fn a_primary_does_not_prune_what_an_earlier_primary_of_its_name_has_left() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("named", (), named_by_value)
        .owned_by_annotation("example.com/owner");
    let running = world.flow(flow.clone());
    world.create_ready("a").await;
    running.stop().await;
    world.set_finalizers::<Foo>("a", &[]).await;
    world.delete_for_good("a").await;
    world
        .post(Foo::new(
            "a",
            FooSpec {
                value: "second".into(),
                count: None,
            },
        ))
        .await;
    world.flow(flow);
    assert_eq!(world.says("a", "").await, "True Reconciled: ");
    world.delete_for_good("a").await;
    assert_eq!(world.deletes(), ["second"]);
}

#[tokio::test]
async fn a_failed_node_prunes_nothing() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("named", (), named_by_value);
    world.flow(flow);
    world.create_ready("a").await;
    world.edit("a", "Not A Name").await;
    world.says("a", "False Failed").await;
    assert_eq!(world.deletes(), [""; 0]);
}

#[tokio::test]
async fn a_deleted_primary_does_not_delete_its_successor_s_child() {
    let world = World::new().await;
    let result = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            move |_, cx| async move {
                let _held = world.traffic().hold_events(|_| true);
                world.delete::<Foo>("a").await;
                let mut child = config_map("child", "");
                child
                    .owner_references_mut()
                    .extend(world.create("a").await.controller_owner_ref(&()));
                let child = world.post(child).await;
                Ok(cx.delete(&child).owned().await.map(drop))
            },
        )
        .await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Gone);
    assert!(world.find::<ConfigMap>("child").await.is_some());
}

#[tokio::test]
async fn a_primary_that_orphans_its_dependents_deletes_nothing() {
    for collector_is_done in [false, true] {
        let (world, shop) = (World::new().await, Shop::new(true));
        let mut flow = shop.flow();
        flow.apply("named", (), named_by_value)
            .owned_by_annotation("example.com/owner");
        flow.step_once("once", (), async |_, (), _| Result::<_>::Ok(()));
        let running = world.flow(flow.clone());
        world.create_ready("a").await;
        running.stop().await;
        let before = world.names::<ConfigMap>().await;
        let foos = kube::Api::<Foo>::default_namespaced(world.admin());
        foos.delete("a", &kube::api::DeleteParams::orphan())
            .await
            .unwrap();
        if collector_is_done {
            for name in &before {
                world
                    .patch::<ConfigMap>(name, json!({"metadata": {"ownerReferences": null}}))
                    .await;
            }
            world.set_finalizers::<Foo>("a", &[FINALIZER]).await;
        }

        world.flow(flow);
        let is_released = || async {
            let object = world.find::<Foo>("a").await;
            object
                .is_none_or(|object| object.finalizers() == ["orphan"])
                .then_some(())
                .ok_or("held")
        };
        eventually("our finalizer to go", is_released)
            .await
            .unwrap();
        assert_eq!(
            (world.names::<ConfigMap>().await, shop.contents().len()),
            (before, 1)
        );
    }
}

#[tokio::test]
async fn a_deletion_in_the_foreground_is_passed_on_to_the_dependents() {
    let world = with_first(true).await;
    let foos = kube::Api::<Foo>::default_namespaced(world.admin());
    foos.delete("a", &kube::api::DeleteParams::foreground())
        .await
        .unwrap();
    let is_terminating = |object: &ConfigMap| object.finalizers() == ["foregroundDeletion"];
    world.wait_for("first", is_terminating).await.unwrap();
}

#[tokio::test]
async fn an_object_of_another_controller_is_refused_whatever_the_caller_s_judge_says() {
    let world = World::new().await;
    let mut by_reference = config_map("by-reference", "theirs");
    by_reference
        .owner_references_mut()
        .extend(world.create("other").await.controller_owner_ref(&()));
    world.post(by_reference).await;
    // Its owner has our primary's name, and is of another kind.
    let mut by_annotation = config_map("by-annotation", "theirs");
    let marks = json!({"owner": format!("{}/a", world.namespace()), "owner-kind": "Bar", "owner-uid": "other"});
    by_annotation.metadata.annotations = typed(marks);
    world.post(by_annotation).await;

    let kinds = world
        .in_pass(
            world.controller(),
            ServiceBuilder::new(),
            |_, cx| async move {
                let judged = cx
                    .apply(config_map("by-reference", "ours"))
                    .take_over_if(|_| lapstrake::write::Takeover::Allow);
                let annotated = cx
                    .apply(config_map("by-annotation", "ours"))
                    .owned_by_annotation("owner");
                Ok([judged.await, annotated.await]
                    .map(|result| result.err().map(|error| error.kind())))
            },
        )
        .await;
    assert_eq!(kinds, [Some(ErrorKind::Ownership); 2]);
}
