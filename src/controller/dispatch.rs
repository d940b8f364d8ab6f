//! The loop that starts reconciles: it waits for a primary to be due and the stack to be ready.

use std::{future::poll_fn, panic::resume_unwind, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::BoxError;

use super::{ThreadUse, pass::begin};
use crate::{
    error::Error,
    object::Object,
    pass::{ControllerState, LeaderPermit},
    queue::SLOW_FAILURE,
    stack::{OrderCheck, Stack},
};

/// How long a reconcile may run, or a stack may stay unready, before a warning is logged.
pub(super) const SLOW: Duration = Duration::from_secs(60);

/// What the dispatcher needs in order to run one controller for one term of leadership.
pub(super) struct LeaderRun {
    pub(super) controller: Arc<ControllerState>,
    pub(super) order: Arc<OrderCheck>,
    pub(super) thread_use: Arc<ThreadUse>,
    pub(super) permit: LeaderPermit,
    /// Once this is cancelled, no more reconciles start.
    pub(super) stop: CancellationToken,
    /// How long the running reconciles get to finish once the dispatcher has stopped.
    pub(super) drain_limit: Duration,
}

/// Runs reconciles until `leader_run.stop` is cancelled or the controller fails, and then gives
/// the running reconciles `leader_run.drain_limit` to finish.
///
/// Dropping the future cancels the running reconciles at once.
pub(super) async fn run<K: Object>(
    leader_run: LeaderRun,
    stack: impl Stack<K>,
) -> Result<(), Error> {
    // The caller usually runs on the main thread, which is not one of tokio's workers. Dispatching
    // from there would make each reconcile cross threads three times, so a task does it.
    let task = AbortOnDropHandle::new(tokio::spawn(dispatch_then_drain(leader_run, stack)));
    match task.await {
        Ok(result) => result,
        Err(error) => match error.try_into_panic() {
            Ok(payload) => resume_unwind(payload),
            // The task was cancelled, which means that the runtime is shutting down.
            Err(_) => Ok(()),
        },
    }
}

async fn dispatch_then_drain<K: Object>(
    leader_run: LeaderRun,
    stack: impl Stack<K>,
) -> Result<(), Error> {
    let mut running = JoinSet::new();
    let result = leader_run
        .stop
        .run_until_cancelled(dispatch(&leader_run, stack, &mut running))
        .await
        .unwrap_or(Ok(()));
    drain(&leader_run, &mut running).await;
    result
}

/// Waits for the `running` reconciles to finish, and cancels those that outlast the drain limit.
async fn drain(leader_run: &LeaderRun, running: &mut JoinSet<()>) {
    let drain_limit = leader_run.drain_limit;
    let all_finished = async { while running.join_next().await.is_some() {} };
    if timeout(drain_limit, all_finished).await.is_err() {
        tracing::warn!(
            controller = leader_run.controller.name,
            passes = running.len(),
            "cancelling passes that outlasted {drain_limit:?}"
        );
        running.shutdown().await;
    }
}

/// Starts a reconcile whenever a primary is due and `stack` is ready, and adds its task to
/// `running`.
///
/// This returns only if the controller fails: either the stack's `poll_ready` has failed, or a
/// reconcile has found a configuration error.
///
/// Polling a stack for readiness can reserve capacity, such as a permit of a concurrency limit that
/// other controllers share. The stack is therefore polled only while a primary is due. Replacing
/// the stack with a clone releases what it has reserved, and its place in the line for a permit.
async fn dispatch<K: Object>(
    leader_run: &LeaderRun,
    mut stack: impl Stack<K>,
    running: &mut JoinSet<()>,
) -> Result<(), Error> {
    let controller = &leader_run.controller;
    let queue = &controller.queue;
    // When we began to poll the stack for the next reconcile, or `None` if we are not polling it.
    let mut polling_since: Option<Instant> = None;
    // How many reconciles were running at that time.
    let mut running_then = 0;
    loop {
        controller.ensure_not_refused()?;
        let (next_timer, is_due, running_now) =
            queue.with(|queue, now| (queue.advance(now), queue.can_start(), queue.running()));
        let can_start = is_due && leader_run.permit.is_valid() && !leader_run.stop.is_cancelled();
        if can_start {
            if polling_since.is_none() {
                polling_since = Some(Instant::now());
                running_then = running_now;
            }
        } else if polling_since.take().is_some() {
            // The reconcile that we polled the stack for can no longer start, for example because
            // its primary was deleted. Release what the stack has reserved for it.
            stack = stack.clone();
        }
        // While reconciles are running, the stack is probably waiting for them. They log their own
        // warnings if they are slow.
        let warn_at = match polling_since {
            Some(since) if running.is_empty() => Some(since + SLOW),
            _ => None,
        };

        tokio::select! {
            biased;
            Some(ended) = running.join_next() => {
                if let Err(error) = ended {
                    tracing::warn!(
                        controller = controller.name,
                        %error,
                        "a pass panicked as it ended"
                    );
                }
            }
            ready = poll_fn(|task| stack.poll_ready(task).map_err(Into::into)), if can_start => {
                ready.map_err(|error| stack_failure(controller, error))?;
                if polling_since.is_some_and(|since| since.elapsed() >= SLOW_FAILURE) {
                    queue.with(|queue, _| queue.note_stack_limit(running_then));
                }
                start_next(leader_run, &mut stack, running);
                // Release anything that the stack has reserved and the reconcile has not taken.
                stack = stack.clone();
                polling_since = None;
                // A long queue and a stack that is always ready must not starve other tasks.
                tokio::task::coop::consume_budget().await;
            }
            () = queue.changed() => {}
            Some(()) = OptionFuture::from(next_timer.map(sleep_until)) => {}
            Some(()) = OptionFuture::from(warn_at.map(sleep_until)) => {
                tracing::warn!(
                    controller = controller.name,
                    "passes are due, but the stack has not been ready for {SLOW:?}; is a limit in \
                     it 0?"
                );
                polling_since = Some(Instant::now());
            }
        }
    }
}

/// Takes the next due primary from the queue, and spawns its reconcile. `stack` must be ready.
///
/// The primary and its triggers are taken only now, so that the reconcile sees every change that
/// arrived while the dispatcher waited for the stack.
fn start_next<K: Object>(
    leader_run: &LeaderRun,
    stack: &mut impl Stack<K>,
    running: &mut JoinSet<()>,
) {
    let queue = &leader_run.controller.queue;
    if let Some(started) = queue.with(|queue, now| queue.start(now))
        && let Some(reconcile) = begin(leader_run, started, stack)
    {
        running.spawn(reconcile);
    }
}

/// Converts an error from the stack's `poll_ready` into the error that stops the controller. By
/// tower's contract, a service whose `poll_ready` has failed cannot be used again.
fn stack_failure(controller: &ControllerState, error: BoxError) -> Error {
    let doing = format!("run controller {}: its stack has failed", controller.name);
    Error::unbox(error, doing)
}
