//! Mirrors objects from the API server by list and watch, and tells subscribers what changes.
//!
//! A [`Watch`] covers one [`Scope`]: a kind, a namespace and selectors. The [`Registry`] starts one
//! task for each scope that is in use. That task runs the loop in [`reflect`], which writes each
//! event and list to the watch's [`Store`] and then calls its [`Subscriber`]s.

mod backoff;
mod bodies;
mod churn;
mod division;
mod guard;
mod index;
mod objects;
mod parse_cache;
mod pending;
mod query;
mod reflect;
mod registry;
mod scope;
mod slots;
mod status;
mod store;

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};

use crate::{
    error::{Error, ErrorKind},
    object::{Key, SlotSet, Snapshot, Target, Version},
};
use bodies::BodyCells;
pub(crate) use bodies::{Body, BodyCell};
use churn::Churn;
pub(crate) use division::{ANY_SLOT, Division, SLOT_LABEL};
pub(crate) use guard::guarded;
pub(crate) use index::{BY_OWNER, Index};
use parse_cache::ParseCache;
use pending::KnownHistory;
pub(crate) use pending::Waker;
pub use query::Answer;
pub(crate) use query::Query;
pub(crate) use registry::{Registry, Running};
pub(crate) use scope::{Recheck, Scope};
use slots::Listing;
pub(crate) use status::WatchStatus;
pub(crate) use store::Change;
use store::Store;

/// A receiver of a watch's changes. Each method is called after the cache shows the change, and
/// calls come one at a time, in order.
///
/// The watch holds its lock on the list of subscribers during each call, so a method must not join
/// or leave the watch.
pub(crate) trait Subscriber: Send + Sync {
    /// Receives every cached object, after the first list or on joining a watch that has listed.
    fn listed(&self, objects: &[Snapshot]);

    /// Receives the objects of the slots that a list has added to a watch with a [`Division`].
    fn gained(&self, _objects: &[Snapshot]) {}

    /// Receives a change to one object. `event` is the state in the watch event, which for a
    /// deletion is the object's last state. `event` is `None` if a relist found the change.
    fn changed(&self, change: &Change, event: Option<&Snapshot>);

    /// Called when any object may have changed without a call to [`changed`](Self::changed), for
    /// example after a restore of etcd, or when an optional kind is installed or removed.
    fn changes_unknown(&self);

    /// Called when the watch works again after a failure. Reconciles that failed during the same
    /// outage may now succeed.
    fn recovered(&self);

    /// Called when the [`WatchStatus`] of `watch` may have changed.
    fn status_changed(&self, watch: &Watch);
}

/// A handle on one watch and its cache, for layers that must know how current the cache is.
///
/// Handles are cheap to clone. Two handles are equal if they refer to the same watch.
#[doc(alias = "informer", alias = "reflector")]
#[derive(Clone)]
pub struct Watch(Arc<Inner>);

/// The state that the handles on one watch share.
struct Inner {
    scope: Scope,
    store: RwLock<Store>,
    /// This lock is held while a change is both stored and announced. A subscriber that joins at
    /// that moment therefore sees the change exactly once: in the cache, or as an announcement.
    subscribers: Mutex<Vec<Arc<dyn Subscriber>>>,
    status: watch::Sender<WatchStatus>,
    /// When the server last sent anything for this watch, or else when the watch was created.
    last_contact: Mutex<Instant>,
    parse_cache: Mutex<ParseCache>,
    churn: Mutex<Churn>,
    bodies: Mutex<BodyCells>,
}

impl Watch {
    fn new(scope: Scope, slots: SlotSet) -> Self {
        Self(Arc::new(Inner {
            scope,
            store: RwLock::new(Store::new(slots)),
            subscribers: Mutex::default(),
            status: watch::Sender::default(),
            last_contact: Mutex::new(Instant::now()),
            parse_cache: Mutex::default(),
            churn: Mutex::default(),
            bodies: Mutex::default(),
        }))
    }

    /// Returns the watch's last `resourceVersion`. The cache shows every change up to that version.
    ///
    /// Events, bookmarks and lists all update it.
    #[doc(alias = "resourceVersion")]
    pub fn position(&self) -> Version {
        self.0.store.read().position.clone()
    }

