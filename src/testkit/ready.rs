//! Makes up the status of a healthy workload. The test control plane has no kubelet and no workload
//! controllers, so nothing else would ever mark a workload ready.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use crate::error::Error;

/// Returns the status that a healthy cluster would give to `object` once it is ready, or `None` if
/// the object's kind is not a known kind of workload.
pub(super) fn status(object: &Value) -> Option<Value> {
    let now = json!(Time(Timestamp::now()));
    let true_conditions = |types: &[&str]| -> Value {
        types
            .iter()
            .map(|name| json!({"type": name, "status": "True", "lastTransitionTime": now}))
            .collect()
    };
    let generation = &object["metadata"]["generation"];
    let spec = &object["spec"];
    let replicas = spec["replicas"].as_i64().unwrap_or(1);
    let all_replicas_ready = || {
        json!({
            "observedGeneration": generation,
            "replicas": replicas,
            "readyReplicas": replicas,
            "availableReplicas": replicas,
        })
    };

    let status = match object["kind"].as_str()? {
        "ReplicaSet" => all_replicas_ready(),
        "Deployment" => {
            let mut status = all_replicas_ready();
            status["updatedReplicas"] = replicas.into();
            status["conditions"] = true_conditions(&["Available", "Progressing"]);
            status
        }
        "StatefulSet" => {
            let revision = json!(format!("revision-{generation}"));
            let mut status = all_replicas_ready();
            status["currentReplicas"] = replicas.into();
            status["updatedReplicas"] = replicas.into();
            status["currentRevision"] = revision.clone();
            status["updateRevision"] = revision;
            status
        }
        "DaemonSet" => json!({
            "observedGeneration": generation,
            "desiredNumberScheduled": 1,
            "currentNumberScheduled": 1,
            "updatedNumberScheduled": 1,
            "numberReady": 1,
            "numberAvailable": 1,
        }),
        "Job" => json!({
            "startTime": object["status"].get("startTime").unwrap_or(&now),
            "completionTime": now,
            "succeeded": spec["completions"].as_i64().unwrap_or(1),
            "conditions": true_conditions(&["SuccessCriteriaMet", "Complete"]),
        }),
        "Pod" => json!({
            "phase": "Running",
            "conditions": true_conditions(&["ContainersReady", "Ready"]),
        }),
        "PersistentVolumeClaim" => json!({"phase": "Bound"}),
        _ => return None,
    };
    Some(status)
}

/// Removes from a Job's `status` the condition that `refusal` objects to. Returns `true` if it has, so
/// that the status is worth sending again.
///
/// Kubernetes 1.30 refuses `SuccessCriteriaMet` on an ordinary Job, and later versions require it.
pub(super) fn adapt_to_old_server(status: &mut Value, refusal: &Error) -> bool {
    let Some(Value::Array(conditions)) = status.get_mut("conditions") else {
        return false;
    };
    let count = conditions.len();
    if refusal
        .to_string()
        .contains("cannot set SuccessCriteriaMet")
    {
        conditions.retain(|condition| condition["type"] != "SuccessCriteriaMet");
    }
    conditions.len() < count
}
