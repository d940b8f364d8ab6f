//! Dry runs.

use lapstrake::layers::workflow::{External, Found};

use super::*;
use crate::examples::{example, finish};

/// Keeps the keys that it has created for. Each resource holds `first` for good.
struct Vault(&'static Mutex<Vec<String>>);

impl External for Vault {
    type Spec = String;
    type Live = String;

    async fn fetch(&self, key: &str, _: Option<&str>) -> Result<Option<Found<String>>> {
        Ok(self
            .0
            .lock()
            .contains(&key.into())
            .then(|| Found::new("7", "first".into())))
    }

    async fn create(&self, key: &str, _: &String) -> Result<String> {
        self.0.lock().push(key.into());
        Ok("7".into())
    }

    async fn update(&self, _: &str, _: &String) -> Result<()> {
        panic!("updated")
    }

    async fn delete(&self, _: &str) -> Result<()> {
        panic!("deleted")
    }
}

#[tokio::test]
async fn a_dry_run_prints_the_drift_and_the_audit_log_shows_no_real_write() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name).display().to_string();
    let rule = json!({"level": "Request", "users": ["admin"], "verbs": ["create", "update", "patch", "delete", "deletecollection"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseComplete"], "rules": [rule]});
    std::fs::write(file("policy"), policy.to_string()).unwrap();
    let audit = [
        format!("--audit-policy-file={}", file("policy")),
        format!("--audit-log-path={}", file("log")),
    ];
    let plane = ControlPlane::start(&[&audit[0], &audit[1]]).await.unwrap();
    let (world, keys) = (World::on(&plane).await, leak(Mutex::new(Vec::new())));

    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("settings", (), |object, ()| {
        config_map(&object.name_any(), &object.spec.value)
    });
    flow.apply("secret", (), |object, ()| secret(&object.name_any()))
        .only_if(|object| object.spec.value != "second");
    flow.apply("port", (), |object, ()| {
        typed::<Service>(
            json!({"metadata": {"name": object.name_any()}, "spec": {"type": "NodePort", "ports": [{"port": 80}]}}),
        )
    });
    flow.external("vault", (), Vault(keys), |object, ()| {
        Ok(object.spec.value.clone())
    });
    let cleanup = async |_, _| -> Result<Action> { panic!("cleaned up") };
    let stack = ServiceBuilder::new()
        .layer(EventsLayer::new())
        .layer(filtered().into_inner())
        .layer(StatusLayer::new());
    let stack = stack
        .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup))
        .layer(flow);
    let pipeline = world.build(
        world.controller_of(),
        stack,
        async |object: Arc<Foo>, cx: Context| {
            if cx.is_dry_run() {
                cx.event(EventType::Normal, "Tried", "never seen");
                // What a dry run answers is not read back.
                let settings = cx.get::<ConfigMap>(object.name_any()).await?;
                assert!(settings.is_none_or(|settings| value_of(&settings) == "first"));
            }
            if object.name_any() == "new" {
                Err("no luck".into())
            } else {
                Result::<_>::Ok(Action::Requeue(MS + HOUR * u32::from(!cx.is_dry_run())))
            }
        },
    );
    let pipeline = pipeline.unwrap();
    let running = Running::new(pipeline.clone().into_operator());
    for name in ["drifted", "going", "sound"] {
        world.create(name).await;
        world.ready(name).await;
    }
    running.stop().await;
    world.edit("drifted", "second").await;
    world.delete::<Foo>("going").await;
    world.create("new").await;
    world.apply(&json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "metadata": {"name": "odd"}, "spec": {"count": -5}})).await.unwrap();
    world
        .apply_yaml(
            &String::from_utf8(
                example("webpage")
                    .arg("crds")
                    .output()
                    .await
                    .unwrap()
                    .stdout,
            )
            .unwrap(),
        )
        .await
        .unwrap();
    world
        .apply_yaml(include_str!("../../../examples/webpage/sample.yaml"))
        .await
        .unwrap();

    let state = async || {
        json!([
            world.names::<ConfigMap>().await,
            world.names::<Secret>().await,
            world.get::<Foo>("going").await
        ])
    };
    let (before, audited, runs) = (
        state().await,
        std::fs::read_to_string(file("log")).unwrap().len(),
        world.all_runs().len(),
    );
    let found = pipeline
        .into_operator()
        .settings(flags("--leader-elect"))
        .dry_run()
        .await
        .unwrap();
    let text = found.to_string().replace(world.namespace(), "ns");
    for part in [
        "Foo ns/drifted\n",
        "  ~ change ConfigMap ns/drifted\n      - data.value: \"first\"\n      + data.value: \"second\"\n",
        "  - delete Secret ns/drifted\n",
        "  * would update external resource 7 of node \"vault\"\n",
        "      - status.observedGeneration: 1\n      + status.observedGeneration: 2\n",
        "  * would delete external resource 7",
        "  * would run the finalizer's cleanup\n  - delete Foo ns/going\n",
        "      + metadata.finalizers[0]: \"test.example.com/cleanup\"\n",
        "      + stringData.key: (hidden)\n",
        "  + create Service ns/new\n",
        "  * would create an external resource",
        "  ! the pass failed: no luck\n",
        "Foo ns/odd\n  ! the pass failed: cannot decode",
        "Dry run over 5 primaries: 4 to create, 5 to change, 3 to delete, 4 outside the cluster, 2 failed. Nothing was written.",
    ] {
        assert!(text.contains(part), "{part} is not in\n{text}");
    }
    assert!(
        [
            "ns/sound",
            "nodePort",
            "clusterIP",
            "resourceVersion",
            "managedFields",
            "Time"
        ]
        .iter()
        .all(|part| !text.contains(part)),
        "{text}"
    );
    assert_discreet(&text);
    assert_eq!(
        (
            found.failures(),
            world.all_runs().len() - runs,
            keys.lock().len()
        ),
        (2, 3, 3)
    );

    // With no layer that knows of it, and one that defers each first pass. Then as a program.
    let deferring = ServiceBuilder::new().layer(from_fn(
        async |req: Request<Foo>, next: Next<Foo>| match req
            .context()
            .object_state::<AtomicBool>()
            .swap(true, SeqCst)
        {
            true => next.run(req).await,
            false => Ok(Action::Deferred(50 * MS)),
        },
    ));
    let bare = world
        .controller()
        .build(deferring, mirror)
        .unwrap()
        .into_operator()
        .dry_run()
        .await
        .unwrap()
        .to_string();
    assert!(
        bare.contains("Dry run over 5 primaries: 1 to create"),
        "{bare}"
    );
    let mut program = example("webpage");
    let (success, out, log) = finish(
        program
            .args(["run", "--kubeconfig"])
            .arg(plane.kubeconfig())
            .args(["--dry-run", "--leader-elect"])
            .spawn()
            .unwrap(),
    )
    .await;
    assert!(
        success && out.contains("+ create Deployment") && out.ends_with("Nothing was written.\n"),
        "{out}{log}"
    );

    let log = std::fs::read_to_string(file("log")).unwrap();
    let writes: Vec<String> = log[audited..]
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["requestURI"].to_string())
        .collect();
    assert!(
        writes.len() > 20
            && writes
                .iter()
                .all(|uri| uri.contains("dryRun=All") && !uri.contains("events")),
        "{writes:#?}"
    );
    assert_eq!(state().await, before);
}
