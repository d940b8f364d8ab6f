//! The contents of one watch's cache, and how events and lists change them. No I/O happens here.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Query,
    index::{BY_OWNER, Index, Postings},
    objects::Objects,
    pending::{KnownHistory, PendingEvents, Waker},
    slots::WatchedSlots,
};
use crate::object::{Key, SlotSet, Snapshot, Version};

/// A change to one object. `old` is `None` for a creation, and `new` is `None` for a deletion.
pub(crate) struct Change {
    pub(crate) old: Option<Snapshot>,
    pub(crate) new: Option<Snapshot>,
}

/// The result of replacing a store's contents with a list.
pub(super) struct Replaced {
    /// The differences between the list and what the cache or a pending response had shown.
    pub(super) changes: Vec<Change>,
    /// Callbacks for the primaries that were waiting for events which the list may have skipped.
    pub(super) wakers: Vec<Waker>,
    /// Whether `changes` and `wakers` may miss a primary that needs a reconcile.
    pub(super) is_incomplete: bool,
    /// Whether the list is older than what was seen before it, or the kind is not installed.
    pub(super) ran_backwards: bool,
}

/// The cached objects of one watch, with their indexes.
pub(super) struct Store {
    objects: Objects,
    /// The indexes other than [`BY_OWNER`], which `objects` has built in.
    indexes: Vec<Postings>,
    /// The watch's last resourceVersion. The store reflects every change up to that version.
    pub(super) position: Version,
    /// How many lists the store has taken in.
    pub(super) lists: u64,
    /// How many of the lists made earlier resourceVersions meaningless, because etcd had been
    /// restored or the kind was not installed.
    pub(super) epoch: u64,
    pending: PendingEvents,
    pub(super) slots: WatchedSlots,
}

impl Store {
    pub(super) fn new(slots: SlotSet) -> Self {
        Self {
            objects: Objects::default(),
            indexes: Vec::new(),
            position: Version::default(),
            lists: 0,
            epoch: 0,
            pending: PendingEvents::new(),
            slots: WatchedSlots::new(slots),
        }
    }

    /// Changes one controller's indexes from `old` to `new`.
    ///
    /// Controllers that share a watch and an index each add their own copy of the index. Only one
    /// copy is removed here, so the other controllers keep theirs.
    pub(super) fn reindex(&mut self, old: &[Index], new: &[Index]) {
        for index in old.iter().filter(|index| !new.contains(index)) {
            let is_copy = |postings: &Postings| postings.index == *index;
            if let Some(place) = self.indexes.iter().position(is_copy) {
                self.indexes.remove(place);
            }
        }
        for index in new.iter().filter(|index| !old.contains(index)) {
            let mut postings = Postings::new(index.clone());
            for object in self.objects.iter() {
                postings.set(object.key(), Some(object));
            }
            self.indexes.push(postings);
        }
    }

