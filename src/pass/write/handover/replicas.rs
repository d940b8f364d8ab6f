//! Decides whether a replica count keeps its value when an apply stops stating it.
//!
//! An operator stops stating `spec.replicas` in order to leave it to an autoscaler. The autoscaler
//! owns the field only once it has changed it, and until then the apply would reset it.

use serde_json::Value;

use super::{
    super::field_set::{self, Path, path_of},
    Body, Write, WriteState,
};
use crate::{
    error::Error,
    object::{ManagedFields, Snapshot},
};

/// The built-in kinds that have the `scale` subresource.
const SCALABLE: [&str; 4] = [
    "Deployment",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
];

pub(super) fn path() -> Path {
    path_of(&["spec", "replicas"])
}

/// Returns `true` if `write` is an apply that leaves out a replica count which our manager owns.
pub(super) fn are_dropped(write: &Write, entries: &[ManagedFields]) -> bool {
    let owns_replicas = |entry: &ManagedFields| {
        entry.is_of(write.manager(), false)
            && entry.fields.contains(r#""f:replicas""#)
            && field_set::contains(&entry.tree(), &path())
    };
    are_unstated(write) && entries.iter().any(owns_replicas)
}

fn are_unstated(write: &Write) -> bool {
    let Body::Apply(stated) = write.body() else {
        return false;
    };
    let kind = &write.target().kind;
    let may_scale = !kind.is_built_in() || SCALABLE.contains(&kind.name());
    may_scale && !write.is_status() && stated["spec"].get("replicas").is_none()
}

/// Returns `true` if the outcome of `write` depends on whether its custom kind can be scaled, and
/// discovery has not yet been asked.
pub(in super::super) fn needs_scale_discovery(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
) -> Result<bool, Error> {
    if state.has_scale.is_some() || write.target().kind.is_built_in() || !are_unstated(write) {
        return Ok(false);
    }
    Ok(are_dropped(write, &live.managed_fields()?))
}

/// Returns the replica count of `live` if `write` stops stating it and it must stay. `entries` are
/// the `managedFields` of `live`.
pub(in super::super) fn kept_replicas(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
    entries: &[ManagedFields],
) -> Result<Option<u64>, Error> {
    let has_scale = write.target().kind.is_built_in() || state.has_scale == Some(true);
    if !has_scale || !are_dropped(write, entries) {
        return Ok(None);
    }
    let object: Value = live.decode()?;
    // A HorizontalPodAutoscaler leaves a workload with no replicas alone, so a zero that stayed
    // would stay for good. An operator that stops stating zero wants the workload to run again.
    Ok(object["spec"]["replicas"]
        .as_u64()
        .filter(|count| *count > 0))
}
