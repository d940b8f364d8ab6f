//! Decides which primary gets a pass, and when. A state machine: no I/O, and the time is an argument.

mod action;
mod entry;
mod gate;
mod shared;
mod stats;
#[cfg(test)]
mod tests;
mod trigger;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashMapExt};
use tokio::time::Instant;

use crate::{
    object::{Key, Snapshot},
    util::{Slots, table},
};
pub use action::{Action, Phase};
pub(crate) use entry::{DEFAULT_RETRY, after};
use entry::{Entry, Place};
#[cfg(feature = "admin")]
pub(crate) use entry::{EntryView, Purpose};
pub(crate) use gate::Gate;
pub(crate) use shared::SharedQueue;
pub(crate) use stats::QueueStats;
pub use trigger::{Trigger, Triggers};

/// While both lanes have work, one pass in this many goes to the backlog.
const BACKLOG_SHARE: u32 = 4;

const NEAR_RETRY: Duration = Duration::from_secs(2);

type Uid = Arc<str>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueConfig {
    pub(crate) concurrency: usize,
    pub(crate) debounce: Duration,
    pub(crate) max_interval: Duration,
    /// Whether a primary that is gone gets a last pass.
    pub(crate) all_events: bool,
}

/// In order of priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Fresh,
    /// What a first list found, most of which needs no work.
    Backlog,
}

/// Why a primary is no longer in the watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    Deleted,
    Unwatched,
    Unknown,
}

/// A pass that the queue has let start. It goes back to [`Queue::finish`].
#[derive(Clone)]
pub(crate) struct Started {
    pub(crate) object: Snapshot,
    /// `None` until [`Queue::explain`] has said why the primary departed.
    pub(crate) phase: Option<Phase>,
    pub(crate) triggers: Triggers,
    pub(crate) state: Arc<Slots>,
    pub(crate) attempt: u32,
    /// Since its oldest trigger came.
    pub(crate) waited: Duration,
    lane: Lane,
    /// Whether a failure uses up an attempt: it does in a first try and in a retry.
    counts: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    pub(crate) result: Result<Action, RetryDecision>,
    pub(crate) wake_at: Option<Instant>,
}

/// What the layers decided about a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    #[default]
    Undecided,
    After(Duration),
    Never,
}

/// State is kept by uid, so that a re-created object inherits nothing. Passes exclude each other by key, so that
/// its first pass still waits for its predecessor's last.
pub(crate) struct Queue {
    config: QueueConfig,
    gate: Gate,
    entries: HashMap<Uid, Entry>,
    /// The uid that each key has now. Other entries have departed, and wait for their last pass.
    current: HashMap<Key, Uid>,
    /// Keys with a pass in flight: since when, and the uids to schedule when it ends.
    running: HashMap<Key, (Instant, Vec<Uid>)>,
    asleep: BTreeSet<(Instant, Uid)>,
    due: BTreeMap<(Lane, u64), Uid>,
    tickets: u64,
    fresh_streak: u32,
    jitter: fastrand::Rng,
}

