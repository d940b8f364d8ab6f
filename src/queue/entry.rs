use std::{mem, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Departure, Ending, Lane, QueueConfig, RetryDecision, Started};
use crate::{
    object::Snapshot,
    queue::{Action, Phase, Trigger, Triggers},
    util::Slots,
};

/// When a failed pass is retried if no layer said.
pub(crate) const DEFAULT_RETRY: Duration = Duration::from_secs(60);
/// A timer that fired into a skipped pass waits at least this long, or a requeue of zero would spin.
const MIN_REARM: Duration = Duration::from_secs(1);
/// Triggers that never pause hold a debounced pass back for this many periods at most.
const MAX_DEBOUNCE_PERIODS: u32 = 10;

/// All that the queue knows of one uid.
pub(super) struct Entry {
    pub(super) object: Snapshot,
    pub(super) triggers: Triggers,
    /// The best lane that any pending trigger asked for.
    pub(super) lane: Lane,
    pub(super) place: Place,
    pub(super) departure: Option<(Departure, Instant)>,
    pub(super) is_undecodable: bool,
    state: Arc<Slots>,
    timer: Option<Timer>,
    /// A timer that has fired, until a pass does the work that it was set for.
    fired: Option<Timer>,
    deferred_until: Option<Instant>,
    /// When the pending triggers will have been quiet for long enough, and the latest that they may wait.
    debounce: Option<(Instant, Instant)>,
    failures: u32,
    retry_at: Option<Instant>,
    /// The object's intent in the last pass. Failures count against one intent.
    intent: u64,
    /// When the oldest pending trigger came.
    queued_at: Option<Instant>,
}

/// Which of the queue's collections points at an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Nowhere,
    Asleep(Instant),
    Due(Lane, u64),
}

#[derive(Clone, Copy)]
struct Timer {
    at: Instant,
    period: Duration,
    purpose: Purpose,
}

/// Why a timer is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Requeue,
    Retry,
    /// `wake_within`.
    Asked,
    Interval,
    /// Triggers are pending, and a deferral or the debounce holds them back.
    Held,
}

/// How a primary stands in the queue.
#[cfg_attr(
    not(feature = "admin"),
    expect(dead_code, reason = "only the inspector looks")
)]
pub(crate) struct EntryView {
    pub(crate) object: Snapshot,
    pub(crate) state: Arc<Slots>,
    pub(crate) failures: u32,
    pub(crate) is_undecodable: bool,
    pub(crate) triggers: usize,
    pub(crate) next: Option<(Instant, Purpose)>,
}

impl Entry {
    pub(super) fn new(object: Snapshot) -> Self {
        Self {
            object,
            triggers: Triggers::default(),
            lane: Lane::Backlog,
            place: Place::Nowhere,
            departure: None,
            is_undecodable: false,
            state: Arc::default(),
            timer: None,
            fired: None,
            deferred_until: None,
            debounce: None,
            failures: 0,
            retry_at: None,
            intent: 0,
            queued_at: None,
        }
    }

    pub(super) fn trigger(
        &mut self,
        trigger: Trigger,
        lane: Lane,
        config: &QueueConfig,
        now: Instant,
    ) {
        if lane == Lane::Fresh && !config.debounce.is_zero() {
            let latest = after(now, config.debounce.saturating_mul(MAX_DEBOUNCE_PERIODS));
            self.debounce = Some((
                after(now, config.debounce),
                self.debounce.map_or(latest, |(_, latest)| latest),
            ));
        }
        self.triggers.insert(trigger);
        self.queued_at.get_or_insert(now);
        self.lane = self.lane.min(lane);
    }

    pub(super) fn depart(&mut self, last: &Snapshot, departure: Departure, now: Instant) {
        (self.object, self.departure, self.lane) =
            (last.clone(), Some((departure, now)), Lane::Fresh);
        (self.timer, self.failures, self.retry_at) = (None, 0, None);
        self.triggers.insert(Trigger::Deleted {
            target: last.target().clone(),
        });
        self.queued_at.get_or_insert(now);
    }

