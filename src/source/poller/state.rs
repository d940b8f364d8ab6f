//! Runs a poller, and stores the values that it has fetched.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, MissedTickBehavior, interval_at, timeout},
};
use tower::BoxError;

use super::{Poll, Value};
use crate::{
    error::{Error, ErrorKind, error_chain},
    object::{Key, Snapshot},
    queue::{Lane, SharedQueue, Trigger, after},
    util::table,
};

/// A fetch times out after the poller's period, or after this long if the period is shorter.
const MIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How many periodic fetches of one poller run at once.
const CONCURRENT_FETCHES: usize = 16;

/// One poller and its fetched values, in one run of a controller.
pub(crate) struct PollState {
    pub(crate) poll: Poll,
    /// The values are in a channel so that a reconcile can wait for the first fetch.
    cache: watch::Sender<Cache>,
}

/// The latest results of one poller.
#[derive(Default)]
struct Cache {
    entries: HashMap<Key, Entry>,
    /// A logical clock, which advances when a fetch begins and when a reconcile sets a value. It
    /// ensures that a slow fetch cannot overwrite a value that was obtained later.
    clock: u64,
    /// Whether a fetch for all primaries has succeeded. A key with no entry then has no value.
    is_complete: bool,
    /// The error message of each fetch that failed and has not succeeded since. The key is that of
    /// the primary, or `None` for the fetch for all primaries.
    failures: BTreeMap<Option<Key>, String>,
}

/// What a poller knows about one primary.
struct Entry {
    /// The value, or `None` if the polled system is known to have none for this primary.
    value: Option<Value>,
    /// The time on [`Cache::clock`] when the value's fetch began, or when a reconcile set it.
    as_of: u64,
    /// The uid of the primary, if the poller fetches for each primary. A primary that is deleted
    /// and created again then does not inherit the value.
    uid: Option<Arc<str>>,
}

/// Identifies one fetch. `key` and `uid` are `None` if the fetch is for all primaries.
struct FetchInfo {
    key: Option<Key>,
    uid: Option<Arc<str>>,
    /// The time on [`Cache::clock`] when the fetch began.
    began: u64,
}

impl PollState {
    pub(crate) fn new(poll: Poll) -> Self {
        Self {
            poll,
            cache: watch::Sender::default(),
        }
    }

    /// Returns the error message of a fetch that is currently failing, if there is one.
    pub(crate) fn failure(&self) -> Option<String> {
        self.cache.borrow().failures.values().next().cloned()
    }

