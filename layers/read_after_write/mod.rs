//! Makes every read show our own writes and deletes at once, without waiting for the watch.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(ReadAfterWriteLayer::new());
//! ```
//!
//! Once a write returns, no get, list or index lookup of this controller shows anything older, in this pass or a later
//! one, and neither does a later pass's own object. So it is safe to create a child with a generated name, or to keep
//! an id in the status. What a read from the server returns is kept in the same way.
//!
//! When a write ends with no answer, it may have landed. That primary's next pass first asks the server.

mod overlay;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use foldhash::HashMap;
use kube::api::DynamicObject;
use lapstrake::{
    Action, BoxError, Context, Declaration, Error, ErrorKind, Next, Object, PassFuture, Phase,
    Request, Result, Snapshot, Stack, Target, Version, Watch,
    read::{Answer, Read, Reader},
    write::{Outcome, Write, Writer, Written},
};
use overlay::{Overlay, State};
use parking_lot::Mutex;
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "ReadAfterWriteLayer";

/// Lays our writes over the caches. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct ReadAfterWriteLayer {
    declaration: Declaration,
}

impl ReadAfterWriteLayer {
    /// A layer whose overlay all of a controller's primaries share.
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
        let kept = overlays.clone();
        let declaration = self
            .declaration
            .clone()
            .upkeep(move |controller| kept.keep_up(controller));
        declaration.register();
        ReadAfterWrite {
            declaration,
            overlays,
            inner,
        }
    }
}

/// The service of a [`ReadAfterWriteLayer`].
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

/// An overlay for each watch that is behind our writes.
#[derive(Clone, Default)]
struct Overlays(Arc<Mutex<HashMap<Watch, Overlay>>>);

/// A primary's writes that have been sent and not answered.
#[derive(Default)]
struct Unanswered(Mutex<Vec<Target>>);

impl Overlays {
    /// Passes sweep too, but the last write of a primary that is gone has none after it.
    fn keep_up(&self, controller: &str) {
        let mut overlays = self.0.lock();
        overlays.retain(|watch, overlay| overlay.sweep_now(watch));
        let entries: usize = overlays.values().map(Overlay::size).sum();
        metrics::describe_gauge!(
            "lapstrake_overlay_entries",
            "Writes that the watches have yet to deliver."
        );
        metrics::gauge!("lapstrake_overlay_entries", "controller" => controller.to_owned())
            .set(entries as f64);
    }

    async fn run<K: Object>(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        self.0.lock().retain(|watch, overlay| overlay.sweep(watch));
        let (outer, overlays) = (req.context().clone(), self.clone());
        req.wrap_reads(move |read, inner| overlays.clone().read(outer.clone(), inner, read));
        let (outer, overlays) = (req.context().clone(), self.clone());
        req.wrap_writes(move |write, inner| overlays.clone().write(outer.clone(), inner, write));

        let cx = req.context().clone();
        if !cx.object_state::<Unanswered>().0.lock().is_empty() {
            Box::pin(catch_up(&cx)).await?;
        }
        if matches!(req.phase(), Phase::Live | Phase::Terminating)
            && !self.is_latest(&cx, req.snapshot())
        {
            req.advance(
                cx.get::<K>(cx.primary().key().name())
                    .snapshot()
                    .await?
                    .as_ref(),
            )?;
            // Its departure is on its way through the watch, and ends it in the queue.
            if req.phase() == Phase::Gone {
                return Ok(Action::Skipped);
            }
        }
        next.run(req).await
    }

    /// Whether a read would only give `primary` again, as it nearly always would. The overlay is asked first: an entry
    /// that is swept in between was swept because the cache has it.
    fn is_latest(&self, cx: &Context, primary: &Snapshot) -> bool {
        let key = primary.key();
        let [watch] = &cx.watches(primary.target().kind(), key.namespace())[..] else {
            return false;
        };
        let is_overlaid = self
            .0
            .lock()
            .get(watch)
            .is_some_and(|overlay| overlay.has(key));
        !is_overlaid
            && watch.get(key).is_some_and(|cached| {
                cached.version() == primary.version() && cached.uid() == primary.uid()
            })
    }

