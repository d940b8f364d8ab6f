//! A hash table never shrinks by itself, so a burst of objects would hold its memory for good.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
};

/// Below this, giving room back would only have it asked for again.
const LEAST_ROOM: usize = 32;

/// Gives back the room of a table that is mostly empty. Enough stays that a call after each removal costs O(1) on average.
pub(crate) fn trim<K: Eq + Hash, V>(table: &mut HashMap<K, V, impl BuildHasher>) {
    table.shrink_to((table.len() * 4).max(LEAST_ROOM));
}
