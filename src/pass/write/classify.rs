//! Interprets the response to one mutating request. The functions here do no I/O and change nothing.

use super::{
    Known, Outcome, Write, Written, repair,
    state::{Preconditions, WriteState},
    subresource::SubresourceResponse,
};
use crate::{
    error::{Error, ErrorKind},
    object::Snapshot,
};

/// The mutating request that a response belongs to.
pub(super) struct Sent {
    pub(super) preconditions: Preconditions,
    /// Whether the request was a patch of the object's metadata, ahead of the write itself.
    pub(super) is_preparation: bool,
    pub(super) form: Form,
}

/// How a request makes sure that the object is as we believe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// By its preconditions alone.
    Plain,
    /// By the tests of a guarded patch.
    Guarded,
    /// It need not, because it is the dry run of an apply to a hot object.
    Preview,
}

impl Sent {
    pub(super) fn write(preconditions: Preconditions) -> Self {
        Self {
            preconditions,
            is_preparation: false,
            form: Form::Plain,
        }
    }

    pub(super) fn preparation(preconditions: Preconditions) -> Self {
        Self {
            preconditions,
            is_preparation: true,
            form: Form::Plain,
        }
    }

    pub(super) fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }
}

/// A successful response to a mutating request.
pub(super) enum Response {
    /// The object after the request. `created` says whether the status code was 201 Created.
    Object { object: Snapshot, created: bool },
    /// The answer of a subresource, which does not show the object.
    Subresource(SubresourceResponse),
}

/// What a response means for the write.
#[derive(Debug)]
pub(super) enum Verdict {
    /// The write is complete.
    Done(Written),
    /// A preparatory patch was accepted, and the write itself is still to be sent.
    Prepared(Written),
    /// An apply was accepted, but its response shows fields that our field manager wrote by create
    /// or update. They must be handed over to the apply, which must then be sent again.
    NeedsHandover(Written),
    /// The preview of an apply has returned this object.
    Previewed(Snapshot),
    /// We may not patch the object to hand over fields of its status, so a guarded patch of the
    /// status must remove them.
    CannotHandOver,
    /// A subresource accepted the write, and the object must be read to see the effect.
    Accepted(SubresourceResponse),
    /// The request was refused, perhaps because the object was not as we believed.
    Stale(Error),
    /// An apply was refused, perhaps because of what the object already holds.
    Obstructed(Error),
    /// The request failed, and reading the object again would not help.
    Failed(Error),
}

/// Interprets the `response` to the request `sent`, which was planned from `state`.
pub(super) fn classify(
    write: &Write,
    state: &WriteState,
    sent: &Sent,
    response: Result<Response, Error>,
) -> Verdict {
    let written = match response {
        Ok(Response::Object { object, .. }) if sent.form == Form::Preview => {
            return Verdict::Previewed(object);
        }
        Ok(Response::Object { object, created }) => {
            effect(write, state, &sent.preconditions, object, created)
        }
        Ok(Response::Subresource(response)) => return Verdict::Accepted(response),
        // A hot object has always changed meanwhile, so a denial would pass for a race each time.
        Err(error)
            if sent.form != Form::Plain
                && is_denial(&error)
                && !repair::may_help(write, &error) =>
        {
            return Verdict::Failed(error);
        }
        Err(error) if may_be_stale(write, &error) || may_be_outdated(write, sent, &error) => {
            return Verdict::Stale(error);
        }
        Err(error) if is_forbidden_handover(write, state, sent, &error) => {
            return Verdict::CannotHandOver;
        }
        Err(error) if may_be_obstructed(write, state, sent, &error) => {
            return Verdict::Obstructed(error);
        }
        Err(error) => return Verdict::Failed(error),
    };
    if sent.is_preparation {
        Verdict::Prepared(written)
    } else if needs_handover(write, state, &written) {
        Verdict::NeedsHandover(written)
    } else {
        Verdict::Done(written)
    }
}

