use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;

use super::index::{BY_OWNER, Index, Postings};
use crate::{
    cache::Query,
    object::{Key, Snapshot, Version},
    util::table,
};

/// How many versions one watch awaits. Past that, a relist wakes every primary.
const AWAITED_LIMIT: usize = 4096;

/// One object's change. At least one side is there.
pub(crate) struct Change {
    pub(crate) old: Option<Snapshot>,
    pub(crate) new: Option<Snapshot>,
}

/// Asks for a pass over the primary that has seen a version ahead of the watch.
pub(crate) type Waker = Arc<dyn Fn() + Send + Sync>;

/// What a list did to a store.
pub(super) struct Replaced {
    pub(super) changes: Vec<Change>,
    /// Those who await events that the list may have swallowed.
    pub(super) witnesses: Vec<Waker>,
    /// Whether the changes and the witnesses may not cover everyone who needs a pass.
    pub(super) in_doubt: bool,
    pub(super) ran_backwards: bool,
}

/// The cache of one watch. No I/O.
pub(super) struct Store {
    objects: BTreeMap<Key, Snapshot>,
    indexes: Vec<Postings>,
    pub(super) position: Version,
    pub(super) lists: u64,
    pub(super) epoch: u64,
    /// Responses whose events are still to come, roughly in order of version.
    awaited: VecDeque<(Snapshot, Waker)>,
    overflowed: bool,
    /// The uids that responses have shown gone, and that the cache holds or awaits.
    departing: HashMap<Key, Arc<str>>,
}

/// What was known to have happened before a list was asked for. A list that denies any of it shows that etcd was
/// restored, even if the server's versions have caught up since.
pub(super) struct Past {
    newest: Version,
    gone: HashMap<Key, Arc<str>>,
}

impl Store {
    pub(super) fn new() -> Self {
        Self {
            objects: BTreeMap::new(),
            indexes: vec![Postings::new(BY_OWNER.clone())],
            position: Version::default(),
            lists: 0,
            epoch: 0,
            awaited: VecDeque::new(),
            overflowed: false,
            departing: HashMap::default(),
        }
    }

    /// Controllers that share a watch and an index each have their own copy of it, and take that away again.
    pub(super) fn reindex(&mut self, old: &[Index], new: &[Index]) {
        for index in old.iter().filter(|index| !new.contains(index)) {
            if let Some(place) = self
                .indexes
                .iter()
                .position(|postings| postings.index == *index)
            {
                self.indexes.remove(place);
            }
        }
        for index in new.iter().filter(|index| !old.contains(index)) {
            let mut postings = Postings::new(index.clone());
            self.objects
                .iter()
                .for_each(|(key, object)| postings.set(key, Some(object)));
            self.indexes.push(postings);
        }
    }

