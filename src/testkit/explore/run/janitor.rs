//! Plays the part of kube-controller-manager, but only while the operator is at rest.
//!
//! The real controllers would race with the operator, and no two runs would be alike.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
};

use http::Method;
use serde_json::{Value, json};

use super::{
    super::{
        Predicate,
        recording::Actor,
        state::{Id, Objects, json_of},
    },
    stage::{JSON, Stage},
};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::Snapshot,
    testkit::ready,
};

/// The finalizers that Kubernetes' own controllers remove, here as soon as nothing depends on them.
const BUILT_IN_FINALIZERS: [&str; 4] = [
    "orphan",
    "foregroundDeletion",
    "kubernetes.io/pvc-protection",
    "kubernetes.io/pv-protection",
];

#[derive(Default)]
pub(super) struct Janitor {
    /// The uid and generation of each workload that has been offered readiness.
    offered: HashSet<(String, Option<i64>)>,
}

impl Janitor {
    /// Marks workloads ready, once for each generation. Returns `true` if it has written anything.
    pub(super) async fn start_workloads(
        &mut self,
        stage: &Stage,
        objects: &Objects,
        becomes_ready: &Predicate<Value>,
    ) -> Result<bool, Error> {
        let mut has_written = false;
        for object in objects.values().filter(|object| !object.is_terminating()) {
            let kind = object.target().kind();
            if !kind.is_built_in()
                || !self
                    .offered
                    .insert((object.uid().into(), object.generation()))
            {
                continue;
            }
            let json = json_of(object);
            let is_suspended = json["spec"]["suspend"] == true;
            let is_complete = !json["status"]["completionTime"].is_null();
            if let Some(status) = ready_status(&json)
                && !is_suspended
                && !is_complete
                && becomes_ready(&json)
            {
                let send = |patch: Value| async move {
                    stage
                        .patch(Actor::Cluster, kind, object.key(), &patch)
                        .await
                };
                ready::write(status, send).await?;
                has_written = true;
            }
        }
        Ok(has_written)
    }
}

/// Returns the status of a ready workload. As in Kubernetes, a StatefulSet's revision depends only on
/// its pod template, so it is the same whichever edits have led to that.
fn ready_status(workload: &Value) -> Option<Value> {
    let mut status = ready::status(workload)?;
    if workload["kind"] == "StatefulSet" {
        let mut hasher = DefaultHasher::new();
        workload["spec"]["template"].hash(&mut hasher);
        let revision = json!(format!("revision-{:x}", hasher.finish()));
        status["currentRevision"] = revision.clone();
        status["updateRevision"] = revision;
    }
    Some(status)
}

/// Deletes the objects whose owners are gone, and ends the deletions that wait for Kubernetes. Returns
/// `true` if it has written anything.
pub(super) async fn collect_garbage(stage: &Stage, objects: &Objects) -> Result<bool, Error> {
    let (entries_before, mut dead) = {
        let recording = stage.recording.lock();
        let uids = recording.all_seen().map(|object| object.uid().to_owned());
        (recording.entries.len(), uids.collect::<HashSet<String>>())
    };
    for object in objects.values() {
        dead.remove(object.uid());
    }
    for (id, object) in objects {
        let owners = object.owners();
        let is_garbage =
            !owners.is_empty() && owners.iter().all(|owner| dead.contains(&*owner.uid));
        let result = if !stage.is_ours(id) {
            Ok(())
        } else if object.is_terminating() {
            finish_deletion(stage, objects, object).await
        } else if is_garbage {
            stage
                .delete(Actor::Cluster, object.target().kind(), object.key())
                .await
                .map(drop)
        } else {
            Ok(())
        };
        // An earlier request of this round, or a timer of the operator, may have deleted the object.
        match result {
            Err(error) if error.kind() != ErrorKind::Gone => return Err(error),
            _ => {}
        }
    }
    Ok(stage.recording.lock().entries.len() > entries_before)
}

/// Takes the next step of what Kubernetes does for a terminating object.
async fn finish_deletion(stage: &Stage, objects: &Objects, object: &Snapshot) -> Result<(), Error> {
    let (kind, key) = (object.target().kind(), object.key());
    let mut json = json_of(object);
    let has = |name: &str| {
        json["metadata"]["finalizers"]
            .as_array()
            .is_some_and(|all| all.contains(&json!(name)))
    };
    let is_namespace = kind.is("v1", "Namespace");
    let is_dependent = |other: &&Snapshot| {
        let is_inside = is_namespace && other.key().namespace() == Some(key.name());
        is_inside
            || other
                .owners()
                .iter()
                .any(|owner| *owner.uid == *object.uid())
    };
    let mut dependents: Vec<&Snapshot> = objects.values().filter(is_dependent).collect();
    dependents.retain(|dependent| stage.is_ours(&Id::of(dependent)));

    if has("orphan") {
        for dependent in &dependents {
            let mut owners = json_of(dependent)["metadata"]["ownerReferences"].take();
            if let Value::Array(owners) = &mut owners {
                owners.retain(|owner| owner["uid"] != object.uid());
            }
            let patch = json!({"metadata": {"ownerReferences": owners}});
            stage
                .patch(
                    Actor::Cluster,
                    dependent.target().kind(),
                    dependent.key(),
                    &patch,
                )
                .await?;
        }
    } else if (has("foregroundDeletion") || is_namespace) && !dependents.is_empty() {
        for dependent in dependents
            .iter()
            .filter(|dependent| !dependent.is_terminating())
        {
            stage
                .delete(Actor::Cluster, dependent.target().kind(), dependent.key())
                .await?;
        }
        return Ok(());
    }

    if BUILT_IN_FINALIZERS.iter().any(|name| has(name)) {
        let mut finalizers = json["metadata"]["finalizers"].take();
        if let Value::Array(names) = &mut finalizers {
            names.retain(|name| !BUILT_IN_FINALIZERS.iter().any(|built_in| name == built_in));
        }
        let patch = json!({"metadata": {"finalizers": finalizers}});
        stage.patch(Actor::Cluster, kind, key, &patch).await?;
    } else if is_namespace && !json["spec"]["finalizers"][0].is_null() {
        json["spec"] = json!({"finalizers": []});
        let call = Call::object("finalize", kind, key)
            .subresource(Some("finalize"))
            .sending(Method::PUT, JSON, json.to_string().into());
        stage
            .send(Actor::Cluster, ("update", kind, key, "/finalize"), call)
            .await?;
    }
    Ok(())
}
