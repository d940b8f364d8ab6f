//! The queue's state for one primary: its triggers, its timer and its count of failures.

use std::{mem, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Action, Departure, Ending, Lane, Phase, QueueConfig, RetryDecision, Started, Trigger, Triggers,
    lanes::{Line, Ticket},
};
use crate::{object::Snapshot, util::Slots};

/// The delay before a failed reconcile is retried, if no layer chose a delay.
pub(crate) const DEFAULT_RETRY: Duration = Duration::from_secs(60);
/// The shortest delay of a timer that is set again because the reconcile that it caused was
/// skipped. Without this minimum, a requeue of zero would loop as fast as it could be skipped.
const MIN_REARM: Duration = Duration::from_secs(1);
/// A stream of triggers that never pauses delays a reconcile by at most this many debounce periods.
const MAX_DEBOUNCE_PERIODS: u32 = 10;

/// Everything that the queue knows about the primary with one uid. The parts that are rarely set
/// are boxed.
pub(super) struct Entry {
    /// The latest known state of the primary.
    pub(super) object: Snapshot,
    /// The triggers that no reconcile has taken yet.
    pub(super) triggers: Triggers,
    /// The lane with the highest priority among those of the pending triggers.
    lane: Lane,
    pub(super) place: Place,
    /// This is set once the primary has left the controller's watches.
    pub(super) departed: Option<Departed>,
    /// Whether the last reconcile was skipped because the primary could not be decoded.
    pub(super) is_undecodable: bool,
    /// The values that layers keep for this primary from one reconcile to the next.
    pub(super) state: Arc<Slots>,
    timer: Option<Timer>,
    /// The timer that fired last, until a reconcile does the work that the timer was set for. If
    /// the reconcile is skipped instead, the timer is set again.
    fired: Option<Box<Timer>>,
    /// The time before which no reconcile may start, after [`Action::Deferred`].
    deferred_until: Option<Instant>,
    debounce: Option<Box<Debounce>>,
    /// How many attempts in a row have failed. See [`Started::counts_as_attempt`].
    failures: u32,
    /// Whether the last reconcile that did any work was slow, and then failed.
    failed_slowly: bool,
    /// When the last failed attempt is to be retried.
    retry_at: Option<Instant>,
    /// The primary's [`Snapshot::intent`] in the last reconcile, which is usually its generation.
    /// The count of failures starts again from zero when this value changes.
    desired_state_id: u64,
    /// When the oldest pending trigger arrived, or when a deferral ends. The time that a reconcile
    /// spent waiting in the queue is measured from here.
    queued_at: Option<Instant>,
}

/// Says which of the queue's collections refers to an entry, and under which key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// No collection does. The entry has nothing to do, or is waiting for a running reconcile.
    Nowhere,
    /// The entry is in `Queue::held` until the caches of its namespace are up to date.
    Held,
    /// The entry is in `Queue::asleep` until this time.
    Asleep(Instant),
    /// The entry is in `Queue::due`, ready to start.
    Due(Ticket),
}

/// Why and when a primary left the controller's watches.
#[derive(Clone, Copy)]
pub(super) struct Departed {
    pub(super) reason: Departure,
    pub(super) at: Instant,
}

/// The two times at which the debounce can release pending triggers. The earlier time applies.
#[derive(Clone, Copy)]
struct Debounce {
    /// One debounce period after the latest trigger.
    quiet_at: Instant,
    /// [`MAX_DEBOUNCE_PERIODS`] after the first trigger.
    deadline: Instant,
}

/// A request to reconcile a primary at a certain time. Each primary has at most one timer.
#[derive(Clone, Copy)]
struct Timer {
    at: Instant,
    /// The delay with which the timer was set, which is used again after a skipped reconcile.
    period: Duration,
    purpose: Purpose,
}

/// The reason why a primary's next reconcile is scheduled for a certain time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The last reconcile returned [`Action::Requeue`].
    Requeue,
    /// The last reconcile failed.
    Retry,
    /// The last reconcile called `Context::wake_within`.
    Asked,
    /// The resync period ends.
    Resync,
    /// Triggers are pending, and a deferral or the debounce is holding them back.
    Held,
}

/// A copy of a primary's state in the queue, for the inspector to show.
#[cfg_attr(
    not(feature = "admin"),
    expect(dead_code, reason = "only the inspector reads it")
)]
pub(crate) struct EntryView {
    pub(crate) object: Snapshot,
    /// The values that layers keep for this primary from one reconcile to the next.
    pub(crate) state: Arc<Slots>,
    /// How many attempts in a row have failed.
    pub(crate) failures: u32,
    pub(crate) is_undecodable: bool,
    /// Whether the primary has left the controller's selector or namespaces, and still exists.
    pub(crate) is_unwatched: bool,
    /// The number of pending triggers.
    pub(crate) triggers: usize,
    /// When the next reconcile is scheduled, and why. This is `None` if pending triggers are due
    /// already, or if nothing is scheduled.
    pub(crate) next: Option<(Instant, Purpose)>,
}

