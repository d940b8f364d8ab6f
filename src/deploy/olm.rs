//! The ClusterServiceVersion of the Operator Lifecycle Manager.

use serde_json::{Value, json};

use super::{ManifestInputs, needs::Rules};
use crate::{
    error::{Error, ErrorKind},
    object::{Kind, is_dns_subdomain},
    stack::Reach,
};

/// OLM has no field for them.
const OPTIONAL_KINDS: &str = "lapstrake.dev/optional-kinds";

impl ManifestInputs<'_> {
    pub(super) fn cluster_service_version(&self, version: &str) -> Result<Value, Error> {
        // A version's build metadata comes after a `+`, which no name can hold.
        let name = format!(
            "{}.v{}",
            self.name,
            version.replace('+', "-").to_lowercase()
        );
        if version.parse::<semver::Version>().is_err() || !is_dns_subdomain(&name) {
            return Err(Error::cannot(
                ErrorKind::Config,
                "make",
                "manifests",
                format!("OLM would refuse the version {version:?}"),
            )
            .remedy("write one such as 1.2.0"));
        }
        // OLM grants the first in the operator's namespace and in those of its group, and the second everywhere.
        let (mut in_group, mut everywhere) = (Rules::default(), Rules::default());
        for right in self.needs.0.iter().map(|need| &need.right) {
            let is_in_group =
                right.kind.is_namespaced() && !matches!(right.reach, Reach::Named(_) | Reach::All);
            if is_in_group {
                &mut in_group
            } else {
                &mut everywhere
            }
            .add(right);
        }
        let permissions = |rules: Rules| {
            Value::from_iter(
                (!rules.0.is_empty())
                    .then(|| json!({"serviceAccountName": self.name, "rules": rules.to_json()})),
            )
        };

        let (mut required, mut native, mut optional) = (Vec::new(), Vec::new(), Vec::new());
        for (kind, is_optional) in self
            .needs
            .kinds()
            .into_iter()
            .filter(|(kind, _)| self.operator.crd_of(kind).is_none())
        {
            let version = kind.api_version().rsplit('/').next();
            match kind {
                _ if is_optional => optional.push(full_name(kind)),
                _ if kind.is_built_in() => native
                    .push(json!({"group": kind.group(), "version": version, "kind": kind.name()})),
                _ => required.push(
                    json!({"name": full_name(kind), "version": version, "kind": kind.name()}),
                ),
            }
        }
        let owned = self.operator.crds.iter().flat_map(|crd| {
            let served = crd.spec.versions.iter().filter(|version| version.served);
            served
                .map(|version| json!({"name": crd.metadata.name, "version": version.name, "kind": crd.spec.names.kind}))
        });
        let modes = [
            "OwnNamespace",
            "SingleNamespace",
            "MultiNamespace",
            "AllNamespaces",
        ];
        Ok(json!({
            "apiVersion": "operators.coreos.com/v1alpha1",
            "kind": "ClusterServiceVersion",
            "metadata": {"name": name, "annotations": {OPTIONAL_KINDS: optional.join(",")}},
            "spec": {
                "displayName": self.name,
                "version": version,
                "installModes": modes.map(|mode| json!({"type": mode, "supported": true})),
                "customresourcedefinitions": {"owned": Value::from_iter(owned), "required": required},
                "nativeAPIs": native,
                "install": {"strategy": "deployment", "spec": {
                    "permissions": permissions(in_group),
                    "clusterPermissions": permissions(everywhere),
                    "deployments": [{"name": self.name, "spec": self.workload_spec()}],
                }},
            },
        }))
    }
}

fn full_name(kind: &Kind) -> String {
    format!("{}.{}", kind.plural(), kind.group())
        .trim_end_matches('.')
        .into()
}
