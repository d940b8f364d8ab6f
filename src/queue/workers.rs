//! Keeps reconciles that fail slowly from holding every worker.
//!
//! A worker is one of the reconciles that may run at once. If a webhook never answers, each primary
//! that it guards holds a worker until the request times out. Two rules leave room for the others:
//!
//! - Primaries whose last reconcile failed slowly get at most half of the workers.
//! - When a primary fails slowly for the first time, those that are already waiting may have the
//!   same fault. For a while, a few workers are therefore kept for changes that arrive later.

use std::time::Duration;

use tokio::time::Instant;

use super::lanes::Admission;

/// A reconcile fails slowly if it holds its worker for at least this long first.
pub(crate) const SLOW_FAILURE: Duration = Duration::from_millis(500);
/// How long workers stay reserved after the last primary that began to fail slowly.
const RESERVE_PERIOD: Duration = Duration::from_secs(60);
/// One in this many workers is reserved, and at least one.
const RESERVE_SHARE: usize = 8;

/// The state of the two rules.
pub(super) struct Workers {
    concurrency: usize,
    /// How many reconciles can really run at once. This is less than `concurrency` if the stack has
    /// a limit of its own, such as tower's `concurrency_limit`.
    usable: usize,
    /// How many of the running reconciles are of primaries that failed slowly the last time.
    held_by_slow: usize,
    reserve: Option<Reserve>,
}

/// A period in which some workers are kept for new changes.
#[derive(Clone, Copy)]
struct Reserve {
    /// How many tickets had been issued when the period began.
    tickets_before: u64,
    until: Instant,
}

impl Workers {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            concurrency,
            usable: concurrency,
            held_by_slow: 0,
            reserve: None,
        }
    }

    /// Returns who may start while `running` reconciles are running, or `None` if nobody may.
    pub(super) fn admission(&self, running: usize) -> Option<Admission> {
        if running >= self.concurrency {
            return None;
        }
        // A single worker cannot be reserved, because nothing else would ever run.
        let unreserved = (self.usable - self.usable.div_ceil(RESERVE_SHARE)).max(1);
        if let Some(reserve) = self.reserve
            && running >= unreserved
        {
            return Some(Admission::FreshAfter(reserve.tickets_before));
        }
        if self.held_by_slow >= (self.usable / 2).max(1) {
            return Some(Admission::NoSlowFailures);
        }
        Some(Admission::Anyone)
    }

    /// Records that a reconcile has started, and that `running` are now running.
    pub(super) fn take(&mut self, failed_slowly: bool, running: usize) {
        self.usable = self.usable.max(running);
        self.held_by_slow += usize::from(failed_slowly);
    }

    /// Records the end of a reconcile, for which `take` was given `failed_slowly`.
    pub(super) fn give_back(&mut self, failed_slowly: bool) {
        self.held_by_slow -= usize::from(failed_slowly);
    }

    /// Records that the stack refused another reconcile for a long time while `running` ran.
    pub(super) fn limit_to(&mut self, running: usize) {
        // With fewer reconciles running, the stack was probably waiting for something else.
        if running >= 2 {
            self.usable = running;
        }
    }

    /// Starts or extends the reserve, because one more primary has begun to fail slowly.
    pub(super) fn reserve(&mut self, tickets_issued: u64, now: Instant) {
        self.end_reserve_if_due(now);
        self.reserve = Some(Reserve {
            tickets_before: self
                .reserve
                .map_or(tickets_issued, |old| old.tickets_before),
            until: now + RESERVE_PERIOD,
        });
    }

    /// Returns when the reserve ends, if there is one.
    pub(super) fn reserved_until(&self) -> Option<Instant> {
        self.reserve.map(|reserve| reserve.until)
    }

    pub(super) fn end_reserve_if_due(&mut self, now: Instant) {
        self.reserve.take_if(|reserve| reserve.until <= now);
    }
}