    pub(super) fn size(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Snapshot> {
        self.objects.get(key)
    }

    pub(super) fn find(&self, namespace: Option<&str>, query: &Query) -> Vec<Snapshot> {
        let within =
            |key: &Key| namespace.is_none_or(|namespace| key.namespace() == Some(namespace));
        match query {
            Query::Name(name) => self
                .get(&Key::new(namespace, name))
                .cloned()
                .into_iter()
                .collect(),
            Query::All => {
                let from = self.objects.range(Key::new(namespace, "")..);
                from.take_while(|(key, _)| within(key))
                    .map(|(_, object)| object.clone())
                    .collect()
            }
            Query::Index(index, value) => {
                let postings = self
                    .indexes
                    .iter()
                    .find(|postings| postings.index == *index)
                    .into_iter();
                let keys = postings
                    .flat_map(|postings| postings.get(value))
                    .filter(|key| within(key));
                keys.filter_map(|key| self.get(key).cloned()).collect()
            }
        }
    }

    pub(super) fn set(&mut self, key: &Key, new: Option<Snapshot>) -> Change {
        for postings in &mut self.indexes {
            postings.set(key, new.as_ref());
        }
        let old = match &new {
            Some(new) => self.objects.insert(key.clone(), new.clone()),
            None => self.objects.remove(key),
        };
        if let Some(old) = old
            .as_ref()
            .filter(|old| new.as_ref().is_none_or(|new| new.uid() != old.uid()))
            && self.departing.get(key) == Some(old.shared_uid())
        {
            self.departing.remove(key);
            table::trim(&mut self.departing);
        }
        Change { old, new }
    }

    /// Moves the position, after an event or a bookmark.
    pub(super) fn reach(&mut self, version: Version) {
        while self
            .awaited
            .pop_front_if(|(object, _)| *object.version() <= version)
            .is_some()
        {}
        self.position = version;
    }

    /// Remembers who has seen `object` ahead of the watch, until the watch delivers it. Were a list to pass that
    /// version instead, an object that was created and deleted in between would leave no trace, and they would go on
    /// thinking it there.
    pub(super) fn await_event(&mut self, object: &Snapshot, witness: Waker) {
        if *object.version() <= self.position {
            return;
        }
        if self.awaited.len() == AWAITED_LIMIT {
            self.awaited.pop_front();
            self.overflowed = true;
        }
        self.awaited.push_back((object.clone(), witness));
    }

    /// The latest state at `key` that an event or a response has shown.
    pub(super) fn last_seen(&self, key: &Key) -> Option<&Snapshot> {
        self.awaited
            .iter()
            .rev()
            .map(|(object, _)| object)
            .find(|object| object.key() == key)
            .or_else(|| self.get(key))
    }

    /// Remembers that `uid` is gone, until the watch says so too.
    pub(super) fn await_deletion(&mut self, key: &Key, uid: &Arc<str>) {
        if self.knows(key, uid) {
            self.departing.insert(key.clone(), uid.clone());
        }
    }

    fn knows(&self, key: &Key, uid: &str) -> bool {
        self.get(key).is_some_and(|cached| cached.uid() == uid)
            || self.awaited.iter().any(|(object, _)| object.uid() == uid)
    }

    pub(super) fn past(&self) -> Past {
        let awaited = self.awaited.iter().map(|(object, _)| object.version());
        let newest = awaited.fold(&self.position, |newest, version| {
            if version > newest { version } else { newest }
        });
        Past {
            newest: newest.clone(),
            gone: self.departing.clone(),
        }
    }

    /// Takes in a whole list at once, so that no reader sees half of it. With no `version` the kind is gone.
    pub(super) fn replace(
        &mut self,
        listed: BTreeMap<Key, Snapshot>,
        version: Option<Version>,
        past: &Past,
    ) -> Replaced {
        let missing: Vec<Key> = self
            .objects
            .keys()
            .filter(|key| !listed.contains_key(key))
            .cloned()
            .collect();
        let mut changes: Vec<Change> = missing.iter().map(|key| self.set(key, None)).collect();
        let mut ran_backwards = version
            .as_ref()
            .is_none_or(|version| *version < past.newest);
        for (key, object) in listed {
            ran_backwards |= past.gone.get(&key) == Some(object.shared_uid())
                || self
                    .get(&key)
                    .is_some_and(|cached| object.version() < cached.version());
            if !self
                .get(&key)
                .is_some_and(|cached| cached.is_same_as(&object))
            {
                changes.push(self.set(&key, Some(object)));
            }
        }
        let version = version.unwrap_or_default();
        let mut witnesses = Vec::new();
        for (object, witness) in std::mem::take(&mut self.awaited) {
            witnesses.push(witness.clone());
            let listed = self.get(object.key()).cloned();
            if *object.version() > version && !ran_backwards {
                self.awaited.push_back((object, witness));
            } else if listed
                .as_ref()
                .is_none_or(|listed| listed.version() != object.version())
            {
                changes.push(Change {
                    old: Some(object),
                    new: listed,
                });
            }
        }
        let mut departing = std::mem::take(&mut self.departing);
        departing.retain(|key, uid| !ran_backwards && self.knows(key, uid));
        self.departing = departing;
        self.epoch += u64::from(ran_backwards);
        self.lists += 1;
        self.position = version;
        Replaced {
            changes,
            witnesses,
            ran_backwards,
            in_doubt: std::mem::take(&mut self.overflowed)
                || ran_backwards && self.position.is_ordered(),
        }
    }
}
