//! Writes, objects and refusals for the unit tests of this folder.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::api::PropagationPolicy;
use serde_json::{Value, json};

use super::{Body, DesiredOwner, Edit, Known, Parts, Write, state::Preconditions};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot, Target},
};

/// The uid of the ConfigMap that the tests write.
pub(super) const UID: &str = "child-uid";
/// The uid of the Service that is the primary in the tests.
pub(super) const PRIMARY_UID: &str = "primary-uid";
pub(super) const LONG_AGO: &str = "2020-01-01T00:00:00Z";
const MANAGER: &str = "operator";

pub(super) fn target(uid: Option<&str>) -> Target {
    Target {
        kind: Kind::of::<ConfigMap>(),
        key: Key::new(Some("shop"), "child"),
        uid: uid.map(Into::into),
    }
}

/// Returns the ConfigMap at a resourceVersion.
pub(super) fn object(version: &str) -> Snapshot {
    object_with(version, json!({}))
}

/// Returns the ConfigMap at a resourceVersion, with `more` merged into its metadata.
pub(super) fn object_with(version: &str, more: Value) -> Snapshot {
    let metadata = json!({"name": "child", "uid": UID, "resourceVersion": version});
    snapshot(&Kind::of::<ConfigMap>(), metadata, &more)
}

/// Returns the primary, with `more` merged into its metadata.
pub(super) fn primary_with(more: Value) -> Snapshot {
    let metadata = json!({"name": "web", "uid": PRIMARY_UID, "resourceVersion": "2"});
    snapshot(&Kind::of::<Service>(), metadata, &more)
}

fn snapshot(kind: &Kind, mut metadata: Value, more: &Value) -> Snapshot {
    metadata["namespace"] = "shop".into();
    json_patch::merge(&mut metadata, more);
    let object = json!({"apiVersion": "v1", "kind": kind.name(), "metadata": metadata});
    Snapshot::parse(kind, &object.to_string()).unwrap()
}

/// Returns the ConfigMap with a controller reference to a Service of this name and uid.
pub(super) fn controlled_by(name: &str, uid: &str) -> Snapshot {
    let reference = json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid, "controller": true});
    object_with("5", json!({"ownerReferences": [reference]}))
}

/// Returns the ConfigMap with a field that our field manager wrote by create.
pub(super) fn created_by_us(version: &str) -> Snapshot {
    let entry = json!({
        "manager": MANAGER,
        "operation": "Update",
        "apiVersion": "v1",
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:data": {"f:old": {}}},
    });
    object_with(version, json!({"managedFields": [entry]}))
}

fn write(body: Body) -> Write {
    Write(Arc::new(Parts {
        target: target(None),
        is_primary: false,
        is_status: false,
        body: Arc::new(body),
        manager: MANAGER.into(),
        force: true,
        required_version: None,
        given_version: None,
        seeks_proof: false,
        rebuild: None,
        owner: None,
        known: Known::Nothing,
        watches: Vec::new(),
        dry_run: false,
        is_trial: false,
        options: http::Extensions::new(),
    }))
}

pub(super) fn create() -> Write {
    write(Body::Create(json!({})))
}

pub(super) fn apply() -> Write {
    write(Body::Apply(json!({})))
}

pub(super) fn update() -> Write {
    write(Body::Update(json!({})))
}

pub(super) fn json_patch() -> Write {
    write(Body::JsonPatch(Edit::new(|_: &mut ConfigMap| {})))
}

pub(super) fn merge_patch() -> Write {
    write(Body::MergePatch(json!({})))
}

pub(super) fn delete() -> Write {
    write(Body::Delete(PropagationPolicy::Background))
}

pub(super) fn with(mut write: Write, change: impl FnOnce(&mut Parts)) -> Write {
    change(write.parts_mut());
    write
}

/// Makes `write` start from a cache that holds `object`.
pub(super) fn cached(write: Write, object: Snapshot) -> Write {
    with(write, |parts| parts.known = Known::At(object))
}

/// Makes `write` set the primary as the owner of its object.
pub(super) fn owned(write: Write, adopt: bool) -> Write {
    let owner = DesiredOwner {
        primary: primary_with(json!({})).target().clone(),
        adopt,
        annotation: None,
        judge: None,
    };
    with(write, |parts| parts.owner = Some(owner))
}

pub(super) fn preconditions(uid: Option<&str>, version: Option<&str>) -> Preconditions {
    Preconditions {
        uid: uid.map(Into::into),
        version: version.map(Into::into),
    }
}

/// Returns the error for a response of the API server with this status code and these causes.
pub(super) fn refusal(kind: ErrorKind, code: u16, causes: Value) -> Error {
    let status = json!({"code": code, "details": {"causes": causes}});
    Error::new(kind, "refused").with_status(serde_json::from_value(status).unwrap())
}
