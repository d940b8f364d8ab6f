//! The async shell around the queue: it waits for a primary to be due and the stack to be ready, and runs the pass.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::OptionFuture};
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Shared;
use crate::{
    Action, Context, Error, ErrorKind, Object, PassFuture, Request, Result, Stack, Version,
    context::Pass,
    handler::{catch_panic, panicked},
    queue::{DEFAULT_RETRY, Ending, Retry, Started},
    report,
};

/// When a pass that is still running, or a stack that is still not ready, is first reported.
const SLOW: Duration = Duration::from_secs(60);

/// Runs passes until `stop`, and then gives those in flight `drain_limit` to finish.
pub(super) async fn run<K: Object>(
    shared: Arc<Shared>,
    stack: impl Stack<K>,
    stop: CancellationToken,
    drain_limit: Duration,
) -> Result<(), Error> {
    let mut passes = JoinSet::new();
    let result = stop.run_until_cancelled(dispatch(&shared, stack, &mut passes)).await.unwrap_or(Ok(()));
    if timeout(drain_limit, async { while passes.join_next().await.is_some() {} }).await.is_err() {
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
    shared: &Arc<Shared>,
    mut stack: impl Stack<K>,
    passes: &mut JoinSet<()>,
) -> Result<(), Error> {
    // Since when the stack has been asked for readiness that no pass has used.
    let mut asking: Option<Instant> = None;
    loop {
        if let Some(refusal) = shared.refusal.get() {
            return Err(Error::new(ErrorKind::Config, refusal));
        }
        let (wake_at, can_start) = shared.queue.with(|queue, now| (queue.advance(now), queue.can_start()));
        if can_start {
            asking.get_or_insert_with(Instant::now);
        } else if asking.take().is_some() {
            // What was due has been deleted. A clone holds no permit, and no place in line for one.
            stack = stack.clone();
        }
        // With passes in flight, they are what the stack waits for, and they speak for themselves.
        let stuck_at = asking.filter(|_| passes.is_empty()).map(|since| since + SLOW);
        tokio::select! {
            biased;
            Some(_) = passes.join_next() => {}
            ready = poll_fn(|task| stack.poll_ready(task).map_err(Into::into)), if can_start => {
                ready.map_err(|error| Error::unbox(error, format!("run controller {}: its stack has failed", shared.name)))?;
                // Only now are the triggers taken, so that the pass sees all that came while it waited.
                if let Some(started) = shared.queue.with(|queue, now| queue.start(now))
                    && let Some(pass) = begin(shared, started, &mut stack)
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

/// The last version of a primary that was reported as set aside.
#[derive(Default)]
struct SetAside(Mutex<Version>);

/// Calls the stack, and gives the rest of the pass. An object that does not decode is set aside and gets none.
fn begin<K: Object, S: Stack<K>>(
    shared: &Arc<Shared>,
    started: Started,
    stack: &mut S,
) -> Option<impl Future<Output = ()> + use<K, S>> {
    let pass = Arc::new(Pass::new(shared.clone(), &started));
    let call = || {
        let req =
            Request::new(started.object.clone(), started.phase, started.triggers.clone(), Context::new(pass.clone()))?;
        Ok::<_, Error>(stack.call(req).map_err(Into::into).boxed())
    };
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(future)) => Some(complete(Ended(pass), started, future)),
        Err(payload) => {
            Some(complete(Ended(pass), started, std::future::ready(Err(panicked(&*payload).into())).boxed()))
        }
        Ok(Err(error)) => {
            let version = started.object.version();
            if std::mem::replace(&mut *started.state.get_or_default::<SetAside>().0.lock(), version.clone()) != *version
            {
                tracing::warn!(controller = shared.name, %error, "set aside until it is mended");
            }
            shared
                .queue
                .with(|queue, now| queue.finish(started, Ending { result: Ok(Action::Skipped), wake_at: None }, now));
            None
        }
    }
}

/// Ends a pass that is cancelled too, so that contexts which outlive it cannot write.
struct Ended(Arc<Pass>);

impl Drop for Ended {
    fn drop(&mut self) {
        self.0.end();
    }
}

async fn complete(pass: Ended, started: Started, future: PassFuture) {
    let (controller, object) = (&pass.0.controller, &pass.0.primary);
    let watchdog = async {
        let (began, mut limit) = (Instant::now(), SLOW);
        loop {
            sleep_until(began + limit).await;
            tracing::warn!(controller = controller.name, %object, "a pass has run for {limit:?}; a `timeout` layer would end it");
            limit *= 2;
        }
    };
    // The future is dropped before the pass ends, so what layers say from their drop guards counts.
    let result = tokio::select! {
        biased;
        result = catch_panic(future) => result,
        never = watchdog => never,
    };
    let progress = pass.0.end();
    if let Err(error) = &result {
        let error = report(&**error);
        let unreported = (!progress.failure_reported).then_some(error);
        if progress.retry == Retry::Undecided {
            tracing::warn!(controller = controller.name, %object, error = unreported, "no layer set a retry for a failed pass, so it comes within {DEFAULT_RETRY:?}");
        } else if unreported.is_some() {
            tracing::warn!(controller = controller.name, %object, error = unreported, "pass failed");
        }
    }
    let ending = Ending { result: result.map_err(|_| progress.retry), wake_at: progress.wake_at };
    controller.queue.update(|queue, now| queue.finish(started, ending, now));
}