    /// Polls until the future is dropped, which happens when this replica stops being the leader.
    ///
    /// Values from an earlier term as leader are forgotten first.
    pub(crate) async fn run(&self, queue: &SharedQueue) -> Infallible {
        self.cache.send_modify(|cache| {
            *cache = Cache {
                clock: cache.clock,
                ..Cache::default()
            }
        });
        // A poller that fetches for each primary leaves the first fetches to the reconciles.
        let first_tick = if self.poll.is_per_primary {
            after(Instant::now(), self.poll.period)
        } else {
            Instant::now()
        };
        let mut ticks = interval_at(first_tick, self.poll.period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

        let permits = Semaphore::new(CONCURRENT_FETCHES);
        let mut in_flight = HashSet::new();
        let mut fetches = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(key) = fetches.next() => {
                    in_flight.remove(&key);
                }
                _ = ticks.tick() => {
                    for primary in self.begin_round(queue) {
                        let key = primary.as_ref().map(|primary| primary.key().clone());
                        // A fetch that is still running from an earlier round is not repeated.
                        if in_flight.insert(key.clone()) {
                            let fetch = self.fetch_with_permit(primary, queue, &permits);
                            fetches.push(fetch.map(move |()| key));
                        }
                    }
                }
            }
        }
    }

    /// Returns the argument of each fetch in one round of polling: every primary, or a single
    /// `None` if one fetch covers all primaries.
    ///
    /// In the first case, the values and failures of primaries that are gone are also forgotten.
    fn begin_round(&self, queue: &SharedQueue) -> Vec<Option<Snapshot>> {
        if !self.poll.is_per_primary {
            return vec![None];
        }
        let primaries: HashMap<Key, Snapshot> = queue.with(|queue, _| {
            queue
                .primaries()
                .map(|object| (object.key().clone(), object.clone()))
                .collect()
        });
        self.cache.send_modify(|cache| {
            cache.entries.retain(|key, _| primaries.contains_key(key));
            table::trim(&mut cache.entries);
            cache
                .failures
                .retain(|key, _| key.as_ref().is_some_and(|key| primaries.contains_key(key)));
        });
        primaries.into_values().map(Some).collect()
    }

    /// Makes one of the periodic fetches once a permit is free, and logs a failure.
    async fn fetch_with_permit(
        &self,
        primary: Option<Snapshot>,
        queue: &SharedQueue,
        permits: &Semaphore,
    ) {
        let _permit = permits.acquire().await;
        if let Err(error) = self.fetch(primary, queue).await {
            tracing::warn!(%error, "polling goes on");
        }
    }

    /// Fetches the value of `primary`, or of all primaries if that is `None`. Stores the outcome,
    /// and triggers the primaries whose values changed.
    async fn fetch(&self, primary: Option<Snapshot>, queue: &SharedQueue) -> Result<(), Error> {
        let info = FetchInfo {
            key: primary.as_ref().map(|primary| primary.key().clone()),
            uid: primary.as_ref().map(|primary| primary.shared_uid().clone()),
            began: self.advance_clock(),
        };
        let values = match self.call_fetch_function(primary).await {
            Ok(values) => values,
            Err(cause) => return Err(self.record_failure(info.key, &cause)),
        };
        let mut changed = Vec::new();
        self.cache
            .send_modify(|cache| changed = cache.store(&self.poll, &info, values));
        let lane = Lane::for_change_to(changed.len());
        queue.update(|queue, now| {
            for key in &changed {
                queue.trigger(key, Trigger::External, lane, now);
            }
        });
        Ok(())
    }

    /// Runs the user's fetch function, and turns a time-out or a panic into an error.
    async fn call_fetch_function(
        &self,
        primary: Option<Snapshot>,
    ) -> Result<HashMap<Key, Value>, BoxError> {
        let limit = self.poll.period.max(MIN_TIMEOUT);
        // The function is called inside the block, so that a panic in the call is caught too.
        let fetching = async { timeout(limit, (self.poll.fetch)(primary)).await? };
        match AssertUnwindSafe(fetching).catch_unwind().await {
            Ok(result) => result,
            Err(payload) => Err(Error::from_panic(&*payload).into()),
        }
    }

    /// Records that the fetch for the primary at `key`, or for all primaries, has failed. Returns
    /// the error to report.
    fn record_failure(&self, key: Option<Key>, cause: &BoxError) -> Error {
        let subject = match &key {
            Some(key) => format!("{} for {key}", self.poll.name),
            None => self.poll.name.clone(),
        };
        let error = Error::cannot(ErrorKind::Poll, "poll", subject, error_chain(&**cause));
        self.cache.send_modify(|cache| {
            cache.failures.insert(key, error.to_string());
        });
        error
    }

    /// Returns the latest value for `primary`. If nothing has been fetched for the primary yet,
    /// this waits for the first fetch.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::Poll`] if no fetch has succeeded yet and the latest one failed.
    pub(crate) async fn get<T: Send + Sync + 'static>(
        &self,
        primary: &Snapshot,
        queue: &SharedQueue,
    ) -> Result<Option<Arc<T>>, Error> {
        if self.poll.is_per_primary {
            let is_known = self.cache.borrow().entry_of(primary).is_some();
            if !is_known {
                self.fetch(Some(primary.clone()), queue).await?;
            }
        } else {
            self.wait_for_first_fetch().await?;
        }
        let value = self
            .cache
            .borrow()
            .entry_of(primary)
            .and_then(|entry| entry.value.clone());
        Ok(value.and_then(|value| value.downcast().ok()))
    }

    /// Waits until a fetch for all primaries has ended, and fails if none has succeeded so far.
    async fn wait_for_first_fetch(&self) -> Result<(), Error> {
        let mut cache = self.cache.subscribe();
        let has_succeeded = cache
            .wait_for(|cache| cache.is_complete || !cache.failures.is_empty())
            .await
            .is_ok_and(|cache| cache.is_complete);
        if !has_succeeded && let Some(failure) = self.failure() {
            return Err(Error::new(ErrorKind::Poll, failure));
        }
        Ok(())
    }

    /// Records a value that a reconcile of `primary` has just written to the polled system.
    pub(crate) fn set<T: Send + Sync + 'static>(&self, primary: &Snapshot, value: Option<T>) {
        let is_per_primary = self.poll.is_per_primary;
        let entry = Entry {
            value: value.map(|value| Arc::new(value) as Value),
            as_of: self.advance_clock(),
            uid: is_per_primary.then(|| primary.shared_uid().clone()),
        };
        self.cache.send_modify(|cache| {
            cache.entries.insert(primary.key().clone(), entry);
        });
    }

    /// Advances [`Cache::clock`], and returns the new time.
    fn advance_clock(&self) -> u64 {
        let mut now = 0;
        self.cache.send_modify(|cache| {
            cache.clock += 1;
            now = cache.clock;
        });
        now
    }
}

