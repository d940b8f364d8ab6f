//! Replaces an object whose immutable fields an apply would change.
//!
//! A replacement is four writes, each of which goes through the layers: the refused apply, a
//! dry-run create, a delete, and the apply again. Nothing is remembered between them that a later
//! reconcile would need. After a crash the object is either still there, and the apply is refused
//! again, or gone, and the apply creates it.

mod stateful_set;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use foldhash::HashMap;
use kube::{
    api::{DynamicObject, PropagationPolicy},
    runtime::events::EventType,
};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Body, Outcome, Write, Written, call::send};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot},
    pass::Context,
};

/// The kinds whose deletion destroys data or other objects, as their API versions and names.
const IRREPLACEABLE: [(&str, &str); 4] = [
    ("v1", "PersistentVolumeClaim"),
    ("v1", "PersistentVolume"),
    ("v1", "Namespace"),
    ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
];

/// One primary remembers the replacements of at most this many objects.
const MAX_REMEMBERED: usize = 256;

/// For each object that a primary has replaced, a hash of what the replacement was made from.
#[derive(Default)]
struct Replacements(Mutex<HashMap<(Kind, Key), u64>>);

/// Sends `apply`, and replaces its object if an immutable field is in the way.
pub(super) async fn apply_or_replace(cx: &Context, apply: Write) -> Result<Written, Error> {
    let refusal = match send(cx, apply.clone()).await {
        Err(error) if error.is_about_immutable_field() => error,
        result => return result,
    };
    let Body::Apply(desired) = apply.body() else {
        return Err(refusal);
    };
    let live = read(cx, &apply).await?;
    let Some(live) = live.filter(|live| Some(live.uid()) == refusal.immutable_in()) else {
        // The object that refused the apply is gone already.
        return send(cx, apply).await;
    };
    if live.is_terminating() {
        return Ok(Written::present(Outcome::Unchanged, live));
    }
    if let Err(reason) = check_is_safe(cx, &apply, desired, &live) {
        return Err(refusal.led_by(format_args!("{} is not replaced: {reason}", live.target())));
    }
    if !is_valid_and_taken(cx, &apply, desired).await? {
        return send(cx, apply).await;
    }
    if apply.parts().is_trial {
        return Ok(Written::present(Outcome::Changed, live));
    }

    let deleted = send(cx, deletion(&apply, &live)).await?;
    if deleted.outcome() == Outcome::Skipped {
        return Err(refusal);
    }
    if cx.would(format_args!("create {} again", live.target())) {
        return Ok(Written::present(Outcome::Changed, live));
    }
    remember(cx, &apply, desired);
    let note = format!(
        "deleted {} to create it again, because an immutable field has changed",
        live.target()
    );
    tracing::info!(object = %cx.primary(), "{note}");
    cx.unlimited_event(EventType::Normal, "Replaced", note);
    match deleted.snapshot() {
        Some(_) => Ok(deleted),
        None => send(cx, apply).await,
    }
}

/// Reads the object of `apply` from the API server.
async fn read(cx: &Context, apply: &Write) -> Result<Option<Snapshot>, Error> {
    let target = apply.target();
    cx.get::<DynamicObject>(target.key.name())
        .of_kind(&target.kind)
        .in_namespace(target.key.namespace().unwrap_or_default())
        .from_server()
        .snapshot()
        .await
}

/// Returns the reason why deleting `live` could lose something or would not help, if there is one.
fn check_is_safe(
    cx: &Context,
    apply: &Write,
    desired: &Value,
    live: &Snapshot,
) -> Result<(), String> {
    let kind = &apply.target().kind;
    for (api_version, name) in IRREPLACEABLE {
        if kind.is(api_version, name) {
            return Err(format!("deleting a {name} would destroy what it holds"));
        }
    }
    if apply.parts().required_version.is_some() || apply.target().uid.is_some() {
        let reason = "the new object was made from the old one, and could not be made again if \
                      the operator stopped between the two";
        return Err(reason.into());
    }
    let replacements = cx.object_state::<Replacements>();
    if replacements.0.lock().get(&name_of(apply)) == Some(&fingerprint(cx, desired)) {
        let reason = "it has just been replaced with this very object, so something such as a \
                      mutating webhook changes the field in each new object";
        return Err(reason.into());
    }
    if is_stateful_set(kind) {
        stateful_set::check_pods_are_kept(desired, live)?;
    }
    Ok(())
}

/// Makes a dry-run create of `desired`, and returns `true` if only its name is in the way. Returns
/// `false` if the name is free.
///
/// The API server validates a new object and runs its admission checks before it notices that the
/// name is taken, so 409 AlreadyExists proves that the create will work once the old object is gone.
async fn is_valid_and_taken(cx: &Context, apply: &Write, desired: &Value) -> Result<bool, Error> {
    let mut create = apply.clone();
    let parts = create.parts_mut();
    parts.body = Arc::new(Body::Create(desired.clone()));
    parts.dry_run = true;
    parts.is_trial = true;
    match send(cx, create).await {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(true),
        Err(error) => Err(error.led_by(format_args!(
            "an immutable field of {} has changed, but it is not replaced, because a dry run of \
             the new object failed",
            apply.target()
        ))),
    }
}

/// Builds the delete of `live`. It has the uid of `live` as a precondition, and checks the owner
/// as `apply` does.
fn deletion(apply: &Write, live: &Snapshot) -> Write {
    let propagation = if is_stateful_set(&apply.target().kind) {
        PropagationPolicy::Orphan
    } else {
        PropagationPolicy::Background
    };
    let mut delete = apply.clone();
    let parts = delete.parts_mut();
    parts.body = Arc::new(Body::Delete(propagation));
    parts.target = live.target().clone();
    delete
}

fn remember(cx: &Context, apply: &Write, desired: &Value) {
    let replacements = cx.object_state::<Replacements>();
    let mut replacements = replacements.0.lock();
    if replacements.len() >= MAX_REMEMBERED {
        replacements.clear();
    }
    replacements.insert(name_of(apply), fingerprint(cx, desired));
}

/// Hashes `desired` with the primary's generation, so that an edit of the primary allows one more
/// replacement.
fn fingerprint(cx: &Context, desired: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    (desired, cx.pass.object.generation()).hash(&mut hasher);
    hasher.finish()
}

fn name_of(apply: &Write) -> (Kind, Key) {
    let target = apply.target();
    (target.kind.clone(), target.key.clone())
}

fn is_stateful_set(kind: &Kind) -> bool {
    kind.is("apps/v1", "StatefulSet")
}