    /// Returns a number that changes whenever earlier `resourceVersion`s lose their meaning.
    ///
    /// That happens when the watch detects a restore of etcd, when the kind is removed from the
    /// cluster, and when the watch stops. Do not compare `resourceVersion`s from different epochs.
    pub fn epoch(&self) -> u64 {
        let store = self.0.store.read();
        if self.0.status.borrow().stopped {
            store.epoch + 1
        } else {
            store.epoch
        }
    }

    /// Returns the cached object at `key`. This read bypasses the layers, so it may not show a
    /// recent write.
    pub fn get(&self, key: &Key) -> Option<Snapshot> {
        self.0.store.read().get(key).cloned()
    }

    /// Returns `object` in the form in which this cache would hold it, for example after the
    /// source's transform.
    ///
    /// Returns `None` if the object is outside the watch's namespace, selectors, shard or slots.
    pub fn as_cached(&self, object: &Snapshot) -> Option<Snapshot> {
        self.selects(object)
            .then(|| self.scope().reduce(object.clone()))
    }

    /// Returns how many lists the cache has taken in.
    ///
    /// A restore of etcd between two lists can go unnoticed. A `resourceVersion` from before a list
    /// may therefore stand for a different state after that list.
    #[doc(alias = "relist")]
    pub fn lists(&self) -> u64 {
        self.0.store.read().lists
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub(crate) fn status(&self) -> WatchStatus {
        self.0.status.borrow().clone()
    }

    /// Returns the time since the server last sent anything for this watch.
    pub(crate) fn silence(&self) -> Duration {
        self.0.last_contact.lock().elapsed()
    }

    /// Returns `true` if the object with `uid` is being changed several times a second.
    pub(crate) fn is_churning(&self, uid: &str) -> bool {
        self.0.churn.lock().is_churning(uid, Instant::now())
    }

    /// Waits until the subscribers have been told of every change that the cache already shows.
    #[cfg(feature = "testkit")]
    pub(crate) fn finish_announcing(&self) {
        drop(self.0.subscribers.lock());
    }

    /// Returns the number of cached objects.
    pub(crate) fn size(&self) -> usize {
        self.0.store.read().size()
    }

    /// Waits until the cache is synced and up to date.
    ///
    /// Reads must wait for this, or they would take an object that is not cached yet for an object
    /// that does not exist.
    ///
    /// # Errors
    ///
    /// Returns the watch's last failure if the cache is behind and the watch is failing, and
    /// [`ErrorKind::Usage`] if the watch has stopped.
    pub(crate) async fn until_up_to_date(&self) -> Result<(), Error> {
        let is_usable = |status: &WatchStatus| status.is_up_to_date() && !status.stopped;
        if is_usable(&self.0.status.borrow()) {
            return Ok(());
        }
        let mut status = self.0.status.subscribe();
        let settled = status.wait_for(|status| {
            status.is_up_to_date() || status.failure.is_some() || status.stopped
        });
        // Waiting is rare, and boxing it keeps the future of every read small.
        match Box::pin(settled).await.as_deref() {
            Ok(status) if is_usable(status) => Ok(()),
            Ok(WatchStatus {
                failure: Some(failure),
                ..
            }) => Err(failure.duplicate()),
            _ => Err(Error::cannot(
                ErrorKind::Usage,
                "read",
                self.scope(),
                "it is no longer watched",
            )),
        }
    }

    /// Adds `subscriber`, unless it has joined already. If the first list has arrived, the
    /// subscriber is given every cached object.
    pub(crate) fn join(&self, subscriber: Arc<dyn Subscriber>) {
        let mut subscribers = self.0.subscribers.lock();
        if self.lists() > 0 {
            subscriber.listed(&self.find(None, &Query::All).objects);
        }
        let has_joined = subscribers
            .iter()
            .any(|other| Arc::ptr_eq(other, &subscriber));
        if !has_joined {
            subscribers.push(subscriber);
        }
    }

    /// Removes `subscriber`, which receives no more calls once this returns.
    pub(crate) fn leave(&self, subscriber: &dyn Subscriber) {
        self.0
            .subscribers
            .lock()
            .retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), subscriber));
    }

    /// Changes one controller's indexes on this cache from `old` to `new`.
    pub(crate) fn reindex(&self, old: &[Index], new: &[Index]) {
        self.0.store.write().reindex(old, new);
    }

    /// Returns the cached objects in `namespace` that match `query`, together with the
    /// resourceVersion at which they were read.
    pub(crate) fn find(&self, namespace: Option<&str>, query: &Query) -> Answer {
        let store = self.0.store.read();
        Answer {
            objects: store.find(namespace, query),
            position: store.position.clone(),
        }
    }

    /// Records that a response showed `object`, and calls `waker` if a relist comes before the
    /// matching watch event. Such a relist may hide what happened to the object afterwards.
    ///
    /// `lists_before` is the value of [`Watch::lists`] from before the request was sent. If a list
    /// arrived while the request was in flight, `waker` is called at once.
    pub(crate) fn await_event(&self, object: &Snapshot, lists_before: u64, waker: &Waker) {
        if !self.selects(object) {
            return;
        }
        let mut store = self.0.store.write();
        store.await_event(object, waker.clone());
        let has_relisted = store.lists != lists_before;
        drop(store);
        if has_relisted {
            waker();
        }
    }

    /// Returns the latest state at `key` that an event or a response has shown.
    pub(crate) fn last_seen(&self, key: &Key) -> Option<Snapshot> {
        self.0.store.read().last_seen(key).cloned()
    }

    /// Records that a response showed `target` to be deleted. If a later list still holds that uid,
    /// then etcd has been restored.
    pub(crate) fn await_deletion(&self, target: &Target) {
        if let Some(uid) = &target.uid {
            self.0.store.write().await_deletion(&target.key, uid);
        }
    }

    fn record_contact(&self) {
        *self.0.last_contact.lock() = Instant::now();
    }

    /// Changes the status, and then tells the subscribers.
    fn update_status(&self, update: impl FnOnce(&mut WatchStatus)) {
        self.0.status.send_modify(update);
        for subscriber in self.0.subscribers.lock().iter() {
            subscriber.status_changed(self);
        }
    }

    /// Stores the object from a watch event, or removes it if the event says that it was `deleted`,
    /// and then tells the subscribers.
    fn apply_event(&self, object: Snapshot, deleted: bool) {
        if !self.scope().is_in_shard(&object) {
            self.0.store.write().reach(object.version().clone());
            return;
        }
        let subscribers = self.0.subscribers.lock();
        let is_in_slots = self.sort_event(&object, deleted);
        if !is_in_slots && self.get(object.key()).is_none() {
            self.0.store.write().reach(object.version().clone());
            return;
        }
        // A dependent that has passed to a primary in another slot leaves as if it were deleted.
        let deleted = deleted || !is_in_slots;
        let object = self.scope().reduce(object);
        let new = if deleted { None } else { Some(object.clone()) };
        let mut store = self.0.store.write();
        let change = store.set(object.key(), new);
        store.reach(object.version().clone());
        // Subscribers read the store.
        drop(store);
        if change.old.is_some() && !deleted {
            let mut churn = self.0.churn.lock();
            churn.count_change(object.uid(), Instant::now());
        }
        for subscriber in subscribers.iter() {
            subscriber.changed(&change, Some(&object));
        }
    }

    /// Replaces the cache's contents with a complete list, and then tells the subscribers.
    ///
    /// `version` is the list's resourceVersion, or `None` if the kind is not installed. `history`
    /// must have been taken before the list was requested.
    fn apply_list(&self, listing: Listing, version: Option<Version>, history: &KnownHistory) {
        let subscribers = self.0.subscribers.lock();
        let is_first = self.lists() == 0;
        let is_absent = version.is_none();
        let old_slots = self.cached_slots();
        let listed = self.adopt_slots_of(listing);
        let mut replaced = self.0.store.write().replace(listed, version, history);
        let gained = self.take_gained(&mut replaced.changes, old_slots);
        if replaced.ran_backwards && !is_absent {
            tracing::warn!(
                watch = %self.scope(),
                "versions have run backwards, as after a restore of etcd; all is checked again"
            );
        }
        let mut was_installed_or_removed = false;
        self.0.status.send_modify(|status| {
            was_installed_or_removed = status.absent != is_absent;
            status.absent = is_absent;
        });
        for subscriber in subscribers.iter() {
            if is_first {
                subscriber.listed(&self.find(None, &Query::All).objects);
                continue;
            }
            for change in &replaced.changes {
                subscriber.changed(change, None);
            }
            if !gained.is_empty() {
                subscriber.gained(&gained);
            }
            if replaced.is_incomplete || was_installed_or_removed {
                subscriber.changes_unknown();
            }
        }
        for wake in &replaced.wakers {
            wake();
        }
    }
}

impl PartialEq for Watch {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Watch {}

impl Hash for Watch {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Watch({})", self.scope())
    }
}
