//! Stock checks for [`ready_when`](super::NodeBuilder::ready_when).
//!
//! A status that is about an earlier generation counts for nothing, so an object that we have just changed is not
//! ready until its controller has seen the change.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod, Service},
};
use lapstrake::AnyObject;
use serde_json::Value;

/// What a check says. A `bool` converts into it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// Those that wait for it can go on.
    Ready,
    /// Not yet, for this reason, which users see in the `Ready` condition.
    Waiting(String),
    /// Not without help, for this reason. The node fails.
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

/// A Deployment, a StatefulSet or a DaemonSet.
pub trait Workload: AnyObject + sealed::Sealed {}

impl<W: AnyObject + sealed::Sealed> Workload for W {}

mod sealed {
    pub trait Sealed {
        fn progress(object: &serde_json::Value) -> Result<(), super::Readiness>;
    }
}

/// All its pods run the current template and are available, and no older ones remain. A Deployment that has passed
/// its progress deadline has failed.
pub fn rolled_out<K, W: Workload>(_: &K, workload: &W) -> Readiness {
    check(workload, |object| {
        observed(object, &object["status"]["observedGeneration"]).and_then(|()| W::progress(object))
    })
}

impl sealed::Sealed for Deployment {
    fn progress(object: &Value) -> Result<(), Readiness> {
        if let Some(stalled) = find(object, "Progressing")
            .filter(|found| found["reason"] == "ProgressDeadlineExceeded")
        {
            return Err(Readiness::Failed(explain(stalled)));
        }
        let wanted = replicas(object);
        enough(object, "updatedReplicas", wanted, "updated")?;
        none_left(object, wanted)?;
        enough(object, "availableReplicas", wanted, "available")
    }
}

impl sealed::Sealed for StatefulSet {
    fn progress(object: &Value) -> Result<(), Readiness> {
        let (wanted, strategy) = (replicas(object), &object["spec"]["updateStrategy"]);
        if strategy["type"] != "OnDelete" {
            enough(
                object,
                "updatedReplicas",
                wanted - number(&strategy["rollingUpdate"]["partition"]),
                "updated",
            )?;
        }
        none_left(object, wanted)?;
        enough(object, "availableReplicas", wanted, "available")
    }
}

impl sealed::Sealed for DaemonSet {
    fn progress(object: &Value) -> Result<(), Readiness> {
        let wanted = number(&object["status"]["desiredNumberScheduled"]);
        if object["spec"]["updateStrategy"]["type"] != "OnDelete" {
            enough(object, "updatedNumberScheduled", wanted, "updated")?;
        }
        enough(object, "numberAvailable", wanted, "available")
    }
}

/// The Job is complete. One that has given up has failed.
pub fn completed<K>(_: &K, job: &Job) -> Readiness {
    check(job, |job| {
        let holding = |name| find(job, name).filter(|found| found["status"] == "True");
        match holding("Failed") {
            Some(failed) => Err(Readiness::Failed(explain(failed))),
            None => require(holding("Complete").is_some(), || {
                "it has not completed".into()
            }),
        }
    })
}

/// The Pod is ready, or has succeeded.
pub fn running<K>(_: &K, pod: &Pod) -> Readiness {
    check(pod, |pod| match pod["status"]["phase"].as_str() {
        Some("Succeeded") => Ok(()),
        Some("Failed") => Err(Readiness::Failed("the pod has failed".into())),
        _ => holds(pod, "Ready"),
    })
}

/// The claim is bound. With `WaitForFirstConsumer` that takes a pod, which then must not come after this node.
pub fn bound<K>(_: &K, claim: &PersistentVolumeClaim) -> Readiness {
    check(claim, |claim| match claim["status"]["phase"].as_str() {
        Some("Lost") => Err(Readiness::Failed("its volume is lost".into())),
        phase => require(phase == Some("Bound"), || "it is not bound".into()),
    })
}

/// The Service can be addressed: one of type `LoadBalancer` once that has an address, and any other at once.
pub fn has_address<K>(_: &K, service: &Service) -> Readiness {
    check(service, |service| {
        let has_ingress = !service["status"]["loadBalancer"]["ingress"][0].is_null();
        require(
            service["spec"]["type"] != "LoadBalancer" || has_ingress,
            || "its load balancer has no address".into(),
        )
    })
}

/// An object of any kind has the condition of this type, usually `Ready`, and it is true.
pub fn condition<K, T: AnyObject>(name: &'static str) -> impl Fn(&K, &T) -> Readiness {
    move |_, object| check(object, |object| holds(object, name))
}

/// Every member of a set passes `check`.
pub fn all<K, T: AnyObject, R: Into<Readiness>>(
    check: impl Fn(&K, &T) -> R,
) -> impl Fn(&K, &Vec<T>) -> Readiness {
    move |primary, members| {
        let mut verdict = Readiness::Ready;
        for member in members {
            let named = |reason| {
                format!(
                    "{}: {reason}",
                    member.meta().name.as_deref().unwrap_or_default()
                )
            };
            match check(primary, member).into() {
                Readiness::Failed(reason) => return Readiness::Failed(named(reason)),
                Readiness::Waiting(reason) if verdict == Readiness::Ready => {
                    verdict = Readiness::Waiting(named(reason))
                }
                _ => {}
            }
        }
        verdict
    }
}

fn check(
    object: &impl AnyObject,
    check: impl FnOnce(&Value) -> Result<(), Readiness>,
) -> Readiness {
    let object = serde_json::to_value(object).map_err(|error| Readiness::Failed(error.to_string()));
    object
        .and_then(|object| check(&object))
        .err()
        .unwrap_or(Readiness::Ready)
}

fn require(holds: bool, reason: impl FnOnce() -> String) -> Result<(), Readiness> {
    if holds {
        Ok(())
    } else {
        Err(Readiness::Waiting(reason()))
    }
}

fn observed(object: &Value, observed: &Value) -> Result<(), Readiness> {
    let generation = number(&object["metadata"]["generation"]);
    require(number(observed) >= generation, || {
        format!("its controller has not seen generation {generation}")
    })
}

fn holds(object: &Value, name: &str) -> Result<(), Readiness> {
    let found = find(object, name)
        .ok_or_else(|| Readiness::Waiting(format!("it has no {name} condition")))?;
    // Many kinds keep neither.
    let generations = [
        &found["observedGeneration"],
        &object["status"]["observedGeneration"],
    ];
    generations
        .into_iter()
        .find(|generation| !generation.is_null())
        .map_or(Ok(()), |seen| observed(object, seen))?;
    require(found["status"] == "True", || explain(found))
}

fn find<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == name)
}

fn explain(condition: &Value) -> String {
    let text = |field| condition[field].as_str().filter(|text| !text.is_empty());
    let detail = text("message")
        .or(text("reason"))
        .map(|detail| format!(": {detail}"))
        .unwrap_or_default();
    format!(
        "{} is {}{detail}",
        text("type").unwrap_or_default(),
        text("status").unwrap_or("Unknown")
    )
}

fn enough(object: &Value, field: &str, wanted: i64, state: &str) -> Result<(), Readiness> {
    let count = number(&object["status"][field]);
    require(count >= wanted, || {
        format!("{count} of {wanted} pods are {state}")
    })
}

fn none_left(object: &Value, wanted: i64) -> Result<(), Readiness> {
    let excess = number(&object["status"]["replicas"]) - wanted;
    require(excess <= 0, || format!("{excess} old pods remain"))
}

fn replicas(object: &Value) -> i64 {
    object["spec"]["replicas"].as_i64().unwrap_or(1)
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}
