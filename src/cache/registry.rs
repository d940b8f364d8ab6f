//! Starts watches, shares them between controllers, and stops them when they are no longer used.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Scope, Watch};
use crate::object::{Cluster, Kind, SlotSet};

/// How many watches of one kind may be listing at once. The limit is for each kind, so that a kind
/// whose lists hang, as when its conversion webhook is down, does not hold back the others.
const LISTS_PER_KIND: usize = 8;

/// The watches of one run of an operator. Each watch runs for as long as some controller uses it.
pub(crate) struct Registry {
    /// The cluster to watch for kinds that do not name another cluster.
    cluster: Cluster,
    /// Whether watches log their own failures. See [`Registry::report_failures`].
    logs_failures: Arc<AtomicBool>,
    /// This is cancelled once watches may list. See [`Registry::begin_lists`].
    lists_begun: CancellationToken,
    list_turns: Mutex<HashMap<Kind, Weak<Semaphore>>>,
    running: Mutex<HashMap<Scope, Weak<Running>>>,
    /// The slots that each watch with a division keeps.
    slots: Mutex<SlotSet>,
}

/// What a watch's task shares with the registry and with the other watches.
pub(super) struct Shared {
    /// The cluster that has the watched kind.
    pub(super) cluster: Cluster,
    /// This is `false` during the operator's start-up, which reports failures itself.
    pub(super) logs_failures: Arc<AtomicBool>,
    pub(super) lists_begun: CancellationToken,
    /// A watch holds one of these permits while it lists.
    pub(super) list_turns: Arc<Semaphore>,
}

/// A watch and the task that keeps its cache current. Dropping this value stops the watch.
pub(crate) struct Running {
    pub(crate) watch: Watch,
    _task: AbortOnDropHandle<()>,
}

impl Registry {
    /// Creates a registry whose watches make no request until [`Registry::begin_lists`].
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            logs_failures: Arc::default(),
            lists_begun: CancellationToken::new(),
            list_turns: Mutex::default(),
            running: Mutex::default(),
            slots: Mutex::new(SlotSet::ALL),
        }
    }

    /// Returns the operator's own cluster.
    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Returns the running watch for `scope`, and starts one if there is none.
    pub(crate) fn acquire(&self, scope: &Scope) -> Arc<Running> {
        let mut all = self.running.lock();
        if let Some(running) = all.get(scope).and_then(Weak::upgrade) {
            return running;
        }
        let watch = Watch::new(scope.clone(), *self.slots.lock());
        let shared = Shared {
            cluster: scope.kind.cluster().unwrap_or(&self.cluster).clone(),
            logs_failures: self.logs_failures.clone(),
            lists_begun: self.lists_begun.clone(),
            list_turns: self.list_turns_of(&scope.kind),
        };
        let task = AbortOnDropHandle::new(tokio::spawn(watch.clone().reflect(shared)));
        let running = Arc::new(Running { watch, _task: task });
        insert_weak(&mut all, scope.clone(), &running);
        running
    }

    fn list_turns_of(&self, kind: &Kind) -> Arc<Semaphore> {
        let mut all = self.list_turns.lock();
        if let Some(turns) = all.get(kind).and_then(Weak::upgrade) {
            return turns;
        }
        let turns = Arc::new(Semaphore::new(LISTS_PER_KIND));
        insert_weak(&mut all, kind.clone(), &turns);
        turns
    }

    /// Lets the watches list.
    ///
    /// An operator with leader election first reads the Lease. If the Lease then stays free until
    /// this replica takes it, the first lists already show all that earlier leaders wrote.
    pub(crate) fn begin_lists(&self) {
        self.lists_begun.cancel();
    }

    /// Makes every watch log its own failures from now on.
    ///
    /// Until this is called, the operator's start-up decides whether a failure is a warning or is
    /// fatal. The watches stay quiet meanwhile, so that the user gets only one message.
    pub(crate) fn report_failures(&self) {
        self.logs_failures.store(true, Ordering::Relaxed);
    }

    /// Makes the caches show every write that was made before `time`.
    ///
    /// Each watch that began to list by then lists again, and its cache does not count as up to
    /// date until that list has arrived.
    pub(crate) fn catch_up_with(&self, time: Instant) {
        for watch in self.watches() {
            if watch.status().first_listed_at.is_some_and(|at| at <= time) {
                watch.update_status(|status| status.catch_ups_requested += 1);
            }
        }
    }

    /// Makes the watches that have a division keep only the objects in `slots`. The objects of new
    /// slots arrive after [`Registry::catch_up_with`].
    pub(crate) fn set_slots(&self, slots: SlotSet) {
        // A watch that starts meanwhile either reads the new value, or is found below.
        *self.slots.lock() = slots;
        for watch in self.watches() {
            watch.set_slots(slots);
        }
    }

    /// Returns the watches that are running.
    pub(crate) fn watches(&self) -> Vec<Watch> {
        let all = self.running.lock();
        let running = all.values().filter_map(Weak::upgrade);
        running.map(|running| running.watch.clone()).collect()
    }
}

/// Inserts a weak reference to `value`, and from time to time drops the references that are dead.
pub(super) fn insert_weak<K: Hash + Eq, V>(map: &mut HashMap<K, Weak<V>>, key: K, value: &Arc<V>) {
    // Sweeping only when the map is full, and then making room for as many again, keeps the time of
    // many insertions linear.
    if map.len() == map.capacity() {
        map.retain(|_, value| value.strong_count() > 0);
        map.reserve(map.len());
    }
    map.insert(key, Arc::downgrade(value));
}

impl Drop for Running {
    fn drop(&mut self) {
        // Handles on the watch can outlive its task, and must not wait for a list that never comes.
        let status = &self.watch.0.status;
        status.send_modify(|status| status.stopped = true);
    }
}
