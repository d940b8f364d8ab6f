//! Decides what the scheduler or the kubelet would do next for a pod.

use k8s_openapi::api::core::v1::PodStatus;
use serde_json::{Value, from_value};

use super::{
    PodFate,
    status::{self, Stage},
    step::{Step, items},
};

/// The name of the one Node that all the kubelets of a control plane share.
pub(super) const NODE: &str = "testkit";

/// Returns the next request for `pod`, or `None` if there is nothing to do for now.
///
/// `is_claim_usable` takes the name of a claim. `fate` is called only for a pod that is on a node,
/// and is neither finished nor terminating.
pub(super) fn next_step(
    pod: &Value,
    is_claim_usable: impl Fn(&str) -> bool,
    fate: impl FnOnce() -> PodFate,
) -> Option<Step> {
    let spec = &pod["spec"];
    let phase = &pod["status"]["phase"];
    let is_terminating = !pod["metadata"]["deletionTimestamp"].is_null();

    if *phase == "Succeeded" || *phase == "Failed" {
        // Once the grace period is zero, only finalizers keep the pod, and those are not ours.
        let awaits_kubelet = is_terminating && pod["metadata"]["deletionGracePeriodSeconds"] != 0;
        return awaits_kubelet.then_some(Step::Remove);
    }
    if spec["nodeName"].is_null() {
        let has_its_claims = items(&spec["volumes"])
            .iter()
            .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
            .all(is_claim_usable);
        let is_gated = !items(&spec["schedulingGates"]).is_empty();
        return (has_its_claims && !is_gated && !is_terminating).then_some(Step::Bind(NODE));
    }

    let is_running = *phase == "Running";
    let stage = if is_terminating {
        // A server shuts down cleanly. Work that is cut short must not look as if it were done.
        let is_server = is_running && spec["restartPolicy"] == "Always";
        Stage::Exited(if is_server { 0 } else { status::TERMINATED })
    } else {
        match fate() {
            PodFate::Pending if !is_running => Stage::Waiting,
            PodFate::Pending | PodFate::Unready => Stage::Running { is_ready: false },
            PodFate::Ready => Stage::Running { is_ready: true },
            PodFate::Succeeded => Stage::Exited(0),
            PodFate::Failed => Stage::Exited(1),
        }
    };
    let patch = status::describe(pod, stage);
    changes(&pod["status"], &patch).then_some(Step::SetStatus(patch))
}

/// Returns `true` if merging `patch` into a pod's `status` would change it.
fn changes(status: &Value, patch: &Value) -> bool {
    let mut patched = status.clone();
    json_patch::merge(&mut patched, patch);
    // Decoding makes a null inside a list equal to a missing field.
    from_value::<PodStatus>(patched).ok() != from_value(status.clone()).ok()
}
