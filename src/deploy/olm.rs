//! Generates a ClusterServiceVersion for the Operator Lifecycle Manager (OLM).

use serde_json::{Value, json};

use super::{install::invalid, manifests::ManifestInputs, needs::NeededKind, rules::Rules};
use crate::{
    error::Error,
    object::{Kind, is_dns_subdomain},
    stack::{Right, RightScope},
};

/// The annotation that lists the kinds which the operator uses only if they are installed. A
/// ClusterServiceVersion has no field for such kinds.
const OPTIONAL_KINDS: &str = "lapstrake.dev/optional-kinds";

/// All of OLM's install modes. An operator can watch any set of namespaces, so it supports each.
const INSTALL_MODES: [&str; 4] = [
    "OwnNamespace",
    "SingleNamespace",
    "MultiNamespace",
    "AllNamespaces",
];

/// The well-known API groups that an aggregated API server serves. They have no CRD to wait for.
const AGGREGATED_GROUPS: [&str; 14] = [
    "apps.openshift.io",
    "build.openshift.io",
    "custom.metrics.k8s.io",
    "external.metrics.k8s.io",
    "image.openshift.io",
    "metrics.k8s.io",
    "oauth.openshift.io",
    "packages.operators.coreos.com",
    "project.openshift.io",
    "projectcalico.org",
    "route.openshift.io",
    "subresources.kubevirt.io",
    "template.openshift.io",
    "user.openshift.io",
];

/// OLM puts the name of a ClusterServiceVersion in the label `olm.owner`, whose value has this limit.
const MAX_NAME: usize = 63;

/// The kinds that an operator uses but does not define, grouped as a ClusterServiceVersion lists
/// them.
#[derive(Default)]
struct Dependencies {
    /// The custom kinds that must be installed.
    required: Vec<Value>,
    /// The kinds that must be served, and that no CRD defines.
    native: Vec<Value>,
    /// The qualified names of the kinds that the cluster may lack.
    optional: Vec<String>,
}

impl ManifestInputs<'_> {
    /// Returns the ClusterServiceVersion for the operator's release `version`. Fails if `version`
    /// is not a semantic version, or cannot be part of an object's name.
    pub(super) fn cluster_service_version(&self, version: &str) -> Result<Value, Error> {
        // A semantic version may contain `+` and capitals, but the name of an object may not.
        let version_in_name = version.replace('+', "-").to_lowercase();
        let name = format!("{}.v{version_in_name}", self.name);
        if version.parse::<semver::Version>().is_err() || !is_dns_subdomain(&name) {
            let cause = format!("OLM would refuse the version {version:?}");
            return Err(invalid(&cause, "write one such as 1.2.0"));
        }
        if name.len() > MAX_NAME {
            let cause = format!("OLM would refuse the name {name:?}, which is over 63 characters");
            return Err(invalid(&cause, "give a shorter --name or version"));
        }

        let dependencies = self.dependencies();
        let csv = json!({
            "apiVersion": "operators.coreos.com/v1alpha1",
            "kind": "ClusterServiceVersion",
            "metadata": {
                "name": name,
                "annotations": {OPTIONAL_KINDS: dependencies.optional.join(",")},
            },
            "spec": {
                "displayName": self.name,
                "version": version,
                "installModes": INSTALL_MODES.map(|mode| json!({"type": mode, "supported": true})),
                "customresourcedefinitions": {
                    "owned": self.owned_crds(),
                    "required": dependencies.required,
                },
                "nativeAPIs": dependencies.native,
                "install": {"strategy": "deployment", "spec": self.install_spec()?},
            },
        });
        #[cfg(feature = "webhook")]
        let csv = self.with_webhook_definitions(csv)?;
        Ok(csv)
    }

    /// Returns the RBAC permissions and the Deployment that OLM creates for the operator.
    fn install_spec(&self) -> Result<Value, Error> {
        let mut namespaced_rules = Rules::default();
        let mut cluster_rules = Rules::default();
        for right in self.needs.rights() {
            if needs_cluster_permission(right) {
                cluster_rules.add(right);
            } else {
                namespaced_rules.add(right);
            }
        }
        Ok(json!({
            "permissions": self.permissions(&namespaced_rules),
            "clusterPermissions": self.permissions(&cluster_rules),
            "deployments": [{"name": self.name, "spec": self.workload_spec()?}],
        }))
    }

    /// Returns a list of permissions that grants `rules` to the operator's ServiceAccount.
    fn permissions(&self, rules: &Rules) -> Value {
        if rules.is_empty() {
            return json!([]);
        }
        json!([{"serviceAccountName": self.name, "rules": rules.to_json()}])
    }

    /// Describes each served version of each CRD that the operator ships.
    fn owned_crds(&self) -> Vec<Value> {
        let mut owned = Vec::new();
        for crd in &self.crds {
            for version in crd.spec.versions.iter().filter(|version| version.served) {
                owned.push(json!({
                    "name": crd.metadata.name,
                    "version": version.name,
                    "kind": crd.spec.names.kind,
                }));
            }
        }
        owned
    }

    fn dependencies(&self) -> Dependencies {
        let mut dependencies = Dependencies::default();
        for NeededKind { kind, is_optional } in self.needs.kinds() {
            if self.operator.crds_of(kind).next().is_some() {
                continue;
            }
            let version = kind.api_version().rsplit('/').next();
            if is_optional {
                dependencies.optional.push(qualified_name(kind));
            } else if self.has_no_crd(kind) {
                dependencies.native.push(json!({
                    "group": kind.group(),
                    "version": version,
                    "kind": kind.name(),
                }));
            } else {
                dependencies.required.push(json!({
                    "name": qualified_name(kind),
                    "version": version,
                    "kind": kind.name(),
                }));
            }
        }
        dependencies
    }

    /// Returns `true` if `kind` is built in, or comes from an aggregated API server. OLM looks for
    /// such a kind in discovery. As a required CRD it would hold up the installation for ever.
    fn has_no_crd(&self, kind: &Kind) -> bool {
        let group = kind.group();
        kind.is_built_in()
            || AGGREGATED_GROUPS.contains(&group)
            || self.install.aggregated_groups.iter().any(|it| it == group)
    }
}

/// Returns `true` if `right` belongs in `clusterPermissions`, which OLM grants everywhere. OLM
/// grants `permissions` only in the operator's namespace and in those that its OperatorGroup
/// targets.
fn needs_cluster_permission(right: &Right) -> bool {
    !right.kind.is_namespaced() || matches!(right.reach, RightScope::Named(_) | RightScope::All)
}

/// Returns `<plural>.<group>`, as a CRD is named, or only the plural for a kind in the core group.
fn qualified_name(kind: &Kind) -> String {
    let name = format!("{}.{}", kind.plural(), kind.group());
    name.trim_end_matches('.').into()
}
