//! The two ways for users to test a stack: one pass with no server, and the assertion that it has settled.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube::Api;
use lapstrake::{
    layers::{
        schedule::{Cron, Window},
        workflow::Rollout,
    },
    testkit::Trial,
    write::Body,
};

use crate::support::*;

async fn keep_config_maps(mut req: Request<Foo>, next: Next<Foo>) -> Result<Action> {
    req.wrap_writes(async |write, inner| match write.body() {
        Body::Delete(_) => Err("nothing may be deleted".into()),
        _ => inner.send(write).await,
    });
    next.run(req).await
}

fn operator(client: Client, keeps: bool) -> Result<Operator> {
    let mut flow = WorkflowLayer::<Foo>::new();
    let input = flow
        .read(
            "input",
            (),
            Source::<Secret>::new().labels("use=yes"),
            |object| object.name_any(),
        )
        .node();
    flow.apply("child", input, |object, _| {
        config_map("child", &object.spec.value)
    })
    .delete_in_order();
    flow.apply("extra", (), |_, ()| {
        Globe::new("extra", GlobeSpec::default())
    })
    .if_installed();
    let stack = full_stack()
        .option_layer(keeps.then(|| from_fn(keep_config_maps)))
        .layer(flow);
    Ok(Controller::<Foo>::new("operator", client)
        .namespaces(["default"])
        .build(stack, no_handler)?
        .into_operator())
}

fn input(label: &str) -> Secret {
    typed(json!({"metadata": {"name": "a", "labels": {"use": label}}}))
}