impl Queue {
    pub(crate) fn new(config: QueueConfig, seed: u64) -> Self {
        Self {
            config,
            gate: Gate::default(),
            entries: HashMap::new(),
            current: HashMap::new(),
            running: HashMap::new(),
            asleep: BTreeSet::new(),
            due: BTreeMap::new(),
            tickets: 0,
            fresh_streak: 0,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// Takes note of a primary's latest state, and says whether that needs a pass whatever a filter says. A new uid
    /// ends the old one.
    pub(crate) fn observe(&mut self, object: &Snapshot, now: Instant) -> bool {
        let (key, uid) = (object.key(), object.shared_uid());
        if let Some(old) = self
            .current
            .get(key)
            .filter(|old| *old != uid)
            .and_then(|old| self.entries.get(old))
        {
            self.depart(&old.object.clone(), Departure::Deleted, now);
        }
        let is_new = self.current.insert(key.clone(), uid.clone()).is_none();
        let entry = self
            .entries
            .entry(uid.clone())
            .or_insert_with(|| Entry::new(object.clone()));
        (entry.object, entry.departure) = (object.clone(), None);
        is_new || entry.is_undecodable
    }

    /// Says that `object` does not decode, so that any later state of it gets a pass.
    pub(crate) fn mark_undecodable(&mut self, object: &Snapshot, now: Instant) {
        let Some(entry) = self.entries.get_mut(object.uid()) else {
            return;
        };
        entry.is_undecodable = true;
        if entry.object.version() != object.version() {
            self.trigger(object.key(), Trigger::Relisted, Lane::Fresh, now);
        }
    }

    /// Takes a primary out. It gets a last pass in all-events mode, or if it may still exist with finalizers on it.
    /// A pass in flight keeps the key until it finishes.
    pub(crate) fn depart(&mut self, last: &Snapshot, departure: Departure, now: Instant) {
        let uid = last.shared_uid();
        if self.current.get(last.key()) != Some(uid) {
            return;
        }
        self.current.remove(last.key());
        if !self.config.all_events
            && (departure == Departure::Deleted || last.finalizer_count() == 0)
        {
            return self.forget(uid);
        }
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.depart(last, departure, now);
            self.schedule(uid, now);
        }
    }

    /// Settles a departure that was [`Departure::Unknown`]: `live` is the object, if it still exists.
    pub(crate) fn explain(&mut self, last: &Snapshot, live: Option<Snapshot>) {
        let is_unknown =
            |entry: &&mut Entry| matches!(entry.departure, Some((Departure::Unknown, _)));
        let Some(entry) = self.entries.get_mut(last.uid()).filter(is_unknown) else {
            return;
        };
        if live.is_none() && !self.config.all_events {
            return self.forget(last.shared_uid());
        }
        let departure = if live.is_some() {
            Departure::Unwatched
        } else {
            Departure::Deleted
        };
        entry.departure = entry.departure.map(|(_, at)| (departure, at));
        entry.object = live.unwrap_or_else(|| last.clone());
    }

    /// Drops the last passes that have waited longer than `age`, which on a standby would pile up for ever.
    pub(crate) fn forget_departed(&mut self, age: Duration, now: Instant) {
        let old = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.departure.is_some_and(|(_, at)| now - at > age));
        old.map(|(uid, _)| uid.clone())
            .collect::<Vec<_>>()
            .iter()
            .for_each(|uid| self.forget(uid));
    }

    fn forget(&mut self, uid: &Uid) {
        self.place(uid, Place::Nowhere);
        if let Some((_, waiting)) = self
            .entries
            .remove(uid)
            .and_then(|entry| self.running.get_mut(entry.object.key()))
        {
            waiting.retain(|other| other != uid);
        }
        table::trim(&mut self.entries);
        table::trim(&mut self.current);
    }

    /// The latest state of every primary that has not departed.
    pub(crate) fn primaries(&self) -> impl Iterator<Item = &Snapshot> {
        self.entries
            .values()
            .filter(|entry| entry.departure.is_none())
            .map(|entry| &entry.object)
    }

    pub(crate) fn set_gate(&mut self, gate: Gate, now: Instant) {
        let old = std::mem::replace(&mut self.gate, gate);
        if old.closed_in == self.gate.closed_in {
            return;
        }
        let keyed = self
            .entries
            .iter()
            .map(|(uid, entry)| (entry.object.key(), uid));
        let affected: BTreeSet<(Key, Uid)> = keyed
            .filter(|(key, _)| old.holds(key) != self.gate.holds(key))
            .map(|(key, uid)| (key.clone(), uid.clone()))
            .collect();
        affected.iter().for_each(|(_, uid)| self.schedule(uid, now));
    }

    /// Asks for a pass. With no primary at `key` there is nothing to do: one that appears later gets its own.
    pub(crate) fn trigger(&mut self, key: &Key, trigger: Trigger, lane: Lane, now: Instant) {
        let Some(uid) = self.current.get(key).cloned() else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(&uid) {
            entry.trigger(trigger, lane, &self.config, now);
            self.schedule(&uid, now);
        }
    }

    /// Asks for a pass over every primary, behind fresh changes.
    pub(crate) fn trigger_all(&mut self, trigger: &Trigger, now: Instant) {
        let mut keys: Vec<Key> = self.current.keys().cloned().collect();
        keys.sort_unstable();
        for key in keys {
            self.trigger(&key, trigger.clone(), Lane::Backlog, now);
        }
    }

    /// Gives a pass to each primary whose retry is still far off, behind fresh changes.
    pub(crate) fn retry_now(&mut self, now: Instant) {
        let waiting = self
            .entries
            .values()
            .filter(|entry| entry.retries_after(now + NEAR_RETRY));
        for key in waiting
            .map(|entry| entry.object.key().clone())
            .collect::<BTreeSet<_>>()
        {
            self.trigger(&key, Trigger::Relisted, Lane::Backlog, now);
        }
    }

