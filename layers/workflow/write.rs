//! Writes a node's Kubernetes objects, and takes back those that have lost their owner.

use std::sync::Arc;

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::{
    AnyObject, Error, ErrorKind, EventType, Key, MANAGED_BY, Object, Snapshot,
    write::{Takeover, WriteCall, Written},
};
use serde_json::{Map, Value, json};

use super::super::own_events::{Mode, OwnEventsExt};
use super::{
    marks::MarkedObject,
    proof::Claimant,
    prune::NodeObjects,
    state, window,
    work::{Job, run_all},
};

/// How a node writes its objects.
#[derive(Clone, Copy)]
pub(super) enum WriteMethod {
    /// The node keeps each object in its desired state with server-side apply.
    Apply,
    /// The node creates each missing object, and keeps the contents of an existing object.
    CreateOnce,
}

/// Writes all the objects, after checking that no other node wants any of them.
pub(super) async fn write_all<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    method: WriteMethod,
    objects: Vec<MarkedObject<T>>,
) -> Result<Vec<Snapshot>, Error> {
    let kind = job.kind()?;
    for desired in &objects {
        job.want(kind, &desired.key)?;
    }
    // An object that names its primary in annotations shows no sign of being orphaned. The witness,
    // a ConfigMap with an ownerReference, does. It must exist before such an object, or deleting the
    // primary with the orphan policy could make us delete the object.
    let mut predecessor = None;
    if job.node.needs_witness() && !objects.is_empty() {
        let write_witness = || Box::pin(state::write_witness(job.cx()));
        predecessor = job
            .run
            .witness_written
            .get_or_try_init(write_witness)
            .await?
            .clone();
    }
    let claimant = Claimant::new(job, predecessor);
    let writes = objects
        .into_iter()
        .map(|desired| write_one(job, method, claimant.clone(), desired))
        .collect();
    run_all(writes).await
}

/// Writes one object if `claimant` finds that it is the node's to write, and remembers its uid.
async fn write_one<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    method: WriteMethod,
    claimant: Arc<Claimant>,
    desired: MarkedObject<T>,
) -> Result<Snapshot, Error> {
    let MarkedObject { key, object } = desired;
    let remembered = job.cx().object_state::<NodeObjects>();
    if job.node.retain {
        Box::pin(detach(job, &key, &remembered)).await?;
    }
    let judge = {
        let remembered = remembered.clone();
        let node = job.index();
        move |live: &Snapshot| claimant.judge(live, remembered.has_written(node, live))
    };
    let written = match method {
        WriteMethod::CreateOnce => Box::pin(create_once(job, &key, *object, judge)).await?,
        WriteMethod::Apply => {
            if job.closed_window()?.is_some() {
                let apply = apply_call(job, (*object).clone(), judge.clone())?;
                if let Some(live) = Box::pin(window::preview(job, &key, apply)).await? {
                    return Ok(live);
                }
            }
            let apply = apply_call(job, *object, judge)?;
            snapshot_of(&apply.await?)?
        }
    };
    remembered.remember(job.index(), &written);
    Ok(written)
}

/// Prepares the apply of one of the node's objects.
fn apply_call<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    object: T,
    judge: impl Fn(&Snapshot) -> Takeover + Send + Sync + 'static,
) -> Result<WriteCall<T>, Error> {
    let apply = job.with_owner_check(job.cx().apply(object), judge)?;
    if job.node.replaces {
        Ok(apply.replace_if_immutable())
    } else {
        Ok(apply)
    }
}

/// Removes the ownerReference that an object got before its node had `retain`. The garbage collector
/// would otherwise still delete the object with the primary.
async fn detach<K: Object>(
    job: Job<'_, K>,
    key: &Key,
    remembered: &NodeObjects,
) -> Result<(), Error> {
    let Some(live) = job.get(key)?.snapshot().await? else {
        return Ok(());
    };
    let primary_uid = job.cx().primary().uid().unwrap_or_default().to_owned();
    let object: DynamicObject = live.decode()?;
    let owners = object.owner_references();
    if !owners
        .iter()
        .any(|owner| owner.uid == primary_uid && owner.controller == Some(true))
    {
        return Ok(());
    }
    // The object names no owner until the write that follows, which recognises it by its uid.
    remembered.remember(job.index(), &live);
    let patch = job.cx().patch(&object, move |object| {
        object
            .owner_references_mut()
            .retain(|owner| owner.uid != primary_uid);
    });
    patch
        .of_kind(job.kind()?)
        .mode(Mode::MatchAndFilter)
        .await?;
    Ok(())
}

/// Creates `object` if it is missing, and never overwrites the contents of an existing object.
///
/// The user's function may return different contents each time, such as a new password. An existing
/// object therefore gets only the node's label, annotations and owner, and only if `judge` agrees.
async fn create_once<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    key: &Key,
    object: T,
    judge: impl Fn(&Snapshot) -> Takeover + Clone + Send + Sync + 'static,
) -> Result<Snapshot, Error> {
    let cx = job.cx();
    let cached = job.get(key)?.snapshot().await?;
    if let Some(live) = &cached
        && job.is_marked(key, &live.decode()?)
    {
        return Ok(live.clone());
    }

    // The patch is built here because `create` consumes the object. It is sent only if awaited.
    let patch = cx.merge_patch::<T>(&object, marks(job, key));
    let patch_marks = job.with_owner_check(patch, judge.clone())?;
    if cached.is_some() {
        return snapshot_of(&patch_marks.await?);
    }
    match job.with_owner_check(cx.create(object), judge)?.await {
        Ok(created) => {
            let created = snapshot_of(&created)?;
            warn_if_it_will_repeat(job, &created);
            Ok(created)
        }
        // The object exists although our read missed it, because it lacks our label or the cache is
        // behind.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => snapshot_of(&patch_marks.await?),
        Err(error) => Err(error),
    }
}

/// Returns the merge patch that gives the object `key` the node's label and annotations.
fn marks<K: Object>(job: Job<'_, K>, key: &Key) -> Value {
    let mut annotations = Map::new();
    for (name, value) in job.annotations(key) {
        annotations.insert(name.into(), value.into());
    }
    let labels = json!({MANAGED_BY: job.cx().field_manager()});
    json!({"metadata": {"labels": labels, "annotations": annotations}})
}

/// Warns of a `create_once` Job that its TTL will delete, and that the node will then run again.
fn warn_if_it_will_repeat<K>(job: Job<'_, K>, created: &Snapshot) {
    let kind = created.target().kind();
    if job.node.runs_once || (kind.group(), kind.name()) != ("batch", "Job") {
        return;
    }
    let object: Value = created.decode().unwrap_or_default();
    if !object["spec"]["ttlSecondsAfterFinished"].is_null() {
        let note = format!(
            "node {:?} will run {} again each time that its TTL deletes it; \
             use `run_once` in place of `create_once` to run it only once",
            job.node.name,
            created.target()
        );
        tracing::warn!(object = %job.cx().primary(), "{note}");
        job.cx().event(EventType::Warning, "WillRepeat", note);
    }
}

/// Returns the object as a write left it, or `ErrorKind::Gone` if the object no longer exists.
fn snapshot_of<T>(written: &Written<T>) -> Result<Snapshot, Error> {
    written
        .snapshot()
        .cloned()
        .ok_or_else(|| Error::cannot(ErrorKind::Gone, "write", written.target(), "it is gone"))
}
