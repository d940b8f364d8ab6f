//! What an operator exports and logs. The set-up is the process's, so each operator here has a process of its own.

use std::process::Stdio;

use opentelemetry_semantic_conventions::attribute::{
    ERROR_TYPE, K8S_DEPLOYMENT_NAME, K8S_NAMESPACE_NAME,
};
use tokio::process::Command;

use super::{collector::Collector, *};
use crate::examples::{example, finish};

const CALLER: &str = "00f067aa0ba902b7";

/// Two controllers, of which the first fails once, and writes the primary of the second. It prints all that it shows.
async fn scenario() {
    let _telemetry = lapstrake::telemetry::init().unwrap();
    let (world, mut flow) = (World::new().await, WorkflowLayer::<Foo>::new());
    let client = world.client();
    let tap = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        request
            .headers()
            .get("traceparent")
            .inspect(|header| println!("{} {}", request.method(), header.to_str().unwrap()));
        let client = client.clone();
        async move { client.send(request).await }
    });
    let client = kube::Client::new(tap, world.namespace());

    let gate = flow.step("gate", (), async |_, (), cx| {
        let is_first = cx.object_state::<AtomicUsize>().fetch_add(1, SeqCst) == 0;
        if is_first && !cx.is_dry_run() {
            Err("not yet".into())
        } else {
            Ok(())
        }
    });
    let gate = gate.node();
    flow.apply("secret", gate, |object, _| secret(&object.name_any()));
    flow.apply("settings", gate, |object, _| {
        config_map(&object.name_any(), "")
    });
    flow.apply("app", gate, |object, _| {
        typed::<Deployment>(workload("Deployment", &object.name_any()))
    });
    let invalid = |_: &Foo, _| Secret {
        type_: Some("kubernetes.io/dockerconfigjson".into()),
        string_data: Some([(".dockerconfigjson".into(), MARKER.into())].into()),
        ..secret("bad")
    };
    flow.apply("invalid", gate, invalid)
        .only_if(|object| object.spec.value == "invalid");
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(EventsLayer::new())
        .layer(
            filtered()
                .layer(RetryLayer::new())
                .layer(StatusLayer::new())
                .into_inner(),
        )
        .layer(FinalizerLayer::new(FINALIZER).cleanup(no_handler))
        .layer(flow);
    let first = Controller::<Foo>::new("first", client.clone()).namespaces([world.namespace()]);
    let first = first.build(stack, async |object: Arc<Foo>, cx: Context| {
        let mut stale = config_map(&object.name_any(), "stale");
        stale.metadata.resource_version = Some("1".into());
        cx.update(stale)
            .mode(Mode::OptimisticLock)
            .await
            .unwrap_err();
        Result::<_>::Ok(Action::Done)
    });
    let second =
        Controller::<ConfigMap>::new("second", client.clone()).namespaces([world.namespace()]);
    let second = second.build(
        ServiceBuilder::new().layer(TraceLayer::new()),
        async |object: Arc<ConfigMap>, cx: Context| {
            cx.event(EventType::Normal, "Seen", object.name_any());
            Result::<_>::Ok(Action::Done)
        },
    );
    let operator = Operator::new("both", client)
        .controller(first.unwrap())
        .controller(second.unwrap());
    let running = Running::new(operator.clone().settings(flags("--inspector 127.0.0.1:0")));
    running.until_ready().await;

    for (name, traceparent) in [
        (
            "a",
            format!("00-4bf92f3577b34da6a3ce929d0e0e4736-{CALLER}-01"),
        ),
        ("b", "00-<b>\n".into()),
    ] {
        let mut object = Foo::new(name, FooSpec::default());
        object
            .annotations_mut()
            .insert("traceparent".into(), traceparent);
        world.post(object).await;
        world.ready(name).await;
    }
    let held = world
        .traffic()
        .hold_events(|watch| watch.resource == "secrets");
    world.patch::<Secret>("a", json!({"data": null})).await;
    println!("{}", operator.dry_run().await.unwrap());
    held.release();
    world
        .wait_for("a", |secret: &Secret| secret.data.is_some())
        .await
        .unwrap();
    world.edit("b", "invalid").await;
    println!("{}", world.says("b", "False Failed").await);
    for name in ["a", "b"] {
        let url = format!(
            "{}api/object?controller=first&namespace={}&name={name}",
            running.inspector().await,
            world.namespace()
        );
        println!("{}", http_get(&url).await.1);
    }
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    running.stop().await;
    println!("{}", json!(super::events::events(world).await));
}

