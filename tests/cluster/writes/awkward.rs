//! Writes that cannot work, and values that the API server refuses, rewrites or must not show.

use super::*;

#[tokio::test]
async fn empty_values_that_the_server_counts_as_changes_cause_no_loop_even_with_no_filter() {
    let world = World::new().await;
    let mut deployment = workload("Deployment", "child");
    deployment["spec"]["template"]["spec"]["containers"][0]["ports"] =
        json!([{"containerPort": 80, "protocol": ""}]);
    let object = |api_version, kind, name| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    let [mut custom, mut closed, mut open, mut binding] = [
        object("test.example.com/v1", "Foo", "child"),
        object("networking.k8s.io/v1", "NetworkPolicy", "closed"),
        object("networking.k8s.io/v1", "NetworkPolicy", "open"),
        object("rbac.authorization.k8s.io/v1", "RoleBinding", "child"),
    ];
    custom["metadata"] =
        json!({"name": "child", "labels": {}, "annotations": {}, "finalizers": []});
    custom["spec"] = json!({});
    closed["spec"] = json!({"podSelector": {}, "ingress": []});
    open["spec"] = json!({"podSelector": {}, "ingress": [{"from": []}]});
    (binding["subjects"], binding["roleRef"]) =
        (json!([]), json!({"kind": "Role", "name": "reader"}));

    let controller = world
        .controller()
        .owns::<Deployment>()
        .owns::<NetworkPolicy>()
        .owns::<RoleBinding>();
    world
        .in_pass(controller, ServiceBuilder::new(), move |_, cx| async move {
            for object in [deployment, custom, closed.clone(), open, binding] {
                let object: DynamicObject = serde_json::from_value(object)?;
                let mut outcomes = Vec::new();
                for _ in 0..4 {
                    outcomes.push(cx.apply_owned(object.clone()).await?.outcome());
                }
                assert_eq!(outcomes[2..], [Outcome::Unchanged; 2], "{:?}", object.types);
            }
            // An empty list still clears one that someone has filled.
            world
                .patch::<NetworkPolicy>("closed", json!({"spec": {"ingress": [{}]}}))
                .await;
            cx.apply_owned(serde_json::from_value::<NetworkPolicy>(closed)?)
                .await?;
            Ok(())
        })
        .await;
    assert_eq!(
        world
            .get::<NetworkPolicy>("closed")
            .await
            .spec
            .unwrap()
            .ingress,
        None
    );
    assert_eq!(
        json!(world.get::<Deployment>("child").await)["spec"]["template"]["spec"]["containers"][0]
            ["ports"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[tokio::test]
async fn a_write_that_cannot_work_names_the_object_the_operation_and_the_remedy() {
    let world = World::new().await;
    let globe = world
        .post(Globe::new(world.namespace(), GlobeSpec::default()))
        .await;
    let errors = world
        .in_pass(
            world.controller(),
            filtered(),
            move |object, cx| async move {
                let child = cx.create(config_map("child", "")).await?.object()?;
                let sized = |bytes| {
                    Foo::new(
                        "big",
                        FooSpec {
                            value: "x".repeat(bytes),
                            count: None,
                        },
                    )
                };
                Ok([
                    cx.apply(config_map("child", ""))
                        .mode(Mode::OptimisticLock)
                        .await
                        .unwrap_err(),
                    cx.apply(ConfigMap::default()).await.unwrap_err(),
                    cx.apply_status(&globe, json!({"a": 1})).await.unwrap_err(),
                    cx.merge_patch(&child, json!({"status": {"a": 1}}))
                        .status()
                        .await
                        .unwrap_err(),
                    cx.apply(config_map("big", &"x".repeat(1_100_000)))
                        .await
                        .unwrap_err(),
                    cx.create(sized(1_600_000)).await.unwrap_err(),
                    cx.create(sized(2_200_000)).await.unwrap_err(),
                    cx.create(sized(3_200_000)).await.unwrap_err(),
                    cx.apply_owned(Foo::default()).await.unwrap_err(),
                    cx.delete(&object).status().await.unwrap_err(),
                    cx.apply(config_map("child", ""))
                        .manager("")
                        .await
                        .unwrap_err(),
                ])
            },
        )
        .await;
    let expected = [
        (
            ErrorKind::Usage,
            "cannot apply ConfigMap",
            "read from the cluster",
        ),
        (
            ErrorKind::Usage,
            "cannot apply ConfigMap",
            "set metadata.name",
        ),
        (
            ErrorKind::NoStatus,
            "cannot apply the status of Globe",
            "subresources",
        ),
        (
            ErrorKind::NoStatus,
            "cannot patch the status of ConfigMap",
            "write the object itself",
        ),
        (ErrorKind::TooLarge, "cannot apply ConfigMap", "split"),
        (ErrorKind::TooLarge, "cannot create Foo", "split"),
        (ErrorKind::TooLarge, "cannot create Foo", "split"),
        (ErrorKind::TooLarge, "cannot create Foo", "split"),
        (ErrorKind::Usage, "cannot apply Foo", "a name of its own"),
        (
            ErrorKind::Usage,
            "cannot delete Foo",
            "leave `.status()` out",
        ),
        (
            ErrorKind::Config,
            "cannot write as field manager",
            "128 bytes",
        ),
    ];
    for (error, (kind, start, remedy)) in errors.iter().zip(expected) {
        let text = error.to_string();
        assert!(
            error.kind() == kind && text.starts_with(start) && text.contains(remedy),
            "{:?}: {text}",
            error.kind()
        );
    }
}

#[tokio::test]
async fn a_secrets_values_reach_no_log_and_no_error() {
    let world = World::new().await;
    let secret = |value: &str| Secret {
        metadata: named("child"),
        string_data: Some([("key".into(), value.into())].into()),
        ..Default::default()
    };
    let errors = world
        .in_pass(world.controller().owns::<Secret>(), filtered(), move |_, cx| async move {
            cx.apply_owned(secret("hunter2-one")).await?;
            let written = cx.apply_owned(secret("hunter2-two")).await?;
            let malformed = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child"}, "data": {"key": ["hunter2"]}});
            let errors = (
                cx.apply(serde_json::from_value::<DynamicObject>(malformed)?).await,
                cx.merge_patch(&secret(""), json!({"stringData": {"key": "hunter2"}, "data": 7})).await,
                written.snapshot().unwrap().decode::<std::collections::HashMap<String, std::collections::HashMap<String, u8>>>(),
            );
            assert!(errors.0.is_err() && errors.1.is_err() && errors.2.is_err());
            Ok(format!("{errors:?} {written:?} {:?}", errors.0.as_ref().unwrap_err().status()))
        })
        .await;
    assert!(
        logged("field=\"/stringData/key\"").len() == 1,
        "{:?}",
        logged("")
    );
    for marker in ["hunter2", "aHVudGVy"] {
        assert!(
            !errors.contains(marker) && logged(marker).is_empty(),
            "{errors}"
        );
    }
}

#[tokio::test]
async fn characters_that_yaml_refuses_or_folds_arrive_intact_in_an_apply() {
    let world = World::new().await;
    world
        .in_pass(
            world.controller(),
            filtered(),
            move |object, cx| async move {
                for character in
                    "\u{7f}\u{80}\u{85}\u{9f}\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}\u{1f980}"
                        .chars()
                {
                    let text = format!("a {character} b\\{character}");
                    cx.apply_owned(config_map("child", &text)).await?;
                    cx.apply_status(&object, json!({"value": text})).await?;
                    assert_eq!(value_of(&world.get("child").await), text);
                    assert_eq!(world.get::<Foo>("a").await.status().value, Some(text));
                }
                Ok(())
            },
        )
        .await;
}

#[tokio::test]
async fn a_creating_apply_that_the_server_refuses_is_not_repeated_in_a_loop() {
    // Each of these refusals could also come from a race, which is worth one more try on a fresh read.
    for code in [None, Some(404), Some(409), Some(422)] {
        let world = World::new().await;
        let _refused = code.map(|code| {
            world
                .traffic()
                .fail(code, |request| request.is("apply", "configmaps"))
        });
        let error = world
            .in_pass(world.controller(), filtered(), move |_, cx| async move {
                let mut child = config_map("child", "");
                child.metadata.namespace = code.is_none().then(|| "no-such-namespace".into());
                Ok(cx.apply(child).await.unwrap_err())
            })
            .await;
        assert_eq!(
            error.status().map(|status| status.code),
            Some(code.unwrap_or(404)),
            "{error}"
        );
        assert_eq!(world.settled_runs("a").await, 1);
        assert!(world.writes().len() <= 2, "{:?}", world.writes());
    }
}

#[tokio::test]
async fn an_empty_list_of_subjects_is_no_change_also_a_second_later() {
    let world = World::new().await;
    let binding: ClusterRoleBinding = serde_json::from_value(json!({
        "metadata": {"name": world.namespace()}, "subjects": [],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "reader"},
    }))
    .unwrap();
    let outcome = world
        .in_pass(
            world.controller().owns::<ClusterRoleBinding>(),
            ServiceBuilder::new(),
            |_, cx| async move {
                cx.apply(binding.clone()).await?;
                // The first apply that sees the object gives the empty list up, which is one change.
                let cached = || async {
                    cx.get::<ClusterRoleBinding>(binding.name_any())
                        .await
                        .unwrap()
                        .ok_or("not yet")
                };
                eventually("the cache to have it", cached).await?;
                cx.apply(binding.clone()).await?;
                // The server's stamp on our fields has whole seconds, so a needless write shows only once it moves.
                tokio::time::sleep(1100 * MS).await;
                Ok(cx.apply(binding).await?.outcome())
            },
        )
        .await;
    assert_eq!(outcome, Outcome::Unchanged);
}
