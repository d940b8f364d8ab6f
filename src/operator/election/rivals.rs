//! Detects replicas of this operator that run with a different number of shards.
//!
//! Each shard has a Lease of its own, named `<base>-<index>-of-<count>`, and an unsharded operator
//! uses the Lease `<base>`. Replicas with different counts therefore never compete for a Lease,
//! although their primaries overlap. To keep two of them from reconciling the same primary, a
//! replica does not take its own Lease while a Lease for another count is held.

use std::collections::HashMap;

use tokio::time::Instant;

use crate::{
    error::Error,
    object::{Shard, Snapshot},
    operator::lease::{Observer, Record, parse_shard_suffix},
};

/// Tracks this operator's Leases that belong to a different number of shards than ours.
pub(super) struct Rivals {
    /// The name of the operator's Lease, without the suffix of any shard.
    base_name: String,
    /// The number of shards that this replica runs with, or `None` if it is not sharded.
    shard_count: Option<u32>,
    /// An observer for each rival Lease that has been seen, by the name of the Lease.
    observers: HashMap<String, Observer>,
}

impl Rivals {
    pub(super) fn new(base_name: String, shard: Option<Shard>) -> Self {
        Self {
            base_name,
            shard_count: shard.map(|shard| shard.count),
            observers: HashMap::new(),
        }
    }

    /// Records the rivals among `leases`, which come from a list that returned at `now`.
    pub(super) fn observe(&mut self, leases: &[Snapshot], now: Instant) -> Result<(), Error> {
        for lease in leases {
            let name = lease.key().name();
            if self.is_rival(name) {
                let record = Record::of(lease)?;
                let observer = self.observers.entry(name.into()).or_default();
                observer.observe(Some(&record), now);
            }
        }
        Ok(())
    }

    /// Returns the name of a rival Lease that is held at `now`. If several are held, it returns the
    /// first by name, so that the log message about it does not change on every attempt.
    pub(super) fn first_held(&self, now: Instant) -> Option<&str> {
        self.observers
            .iter()
            .filter(|(_, observer)| observer.holder(now).is_some())
            .map(|(name, _)| name.as_str())
            .min()
    }

    /// Returns the time since which every rival Lease is known to have been free, if there is one.
    pub(super) fn free_since(&self, now: Instant) -> Option<Instant> {
        let observers = self.observers.values();
        observers.map(|observer| observer.free_since(now)).max()
    }

    /// Returns `true` if `name` is one of this operator's Leases, for another number of shards.
    fn is_rival(&self, name: &str) -> bool {
        let Some(suffix) = name.strip_prefix(&self.base_name) else {
            return false;
        };
        if suffix.is_empty() {
            return self.shard_count.is_some();
        }
        parse_shard_suffix(suffix).is_some_and(|shard| Some(shard.count) != self.shard_count)
    }
}
