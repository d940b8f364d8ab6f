//! Decides which primary gets a pass, and when. A state machine: no I/O, and the time is an argument.

mod entry;
mod shared;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{Action, Key, Phase, Snapshot, Trigger, Triggers, slots::Slots};
pub(crate) use entry::{DEFAULT_RETRY, after};
use entry::{Entry, Place};
pub(crate) use shared::SharedQueue;

/// While both lanes have work, one pass in this many goes to the backlog.
const BACKLOG_SHARE: u32 = 4;

type Uid = Arc<str>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) concurrency: usize,
    pub(crate) debounce: Duration,
    pub(crate) max_interval: Duration,
}

/// In order of priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Fresh,
    /// What a first list found, most of which needs no work.
    Backlog,
}

/// A pass that the queue has let start. It goes back to [`Queue::finish`].
pub(crate) struct Started {
    pub(crate) object: Snapshot,
    pub(crate) phase: Phase,
    pub(crate) triggers: Triggers,
    pub(crate) state: Arc<Slots>,
    pub(crate) attempt: u32,
    lane: Lane,
    /// Whether a failure uses up an attempt: it does in a first try and in a retry.
    counts: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    pub(crate) result: Result<Action, Retry>,
    pub(crate) wake_at: Option<Instant>,
}

/// What the layers decided about a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Retry {
    #[default]
    Undecided,
    After(Duration),
    Never,
}

/// State is kept by uid, so that a re-created object inherits nothing. Passes exclude each other by key, so that
/// its first pass still waits for its predecessor's last.
pub(crate) struct Queue {
    settings: Settings,
    entries: HashMap<Uid, Entry>,
    current: HashMap<Key, Uid>,
    /// Keys with a pass in flight, and the uids to schedule when it ends.
    running: HashMap<Key, Vec<Uid>>,
    asleep: BTreeSet<(Instant, Uid)>,
    due: BTreeMap<(Lane, u64), Uid>,
    tickets: u64,
    fresh_streak: u32,
    jitter: fastrand::Rng,
}

impl Queue {
    pub(crate) fn new(settings: Settings, seed: u64) -> Self {
        Self {
            settings,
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

    /// Takes note of a primary's latest state. A new uid ends the old one.
    pub(crate) fn observe(&mut self, object: &Snapshot) {
        if let Some(entry) = self.entries.get_mut(object.uid()) {
            entry.object = object.clone();
            return;
        }
        self.remove(object.key());
        self.current.insert(object.key().clone(), object.shared_uid().clone());
        self.entries.insert(object.shared_uid().clone(), Entry::new(object.clone()));
    }

    /// Forgets the primary at `key`. A pass in flight keeps the key until it finishes.
    pub(crate) fn remove(&mut self, key: &Key) {
        if let Some(uid) = self.current.remove(key) {
            self.place(&uid, Place::Nowhere);
            self.entries.remove(&uid);
            if let Some(waiting) = self.running.get_mut(key) {
                waiting.retain(|other| *other != uid);
            }
        }
    }

    /// Asks for a pass. With no primary at `key` there is nothing to do: one that appears later gets its own.
    pub(crate) fn trigger(&mut self, key: &Key, trigger: Trigger, lane: Lane, now: Instant) {
        let Some(uid) = self.current.get(key).cloned() else { return };
        if let Some(entry) = self.entries.get_mut(&uid) {
            entry.trigger(trigger, lane, &self.settings, now);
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

    pub(crate) fn can_start(&self) -> bool {
        !self.due.is_empty() && self.running.len() < self.settings.concurrency
    }

    pub(crate) fn start(&mut self, now: Instant) -> Option<Started> {
        if !self.can_start() {
            return None;
        }
        let backlog = self.due.range((Lane::Backlog, 0)..).next().filter(|_| self.fresh_streak + 1 >= BACKLOG_SHARE);
        let (&(lane, _), uid) = backlog.or(self.due.first_key_value())?;
        let uid = uid.clone();
        self.fresh_streak = if lane == Lane::Fresh { (self.fresh_streak + 1).min(BACKLOG_SHARE) } else { 0 };
        self.place(&uid, Place::Nowhere);
        let pass = self.entries.get_mut(&uid)?.start(now);
        self.running.insert(pass.object.key().clone(), vec![uid]);
        Some(pass)
    }

    pub(crate) fn finish(&mut self, pass: Started, ending: Ending, now: Instant) {
        let waiting = self.running.remove(pass.object.key()).unwrap_or_default();
        // An object can leave a watch and come back under its uid; that entry is not the one that this pass began on.
        if let Some(entry) = self.entries.get_mut(pass.object.uid()).filter(|entry| entry.began(&pass)) {
            // Up to a tenth early, so that objects listed together drift apart.
            let interval = self.settings.max_interval - self.settings.max_interval.mul_f64(self.jitter.f64() / 10.0);
            entry.finish(pass, ending, interval, now);
        }
        for uid in waiting {
            self.schedule(&uid, now);
        }
    }

    /// Puts an entry where its state says that it belongs.
    fn schedule(&mut self, uid: &Uid, now: Instant) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if let Some(waiting) = self.running.get_mut(entry.object.key()) {
            if !waiting.contains(uid) {
                waiting.push(uid.clone());
            }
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
        let Some(entry) = self.entries.get_mut(uid) else { return };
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
