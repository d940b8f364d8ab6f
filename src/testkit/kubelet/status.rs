//! Describes a pod as a kubelet would.
//!
//! Times, addresses and IDs are carried over from the pod's current status. Describing a pod twice
//! therefore gives the same status, and the kubelet's own write does not lead to another.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use super::step::items;

/// The exit code of a container that SIGTERM has ended.
pub(super) const TERMINATED: i32 = 143;

/// The node's address. It and the pods' addresses are in 198.18.0.0/15, which is reserved for tests.
pub(super) const NODE_IP: &str = "198.19.0.1";

/// How far a container, or all of a pod's main containers, have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Waiting,
    Running {
        is_ready: bool,
    },
    /// The containers have exited with this code.
    Exited(i32),
}

/// Returns a merge patch for the status of `pod`, whose main containers are at `stage`.
pub(super) fn describe(pod: &Value, stage: Stage) -> Value {
    let now = json!(Time(Timestamp::now()));
    let old = &pod["status"];
    let phase = match stage {
        Stage::Waiting => "Pending",
        Stage::Running { .. } => "Running",
        Stage::Exited(0) => "Succeeded",
        Stage::Exited(_) => "Failed",
    };
    let containers: Value = items(&pod["spec"]["containers"])
        .iter()
        .map(|spec| container(pod, spec, &old["containerStatuses"], stage, &now))
        .collect();
    let init_containers: Option<Value> = pod["spec"]["initContainers"].as_array().map(|specs| {
        let describe = |spec: &Value| {
            let is_sidecar = spec["restartPolicy"] == "Always";
            let stage = match stage {
                Stage::Waiting => stage,
                Stage::Running { .. } if is_sidecar => stage,
                _ => Stage::Exited(0),
            };
            container(pod, spec, &old["initContainerStatuses"], stage, &now)
        };
        specs.iter().map(describe).collect()
    });

    let mut status = json!({
        "phase": phase,
        "observedGeneration": pod["metadata"]["generation"],
        "startTime": or(&old["startTime"], &now),
        "hostIP": NODE_IP,
        "hostIPs": [{"ip": NODE_IP}],
        "conditions": conditions(pod, stage, &now),
        "containerStatuses": containers,
        "initContainerStatuses": init_containers,
    });
    if stage != Stage::Waiting && old["podIP"].is_null() {
        let address = next_address();
        status["podIP"] = json!(address);
        status["podIPs"] = json!([{"ip": address}]);
    }
    status
}

fn next_address() -> Ipv4Addr {
    static NEXT: AtomicU16 = AtomicU16::new(1);
    let [high, low] = NEXT.fetch_add(1, Relaxed).to_be_bytes();
    Ipv4Addr::new(198, 18, high, low)
}

/// Returns the pod's conditions. Those of other writers, such as readiness gates, are kept.
fn conditions(pod: &Value, stage: Stage, now: &Value) -> Vec<Value> {
    let mut conditions = items(&pod["status"]["conditions"]).to_vec();
    let is_open = |gate: &Value| {
        let opens = |it: &Value| it["type"] == gate["conditionType"] && it["status"] == "True";
        conditions.iter().any(opens)
    };
    let are_gates_open = items(&pod["spec"]["readinessGates"]).iter().all(is_open);

    // Each of these is the reason why a condition is false, or `None` if the condition is true.
    let containers_unready = match stage {
        Stage::Running { is_ready: true } => None,
        Stage::Waiting | Stage::Running { .. } => Some("ContainersNotReady"),
        Stage::Exited(0) => Some("PodCompleted"),
        Stage::Exited(_) => Some("PodFailed"),
    };
    let unready = containers_unready.or((!are_gates_open).then_some("ReadinessGatesNotReady"));
    let awaits_init = stage == Stage::Waiting && !items(&pod["spec"]["initContainers"]).is_empty();
    let uninitialized = awaits_init.then_some("ContainersNotInitialized");
    let no_sandbox = (!matches!(stage, Stage::Running { .. })).then_some("");

    for (name, reason) in [
        ("PodScheduled", None),
        ("PodReadyToStartContainers", no_sandbox),
        ("Initialized", uninitialized),
        ("ContainersReady", containers_unready),
        ("Ready", unready),
    ] {
        let mut new = json!({
            "type": name,
            "status": if reason.is_none() { "True" } else { "False" },
            "reason": reason.filter(|reason| !reason.is_empty()),
            "lastTransitionTime": now,
            "observedGeneration": pod["metadata"]["generation"],
        });
        let Some(old) = conditions.iter_mut().find(|old| old["type"] == name) else {
            conditions.push(new);
            continue;
        };
        if old["status"] == new["status"] {
            new["lastTransitionTime"] = or(&old["lastTransitionTime"], now).clone();
        }
        *old = new;
    }
    conditions
}

/// Returns the status of the container that `spec` defines. `statuses` is the list that holds the
/// container's current status, if it has one.
fn container(pod: &Value, spec: &Value, statuses: &Value, stage: Stage, now: &Value) -> Value {
    let name = &spec["name"];
    let old = items(statuses).iter().find(|old| old["name"] == *name);
    let old = old.unwrap_or(&Value::Null);
    if !old["state"]["terminated"].is_null() && matches!(stage, Stage::Exited(_)) {
        return old.clone();
    }

    // A running container is restarted when its image is changed in place.
    let mut started_at = or(&old["state"]["running"]["startedAt"], now);
    let mut restarts = old["restartCount"].as_i64().unwrap_or(0);
    if !old["state"]["running"].is_null() && old["image"] != spec["image"] {
        started_at = now;
        restarts += 1;
    }
    let state = match stage {
        Stage::Waiting => json!({"waiting": {"reason": "ContainerCreating"}}),
        Stage::Running { .. } => json!({"running": {"startedAt": started_at}}),
        Stage::Exited(code) => json!({"terminated": {
            "exitCode": code,
            "reason": if code == 0 { "Completed" } else { "Error" },
            "startedAt": started_at,
            "finishedAt": now,
        }}),
    };
    let mut status = json!({
        "name": name,
        "image": spec["image"],
        "imageID": "",
        "state": state,
        "started": matches!(stage, Stage::Running { .. }),
        "ready": stage == Stage::Running { is_ready: true },
        "restartCount": restarts,
    });
    if stage != Stage::Waiting {
        let uid = pod["metadata"]["uid"].as_str().unwrap_or_default();
        let name = name.as_str().unwrap_or_default();
        status["containerID"] = format!("testkit://{uid}-{name}-{restarts}").into();
        status["imageID"] = spec["image"].clone();
        // The API server refuses to resize a running container that reports no resources.
        let resources = &spec["resources"];
        status["resources"] =
            json!({"requests": resources["requests"], "limits": resources["limits"]});
        status["allocatedResources"] = resources["requests"].clone();
    }
    status
}

/// Returns `value`, or `fallback` if `value` is null.
fn or<'a>(value: &'a Value, fallback: &'a Value) -> &'a Value {
    if value.is_null() { fallback } else { value }
}
