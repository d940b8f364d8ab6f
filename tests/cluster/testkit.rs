//! The test kit's own promises.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::Api;
use lapstrake::testkit::ControlPlane;

use crate::support::*;

#[tokio::test]
async fn yaml_as_people_save_it_gives_the_same_objects() {
    let document = |name| {
        format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  value: |\n    é\n    two\n"
        )
    };
    let (a, b) = (document("a"), document("b"));
    let clean = format!("{a}---\n{b}");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [config_map("a", "é\ntwo\n"), config_map("b", "é\ntwo\n")]});
    for text in [
        clean.clone(),
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!(
            "\u{feff}# heading\n---\n{a}---\n\n---\n# only a comment\n--- # why\n{b}...\n---\n"
        )
        .replace('\n', "\r\n"),
        list.to_string(),
    ] {
        let world = World::new().await;
        assert_eq!(world.apply_yaml(&text).await.unwrap().len(), 2, "{text:?}");
        for name in ["a", "b"] {
            assert_eq!(value_of(&world.get(name).await), "é\ntwo\n", "{text:?}");
        }
    }
}

#[tokio::test]
async fn bad_yaml_is_refused_with_its_cause() {
    let world = World::new().await;
    for (text, cause) in [
        (
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\n---\nkey: [s3cret\n",
            "line 3",
        ),
        ("apiVersion: v1\nkind: ConfigMap\n", "/metadata/name"),
        ("just text", "/apiVersion"),
        (
            "{apiVersion: v1, kind: Nothing, metadata: {name: a}}",
            "does not serve",
        ),
    ] {
        let error = world.apply_yaml(text).await.unwrap_err().to_string();
        assert!(
            error.contains(cause) && !error.contains("s3cret"),
            "{error}"
        );
    }
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_fails_shows_the_last_state() {
    let tries = AtomicUsize::new(0);
    let error = eventually("the tide", || async {
        Err::<(), _>(tries.fetch_add(1, SeqCst) + 1)
    })
    .await
    .unwrap_err();
    assert_eq!(
        error.to_string(),
        format!(
            "waited 60s for the tide; last state: {}",
            tries.load(SeqCst)
        )
    );
}

#[tokio::test]
async fn the_server_accepts_each_workload_as_ready() {
    async fn check<K: Object>(world: &World, object: Value, path: &str, expected: Value) {
        world.apply(&object).await.unwrap();
        world.mark_ready::<K>("a").await.unwrap();
        assert_eq!(
            json!(world.get::<K>("a").await)["status"].pointer(path),
            Some(&expected)
        );
    }
    let world = World::new().await;
    check::<Deployment>(
        world,
        workload("Deployment", "a"),
        "/availableReplicas",
        json!(1),
    )
    .await;
    check::<StatefulSet>(
        world,
        workload("StatefulSet", "a"),
        "/observedGeneration",
        json!(1),
    )
    .await;
    check::<ReplicaSet>(
        world,
        workload("ReplicaSet", "a"),
        "/readyReplicas",
        json!(1),
    )
    .await;
    check::<DaemonSet>(world, workload("DaemonSet", "a"), "/numberReady", json!(1)).await;
    let object = |api_version, kind, spec| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": spec});
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "nginx"}]});
    check::<Job>(
        world,
        object("batch/v1", "Job", json!({"template": {"spec": pod}})),
        "/succeeded",
        json!(1),
    )
    .await;
    check::<Pod>(world, object("v1", "Pod", pod), "/phase", json!("Running")).await;
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    check::<PersistentVolumeClaim>(
        world,
        object("v1", "PersistentVolumeClaim", claim),
        "/phase",
        json!("Bound"),
    )
    .await;
}

#[tokio::test]
async fn traffic_is_failed_lost_and_held_at_the_stage_asked_for() {
    let world = World::new().await;
    let (api, traffic) = (
        Api::<ConfigMap>::default_namespaced(world.client()),
        world.traffic(),
    );
    let create = |name: &'static str| {
        let api = api.clone();
        tokio::spawn(async move { api.create(&Default::default(), &config_map(name, "")).await })
    };
    let _failing = traffic.fail(503, |_| true).times(1);
    assert!(create("failed").await.unwrap().is_err());
    let _losing = traffic.lose_responses(|_| true).times(1);
    assert!(create("lost").await.unwrap().is_err());

    let (requests, responses) = (
        traffic.hold_requests(|_| true),
        traffic.hold_responses(|_| true),
    );
    let held = create("held");
    requests.reached().await.unwrap();
    assert_eq!(world.names::<ConfigMap>().await, ["lost"]);
    requests.release();
    responses.reached().await.unwrap();
    assert_eq!(world.names::<ConfigMap>().await, ["held", "lost"]);
    assert!(!held.is_finished());
    responses.release();
    held.await.unwrap().unwrap();
    assert_eq!(
        world.writes(),
        [
            "create configmaps: 503",
            "create configmaps",
            "create configmaps: 201"
        ]
    );
}

#[tokio::test]
async fn a_server_that_cannot_start_fails_with_its_last_words() {
    let error = ControlPlane::start(&["--no-such-flag"]).await.unwrap_err();
    assert!(
        error.to_string().contains("unknown flag: --no-such-flag"),
        "{error}"
    );
}

#[tokio::test]
async fn a_key_names_an_object_in_another_namespace() {
    let (home, away) = (World::new().await, World::new().await);
    home.post(config_map("a", "home")).await;
    away.post(config_map("a", "away")).await;
    let key = || Key::new(Some(away.namespace()), "a");
    assert_eq!(
        value_of(&home.wait_for(key(), |_| true).await.unwrap()),
        "away"
    );
    lapstrake::testkit::Sandbox::delete::<ConfigMap>(home, key())
        .await
        .unwrap();
    home.wait_gone::<ConfigMap>(key()).await.unwrap();
    assert_eq!(
        (
            home.names::<ConfigMap>().await.len(),
            away.names::<ConfigMap>().await.len()
        ),
        (1, 0)
    );
}
