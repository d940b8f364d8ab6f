//! What the tests share. Handlers are closures that must be `'static`, so what they use is leaked.

mod account;
mod browser;
mod forms;
mod kinds;
mod logs;
mod pause;
mod probe;
mod running;
mod shop;
mod world;

pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

pub(crate) use forms::{FORMS, MODES};
pub(crate) use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, Service},
};
pub(crate) use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
pub(crate) use kinds::*;
pub(crate) use kube::api::{DynamicObject, ObjectMeta};
pub(crate) use lapstrake::{
    ErrorKind, Key, Kind,
    prelude::*,
    testkit::{ControlPlane, eventually},
    write::Outcome,
};
pub(crate) use logs::{logged, until_logged, warned};
pub(crate) use parking_lot::Mutex;
pub(crate) use pause::Pause;
pub(crate) use serde_json::{Value, json};
pub(crate) use shop::Shop;
use tower::layer::util::{Identity, Stack};
pub(crate) use {
    account::Account,
    browser::{Browser, browse},
    running::{Flags, Running, admin_get, flags, http_client, http_get, launch},
    world::World,
};

pub(crate) const FINALIZER: &str = "test.example.com/cleanup";
pub(crate) const MS: Duration = Duration::from_millis(1);
/// A delay that no test waits out.
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

type Filtering = Stack<OwnEventsLayer, Stack<ReadAfterWriteLayer, Identity>>;
pub(crate) type Filtered = ServiceBuilder<Filtering>;

/// The two layers that give one pass per change.
pub(crate) fn filtered() -> Filtered {
    ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
}

type Writing = Stack<FinalizerLayer<Foo>, Stack<StatusLayer<Foo>, Stack<RetryLayer, Filtering>>>;

/// All that a workflow can use.
pub(crate) fn full_stack() -> ServiceBuilder<Writing> {
    let retry = RetryLayer::new().policy(lapstrake::layers::retry::Backoff::new(50 * MS, 500 * MS));
    filtered()
        .layer(retry)
        .layer(StatusLayer::new())
        .layer(FinalizerLayer::new(FINALIZER))
}

pub(crate) fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

pub(crate) async fn until(what: &str, condition: impl Fn() -> bool) {
    eventually(what, || async {
        condition().then_some(()).ok_or("not yet")
    })
    .await
    .unwrap();
}

#[track_caller]
pub(crate) fn assert_says(error: &lapstrake::Error, kind: ErrorKind, parts: &[&str]) {
    let says_all = parts.iter().all(|part| error.to_string().contains(part));
    assert!(
        error.kind() == kind && says_all,
        "{:?}: {error}",
        error.kind()
    );
}

pub(crate) fn named(name: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        ..Default::default()
    }
}

pub(crate) fn config_map(name: &str, value: &str) -> ConfigMap {
    ConfigMap {
        metadata: named(name),
        data: Some([("value".into(), value.into())].into()),
        ..Default::default()
    }
}

pub(crate) fn value_of(config_map: &ConfigMap) -> &str {
    config_map
        .data
        .as_ref()
        .and_then(|data| data.get("value"))
        .map_or("", String::as_str)
}

pub(crate) fn workload(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "main", "image": "nginx"}]}},
    }})
}

pub(crate) fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

/// What an operator's manifests grant, as in `team-a: configmaps get,list`, where `*` is the whole cluster.
pub(crate) fn granted(operator: &Operator) -> Vec<String> {
    let join = |list: &Value| {
        Vec::from_iter(
            list.as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str),
        )
        .join(",")
    };
    let mut lines = Vec::new();
    for role in documents(
        &operator
            .manifests(&lapstrake::Install::new("image"))
            .unwrap(),
    ) {
        for rule in role["rules"].as_array().into_iter().flatten() {
            let parts = ["resources", "verbs", "resourceNames"].map(|part| join(&rule[part]));
            lines.push(format!(
                "{}: {}",
                role["metadata"]["namespace"].as_str().unwrap_or("*"),
                parts.join(" ").trim_end()
            ));
        }
    }
    lines
}

