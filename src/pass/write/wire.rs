//! Turns a write and its preconditions into an HTTP request.

use std::borrow::Cow;

use http::Method;
use json_patch::PatchOperation;
use kube::api::PropagationPolicy;
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};

use super::{
    Body, EVICTION, SubresourceMethod, Write, handover, normalize,
    repair::Probe,
    state::{Preconditions, WriteState},
};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Snapshot, Target, Version},
};

const JSON: &str = "application/json";
const JSON_PATCH: &str = "application/json-patch+json";
const STRATEGIC_MERGE_PATCH: &str = "application/strategic-merge-patch+json";
const MERGE_PATCH: &str = "application/merge-patch+json";

/// Builds the request for `write`. The body of a JSON patch or of an apply may depend on the latest
/// known state of the object.
pub(super) fn request<'a>(
    write: &'a Write,
    preconditions: &Preconditions,
    state: &WriteState,
) -> Result<Call<'a>, Error> {
    let live = state.known.object();
    let call = call(write, write.is_status());
    let encode = |object: &Value| encode(write, object, preconditions);
    Ok(match write.body() {
        Body::Create(object) => call.sending(Method::POST, JSON, encode(object)?.into()),
        // A PUT to `/status` would have to hold the metadata too, and built-in kinds store parts of
        // the metadata that they get that way. A JSON patch replaces the status and nothing else.
        Body::Update(object) if write.is_status() => {
            let status = object.get("status").cloned().unwrap_or_else(|| json!({}));
            let replace = json!({"op": "add", "path": "/status", "value": status});
            json_patch(call, preconditions, vec![replace])
        }
        Body::Update(object) => call.sending(Method::PUT, JSON, encode(object)?.into()),
        Body::Apply(object) => {
            let object = object_to_apply(write, object, state)?;
            let body = encode(&object)?;
            if write.is_forced() {
                call.param("force", "true").applying(body)
            } else {
                call.applying(body)
            }
        }
        Body::MergePatch(patch) => call.sending(Method::PATCH, MERGE_PATCH, encode(patch)?.into()),
        Body::JsonPatch(edit) => {
            let changes = match live {
                Some(live) => operations(&edit.changes(live)?),
                None => Vec::new(),
            };
            json_patch(call, preconditions, changes)
        }
        Body::Delete(propagation) => {
            let options = delete_options(write, propagation, preconditions);
            call.sending(Method::DELETE, JSON, options.to_string().into())
        }
        Body::Subresource(subresource) => {
            let mut content = Cow::Borrowed(&subresource.content);
            // An eviction is a delete, and takes its preconditions in the options of one.
            if subresource.name == EVICTION {
                let uid = json!({"deleteOptions": {"preconditions": {"uid": preconditions.uid}}});
                json_patch::merge(content.to_mut(), &uid);
            }
            let (method, media_type) = match subresource.method {
                SubresourceMethod::Create => (Method::POST, JSON),
                SubresourceMethod::MergePatch => (Method::PATCH, MERGE_PATCH),
                SubresourceMethod::StrategicMergePatch => (Method::PATCH, STRATEGIC_MERGE_PATCH),
            };
            call.subresource(Some(subresource.name)).sending(
                method,
                media_type,
                encode(&content)?.into(),
            )
        }
    })
}

/// Builds the JSON patch that changes the object from `live` to `wanted` ahead of `write`. It never
/// goes to the `status` subresource, even if the write does.
pub(super) fn preparation<'a>(
    write: &'a Write,
    live: &Snapshot,
    wanted: &Value,
) -> Result<Call<'a>, Error> {
    let changes = json_patch::diff(&live.decode()?, wanted);
    let preconditions = Preconditions::at(live);
    Ok(json_patch(
        call(write, false),
        &preconditions,
        operations(&changes),
    ))
}

/// Builds the request for a guarded patch. A patch of the object's metadata goes to no subresource.
pub(super) fn guarded(write: &Write, body: String, is_preparation: bool) -> Call<'_> {
    let mut call = call(write, write.is_status() && !is_preparation);
    if let Some(subresource) = write.body().subresource().filter(|_| !is_preparation) {
        call = call.subresource(Some(subresource.name));
    }
    call.sending(Method::PATCH, JSON_PATCH, body.into())
}

/// Builds the dry run that a repair of `write` asks for. `live` is the object that it is about.
pub(super) fn probe<'a>(
    write: &'a Write,
    probe: &Probe,
    live: Option<&Snapshot>,
) -> Result<Call<'a>, Error> {
    let mut call = call(write, false);
    if !write.parts().dry_run {
        call = call.param("dryRun", "All");
    }
    // A change to the object's status must not end the search, so a trial has no precondition.
    let none = Preconditions::default();
    match probe {
        Probe::Create(object) => {
            Ok(call.sending(Method::POST, JSON, encode(write, object, &none)?.into()))
        }
        Probe::Trial { object, .. } => {
            let live = live.map(Snapshot::decode).transpose()?;
            let changes = json_patch::diff(&live.unwrap_or_default(), object);
            Ok(json_patch(call, &none, operations(&changes)))
        }
    }
}

/// Serialises `object` with the name of the write's target and with the preconditions.
fn encode(write: &Write, object: &Value, preconditions: &Preconditions) -> Result<String, Error> {
    let identified = Identified {
        object,
        target: write.target(),
        preconditions,
    };
    serde_json::to_string(&identified).map_err(|error| write.error(ErrorKind::Usage, error))
}

