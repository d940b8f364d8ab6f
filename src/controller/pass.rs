//! Runs one reconcile: calls the stack with a primary, and reports the result to the queue.

use std::{
    convert::Infallible,
    future::{poll_fn, ready},
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tower::BoxError;

use super::{
    ThreadUse,
    dispatch::{LeaderRun, SLOW},
};
use crate::{
    error::{Error, error_chain},
    object::{Object, Version},
    pass::{
        Context, ControllerState, LayerDecisions, Pass, Recording, SeenGone, read::keep_used_bodies,
    },
    queue::{Action, DEFAULT_RETRY, Ending, RetryDecision, Started, Trigger},
    stack::{PassFuture, Request, Stack, catch_panic},
};

/// How long to wait before trying again, when the GET that tells whether a primary was deleted or
/// has only left a selector has failed.
const DEPARTURE_RETRY: Duration = Duration::from_secs(5);

/// A guard that ends a reconcile when it is dropped, and hands the primary back to the queue.
///
/// The queue starts no other reconcile of the primary until then. Using a guard means that this
/// also happens when the reconcile's task is cancelled or panics.
struct RunningPass {
    controller: Arc<ControllerState>,
    /// What the queue handed out. It is `None` only while the guard is being dropped.
    started: Option<Started>,
    /// The state that the reconcile's contexts share, once it has been created.
    pass: Option<Arc<Pass>>,
    /// The result to report to the queue.
    ending: Ending,
}

impl RunningPass {
    fn new(controller: Arc<ControllerState>, started: Started) -> Self {
        Self {
            controller,
            started: Some(started),
            pass: None,
            // This result stands if the reconcile is cancelled. It puts the triggers back in the
            // queue, so that no change is lost.
            ending: Ending {
                result: Ok(Action::Deferred(Duration::ZERO)),
                wake_at: None,
            },
        }
    }
}

impl Drop for RunningPass {
    fn drop(&mut self) {
        // The reconcile must end before the queue can start the next one. Otherwise a context that
        // has outlived this reconcile could write at the same time as the next.
        if let Some(pass) = self.pass.take() {
            pass.end();
        }
        if let Some(started) = self.started.take() {
            self.controller
                .queue
                .update(|queue, now| queue.finish(started, self.ending, now));
        }
    }
}

/// The resourceVersion at which a primary was last logged as undecodable. It is kept in the
/// primary's per-object state, so that each resourceVersion is logged only once.
#[derive(Default)]
struct ReportedUndecodable(Mutex<Version>);

/// Calls `stack`, which must be ready, with the primary that the queue has `started`. Returns the
/// future that finishes the reconcile, for the dispatcher to spawn.
///
/// Returns `None` if the reconcile is skipped, because the primary cannot be decoded or because a
/// dry run has no reconcile left for it.
pub(super) fn begin<K: Object>(
    leader_run: &LeaderRun,
    started: Started,
    stack: &mut impl Stack<K>,
) -> Option<BoxFuture<'static, ()>> {
    let controller = &leader_run.controller;
    let mut running = RunningPass::new(controller.clone(), started.clone());
    let Some(phase) = started.phase else {
        return Some(explain_departure(running, started).boxed());
    };
    if let Some(dry_run) = &controller.dry_run
        && !dry_run.admit(started.object.uid())
    {
        running.ending.result = Ok(Action::Skipped);
        return None;
    }
    // A relist may follow a restore of etcd, which can bring back a primary that one of our writes
    // has found deleted.
    if started.triggers.contains(&Trigger::Relisted) {
        started.state.remove::<SeenGone>();
    }
    controller.queue_wait.record(started.waited);

    let permit = leader_run.permit.clone();
    let pass = Arc::new(Pass::new(controller.clone(), permit, &started));
    running.pass = Some(pass.clone());
    let cx = Context::new(pass.clone(), phase);
    let recording = controller
        .is_inspected
        .then(|| Recording::begin(&cx, &started));

    // Decoding the primary and calling the layers both run users' code on the dispatcher's task. A
    // panic in that code must fail only this reconcile.
    let call = || {
        let req = Request::new(started.triggers.clone(), cx, leader_run.order.clone())?;
        Ok::<_, Error>(stack.call(req).map_err(Into::into).boxed())
    };
    let thread_use = leader_run.thread_use.clone();
    let future = match thread_use.time(&pass, || catch_unwind(AssertUnwindSafe(call))) {
        Ok(Ok(future)) => future,
        Err(payload) => ready(Err(Error::from_panic(&*payload).into())).boxed(),
        Ok(Err(error)) => {
            report_undecodable(controller, &started, &error);
            running.ending.result = Ok(Action::Skipped);
            return None;
        }
    };
    Some(complete(running, pass, future, recording, thread_use).boxed())
}

