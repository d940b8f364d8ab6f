//! Elects a leader by reading and writing a Lease.
//!
//! This file makes the requests. The rules that say when a replica may take the Lease, and for how
//! long it then leads, are in `machine.rs`.

mod machine;
mod rivals;

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::Method;
use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::Settings;
use crate::{
    api::{Access, Call},
    cache::Scope,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Snapshot, is_dns_label, is_dns_subdomain},
    pass::LeaseStatus,
};
use machine::{Machine, Record};
use rivals::Rivals;

/// The least time that releasing the Lease is given, however short the retry period is.
const MIN_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// This replica's part in leader election.
pub(super) struct Election {
    /// The namespace and name of the Lease.
    pub(super) key: Key,
    /// Tells the rest of the operator whether this replica leads, after each attempt on the Lease.
    pub(super) lease_status: watch::Sender<LeaseStatus>,
    cluster: Cluster,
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
        cluster: Cluster,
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
        Ok(Self {
            key,
            lease_status: watch::Sender::default(),
            cluster,
            kind: Kind::of::<Lease>(),
            settings: settings.clone(),
            machine: Machine::new(identity, settings.renew_deadline),
            rivals: Rivals::new(settings.lease_name(operator, None), settings.shard),
            last_logged: String::new(),
        })
    }

    /// Asks the API server whether the client has the RBAC permissions that the election needs.
    ///
    /// Fails with [`ErrorKind::Forbidden`] if a permission is missing. Any other error means that
    /// the server could not answer the question.
    pub(super) async fn check_permissions(&self) -> Result<(), Error> {
        let mut verbs = vec!["get", "create", "update"];
        if self.settings.shard.is_some() {
            verbs.push("list");
        }
        let mut missing = Vec::new();
        for verb in verbs {
            // A Role may limit `get` and `update` to the name of our Lease. The requests for the
            // other verbs go to the collection, and so carry no name.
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

    /// Tries to acquire or renew the Lease once in each retry period, for ever, and publishes the
    /// result of each attempt in `lease_status`.
    pub(super) async fn run(&mut self) -> Infallible {
        loop {
            let began = Instant::now();
            let failure = match self.try_acquire_or_renew().await {
                Ok(()) => None,
                Err(error) if is_lost_race(&error) => None,
                Err(error) => {
                    tracing::warn!(%error, "leader election is failing");
                    Some(Arc::new(error))
                }
            };
            let now = Instant::now();
            self.lease_status.send_replace(LeaseStatus {
                term: self.machine.term(now),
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

    /// Reads the Lease, and writes this replica as its holder if the rules allow that. Returns `Ok`
    /// also when another replica holds the Lease.
    async fn try_acquire_or_renew(&mut self) -> Result<(), Error> {
        let get = self.cluster.get(&self.kind, &self.key);
        let lease = self.with_timeout(get).await?;
        let record = lease.as_ref().map(record_of).transpose()?;
        if !self.machine.may_write(record.as_ref(), Instant::now()) {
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

    /// Gives up the Lease, so that a standby can take over without waiting for it to expire. Call
    /// this only when no reconcile is running. A failure is logged and otherwise ignored.
    pub(super) async fn release(&mut self) {
        self.lease_status.send_replace(LeaseStatus::default());
        let limit = self.settings.retry_period.max(MIN_RELEASE_TIMEOUT);
        let result = timeout(limit, self.clear_holder()).await;
        if !matches!(result, Ok(Ok(()))) {
            tracing::warn!(
                lease = %self.key,
                "cannot release the Lease; if it is ours, a standby must wait for it to run out"
            );
        }
    }

    /// Empties the `holderIdentity` of the Lease, if it names this replica.
    async fn clear_holder(&self) -> Result<(), Error> {
        loop {
            let Some(lease) = self.cluster.get(&self.kind, &self.key).await? else {
                return Ok(());
            };
            if record_of(&lease)?.holder != self.machine.identity {
                return Ok(());
            }
            match self.write(Some(&lease), "", Duration::from_secs(1)).await {
                Ok(_) => return Ok(()),
                // Shutdown can cancel a renewal that has already been sent. If that renewal reaches
                // the server between our read and our write, we conflict with it and read again.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Updates the Lease `old` to be held by `holder` for `duration`, or creates the Lease if `old`
    /// is `None`. An empty `holder` releases the Lease.
    ///
    /// An update carries the resourceVersion of `old`, and so fails if anyone has written the Lease
    /// since. It also carries the uid, which keeps the PUT from re-creating a deleted Lease.
    async fn write(
        &self,
        old: Option<&Snapshot>,
        holder: &str,
        duration: Duration,
    ) -> Result<Snapshot, Error> {
        let mut lease = match old {
            Some(old) => old.decode::<Lease>()?,
            None => Lease::default(),
        };
        lease.metadata.name = Some(self.key.name().into());
        let spec = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());
        if spec.holder_identity.as_deref() != Some(holder) {
            // As in client-go, neither creating nor releasing the Lease counts as a transition.
            let mut transitions = spec.lease_transitions.unwrap_or(0);
            if old.is_some() && !holder.is_empty() {
                transitions = transitions.saturating_add(1);
            }
            spec.lease_transitions = Some(transitions);
            spec.holder_identity = Some(holder.into());
            spec.acquire_time = Some(now.clone());
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(duration.as_secs().try_into().unwrap_or(i32::MAX));

        let (operation, method) = match old {
            Some(_) => ("update", Method::PUT),
            None => ("create", Method::POST),
        };
        let body = json!(lease).to_string().into_bytes();
        let call = Call::object(operation, &self.kind, &self.key);
        let mut call = call.sending(method, "application/json", body);
        let reply = self.cluster.send(&mut call).await?;
        Snapshot::parse(&self.kind, &reply.text).map_err(|error| call.unreachable(error))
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

/// Extracts the fields of a Lease that the election depends on. A missing or negative
/// `leaseDurationSeconds` counts as zero, so such a Lease is free to take.
fn record_of(lease: &Snapshot) -> Result<Record, Error> {
    let spec = lease.decode::<Lease>()?.spec.unwrap_or_default();
    let seconds = spec.lease_duration_seconds.unwrap_or(0);
    Ok(Record {
        version: lease.version().clone(),
        holder: spec.holder_identity.unwrap_or_default(),
        duration: Duration::from_secs(seconds.try_into().unwrap_or(0)),
    })
}
