//! Writes to a *hot* object: one that others change faster than a resourceVersion precondition can
//! reach the API server. The functions here do no I/O.
//!
//! The precondition that we add stands for a few facts: the object's uid, its owner, and whatever
//! the body was built from. A *guarded patch* is a JSON patch whose `test` operations check those
//! facts and leave the rest of the object free to change. It proves no echo, so the echo triggers a
//! reconcile.
//!
//! An apply has no such guard. It would put back an owner reference that has just been removed, and
//! the `status` subresource of a custom resource ignores its uid. So an apply is made as a dry run,
//! called the *preview*, and a guarded patch then stores the result (see `apply`).

mod apply;
mod heat;
mod patch;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    Body, SCALE, SubresourceMethod, Write,
    body::metadata_mut,
    decide::NextStep,
    state::{Preconditions, WriteState},
};
use crate::{error::Error, object::Snapshot, util::pointer_to};
pub(super) use apply::{Applied, settle};
pub(super) use heat::{Heat, HotObjects};
use patch::GuardedPatch;

const OWNER_REFERENCES: &str = "/metadata/ownerReferences";
const FINALIZERS: &str = "/metadata/finalizers";

/// The sections of `metadata` that a client can write. Every other top-level field is one section.
const METADATA_SECTIONS: [&str; 4] = [
    "/metadata/labels",
    "/metadata/annotations",
    FINALIZERS,
    OWNER_REFERENCES,
];

/// What a guarded patch is for.
pub(super) enum Purpose {
    /// The patch is the write itself.
    Write,
    /// The patch stores the preview of an apply, after which `managedFields` must be corrected.
    Apply(Box<Applied>),
    /// The patch changes the object's metadata, before the write itself or after it.
    Metadata,
}

/// Picks the step that replaces sending `write` with the resourceVersion of `live`. Returns `None`
/// if only that precondition can make the write safe.
pub(super) fn plan(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
) -> Result<Option<NextStep>, Error> {
    let uid_only = || Ok(Some(NextStep::Send(Preconditions::uid_of(live))));
    match write.body() {
        // A dry run stores nothing, so there is nothing to guard.
        body if write.parts().dry_run && !matches!(body, Body::Update(_)) => return uid_only(),
        // A delete can require nothing but a uid and a resourceVersion. The closest that it gets to
        // a guard of the owner is a read just before it, of an object whose owners are at rest.
        Body::Delete(_) if state.heat.have_owners_moved => return Ok(None),
        Body::Delete(_) if state.fresh => return uid_only(),
        Body::Delete(_) => return Ok(Some(NextStep::GetObject)),
        Body::Subresource(_) => return Ok(scale(write, live)),
        // The caller's closure may read a section that no test covers, so it gets a recent state.
        Body::JsonPatch(_) if !state.heat.has_read => return Ok(Some(NextStep::GetObject)),
        _ if !live.is_whole() => return Ok(Some(NextStep::GetObject)),
        _ => {}
    }

    let stored: Value = live.decode()?;
    let mut patch = guards(write, state, live, &stored);
    let mut purpose = Purpose::Write;
    match write.body() {
        Body::Apply(_) => {
            let Some(preview) = &state.heat.preview else {
                return Ok(Some(NextStep::Preview(live.clone())));
            };
            let applied = apply::store(&mut patch, write, state, live, &stored, preview)?;
            purpose = Purpose::Apply(Box::new(applied));
        }
        Body::JsonPatch(edit) => patch.edit(&stored, &edit.changes(live)?),
        Body::MergePatch(changes) => patch.merge("", &stored, changes),
        Body::Update(object) if write.is_status() => {
            patch.add("/status", object.get("status").unwrap_or(&json!({})));
        }
        Body::Update(object) => replace(&mut patch, &stored, object),
        Body::Create(_) | Body::Delete(_) | Body::Subresource(_) => return Ok(None),
    }
    Ok(patch.into_step(live, purpose))
}

