//! The requests that write and release the Lease.

use std::time::Duration;

use http::Method;
use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use serde_json::json;
use tokio::time::timeout;

use super::Election;
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::Snapshot,
    operator::lease::{MIN_RELEASE_TIMEOUT, Record},
    pass::LeaseStatus,
};

impl Election {
    /// Gives up the Lease, so that a standby can take over without waiting for it to expire. Call
    /// this only when no reconcile is running. A failure is logged and otherwise ignored.
    pub(super) async fn release(&mut self) {
        self.lease_status.send_replace(LeaseStatus::default());
        let limit = self.settings.retry_period.max(MIN_RELEASE_TIMEOUT);
        let result = timeout(limit, self.clear_holder()).await;
        if !matches!(result, Ok(Ok(()))) {
            tracing::warn!(
                lease = %self.leases.key,
                "cannot release the Lease; if it is ours, a standby must wait for it to run out"
            );
        }
    }

    /// Empties the `holderIdentity` of the Lease, if it names this replica.
    async fn clear_holder(&self) -> Result<(), Error> {
        loop {
            let Some(lease) = self
                .leases
                .cluster
                .get(&self.leases.kind, &self.leases.key)
                .await?
            else {
                return Ok(());
            };
            if Record::of(&lease)?.holder != self.machine.identity {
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
        lease.metadata.name = Some(self.leases.key.name().into());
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
        let call = Call::object(operation, &self.leases.kind, &self.leases.key);
        let mut call = call.sending(method, "application/json", body);
        let reply = self.leases.cluster.send(&mut call).await?;
        Snapshot::parse(&self.leases.kind, &reply.text).map_err(|error| call.unreachable(error))
    }
}
