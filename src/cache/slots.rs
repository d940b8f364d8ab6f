//! Makes a watch follow the slots that this replica serves.
//!
//! Losing slots needs no list: the watch drops their objects, and goes on with a narrower selector.
//! The objects of new slots arrive with the next list, which the caller must ask for.

use std::collections::BTreeMap;

use super::{Change, Query, Watch};
use crate::object::{Key, SlotSet, Snapshot};

/// The slots of one watch. A watch whose scope has no division ignores them.
pub(super) struct WatchedSlots {
    /// The slots that the next list asks for.
    pub(super) wanted: SlotSet,
    /// The slots whose objects are all in the cache.
    pub(super) cached: SlotSet,
    /// The objects whose label sends them here, and hides them from a primary in another slot.
    pub(super) mislabelled: BTreeMap<Key, Snapshot>,
}

/// A list in the making, which becomes the contents of the cache.
#[derive(Default)]
pub(super) struct Listing {
    /// The slots that the list has asked for.
    pub(super) slots: SlotSet,
    pub(super) objects: BTreeMap<Key, Snapshot>,
    pub(super) mislabelled: BTreeMap<Key, Snapshot>,
}

impl WatchedSlots {
    pub(super) fn new(slots: SlotSet) -> Self {
        Self {
            wanted: slots,
            cached: slots,
            mislabelled: BTreeMap::new(),
        }
    }
}

impl Watch {
    /// Returns the objects that a primary in another slot cannot see, because of their label.
    pub(crate) fn mislabelled(&self) -> Vec<Snapshot> {
        let store = self.0.store.read();
        store.slots.mislabelled.values().cloned().collect()
    }

    pub(super) fn cached_slots(&self) -> SlotSet {
        self.0.store.read().slots.cached
    }

    /// Returns `true` if `object` is within the watch's scope, and in a slot that the cache has or
    /// is about to list.
    pub(super) fn selects(&self, object: &Snapshot) -> bool {
        let scope = self.scope();
        let is_in_slots = || scope.is_in_slots(object, self.0.store.read().slots.wanted);
        scope.selects(object) && (scope.division.is_none() || is_in_slots())
    }

    /// Sets the slots that the watch should have, and drops the objects of all others.
    ///
    /// The subscribers are not told, because these objects have not changed.
    pub(super) fn set_slots(&self, wanted: SlotSet) {
        let Some(division) = &self.scope().division else {
            return;
        };
        let _subscribers = self.0.subscribers.lock();
        let mut store = self.0.store.write();
        store.slots.wanted = wanted;
        let kept = store.slots.cached & wanted;
        if kept == store.slots.cached {
            return;
        }
        store.slots.cached = kept;
        let mislabelled = &mut store.slots.mislabelled;
        mislabelled.retain(|_, object| division.is_mislabelled(object, kept));
        for object in store.find(None, &Query::All) {
            if !division.includes(&object, kept) {
                store.set(object.key(), None);
            }
        }
        drop(store);
        if division.uses_label() {
            self.0.status.send_modify(|status| status.narrowings += 1);
        }
    }

    /// Notes whether the object in an event is mislabelled, and returns `true` if it is in the
    /// watch's slots. Call this with the subscribers locked, so that the slots cannot change.
    pub(super) fn sort_event(&self, object: &Snapshot, deleted: bool) -> bool {
        let Some(division) = &self.scope().division else {
            return true;
        };
        let mut store = self.0.store.write();
        let slots = &mut store.slots;
        if !deleted && division.is_mislabelled(object, slots.cached) {
            let key = object.key().clone();
            slots.mislabelled.insert(key, object.clone());
        } else {
            slots.mislabelled.remove(object.key());
        }
        division.includes(object, slots.cached)
    }

    /// Makes the slots of `listing` those of the cache, except for any that were lost while the
    /// list was being read. Returns the objects that the cache must hold. Call this with the
    /// subscribers locked.
    pub(super) fn adopt_slots_of(&self, mut listing: Listing) -> BTreeMap<Key, Snapshot> {
        let Some(division) = &self.scope().division else {
            return listing.objects;
        };
        let mut store = self.0.store.write();
        let slots = listing.slots & store.slots.wanted;
        if slots != listing.slots {
            let objects = &mut listing.objects;
            objects.retain(|_, object| division.includes(object, slots));
            let mislabelled = &mut listing.mislabelled;
            mislabelled.retain(|_, object| division.is_mislabelled(object, slots));
        }
        store.slots.cached = slots;
        store.slots.mislabelled = listing.mislabelled;
        listing.objects
    }

    /// Takes from `changes` the objects that are new only because they were outside `old_slots`.
    pub(super) fn take_gained(
        &self,
        changes: &mut Vec<Change>,
        old_slots: SlotSet,
    ) -> Vec<Snapshot> {
        let is_gained = |change: &mut Change| match (&change.old, &change.new) {
            (None, Some(new)) => !self.scope().is_in_slots(new, old_slots),
            _ => false,
        };
        let gained = changes.extract_if(.., is_gained);
        gained.filter_map(|change| change.new).collect()
    }
}
