//! The fields that a write changes, a line for each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    object::{Kind, Snapshot},
    pass::write::{Body, Write},
};

const SERVER_METADATA: [&str; 6] = [
    "creationTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];
/// What a Service is given, and in a dry run only as a placeholder.
const ALLOCATED: [&str; 4] = [
    ".clusterIP",
    ".clusterIPs[",
    ".nodePort",
    ".healthCheckNodePort",
];

/// Shows what is sent and not the answer, which is full of defaults and placeholders.
pub(super) fn creation(write: &Write) -> Vec<String> {
    let (Body::Create(sent) | Body::Apply(sent) | Body::Update(sent)) = write.body() else {
        return Vec::new();
    };
    let mut sent = sent.clone();
    if let Some(Value::Object(metadata)) = sent.get_mut("metadata") {
        metadata
            .retain(|name, _| name != "name" && name != "namespace" && name != "ownerReferences");
    }
    lines(
        write.target().kind(),
        &BTreeMap::new(),
        &fields(sent, false),
    )
}

pub(super) fn change(before: &Snapshot, after: &Snapshot, status: bool) -> Vec<String> {
    let kind = before.target().kind();
    let [before, mut after] =
        [before, after].map(|object| fields(object.decode().unwrap_or_default(), status));
    if kind.is("v1", "Service") {
        after.retain(|path, _| {
            before.contains_key(path) || !ALLOCATED.iter().any(|field| path.contains(field))
        });
    }
    lines(kind, &before, &after)
}

fn lines(
    kind: &Kind,
    before: &BTreeMap<String, Value>,
    after: &BTreeMap<String, Value>,
) -> Vec<String> {
    // An annotation may hold the whole Secret, as `kubectl apply` leaves it.
    let is_hidden = |path: &str| {
        kind.is_secret()
            && (path.starts_with("metadata.annotations")
                || !path.starts_with("metadata.") && path != "type")
    };
    let mut lines = Vec::new();
    for path in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (before.get(path), after.get(path));
        for (mark, value) in [('-', old), ('+', new)].into_iter().filter(|_| old != new) {
            let shown = value.map(|value| {
                if is_hidden(path) {
                    "(hidden)".into()
                } else {
                    value.to_string()
                }
            });
            lines.extend(shown.map(|shown| format!("{mark} {path}: {shown}")));
        }
    }
    lines
}

/// The leaves of an object by their paths, or those of its status.
fn fields(mut object: Value, status: bool) -> BTreeMap<String, Value> {
    if let Value::Object(parts) = &mut object {
        parts.retain(|name, _| {
            if status {
                name == "status"
            } else {
                name != "apiVersion" && name != "kind"
            }
        });
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, _| !SERVER_METADATA.contains(&name.as_str()));
    }
    let mut leaves = BTreeMap::new();
    flatten(String::new(), object, &mut leaves);
    leaves.retain(|path, _| {
        !matches!(path.as_str(), "" | "metadata" | "status")
            && !path.ends_with(".lastTransitionTime")
    });
    leaves
}

fn flatten(path: String, value: Value, leaves: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(members) if !members.is_empty() => {
            for (name, member) in members {
                let step = match name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
                {
                    true if path.is_empty() => name,
                    true if !name.is_empty() => format!(".{name}"),
                    _ => format!("[{}]", Value::from(name)),
                };
                flatten(format!("{path}{step}"), member, leaves);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            items
                .into_iter()
                .enumerate()
                .for_each(|(index, item)| flatten(format!("{path}[{index}]"), item, leaves));
        }
        Value::Null => {}
        leaf => _ = leaves.insert(path, leaf),
    }
}
