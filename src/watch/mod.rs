//! A watch keeps a cache of one kind, in one namespace or in all, and tells its subscribers what changes.

mod index;
mod reflect;
mod store;

use std::{
    collections::BTreeMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use parking_lot::RwLock;
use tokio::sync::watch;

use crate::{
    Error, Key, Kind, Snapshot, Version,
    read::{Found, Query},
};
pub(crate) use index::{BY_OWNER, Index};
use store::Store;
pub(crate) use store::{Change, Waker};

/// What a watch covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) kind: Kind,
    /// `None` covers every namespace.
    pub(crate) namespace: Option<String>,
}

/// How a watch learned of a change.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    FirstList,
    Relist,
    /// An event, with the state that it carried: for a deletion, the object's last.
    Event(&'a Snapshot),
}

/// Hears of each change once the cache shows it.
pub(crate) trait Subscriber: Send + Sync {
    fn changed(&self, change: &Change, origin: Origin<'_>);
    /// The watch cannot say what has changed.
    fn doubt_everything(&self);
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Contact {
    pub(crate) synced: bool,
    /// Why the last attempt failed, until one succeeds.
    pub(crate) failure: Option<Arc<Error>>,
}

/// A handle on one running watch, for layers that must know how far the cache has got. Cheap to clone.
///
/// Two handles are equal if they are handles on the same watch.
#[derive(Clone)]
pub struct Watch(Arc<Inner>);

struct Inner {
    scope: Scope,
    store: RwLock<Store>,
    subscribers: RwLock<Vec<Arc<dyn Subscriber>>>,
    contact: watch::Sender<Contact>,
}

impl Watch {
    pub(crate) fn new(scope: Scope) -> Self {
        let (store, subscribers, contact) = (RwLock::new(Store::new()), RwLock::default(), watch::Sender::default());
        Self(Arc::new(Inner { scope, store, subscribers, contact }))
    }

    /// The version up to which the cache shows every change. Events, bookmarks and lists move it.
    pub fn position(&self) -> Version {
        self.0.store.read().position.clone()
    }

    /// How often versions have run backwards, as they do when etcd is restored. Versions from different epochs
    /// do not compare.
    pub fn epoch(&self) -> u64 {
        self.0.store.read().epoch
    }

    /// The cached object at `key`, with no layer in between.
    pub fn get(&self, key: &Key) -> Option<Snapshot> {
        self.0.store.read().get(key).cloned()
    }

    /// Whether `object`, which is of the right kind, belongs in this cache.
    pub fn selects(&self, object: &Snapshot) -> bool {
        self.scope().namespace.as_deref().is_none_or(|namespace| object.key().namespace() == Some(namespace))
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub(crate) fn contact(&self) -> watch::Receiver<Contact> {
        self.0.contact.subscribe()
    }

    pub(crate) fn subscribe(&self, subscriber: Arc<dyn Subscriber>) {
        self.0.subscribers.write().push(subscriber);
    }

    pub(crate) fn add_index(&self, index: Index) {
        self.0.store.write().add_index(index);
    }

    pub(crate) fn find(&self, namespace: Option<&str>, query: &Query) -> Found {
        let store = self.0.store.read();
        Found { objects: store.find(namespace, query), position: store.position.clone() }
    }

    /// How many lists the cache has taken in.
    pub(crate) fn lists(&self) -> u64 {
        self.0.store.read().lists
    }

    /// Wakes `witness` if a list gets between a response and its event. `lists` is the count from before the request.
    pub(crate) fn await_event(&self, object: &Snapshot, lists: u64, witness: &Waker) {
        let mut store = self.0.store.write();
        store.await_event(object, witness.clone());
        let overlapped = store.lists != lists;
        drop(store);
        if overlapped {
            witness();
        }
    }

    fn take_event(&self, object: &Snapshot, deleted: bool) {
        let mut store = self.0.store.write();
        let change = store.set(object.key(), (!deleted).then(|| object.clone()));
        store.reach(object.version().clone());
        drop(store);
        for subscriber in self.0.subscribers.read().iter() {
            subscriber.changed(&change, Origin::Event(object));
        }
    }

    fn take_list(&self, listed: BTreeMap<Key, Snapshot>, version: Version) {
        let origin = if self.lists() == 0 { Origin::FirstList } else { Origin::Relist };
        let replaced = self.0.store.write().replace(listed, version);
        for subscriber in self.0.subscribers.read().iter() {
            for change in &replaced.changes {
                subscriber.changed(change, origin);
            }
            if replaced.in_doubt {
                subscriber.doubt_everything();
            }
        }
        for wake in replaced.witnesses {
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
        f.debug_tuple("Watch").field(self.scope()).finish()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} in namespace {namespace}", self.kind),
            None => write!(f, "{}", self.kind),
        }
    }
}