impl Cache {
    /// Returns the entry for `primary`, unless the entry belongs to another uid with the same key.
    fn entry_of(&self, primary: &Snapshot) -> Option<&Entry> {
        self.entries
            .get(primary.key())
            .filter(|entry| entry.uid.as_deref().is_none_or(|uid| uid == primary.uid()))
    }

    /// Stores the `values` from a successful fetch, and returns the keys of the primaries that must
    /// be reconciled because their values changed.
    fn store(
        &mut self,
        poll: &Poll,
        fetch: &FetchInfo,
        mut values: HashMap<Key, Value>,
    ) -> Vec<Key> {
        // A fetch for all primaries also covers the known keys that it leaves out.
        let covered_keys: HashSet<Key> = match &fetch.key {
            Some(key) => [key.clone()].into(),
            None => values.keys().chain(self.entries.keys()).cloned().collect(),
        };
        let mut changed = Vec::new();
        for key in covered_keys {
            let value = values.remove(&key);
            let old = self.entries.get(&key);
            // The entry is newer than this fetch. For example, a reconcile wrote to the polled
            // system after the fetch began, and the fetch may not show that write.
            if old.is_some_and(|old| old.as_of > fetch.began) {
                continue;
            }
            let old = old.filter(|old| old.uid == fetch.uid);
            let differs = match (old.and_then(|old| old.value.as_ref()), &value) {
                (Some(old), Some(new)) => !(poll.values_equal)(old, new),
                (old, new) => old.is_some() != new.is_some(),
            };
            // Reconciles wait for the first result, so that result is never news to them.
            let is_first_result = old.is_none() && !self.is_complete;
            if differs && !is_first_result {
                changed.push(key.clone());
            }
            // After a fetch for one primary, an entry with no value shows that the fetch was made.
            if value.is_some() || fetch.key.is_some() {
                let entry = Entry {
                    value,
                    as_of: fetch.began,
                    uid: fetch.uid.clone(),
                };
                self.entries.insert(key, entry);
            } else {
                self.entries.remove(&key);
                table::trim(&mut self.entries);
            }
        }
        self.failures.remove(&fetch.key);
        self.is_complete = fetch.key.is_none();
        changed
    }
}
