//! Adjusts the body of an apply where sending it as the caller wrote it would do harm.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::body::metadata_mut;
use crate::{
    error::Error,
    object::{Kind, Snapshot},
};

/// Adds to `object` the finalizers of `live` that `manager` has applied before.
///
/// An earlier version of the operator may have added its finalizer by apply. An apply to the
/// primary that left the finalizer out would remove it, and the cleanup would never run.
pub(super) fn keep_finalizers(
    object: &mut Value,
    manager: &str,
    live: &Snapshot,
) -> Result<(), Error> {
    for finalizer in applied_finalizers(manager, live)? {
        let Some(metadata) = metadata_mut(object) else {
            break;
        };
        let finalizers = metadata.entry("finalizers").or_insert_with(|| json!([]));
        if let Value::Array(finalizers) = finalizers
            && !finalizers.contains(&finalizer)
        {
            finalizers.push(finalizer);
        }
    }
    Ok(())
}

fn applied_finalizers(manager: &str, live: &Snapshot) -> Result<Vec<Value>, Error> {
    let mut finalizers = Vec::new();
    for entry in live.managed_fields()? {
        if !entry.is_applied() || !entry.is_of(manager, false) {
            continue;
        }
        let tree = entry.tree();
        let Some(Value::Object(members)) = tree.pointer("/f:metadata/f:finalizers") else {
            continue;
        };
        // In `managedFields`, a member of a set is written as `v:` followed by its JSON.
        for member in members.keys().filter_map(|key| key.strip_prefix("v:")) {
            if let Ok(finalizer) = serde_json::from_str(member) {
                finalizers.push(finalizer);
            }
        }
    }
    Ok(finalizers)
}

/// Removes the empty values that the API server does not store, but counts as a change.
///
/// An apply that holds such a value raises the object's resourceVersion every time it is sent.
pub(super) fn drop_unstored_values(
    object: &mut Cow<'_, Value>,
    kind: &Kind,
    live: Option<&Snapshot>,
) -> Result<(), Error> {
    if !kind.is_built_in() {
        drop_empty_metadata(object);
        return Ok(());
    }
    // The protocol is part of a port's list key. An empty one is stored as "TCP", so each apply
    // would take the port for a new one and add it again.
    if has_empty_protocol(object) {
        drop_empty_protocols(object.to_mut(), false);
    }
    match kind.name() {
        "NetworkPolicy" => {
            let object = object.to_mut();
            // Rules and selectors are replaced whole, so inside them empty means the same as absent.
            for path in ["/spec/podSelector", "/spec/ingress", "/spec/egress"] {
                if let Some(part) = object.pointer_mut(path) {
                    drop_empty_lists_and_labels(part);
                }
            }
            drop_needless_lists(object, &["/spec/ingress", "/spec/egress"], live)
        }
        "RoleBinding" | "ClusterRoleBinding" => {
            drop_needless_lists(object.to_mut(), &["/subjects"], live)
        }
        _ => Ok(()),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

fn drop_empty_metadata(object: &mut Cow<'_, Value>) {
    let metadata = object["metadata"].as_object();
    let has_empty_field = metadata.is_some_and(|metadata| metadata.values().any(is_empty));
    if has_empty_field && let Some(metadata) = metadata_mut(object.to_mut()) {
        metadata.retain(|_, value| !is_empty(value));
    }
}

/// Removes the empty lists at `paths` where `live` has no list. Where `live` has one, the empty
/// list is still needed to clear it.
fn drop_needless_lists(
    object: &mut Value,
    paths: &[&str],
    live: Option<&Snapshot>,
) -> Result<(), Error> {
    let Some(live) = live else {
        return Ok(());
    };
    let live: Value = live.decode()?;
    for path in paths {
        if live.pointer(path).is_none()
            && object.pointer(path).is_some_and(is_empty)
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
            .any(|(name, value)| (name == "protocol" && value == "") || has_empty_protocol(value)),
        Value::Array(items) => items.iter().any(has_empty_protocol),
        _ => false,
    }
}

/// Removes `protocol: ""` from the items of every list called `ports`. `in_ports` says whether
/// `value` is such a list or one of its items.
fn drop_empty_protocols(value: &mut Value, in_ports: bool) {
    match value {
        Value::Object(fields) => {
            if in_ports
                && fields
                    .get("protocol")
                    .is_some_and(|protocol| protocol == "")
            {
                fields.remove("protocol");
            }
            for (name, value) in fields {
                let is_ports = name == "ports" && value.is_array();
                drop_empty_protocols(value, is_ports);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_empty_protocols(item, in_ports);
            }
        }
        _ => {}
    }
}

/// Removes every empty list and every empty `matchLabels` below `value`.
fn drop_empty_lists_and_labels(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| match value {
                Value::Array(items) => !items.is_empty(),
                Value::Object(labels) if name == "matchLabels" => !labels.is_empty(),
                _ => true,
            });
            for value in fields.values_mut() {
                drop_empty_lists_and_labels(value);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_empty_lists_and_labels(item);
            }
        }
        _ => {}
    }
}
