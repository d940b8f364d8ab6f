//! Selects the objects that a watch covers, by label, field, shard or slot.
//!
//! Each selector is sent to the API server. lapstrake also evaluates the selectors itself, in order
//! to know which of its own writes will appear in a watch.

mod fields;
mod labels;
mod shard;
mod slot;

pub(crate) use fields::{FieldSelector, escape};
pub use labels::LabelSelector;
pub use shard::Shard;
pub(crate) use slot::{Slot, SlotSet, scramble};
