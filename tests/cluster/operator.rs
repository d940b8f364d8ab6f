//! Many controllers in one operator, its settings and its health.

use clap::Parser;
use kube::CustomResource;
use lapstrake::Settings;

use crate::support::*;

#[tokio::test]
async fn five_controllers_on_one_kind_open_one_watch() {
    let (world, seen) = (World::new().await, leak(Mutex::new(Vec::new())));
    let pipeline = |name: &str| {
        let handler = move |object, cx: Context| {
            seen.lock().push(cx.controller().to_owned());
            no_handler(object, cx)
        };
        Controller::<Foo>::new(name, world.client())
            .owns::<ConfigMap>()
            .build(filtered(), handler)
            .unwrap()
    };
    let names = ["a", "b", "c", "d", "e"];
    let operator = names
        .map(pipeline)
        .into_iter()
        .fold(Operator::new("five", world.client()), Operator::controller);
    assert!(
        operator
            .controllers()
            .iter()
            .map(|pipeline| pipeline.name())
            .eq(names)
    );
    Running::new(operator.settings(flags(&format!("--namespace {}", world.namespace()))))
        .until_ready()
        .await;
    world.create("a").await;
    until("each to run", || {
        names
            .iter()
            .all(|name| seen.lock().iter().any(|other| other == name))
    })
    .await;
    let requests = |verb| world.requests(|request| request.is(verb, "foos")).len();
    assert_eq!(
        (requests("list"), requests("watch"), seen.lock().len()),
        (1, 1, 5)
    );
}

#[tokio::test]
async fn controllers_split_a_kind_by_label_and_version_and_survive_an_object_that_does_not_decode()
{
    macro_rules! version {
        ($module:ident, $version:literal, $size:ty) => {
            mod $module {
                #[derive(super::CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize)]
                #[kube(group = "twin.example.com", version = $version, kind = "Twin", namespaced, schema = "disabled")]
                pub(super) struct TwinSpec {
                    size: $size,
                }
            }
        };
    }
    version!(v1, "v1", u32);
    version!(v2, "v2", String);
    fn split<K: Object>(
        world: &'static World,
        name: &'static str,
        seen: &'static Mutex<Vec<String>>,
    ) -> lapstrake::Pipeline {
        let controller = Controller::<K>::new(name, world.client())
            .primaries(Source::new().labels(&format!("for={name}")));
        let handler = move |object: Arc<K>, cx| {
            seen.lock().push(format!("{name} {}", object.name_any()));
            no_handler(object, cx)
        };
        controller
            .namespaces([world.namespace()])
            .build(ServiceBuilder::new(), handler)
            .unwrap()
    }

    let (world, seen) = (World::new().await, leak(Mutex::default()));
    world
        .apply(&open_crd("twin.example.com", "Twin", &["v1", "v2"]))
        .await
        .unwrap();
    let operator =
        Operator::new("twins", world.client()).controller(split::<v1::Twin>(world, "old", seen));
    let running = Running::new(
        operator
            .controller(split::<v2::Twin>(world, "new", seen))
            .controller(split::<v2::Twin>(world, "next", seen)),
    );
    for (name, label, size) in [
        ("bad", "old", json!("x")),
        ("a", "old", json!(1)),
        ("b", "new", json!("x")),
        ("c", "next", json!("x")),
    ] {
        let metadata = json!({"name": name, "labels": {"for": label}});
        world.apply(&json!({"apiVersion": "twin.example.com/v2", "kind": "Twin", "metadata": metadata, "spec": {"size": size}})).await.unwrap();
    }
    until("three passes", || seen.lock().len() >= 3).await;
    seen.lock().sort();
    assert_eq!(*seen.lock(), ["new b", "next c", "old a"]);
    assert!(
        until_logged("set aside").await.contains("bad") && running.operator.health().is_ready()
    );
}

#[tokio::test]
async fn an_operator_can_be_stopped_before_it_starts_and_started_again() {
    let world = World::new().await;
    world.create("a").await;
    let operator = world
        .build(world.controller(), filtered(), mirror)
        .unwrap()
        .into_operator();
    operator.run_until(async {}).await.unwrap();
    for round in 1..=2 {
        let running = Running::new(operator.clone());
        assert_eq!(world.settled_runs("a").await, round);
        assert_says(
            &operator.run_until(async {}).await.unwrap_err(),
            ErrorKind::Usage,
            &["running already"],
        );
        running.stop().await;
        assert_eq!(operator.health().to_string(), "not running");
    }
}

