//! From kube-runtime: its reconciler in a stack, and what it left in the cluster.

use futures::StreamExt;
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
    runtime::{self, controller::Action as KubeAction, finalizer},
};

use crate::support::*;

struct Shared {
    client: Client,
    /// `applied`, `failed` or `cleaned`, with the Foo's value.
    calls: Mutex<Vec<String>>,
}

type Failure = finalizer::Error<kube::Error>;

/// As kube's own examples have it.
async fn reconcile(object: Arc<Foo>, shared: Arc<Shared>) -> Result<KubeAction, Failure> {
    let (namespace, params) = (
        object.namespace().unwrap(),
        PatchParams::apply("old-operator").force(),
    );
    let foos = Api::<Foo>::namespaced(shared.client.clone(), &namespace);
    let note = |word: &str, object: &Foo| {
        shared
            .calls
            .lock()
            .push(format!("{word} {}", object.spec.value))
    };
    finalizer(&foos, FINALIZER, object, |event| async {
        let object = match event {
            finalizer::Event::Apply(object) => object,
            finalizer::Event::Cleanup(object) => {
                note("cleaned", &object);
                return Ok(KubeAction::await_change());
            }
        };
        if object.spec.value.starts_with("bad") {
            note("failed", &object);
            return Err(kube::Error::LinesCodecMaxLineLengthExceeded);
        }
        let mut child = config_map(&object.name_any(), &object.spec.value);
        child.metadata.owner_references = Some(Vec::from_iter(object.controller_owner_ref(&())));
        child
            .data
            .get_or_insert_default()
            .insert("obsolete".into(), String::new());
        let children = Api::<ConfigMap>::namespaced(shared.client.clone(), &namespace);
        children
            .patch(&object.name_any(), &params, &Patch::Apply(child))
            .await?;
        let status =
            json!({"apiVersion": "test.example.com/v1", "kind": "Foo", "status": object.served()});
        foos.patch_status(&object.name_any(), &params, &Patch::Apply(status))
            .await?;
        note("applied", &object);
        Ok(KubeAction::requeue(if object.spec.value == "often" {
            20 * MS
        } else {
            HOUR
        }))
    })
    .await
}

fn error_policy(object: Arc<Foo>, _: &Failure, _: Arc<Shared>) -> KubeAction {
    if object.spec.value == "bad" {
        KubeAction::requeue(20 * MS)
    } else {
        KubeAction::await_change()
    }
}

fn shared(world: &World) -> Arc<Shared> {
    Arc::new(Shared {
        client: world.client(),
        calls: Mutex::default(),
    })
}

#[tokio::test]
async fn a_kube_reconciler_runs_unchanged_with_its_requeue_its_error_policy_and_its_finalizer() {
    let world = World::new().await;
    let (shared, stack) = (shared(world), filtered().layer(TraceLayer::new()));
    let _running = launch(
        world
            .controller()
            .build_kube(stack, reconcile, error_policy, shared.clone()),
        "",
    );
    let count = |call: &str| {
        shared
            .calls
            .lock()
            .iter()
            .filter(|other| *other == call)
            .count()
    };
    world.create("a").await;
    assert_eq!(world.served("a").await.finalizers(), [FINALIZER]);

    // With no policy each retry would wait a minute.
    for (value, call) in [("often", "applied often"), ("bad", "failed bad")] {
        world.edit("a", value).await;
        until(call, || count(call) > 10).await;
    }
    assert!(
        until_logged("pass failed")
            .await
            .contains("failed to apply object")
    );
    world.edit("a", "bad for good").await;
    until("the failure", || count("failed bad for good") > 0).await;
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(
        (
            count("cleaned bad for good"),
            warned("no layer set a retry").len()
        ),
        (1, 0)
    );
}

#[tokio::test]
async fn what_a_kube_operator_left_is_taken_over_with_nothing_made_again() {
    let world = World::new().await;
    let old = runtime::Controller::new(
        Api::<Foo>::default_namespaced(world.client()),
        Default::default(),
    );
    let old = tokio::spawn(
        old.run(reconcile, error_policy, shared(world))
            .for_each(async |_| ()),
    );
    for name in ["kept", "doomed"] {
        world.create(name).await;
        world.served(name).await;
    }
    old.abort();
    _ = old.await;
    world.delete::<Foo>("doomed").await;
    let before: ConfigMap = world.get("kept").await;

    let (mut flow, cleaned) = (WorkflowLayer::<Foo>::new(), leak(Mutex::new(Vec::new())));
    flow.apply("child", (), |object, ()| {
        config_map(&object.name_any(), &object.spec.value)
    });
    let finalizer = FinalizerLayer::new(FINALIZER).cleanup(move |object: Arc<Foo>, cx| {
        cleaned.lock().push(object.name_any());
        no_handler(object, cx)
    });
    let stack = filtered()
        .layer(RetryLayer::new())
        .layer(StatusLayer::new())
        .layer(finalizer)
        .layer(flow);
    let running = world.start(
        world.controller_of().field_manager("old-operator"),
        stack,
        no_handler,
    );
    world.wait_gone::<Foo>("doomed").await.unwrap();
    world.ready("kept").await;
    world.assert_settled(&running.operator).await.unwrap();

    let after: ConfigMap = world.get("kept").await;
    assert_eq!(
        (after.uid(), &after.data),
        (before.uid(), &config_map("", "first").data)
    );
    assert_eq!(
        Vec::from_iter(
            after
                .managed_fields()
                .iter()
                .filter_map(|entry| entry.manager.as_deref())
        ),
        ["old-operator"]
    );
    world.delete::<Foo>("kept").await;
    world.wait_gone::<Foo>("kept").await.unwrap();
    assert_eq!(*cleaned.lock(), ["doomed", "kept"]);
}

#[tokio::test]
async fn a_version_that_applies_follows_one_that_updated_and_the_reverse() {
    let world = World::new().await;
    world.create("a").await;
    for (verb, key) in [
        ("create", "1"),
        ("apply", "2"),
        ("update", "3"),
        ("apply", "4"),
    ] {
        let written = world.in_pass(world.controller(), filtered(), move |_, cx| async move {
            let child = ConfigMap {
                data: Some([(key.into(), String::new())].into()),
                ..config_map("child", "")
            };
            let write = match verb {
                "create" => cx.create(child),
                "update" => cx.update(child),
                _ => cx.apply(child),
            };
            Ok(write.owned().await?.object()?)
        });
        assert_eq!(json!(written.await.data), json!({key: ""}));
        world.stop_all();
    }
}
