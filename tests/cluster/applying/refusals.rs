//! What the error says when no repair can get an apply through.

use k8s_openapi::api::apps::v1::StatefulSet;

use super::*;

#[tokio::test]
async fn an_immutable_field_is_named_with_the_remedy_and_a_retry_costs_one_request() {
    let world = World::new().await;
    with_child(world, Kind::of::<StatefulSet>(), async move |child| {
        let sized = |storage: &str, replicas: u32| {
            let resources = json!({"requests": {"storage": storage}});
            let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
            let claims = json!([{"metadata": {"name": "data"}, "spec": spec}]);
            let fields = json!({"volumeClaimTemplates": claims, "replicas": replicas});
            with(workload("StatefulSet", "db"), "/spec", fields)
        };
        let before = child.apply(&sized("1Gi", 1)).await;
        let error = child.try_apply(&sized("2Gi", 3)).await.unwrap_err();
        let parts = [
            "is immutable (the apply changes `spec.volumeClaimTemplates`)",
            "delete",
        ];
        assert_says(&error, ErrorKind::Api, &parts);
        assert_eq!(child.live().await, before);

        let count = || {
            world
                .requests(|request| request.resource == "statefulsets")
                .len()
        };
        let requests = count();
        let again = child.try_apply(&sized("2Gi", 3)).await.unwrap_err();
        assert_eq!(again.to_string(), error.to_string());
        assert_eq!(count(), requests + 1);
    })
    .await;
}

#[tokio::test]
async fn an_object_that_is_invalid_by_itself_is_not_repaired_or_called_immutable() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async move |child| {
        let before = child.apply(&deployment("", json!({}))).await;
        let invalid = json!({"replicas": -1, "strategy": {"type": "Recreate"}});
        let error = child
            .try_apply(&deployment("/spec", invalid))
            .await
            .unwrap_err();
        assert_says(&error, ErrorKind::Api, &["spec.replicas"]);
        assert!(!error.to_string().contains("delete"), "{error}");
        assert_eq!(child.live().await, before);
        assert_eq!(world.writes().len(), 3, "{:?}", world.writes());
    })
    .await;
}

#[tokio::test]
async fn a_headless_service_does_not_stay_headless_in_silence() {
    let world = World::new().await;
    with_child(world, Kind::of::<Service>(), async |child| {
        let plain = json!({"spec": {"ports": [{"port": 80}]}});
        child
            .apply(&with(plain.clone(), "/spec", json!({"clusterIP": "None"})))
            .await;
        let error = child.try_apply(&plain).await.unwrap_err();
        assert_says(
            &error,
            ErrorKind::Usage,
            &["`spec.clusterIP` is immutable", "delete"],
        );
    })
    .await;
}

#[tokio::test]
async fn the_refusal_of_a_secret_gives_the_reason_and_no_value() {
    let world = World::new().await;
    with_child(world, Kind::of::<Secret>(), async |child| {
        let login = json!({"stringData": {"username": "admin", "password": "hunter2"}});
        let sealed = with(login, "", json!({"immutable": true}));
        child.apply(&sealed).await;
        for (pointer, fields, parts) in [
            (
                "",
                json!({"type": "kubernetes.io/basic-auth"}),
                ["`type` is immutable", "delete"],
            ),
            (
                "/stringData",
                json!({"password": "hunter2!"}),
                ["`immutable` is set", "`data.password`"],
            ),
            (
                "/stringData",
                json!({"no spaces": "hunter2"}),
                ["no spaces", "a valid config key"],
            ),
            (
                "",
                json!({"metadata": {"labels": {"a": "hunter2!"}}}),
                ["labels", "a valid label"],
            ),
        ] {
            let error = child
                .try_apply(&with(sealed.clone(), pointer, fields))
                .await
                .unwrap_err();
            assert_says(&error, ErrorKind::Api, &parts);
            let all = format!("{error} {:?} {:?}", error.status(), logged(""));
            assert!(
                !all.contains("hunter2") && !all.contains("aHVudGVy"),
                "{all}"
            );
        }
    })
    .await;
}
