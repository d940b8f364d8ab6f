//! The Deployment or StatefulSet that runs an operator.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Value, json};

use super::{ManifestInputs, labels, metadata};

const ADMIN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8081);
/// After the drain, for releasing the Lease and sending the last Events and spans.
const EXIT_SECONDS: u64 = 10;

impl ManifestInputs<'_> {
    pub(super) fn workload(&self) -> Value {
        let kind = if self.install.shards.is_some() {
            "StatefulSet"
        } else {
            "Deployment"
        };
        let metadata = metadata(self.name, self.name, Some(&self.install.own_namespace));
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": self.workload_spec()})
    }

    pub(super) fn workload_spec(&self) -> Value {
        let mut spec = json!({
            "replicas": self.install.shards.unwrap_or(self.install.replicas),
            "selector": {"matchLabels": labels(self.name)},
            "template": {"metadata": {"labels": labels(self.name)}, "spec": {
                "serviceAccountName": self.name,
                "terminationGracePeriodSeconds": self.settings.drain_limit.as_secs().saturating_add(EXIT_SECONDS),
                // No user is named, since OpenShift picks its own. The image must name one by number.
                "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [self.container()],
            }},
        });
        if self.install.shards.is_some() {
            (spec["serviceName"], spec["podManagementPolicy"]) =
                (self.name.into(), "Parallel".into());
        } else if !self.settings.leader_elect {
            // A rolling update would run two at once.
            spec["strategy"] = json!({"type": "Recreate"});
        }
        spec
    }

    fn container(&self) -> Value {
        let mut settings = self.settings.clone();
        if cfg!(feature = "admin") {
            settings.admin_address.get_or_insert(ADMIN);
        }
        let flags = settings.flags().into_iter().map(|flag| literal(&flag));
        let shard = self
            .install
            .shards
            .map(|count| format!("--shard=$(SHARD)/{count}"));
        let mut container = json!({
            "name": self.name,
            "image": self.install.image,
            "args": Value::from_iter(["run".into()].into_iter().chain(flags).chain(shard)),
            "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
            },
        });
        let from_pod = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let mut env = Vec::from_iter(
            self.install
                .env
                .iter()
                .map(|(name, value)| json!({"name": name, "value": literal(value)})),
        );
        if self.install.shards.is_some() {
            env.push(from_pod(
                "SHARD",
                "metadata.labels['apps.kubernetes.io/pod-index']",
            ));
        } else if self.install.olm.is_some() {
            env.push(from_pod(
                "LAPSTRAKE_NAMESPACE",
                "metadata.annotations['olm.targetNamespaces']",
            ));
        }
        if !env.is_empty() {
            container["env"] = env.into();
        }
        // The kubelet cannot reach a port on loopback.
        if let Some(address) = settings
            .admin_address
            .filter(|address| !address.ip().is_loopback())
        {
            let probe = |path: &str| json!({"httpGet": {"path": path, "port": "admin"}, "timeoutSeconds": 5});
            container["ports"] = json!([{"name": "admin", "containerPort": address.port()}]);
            (container["livenessProbe"], container["readinessProbe"]) =
                (probe("/healthz"), probe("/readyz"));
        }
        container
    }
}

/// The kubelet would expand `$(NAME)`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}
