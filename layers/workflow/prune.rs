//! Finds the Kubernetes objects that a node has written and no node wants, and deletes them.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use kube::{
    ResourceExt,
    api::{DynamicObject, PropagationPolicy},
};
use lapstrake::{Error, ErrorKind, Key, Kind, Object, Snapshot, write::Outcome};
use parking_lot::Mutex;

use super::super::small_map::SmallMap;
use super::{
    group_kind::GroupKind,
    marks::RETAIN_ANNOTATION,
    notices, proof,
    work::{Job, run_all},
};

/// The objects that each node has written for one primary since the operator started.
///
/// The uids let a node recognise its own object after the object has lost its label or annotations.
#[derive(Default)]
pub(super) struct NodeObjects {
    /// The hash of each object's uid, by the index of its node, its kind, and its name and namespace.
    /// The map is sorted so that the same events always lead to the same order of requests.
    uids: Mutex<SmallMap<Entry, u64>>,
}

/// Hashes the uid of `object` with a random key, so that nobody can arrange a collision.
fn hash_uid(object: &Snapshot) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(object.uid())
}

type Entry = (usize, GroupKind, Key);

fn entry(node: usize, object: &Snapshot) -> Entry {
    let kind = GroupKind::of(object.target().kind());
    (node, kind, object.key().clone())
}

impl NodeObjects {
    /// Records that the node with the index `node` has written `object`.
    pub(super) fn remember(&self, node: usize, object: &Snapshot) {
        let mut uids = self.uids.lock();
        uids.insert(entry(node, object), hash_uid(object));
    }

    /// Returns `true` if `object` has the uid of the object that `node` last wrote under its name.
    pub(super) fn has_written(&self, node: usize, object: &Snapshot) -> bool {
        let uids = self.uids.lock();
        uids.get(&entry(node, object)) == Some(&hash_uid(object))
    }

    /// Returns the keys of all the objects of `kind` that `node` is known to have written.
    fn keys(&self, node: usize, kind: &Kind) -> Vec<Key> {
        let uids = self.uids.lock();
        uids.iter()
            .map(|(entry, _)| entry)
            .filter(|(writer, written, _)| *writer == node && written.matches(kind))
            .map(|(_, _, key)| key.clone())
            .collect()
    }

    fn forget(&self, node: usize, kind: &Kind, key: &Key) {
        let entry = (node, GroupKind::of(kind), key.clone());
        self.uids.lock().remove(&entry);
    }
}

/// Deletes the node's objects that no node has asked for in this run, and returns those that are
/// still terminating.
///
/// An object counts as the node's only if it has the node's marks and is not a copy, or if it has
/// the uid of an object that the node wrote earlier. Each deletion then checks the owner once more.
pub(super) async fn delete_unwanted<K: Object>(job: Job<'_, K>) -> Result<Vec<Snapshot>, Error> {
    let mut deletions = Vec::new();
    for unwanted in find_unwanted(job).await? {
        // The window of a `run_once` node is only for the start of its Jobs.
        if job.node.runs_once || !job.holds_back_deletion(&unwanted.object)? {
            let deletion = delete(job, unwanted.object, unwanted.dropped_node);
            deletions.push(Box::pin(deletion));
        }
    }
    let terminating = run_all(deletions).await?;
    Ok(terminating.into_iter().flatten().collect())
}

/// Finds the objects that [`delete_unwanted`] would delete.
pub(super) async fn find_unwanted<K: Object>(job: Job<'_, K>) -> Result<Vec<Unwanted>, Error> {
    let remembered = job.cx().object_state::<NodeObjects>();
    let mut unwanted = unwanted_by_marks(job, &remembered).await?;
    unwanted.extend(unwanted_by_uid(job, &remembered).await?);
    Ok(unwanted)
}

