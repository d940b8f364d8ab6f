//! Holds cached objects in order of key, and finds them by owner.
//!
//! An object already contains its key and its owners, so each entry here is little more than a pointer.

use std::{collections::BTreeSet, hash::BuildHasher};

use foldhash::quality::RandomState;

use crate::object::{ByKey, Key, Snapshot};

/// A set of objects with distinct keys.
#[derive(Default)]
pub(super) struct Objects {
    by_key: BTreeSet<ByKey>,
    /// Each object under the hash of the uid of each of its owners. No entry has `None`, which is only
    /// the lower bound of a search.
    by_owner: BTreeSet<(u64, Option<ByKey>)>,
    hasher: RandomState,
}

impl Objects {
    pub(super) fn len(&self) -> usize {
        self.by_key.len()
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Snapshot> {
        self.by_key.get(key).map(|entry| &entry.0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Snapshot> {
        self.by_key.iter().map(|entry| &entry.0)
    }

    /// Returns the objects whose key is `first` or later, in order.
    pub(super) fn starting_at<'a>(&'a self, first: &'a Key) -> impl Iterator<Item = &'a Snapshot> {
        self.by_key.range::<Key, _>(first..).map(|entry| &entry.0)
    }

    /// Returns the objects that have an ownerReference with this `uid`, in order of key.
    pub(super) fn owned_by<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = &'a Snapshot> {
        let hash = self.hasher.hash_one(uid);
        self.by_owner
            .range((hash, None)..)
            .take_while(move |(other, _)| *other == hash)
            .filter_map(|(_, entry)| Some(&entry.as_ref()?.0))
            .filter(move |object| object.owners().iter().any(|owner| *owner.uid == *uid))
    }

    /// Stores `object`, and returns the object that had its key.
    pub(super) fn insert(&mut self, object: &Snapshot) -> Option<Snapshot> {
        let old = self.by_key.replace(ByKey(object.clone()));
        if let Some(old) = &old {
            self.forget_owners_of(old);
        }
        for owner in object.owners() {
            let hash = self.hasher.hash_one(&*owner.uid);
            self.by_owner.insert((hash, Some(ByKey(object.clone()))));
        }
        old.map(|entry| entry.0)
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<Snapshot> {
        let old = self.by_key.take(key)?;
        self.forget_owners_of(&old);
        Some(old.0)
    }

    fn forget_owners_of(&mut self, entry: &ByKey) {
        for owner in entry.0.owners() {
            let hash = self.hasher.hash_one(&*owner.uid);
            self.by_owner.remove(&(hash, Some(entry.clone())));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;
    use crate::object::Kind;

    #[test]
    fn the_objects_of_an_owner_are_found_in_their_latest_state_after_any_changes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut objects = Objects::default();
        let mut model = BTreeMap::<Key, (u32, Vec<String>)>::new();
        for version in 1..2000 {
            let key = Key::from(random.u8(..8).to_string());
            let uids = Vec::from_iter((0..random.u8(..4)).map(|_| random.u8(..3).to_string()));
            if random.u8(..4) == 0 {
                assert_eq!(objects.remove(&key).is_some(), model.remove(&key).is_some());
            } else {
                let owner =
                    |uid| json!({"apiVersion": "v1", "kind": "Foo", "name": "a", "uid": uid});
                let object = json!({"metadata": {"name": key.name(),
                    "resourceVersion": version.to_string(),
                    "ownerReferences": Vec::from_iter(uids.iter().map(owner))}});
                let kind = Kind::new("v1", "Foo", "foos");
                objects.insert(&Snapshot::parse(&kind, &object.to_string()).unwrap());
                model.insert(key, (version, uids));
            }
            let uid = random.u8(..3).to_string();
            let found = objects.owned_by(&uid).map(|o| o.version().to_string());
            let owned = model.values().filter(|(_, uids)| uids.contains(&uid));
            assert!(found.eq(owned.map(|(version, _)| version.to_string())));
        }
    }
}
