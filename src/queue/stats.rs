//! What the queue shows of itself to metrics, the inspector and a dry run.

use std::time::Duration;

use tokio::time::Instant;

use super::Queue;

#[derive(Default)]
pub(crate) struct QueueStats {
    pub(crate) primaries: usize,
    pub(crate) failing: usize,
    pub(crate) undecodable: usize,
    /// Those that have triggers and are not being held back on purpose.
    pub(crate) due: usize,
    pub(crate) running: usize,
    pub(crate) oldest_pass: Duration,
}

impl Queue {
    pub(crate) fn stats(&self, now: Instant) -> QueueStats {
        let oldest_pass = self
            .running
            .values()
            .map(|(since, _)| now - *since)
            .max()
            .unwrap_or_default();
        let mut stats = QueueStats {
            primaries: self.entries.len(),
            running: self.running.len(),
            oldest_pass,
            ..QueueStats::default()
        };
        for entry in self.entries.values() {
            stats.failing += usize::from(entry.is_failing());
            stats.undecodable += usize::from(entry.is_undecodable);
            stats.due += usize::from(entry.next_pass(now).is_some_and(|at| at <= now));
        }
        stats
    }

    pub(crate) fn knows(&self, uid: &str) -> bool {
        self.entries.contains_key(uid)
    }

    /// Also those that a deferral or the debounce holds back.
    #[cfg(feature = "testkit")]
    pub(crate) fn has_triggers(&self) -> bool {
        self.entries
            .values()
            .any(|entry| !entry.triggers.is_empty())
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.running.is_empty()
    }

    /// The primaries whose keys pass `filter`, each with the start of its pass if one is in flight.
    #[cfg(feature = "admin")]
    pub(crate) fn views(
        &self,
        filter: impl Fn(&crate::object::Key) -> bool,
        now: Instant,
    ) -> Vec<(super::EntryView, Option<Instant>)> {
        let entries = self
            .entries
            .values()
            .filter(|entry| filter(entry.object.key()));
        entries
            .map(|entry| {
                (
                    entry.view(now),
                    self.running
                        .get(entry.object.key())
                        .map(|(since, _)| *since),
                )
            })
            .collect()
    }
}
