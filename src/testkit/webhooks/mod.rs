//! Connects the API server to the webhooks of an operator that runs in the test's own process.

mod relay;

use std::sync::Arc;

use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    core::v1::ConfigMap,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use serde_json::{Value, json};

use super::{Sandbox, eventually, failed};
use crate::{
    deploy::Install,
    error::Error,
    object::{Key, Object},
    operator::Operator,
};
pub(super) use relay::Relay;

/// The label of the ConfigMaps that a marker webhook refuses.
const MARKER: &str = "testkit.lapstrake.dev/marker";

impl Sandbox {
    /// Returns the manifests of `operator` with its Service swapped for one that leads to this
    /// process, and puts the operator behind that Service.
    ///
    /// If the operator is confined, its admission webhooks see only the sandbox's namespace.
    pub(super) async fn wire_webhooks(
        &self,
        operator: &mut Operator,
        install: &Install,
    ) -> Result<String, Error> {
        let relay = self.relay.get_or_try_init(Relay::start).await?;
        let mut shipped = operator.clone();
        let webhooks = &mut shipped.settings.webhooks;
        webhooks.address = ([0, 0, 0, 0], relay.port).into();
        let name = install.name.as_deref().unwrap_or_default();
        webhooks.service.get_or_insert(format!("{name}-webhook"));
        let service = shipped.webhook_service(&shipped.settings, self.namespace())?;

        let mut objects: Vec<Value> = serde_saphyr::from_multiple(&shipped.manifests(install)?)
            .map_err(failed("read the operator's manifests"))?;
        for object in &mut objects {
            // The API server resolves an ExternalName itself, and still checks the certificate
            // against the name of the Service.
            if object["kind"] == "Service" {
                object["spec"] = json!({"type": "ExternalName", "externalName": "localhost"});
            }
            if operator.sandbox.is_some()
                && let Some(Value::Array(webhooks)) = object.get_mut("webhooks")
            {
                for webhook in webhooks {
                    confine(webhook, self.namespace(), name);
                }
            }
        }
        operator.settings.webhooks.service = Some(service.name.clone());
        operator.test_service = Some((Arc::clone(&relay.replicas), service));
        serde_saphyr::to_string_multiple(&objects).map_err(failed("write the operator's manifests"))
    }

    /// Waits until the API server can call the webhooks of `operator`, which must have come from
    /// [`install`](Self::install) and must be running or about to run. If it has no webhook,
    /// there is nothing to wait for.
    ///
    /// ```no_run
    /// # use lapstrake::{prelude::*, testkit::Sandbox};
    /// # fn build(_: Client) -> Result<Operator> { unimplemented!() }
    /// # async fn test() -> Result<()> {
    /// let sandbox = Sandbox::new().await?;
    /// let operator = sandbox.install(build).await?;
    /// tokio::spawn(operator.run_until(std::future::pending()));
    /// sandbox.wait_for_webhooks(&operator).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit), and the operator's health, if
    /// that takes more than 60 seconds.
    pub async fn wait_for_webhooks(&self, operator: &Operator) -> Result<(), Error> {
        if !operator.has_webhooks() {
            return Ok(());
        }
        let is_serving = || async {
            let health = operator.health();
            if health.serves_webhooks {
                Ok(())
            } else {
                Err(health.to_string())
            }
        };
        eventually("the operator to serve its webhooks", is_serving).await?;
        self.pass_marker::<MutatingWebhookConfiguration>().await?;
        self.pass_marker::<ValidatingWebhookConfiguration>().await
    }

    /// Makes the API server open a new connection for each further review of the sandbox's running
    /// operators. It checks a certificate only when it connects, so a test of rotations needs this.
    #[doc(hidden)] // Only lapstrake's own tests need this.
    pub fn stop_reusing_webhook_connections(&self) {
        if let Some(relay) = self.relay.get() {
            relay.stop_keeping_alive();
        }
    }

    /// Waits until the API server has taken in every earlier change to configurations of the kind
    /// `K`. It reads them by watch, so it has done that once a new configuration has an effect.
    async fn pass_marker<K: Object>(&self) -> Result<(), Error> {
        let name = format!("marker-{}.{}", fastrand::u32(..), self.namespace());
        let webhook = json!({
            "name": name.clone() + ".invalid",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": {"name": "no-such-service", "namespace": self.namespace()}},
            "objectSelector": {"matchLabels": {MARKER: name}},
            "rules": [{
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "resources": ["configmaps"],
                "operations": ["CREATE"],
            }],
        });
        self.apply(&json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"name": name},
            "webhooks": [webhook],
        }))
        .await?;

        // The operator's own webhooks do not see this namespace, unless they ask to see the system.
        let config_maps = Api::<ConfigMap>::namespaced(self.admin(), "kube-system");
        let probe = ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                labels: Some([(MARKER.into(), name.clone())].into()),
                ..ObjectMeta::default()
            },
            ..ConfigMap::default()
        };
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let is_refused = || async {
            match config_maps.create(&dry_run, &probe).await {
                Err(error) if error.to_string().contains("no-such-service") => Ok(()),
                other => Err(other.map(drop)),
            }
        };
        eventually(
            "the API server to read the webhook configurations",
            is_refused,
        )
        .await?;
        self.delete::<K>(Key::new(None, &name)).await
    }
}

/// Limits a webhook to `namespace`, in place of any choice of namespaces by name.
///
/// The test's objects share that namespace with the operator, so an exemption of the operator's
/// namespace is narrowed to Leases and to the objects that are named after its `workload`.
fn confine(webhook: &mut Value, namespace: &str, workload: &str) {
    const NAME: &str = "kubernetes.io/metadata.name";
    let terms = &mut webhook["namespaceSelector"]["matchExpressions"];
    let mut kept = terms.as_array().cloned().unwrap_or_default();
    let is_exemption = |term: &Value| term["key"] == NAME && term["operator"] == "NotIn";
    let has_exemption = kept.iter().any(is_exemption);
    kept.retain(|term| term["key"] != NAME);
    kept.push(json!({"key": NAME, "operator": "In", "values": [namespace]}));
    *terms = kept.into();

    if has_exemption {
        let expression = format!(
            "request.resource.resource != 'leases' \
             && !(has(request.name) && request.name.contains('{workload}'))"
        );
        let conditions = &mut webhook["matchConditions"];
        let mut all = conditions.as_array().cloned().unwrap_or_default();
        all.push(
            json!({"name": "testkit.lapstrake.dev/not-the-operator", "expression": expression}),
        );
        *conditions = all.into();
    }
}
