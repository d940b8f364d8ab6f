use std::{mem, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Departure, Ending, Lane, Retry, Settings, Started};
use crate::{Action, Phase, Snapshot, Trigger, Triggers, slots::Slots};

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
    pub(super) set_aside: bool,
    state: Arc<Slots>,
    timer: Option<Timer>,
    /// The period of a timer that has fired, until a pass does the work that it was set for.
    fired: Option<Duration>,
    deferred_until: Option<Instant>,
    /// When the pending triggers will have been quiet for long enough, and the latest that they may wait.
    debounce: Option<(Instant, Instant)>,
    failures: u32,
    retry_at: Option<Instant>,
    /// The object's intent in the last pass. Failures count against one intent.
    intent: u64,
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
}

impl Entry {
    pub(super) fn new(object: Snapshot) -> Self {
        Self {
            object,
            triggers: Triggers::default(),
            lane: Lane::Backlog,
            place: Place::Nowhere,
            departure: None,
            set_aside: false,
            state: Arc::default(),
            timer: None,
            fired: None,
            deferred_until: None,
            debounce: None,
            failures: 0,
            retry_at: None,
            intent: 0,
        }
    }

    pub(super) fn trigger(&mut self, trigger: Trigger, lane: Lane, settings: &Settings, now: Instant) {
        if lane == Lane::Fresh && !settings.debounce.is_zero() {
            let latest = after(now, settings.debounce.saturating_mul(MAX_DEBOUNCE_PERIODS));
            self.debounce = Some((after(now, settings.debounce), self.debounce.map_or(latest, |(_, latest)| latest)));
        }
        self.triggers.insert(trigger);
        self.lane = self.lane.min(lane);
    }

    pub(super) fn depart(&mut self, last: &Snapshot, departure: Departure, now: Instant) {
        (self.object, self.departure, self.lane) = (last.clone(), Some((departure, now)), Lane::Fresh);
        (self.timer, self.failures, self.retry_at) = (None, 0, None);
        self.triggers.insert(Trigger::Deleted { target: last.target().clone() });
    }

    /// Turns the timer into a trigger, if its time has come.
    pub(super) fn fire(&mut self, now: Instant) {
        if let Some(timer) = self.timer.take_if(|timer| timer.at <= now) {
            self.fired = Some(timer.period);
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
        (self.deferred_until, self.debounce, self.set_aside) = (None, None, false);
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
            lane: mem::replace(&mut self.lane, Lane::Backlog),
            counts: self.failures == 0 || self.retry_at.is_some_and(|at| at <= now),
        }
    }

    pub(super) fn began(&self, pass: &Started) -> bool {
        Arc::ptr_eq(&self.state, &pass.state)
    }

    /// Applies the table in the docs of [`Action`]. `interval` is the maximum interval, jittered.
    pub(super) fn finish(&mut self, pass: Started, ending: Ending, interval: Duration, now: Instant) {
        match ending.result {
            Ok(action @ (Action::Done | Action::Requeue(_))) => {
                (self.timer, self.fired, self.failures, self.retry_at) = (None, None, 0, None);
                if let Action::Requeue(delay) = action {
                    self.wake_within(delay, now);
                }
            }
            Ok(Action::Skipped) => {
                if let Some(period) = self.fired.take() {
                    self.wake_within(period.max(MIN_REARM), now);
                }
            }
            Ok(Action::Deferred(delay)) => {
                self.triggers.put_back(pass.triggers);
                self.lane = self.lane.min(pass.lane);
                self.deferred_until = Some(after(now, delay));
            }
            Err(retry) => {
                self.failures = self.failures.saturating_add(pass.counts.into());
                // A pass that something else brought forward neither uses up an attempt nor moves the retry.
                if pass.counts || self.retry_at.is_none() {
                    self.retry_at = match retry {
                        Retry::Undecided => Some(after(now, DEFAULT_RETRY)),
                        Retry::After(delay) => Some(after(now, delay)),
                        Retry::Never => None,
                    };
                }
                self.fired = None;
                self.timer = self.retry_at.map(|at| Timer { at, period: at.saturating_duration_since(now) });
            }
        }
        if let Some(at) = ending.wake_at {
            self.wake_within(at.saturating_duration_since(now), now);
        }
        // Only a timer that is missing or later gives way, so skipped passes cannot put the interval off.
        self.wake_within(interval, now);
    }

    fn wake_within(&mut self, period: Duration, now: Instant) {
        let at = after(now, period);
        if self.timer.is_none_or(|timer| at < timer.at) {
            self.timer = Some(Timer { at, period });
        }
    }
}

/// `now + delay`, for any delay: `Instant` overflows long before `Duration` does.
pub(crate) fn after(now: Instant, delay: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    now + delay.min(CENTURY)
}
