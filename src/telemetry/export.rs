//! Translates spans to OpenTelemetry's naming conventions as they end.
//!
//! Spans use short `tracing` field names, because those names also appear in log lines. The
//! documentation of the [`telemetry`](super) module lists the translations for users.

use std::time::Duration;

use opentelemetry::{Context, KeyValue, Value, trace::Status};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{Span, SpanData, SpanProcessor},
};

/// The kinds for which OpenTelemetry's semantic conventions define the attributes `k8s.KIND.name`
/// and `k8s.KIND.uid`.
const CONVENTIONAL_KINDS: [&str; 13] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "HorizontalPodAutoscaler",
    "Job",
    "Node",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "Pod",
    "ReplicaSet",
    "ResourceQuota",
    "Service",
    "StatefulSet",
];

/// A span opts in to translation by having a `tracing` target that starts with this prefix.
const TRANSLATED_TARGET: &str = "lapstrake::";

/// A span processor that translates each finished span and then passes it to `inner`.
#[derive(Debug)]
pub(super) struct Conventions<P> {
    pub(super) inner: P,
}

impl<P: SpanProcessor> SpanProcessor for Conventions<P> {
    fn on_start(&self, span: &mut Span, cx: &Context) {
        self.inner.on_start(span, cx);
    }

    fn on_end(&self, mut span: SpanData) {
        if field(&span, "export") == Some(&Value::Bool(false)) {
            return;
        }
        if field(&span, "error.type").is_some()
            && let Some(error) = field(&span, "error")
        {
            span.status = Status::error(error.to_string());
        }
        if text(&span, "target").starts_with(TRANSLATED_TARGET) {
            translate(&mut span);
        }
        self.inner.on_end(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.inner.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.inner.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

/// Returns the latest value of the field called `name`. A field that was recorded several times has
/// one attribute for each time.
fn field<'a>(span: &'a SpanData, name: &str) -> Option<&'a Value> {
    span.attributes
        .iter()
        .rev()
        .find(|pair| pair.key.as_str() == name)
        .map(|pair| &pair.value)
}

/// Returns the latest value of the field called `name` as a string, which is empty if the field was
/// never recorded.
fn text(span: &SpanData, name: &str) -> String {
    field(span, name)
        .map(ToString::to_string)
        .unwrap_or_default()
}

/// Gives a span its exported name and attribute names.
fn translate(span: &mut SpanData) {
    let kind = text(span, "kind");
    if let Some(name) = expanded_name(span, &kind) {
        span.name = name.into();
    }

    let conventional_kind = conventional_kind(span, &kind);
    let mut attributes = Vec::with_capacity(span.attributes.len() + 2);
    for KeyValue { key, value, .. } in span.attributes.drain(..) {
        // `target` only serves to opt in, `trace_id` is for log lines, and `error` has become the
        // message of the span's status.
        if matches!(key.as_str(), "target" | "trace_id" | "error") {
            continue;
        }
        if let Some(kind) = &conventional_kind
            && matches!(key.as_str(), "name" | "uid")
        {
            attributes.push(KeyValue::new(format!("k8s.{kind}.{key}"), value.clone()));
        }
        attributes.push(match attribute_name(key.as_str()) {
            Some(name) => KeyValue::new(name, value),
            None => KeyValue::new(key, value),
        });
    }
    span.attributes = attributes;
}

/// Returns the exported name of the span of a reconcile or a write, such as `pass Foo` or
/// `apply Foo/status`. Returns `None` for any other span, which keeps its name.
///
/// If the span has an `otel.name` field, `span.name` already holds the value of that field.
fn expanded_name(span: &SpanData, kind: &str) -> Option<String> {
    if kind.is_empty() {
        return None;
    }
    match &*span.name {
        "pass" => Some(format!("pass {kind}")),
        "write" => {
            let verb = field(span, "verb")?;
            if field(span, "subresource").is_some() {
                Some(format!("{verb} {kind}/status"))
            } else {
                Some(format!("{verb} {kind}"))
            }
        }
        _ => None,
    }
}

/// Returns the `KIND` in the attribute name `k8s.KIND.name`, if OpenTelemetry's semantic
/// conventions cover the kind that the span is about.
fn conventional_kind(span: &SpanData, kind: &str) -> Option<String> {
    // A custom resource may have the same name as a built-in kind. The group of a custom resource
    // always contains a dot, and the groups of the conventional kinds never do.
    if !CONVENTIONAL_KINDS.contains(&kind) || text(span, "api_version").contains('.') {
        return None;
    }
    match kind {
        "HorizontalPodAutoscaler" => Some("hpa".into()),
        _ => Some(kind.to_lowercase()),
    }
}

/// Returns the attribute name for a short field name, or `None` if the field keeps its name.
fn attribute_name(field: &str) -> Option<&'static str> {
    Some(match field {
        "namespace" => "k8s.namespace.name",
        "api_version" => "lapstrake.object.api_version",
        "kind" => "lapstrake.object.kind",
        "name" => "lapstrake.object.name",
        "uid" => "lapstrake.object.uid",
        "generation" => "lapstrake.object.generation",
        "controller" => "lapstrake.controller",
        "triggers" => "lapstrake.pass.triggers",
        "attempt" => "lapstrake.pass.attempt",
        "queued" => "lapstrake.pass.queue_wait",
        "outcome" => "lapstrake.outcome",
        "verb" => "lapstrake.write.verb",
        "subresource" => "lapstrake.write.subresource",
        "mode" => "lapstrake.write.mode",
        "effect" => "lapstrake.write.effect",
        "conflicts" => "lapstrake.write.conflicts",
        _ => return None,
    })
}
