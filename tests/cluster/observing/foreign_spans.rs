//! Spans of a user's layer are exported and logged by the same rules as lapstrake's own.
//!
//! A process has only one `tracing` subscriber, so each test runs its operator in a child process.

use std::process::Stdio;

use lapstrake::telemetry::record_failure;
use tokio::process::Command;
use tracing::{field::Empty, info, info_span};

use super::{
    collector::{Collector, Span},
    *,
};
use crate::examples::finish;

/// The environment variable that tells a test that it is the child process.
const IS_CHILD: &str = "LAPSTRAKE_TEST_SCENARIO";

/// A user's layer that opens one span of each sort, and logs a line inside each write.
async fn foreign_layer(mut req: Request<Foo>, next: Next<Foo>) -> Result<Action> {
    let namespace = req.object().namespace();
    // The two spans that this macro opens differ only in their target and name.
    macro_rules! open_and_fail {
        ($target:literal, $name:literal) => {{
            let span = info_span!(
                target: $target,
                $name,
                api_version = "apps/v1",
                kind = "Deployment",
                namespace = namespace.as_deref(),
                name = "a",
                outcome = "failed",
                backup.bucket = "nightly",
                error = Empty,
                "error.type" = Empty,
            );
            record_failure(&span, &std::io::Error::other("the bucket is full"));
        }};
    }
    open_and_fail!("lapstrake::backup", "opted_in");
    open_and_fail!("acme::backup", "left_alone");

    info_span!(target: "lapstrake::backup", "write", otel.name = "upload", kind = "Foo")
        .in_scope(|| {});
    info_span!(target: "acme::backup", "detail", size = 1, lapstrake.detail = Empty)
        .in_scope(|| info!("inside a detail"));
    info_span!(target: "lapstrake::backup", "node", size = 1)
        .in_scope(|| info!("inside an ordinary span"));
    req.wrap_writes(async |write, inner| {
        info!("inside a write");
        inner.send(write).await
    });
    next.run(req).await
}

/// Reconciles one object with the foreign layer and a workflow, whose last node never gets ready.
async fn run_operator() {
    let _telemetry = lapstrake::telemetry::init().unwrap();
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    let app = flow
        .apply("app", (), |object, ()| {
            typed::<Deployment>(workload("Deployment", &object.name_any()))
        })
        .node();
    flow.step("gate", app, async |_, _, _| {
        info!("inside a node");
        Ok(())
    })
    .ready_when(|_, ()| false);
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(from_fn(foreign_layer))
        .layer(full_stack().into_inner())
        .layer(flow);
    let running = world.start(world.controller(), stack, no_handler);
    world.create("a").await;
    world.says("a", "its condition does not hold yet").await;
    running.stop().await;
}

/// Runs the test called `test` in a child process, and returns the child's spans and its log.
async fn observe_child(test: &str, log_level: &str) -> (&'static Collector, String) {
    let (collector, url) = Collector::start("http/protobuf").await;
    let child = Command::new(std::env::current_exe().unwrap())
        .args([test, "--nocapture"])
        .env(IS_CHILD, "1")
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        .env("LAPSTRAKE_LOG_FORMAT", "text")
        .env("RUST_LOG", log_level)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let (success, out, log) = finish(child).await;
    assert!(success, "{out}{log}");
    (collector, log)
}

/// Returns a span's attributes, without those that describe the whole process.
fn own_attributes(span: &Span) -> Value {
    let mut attributes = span.attributes.clone();
    attributes.retain(|key, _| !key.starts_with("service.") && !key.starts_with("telemetry.sdk."));
    json!(attributes)
}

#[tokio::test]
async fn any_span_can_opt_in_to_translated_attributes() {
    if std::env::var_os(IS_CHILD).is_some() {
        return run_operator().await;
    }
    let (collector, _) =
        observe_child("any_span_can_opt_in_to_translated_attributes", "info").await;
    let ours = collector.first("apply Deployment", json!({}));
    let namespace = &ours.attributes["k8s.namespace.name"];

    let opted_in = collector.first("opted_in", json!({}));
    assert_eq!(
        own_attributes(&opted_in),
        json!({
            "k8s.namespace.name": namespace,
            "k8s.deployment.name": ours.attributes["k8s.deployment.name"],
            "lapstrake.object.api_version": ours.attributes["lapstrake.object.api_version"],
            "lapstrake.object.kind": ours.attributes["lapstrake.object.kind"],
            "lapstrake.object.name": ours.attributes["lapstrake.object.name"],
            "lapstrake.outcome": "failed",
            "backup.bucket": "nightly",
            "error.type": "_OTHER",
        })
    );
    assert_eq!(opted_in.error.as_deref(), Some("the bucket is full"));

    let left_alone = collector.first("left_alone", json!({}));
    assert_eq!(
        own_attributes(&left_alone),
        json!({
            "target": "acme::backup",
            "api_version": "apps/v1",
            "kind": "Deployment",
            "namespace": namespace,
            "name": "a",
            "outcome": "failed",
            "backup.bucket": "nightly",
            "error": "the bucket is full",
            "error.type": "_OTHER",
        })
    );

    let renamed = collector.first("upload", json!({}));
    assert_eq!(
        own_attributes(&renamed),
        json!({"lapstrake.object.kind": "Foo"})
    );

    // Hiding a span from logs does not keep it from being exported.
    let detail = collector.first("detail", json!({}));
    assert_eq!(
        own_attributes(&detail),
        json!({"target": "acme::backup", "size": 1})
    );

    // The workflow names its spans itself, and dashboards rely on these names.
    assert_eq!(
        own_attributes(&collector.first("node app", json!({}))),
        json!({"lapstrake.node.name": "app", "lapstrake.outcome": "ready"})
    );
    assert_eq!(
        own_attributes(&collector.first("node gate", json!({}))),
        json!({
            "lapstrake.node.name": "gate",
            "lapstrake.node.reason": "its condition does not hold yet",
            "lapstrake.outcome": "waiting",
        })
    );
}

#[tokio::test]
async fn logs_name_a_detail_span_only_at_debug_level() {
    if std::env::var_os(IS_CHILD).is_some() {
        return run_operator().await;
    }
    for (level, shows_details) in [("info", false), ("debug", true)] {
        let (_, log) = observe_child("logs_name_a_detail_span_only_at_debug_level", level).await;
        for (message, span, is_shown) in [
            ("inside a detail", ":detail{", shows_details),
            ("inside a write", ":write{", shows_details),
            ("inside a node", ":node{", shows_details),
            // This span has the name of the workflow's span, but lacks the field.
            ("inside an ordinary span", ":node{", true),
        ] {
            let line = log.lines().find(|line| line.ends_with(message));
            let line = line.unwrap_or_else(|| panic!("{message:?} is not in {log}"));
            assert!(line.contains("pass{"), "at {level}: {line}");
            assert_eq!(line.contains(span), is_shown, "at {level}: {line}");
        }
    }
}
