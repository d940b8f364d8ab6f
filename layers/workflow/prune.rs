//! Finds the objects that a node has written and nobody wants any more, and deletes them.

use foldhash::HashMap;
use kube::{
    ResourceExt,
    api::{DynamicObject, PropagationPolicy},
};
use lapstrake::{Error, ErrorKind, Key, Object, Snapshot};
use parking_lot::Mutex;

use super::work::{Job, for_all};

/// The uids of the objects that each node has written for one primary. They lead to one that has lost its marks.
#[derive(Default)]
pub(super) struct NodeObjects(Mutex<HashMap<(usize, Key), Box<str>>>);

impl NodeObjects {
    pub(super) fn note(&self, node: usize, object: &Snapshot) {
        let (mut uids, place) = (self.0.lock(), (node, object.key().clone()));
        if uids.get(&place).is_none_or(|uid| **uid != *object.uid()) {
            uids.insert(place, object.uid().into());
        }
    }

    pub(super) fn uid(&self, node: usize, key: &Key) -> Option<String> {
        self.0
            .lock()
            .get(&(node, key.clone()))
            .map(|uid| uid.to_string())
    }

    fn keys(&self, node: usize) -> Vec<Key> {
        self.0
            .lock()
            .keys()
            .filter(|(other, _)| *other == node)
            .map(|(_, key)| key.clone())
            .collect()
    }

    fn forget(&self, node: usize, key: &Key) {
        self.0.lock().remove(&(node, key.clone()));
    }
}

/// Gives those that are still terminating.
pub(super) async fn prune<K: Object>(job: Job<'_, K>) -> Result<Vec<Snapshot>, Error> {
    let (kind, written) = (job.kind()?, job.cx().object_state::<NodeObjects>());
    let mut unwanted = Vec::new();
    for object in job
        .related()
        .await?
        .into_iter()
        .filter(|object| !job.is_wanted(kind, object.key()))
    {
        let decoded = object.decode()?;
        // A node that an earlier version of the operator had.
        let is_stray = |node: &String| job.sweeps && !job.run.graph.shape.names.contains(node);
        match job.writer_of(&decoded) {
            Some(node) if *node == job.node.name || is_stray(node) => {
                unwanted.extend(job.take(kind, object.key()).then_some(object));
            }
            Some(_) => written.forget(job.index(), object.key()),
            None => {}
        }
    }
    for key in written
        .keys(job.index())
        .into_iter()
        .filter(|key| !job.is_wanted(kind, key))
    {
        let uid = written.uid(job.index(), &key);
        let found = Box::pin(job.fetch(&key))
            .await?
            .filter(|object| Some(object.uid()) == uid.as_deref());
        let writer = found
            .as_ref()
            .map(Snapshot::decode)
            .transpose()?
            .and_then(|found| job.writer_of(&found).cloned());
        match found.filter(|_| writer.is_none_or(|node| node == job.node.name)) {
            Some(object) => unwanted.push(object),
            None => written.forget(job.index(), &key),
        }
    }
    let deletes = unwanted
        .into_iter()
        .map(|object| Box::pin(delete(job, &written, object)));
    Ok(for_all(deletes.collect())
        .await?
        .into_iter()
        .flatten()
        .collect())
}

async fn delete<K: Object>(
    job: Job<'_, K>,
    written: &NodeObjects,
    object: Snapshot,
) -> Result<Option<Snapshot>, Error> {
    if object.is_terminating() {
        return Ok(Some(object));
    }
    let in_foreground = job
        .primary()
        .finalizers()
        .iter()
        .any(|name| name == "foregroundDeletion");
    let policy = if in_foreground {
        PropagationPolicy::Foreground
    } else {
        PropagationPolicy::Background
    };
    let call = job
        .cx()
        .delete(&object.decode::<DynamicObject>()?)
        .propagation(policy);
    // The uid says that it is ours even if it has lost its annotations. But a lost owner reference is how the garbage
    // collector orphans an object.
    let left = match job.claim(call, job.node.annotation.is_some())?.await {
        Err(error) if error.kind() == ErrorKind::Ownership => {
            tracing::info!(%error, "leaving an object that is no longer the primary's");
            None
        }
        deleted => deleted?.snapshot().cloned(),
    };
    if left.is_none() {
        written.forget(job.index(), object.key());
    }
    Ok(left)
}

pub(super) fn still_terminating(object: &Snapshot) -> String {
    let finalizers = object
        .decode::<DynamicObject>()
        .map(|object| object.finalizers().join(", "))
        .unwrap_or_default();
    let held = if finalizers.is_empty() {
        String::new()
    } else {
        format!(", held by {finalizers}")
    };
    format!("{} is terminating{held}", object.target())
}
