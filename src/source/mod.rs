//! Sources: the watches of a controller, and how their changes become triggers.

mod feed;
mod set;

use std::{fmt, marker::PhantomData};

use kube::api::DynamicObject;

use crate::{AnyObject, Kind, Object, watch::Index};
pub(crate) use set::Sources;

/// A kind of secondary to watch and cache. A change to one triggers the primaries that own it.
///
/// ```
/// use lapstrake::{Source, k8s_openapi::api::core::v1::Pod};
///
/// let pods = Source::<Pod>::new().index("node", |pod| pod.spec.as_ref().and_then(|spec| spec.node_name.clone()));
/// ```
pub struct Source<K> {
    pub(crate) spec: Spec,
    object: PhantomData<fn(&K)>,
}

/// A source with its type erased.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    pub(crate) indexes: Vec<(String, Index)>,
}

impl<K: Object> Source<K> {
    /// All objects of kind `K` in the controller's namespaces.
    pub fn new() -> Self {
        Self::of(Kind::of::<K>())
    }
}

impl Source<DynamicObject> {
    /// The same for a kind that has no Rust type.
    pub fn untyped(kind: Kind) -> Self {
        Self::of(kind)
    }
}

impl<K: AnyObject> Source<K> {
    fn of(kind: Kind) -> Self {
        Self { spec: Spec { kind, indexes: Vec::new() }, object: PhantomData }
    }

    /// Files each object under the values that `values` gives, for [`ListCall::index`](crate::read::ListCall::index).
    #[must_use]
    pub fn index<I>(mut self, name: impl Into<String>, values: impl Fn(&K) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        self.spec.indexes.push((name.into(), Index::new(values)));
        self
    }
}

impl<K: Object> Default for Source<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> fmt::Debug for Source<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}
