//! Gives our spans their OpenTelemetry form as they end. Their `tracing` fields stay short, for the sake of log lines.

use std::time::Duration;

use opentelemetry::{Context, KeyValue, Value, trace::Status};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{Span, SpanData, SpanProcessor},
};

/// The kinds that the semantic conventions have attributes for, as `k8s.KIND.name` and `k8s.KIND.uid`.
const CONVENTIONAL: [&str; 13] = [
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

#[derive(Debug)]
pub(super) struct Conventions<P>(pub(super) P);

impl<P: SpanProcessor> SpanProcessor for Conventions<P> {
    fn on_start(&self, span: &mut Span, cx: &Context) {
        self.0.on_start(span, cx);
    }

    fn on_end(&self, mut span: SpanData) {
        if field(&span, "export") == Some(&Value::Bool(false)) {
            return;
        }
        if let Some(error) = field(&span, "error").filter(|_| field(&span, "error.type").is_some())
        {
            span.status = Status::error(error.to_string());
        }
        if text(&span, "target").starts_with("lapstrake::") {
            translate(&mut span);
        }
        self.0.on_end(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

fn field<'a>(span: &'a SpanData, name: &str) -> Option<&'a Value> {
    span.attributes
        .iter()
        .rev()
        .find(|pair| pair.key.as_str() == name)
        .map(|pair| &pair.value)
}

fn text(span: &SpanData, name: &str) -> String {
    field(span, name)
        .map(ToString::to_string)
        .unwrap_or_default()
}

fn translate(span: &mut SpanData) {
    let kind = text(span, "kind");
    span.name = match &*span.name {
        _ if kind.is_empty() => span.name.clone(),
        "pass" => format!("pass {kind}").into(),
        "write" if field(span, "verb").is_none() => span.name.clone(),
        "write" if field(span, "subresource").is_some() => {
            format!("{} {kind}/status", text(span, "verb")).into()
        }
        "write" => format!("{} {kind}", text(span, "verb")).into(),
        _ => span.name.clone(),
    };
    // A custom resource may have the name of a built-in kind.
    let is_conventional =
        CONVENTIONAL.contains(&&*kind) && !text(span, "api_version").contains('.');
    let word = if kind == "HorizontalPodAutoscaler" {
        "hpa".into()
    } else {
        kind.to_lowercase()
    };
    let mut attributes = Vec::with_capacity(span.attributes.len() + 2);
    for KeyValue { key, value, .. } in span.attributes.drain(..) {
        if is_conventional && matches!(key.as_str(), "name" | "uid") {
            attributes.push(KeyValue::new(format!("k8s.{word}.{key}"), value.clone()));
        }
        let name = match key.as_str() {
            "target" | "trace_id" | "error" => continue,
            "error.type" => "error.type",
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
            _ => {
                attributes.push(KeyValue::new(key, value));
                continue;
            }
        };
        attributes.push(KeyValue::new(name, value));
    }
    span.attributes = attributes;
}