#[tokio::test]
async fn concurrency_from_the_settings_replaces_the_controllers() {
    let (world, pause) = (World::new().await, Pause::new());
    world.create_many((0..5).map(|n| format!("foo-{n}"))).await;
    let handler = move |object, cx| async move {
        pause.here().await;
        no_handler::<Foo>(object, cx).await
    };
    let running = launch(
        world.build(world.controller().concurrency(1), filtered(), handler),
        "--concurrency 3",
    );
    until("three passes at once", || pause.arrivals() >= 3).await;
    running.ask_to_stop();
    until_logged("stopping").await;
    pause.release();
    running.stop().await;
    assert_eq!(pause.arrivals(), 3);
}

#[tokio::test]
async fn readiness_follows_the_connection_and_liveness_does_not() {
    let world = World::new().await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("list", "configmaps"));
    let _running = launch(
        world.build(world.controller(), filtered(), mirror),
        "--admin-address 127.0.0.1:0",
    );
    let until_answer = async |path: &str, code, text: &str| {
        let check = || async {
            Some(admin_get(path).await)
                .filter(|answer| answer.0 != code || !answer.1.contains(text))
                .map_or(Ok(()), Err)
        };
        eventually(text, check).await.unwrap();
    };
    until_answer(
        "/readyz",
        503,
        &format!("ConfigMap in namespace {} is unsynced", world.namespace()),
    )
    .await;
    held.release();
    until_answer("/readyz", 200, "ready").await;
    let outage = world
        .traffic()
        .fail(503, |request| request.resource == "foos");
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "foos")
        .await
        .unwrap();
    until_answer(
        "/readyz",
        503,
        &format!("Foo in namespace {} is out of contact", world.namespace()),
    )
    .await;
    until_answer("/healthz", 200, "ok").await;
    outage.release();
    until_answer("/readyz", 200, "ready").await;
}

#[test]
fn malformed_flags_are_refused_with_the_cause() {
    assert_eq!(flags(""), Settings::default());
    assert_eq!(
        flags("--admin-address :8081 --drain-limit 1m30s").drain_limit,
        Duration::from_secs(90)
    );
    for (flag, value, cause) in [
        ("--selector", "a in b", "label selector"),
        ("--shard", "3/3", "count from 0"),
        ("--shard", "1", "not i/n"),
        ("--drain-limit", "25", "with its unit"),
        ("--lease-duration", "-1s", "with its unit"),
        ("--admin-address", "8081", "IP address and a port"),
        ("--concurrency", "many", "invalid digit"),
    ] {
        let error = Flags::try_parse_from(["operator", &format!("{flag}={value}")])
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(flag) && error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_at_start_up() {
    let (world, taken) = (
        World::new().await,
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let pipeline = || world.controller().build(filtered(), no_handler);
    for (line, cause) in [
        ("--namespace a?watch=true", "none can have that name"),
        ("--concurrency 0", "no pass would run"),
        (
            "--leader-elect --lease-duration 10s",
            "two could lead at once",
        ),
        ("--leader-elect --lease-duration 15500ms", "whole seconds"),
        (
            "--leader-elect --retry-period 6s",
            "could not keep its Lease",
        ),
        (
            "--leader-elect --lease-name ../a",
            "no Lease can be called that",
        ),
        (
            &format!("--admin-address {}", taken.local_addr().unwrap()),
            "choose another admin address",
        ),
    ] {
        assert_says(
            &launch(pipeline(), line).failure().await,
            ErrorKind::Config,
            &[cause],
        );
    }
    let twins = pipeline()
        .unwrap()
        .into_operator()
        .controller(pipeline().unwrap());
    assert_says(
        &Running::new(twins).failure().await,
        ErrorKind::Config,
        &["two of its controllers are called \"operator\""],
    );
    assert_eq!(world.writes(), [""; 0]);
}
