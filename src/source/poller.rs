use std::{
    any::{Any, TypeId},
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    fmt,
    marker::PhantomData,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, MissedTickBehavior, interval_at, timeout},
};

use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    object::{Key, Object, Snapshot},
    queue::{Lane, SharedQueue, Trigger, after},
    util::table,
};
use tower::BoxError;

/// A fetch gets its period to answer, and at least this long.
const LEAST_LIMIT: Duration = Duration::from_secs(30);
const CONCURRENT_FETCHES: usize = 16;

type Value = Arc<dyn Any + Send + Sync>;
type Fetched = BoxFuture<'static, Result<HashMap<Key, Value>>>;

/// Polls something outside Kubernetes for a `T` that belongs to each primary, and triggers those whose value differs.
///
/// A pass reads the value with [`Context::polled`](crate::Context::polled). A failed fetch keeps the last values and shows in health, and
/// polling goes on. Only a leader polls.
///
/// ```
/// use lapstrake::{Poller, k8s_openapi::api::core::v1::Service, prelude::*};
///
/// #[derive(PartialEq)]
/// struct Record(String);
/// # async fn look_up(_: String) -> Result<Option<Record>> { Ok(None) }
/// let dns = Poller::each("dns", Duration::from_secs(60), |service: Arc<Service>| look_up(service.name_any()));
/// ```
#[must_use = "a poller does nothing until it is given to `Controller::polls`"]
pub struct Poller<K, T> {
    pub(crate) poll: Poll,
    types: PhantomData<fn(&K) -> T>,
}

/// A poller with its types erased.
#[derive(Clone)]
pub(crate) struct Poll {
    pub(crate) name: String,
    pub(crate) period: Duration,
    pub(crate) value_type: TypeId,
    for_each: bool,
    /// Is given a primary if it is for each.
    fetch: Arc<dyn Fn(Option<Snapshot>) -> Fetched + Send + Sync>,
    same: fn(&Value, &Value) -> bool,
}

impl<K: Object, T: PartialEq + Send + Sync + 'static> Poller<K, T> {
    /// One fetch gives the values of all primaries. A primary that it leaves out has none.
    pub fn all<F, E>(
        name: impl Into<String>,
        period: Duration,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<HashMap<Key, T>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::of(name.into(), period, false, move |_| {
            let erase = |values: HashMap<Key, T>| {
                values
                    .into_iter()
                    .map(|(key, value)| (key, Arc::new(value) as Value))
                    .collect()
            };
            fetch()
                .map(move |result| result.map(erase).map_err(Into::into))
                .boxed()
        })
    }

    /// A fetch for each primary, up to 16 at once, for as long as it exists. A pass that finds no answer yet fetches.
    pub fn each<F, E>(
        name: impl Into<String>,
        period: Duration,
        fetch: impl Fn(Arc<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<T>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::of(name.into(), period, true, move |primary| {
            let fetching = primary.map(|primary| {
                primary
                    .decode()
                    .map(|object| (primary.key().clone(), fetch(object)))
            });
            Box::pin(async move {
                let Some((key, fetching)) = fetching.transpose()? else {
                    return Ok(HashMap::new());
                };
                Ok(fetching
                    .await
                    .map_err(Into::into)?
                    .map(|value| (key, Arc::new(value) as Value))
                    .into_iter()
                    .collect())
            })
        })
    }

    fn of(
        name: String,
        period: Duration,
        for_each: bool,
        fetch: impl Fn(Option<Snapshot>) -> Fetched + Send + Sync + 'static,
    ) -> Self {
        let same = |a: &Value, b: &Value| a.downcast_ref::<T>() == b.downcast_ref::<T>();
        Self {
            poll: Poll {
                name,
                period,
                value_type: TypeId::of::<T>(),
                for_each,
                fetch: Arc::new(fetch),
                same,
            },
            types: PhantomData,
        }
    }
}

/// One poller in one run of a controller.
pub(crate) struct PollState {
    pub(crate) poll: Poll,
    cache: watch::Sender<Cache>,
}

#[derive(Default)]
struct Cache {
    cells: HashMap<Key, Cell>,
    /// Counts fetches begun and values written, so that the later always wins.
    clock: u64,
    /// Whether a fetch for all has succeeded.
    whole: bool,
    /// By the primary whose fetch failed, if it is for each.
    failures: BTreeMap<Option<Key>, String>,
}

struct Cell {
    value: Option<Value>,
    as_of: u64,
    /// The primary that it was fetched for, if it is for each.
    uid: Option<Arc<str>>,
}

impl PollState {
    pub(crate) fn new(poll: Poll) -> Self {
        Self {
            poll,
            cache: watch::Sender::default(),
        }
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.cache.borrow().failures.values().next().cloned()
    }

