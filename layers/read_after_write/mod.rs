//! Makes every read show the controller's own writes and deletes at once, without waiting for the
//! watch to deliver them.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(ReadAfterWriteLayer::new());
//! ```
//!
//! Once a write has returned, no get, list or index lookup by this controller shows an older state
//! of the object, in this reconcile or in any later reconcile. The same holds for the primary that
//! a later reconcile is given. It is therefore safe to create an object with `generateName`, or to
//! keep the ID of an external resource in the status.
//!
//! The layer keeps the response to each write in an *overlay*, which takes precedence over the
//! cache until the watch has caught up. Objects that are read directly from the API server are
//! kept in the overlay too.
//!
//! A write that gets no response, for example after a timeout, may still have been stored. Before
//! the next reconcile of the same primary, the layer reads that write's object from the API server.

mod overlay;
mod unanswered;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use foldhash::HashMap;
use lapstrake::{
    Action, BoxError, Context, Declaration, Next, Object, PassFuture, Phase, Request, Result,
    Snapshot, Stack, Target, Version, Watch,
    read::{Answer, Read, Reader},
    write::{Outcome, Write, Writer, Written},
};
use overlay::{Overlay, State};
use parking_lot::Mutex;
use tower::{Layer, Service};
use unanswered::{Unanswered, catch_up, may_have_been_stored};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "ReadAfterWriteLayer";

/// Makes every read show the controller's own writes, even while the cache lags behind them.
///
/// See the [module documentation](self) for the exact guarantee.
#[derive(Clone, Debug)]
pub struct ReadAfterWriteLayer {
    declaration: Declaration,
}

impl ReadAfterWriteLayer {
    /// Creates the layer. A write that is made while reconciling one primary is also visible to the
    /// reconciles of the controller's other primaries.
    pub fn new() -> Self {
        Self {
            declaration: Declaration::new(NAME),
        }
    }
}

impl Default for ReadAfterWriteLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for ReadAfterWriteLayer {
    type Service = ReadAfterWrite<S>;

    fn layer(&self, inner: S) -> ReadAfterWrite<S> {
        let overlays = Overlays::default();
        let upkeep_overlays = overlays.clone();
        let declaration = self
            .declaration
            .clone()
            .upkeep(move |controller| upkeep_overlays.upkeep(controller));
        declaration.register();
        ReadAfterWrite {
            declaration,
            overlays,
            inner,
        }
    }
}

/// The service that [`ReadAfterWriteLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct ReadAfterWrite<S> {
    declaration: Declaration,
    overlays: Overlays,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for ReadAfterWrite<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.declaration
            .enter(req, |req| self.overlays.clone().run(req, next))
    }
}

/// The overlays of one controller. There is an overlay for each watch that has yet to deliver some
/// of the controller's writes. Clones share the same overlays.
#[derive(Clone, Default)]
struct Overlays {
    by_watch: Arc<Mutex<HashMap<Watch, Overlay>>>,
}

impl Overlays {
    /// Removes the entries that the caches have caught up with, and updates the gauge of entries.
    ///
    /// Each reconcile removes such entries too. This periodic call is still needed because no
    /// reconcile may follow the last write for a deleted primary.
    fn upkeep(&self, controller: &str) {
        let mut overlays = self.by_watch.lock();
        overlays.retain(|watch, overlay| {
            overlay.sweep(watch);
            !overlay.is_empty()
        });
        let entries: usize = overlays.values().map(Overlay::len).sum();
        metrics::describe_gauge!(
            "lapstrake_overlay_entries",
            "Writes that the watches have yet to deliver."
        );
        metrics::gauge!("lapstrake_overlay_entries", "controller" => controller.to_owned())
            .set(entries as f64);
    }

    /// Runs one reconcile with its reads and writes routed through the overlays, and with the
    /// latest known state of its primary.
    async fn run<K: Object>(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        self.by_watch.lock().retain(|watch, overlay| {
            overlay.sweep_if_due(watch);
            !overlay.is_empty()
        });
        self.wrap_reads(&mut req);
        self.wrap_writes(&mut req);

        let cx = req.context().clone();
        if !cx.object_state::<Unanswered>().is_empty() {
            // This path is rare, and boxing it keeps the future of every reconcile small.
            Box::pin(catch_up(&cx)).await?;
        }

        let is_watched = matches!(req.phase(), Phase::Live | Phase::Terminating);
        if is_watched && !self.is_latest(&cx, req.snapshot()) {
            // A primary that has left the controller's selector must not be reconciled.
            let get = cx.get::<K>(cx.primary().key().name()).cached_only();
            let latest = get.snapshot().await?;
            req.advance(latest.as_ref())?;
            if req.phase() == Phase::Gone {
                // The watch has yet to report that the primary is gone. When it does, the queue
                // deals with the deletion, so there is nothing to reconcile now.
                return Ok(Action::Skipped);
            }
        }
        next.run(req).await
    }

    fn wrap_reads<K>(&self, req: &mut Request<K>) {
        let overlays = self.clone();
        let cx = req.context().clone();
        req.wrap_reads(move |read, inner| overlays.clone().read(cx.clone(), inner, read));
    }

    fn wrap_writes<K>(&self, req: &mut Request<K>) {
        let overlays = self.clone();
        let cx = req.context().clone();
        req.wrap_writes(move |write, inner| overlays.clone().write(cx.clone(), inner, write));
    }

