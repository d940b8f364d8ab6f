//! The webhooks that have been given to one operator.

use std::{collections::HashSet, sync::Arc};

use super::{AnyAdmission, Sort, WebhookService, certificates::Truster, endpoint::Endpoint};
use crate::error::{Error, ErrorKind};

/// An operator's webhooks, in the order in which they were added.
#[derive(Clone, Default)]
pub(crate) struct Webhooks {
    pub(crate) admissions: Vec<Arc<AnyAdmission>>,
}

impl Webhooks {
    /// Returns every webhook that the server must serve.
    pub(crate) fn endpoints(&self) -> Vec<Arc<dyn Endpoint>> {
        let mut endpoints: Vec<Arc<dyn Endpoint>> = Vec::new();
        for admission in &self.admissions {
            endpoints.push(admission.clone());
        }
        endpoints
    }

    /// Returns `true` if the operator needs no server.
    pub(crate) fn is_empty(&self) -> bool {
        self.endpoints().is_empty()
    }

    /// Returns `true` if the API server calls the operator to convert some kind.
    pub(crate) fn converts(&self) -> bool {
        false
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
        trusters
    }

    /// Fails with [`ErrorKind::Config`] if a webhook has an invalid option, or two have one name.
    pub(crate) fn check(&self) -> Result<(), Error> {
        for admission in &self.admissions {
            admission.check()?;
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
