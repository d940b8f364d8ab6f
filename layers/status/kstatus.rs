//! Derives kstatus's `Reconciling` and `Stalled` conditions from the result of a reconcile.
//!
//! Both are present only while they are true, never together, and only beside a false `Ready`.

use std::{error::Error as StdError, iter};

use lapstrake::{BoxError, Context, Error, Recourse};

use super::{
    super::{
        retry::{is_exhausted, is_permanent, recourse},
        workflow::{NodeOutcome, WorkflowExt},
    },
    READY, StatusExt,
    error_conditions::STALLED,
    stage::Stage,
};

pub(super) const RECONCILING: &str = "Reconciling";

/// The reason that Flux's own controllers give to `Reconciling` after a failure.
const RETRYING: &str = "ProgressingWithRetry";

/// Marks an error as one that needs a person, so that a layer with
/// [`kstatus_conditions`](super::StatusLayer::kstatus_conditions) shows `Stalled`.
///
/// Unlike [`permanent`](super::super::retry::permanent), this changes neither the error's text nor
/// its retries. Use it where no trigger would tell the controller that the cause has been removed.
///
/// ```
/// use lapstrake::{layers::status::stalled, prelude::*};
///
/// fn check_licence(has_expired: bool) -> Result<()> {
///     if has_expired {
///         return Err(stalled("the licence has expired"));
///     }
///     Ok(())
/// }
/// ```
pub fn stalled(error: impl Into<BoxError>) -> BoxError {
    Box::new(Mark(Box::new(Mark(error.into()))))
}

/// The type whose presence in a chain of causes shows that an error needs a person. A wrapper such
/// as `#[error(transparent)]` hides the error that it wraps from downcasts, so there are two marks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Mark(#[source] BoxError);

fn needs_a_person(error: &(dyn StdError + 'static)) -> bool {
    let mut causes = iter::successors(Some(error), |&error| error.source());
    causes.any(|cause| cause.is::<Mark>())
        || is_permanent(error)
        || recourse(error) == Recourse::Report
}

/// Returns `true` if a node of the workflow has failed for good. The reconcile's error need not show
/// that, because it speaks for the node that is most likely to recover, or tolerates the failure.
fn has_stalled_node(cx: &Context) -> bool {
    cx.report().is_ok_and(|report| {
        report.outcomes().any(
            |(_, outcome)| matches!(outcome, NodeOutcome::Failed(error) if needs_a_person(&**error)),
        )
    })
}

/// The reason and the message of a staged condition.
#[derive(Clone)]
struct Words(String, String);

/// Returns the words of the condition `name`, if it is staged with a status that `is_wanted`.
fn staged_words(stage: &Stage, name: &str, is_wanted: fn(&str) -> bool) -> Option<Words> {
    let staged = stage.staged.lock();
    let (_, condition) = staged.conditions.iter().find(|(other, _)| other == name)?;
    let condition = condition.as_ref()?;
    let text = |field: &str| condition[field].as_str().unwrap_or_default().to_owned();
    is_wanted(&text("status")).then(|| Words(text("reason"), text("message")))
}

/// Stages both conditions, to go with what the reconcile has staged and with its `failure`.
pub(super) fn stage(cx: &Context, stage: &Stage, failure: Option<&BoxError>) -> Result<(), Error> {
    let said_stalled = staged_words(stage, STALLED, |status| status == "True");
    let said_reconciling = staged_words(stage, RECONCILING, |status| status == "True");
    let unready = staged_words(stage, READY, |status| status != "True");
    let is_hopeless = stage.fault().is_some()
        || failure.is_some_and(|failure| needs_a_person(&**failure) || is_exhausted(cx, failure))
        || has_stalled_node(cx);

    let shown = match (said_stalled, said_reconciling, unready.clone()) {
        (Some(words), _, _) => Some((STALLED, words)),
        (None, _, Some(words)) if is_hopeless => Some((STALLED, words)),
        (None, Some(words), _) => Some((RECONCILING, words)),
        (None, None, Some(Words(_, message))) if failure.is_some() => {
            Some((RECONCILING, Words(RETRYING.into(), message)))
        }
        (None, None, words) => words.map(|words| (RECONCILING, words)),
    };
    cx.remove_condition(STALLED)?;
    cx.remove_condition(RECONCILING)?;
    if let Some((name, Words(reason, message))) = shown {
        if unready.is_none() {
            cx.set_condition(READY, false, &reason, &message)?;
        }
        cx.set_condition(name, true, &reason, &message)?;
    }
    Ok(())
}

pub(super) fn is_kstatus(name: &str) -> bool {
    matches!(name, STALLED | RECONCILING)
}
