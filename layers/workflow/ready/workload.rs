//! The readiness checks for workloads, which count pods.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use lapstrake::AnyObject;
use serde_json::Value;

use super::{
    Readiness,
    status::{
        Check, check_json, describe_condition, find_condition, number, number_or_zero, require,
        require_observed,
    },
};

/// A kind that [`rolled_out`] can check: a Deployment, a StatefulSet or a DaemonSet.
pub trait Workload: AnyObject + sealed::Sealed {}

impl<W: AnyObject + sealed::Sealed> Workload for W {}

mod sealed {
    /// Keeps users from implementing `Workload`, and holds the part of the check that differs
    /// between kinds.
    pub trait Sealed {
        /// The field of the status that counts the pods which run the current template.
        const UPDATED: &str;

        /// Returns how many pods a workload, which is given as JSON, should have.
        fn wanted_pods(workload: &serde_json::Value) -> i64;

        /// Checks the pod counts in the status of a workload, which is given as JSON.
        fn check_rollout(workload: &serde_json::Value) -> super::Check;
    }
}

/// Checks that Kubernetes has finished rolling out a workload: it has updated every pod that it
/// will update by itself, all pods are available, and no surplus pods remain.
///
/// Some pods may still run an older template. Kubernetes updates no pod of a StatefulSet or a
/// DaemonSet whose strategy is `OnDelete`, and no pod below a StatefulSet's `partition`. To wait for
/// those pods too, use [`fully_rolled_out`].
///
/// A Deployment that has exceeded its progress deadline fails the node.
pub fn rolled_out<K, W: Workload>(_: &K, workload: &W) -> Readiness {
    check_json(workload, check_rolled_out::<W>)
}

pub(super) fn check_rolled_out<W: Workload>(workload: &Value) -> Check {
    require_observed(workload, &workload["status"]["observedGeneration"])?;
    W::check_rollout(workload)
}

/// Checks that a workload is [`rolled_out`], and that every one of its pods runs the current
/// template.
///
/// Under the `OnDelete` strategy this waits until somebody has deleted the old pods, and with a
/// `partition` until that is lowered to 0. The node that does so must not come after this one.
///
/// ```
/// use lapstrake::{
///     k8s_openapi::api::{apps::v1::StatefulSet, core::v1::ConfigMap},
///     layers::workflow::ready::fully_rolled_out,
///     prelude::*,
/// };
///
/// let mut flow = WorkflowLayer::<ConfigMap>::new();
/// flow.apply("database", (), |_, ()| StatefulSet::default())
///     .ready_when(fully_rolled_out);
/// ```
pub fn fully_rolled_out<K, W: Workload>(_: &K, workload: &W) -> Readiness {
    check_json(workload, |workload| {
        check_rolled_out::<W>(workload)?;
        require_pods(workload, W::UPDATED, W::wanted_pods(workload), "updated")
    })
}

impl sealed::Sealed for Deployment {
    const UPDATED: &str = "updatedReplicas";

    fn wanted_pods(workload: &Value) -> i64 {
        desired_replicas(workload)
    }

    fn check_rollout(workload: &Value) -> Check {
        if let Some(progressing) = find_condition(workload, "Progressing")
            && progressing["reason"] == "ProgressDeadlineExceeded"
        {
            return Err(Readiness::Failed(describe_condition(progressing)));
        }
        let wanted = desired_replicas(workload);
        require_pods(workload, Self::UPDATED, wanted, "updated")?;
        require_no_old_pods(workload, wanted)?;
        require_pods(workload, "availableReplicas", wanted, "available")
    }
}

impl sealed::Sealed for StatefulSet {
    const UPDATED: &str = "updatedReplicas";

    fn wanted_pods(workload: &Value) -> i64 {
        desired_replicas(workload)
    }

    fn check_rollout(workload: &Value) -> Check {
        let wanted = desired_replicas(workload);
        let strategy = &workload["spec"]["updateStrategy"];
        // Kubernetes updates no pod under the `OnDelete` strategy, and never updates the pods whose
        // ordinals are below the partition. Waiting for those pods would never end.
        if strategy["type"] != "OnDelete" {
            let partition = number_or_zero(&strategy["rollingUpdate"]["partition"]);
            require_pods(workload, Self::UPDATED, wanted - partition, "updated")?;
        }
        require_no_old_pods(workload, wanted)?;
        require_pods(workload, "availableReplicas", wanted, "available")
    }
}

impl sealed::Sealed for DaemonSet {
    const UPDATED: &str = "updatedNumberScheduled";

    fn wanted_pods(workload: &Value) -> i64 {
        number_or_zero(&workload["status"]["desiredNumberScheduled"])
    }

    fn check_rollout(workload: &Value) -> Check {
        let wanted = Self::wanted_pods(workload);
        if workload["spec"]["updateStrategy"]["type"] != "OnDelete" {
            require_pods(workload, Self::UPDATED, wanted, "updated")?;
        }
        require_pods(workload, "numberAvailable", wanted, "available")
    }
}

/// Checks that a ReplicaSet or a ReplicationController has exactly its pods, all of them available.
pub(super) fn check_replicas(set: &Value) -> Check {
    require_observed(set, &set["status"]["observedGeneration"])?;
    let wanted = desired_replicas(set);
    require_no_old_pods(set, wanted)?;
    require_pods(set, "availableReplicas", wanted, "available")
}

/// Requires the pod count in `status.<field>` to be at least `wanted`. `state` is the adjective by
/// which the reason describes the counted pods.
fn require_pods(workload: &Value, field: &str, wanted: i64, state: &str) -> Check {
    let count = number_or_zero(&workload["status"][field]);
    require(count >= wanted, || {
        format!("{count} of {wanted} pods are {state}")
    })
}

/// Requires a workload to have no more than `wanted` pods. Any others are left from an earlier
/// template or a larger scale.
fn require_no_old_pods(workload: &Value, wanted: i64) -> Check {
    let excess = number_or_zero(&workload["status"]["replicas"]) - wanted;
    require(excess <= 0, || format!("{excess} old pods remain"))
}

/// Returns a workload's `spec.replicas`, which Kubernetes defaults to 1.
fn desired_replicas(workload: &Value) -> i64 {
    number(&workload["spec"]["replicas"]).unwrap_or(1)
}
