//! What the server does to built-in kinds on their way through its Go types.
//!
//! Each table lists the ends of routes, such as `fieldRef.apiVersion`. A route that is missing costs one request after
//! a restart; one that is wrong hides drift. So an entry must hold in every built-in kind where its route occurs, and
//! names the parent too wherever the last name could be a user's key in a map.

use serde_json::{Map, Value, json};

use super::quantity;

/// Maps whose keys and values are the user's own, and to which no table applies.
const FREE_FORM: [&str; 11] = [
    "capacity",
    "labels",
    "annotations",
    "matchLabels",
    "nodeSelector",
    "stringData",
    "binaryData",
    "options",
    "volumeAttributes",
    "auditAnnotations",
    "spec.selector",
];

/// Fields that hold JSON of any shape and depth, which is stored as it is.
const RAW_JSON: [&str; 3] = ["openAPIV3Schema", "data", "parameters"];

/// Scalars that are not pointers, so that their zero value is the same as leaving them out. In a pointer, such as
/// `replicas` or `storageClassName`, zero is a value.
const PLAIN_SCALARS: [&str; 44] = [
    "env.value",
    "spec.hostNetwork",
    "spec.hostPID",
    "spec.hostIPC",
    "spec.hostname",
    "spec.subdomain",
    "spec.nodeName",
    "spec.priorityClassName",
    "spec.minReadySeconds",
    "spec.paused",
    "spec.publishNotReadyAddresses",
    "containers.stdin",
    "containers.stdinOnce",
    "containers.tty",
    "containers.workingDir",
    "initContainers.stdin",
    "initContainers.tty",
    "initContainers.workingDir",
    "volumeMounts.readOnly",
    "volumeMounts.subPath",
    "persistentVolumeClaim.readOnly",
    "emptyDir.medium",
    "containers.ports.name",
    "containers.ports.hostPort",
    "containers.ports.hostIP",
    "spec.ports.name",
    "spec.ports.targetPort",
    "livenessProbe.initialDelaySeconds",
    "readinessProbe.initialDelaySeconds",
    "startupProbe.initialDelaySeconds",
    "httpGet.host",
    "tolerations.key",
    "tolerations.operator",
    "tolerations.value",
    "tolerations.effect",
    "envFrom.prefix",
    "fieldRef.apiVersion",
    "spec.rules.host",
    "spec.tls.secretName",
    "subjects.apiGroup",
    "subjects.namespace",
    "roleRef.apiGroup",
    "conditions.reason",
    "conditions.message",
];

/// Maps from the name of a resource to a quantity. The server rounds these up to thousandths.
const RESOURCE_LISTS: [&str; 9] = [
    "resources.requests",
    "resources.limits",
    "spec.hard",
    "spec.overhead",
    "limits.max",
    "limits.min",
    "limits.default",
    "limits.defaultRequest",
    "limits.maxLimitRequestRatio",
];
const QUANTITIES: [&str; 4] = [
    "emptyDir.sizeLimit",
    "target.value",
    "target.averageValue",
    "resourceFieldRef.divisor",
];

/// Structs and maps that an apply replaces whole.
const ATOMIC: [&str; 14] = [
    "spec.selector",
    "spec.nodeSelector",
    "spec.podSelector",
    "webhooks.namespaceSelector",
    "webhooks.objectSelector",
    "topologySpreadConstraints.labelSelector",
    "nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution",
    "valueFrom.fieldRef",
    "valueFrom.resourceFieldRef",
    "valueFrom.secretKeyRef",
    "valueFrom.configMapKeyRef",
    "spec.dataSource",
    "defaultBackend.service.port",
    "roleRef",
];

/// Lists that an apply replaces whole, and that are often sent empty.
const ATOMIC_LISTS: [&str; 7] = [
    "args",
    "command",
    "envFrom",
    "spec.tolerations",
    "spec.tls",
    "spec.loadBalancerSourceRanges",
    "spec.externalIPs",
];

/// Structs and maps that an apply merges, and that are stored even when empty or are the same as absent. Once owned,
/// sending one empty does nothing, whatever is in it.
const GRANULAR: [&str; 9] = [
    "metadata.labels",
    "metadata.annotations",
    "containers.resources",
    "initContainers.resources",
    "spec.securityContext",
    "spec.strategy",
    "spec.updateStrategy",
    "data",
    "stringData",
];

/// Lists that an apply merges by key.
const KEYED: [&str; 11] = [
    "metadata.finalizers",
    "metadata.ownerReferences",
    "spec.initContainers",
    "spec.volumes",
    "spec.imagePullSecrets",
    "containers.env",
    "containers.ports",
    "containers.volumeMounts",
    "initContainers.env",
    "initContainers.ports",
    "initContainers.volumeMounts",
];

