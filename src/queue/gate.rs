//! Holds back reconciles while a cache that they would read is not up to date.

use std::collections::HashSet;

use crate::object::Key;

/// Says which primaries must wait for a cache to sync. They keep their triggers while they wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gate {
    /// Whether every primary must wait.
    pub(crate) closed: bool,
    /// The namespaces whose primaries must wait.
    pub(crate) closed_in: HashSet<String>,
}

impl Gate {
    /// Returns a gate that makes every primary wait.
    pub(crate) fn closed() -> Self {
        Self {
            closed: true,
            ..Self::default()
        }
    }

    /// Returns `true` if the primary at `key` must wait for a cache of its own namespace.
    ///
    /// This ignores the `closed` field, which pauses the queue as a whole so that no primary loses
    /// its place in line.
    pub(super) fn blocks_namespace_of(&self, key: &Key) -> bool {
        key.namespace()
            .is_some_and(|namespace| self.closed_in.contains(namespace))
    }
}
