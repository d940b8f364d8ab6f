//! Standard readiness checks for [`ready_when`](super::NodeBuilder::ready_when).
//!
//! Where an object's status has an `observedGeneration`, a status about an earlier generation does
//! not count. An object that the workflow has just changed is therefore not ready until its own
//! controller has seen the change.
//!
//! Some controllers report numbers as text or as floats. The checks read `"1"` and `1.0` as 1.

mod schemas;
mod settled;
mod status;
mod workload;

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod, Service},
};
use lapstrake::AnyObject;
pub(super) use schemas::StatusSchemas;
use serde_json::Value;
pub use settled::settled;
pub(super) use settled::settled_json;
use status::{Check, check_json, describe_condition, require, require_condition, true_condition};
pub use workload::{Workload, fully_rolled_out, rolled_out};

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

/// Checks that a Job is complete. A Job whose `Failed` condition is true fails the node.
pub fn completed<K>(_: &K, job: &Job) -> Readiness {
    check_json(job, check_completed)
}

fn check_completed(job: &Value) -> Check {
    if let Some(failed) = true_condition(job, "Failed") {
        return Err(Readiness::Failed(describe_condition(failed)));
    }
    let is_complete = true_condition(job, "Complete").is_some();
    require(is_complete, || "it has not completed".into())
}

/// Checks that a Pod is ready or has succeeded. A Pod in the phase `Failed` fails the node.
pub fn running<K>(_: &K, pod: &Pod) -> Readiness {
    check_json(pod, check_running)
}

fn check_running(pod: &Value) -> Check {
    match pod["status"]["phase"].as_str() {
        Some("Succeeded") => Ok(()),
        Some("Failed") => Err(Readiness::Failed("the pod has failed".into())),
        _ => require_condition(pod, "Ready"),
    }
}

/// Checks that a PersistentVolumeClaim is bound. A claim whose volume is lost fails the node.
///
/// If the storage class has the binding mode `WaitForFirstConsumer`, the claim is bound only once a
/// pod uses it. The node that creates that pod must then not come after the claim's node, or each
/// would wait for the other.
pub fn bound<K>(_: &K, claim: &PersistentVolumeClaim) -> Readiness {
    check_json(claim, check_bound)
}

fn check_bound(claim: &Value) -> Check {
    match claim["status"]["phase"].as_str() {
        Some("Lost") => Err(Readiness::Failed("its volume is lost".into())),
        phase => require(phase == Some("Bound"), || "it is not bound".into()),
    }
}

/// Checks that a Service has an address. A Service of type `LoadBalancer` is ready once its load
/// balancer has an address, and a Service of any other type is ready at once.
pub fn has_address<K>(_: &K, service: &Service) -> Readiness {
    check_json(service, check_address)
}

fn check_address(service: &Value) -> Check {
    let needs_ingress = service["spec"]["type"] == "LoadBalancer";
    let has_ingress = !service["status"]["loadBalancer"]["ingress"][0].is_null();
    require(!needs_ingress || has_ingress, || {
        "its load balancer has no address".into()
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
