//! Leader election on a Lease: the calls around the state machine.

mod machine;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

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
    object::{Cluster, Key, Kind, Snapshot},
    pass::LeaseStatus,
};
use machine::{Machine, Observer, Record};

pub(super) struct Election {
    pub(super) key: Key,
    pub(super) lease_status: watch::Sender<LeaseStatus>,
    cluster: Cluster,
    kind: Kind,
    /// The Lease's name without its shard.
    family: String,
    settings: Settings,
    machine: Machine,
    /// The Leases of other numbers of shards.
    rivals: HashMap<String, Observer>,
    said: String,
}

impl Election {
    pub(super) fn new(
        cluster: Cluster,
        operator: &str,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let (family, name) = (
            settings.lease_name(operator, None),
            settings.lease_name(operator, settings.shard),
        );
        let key = Key::new(
            Some(
                settings
                    .lease_namespace
                    .as_deref()
                    .unwrap_or(cluster.client().default_namespace()),
            ),
            &name,
        );
        if !crate::object::is_dns_subdomain(&name)
            || !key.namespace().is_some_and(crate::object::is_dns_label)
        {
            return Err(Error::cannot(
                ErrorKind::Config,
                "elect a leader on Lease",
                format!("{:?}", key.to_string()),
                "no Lease can be called that",
            )
            .remedy("set the Lease's name and namespace to lower-case letters, digits and inner hyphens"));
        }
        // A pod keeps its name when its container restarts, and the new process must not pass for the old.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| operator.into());
        let machine = Machine::new(
            format!("{host}_{:016x}", fastrand::u64(..)),
            settings.renew_deadline,
        );
        let (lease_status, rivals, said) = Default::default();
        Ok(Self {
            key,
            lease_status,
            cluster,
            kind: Kind::of::<Lease>(),
            family,
            settings: settings.clone(),
            machine,
            rivals,
            said,
        })
    }

    /// Fails with `Forbidden` if a right is missing, and otherwise only if the server cannot say.
    pub(super) async fn check_rights(&self) -> Result<(), Error> {
        let (group, namespace, mut missing) = (self.kind.group(), self.key.namespace(), Vec::new());
        for verb in ["get", "create", "update"]
            .into_iter()
            .chain(self.settings.shard.map(|_| "list"))
        {
            let name = matches!(verb, "get" | "update").then(|| self.key.name());
            let access = Access {
                verb,
                group,
                resource: "leases",
                namespace,
                name,
            };
            missing.extend((!access.is_allowed(&self.cluster).await?).then_some(verb));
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

    /// Campaigns and renews for ever.
    pub(super) async fn run(&mut self) -> Infallible {
        loop {
            let began = Instant::now();
            let result = self.round().await;
            let failure = result.err().filter(|error| {
                !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists)
            });
            if let Some(error) = &failure {
                tracing::warn!(%error, "leader election is failing");
            }
            let now = Instant::now();
            self.lease_status.send_replace(LeaseStatus {
                term: self.machine.term(now),
                failure: failure.map(Arc::new),
            });
            let next = began
                + self
                    .settings
                    .retry_period
                    .mul_f64(0.9 + fastrand::f64() / 10.0);
            sleep_until(
                self.machine
                    .observer
                    .holder(now)
                    .map_or(next, |(_, expiry)| expiry.min(next)),
            )
            .await;
        }
    }

    /// Short enough that a call which hangs leaves time for another before the deadline.
    async fn in_time<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let late = |_| {
            Error::cannot(
                ErrorKind::Unreachable,
                "read and write Lease",
                &self.key,
                "the server did not answer in time",
            )
        };
        timeout(self.settings.renew_deadline / 2, call)
            .await
            .map_err(late)?
    }

    async fn round(&mut self) -> Result<(), Error> {
        let lease = self
            .in_time(self.cluster.get(&self.kind, &self.key))
            .await?;
        if !self.machine.may_write(
            lease.as_ref().map(record).transpose()?.as_ref(),
            Instant::now(),
        ) {
            let holder = self
                .machine
                .observer
                .holder(Instant::now())
                .map_or("", |(holder, _)| holder);
            self.say(format!("standing by: {holder} leads"));
            return Ok(());
        }
        if self.machine.term(Instant::now()).is_none()
            && let Some(rival) = self.live_rival().await?
        {
            self.say(format!(
                "waiting: Lease {rival} is held for another number of shards, and those replicas must stop first"
            ));
            return Ok(());
        }
        let (sent, identity) = (Instant::now(), self.machine.identity.clone());
        let written = self
            .in_time(self.write(lease.as_ref(), &identity, self.settings.lease_duration))
            .await?;
        self.machine
            .written(&record(&written)?, sent, Instant::now());
        self.say(format!("leading, as {identity}"));
        Ok(())
    }

