//! Writes what an operator's conversions declare into its CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition as Crd, ServiceReference,
    WebhookClientConfig, WebhookConversion,
};
use kube::ResourceExt;

use super::{Install, webhooks::INJECT_CA_FROM};
use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, Settings},
    webhook::{Endpoint, WebhookService},
};

impl Operator {
    /// Returns the CRDs as they were given, but with the stored version, the served versions and the
    /// webhook that the conversions declare.
    pub(super) fn crds_with_conversions(
        &self,
        settings: &Settings,
        namespace: &str,
    ) -> Result<Vec<Crd>, Error> {
        self.webhooks.check()?;
        let mut crds = self.crds.clone();
        for crd in &mut crds {
            let spec = &mut crd.spec;
            let Some(conversion) = self.webhooks.conversion_of(&spec.group, &spec.names.kind)
            else {
                continue;
            };
            for version in &mut spec.versions {
                version.storage = version.name == conversion.stored.version();
                let mut unserved = conversion.unserved.iter();
                version.served &= unserved.all(|kind| kind.version() != version.name);
            }
            if !conversion.needs_webhook() {
                continue;
            }
            if spec
                .conversion
                .as_ref()
                .is_some_and(|own| own.webhook.is_some())
            {
                let cause = "its CRD names a conversion webhook already";
                let error =
                    Error::cannot(ErrorKind::Config, "convert", conversion.crd_name(), cause);
                return Err(error.remedy("leave `spec.conversion` out"));
            }
            let service = match &self.test_service {
                Some((_, service)) => service.clone(),
                None => self.webhook_service(settings, namespace)?,
            };
            spec.conversion = Some(stanza(service, conversion.path()));
        }
        Ok(crds)
    }
}

/// Returns a CRD's `spec.conversion`. It has no `caBundle`, so that applying the CRD again leaves the
/// injected one alone.
fn stanza(service: WebhookService, path: String) -> CustomResourceConversion {
    let service = ServiceReference {
        name: service.name,
        namespace: service.namespace,
        path: Some(path),
        port: Some(service.port.into()),
    };
    CustomResourceConversion {
        strategy: "Webhook".into(),
        webhook: Some(WebhookConversion {
            client_config: Some(WebhookClientConfig {
                service: Some(service),
                ..WebhookClientConfig::default()
            }),
            conversion_review_versions: vec!["v1".into()],
        }),
    }
}

/// Annotates those `crds` that the operator converts so that cert-manager injects their `caBundle`, if
/// cert-manager is to be used.
pub(super) fn with_injection(
    operator: &Operator,
    install: &Install,
    settings: &Settings,
    mut crds: Vec<Crd>,
) -> Result<Vec<Crd>, Error> {
    for crd in &mut crds {
        let mut conversions = operator.webhooks.served_conversions();
        if install.cert_manager && conversions.any(|it| it.crd_name() == crd.name_any()) {
            let service = operator.webhook_service(settings, &install.own_namespace)?;
            let certificate = format!("{}/{}", service.namespace, service.name);
            crd.annotations_mut()
                .insert(INJECT_CA_FROM.into(), certificate);
        }
    }
    Ok(crds)
}
