//! The two ways for users to test a stack: one pass with no server, and the assertion that it has settled.

use kube::Api;
use lapstrake::{testkit::Trial, write::Body};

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
