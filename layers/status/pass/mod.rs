//! The layer's work in one reconcile: it runs the layers below, and makes the status show the result.

mod error_hook;

use std::{mem, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use lapstrake::{
    Action, BoxError, Context, Error, Next, Object, Phase, Request, Result, error_chain,
};

use super::{
    FAILED, READY, RECONCILED, StatusExt, StatusLayer,
    compose::OBSERVED_GENERATION,
    decodable::decode_as,
    error_conditions, fallback, kstatus,
    ownership::StoredConditions,
    refusal,
    stage::Stage,
    trail::{CutShort, Trail},
    writes::{self, send_staged},
};

const CUT_SHORT: &str = "the reconcile was cut short before it ended, for example by a timeout";

/// How soon a primary is reconciled again if a failure could not be written over a true `Ready`.
const UNWRITTEN_FAILURE_RETRY: Duration = Duration::from_secs(5);

/// Runs the layers below, and then writes the status that they have staged.
pub(super) async fn run<K: Object>(
    layer: StatusLayer<K>,
    mut req: Request<K>,
    next: Next<K>,
) -> Result<Action> {
    let outer = req.context().clone();
    let trail = Trail::of(&outer);
    let is_echo_of_failure = trail.lock().is_echo_of_failure(req.triggers());
    let cut_short = trail
        .lock()
        .troubles()
        .and_then(|troubles| troubles.cut_short);
    req.wrap_writes(move |write, inner| writes::intercept(outer.clone(), inner, write));

    if let Some(CutShort { generation }) = cut_short
        && has_status(req.phase())
    {
        let earlier = StatusPass::begin(&layer, &req, generation)?;
        // The result is the error that was passed in, which the earlier reconcile has had already.
        _ = Box::pin(earlier.finish(Err(CUT_SHORT.into()), false)).await;
        req.advance(Some(&earlier.stage.latest()))?;
    }

    let pass = StatusPass::begin(&layer, &req, req.snapshot().generation())?;
    let guard = NoteIfCutShort { pass: &pass };
    let caught = AssertUnwindSafe(async { next.run(req).await })
        .catch_unwind()
        .await;
    let mut result = caught.unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()));

    // In a stack that does not filter echoes, writing a failure to the status triggers another
    // reconcile. If the error's text differed each time, writing it again would loop for ever.
    let is_repeated_failure = is_echo_of_failure && result.is_err();
    if has_status(pass.phase) && !pass.stage.is_gone() && !is_repeated_failure {
        result = pass.finish(result, is_echo_of_failure).await;
    }
    mem::forget(guard);
    if cut_short.is_some() {
        trail.lock().troubles_mut().cut_short = None;
    }
    result
}

fn has_status(phase: Phase) -> bool {
    !matches!(phase, Phase::Gone | Phase::Unwatched)
}

/// A guard that is dropped only if a layer above, such as a timeout, cancels the reconcile. A
/// cancelled reconcile cannot write, so the next one begins by writing the failure.
struct NoteIfCutShort<'a, K: Object> {
    pass: &'a StatusPass<'a, K>,
}

impl<K: Object> Drop for NoteIfCutShort<'_, K> {
    fn drop(&mut self) {
        let pass = self.pass;
        let cut_short = CutShort {
            generation: pass.stage.generation,
        };
        let earlier = Trail::of(&pass.cx)
            .lock()
            .troubles_mut()
            .cut_short
            .replace(cut_short);
        // The retry may be far off, or there may be none. Waking only after the first cancellation
        // in a row leaves the later ones to the retry policy.
        if earlier.is_none() && pass.is_ready_ours() {
            pass.cx.wake_within(Duration::ZERO);
        }
    }
}

/// The layer's part in one reconcile.
struct StatusPass<'a, K> {
    layer: &'a StatusLayer<K>,
    cx: Context,
    stage: Arc<Stage>,
    object: Arc<K>,
    phase: Phase,
}

impl<'a, K: Object> StatusPass<'a, K> {
    /// Starts a status, with nothing staged, that describes `generation` of the primary.
    fn begin(
        layer: &'a StatusLayer<K>,
        req: &Request<K>,
        generation: Option<i64>,
    ) -> Result<Self, Error> {
        let cx = req.context().clone();
        let primary = req.snapshot().clone();
        let has_warned = layer.has_warned_of_dropped_fields.clone();
        cx.insert_extension(Stage::new(primary, generation, decode_as::<K>, has_warned));
        Ok(Self {
            layer,
            stage: Stage::of(&cx)?,
            cx,
            object: req.object().clone(),
            phase: req.phase(),
        })
    }

    /// Writes the status that goes with `result`, and returns the result of the whole reconcile.
    async fn finish(&self, result: Result<Action>, is_echo_of_failure: bool) -> Result<Action> {
        let trail = Trail::of(&self.cx);
        if self.stage.staged.lock().status_of(READY).is_some() {
            let mut trail = trail.lock();
            trail.has_set_ready = true;
            trail.has_overruled_ready = false;
        }
        let mut remaining_error_conditions = None;
        match &result {
            Ok(Action::Skipped | Action::Deferred(_)) => {
                self.stage_generation(false);
                if self.stage.staged.lock().says_how_it_stands() {
                    self.stage_kstatus(None)?;
                }
            }
            Ok(_) => {
                self.stage_success()?;
                remaining_error_conditions = self.stage_removal_of_error_conditions()?;
                self.stage_kstatus(None)?;
            }
            Err(failure) => Box::pin(self.stage_failure(failure)).await?,
        }

        let refused = match send_staged(&self.cx, &self.stage).await {
            Ok(()) => {
                if let Some(types) = remaining_error_conditions {
                    Box::pin(error_conditions::store(&self.cx, &types)).await;
                }
                let mut trail = trail.lock();
                if matches!(result, Ok(Action::Done | Action::Requeue(_))) {
                    trail.has_overruled_ready = false;
                }
                trail.end_pass(result.is_err());
                return result;
            }
            Err(refused) => refused,
        };
        let result = Box::pin(self.handle_refusal(result, refused, is_echo_of_failure)).await;
        trail.lock().end_pass(true);
        result
    }

