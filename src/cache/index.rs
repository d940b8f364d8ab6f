//! Indexes, which find cached objects by values that a function derives from each object.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;

use crate::{
    object::{Key, Snapshot},
    util::table,
};

/// The definition of an index: a function that returns the values under which an object is found.
///
/// Functions cannot be compared, so two indexes are equal only if one is a clone of the other.
#[derive(Clone)]
pub(crate) struct Index(Arc<IndexFn>);

type IndexFn = dyn Fn(&Snapshot) -> Vec<Arc<str>> + Send + Sync;

/// The index that finds objects by the uids in their `ownerReferences`. Every cache has this index.
pub(crate) static BY_OWNER: LazyLock<Index> = LazyLock::new(|| Index(Arc::new(owner_uids)));

fn owner_uids(object: &Snapshot) -> Vec<Arc<str>> {
    let owners = object.owners();
    owners.iter().map(|owner| owner.uid.clone()).collect()
}

impl Index {
    /// Creates an index that finds each object under the strings that `values` returns for it.
    pub(crate) fn of(values: impl Fn(&Snapshot) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |object| {
            values(object).into_iter().map(Into::into).collect()
        }))
    }

    fn values(&self, object: &Snapshot) -> Vec<Arc<str>> {
        (self.0)(object)
    }

    /// Returns `true` if looking up `value` in this index would find `object`.
    pub(crate) fn contains(&self, object: &Snapshot, value: &str) -> bool {
        self.values(object).iter().any(|other| **other == *value)
    }
}

impl PartialEq for Index {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Index")
    }
}

/// The contents of one index for the objects of one cache.
pub(super) struct Postings {
    pub(super) index: Index,
    /// Each pair of an indexed value and the key of an object that has the value.
    keys: BTreeSet<(Arc<str>, Key)>,
    /// The values under which each key is indexed. They are stored instead of being computed again
    /// on removal, because a user's function may return different values the second time.
    values: HashMap<Key, Box<[Arc<str>]>>,
}

impl Postings {
    pub(super) fn new(index: Index) -> Self {
        Self {
            index,
            keys: BTreeSet::new(),
            values: HashMap::default(),
        }
    }

    /// Indexes `object` as the new state at `key`, or removes `key` if `object` is `None`.
    pub(super) fn set(&mut self, key: &Key, object: Option<&Snapshot>) {
        let new_values = match object {
            Some(object) => self.index.values(object),
            None => Vec::new(),
        };
        let old_values = self.values.get(key).map_or(&[][..], |values| values);
        if old_values == new_values {
            return;
        }
        for value in self.values.remove(key).unwrap_or_default() {
            self.keys.remove(&(value, key.clone()));
        }
        for value in &new_values {
            self.keys.insert((value.clone(), key.clone()));
        }
        if !new_values.is_empty() {
            self.values.insert(key.clone(), new_values.into());
        }
        table::trim(&mut self.values);
    }

    /// Returns the keys of the objects that are indexed under `value`, in order.
    pub(super) fn get<'a>(&'a self, value: &'a str) -> impl Iterator<Item = &'a Key> {
        let lowest_key = Key::new(None, "");
        self.keys
            .range((value.into(), lowest_key)..)
            .take_while(move |(other, _)| **other == *value)
            .map(|(_, key)| key)
    }
}
