//! Turns a write into the request that carries it, preconditions included.

use std::{borrow::Cow, sync::Arc};

use http::Method;
use json_patch::PatchOperation;
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};

use super::{Body, Write, metadata_mut};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Kind, ManagedFields, Snapshot, Target, Version},
};

const JSON: &str = "application/json";

/// What must be true on the server for a request to land.
#[derive(Clone, Default)]
pub(super) struct Preconditions {
    pub(super) uid: Option<Arc<str>>,
    pub(super) version: Option<Version>,
}

impl Preconditions {
    pub(super) fn at(live: &Snapshot) -> Self {
        Self {
            uid: Some(live.shared_uid().clone()),
            version: Some(live.version().clone()),
        }
    }
}

/// `live` is the state that `preconditions` locks on, where the body depends on it. `primary` is the writer's.
pub(super) fn request<'a>(
    write: &'a Write,
    preconditions: &Preconditions,
    live: Option<&Snapshot>,
    primary: &Target,
) -> Result<Call<'a>, Error> {
    let call = call(write, write.0.status);
    let guarded = |object: &Value| {
        serde_json::to_string(&Identified {
            object,
            target: &write.0.target,
            preconditions,
        })
        .map_err(|error| write.error(ErrorKind::Usage, error))
    };
    Ok(match write.body() {
        Body::Create(object) => call.sending(Method::POST, JSON, guarded(object)?.into()),
        // A PUT would have to hold the metadata too, and built-in kinds store what they get of that through `/status`.
        Body::Update(object) if write.0.status => {
            let status = object.get("status").cloned().unwrap_or_else(|| json!({}));
            json_patch(
                call,
                preconditions,
                vec![json!({"op": "add", "path": "/status", "value": status})],
            )
        }
        Body::Update(object) => call.sending(Method::PUT, JSON, guarded(object)?.into()),
        Body::Apply(object) => {
            let rebuilt = write
                .0
                .rebuild
                .as_ref()
                .zip(live)
                .map(|(rebuild, live)| rebuild(live))
                .transpose()?;
            let mut object = rebuilt.map_or(Cow::Borrowed(object), Cow::Owned);
            drop_restless_values(&mut object, &write.0.target.kind, live)?;
            if let Some(live) =
                live.filter(|_| !write.0.status && write.0.target.is_namesake_of(primary))
            {
                keep_finalizers(object.to_mut(), write, live)?;
            }
            let call = if write.0.force {
                call.param("force", "true")
            } else {
                call
            };
            call.applying(guarded(&object)?)
        }
        Body::MergePatch(patch) => call.sending(
            Method::PATCH,
            "application/merge-patch+json",
            guarded(patch)?.into(),
        ),
        Body::JsonPatch(edit) => match live {
            Some(live) => json_patch(call, preconditions, operations(&edit.changes(live)?)),
            None => json_patch(call, preconditions, Vec::new()),
        },
        Body::Delete(propagation) => {
            let preconditions = json!({"uid": preconditions.uid, "resourceVersion": preconditions.version.as_ref().map(Version::as_str)});
            let mut options =
                json!({"propagationPolicy": propagation, "preconditions": preconditions});
            // The server ignores the query of a DELETE that has a body.
            if write.0.dry_run {
                options["dryRun"] = json!(["All"]);
            }
            call.sending(Method::DELETE, JSON, options.to_string().into_bytes())
        }
    })
}

/// The patch that takes the object itself from `live` to `wanted`, ahead of `write`.
pub(super) fn preparation<'a>(
    write: &'a Write,
    live: &Snapshot,
    wanted: &Value,
) -> Result<Call<'a>, Error> {
    Ok(json_patch(
        call(write, false),
        &Preconditions::at(live),
        operations(&json_patch::diff(&live.decode()?, wanted)),
    ))
}

fn call(write: &Write, status: bool) -> Call<'_> {
    let call = Call::object(write.operation(), &write.0.target.kind, &write.0.target.key)
        .subresource(status.then_some("status"));
    let call = if write.0.dry_run {
        call.param("dryRun", "All")
    } else {
        call
    };
    if matches!(write.body(), Body::Delete(_)) {
        call
    } else {
        call.param("fieldManager", &write.0.manager)
    }
}

fn operations(changes: &[PatchOperation]) -> Vec<Value> {
    changes.iter().map(|operation| json!(operation)).collect()
}

fn json_patch<'a>(call: Call<'a>, preconditions: &Preconditions, changes: Vec<Value>) -> Call<'a> {
    let uid = preconditions
        .uid
        .iter()
        .map(|uid| json!({"op": "test", "path": "/metadata/uid", "value": uid}));
    // A stale `replace` of the version is a proper 409, where a failed `test` looks like any other bad patch.
    let version = preconditions
        .version
        .iter()
        .map(|version| json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version.as_str()}));
    let patch: Value = uid.chain(changes).chain(version).collect();
    call.sending(
        Method::PATCH,
        "application/json-patch+json",
        patch.to_string().into_bytes(),
    )
}

/// Serialises as `object` with the name and namespace of `target` and the preconditions of `preconditions`, and copies nothing.
struct Identified<'a> {
    object: &'a Value,
    target: &'a Target,
    preconditions: &'a Preconditions,
}

