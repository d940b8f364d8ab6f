//! Remembers the watch events that our own writes will cause, until they have arrived.

use std::{collections::VecDeque, time::Duration};

use lapstrake::{
    Target, Trigger,
    write::{Certainty, Outcome, Receipt, Written},
};
use tokio::time::Instant;

/// One primary keeps at most this many receipts. Forgetting one costs only an extra reconcile.
const LIMIT: usize = 1024;

/// Up to this many receipts get no spare room. Behind a backlog, every primary holds a few at once.
const FEW: usize = 16;

/// A receipt whose events have not arrived after this long is forgotten.
const LIFETIME: Duration = Duration::from_secs(600);

/// The receipts of one primary's writes whose echoes are still to come, oldest first.
#[derive(Default)]
pub(super) struct Echoes {
    expected: VecDeque<Expected>,
}

struct Expected {
    receipt: Receipt,
    /// How many events are still to come. Each watch that covers the object delivers its own.
    events: usize,
    /// How many lists those watches had made before the write. Another list may reveal a restore of
    /// etcd, after which the same resourceVersion can stand for another writer's change.
    lists: u64,
    expires: Instant,
}

impl Echoes {
    /// Expects each of `watches` watches to deliver the events that `written` is proved to cause.
    pub(super) fn expect(&mut self, written: &Written, watches: usize, lists: u64, now: Instant) {
        let mut events = written.own_versions().len();
        if written.outcome() == Outcome::Deleted {
            events += 1;
        }
        if events == 0 {
            return;
        }
        if self.expected.len() == LIMIT {
            self.expected.pop_front();
        }
        if self.expected.len() < FEW {
            self.expected.reserve_exact(1);
        }
        self.expected.push_back(Expected {
            receipt: written.receipt().clone(),
            events: events * watches,
            lists,
            expires: now + LIFETIME,
        });
    }

    /// Returns the triggers that are not proved to be echoes, and ticks off those that are.
    ///
    /// `lists` returns how many lists the watches that cover an object have made so far.
    pub(super) fn remove_from<'a>(
        &mut self,
        triggers: &'a [Trigger],
        lists: impl Fn(&Target) -> u64,
        now: Instant,
    ) -> Vec<&'a Trigger> {
        let mut foreign = Vec::new();
        for trigger in triggers {
            if !self.tick_off(trigger, &lists) {
                foreign.push(trigger);
            }
        }

        // After a relist or an overflow, some of the expected events will never be seen.
        if triggers.contains(&Trigger::Relisted) || triggers.contains(&Trigger::Overflow) {
            self.expected.clear();
        }
        self.expected
            .retain(|expected| expected.events > 0 && expected.expires > now);
        // Most primaries are idle most of the time, so an empty queue gives its memory back.
        if self.expected.is_empty() {
            self.expected = VecDeque::new();
        }
        foreign
    }

    /// Returns `true` if `trigger` is an expected echo, and counts it as having arrived.
    fn tick_off(&mut self, trigger: &Trigger, lists: impl Fn(&Target) -> u64) -> bool {
        let (Trigger::Changed { target, .. } | Trigger::Deleted { target, .. }) = trigger else {
            return false;
        };
        for expected in &mut self.expected {
            let is_proved = expected.receipt.explains(trigger) == Certainty::Proved;
            if is_proved && expected.lists == lists(target) {
                expected.events = expected.events.saturating_sub(1);
                return true;
            }
        }
        false
    }
}