    async fn read(self, cx: Context, inner: Reader, read: Read) -> Result<Answer> {
        let Some(watch) = read.watch() else {
            // What the cache showed before a get that finds nothing is gone. What it learns later may be new.
            let mut shown = Vec::new();
            if let Some(key) = read.key() {
                for watch in cx.watches(read.kind(), key.namespace()) {
                    let overlaid = self
                        .0
                        .lock()
                        .get(&watch)
                        .and_then(|overlay| overlay.object(&key));
                    shown.extend(
                        overlaid
                            .or_else(|| watch.get(&key))
                            .map(|object| (watch, object)),
                    );
                }
            }
            let found = inner.send(read).await?;
            for (watch, object) in shown.iter().filter(|_| found.objects.is_empty()) {
                self.record(watch, object.target(), object.version(), State::Gone);
            }
            for object in &found.objects {
                self.record_object(
                    &cx.watches(object.target().kind(), object.key().namespace()),
                    object,
                );
            }
            return Ok(found);
        };
        let entries = self
            .0
            .lock()
            .get_mut(watch)
            .map(|overlay| overlay.entries_for(watch, &read))
            .unwrap_or_default();
        if entries.is_empty() {
            return inner.send(read).await;
        }
        let mut found = inner.send(read.clone()).await?;
        overlay::merge(entries, &read, &mut found);
        Ok(found)
    }

    async fn write(self, cx: Context, inner: Writer, write: Write) -> Result<Written> {
        let (watches, target) = (write.watches().to_vec(), write.target().clone());
        // Noted beforehand, since a time-out drops this future.
        let unanswered = (!watches.is_empty()).then(|| cx.object_state::<Unanswered>());
        unanswered
            .iter()
            .for_each(|unanswered| unanswered.0.lock().push(target.clone()));
        let epochs = || watches.iter().map(Watch::epoch).sum::<u64>();
        let (before, result) = (epochs(), inner.send(write).await);
        // etcd was restored meanwhile, and only the server knows on which side of that the write fell.
        if epochs() != before && result.is_ok() {
            Box::pin(catch_up(&cx)).await?;
            return result;
        }
        if let Some(unanswered) =
            unanswered.filter(|_| !result.as_ref().is_err_and(may_have_landed))
        {
            unanswered.remove(&target);
        }

        let written = result?;
        match written.snapshot() {
            _ if written.outcome() == Outcome::Skipped => {}
            Some(object) => self.record_object(&watches, object),
            None => watches.iter().for_each(|watch| {
                self.record(watch, written.target(), written.version(), State::Gone)
            }),
        }
        Ok(written)
    }

    fn record_object(&self, watches: &[Watch], object: &Snapshot) {
        for watch in watches {
            self.record(
                watch,
                object.target(),
                object.version(),
                watch.as_cached(object).map_or(State::Unselected, State::At),
            );
        }
    }

    fn record(&self, watch: &Watch, target: &Target, version: &Version, state: State) {
        self.0
            .lock()
            .entry(watch.clone())
            .or_default()
            .record(watch, target, version, state);
    }
}

impl Unanswered {
    fn remove(&self, target: &Target) {
        let mut targets = self.0.lock();
        if let Some(place) = targets.iter().rposition(|other| other == target) {
            targets.swap_remove(place);
        }
        if targets.is_empty() {
            targets.shrink_to_fit();
        }
    }
}

/// Only a refusal is certain. A 5xx may come from a proxy, or after the write was stored.
fn may_have_landed(error: &BoxError) -> bool {
    error.downcast_ref::<Error>().is_none_or(|error| {
        error.kind() == ErrorKind::Unreachable
            || error.status().is_some_and(|status| status.code >= 500)
    })
}

/// Reads from the server whatever unanswered writes may have changed, which puts it in the overlay.
async fn catch_up(cx: &Context) -> Result<(), Error> {
    let unanswered = cx.object_state::<Unanswered>();
    loop {
        let Some(target) = unanswered.0.lock().last().cloned() else {
            return Ok(());
        };
        let (kind, namespace) = (target.kind(), target.key().namespace().unwrap_or_default());
        let list = || {
            cx.list::<DynamicObject>()
                .of_kind(kind)
                .in_namespace(namespace)
                .from_server()
                .snapshots()
        };
        let read = match target.key().name() {
            "" => list().await.map(drop),
            name => cx
                .get::<DynamicObject>(name)
                .of_kind(kind)
                .in_namespace(namespace)
                .from_server()
                .snapshot()
                .await
                .map(drop),
        };
        // Whoever may watch may list.
        let read = if read
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::Forbidden)
        {
            list().await.map(drop)
        } else {
            read
        };
        match read {
            Err(error)
                if !matches!(error.kind(), ErrorKind::UnknownKind | ErrorKind::Forbidden) =>
            {
                // The retry layer is usually below this one, and will not see the failure.
                cx.retry_after(Some(Duration::from_millis(250 << cx.attempt().min(6))));
                return Err(error);
            }
            // Waiting would hold the primary up for good, its deletion included.
            Err(error) => tracing::warn!(%error, "going on without knowing whether a write landed"),
            Ok(()) => {}
        }
        unanswered.0.lock().retain(|other| *other != target);
    }
}

impl fmt::Debug for Overlays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.lock().keys()).finish()
    }
}
