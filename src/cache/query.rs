//! What a cache can be asked, and what it answers.

use smol_str::SmolStr;

use super::Index;
use crate::object::{Snapshot, Version};

#[derive(Clone, Debug)]
pub(crate) enum Query {
    Name(SmolStr),
    All,
    Index(Index, SmolStr),
}

/// What a [`Read`](crate::read::Read) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The objects, in no promised order.
    pub objects: Vec<Snapshot>,
    /// The version up to which the answer shows every change. A get from the server has none, and leaves it empty.
    pub position: Version,
}
