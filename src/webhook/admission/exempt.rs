//! Recognises the updates that an object's deletion or migration depends on.

use serde_json::{Value, json};

use super::wire::Request;
use crate::{
    object::{Object, Snapshot},
    webhook::migration::MANAGER,
};

/// Returns `true` if the update from `old` to `new` changes finalizers or removes ownerReferences,
/// and does nothing else. Controllers and the garbage collector make such updates to let an object go.
pub(super) fn only_lets_go<K: Object>(old: &Snapshot, new: &Snapshot) -> bool {
    // Most updates change neither, and are told apart without decoding the objects.
    if old.finalizer_count() == new.finalizer_count() && old.owners().len() == new.owners().len() {
        return false;
    }
    if let (Ok(old), Ok(new)) = (old.decode(), new.decode())
        && differ_only_in_holds(old, new)
    {
        return true;
    }
    // A client with types of its own, as in Go, sends back empty fields that were not stored.
    match (old.decode::<K>(), new.decode::<K>()) {
        (Ok(old), Ok(new)) => {
            let as_json = |object: K| serde_json::to_value(object).ok();
            let objects = as_json(old).zip(as_json(new));
            objects.is_some_and(|(old, new)| differ_only_in_holds(old, new))
        }
        _ => false,
    }
}

fn differ_only_in_holds(mut old: Value, mut new: Value) -> bool {
    let old_owners = take_holds(&mut old);
    let new_owners = take_holds(&mut new);
    new_owners.iter().all(|owner| old_owners.contains(owner)) && old == new
}

/// Removes the finalizers, the ownerReferences and the server's own counters from `object`, and
/// returns the ownerReferences.
fn take_holds(object: &mut Value) -> Vec<Value> {
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
        return Vec::new();
    };
    for field in ["finalizers", "generation", "resourceVersion"] {
        metadata.remove(field);
    }
    match metadata.remove("ownerReferences").unwrap_or(json!([])) {
        Value::Array(owners) => owners,
        other => vec![other],
    }
}

/// Returns `true` if `request` is a migration's, and changes at most `managedFields` and the versions
/// in ownerReferences. Anybody can use the migration's name, so the name alone exempts nothing.
pub(super) fn only_migrates(request: &Request) -> bool {
    if request.field_manager.as_deref() != Some(MANAGER) {
        return false;
    }
    let essence = |object: &Snapshot| {
        let mut object: Value = object.decode().ok()?;
        let metadata = object.get_mut("metadata")?.as_object_mut()?;
        metadata.remove("managedFields");
        let owners = metadata.get_mut("ownerReferences");
        for owner in owners.and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::String(api_version)) = owner.get_mut("apiVersion") {
                api_version.truncate(api_version.find('/').unwrap_or(api_version.len()));
            }
        }
        Some(object)
    };
    let old = request.old.as_ref().and_then(essence);
    old.is_some() && old == essence(&request.object)
}