/// Picks the step that changes the metadata of `live` to that of `wanted`, ahead of `write`.
pub(super) fn prepare(
    write: &Write,
    state: &WriteState,
    live: &Snapshot,
    mut wanted: Value,
) -> Result<Option<NextStep>, Error> {
    let stored: Value = live.decode()?;
    let mut patch = guards(write, state, live, &stored);
    let entries = metadata_mut(&mut wanted).and_then(|metadata| metadata.remove("managedFields"));
    patch.edit(&stored, &json_patch::diff(&stored, &wanted));
    if let Some(Value::Array(entries)) = entries {
        patch.set_managed_fields(live, &entries);
    }
    Ok(patch.into_step(live, Purpose::Metadata))
}

/// Starts a patch with the tests that stand for the resourceVersion of `live`, whose JSON is `stored`.
fn guards(write: &Write, state: &WriteState, live: &Snapshot, stored: &Value) -> GuardedPatch {
    let parts = write.parts();
    let mut patch = owner_guards(write, live, stored);
    // A closure may have read any field, so each section that nobody is seen to change must hold.
    let runs_closure = matches!(write.body(), Body::JsonPatch(_))
        || parts.rebuild.is_some()
        || (parts.owner.as_ref()).is_some_and(|owner| owner.judge.is_some());
    if runs_closure {
        for section in sections(stored) {
            if !state.heat.is_busy(&section) {
                patch.require_unchanged(stored, &section);
            }
        }
    }
    if runs_closure || parts.owner.is_some() {
        patch.require_unchanged(stored, "/metadata/deletionTimestamp");
    }
    patch
}

/// Starts a patch that requires the uid of `live`, and its owner too if `write` has checked that.
fn owner_guards(write: &Write, live: &Snapshot, stored: &Value) -> GuardedPatch {
    let mut patch = GuardedPatch::for_uid(live.uid());
    if let Some(owner) = &write.parts().owner {
        patch.require_unchanged(stored, OWNER_REFERENCES);
        for key in owner.annotation_keys() {
            patch.require_unchanged(stored, &pointer_to("/metadata/annotations", &key));
        }
    }
    patch
}

/// Returns the JSON pointers of the sections of `object`.
fn sections(object: &Value) -> impl Iterator<Item = String> {
    let names = object.as_object().into_iter().flat_map(|all| all.keys());
    names
        .filter(|name| !matches!(name.as_str(), "apiVersion" | "kind" | "metadata"))
        .map(|name| pointer_to("", name))
        .chain(METADATA_SECTIONS.map(String::from))
}

/// Makes `patch` replace the contents of `stored` with those of `object`, as a PUT would.
fn replace(patch: &mut GuardedPatch, stored: &Value, object: &Value) {
    patch.require_unchanged(stored, FINALIZERS);
    patch.require_unchanged(stored, OWNER_REFERENCES);
    let all: BTreeSet<_> = sections(stored).chain(sections(object)).collect();
    for section in all {
        match object.pointer(&section) {
            Some(value) => patch.add(&section, value),
            None => patch.clear(&section),
        }
    }
}

/// Picks the step for a patch of the `spec` of a `Scale`. The other subresources have documents that
/// we do not know, and no subresource shows the object's owner to a test.
fn scale(write: &Write, live: &Snapshot) -> Option<NextStep> {
    let sent = write.body().subresource()?;
    let is_spec_only = sent.content.as_object()?.keys().eq(["spec"]);
    let is_scaling = sent.name == SCALE && sent.method == SubresourceMethod::MergePatch;
    if !is_scaling || !is_spec_only || write.parts().owner.is_some() {
        return None;
    }
    let mut patch = GuardedPatch::for_uid(live.uid());
    patch.merge("", &json!({"spec": {}}), &sent.content);
    patch.into_step(live, Purpose::Write)
}