    /// The triggers that have come for `uid` since its last pass started.
    pub(crate) fn pending(&self, uid: &str) -> &[Trigger] {
        self.entries.get(uid).map_or(&[], |entry| &entry.triggers)
    }

    /// Wakes the entries whose time has come, and says when the next one's will.
    pub(crate) fn advance(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let (at, uid) = self.asleep.first()?;
            if *at > now {
                return Some(*at);
            }
            self.schedule(&uid.clone(), now);
        }
    }

    /// What the dispatcher waits on.
    fn outlook(&self) -> (bool, Option<Instant>) {
        (self.can_start(), self.asleep.first().map(|(at, _)| *at))
    }

    pub(crate) fn can_start(&self) -> bool {
        !self.gate.closed && !self.due.is_empty() && self.running.len() < self.config.concurrency
    }

    pub(crate) fn start(&mut self, now: Instant) -> Option<Started> {
        if !self.can_start() {
            return None;
        }
        let backlog = self
            .due
            .range((Lane::Backlog, 0)..)
            .next()
            .filter(|_| self.fresh_streak + 1 >= BACKLOG_SHARE);
        let (&(lane, _), uid) = backlog.or(self.due.first_key_value())?;
        let uid = uid.clone();
        self.fresh_streak = if lane == Lane::Fresh {
            (self.fresh_streak + 1).min(BACKLOG_SHARE)
        } else {
            0
        };
        // A departed uid and its successor can both be due.
        if self
            .running
            .contains_key(self.entries.get(&uid)?.object.key())
        {
            self.schedule(&uid, now);
            return None;
        }
        self.place(&uid, Place::Nowhere);
        let pass = self.entries.get_mut(&uid)?.start(now);
        self.running
            .insert(pass.object.key().clone(), (now, vec![uid]));
        Some(pass)
    }

    pub(crate) fn finish(&mut self, pass: Started, ending: Ending, now: Instant) {
        let waiting = self
            .running
            .remove(pass.object.key())
            .map(|(_, waiting)| waiting)
            .unwrap_or_default();
        // An object can leave a watch and come back under its uid; that entry is not the one that this pass began on.
        if let Some(entry) = self
            .entries
            .get_mut(pass.object.uid())
            .filter(|entry| entry.began(&pass))
        {
            // Up to a tenth early, so that objects listed together drift apart.
            let interval = self.config.max_interval
                - self.config.max_interval.mul_f64(self.jitter.f64() / 10.0);
            let (uid, was_last) = (
                pass.object.shared_uid().clone(),
                matches!(pass.phase, Some(Phase::Gone | Phase::Unwatched)),
            );
            let is_over = matches!(
                ending.result,
                Ok(Action::Done | Action::Skipped) | Err(RetryDecision::Never)
            ) && ending.wake_at.is_none();
            entry.finish(pass, ending, interval, now);
            if was_last && is_over && entry.departure.is_some() && entry.triggers.is_empty() {
                self.forget(&uid);
            }
        }
        for uid in waiting {
            self.schedule(&uid, now);
        }
    }

    /// Puts an entry where its state says that it belongs.
    fn schedule(&mut self, uid: &Uid, now: Instant) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        if let Some((_, waiting)) = self.running.get_mut(entry.object.key()) {
            if !waiting.contains(uid) {
                waiting.push(uid.clone());
            }
            return self.place(uid, Place::Nowhere);
        }
        if self.gate.holds(entry.object.key()) {
            return self.place(uid, Place::Nowhere);
        }
        entry.fire(now);
        let place = match (entry.next_pass(now), entry.place) {
            (None, _) => Place::Nowhere,
            // Once due, an entry keeps its turn whatever else comes.
            (_, Place::Due(lane, _)) if lane == entry.lane => return,
            (Some(at), _) if at > now => Place::Asleep(at),
            (Some(_), _) => {
                self.tickets += 1;
                Place::Due(entry.lane, self.tickets)
            }
        };
        self.place(uid, place);
    }

    fn place(&mut self, uid: &Uid, place: Place) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        match std::mem::replace(&mut entry.place, place) {
            Place::Nowhere => {}
            Place::Asleep(at) => _ = self.asleep.remove(&(at, uid.clone())),
            Place::Due(lane, ticket) => _ = self.due.remove(&(lane, ticket)),
        }
        match place {
            Place::Nowhere => {}
            Place::Asleep(at) => _ = self.asleep.insert((at, uid.clone())),
            Place::Due(lane, ticket) => _ = self.due.insert((lane, ticket), uid.clone()),
        }
    }
}
