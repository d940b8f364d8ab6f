use std::collections::HashSet;

use crate::object::Key;

/// Which primaries must wait, because a cache that they read is not whole. They keep their triggers meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Gate {
    pub(crate) closed: bool,
    pub(crate) closed_in: HashSet<String>,
}

impl Gate {
    pub(crate) fn closed() -> Self {
        Self {
            closed: true,
            ..Self::default()
        }
    }

    /// Leaves `closed` aside, which stops the queue as a whole and so costs nobody their turn.
    pub(super) fn holds(&self, key: &Key) -> bool {
        key.namespace()
            .is_some_and(|namespace| self.closed_in.contains(namespace))
    }
}
