//! Pollers, which trigger reconciles when something outside Kubernetes changes.

mod state;

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    fmt,
    marker::PhantomData,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use tower::BoxError;

use crate::{
    error::Result,
    object::{Key, Object, Snapshot},
};
pub(crate) use state::PollState;

/// A polled value with its type erased.
type Value = Arc<dyn Any + Send + Sync>;

/// A fetch in progress, which yields the value of each primary that has one.
type Fetch = BoxFuture<'static, Result<HashMap<Key, Value>>>;

/// Polls a system outside Kubernetes for a value of type `T` for each primary, and triggers the
/// primaries whose values change.
///
/// A reconcile reads its primary's value with [`Context::polled`](crate::Context::polled). If a
/// fetch fails, the last values are kept, the failure shows in the operator's health, and polling
/// continues. A fetch times out after one period, or after 30 seconds if that is longer. Only the
/// leader polls.
///
/// ```
/// use lapstrake::{Poller, k8s_openapi::api::core::v1::Service, prelude::*};
///
/// #[derive(PartialEq)]
/// struct Record(String);
/// # async fn look_up(_: String) -> Result<Option<Record>> { Ok(None) }
///
/// let dns = Poller::each("dns", Duration::from_secs(60), |service: Arc<Service>| {
///     look_up(service.name_any())
/// });
/// ```
#[must_use = "a poller does nothing until it is given to `Controller::polls`"]
pub struct Poller<K, T> {
    pub(crate) poll: Poll,
    types: PhantomData<fn(&K) -> T>,
}

/// A [`Poller`] with its types erased.
#[derive(Clone)]
pub(crate) struct Poll {
    pub(crate) name: String,
    pub(crate) period: Duration,
    /// The type of the polled values, by which a reconcile says which poller it wants to read.
    pub(crate) value_type: TypeId,
    /// Whether each primary has its own fetch, as opposed to one fetch for all primaries.
    is_per_primary: bool,
    /// Starts a fetch. The argument is the primary if `is_per_primary` is set, or else `None`.
    fetch: Arc<dyn Fn(Option<Snapshot>) -> Fetch + Send + Sync>,
    /// Compares two values with the `PartialEq` of their real type.
    values_equal: fn(&Value, &Value) -> bool,
}

impl<K: Object, T: PartialEq + Send + Sync + 'static> Poller<K, T> {
    /// Creates a poller that calls `fetch` once every `period` to get the values of all primaries.
    ///
    /// A primary whose key is not in the returned map has no value.
    pub fn all<F, E>(
        name: impl Into<String>,
        period: Duration,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<HashMap<Key, T>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::erased(name.into(), period, false, move |_| {
            let fetching = fetch();
            Box::pin(async move {
                let values = fetching.await.map_err(Into::into)?;
                Ok(erase_values(values))
            })
        })
    }

    /// Creates a poller that calls `fetch` for each existing primary once every `period`.
    ///
    /// Up to 16 of these periodic fetches run at once. A reconcile that reads a value which has not
    /// been fetched yet calls `fetch` itself.
    pub fn each<F, E>(
        name: impl Into<String>,
        period: Duration,
        fetch: impl Fn(Arc<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<T>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::erased(name.into(), period, true, move |primary| {
            let Some(primary) = primary else {
                return ready(Ok(HashMap::new())).boxed();
            };
            let fetching = match primary.decode() {
                Ok(object) => fetch(object),
                Err(error) => return ready(Err(error.into())).boxed(),
            };
            let key = primary.key().clone();
            Box::pin(async move {
                let value = fetching.await.map_err(Into::into)?;
                Ok(erase_values(value.map(|value| (key, value))))
            })
        })
    }

    fn erased(
        name: String,
        period: Duration,
        is_per_primary: bool,
        fetch: impl Fn(Option<Snapshot>) -> Fetch + Send + Sync + 'static,
    ) -> Self {
        let poll = Poll {
            name,
            period,
            value_type: TypeId::of::<T>(),
            is_per_primary,
            fetch: Arc::new(fetch),
            values_equal: |a, b| a.downcast_ref::<T>() == b.downcast_ref::<T>(),
        };
        Self {
            poll,
            types: PhantomData,
        }
    }
}

fn erase_values<T: Send + Sync + 'static>(
    values: impl IntoIterator<Item = (Key, T)>,
) -> HashMap<Key, Value> {
    values
        .into_iter()
        .map(|(key, value)| (key, Arc::new(value) as Value))
        .collect()
}

impl<K, T> fmt::Debug for Poller<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller")
            .field("name", &self.poll.name)
            .finish_non_exhaustive()
    }
}
