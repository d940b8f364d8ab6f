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
///
/// The table keeps room for four times its entries, so calling this after every removal takes
/// amortized constant time.
pub(crate) fn trim<K: Eq + Hash, V>(table: &mut HashMap<K, V, impl BuildHasher>) {
    table.shrink_to((table.len() * 4).max(MIN_CAPACITY));
}
