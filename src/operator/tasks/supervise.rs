//! Starts, retries and stops one leader task.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::JoinError,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::BoxError;
use tracing::Instrument;

use super::{Task, TaskContext, context::Fence};
use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, TaskHealth},
    pass::{DryRunState, LeaderPermit},
    telemetry::truncated_error,
};

/// The delay before the first retry. Each later delay is twice as long, up to [`LONGEST_DELAY`].
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// How long a call must run for the task's earlier failures to be forgotten. Many tasks never
/// return, so a success cannot be waited for.
const RECOVERY_TIME: Duration = Duration::from_secs(60);

/// How long a dry run waits for a task to return before it stops that task.
const DRY_RUN_LIMIT: Duration = Duration::from_secs(5);

/// One task of a running operator. It lasts across terms of leadership.
pub(in crate::operator) struct Supervisor {
    task: Task,
    health: Arc<Mutex<TaskHealth>>,
    failures_total: metrics::Counter,
    /// Each call holds this lock. A call that blocks its thread outlives its cancellation, and the
    /// call of the next term must not run beside it.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// What the task would have done. This is `None` unless the operator is making a dry run.
    pub(in crate::operator) dry_run: Option<Arc<DryRunState>>,
    /// This is cancelled when the only call of a dry run has returned.
    dry_run_over: CancellationToken,
}

/// Resets a task's health when its term ends, also if that happens by a dropped future.
struct ResetOnDrop<'a>(&'a Supervisor);

impl Drop for ResetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.health.lock().running = false;
        self.0.forget_failures();
    }
}

impl Supervisor {
    pub(in crate::operator) fn new(operator: &Operator, task: &Task) -> Self {
        metrics::describe_counter!(
            "lapstrake_task_failures_total",
            "Calls of a leader task that returned an error or panicked."
        );
        let failures_total = metrics::counter!(
            "lapstrake_task_failures_total",
            "operator" => operator.name.clone(),
            "task" => task.name.clone()
        );
        // Adding 0 creates the counter, so that Prometheus sees its first count as an increase.
        failures_total.increment(0);
        Self {
            task: task.clone(),
            health: Arc::new(Mutex::new(TaskHealth {
                name: task.name.clone(),
                running: false,
                failures: 0,
                error: None,
                progress: None,
            })),
            failures_total,
            turn: Arc::default(),
            dry_run: operator.settings.dry_run.then(Arc::default),
            dry_run_over: CancellationToken::new(),
        }
    }

    pub(in crate::operator) fn is_per_shard(&self) -> bool {
        self.task.is_per_shard
    }

    pub(in crate::operator) fn health(&self) -> TaskHealth {
        self.health.lock().clone()
    }

    /// Waits until the task has had its time in a dry run.
    pub(in crate::operator) async fn until_dry_run_is_over(&self) {
        _ = timeout(DRY_RUN_LIMIT, self.dry_run_over.cancelled()).await;
    }

    /// Calls the task until it succeeds, or until `stop` is cancelled and the task has ended.
    /// Dropping the future cancels the task at once.
    pub(in crate::operator) async fn lead(
        &self,
        operator: &Operator,
        permit: &LeaderPermit,
        stop: &CancellationToken,
    ) {
        let _reset = ResetOnDrop(self);
        self.health.lock().progress = None;
        while !stop.is_cancelled() {
            let fence = Fence {
                task: self.task.name.as_str().into(),
                permit: permit.clone(),
                ended: CancellationToken::new(),
            };
            self.health.lock().running = true;
            let result = self.call(operator, &fence, stop).await;
            self.health.lock().running = false;

            if let Some(dry_run) = &self.dry_run {
                if let Err(error) = &result {
                    dry_run.fail_task(&fence.heading(), &**error);
                }
                self.dry_run_over.cancel();
                return;
            }
            let Err(error) = result else {
                return;
            };
            let delay = self.record_failure(&error);
            stop.run_until_cancelled(sleep(delay)).await;
        }
    }

    /// Calls the task once. A call that is cancelled because of `stop` counts as a success.
    async fn call(
        &self,
        operator: &Operator,
        fence: &Fence,
        stop: &CancellationToken,
    ) -> Result<(), BoxError> {
        let _end = fence.ended.clone().drop_guard();
        let client = operator.client.clone();
        let cx = TaskContext::new(
            client,
            fence.clone(),
            stop.clone(),
            self.dry_run.clone(),
            self.health.clone(),
        );
        let mut call = self.spawn(operator.clone(), cx.clone(), fence.permit.clone());

        let forget_when_recovered = async {
            sleep(RECOVERY_TIME).await;
            self.forget_failures();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            joined = &mut call => return outcome(joined),
            () = stop.cancelled() => {}
            () = forget_when_recovered => {}
        }

        if cx.is_graceful() {
            let drain_limit = operator.settings.drain_limit;
            if let Ok(joined) = timeout(drain_limit, &mut call).await {
                return outcome(joined);
            }
            tracing::warn!(
                task = self.task.name,
                "cancelling a task that outlasted {drain_limit:?}"
            );
        }
        fence.ended.cancel();
        call.abort();
        // The Lease is released once this returns, so the task's future must be gone by then.
        outcome(call.await)
    }

    fn spawn(
        &self,
        operator: Operator,
        cx: TaskContext,
        permit: LeaderPermit,
    ) -> AbortOnDropHandle<Result<(), BoxError>> {
        let function = self.task.function.clone();
        let turn = self.turn.clone();
        let mut call = Box::pin(async move {
            let _turn = turn.lock().await;
            function(cx, &operator).await
        });
        // When a frozen process resumes, the task may be polled before the operator has noticed
        // that the term is over. It must not take another step then.
        let while_leading = poll_fn(move |context| {
            if permit.is_valid() {
                call.as_mut().poll(context)
            } else {
                let cause = "this replica's hold on the Lease has run out";
                Poll::Ready(Err(Error::new(ErrorKind::NotLeader, cause).into()))
            }
        });
        let span = tracing::info_span!("task", task = self.task.name);
        AbortOnDropHandle::new(tokio::spawn(while_leading.instrument(span)))
    }

    /// Logs, counts and shows `error`, and returns how long to wait before the next call.
    fn record_failure(&self, error: &BoxError) -> Duration {
        let error = truncated_error(&**error);
        let failures = {
            let mut health = self.health.lock();
            health.failures = health.failures.saturating_add(1);
            health.error = Some(error.clone());
            health.failures
        };
        self.failures_total.increment(1);
        let delay = delay_after(failures);
        tracing::warn!(task = self.task.name, error, failures, retry_in = ?delay, "a task failed");
        delay
    }

    fn forget_failures(&self) {
        let mut health = self.health.lock();
        health.failures = 0;
        health.error = None;
    }
}

fn outcome(joined: Result<Result<(), BoxError>, JoinError>) -> Result<(), BoxError> {
    match joined.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(payload)) => Err(Error::from_panic(&*payload).into()),
        Err(Err(_cancelled)) => Ok(()),
    }
}

/// Returns how long to wait after this many failures in a row.
fn delay_after(failures: u32) -> Duration {
    let factor = 2u32.saturating_pow(failures.saturating_sub(1));
    FIRST_DELAY.saturating_mul(factor).min(LONGEST_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_minute() {
        let delays = [1, 2, 3, 7, u32::MAX].map(|failures| delay_after(failures).as_secs());
        assert_eq!(delays, [1, 2, 4, 60, 60]);
    }
}