#[tokio::test]
async fn a_pass_is_a_trace_with_links_over_both_protocols_and_no_secret_shows_anywhere() {
    if std::env::var_os("LAPSTRAKE_TEST_SCENARIO").is_some() {
        return scenario().await;
    }
    for (protocol, format) in [("grpc", "json"), ("http/protobuf", "text")] {
        let (collector, url) = Collector::start(protocol).await;
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .args(["a_pass_is_a_trace_with_links", "--nocapture"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        child.envs([
            ("LAPSTRAKE_TEST_SCENARIO", "1"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
        ]);
        child.envs([
            ("LAPSTRAKE_LOG_FORMAT", format),
            ("RUST_LOG", if format == "json" { "warn" } else { "trace" }),
        ]);
        let (success, out, log) = finish(child.spawn().unwrap()).await;
        assert!(
            success,
            "{out}{}",
            log.lines()
                .filter(|line| !line.contains("TRACE") && !line.contains("DEBUG"))
                .collect::<Vec<_>>()
                .join("\n")
        );

        let of = |name: &str, outcome: &str| {
            collector.first(
                "pass Foo",
                json!({"lapstrake.object.name": name, "lapstrake.outcome": outcome}),
            )
        };
        let (failed, retry) = (of("a", "failed"), of("a", "done"));
        assert_eq!(
            (&*failed.parent, failed.error.as_deref()),
            ("", Some("node gate failed: not yet"))
        );
        assert!(
            failed.attributes[K8S_NAMESPACE_NAME]
                .as_str()
                .unwrap()
                .starts_with("test-")
                && failed.attributes[ERROR_TYPE] == "_OTHER"
        );
        assert!(
            failed.attributes["lapstrake.pass.triggers"]
                .as_str()
                .unwrap()
                .contains("/a changed to version")
        );
        assert!(
            failed.attributes["lapstrake.pass.queue_wait"].is_f64()
                && retry.attributes["lapstrake.pass.attempt"] == 1
        );
        assert_eq!(
            retry.links,
            [
                (json!("retry"), failed.id.clone()),
                (json!("annotation"), CALLER.into())
            ]
        );
        assert!(
            retry.trace != failed.trace
                && retry.error.is_none()
                && of("b", "failed").links.is_empty()
        );
        assert_eq!(
            collector
                .find("pass Foo", json!({"lapstrake.outcome": "echo"}))
                .len(),
            0
        );
        let downstream = collector.first("pass ConfigMap", json!({"lapstrake.object.name": "a"}));
        assert_eq!(downstream.links, [(json!("cause"), retry.id.clone())]);

        let gate = collector.first("node gate", json!({"lapstrake.outcome": "failed"}));
        assert_eq!(
            (&gate.parent, gate.error.as_deref()),
            (&failed.id, Some("not yet"))
        );
        let sent = json!({K8S_DEPLOYMENT_NAME: "a", "lapstrake.outcome": "sent", "lapstrake.write.effect": "created", "lapstrake.write.mode": "MatchAndFilter"});
        let write = collector.first("apply Deployment", sent);
        let node = collector.parent_of(&write);
        assert_eq!((&*node.name, &node.parent), ("node app", &retry.id));
        assert!(
            out.contains(&format!("PATCH 00-{}-{}-01", write.trace, write.id)),
            "{out}"
        );
        collector.first("apply Deployment", json!({"lapstrake.outcome": "skipped"}));
        assert_eq!(
            collector.first("apply Foo/status", json!({})).parent,
            failed.id
        );
        assert!(
            collector
                .first(
                    "update ConfigMap",
                    json!({"lapstrake.outcome": "conflicted", ERROR_TYPE: "Conflict"})
                )
                .error
                .is_some()
        );
        assert_eq!(
            collector
                .parent_of(&collector.first("cleanup", json!({"lapstrake.outcome": "done"})))
                .name,
            "pass Foo"
        );
        let manual = include_str!("../../../docs/observing.md");
        for key in collector
            .spans
            .lock()
            .iter()
            .flat_map(|span| span.attributes.keys())
        {
            let is_standard = ["k8s.deployment.", "service.", "telemetry.sdk."]
                .iter()
                .any(|prefix| key.starts_with(prefix));
            assert!(
                is_standard || manual.contains(&format!("`{key}`")),
                "{key} is not in the manual"
            );
        }

        let line = log
            .lines()
            .find(|line| line.contains("pass failed"))
            .unwrap();
        match format {
            "json" => assert_eq!(
                serde_json::from_str::<Value>(line).unwrap()["spans"][0]["trace_id"],
                failed.trace
            ),
            _ => assert!(
                line.contains(&format!("trace_id=\"{}\"", failed.trace))
                    && log.contains("sending, since a field differs")
            ),
        }
        for shown in [
            "+ data.key: (hidden)",
            "\"reason\":\"Failed\"",
            "\"write\":\"apply Secret",
            "invalid: failed (cannot apply Secret",
        ] {
            assert!(out.contains(shown), "{shown} is not in {out}");
        }
        [&out, &log, &collector.raw.lock()]
            .into_iter()
            .for_each(|text| assert_discreet(text));
    }
}

#[tokio::test]
async fn the_demo_delivers_its_spans_before_it_exits() {
    let (collector, url) = Collector::start("http/protobuf").await;
    let mut demo = example("webpage");
    demo.envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_SERVICE_NAME", "pages"),
    ]);
    let (success, out, log) = finish(demo.spawn().unwrap()).await;
    assert!(success, "{out}{log}");
    let last = collector.first("delete Service", json!({"service.name": "pages"}));
    assert_eq!(
        collector.parent_of(&collector.parent_of(&last)).name,
        "pass WebPage"
    );
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_pass_and_spans_are_dropped() {
    let mute = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut demo = example("webpage");
    demo.env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", mute.local_addr().unwrap()),
    );
    // With an hour to wait for its answer, a pass that depended on it would never end.
    demo.envs([
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
    ]);
    let (success, out, log) = finish(demo.spawn().unwrap()).await;
    assert!(
        success
            && log.contains("SpanDroppingStarted")
            && log.contains("may not have reached the collector"),
        "{out}{log}"
    );
}

#[tokio::test]
async fn a_malformed_setting_of_the_log_is_refused_by_its_name() {
    for (name, value) in [("LAPSTRAKE_LOG_FORMAT", "xml"), ("RUST_LOG", "a=loud")] {
        let (success, _, log) = finish(example("site").env(name, value).spawn().unwrap()).await;
        let names_it = log.contains(&format!("cannot use {name}: "));
        assert!(!success && names_it, "{value}: {log}");
    }
}
