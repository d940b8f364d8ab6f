//! A watch keeps a cache of one scope, and tells its subscribers what changes.

mod backoff;
mod index;
mod parse_cache;
mod pending;
mod query;
mod reflect;
mod registry;
mod scope;
mod store;

use std::{
    collections::BTreeMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};

use crate::{
    error::{Error, ErrorKind},
    object::{Key, Snapshot, Target, Version},
};
pub(crate) use index::{BY_OWNER, Index, guarded};
use parse_cache::ParseCache;
use pending::KnownHistory;
pub(crate) use pending::Waker;
pub use query::Answer;
pub(crate) use query::Query;
pub(crate) use registry::{Registry, Running};
pub(crate) use scope::{Recheck, Scope};
pub(crate) use store::Change;
use store::Store;

/// Hears of each change once the cache shows it. Calls come one at a time, in order.
pub(crate) trait Subscriber: Send + Sync {
    /// All that the cache holds: after the first list, or on joining a watch that has had it.
    fn listed(&self, objects: &[Snapshot]);
    /// `event` is the state that the event carried, which for a deletion is the last. A relist has none.
    fn changed(&self, change: &Change, event: Option<&Snapshot>);
    /// The watch cannot say what has changed.
    fn doubt_everything(&self);
    /// The watch works again, so what failed meanwhile may too.
    fn recovered(&self);
    fn status_changed(&self);
}

/// How a watch stands with the server.
#[derive(Clone, Debug, Default)]
pub(crate) struct WatchStatus {
    /// Whether the first list is in.
    pub(crate) synced: bool,
    /// Whether the kind is optional and not installed.
    pub(crate) absent: bool,
    /// Why the last attempt failed, until one succeeds.
    pub(crate) failure: Option<Arc<Error>>,
    /// Whether the server has been out of reach since the last list. It may come back restored, so that the cache
    /// is not just late but wrong.
    pub(crate) lost: bool,
    stopped: bool,
    /// How many times the cache has been asked to catch up, and how many of those its last list answers.
    wanted: u64,
    answered: u64,
}

impl WatchStatus {
    pub(crate) fn is_up_to_date(&self) -> bool {
        self.synced && !self.lost && self.answered == self.wanted
    }
}

/// A handle on one watch, for layers that must know how far the cache has got. Cheap to clone.
///
/// Two handles are equal if they are handles on the same watch.
#[derive(Clone)]
pub struct Watch(Arc<Inner>);

struct Inner {
    scope: Scope,
    store: RwLock<Store>,
    /// Held while a change is stored and told, so that one who joins hears of it exactly once.
    subscribers: Mutex<Vec<Arc<dyn Subscriber>>>,
    status: watch::Sender<WatchStatus>,
    /// When the server last sent anything for it, or else when it started.
    heard: Mutex<Instant>,
    parse_cache: Mutex<ParseCache>,
}

impl Watch {
    fn new(scope: Scope) -> Self {
        let (store, subscribers, status) = (
            RwLock::new(Store::new()),
            Mutex::default(),
            watch::Sender::default(),
        );
        Self(Arc::new(Inner {
            scope,
            store,
            subscribers,
            status,
            heard: Mutex::new(Instant::now()),
            parse_cache: Mutex::default(),
        }))
    }

    /// The version up to which the cache shows every change. Events, bookmarks and lists move it.
    pub fn position(&self) -> Version {
        self.0.store.read().position.clone()
    }

    /// A number that changes when versions from before stop meaning anything: etcd was restored, the kind was
    /// removed, or the watch has stopped.
    pub fn epoch(&self) -> u64 {
        self.0.store.read().epoch + u64::from(self.0.status.borrow().stopped)
    }

    /// The cached object at `key`, with no layer in between.
    pub fn get(&self, key: &Key) -> Option<Snapshot> {
        self.0.store.read().get(key).cloned()
    }

