//! Checks that a new StatefulSet will take back the pods of the one that it replaces.

use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use crate::object::Snapshot;

/// Returns the reason why `desired` would lose or disown pods of the StatefulSet `live`, if any.
pub(super) fn check_pods_are_kept(desired: &Value, live: &Snapshot) -> Result<(), String> {
    let new = StatefulSetSpec::deserialize(&desired["spec"])
        .map_err(|error| format!("the new spec cannot be read: {error}"))?;
    let live: StatefulSet = live.decode().map_err(|error| error.to_string())?;
    // The spec is an `Option` only in the types of Kubernetes before 1.37.
    let old: Option<&StatefulSetSpec> = Option::from(&live.spec);
    let old = old.cloned().unwrap_or_default();

    // The count is an autoscaler's or a person's, and would be lost with the old object.
    let count = old.replicas.unwrap_or(1);
    if new.replicas.is_none() && count != 1 {
        return Err(format!(
            "the new one does not state `spec.replicas`, so it would go from {count} pods to 1"
        ));
    }
    if new.selector == old.selector || count == 0 {
        return Ok(());
    }

    // A pod that the new selector misses would stay an orphan, and keep its successor's name.
    let selector = Selector::try_from(new.selector).map_err(|error| error.to_string())?;
    let labels = old.template.metadata.and_then(|meta| meta.labels);
    let status = live.status.unwrap_or_default();
    let all_pods_have_labels = status.observed_generation == live.metadata.generation
        && status.updated_replicas.unwrap_or(0) == status.replicas;
    if selector.matches(&labels.unwrap_or_default()) && all_pods_have_labels {
        return Ok(());
    }
    let reason = "the new selector may not match its pods, which could then not be taken back \
                  (add the labels to the pod template, let that roll out, and then change the \
                  selector)";
    Err(reason.into())
}
