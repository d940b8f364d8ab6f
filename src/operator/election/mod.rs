//! Elects a leader by reading and writing a Lease.
//!
//! This file has the loop of attempts. The rules that say when a replica may take the Lease, and for
//! how long it then leads, are in `machine.rs`.

mod client;
mod machine;
mod requests;
mod rivals;
mod sight;

use std::{convert::Infallible, sync::Arc};

use k8s_openapi::api::coordination::v1::Lease;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{Settings, side_thread::SideThread};
use crate::{
    api::ConfigRequest,
    cache::Scope,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Snapshot, is_dns_label, is_dns_subdomain},
    pass::{LeaseStatus, Term},
};
use machine::Machine;
use requests::record_of;
use rivals::Rivals;
pub(super) use sight::Sight;

/// This replica's part in leader election.
pub(super) struct Election {
    /// The namespace and name of the Lease.
    pub(super) key: Key,
    /// Tells the rest of the operator whether this replica leads, after each attempt on the Lease.
    pub(super) lease_status: watch::Sender<LeaseStatus>,
    cluster: Cluster,
    /// Receives the configuration of the program's client, if lapstrake built that client.
    config: ConfigRequest,
    /// The kind `Lease`.
    kind: Kind,
    settings: Settings,
    machine: Machine,
    rivals: Rivals,
    /// The status message that was logged last, which is kept so that it is not logged again.
    last_logged: String,
}

