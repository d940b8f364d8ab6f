//! Picks the next step of a write. The functions here do no I/O and change nothing.

#[cfg(test)]
mod tests;

use serde_json::Value;

use super::{
    Body, DesiredOwner, EVICTION, Known, Outcome, SubresourceMethod, Write, Written, handover,
    hot::{self, Purpose},
    ownership::Ownership,
    repair::Probe,
    state::{Preconditions, Rejection, WriteState},
    subresource::SubresourceResponse,
};
use crate::{
    error::{Error, ErrorKind},
    object::Snapshot,
};

/// One write makes at most this many mutating requests.
const MAX_TRIES: u32 = 16;

/// No stored object has this resourceVersion. An apply that carries it creates the object if that
/// is absent, and otherwise conflicts.
const UNUSED_VERSION: &str = "1";

/// What the loop in `send` does next.
pub(super) enum NextStep {
    /// Read the object from the API server.
    GetObject,
    /// Read the primary from the API server, before it is made the object's owner.
    GetOwner,
    /// Ask discovery whether the object's kind has the `scale` subresource.
    DiscoverScale,
    /// Make a dry run, to learn why the API server refused an apply.
    Probe(Box<Probe>),
    /// Patch the object's metadata from `live` to `wanted`, ahead of the write itself.
    Prepare { live: Snapshot, wanted: Value },
    /// Send the write itself, with these preconditions.
    Send(Preconditions),
    /// Make the apply as a dry run, to learn what it would do to this hot object.
    Preview(Snapshot),
    /// Send the JSON patch `body`, whose tests stand for the resourceVersion of `live`.
    SendGuarded {
        live: Snapshot,
        body: String,
        purpose: Purpose,
    },
    /// End the write with this result.
    Finish(Result<Written, Error>),
}

/// Picks the next step of `write` from what its requests have shown so far.
pub(super) fn decide(write: &Write, state: &WriteState) -> NextStep {
    if let Some(response) = &state.accepted {
        if !state.fresh {
            return NextStep::GetObject;
        }
        return NextStep::Finish(Ok(subresource_result(write, state, response)));
    }
    if let Some(served) = &state.heat.served {
        return hot::settle(write, state, served)
            .unwrap_or_else(|error| NextStep::Finish(Err(error)));
    }
    if let Some(repair) = &state.repair
        && let Some(step) = repair.decide(write, state)
    {
        return step;
    }
    if let Some(rejection) = &state.rejection {
        if !state.fresh {
            return NextStep::GetObject;
        }
        if !was_race(rejection, &state.known) {
            return NextStep::Finish(Err(final_error(write, rejection)));
        }
    }
    if state.tries >= MAX_TRIES {
        let cause = format!("it changed under each of {MAX_TRIES} tries");
        let error = write.error(ErrorKind::Conflict, cause);
        return NextStep::Finish(Err(error.remedy("retry later")));
    }
    if write.body().is_create() {
        return NextStep::Send(Preconditions::default());
    }
    // The response to a dry run keeps the old resourceVersion whatever it would change. Only a
    // comparison with the stored object shows the effect, so a dry run reads the object first.
    if write.parts().dry_run && !state.fresh {
        return NextStep::GetObject;
    }
    match plan(write, state) {
        Ok(step) => step,
        Err(refusal) if state.fresh => NextStep::Finish(Err(refusal)),
        // The cache may lag, so the API server must confirm any reason to refuse the write.
        Err(_) => NextStep::GetObject,
    }
}

/// Builds the result of a write to a subresource from the object as it was read afterwards.
///
/// Other writers may have acted between the write and that read, so no resourceVersion is proved
/// to be ours, and a missing object counts as our deletion only after an eviction.
fn subresource_result(
    write: &Write,
    state: &WriteState,
    response: &SubresourceResponse,
) -> Written {
    let is_eviction = write
        .body()
        .subresource()
        .is_some_and(|sent| sent.name == EVICTION);
    let mut written = match state.known.object() {
        Some(live) if write.is_meant_for(live) => Written::present(Outcome::Changed, live.clone()),
        _ if is_eviction => state.gone(write, Outcome::Deleted, None),
        _ => state.gone(write, Outcome::Changed, None),
    };
    written.response = Some(response.clone());
    written
}

