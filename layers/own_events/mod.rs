//! One pass per change: skips writes that would change nothing, and passes that only our own writes triggered.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(ReadAfterWriteLayer::new()).layer(OwnEventsLayer::new());
//! ```
//!
//! Each write can choose its [`Mode`] and its [`Matcher`]:
//!
//! ```
//! use lapstrake::{k8s_openapi::api::apps::v1::Deployment, layers::own_events::Standard, prelude::*};
//!
//! # async fn example(cx: Context, app: Deployment) -> Result<()> {
//! cx.apply_owned(app.clone()).mode(Mode::CacheOnly).await?;
//! cx.apply_owned(app.clone()).matcher(Standard::new().ignore("/spec/replicas")).await?;
//! cx.apply_owned(app).matcher(|wanted: &Deployment, live: &Deployment| wanted.labels() == live.labels()).await?;
//! # Ok(()) }
//! ```
//!
//! An echo is dropped only on proof that it is ours, so no mode can lose another writer's change. Proof is kept for
//! each primary, so a secondary that several share still triggers the others. A write that changes the primary's own
//! spec brings one more pass, since the layers that ran before it saw the old one.
//!
//! When someone undoes the same write five times running, the layer names their field manager in a warning. It then
//! answers their changes after a delay, which doubles from 1 s to 5 min.

mod echoes;
mod fight;
mod matcher;
mod memory;

use std::{
    future::ready,
    sync::Arc,
    task::{self, Poll},
};

use echoes::Echoes;
use fight::Fights;
use futures::FutureExt;
use lapstrake::{
    Action, BoxError, Context, Declaration, Next, PassFuture, Request, Result, Snapshot, Stack,
    Target, Watch,
    write::{Body, Write, WriteCall, Writer, Written},
};
use matcher::Chosen;
pub use matcher::{Matcher, Standard};
use memory::Memory;
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "OwnEventsLayer";

const ECHOES: &str = "lapstrake_echoes_dropped_total";
const FIGHTS: &str = "lapstrake_fights_total";

fn count(name: &'static str, controller: &str, more: usize) {
    metrics::counter!(name, "controller" => controller.to_owned()).increment(more as u64);
}

/// How a write is treated.
///
/// | Mode | Skips a write that matches | Lock | Its echo |
/// |---|---|---|---|
/// | `MatchAndFilter` | yes | ours, unseen by the caller | is dropped |
/// | `OptimisticLock` | yes | the caller's | is dropped |
/// | `CacheOnly` | only if given a matcher | none added | triggers a pass |
/// | `Force` | no | ours, unseen by the caller | is dropped |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Send only what is needed, and do not trigger the writer.
    #[default]
    MatchAndFilter,
    /// The same, but the write lands only on the version of the object that the caller passed. On any other it fails
    /// with `ErrorKind::Conflict`, and an object with no version is `ErrorKind::Usage`. A create needs none.
    OptimisticLock,
    /// Send it, and let its echo bring a pass.
    CacheOnly,
    /// Send it whether or not it seems needed, and do not trigger the writer.
    Force,
}

/// The options that [`OwnEventsLayer`] adds to a write. In a stack without that layer they do nothing.
pub trait OwnEventsExt<K>: Sized + super::sealed::Sealed {
    /// Treats this write by `mode`, and not by the layer's default.
    #[must_use]
    fn mode(self, mode: Mode) -> Self;

    /// Lets `matcher` say whether this write is needed, in place of [`Standard`].
    #[must_use]
    fn matcher(self, matcher: impl Matcher<K>) -> Self;
}

impl<K: 'static> OwnEventsExt<K> for WriteCall<K> {
    fn mode(self, mode: Mode) -> Self {
        self.option(mode)
    }

    fn matcher(self, matcher: impl Matcher<K>) -> Self {
        self.option(Chosen::new(matcher))
    }
}

/// Filters needless writes and our own echoes. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct OwnEventsLayer {
    mode: Mode,
    declaration: Declaration,
}

impl OwnEventsLayer {
    /// A layer whose default is [`Mode::MatchAndFilter`].
    pub fn new() -> Self {
        let declaration = Declaration::new(NAME)
            .needs_above(
                super::read_after_write::NAME,
                "a pass could read stale data and the echo that corrects it be dropped",
            )
            .above(super::rate_limit::NAME, "echoes would use up the limit")
            .upkeep(|controller| {
                metrics::describe_counter!(
                    ECHOES,
                    "Triggers that were dropped as echoes of our own writes."
                );
                metrics::describe_counter!(
                    FIGHTS,
                    "Writes that had been undone five times running or more."
                );
                [ECHOES, FIGHTS]
                    .into_iter()
                    .for_each(|name| count(name, controller, 0));
            });
        Self {
            mode: Mode::default(),
            declaration,
        }
    }