/// Builds the URL of a request for `write`, with the query parameters that all verbs share.
fn call(write: &Write, to_status: bool) -> Call<'_> {
    let target = write.target();
    let mut call = Call::object(write.operation(), &target.kind, &target.key)
        .subresource(to_status.then_some("status"));
    if write.parts().dry_run {
        call = call.param("dryRun", "All");
    }
    if !write.body().is_delete() {
        call = call.param("fieldManager", write.manager());
    }
    call
}

/// Returns the final body of `write` if it is an apply, and otherwise null.
pub(super) fn stated_object<'a>(
    write: &'a Write,
    state: &WriteState,
) -> Result<Cow<'a, Value>, Error> {
    match write.body() {
        Body::Apply(object) => object_to_apply(write, object, state),
        _ => Ok(Cow::Owned(Value::Null)),
    }
}

/// Returns the final body of an apply. The caller's `object` is copied only if it has to change.
pub(super) fn object_to_apply<'a>(
    write: &Write,
    object: &'a Value,
    state: &WriteState,
) -> Result<Cow<'a, Value>, Error> {
    let live = state.known.object();
    let mut object = match (&write.parts().rebuild, live) {
        (Some(rebuild), Some(live)) => Cow::Owned(rebuild(live)?),
        _ => Cow::Borrowed(object),
    };
    if write.target().kind.is_secret() {
        normalize::encode_string_data(&mut object, write.manager(), live)?;
    }
    normalize::drop_unstored_values(&mut object, &write.target().kind, live)?;
    if write.parts().is_primary
        && !write.is_status()
        && let Some(live) = live
    {
        normalize::keep_finalizers(object.to_mut(), write.manager(), live)?;
    }
    // A dry run has stored no handover, and would report that the replica count is reset.
    if write.parts().dry_run
        && let Some(live) = live
        && let Some(count) = handover::kept_replicas(write, state, live, &live.managed_fields()?)?
    {
        json_patch::merge(object.to_mut(), &json!({"spec": {"replicas": count}}));
    }
    Ok(object)
}

fn delete_options(
    write: &Write,
    propagation: &PropagationPolicy,
    preconditions: &Preconditions,
) -> Value {
    let version = preconditions.version.as_ref().map(Version::as_str);
    let mut options = json!({
        "propagationPolicy": propagation,
        "preconditions": {"uid": preconditions.uid, "resourceVersion": version},
    });
    // The API server ignores the query parameters of a DELETE that has a body.
    if write.parts().dry_run {
        options["dryRun"] = json!(["All"]);
    }
    options
}

fn operations(changes: &[PatchOperation]) -> Vec<Value> {
    changes.iter().map(|operation| json!(operation)).collect()
}

/// Makes `call` send `changes` as a JSON patch, with operations that enforce the preconditions.
fn json_patch<'a>(call: Call<'a>, preconditions: &Preconditions, changes: Vec<Value>) -> Call<'a> {
    let mut patch = Vec::with_capacity(changes.len() + 2);
    if let Some(uid) = &preconditions.uid {
        patch.push(json!({"op": "test", "path": "/metadata/uid", "value": uid}));
    }
    patch.extend(changes);
    // Replacing the resourceVersion with a stale one gives 409 Conflict. A `test` of it would give
    // the same 422 as any other patch that does not fit.
    if let Some(version) = &preconditions.version {
        let path = "/metadata/resourceVersion";
        patch.push(json!({"op": "replace", "path": path, "value": version.as_str()}));
    }
    let body = Value::Array(patch).to_string();
    call.sending(Method::PATCH, JSON_PATCH, body.into())
}

/// Serialises as `object`, with the name and namespace of `target` and with the uid and
/// resourceVersion of `preconditions`. This avoids copying the object to edit its metadata.
struct Identified<'a> {
    object: &'a Value,
    target: &'a Target,
    preconditions: &'a Preconditions,
}

/// Serialises as the `metadata` of an [`Identified`] object.
struct Metadata<'a>(&'a Identified<'a>);

impl Serialize for Identified<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Value::Object(fields) = self.object else {
            return self.object.serialize(json);
        };
        let mut map = json.serialize_map(None)?;
        map.serialize_entry("metadata", &Metadata(self))?;
        for (name, value) in fields {
            if name != "metadata" {
                map.serialize_entry(name, value)?;
            }
        }
        map.end()
    }
}

impl Serialize for Metadata<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let key = &self.0.target.key;
        let Preconditions { uid, version } = self.0.preconditions;
        let identity = [
            // A create with `generateName` has an empty name.
            ("name", Some(key.name()).filter(|name| !name.is_empty())),
            ("namespace", key.namespace()),
            ("uid", uid.as_deref()),
            ("resourceVersion", version.as_ref().map(Version::as_str)),
        ];
        let mut map = json.serialize_map(None)?;
        for (name, value) in identity {
            if let Some(value) = value {
                map.serialize_entry(name, value)?;
            }
        }
        if let Value::Object(given) = &self.0.object["metadata"] {
            for (name, value) in given {
                let is_identity = identity.iter().any(|(other, _)| name == other);
                if !is_identity {
                    map.serialize_entry(name, value)?;
                }
            }
        }
        map.end()
    }
}
