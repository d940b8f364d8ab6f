//! Tells whether a Lease is held, without comparing the clocks of two replicas.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::Instant;

use crate::{
    error::Error,
    object::{Snapshot, Version},
    queue::after,
};

/// The fields of a Lease that say whether it is held.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::operator) struct Record {
    /// The Lease's resourceVersion, which changes on every renewal.
    pub(in crate::operator) version: Version,
    /// The Lease's `holderIdentity`, which is empty if the Lease has been released.
    pub(in crate::operator) holder: String,
    /// The Lease's `leaseDurationSeconds`.
    pub(in crate::operator) duration: Duration,
}

impl Record {
    /// Reads `lease`. A missing or negative `leaseDurationSeconds` counts as zero, so such a Lease is
    /// free to take.
    pub(in crate::operator) fn of(lease: &Snapshot) -> Result<Self, Error> {
        let spec = lease.decode::<Lease>()?.spec.unwrap_or_default();
        let seconds = spec.lease_duration_seconds.unwrap_or(0);
        Ok(Self {
            version: lease.version().clone(),
            holder: spec.holder_identity.unwrap_or_default(),
            duration: Duration::from_secs(seconds.try_into().unwrap_or(0)),
        })
    }
}

/// Works out whether a Lease is held from how long it has stayed unchanged, by the local clock.
#[derive(Default)]
pub(in crate::operator) struct Observer {
    latest: Option<Observation>,
    /// When the Lease was first read, whether or not it existed.
    first_read: Option<Instant>,
}

/// One state of a Lease, and the time at which this replica first saw that state.
struct Observation {
    lease: Record,
    first_seen: Instant,
}

/// The replica that holds a Lease.
pub(in crate::operator) struct Holder<'a> {
    pub(in crate::operator) identity: &'a str,
    /// When the Lease becomes free, unless the holder renews it first.
    pub(in crate::operator) expiry: Instant,
}

impl Observer {
    /// Records the Lease as it was in a response that arrived at `now`.
    ///
    /// `None` means that the Lease does not exist, and is ignored. The holder of a deleted Lease
    /// may still be leading, so the Lease counts as held until it would have expired.
    pub(in crate::operator) fn observe(&mut self, lease: Option<&Record>, now: Instant) {
        self.first_read.get_or_insert(now);
        let Some(lease) = lease else {
            return;
        };
        let previous = self.latest.as_ref().map(|latest| &latest.lease);
        if previous != Some(lease) {
            self.latest = Some(Observation {
                lease: lease.clone(),
                first_seen: now,
            });
        }
    }

    /// Returns the holder of the Lease, or `None` if the Lease has expired, has been released or
    /// has never been seen.
    pub(in crate::operator) fn holder(&self, now: Instant) -> Option<Holder<'_>> {
        let lease = &self.latest.as_ref()?.lease;
        let expiry = self.expiry()?;
        if lease.holder.is_empty() || now >= expiry {
            return None;
        }
        Some(Holder {
            identity: &lease.holder,
            expiry,
        })
    }

    /// Returns when the Lease expires or has expired, unless it changes first.
    pub(in crate::operator) fn expiry(&self) -> Option<Instant> {
        let Observation { lease, first_seen } = self.latest.as_ref()?;
        Some(after(*first_seen, lease.duration))
    }

    /// Returns the time since which the Lease is known to have been free, or `now` if it is held.
    pub(in crate::operator) fn free_since(&self, now: Instant) -> Instant {
        let since = match &self.latest {
            None => self.first_read.unwrap_or(now),
            Some(seen) if seen.lease.holder.is_empty() => seen.first_seen,
            Some(seen) => after(seen.first_seen, seen.lease.duration),
        };
        since.min(now)
    }
}
