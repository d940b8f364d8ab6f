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

use super::{check::is_served, crds::merged, needs::Needs};
use crate::{error::Error, object::Cluster, operator::Operator};
use crd::CrdChange;
use report::Severity;
pub use report::UpgradeCheck;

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
    /// invalid, or if the operator's CRDs contradict each other.
    #[doc(alias = "crdify")]
    pub async fn check_upgrade(&self) -> Result<UpgradeCheck, Error> {
        self.settings.check()?;
        #[cfg(feature = "webhook")]
        self.webhooks.check()?;
        let shipped = merged(&self.crds)?;
        let cluster = Cluster::new("", self.client.clone());
        let mut report = UpgradeCheck::new();

        self.find_missing_kinds(&cluster, &mut report).await;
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
    async fn find_missing_kinds(&self, cluster: &Cluster, report: &mut UpgradeCheck) {
        let needs = match Needs::of(self, &self.settings, None, self.client.default_namespace()) {
            Ok(needs) => needs,
            Err(error) => {
                let cause = format!("the kinds that the operator needs are not known: {error}");
                return report.add(Severity::Unjudged, cause);
            }
        };
        for needed in needs.kinds().iter().filter(|needed| !needed.is_optional) {
            let kind = needed.kind;
            let mut versions = self
                .crds_of(kind)
                .flat_map(|crd| &crd.spec.versions)
                .peekable();
            if versions.peek().is_some() {
                let wanted = versions::version_of(kind.api_version());
                if !versions.any(|version| version.served && version.name == wanted) {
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