/// Reports a primary that cannot be decoded to the log, the dry run and the queue. The queue then
/// reconciles the primary's next change, even if a filter would have ignored that change.
fn report_undecodable(controller: &ControllerState, started: &Started, error: &Error) {
    let version = started.object.version();
    let reported = started.state.get_or_default::<ReportedUndecodable>();
    let last_reported = mem::replace(&mut *reported.0.lock(), version.clone());
    if last_reported != *version {
        tracing::warn!(controller = controller.name, %error, "set aside until it is mended");
    }
    if let Some(dry_run) = &controller.dry_run {
        dry_run.fail(started.object.target(), error);
    }
    controller
        .queue
        .update(|queue, now| queue.mark_undecodable(&started.object, now));
}

/// Finds out whether a primary was deleted or has only stopped matching the watch's selector, and
/// tells the queue.
///
/// A watch sends the same `DELETED` event in both cases, so only a GET can tell them apart. The
/// stack is not called here. Dropping `running` puts the triggers back, and the queue then starts
/// the primary's last reconcile if one is needed.
async fn explain_departure(mut running: RunningPass, started: Started) {
    let controller = &running.controller;
    let target = started.object.target();
    let is_known_gone = started.state.get::<SeenGone>().is_some();
    let found = if is_known_gone {
        Ok(None)
    } else {
        controller.cluster.get(target.kind(), target.key()).await
    };
    match found {
        Ok(found) => {
            // An object with another uid means that the primary was deleted and re-created.
            let live = found.filter(|live| live.uid() == started.object.uid());
            controller
                .queue
                .with(|queue, _| queue.resolve_departure(&started.object, live));
        }
        Err(error) => {
            tracing::warn!(
                controller = controller.name,
                %error,
                "cannot tell whether it was deleted or left the selector"
            );
            running.ending.result = Ok(Action::Deferred(DEPARTURE_RETRY));
        }
    }
}

/// Awaits the `future` that the stack returned, and reports its result to the inspector, the dry
/// run and the log. The queue gets the result when `running` is dropped.
async fn complete(
    mut running: RunningPass,
    pass: Arc<Pass>,
    future: PassFuture,
    recording: Option<Recording>,
    thread_use: Arc<ThreadUse>,
) {
    let future = async {
        let mut future = pin!(catch_panic(future));
        poll_fn(|task| thread_use.time(&pass, || future.as_mut().poll(task))).await
    };
    // `select!` drops `future` before `pass.end()` is called below. A decision that a layer makes
    // in a drop guard, such as a retry after a time-out, therefore still counts.
    let result = tokio::select! {
        biased;
        () = pass.permit.until_slot_is_lost(pass.object.key()) => return,
        result = future => result,
        never = warn_while_slow(&pass) => match never {},
    };
    // The code below runs users' `Drop` and `Display` impls. If `pass.end()` panics in one of them,
    // the queue must see a failure. The guard's default would start the reconcile again at once.
    running.ending.result = Err(RetryDecision::Undecided);
    keep_used_bodies(
        &pass,
        matches!(result, Ok(Action::Done | Action::Requeue(_))),
    );
    let decisions = pass.end();
    running.ending = Ending {
        result: match &result {
            Ok(action) => Ok(*action),
            // The end of a term cancels its reconciles, but one may first fail on a refused write. It
            // is treated like the others, so that a new term takes it up at once.
            Err(_) if !pass.is_leading() => Ok(Action::Deferred(Duration::ZERO)),
            Err(_) => Err(decisions.retry),
        },
        wake_at: decisions.wake_at,
    };

    if let Some(dry_run) = &pass.controller.dry_run
        && matches!(result, Ok(Action::Deferred(_)))
    {
        dry_run.defer(pass.object.uid());
    }
    if let Some(recording) = recording {
        recording.end(&result, &decisions);
    }
    if let Err(error) = &result {
        report_failure(&pass, error, &decisions);
    }
}

/// Logs a warning when a reconcile has run for [`SLOW`], and again each time that its running time
/// has doubled.
async fn warn_while_slow(pass: &Pass) -> Infallible {
    let began = Instant::now();
    let mut limit = SLOW;
    loop {
        sleep_until(began + limit).await;
        tracing::warn!(
            controller = pass.controller.name,
            object = %pass.object.target(),
            "a pass has run for {limit:?}; a `timeout` layer would end it"
        );
        limit *= 2;
    }
}

/// Adds a failed reconcile to the dry run's report, and logs what the layers have not dealt with:
/// the error if no layer has logged it, and the default retry if no layer has set a retry.
fn report_failure(pass: &Pass, error: &BoxError, decisions: &LayerDecisions) {
    let controller = pass.controller.name.as_str();
    let object = pass.object.target();
    if let Some(dry_run) = &pass.controller.dry_run {
        dry_run.fail(object, &**error);
    }
    let unlogged_error = if decisions.failure_reported {
        None
    } else {
        Some(error_chain(&**error))
    };
    if decisions.retry == RetryDecision::Undecided && pass.is_leading() {
        tracing::warn!(
            controller,
            %object,
            error = unlogged_error,
            "no layer set a retry for a failed pass, so it comes within {DEFAULT_RETRY:?}"
        );
    } else if unlogged_error.is_some() {
        tracing::warn!(controller, %object, error = unlogged_error, "pass failed");
    }
}
