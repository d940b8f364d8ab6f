//! Adds webhooks to an operator. [`serving`] runs them.

mod migration;
mod serving;

use std::sync::Arc;

use super::{Operator, Settings, Task};
use crate::{
    error::{Error, ErrorKind},
    object::{Object, is_dns_label},
    webhook::{
        AnyAdmission, CertificatePlan, CertificateSource, Conversion, Mutator, Sort, Validator,
        WebhookService,
    },
};
pub(crate) use serving::{Replicas, Serving};

/// These methods need the `webhook` feature. [The module of that name](crate::webhook) has an example.
impl Operator {
    /// Adds a validating admission webhook, which every replica serves.
    pub fn validator<K: Object>(mut self, validator: Validator<K>) -> Self {
        let admission = AnyAdmission::new(&validator, Sort::Validator);
        self.webhooks.admissions.push(Arc::new(admission));
        self
    }

    /// Adds a mutating admission webhook, which every replica serves. The API server calls an
    /// operator's mutators in the order in which they were added.
    pub fn mutator<K: Object>(mut self, mutator: Mutator<K>) -> Self {
        let admission = AnyAdmission::new(&mutator, Sort::Mutator);
        self.webhooks.admissions.push(Arc::new(admission));
        self
    }

    /// Declares the versions of a kind whose CRDs are given to [`crd`](Self::crd).
    ///
    /// Every replica serves the conversion webhook, and the CRD in the manifests refers to it. The
    /// leader migrates objects to the stored version, in a [task](Self::leader_task) that is called
    /// `migrate <name of the CRD>`.
    ///
    /// If the CRDs and `conversion` do not have the same versions, [`run`](Self::run) and the
    /// manifests fail with [`ErrorKind::Config`].
    pub fn conversion<Hub: Object>(mut self, conversion: Conversion<Hub>) -> Self {
        let mut conversion = conversion.erased;
        for crd in &self.crds {
            conversion.learn(crd);
        }
        if conversion.migration_rate > 0 {
            let index = self.webhooks.conversions.len();
            let name = format!("migrate {}", conversion.crd_name());
            let migrate =
                move |cx, operator: &Self| migration::migrate(index, cx, operator.clone());
            self.tasks.push(Task::new(name, migrate, false));
        }
        self.webhooks.conversions.push(conversion);
        self
    }

    /// Returns the Service through which the API server reaches the operator, if that runs in
    /// `namespace` with `settings`. Fails if no Service can have the name.
    pub(crate) fn webhook_service(
        &self,
        settings: &Settings,
        namespace: &str,
    ) -> Result<WebhookService, Error> {
        let name = match &settings.webhooks.service {
            Some(name) => name.clone(),
            None => format!("{}-webhook", self.name),
        };
        if !is_dns_label(&name) || name.starts_with(|first: char| first.is_ascii_digit()) {
            let cause = "no Service can be called that";
            let error = Error::cannot(
                ErrorKind::Config,
                "serve webhooks as",
                format!("{name:?}"),
                cause,
            );
            return Err(error.remedy(
                "give a --webhook-service of up to 63 lower-case letters, digits and inner \
                 hyphens that starts with a letter",
            ));
        }
        Ok(WebhookService {
            name,
            namespace: namespace.into(),
            port: settings.webhooks.address.port(),
        })
    }

    /// Returns where the certificate comes from and who must trust it, if the operator runs in
    /// `namespace` with `settings`.
    pub(crate) fn certificate_plan(
        &self,
        settings: &Settings,
        namespace: &str,
    ) -> Result<CertificatePlan, Error> {
        let service = self.webhook_service(settings, namespace)?;
        let source = match &settings.webhooks.certificates {
            Some(folder) => CertificateSource::Files(folder.clone()),
            None => CertificateSource::Secret {
                lifetime: settings.webhooks.certificate_lifetime,
            },
        };
        Ok(CertificatePlan {
            trusters: self.webhooks.trusters(&service),
            service,
            source,
        })
    }
}
