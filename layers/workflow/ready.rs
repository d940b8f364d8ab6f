//! Standard readiness checks for [`ready_when`](super::NodeBuilder::ready_when).
//!
//! Where an object's status has an `observedGeneration`, a status about an earlier generation does
//! not count. An object that the workflow has just changed is therefore not ready until its own
//! controller has seen the change.
//!
//! Some controllers report numbers as text or as floats. The checks read `"1"` and `1.0` as 1.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod, Service},
};
use lapstrake::AnyObject;
use serde_json::Value;

/// The result of a node's readiness check. `true` converts to `Ready`, and `false` to `Waiting`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// The node is ready, so the nodes that come after it can run.
    Ready,
    /// The node is not ready yet. Users see the reason in the primary's `Ready` condition.
    Waiting(String),
    /// The node will not become ready unless somebody intervenes, so it fails with this reason.
    Failed(String),
}

impl From<bool> for Readiness {
    fn from(holds: bool) -> Self {
        if holds {
            Self::Ready
        } else {
            Self::Waiting("its condition does not hold yet".into())
        }
    }
}

/// A kind that [`rolled_out`] can check: a Deployment, a StatefulSet or a DaemonSet.
pub trait Workload: AnyObject + sealed::Sealed {}

impl<W: AnyObject + sealed::Sealed> Workload for W {}

/// The result of one part of a check. The error is `Waiting` or `Failed`, so that `?` ends the
/// check at the first requirement that is not met.
type Check = Result<(), Readiness>;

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
    check_json(workload, |workload| {
        require_observed(workload, &workload["status"]["observedGeneration"])?;
        W::check_rollout(workload)
    })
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
        require_observed(workload, &workload["status"]["observedGeneration"])?;
        W::check_rollout(workload)?;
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

/// Checks that a Job is complete. A Job whose `Failed` condition is true fails the node.
pub fn completed<K>(_: &K, job: &Job) -> Readiness {
    check_json(job, |job| {
        let if_true = |name| find_condition(job, name).filter(|found| found["status"] == "True");
        if let Some(failed) = if_true("Failed") {
            return Err(Readiness::Failed(describe_condition(failed)));
        }
        let is_complete = if_true("Complete").is_some();
        require(is_complete, || "it has not completed".into())
    })
}

/// Checks that a Pod is ready or has succeeded. A Pod in the phase `Failed` fails the node.
pub fn running<K>(_: &K, pod: &Pod) -> Readiness {
    check_json(pod, |pod| match pod["status"]["phase"].as_str() {
        Some("Succeeded") => Ok(()),
        Some("Failed") => Err(Readiness::Failed("the pod has failed".into())),
        _ => require_condition(pod, "Ready"),
    })
}

/// Checks that a PersistentVolumeClaim is bound. A claim whose volume is lost fails the node.
///
/// If the storage class has the binding mode `WaitForFirstConsumer`, the claim is bound only once a
/// pod uses it. The node that creates that pod must then not come after the claim's node, or each
/// would wait for the other.
pub fn bound<K>(_: &K, claim: &PersistentVolumeClaim) -> Readiness {
    check_json(claim, |claim| match claim["status"]["phase"].as_str() {
        Some("Lost") => Err(Readiness::Failed("its volume is lost".into())),
        phase => require(phase == Some("Bound"), || "it is not bound".into()),
    })
}

/// Checks that a Service has an address. A Service of type `LoadBalancer` is ready once its load
/// balancer has an address, and a Service of any other type is ready at once.
pub fn has_address<K>(_: &K, service: &Service) -> Readiness {
    check_json(service, |service| {
        let needs_ingress = service["spec"]["type"] == "LoadBalancer";
        let has_ingress = !service["status"]["loadBalancer"]["ingress"][0].is_null();
        require(!needs_ingress || has_ingress, || {
            "its load balancer has no address".into()
        })
    })
}

