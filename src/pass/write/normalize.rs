//! Adjusts the body of an apply where sending it as the caller wrote it would do harm.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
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

/// Moves the values in a Secret's `stringData` to its `data`, as the API server would.
///
/// The API server does that only after it has recorded who owns what. We would own no key of `data`,
/// and so a key that we stopped stating would never be removed.
pub(super) fn encode_string_data(
    secret: &mut Cow<'_, Value>,
    manager: &str,
    live: Option<&Snapshot>,
) -> Result<(), Error> {
    let mut encoded = serde_json::Map::new();
    match (&secret["stringData"], &secret["data"]) {
        (Value::Object(texts), Value::Object(_) | Value::Null) => {
            for (key, text) in texts {
                // The API server gets to refuse a malformed Secret in its own words.
                let Some(text) = text.as_str() else {
                    return Ok(());
                };
                encoded.insert(key.clone(), BASE64_STANDARD.encode(text).into());
            }
        }
        // An apply that stops stating `data` removes all of it, unless somebody else owns a key.
        // Other managers' keys from `stringData` have no owner, and an empty `data` protects them.
        (Value::Null, Value::Null) if others_use_string_data(manager, live)? => {}
        _ => return Ok(()),
    }
    json_patch::merge(
        secret.to_mut(),
        &json!({"stringData": null, "data": encoded}),
    );
    Ok(())
}

fn others_use_string_data(manager: &str, live: Option<&Snapshot>) -> Result<bool, Error> {
    let entries = live.map(Snapshot::managed_fields).transpose()?;
    let mut entries = entries.iter().flatten();
    Ok(entries.any(|entry| entry.manager != manager && entry.fields.contains(r#""f:stringData""#)))
}

/// Removes the empty values that stand for a field which Kubernetes or another controller fills in.
///
/// An apply would erase what has been filled in. Only known fields are treated so, because elsewhere
/// an empty value is a demand: `ingress: []` in a NetworkPolicy must undo anybody's additions.
pub(super) fn drop_placeholders(object: &mut Value, kind: &Kind) {
    if !kind.is_built_in() {
        return;
    }
    let (parent, name) = match kind.name() {
        "ClusterRole" if object["aggregationRule"].is_object() => ("", "rules"),
        "PersistentVolumeClaim" => ("/spec", "volumeName"),
        "Pod" => ("/spec", "nodeName"),
        "APIService" => ("/spec", "caBundle"),
        "CustomResourceDefinition" => ("/spec/conversion/webhook/clientConfig", "caBundle"),
        "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => {
            let webhooks = object.get_mut("webhooks").and_then(Value::as_array_mut);
            for webhook in webhooks.into_iter().flatten() {
                drop_if_blank(webhook, "/clientConfig", "caBundle");
            }
            return;
        }
        _ => return,
    };
    drop_if_blank(object, parent, name);
}

fn drop_if_blank(object: &mut Value, parent: &str, name: &str) {
    if let Some(Value::Object(fields)) = object.pointer_mut(parent)
        && fields
            .get(name)
            .is_some_and(|value| value == "" || is_empty(value))
    {
        fields.remove(name);
    }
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
