//! A sorted map for per-object state, where every byte is paid for once for each primary.
//!
//! The standard maps allocate room for several entries at a time. Most primaries have only a few
//! dependents, and those go in a vector of exactly their size.

use std::{collections::BTreeMap, mem};

/// Beyond this size, inserting into a vector would be slow, and the spare room of a tree matters little.
const MAX_FEW: usize = 16;

pub(super) enum SmallMap<K, V> {
    /// The entries, sorted by key.
    Few(Vec<(K, V)>),
    #[expect(
        clippy::box_collection,
        reason = "the box keeps the enum as small as a vector"
    )]
    Many(Box<BTreeMap<K, V>>),
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self::Few(Vec::new())
    }
}

impl<K: Ord, V> SmallMap<K, V> {
    pub(super) fn get(&self, key: &K) -> Option<&V> {
        match self {
            Self::Few(entries) => Some(&entries[search(entries, key).ok()?].1),
            Self::Many(entries) => entries.get(key),
        }
    }

    pub(super) fn insert(&mut self, key: K, value: V) {
        match self {
            Self::Few(entries) => match search(entries, &key) {
                Ok(place) => entries[place].1 = value,
                Err(place) if entries.len() < MAX_FEW => {
                    entries.reserve_exact(1);
                    entries.insert(place, (key, value));
                }
                Err(_) => {
                    let all = mem::take(entries).into_iter().chain([(key, value)]);
                    *self = Self::Many(Box::new(all.collect()));
                }
            },
            Self::Many(entries) => _ = entries.insert(key, value),
        }
    }

    pub(super) fn remove(&mut self, key: &K) {
        match self {
            Self::Few(entries) => entries.retain(|(other, _)| other != key),
            Self::Many(entries) => _ = entries.remove(key),
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut V) -> bool) {
        match self {
            Self::Few(entries) => entries.retain_mut(|(_, value)| keep(value)),
            Self::Many(entries) => entries.retain(|_, value| keep(value)),
        }
    }

    /// Returns the entries in order of key.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let (few, many) = match self {
            Self::Few(entries) => (entries.as_slice(), None),
            Self::Many(entries) => (&[][..], Some(entries.iter())),
        };
        let few = few.iter().map(|(key, value)| (key, value));
        few.chain(many.into_iter().flatten())
    }
}

fn search<K: Ord, V>(entries: &[(K, V)], key: &K) -> Result<usize, usize> {
    entries.binary_search_by(|(other, _)| other.cmp(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_as_a_sorted_map_at_every_size() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut map, mut model) = (SmallMap::default(), BTreeMap::new());
            for value in 0..200 {
                let key = random.u8(..40);
                match random.u8(..20) {
                    0 => {
                        map.retain(|value| *value % 2 == 0);
                        model.retain(|_, value| *value % 2 == 0);
                    }
                    1..5 => {
                        map.remove(&key);
                        model.remove(&key);
                    }
                    _ => {
                        map.insert(key, value);
                        model.insert(key, value);
                    }
                }
                assert_eq!(map.get(&key), model.get(&key));
                assert!(map.iter().eq(&model));
            }
        }
    }
}