/// Works out what an accepted request did to the object.
fn effect(
    write: &Write,
    state: &WriteState,
    preconditions: &Preconditions,
    object: Snapshot,
    created: bool,
) -> Written {
    // A delete that removes the object at once returns a `Status`, or for some kinds the object as
    // it was. Neither has a deletionTimestamp.
    if write.body().is_delete() && !object.is_terminating() {
        return state.gone(write, Outcome::Deleted, preconditions.uid.as_deref());
    }
    if object.is_gone() {
        let target = object.target().clone();
        return Written::absent(Outcome::Deleted, target, object.version().clone());
    }

    let required = preconditions.version.as_ref();
    let before = required.or(state.known.object().map(Snapshot::version));
    let outcome = if created {
        Outcome::Created
    } else if before == Some(object.version()) {
        Outcome::Unchanged
    } else {
        Outcome::Changed
    };

    // A write that changes nothing returns the resourceVersion of whoever wrote last. So the new
    // resourceVersion is provably ours only after a 201, or if it moved under our precondition.
    let is_ours = created || (required.is_some() && outcome == Outcome::Changed);
    // Where resourceVersions cannot be ordered, a later read may return an older state. The echo
    // must then trigger a reconcile, so it is never reported as proved.
    let is_proved = is_ours && object.version().is_ordered();

    let mut written = Written::present(outcome, object);
    if is_proved {
        let version = written.version().clone();
        written.receipt.own_versions.push(version);
    }
    written
}

/// Returns `true` if the response to an apply is the first sign of fields to hand over.
///
/// When the full object is known beforehand, `decide` has already planned any handover.
fn needs_handover(write: &Write, state: &WriteState, written: &Written) -> bool {
    let was_known = state.known.object().is_some_and(Snapshot::is_whole);
    if !write.body().is_apply() || was_known || written.outcome() == Outcome::Created {
        return false;
    }
    match written.snapshot().map(Snapshot::managed_fields) {
        Some(Ok(entries)) => write.inherits_fields_of(&entries),
        // `decide` reads the entries again, and fails the write with the reason.
        Some(Err(_)) => true,
        None => false,
    }
}

/// Returns `true` if an admission webhook or policy has denied the request.
fn is_denial(error: &Error) -> bool {
    let status = error.status();
    status.is_some_and(|status| status.message.contains(" denied "))
}

/// Returns `true` if a request for a hot object may be invalid only because the object has changed.
fn may_be_outdated(write: &Write, sent: &Sent, error: &Error) -> bool {
    let details = error.status().and_then(|status| status.details.as_ref());
    let mut causes = details.into_iter().flat_map(|details| &details.causes);
    match sent.form {
        Form::Plain => false,
        // The object has another controller now, and ours would be the second.
        Form::Preview => causes.any(|cause| cause.field == "metadata.ownerReferences"),
        // The preview has shown the apply to be valid.
        Form::Guarded => write.body().is_apply() && error.code() == Some(422),
    }
}

fn is_forbidden_handover(write: &Write, state: &WriteState, sent: &Sent, error: &Error) -> bool {
    error.code() == Some(403)
        && sent.is_preparation
        && write.hands_over_lazily()
        && state.required_version.is_none()
        && state.heat.can_prove_echo()
}

/// Returns `true` if a refusal calls for a repair, and the write has not had one yet.
fn may_be_obstructed(write: &Write, state: &WriteState, sent: &Sent, error: &Error) -> bool {
    let may_exist = !matches!(state.known, Known::Absent);
    may_exist && !sent.is_preparation && state.repair.is_none() && repair::may_help(write, error)
}

