//! Generates the Deployment or StatefulSet that runs an operator.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::{Value, json};

use super::manifests::ManifestInputs;
use crate::{error::Error, operator::Settings};

/// The address on which a pod serves its probes and metrics, unless the settings give another.
const DEFAULT_ADMIN_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8081);

/// How much longer than the drain limit a pod gets to terminate. The operator uses this time to
/// release the Lease and to send its last Events and spans.
const EXIT_SECONDS: u64 = 10;

impl ManifestInputs<'_> {
    /// Returns a StatefulSet if the operator is sharded, and a Deployment otherwise.
    pub(super) fn workload(&self) -> Result<Value, Error> {
        let kind = match self.install.shards {
            Some(_) => "StatefulSet",
            None => "Deployment",
        };
        Ok(json!({
            "apiVersion": "apps/v1",
            "kind": kind,
            "metadata": self.metadata(self.name, Some(&self.install.own_namespace)),
            "spec": self.workload_spec()?,
        }))
    }

    /// Returns the `spec` of the operator's Deployment or StatefulSet.
    pub(super) fn workload_spec(&self) -> Result<Value, Error> {
        let mut spec = json!({
            "replicas": self.install.shards.unwrap_or(self.install.replicas),
            "selector": {"matchLabels": self.labels()},
            "template": {
                "metadata": {"labels": self.labels()},
                "spec": self.pod_spec(),
            },
        });
        if self.install.shards.is_some() {
            spec["serviceName"] = self.name.into();
            spec["podManagementPolicy"] = "Parallel".into();
        } else if !self.settings.leader_elect && !self.settings.balance {
            // Without leader election, the old and the new pod of a rolling update would both
            // reconcile at once.
            spec["strategy"] = json!({"type": "Recreate"});
        } else {
            // These are the defaults. Unless they are stated, a later server-side apply of `Recreate`
            // leaves them in place, and is refused.
            let pace = json!({"maxSurge": "25%", "maxUnavailable": "25%"});
            spec["strategy"] = json!({"type": "RollingUpdate", "rollingUpdate": pace});
        }
        #[cfg(feature = "webhook")]
        self.serve_webhooks(&mut spec)?;
        Ok(spec)
    }

    fn pod_spec(&self) -> Value {
        let drain_seconds = self.settings.drain_limit.as_secs();
        json!({
            "serviceAccountName": self.name,
            "terminationGracePeriodSeconds": drain_seconds.saturating_add(EXIT_SECONDS),
            // There is no `runAsUser`, because OpenShift assigns its own. Elsewhere the image must
            // name its user by number, or the kubelet cannot verify `runAsNonRoot`.
            "securityContext": {
                "runAsNonRoot": true,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [self.container()],
        })
    }

    fn container(&self) -> Value {
        let mut settings = self.settings.clone();
        if cfg!(feature = "admin") && settings.admin_address.is_none() {
            settings.admin_address = Some(DEFAULT_ADMIN_ADDRESS);
        }
        let mut container = json!({
            "name": self.name,
            "image": self.install.image,
            "args": self.args(&settings),
            "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        });
        let env = self.env();
        if !env.is_empty() {
            container["env"] = env.into();
        }
        // The kubelet cannot probe a port that listens only on the pod's loopback interface.
        if let Some(address) = settings.admin_address
            && !address.ip().is_loopback()
        {
            container["ports"] = json!([{"name": "admin", "containerPort": address.port()}]);
            container["livenessProbe"] = probe("/healthz");
            container["readinessProbe"] = probe("/readyz");
        }
        container
    }

    /// Returns the container's arguments, which run the operator with `settings`.
    fn args(&self, settings: &Settings) -> Vec<String> {
        let mut args = vec!["run".to_owned()];
        for flag in settings.flags() {
            args.push(escape_variables(&flag));
        }
        if let Some(count) = self.install.shards {
            // The kubelet replaces `$(SHARD)` with the variable that holds the pod's index.
            args.push(format!("--shard=$(SHARD)/{count}"));
        }
        args
    }

    /// Returns the environment variables that the user has given.
    pub(super) fn given_env(&self) -> Vec<Value> {
        let mut env = Vec::new();
        for (name, value) in &self.install.env {
            env.push(json!({"name": name, "value": escape_variables(value)}));
        }
        env
    }

    /// Returns the container's environment variables.
    fn env(&self) -> Vec<Value> {
        let mut env = self.given_env();
        if self.install.shards.is_some() {
            let pod_index = "metadata.labels['apps.kubernetes.io/pod-index']";
            env.push(variable_from_pod("SHARD", pod_index));
        } else if self.install.olm.is_some() {
            // OLM annotates the pod with the namespaces that its OperatorGroup targets.
            let targets = "metadata.annotations['olm.targetNamespaces']";
            env.push(variable_from_pod("LAPSTRAKE_NAMESPACE", targets));
        }
        env
    }
}

/// Returns an environment variable that the downward API fills from a field of the pod.
fn variable_from_pod(name: &str, field_path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field_path}}})
}

/// Returns an HTTP probe of `path` on the container's `admin` port.
fn probe(path: &str) -> Value {
    json!({"httpGet": {"path": path, "port": "admin"}, "timeoutSeconds": 5})
}

/// Escapes a container's argument or variable, so that the kubelet does not expand `$(NAME)` in it.
fn escape_variables(text: &str) -> String {
    text.replace('$', "$$")
}