    /// Makes the status show that it was `refused`, and returns the result of the whole reconcile.
    async fn handle_refusal(
        &self,
        result: Result<Action>,
        refused: Error,
        is_echo_of_failure: bool,
    ) -> Result<Action> {
        let is_lasting = refusal::is_lasting(&refused);
        let refusal_text = error_chain(&refused);
        let refused = BoxError::from(refused);
        if is_lasting
            && !is_echo_of_failure
            && let Some(error) = Error::find(&*refused)
        {
            let message = match &result {
                Ok(_) => {
                    // What the reconcile said about `Ready` assumed that it would succeed.
                    self.stage.staged.lock().forget_how_it_stands();
                    self.stage_failure(&refused).await?;
                    refusal_text.clone()
                }
                Err(failure) => error_chain(&**failure),
            };
            fallback::show_failure(&self.cx, &self.stage, error, &message).await;
        }

        // The reconcile's own error may be one that is never retried.
        if !is_lasting && result.is_err() && self.is_ready_ours() && self.stored_ready_is_true() {
            let server_delay = Error::find(&*refused).map_or(Duration::ZERO, Error::retry_after);
            self.cx
                .wake_within(server_delay.max(UNWRITTEN_FAILURE_RETRY));
        }

        match result {
            // An error would replace the requeue on which the deletion relies with a retry, which
            // may come much later or never.
            Ok(action) if is_lasting && self.phase == Phase::Terminating => {
                tracing::warn!(
                    error = refusal_text,
                    "the deletion goes on without its status"
                );
                Ok(action)
            }
            Ok(_) => Err(refused),
            Err(failure) => {
                tracing::warn!(
                    error = refusal_text,
                    "the status of a failed reconcile was refused"
                );
                Err(failure)
            }
        }
    }

    fn stage_success(&self) -> Result<(), Error> {
        let has_overruled = Trail::of(&self.cx).lock().has_overruled_ready;
        let is_staged = self.stage.staged.lock().has_condition(READY);
        if !is_staged && (self.layer.ready_condition || has_overruled || self.shows_fault()) {
            if self.phase == Phase::Terminating {
                self.cx
                    .set_condition(READY, false, "Terminating", "it is being deleted")?;
            } else {
                self.cx.set_condition(READY, true, RECONCILED, "")?;
            }
        }
        self.stage_generation(true);
        Ok(())
    }

    async fn stage_failure(&self, failure: &BoxError) -> Result<(), Error> {
        let is_unready = self.stage.staged.lock().status_of(READY) == Some("False");
        let fault = self.stage.fault();
        if self.layer.ready_condition || fault.is_some() || (!is_unready && self.is_ready_ours()) {
            let reason = fault.unwrap_or(FAILED);
            let was_ready = self.stored_ready_is_true() || self.shows_fault();
            let trail = Trail::of(&self.cx);
            let mut trail = trail.lock();
            trail.has_set_ready = true;
            trail.has_overruled_ready |= was_ready;
            self.cx
                .set_condition(READY, false, reason, &error_chain(&**failure))?;
        }
        self.run_error_hook(failure).await;
        self.stage_kstatus(Some(failure))?;

        let shows_failure = {
            let mut staged = self.stage.staged.lock();
            staged.is_failure = true;
            staged.status_of(READY) == Some("False")
                || (self.layer.on_error.is_some() && !staged.is_empty())
        };
        self.stage_generation(shows_failure);
        Ok(())
    }

    fn stage_kstatus(&self, failure: Option<&BoxError>) -> Result<(), Error> {
        if !self.layer.kstatus_conditions {
            return Ok(());
        }
        self.stage.staged.lock().has_kstatus = true;
        kstatus::stage(&self.cx, &self.stage, failure)
    }

    /// Stages `observedGeneration` if the status `shows_result` of the reconcile. Clients take a
    /// current `observedGeneration` without any sign of failure for success.
    fn stage_generation(&self, shows_result: bool) {
        if !self.layer.observed_generation {
            return;
        }
        let mut staged = self.stage.staged.lock();
        staged.observed_generation = self.stage.generation.filter(|_| shows_result);
        if !shows_result {
            staged.unchanged_fields.push(OBSERVED_GENERATION.into());
        }
    }

    /// Returns `true` if this controller maintains the primary's `Ready` condition.
    fn is_ready_ours(&self) -> bool {
        self.layer.ready_condition
            || Trail::of(&self.cx).lock().has_set_ready
            || self.stage.staged.lock().status_of(READY).is_some()
            || self
                .stored_conditions()
                .is_ok_and(|stored| stored.is_ready_ours())
    }

    /// Returns `true` if the stored `Ready` shows a fault that a layer below answers for.
    fn shows_fault(&self) -> bool {
        let verdict = *self.stage.verdict.lock();
        verdict.is_some_and(|verdict| self.stage.is_unready_for(verdict.reason))
    }

    fn stored_ready_is_true(&self) -> bool {
        self.stored_conditions()
            .is_ok_and(|stored| stored.is_true(READY))
    }

    fn stored_conditions(&self) -> Result<StoredConditions, Error> {
        StoredConditions::of(&self.stage.latest(), self.cx.field_manager())
    }
}
