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

use super::dispatch::{SLOW, Shift};
use crate::{
    error::{Error, error_chain},
    object::{Object, Version},
    pass::{Context, Pass, Recording, SeenGone, Shared},
    queue::{Action, DEFAULT_RETRY, Ending, Retry, Started, Trigger},
    stack::{PassFuture, Request, Stack, catch_panic},
};

/// How soon to ask again what became of a primary that left a selector.
const INQUIRY_RETRY: Duration = Duration::from_secs(5);

/// A pass's hold on its primary. If the pass is cancelled, its triggers go back to the queue.
struct Turn {
    shared: Arc<Shared>,
    started: Option<Started>,
    pass: Option<Arc<Pass>>,
    ending: Ending,
}

impl Drop for Turn {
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
struct SetAside(Mutex<Version>);

/// Calls the stack, and gives the rest of the pass. An object that does not decode is set aside and gets none.
pub(super) fn begin<K: Object>(
    shift: &Shift,
    started: Started,
    stack: &mut impl Stack<K>,
) -> Option<BoxFuture<'static, ()>> {
    let shared = &shift.shared;
    let ending = Ending {
        result: Ok(Action::Deferred(Duration::ZERO)),
        wake_at: None,
    };
    let mut turn = Turn {
        shared: shared.clone(),
        started: Some(started.clone()),
        pass: None,
        ending,
    };
    let Some(phase) = started.phase else {
        return Some(inquire(turn, started).boxed());
    };

    if shared
        .dry_run
        .as_ref()
        .is_some_and(|rehearsal| !rehearsal.admit(started.object.uid()))
    {
        turn.ending.result = Ok(Action::Skipped);
        return None;
    }
    // A restore of etcd can bring back what we have seen go.
    if started.triggers.contains(&Trigger::Relisted) {
        started.state.remove::<SeenGone>();
    }
    shared.queue_wait.record(started.waited);

    let pass = turn
        .pass
        .insert(Arc::new(Pass::new(
            shared.clone(),
            shift.permit.clone(),
            &started,
        )))
        .clone();
    let cx = Context::new(pass.clone(), phase);
    let recording = shared.is_inspected.then(|| Recording::begin(&cx, &started));
    let call = || {
        let req = Request::new(started.triggers.clone(), cx, shift.order.clone())?;
        Ok::<_, Error>(stack.call(req).map_err(Into::into).boxed())
    };
    let future = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(future)) => future,
        Err(payload) => ready(Err(Error::from_panic(&*payload).into())).boxed(),
        Ok(Err(error)) => {
            let version = started.object.version();
            if std::mem::replace(
                &mut *started.state.get_or_default::<SetAside>().0.lock(),
                version.clone(),
            ) != *version
            {
                tracing::warn!(controller = shared.name, %error, "set aside until it is mended");
            }
            shared
                .dry_run
                .iter()
                .for_each(|rehearsal| rehearsal.fail(started.object.target(), &error));
            shared
                .queue
                .update(|queue, now| queue.set_aside(&started.object, now));
            turn.ending.result = Ok(Action::Skipped);
            return None;
        }
    };
    Some(complete(turn, pass, future, recording).boxed())
}

/// A watch reports an object that leaves its selector just as it does one that is deleted. Only the server can tell.
async fn inquire(mut turn: Turn, started: Started) {
    let target = started.object.target();
    let found = match started.state.get::<SeenGone>() {
        Some(_) => Ok(None),
        None => turn.shared.cluster.get(target.kind(), target.key()).await,
    };
    match found {
        Ok(found) => {
            let live = found.filter(|live| live.uid() == started.object.uid());
            turn.shared
                .queue
                .with(|queue, _| queue.explain(&started.object, live));
        }
        Err(error) => {
            tracing::warn!(controller = turn.shared.name, %error, "cannot tell whether it was deleted or left the selector");
            turn.ending.result = Ok(Action::Deferred(INQUIRY_RETRY));
        }
    }
}

async fn complete(
    mut turn: Turn,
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
    turn.ending.result = Err(Retry::Undecided);
    let wishes = pass.end();
    turn.ending = Ending {
        result: result.as_ref().copied().map_err(|_| wishes.retry),
        wake_at: wishes.wake_at,
    };
    if let (Some(rehearsal), Ok(Action::Deferred(_))) = (&pass.controller.dry_run, &result) {
        rehearsal.defer(pass.object.uid());
    }
    recording
        .into_iter()
        .for_each(|recording| recording.end(&result, wishes.is_echo));
    if let Err(error) = &result {
        pass.controller
            .dry_run
            .iter()
            .for_each(|rehearsal| rehearsal.fail(object, &**error));
        let error = (!wishes.failure_reported).then(|| error_chain(&**error));
        if wishes.retry == Retry::Undecided {
            tracing::warn!(controller, %object, error, "no layer set a retry for a failed pass, so it comes within {DEFAULT_RETRY:?}");
        } else if error.is_some() {
            tracing::warn!(controller, %object, error, "pass failed");
        }
    }
}
