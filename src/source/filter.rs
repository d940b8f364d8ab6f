use std::{fmt, marker::PhantomData, sync::Arc};

use crate::{
    cache::guarded,
    object::{AnyObject, Snapshot},
};

/// Says which changes to an object are worth a pass. The cache takes them all, whatever it says.
///
/// No filter is asked about a creation, a deletion, a new uid, the start of termination, the loss of a finalizer, or a
/// secondary's move from one primary to another.
///
/// ```
/// use lapstrake::{Filter, k8s_openapi::api::apps::v1::Deployment};
///
/// let ready = |app: &Deployment| app.status.as_ref().and_then(|status| status.ready_replicas);
/// let filter = Filter::generation().or(Filter::labels()).or(Filter::new(move |old, new| ready(old) != ready(new)));
/// ```
pub struct Filter<K> {
    pub(super) passes: Arc<Passes>,
    object: PhantomData<fn(&K)>,
}

pub(super) type Passes = dyn Fn(&Snapshot, &Snapshot) -> bool + Send + Sync;

impl<K: AnyObject> Filter<K> {
    /// Passes a change from `old` to `new` if `passes(old, new)`. One that does not decode passes too.
    pub fn new(passes: impl Fn(&K, &K) -> bool + Send + Sync + 'static) -> Self {
        Self::of(move |old, new| {
            guarded(new, "filter", || Ok(passes(&old.decode()?, &new.decode()?))).unwrap_or(true)
        })
    }

    /// Passes a new generation or, for a kind that keeps none, a change outside metadata and status.
    pub fn generation() -> Self {
        Self::of(|old, new| !old.asks_the_same_as(new))
    }

    /// Passes a change of labels.
    pub fn labels() -> Self {
        Self::of(|old, new| old.labels() != new.labels())
    }

    /// Passes a change of annotations.
    pub fn annotations() -> Self {
        Self::of(|old, new| old.annotations() != new.annotations())
    }

    /// Passes what either passes.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self::of(move |old, new| (self.passes)(old, new) || (other.passes)(old, new))
    }

    /// Passes what both pass.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self::of(move |old, new| (self.passes)(old, new) && (other.passes)(old, new))
    }

    fn of(passes: impl Fn(&Snapshot, &Snapshot) -> bool + Send + Sync + 'static) -> Self {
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
