use serde_json::{Value, json};

/// The status that a healthy cluster would give `object`, if it is a kind of workload.
pub(super) fn status(object: &Value) -> Option<Value> {
    let now = json!(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(
        k8s_openapi::jiff::Timestamp::now()
    ));
    let conditions = |types: &[&str]| -> Value {
        types
            .iter()
            .map(|name| json!({"type": name, "status": "True", "lastTransitionTime": now}))
            .collect()
    };
    let (generation, spec) = (&object["metadata"]["generation"], &object["spec"]);
    let replicas = spec["replicas"].as_i64().unwrap_or(1);
    let mut status = json!({
        "observedGeneration": generation, "replicas": replicas, "readyReplicas": replicas, "availableReplicas": replicas,
    });
    match object["kind"].as_str()? {
        "ReplicaSet" => {}
        "Deployment" => {
            status["updatedReplicas"] = replicas.into();
            status["conditions"] = conditions(&["Available", "Progressing"]);
        }
        "StatefulSet" => {
            for count in ["currentReplicas", "updatedReplicas"] {
                status[count] = replicas.into();
            }
            for revision in ["currentRevision", "updateRevision"] {
                status[revision] = format!("revision-{generation}").into();
            }
        }
        "DaemonSet" => {
            status = json!({
                "observedGeneration": generation, "desiredNumberScheduled": 1, "currentNumberScheduled": 1,
                "updatedNumberScheduled": 1, "numberReady": 1, "numberAvailable": 1,
            });
        }
        "Job" => {
            status = json!({
                "startTime": object["status"].get("startTime").unwrap_or(&now), "completionTime": now,
                "succeeded": spec["completions"].as_i64().unwrap_or(1),
                "conditions": conditions(&["SuccessCriteriaMet", "Complete"]),
            });
        }
        "Pod" => {
            status =
                json!({"phase": "Running", "conditions": conditions(&["ContainersReady", "Ready"])})
        }
        "PersistentVolumeClaim" => status = json!({"phase": "Bound"}),
        _ => return None,
    }
    Some(status)
}