    /// Polls for one term of leadership. What was fetched in an earlier one is forgotten.
    pub(crate) async fn run(&self, queue: &SharedQueue) -> Infallible {
        self.cache.send_modify(|cache| {
            *cache = Cache {
                clock: cache.clock,
                ..Cache::default()
            }
        });
        let first = if self.poll.for_each {
            after(Instant::now(), self.poll.period)
        } else {
            Instant::now()
        };
        let mut ticks = interval_at(first, self.poll.period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (room, mut in_flight, mut fetches) = (
            Semaphore::new(CONCURRENT_FETCHES),
            HashSet::new(),
            FuturesUnordered::new(),
        );
        loop {
            tokio::select! {
                Some(done) = fetches.next() => { in_flight.remove(&done); }
                _ = ticks.tick() => for primary in self.subjects(queue) {
                    let (key, room) = (primary.as_ref().map(|primary| primary.key().clone()), &room);
                    if in_flight.insert(key.clone()) {
                        fetches.push(async move {
                            let _turn = room.acquire().await;
                            if let Err(error) = self.fetch(primary, queue).await {
                                tracing::warn!(%error, "polling goes on");
                            }
                            key
                        });
                    }
                },
            }
        }
    }

    fn subjects(&self, queue: &SharedQueue) -> Vec<Option<Snapshot>> {
        if !self.poll.for_each {
            return vec![None];
        }
        let primaries: HashMap<Key, Snapshot> = queue.with(|queue, _| {
            queue
                .primaries()
                .map(|object| (object.key().clone(), object.clone()))
                .collect()
        });
        self.cache.send_modify(|cache| {
            cache.cells.retain(|key, _| primaries.contains_key(key));
            table::trim(&mut cache.cells);
            cache
                .failures
                .retain(|key, _| key.as_ref().is_some_and(|key| primaries.contains_key(key)));
        });
        primaries.into_values().map(Some).collect()
    }

    async fn fetch(&self, primary: Option<Snapshot>, queue: &SharedQueue) -> Result<(), Error> {
        let (subject, uid) = primary
            .as_ref()
            .map(|primary| (primary.key().clone(), primary.shared_uid().clone()))
            .unzip();
        let began = self.tick();
        let fetching = AssertUnwindSafe(async {
            timeout(
                self.poll.period.max(LEAST_LIMIT),
                (self.poll.fetch)(primary),
            )
            .await?
        });
        let mut values = fetching
            .catch_unwind()
            .await
            .unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()))
            .map_err(|error| {
                let object = format!(
                    "{}{}",
                    self.poll.name,
                    subject
                        .as_ref()
                        .map(|key| format!(" for {key}"))
                        .unwrap_or_default()
                );
                let error = Error::cannot(ErrorKind::Poll, "poll", object, error_chain(&*error));
                self.cache.send_modify(|cache| {
                    _ = cache.failures.insert(subject.clone(), error.to_string())
                });
                error
            })?;

        let mut changed = Vec::new();
        self.cache.send_modify(|cache| {
            let keys: HashSet<Key> = match &subject {
                Some(key) => [key.clone()].into(),
                None => values.keys().chain(cache.cells.keys()).cloned().collect(),
            };
            // A fetch that began before our own write may not show it.
            for key in keys {
                let (value, old) = (
                    values.remove(&key),
                    cache.cells.get(&key).filter(|cell| cell.uid == uid),
                );
                if cache.cells.get(&key).is_some_and(|cell| cell.as_of > began) {
                    continue;
                }
                let differs = match (old.and_then(|cell| cell.value.as_ref()), &value) {
                    (Some(old), Some(new)) => !(self.poll.same)(old, new),
                    (old, new) => old.is_some() != new.is_some(),
                };
                // No pass has seen anything before the first answer.
                changed.extend((differs && (old.is_some() || cache.whole)).then(|| key.clone()));
                if value.is_some() || subject.is_some() {
                    cache.cells.insert(
                        key,
                        Cell {
                            value,
                            as_of: began,
                            uid: uid.clone(),
                        },
                    );
                } else {
                    cache.cells.remove(&key);
                    table::trim(&mut cache.cells);
                }
            }
            cache.failures.remove(&subject);
            cache.whole = subject.is_none();
        });
        queue.update(|queue, now| {
            changed
                .iter()
                .for_each(|key| queue.trigger(key, Trigger::External, Lane::Fresh, now))
        });
        Ok(())
    }

    /// Returns the last value that was found for `primary`, and waits for the first fetch.
    pub(crate) async fn get<T: Send + Sync + 'static>(
        &self,
        primary: &Snapshot,
        queue: &SharedQueue,
    ) -> Result<Option<Arc<T>>, Error> {
        let is_ours = |cell: &Cell| cell.uid.as_deref().is_none_or(|uid| uid == primary.uid());
        if !self.poll.for_each {
            let mut cache = self.cache.subscribe();
            let answered = cache
                .wait_for(|cache| cache.whole || !cache.failures.is_empty())
                .await
                .is_ok_and(|cache| cache.whole);
            if let Some(failure) = self.failure().filter(|_| !answered) {
                return Err(Error::new(ErrorKind::Poll, failure));
            }
        } else if !self
            .cache
            .borrow()
            .cells
            .get(primary.key())
            .is_some_and(is_ours)
        {
            self.fetch(Some(primary.clone()), queue).await?;
        }
        let value = self
            .cache
            .borrow()
            .cells
            .get(primary.key())
            .filter(|cell| is_ours(cell))
            .and_then(|cell| cell.value.clone());
        Ok(value.and_then(|value| value.downcast().ok()))
    }

    /// Records a value that a reconcile of `primary` has just written to the polled system.
    pub(crate) fn set<T: Send + Sync + 'static>(&self, primary: &Snapshot, value: Option<T>) {
        let uid = self.poll.for_each.then(|| primary.shared_uid().clone());
        let cell = Cell {
            value: value.map(|value| Arc::new(value) as Value),
            as_of: self.tick(),
            uid,
        };
        self.cache
            .send_modify(|cache| _ = cache.cells.insert(primary.key().clone(), cell));
    }

    fn tick(&self) -> u64 {
        let mut now = 0;
        self.cache
            .send_modify(|cache| (cache.clock, now) = (cache.clock + 1, cache.clock + 1));
        now
    }
}

impl<K, T> fmt::Debug for Poller<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller")
            .field("name", &self.poll.name)
            .finish_non_exhaustive()
    }
}
