//! Tells people what a workflow has deleted and why, and what it has kept for lack of proof.

use std::{collections::BTreeSet, fmt};

use lapstrake::{Context, EventType};
use parking_lot::Mutex;

use super::work::Job;

/// Why a task deletes a node's dependents.
#[derive(Clone, Copy)]
pub(super) enum DeletionCause {
    /// The node has run, and did not ask for them.
    NoLongerListed,
    /// The primary is being deleted.
    PrimaryDeleted,
    /// The `only_if` of the node with this index is false. That is the node or one of its ancestors.
    Unwanted(usize),
    /// The ancestor with this index is inactive.
    Inactive(usize),
}

impl<K> Job<'_, K> {
    /// Logs and publishes that this task has deleted `thing`, with the task's reason.
    pub(super) fn announce_deletion(self, thing: impl fmt::Display) {
        let names = &self.run.graph.shape.names;
        let reason = match self.cause {
            DeletionCause::NoLongerListed => "the node no longer asks for it".into(),
            DeletionCause::PrimaryDeleted => "the primary is being deleted".into(),
            DeletionCause::Unwanted(node) if node == self.index() => {
                "the node's `only_if` is false".into()
            }
            DeletionCause::Unwanted(node) => {
                format!(
                    "the node comes after node {:?}, whose `only_if` is false",
                    names[node]
                )
            }
            DeletionCause::Inactive(node) => {
                format!(
                    "the node comes after node {:?}, which is inactive",
                    names[node]
                )
            }
        };
        announce_deletion(self.cx(), thing, &self.node.name, &reason);
    }

    /// Reports why the node's old objects are not pruned yet. The outcome of pruning is not part of
    /// the report, so this is the only sign of a pruning that waits.
    pub(super) fn note_pruning_waits(self, reason: impl fmt::Display) {
        let node = &self.node.name;
        let note = format!("kept old objects of node {node:?} for now, because {reason}");
        self.run.kept.lock().insert(note);
    }
}

/// Logs and publishes that `thing`, which the node named `node` had made, has been deleted.
pub(super) fn announce_deletion(cx: &Context, thing: impl fmt::Display, node: &str, reason: &str) {
    if cx.is_dry_run() {
        return;
    }
    let note = format!("deleted {thing} of node {node:?}, because {reason}");
    tracing::info!(object = %cx.primary(), "{note}");
    cx.unlimited_event(EventType::Normal, "Deleted", note);
}

/// The things that the previous run kept, so that each is announced only once.
#[derive(Default)]
struct Announced(Mutex<BTreeSet<String>>);

/// Logs and publishes each of `kept` that the previous run had not kept already.
pub(super) fn announce_kept(cx: &Context, kept: &[String]) {
    let announced = cx.object_state::<Announced>();
    let mut announced = announced.0.lock();
    for note in kept {
        if !announced.contains(note) {
            tracing::warn!(object = %cx.primary(), "{note}");
            cx.event(EventType::Warning, "Kept", note);
        }
    }
    *announced = kept.iter().cloned().collect();
}
