//! Reads the state of a StatefulSet's members from its pods.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::{
        apps::v1::{StatefulSet, StatefulSetSpec},
        core::v1::{Pod, PodStatus},
    },
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    super::Readiness,
    Rollout,
    plan::{Health, Member, Revision},
};

/// The label in which Kubernetes names the template that a pod was made from.
const REVISION_LABEL: &str = "controller-revision-hash";

/// A running member counts as down once it has been unready for this long. A shorter spell may be
/// its reaction to the eviction of another member.
const DOWN_AFTER_SECONDS: i64 = 60;

/// Returns the members of `set` in the order of their ordinals, and its pods by their names.
///
/// A pod counts only if `set` is its controller and it has a member's name. Labels prove nothing,
/// because a copy of a pod has them too. Of the missing members only the first is listed, so the
/// work does not depend on how many replicas the set asks for.
pub(super) fn of(
    rollout: &Rollout,
    set: &StatefulSet,
    pods: Vec<Arc<Pod>>,
    now: Timestamp,
) -> (Vec<Member>, BTreeMap<String, Arc<Pod>>) {
    let spec = spec_of(set);
    let first = spec.and_then(|spec| spec.ordinals.as_ref()?.start);
    let first = i64::from(first.unwrap_or(0));
    let wanted = first..first + i64::from(replicas(set));

    let mut members = BTreeMap::new();
    let mut by_name = BTreeMap::new();
    for pod in pods {
        let Some(ordinal) = ordinal_in(set, &pod) else {
            continue;
        };
        let member = if wanted.contains(&ordinal) {
            existing(rollout, set, &pod, now)
        } else {
            absent(pod.name_any(), "has yet to be scaled down")
        };
        members.insert(ordinal, member);
        by_name.insert(pod.name_any(), pod);
    }
    if let Some(ordinal) = wanted
        .into_iter()
        .find(|ordinal| !members.contains_key(ordinal))
    {
        let name = format!("{}-{ordinal}", set.name_any());
        members.insert(ordinal, absent(name, "does not exist yet"));
    }
    (members.into_values().collect(), by_name)
}

/// Returns the set's spec, which is an `Option` only in the types of Kubernetes before 1.37.
pub(super) fn spec_of(set: &StatefulSet) -> Option<&StatefulSetSpec> {
    Option::from(&set.spec)
}

pub(super) fn replicas(set: &StatefulSet) -> i32 {
    spec_of(set).and_then(|spec| spec.replicas).unwrap_or(1)
}

/// Returns the revision of the set's template, or `None` if the status is about an earlier spec.
pub(super) fn current_revision(set: &StatefulSet) -> Option<&str> {
    let status = set.status.as_ref()?;
    if status.observed_generation < set.metadata.generation {
        return None;
    }
    status.update_revision.as_deref()
}

fn ordinal_in(set: &StatefulSet, pod: &Pod) -> Option<i64> {
    let is_controlled = pod.owner_references().iter().any(|owner| {
        owner.controller == Some(true) && Some(&owner.uid) == set.metadata.uid.as_ref()
    });
    let (set_name, ordinal) = pod.metadata.name.as_ref()?.rsplit_once('-')?;
    if !is_controlled || Some(set_name) != set.metadata.name.as_deref() {
        return None;
    }
    ordinal.parse().ok()
}

fn absent(name: String, trouble: &str) -> Member {
    Member {
        name,
        revision: Revision::None,
        health: Health::Unhealthy(trouble.into()),
        rank: 0,
    }
}

fn existing(rollout: &Rollout, set: &StatefulSet, pod: &Pod, now: Timestamp) -> Member {
    let made_from = pod.labels().get(REVISION_LABEL).map(String::as_str);
    let revision = if made_from == current_revision(set) {
        Revision::Updated
    } else {
        Revision::Outdated
    };
    Member {
        name: pod.name_any(),
        revision,
        health: health(rollout, set, pod, now),
        rank: rollout.rank.as_ref().map_or(0, |rank| rank(pod)),
    }
}

fn health(rollout: &Rollout, set: &StatefulSet, pod: &Pod, now: Timestamp) -> Health {
    if pod.metadata.deletion_timestamp.is_some() {
        return Health::Terminating;
    }
    let Some(status) = &pod.status else {
        return Health::Down("is not running".into());
    };
    let mut conditions = status.conditions.iter().flatten();
    let ready = conditions.find(|condition| condition.type_ == "Ready");
    let since = ready.and_then(|ready| ready.last_transition_time.as_ref());
    let seconds = since.map(|since| now.as_second() - since.0.as_second());

    if ready.is_none_or(|ready| ready.status != "True") {
        return match why_not_running(status) {
            Some(reason) => Health::Down(format!("is not running ({reason})")),
            None if seconds >= Some(DOWN_AFTER_SECONDS) => Health::Down("is not ready".into()),
            None => Health::Unhealthy("is not ready".into()),
        };
    }
    let minimum = spec_of(set).and_then(|spec| spec.min_ready_seconds);
    let minimum = i64::from(minimum.unwrap_or(0));
    if minimum > 0 && seconds < Some(minimum) {
        return Health::Unhealthy(format!("has not been ready for {minimum} s yet"));
    }
    for check in &rollout.health_checks {
        match check(pod) {
            Readiness::Ready => {}
            Readiness::Waiting(reason) => {
                return Health::Unhealthy(format!("is not healthy ({reason})"));
            }
            Readiness::Failed(reason) => return Health::Failed(format!("has failed ({reason})")),
        }
    }
    Health::Healthy
}

/// Returns the kubelet's word for why an unready pod is not running, such as `CrashLoopBackOff`.
fn why_not_running(status: &PodStatus) -> Option<&str> {
    for container in status.container_statuses.iter().flatten() {
        let Some(state) = &container.state else {
            continue;
        };
        if let Some(waiting) = &state.waiting {
            return Some(waiting.reason.as_deref().unwrap_or("Waiting"));
        }
        if let Some(terminated) = &state.terminated {
            return Some(terminated.reason.as_deref().unwrap_or("Terminated"));
        }
    }
    match status.phase.as_deref() {
        Some("Running") => None,
        phase => Some(phase.unwrap_or("Pending")),
    }
}
