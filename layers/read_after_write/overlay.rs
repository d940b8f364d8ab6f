//! Holds the responses from the API server that one watch's cache has not caught up with yet. This
//! module does no I/O.
//!
//! The cache shows every change up to the watch's last resourceVersion, which the code calls the
//! watch's `position`. An entry with a higher resourceVersion is therefore newer than the cached
//! object of the same name, and any other entry is no longer needed.
//!
//! Tombstones, the entries for deleted objects, are the exception. The API server does not tell us
//! the resourceVersion of a deletion, so a tombstone also stays for as long as the cache holds an
//! object with its uid.

use std::{cmp::Ordering, sync::Arc};

use foldhash::HashMap;
use lapstrake::{
    Key, Snapshot, Target, Version, Watch,
    read::{Answer, Read},
};

/// The states of objects that are known from responses, and that one watch has yet to deliver.
#[derive(Default)]
pub(super) struct Overlay {
    entries: HashMap<Key, Arc<Entry>>,
    /// The [`Watch::epoch`] in which the entries were recorded. resourceVersions from different
    /// epochs cannot be compared.
    epoch: u64,
    /// The highest resourceVersion that has been recorded in an entry.
    newest: Version,
    /// The watch's last resourceVersion at the time when obsolete entries were last removed.
    swept_at: Version,
    /// How often [`sweep_if_due`](Self::sweep_if_due) has been called since obsolete entries were
    /// last removed.
    calls_since_sweep: usize,
}

/// The latest state of one object that a response from the API server has shown.
pub(super) struct Entry {
    uid: Box<str>,
    /// The object's resourceVersion. For a deleted object, this is the last resourceVersion at
    /// which the object is known to have existed, and is empty if none is known.
    version: Version,
    state: State,
    /// The watch's last resourceVersion at the time when this entry was recorded.
    recorded_at: Version,
}

/// What a response from the API server showed about an object.
pub(super) enum State {
    /// The object exists and the watch selects it.
    Present(Snapshot),
    /// The object exists, but it is outside the watch's selector.
    Unselected,
    /// The object has been deleted. An entry in this state is called a tombstone.
    Gone,
}

impl Entry {
    fn is_tombstone(&self) -> bool {
        matches!(self.state, State::Gone)
    }

    fn object(&self) -> Option<&Snapshot> {
        match &self.state {
            State::Present(object) => Some(object),
            State::Unselected | State::Gone => None,
        }
    }

    /// Returns `true` if a watch whose last resourceVersion is `position` has yet to deliver the
    /// state in this entry.
    fn is_ahead_of(&self, position: &Version) -> bool {
        match self.version.partial_cmp(position) {
            Some(order) => order == Ordering::Greater,
            // resourceVersions that are not numbers have no order. The entry is then known to be
            // ahead only if the watch has not advanced since the entry was recorded.
            None => !self.version.as_str().is_empty() && self.recorded_at == *position,
        }
    }

    /// Returns `true` if this entry has a lower resourceVersion than `other`, or has none.
    fn is_superseded_by(&self, other: &Self) -> bool {
        other.version > self.version || self.version.as_str().is_empty()
    }

    /// Returns `true` if this entry records the deletion of the very object that `cached` shows.
    fn is_tombstone_of(&self, cached: &Snapshot) -> bool {
        self.is_tombstone() && *self.uid == *cached.uid()
    }

    /// Returns `true` if the cache of `watch` could show a stale state without this entry.
    ///
    /// `position` is the watch's last resourceVersion, and must be read before this call looks in
    /// the cache. In the other order, we could miss an object in the cache, the watch could then
    /// deliver its creation, and we would drop the tombstone although the deletion is still to
    /// come.
    fn is_needed(&self, key: &Key, position: &Version, watch: &Watch) -> bool {
        if self.is_ahead_of(position) {
            return true;
        }
        self.is_tombstone()
            && watch
                .get(key)
                .is_some_and(|cached| self.is_tombstone_of(&cached))
    }
}

