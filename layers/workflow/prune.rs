//! Finds the Kubernetes objects that a node has written and no node wants, and deletes them.

use foldhash::HashMap;
use kube::{
    ResourceExt,
    api::{DynamicObject, PropagationPolicy},
};
use lapstrake::{Error, ErrorKind, Key, Object, Snapshot};
use parking_lot::Mutex;

use super::work::{Job, run_all};

/// The objects that each node has written for one primary since the operator started.
///
/// The uids let a node recognise its own object after the object has lost its label or annotations.
#[derive(Default)]
pub(super) struct NodeObjects {
    /// Each object's uid, by the index of its node and by its name and namespace.
    uids: Mutex<HashMap<(usize, Key), Box<str>>>,
}

impl NodeObjects {
    /// Records that the node with the index `node` has written `object`.
    pub(super) fn remember(&self, node: usize, object: &Snapshot) {
        let mut uids = self.uids.lock();
        let entry = (node, object.key().clone());
        // The uid rarely changes, so comparing first saves an allocation in most reconciles.
        if uids.get(&entry).is_none_or(|uid| **uid != *object.uid()) {
            uids.insert(entry, object.uid().into());
        }
    }

    /// Returns the uid of the object that `node` last wrote under `key`.
    pub(super) fn uid(&self, node: usize, key: &Key) -> Option<String> {
        let uids = self.uids.lock();
        uids.get(&(node, key.clone())).map(|uid| uid.to_string())
    }

    /// Returns the keys of all the objects that `node` is known to have written.
    fn keys(&self, node: usize) -> Vec<Key> {
        let uids = self.uids.lock();
        uids.keys()
            .filter(|(writer, _)| *writer == node)
            .map(|(_, key)| key.clone())
            .collect()
    }

    fn forget(&self, node: usize, key: &Key) {
        self.uids.lock().remove(&(node, key.clone()));
    }
}

/// Deletes the node's objects that no node has asked for in this run, and returns those that are
/// still terminating.
///
/// An object counts as the node's only if its label, annotation and owner say so, or if it has the
/// uid of an object that the node wrote earlier. Each deletion then checks the owner once more.
pub(super) async fn delete_unwanted<K: Object>(job: Job<'_, K>) -> Result<Vec<Snapshot>, Error> {
    let remembered = job.cx().object_state::<NodeObjects>();
    let mut unwanted = unwanted_by_marks(job, &remembered).await?;
    unwanted.extend(unwanted_by_uid(job, &remembered).await?);

    let deletions = unwanted
        .into_iter()
        .map(|object| Box::pin(delete(job, &remembered, object)))
        .collect();
    let terminating = run_all(deletions).await?;
    Ok(terminating.into_iter().flatten().collect())
}

/// Finds the cached objects that this node should delete, and reserves them for deletion.
///
/// An object is chosen only if all of these hold:
///
/// - No node in this run wants the object or is already deleting it.
/// - The object has our `managed-by` label, and has the primary's uid as its owner.
/// - The object's annotation names this node. If the job may delete strays, the annotation may
///   instead name a node that the workflow does not have, which an earlier version of the operator
///   had.
async fn unwanted_by_marks<K: Object>(
    job: Job<'_, K>,
    remembered: &NodeObjects,
) -> Result<Vec<Snapshot>, Error> {
    let kind = job.kind()?;
    let mut unwanted = Vec::new();
    for object in job.list_cached().await? {
        if job.is_reserved(kind, object.key()) {
            continue;
        }
        let decoded = object.decode()?;
        let Some(writer) = job.writer_of(&decoded) else {
            continue;
        };
        let is_ours_to_delete = *writer == job.node.name
            || (job.may_delete_strays && !job.run.graph.shape.names.contains(writer));
        if !is_ours_to_delete {
            // If this node ever wrote the object, another node has since taken it over.
            remembered.forget(job.index(), object.key());
        } else if job.reserve_for_deletion(kind, object.key()) {
            unwanted.push(object);
        }
    }
    Ok(unwanted)
}

/// Finds the unwanted objects that this node remembers writing, but that the cache does not show as
/// the node's, typically because they have lost their label or annotations.
///
/// An object is chosen only if all of these hold:
///
/// - No node in this run wants the object or is already deleting it.
/// - The object on the API server has the uid that this node wrote.
/// - The object is not marked as written by another node of this primary.
async fn unwanted_by_uid<K: Object>(
    job: Job<'_, K>,
    remembered: &NodeObjects,
) -> Result<Vec<Snapshot>, Error> {
    let kind = job.kind()?;
    let mut unwanted = Vec::new();
    for key in remembered.keys(job.index()) {
        if job.is_reserved(kind, &key) {
            continue;
        }
        let uid = remembered.uid(job.index(), &key);
        let live = Box::pin(job.fetch(&key)).await?;
        if let Some(object) = live
            && Some(object.uid()) == uid.as_deref()
            && !belongs_to_another_node(job, &object)?
        {
            unwanted.push(object);
        } else {
            remembered.forget(job.index(), &key);
        }
    }
    Ok(unwanted)
}

/// Returns `true` if `object` belongs to the primary and its annotation names a different node.
fn belongs_to_another_node<K: Object>(job: Job<'_, K>, object: &Snapshot) -> Result<bool, Error> {
    let decoded = object.decode()?;
    let writer = job.writer_of(&decoded);
    Ok(writer.is_some_and(|writer| *writer != job.node.name))
}

/// Deletes one object that the node wrote, and returns the object if it is still terminating.
///
/// The owner is checked first, and an object that has another controller or has lost its
/// ownerReference is left alone. The request carries uid and resourceVersion preconditions, so it
/// cannot delete another object with the same name, or an object whose owner has just changed.
async fn delete<K: Object>(
    job: Job<'_, K>,
    remembered: &NodeObjects,
    object: Snapshot,
) -> Result<Option<Snapshot>, Error> {
    if object.is_terminating() {
        return Ok(Some(object));
    }
    let call = job
        .cx()
        .delete(&object.decode::<DynamicObject>()?)
        .propagation(propagation_policy(job.primary()));
    // An object that has lost its owner annotations is still ours, as its uid proves. An object
    // that has lost its ownerReference is not, because that is how the garbage collector orphans
    // objects.
    let may_lack_owner = job.node.owner_annotation.is_some();
    let terminating = match job.with_owner_check(call, may_lack_owner)?.await {
        Ok(written) => written.snapshot().cloned(),
        Err(error) if error.kind() == ErrorKind::Ownership => {
            tracing::info!(%error, "leaving an object that is no longer the primary's");
            None
        }
        Err(error) => return Err(error),
    };
    if terminating.is_none() {
        remembered.forget(job.index(), object.key());
    }
    Ok(terminating)
}

/// Returns the propagation policy for deleting the primary's dependents. The policy is foreground
/// if the primary itself is being deleted in the foreground, and background otherwise.
fn propagation_policy(primary: &impl Object) -> PropagationPolicy {
    let finalizers = primary.finalizers();
    if finalizers.iter().any(|name| name == "foregroundDeletion") {
        PropagationPolicy::Foreground
    } else {
        PropagationPolicy::Background
    }
}

/// Returns the reason that a node gives while it waits for a terminating object. The reason lists
/// the finalizers that keep the object from going.
pub(super) fn describe_terminating(object: &Snapshot) -> String {
    let finalizers = object
        .decode::<DynamicObject>()
        .map(|object| object.finalizers().join(", "))
        .unwrap_or_default();
    if finalizers.is_empty() {
        format!("{} is terminating", object.target())
    } else {
        format!("{} is terminating, held by {finalizers}", object.target())
    }
}
