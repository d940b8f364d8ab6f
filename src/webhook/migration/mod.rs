//! Moves a kind's objects off its old versions, so that those can be removed from the CRD.
//!
//! [`storage`] reads and writes the CRD, and [`sweep`] visits the objects. [`mend`] decides what each
//! needs, and [`field_sets`] translates `managedFields`.

mod field_sets;
mod mend;
mod storage;
mod sweep;

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use tokio::time::sleep;

use super::AnyConversion;
use crate::{
    error::Error,
    object::{Cluster, Kind},
    stack::Right,
};
use mend::Mender;
use storage::Storage;
use sweep::Sweep;

/// The field manager of the migration's writes. It is left owning no field of an object.
pub(super) const MANAGER: &str = "lapstrake-migration";

/// How often the objects are looked at again while clients can still write at an old version.
const SWEEP_PERIOD: Duration = Duration::from_secs(3600);

/// The objects of one kind that the operator may list and patch.
#[derive(Clone)]
pub(crate) struct Collection {
    pub(crate) kind: Kind,
    /// `None` means every namespace.
    pub(crate) namespaces: Option<Vec<String>>,
}

/// The migration of one kind.
pub(crate) struct Migration {
    pub(crate) operator: String,
    pub(crate) conversion: AnyConversion,
    /// The namespaces that the operator is limited to, if it is.
    pub(crate) namespaces: Option<Vec<String>>,
    /// The versions at which the operator's own controllers write. Mending those would never end.
    pub(crate) in_use: Vec<String>,
    /// The other kinds whose ownerReferences are mended.
    pub(crate) dependents: Vec<Collection>,
}

/// Shows what the migration is doing.
pub(crate) type Report<'a> = &'a (dyn Fn(String) + Send + Sync);

impl Migration {
    /// Returns the kind at the version that objects are moved to, and are read and written at.
    fn target(&self) -> &Kind {
        let conversion = &self.conversion;
        if conversion.unserved.contains(&conversion.stored) {
            &conversion.hub.kind
        } else {
            &conversion.stored
        }
    }

    /// Returns `true` if `api_version` is a version of the kind that nothing should name any more.
    fn is_old(&self, api_version: &str) -> bool {
        let hub = &self.conversion.hub.kind;
        hub.is(api_version, hub.name())
            && api_version != hub.api_version()
            && api_version != self.target().api_version()
            && !self.in_use.iter().any(|used| used == api_version)
    }

    /// Returns the RBAC permissions that the migration needs beyond those of the controllers.
    pub(crate) fn rights(&self, has_status: bool) -> Vec<Right> {
        let on_objects = |verbs| {
            let right = Right::untyped(self.target().clone(), verbs);
            match &self.namespaces {
                Some(namespaces) => right.in_namespaces(namespaces),
                None => right.in_all_namespaces(),
            }
        };
        let on_crd = |verbs| {
            Right::of::<CustomResourceDefinition>(verbs).named([self.conversion.crd_name()])
        };
        let mut rights = vec![on_objects(&["get", "list", "patch"]), on_crd(&["get"])];
        if has_status {
            rights.push(on_objects(&["patch"]).subresource("status"));
        }
        if self.namespaces.is_none() {
            rights.push(on_crd(&["patch"]));
            rights.push(on_crd(&["patch"]).subresource("status"));
        }
        rights
    }

    /// Migrates the kind, and does so again from time to time while its CRD has an old version.
    ///
    /// Fails if a request fails, or if some objects could not be migrated. A further call skips the
    /// objects that are done.
    pub(crate) async fn run(&self, cluster: &Cluster, report: Report<'_>) -> Result<(), Error> {
        metrics::describe_gauge!(
            "lapstrake_migration_complete",
            "1 if the last migration of a CRD left nothing at an old version, and otherwise 0."
        );
        let is_complete = metrics::gauge!(
            "lapstrake_migration_complete",
            "operator" => self.operator.clone(),
            "crd" => self.conversion.crd_name()
        );
        loop {
            is_complete.set(0);
            let has_old_versions = self.migrate(cluster, report).await?;
            is_complete.set(1);
            if !has_old_versions {
                return Ok(());
            }
            sleep(SWEEP_PERIOD).await;
        }
    }

    /// Migrates the kind once. Returns `true` if its CRD still has an old version.
    async fn migrate(&self, cluster: &Cluster, report: Report<'_>) -> Result<bool, Error> {
        let mut storage = Storage::when_ready(self, cluster, report).await?;
        let crd = storage.crd().clone();
        let rewrites_until = storage.begin(report).await?;
        let mender = Mender::new(self, &crd, rewrites_until);
        let sweep = Sweep::new(self, cluster, &mender, report);
        let summary = tokio::select! {
            summary = sweep.run() => summary?,
            error = storage.until_disturbed() => return Err(error),
        };
        let outcome = storage.finish().await?;
        tracing::info!(crd = self.conversion.crd_name(), "{outcome}; {summary}");
        report(format!("{outcome}; {summary}"));

        let mut versions = crd.spec.versions.iter();
        Ok(versions.any(|version| self.is_old(&format!("{}/{}", crd.spec.group, version.name))))
    }
}