#[tokio::test]
async fn a_trial_runs_one_pass_of_a_whole_stack_and_gives_its_writes() {
    let (primary, plain) = (
        Foo::new(
            "a",
            FooSpec {
                value: "first".into(),
                count: None,
            },
        ),
        |client| operator(client, false),
    );
    let waiting = Trial::new()
        .with(&input("no"))
        .with(&Foo::new("another", FooSpec::default()))
        .pass(plain, &primary)
        .await
        .unwrap();
    assert_eq!(waiting.writes(), ["patch foos a", "apply foos/status a"]);
    assert!(
        waiting
            .requests
            .last()
            .unwrap()
            .body
            .to_string()
            .contains("Secret a exists, but the node's source does not select it")
    );

    let made = Trial::new()
        .with(&input("yes"))
        .pass(plain, &primary)
        .await
        .unwrap();
    assert_eq!(
        made.writes(),
        [
            "patch foos a",
            "apply configmaps child",
            "apply foos/status a"
        ]
    );
    assert_eq!(
        (
            made.result.as_ref().unwrap(),
            value_of(&made.get("child").unwrap())
        ),
        (&Action::Done, "first")
    );
    let installed = Trial::new()
        .installed(&Kind::of::<Globe>())
        .pass(plain, &primary)
        .await
        .unwrap();
    assert!(installed.get::<Globe>("extra").is_ok(), "{installed:?}");

    let mut terminating: Foo = made.get("a").unwrap();
    terminating.metadata.deletion_timestamp = Some(typed(json!("2026-01-01T00:00:00Z")));
    let trial = Trial::new().with(&made.get::<ConfigMap>("child").unwrap());
    let deleted = trial.clone().pass(plain, &terminating).await.unwrap();
    assert_eq!(
        deleted.writes(),
        ["delete configmaps child", "patch foos a"]
    );
    assert_eq!(deleted.get::<Foo>("a").unwrap_err().kind(), ErrorKind::Gone);
    let kept = trial
        .pass(|client| operator(client, true), &terminating)
        .await
        .unwrap();
    assert_eq!(kept.writes(), ["apply foos/status a"]);
    assert!(lapstrake::error_chain(&*kept.result.unwrap_err()).contains("nothing may be deleted"));
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_can_have_no_pass_says_why() {
    let plain = |client| operator(client, false);
    let elsewhere: Foo =
        typed(json!({"metadata": {"name": "a", "namespace": "other"}, "spec": {}}));
    assert_says(
        &Trial::new().pass(plain, &elsewhere).await.unwrap_err(),
        ErrorKind::Testkit,
        &["namespaces and selector"],
    );
    assert_says(
        &Trial::new().pass(plain, &input("")).await.unwrap_err(),
        ErrorKind::Testkit,
        &["no controller of that type"],
    );
    assert_says(
        &Trial::new().pass(plain, &Foo::default()).await.unwrap_err(),
        ErrorKind::Testkit,
        &["it has no name"],
    );
}

#[tokio::test]
async fn an_operator_has_settled_only_if_another_pass_sends_nothing() {
    for manner in ["quiet", "forced", "bare", "unseen"] {
        let world = World::new().await;
        world.create("a").await;
        let client = if manner == "unseen" {
            world.admin()
        } else {
            world.client()
        };
        let controller = Controller::new("operator", client)
            .namespaces([world.namespace()])
            .owns::<ConfigMap>();
        let running = world.start(
            controller,
            filtered(),
            move |object: Arc<Foo>, cx: Context| async move {
                match manner {
                    "forced" => drop(
                        cx.apply_owned(config_map("forced", ""))
                            .mode(Mode::Force)
                            .await?,
                    ),
                    "bare" => {
                        let patch = kube::api::Patch::Merge(json!({}));
                        Api::<Foo>::default_namespaced(cx.client().clone())
                            .patch("a", &Default::default(), &patch)
                            .await?;
                    }
                    _ => {}
                }
                mirror(object, cx).await
            },
        );
        let settled = world.assert_settled(&running.operator).await;
        assert_eq!(
            world
                .find::<Foo>("a")
                .await
                .unwrap()
                .status()
                .value
                .as_deref(),
            Some("first")
        );
        match manner {
            "quiet" => assert!(settled.is_ok() && world.runs("a").len() >= 2, "{settled:?}"),
            "forced" => assert_says(
                &settled.unwrap_err(),
                ErrorKind::Testkit,
                &["another pass sent [apply configmaps forced"],
            ),
            "bare" => assert_says(
                &settled.unwrap_err(),
                ErrorKind::Testkit,
                &["another pass sent [patch foos a"],
            ),
            _ => assert_says(
                &settled.unwrap_err(),
                ErrorKind::Testkit,
                &["Sandbox::client"],
            ),
        }
    }
}

fn operator_of(flow: WorkflowLayer<Foo>) -> impl FnOnce(Client) -> Result<Operator> {
    // The window is open from 03:00 to 04:00, and the clock stands at midnight.
    let schedules = ScheduleLayer::<Foo>::new()
        .window("night", |_| Some(Window::new(Cron::new("0 3 * * *"), HOUR)))
        .clock(Default::default);
    |client| {
        let stack = full_stack().layer(schedules).layer(flow);
        let controller = Controller::<Foo>::new("operator", client);
        Ok(controller.build(stack, no_handler)?.into_operator())
    }
}

/// A bundle with a Globe, and with a ConfigMap that has this name and value.
fn bundle_of(name: &str, value: &str, is_held: bool) -> WorkflowLayer<Foo> {
    let globe = Globe::new("globe", GlobeSpec::default());
    let text = format!("{}\n---\n{}", json!(config_map(name, value)), json!(globe));
    let mut flow = WorkflowLayer::<Foo>::new();
    let sample = text.clone();
    let node = flow.bundle("all", (), move |_, ()| text.clone());
    let node = node.sample(sample).of_kind(&Kind::of::<Globe>());
    if is_held {
        node.during("night");
    }
    flow
}

#[tokio::test]
async fn a_bundle_is_installed_held_back_and_pruned_in_a_trial() {
    let trial = Trial::new()
        .installed(&Kind::of::<ConfigMap>())
        .installed(&Kind::of::<Globe>());
    let primary = Foo::new("a", FooSpec::default());
    let first = operator_of(bundle_of("old", "first", false));
    let first = trial.clone().pass(first, &primary).await.unwrap();
    assert!(first.result.is_ok(), "{first:?}");
    first.get::<Globe>("globe").unwrap();

    let mut primary = first.get::<Foo>("a").unwrap();
    primary.status = None;
    let trial = trial.with(&first.get::<ConfigMap>("old").unwrap());
    let held = operator_of(bundle_of("old", "second", true));
    let held = trial.clone().pass(held, &primary).await.unwrap();
    assert!(held.result.is_ok(), "{held:?}");
    assert_eq!(value_of(&held.get("old").unwrap()), "first");

    let renamed = operator_of(bundle_of("new", "second", false));
    let renamed = trial.pass(renamed, &primary).await.unwrap();
    assert_eq!(value_of(&renamed.get("new").unwrap()), "second");
    assert!(renamed.get::<ConfigMap>("old").is_err(), "{renamed:?}");
}

#[tokio::test]
async fn a_rollout_evicts_one_member_in_a_trial() {
    let mut set = workload("StatefulSet", "db");
    set["metadata"] = json!({"name": "db", "namespace": "default", "uid": "set"});
    set["spec"]["replicas"] = json!(2);
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    set["status"] = json!({"replicas": 2, "updateRevision": "new"});
    let set: Arc<StatefulSet> = typed(set);
    let member = |name: &str| -> Pod {
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "set", "controller": true,
        });
        typed(json!({
            "metadata": {"name": name, "labels": {"app": "db"}, "ownerReferences": [owner]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }))
    };
    let trial = Trial::new().with(&*set);
    let trial = trial.with(&member("db-0")).with(&member("db-1"));
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.rollout("upgrade", (), move |_, ()| Rollout::of(set.clone()));

    let primary = Foo::new("a", FooSpec::default());
    let tried = trial.pass(operator_of(flow), &primary).await.unwrap();
    let mut evictions = tried.writes();
    evictions.retain(|write| write.contains("pods"));
    assert_eq!(evictions, ["create pods/eviction db-1"], "{tried:?}");
}