    /// Returns the number of cached objects.
    pub(super) fn size(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Snapshot> {
        self.objects.get(key)
    }

    /// Returns the objects in `namespace` that match `query`. With no namespace, a query by name
    /// looks for a cluster-scoped object, and the other queries search every namespace.
    pub(super) fn find(&self, namespace: Option<&str>, query: &Query) -> Vec<Snapshot> {
        let is_in_namespace = |key: &Key| namespace.is_none() || key.namespace() == namespace;
        match query {
            Query::Name(name) => Vec::from_iter(self.get(&Key::new(namespace, name)).cloned()),
            // Keys sort by namespace first, so the objects of one namespace are adjacent.
            Query::All => self
                .objects
                .starting_at(&Key::new(namespace, ""))
                .take_while(|object| is_in_namespace(object.key()))
                .cloned()
                .collect(),
            Query::Index(index, uid) if *index == *BY_OWNER => self
                .objects
                .owned_by(uid)
                .filter(|object| is_in_namespace(object.key()))
                .cloned()
                .collect(),
            Query::Index(index, value) => {
                let is_wanted = |postings: &&Postings| postings.index == *index;
                let Some(postings) = self.indexes.iter().find(is_wanted) else {
                    return Vec::new();
                };
                postings
                    .get(value)
                    .filter(|key| is_in_namespace(key))
                    .filter_map(|key| self.get(key).cloned())
                    .collect()
            }
        }
    }

    /// Stores `new` at `key`, or removes the object at `key` if `new` is `None`.
    pub(super) fn set(&mut self, key: &Key, new: Option<Snapshot>) -> Change {
        for postings in &mut self.indexes {
            postings.set(key, new.as_ref());
        }
        let old = match &new {
            Some(new) => self.objects.insert(new),
            None => self.objects.remove(key),
        };
        if let Some(old) = &old
            && new.as_ref().is_none_or(|new| new.uid() != old.uid())
        {
            self.pending.deletion_delivered(old);
        }
        Change { old, new }
    }

    /// Sets the watch's last resourceVersion, after an event or a bookmark.
    pub(super) fn reach(&mut self, version: Version) {
        self.pending.delivered_up_to(&version);
        self.position = version;
    }

    /// Remembers that a response showed `object`, unless the watch has already reached its
    /// resourceVersion. If a list arrives before the event, [`Store::replace`] returns `waker`.
    pub(super) fn await_event(&mut self, object: &Snapshot, waker: Waker) {
        if *object.version() <= self.position {
            return;
        }
        self.pending.expect_event(object.clone(), waker);
    }

    /// Returns the latest state at `key` that an event or a response has shown.
    pub(super) fn last_seen(&self, key: &Key) -> Option<&Snapshot> {
        self.pending.latest(key).or_else(|| self.get(key))
    }

    /// Remembers that a response showed the object with `uid` deleted, until the watch agrees.
    pub(super) fn await_deletion(&mut self, key: &Key, uid: &Arc<str>) {
        self.pending
            .expect_deletion(key, uid, self.objects.get(key));
    }

    /// Returns the facts that a list requested from now on must agree with.
    pub(super) fn history(&self) -> KnownHistory {
        self.pending.history(&self.position)
    }

    /// Replaces the contents with a complete list in one step, so that no reader sees half a list.
    ///
    /// `version` is the list's resourceVersion, or `None` if the kind is not installed. `history`
    /// must have been taken before the list was requested.
    pub(super) fn replace(
        &mut self,
        listed: BTreeMap<Key, Snapshot>,
        version: Option<Version>,
        history: &KnownHistory,
    ) -> Replaced {
        let mut changes = Vec::new();
        let missing: Vec<Key> = self
            .objects
            .iter()
            .map(Snapshot::key)
            .filter(|key| !listed.contains_key(key))
            .cloned()
            .collect();
        for key in &missing {
            changes.push(self.set(key, None));
        }

        let mut ran_backwards = version
            .as_ref()
            .is_none_or(|version| *version < history.newest);
        for (key, object) in listed {
            let cached = self.get(&key);
            let was_deleted = history.deleted.get(&key) == Some(object.shared_uid());
            let is_older = cached.is_some_and(|cached| object.version() < cached.version());
            ran_backwards |= was_deleted || is_older;
            if !cached.is_some_and(|cached| cached.is_same_as(&object)) {
                changes.push(self.set(&key, Some(object)));
            }
        }

        let version = version.unwrap_or_default();
        let listed = |key: &Key| self.objects.get(key);
        let settled = self.pending.settle(listed, &version, ran_backwards);
        for missed in settled.missed {
            let new = self.get(missed.key()).cloned();
            changes.push(Change {
                old: Some(missed),
                new,
            });
        }

        if ran_backwards {
            self.epoch += 1;
        }
        self.lists += 1;
        self.position = version;
        // The position is empty, and so has no order, if the kind is merely not installed.
        let was_restored = ran_backwards && self.position.is_ordered();
        Replaced {
            changes,
            wakers: settled.wakers,
            is_incomplete: settled.overflowed || was_restored,
            ran_backwards,
        }
    }
}
