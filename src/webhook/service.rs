//! The Service through which the API server reaches an operator's webhooks.

use serde_json::{Value, json};

/// The name, namespace and port of the webhooks' Service. The Secret with the certificate has the
/// same name and namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WebhookService {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) port: u16,
}

impl WebhookService {
    /// Returns the name of the operator's validating and mutating webhook configurations. They are
    /// cluster-scoped, so the namespace keeps two installations apart.
    pub(crate) fn configuration_name(&self) -> String {
        format!("{}.{}", self.name, self.namespace)
    }

    /// Returns the `clientConfig` of the webhook at `path`. It has no `caBundle`, so that applying
    /// the manifests again leaves the injected one alone.
    pub(crate) fn client_config(&self, path: &str) -> Value {
        json!({"service": {
            "name": self.name,
            "namespace": self.namespace,
            "port": self.port,
            "path": path,
        }})
    }
}