impl Overlay {
    /// Records that `target` had `state` at the resourceVersion `version`, unless the overlay or
    /// the cache already has a later state. A target without a uid is not recorded.
    pub(super) fn record(
        &mut self,
        watch: &Watch,
        target: &Target,
        version: &Version,
        state: State,
    ) {
        let key = target.key();
        let Some(uid) = target.uid() else {
            return;
        };
        self.clear_if_epoch_changed(watch);
        let position = watch.position();
        let mut entry = Entry {
            uid: uid.into(),
            version: version.clone(),
            state,
            recorded_at: position.clone(),
        };

        // Responses can arrive in any order, so the existing entry may be the newer of the two.
        if let Some(existing) = self.entries.get(key) {
            let is_deleted = existing.is_tombstone() || entry.is_tombstone();
            if existing.uid == entry.uid && is_deleted {
                // A deleted uid never exists again, so the deletion wins in either order.
                entry.state = State::Gone;
                if entry.is_superseded_by(existing) {
                    entry.version = existing.version.clone();
                }
            } else if entry.is_superseded_by(existing) {
                return;
            }
        } else if matches!(entry.state, State::Unselected) && watch.get(key).is_none() {
            // The cache has no object for this entry to hide, and the watch will send no event
            // for an object that it has never selected.
            return;
        }

        if entry.is_needed(key, &position, watch) {
            if !self.newest.is_ordered() || entry.version > self.newest {
                self.newest = entry.version.clone();
            }
            self.entries.insert(key.clone(), Arc::new(entry));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn contains(&self, key: &Key) -> bool {
        self.entries.contains_key(key)
    }

    /// Returns the object recorded under `key`, unless it is deleted or outside the selector.
    pub(super) fn object(&self, key: &Key) -> Option<Snapshot> {
        self.entries.get(key)?.object().cloned()
    }

    /// Returns the entries that could change the answer to `read`.
    ///
    /// Call this before reading the cache. In the other order, the cache could return an old
    /// object, the watch could then deliver our write, and another reconcile could remove the
    /// write's entry before we took it.
    pub(super) fn entries_for(&mut self, watch: &Watch, read: &Read) -> HashMap<Key, Arc<Entry>> {
        self.clear_if_epoch_changed(watch);
        let Some(key) = read.key() else {
            return self.entries.clone();
        };
        let mut entries = HashMap::default();
        if let Some(entry) = self.entries.get(&key) {
            entries.insert(key, entry.clone());
        }
        entries
    }

    /// Removes the entries that the cache has caught up with, if that is worth the cost now.
    ///
    /// The overlay grows large while its watch lags, and scanning it on every reconcile would take
    /// quadratic time. A scan therefore waits until the watch has reached the newest entry, or
    /// until there has been one call for every eight entries.
    pub(super) fn sweep_if_due(&mut self, watch: &Watch) {
        self.clear_if_epoch_changed(watch);
        let position = watch.position();
        self.calls_since_sweep += 1;
        if position == self.swept_at {
            return;
        }
        let has_caught_up = position >= self.newest;
        let has_waited_enough = self.calls_since_sweep * 8 >= self.entries.len();
        if has_caught_up || has_waited_enough {
            self.sweep(watch);
        }
    }

    /// Scans all entries, and removes those that the cache has caught up with.
    pub(super) fn sweep(&mut self, watch: &Watch) {
        self.clear_if_epoch_changed(watch);
        let position = watch.position();
        self.entries
            .retain(|key, entry| entry.is_needed(key, &position, watch));
        // Without shrinking, the map would keep the capacity from a burst of writes for ever, and
        // every later scan would iterate over its empty buckets.
        self.entries.shrink_to((self.entries.len() * 4).max(32));
        self.swept_at = position;
        self.calls_since_sweep = 0;
    }

    /// Forgets all entries if the watch's earlier resourceVersions have lost their meaning. After
    /// etcd is restored from a backup, the entries would look newer than the cache, although the
    /// restore has undone their writes.
    fn clear_if_epoch_changed(&mut self, watch: &Watch) {
        let epoch = watch.epoch();
        if self.epoch != epoch {
            *self = Self {
                epoch,
                ..Self::default()
            };
        }
    }
}

/// Corrects the cache's `answer` to `read` with the overlay's `entries`. Cached objects that are
/// stale or deleted are removed, and newer objects that match `read` are added.
pub(super) fn merge(entries: HashMap<Key, Arc<Entry>>, read: &Read, answer: &mut Answer) {
    let position = &answer.position;
    let is_stale = |cached: &Snapshot| {
        entries
            .get(cached.key())
            .is_some_and(|entry| entry.is_ahead_of(position) || entry.is_tombstone_of(cached))
    };
    answer.objects.retain(|cached| !is_stale(cached));

    for entry in entries.values() {
        if entry.is_ahead_of(position)
            && let Some(object) = entry.object()
            && read.selects(object)
        {
            answer.objects.push(object.clone());
        }
    }
}