impl Entry {
    pub(super) fn new(object: Snapshot) -> Self {
        Self {
            object,
            triggers: Triggers::default(),
            lane: Lane::Backlog,
            place: Place::Nowhere,
            departed: None,
            is_undecodable: false,
            state: Arc::default(),
            timer: None,
            fired: None,
            deferred_until: None,
            debounce: None,
            failures: 0,
            failed_slowly: false,
            retry_at: None,
            desired_state_id: 0,
            queued_at: None,
        }
    }

    /// Adds a pending trigger. A trigger outside [`Lane::Backlog`] also restarts the debounce period.
    pub(super) fn trigger(
        &mut self,
        trigger: Trigger,
        lane: Lane,
        config: &QueueConfig,
        now: Instant,
    ) {
        if lane != Lane::Backlog && !config.debounce.is_zero() {
            let quiet_at = after(now, config.debounce);
            let deadline = match &self.debounce {
                Some(debounce) => debounce.deadline,
                None => after(now, config.debounce.saturating_mul(MAX_DEBOUNCE_PERIODS)),
            };
            self.debounce = Some(Box::new(Debounce { quiet_at, deadline }));
        }
        self.triggers.insert(trigger);
        self.queued_at.get_or_insert(now);
        self.lane = self.lane.min(lane);
    }

    /// Marks the primary as no longer watched, and adds the trigger for its last reconcile.
    pub(super) fn depart(&mut self, last: &Snapshot, reason: Departure, now: Instant) {
        self.object = last.clone();
        self.departed = Some(Departed { reason, at: now });
        self.lane = Lane::Fresh;
        self.timer = None;
        self.reset_failures();
        self.triggers.insert(Trigger::Deleted {
            target: last.target().clone(),
        });
        self.queued_at.get_or_insert(now);
    }

    /// Turns the timer into a pending trigger, if its time has come.
    pub(super) fn fire_timer(&mut self, now: Instant) {
        if let Some(timer) = self.timer.take_if(|timer| timer.at <= now) {
            self.fired = Some(Box::new(timer));
            self.queued_at.get_or_insert(timer.at);
            self.triggers.insert(Trigger::Timer);
            self.lane = self.lane.min(Lane::Timer);
        }
    }

    /// Makes the timer due now, if it is due within `horizon`. Returns `true` if it was.
    #[cfg(feature = "testkit")]
    pub(super) fn hasten_timer(&mut self, horizon: Duration, now: Instant) -> bool {
        let Some(timer) = self
            .timer
            .as_mut()
            .filter(|timer| timer.at <= now + horizon)
        else {
            return false;
        };
        if self.retry_at == Some(timer.at) {
            self.retry_at = Some(now);
        }
        timer.at = now;
        true
    }

    /// Returns the line in which the primary waits once it is due.
    pub(super) fn line(&self) -> Line {
        Line {
            // A new generation may be the fix, so it does not wait behind the slow failures.
            fails_slowly: self.failed_slowly
                && self.desired_state_id == self.object.desired_state_id(),
            lane: self.lane,
        }
    }

    /// Returns the earliest time at which the next reconcile should start, or `None` if there is
    /// neither a pending trigger nor a timer.
    pub(super) fn next_reconcile(&self, now: Instant) -> Option<Instant> {
        if self.triggers.is_empty() {
            return self.timer.map(|timer| timer.at);
        }
        let debounced_until = self
            .debounce
            .as_ref()
            .map(|debounce| debounce.quiet_at.min(debounce.deadline));
        // `None` is less than any time, so this is the later of the times that are set.
        let held_until = self.deferred_until.max(debounced_until);
        Some(held_until.unwrap_or(now))
    }

    /// Hands the pending triggers over to a new reconcile.
    pub(super) fn start(&mut self, now: Instant) -> Started {
        self.fire_timer(now);
        let desired_state_id = self.object.desired_state_id();
        if self.desired_state_id != desired_state_id {
            self.desired_state_id = desired_state_id;
            self.reset_failures();
        }
        self.deferred_until = None;
        self.debounce = None;
        self.is_undecodable = false;

        let queued_at = self.queued_at.take().unwrap_or(now);
        let is_retry = self.retry_at.is_some_and(|at| at <= now);
        Started {
            object: self.object.clone(),
            phase: self.phase(),
            triggers: mem::take(&mut self.triggers),
            state: self.state.clone(),
            attempt: self.failures,
            waited: now.saturating_duration_since(queued_at),
            lane: mem::replace(&mut self.lane, Lane::Backlog),
            counts_as_attempt: self.failures == 0 || is_retry,
            follows_slow_failure: self.failed_slowly,
            at: now,
        }
    }

