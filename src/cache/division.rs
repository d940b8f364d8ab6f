//! Decides which objects a watch keeps when replicas divide the primaries among them by slot.
//!
//! A dependent that lapstrake writes has its primary's slot in a label, and each replica asks the
//! API server to leave out the slots of the others. An object without the label reaches every
//! replica, so the label only saves traffic. Each replica also checks whose an object is.

use crate::object::{Key, Kind, Slot, SlotSet, Snapshot};

/// The label that holds the slot of a dependent's primary.
pub(crate) const SLOT_LABEL: &str = "lapstrake.dev/slot";

/// The value of [`SLOT_LABEL`] that sends an object to every replica. Writes leave it in place.
pub(crate) const ANY_SLOT: &str = "any";

/// How the objects of a watch are assigned to slots.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Division {
    /// The objects are primaries, and each is in the slot of its own name.
    Name,
    /// Each object is in the slots of its owners that have this kind.
    Owner(Kind),
    /// Each object is in the slot of the primary, of this kind, that the annotation `key` names.
    Annotation { key: String, primary: Kind },
}

impl Division {
    /// Returns `true` if the objects are dependents, which may have [`SLOT_LABEL`].
    pub(crate) fn uses_label(&self) -> bool {
        *self != Self::Name
    }

    /// Returns `true` if a replica that has `slots` caches `object`. A secondary that belongs to no
    /// primary is cached by every replica to which the API server sends it.
    pub(super) fn includes(&self, object: &Snapshot, slots: SlotSet) -> bool {
        if self
            .label_of(object)
            .is_some_and(|slot| !slots.contains(slot))
        {
            return false;
        }
        let own = self.slots_of(object);
        own.is_empty() || !(own & slots).is_empty()
    }

    /// Returns `true` if the label of `object` names one of `slots`, and thereby hides the object
    /// from a primary in another slot. That happens when an object gets a second owner, or is copied
    /// with its labels.
    pub(super) fn is_mislabelled(&self, object: &Snapshot, slots: SlotSet) -> bool {
        self.label_of(object).is_some_and(|label| {
            slots.contains(label) && !(self.slots_of(object) - label.into()).is_empty()
        })
    }

    /// Returns the term of a label selector that leaves out the dependents of all but `slots`.
    pub(super) fn selector(&self, slots: SlotSet) -> Option<String> {
        let others = SlotSet::ALL - slots;
        if !self.uses_label() || others.is_empty() {
            return None;
        }
        let numbers: Vec<String> = others.iter().map(|slot| slot.to_string()).collect();
        Some(format!("{SLOT_LABEL} notin ({})", numbers.join(",")))
    }

    fn label_of(&self, object: &Snapshot) -> Option<Slot> {
        if !self.uses_label() {
            return None;
        }
        Slot::parse(object.labels().get(SLOT_LABEL)?)
    }

    /// Returns the slots of the primaries to which `object` belongs.
    fn slots_of(&self, object: &Snapshot) -> SlotSet {
        match self {
            Self::Name => Slot::of(object.key()).into(),
            Self::Owner(primary) => object.owner_keys(primary).iter().map(Slot::of).collect(),
            Self::Annotation { key, primary } => match object.annotations().get(key) {
                Some(text) => Slot::of(&Key::parse(text).completed(primary, object.key())).into(),
                None => SlotSet::NONE,
            },
        }
    }
}