impl Election {
    /// Prepares the election for the operator called `operator`, without making a request. Fails
    /// with [`ErrorKind::Config`] if the name or namespace of the Lease is invalid.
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
        // A pod keeps its name when its container restarts. The random suffix keeps the new process
        // from mistaking the old process's Lease for its own.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| operator.into());
        let identity = format!("{host}_{:016x}", fastrand::u64(..));
        let config = ConfigRequest::default();
        let client = client::asking_for_config(cluster.client().clone(), config.clone());
        Ok(Self {
            key,
            lease_status: watch::Sender::default(),
            cluster: cluster.for_election(client),
            config,
            kind: Kind::of::<Lease>(),
            settings: settings.clone(),
            machine: Machine::new(identity, settings.renew_deadline),
            rivals: Rivals::new(settings.lease_name(operator, None), settings.shard),
            last_logged: String::new(),
        })
    }

    /// Reads the Lease and its rivals before the watches list, without trying to take the Lease.
    ///
    /// If they stay free until this replica takes the Lease, no cache has to list a second time. A
    /// failure here costs only those lists, and the election reports it if it lasts.
    pub(super) async fn look_ahead(&mut self) {
        if self.read_lease().await.is_ok() {
            _ = self.find_held_rival().await;
        }
    }

    /// Takes part in the election until `stop` is cancelled, and then releases the Lease.
    ///
    /// The election runs on the `side` thread if the program's client has revealed its
    /// configuration. Any other client works only while the program's runtime does, so the election
    /// then stays there, in a task of its own.
    pub(super) fn spawn(
        mut self,
        side: &SideThread,
        sight: Sight,
        stop: CancellationToken,
    ) -> AbortOnDropHandle<()> {
        let config = self.config.0.get().cloned();
        let has_spare = config.is_some();
        let run = async move {
            if let Some(config) = config {
                let program = self.cluster.client().clone();
                let client = client::with_spare(program, config, sight.watchdog.clone());
                self.cluster = self.cluster.for_election(client);
            }
            stop.run_until_cancelled(self.run(sight)).await;
            self.release().await;
        };
        if has_spare {
            side.spawn(run)
        } else {
            AbortOnDropHandle::new(tokio::spawn(run.in_current_span()))
        }
    }

    /// Tries to acquire or renew the Lease once in each retry period, for ever, and publishes the
    /// result of each attempt in `lease_status`.
    async fn run(&mut self, mut sight: Sight) -> Infallible {
        loop {
            let began = Instant::now();
            let attempt = match self.reason_to_abstain(&mut sight) {
                Some(reason) => self.abstain(reason).await,
                None => self.try_acquire_or_renew().await,
            };
            let failure = match attempt {
                Ok(()) => None,
                Err(error) if is_lost_race(&error) => None,
                Err(error) => {
                    let error = sight.explain(error);
                    tracing::warn!(%error, "leader election is failing");
                    Some(Arc::new(error))
                }
            };
            let now = Instant::now();
            self.lease_status.send_replace(LeaseStatus {
                term: self.term(now),
                failure,
            });

            // The jitter keeps replicas out of step. It only ever shortens the period, so that it
            // cannot make a renewal late.
            let jitter = 0.9 + fastrand::f64() / 10.0;
            let mut next_attempt = began + self.settings.retry_period.mul_f64(jitter);
            if let Some(holder) = self.machine.observer.holder(now) {
                next_attempt = next_attempt.min(holder.expiry);
            }
            sleep_until(next_attempt).await;
        }
    }

    /// Returns this replica's term, in which rivals count as earlier leaders.
    fn term(&self, now: Instant) -> Option<Term> {
        let mut term = self.machine.term(now)?;
        if let Some(since) = self.rivals.free_since(now) {
            term.vacant_since = term.vacant_since.max(since);
        }
        Some(term)
    }

    /// Returns why this replica should leave the Lease to another, if it should.
    ///
    /// A replica that cannot see does not take the Lease. A leader keeps it for one renew deadline,
    /// so that a short outage causes no failover.
    fn reason_to_abstain(&self, sight: &mut Sight) -> Option<String> {
        let (reason, lasted) = sight.blindness()?;
        let is_leading = self.machine.term(Instant::now()).is_some();
        (!is_leading || lasted >= self.settings.renew_deadline).then_some(reason)
    }

    /// Ends this replica's term, if it has one, and only reads the Lease.
    ///
    /// The Lease is left to expire instead of being released, because writes that this replica has
    /// already sent may still be on their way.
    async fn abstain(&mut self, reason: String) -> Result<(), Error> {
        if self.machine.term(Instant::now()).is_some() {
            tracing::warn!(lease = %self.key, "giving up the Lease, because {reason}");
            self.machine.resign();
            self.lease_status.send_modify(|status| status.term = None);
        }
        self.log_status(format!("not competing for the Lease, because {reason}"));
        self.read_lease().await?;
        Ok(())
    }

    /// Reads the Lease. Returns it, and whether the rules let this replica write itself as holder.
    async fn read_lease(&mut self) -> Result<(Option<Snapshot>, bool), Error> {
        let get = self.cluster.get(&self.kind, &self.key);
        let lease = self.with_timeout(get).await?;
        let record = lease.as_ref().map(record_of).transpose()?;
        let may_write = self.machine.may_write(record.as_ref(), Instant::now());
        Ok((lease, may_write))
    }

    /// Reads the Lease, and writes this replica as its holder if the rules allow that. Returns `Ok`
    /// also when another replica holds the Lease.
    async fn try_acquire_or_renew(&mut self) -> Result<(), Error> {
        let (lease, may_write) = self.read_lease().await?;
        if !may_write {
            let holder = self.machine.observer.holder(Instant::now());
            let holder = holder.map_or("", |holder| holder.identity);
            self.log_status(format!("standing by: {holder} leads"));
            return Ok(());
        }

        let is_leading = self.machine.term(Instant::now()).is_some();
        if !is_leading && let Some(rival) = self.find_held_rival().await? {
            self.log_status(format!(
                "waiting: Lease {rival} is held for another number of shards, and those replicas \
                 must stop first"
            ));
            return Ok(());
        }

        let sent = Instant::now();
        let identity = self.machine.identity.clone();
        let write = self.write(lease.as_ref(), &identity, self.settings.lease_duration);
        let written = record_of(&self.with_timeout(write).await?)?;
        self.machine.record_write(&written, sent, Instant::now());
        self.log_status(format!("leading, as {identity}"));
        Ok(())
    }

    /// Gives `request` half of the renew deadline to complete. If a request hangs, the leader then
    /// still has time for another attempt before it must stop leading.
    async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        match timeout(self.settings.renew_deadline / 2, request).await {
            Ok(result) => result,
            Err(_) => Err(Error::cannot(
                ErrorKind::Unreachable,
                "read and write Lease",
                &self.key,
                "the server did not answer in time",
            )),
        }
    }

    /// Returns the name of a Lease that a replica with a different number of shards holds, if there
    /// is one. That replica reconciles some of our primaries, so we must not start to lead.
    async fn find_held_rival(&mut self) -> Result<Option<String>, Error> {
        let scope = Scope {
            namespace: self.key.namespace().map(Into::into),
            ..Scope::all(self.kind.clone())
        };
        let mut leases = Vec::new();
        let paged = true;
        let list = self.cluster.list(
            &scope.kind,
            || scope.call("list"),
            paged,
            |lease| leases.push(lease),
        );
        if let Err(error) = self.with_timeout(list).await {
            // Only a sharded operator is required to have the RBAC permission to list Leases.
            if error.kind() == ErrorKind::Forbidden && self.settings.shard.is_none() {
                return Ok(None);
            }
            return Err(error);
        }
        let now = Instant::now();
        self.rivals.observe(&leases, now)?;
        Ok(self.rivals.first_held(now).map(String::from))
    }

    /// Logs `status`, unless it is the status that was logged last.
    fn log_status(&mut self, status: String) {
        if self.last_logged != status {
            tracing::info!(lease = %self.key, "{status}");
            self.last_logged = status;
        }
    }
}

/// Returns `true` if someone else wrote or created the Lease between our read and our write. That
/// is normal in an election, and does not count as a failure.
fn is_lost_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists)
}