    /// Returns `true` if reading the primary again would certainly return `primary`. That is nearly
    /// always so, and this check is cheaper than the read.
    fn is_latest(&self, cx: &Context, primary: &Snapshot) -> bool {
        let key = primary.key();
        let watches = cx.watches(primary.target().kind(), key.namespace());
        let [watch] = watches.as_slice() else {
            return false;
        };
        // The overlay must be checked before the cache. In the other order, the cache could return
        // the old object, the watch could then deliver our write, and another reconcile could
        // remove the write from the overlay before we looked there.
        if let Some(overlay) = self.by_watch.lock().get(watch)
            && overlay.contains(key)
        {
            return false;
        }
        watch.get(key).is_some_and(|cached| {
            cached.version() == primary.version() && cached.uid() == primary.uid()
        })
    }

    /// Performs a read. An answer from a cache is corrected with the overlay, and an answer from
    /// the API server is recorded in the overlays.
    async fn read(self, cx: Context, inner: Reader, read: Read) -> Result<Answer> {
        let Some(watch) = read.watch() else {
            // If a get finds nothing, the objects that we knew of before the request are gone. They
            // are looked up now, because an object that the cache learns of during the request may
            // have been created after the API server answered.
            let known_before = self.known_objects(&cx, &read);
            let answer = inner.send(read).await?;
            self.record_server_answer(&cx, &answer, &known_before);
            return Ok(answer);
        };
        let entries = match self.by_watch.lock().get_mut(watch) {
            Some(overlay) => overlay.entries_for(watch, &read),
            None => HashMap::default(),
        };
        if entries.is_empty() {
            return inner.send(read).await;
        }
        let mut answer = inner.send(read.clone()).await?;
        overlay::merge(entries, &read, &mut answer);
        Ok(answer)
    }

    /// Returns the object that each watch has, in its overlay or else in its cache, under the name
    /// that `read` asks for. Returns nothing if `read` is a list or an index lookup.
    fn known_objects(&self, cx: &Context, read: &Read) -> Vec<(Watch, Snapshot)> {
        let Some(key) = read.key() else {
            return Vec::new();
        };
        let mut known = Vec::new();
        for watch in cx.watches(read.kind(), key.namespace()) {
            let overlaid = match self.by_watch.lock().get(&watch) {
                Some(overlay) => overlay.object(&key),
                None => None,
            };
            if let Some(object) = overlaid.or_else(|| watch.get(&key)) {
                known.push((watch, object));
            }
        }
        known
    }

    /// Records the objects that a read from the API server returned. If it returned none, records
    /// that the objects in `known_before` have been deleted.
    fn record_server_answer(
        &self,
        cx: &Context,
        answer: &Answer,
        known_before: &[(Watch, Snapshot)],
    ) {
        if answer.objects.is_empty() {
            for (watch, object) in known_before {
                self.record(watch, object.target(), object.version(), State::Gone);
            }
        }
        for object in &answer.objects {
            let watches = cx.watches(object.target().kind(), object.key().namespace());
            self.record_object(&watches, object);
        }
    }

    /// Sends a write, and records its result in the overlay of each watch that covers the object.
    async fn write(self, cx: Context, inner: Writer, write: Write) -> Result<Written> {
        let watches = write.watches().to_vec();
        let target = write.target().clone();

        // The write is marked as unanswered before it is sent, because a timeout drops this future
        // and none of the code after the `await` would then run.
        let unanswered = if watches.is_empty() {
            None
        } else {
            let unanswered = cx.object_state::<Unanswered>();
            unanswered.add(target.clone());
            Some(unanswered)
        };

        let epochs_before = sum_of_epochs(&watches);
        let result = inner.send(write).await;
        if sum_of_epochs(&watches) != epochs_before && result.is_ok() {
            // etcd may have been restored from a backup during the request. Only the API server
            // knows whether the restore undid the write, so the object is read from the server and
            // the response is not recorded.
            Box::pin(catch_up(&cx)).await?;
            return result;
        }

        let is_in_doubt = result.as_ref().is_err_and(may_have_been_stored);
        if !is_in_doubt && let Some(unanswered) = &unanswered {
            unanswered.remove_one(&target);
        }
        let written = result?;
        self.record_write(&watches, &written);
        Ok(written)
    }

    /// Records the result of a successful write in the overlay of each of `watches`.
    fn record_write(&self, watches: &[Watch], written: &Written) {
        if written.outcome() == Outcome::Skipped {
            return;
        }
        match written.snapshot() {
            Some(object) => self.record_object(watches, object),
            None => {
                for watch in watches {
                    self.record(watch, written.target(), written.version(), State::Gone);
                }
            }
        }
    }

    /// Records `object` in the overlay of each of `watches`, in the form in which that watch would
    /// cache it.
    fn record_object(&self, watches: &[Watch], object: &Snapshot) {
        for watch in watches {
            let state = match watch.as_cached(object) {
                Some(as_cached) => State::Present(as_cached),
                None => State::Unselected,
            };
            self.record(watch, object.target(), object.version(), state);
        }
    }

    fn record(&self, watch: &Watch, target: &Target, version: &Version, state: State) {
        let mut overlays = self.by_watch.lock();
        let overlay = overlays.entry(watch.clone()).or_default();
        overlay.record(watch, target, version, state);
    }
}

/// Returns a number that changes whenever the earlier resourceVersions of any of `watches` lose
/// their meaning, as they do when etcd is restored from a backup.
fn sum_of_epochs(watches: &[Watch]) -> u64 {
    watches.iter().map(Watch::epoch).sum()
}

impl fmt::Debug for Overlays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.by_watch.lock().keys()).finish()
    }
}