/// Returns `true` if the object, read again after a rejection, differs from what the rejected
/// request assumed. If it does not, sending the request again would get the same refusal.
fn was_race(rejection: &Rejection, now: &Known) -> bool {
    match now.object() {
        // If the object has not changed, the guards are at fault, and a plain request comes next.
        Some(_) if rejection.guarded_at.is_some() => true,
        Some(live) => !rejection.preconditions.hold_for(live),
        None => !rejection.was_absent,
    }
}

/// Returns the error for a rejection that no race explains.
fn final_error(write: &Write, rejection: &Rejection) -> Error {
    let is_not_found = matches!(
        rejection.error.kind(),
        ErrorKind::Gone | ErrorKind::UnknownKind
    );
    if write.is_status() && is_not_found {
        return write
            .error(ErrorKind::NoStatus, "its kind has no status subresource")
            .remedy("add `subresources: {status: {}}` to the CRD, or write the object itself");
    }
    if is_not_found && let Some(subresource) = write.body().subresource() {
        let cause = format!("its kind has no subresource {:?}", subresource.name);
        let error = write.error(ErrorKind::Usage, cause);
        return error.remedy("check the name, and for a custom resource the CRD's `subresources`");
    }
    rejection.error.duplicate()
}

/// Picks the next step for any verb but create, or gives the reason why the write cannot be made.
fn plan(write: &Write, state: &WriteState) -> Result<NextStep, Error> {
    match &state.known {
        Known::Nothing if can_send_unread(write, state) => {
            Ok(NextStep::Send(callers_preconditions(write, state)))
        }
        Known::Nothing => Ok(NextStep::GetObject),
        Known::Absent if may_create(write, state) => Ok(NextStep::Send(Preconditions {
            uid: None,
            version: adds_version(write, state).then(|| UNUSED_VERSION.into()),
        })),
        Known::Absent => plan_for_missing(write, state, "it does not exist"),
        Known::At(live) if !live.is_whole() && needs_full_object(write, live) => {
            Ok(NextStep::GetObject)
        }
        Known::At(live) if write.is_meant_for(live) => plan_for_existing(write, state, live),
        Known::At(_) => {
            let cause = "it was deleted, and another object has its name";
            plan_for_missing(write, state, cause)
        }
    }
}

/// A delete of a missing object succeeds, and any other write fails with `cause`.
fn plan_for_missing(write: &Write, state: &WriteState, cause: &str) -> Result<NextStep, Error> {
    if !state.fresh {
        return Ok(NextStep::GetObject);
    }
    if write.body().is_delete() {
        let written = state.gone(write, Outcome::Unchanged, None);
        return Ok(NextStep::Finish(Ok(written)));
    }
    Err(write.error(ErrorKind::Gone, cause))
}

fn plan_for_existing(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
) -> Result<NextStep, Error> {
    if let Some(required) = &state.required_version
        && required != live.version()
    {
        let version = live.version();
        let cause = format!("it has changed since it was read, and is now at version {version}");
        let error = write.error(ErrorKind::Conflict, cause);
        return Err(error.remedy("read it again and repeat the change"));
    }
    if let Some(owner) = &write.parts().owner
        && let Some(step) = plan_ownership(write, state, owner, live)?
    {
        return Ok(step);
    }
    if handover::needs_scale_discovery(write, state, live)? {
        return Ok(NextStep::DiscoverScale);
    }
    if let Some(wanted) = handover::handed_over(write, state, live)? {
        return prepare(write, state, live, wanted);
    }
    if state.uses_guards()
        && adds_version(write, state)
        && let Some(step) = hot::plan(write, state, live)?
    {
        return Ok(step);
    }

    let preconditions = if state.required_version.is_some() || adds_version(write, state) {
        Preconditions::at(live)
    } else if write.body().is_delete() || write.body().subresource().is_some() {
        Preconditions::uid_of(live)
    } else {
        callers_preconditions(write, state)
    };
    Ok(NextStep::Send(preconditions))
}

