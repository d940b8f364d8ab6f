//! Shows a failure in a smaller status, or else in an Event, when the staged status is refused.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use lapstrake::{Context, Error, ErrorKind, EventType, error_chain};

use super::{
    READY,
    compose::{CONDITIONS, Staged},
    in_place, refusal,
    stage::Stage,
    trail::{HandledRefusal, Trail},
    writes::{STATUS_REFUSED, send_staged},
};

/// Writes as much as the API server accepts of the staged status, which describes a failure.
///
/// `refused` is the error for the whole status, and `message` is the text for `Ready`. Nothing is
/// sent if an earlier reconcile has done this for the same errors and the primary has not changed.
pub(super) async fn show_failure(cx: &Context, stage: &Stage, refused: &Error, message: &str) {
    let trail = Trail::of(cx);
    let text_hash =
        BuildHasherDefault::<DefaultHasher>::default().hash_one((message, refused.to_string()));
    let handled = || HandledRefusal {
        text_hash,
        version: stage.latest().version().clone(),
    };
    if trail.lock().troubles_mut().handled == Some(handled()) {
        return;
    }

    let mut note = error_chain(refused);
    match write_less(cx, stage, refused, message).await {
        Ok(()) => {}
        Err(error) if !refusal::is_lasting(&error) => return,
        Err(error) => {
            let smaller = error_chain(&error);
            if smaller != note {
                note = format!("{note}; a smaller status was refused too: {smaller}");
            }
        }
    }
    trail.lock().troubles_mut().handled = Some(handled());
    cx.event(EventType::Warning, STATUS_REFUSED, note);
}

/// Sends ever smaller statuses until one is accepted. Fails with the last refusal.
async fn write_less(
    cx: &Context,
    stage: &Stage,
    refused: &Error,
    message: &str,
) -> Result<(), Error> {
    let staged = stage.staged.lock().clone();
    let shows_ready = staged.status_of(READY) == Some("False");
    let mut last_error = None;
    if refusal::is_about_content(refused) {
        let mut candidates = Vec::new();
        candidates.extend(without_refused_parts(&staged, refused));
        // The error hook's part may be acceptable where the handler's is not.
        if !staged.hook_conditions.is_empty() {
            candidates.push(only_conditions(&staged, |name| {
                staged.describes_failure(name)
            }));
        }
        if shows_ready {
            let goes_with_ready = |name: &str| staged.goes_with_ready(name);
            candidates.push(only_conditions(&staged, goes_with_ready));
            // A schema may not allow one of kstatus's conditions. The other must still be removed.
            candidates.push(only_conditions(&staged, |name| {
                name == READY || (goes_with_ready(name) && staged.status_of(name).is_none())
            }));
        }
        candidates.dedup();
        for candidate in candidates {
            *stage.staged.lock() = candidate;
            match send_staged(cx, stage).await {
                Err(error) if refusal::is_about_content(&error) => last_error = Some(error),
                result => return result,
            }
        }
    } else if refused.kind() != ErrorKind::NoStatus {
        return Ok(());
    }

    let latest_refusal = last_error.as_ref().unwrap_or(refused);
    if shows_ready && in_place::show_failure(cx, stage, message, latest_refusal).await? {
        return Ok(());
    }
    last_error.map_or(Ok(()), Err)
}

/// Returns `staged` without the changes that `refused` names, or `None` if it names none of them.
fn without_refused_parts(staged: &Staged, refused: &Error) -> Option<Staged> {
    let mut smaller = staged.clone();
    for name in staged.field_names() {
        if refusal::names_field(refused, name) {
            smaller.unchanged_fields.push(name.clone());
        }
    }
    // The server names a condition by its index in the merged list, which does not identify it. So
    // only the conditions that describe the failure are kept.
    if refusal::names_field(refused, CONDITIONS) {
        smaller
            .conditions
            .retain(|(name, _)| staged.describes_failure(name));
    }
    let is_smaller = smaller != *staged;
    // Without any sign of the failure, a part of the status would pass for the whole.
    let shows_failure =
        smaller.status_of(READY) == Some("False") || smaller.observed_generation.is_some();
    (is_smaller && shows_failure).then_some(smaller)
}

/// Returns a status that changes only `observedGeneration` and the conditions that `is_kept` picks.
fn only_conditions(staged: &Staged, is_kept: impl Fn(&str) -> bool) -> Staged {
    let mut conditions = staged.conditions.clone();
    conditions.retain(|(name, _)| is_kept(name));
    Staged {
        conditions,
        observed_generation: staged.observed_generation,
        is_failure: true,
        ..Staged::default()
    }
}