/// Returns a check that an object of any kind has a true status condition of the type `name`,
/// which is usually `Ready`.
pub fn condition<K, T: AnyObject>(name: &'static str) -> impl Fn(&K, &T) -> Readiness {
    move |_, object| check_json(object, |object| require_condition(object, name))
}

/// Returns a check that every object in a node's `Vec` passes `check`.
///
/// The reason names the first object that has failed or, if none has, the first that is waiting.
pub fn all<K, T: AnyObject, R: Into<Readiness>>(
    check: impl Fn(&K, &T) -> R,
) -> impl Fn(&K, &Vec<T>) -> Readiness {
    move |primary, members| {
        let mut readiness = Readiness::Ready;
        for member in members {
            let name = member.meta().name.as_deref().unwrap_or_default();
            match check(primary, member).into() {
                Readiness::Failed(reason) => return Readiness::Failed(format!("{name}: {reason}")),
                Readiness::Waiting(reason) if readiness == Readiness::Ready => {
                    readiness = Readiness::Waiting(format!("{name}: {reason}"));
                }
                _ => {}
            }
        }
        readiness
    }
}

/// Runs `check` on the object's JSON form, so that one piece of code can serve every kind. Indexing
/// a JSON value cannot panic, since a missing field reads as `null`.
fn check_json(object: &impl AnyObject, check: impl FnOnce(&Value) -> Check) -> Readiness {
    match serde_json::to_value(object) {
        Ok(json) => check(&json).err().unwrap_or(Readiness::Ready),
        Err(error) => Readiness::Failed(error.to_string()),
    }
}

/// Makes the node wait, with the given reason, unless `holds` is true.
fn require(holds: bool, reason: impl FnOnce() -> String) -> Check {
    if holds {
        Ok(())
    } else {
        Err(Readiness::Waiting(reason()))
    }
}

/// Requires `observed_generation` to have caught up with the object's `metadata.generation`.
fn require_observed(object: &Value, observed_generation: &Value) -> Check {
    if !observed_generation.is_null() && number(observed_generation).is_none() {
        let reason = format!("its observedGeneration, {observed_generation}, is not a number");
        return Err(Readiness::Waiting(reason));
    }
    let generation = number_or_zero(&object["metadata"]["generation"]);
    require(number_or_zero(observed_generation) >= generation, || {
        format!("its controller has not seen generation {generation}")
    })
}

/// Requires the status condition of the type `name` to be true for the object's current generation.
fn require_condition(object: &Value, name: &str) -> Check {
    let Some(condition) = find_condition(object, name) else {
        return Err(Readiness::Waiting(format!("it has no {name} condition")));
    };
    // Many kinds have an `observedGeneration` neither in the condition nor in the status. Their
    // conditions have to be taken as current.
    let mut observed_generation = &condition["observedGeneration"];
    if observed_generation.is_null() {
        observed_generation = &object["status"]["observedGeneration"];
    }
    if !observed_generation.is_null() {
        require_observed(object, observed_generation)?;
    }
    require(condition["status"] == "True", || {
        describe_condition(condition)
    })
}

fn find_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == name)
}

/// Describes a status condition in one line, such as `Ready is False: the disk is full`.
fn describe_condition(condition: &Value) -> String {
    let text = |field| condition[field].as_str().filter(|text| !text.is_empty());
    let name = text("type").unwrap_or_default();
    let status = text("status").unwrap_or("Unknown");
    match text("message").or(text("reason")) {
        Some(detail) => format!("{name} is {status}: {detail}"),
        None => format!("{name} is {status}"),
    }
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

/// Reads an integer field. The API server omits many such fields when they are zero.
fn number_or_zero(value: &Value) -> i64 {
    number(value).unwrap_or(0)
}

/// Reads a whole number that is given as an integer, as a float or as text.
fn number(value: &Value) -> Option<i64> {
    let whole = |float: f64| (float.fract() == 0.0).then_some(float as i64);
    match value.as_str().map(str::trim) {
        Some(text) => text.parse().ok().or_else(|| whole(text.parse().ok()?)),
        None => value.as_i64().or_else(|| whole(value.as_f64()?)),
    }
}
