//! Writes the primary's status once in each reconcile, also when the reconcile fails.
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
//! A hook can record failures in the status:
//!
//! ```
//! # use lapstrake::prelude::*;
//! # type Site = lapstrake::k8s_openapi::api::core::v1::Service;
//! let layer = StatusLayer::new().on_error(|_: &Site, error, cx| {
//!     cx.set_condition("Stalled", cx.attempt() >= 5, "Failing", &error.to_string())
//! });
//! ```
//!
//! Two server-side applies under one field manager erase each other's fields. The handler and the
//! layers below this one therefore stage their parts of the status through [`StatusExt`], and this
//! layer sends all the parts in one apply. A call of `Context::apply_status` below this layer is
//! still sent at once, and the layer adds our conditions to it so that they are kept.
//!
//! On a custom resource the layer also sets `status.observedGeneration`. A condition keeps its
//! `lastTransitionTime` until its status changes, and the conditions of other writers are left as
//! they are. The CRD's status schema must have `observedGeneration`. If conditions are set, it must
//! also have `conditions`, as a list of Kubernetes' standard `Condition` type.

mod compose;
mod stage;
mod writes;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use lapstrake::{
    Action, BoxError, Context, Declaration, Error, ErrorKind, Kind, Next, Object, PassFuture,
    Phase, Request, Result, Right, Stack, error_chain,
};
use parking_lot::Mutex;
use serde_json::json;
use tower::{Layer, Service};

use super::own_events::{Mode, OwnEventsExt};
use stage::Stage;
pub use stage::StatusExt;
use writes::{Final, Trail};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "StatusLayer";

/// The type of the condition that [`StatusLayer::ready_condition`] maintains.
const READY: &str = "Ready";

type ErrorHook<K> = dyn Fn(&K, &BoxError, &Context) -> Result<(), Error> + Send + Sync;

/// Writes the primary's status once in each reconcile. The [module's documentation](self) has
/// examples.
pub struct StatusLayer<K> {
    ready_condition: bool,
    observed_generation: bool,
    on_error: Option<Arc<ErrorHook<K>>>,
    declaration: Declaration,
}

impl<K: Object> StatusLayer<K> {
    /// Creates a layer that writes what each reconcile stages, and `status.observedGeneration`.
    ///
    /// A built-in kind gets no `observedGeneration`, because Kubernetes' own controller sets it.
    pub fn new() -> Self {
        let patch_status = Right::of::<K>(&["patch"]).subresource("status");
        Self {
            ready_condition: false,
            observed_generation: !Kind::of::<K>().is_built_in(),
            on_error: None,
            declaration: super::writing_layer(NAME).uses(patch_status),
        }
    }

    /// Maintains a `Ready` condition on the primary.
    ///
    /// After a failed reconcile the condition is false, with the error as its message. After a
    /// successful one it is what the reconcile has set. If the reconcile did not set it, it is false
    /// for a primary that is being deleted, and otherwise true.
    #[must_use]
    pub fn ready_condition(self) -> Self {
        Self {
            ready_condition: true,
            ..self
        }
    }

    /// Stops the layer from writing `status.observedGeneration`, for a CRD that has no such field.
    #[must_use]
    pub fn without_observed_generation(self) -> Self {
        Self {
            observed_generation: false,
            ..self
        }
    }

    /// Calls `hook` when a reconcile fails, so that it can stage a status that shows the failure.
    ///
    /// [`Context::attempt`] tells the hook how many earlier attempts have failed in a row.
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

    /// Runs the layers below, and then writes the status that they have staged.
    async fn run(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        let object = req.object().clone();
        let phase = req.phase();
        let outer = req.context().clone();
        outer.insert_extension(Stage::new(req.snapshot().clone()));
        let stage = Stage::of(&outer)?;
        let trail = outer.object_state::<Mutex<Trail>>();
        let is_echo_of_failure = trail.lock().is_echo_of_failure(req.triggers());
        req.wrap_writes(move |write, inner| writes::intercept(outer.clone(), inner, write));
        let cx = req.context().clone();

        let result = next.run(req).await;
        if matches!(phase, Phase::Gone | Phase::Unwatched) || stage.is_gone() {
            return result;
        }
        // In a stack that does not filter echoes, writing a failure to the status triggers another
        // reconcile. If the error's text differed each time, writing it again would loop for ever.
        if is_echo_of_failure && result.is_err() {
            return result;
        }

        self.stage_result(&cx, &stage, &object, phase, &result)?;
        let sent = send(&cx, &stage, &*object).await;
        trail.lock().end_pass(result.is_err());
        match (result, sent) {
            (result, Ok(())) => result,
            (Ok(_), Err(refusal)) => Err(refusal.into()),
            (Err(failure), Err(refusal)) => {
                let error = error_chain(&refusal);
                tracing::warn!(error, "the failure is not in the status");
                Err(failure)
            }
        }
    }

    /// Stages what this layer itself says about the `result` of a reconcile.
    fn stage_result(
        &self,
        cx: &Context,
        stage: &Stage,
        object: &K,
        phase: Phase,
        result: &Result<Action>,
    ) -> Result<(), Error> {
        let has_run = !matches!(result, Ok(Action::Skipped | Action::Deferred(_)));
        if self.ready_condition && has_run {
            stage_ready(cx, stage, phase, result)?;
        }
        if let Err(failure) = result
            && let Some(hook) = &self.on_error
            && let Err(error) = hook(object, failure, cx)
        {
            tracing::warn!(error = error_chain(&error), "the error hook failed");
        }
        if !self.observed_generation {
            return Ok(());
        }

        // Clients take a current `observedGeneration` without any sign of failure for success. So
        // after a failure it is updated only if the status also shows that failure.
        let mut staged = stage.staged.lock();
        let shows_failure = self.ready_condition || (self.on_error.is_some() && !staged.is_empty());
        if has_run && (result.is_ok() || shows_failure) {
            staged.observed_generation = stage.primary.generation();
        } else if let Some(fields) = &mut staged.fields {
            fields.remove("observedGeneration");
        }
        Ok(())
    }
}

/// Stages the `Ready` condition that goes with the `result` of a reconcile.
fn stage_ready(
    cx: &Context,
    stage: &Stage,
    phase: Phase,
    result: &Result<Action>,
) -> Result<(), Error> {
    let is_set = stage
        .staged
        .lock()
        .conditions
        .iter()
        .any(|(name, _)| name == READY);
    match result {
        Err(error) => cx.set_condition(READY, false, "Failed", &error_chain(&**error)),
        Ok(_) if is_set => Ok(()),
        Ok(_) if phase == Phase::Terminating => {
            cx.set_condition(READY, false, "Terminating", "it is being deleted")
        }
        Ok(_) => cx.set_condition(READY, true, "Reconciled", ""),
    }
}

/// Applies everything that is staged. A primary that has been deleted meanwhile is no error.
async fn send<K: Object>(cx: &Context, stage: &Stage, object: &K) -> Result<(), Error> {
    if stage.staged.lock().is_empty() {
        return Ok(());
    }
    // The apply is empty here, and `writes::intercept` fills it with what is staged.
    let apply = cx.apply_status(object, json!({})).option(Final);
    match apply.mode(Mode::MatchAndFilter).await {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::Gone => Ok(()),
        Err(error) if error.to_string().contains("not declared in schema") => {
            Err(error.remedy("add that field to the status in the CRD"))
        }
        Err(error) => Err(error),
    }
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
        f.debug_struct("StatusLayer")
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

/// The service that a [`StatusLayer`] wraps around the layers below it.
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
