//! One pass, from the queue through the stack and back.

use std::{
    future::ready,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::dispatch::{LeaderRun, SLOW};
use crate::{
    error::{Error, error_chain},
    object::{Object, Version},
    pass::{Context, ControllerState, Pass, Recording, SeenGone},
    queue::{Action, DEFAULT_RETRY, Ending, RetryDecision, Started, Trigger},
    stack::{PassFuture, Request, Stack, catch_panic},
};

/// How soon to ask again what became of a primary that left a selector.
const INQUIRY_RETRY: Duration = Duration::from_secs(5);

/// A pass's hold on its primary. If the pass is cancelled, its triggers go back to the queue.
struct RunningPass {
    shared: Arc<ControllerState>,
    started: Option<Started>,
    pass: Option<Arc<Pass>>,
    ending: Ending,
}

impl Drop for RunningPass {
    fn drop(&mut self) {
        // Contexts that outlive the pass must not write beside the next.
        self.pass.take().map(|pass| pass.end());
        if let Some(started) = self.started.take() {
            self.shared
                .queue
                .update(|queue, now| queue.finish(started, self.ending, now));
        }
    }
}

/// The last version of a primary that was reported as set aside.
#[derive(Default)]
struct ReportedUndecodable(Mutex<Version>);

/// Calls the stack, and gives the rest of the pass. An object that does not decode is set aside and gets none.
pub(super) fn begin<K: Object>(
    leader_run: &LeaderRun,
    started: Started,
    stack: &mut impl Stack<K>,
) -> Option<BoxFuture<'static, ()>> {
    let shared = &leader_run.shared;
    let ending = Ending {
        result: Ok(Action::Deferred(Duration::ZERO)),
        wake_at: None,
    };
    let mut running = RunningPass {
        shared: shared.clone(),
        started: Some(started.clone()),
        pass: None,
        ending,
    };
    let Some(phase) = started.phase else {
        return Some(inquire(running, started).boxed());
    };

    if shared
        .dry_run
        .as_ref()
        .is_some_and(|dry_run| !dry_run.admit(started.object.uid()))
    {
        running.ending.result = Ok(Action::Skipped);
        return None;
    }
    // A restore of etcd can bring back what we have seen go.
    if started.triggers.contains(&Trigger::Relisted) {
        started.state.remove::<SeenGone>();
    }
    shared.queue_wait.record(started.waited);

    let pass = running
        .pass
        .insert(Arc::new(Pass::new(
            shared.clone(),
            leader_run.permit.clone(),
            &started,
        )))
        .clone();
    let cx = Context::new(pass.clone(), phase);
    let recording = shared.is_inspected.then(|| Recording::begin(&cx, &started));
    let call = || {
        let req = Request::new(started.triggers.clone(), cx, leader_run.order.clone())?;
        Ok::<_, Error>(stack.call(req).map_err(Into::into).boxed())
    };
    let future = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(future)) => future,
        Err(payload) => ready(Err(Error::from_panic(&*payload).into())).boxed(),
        Ok(Err(error)) => {
            let version = started.object.version();
            if std::mem::replace(
                &mut *started
                    .state
                    .get_or_default::<ReportedUndecodable>()
                    .0
                    .lock(),
                version.clone(),
            ) != *version
            {
                tracing::warn!(controller = shared.name, %error, "set aside until it is mended");
            }
            shared
                .dry_run
                .iter()
                .for_each(|dry_run| dry_run.fail(started.object.target(), &error));
            shared
                .queue
                .update(|queue, now| queue.mark_undecodable(&started.object, now));
            running.ending.result = Ok(Action::Skipped);
            return None;
        }
    };
    Some(complete(running, pass, future, recording).boxed())
}

/// A watch reports an object that leaves its selector just as it does one that is deleted. Only the server can tell.
async fn inquire(mut running: RunningPass, started: Started) {
    let target = started.object.target();
    let found = match started.state.get::<SeenGone>() {
        Some(_) => Ok(None),
        None => {
            running
                .shared
                .cluster
                .get(target.kind(), target.key())
                .await
        }
    };
    match found {
        Ok(found) => {
            let live = found.filter(|live| live.uid() == started.object.uid());
            running
                .shared
                .queue
                .with(|queue, _| queue.explain(&started.object, live));
        }
        Err(error) => {
            tracing::warn!(controller = running.shared.name, %error, "cannot tell whether it was deleted or left the selector");
            running.ending.result = Ok(Action::Deferred(INQUIRY_RETRY));
        }
    }
}

async fn complete(
    mut running: RunningPass,
    pass: Arc<Pass>,
    future: PassFuture,
    recording: Option<Recording>,
) {
    let (controller, object) = (&*pass.controller.name, pass.object.target());
    let watchdog = async {
        let (began, mut limit) = (Instant::now(), SLOW);
        loop {
            sleep_until(began + limit).await;
            tracing::warn!(controller, %object, "a pass has run for {limit:?}; a `timeout` layer would end it");
            limit *= 2;
        }
    };
    // The future is dropped before the pass ends, so what layers say from their drop guards counts.
    let result = tokio::select! {
        biased;
        result = catch_panic(future) => result,
        never = watchdog => never,
    };
    // Set first, since what follows runs users' `Drop` and `Display`, which may panic.
    running.ending.result = Err(RetryDecision::Undecided);
    let decisions = pass.end();
    running.ending = Ending {
        result: result.as_ref().copied().map_err(|_| decisions.retry),
        wake_at: decisions.wake_at,
    };
    if let (Some(dry_run), Ok(Action::Deferred(_))) = (&pass.controller.dry_run, &result) {
        dry_run.defer(pass.object.uid());
    }
    recording
        .into_iter()
        .for_each(|recording| recording.end(&result, decisions.is_echo));
    if let Err(error) = &result {
        pass.controller
            .dry_run
            .iter()
            .for_each(|dry_run| dry_run.fail(object, &**error));
        let error = (!decisions.failure_reported).then(|| error_chain(&**error));
        if decisions.retry == RetryDecision::Undecided {
            tracing::warn!(controller, %object, error, "no layer set a retry for a failed pass, so it comes within {DEFAULT_RETRY:?}");
        } else if error.is_some() {
            tracing::warn!(controller, %object, error, "pass failed");
        }
    }
}
