//! The objects of one run at one moment.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

use crate::object::{Key, Kind, Object, Snapshot};

/// Names an object at any version of its kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id {
    pub(super) plural: String,
    pub(super) group: String,
    pub(super) key: Key,
}

pub(super) type Objects = BTreeMap<Id, Snapshot>;

impl Id {
    pub(super) fn new(kind: &Kind, key: Key) -> Self {
        Self {
            plural: kind.plural().into(),
            group: kind.group().into(),
            key,
        }
    }

    pub(super) fn of(object: &Snapshot) -> Self {
        Self::new(object.target().kind(), object.key().clone())
    }

    pub(super) fn is_of(&self, kind: &Kind) -> bool {
        self.plural == kind.plural() && self.group == kind.group()
    }

    pub(super) fn is_core(&self, plural: &str) -> bool {
        self.group.is_empty() && self.plural == plural
    }

    /// Returns `plural/name`, or `plural/namespace/name` if the object is not in the run's `namespace`.
    pub(super) fn label(&self, namespace: &str) -> String {
        let name = match self.key.namespace() {
            Some(own) if own == namespace => self.key.name().to_owned(),
            _ => self.key.to_string(),
        };
        format!("{}/{name}", self.plural).replace(namespace, super::scenario::NAMESPACE)
    }
}

/// Returns an object as JSON, without its `managedFields`.
pub(super) fn json_of(object: &Snapshot) -> Value {
    object.decode().unwrap_or_default()
}

/// What one run of an exploration has in the cluster, as an invariant sees it.
///
/// It has the objects of every kind that the scenario or the operator has written or watched.
pub struct ClusterState {
    pub(super) namespace: String,
    pub(super) objects: Objects,
    pub(super) outside: Value,
}

impl ClusterState {
    /// Returns the name of the run's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Returns the object called `name`, or `None` if it is missing or does not fit `K`. A name
    /// without a namespace is looked up in the run's own.
    pub fn get<K: Object>(&self, name: impl Into<Key>) -> Option<K> {
        let kind = Kind::of::<K>();
        let key = super::super::resolve_key(&kind, &name.into(), &self.namespace);
        self.objects.get(&Id::new(&kind, key))?.decode().ok()
    }

    /// Returns the run's objects of the kind `K`, apart from any that do not fit that type.
    pub fn list<K: Object>(&self) -> Vec<K> {
        let kind = Kind::of::<K>();
        let objects = self.objects.iter().filter(|(id, _)| id.is_of(&kind));
        objects
            .filter_map(|(_, object)| object.decode().ok())
            .collect()
    }

    /// Returns what the function given to [`Explorer::outside`](super::Explorer::outside) said when
    /// the operator last came to rest, or null if there is no such function.
    pub fn outside(&self) -> &Value {
        &self.outside
    }
}

impl fmt::Debug for ClusterState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.objects.keys().map(|id| id.label(&self.namespace));
        f.debug_list().entries(labels).finish()
    }
}
