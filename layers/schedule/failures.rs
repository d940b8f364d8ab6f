//! Joins the failures of a reconcile's tasks, schedules and inner service into one error.

use std::{error::Error as StdError, fmt};

use lapstrake::{Action, BoxError, Context, Result, error_chain};

use super::super::retry::{is_permanent, recourse};

/// The error of a task, with the run that it belongs to.
#[derive(Debug, thiserror::Error)]
#[error("task {task:?} failed in its run for {scheduled}")]
pub(super) struct TaskFailed {
    pub(super) task: String,
    pub(super) scheduled: k8s_openapi::jiff::Timestamp,
    pub(super) source: BoxError,
}

/// Several errors. Its `source` is the one that a retry is most likely to cure, so that an invalid
/// schedule does not keep another failure from being retried.
#[derive(Debug)]
struct Failures(Vec<BoxError>);

/// Returns the result of a reconcile in which the inner service has returned `inner`, and the
/// schedules have had `failures`.
pub(super) fn join(
    cx: &Context,
    inner: Result<Action>,
    mut failures: Vec<BoxError>,
) -> Result<Action> {
    if failures.is_empty() {
        return inner;
    }
    match inner {
        // The error takes the place of the action, and must not cancel the timer that it asks for.
        Ok(Action::Requeue(delay) | Action::Deferred(delay)) => cx.wake_within(delay),
        Ok(_) => {}
        Err(error) => failures.push(error),
    }
    Err(Failures(failures).into())
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<String> = self.0.iter().map(|error| error_chain(&**error)).collect();
        f.write_str(&texts.join("; "))
    }
}

impl StdError for Failures {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0
            .iter()
            .map(|error| &**error as &(dyn StdError + 'static))
            .min_by_key(|error| (is_permanent(*error), recourse(*error)))
    }
}
