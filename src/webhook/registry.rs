//! The webhooks that have been given to one operator.

use std::{collections::HashSet, sync::Arc};

use super::{
    AnyAdmission, AnyConversion, Sort, WebhookService, certificates::Truster, endpoint::Endpoint,
};
use crate::error::{Error, ErrorKind};

/// An operator's webhooks, in the order in which they were added.
#[derive(Clone, Default)]
pub(crate) struct Webhooks {
    pub(crate) admissions: Vec<Arc<AnyAdmission>>,
    /// This includes the conversions that have only a hub, and so need no webhook.
    pub(crate) conversions: Vec<AnyConversion>,
}

impl Webhooks {
    /// Returns every webhook that the server must serve.
    pub(crate) fn endpoints(&self) -> Vec<Arc<dyn Endpoint>> {
        let mut endpoints: Vec<Arc<dyn Endpoint>> = Vec::new();
        for admission in &self.admissions {
            endpoints.push(admission.clone());
        }
        for conversion in self.served_conversions() {
            endpoints.push(Arc::new(conversion.clone()));
        }
        endpoints
    }

    /// Returns `true` if the operator needs no server.
    pub(crate) fn is_empty(&self) -> bool {
        self.admissions.is_empty() && !self.converts()
    }

    /// Returns `true` if the API server calls the operator to convert some kind.
    pub(crate) fn converts(&self) -> bool {
        self.served_conversions().next().is_some()
    }

    /// Returns the conversions that the API server calls.
    pub(crate) fn served_conversions(&self) -> impl Iterator<Item = &AnyConversion> {
        let conversions = self.conversions.iter();
        conversions.filter(|conversion| conversion.needs_webhook())
    }

    pub(crate) fn conversion_of(&self, group: &str, kind: &str) -> Option<&AnyConversion> {
        let mut conversions = self.conversions.iter();
        conversions.find(|conversion| conversion.is_for(group, kind))
    }

    pub(crate) fn of_sort(&self, sort: Sort) -> impl Iterator<Item = &Arc<AnyAdmission>> {
        let admissions = self.admissions.iter();
        admissions.filter(move |admission| admission.sort == sort)
    }

    /// Returns the objects whose `caBundle` must hold the CA of `service`.
    pub(crate) fn trusters(&self, service: &WebhookService) -> Vec<Truster> {
        let mut trusters = Vec::new();
        if self.of_sort(Sort::Mutator).next().is_some() {
            trusters.push(Truster::Mutating(service.configuration_name()));
        }
        if self.of_sort(Sort::Validator).next().is_some() {
            trusters.push(Truster::Validating(service.configuration_name()));
        }
        for conversion in self.served_conversions() {
            trusters.push(Truster::Crd(conversion.crd_name()));
        }
        trusters
    }

    /// Fails with [`ErrorKind::Config`] if a webhook has an invalid option, if two have one name, or
    /// if a conversion does not match the CRDs.
    pub(crate) fn check(&self) -> Result<(), Error> {
        for admission in &self.admissions {
            admission.check()?;
        }
        let mut kinds = HashSet::new();
        for conversion in &self.conversions {
            conversion.check()?;
            let name = conversion.crd_name();
            if !kinds.insert(name.clone()) {
                let cause = "it has two conversions";
                let error = Error::cannot(ErrorKind::Config, "convert", name, cause);
                return Err(error.remedy("declare all its versions in one"));
            }
        }
        let mut paths = HashSet::new();
        for endpoint in self.endpoints() {
            let path = endpoint.path();
            if !paths.insert(path.clone()) {
                let cause = "two webhooks are declared for it";
                let error = Error::cannot(ErrorKind::Config, "serve", path, cause);
                return Err(error.remedy("rename one"));
            }
        }
        Ok(())
    }
}
