//! The async shell around the queue: it waits for a primary to be due and the stack to be ready, and runs the pass.

use std::{future::poll_fn, panic::resume_unwind, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::pass::begin;
use crate::{
    error::Error,
    object::Object,
    pass::{ControllerState, LeaderPermit},
    stack::{OrderCheck, Stack},
};

/// When a pass that is still running, or a stack that is still not ready, is first reported.
pub(super) const SLOW: Duration = Duration::from_secs(60);

/// One controller's work in one term of leadership.
pub(super) struct LeaderRun {
    pub(super) shared: Arc<ControllerState>,
    pub(super) order: Arc<OrderCheck>,
    pub(super) permit: LeaderPermit,
    pub(super) stop: CancellationToken,
    pub(super) drain_limit: Duration,
}

/// Runs passes until `stop`, and then gives those in flight `drain_limit` to finish.
pub(super) async fn run<K: Object>(
    leader_run: LeaderRun,
    stack: impl Stack<K>,
) -> Result<(), Error> {
    // The caller is usually on the main thread, which is no worker: each pass would cross threads three times.
    let ended = AbortOnDropHandle::new(tokio::spawn(work(leader_run, stack))).await;
    ended.unwrap_or_else(|error| {
        error
            .try_into_panic()
            .map_or(Ok(()), |payload| resume_unwind(payload))
    })
}

async fn work<K: Object>(leader_run: LeaderRun, stack: impl Stack<K>) -> Result<(), Error> {
    let LeaderRun {
        shared,
        stop,
        drain_limit,
        ..
    } = &leader_run;
    let mut passes = JoinSet::new();
    let result = stop
        .run_until_cancelled(dispatch(&leader_run, stack, &mut passes))
        .await
        .unwrap_or(Ok(()));
    if timeout(*drain_limit, async {
        while passes.join_next().await.is_some() {}
    })
    .await
    .is_err()
    {
        tracing::warn!(
            controller = shared.name,
            passes = passes.len(),
            "cancelling passes that outlasted {drain_limit:?}"
        );
        passes.shutdown().await;
    }
    result
}

async fn dispatch<K: Object>(
    leader_run: &LeaderRun,
    mut stack: impl Stack<K>,
    passes: &mut JoinSet<()>,
) -> Result<(), Error> {
    let shared = &leader_run.shared;
    // Since when the stack has been asked for readiness that no pass has used.
    let mut asking: Option<Instant> = None;
    loop {
        shared.ensure_not_refused()?;
        let (wake_at, can_start) = shared
            .queue
            .with(|queue, now| (queue.advance(now), queue.can_start()));
        let can_start =
            can_start && leader_run.permit.is_valid() && !leader_run.stop.is_cancelled();
        if can_start {
            asking.get_or_insert_with(Instant::now);
        } else if asking.take().is_some() {
            // What was due has been deleted. A clone holds no permit, and no place in line for one.
            stack = stack.clone();
        }
        // With passes in flight, they are what the stack waits for, and they speak for themselves.
        let stuck_at = asking
            .filter(|_| passes.is_empty())
            .map(|since| since + SLOW);
        tokio::select! {
            biased;
            Some(ended) = passes.join_next() => if let Err(error) = ended {
                tracing::warn!(controller = shared.name, %error, "a pass panicked as it ended");
            },
            ready = poll_fn(|task| stack.poll_ready(task).map_err(Into::into)), if can_start => {
                ready.map_err(|error| Error::unbox(error, format!("run controller {}: its stack has failed", shared.name)))?;
                // Only now are the triggers taken, so that the pass sees all that came while it waited.
                if let Some(started) = shared.queue.with(|queue, now| queue.start(now))
                    && let Some(pass) = begin(leader_run, started, &mut stack)
                {
                    passes.spawn(pass);
                }
                // Whatever readiness the pass has not taken with it goes back.
                (stack, asking) = (stack.clone(), None);
                tokio::task::coop::consume_budget().await;
            }
            () = shared.queue.changed() => {}
            Some(()) = OptionFuture::from(wake_at.map(sleep_until)) => {}
            Some(()) = OptionFuture::from(stuck_at.map(sleep_until)) => {
                tracing::warn!(controller = shared.name, "passes are due, but the stack has not been ready for {SLOW:?}; is a limit in it 0?");
                asking = Some(Instant::now());
            }
        }
    }
}
