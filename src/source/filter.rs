//! Filters, which decide whether an update to a watched object triggers a reconcile.

use std::{fmt, marker::PhantomData, sync::Arc};

use crate::{
    cache::guarded,
    object::{AnyObject, Snapshot},
};

/// Decides which updates to an object trigger a reconcile. Give it to
/// [`Source::filter`](crate::Source::filter).
///
/// A filter does not affect the cache, which stores every update. These changes always trigger,
/// without the filter being called:
///
/// - The object is created or deleted, or its uid changes.
/// - The object gets a `deletionTimestamp`, or loses a finalizer.
/// - A secondary moves from one primary to another.
///
/// ```
/// use lapstrake::{Filter, k8s_openapi::api::apps::v1::Deployment};
///
/// fn ready(app: &Deployment) -> Option<i32> {
///     app.status.as_ref()?.ready_replicas
/// }
///
/// let filter = Filter::generation()
///     .or(Filter::labels())
///     .or(Filter::new(|old, new| ready(old) != ready(new)));
/// ```
#[doc(alias = "predicate")]
pub struct Filter<K> {
    pub(super) passes: Arc<Predicate>,
    object: PhantomData<fn(&K)>,
}

/// A function that takes an object's old and new states, and returns `true` to trigger a reconcile.
pub(super) type Predicate = dyn Fn(&Snapshot, &Snapshot) -> bool + Send + Sync;

impl<K: AnyObject> Filter<K> {
    /// Creates a filter that accepts an update from `old` to `new` if `passes(old, new)` is `true`.
    ///
    /// The update is also accepted if either state cannot be decoded as `K`, or if `passes` panics.
    pub fn new(passes: impl Fn(&K, &K) -> bool + Send + Sync + 'static) -> Self {
        Self::from_predicate(move |old, new| {
            guarded(new, "filter", || Ok(passes(&old.decode()?, &new.decode()?))).unwrap_or(true)
        })
    }

    /// Creates a filter that accepts a change of `metadata.generation`.
    ///
    /// For a kind that has no generation, it accepts any change outside `metadata` and `status`.
    pub fn generation() -> Self {
        Self::from_predicate(|old, new| !old.asks_the_same_as(new))
    }

    /// Creates a filter that accepts any change outside `status`, including those to `metadata`.
    ///
    /// A change to nothing but `resourceVersion` and `managedFields` is not accepted.
    pub fn all_but_status() -> Self {
        Self::from_predicate(|old, new| !old.has_content_of(new))
    }

    /// Creates a filter that accepts any change to the object's labels.
    pub fn labels() -> Self {
        Self::from_predicate(|old, new| old.labels() != new.labels())
    }

    /// Creates a filter that accepts any change to the object's annotations.
    pub fn annotations() -> Self {
        Self::from_predicate(|old, new| old.annotations() != new.annotations())
    }

    /// Returns a filter that accepts an update if this filter or `other` accepts it.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self::from_predicate(move |old, new| (self.passes)(old, new) || (other.passes)(old, new))
    }

    /// Returns a filter that accepts an update only if both this filter and `other` accept it.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self::from_predicate(move |old, new| (self.passes)(old, new) && (other.passes)(old, new))
    }

    fn from_predicate(
        passes: impl Fn(&Snapshot, &Snapshot) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            passes: Arc::new(passes),
            object: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Filter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").finish_non_exhaustive()
    }
}
