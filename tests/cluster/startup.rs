//! Bad settings, a cluster that cannot be used, and shutdown.

use kube::CustomResource;
use lapstrake::{Error, testkit::ControlPlane};

use crate::support::*;

async fn failure_of<K: Object>(controller: Controller<K>) -> Error {
    launch(
        controller.build(ServiceBuilder::new(), no_handler),
        "--startup-limit 100ms",
    )
    .failure()
    .await
}

#[tokio::test]
async fn bad_settings_are_refused_by_build() {
    let world = World::new().await;
    let controller = || world.controller();
    for (controller, parts) in [
        (
            controller().concurrency(0),
            ["concurrency of 0", "1 or more"],
        ),
        (
            controller().max_interval(Duration::ZERO),
            ["interval of 0", "longer"],
        ),
        (
            controller().field_manager(""),
            ["field manager", "128 bytes"],
        ),
        (
            controller().field_manager("two\nlines"),
            [r#""two\nlines""#, "printable"],
        ),
        (
            controller().field_manager("é".repeat(65)),
            ["field manager", "128 bytes"],
        ),
        (
            controller().namespaces([""; 0]),
            ["namespaces is empty", "name one"],
        ),
        (controller().namespaces(["a/b?c"]), ["a/b?c", "lower-case"]),
        (
            controller().primaries(
                Source::new()
                    .index("twice", |_| [""])
                    .index("twice", |_| [""]),
            ),
            ["twice", "rename"],
        ),
    ] {
        assert_says(
            &controller
                .build(ServiceBuilder::new(), no_handler)
                .unwrap_err(),
            ErrorKind::Config,
            &parts,
        );
    }
    for name in [
        "",
        "cleanup",
        "example.com/",
        "Example.com/a",
        "example.com/a b",
        "a/b/c",
        &format!("a/{}", "b".repeat(64)),
    ] {
        let error = controller()
            .build(
                ServiceBuilder::new().layer(FinalizerLayer::new(name)),
                no_handler,
            )
            .unwrap_err();
        assert_says(
            &error,
            ErrorKind::Config,
            &[
                &format!("{name:?} is not a valid finalizer"),
                "example.com/cleanup",
            ],
        );
    }
    for limit in [
        RateLimitLayer::new(0, HOUR),
        RateLimitLayer::new(1, Duration::ZERO),
        RateLimitLayer::new(1, HOUR).overall(0, HOUR),
    ] {
        let error = controller()
            .build(ServiceBuilder::new().layer(limit), no_handler)
            .unwrap_err();
        assert_says(
            &error,
            ErrorKind::Config,
            &["RateLimitLayer", "of 0", "give"],
        );
    }
}

#[tokio::test]
async fn an_odd_but_valid_manager_name_stays_text() {
    let (world, manager) = (
        World::new().await,
        format!("a&force=false #/?{}", "é".repeat(55)),
    );
    let stack = ServiceBuilder::new().layer(FinalizerLayer::new(FINALIZER));
    let written = world
        .in_pass(
            world.controller().field_manager(&manager),
            stack,
            |_, cx| async move {
                Ok(cx
                    .apply_owned(config_map("a", ""))
                    .await?
                    .snapshot()
                    .unwrap()
                    .managed_fields()?)
            },
        )
        .await;
    assert_eq!(written[0].manager, manager);
}

#[tokio::test]
async fn a_missing_crd_fails_start_up() {
    #[derive(CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize)]
    #[kube(
        group = "absent.example.com",
        version = "v1",
        kind = "Absent",
        namespaced,
        schema = "disabled"
    )]
    struct AbsentSpec {}

    let error = failure_of(World::new().await.controller().owns::<Absent>()).await;
    assert_says(
        &error,
        ErrorKind::UnknownKind,
        &["Absent (absent.example.com/v1)", "install its CRD"],
    );
    assert_eq!(logged("WARN"), [""; 0]);
}

#[tokio::test]
async fn a_refused_list_fails_start_up() {
    let world = World::new().await;
    let token = Account::new(world).await.token;
    for (token, parts) in [
        (&*token, ["cannot list resource \"foos\"", "Role"]),
        ("wrong", ["401", "credentials"]),
    ] {
        let mut config = ControlPlane::shared()
            .await
            .unwrap()
            .config()
            .await
            .unwrap();
        config.auth_info.token = Some(token.into());
        let error = failure_of(Controller::<Foo>::new(
            "operator",
            lapstrake::client_for(config).unwrap(),
        ))
        .await;
        assert_says(&error, ErrorKind::Forbidden, &parts);
    }
}

