//! The status tells the truth, whatever the CRD's schema, the API server or the handler does.

mod failures;
mod refusals;
mod schemas;

use std::borrow::Cow;

use k8s_openapi::{NamespaceResourceScope, api::events::v1::Event};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};
use lapstrake::{PassFuture, layers::retry::Backoff};
use serde::{Deserialize, Serialize};

use crate::support::*;

thread_local!(static GROUP: String = format!("g{}.status.example.com", fastrand::u64(..)));

/// A kind whose API group differs from thread to thread. Each test runs on a thread of its own, and
/// so has a CRD of its own.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Gadget {
    api_version: String,
    kind: String,
    metadata: ObjectMeta,
    spec: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<GadgetStatus>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct GadgetStatus {
    /// The schema lets it be negative, which the Rust type does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<Size>,
    #[serde(flatten)]
    rest: serde_json::Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Size {
    unit: String,
}

impl Resource for Gadget {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Gadget".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.with(String::clone).into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "gadgets".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Returns the CRD of a Gadget, with a conventional status schema to which `patch` is applied.
fn crd(patch: Value) -> Value {
    let text = json!({"type": "string"});
    let number = json!({"type": "integer"});
    let mut status = json!({"type": "object", "properties": {
        "phase": text, "note": text, "count": number, "observedGeneration": number,
        "size": {"type": "object", "properties": {"unit": text}},
        "conditions": {"type": "array", "items": {"type": "object", "required": ["type", "status"], "properties": {
            "type": text, "status": text, "reason": text, "message": text,
            "lastTransitionTime": text, "observedGeneration": number,
        }}},
    }});
    json_patch::merge(&mut status, &patch);
    let mut crd = open_crd(&Gadget::group(&()), "Gadget", &["v1"]);
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = json!({"type": "object", "properties": {
        "spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        "status": status,
    }});
    crd
}

/// Returns a patch for the status schema that applies `patch` to the schema of a condition.
fn in_condition(patch: Value) -> Value {
    json!({"properties": {"conditions": {"items": patch}}})
}

/// Installs `crd`, and creates the Gadget `a` with `spec`.
async fn world_with(crd: Value, spec: Value) -> &'static World {
    let world = World::new().await;
    world.apply(&crd).await.unwrap();
    let gadget = json!({"apiVersion": Gadget::api_version(&()), "kind": "Gadget", "metadata": {"name": "a"}, "spec": spec});
    world.apply(&gadget).await.unwrap();
    world
}

/// Replaces the CRD, and waits until the API server refuses the status `probe` because of it.
async fn tighten(world: &World, crd: Value, probe: Value) {
    world.apply(&crd).await.unwrap();
    let api = Api::<Gadget>::default_namespaced(world.admin());
    let params = PatchParams::default().dry_run();
    let patch = Patch::Merge(json!({"status": probe}));
    let check = || async {
        api.patch_status("a", &params, &patch)
            .await
            .err()
            .ok_or("accepted")
    };
    eventually("the new schema", check).await.unwrap();
}

/// Does what the spec says: it stages `status`, applies `apply`, sets a condition with `reason`,
/// never ends if `hang` is set, and fails with `error`.
fn obey(gadget: Arc<Gadget>, cx: Context) -> PassFuture {
    Box::pin(async move {
        let spec = &gadget.spec;
        if let Some(status) = spec.get("status") {
            cx.set_status(status)?;
        }
        if let Some(status) = spec.get("apply") {
            cx.apply_status(&gadget, status).await?;
        }
        if let Some(reason) = spec["reason"].as_str() {
            cx.set_condition("Checked", true, reason, "checked")?;
        }
        if spec["hang"] == true {
            std::future::pending::<()>().await;
        }
        match spec["error"].as_str() {
            Some(error) => Err(error.into()),
            None => Ok(Action::Done),
        }
    })
}

fn start_with(world: &'static World, status: StatusLayer<Gadget>) -> Running {
    let stack = filtered()
        .layer(RetryLayer::new().policy(Backoff::new(20 * MS, 200 * MS)))
        .layer(status)
        .layer(FinalizerLayer::new(FINALIZER));
    world.start(world.controller_of(), stack, obey)
}

fn start(world: &'static World) -> Running {
    start_with(world, StatusLayer::new().ready_condition())
}

async fn set_spec(world: &World, patch: Value) {
    world.patch::<Gadget>("a", json!({"spec": patch})).await;
}

async fn status(world: &World) -> Value {
    json!(world.get::<Gadget>("a").await.status)
}

fn condition(status: &Value, name: &str) -> Value {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|condition| condition["type"] == name)
        .cloned()
        .unwrap_or_default()
}

/// Waits until `Ready` has the status `holds` and a message with `text`, and returns the status.
async fn until_ready_is(world: &World, holds: &str, text: &str) -> Value {
    let check = || async {
        let status = status(world).await;
        let ready = condition(&status, "Ready");
        let has_text = ready["message"].as_str().unwrap_or_default().contains(text);
        if ready["status"] == holds && has_text {
            Ok(status)
        } else {
            Err(ready)
        }
    };
    eventually(&format!("Ready to be {holds} with {text:?}"), check)
        .await
        .unwrap()
}

async fn until_warning_event(world: &World, text: &str) {
    let events = Api::<Event>::default_namespaced(world.admin());
    let check = || async {
        let mut listed = events.list(&Default::default()).await.unwrap().items;
        listed.retain(|event| event.type_.as_deref() == Some("Warning"));
        let notes = Vec::from_iter(listed.into_iter().filter_map(|event| event.note));
        notes
            .iter()
            .any(|note| note.contains(text))
            .then_some(())
            .ok_or(notes)
    };
    eventually(&format!("an Event with {text:?}"), check)
        .await
        .unwrap();
}

async fn delete_and_wait(world: &World) {
    world.delete::<Gadget>("a").await;
    world.wait_gone::<Gadget>("a").await.unwrap();
}

/// Checks that three more retries each send at most the one status that is refused.
async fn assert_retries_write_nothing(world: &World) {
    let runs = world.runs("a").len();
    let runs = world.until_runs("a", runs + 2).await.len();
    let before = world.writes().len();
    let retries = world.until_runs("a", runs + 3).await.len() - runs;
    let mut writes = world.writes().split_off(before);
    writes.retain(|write| write.contains("gadgets"));
    assert!(writes.len() <= retries + 1, "{writes:?}");
    assert!(
        !writes.iter().any(|write| write.ends_with("200")),
        "{writes:?}"
    );
}
