//! Labels a dependent with its primary's slot, so that only one replica is sent its events.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Write;
use crate::{
    cache::{ANY_SLOT, Division, SLOT_LABEL, Watch},
    object::{Kind, Slot},
};

/// Adds the label to the object of `write`, if the write sets the object's owner and some watch
/// selects by the label. The write must have been observed.
pub(super) fn add_to(write: &mut Write) {
    let selects_by_label = |watch: &Watch| {
        let division = watch.scope().division.as_ref();
        division.is_some_and(Division::uses_label)
    };
    // `Write::watches` is empty in a dry run, which must show the label too.
    if write.is_status() || !write.parts().watches.iter().any(selects_by_label) {
        return;
    }
    let parts = write.parts_mut();
    let Some(owner) = &parts.owner else {
        return;
    };
    let Some(object) = Arc::make_mut(&mut parts.body).object_mut() else {
        return;
    };
    if takes_labels_of_its_pods(&parts.target.kind, object) {
        return;
    }
    let live = parts.known.object();
    let stored = live.and_then(|live| live.labels().remove(SLOT_LABEL));
    let value = match stored {
        Some(stored) if stored == ANY_SLOT => stored,
        _ => Slot::of(&owner.primary.key).to_string(),
    };
    json_patch::merge(
        object,
        &json!({"metadata": {"labels": {SLOT_LABEL: value}}}),
    );
}

/// Returns `true` if the API server will give `object` the labels of its pod template, which it does
/// only if the object has none of its own.
fn takes_labels_of_its_pods(kind: &Kind, object: &Value) -> bool {
    let labels = object["metadata"]["labels"].as_object();
    (kind.is("batch/v1", "Job") || kind.is("v1", "ReplicationController"))
        && labels.is_none_or(|labels| labels.is_empty())
}
