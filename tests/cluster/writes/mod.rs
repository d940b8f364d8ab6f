//! Each kind of write, its options, and its errors.

mod awkward;

use k8s_openapi::api::{
    batch::v1::Job,
    networking::v1::NetworkPolicy,
    rbac::v1::{ClusterRoleBinding, RoleBinding},
};
use kube::api::{DynamicObject, PropagationPolicy};
use lapstrake::Kind;

use crate::support::*;

fn with_keys(name: &str, keys: &[&str]) -> ConfigMap {
    ConfigMap {
        metadata: named(name),
        data: Some(
            keys.iter()
                .map(|key| (key.to_string(), String::new()))
                .collect(),
        ),
        ..Default::default()
    }
}

fn keys(config_map: &ConfigMap) -> Vec<&str> {
    config_map
        .data
        .iter()
        .flat_map(|data| data.keys())
        .map(String::as_str)
        .collect()
}

#[tokio::test]
async fn applies_to_the_primary_and_its_status_keep_everyones_fields_and_then_match() {
    let world = World::new().await;
    world
        .run(
            filtered().layer(FinalizerLayer::new(FINALIZER)),
            |object: Arc<Foo>, cx: Context| async move {
                let applied = cx
                    .apply(Foo::new(
                        "a",
                        FooSpec {
                            count: Some(3),
                            ..Default::default()
                        },
                    ))
                    .await?
                    .object()?;
                cx.apply_status(&object, applied.served()).await?;
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    world.create("a").await;
    let object = world.served("a").await;
    assert_eq!(
        (&*object.spec.value, object.spec.count, object.finalizers()),
        ("first", Some(3), &[FINALIZER.to_owned()][..])
    );
    assert_eq!(
        object
            .managed_fields()
            .iter()
            .filter(|entry| entry.manager.as_deref() == Some("operator"))
            .count(),
        2
    );
    world.settle().await;
    world.label::<Foo>("a", "yes").await;
    assert_eq!(world.settled_runs("a").await, 3);
    assert_eq!(
        world.writes(),
        [
            "patch foos a: 200",
            "apply foos a: 200",
            "apply foos/status a: 200"
        ]
    );
}

#[tokio::test]
async fn applies_to_the_primary_and_its_status_in_passes_of_their_own_keep_everyones_fields() {
    let world = World::new().await;
    world.start(
        world.controller(),
        filtered().layer(FinalizerLayer::new(FINALIZER)),
        async |object: Arc<Foo>, cx| {
            match object.spec.count {
                None => drop(
                    cx.apply(Foo::new(
                        "a",
                        FooSpec {
                            count: Some(3),
                            ..Default::default()
                        },
                    ))
                    .await?,
                ),
                Some(_) => drop(cx.apply_status(&object, object.served()).await?),
            }
            Result::<_>::Ok(Action::Done)
        },
    );
    world.create("a").await;
    let object = world.served("a").await;
    assert_eq!(
        (
            &*object.spec.value,
            object.spec.count,
            object.finalizers().len()
        ),
        ("first", Some(3), 1)
    );
    assert_eq!(
        object
            .managed_fields()
            .iter()
            .filter(|entry| entry.manager.as_deref() == Some("operator"))
            .count(),
        2
    );
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn patches_get_past_anothers_edit_and_null_removes_a_status_field() {
    let world = World::new().await;
    let closure_runs = leak(AtomicUsize::new(0));
    let object = world
        .in_pass(
            world.controller(),
            filtered(),
            move |object, cx| async move {
                let _held = world.traffic().hold_events(|_| true);
                cx.merge_patch(
                    &object,
                    json!({"status": {"value": "x", "count": 1, "observedGeneration": 1}}),
                )
                .status()
                .await?;
                world.label::<Foo>("a", "theirs").await;
                let remove = move |object: &mut Foo| {
                    closure_runs.fetch_max(object.labels().len(), SeqCst);
                    object.status.as_mut().unwrap().value = None;
                };
                cx.patch(&object, remove).status().await?;
                world.label::<Foo>("a", "again").await;
                cx.merge_patch(&object, json!({"status": {"count": null}}))
                    .status()
                    .await?;
                Ok(cx
                    .merge_patch(&object, json!({"metadata": {"labels": {"ours": "yes"}}}))
                    .await?
                    .snapshot()
                    .unwrap()
                    .decode::<Value>()?)
            },
        )
        .await;
    assert_eq!(
        (&object["status"], &object["spec"]),
        (
            &json!({"observedGeneration": 1}),
            &json!({"value": "first"})
        )
    );
    assert_eq!(
        object["metadata"]["labels"],
        json!({"touched": "again", "ours": "yes"})
    );
    assert_eq!(
        closure_runs.load(SeqCst),
        1,
        "the closure ran again, on the labelled object"
    );
}

#[tokio::test]
async fn an_apply_removes_what_our_manager_wrote_by_create_or_update_and_nothing_else() {
    for watched in [true, false] {
        let world = World::new().await;
        let controller = if watched {
            world.controller()
        } else {
            world.controller_of()
        };
        world
            .in_pass(controller, filtered(), move |object, cx| async move {
                let mut first = with_keys("child", &["a", "b"]);
                first.finalizers_mut().push(FINALIZER.into());
                cx.create(first).owned().await?;
                world
                    .patch::<ConfigMap>("child", json!({"data": {"theirs": ""}}))
                    .await;
                cx.merge_patch(&with_keys("child", &[]), json!({"data": {"patched": ""}}))
                    .await?;

                let applied = cx.apply(with_keys("child", &["a"])).await?.object()?;
                assert_eq!(keys(&applied), ["a", "patched", "theirs"]);
                assert_eq!(
                    (applied.finalizers().len(), applied.owner_references().len()),
                    (1, 1)
                );

                // To update and back again.
                let mut updated = (*applied).clone();
                updated
                    .data
                    .as_mut()
                    .unwrap()
                    .insert("c".into(), String::new());
                cx.update(updated).await?;
                assert_eq!(
                    keys(&*cx.apply(with_keys("child", &["a"])).await?.object()?),
                    ["a", "patched", "theirs"]
                );

                let status = FooStatus {
                    value: Some("x".into()),
                    count: Some(1),
                    ..Default::default()
                };
                cx.update(Foo {
                    status: Some(status),
                    ..(*object).clone()
                })
                .status()
                .await?;
                assert_eq!(
                    cx.apply_status(&object, json!({"count": 1}))
                        .await?
                        .object()?
                        .status()
                        .value,
                    None
                );
                Ok(())
            })
            .await;
        // The one further pass is for the other writer's key.
        assert_eq!(world.settled_runs("a").await, if watched { 2 } else { 1 });
    }
}

#[tokio::test]
async fn a_create_does_not_overwrite_and_an_unforced_apply_takes_no_field() {
    let world = World::new().await;
    world.post(config_map("taken", "theirs")).await;
    let errors = world
        .in_pass(world.controller(), filtered(), |_, cx| async move {
            let errors = [
                cx.create(config_map("taken", "ours")).await,
                cx.apply(config_map("taken", "ours")).no_force().await,
            ];
            let written = cx
                .apply(config_map("other", "ours"))
                .manager("helper")
                .await?;
            assert_eq!(
                written.snapshot().unwrap().managed_fields()?[0].manager,
                "helper"
            );
            Ok(errors.map(|result| result.unwrap_err()))
        })
        .await;
    assert_eq!(
        errors.each_ref().map(|error| error.kind()),
        [ErrorKind::AlreadyExists, ErrorKind::Conflict]
    );
    assert!(errors[1].to_string().contains("\"user\""), "{}", errors[1]);
    assert_eq!(value_of(&world.get("taken").await), "theirs");
}

#[tokio::test]
async fn a_delete_is_guarded_by_uid_and_takes_dependents_along_unless_told_otherwise() {
    let world = World::new().await;
    for name in ["background", "orphan"] {
        let pod =
            json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "nginx"}]});
        world.apply(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": pod}}})).await.unwrap();
    }
    let outcomes = world
        .in_pass(
            world.controller().owns::<Job>(),
            filtered(),
            move |_, cx| async move {
                let first = cx.create(config_map("child", "first")).await?.object()?;
                let _held = world.traffic().hold_events(|_| true);
                world.delete::<ConfigMap>("child").await;
                world.post(config_map("child", "successor")).await;
                let job = |name| Job {
                    metadata: named(name),
                    ..Default::default()
                };
                Ok([
                    cx.delete(&first).await?.outcome(),
                    cx.delete(&job("background")).await?.outcome(),
                    cx.delete(&job("background")).await?.outcome(),
                    cx.delete(&job("orphan"))
                        .propagation(PropagationPolicy::Orphan)
                        .await?
                        .outcome(),
                    cx.delete(&job("orphan"))
                        .propagation(PropagationPolicy::Orphan)
                        .await?
                        .outcome(),
                ])
            },
        )
        .await;
    assert_eq!(
        outcomes,
        [
            Outcome::Unchanged,
            Outcome::Deleted,
            Outcome::Unchanged,
            Outcome::Changed,
            Outcome::Skipped
        ]
    );
    assert_eq!(value_of(&world.get("child").await), "successor");
    assert_eq!(world.get::<Job>("orphan").await.finalizers(), ["orphan"]);
}

