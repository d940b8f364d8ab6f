//! The requests that check the election's permissions, and that write and release the Lease.

use std::time::Duration;

use http::Method;
use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use serde_json::json;
use tokio::time::timeout;

use super::{Election, machine::Record};
use crate::{
    api::{Access, Call},
    error::{Error, ErrorKind},
    object::Snapshot,
    pass::LeaseStatus,
};

/// The least time that releasing the Lease is given, however short the retry period is.
const MIN_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

impl Election {
    /// Asks the API server whether the client has the RBAC permissions that the election needs.
    ///
    /// Fails with [`ErrorKind::Forbidden`] if a permission is missing. Any other error means that
    /// the server could not answer the question.
    pub(in crate::operator) async fn check_permissions(&self) -> Result<(), Error> {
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
    pub(super) async fn write(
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
}

/// Extracts the fields of a Lease that the election depends on. A missing or negative
/// `leaseDurationSeconds` counts as zero, so such a Lease is free to take.
pub(super) fn record_of(lease: &Snapshot) -> Result<Record, Error> {
    let spec = lease.decode::<Lease>()?.spec.unwrap_or_default();
    let seconds = spec.lease_duration_seconds.unwrap_or(0);
    Ok(Record {
        version: lease.version().clone(),
        holder: spec.holder_identity.unwrap_or_default(),
        duration: Duration::from_secs(seconds.try_into().unwrap_or(0)),
    })
}
