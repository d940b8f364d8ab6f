//! Repairs a primary whose `managedFields` make the API server refuse every apply.
//!
//! During an apply, the server converts the object to the API version of each `managedFields`
//! entry, and checks it against the schema of that version. The conversion strategy `None` changes
//! only `apiVersion`. So the check fails once the object has a field that an entry's version lacks.

use lapstrake::{Context, Error, ErrorKind, ManagedFields, Snapshot};
use serde_json::{Value, json};

use super::{
    super::own_events::{Mode, OwnEventsExt},
    writes::untyped_primary,
};

/// Moves the `managedFields` entries of `live` to the API version that the controller uses. Every
/// manager keeps its fields. Returns `false` if no entry has another version.
pub(super) async fn repair(cx: &Context, live: &Snapshot) -> Result<bool, Error> {
    let kind = live.target().kind();
    let entries = live.managed_fields()?;
    if entries
        .iter()
        .all(|entry| entry.api_version == kind.api_version())
    {
        return Ok(false);
    }
    let primary = untyped_primary(cx);
    let patch = json!({"metadata": {
        "resourceVersion": live.version().as_str(),
        "managedFields": at_version(&entries, kind.api_version()),
    }});
    // The matcher ignores `managedFields`, and would skip these writes.
    let moved = cx
        .merge_patch(&primary, patch)
        .of_kind(kind)
        .mode(Mode::Force);
    match moved.await {
        // The `status` subresource ignores `managedFields` in a request. But any patch makes the
        // server drop the entries that it cannot process, and that needs no further permission.
        Err(error) if error.kind() == ErrorKind::Forbidden => {
            let empty = cx.merge_patch(&primary, json!({})).of_kind(kind).status();
            empty.mode(Mode::Force).await?
        }
        result => result?,
    };
    tracing::info!(object = %cx.primary(), "repaired managedFields of another API version");
    Ok(true)
}

/// Returns `entries` as JSON, all with `api_version`. Entries that differed only in their version
/// are joined, because the API server would keep only one of them.
fn at_version(entries: &[ManagedFields], api_version: &str) -> Vec<Value> {
    let mut moved: Vec<Value> = Vec::new();
    for entry in entries {
        let twin = moved.iter_mut().find(|other| {
            other["manager"] == entry.manager
                && other["operation"] == entry.operation
                && other["subresource"] == entry.subresource
        });
        match twin {
            Some(twin) => json_patch::merge(twin, &json!({"fieldsV1": entry.tree()})),
            None => moved.push(json!({
                "manager": entry.manager,
                "operation": entry.operation,
                "subresource": entry.subresource,
                "apiVersion": api_version,
                "time": Some(&entry.time).filter(|time| !time.is_empty()),
                "fieldsType": "FieldsV1",
                "fieldsV1": entry.tree(),
            })),
        }
    }
    moved
}
