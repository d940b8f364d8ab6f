//! Describes how the API server defaults, normalises and merges the fields of built-in kinds.
//!
//! A *field path* is the list of field names that lead to a value, without list indexes. The tables
//! in this module list the endings of field paths. For example, `fieldRef.apiVersion` matches every
//! `apiVersion` field whose parent is named `fieldRef`.
//!
//! A missing entry costs one needless request after the operator restarts, but a wrong entry hides
//! drift. An entry must therefore be true in every built-in kind in which that ending occurs. It
//! must also name the parent field wherever its last name could be a key that a user chose in a
//! map.

use serde_json::{Value, json};

use super::{compare::Fields, quantity};

/// The maps whose keys and values the user chooses. A key in such a map may happen to have the name
/// of a known field, so no rule about known fields applies to it.
const FREE_FORM_MAPS: [&str; 11] = [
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

/// The fields that can hold JSON of any shape and depth, which the API server stores unchanged.
const RAW_JSON: [&str; 3] = ["openAPIV3Schema", "data", "parameters"];

/// The scalar fields that are not pointers in the API server's Go types, so that sending their zero
/// value is the same as omitting them. In a pointer field, such as `replicas` or
/// `storageClassName`, the zero value has a meaning of its own.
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

/// The maps from the name of a resource, such as `cpu`, to a quantity. The API server rounds the
/// quantities in these maps up to thousandths.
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

/// The fields that hold a single quantity, which the API server does not round to thousandths.
const QUANTITIES: [&str; 4] = [
    "emptyDir.sizeLimit",
    "target.value",
    "target.averageValue",
    "resourceFieldRef.divisor",
];

/// The structs and maps that a server-side apply replaces as a whole.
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

/// The lists that a server-side apply replaces as a whole, and that operators often send empty.
const ATOMIC_LISTS: [&str; 7] = [
    "args",
    "command",
    "envFrom",
    "spec.tolerations",
    "spec.tls",
    "spec.loadBalancerSourceRanges",
    "spec.externalIPs",
];

/// The structs and maps that a server-side apply merges field by field, and that the API server
/// either always stores or treats as absent when they are empty. Once our field manager owns such a
/// field, applying it empty changes nothing, whatever other managers have put in it.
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

/// The lists that a server-side apply merges item by item.
const KEYED_LISTS: [&str; 11] = [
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

/// The maps for which the API server treats an empty map as absent.
const OMITTED_WHEN_EMPTY: [&str; 4] = ["labels", "annotations", "matchLabels", "spec.nodeSelector"];

/// Returns `true` if `field_path` ends with the dot-separated field names in `ending`.
fn ends_in(field_path: &[&str], ending: &str) -> bool {
    // Comparing the last name first rejects most endings without the cost of splitting them.
    let may_match = field_path.last().is_some_and(|last| ending.ends_with(last));
    if !may_match {
        return false;
    }
    let mut names = field_path.iter().rev();
    ending
        .rsplit('.')
        .all(|wanted| names.next().is_some_and(|name| *name == wanted))
}

/// Returns `true` if `field_path` has one of the endings in `table`, and names a field of the
/// kind's schema and not a key that the user chose.
fn is_in(field_path: &[&str], table: &[&str]) -> bool {
    table.iter().any(|ending| ends_in(field_path, ending)) && !is_user_defined(field_path)
}

/// Returns `true` if the last name in `field_path` was chosen by the user, because it is a key in a
/// map such as `labels` or lies inside a field that holds arbitrary JSON.
fn is_user_defined(field_path: &[&str]) -> bool {
    let Some((name, parents)) = field_path.split_last() else {
        return false;
    };
    if parents.iter().any(|parent| RAW_JSON.contains(parent)) {
        return true;
    }
    // `spec.selector` is a map of labels in a Service, but in a workload such as a Deployment it is
    // a struct with these two fields.
    let is_selector_field =
        ends_in(parents, "selector") && matches!(*name, "matchLabels" | "matchExpressions");
    !is_selector_field && FREE_FORM_MAPS.iter().any(|ending| ends_in(parents, ending))
}

/// Returns `true` if `field_path` names an entry of a map such as `resources.requests`.
fn is_in_resource_list(field_path: &[&str]) -> bool {
    field_path
        .split_last()
        .is_some_and(|(_, parents)| is_in(parents, &RESOURCE_LISTS))
}

/// Returns `true` if an apply is known to replace the struct or map at `field_path` as a whole.
pub(super) fn is_atomic(field_path: &[&str]) -> bool {
    is_in(field_path, &ATOMIC)
}

/// Returns `true` if an apply is known to replace the list at `field_path` as a whole.
pub(super) fn is_atomic_list(field_path: &[&str]) -> bool {
    is_in(field_path, &ATOMIC_LISTS)
}

/// Returns `true` if an apply is known to merge the struct or map at `field_path` field by field,
/// so that applying it empty leaves its contents unchanged.
pub(super) fn is_granular(field_path: &[&str]) -> bool {
    is_in(field_path, &GRANULAR)
}

/// Returns `true` if an apply is known to merge the list at `field_path` item by item.
pub(super) fn is_keyed_list(field_path: &[&str]) -> bool {
    is_in(field_path, &KEYED_LISTS)
}

/// Returns `true` if sending `value` for the field at `field_path` is the same as omitting the
/// field. An empty struct does not count as omitted: for example, `selector: {}` selects every
/// object.
pub(super) fn counts_as_absent(field_path: &[&str], value: &Value) -> bool {
    match value {
        // A null entry of a map is not omitted. The API server stores it as a zero value.
        Value::Null => !is_user_defined(field_path) && !is_in_resource_list(field_path),
        Value::Array(items) => items.is_empty() && !is_user_defined(field_path),
        Value::Object(fields) => fields.is_empty() && is_in(field_path, &OMITTED_WHEN_EMPTY),
        scalar => {
            let is_zero_value = scalar == "" || scalar == 0 || scalar == false;
            is_zero_value && is_in(field_path, &PLAIN_SCALARS)
        }
    }
}

/// Returns `true` if the API server is known to store the value `sent` as the different value
/// `stored`, in the field at `field_path`. `stored` is `None` if the stored object lacks the field.
pub(super) fn is_stored_as(field_path: &[&str], sent: &Value, stored: Option<&Value>) -> bool {
    let Some(stored) = stored else {
        return counts_as_absent(field_path, sent);
    };
    // When a write leaves a Service's `clusterIP` empty, the API server keeps the address that it
    // has allocated. The value `None` marks a headless Service, and is not an allocated address.
    if is_in(field_path, &["spec.clusterIP"]) && sent == "" {
        return stored != "None";
    }
    is_same_quantity(field_path, sent, stored)
}

/// Returns `true` if the field at `field_path` holds a quantity, and `stored` is the canonical form
/// of the quantity `sent`. For example, `0.5` is stored as `500m`.
fn is_same_quantity(field_path: &[&str], sent: &Value, stored: &Value) -> bool {
    let is_resource = is_in_resource_list(field_path);
    if !is_resource && !is_in(field_path, &QUANTITIES) {
        return false;
    }
    let canonical = if let Some(text) = sent.as_str() {
        quantity::canonical(text, is_resource)
    } else if let Some(integer) = sent.as_i64() {
        quantity::canonical(&integer.to_string(), is_resource)
    } else {
        None
    };
    canonical.is_some_and(|canonical| *stored == canonical)
}

/// Returns `true` if the API server is known to fill in `value` when the field at `field_path` is
/// omitted. `siblings` is the stored object that contains the field.
///
/// Defaults matter only inside a value that our field manager owns as a whole. Elsewhere we do not
/// own a defaulted field, so it is never compared.
pub(super) fn is_default(field_path: &[&str], value: &Value, siblings: &Fields) -> bool {
    default_value(field_path, siblings).is_some_and(|default| *value == default)
}

/// Returns the API server's default for the field at `field_path`, if the default is known. Some
/// defaults depend on `siblings`, which is the object that contains the field.
fn default_value(field_path: &[&str], siblings: &Fields) -> Option<Value> {
    let sibling = |name| siblings.get(name).cloned().unwrap_or_default();
    let is_at = |ending| is_in(field_path, &[ending]);
    let is_container_limit = || sibling("type") == "Container";
    let default = match *field_path.last()? {
        "apiVersion" if is_at("fieldRef.apiVersion") => json!("v1"),
        "apiVersion" if is_at("volumeClaimTemplates.apiVersion") => json!("v1"),
        "kind" if is_at("volumeClaimTemplates.kind") => json!("PersistentVolumeClaim"),
        "volumeMode" if is_at("volumeClaimTemplates.spec.volumeMode") => json!("Filesystem"),
        "status" if is_at("volumeClaimTemplates.status") => json!({"phase": "Pending"}),
        "creationTimestamp" if is_at("metadata.creationTimestamp") => Value::Null,
        "divisor" if is_at("resourceFieldRef.divisor") => json!("0"),
        "expirationSeconds" if is_at("serviceAccountToken.expirationSeconds") => json!(3600),
        "protocol" if is_at("ingress.ports.protocol") => json!("TCP"),
        "protocol" if is_at("egress.ports.protocol") => json!("TCP"),
        "scope" if is_at("webhooks.rules.scope") => json!("*"),
        "targetPort" if is_at("spec.ports.targetPort") => sibling("port"),
        "apiGroup" if is_at("roleRef.apiGroup") => json!("rbac.authorization.k8s.io"),
        "apiGroup" if is_at("subjects.apiGroup") && sibling("kind") != "ServiceAccount" => {
            json!("rbac.authorization.k8s.io")
        }
        "default" if is_at("limits.default") && is_container_limit() => sibling("max"),
        // If a LimitRange has a `min`, the API server fills `defaultRequest` from both `default`
        // and `min`. That case is treated as having no known default.
        "defaultRequest"
            if is_at("limits.defaultRequest")
                && is_container_limit()
                && sibling("min").is_null() =>
        {
            sibling("default")
        }
        _ => return None,
    };
    Some(default)
}