fn ends_in(route: &[&str], end: &str) -> bool {
    let mut names = route.iter().rev();
    route.last().is_some_and(|last| end.ends_with(last))
        && end
            .rsplit('.')
            .all(|wanted| names.next().is_some_and(|name| *name == wanted))
}

fn is_in(route: &[&str], table: &[&str]) -> bool {
    table.iter().any(|end| ends_in(route, end)) && !is_users_key(route)
}

fn is_users_key(route: &[&str]) -> bool {
    let Some((name, parents)) = route.split_last() else {
        return false;
    };
    // A Service's selector is a map, and a workload's a struct.
    let is_structured =
        ends_in(parents, "selector") && matches!(*name, "matchLabels" | "matchExpressions");
    parents.iter().any(|parent| RAW_JSON.contains(parent))
        || !is_structured && FREE_FORM.iter().any(|end| ends_in(parents, end))
}

pub(super) fn is_atomic(route: &[&str]) -> bool {
    is_in(route, &ATOMIC)
}

pub(super) fn is_atomic_list(route: &[&str]) -> bool {
    is_in(route, &ATOMIC_LISTS)
}

pub(super) fn is_granular(route: &[&str]) -> bool {
    is_in(route, &GRANULAR)
}

pub(super) fn is_keyed(route: &[&str]) -> bool {
    is_in(route, &KEYED)
}

/// Whether sending `value` is the same as leaving the field out. An empty struct is not: `selector: {}` selects all.
pub(super) fn counts_as_absent(route: &[&str], value: &Value) -> bool {
    match value {
        Value::Null => {
            !is_users_key(route)
                && !route
                    .split_last()
                    .is_some_and(|(_, list)| is_in(list, &RESOURCE_LISTS))
        }
        Value::Array(items) => items.is_empty() && !is_users_key(route),
        Value::Object(fields) => {
            fields.is_empty()
                && is_in(
                    route,
                    &["labels", "annotations", "matchLabels", "spec.nodeSelector"],
                )
        }
        scalar => (scalar == "" || scalar == 0 || scalar == false) && is_in(route, &PLAIN_SCALARS),
    }
}

/// Whether the server turns `sent` into `stored`, which is not equal to it.
pub(super) fn is_stored_as(route: &[&str], sent: &Value, stored: Option<&Value>) -> bool {
    let Some(stored) = stored else {
        return counts_as_absent(route, sent);
    };
    // The server keeps what it has allocated when an update leaves it empty.
    if is_in(route, &["spec.clusterIP"]) && sent == "" {
        return stored != "None";
    }
    let in_list = route
        .split_last()
        .is_some_and(|(_, list)| is_in(list, &RESOURCE_LISTS));
    let text = sent
        .as_str()
        .map(String::from)
        .or_else(|| sent.as_i64().map(|number| number.to_string()));
    (in_list || is_in(route, &QUANTITIES))
        && text
            .and_then(|text| quantity::canonical(&text, in_list))
            .is_some_and(|text| *stored == text)
}

/// Whether the server fills the field in with `value` when it is left out. It matters only inside what is owned whole:
/// elsewhere a default is simply not ours.
pub(super) fn is_default(route: &[&str], value: &Value, siblings: &Map<String, Value>) -> bool {
    let sibling = |name| siblings.get(name).cloned().unwrap_or_default();
    let at = |end| is_in(route, &[end]);
    let default = match route.last().copied() {
        Some("apiVersion")
            if at("fieldRef.apiVersion") || at("volumeClaimTemplates.apiVersion") =>
        {
            json!("v1")
        }
        Some("kind") if at("volumeClaimTemplates.kind") => json!("PersistentVolumeClaim"),
        Some("volumeMode") if at("volumeClaimTemplates.spec.volumeMode") => json!("Filesystem"),
        Some("status") if at("volumeClaimTemplates.status") => json!({"phase": "Pending"}),
        Some("creationTimestamp") if at("metadata.creationTimestamp") => Value::Null,
        Some("divisor") if at("resourceFieldRef.divisor") => json!("0"),
        Some("expirationSeconds") if at("serviceAccountToken.expirationSeconds") => json!(3600),
        Some("protocol") if at("ingress.ports.protocol") || at("egress.ports.protocol") => {
            json!("TCP")
        }
        Some("scope") if at("webhooks.rules.scope") => json!("*"),
        Some("targetPort") if at("spec.ports.targetPort") => sibling("port"),
        Some("apiGroup")
            if at("roleRef.apiGroup")
                || at("subjects.apiGroup") && sibling("kind") != "ServiceAccount" =>
        {
            json!("rbac.authorization.k8s.io")
        }
        Some("default") if at("limits.default") && sibling("type") == "Container" => sibling("max"),
        // With a `min` it is filled from both.
        Some("defaultRequest")
            if at("limits.defaultRequest")
                && sibling("type") == "Container"
                && sibling("min").is_null() =>
        {
            sibling("default")
        }
        _ => return false,
    };
    *value == default
}