#[tokio::test]
async fn an_unreachable_cluster_is_reported_at_once_and_then_fails_start_up() {
    World::new().await;
    // Bound but not listening, so that the port is ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut config = ControlPlane::shared()
        .await
        .unwrap()
        .config()
        .await
        .unwrap();
    config.cluster_url = format!("https://{}", socket.local_addr().unwrap())
        .parse()
        .unwrap();
    let error = failure_of(Controller::<Foo>::new(
        "operator",
        lapstrake::client_for(config).unwrap(),
    ))
    .await;
    assert_says(
        &error,
        ErrorKind::Unreachable,
        &["refused", "check that the cluster is up"],
    );
    assert_eq!(logged("trying again").len(), 1);
}

#[tokio::test]
async fn too_many_requests_at_start_up_are_waited_out() {
    let world = World::new().await;
    let busy = world
        .traffic()
        .fail(429, |request| request.is("list", "foos"))
        .times(3);
    launch(
        world.build(world.controller(), ServiceBuilder::new(), mirror),
        "--startup-limit 1ms",
    );
    world.create("a").await;
    world.served("a").await;
    assert_eq!(busy.hits(), 3);
}

#[tokio::test]
async fn an_unreadable_kubeconfig_is_named_and_not_quoted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kubeconfig");
    assert_says(
        &lapstrake::read_kubeconfig(&path).await.unwrap_err(),
        ErrorKind::Config,
        &["unreadable", "kubeconfig"],
    );
    for (text, cause) in [
        (
            "users:\n- name: a\n  user: {token: s3cret\n",
            "malformed at line",
        ),
        ("", "incomplete"),
    ] {
        std::fs::write(&path, text).unwrap();
        let error = lapstrake::read_kubeconfig(&path).await.unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause, path.to_str().unwrap()]);
        assert!(!format!("{error:?}").contains("s3cret"));
    }
}

#[tokio::test]
async fn shutdown_lets_a_running_pass_finish_and_starts_no_other() {
    let (world, pause) = (World::new().await, Pause::new());
    world.create("a").await;
    world.create("b").await;
    let running = world.start(
        world.controller().concurrency(1),
        ServiceBuilder::new(),
        move |object, cx| async move {
            pause.here().await;
            mirror(object, cx).await
        },
    );
    pause.reached().await;
    running.ask_to_stop();
    until_logged("stopping").await;
    pause.release();
    running.stop().await;
    assert_eq!(
        world.get::<Foo>("a").await.status().value.as_deref(),
        Some("first")
    );
    assert_eq!(world.all_runs().len(), 1);
}

#[tokio::test]
async fn shutdown_cancels_a_pass_that_outlasts_the_limit_and_does_not_wait_for_a_list() {
    let world = World::new().await;
    let pipeline = || {
        world.build(world.controller(), ServiceBuilder::new(), |_, _| {
            std::future::pending::<Result<Action>>()
        })
    };
    let running = launch(pipeline(), "--drain-limit 10ms");
    world.create("a").await;
    world.until_runs("a", 1).await;
    running.stop().await;
    assert!(world.probe.in_flight.lock().is_empty());
    assert_eq!(logged("cancelling passes").len(), 1);

    let silence = world.traffic().silence();
    let running = launch(pipeline(), "");
    silence.reached().await.unwrap();
    running.stop().await;
}

#[tokio::test]
async fn more_watches_than_one_connection_carries_starve_no_request() {
    let plane = ControlPlane::start(&["--http2-max-streams-per-connection=100"])
        .await
        .unwrap();
    let world = World::on(&plane).await;
    let namespaces = (0..60)
        .map(|n| format!("empty-{n}"))
        .chain([world.namespace().to_owned()]);
    world.start(
        world.controller().namespaces(namespaces),
        ServiceBuilder::new(),
        mirror,
    );
    until("every watch to open", || {
        world
            .requests(|request| request.verb == "watch" && request.code.is_some())
            .len()
            >= 122
    })
    .await;
    world.create("a").await;
    world.served("a").await;
}