/// An object that is to be deleted.
pub(super) struct Unwanted {
    pub(super) object: Snapshot,
    /// The name of the node that wrote the object, if the workflow no longer has that node.
    pub(super) dropped_node: Option<String>,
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
/// - The object was not written by a node with `retain`.
/// - We wrote this very object. A copy has the same marks, and is kept and reported.
async fn unwanted_by_marks<K: Object>(
    job: Job<'_, K>,
    remembered: &NodeObjects,
) -> Result<Vec<Unwanted>, Error> {
    let kind = job.kind()?;
    let mut unwanted = Vec::new();
    for object in job.list_cached().await? {
        if job.is_reserved(kind, object.key()) {
            continue;
        }
        // Decoding thousands of objects must not hold the thread.
        tokio::task::coop::consume_budget().await;
        let decoded = object.decode()?;
        let Some(writer) = job.writer_of(&decoded) else {
            continue;
        };
        let is_stray = job.may_delete_strays && !job.run.graph.shape.names.contains(writer);
        if *writer != job.node.name && !is_stray {
            // If this node ever wrote the object, another node has since taken it over.
            remembered.forget(job.index(), kind, object.key());
            continue;
        }
        if decoded.annotations().contains_key(RETAIN_ANNOTATION) {
            remembered.forget(job.index(), kind, object.key());
            continue;
        }
        if !remembered.has_written(job.index(), &object)
            && !proof::was_written_here(job.cx(), &object, &decoded)?
        {
            let target = object.target();
            let note =
                format!("kept {target}, which has the marks of node {writer:?} but is a copy");
            job.run.kept.lock().insert(note);
            continue;
        }
        if job.reserve_for_deletion(kind, object.key()) {
            let dropped_node = is_stray.then(|| writer.clone());
            unwanted.push(Unwanted {
                object,
                dropped_node,
            });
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
/// - The object is not marked as retained, or as written by another node of this primary.
async fn unwanted_by_uid<K: Object>(
    job: Job<'_, K>,
    remembered: &NodeObjects,
) -> Result<Vec<Unwanted>, Error> {
    let kind = job.kind()?;
    let mut unwanted = Vec::new();
    for key in remembered.keys(job.index(), kind) {
        if job.is_reserved(kind, &key) {
            continue;
        }
        let live = Box::pin(job.fetch(&key)).await?;
        if let Some(object) = live
            && remembered.has_written(job.index(), &object)
            && !is_exempt(job, &object)?
        {
            unwanted.push(Unwanted {
                object,
                dropped_node: None,
            });
        } else {
            remembered.forget(job.index(), kind, &key);
        }
    }
    Ok(unwanted)
}

/// Returns `true` if `object` is retained, or if it belongs to the primary and its annotation names
/// a different node.
fn is_exempt<K: Object>(job: Job<'_, K>, object: &Snapshot) -> Result<bool, Error> {
    let decoded = object.decode()?;
    let writer = job.writer_of(&decoded);
    let is_retained = decoded.annotations().contains_key(RETAIN_ANNOTATION);
    Ok(is_retained || writer.is_some_and(|writer| *writer != job.node.name))
}

/// Deletes one object that the node wrote, and returns the object if it is still terminating.
///
/// The owner is checked first, and an object that has another controller or has lost its
/// ownerReference is left alone. The request carries uid and resourceVersion preconditions, so it
/// cannot delete another object with the same name, or an object whose owner has just changed.
///
/// `dropped_node` names the node that wrote the object, if the workflow no longer has that node.
pub(super) async fn delete<K: Object>(
    job: Job<'_, K>,
    object: Snapshot,
    dropped_node: Option<String>,
) -> Result<Option<Snapshot>, Error> {
    if object.is_terminating() {
        return Ok(Some(object));
    }
    let call = job
        .cx()
        .delete(&object.decode::<DynamicObject>()?)
        .propagation(propagation_policy(job.primary()));
    let terminating = match job
        .with_owner_check(call, proof::deletion_judge(job))?
        .await
    {
        Ok(written) => {
            match dropped_node {
                _ if written.outcome() == Outcome::Unchanged => {}
                Some(node) => {
                    let reason = "the workflow no longer has that node";
                    notices::announce_deletion(job.cx(), object.target(), &node, reason);
                }
                None => job.announce_deletion(object.target()),
            }
            written.snapshot().cloned()
        }
        Err(error) if error.kind() == ErrorKind::Ownership => {
            tracing::info!(%error, "leaving an object that is no longer the primary's");
            None
        }
        Err(error) => return Err(error),
    };
    if terminating.is_none() {
        job.cx()
            .object_state::<NodeObjects>()
            .forget(job.index(), job.kind()?, object.key());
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
