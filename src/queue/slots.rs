//! Limits the queue to the primaries in the slots that this replica serves.

use super::{Queue, Uid};
use crate::object::{Slot, SlotSet};

impl Queue {
    /// Makes the queue ignore the primaries outside `slots`, and forget those that it knows.
    ///
    /// Running reconciles go on. A primary that has departed keeps its last reconcile, because the
    /// replica that takes its slot will never hear of it.
    pub(crate) fn serve(&mut self, slots: SlotSet) {
        self.slots = slots;
        let lost = self.current.extract_if(|it| !slots.covers(it.0.key()));
        let lost: Vec<Uid> = lost.map(|it| it.0.shared_uid().clone()).collect();
        for uid in &lost {
            self.forget(uid);
        }
    }

    /// Returns the slots in which a reconcile is running, or a last reconcile has yet to start.
    pub(crate) fn busy_slots(&self) -> SlotSet {
        let departed = self
            .entries
            .values()
            .filter(|entry| entry.departed.is_some() && !entry.triggers.is_empty())
            .map(|entry| entry.object.key());
        self.running.keys().chain(departed).map(Slot::of).collect()
    }

    /// Forgets the departed primaries in `slots`, which then get no last reconcile.
    pub(crate) fn abandon(&mut self, slots: SlotSet) {
        let abandoned: Vec<Uid> = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.departed.is_some() && slots.covers(entry.object.key()))
            .map(|(uid, _)| uid.clone())
            .collect();
        for uid in &abandoned {
            self.forget(uid);
        }
    }
}
