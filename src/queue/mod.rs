//! Decides which primary is reconciled next, and when.
//!
//! [`Queue`] is a state machine. It does no I/O, and takes the current time as an argument. Sources
//! tell the queue about primaries and triggers, through the methods in this file. The controller's
//! dispatcher starts and finishes reconciles, through the methods in [`schedule`].

mod action;
mod entry;
mod gate;
mod lanes;
mod reconcile;
mod schedule;
mod shared;
mod slots;
mod stats;
#[cfg(test)]
mod tests;
mod trigger;
mod workers;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use tokio::time::Instant;

use crate::{
    object::{ByKey, Key, SlotSet, Snapshot, Target},
    util::table,
};
pub use action::{Action, Phase};
pub(crate) use entry::{DEFAULT_RETRY, after};
use entry::{Entry, Place};
#[cfg(feature = "admin")]
pub(crate) use entry::{EntryView, Purpose};
use gate::Gate;
pub(crate) use gate::Hold;
pub(crate) use lanes::Lane;
use lanes::Lines;
pub(crate) use reconcile::{Ending, RetryDecision, Started};
pub(crate) use shared::SharedQueue;
pub(crate) use stats::QueueStats;
pub use trigger::{Trigger, Triggers};
pub(crate) use workers::SLOW_FAILURE;
use workers::Workers;

/// [`Queue::retry_now`] leaves a retry alone if it is due within this time anyway.
const NEAR_RETRY: Duration = Duration::from_secs(2);

type Uid = Arc<str>;

/// The settings of a controller that affect its queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueConfig {
    /// How many reconciles may run at once.
    pub(crate) concurrency: usize,
    /// How long a primary must go without a new trigger before it is reconciled. Zero turns the
    /// debounce off.
    pub(crate) debounce: Duration,
    /// The resync period, which is the longest time between two reconciles of one primary.
    pub(crate) max_interval: Duration,
    /// Whether every primary gets a last reconcile after it is deleted or stops being watched.
    pub(crate) all_events: bool,
}

/// The reason why a primary is no longer in the controller's watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    /// The primary was deleted.
    Deleted,
    /// The primary is outside the controller's selector or namespaces, and may still exist.
    Unwatched,
    /// The primary disappeared from a watch with a selector. Such a watch reports a deletion and an
    /// object that stops matching in the same way, so only a get from the server can tell which.
    Unknown,
}

/// How many of the primaries that have left are remembered.
const MAX_DEPARTURES: usize = 64;

/// The work queue of one controller.
///
/// State is kept by uid, so an object that is deleted and created again inherits nothing.
/// Reconciles exclude each other by namespace and name, so the new object's first reconcile still
/// waits for the old object's last reconcile.
pub(crate) struct Queue {
    config: QueueConfig,
    /// The primaries that have left most recently, newest first, for the inspector to explain.
    departures: VecDeque<(Target, Departure)>,
    gate: Gate,
    /// The slots whose primaries the queue takes in.
    slots: SlotSet,
    /// The entries are boxed, because a table has up to twice as many places as entries.
    entries: HashMap<Uid, Box<Entry>>,
    /// The watched primary at each key. Entries that are not listed here have departed, and are
    /// waiting for their last reconcile.
    current: HashSet<ByKey>,
    /// The keys for which a reconcile is running.
    running: HashMap<Key, RunningKey>,
    /// The entries that are waiting for a certain time, earliest first.
    asleep: BTreeSet<(Instant, Uid)>,
    /// The entries that are waiting for the caches of their namespace.
    held: BTreeSet<(Key, Uid)>,
    /// The entries that are ready to start.
    due: Lines,
    workers: Workers,
    /// Whether any reconcile has started yet.
    has_started: bool,
    /// The source of the random amounts by which resync periods are shortened.
    jitter: fastrand::Rng,
}

/// The queue's record of a key for which a reconcile is running.
struct RunningKey {
    /// When the reconcile started.
    since: Instant,
    /// The entries with this key that must be scheduled when the reconcile ends.
    waiting: Vec<Uid>,
}

