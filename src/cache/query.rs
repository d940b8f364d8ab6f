//! The lookups that a cache supports, and their result.

use smol_str::SmolStr;

use super::Index;
use crate::object::{Snapshot, Version};

/// Which objects a read asks for. The kind and the namespace are given separately.
#[derive(Clone, Debug)]
pub(crate) enum Query {
    /// The object with this name.
    Name(SmolStr),
    /// Every object.
    All,
    /// The objects that the index finds under this value.
    Index(Index, SmolStr),
}

/// The result of a [`Read`](crate::read::Read).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The objects that were found, in no guaranteed order.
    pub objects: Vec<Snapshot>,
    /// The `resourceVersion` up to which this answer reflects every change.
    ///
    /// It is empty for a get of one object from the server, which reports no such version.
    #[doc(alias = "resourceVersion")]
    pub position: Version,
}
