//! What the queue hands out when a reconcile starts, and takes back when the reconcile ends.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Action, Lane, Phase, SLOW_FAILURE, Triggers};
use crate::{object::Snapshot, util::Slots};

/// A reconcile that the queue has allowed to start.
///
/// This value must be given back to [`Queue::finish`](super::Queue::finish). Until then, no other
/// reconcile starts for the same namespace and name.
#[derive(Clone)]
pub(crate) struct Started {
    /// The latest state of the primary that the queue knew.
    pub(crate) object: Snapshot,
    /// The primary's phase, or `None` if the primary left a watch for an unknown reason. The caller
    /// must then ask the server, and give the answer to [`Queue::explain`](super::Queue::explain).
    pub(crate) phase: Option<Phase>,
    pub(crate) triggers: Triggers,
    /// The values that layers keep for this primary from one reconcile to the next.
    pub(crate) state: Arc<Slots>,
    /// How many attempts in a row have failed before this reconcile.
    pub(crate) attempt: u32,
    /// How long the reconcile waited in the queue after its oldest trigger arrived.
    pub(crate) waited: Duration,
    /// The lane to which the triggers return if the reconcile is deferred.
    pub(super) lane: Lane,
    /// Whether a failure raises the primary's count of failures. That is so for a first try and for
    /// a retry, but not for a reconcile that another trigger caused in between.
    pub(super) counts_as_attempt: bool,
    /// Whether the primary's last reconcile failed slowly, and its generation is still the same.
    pub(super) follows_slow_failure: bool,
    /// When the reconcile started.
    pub(super) at: Instant,
}

impl Started {
    /// Returns `true` if a failure at `now` would be a slow failure.
    pub(super) fn has_become_slow(&self, now: Instant) -> bool {
        now - self.at >= SLOW_FAILURE
    }
}

/// The outcome of a reconcile, as far as it affects scheduling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    /// The action that the reconcile returned or, if it failed, when to retry.
    pub(crate) result: Result<Action, RetryDecision>,
    /// The earliest time that was requested through `Context::wake_within`, if any.
    pub(crate) wake_at: Option<Instant>,
}

impl Ending {
    /// Returns `true` if the reconcile asked for a requeue, a deferral, a retry or a wake-up.
    pub(super) fn asks_for_another_reconcile(&self) -> bool {
        let is_final = matches!(
            self.result,
            Ok(Action::Done | Action::Skipped)
                | Err(RetryDecision::Never | RetryDecision::Instead(None))
        );
        !is_final || self.wake_at.is_some()
    }
}

/// What the layers decided about retrying a failed reconcile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    /// No layer made a decision, so the retry comes after [`DEFAULT_RETRY`](super::DEFAULT_RETRY).
    #[default]
    Undecided,
    /// Retry after this delay.
    After(Duration),
    /// Do not retry. Triggers and the resync period still cause reconciles.
    Never,
    /// Retry after this delay, or not at all, in place of any retry that is pending. The other
    /// decisions leave a pending retry as it is.
    Instead(Option<Duration>),
}
