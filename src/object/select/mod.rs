//! What narrows a watch. The server applies each; we apply them too, to know which of our writes a watch will see.

mod fields;
mod labels;
mod shard;

pub(crate) use fields::{FieldSelector, escape};
pub use labels::LabelSelector;
pub use shard::Shard;