/// Returns `true` if a refusal could be due to the object having been changed, deleted or replaced.
fn may_be_stale(write: &Write, error: &Error) -> bool {
    let Some(status) = error.status() else {
        return false;
    };
    if write.body().is_create() {
        return false;
    }
    let causes = match &status.details {
        Some(details) => details.causes.as_slice(),
        None => &[],
    };
    match error.kind() {
        ErrorKind::Gone | ErrorKind::AlreadyExists => true,
        // A 404 from a subresource may mean that the object is gone or that the kind lacks it.
        ErrorKind::UnknownKind => write.is_status() || write.body().subresource().is_some(),
        ErrorKind::Conflict => causes
            .iter()
            .all(|cause| cause.reason != "FieldManagerConflict"),
        // A JSON patch whose `test` fails, or whose path has gone, gets a 422 with no cause. Other
        // verbs get a 422 about `metadata.uid` when the object has been re-created.
        _ if status.code == 422 => {
            causes.is_empty() || causes.iter().any(|cause| cause.field == "metadata.uid")
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::fixtures::*, *};

    fn accepted(write: &Write, required: Option<&str>, object: Snapshot) -> Verdict {
        let sent = Sent::write(preconditions(Some(UID), required));
        let response = Response::Object {
            object,
            created: false,
        };
        classify(write, &WriteState::new(write), &sent, Ok(response))
    }

    fn done(verdict: Verdict) -> Written {
        match verdict {
            Verdict::Done(written) => written,
            other => panic!("{other:?}"),
        }
    }

    fn is_stale(write: &Write, error: Error) -> bool {
        let sent = Sent::write(Preconditions::default());
        match classify(write, &WriteState::new(write), &sent, Err(error)) {
            Verdict::Stale(_) => true,
            Verdict::Obstructed(_) | Verdict::Failed(_) => false,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_resource_version_is_ours_only_if_it_moved_under_a_precondition() {
        let write = cached(apply(), object("5"));
        for (required, returned, outcome, is_ours) in [
            (Some("5"), "6", Outcome::Changed, true),
            (Some("5"), "5", Outcome::Unchanged, false),
            (None, "6", Outcome::Changed, false),
            (None, "5", Outcome::Unchanged, false),
            (Some("5"), "opaque", Outcome::Changed, false),
        ] {
            let written = done(accepted(&write, required, object(returned)));
            let found = (written.outcome(), !written.own_versions().is_empty());
            assert_eq!(found, (outcome, is_ours), "{required:?} to {returned}");
        }
    }

    #[test]
    fn a_201_is_proof_without_a_precondition() {
        let write = apply();
        let sent = Sent::write(Preconditions::default());
        let response = Response::Object {
            object: object("6"),
            created: true,
        };
        let state = WriteState::new(&write);
        let written = done(classify(&write, &state, &sent, Ok(response)));
        assert_eq!(written.outcome(), Outcome::Created);
        assert_eq!(written.own_versions(), ["6".into()]);
    }

    #[test]
    fn a_delete_is_final_unless_finalizers_hold_the_object() {
        let write = cached(delete(), object("5"));
        let written = done(accepted(&write, None, object("5")));
        assert_eq!(written.outcome(), Outcome::Deleted);
        assert_eq!(written.target().uid(), Some(UID));
        assert!(written.snapshot().is_none());

        let held = json!({"deletionTimestamp": LONG_AGO, "finalizers": ["example.com/hold"]});
        let written = done(accepted(&write, None, object_with("6", held)));
        assert_eq!(written.outcome(), Outcome::Changed);
    }

    #[test]
    fn removing_the_last_finalizer_deletes_the_object() {
        let released = json!({"deletionTimestamp": LONG_AGO, "deletionGracePeriodSeconds": 0});
        let response = object_with("5", released);
        let written = done(accepted(&merge_patch(), Some("5"), response));
        assert_eq!(written.outcome(), Outcome::Deleted);
    }

    #[test]
    fn an_apply_to_an_unread_object_goes_on_if_it_has_fields_to_take_over() {
        let verdict = accepted(&apply(), None, created_by_us("6"));
        assert!(matches!(verdict, Verdict::NeedsHandover(_)));
        done(accepted(&apply(), None, object("6")));
        done(accepted(&merge_patch(), None, created_by_us("6")));
    }

    #[test]
    fn a_preparatory_patch_does_not_end_the_write() {
        let write = apply();
        let sent = Sent::preparation(Preconditions::at(&object("5")));
        let response = Response::Object {
            object: object("6"),
            created: false,
        };
        let verdict = classify(&write, &WriteState::new(&write), &sent, Ok(response));
        assert!(matches!(verdict, Verdict::Prepared(_)));
    }

    #[test]
    fn only_a_refusal_that_a_changed_object_could_explain_is_stale() {
        let about = |reason: &str, field: &str| json!([{"reason": reason, "field": field}]);
        for (kind, code, causes, expected) in [
            (ErrorKind::Conflict, 409, json!([]), true),
            (
                ErrorKind::Conflict,
                409,
                about("FieldManagerConflict", ".data"),
                false,
            ),
            (ErrorKind::Gone, 404, json!([]), true),
            (ErrorKind::UnknownKind, 404, json!([]), false),
            (ErrorKind::Api, 422, json!([]), true),
            (
                ErrorKind::Api,
                422,
                about("FieldValueInvalid", "metadata.uid"),
                true,
            ),
            (
                ErrorKind::Api,
                422,
                about("FieldValueInvalid", "data"),
                false,
            ),
            (ErrorKind::Forbidden, 403, json!([]), false),
            (ErrorKind::Api, 500, json!([]), false),
        ] {
            let found = is_stale(&apply(), refusal(kind, code, causes.clone()));
            assert_eq!(found, expected, "{kind:?} {code} {causes}");
        }
        let taken = refusal(ErrorKind::AlreadyExists, 409, json!([]));
        assert!(!is_stale(&create(), taken));
        let unanswered = Error::new(ErrorKind::Unreachable, "no response");
        assert!(!is_stale(&apply(), unanswered));
    }
}
