//! Shrinks hash tables that have become mostly empty.
//!
//! A `HashMap` never shrinks by itself, so it would keep the memory for a burst of objects long
//! after those objects were removed.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
};

/// The capacity below which a table is not shrunk, because it would soon have to grow again.
const MIN_CAPACITY: usize = 32;

/// Releases the spare capacity of a table that is mostly empty.
pub(crate) fn trim<K: Eq + Hash, V>(table: &mut HashMap<K, V, impl BuildHasher>) {
    table.shrink_to(room_for(table.len()));
}

/// Returns the capacity to shrink a table with this many `entries` to.
///
/// It is four times the entries, so shrinking after every removal takes amortized constant time.
pub(crate) fn room_for(entries: usize) -> usize {
    (entries * 4).max(MIN_CAPACITY)
}