pub(crate) fn typed<K: serde::de::DeserializeOwned>(object: Value) -> K {
    serde_json::from_value(object).unwrap()
}

/// Returns `true` if the tests run against Kubernetes 1.`minor` or later.
pub(crate) async fn server_is_at_least(minor: u32) -> bool {
    let sandbox = lapstrake::testkit::Sandbox::new().await.unwrap();
    let version = sandbox.admin().apiserver_version().await.unwrap();
    version.minor.parse::<u32>().unwrap() >= minor
}

pub(crate) async fn failing(_: Arc<Foo>, _: Context) -> Result<Action> {
    Err("out of order".into())
}

pub(crate) async fn show(object: &Foo, cx: &Context, value: impl Into<String>) -> Result<Action> {
    cx.apply_status(object, json!({"value": value.into()}))
        .await?;
    Ok(Action::Done)
}

/// Puts the values of the related ConfigMaps in the status.
pub(crate) async fn gather(object: Arc<Foo>, cx: Context) -> Result<Action> {
    let related = cx.list::<ConfigMap>().related().await?;
    show(
        &object,
        &cx,
        related
            .iter()
            .map(|found| value_of(found))
            .collect::<Vec<_>>()
            .join(","),
    )
    .await
}

/// A namespaced CRD that takes any content. The last version is the stored one.
pub(crate) fn open_crd(group: &str, kind: &str, versions: &[&str]) -> Value {
    let version = |name: &&str| {
        json!({
            "name": name, "served": true, "storage": Some(name) == versions.last(), "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        })
    };
    let plural = format!("{}s", kind.to_lowercase());
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": versions.iter().map(version).collect::<Value>()},
    })
}

/// Copies the spec into a ConfigMap and into the status.
pub(crate) async fn mirror(object: Arc<Foo>, cx: Context) -> Result<Action> {
    cx.apply_owned(config_map(&object.name_any(), &object.spec.value))
        .await?;
    cx.apply_status(&object, object.served()).await?;
    Ok(Action::Done)
}

impl World {
    /// Waits for an Event in this namespace whose `reason: note` holds `text`, and returns that.
    pub(crate) async fn until_event(&self, text: &str) -> String {
        let find = || async {
            let lines = self.event_lines().await;
            lines
                .iter()
                .find(|line| line.contains(text))
                .cloned()
                .ok_or(format!("{lines:?}"))
        };
        eventually(&format!("an Event with {text:?}"), find)
            .await
            .unwrap()
    }

    /// Returns each Event in this namespace as `reason: note`.
    pub(crate) async fn event_lines(&self) -> Vec<String> {
        let events =
            kube::Api::<k8s_openapi::api::events::v1::Event>::default_namespaced(self.admin());
        let list = events.list(&Default::default()).await.unwrap();
        let lines = list
            .into_iter()
            .map(|event| format!("{}: {}", event.reason.unwrap(), event.note.unwrap()));
        lines.collect()
    }
}

/// Returns `object` as a backup holds it: with its labels, annotations and finalizers, and without
/// its ownerReferences or anything that the API server has set.
pub(crate) fn backup_of<K: Object>(object: &K) -> K {
    let mut backup = json!(object);
    backup.as_object_mut().unwrap().remove("status");
    let is_kept = |name: &str| ["name", "labels", "annotations", "finalizers"].contains(&name);
    backup["metadata"]
        .as_object_mut()
        .unwrap()
        .retain(|name, _| is_kept(name));
    typed(backup)
}

pub(crate) fn batch_job(name: &str, ttl: Option<i32>) -> k8s_openapi::api::batch::v1::Job {
    let pod =
        json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox"}]});
    let spec = json!({"ttlSecondsAfterFinished": ttl, "template": {"spec": pod}});
    typed(json!({"metadata": {"name": name}, "spec": spec}))
}