    /// Returns the primary's phase, or `None` if it left the watches for an unknown reason.
    fn phase(&self) -> Option<Phase> {
        let Some(departed) = self.departed else {
            return Some(Phase::of(&self.object));
        };
        match departed.reason {
            Departure::Deleted => Some(Phase::Gone),
            Departure::Unwatched => Some(Phase::Unwatched),
            Departure::Unknown => None,
        }
    }

    /// Returns `true` if a retry is scheduled for later than `time`.
    pub(super) fn retries_after(&self, time: Instant) -> bool {
        self.retry_at.is_some_and(|at| at > time)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failures > 0
    }

    #[cfg_attr(
        not(feature = "admin"),
        expect(dead_code, reason = "only the inspector calls it")
    )]
    pub(super) fn view(&self, now: Instant) -> EntryView {
        let next = if self.triggers.is_empty() {
            self.timer.map(|timer| (timer.at, timer.purpose))
        } else {
            let held_until = self.next_reconcile(now).filter(|at| *at > now);
            held_until.map(|at| (at, Purpose::Held))
        };
        EntryView {
            object: self.object.clone(),
            state: self.state.clone(),
            failures: self.failures,
            is_undecodable: self.is_undecodable,
            is_unwatched: self
                .departed
                .is_some_and(|it| it.reason == Departure::Unwatched),
            triggers: self.triggers.len(),
            next,
        }
    }

    /// Returns `true` if `started` came from this entry, and not from an earlier entry that had the
    /// same uid.
    pub(super) fn is_origin_of(&self, started: &Started) -> bool {
        Arc::ptr_eq(&self.state, &started.state)
    }

    /// Updates the triggers, the timer and the count of failures after a reconcile, as the table in
    /// the documentation of [`Action`] describes.
    pub(super) fn finish(
        &mut self,
        started: Started,
        ending: Ending,
        resync_period: Duration,
        now: Instant,
    ) {
        match ending.result {
            Ok(action @ (Action::Done | Action::Requeue(_))) => {
                self.timer = None;
                self.fired = None;
                self.reset_failures();
                if let Action::Requeue(delay) = action {
                    self.wake_within(delay, Purpose::Requeue, now);
                }
            }
            Ok(Action::Skipped) => {
                if let Some(fired) = self.fired.take() {
                    self.wake_within(fired.period.max(MIN_REARM), fired.purpose, now);
                }
            }
            Ok(Action::Deferred(delay)) => {
                self.triggers.put_back(started.triggers);
                self.lane = self.lane.min(started.lane);
                self.deferred_until = Some(after(now, delay));
                self.queued_at = self.deferred_until;
            }
            Err(retry) => {
                self.failed_slowly = started.has_become_slow(now);
                self.record_failure(retry, started.counts_as_attempt, now);
            }
        }
        if let Some(at) = ending.wake_at {
            self.wake_within(at.saturating_duration_since(now), Purpose::Asked, now);
        }
        // This never replaces an earlier timer, so skipped reconciles cannot postpone the resync.
        self.wake_within(resync_period, Purpose::Resync, now);
    }

    /// Counts a failed reconcile, and sets the timer to the time of the retry.
    ///
    /// A reconcile that a trigger caused ahead of a pending retry does not count as an attempt. Its
    /// failure does not raise the count, and moves that retry only if the decision says so.
    fn record_failure(&mut self, retry: RetryDecision, counts_as_attempt: bool, now: Instant) {
        if counts_as_attempt {
            self.failures = self.failures.saturating_add(1);
        }
        let replaces = matches!(retry, RetryDecision::Instead(_));
        if counts_as_attempt || replaces || self.retry_at.is_none() {
            self.retry_at = match retry {
                RetryDecision::Undecided => Some(after(now, DEFAULT_RETRY)),
                RetryDecision::After(delay) => Some(after(now, delay)),
                RetryDecision::Instead(delay) => delay.map(|delay| after(now, delay)),
                RetryDecision::Never => None,
            };
        }
        self.fired = None;
        self.timer = self.retry_at.map(|at| Timer {
            at,
            period: at.saturating_duration_since(now),
            purpose: Purpose::Retry,
        });
    }

    fn reset_failures(&mut self) {
        self.failures = 0;
        self.failed_slowly = false;
        self.retry_at = None;
    }

    /// Sets the timer to fire after `period`, unless it is already set to fire by then.
    fn wake_within(&mut self, period: Duration, purpose: Purpose, now: Instant) {
        let at = after(now, period);
        if self.timer.is_none_or(|timer| at < timer.at) {
            self.timer = Some(Timer {
                at,
                period,
                purpose,
            });
        }
    }
}

/// Returns `now + delay`, with the delay capped at a century.
///
/// Users can pass delays such as `Duration::MAX`, and adding those to an `Instant` would panic.
pub(crate) fn after(now: Instant, delay: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    now + delay.min(CENTURY)
}
