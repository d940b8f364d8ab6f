//! Responses and tombstones above one watch's cache. No I/O.
//!
//! The cache shows every change up to the watch's position. So an entry beyond the position is newer than what the
//! cache has under its key, and one at or below it is no longer needed. Tombstones are the exception: a deletion's
//! version is never told to us, so one stays while the cache holds its uid.

use std::{cmp::Ordering, sync::Arc};

use foldhash::HashMap;
use lapstrake::{
    Key, Snapshot, Target, Version, Watch,
    read::{Answer, Read},
};

#[derive(Default)]
pub(super) struct Overlay {
    entries: HashMap<Key, Arc<Entry>>,
    epoch: u64,
    newest: Version,
    swept_at: Version,
    calls_since_sweep: usize,
}

pub(super) struct Entry {
    uid: Box<str>,
    /// For a tombstone, the last version at which the uid is known to have existed.
    version: Version,
    state: State,
    /// The position when the entry was made.
    made_at: Version,
}

pub(super) enum State {
    At(Snapshot),
    /// It exists, outside the watch's selector.
    Unselected,
    Gone,
}

impl Entry {
    fn is_tombstone(&self) -> bool {
        matches!(self.state, State::Gone)
    }

    fn is_beyond(&self, position: &Version) -> bool {
        match self.version.partial_cmp(position) {
            Some(order) => order == Ordering::Greater,
            // With no order, all that is certain is that a watch which has not moved has not seen it.
            None => !self.version.as_str().is_empty() && self.made_at == *position,
        }
    }

    /// The position is read first: once it has passed the version, a cache without the uid has seen it go.
    fn is_needed(&self, key: &Key, position: &Version, watch: &Watch) -> bool {
        self.is_beyond(position)
            || self.is_tombstone()
                && watch
                    .get(key)
                    .is_some_and(|cached| *cached.uid() == *self.uid)
    }
}

impl Overlay {
    /// Takes note of what has become of `target`.
    pub(super) fn record(
        &mut self,
        watch: &Watch,
        target: &Target,
        version: &Version,
        state: State,
    ) {
        let (key, Some(uid)) = (target.key(), target.uid()) else {
            return;
        };
        self.check_epoch(watch);
        let position = watch.position();
        let mut entry = Entry {
            uid: uid.into(),
            version: version.clone(),
            state,
            made_at: position.clone(),
        };
        // Responses come in any order, and a uid that is gone never returns.
        match self.entries.get(key) {
            Some(old) if old.uid == entry.uid && (old.is_tombstone() || entry.is_tombstone()) => {
                entry.state = State::Gone;
                if old.version > entry.version || entry.version.as_str().is_empty() {
                    entry.version = old.version.clone();
                }
            }
            Some(old) if old.version > entry.version || entry.version.as_str().is_empty() => return,
            Some(_) => {}
            // No event will come for what a watch has never had, and there is nothing to hide.
            None if matches!(entry.state, State::Unselected) && watch.get(key).is_none() => return,
            None => {}
        }
        if entry.is_needed(key, &position, watch) {
            if !self.newest.is_ordered() || entry.version > self.newest {
                self.newest = entry.version.clone();
            }
            self.entries.insert(key.clone(), entry.into());
        }
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    pub(super) fn object(&self, key: &Key) -> Option<Snapshot> {
        if let State::At(object) = &self.entries.get(key)?.state {
            Some(object.clone())
        } else {
            None
        }
    }

    /// The entries that could bear on `read`. Take them before asking the cache: one that is swept in between was
    /// swept because the cache has it.
    pub(super) fn entries_for(&mut self, watch: &Watch, read: &Read) -> HashMap<Key, Arc<Entry>> {
        self.check_epoch(watch);
        match read.key() {
            Some(key) => self
                .entries
                .get(&key)
                .cloned()
                .map(|entry| (key, entry))
                .into_iter()
                .collect(),
            None => self.entries.clone(),
        }
    }

    /// Drops what the cache has caught up with, and says whether anything is left.
    pub(super) fn sweep(&mut self, watch: &Watch) -> bool {
        self.check_epoch(watch);
        let position = watch.position();
        self.calls_since_sweep += 1;
        // Behind a lagging watch the overlay is large, and a sweep on every pass would be quadratic.
        if position != self.swept_at
            && (position >= self.newest || self.calls_since_sweep * 8 >= self.entries.len())
        {
            return self.sweep_now(watch);
        }
        !self.entries.is_empty()
    }

    /// The same, whatever it costs.
    pub(super) fn sweep_now(&mut self, watch: &Watch) -> bool {
        self.check_epoch(watch);
        let position = watch.position();
        self.entries
            .retain(|key, entry| entry.is_needed(key, &position, watch));
        // Else a burst would hold its memory for good, and each later sweep would walk its empty room.
        self.entries.shrink_to((self.entries.len() * 4).max(32));
        (self.swept_at, self.calls_since_sweep) = (position, 0);
        !self.entries.is_empty()
    }

    pub(super) fn size(&self) -> usize {
        self.entries.len()
    }

    /// After a restore of etcd, what looks newer is gone.
    fn check_epoch(&mut self, watch: &Watch) {
        let epoch = watch.epoch();
        if self.epoch != epoch {
            *self = Self {
                epoch,
                ..Self::default()
            };
        }
    }
}

/// Lays `entries` over the cache's answer to `read`.
pub(super) fn merge(entries: HashMap<Key, Arc<Entry>>, read: &Read, found: &mut Answer) {
    let position = &found.position;
    found.objects.retain(|cached| {
        entries.get(cached.key()).is_none_or(|entry| {
            !entry.is_beyond(position) && (!entry.is_tombstone() || *entry.uid != *cached.uid())
        })
    });
    let newer = entries
        .values()
        .filter(|entry| entry.is_beyond(position))
        .filter_map(|entry| {
            if let State::At(object) = &entry.state {
                Some(object)
            } else {
                None
            }
        });
    found
        .objects
        .extend(newer.filter(|object| read.selects(object)).cloned());
}