    /// `object` as this cache would hold it, or `None` if it is outside the watch's namespace, selectors or shard.
    pub fn as_cached(&self, object: &Snapshot) -> Option<Snapshot> {
        self.scope()
            .selects(object)
            .then(|| self.scope().reduce(object.clone()))
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub(crate) fn status(&self) -> WatchStatus {
        self.0.status.borrow().clone()
    }

    pub(crate) fn silence(&self) -> Duration {
        self.0.heard.lock().elapsed()
    }

    fn hear(&self) {
        *self.0.heard.lock() = Instant::now();
    }

    pub(crate) fn size(&self) -> usize {
        self.0.store.read().size()
    }

    /// Waits for the cache to be whole. One that is not must not answer: "not cached" would pass for "not there".
    pub(crate) async fn until_up_to_date(&self) -> Result<(), Error> {
        let is_usable = |status: &WatchStatus| status.is_up_to_date() && !status.stopped;
        if is_usable(&self.0.status.borrow()) {
            return Ok(());
        }
        let mut status = self.0.status.subscribe();
        let settled = status.wait_for(|status| {
            status.is_up_to_date() || status.failure.is_some() || status.stopped
        });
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

    /// Adds `subscriber` if it is new, and tells it what the cache holds.
    pub(crate) fn join(&self, subscriber: Arc<dyn Subscriber>) {
        let mut subscribers = self.0.subscribers.lock();
        if self.lists() > 0 {
            subscriber.listed(&self.find(None, &Query::All).objects);
        }
        if !subscribers
            .iter()
            .any(|other| Arc::ptr_eq(other, &subscriber))
        {
            subscribers.push(subscriber);
        }
    }

    pub(crate) fn leave(&self, subscriber: &dyn Subscriber) {
        self.0
            .subscribers
            .lock()
            .retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), subscriber));
    }

    /// Replaces the indexes `old` by `new`.
    pub(crate) fn reindex(&self, old: &[Index], new: &[Index]) {
        self.0.store.write().reindex(old, new);
    }

    pub(crate) fn find(&self, namespace: Option<&str>, query: &Query) -> Answer {
        let store = self.0.store.read();
        Answer {
            objects: store.find(namespace, query),
            position: store.position.clone(),
        }
    }

    /// How many lists the cache has taken in. A restore of etcd can go unnoticed between two, so that a version from
    /// before a list may stand for another state after it.
    pub fn lists(&self) -> u64 {
        self.0.store.read().lists
    }

    /// Wakes `witness` if a list gets between a response and its event. `lists` is the count from before the request.
    pub(crate) fn await_event(&self, object: &Snapshot, lists: u64, witness: &Waker) {
        if !self.scope().selects(object) {
            return;
        }
        let mut store = self.0.store.write();
        store.await_event(object, witness.clone());
        let overlapped = store.lists != lists;
        drop(store);
        if overlapped {
            witness();
        }
    }

    /// The latest state at `key` that an event or a response has shown.
    pub(crate) fn last_seen(&self, key: &Key) -> Option<Snapshot> {
        self.0.store.read().last_seen(key).cloned()
    }

    /// Takes note that a response has shown `target` gone, so that a later list that has it gives a restore away.
    pub(crate) fn await_deletion(&self, target: &Target) {
        target
            .uid
            .iter()
            .for_each(|uid| self.0.store.write().await_deletion(&target.key, uid));
    }

    fn update_status(&self, update: impl FnOnce(&mut WatchStatus)) {
        self.0.status.send_modify(update);
        self.0
            .subscribers
            .lock()
            .iter()
            .for_each(|subscriber| subscriber.status_changed());
    }

    fn take_event(&self, object: Snapshot, deleted: bool) {
        if !self.scope().is_in_shard(&object) {
            return self.0.store.write().reach(object.version().clone());
        }
        let object = self.scope().reduce(object);
        let subscribers = self.0.subscribers.lock();
        let mut store = self.0.store.write();
        let change = store.set(object.key(), (!deleted).then(|| object.clone()));
        store.reach(object.version().clone());
        drop(store);
        subscribers
            .iter()
            .for_each(|subscriber| subscriber.changed(&change, Some(&object)));
    }

    /// With no `version`, the kind is not installed.
    fn take_list(
        &self,
        listed: BTreeMap<Key, Snapshot>,
        version: Option<Version>,
        past: &KnownHistory,
    ) {
        let subscribers = self.0.subscribers.lock();
        let (is_first, absent) = (self.lists() == 0, version.is_none());
        let replaced = self.0.store.write().replace(listed, version, past);
        if replaced.ran_backwards && !absent {
            tracing::warn!(watch = %self.scope(), "versions have run backwards, as after a restore of etcd; all is checked again");
        }
        let mut came_or_went = false;
        self.0.status.send_modify(|status| {
            came_or_went = std::mem::replace(&mut status.absent, absent) != absent
        });
        for subscriber in subscribers.iter() {
            if is_first {
                subscriber.listed(&self.find(None, &Query::All).objects);
                continue;
            }
            replaced
                .changes
                .iter()
                .for_each(|change| subscriber.changed(change, None));
            if replaced.is_incomplete || came_or_went {
                subscriber.doubt_everything();
            }
        }
        replaced.wakers.iter().for_each(|wake| wake());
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
