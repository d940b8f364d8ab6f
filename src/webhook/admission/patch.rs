//! Turns a mutator's object into a patch that holds only what the mutator has changed.

use json_patch::{Patch, PatchOperation};
use serde_json::Value;

use crate::{
    error::Result,
    object::{Object, Snapshot},
    pass::write::changes_between,
};

/// Returns the patch that makes in `raw` the changes from `decoded` to `mutated`, or `None` if there
/// are none. `decoded` is `raw` as its Rust type holds it.
pub(super) fn between<K: Object>(
    raw: &Snapshot,
    decoded: &K,
    mutated: &K,
) -> Result<Option<Patch>> {
    let before = serde_json::to_value(decoded)?;
    let after = serde_json::to_value(mutated)?;
    if before == after {
        return Ok(None);
    }
    let raw: Value = raw.decode()?;
    let whole = changes_between(raw.clone(), &before, after.clone());

    // A section that `raw` lacks is added with all that the Rust type has filled in. Those defaults
    // are left out, unless the section cannot do without them.
    let mut trimmed = whole.clone();
    for operation in &mut trimmed.0 {
        if let PatchOperation::Add(add) = operation
            && let Some(defaults) = before.pointer(add.path.as_str())
            && raw.pointer(add.path.as_str()).is_none()
        {
            remove_unchanged(&mut add.value, defaults);
        }
    }
    if trimmed != whole && leads_to::<K>(raw, &trimmed, &after) {
        return Ok(Some(trimmed));
    }
    Ok((!whole.is_empty()).then_some(whole))
}

fn remove_unchanged(added: &mut Value, defaults: &Value) {
    let (Value::Object(added), Value::Object(defaults)) = (added, defaults) else {
        return;
    };
    added.retain(|name, value| defaults.get(name) != Some(value));
    for (name, value) in added {
        if let Some(defaults) = defaults.get(name) {
            remove_unchanged(value, defaults);
        }
    }
}

/// Returns `true` if the Rust type reads `raw`, once it is patched, as `wanted`.
fn leads_to<K: Object>(mut raw: Value, patch: &Patch, wanted: &Value) -> bool {
    if json_patch::patch(&mut raw, patch).is_err() {
        return false;
    }
    let encoded = serde_json::from_value::<K>(raw).and_then(serde_json::to_value);
    encoded.is_ok_and(|encoded| encoded == *wanted)
}