    /// Turns the timer into a trigger, if its time has come.
    pub(super) fn fire(&mut self, now: Instant) {
        if let Some(timer) = self.timer.take_if(|timer| timer.at <= now) {
            self.fired = Some(timer);
            self.queued_at.get_or_insert(timer.at);
            self.triggers.insert(Trigger::Timer);
            self.lane = Lane::Fresh;
        }
    }

    /// The earliest time for the next pass, if anything calls for one.
    pub(super) fn next_pass(&self, now: Instant) -> Option<Instant> {
        if self.triggers.is_empty() {
            return self.timer.map(|timer| timer.at);
        }
        let debounced = self.debounce.map(|(quiet, latest)| quiet.min(latest));
        Some(self.deferred_until.max(debounced).unwrap_or(now))
    }

    pub(super) fn start(&mut self, now: Instant) -> Started {
        self.fire(now);
        let intent = self.object.intent();
        if mem::replace(&mut self.intent, intent) != intent {
            (self.failures, self.retry_at) = (0, None);
        }
        (self.deferred_until, self.debounce, self.is_undecodable) = (None, None, false);
        Started {
            object: self.object.clone(),
            phase: match self.departure {
                None => Some(Phase::of(&self.object)),
                Some((Departure::Deleted, _)) => Some(Phase::Gone),
                Some((Departure::Unwatched, _)) => Some(Phase::Unwatched),
                Some((Departure::Unknown, _)) => None,
            },
            triggers: mem::take(&mut self.triggers),
            state: self.state.clone(),
            attempt: self.failures,
            waited: self
                .queued_at
                .take()
                .map_or(Duration::ZERO, |since| now.saturating_duration_since(since)),
            lane: mem::replace(&mut self.lane, Lane::Backlog),
            counts: self.failures == 0 || self.retry_at.is_some_and(|at| at <= now),
        }
    }

    pub(super) fn retries_after(&self, time: Instant) -> bool {
        self.retry_at.is_some_and(|at| at > time)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failures > 0
    }

    #[cfg_attr(
        not(feature = "admin"),
        expect(dead_code, reason = "only the inspector looks")
    )]
    pub(super) fn view(&self, now: Instant) -> EntryView {
        let held = self
            .next_pass(now)
            .filter(|at| *at > now)
            .map(|at| (at, Purpose::Held));
        EntryView {
            object: self.object.clone(),
            state: self.state.clone(),
            failures: self.failures,
            is_undecodable: self.is_undecodable,
            triggers: self.triggers.len(),
            next: if self.triggers.is_empty() {
                self.timer.map(|timer| (timer.at, timer.purpose))
            } else {
                held
            },
        }
    }

    pub(super) fn began(&self, pass: &Started) -> bool {
        Arc::ptr_eq(&self.state, &pass.state)
    }

    /// Applies the table in the docs of [`Action`]. `interval` is the maximum interval, jittered.
    pub(super) fn finish(
        &mut self,
        pass: Started,
        ending: Ending,
        interval: Duration,
        now: Instant,
    ) {
        match ending.result {
            Ok(action @ (Action::Done | Action::Requeue(_))) => {
                (self.timer, self.fired, self.failures, self.retry_at) = (None, None, 0, None);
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
                self.triggers.put_back(pass.triggers);
                self.lane = self.lane.min(pass.lane);
                self.deferred_until = Some(after(now, delay));
                self.queued_at = self.deferred_until;
            }
            Err(retry) => {
                self.failures = self.failures.saturating_add(pass.counts.into());
                // A pass that something else brought forward neither uses up an attempt nor moves the retry.
                if pass.counts || self.retry_at.is_none() {
                    self.retry_at = match retry {
                        RetryDecision::Undecided => Some(after(now, DEFAULT_RETRY)),
                        RetryDecision::After(delay) => Some(after(now, delay)),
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
        }
        if let Some(at) = ending.wake_at {
            self.wake_within(at.saturating_duration_since(now), Purpose::Asked, now);
        }
        // Only a timer that is missing or later gives way, so skipped passes cannot put the interval off.
        self.wake_within(interval, Purpose::Interval, now);
    }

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

/// `now + delay`, for any delay: `Instant` overflows long before `Duration` does.
pub(crate) fn after(now: Instant, delay: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    now + delay.min(CENTURY)
}
