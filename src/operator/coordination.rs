//! Chooses between leader election and the balancing of slots, which both rest on Leases.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Settings,
    election::Election,
    lease::{Leases, Sight},
    sharding::{self, Balancer},
    side_thread::SideThread,
};
use crate::{error::Error, object::Cluster, pass::LeaseStatus};

/// The way in which the replicas of an operator keep from reconciling the same primaries.
pub(super) enum Coordination {
    Election(Box<Election>),
    Balance(Arc<Balancer>),
}

impl Coordination {
    /// Prepares what `settings` ask for, if anything. Fails if the name of the Lease is invalid.
    pub(super) fn new(
        cluster: &Cluster,
        operator: &str,
        settings: &Settings,
    ) -> Result<Option<Self>, Error> {
        // A dry run is often given the settings of an operator that is running, so it must not
        // compete for that operator's Leases.
        Ok(if settings.dry_run {
            None
        } else if settings.balance {
            Some(Self::Balance(Balancer::new(cluster, operator, settings)?))
        } else if settings.leader_elect {
            let election = Election::new(cluster, operator, settings)?;
            Some(Self::Election(Box::new(election)))
        } else {
            None
        })
    }

    pub(super) fn leases(&self) -> &Leases {
        match self {
            Self::Election(election) => &election.leases,
            Self::Balance(balancer) => &balancer.leases,
        }
    }

    pub(super) fn lease_status(&self) -> watch::Receiver<LeaseStatus> {
        match self {
            Self::Election(election) => election.lease_status.subscribe(),
            Self::Balance(balancer) => balancer.lease_status.subscribe(),
        }
    }

    /// Fails unless the API server confirms the RBAC permissions on the Leases.
    pub(super) async fn check_permissions(&self) -> Result<(), Error> {
        let verbs = match self {
            Self::Election(election) => election.verbs(),
            Self::Balance(_) => sharding::VERBS,
        };
        self.leases().check_permissions(verbs).await
    }

    /// Keeps the Leases until `drained` is cancelled, and then releases them. `stop` is cancelled when
    /// the reconciles begin to drain.
    pub(super) fn spawn(
        self,
        side: &SideThread,
        sight: Sight,
        stop: CancellationToken,
        drained: CancellationToken,
    ) -> AbortOnDropHandle<()> {
        match self {
            Self::Election(election) => election.spawn(side, sight, drained),
            Self::Balance(balancer) => balancer.spawn(side, sight, stop, drained),
        }
    }
}