/// Checks that the primary may own `live`, and returns any step that must precede the write.
fn plan_ownership(
    write: &Write,
    state: &WriteState,
    owner: &DesiredOwner,
    live: &Snapshot,
) -> Result<Option<NextStep>, Error> {
    let ownership = owner.check(write, live)?;
    let is_delete = write.body().is_delete();
    if ownership == Ownership::Held || (is_delete && ownership != Ownership::Succeeding) {
        return Ok(None);
    }

    // The cache may not know yet that the primary has been deleted. In that case the object's
    // controller is the primary's successor, or the deletion has orphaned the object on purpose.
    match &state.owner {
        _ if ownership == Ownership::Outdated => {}
        None => return Ok(Some(NextStep::GetOwner)),
        Some(Err(error)) => return Err(error.duplicate()),
        Some(Ok(found)) => owner.check_primary_is_live(write, found.as_ref())?,
    }

    let write_sets_owner = match write.body() {
        _ if write.is_status() => false,
        Body::Update(_) => true,
        // Owner references are keyed by uid. An apply would add ours beside that of the deleted
        // primary, which it cannot remove if another field manager owns it.
        Body::Apply(_) => ownership != Ownership::Succeeding || owner.annotation.is_some(),
        _ => false,
    };
    if write_sets_owner || is_delete {
        return Ok(None);
    }
    let mut wanted = live.decode()?;
    owner.mark(&mut wanted);
    prepare(write, state, live, wanted).map(Some)
}

/// Picks the step that patches the object's metadata from `live` to `wanted`.
fn prepare(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
    wanted: Value,
) -> Result<NextStep, Error> {
    if state.uses_guards()
        && let Some(step) = hot::prepare(write, state, live, wanted.clone())?
    {
        return Ok(step);
    }
    let live = live.clone();
    Ok(NextStep::Prepare { live, wanted })
}

fn callers_preconditions(write: &Write, state: &WriteState) -> Preconditions {
    Preconditions {
        uid: write.target().uid.clone(),
        version: state.required_version.clone(),
    }
}

/// Returns `true` if the write gets a resourceVersion precondition even when the caller gave none, or
/// on a hot object the guards that stand for one.
fn adds_version(write: &Write, state: &WriteState) -> bool {
    let parts = write.parts();
    // The owner was checked, or the body was built, for one particular state of the object.
    if parts.owner.is_some() || parts.rebuild.is_some() {
        return true;
    }
    // Some subresources that are patched ignore a wrong uid. Those that are posted to check the uid,
    // and a write to either kind can never prove its echo.
    if let Some(subresource) = write.body().subresource() {
        return subresource.method != SubresourceMethod::Create;
    }
    if parts.seeks_proof && state.heat.can_prove_echo() {
        return true;
    }
    match write.body() {
        // A JSON patch is the difference from one particular state.
        Body::JsonPatch(_) => true,
        // The API server refuses a PUT of a custom resource that has no resourceVersion.
        Body::Update(_) => true,
        // An apply to the primary repeats the finalizers of the state that it changes.
        Body::Apply(_) if parts.is_primary => true,
        // The `status` subresource of a custom resource ignores a wrong uid, so only a
        // resourceVersion keeps the write off a re-created object.
        _ => parts.is_status && parts.target.uid.is_some(),
    }
}

/// Returns `true` if the write needs more of `live` than a metadata-only or transformed cache holds.
fn needs_full_object(write: &Write, live: &Snapshot) -> bool {
    let parts = write.parts();
    let builds_on_content = match write.body() {
        Body::JsonPatch(_) => true,
        Body::Apply(_) => parts.is_primary,
        _ => false,
    };
    let owner = parts.owner.as_ref();
    builds_on_content
        || handover::needs_full_object(write, live)
        || owner.is_some_and(|owner| owner.judge.is_some() || !owner.is_named_by(live))
}

/// Returns `true` if the caller's own preconditions make the write safe without reading the object.
fn can_send_unread(write: &Write, state: &WriteState) -> bool {
    let parts = write.parts();
    if parts.owner.is_some() || parts.rebuild.is_some() {
        return false;
    }
    let has_uid = parts.target.uid.is_some();
    let has_version = state.required_version.is_some();
    match write.body() {
        Body::JsonPatch(_) | Body::Subresource(_) => false,
        Body::Delete(_) => has_uid,
        // An apply that has a stale resourceVersion and no uid would re-create a deleted object.
        Body::Apply(_) if has_version => has_uid,
        _ => has_version || !adds_version(write, state),
    }
}

/// Returns `true` for an apply that does not refer to any particular existing object.
fn may_create(write: &Write, state: &WriteState) -> bool {
    write.body().is_apply()
        && !write.is_status()
        && write.target().uid.is_none()
        && state.required_version.is_none()
}
