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
//! When a create ends with no answer, it may have landed. That primary's next pass first asks the server.

mod overlay;

use std::{
    collections::HashMap,
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use kube::api::DynamicObject;
use lapstrake::{
    Action, BoxError, Context, Declaration, Error, ErrorKind, Next, Object, PassFuture, Phase, Request, Result,
    Snapshot, Stack, Target, Watch,
    read::{Found, Read, Reader},
    write::{Body, Outcome, Write, Writer, Written},
};
use overlay::Overlay;
use parking_lot::Mutex;
use tower::{Layer, Service, service_fn};

/// Lays our writes over the caches. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct ReadAfterWriteLayer {
    declaration: Declaration,
}

impl ReadAfterWriteLayer {
    /// A layer whose overlay all of a controller's primaries share.
    pub fn new() -> Self {
        Self { declaration: Declaration::new("ReadAfterWriteLayer") }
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
        self.declaration.register();
        ReadAfterWrite { layer: self.clone(), overlays: Overlays::default(), inner }
    }
}

/// The service of a [`ReadAfterWriteLayer`].
#[derive(Clone, Debug)]
pub struct ReadAfterWrite<S> {
    layer: ReadAfterWriteLayer,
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
        self.layer.declaration.enter(req, |req| self.overlays.clone().run(req, next))
    }
}

/// An overlay for each watch that is behind our writes.
#[derive(Clone, Default)]
struct Overlays(Arc<Mutex<HashMap<Watch, Overlay>>>);

/// A primary's creates that have been sent and not answered.
#[derive(Default)]
struct Unanswered(Mutex<Vec<Target>>);

impl Overlays {
    async fn run<K: Object>(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        self.0.lock().retain(|watch, overlay| overlay.sweep(watch));
        let (outer, overlays) = (req.context().clone(), self.clone());
        req.wrap_reads(|inner| service_fn(move |read| overlays.clone().read(outer.clone(), inner.clone(), read)));
        let outer = req.context().clone();
        req.wrap_writes(|inner| service_fn(move |write| self.clone().write(outer.clone(), inner.clone(), write)));

        let cx = req.context().clone();
        catch_up(&cx).await?;
        if req.phase() != Phase::Gone {
            req.advance(cx.get::<K>(cx.primary().key().name()).snapshot().await?.as_ref())?;
            // Its deletion is on its way through the watch, and ends it in the queue.
            if req.phase() == Phase::Gone {
                return Ok(Action::Skipped);
            }
        }
        next.run(req).await
    }

    async fn read(self, cx: Context, inner: Reader, read: Read) -> Result<Found> {
        let Some(watch) = read.watch() else {
            let found = inner.send(read).await?;
            for object in &found.objects {
                self.record_object(&cx.watches(object.target().kind(), object.key().namespace()), object);
            }
            return Ok(found);
        };
        let entries = self.0.lock().get_mut(watch).map(|overlay| overlay.entries_for(watch, &read)).unwrap_or_default();
        let mut found = inner.send(read.clone()).await?;
        overlay::merge(entries, &read, &mut found);
        Ok(found)
    }

    async fn write(self, cx: Context, inner: Writer, write: Write) -> Result<Written> {
        let (watches, target) = (write.watches().to_vec(), write.target().clone());
        let may_create = !watches.is_empty()
            && (matches!(write.body(), Body::Create(_))
                || matches!(write.body(), Body::Apply(_)) && write.live().is_none());
        // Noted beforehand, since a time-out drops this future.
        let unanswered = may_create.then(|| cx.object_state::<Unanswered>());
        unanswered.iter().for_each(|unanswered| unanswered.0.lock().push(target.clone()));
        let result = inner.send(write).await;
        if let Some(unanswered) = unanswered.filter(|_| !result.as_ref().is_err_and(may_have_landed)) {
            unanswered.remove(&target);
        }

        let written = result?;
        match (written.snapshot(), written.target().uid()) {
            _ if written.outcome() == Outcome::Skipped => {}
            (Some(object), _) => self.record_object(&watches, object),
            (None, Some(uid)) => {
                for watch in &watches {
                    self.0.lock().entry(watch.clone()).or_default().record(
                        watch,
                        written.target().key(),
                        uid,
                        written.version(),
                        None,
                    );
                }
            }
            (None, None) => {}
        }
        Ok(written)
    }

    fn record_object(&self, watches: &[Watch], object: &Snapshot) {
        for watch in watches.iter().filter(|watch| watch.selects(object)) {
            let mut overlays = self.0.lock();
            overlays.entry(watch.clone()).or_default().record(
                watch,
                object.key(),
                object.uid(),
                object.version(),
                Some(object),
            );
        }
    }
}

impl Unanswered {
    fn remove(&self, target: &Target) {
        let mut targets = self.0.lock();
        if let Some(place) = targets.iter().rposition(|other| other == target) {
            targets.swap_remove(place);
        }
    }
}

/// Only a refusal is certain. A 5xx may come from a proxy, or after the write was stored.
fn may_have_landed(error: &BoxError) -> bool {
    error.downcast_ref::<Error>().is_none_or(|error| {
        error.kind() == ErrorKind::Unreachable || error.status().is_some_and(|status| status.code >= 500)
    })
}

/// Reads from the server whatever unanswered creates may have made, which puts it in the overlay.
async fn catch_up(cx: &Context) -> Result<(), Error> {
    let unanswered = cx.object_state::<Unanswered>();
    loop {
        let Some(target) = unanswered.0.lock().last().cloned() else { return Ok(()) };
        let (kind, namespace) = (target.kind(), target.key().namespace().unwrap_or_default());
        match target.key().name() {
            "" => {
                drop(cx.list::<DynamicObject>().of_kind(kind).in_namespace(namespace).from_server().snapshots().await?)
            }
            name => drop(
                cx.get::<DynamicObject>(name).of_kind(kind).in_namespace(namespace).from_server().snapshot().await?,
            ),
        }
        unanswered.0.lock().retain(|other| *other != target);
    }
}

impl fmt::Debug for Overlays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.lock().keys()).finish()
    }
}
