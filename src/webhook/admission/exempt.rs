//! Recognises the updates that an object's deletion depends on.

use serde_json::{Value, json};

use crate::object::{Object, Snapshot};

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
