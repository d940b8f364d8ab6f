//! What the caller of a get or a list has asked for.

use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Cluster, Kind, LabelSelector},
};

/// Where a get or a list looks for objects. `GetCall` and `ListCall` share these options.
#[derive(Clone, Debug)]
pub(super) struct Options {
    /// The kind to read. For a `DynamicObject` this is `None` until `of_kind` is called.
    pub(super) kind: Option<Kind>,
    /// The namespace that the caller has given, if any.
    pub(super) namespace: Option<String>,
    /// The cluster to read from, if it is not the controller's.
    pub(super) cluster: Option<Cluster>,
    /// Whether to read from the API server instead of the caches.
    pub(super) from_server: bool,
    /// Whether the caller accepts that a selector may keep objects out of the caches.
    pub(super) cached_only: bool,
    /// The labels that the objects of a list must have.
    pub(super) labels: LabelSelector,
    /// Whether the caller wants only metadata, so that a metadata-only watch can answer.
    pub(super) metadata_only: bool,
}

/// Which objects of a kind a list returns.
#[derive(Debug)]
pub(super) enum Selection {
    All,
    /// The objects that have an owner reference to the primary.
    Owned,
    /// The objects that any source of the kind maps to the primary.
    Related,
    /// The objects that the source with this name maps to the primary.
    RelatedBy(String),
    /// The objects that the index called `name` has under `value`.
    Index {
        name: String,
        value: String,
    },
}

impl Options {
    /// Returns the options for a read of objects of type `K` from the controller's caches.
    pub(super) fn new<K: AnyObject>() -> Self {
        Self {
            kind: Kind::if_typed::<K>(),
            namespace: None,
            cluster: None,
            from_server: false,
            cached_only: false,
            labels: LabelSelector::default(),
            metadata_only: K::metadata_api(),
        }
    }

    /// Returns the kind to read, in the cluster to read it from. Fails if the caller reads a
    /// `DynamicObject` and has not named its kind.
    pub(super) fn kind(&self) -> Result<Kind, Error> {
        let Some(kind) = self.kind.clone() else {
            return Err(Error::cannot(
                ErrorKind::Usage,
                "read",
                "an untyped object",
                "its kind is not known",
            )
            .remedy("add `.of_kind(..)`"));
        };
        Ok(match &self.cluster {
            Some(cluster) => kind.in_cluster(cluster),
            None => kind,
        })
    }

    /// Returns the namespace that the caller has given, unless `kind` is cluster-scoped.
    pub(super) fn namespace(&self, kind: &Kind) -> Option<&str> {
        if kind.is_namespaced() {
            self.namespace.as_deref()
        } else {
            None
        }
    }
}
