//! Lets many objects share one copy of a value that they have in common.

use std::{
    hash::{BuildHasher, Hash},
    sync::{Arc, Weak},
};

use foldhash::HashMap;

/// Finds the existing copy of a value. The references are weak, so a value is freed with the last
/// object that uses it.
pub(super) struct Interner<T> {
    /// The values by their hash. If two collide, the newer one takes the entry, which only reduces
    /// sharing.
    by_hash: HashMap<u64, Weak<T>>,
}

impl<T> Interner<T> {
    pub(super) fn new() -> Self {
        Self {
            by_hash: HashMap::default(),
        }
    }

    /// Returns the value that equals `source`, and creates it if no object uses it yet.
    pub(super) fn intern<S: Hash>(&mut self, source: S) -> Arc<T>
    where
        T: PartialEq<S> + From<S>,
    {
        let hash = self.by_hash.hasher().hash_one(&source);
        if let Some(value) = self.by_hash.get(&hash).and_then(Weak::upgrade)
            && *value == source
        {
            return value;
        }
        if self.by_hash.len() == self.by_hash.capacity() {
            self.remove_unused();
        }
        let value = Arc::new(T::from(source));
        self.by_hash.insert(hash, Arc::downgrade(&value));
        value
    }

    /// Removes the entries of values that have been freed.
    fn remove_unused(&mut self) {
        self.by_hash.retain(|_, value| value.strong_count() > 0);
        // This scan runs whenever the table is full. Leaving room for twice the remaining entries
        // keeps the scans rare.
        let remaining = self.by_hash.len();
        self.by_hash.shrink_to(remaining * 2);
        self.by_hash.reserve(remaining);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_and_those_that_nothing_uses_are_forgotten() {
        let mut interner = Interner::<u32>::new();
        let kept = interner.intern(0);
        for value in 1..10_000 {
            drop(interner.intern(value));
        }
        assert!(Arc::ptr_eq(&kept, &interner.intern(0)));
        assert!(interner.by_hash.len() < 10, "{}", interner.by_hash.len());
    }
}
