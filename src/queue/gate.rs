//! Holds back reconciles while a cache that they would read is not up to date.

use foldhash::HashMap;

use crate::object::Key;

/// Says which primaries must wait for one cache. They keep their triggers while they wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// Every primary waits. The queue pauses as a whole, so no primary loses its place in line.
    All,
    /// The primaries in this namespace wait.
    Namespace(String),
}

/// Counts the holds that are in force. Each operation takes constant time, because a controller can
/// have thousands of watches, which all add and remove a hold when it starts.
#[derive(Default)]
pub(super) struct Gate {
    on_all: usize,
    /// The number of holds on each namespace that has any.
    on_namespace: HashMap<String, usize>,
}

impl Gate {
    pub(super) fn add(&mut self, hold: &Hold) {
        match hold {
            Hold::All => self.on_all += 1,
            Hold::Namespace(name) => *self.on_namespace.entry(name.clone()).or_default() += 1,
        }
    }

    /// Removes a hold that was added earlier.
    pub(super) fn remove(&mut self, hold: &Hold) {
        match hold {
            Hold::All => self.on_all -= 1,
            Hold::Namespace(name) => match self.on_namespace.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.on_namespace.remove(name),
            },
        }
    }

    /// Returns `true` if every primary must wait.
    pub(super) fn is_closed(&self) -> bool {
        self.on_all > 0
    }

    /// Returns `true` if the primary at `key` must wait for a cache of its own namespace.
    pub(super) fn blocks_namespace_of(&self, key: &Key) -> bool {
        key.namespace()
            .is_some_and(|namespace| self.on_namespace.contains_key(namespace))
    }
}
