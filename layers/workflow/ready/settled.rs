//! The readiness check for objects of any kind, which follows the conventions of kstatus.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use lapstrake::{AnyObject, Kind};
use serde_json::Value;

use super::{
    Readiness, check_address, check_bound, check_completed, check_running, schemas,
    status::{
        Check, check_json, describe_condition, find_condition, require, require_condition,
        require_observed, true_condition,
    },
    workload::{check_replicas, check_rolled_out},
};

/// Checks that an object of any kind has reached the state that it asks for.
///
/// The first of these rules that applies decides:
///
/// 1. The node waits for an object that is terminating, or whose `status.observedGeneration` is
///    behind its generation.
/// 2. A true `Stalled` condition fails the node, and a true `Reconciling` condition makes it wait.
/// 3. Workloads must be [`rolled_out`](super::rolled_out), Jobs [`completed`](super::completed),
///    Pods [`running`](super::running) and claims [`bound`](super::bound). A Service must
///    [have an address](super::has_address), and a CRD must be established. A Pod in
///    `CrashLoopBackOff` fails the node, and so does a CRD whose names are taken.
/// 4. A `Ready` condition must be true. Without one, an `Available` condition must be true.
/// 5. The node waits for a custom resource that has no status yet, if the schema of its kind has
///    `status.conditions` or `status.observedGeneration`. A ServiceMonitor's schema has neither.
/// 6. Any other object is ready.
///
/// For rule 5, the workflow reads the schema from the API server once, which needs no RBAC
/// permission. If you call this function outside a node's readiness check, it waits for every custom
/// resource that has no status.
///
/// ```
/// use lapstrake::{Kind, layers::workflow::ready::settled, prelude::*};
/// # use lapstrake::{k8s_openapi::api::core::v1::Service as App, kube::api::DynamicObject};
/// # fn certificate(_: &App, _: ()) -> DynamicObject { unimplemented!() }
///
/// let mut flow = WorkflowLayer::<App>::new();
/// flow.apply("certificate", (), certificate)
///     .of_kind(&Kind::new("cert-manager.io/v1", "Certificate", "certificates"))
///     .ready_when(settled);
/// ```
#[doc(alias = "kstatus")]
pub fn settled<K, T: AnyObject>(_: &K, object: &T) -> Readiness {
    check_json(object, |json| {
        let text = |field| json[field].as_str().unwrap_or_default();
        let stated = || Kind::new(text("apiVersion"), text("kind"), "");
        check_settled(&Kind::if_typed::<T>().unwrap_or_else(stated), json)
    })
}

/// Does what [`settled`] does, for an object of `kind` that is given as JSON.
pub(in super::super) fn settled_json(kind: &Kind, object: &Value) -> Readiness {
    let check = check_settled(kind, object);
    check.err().unwrap_or(Readiness::Ready)
}

fn check_settled(kind: &Kind, object: &Value) -> Check {
    let is_live = object["metadata"]["deletionTimestamp"].is_null();
    require(is_live, || "it is terminating".into())?;
    require_observed_if_stated(object, &object["status"])?;
    if let Some(stalled) = true_condition(object, "Stalled") {
        require_observed_if_stated(object, stalled)?;
        return Err(Readiness::Failed(describe_condition(stalled)));
    }
    if let Some(reconciling) = true_condition(object, "Reconciling") {
        return Err(Readiness::Waiting(describe_condition(reconciling)));
    }
    match (kind.group(), kind.name()) {
        ("apps", "Deployment") => check_rolled_out::<Deployment>(object),
        ("apps", "StatefulSet") => check_rolled_out::<StatefulSet>(object),
        ("apps", "DaemonSet") => check_rolled_out::<DaemonSet>(object),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => check_replicas(object),
        ("batch", "Job") => check_completed(object),
        ("", "Pod") => check_no_crash_loop(object).and_then(|()| check_running(object)),
        ("", "PersistentVolumeClaim") => check_bound(object),
        ("", "Service") => check_address(object),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => check_established(object),
        ("apiregistration.k8s.io", "APIService") => require_condition(object, "Available"),
        _ => check_other_kind(kind, object),
    }
}

/// Requires the `observedGeneration` in `part` of the object to be current, if it has one.
fn require_observed_if_stated(object: &Value, part: &Value) -> Check {
    match &part["observedGeneration"] {
        Value::Null => Ok(()),
        observed => require_observed(object, observed),
    }
}

fn check_no_crash_loop(pod: &Value) -> Check {
    let lists = ["initContainerStatuses", "containerStatuses"];
    let lists = lists
        .iter()
        .filter_map(|list| pod["status"][list].as_array());
    let crashing = lists
        .flatten()
        .find(|container| container["state"]["waiting"]["reason"] == "CrashLoopBackOff");
    match crashing {
        Some(container) => {
            let reason = format!("container {} is in CrashLoopBackOff", container["name"]);
            Err(Readiness::Failed(reason))
        }
        None => Ok(()),
    }
}

fn check_established(crd: &Value) -> Check {
    if let Some(names) = find_condition(crd, "NamesAccepted")
        && names["status"] == "False"
    {
        return Err(Readiness::Failed(describe_condition(names)));
    }
    require_condition(crd, "Established")
}

fn check_other_kind(kind: &Kind, object: &Value) -> Check {
    for name in ["Ready", "Available"] {
        if find_condition(object, name).is_some() {
            return require_condition(object, name);
        }
    }
    let is_unreported = !kind.is_built_in() && is_blank(&object["status"]);
    require(!is_unreported || !schemas::expects_status(kind), || {
        "no controller has given it a status".into()
    })
}

/// Returns `true` if `status` holds no value. A typed status can consist of nulls and empty lists.
fn is_blank(status: &Value) -> bool {
    match status {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}
