//! Decides what a volume provisioner and a resizer would do next for a PersistentVolumeClaim.

use serde_json::{Value, json};

use super::step::Step;

/// Returns `true` if a new pod could mount `claim`.
pub(super) fn is_usable(claim: &Value) -> bool {
    claim["status"]["phase"] == "Bound" && claim["metadata"]["deletionTimestamp"].is_null()
}

/// Returns the requests that bring `claim` one step nearer to being bound at its requested size.
pub(super) fn next_steps(claim: &Value) -> Vec<Step> {
    let spec = &claim["spec"];
    let size = &spec["resources"]["requests"]["storage"];
    let is_settled = is_usable(claim) && claim["status"]["capacity"]["storage"] == *size;
    if is_settled || !claim["metadata"]["deletionTimestamp"].is_null() {
        return Vec::new();
    }

    let uid = claim["metadata"]["uid"].as_str().unwrap_or_default();
    let own_volume = format!("pvc-{uid}");
    let provision = Step::Provision(volume_for(claim, &own_volume, size));
    let report = Step::SetStatus(json!({
        "phase": "Bound",
        "accessModes": spec["accessModes"],
        "capacity": {"storage": size},
    }));
    match spec["volumeName"].as_str() {
        None => {
            let binding = json!({
                "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
                "spec": {"volumeName": own_volume},
            });
            vec![provision, Step::Patch(binding)]
        }
        Some(volume) if volume == own_volume => vec![provision, report],
        // The claim names a volume that is not ours to create or change.
        Some(_) => vec![report],
    }
}

/// Returns a PersistentVolume called `name` that is reserved for `claim`.
fn volume_for(claim: &Value, name: &str, size: &Value) -> Value {
    let metadata = &claim["metadata"];
    let spec = &claim["spec"];
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "capacity": {"storage": size},
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "storageClassName": spec["storageClassName"].as_str().unwrap_or_default(),
            "csi": {"driver": "testkit.lapstrake.invalid", "volumeHandle": name},
            "claimRef": {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "namespace": metadata["namespace"],
                "name": metadata["name"],
                "uid": metadata["uid"],
            },
        },
    })
}
