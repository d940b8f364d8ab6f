//! What leader election and the balancing of slots share: the way to the Leases, the rule for when
//! one has expired, and the judgement of whether this replica is fit to hold one.

mod client;
mod observer;
mod sight;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Settings, side_thread::SideThread, watchdog::Watchdog};
use crate::{
    api::{Access, Call, ConfigRequest},
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Shard, Snapshot, is_dns_label, is_dns_subdomain},
};
pub(super) use observer::{Observer, Record};
pub(super) use sight::Sight;

/// The least time that releasing a Lease is given, however short the retry period is.
pub(super) const MIN_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// The way to the Leases in one namespace.
#[derive(Clone)]
pub(super) struct Leases {
    /// The namespace and name of the operator's Lease.
    pub(super) key: Key,
    pub(super) cluster: Cluster,
    /// The kind `Lease`.
    pub(super) kind: Kind,
    /// Receives the configuration of the program's client, if lapstrake built that client.
    config: ConfigRequest,
    request_timeout: Duration,
}

impl Leases {
    /// Prepares to reach the Lease of the operator called `operator`, without making a request.
    /// Fails with [`ErrorKind::Config`] if the name or namespace of the Lease is invalid.
    pub(super) fn new(
        cluster: &Cluster,
        operator: &str,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let name = settings.lease_name(operator, settings.shard);
        let namespace = match &settings.lease_namespace {
            Some(namespace) => namespace,
            None => cluster.client().default_namespace(),
        };
        let key = Key::new(Some(namespace), &name);
        if !is_dns_subdomain(&name) || !key.namespace().is_some_and(is_dns_label) {
            return Err(Error::cannot(
                ErrorKind::Config,
                "elect a leader on Lease",
                format!("{:?}", key.to_string()),
                "no Lease can be called that",
            )
            .remedy(
                "set the Lease's name and namespace to lower-case letters, digits and inner \
                 hyphens",
            ));
        }
        let config = ConfigRequest::default();
        let client = client::asking_for_config(cluster.client().clone(), config.clone());
        Ok(Self {
            key,
            cluster: cluster.for_election(client),
            kind: Kind::of::<Lease>(),
            config,
            request_timeout: settings.renew_deadline / 2,
        })
    }

    /// Spawns the task that keeps the Leases, and gives it the way to them that it must use.
    ///
    /// The task runs on the `side` thread if the program's client has revealed its configuration.
    /// Any other client works only while the program's runtime does, so the task then stays there.
    pub(super) fn spawn<F: Future<Output = ()> + Send + 'static>(
        mut self,
        side: &SideThread,
        watchdog: Arc<Watchdog>,
        task: impl FnOnce(Self) -> F + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let Some(config) = self.config.0.get().cloned() else {
            return AbortOnDropHandle::new(tokio::spawn(task(self).in_current_span()));
        };
        side.spawn(async move {
            let program = self.cluster.client().clone();
            let client = client::with_spare(program, config, watchdog);
            self.cluster = self.cluster.for_election(client);
            task(self).await;
        })
    }

    /// Gives `request` half of the renew deadline to complete. If a request hangs, the holder then
    /// still has time for another attempt before it must stop working.
    pub(super) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        match timeout(self.request_timeout, request).await {
            Ok(result) => result,
            Err(_) => Err(Error::cannot(
                ErrorKind::Unreachable,
                "read and write Lease",
                &self.key,
                "the server did not answer in time",
            )),
        }
    }

    /// Lists the Leases in the namespace, as they all were at one moment after the call.
    pub(super) async fn list(&self) -> Result<Vec<Snapshot>, Error> {
        let mut leases = Vec::new();
        let call = || Call::collection("list", &self.kind, self.key.namespace());
        let paged = true;
        let keep = |lease| leases.push(lease);
        let list = self.cluster.list(&self.kind, call, paged, keep);
        self.with_timeout(list).await?;
        Ok(leases)
    }

    /// Asks the API server whether the client may use `verbs` on the Leases.
    ///
    /// Fails with [`ErrorKind::Forbidden`] if a permission is missing. Any other error means that
    /// the server could not answer the question.
    pub(super) async fn check_permissions(&self, verbs: &[&'static str]) -> Result<(), Error> {
        let mut missing = Vec::new();
        for &verb in verbs {
            // A Role may limit `get` and `update` to the name of our Lease. The other verbs are
            // needed on the whole collection.
            let name = match verb {
                "get" | "update" => Some(self.key.name()),
                _ => None,
            };
            let access = Access {
                verb,
                group: self.kind.group(),
                resource: "leases",
                namespace: self.key.namespace(),
                name,
            };
            if !access.is_allowed(&self.cluster).await? {
                missing.push(verb);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::cannot(
            ErrorKind::Forbidden,
            "elect a leader on Lease",
            &self.key,
            format!("there is no right to {}", missing.join(", ")),
        )
        .remedy("grant that on leases.coordination.k8s.io, in a Role in that namespace"))
    }
}

/// Returns a `holderIdentity` for this process of the operator called `operator`.
///
/// A pod keeps its name when its container restarts. The random suffix keeps the new process from
/// mistaking the old process's Lease for its own.
pub(super) fn new_identity(operator: &str) -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| operator.into());
    format!("{host}_{:016x}", fastrand::u64(..))
}

/// Parses the end of a shard's Lease name, such as `-0-of-3`.
pub(super) fn parse_shard_suffix(suffix: &str) -> Option<Shard> {
    suffix.strip_prefix('-')?.replace("-of-", "/").parse().ok()
}

/// Returns `true` if someone else wrote or created a Lease between our read and our write. That is
/// normal among replicas, and does not count as a failure.
pub(super) fn is_lost_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists)
}
