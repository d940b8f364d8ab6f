use std::{
    collections::BTreeSet,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;

use crate::{
    error::Error,
    object::{Key, Snapshot},
    util::table,
};

/// Gives the values under which an object is found. Two are the same index only if one is a clone of the other.
#[derive(Clone)]
pub(crate) struct Index(Arc<Values>);

type Values = dyn Fn(&Snapshot) -> Vec<Arc<str>> + Send + Sync;

/// Finds objects by the uids of their owners. Every watch has it.
pub(crate) static BY_OWNER: LazyLock<Index> = LazyLock::new(|| {
    Index(Arc::new(|object| {
        object
            .owners()
            .iter()
            .map(|owner| owner.uid.clone())
            .collect()
    }))
});

impl Index {
    pub(crate) fn of(values: impl Fn(&Snapshot) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |object| {
            values(object).into_iter().map(Into::into).collect()
        }))
    }

    fn values(&self, object: &Snapshot) -> Vec<Arc<str>> {
        (self.0)(object)
    }

    pub(crate) fn files_under(&self, object: &Snapshot, value: &str) -> bool {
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

/// Calls a user's function on a watch's task, where one bad object must not end the watch for all the others.
pub(crate) fn guarded<T>(
    object: &Snapshot,
    role: &str,
    function: impl FnOnce() -> Result<T, Error>,
) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(function))
        .unwrap_or_else(|payload| Err(Error::from_panic(&*payload)));
    result
        .inspect_err(|error| tracing::warn!(object = %object.target(), %error, "the {role} function gave no answer"))
        .ok()
}

/// One index over one store.
pub(super) struct Postings {
    pub(super) index: Index,
    keys: BTreeSet<(Arc<str>, Key)>,
    /// What each key was filed under. Kept, since a user's function may answer differently a second time.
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

    pub(super) fn set(&mut self, key: &Key, object: Option<&Snapshot>) {
        let values = object
            .map(|object| self.index.values(object))
            .unwrap_or_default();
        if self.values.get(key).into_iter().flatten().eq(&values) {
            return;
        }
        for value in self.values.remove(key).unwrap_or_default() {
            self.keys.remove(&(value, key.clone()));
        }
        self.keys
            .extend(values.iter().map(|value| (value.clone(), key.clone())));
        if !values.is_empty() {
            self.values.insert(key.clone(), values.into());
        }
        table::trim(&mut self.values);
    }

    pub(super) fn get<'a>(&'a self, value: &'a str) -> impl Iterator<Item = &'a Key> {
        let from = self.keys.range((value.into(), Key::new(None, ""))..);
        from.take_while(move |(other, _)| **other == *value)
            .map(|(_, key)| key)
    }
}
