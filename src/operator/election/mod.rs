//! Elects a leader by reading and writing a Lease.
//!
//! This file has the loop of attempts. The rules that say when a replica may take the Lease, and for
//! how long it then leads, are in `machine.rs`.

pub(super) mod machine;
mod requests;
mod rivals;

use std::{convert::Infallible, sync::Arc};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Settings,
    lease::{Leases, Record, Sight, is_lost_race, new_identity},
    side_thread::SideThread,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Cluster, Snapshot},
    pass::{LeaseStatus, Term},
};
use machine::Machine;
use rivals::Rivals;

/// This replica's part in leader election.
pub(super) struct Election {
    pub(super) leases: Leases,
    /// Tells the rest of the operator whether this replica leads, after each attempt on the Lease.
    pub(super) lease_status: watch::Sender<LeaseStatus>,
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
        Ok(Self {
            leases: Leases::new(cluster, operator, settings)?,
            lease_status: watch::Sender::default(),
            settings: settings.clone(),
            machine: Machine::new(new_identity(operator), settings.renew_deadline),
            rivals: Rivals::new(settings.lease_name(operator, None), settings.shard),
            last_logged: String::new(),
        })
    }

    /// Returns the verbs that the election uses on Leases.
    pub(super) fn verbs(&self) -> &'static [&'static str] {
        match self.settings.shard {
            Some(_) => &["get", "create", "update", "list"],
            None => &["get", "create", "update"],
        }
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
    pub(super) fn spawn(
        mut self,
        side: &SideThread,
        sight: Sight,
        stop: CancellationToken,
    ) -> AbortOnDropHandle<()> {
        let watchdog = sight.watchdog.clone();
        self.leases
            .clone()
            .spawn(side, watchdog, |leases| async move {
                self.leases = leases;
                stop.run_until_cancelled(self.run(sight)).await;
                self.release().await;
            })
    }

    /// Tries to acquire or renew the Lease once in each retry period, for ever, and publishes the
    /// result of each attempt in `lease_status`.
    async fn run(&mut self, mut sight: Sight) -> Infallible {
        loop {
            let began = Instant::now();
            let is_leading = self.machine.term(began).is_some();
            let attempt = match sight.reason_to_abstain(is_leading, self.settings.renew_deadline) {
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

    /// Ends this replica's term, if it has one, and only reads the Lease.
    ///
    /// The Lease is left to expire instead of being released, because writes that this replica has
    /// already sent may still be on their way.
    async fn abstain(&mut self, reason: String) -> Result<(), Error> {
        if self.machine.term(Instant::now()).is_some() {
            tracing::warn!(lease = %self.leases.key, "giving up the Lease, because {reason}");
            self.machine.resign();
            self.lease_status.send_modify(|status| status.term = None);
        }
        self.log_status(format!("not competing for the Lease, because {reason}"));
        self.read_lease().await?;
        Ok(())
    }

    /// Reads the Lease. Returns it, and whether the rules let this replica write itself as holder.
    async fn read_lease(&mut self) -> Result<(Option<Snapshot>, bool), Error> {
        let get = self.leases.cluster.get(&self.leases.kind, &self.leases.key);
        let lease = self.leases.with_timeout(get).await?;
        let record = lease.as_ref().map(Record::of).transpose()?;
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
        let written = Record::of(&self.leases.with_timeout(write).await?)?;
        self.machine.record_write(&written, sent, Instant::now());
        self.log_status(format!("leading, as {identity}"));
        Ok(())
    }

    /// Returns the name of a Lease that a replica with a different number of shards holds, if there
    /// is one. That replica reconciles some of our primaries, so we must not start to lead.
    async fn find_held_rival(&mut self) -> Result<Option<String>, Error> {
        let leases = match self.leases.list().await {
            // Only a sharded operator is required to have the RBAC permission to list Leases.
            Err(error) if error.kind() == ErrorKind::Forbidden && self.settings.shard.is_none() => {
                return Ok(None);
            }
            listed => listed?,
        };
        let now = Instant::now();
        self.rivals.observe(&leases, now)?;
        Ok(self.rivals.first_held(now).map(String::from))
    }

    /// Logs `status`, unless it is the status that was logged last.
    fn log_status(&mut self, status: String) {
        if self.last_logged != status {
            tracing::info!(lease = %self.leases.key, "{status}");
            self.last_logged = status;
        }
    }
}
