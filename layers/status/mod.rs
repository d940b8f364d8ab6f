//! Writes the primary's status once per pass, also after a failure.
//!
//! ```
//! use lapstrake::{prelude::*, serde_json::json};
//!
//! # type Site = lapstrake::k8s_openapi::api::core::v1::Service;
//! async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
//!     cx.set_status(json!({"url": "https://example.com"}))?;
//!     cx.set_condition("Certified", false, "Pending", "waiting for the issuer")?;
//!     Ok(Action::Done)
//! }
//!
//! let layer = StatusLayer::<Site>::new().ready_condition();
//! ```
//!
//! With a hook that records failures:
//!
//! ```
//! # use lapstrake::prelude::*;
//! # type Site = lapstrake::k8s_openapi::api::core::v1::Service;
//! let layer = StatusLayer::new().on_error(|_: &Site, error, cx| {
//!     cx.set_condition("Stalled", cx.attempt() >= 5, "Failing", &error.to_string())
//! });
//! ```
//!
//! Two applies under one manager erase each other's fields. So the handler and the layers below stage their parts,
//! through [`StatusExt`], and this layer applies them together. An `apply_status` below it is still sent at once, with
//! the conditions kept.
//!
//! The layer sets `status.observedGeneration` on custom resources. A condition keeps its transition time until its
//! status changes, and other writers' conditions stay. The status schema needs `observedGeneration` and, if any are
//! set, `conditions` of Kubernetes' standard type.

mod compose;
mod stage;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use lapstrake::{
    Action, BoxError, Context, Declaration, Error, ErrorKind, Next, Object, PassFuture, Phase,
    Request, Result, Stack, Trigger, Version, error_chain,
    write::{Body, Write, Writer, Written},
};
use parking_lot::Mutex;
use serde_json::json;
use stage::Stage;
pub use stage::StatusExt;
use tower::{Layer, Service};

use super::own_events::{Mode, OwnEventsExt};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "StatusLayer";

const READY: &str = "Ready";

type ErrorHook<K> = dyn Fn(&K, &BoxError, &Context) -> Result<(), Error> + Send + Sync;

/// Writes the status. See the [module's docs](self).
pub struct StatusLayer<K> {
    ready_condition: bool,
    observed_generation: bool,
    on_error: Option<Arc<ErrorHook<K>>>,
    declaration: Declaration,
}

/// Marks the write with which the layer ends a pass.
#[derive(Clone)]
struct Final;

/// What has become of a primary through our writes.
#[derive(Default)]
struct Trail {
    last_status: Option<Version>,
    last_failed: bool,
    /// In this pass only: a restore of etcd can bring a uid back.
    gone: bool,
}

impl<K: Object> StatusLayer<K> {
    /// A layer that writes what is staged, and `observedGeneration`.
    pub fn new() -> Self {
        let kind = lapstrake::Kind::of::<K>();
        // A built-in kind's own controller keeps that field.
        let observed_generation = !kind.is_built_in();
        Self {
            ready_condition: false,
            observed_generation,
            on_error: None,
            declaration: super::writing_layer(NAME)
                .uses(lapstrake::Right::of::<K>(&["patch"]).subresource("status")),
        }
    }

    /// Keeps a `Ready` condition: false with the error after a failure, false while terminating, and otherwise true,
    /// unless the pass has set it.
    #[must_use]
    pub fn ready_condition(self) -> Self {
        Self {
            ready_condition: true,
            ..self
        }
    }

    /// Leaves `status.observedGeneration` out, for a schema that lacks it.
    #[must_use]
    pub fn without_observed_generation(self) -> Self {
        Self {
            observed_generation: false,
            ..self
        }
    }

    /// Calls `hook` when the pass fails, so that it can stage a status. [`Context::attempt`] has the count.
    #[must_use]
    pub fn on_error(
        self,
        hook: impl Fn(&K, &BoxError, &Context) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self {
            on_error: Some(Arc::new(hook)),
            ..self
        }
    }

    async fn run(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        let (outer, object, phase) = (req.context().clone(), req.object().clone(), req.phase());
        outer.insert_extension(Stage {
            primary: req.snapshot().clone(),
            staged: Mutex::default(),
        });
        let trail = outer.object_state::<Mutex<Trail>>();
        trail.lock().gone = false;
        let is_echo = |trigger: &Trigger| matches!(trigger, Trigger::Changed { version, .. } if Some(version) == trail.lock().last_status.as_ref());
        let echoes_a_failure = req.triggers().iter().all(is_echo) && trail.lock().last_failed;
        req.wrap_writes(move |write, inner| complete(outer.clone(), inner, write));
        let cx = req.context().clone();

        let result = next.run(req).await;
        // Where echoes are not filtered, an error whose text keeps changing would trigger itself for ever.
        if matches!(phase, Phase::Gone | Phase::Unwatched)
            || trail.lock().gone
            || echoes_a_failure && result.is_err()
        {
            return result;
        }
        trail.lock().last_failed = result.is_err();
        match (self.send(&cx, &object, phase, &result).await, result) {
            (Err(error), Ok(_)) => Err(error.into()),
            (Err(error), failed) => {
                tracing::warn!(
                    error = error_chain(&error),
                    "the failure is not in the status"
                );
                failed
            }
            (Ok(()), result) => result,
        }
    }

