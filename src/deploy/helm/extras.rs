//! The objects that a chart has beyond the plain manifests.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::{
    deploy::{manifests::ManifestInputs, rules::RBAC_GROUP},
    error::{Error, ErrorKind},
};

const ALERTS: &str = include_str!("../../../docs/alerts.yaml");

/// A ClusterRole for the people who use a kind.
pub(super) struct UserRole {
    pub(super) object: Value,
    /// The label that adds the role's rules to one of Kubernetes' own roles.
    pub(super) aggregation: String,
}

/// Returns `true` if the pods of `workload` serve `/metrics` on their port `admin`.
pub(super) fn serves_metrics(workload: &Value) -> bool {
    let first_port = &workload["spec"]["template"]["spec"]["containers"][0]["ports"][0];
    cfg!(feature = "prometheus") && first_port["name"] == "admin"
}

impl ManifestInputs<'_> {
    /// Returns the roles to view and to edit the kind of `crd`. Kubernetes' `admin` includes its `edit`,
    /// which includes its `view`. Only the operator may write a status.
    pub(super) fn user_roles(&self, crd: &CustomResourceDefinition) -> [UserRole; 2] {
        let (group, plural) = (&crd.spec.group, &crd.spec.names.plural);
        let mut resources = vec![plural.clone()];
        let mut subresources = crd.spec.versions.iter().flat_map(|it| &it.subresources);
        if subresources.any(|it| it.scale.is_some()) {
            resources.push(format!("{plural}/scale"));
        }
        let view = ["get", "list", "watch"];
        let change = ["create", "update", "patch", "delete", "deletecollection"];
        let edit = [&view[..], &change].concat();
        [("view", &view[..]), ("edit", &edit)].map(|(role, verbs)| {
            let name = format!("{}:{plural}.{group}:{role}", self.install.own_namespace);
            UserRole {
                object: json!({
                    "apiVersion": format!("{RBAC_GROUP}/v1"),
                    "kind": "ClusterRole",
                    "metadata": self.metadata(&name, None),
                    "rules": [{"apiGroups": [group], "resources": resources, "verbs": verbs}],
                }),
                aggregation: format!("{RBAC_GROUP}/aggregate-to-{role}"),
            }
        })
    }

    pub(super) fn disruption_budget(&self) -> Value {
        let spec = json!({
            "selector": {"matchLabels": self.labels()},
            "maxUnavailable": 1,
            // Otherwise an operator that is not ready would hold up the drain of its node.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        });
        self.namespaced("policy/v1", "PodDisruptionBudget", self.name, spec)
    }

    /// Returns the Service through which Prometheus finds the pods. Its name becomes the label `job`.
    pub(super) fn metrics_service(&self) -> Value {
        let spec = json!({
            "clusterIP": "None",
            "selector": self.labels(),
            "ports": [{"name": "metrics", "port": 8081, "targetPort": "admin"}],
        });
        self.namespaced("v1", "Service", &self.job(), spec)
    }

    pub(super) fn service_monitor(&self) -> Value {
        let spec = json!({
            "selector": {"matchLabels": self.labels()},
            "endpoints": [{"port": "metrics"}],
        });
        self.namespaced(
            "monitoring.coreos.com/v1",
            "ServiceMonitor",
            self.name,
            spec,
        )
    }

    /// Returns the alerts of the manual, each limited to this installation. Otherwise every operator's
    /// chart would raise the alerts of all operators.
    pub(super) fn prometheus_rule(&self) -> Result<Value, Error> {
        let mut spec: Value = serde_saphyr::from_str(ALERTS)
            .map_err(|error| Error::cannot(ErrorKind::Config, "read", "the alerts", error))?;
        // Both names are DNS labels, so they need no escaping.
        let (job, namespace) = (self.job(), &self.install.own_namespace);
        let ours = format!(r#"{{job="{job}",namespace="{namespace}"}}"#);
        if let Value::Array(rules) = &mut spec["groups"][0]["rules"] {
            for rule in rules.iter_mut() {
                let all = rule["expr"].as_str().unwrap_or_default().trim();
                rule["expr"] = format!("({all}) and on (job, namespace) up{ours}").into();
            }
            rules.push(json!({
                "alert": "OperatorAbsent",
                "expr": format!("absent(up{ours})"),
                "for": "5m",
                "labels": {"severity": "critical"},
                "annotations": {"summary": format!("Prometheus finds no pod of {}.", self.name)},
            }));
        }
        Ok(self.namespaced(
            "monitoring.coreos.com/v1",
            "PrometheusRule",
            self.name,
            spec,
        ))
    }

    fn job(&self) -> String {
        format!("{}-metrics", self.name)
    }

    fn namespaced(&self, api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
        let metadata = self.metadata(name, Some(&self.install.own_namespace));
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    }
}
