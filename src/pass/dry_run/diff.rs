//! Describes what a write would change, as lines such as `+ spec.replicas: 3`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    object::{Kind, Snapshot},
    pass::write::{Body, Write},
};

/// The leaf values of an object, by paths such as `spec.ports[0].name`.
type Leaves = BTreeMap<String, Value>;

/// The fields of `metadata` that the API server maintains. A diff leaves them out.
const SERVER_METADATA: [&str; 6] = [
    "creationTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Parts of the paths of the addresses and ports that the API server allocates to a Service. In a
/// dry run the server allocates nothing, and fills these fields with placeholders.
const ALLOCATED_TO_SERVICES: [&str; 4] = [
    ".clusterIP",
    ".clusterIPs[",
    ".nodePort",
    ".healthCheckNodePort",
];

/// Returns the diff for a `write` that would create an object.
///
/// The diff shows the body of the request. The response is not used, because it is full of defaults
/// and placeholders.
pub(super) fn creation(write: &Write) -> Vec<String> {
    let (Body::Create(sent) | Body::Apply(sent) | Body::Update(sent)) = write.body() else {
        return Vec::new();
    };
    let mut sent = sent.clone();
    // The report's headings already name the object, and the primary that would create it.
    if let Some(Value::Object(metadata)) = sent.get_mut("metadata") {
        metadata
            .retain(|name, _| !matches!(name.as_str(), "name" | "namespace" | "ownerReferences"));
    }
    let kind = write.target().kind();
    diff_lines(kind, &Leaves::new(), &leaves_of(sent, false))
}

/// Returns the diff between two states of an object. If `only_status` is true, only their `status`
/// is compared.
pub(super) fn change(before: &Snapshot, after: &Snapshot, only_status: bool) -> Vec<String> {
    let kind = before.target().kind();
    let before = leaves_of(before.decode().unwrap_or_default(), only_status);
    let mut after = leaves_of(after.decode().unwrap_or_default(), only_status);
    if kind.is("v1", "Service") {
        after.retain(|path, _| before.contains_key(path) || !is_allocated(path));
    }
    diff_lines(kind, &before, &after)
}

/// Returns `true` if the API server allocates the value at `path` in a Service.
fn is_allocated(path: &str) -> bool {
    ALLOCATED_TO_SERVICES.iter().any(|part| path.contains(part))
}

/// Returns a `-` line for each old value and a `+` line for each new value, at every path where
/// `before` and `after` differ. The lines are sorted by path.
fn diff_lines(kind: &Kind, before: &Leaves, after: &Leaves) -> Vec<String> {
    let paths: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let mut lines = Vec::new();
    for path in paths {
        let old = before.get(path);
        let new = after.get(path);
        if old == new {
            continue;
        }
        if let Some(old) = old {
            lines.push(line('-', kind, path, old));
        }
        if let Some(new) = new {
            lines.push(line('+', kind, path, new));
        }
    }
    lines
}

/// Formats one line of a diff, and hides `value` if it could be confidential.
fn line(sign: char, kind: &Kind, path: &str, value: &Value) -> String {
    if kind.is_secret() && is_confidential(path) {
        format!("{sign} {path}: (hidden)")
    } else {
        format!("{sign} {path}: {value}")
    }
}

/// Returns `true` if the value at `path` in a Secret must not be shown.
fn is_confidential(path: &str) -> bool {
    // `kubectl apply` stores a copy of the whole Secret in an annotation.
    let is_annotation = path.starts_with("metadata.annotations");
    let is_content = !path.starts_with("metadata.") && path != "type";
    is_annotation || is_content
}

/// Returns the values in `object` that a diff compares. If `only_status` is true, those are only
/// the values in its `status`.
fn leaves_of(mut object: Value, only_status: bool) -> Leaves {
    if let Value::Object(members) = &mut object {
        if only_status {
            members.retain(|name, _| name == "status");
        } else {
            members.retain(|name, _| name != "apiVersion" && name != "kind");
        }
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, _| !SERVER_METADATA.contains(&name.as_str()));
    }
    let mut leaves = Leaves::new();
    flatten(String::new(), object, &mut leaves);
    leaves.retain(|path, _| {
        // The object itself, its `metadata` and its `status` are leaves only when they are empty.
        let is_empty_section = matches!(path.as_str(), "" | "metadata" | "status");
        // The `lastTransitionTime` of a condition would differ from one dry run to the next.
        !is_empty_section && !path.ends_with(".lastTransitionTime")
    });
    leaves
}

/// Adds the leaves of `value`, which is found at `path`, to `leaves`. An empty object or array
/// counts as a leaf, and a null counts as absent.
fn flatten(path: String, value: Value, leaves: &mut Leaves) {
    match value {
        Value::Object(members) if !members.is_empty() => {
            for (name, member) in members {
                flatten(member_path(&path, name), member, leaves);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.into_iter().enumerate() {
                flatten(format!("{path}[{index}]"), item, leaves);
            }
        }
        Value::Null => {}
        leaf => {
            leaves.insert(path, leaf);
        }
    }
}

/// Returns the path of the member called `name` in the object at `parent`. A name that would make
/// the path ambiguous is quoted, as in `metadata.labels["example.com/site"]`.
fn member_path(parent: &str, name: String) -> String {
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if is_plain && parent.is_empty() {
        name
    } else if is_plain && !name.is_empty() {
        format!("{parent}.{name}")
    } else {
        format!("{parent}[{}]", Value::from(name))
    }
}