#[tokio::test]
async fn untyped_objects_take_every_write_and_a_read_can_go_to_the_server() {
    let world = World::new().await;
    world
        .in_pass(world.controller_of(), filtered(), |_, cx| async move {
            let object: DynamicObject =
                serde_json::from_value(json!(config_map("child", "created")))?;
            let read = || {
                cx.get::<DynamicObject>("child")
                    .of_kind(&Kind::new("v1", "ConfigMap", "configmaps"))
                    .from_server()
            };
            let mut latest = (*cx.create(object.clone()).owned().await?.object()?).clone();
            latest.data["data"]["value"] = "updated".into();
            cx.update(latest).await?;
            cx.patch(&object, |object| {
                object.data["data"]["patched"] = "yes".into()
            })
            .await?;
            cx.merge_patch(&object, json!({"data": {"merged": "yes"}}))
                .await?;
            assert_eq!(
                read().await?.unwrap().data["data"],
                json!({"value": "updated", "patched": "yes", "merged": "yes"})
            );

            // Nothing watches the kind, so nothing is skipped.
            assert_eq!(
                cx.apply_owned(object.clone()).await?.outcome(),
                Outcome::Changed
            );
            assert_eq!(
                cx.apply_owned(object.clone()).await?.outcome(),
                Outcome::Unchanged
            );
            assert_eq!(cx.list::<ConfigMap>().owned().from_server().await?.len(), 1);
            cx.delete(&object).await?;
            assert!(read().await?.is_none());
            Ok(())
        })
        .await;
}

#[tokio::test]
async fn a_patch_that_adds_the_first_annotation_and_one_of_the_status_take_one_pass() {
    let world = World::new().await;
    world
        .run(filtered(), |object: Arc<Foo>, cx: Context| async move {
            cx.patch(&object, |object| {
                _ = object.annotations_mut().insert("seen".into(), "yes".into())
            })
            .await?;
            cx.patch(&object, |object| object.status = Some(object.served()))
                .status()
                .await?;
            Result::<_>::Ok(Action::Done)
        })
        .await;
    world.create("a").await;
    assert_eq!(world.served("a").await.annotations()["seen"], "yes");
    assert_eq!(
        (world.settled_runs("a").await, world.failed_requests()),
        (1, vec![])
    );
}
