//! Read-only views of the queue, for metrics, the inspector, dry runs and the test kit.

use std::time::Duration;

use tokio::time::Instant;

use super::Queue;

/// Counts of the primaries in a queue at one moment.
#[derive(Default)]
pub(crate) struct QueueStats {
    /// All the primaries, including departed ones that are waiting for their last reconcile.
    pub(crate) primaries: usize,
    /// The primaries whose count of failures is above zero.
    pub(crate) failing: usize,
    /// The primaries that are skipped because they cannot be decoded.
    pub(crate) undecodable: usize,
    /// The primaries that need a reconcile now. Those that a deferral or the debounce is holding
    /// back are not counted.
    pub(crate) due: usize,
    /// The reconciles that are running.
    pub(crate) running: usize,
    /// How long the oldest running reconcile has run, or zero if none is running.
    pub(crate) oldest_reconcile: Duration,
}

impl Queue {
    pub(crate) fn stats(&self, now: Instant) -> QueueStats {
        let oldest_reconcile = self
            .running
            .values()
            .map(|running| now - running.since)
            .max()
            .unwrap_or_default();
        let mut stats = QueueStats {
            primaries: self.entries.len(),
            running: self.running.len(),
            oldest_reconcile,
            ..QueueStats::default()
        };
        for entry in self.entries.values() {
            if entry.is_failing() {
                stats.failing += 1;
            }
            if entry.is_undecodable {
                stats.undecodable += 1;
            }
            if entry.next_reconcile(now).is_some_and(|at| at <= now) {
                stats.due += 1;
            }
        }
        stats
    }

    /// Returns `true` if the queue has an entry for the primary with this `uid`.
    pub(crate) fn knows(&self, uid: &str) -> bool {
        self.entries.contains_key(uid)
    }

    /// Returns `true` if any primary has pending triggers, even if a deferral or the debounce is
    /// holding them back.
    #[cfg(feature = "testkit")]
    pub(crate) fn has_triggers(&self) -> bool {
        self.entries
            .values()
            .any(|entry| !entry.triggers.is_empty())
    }

    /// Returns each primary that is failing or undecodable, with the values that layers keep for it.
    #[cfg(feature = "testkit")]
    pub(crate) fn failing(
        &self,
    ) -> Vec<(crate::object::Snapshot, std::sync::Arc<crate::util::Slots>)> {
        let entries = self.entries.values();
        entries
            .filter(|entry| entry.is_failing() || entry.is_undecodable)
            .map(|entry| (entry.object.clone(), entry.state.clone()))
            .collect()
    }

    /// Returns how many reconciles are running.
    pub(crate) fn running(&self) -> usize {
        self.running.len()
    }

    /// Returns `true` if no reconcile is running.
    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Describes the primaries whose keys `filter` accepts. Each description is paired with the
    /// start time of the reconcile that is running for its key, if there is one.
    #[cfg(feature = "admin")]
    pub(crate) fn views(
        &self,
        filter: impl Fn(&crate::object::Key) -> bool,
        now: Instant,
    ) -> Vec<(super::EntryView, Option<Instant>)> {
        let mut views = Vec::new();
        for entry in self.entries.values() {
            let key = entry.object.key();
            if filter(key) {
                let running_since = self.running.get(key).map(|running| running.since);
                views.push((entry.view(now), running_since));
            }
        }
        views
    }

    /// Returns the primary that last had `key` and why it left, if it has left recently.
    #[cfg(feature = "admin")]
    pub(crate) fn departure(
        &self,
        key: &crate::object::Key,
    ) -> Option<(crate::object::Target, super::Departure)> {
        let mut departures = self.departures.iter();
        departures.find(|(target, _)| target.key() == key).cloned()
    }
}
