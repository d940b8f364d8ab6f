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

/// Writes a made-up `status` by passing a merge patch to `send`.
///
/// Kubernetes 1.30 refuses `SuccessCriteriaMet` on an ordinary Job, and later versions require it. So
/// after that refusal, the status is sent again without the condition.
pub(super) async fn write<T, F>(mut status: Value, send: impl Fn(Value) -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    match send(json!({"status": status})).await {
        Err(error) if remove_refused_condition(&mut status, &error) => {
            send(json!({"status": status})).await
        }
        result => result,
    }
}

/// Removes `SuccessCriteriaMet` from `status` if `refusal` objects to it. Returns `true` if it has.
fn remove_refused_condition(status: &mut Value, refusal: &Error) -> bool {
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