impl Queue {
    /// Creates an empty queue. `seed` determines the jitter of its resync periods.
    pub(crate) fn new(config: QueueConfig, seed: u64) -> Self {
        Self {
            config,
            departures: VecDeque::new(),
            gate: Gate::default(),
            slots: SlotSet::ALL,
            entries: HashMap::new(),
            current: HashSet::new(),
            running: HashMap::new(),
            asleep: BTreeSet::new(),
            held: BTreeSet::new(),
            due: Lines::default(),
            workers: Workers::new(config.concurrency),
            has_started: false,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// Records the latest state of a primary. If another uid had the same key, that older object is
    /// treated as deleted.
    ///
    /// Returns `true` if the caller must trigger the primary whatever its filter says. That is the
    /// case if the primary is new to the queue, or if its previous state could not be decoded.
    pub(crate) fn observe(&mut self, object: &Snapshot, now: Instant) -> bool {
        let key = object.key();
        if !self.slots.covers(key) {
            return false;
        }
        let uid = object.shared_uid();
        if let Some(ByKey(old)) = self.current.get(key)
            && old.shared_uid() != uid
        {
            let last = old.clone();
            self.depart(&last, Departure::Deleted, now);
        }
        let is_new = self.current.replace(ByKey(object.clone())).is_none();
        let entry = self
            .entries
            .entry(uid.clone())
            .or_insert_with(|| Box::new(Entry::new(object.clone())));
        entry.object = object.clone();
        entry.departed = None;
        is_new || entry.is_undecodable
    }

    /// Returns the uid of the watched primary at `key`.
    fn current_uid(&self, key: &Key) -> Option<&Uid> {
        let ByKey(object) = self.current.get(key)?;
        Some(object.shared_uid())
    }

    /// Records that `object` cannot be decoded, so that any later state of the primary triggers a
    /// reconcile whatever the filter says.
    pub(crate) fn mark_undecodable(&mut self, object: &Snapshot, now: Instant) {
        let Some(entry) = self.entries.get_mut(object.uid()) else {
            return;
        };
        entry.is_undecodable = true;
        // A newer state arrived after the reconcile started and before this call. The filter may
        // have dropped the trigger for that state.
        if entry.object.version() != object.version() {
            self.trigger(object.key(), Trigger::Relisted, Lane::Fresh, now);
        }
    }

    /// Records that the primary whose `last` state is given has left the controller's watches.
    ///
    /// The primary gets a last reconcile in all-events mode, or if it may still exist and has
    /// finalizers. Otherwise it is forgotten at once. Either way, a reconcile that is running keeps
    /// the key to itself until it finishes.
    pub(crate) fn depart(&mut self, last: &Snapshot, departure: Departure, now: Instant) {
        let uid = last.shared_uid();
        if self.current_uid(last.key()) != Some(uid) {
            return;
        }
        self.current.remove(last.key());
        self.departures.truncate(MAX_DEPARTURES - 1);
        self.departures
            .push_front((last.target().clone(), departure));
        let may_hold_finalizers = departure != Departure::Deleted && last.finalizer_count() > 0;
        let needs_last_reconcile = self.config.all_events || may_hold_finalizers;
        if !needs_last_reconcile {
            self.forget(uid);
            return;
        }
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.depart(last, departure, now);
            self.schedule(uid, now);
        }
    }

    /// Resolves a [`Departure::Unknown`] with the server's answer. `live` is the primary if it
    /// still exists, and `last` is the last state that the watch showed.
    pub(crate) fn resolve_departure(&mut self, last: &Snapshot, live: Option<Snapshot>) {
        let Some(entry) = self.entries.get_mut(last.uid()) else {
            return;
        };
        let departed = match &mut entry.departed {
            Some(departed) if departed.reason == Departure::Unknown => departed,
            _ => return,
        };
        match live {
            Some(live) => {
                departed.reason = Departure::Unwatched;
                entry.object = live;
            }
            None if self.config.all_events => {
                departed.reason = Departure::Deleted;
                entry.object = last.clone();
            }
            None => self.forget(last.shared_uid()),
        }
    }

    /// Forgets the departed primaries that have waited longer than `age` for their last reconcile.
    ///
    /// A replica that is not the leader runs no reconciles, so these would pile up without limit.
    pub(crate) fn forget_departed(&mut self, age: Duration, now: Instant) {
        let is_expired = |entry: &Entry| {
            let departed = entry.departed;
            departed.is_some_and(|departed| now - departed.at > age)
        };
        let expired: Vec<Uid> = self
            .entries
            .iter()
            .filter(|(_, entry)| is_expired(entry))
            .map(|(uid, _)| uid.clone())
            .collect();
        for uid in &expired {
            self.forget(uid);
        }
    }

    /// Removes the entry of a departed primary, along with the state that layers kept for it.
    fn forget(&mut self, uid: &Uid) {
        self.move_to(uid, Place::Nowhere);
        if let Some(entry) = self.entries.remove(uid)
            && let Some(running) = self.running.get_mut(entry.object.key())
        {
            running.waiting.retain(|other| other != uid);
        }
        table::trim(&mut self.entries);
        self.current.shrink_to(table::room_for(self.current.len()));
    }

    /// Returns the latest state of every primary that is still watched.
    pub(crate) fn primaries(&self) -> impl Iterator<Item = &Snapshot> {
        self.entries
            .values()
            .filter(|entry| entry.departed.is_none())
            .map(|entry| &entry.object)
    }

    /// Makes primaries wait, until [`Queue::release`] is called with an equal `hold`.
    pub(crate) fn hold(&mut self, hold: &Hold) {
        self.gate.add(hold);
    }

    /// Ends one [`Queue::hold`], and schedules the primaries that waited for nothing else.
    pub(crate) fn release(&mut self, hold: &Hold, now: Instant) {
        self.gate.remove(hold);
        let Hold::Namespace(namespace) = hold else {
            return;
        };
        // Keys sort by namespace first, so the primaries of one namespace are adjacent.
        let first = Key::new(Some(namespace), "");
        if self.gate.blocks_namespace_of(&first) {
            return;
        }
        let released: Vec<Uid> = self
            .held
            .range((first, Uid::default())..)
            .take_while(|(key, _)| key.namespace() == Some(namespace))
            .map(|(_, uid)| uid.clone())
            .collect();
        for uid in &released {
            self.schedule(uid, now);
        }
    }

    /// Returns `true` if any reconcile has started. Until then, every primary has a trigger.
    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    /// Requests a reconcile of the primary at `key`.
    ///
    /// If there is no such primary, the trigger is dropped. That loses nothing, because a primary
    /// that appears later is reconciled when it appears.
    pub(crate) fn trigger(&mut self, key: &Key, trigger: Trigger, lane: Lane, now: Instant) {
        let Some(uid) = self.current_uid(key).cloned() else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(&uid) {
            entry.trigger(trigger, lane, &self.config, now);
            self.schedule(&uid, now);
        }
    }

    /// Requests a reconcile of every primary, in order of key and with low priority.
    pub(crate) fn trigger_all(&mut self, trigger: &Trigger, now: Instant) {
        let mut keys: Vec<Key> = self.current.iter().map(|it| it.0.key().clone()).collect();
        keys.sort_unstable();
        for key in keys {
            self.trigger(&key, trigger.clone(), Lane::Backlog, now);
        }
    }

    /// Requests a reconcile, with low priority, of each failed primary whose retry is not due soon.
    pub(crate) fn retry_now(&mut self, now: Instant) {
        let keys: BTreeSet<Key> = self
            .entries
            .values()
            .filter(|entry| entry.retries_after(now + NEAR_RETRY))
            .map(|entry| entry.object.key().clone())
            .collect();
        for key in keys {
            self.trigger(&key, Trigger::Relisted, Lane::Backlog, now);
        }
    }

    /// Makes every timer that is due within `horizon` due now. Returns `false` if there is none.
    #[cfg(feature = "testkit")]
    pub(crate) fn hasten_timers(&mut self, horizon: Duration, now: Instant) -> bool {
        let mut hastened = Vec::new();
        for (uid, entry) in &mut self.entries {
            if entry.hasten_timer(horizon, now) {
                hastened.push(uid.clone());
            }
        }
        for uid in &hastened {
            self.schedule(uid, now);
        }
        !hastened.is_empty()
    }

    /// Returns the triggers that have arrived for `uid` since its last reconcile started.
    pub(crate) fn pending(&self, uid: &str) -> &[Trigger] {
        self.entries.get(uid).map_or(&[], |entry| &entry.triggers)
    }
}
