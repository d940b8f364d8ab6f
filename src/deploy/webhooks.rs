//! The part of an operator's manifests that registers its webhooks and leads the API server to them.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Install, install::invalid, manifests::ManifestInputs};
use crate::{
    error::Error,
    operator::{Operator, Settings},
    webhook::{Endpoint, Sort, WebhookService},
};

/// Where OLM mounts the certificate that it makes. The Secret of cert-manager is mounted there too.
const MOUNTED_CERTIFICATES: &str = "/tmp/k8s-webhook-server/serving-certs";

/// The annotation that has cert-manager inject the CA of a Certificate.
pub(super) const INJECT_CA_FROM: &str = "cert-manager.io/inject-ca-from";

/// Changes `settings` to those that the pods of the workload `name` need in order to serve webhooks.
/// Fails if the API server could not reach those pods.
pub(super) fn adapt_settings(
    operator: &Operator,
    install: &Install,
    name: &str,
    settings: &mut Settings,
) -> Result<(), Error> {
    operator.webhooks.check()?;
    if operator.webhooks.is_empty() {
        return Ok(());
    }
    let webhooks = &mut settings.webhooks;
    if webhooks.address.port() == 0 || webhooks.address.ip().is_loopback() {
        let cause = format!("a Service cannot reach webhooks on {}", webhooks.address);
        return Err(invalid(&cause, "give a --webhook-address such as :9443"));
    }
    if install.cert_manager && install.olm.is_some() {
        let cause = "OLM makes the certificates itself";
        return Err(invalid(cause, "leave --cert-manager out"));
    }
    if name != operator.name {
        webhooks.service.get_or_insert(format!("{name}-webhook"));
    }
    if install.olm.is_some() {
        webhooks.certificates = Some(PathBuf::from(MOUNTED_CERTIFICATES));
    } else if install.cert_manager {
        webhooks
            .certificates
            .get_or_insert(MOUNTED_CERTIFICATES.into());
    }
    // An update must start the new pod before it stops the old one, or writes would be refused in
    // between. Only one of the two may reconcile.
    settings.leader_elect |= !settings.balance;
    Ok(())
}

