//! Hands the fields that our field manager wrote by create or update over to its apply.
//!
//! The API server keeps separate `managedFields` entries for a manager's applies and for its other
//! writes. An apply removes a field that it leaves out only if no other entry owns that field. So
//! without a handover, a field that we once set by create or update could never be removed.

use serde_json::{Map, Value, json};

use super::{Write, body::metadata_mut};
use crate::{
    error::Error,
    object::{ManagedFields, Snapshot},
};

/// These fields of `metadata` are never handed over. An apply must not drop a finalizer, and an
/// apply without `.owned()` must not drop the owner reference that a create has set.
const NEVER_HANDED_OVER: [&str; 2] = ["f:finalizers", "f:ownerReferences"];

/// The fields of one `managedFields` entry, as two trees in the `FieldsV1` format.
struct Split {
    /// The fields that the apply takes over.
    handed_over: Value,
    /// The fields that stay in the entry.
    kept: Value,
}

impl Write {
    /// Returns `true` if this write is an apply, and the `managedFields` entries in `live` show that
    /// its field manager has also written fields by create or update.
    ///
    /// The apply takes those fields over and removes the ones that it leaves out. It may therefore
    /// change an object that seems to match it, and a layer must not skip it.
    pub fn inherits_fields_of(&self, live: &[ManagedFields]) -> bool {
        self.body().is_apply()
            && live
                .iter()
                .any(|entry| self.split_managed_fields(entry).is_some())
    }

    /// Divides the fields of `entry`, or returns `None` if it has none to hand over to this write.
    fn split_managed_fields(&self, entry: &ManagedFields) -> Option<Split> {
        if entry.is_applied()
            || !entry.is_of(self.manager(), self.is_status())
            || entry.api_version != self.target().kind.api_version()
        {
            return None;
        }
        let mut handed_over: Map<String, Value> = entry.fields.parse().ok()?;
        let mut kept = json!({});
        if let Some(Value::Object(metadata)) = handed_over.get_mut("f:metadata") {
            for name in NEVER_HANDED_OVER {
                if let Some(fields) = metadata.remove(name) {
                    kept["f:metadata"][name] = fields;
                }
            }
            if metadata.is_empty() {
                handed_over.remove("f:metadata");
            }
        }
        if handed_over.is_empty() {
            return None;
        }
        Some(Split {
            handed_over: handed_over.into(),
            kept,
        })
    }
}

/// Returns `live` with the `managedFields` that it must have before `write` is sent, or `None` if
/// no handover is needed or `live` is not the full object.
pub(super) fn handed_over(write: &Write, live: &Snapshot) -> Result<Option<Value>, Error> {
    if !write.body().is_apply() || !live.is_whole() || !live.may_have_been_updated() {
        return Ok(None);
    }
    let entries = live.managed_fields()?;
    if !write.inherits_fields_of(&entries) {
        return Ok(None);
    }
    let Ok(Value::Array(stored)) = live.managed_fields_json().parse() else {
        return Ok(None);
    };

    let mut applied_fields = json!({});
    let mut new_entries = Vec::new();
    for (entry, mut as_stored) in entries.iter().zip(stored) {
        if entry.is_applied() && entry.is_of(write.manager(), write.is_status()) {
            add_fields(&mut applied_fields, entry.tree());
        } else if let Some(Split { handed_over, kept }) = write.split_managed_fields(entry) {
            add_fields(&mut applied_fields, handed_over);
            if kept != json!({}) {
                as_stored["fieldsV1"] = kept;
                new_entries.push(as_stored);
            }
        } else {
            new_entries.push(as_stored);
        }
    }
    new_entries.push(json!({
        "manager": write.manager(),
        "operation": "Apply",
        "apiVersion": write.target().kind.api_version(),
        "fieldsType": "FieldsV1",
        "fieldsV1": applied_fields,
        "subresource": if write.is_status() { "status" } else { "" },
    }));

    let mut object = live.decode()?;
    if let Some(metadata) = metadata_mut(&mut object) {
        metadata.insert("managedFields".into(), new_entries.into());
    }
    Ok(Some(object))
}

/// Makes the `FieldsV1` tree `into` the union of itself and `from`.
fn add_fields(into: &mut Value, from: Value) {
    let (Value::Object(into), Value::Object(from)) = (into, from) else {
        return;
    };
    for (name, fields) in from {
        add_fields(into.entry(name).or_insert_with(|| json!({})), fields);
    }
}