struct Metadata<'a>(&'a Identified<'a>);

impl Serialize for Identified<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Value::Object(fields) = self.object else {
            return self.object.serialize(json);
        };
        let mut map = json.serialize_map(None)?;
        map.serialize_entry("metadata", &Metadata(self))?;
        fields
            .iter()
            .filter(|(name, _)| *name != "metadata")
            .try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}

impl Serialize for Metadata<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Identified {
            object,
            target,
            preconditions,
        } = self.0;
        let identity = [
            (
                "name",
                Some(target.key.name()).filter(|name| !name.is_empty()),
            ),
            ("namespace", target.key.namespace()),
            ("uid", preconditions.uid.as_deref()),
            (
                "resourceVersion",
                preconditions.version.as_ref().map(Version::as_str),
            ),
        ];
        let mut map = json.serialize_map(None)?;
        for (name, value) in identity.iter().filter(|(_, value)| value.is_some()) {
            map.serialize_entry(name, value)?;
        }
        let given = object["metadata"].as_object().into_iter().flatten();
        for (name, value) in
            given.filter(|(name, _)| identity.iter().all(|(other, _)| name != other))
        {
            map.serialize_entry(name, value)?;
        }
        map.end()
    }
}

/// Finalizers that our manager once applied, perhaps in an earlier operator, would go if this apply left them out.
fn keep_finalizers(object: &mut Value, write: &Write, live: &Snapshot) -> Result<(), Error> {
    let entries = live.managed_fields()?;
    let applied = entries
        .iter()
        .filter(|entry| entry.is_applied() && entry.is_of(&write.0.manager, false));
    let trees: Vec<Value> = applied.map(ManagedFields::tree).collect();
    let owned = trees
        .iter()
        .filter_map(|tree| tree.pointer("/f:metadata/f:finalizers")?.as_object());
    for member in owned
        .flat_map(|set| set.keys())
        .filter_map(|key| serde_json::from_str(key.strip_prefix("v:")?).ok())
    {
        let finalizers = metadata_mut(object)
            .map(|metadata| metadata.entry("finalizers").or_insert_with(|| json!([])));
        if let Some(Value::Array(finalizers)) = finalizers
            && !finalizers.contains(&member)
        {
            finalizers.push(member);
        }
    }
    Ok(())
}

/// Leaves out the empty values that the server stores as absent and yet counts as a change, on every apply.
fn drop_restless_values(
    object: &mut Cow<'_, Value>,
    kind: &Kind,
    live: Option<&Snapshot>,
) -> Result<(), Error> {
    let is_empty = |value: &Value| value.is_null() || *value == json!({}) || *value == json!([]);
    if !kind.is_built_in() {
        let has_any = object["metadata"]
            .as_object()
            .is_some_and(|metadata| metadata.values().any(is_empty));
        if has_any && let Some(metadata) = metadata_mut(object.to_mut()) {
            metadata.retain(|_, value| !is_empty(value));
        }
        return Ok(());
    }
    // As a list key, "" is not the stored "TCP": each apply would add the port again.
    if has_empty_protocol(object) {
        drop_empty_protocols(object.to_mut(), "");
    }
    let rule_lists: &[&str] = match kind.name() {
        "NetworkPolicy" => &["/spec/ingress", "/spec/egress"],
        "RoleBinding" | "ClusterRoleBinding" => &["/subjects"],
        _ => return Ok(()),
    };
    let object = object.to_mut();
    // Rules and selectors are replaced whole, so inside them empty is the same as absent.
    for part in ["/spec/podSelector", "/spec/ingress", "/spec/egress"] {
        object
            .pointer_mut(part)
            .into_iter()
            .for_each(drop_empty_lists_and_labels);
    }
    // An empty list is still needed to clear one that has items.
    let Some(live) = live.map(Snapshot::decode::<Value>).transpose()? else {
        return Ok(());
    };
    for path in rule_lists
        .iter()
        .filter(|path| live.pointer(path).is_none())
    {
        if object.pointer(path).is_some_and(is_empty)
            && let Some((parent, name)) = path.rsplit_once('/')
            && let Some(Value::Object(parent)) = object.pointer_mut(parent)
        {
            parent.remove(name);
        }
    }
    Ok(())
}

fn has_empty_protocol(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields
            .iter()
            .any(|(name, value)| name == "protocol" && value == "" || has_empty_protocol(value)),
        Value::Array(items) => items.iter().any(has_empty_protocol),
        _ => false,
    }
}

fn drop_empty_protocols(value: &mut Value, name: &str) {
    match value {
        Value::Object(fields) => {
            fields.retain(|field, value| !(name == "ports" && field == "protocol" && value == ""));
            fields.iter_mut().for_each(|(name, value)| {
                let list = if value.is_array() { name } else { "" };
                drop_empty_protocols(value, list);
            });
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| drop_empty_protocols(item, name)),
        _ => {}
    }
}

fn drop_empty_lists_and_labels(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| {
                *value != json!([]) && !(name == "matchLabels" && *value == json!({}))
            });
            fields.values_mut().for_each(drop_empty_lists_and_labels);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_empty_lists_and_labels),
        _ => {}
    }
}
