//! Gives one reconcile for each change. The layer skips writes that would change nothing, and skips
//! reconciles that only our own writes have triggered.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new()
//!     .layer(ReadAfterWriteLayer::new())
//!     .layer(OwnEventsLayer::new());
//! ```
//!
//! Each write can choose its [`Mode`] and its [`Matcher`]:
//!
//! ```
//! use lapstrake::{
//!     k8s_openapi::api::apps::v1::Deployment, layers::own_events::Standard, prelude::*,
//! };
//!
//! # async fn example(cx: Context, app: Deployment) -> Result<()> {
//! cx.apply_owned(app.clone()).mode(Mode::CacheOnly).await?;
//!
//! let all_but_replicas = Standard::new().ignore("/spec/replicas");
//! cx.apply_owned(app.clone()).matcher(all_but_replicas).await?;
//!
//! let same_labels = |wanted: &Deployment, live: &Deployment| wanted.labels() == live.labels();
//! cx.apply_owned(app).matcher(same_labels).await?;
//! # Ok(()) }
//! ```
//!
//! An *echo* is the watch event that one of our own writes causes. The layer drops an event only
//! when it has proof that the event is an echo, so no mode can lose another writer's change. The
//! proof is kept for each primary, so a write to a secondary that several primaries share still
//! triggers the others. A write that changes the primary's own spec triggers one more reconcile,
//! because the layers that ran before that write saw the old spec.
//!
//! When another writer undoes the same write five times in a row, the layer logs a warning with the
//! name of their field manager. It then repairs their changes only after a delay, which doubles
//! from one second to five minutes.

mod echoes;
mod fight;
mod last_writes;
mod matcher;
mod memory;
mod pass;
mod schemas;

use std::{
    future::ready,
    sync::Arc,
    task::{self, Poll},
};

use futures::FutureExt;
use lapstrake::{
    Action, BoxError, Declaration, Next, PassFuture, Request, Result, Stack, write::WriteCall,
};
use tower::{Layer, Service};

use super::{rate_limit, read_after_write, sealed::Sealed};
use matcher::ChosenMatcher;
pub use matcher::{Matcher, Standard};
use pass::OwnEventsPass;
use schemas::Schemas;

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "OwnEventsLayer";

/// How [`OwnEventsLayer`] treats a write.
///
/// | Mode | Skips a matching write | resourceVersion precondition | The write's echo |
/// |---|---|---|---|
/// | `MatchAndFilter` | Yes | Added, and invisible to the caller | Is dropped |
/// | `OptimisticLock` | Yes | The caller's | Is dropped |
/// | `CacheOnly` | Only with a matcher | Not added | Triggers a reconcile |
/// | `Force` | No | Added, and invisible to the caller | Is dropped |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Sends the write only if it would change something, and drops its echo.
    #[default]
    MatchAndFilter,
    /// Sends the write only if it would change something, with the resourceVersion of the caller's
    /// object as a precondition, and drops its echo.
    ///
    /// The write fails with `ErrorKind::Conflict` if the API server has another resourceVersion, and
    /// with `ErrorKind::Usage` if the caller's object has none. A create needs no resourceVersion.
    OptimisticLock,
    /// Sends the write, unless a matcher that the caller gave finds no difference, and lets its echo
    /// trigger a reconcile.
    CacheOnly,
    /// Sends the write even if it seems to change nothing, and drops its echo.
    Force,
}

/// The options that [`OwnEventsLayer`] adds to a write. They do nothing in a stack without that
/// layer.
pub trait OwnEventsExt<K>: Sized + Sealed {
    /// Treats this write according to `mode`, instead of the layer's default mode.
    #[must_use]
    fn mode(self, mode: Mode) -> Self;

    /// Lets `matcher` decide whether this write would change anything, instead of [`Standard`].
    #[must_use]
    fn matcher(self, matcher: impl Matcher<K>) -> Self;
}

impl<K: 'static> OwnEventsExt<K> for WriteCall<K> {
    fn mode(self, mode: Mode) -> Self {
        self.option(mode)
    }

    fn matcher(self, matcher: impl Matcher<K>) -> Self {
        self.option(ChosenMatcher::new(matcher))
    }
}

/// Skips needless writes, and reconciles that only our own writes have triggered. The
/// [module's documentation](self) has examples.
#[derive(Clone, Debug)]
pub struct OwnEventsLayer {
    mode: Mode,
    declaration: Declaration,
    schemas: Schemas,
}

impl OwnEventsLayer {
    /// Creates a layer whose default mode is [`Mode::MatchAndFilter`].
    pub fn new() -> Self {
        let declaration = Declaration::new(NAME)
            .needs_above(
                read_after_write::NAME,
                "a pass could read stale data and the echo that corrects it be dropped",
            )
            .above(rate_limit::NAME, "echoes would use up the limit")
            .upkeep(pass::register_metrics);
        Self {
            mode: Mode::default(),
            declaration,
            schemas: Schemas::default(),
        }
    }

    /// Sets the mode of writes that do not choose one. The writes that the built-in layers make for
    /// themselves always use [`Mode::MatchAndFilter`].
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

/// The service that an [`OwnEventsLayer`] wraps around the layers below it.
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
            let pass = OwnEventsPass::new(&req, self.layer.mode, self.layer.schemas.clone());
            if !pass.should_reconcile(req.triggers()) {
                return ready(Ok(Action::Skipped)).left_future();
            }
            let pass = Arc::new(pass);
            req.wrap_writes(move |write, inner| pass.clone().write(inner, write));
            next.run(req).right_future()
        })
    }
}
