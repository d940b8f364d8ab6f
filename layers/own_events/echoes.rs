//! Remembers the watch events that our own writes will cause, until they have arrived.
//!
//! These are the events that `Receipt::explains` calls proved.
//! Behind a backlog, every primary awaits several at once, so only a hash of each is kept.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use lapstrake::{
    Target, Trigger, Version,
    write::{Outcome, Written},
};
use tokio::time::Instant;

/// One primary awaits at most this many events. Forgetting one costs only an extra reconcile.
const LIMIT: usize = 1024;

/// Up to this many events get no spare room.
const FEW: usize = 16;

/// An event that has not arrived after this long is forgotten.
const LIFETIME: Duration = Duration::from_secs(600);

/// It is SipHash with a random key, so that nobody can make a change that passes for an echo.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A watch event about one object.
#[derive(Hash)]
struct Event<'a> {
    uid: &'a str,
    /// The resourceVersion after a change, or `None` for the object's deletion.
    version: Option<&'a Version>,
    /// How many lists the watches that cover the object have made. Another list may reveal a restore
    /// of etcd, after which the same resourceVersion can stand for another writer's change.
    lists: u64,
}

/// The echoes of one primary's writes that are still to come, oldest first.
#[derive(Default)]
pub(super) struct Echoes {
    expected: VecDeque<Expected>,
}

struct Expected {
    /// The hash of the [`Event`].
    event: u64,
    /// How many times the event is still to come. Each watch that covers the object delivers it.
    deliveries: usize,
    expires: Instant,
}

impl Echoes {
    /// Expects each of `watches` watches to deliver the events that `written` is proved to cause.
    /// `lists` is how many lists those watches had made before the write.
    pub(super) fn expect(&mut self, written: &Written, watches: usize, lists: u64, now: Instant) {
        let Some(uid) = written.target().uid() else {
            return;
        };
        let changes = written.own_versions().iter().map(Some);
        let deletion = (written.outcome() == Outcome::Deleted).then_some(None);
        for version in changes.chain(deletion) {
            if self.expected.len() == LIMIT {
                self.expected.pop_front();
            }
            if self.expected.len() < FEW {
                self.expected.reserve_exact(1);
            }
            self.expected.push_back(Expected {
                event: HASHER.hash_one(Event {
                    uid,
                    version,
                    lists,
                }),
                deliveries: watches,
                expires: now + LIFETIME,
            });
        }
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
            .retain(|expected| expected.deliveries > 0 && expected.expires > now);
        // Most primaries are idle most of the time, so an empty queue gives its memory back.
        if self.expected.is_empty() {
            self.expected = VecDeque::new();
        }
        foreign
    }

    /// Returns `true` if `trigger` is an expected echo, and counts it as having arrived.
    fn tick_off(&mut self, trigger: &Trigger, lists: impl Fn(&Target) -> u64) -> bool {
        if self.expected.is_empty() {
            return false;
        }
        let (target, version) = match trigger {
            Trigger::Changed {
                target, version, ..
            } => (target, Some(version)),
            Trigger::Deleted { target, .. } => (target, None),
            _ => return false,
        };
        let Some(uid) = target.uid() else {
            return false;
        };
        let lists = lists(target);
        let event = HASHER.hash_one(Event {
            uid,
            version,
            lists,
        });
        let Some(expected) = self.expected.iter_mut().find(|it| it.event == event) else {
            return false;
        };
        expected.deliveries = expected.deliveries.saturating_sub(1);
        true
    }
}