    /// With another number of shards, the same primaries have another leader.
    async fn live_rival(&mut self) -> Result<Option<String>, Error> {
        let scope = Scope {
            namespace: self.key.namespace().map(Into::into),
            ..Scope::all(self.kind.clone())
        };
        let mut leases = Vec::new();
        match self
            .in_time(self.cluster.list(
                &scope.kind,
                || scope.call("list"),
                true,
                |lease| leases.push(lease),
            ))
            .await
        {
            // Only shards are required to have this right.
            Err(error) if error.kind() == ErrorKind::Forbidden && self.settings.shard.is_none() => {
                return Ok(None);
            }
            result => result?,
        };
        let count_of = |name: &str| match name.strip_prefix(&self.family)? {
            "" => Some(None),
            shard => shard
                .strip_prefix('-')?
                .replace("-of-", "/")
                .parse::<crate::object::Shard>()
                .ok()
                .map(|shard| Some(shard.count)),
        };
        let (ours, now) = (self.settings.shard.map(|shard| shard.count), Instant::now());
        for lease in leases
            .iter()
            .filter(|lease| count_of(lease.key().name()).is_some_and(|count| count != ours))
        {
            self.rivals
                .entry(lease.key().name().into())
                .or_default()
                .observe(Some(&record(lease)?), now);
        }
        Ok(self
            .rivals
            .iter()
            .filter(|(_, observer)| observer.holder(now).is_some())
            .map(|(name, _)| name.clone())
            .min())
    }

    /// Lets a standby take over at once. Call it only when no pass is running.
    pub(super) async fn release(&mut self) {
        self.lease_status.send_replace(LeaseStatus::default());
        let release = async {
            loop {
                let Some(lease) = self.cluster.get(&self.kind, &self.key).await? else {
                    return Ok(());
                };
                if record(&lease)?.holder != self.machine.identity {
                    return Ok(());
                }
                match self.write(Some(&lease), "", Duration::from_secs(1)).await {
                    // A renewal that was cut off has landed in between.
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    result => return result.map(drop),
                }
            }
        };
        if !matches!(
            timeout(
                self.settings.retry_period.max(Duration::from_secs(2)),
                release
            )
            .await,
            Ok(Ok::<(), Error>(()))
        ) {
            tracing::warn!(lease = %self.key, "cannot release the Lease; if it is ours, a standby must wait for it to run out");
        }
    }

    /// The uid in the body keeps a PUT from bringing back a Lease that was deleted.
    async fn write(
        &self,
        old: Option<&Snapshot>,
        holder: &str,
        duration: Duration,
    ) -> Result<Snapshot, Error> {
        let mut lease = old
            .map(Snapshot::decode::<Lease>)
            .transpose()?
            .unwrap_or_default();
        lease.metadata.name = Some(self.key.name().into());
        let (spec, now) = (
            lease.spec.get_or_insert_default(),
            Some(MicroTime(Timestamp::now())),
        );
        if spec.holder_identity.as_deref() != Some(holder) {
            let changes = i32::from(old.is_some() && !holder.is_empty());
            spec.lease_transitions =
                Some(spec.lease_transitions.unwrap_or(0).saturating_add(changes));
            (spec.holder_identity, spec.acquire_time) = (Some(holder.into()), now.clone());
        }
        (spec.renew_time, spec.lease_duration_seconds) =
            (now, Some(duration.as_secs().try_into().unwrap_or(i32::MAX)));
        let (operation, method) = if old.is_some() {
            ("update", Method::PUT)
        } else {
            ("create", Method::POST)
        };
        let mut call = Call::object(operation, &self.kind, &self.key).sending(
            method,
            "application/json",
            json!(lease).to_string().into(),
        );
        let reply = self.cluster.send(&mut call).await?;
        Snapshot::parse(&self.kind, &reply.text).map_err(|error| call.unreachable(error))
    }

    fn say(&mut self, news: String) {
        if self.said != news {
            tracing::info!(lease = %self.key, "{news}");
            self.said = news;
        }
    }
}

fn record(lease: &Snapshot) -> Result<Record, Error> {
    let spec = lease.decode::<Lease>()?.spec.unwrap_or_default();
    let duration = Duration::from_secs(
        spec.lease_duration_seconds
            .and_then(|seconds| seconds.try_into().ok())
            .unwrap_or(0),
    );
    Ok(Record {
        version: lease.version().clone(),
        holder: spec.holder_identity.unwrap_or_default(),
        duration,
    })
}