    async fn send(
        &self,
        cx: &Context,
        object: &K,
        phase: Phase,
        result: &Result<Action>,
    ) -> Result<(), Error> {
        let stage = Stage::of(cx)?;
        let worked = !matches!(result, Ok(Action::Skipped | Action::Deferred(_)));
        if self.ready_condition && worked {
            let is_set = stage
                .staged
                .lock()
                .conditions
                .iter()
                .any(|(name, _)| name == READY);
            match result {
                Err(error) => cx.set_condition(READY, false, "Failed", &error_chain(&**error))?,
                Ok(_) if is_set => {}
                Ok(_) if phase == Phase::Terminating => {
                    cx.set_condition(READY, false, "Terminating", "it is being deleted")?
                }
                Ok(_) => cx.set_condition(READY, true, "Reconciled", "")?,
            }
        }
        if let (Some(hook), Err(error)) = (&self.on_error, result)
            && let Err(error) = hook(object, error, cx)
        {
            tracing::warn!(error = error_chain(&error), "the error hook failed");
        }
        {
            let mut staged = stage.staged.lock();
            // After a failure that the status does not show, a new generation there would read as success.
            let shows_failures =
                self.ready_condition || self.on_error.is_some() && !staged.is_empty();
            if self.observed_generation && worked && (result.is_ok() || shows_failures) {
                staged.observed_generation = stage.primary.generation();
            } else if let Some(fields) = &mut staged.fields {
                fields.retain(|name, _| !self.observed_generation || name != "observedGeneration");
            }
            if staged.is_empty() {
                return Ok(());
            }
        }
        match cx
            .apply_status(object, json!({}))
            .option(Final)
            .mode(Mode::MatchAndFilter)
            .await
        {
            Err(error) if error.to_string().contains("not declared in schema") => {
                Err(error.remedy("add that field to the status in the CRD"))
            }
            Err(error) if error.kind() != ErrorKind::Gone => Err(error),
            _ => Ok(()),
        }
    }
}

/// Makes each apply of the primary's status whole, and notes what writes do to the primary.
async fn complete(cx: Context, inner: Writer, mut write: Write) -> Result<Written> {
    if write.target().uid() != cx.primary().uid() {
        return inner.send(write).await;
    }
    let is_status = write.is_status();
    if let Body::Apply(sent) = write.body()
        && is_status
        && write.manager() == cx.field_manager()
    {
        let stage = Stage::of(&cx)?;
        let mut pending = stage.staged.lock();
        if write.option::<Final>().is_none() {
            pending.set_status(
                sent["status"].as_object().cloned().unwrap_or_default(),
                &stage.primary,
            )?;
        }
        let (staged, manager) = (pending.clone(), cx.field_manager().to_owned());
        pending.fields = None;
        *write.body_mut() =
            Body::Apply(staged.compose(write.live().unwrap_or(&stage.primary), &manager)?);
        write.rebuild_with(move |live| staged.compose(live, &manager));
    }
    let written = inner.send(write).await?;
    let trail = cx.object_state::<Mutex<Trail>>();
    trail.lock().gone = written.snapshot().is_none();
    if is_status {
        trail.lock().last_status = written.own_versions().last().cloned();
    }
    Ok(written)
}

impl<K: Object> Default for StatusLayer<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> Clone for StatusLayer<K> {
    fn clone(&self) -> Self {
        Self {
            on_error: self.on_error.clone(),
            declaration: self.declaration.clone(),
            ..*self
        }
    }
}

impl<K> fmt::Debug for StatusLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME)
            .field("ready_condition", &self.ready_condition)
            .finish_non_exhaustive()
    }
}

impl<K, S> Layer<S> for StatusLayer<K> {
    type Service = Status<K, S>;

    fn layer(&self, inner: S) -> Status<K, S> {
        self.declaration.register();
        Status {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service of a [`StatusLayer`].
#[derive(Clone, Debug)]
pub struct Status<K, S> {
    layer: StatusLayer<K>,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Status<K, S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.layer
            .declaration
            .enter(req, |req| self.layer.clone().run(req, next))
    }
}
