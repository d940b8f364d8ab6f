//! Hands the fields that our manager wrote by create or update over to its apply.
//!
//! The server files the two apart, even under one name, and an apply removes a field that it leaves out only if no
//! other entry has it. So such fields would stay for good.

use serde_json::{Map, Value, json};

use super::{Write, metadata_mut};
use crate::{
    error::Error,
    object::{ManagedFields, Snapshot},
};

/// Left where they are: no apply may drop a finalizer, and the first one that follows a create without `.owned()`
/// must not drop an owner.
const KEPT: [&str; 2] = ["f:finalizers", "f:ownerReferences"];

impl Write {
    /// Whether this is an apply whose manager has also written fields of `live` by create or update. The apply takes
    /// those over and removes any that it leaves out, so it may change an object that seems to match it.
    pub fn inherits_fields_of(&self, live: &[ManagedFields]) -> bool {
        matches!(self.body(), super::Body::Apply(_))
            && live
                .iter()
                .any(|entry| self.split_managed_fields(entry).is_some())
    }

    /// Splits an entry into the fields to hand over and those to keep, if there are any of the first.
    fn split_managed_fields(&self, entry: &ManagedFields) -> Option<[Value; 2]> {
        if entry.is_applied()
            || !entry.is_of(&self.0.manager, self.0.status)
            || entry.api_version != self.0.target.kind.api_version()
        {
            return None;
        }
        let (mut given, mut kept) = (entry.fields.parse::<Map<String, Value>>().ok()?, json!({}));
        if let Some(Value::Object(metadata)) = given.get_mut("f:metadata") {
            for name in KEPT {
                if let Some(fields) = metadata.remove(name) {
                    kept["f:metadata"][name] = fields;
                }
            }
            if metadata.is_empty() {
                given.remove("f:metadata");
            }
        }
        (!given.is_empty()).then(|| [given.into(), kept])
    }
}

/// The object with its `managedFields` as they should be before `write`, or `None` if they already are.
pub(super) fn handed_over(write: &Write, live: &Snapshot) -> Result<Option<Value>, Error> {
    if !matches!(write.body(), super::Body::Apply(_)) || !live.may_have_been_updated() {
        return Ok(None);
    }
    let entries = live.managed_fields()?;
    if !write.inherits_fields_of(&entries) {
        return Ok(None);
    }
    let Ok(Value::Array(stored)) = live.managed_fields_json().parse() else {
        return Ok(None);
    };
    let (mut object, mut raw) = (live.decode()?, Vec::new());
    let mut applied = json!({
        "manager": write.manager(), "operation": "Apply", "apiVersion": write.0.target.kind.api_version(),
        "fieldsType": "FieldsV1", "fieldsV1": {}, "subresource": if write.0.status { "status" } else { "" },
    });
    for (entry, mut as_stored) in entries.iter().zip(stored) {
        if entry.is_applied() && entry.is_of(&write.0.manager, write.0.status) {
            unite(&mut applied["fieldsV1"], entry.tree());
        } else if let Some([given, kept]) = write.split_managed_fields(entry) {
            unite(&mut applied["fieldsV1"], given);
            if kept != json!({}) {
                as_stored["fieldsV1"] = kept;
                raw.push(as_stored);
            }
        } else {
            raw.push(as_stored);
        }
    }
    raw.push(applied);
    metadata_mut(&mut object).map(|metadata| metadata.insert("managedFields".into(), raw.into()));
    Ok(Some(object))
}

fn unite(into: &mut Value, from: Value) {
    let (Some(into), Value::Object(from)) = (into.as_object_mut(), from) else {
        return;
    };
    for (name, fields) in from {
        unite(into.entry(name).or_insert_with(|| json!({})), fields);
    }
}
