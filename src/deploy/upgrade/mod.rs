//! Tells whether a cluster that has an earlier release of an operator can take this one.
//!
//! [`crd`] compares the CRDs, [`objects`] tries the live objects, and [`references`] searches for
//! whatever still names a version that is going away. All of them write to one [`UpgradeCheck`].

#[cfg(feature = "webhook")]
mod admission;
#[cfg(feature = "webhook")]
mod caches;
mod crd;
mod listing;
mod objects;
mod references;
mod report;
mod schema;
mod versions;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;

use super::{check::is_served, needs::Needs};
use crate::{
    error::Error,
    object::{Cluster, Kind},
    operator::Operator,
};
use crd::CrdChange;
use report::Severity;
pub use report::UpgradeCheck;
#[cfg(all(feature = "testkit", feature = "webhook"))]
pub(crate) use schema::Schema;
use versions::version_of;

impl Operator {
    /// Asks whether a cluster in which an earlier release is installed can be upgraded to this
    /// operator. It changes nothing in the cluster.
    ///
    /// - Each [CRD](Self::crd) is compared with the installed one, and applied as a dry run.
    /// - The live objects are tried against the new schemas, conversions, Rust types and validators.
    /// - A version may be dropped only if `status.storedVersions`, `managedFields`, ownerReferences
    ///   and webhook configurations no longer name it.
    ///
    /// The kinds, versions and RBAC permissions that the new manifests add may be missing. The
    /// operator's client must be allowed to get CRDs and to list the objects, so it is usually that
    /// of the person who upgrades.
    ///
    /// ```no_run
    /// # async fn example(new_release: lapstrake::Operator) -> lapstrake::Result<()> {
    /// let report = new_release.check_upgrade().await?.into_result()?;
    /// println!("{report}");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// What would break is not an error here, and neither is a request that fails and so leaves the
    /// check incomplete. [`UpgradeCheck::into_result`] makes an error of both.
    ///
    /// Fails with [`ErrorKind::Config`](crate::ErrorKind::Config) if a setting or a webhook is
    /// invalid, or if the operator's CRDs contradict each other or its conversions.
    #[doc(alias = "crdify")]
    pub async fn check_upgrade(&self) -> Result<UpgradeCheck, Error> {
        self.settings.check()?;
        #[cfg(feature = "webhook")]
        self.webhooks.check()?;
        let shipped = self.shipped_crds(&self.settings, self.client.default_namespace())?;
        let cluster = Cluster::new("", self.client.clone());
        let mut report = UpgradeCheck::new();

        self.find_missing_kinds(&cluster, &shipped, &mut report)
            .await;
        let mut changes = Vec::new();
        for new in shipped {
            changes.extend(CrdChange::examine(&cluster, new, &mut report).await);
        }
        objects::try_all(self, &cluster, &changes, &mut report).await;
        references::search(self, &cluster, &changes, &mut report).await;
        Ok(report)
    }

    /// Reports the kinds that the operator requires, and that would be missing even after its own
    /// CRDs have been applied.
    async fn find_missing_kinds(
        &self,
        cluster: &Cluster,
        shipped: &[Crd],
        report: &mut UpgradeCheck,
    ) {
        for kind in admitted_kinds(self) {
            let crd = shipped.iter().find(|crd| defines(crd, kind));
            if crd.is_some_and(|crd| crd::version(crd, version_of(kind.api_version())).is_none()) {
                let cause = format!(
                    "a webhook for {kind:?} would never be called, because the new CRD lacks that \
                     version; give it the type of a version that stays"
                );
                report.add(Severity::Failure, cause);
            }
        }
        let needs = match Needs::of(self, &self.settings, None, self.client.default_namespace()) {
            Ok(needs) => needs,
            Err(error) => {
                let cause = format!("the kinds that the operator needs are not known: {error}");
                return report.add(Severity::Unjudged, cause);
            }
        };
        for needed in needs.kinds().iter().filter(|needed| !needed.is_optional) {
            let kind = needed.kind;
            if let Some(crd) = shipped.iter().find(|crd| defines(crd, kind)) {
                let version = crd::version(crd, version_of(kind.api_version()));
                if !version.is_some_and(|version| version.served) {
                    let cause = format!(
                        "the operator uses {kind:?}, which its new CRD does not serve; serve that \
                         version, or use another"
                    );
                    report.add(Severity::Failure, cause);
                }
                continue;
            }
            match is_served(cluster, kind).await {
                Ok(true) => {}
                Ok(false) => {
                    let cause = format!(
                        "the operator needs {kind:?}, which neither the cluster nor the new \
                         manifests have; install it first"
                    );
                    report.add(Severity::Failure, cause);
                }
                Err(error) => report.could_not(format!("look for {kind:?}"), &error),
            }
        }
    }
}

fn defines(crd: &Crd, kind: &Kind) -> bool {
    crd.spec.group == kind.group() && crd.spec.names.kind == kind.name()
}

/// Returns the kind of each of the operator's mutators and validators.
#[cfg_attr(not(feature = "webhook"), expect(unused_variables))]
fn admitted_kinds(operator: &Operator) -> Vec<&Kind> {
    cfg_select! {
        feature = "webhook" => Vec::from_iter(operator.webhooks.admissions.iter().map(|one| &one.kind)),
        _ => Vec::new(),
    }
}