impl ManifestInputs<'_> {
    /// Returns the webhooks' Service, or `None` if the operator has no webhook.
    pub(super) fn webhook_service(&self) -> Result<Option<WebhookService>, Error> {
        if self.operator.webhooks.is_empty() {
            return Ok(None);
        }
        let namespace = &self.install.own_namespace;
        self.operator
            .webhook_service(&self.settings, namespace)
            .map(Some)
    }

    /// Returns the Service, any objects for cert-manager, and the webhook configurations. These come
    /// last in the manifests, because they refuse writes until the operator runs.
    pub(super) fn webhook_objects(&self) -> Result<Vec<Value>, Error> {
        let Some(service) = self.webhook_service()? else {
            return Ok(Vec::new());
        };
        let metadata = self.metadata(&service.name, Some(&service.namespace));
        let port = json!({"name": "webhook", "port": service.port, "targetPort": "webhook"});
        let mut objects = vec![json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": {"selector": self.labels(), "ports": [port]},
        })];
        if self.install.cert_manager {
            objects.extend(self.cert_manager_objects(&service));
        }

        let watched = self.settings.namespace_names();
        for (sort, kind) in [
            (Sort::Mutator, "MutatingWebhookConfiguration"),
            (Sort::Validator, "ValidatingWebhookConfiguration"),
        ] {
            let mut entries = Vec::new();
            for admission in self.operator.webhooks.of_sort(sort) {
                entries.push(admission.entry(&service, self.name, &watched)?);
            }
            if entries.is_empty() {
                continue;
            }
            let mut configuration = json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": kind,
                "metadata": self.metadata(&service.configuration_name(), None),
                "webhooks": entries,
            });
            self.ask_for_injection(&service, &mut configuration);
            objects.push(configuration);
        }
        Ok(objects)
    }

    /// Annotates `object` so that cert-manager injects its `caBundle`, if cert-manager is to be used.
    pub(super) fn ask_for_injection(&self, service: &WebhookService, object: &mut Value) {
        if self.install.cert_manager {
            let certificate = format!("{}/{}", service.namespace, service.name);
            object["metadata"]["annotations"][INJECT_CA_FROM] = certificate.into();
        }
    }

    /// Changes the `spec` of the operator's workload so that its pods serve the webhooks.
    pub(super) fn serve_webhooks(&self, spec: &mut Value) -> Result<(), Error> {
        let Some(service) = self.webhook_service()? else {
            return Ok(());
        };
        if self.install.shards.is_none() {
            let one_more = json!({"maxUnavailable": 0, "maxSurge": 1});
            spec["strategy"] = json!({"type": "RollingUpdate", "rollingUpdate": one_more});
        }
        let pod = &mut spec["template"]["spec"];
        let container = &mut pod["containers"][0];
        let Some(ports) = container["ports"].as_array_mut() else {
            let cause = "the kubelet could not tell when the webhooks are ready";
            return Err(invalid(cause, "give an --admin-address such as :8081"));
        };
        ports.push(json!({"name": "webhook", "containerPort": service.port}));
        // `/readyz` waits for the caches, which may be waiting for this pod to convert their objects.
        container["readinessProbe"]["httpGet"]["path"] = "/readyz/webhooks".into();
        container["readinessProbe"]["periodSeconds"] = 2.into();

        if let Some(folder) = &self.settings.webhooks.certificates
            && self.install.olm.is_none()
        {
            let mount = json!({"name": "certificate", "mountPath": folder.display().to_string(), "readOnly": true});
            container["volumeMounts"] = json!([mount]);
            pod["volumes"] =
                json!([{"name": "certificate", "secret": {"secretName": service.name}}]);
        }
        let grace = &mut pod["terminationGracePeriodSeconds"];
        let linger = self.settings.webhooks.linger.as_secs();
        *grace = grace.as_u64().unwrap_or(0).saturating_add(linger).into();
        Ok(())
    }

    /// Adds the `webhookdefinitions` to a ClusterServiceVersion. OLM makes the Service and the
    /// configurations from them, and chooses their namespaces itself.
    pub(super) fn with_webhook_definitions(&self, mut csv: Value) -> Result<Value, Error> {
        let Some(service) = self.webhook_service()? else {
            return Ok(csv);
        };
        let mut definitions = Vec::new();
        for admission in &self.operator.webhooks.admissions {
            let name = &admission.name;
            if admission.has_own_conditions() {
                let cause =
                    format!("OLM cannot give webhook {name:?} its namespaces or conditions");
                return Err(invalid(&cause, "check those in the webhook's function"));
            }
            if admission.could_lock_out() {
                let cause = format!(
                    "OLM cannot keep webhook {name:?} from refusing what the operator needs to start"
                );
                return Err(invalid(
                    &cause,
                    "add `.ignore_failures()` or `.including_system()`",
                ));
            }
            let mut definition = admission.entry(&service, self.name, &[])?;
            let path = definition["clientConfig"]["service"]["path"].take();
            if let Value::Object(fields) = &mut definition {
                for unsupported in [
                    "name",
                    "clientConfig",
                    "namespaceSelector",
                    "matchConditions",
                ] {
                    fields.remove(unsupported);
                }
            }
            definition["type"] = match admission.sort {
                Sort::Mutator => "MutatingAdmissionWebhook".into(),
                Sort::Validator => "ValidatingAdmissionWebhook".into(),
            };
            // OLM wants each name once, and a mutator and a validator may share theirs.
            let initial = if admission.sort == Sort::Mutator {
                'm'
            } else {
                'v'
            };
            definition["generateName"] = format!("{initial}.{}", admission.qualified_name()).into();
            definitions.push(self.served_by_our_deployment(definition, &service, path));
        }
        for conversion in self.operator.webhooks.served_conversions() {
            let definition = json!({
                "type": "ConversionWebhook",
                "generateName": format!("c.{}", conversion.crd_name()),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "conversionCRDs": [conversion.crd_name()],
            });
            let path = conversion.path().into();
            definitions.push(self.served_by_our_deployment(definition, &service, path));
        }
        // A CRD has one conversion for the whole cluster, so OLM refuses any other install mode.
        if self.operator.webhooks.converts()
            && let Value::Array(modes) = &mut csv["spec"]["installModes"]
        {
            for mode in modes {
                mode["supported"] = (mode["type"] == "AllNamespaces").into();
            }
        }
        csv["spec"]["webhookdefinitions"] = definitions.into();
        Ok(csv)
    }

    /// Completes an OLM webhook definition with the Deployment, the port and the path that serve it.
    fn served_by_our_deployment(
        &self,
        mut definition: Value,
        service: &WebhookService,
        path: Value,
    ) -> Value {
        definition["deploymentName"] = self.name.into();
        definition["containerPort"] = 443.into();
        definition["targetPort"] = service.port.into();
        definition["webhookPath"] = path;
        definition
    }

    /// Returns the objects with which cert-manager makes a CA, and a certificate for `service`.
    ///
    /// The certificate is not self-signed. Its renewal would then change the `caBundle` at once,
    /// while the pods serve the old one until the kubelet has updated their mount.
    fn cert_manager_objects(&self, service: &WebhookService) -> [Value; 4] {
        let object = |kind: &str, name: &str, spec: Value| {
            let metadata = self.metadata(name, Some(&service.namespace));
            json!({"apiVersion": "cert-manager.io/v1", "kind": kind, "metadata": metadata, "spec": spec})
        };
        let name = &service.name;
        let root = format!("{name}-root");
        let ca = format!("{name}-ca");
        let ca_spec = json!({
            "secretName": ca,
            "isCA": true,
            "commonName": name,
            "duration": "87600h",
            "issuerRef": {"kind": "Issuer", "name": root},
        });
        let serving_spec = json!({
            "secretName": name,
            "dnsNames": [format!("{name}.{}.svc", service.namespace)],
            "issuerRef": {"kind": "Issuer", "name": ca},
        });
        [
            object("Issuer", &root, json!({"selfSigned": {}})),
            object("Certificate", &ca, ca_spec),
            object("Issuer", &ca, json!({"ca": {"secretName": ca}})),
            object("Certificate", name, serving_spec),
        ]
    }
}