    /// Sets the mode of writes that choose none. The writes of the built-in layers always match and filter.
    #[must_use]
    pub fn default_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }
}

impl Default for OwnEventsLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for OwnEventsLayer {
    type Service = OwnEvents<S>;

    fn layer(&self, inner: S) -> OwnEvents<S> {
        self.declaration.register();
        OwnEvents {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service of an [`OwnEventsLayer`].
#[derive(Clone, Debug)]
pub struct OwnEvents<S> {
    layer: OwnEventsLayer,
    inner: S,
}

impl<K: 'static, S: Stack<K>> Service<Request<K>> for OwnEvents<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.layer.declaration.enter(req, |mut req| {
            let (cx, primary) = (req.context().clone(), req.snapshot().clone());
            let filter = Arc::new(OwnEventsPass {
                state: cx.object_state(),
                mode: self.layer.mode,
                primary,
                cx,
            });
            if !filter.calls_for_a_pass(&req) {
                return ready(Ok(Action::Skipped)).left_future();
            }
            req.wrap_writes(move |write, inner| filter.clone().write(inner, write));
            next.run(req).right_future()
        })
    }
}

/// What the layer remembers for one primary.
#[derive(Default)]
struct State {
    echoes: Echoes,
    memory: Memory,
    fights: Fights,
}

/// The layer's part in one pass.
struct OwnEventsPass {
    state: Arc<Mutex<State>>,
    mode: Mode,
    primary: Snapshot,
    cx: Context,
}

impl OwnEventsPass {
    /// One pass runs at a time, so every write of the last has ended, and it does not matter whether an echo came
    /// before its response or after.
    fn calls_for_a_pass<K>(&self, req: &Request<K>) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let foreign = state
            .echoes
            .remove_from(req.triggers(), |target| self.lists(target), now);
        if foreign.len() < req.triggers().len() {
            count(
                ECHOES,
                self.cx.controller(),
                req.triggers().len() - foreign.len(),
            );
        }
        if foreign.is_empty() {
            self.cx.mark_echo();
            return false;
        }
        if let Some(wait) = state.fights.backoff_remaining(&foreign, &self.primary, now) {
            self.cx.wake_within(wait);
            return false;
        }
        state.memory.expire(now);
        true
    }

    async fn write(self: Arc<Self>, inner: Writer, mut write: Write) -> Result<Written> {
        let mode = write.option().copied().unwrap_or(self.mode);
        tracing::Span::current().record("mode", tracing::field::debug(mode));
        if mode == Mode::OptimisticLock && !matches!(write.body(), Body::Create(_)) {
            write.lock_on_given_version()?;
        }
        if write.watches().is_empty() && write.live().is_none() {
            return inner.send(write).await;
        }
        let (request, lists) = (memory::hash_request(&write)?, self.lists(write.target()));
        let matcher: Option<&Chosen> = write.option();
        let matches = mode != Mode::Force && (mode != Mode::CacheOnly || matcher.is_some());
        if let Some(live) = write.live().filter(|_| matches) {
            let remembered = self
                .state
                .lock()
                .memory
                .proves_needless(&write, request, live, lists);
            match if remembered {
                None
            } else {
                matcher::difference(matcher, &write, live)?
            } {
                Some(field) => tracing::debug!(%write, field, "sending, since a field differs"),
                None => return Ok(Written::skipped(live.clone())),
            }
        } else {
            tracing::debug!(%write, ?mode, "sending, with no comparison");
        }

        // A dry run is matched like any other, and leaves no echo and no state to remember.
        if write.watches().is_empty() {
            return inner.send(write).await;
        }
        if mode != Mode::CacheOnly {
            write.seek_proof();
        }
        let written = inner.send(write.clone()).await?;
        let (mut state, now) = (self.state.lock(), Instant::now());
        if mode != Mode::CacheOnly && !self.changed_what_is_asked(&write, &written) {
            state
                .echoes
                .expect(&written, write.watches().len(), lists, now);
        }
        state.memory.record(&write, request, &written, lists, now);
        if state
            .fights
            .record(&write, request, &written, &self.primary, now)
        {
            count(FIGHTS, self.cx.controller(), 1);
        }
        Ok(written)
    }

    /// Asked of the watches, since the trigger that tells of a list is lost to us if a layer above ends that pass.
    fn lists(&self, target: &Target) -> u64 {
        self.cx
            .watches(target.kind(), target.key().namespace())
            .iter()
            .map(Watch::lists)
            .sum()
    }

    fn changed_what_is_asked(&self, write: &Write, written: &Written) -> bool {
        written.target().uid() == Some(self.primary.uid())
            && !write.is_status()
            && written
                .snapshot()
                .is_none_or(|after| !after.asks_the_same_as(&self.primary))
    }
}
