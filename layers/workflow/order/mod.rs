//! Decides which workflow node runs when, and the outcome of the nodes that cannot run.
//!
//! This module does no I/O. A run has two stages:
//!
//! 1. Each wanted node is applied, once all its parents are ready.
//! 2. When no further node can be applied, deletion begins. The nodes that were applied are pruned,
//!    and each unwanted node is removed once all its children are gone.
//!
//! Deletion comes last so that an object that has moved from one node to another is known to be
//! wanted before its old node could delete it.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use super::{
    NodeOutcome,
    node::{Edge, Id},
};

/// The names and edges of a workflow's graph. Each field has one entry for each node, at the node's
/// index. A node's parents always have lower indices than the node.
#[derive(Debug, Default)]
pub(super) struct Shape {
    pub(super) names: Vec<String>,
    pub(super) ids: Vec<Id>,
    pub(super) parents: Vec<Vec<usize>>,
    /// The parents without which a node is switched off. They exclude those of optional edges.
    required: Vec<Vec<usize>>,
    children: Vec<Vec<usize>>,
}

impl Shape {
    /// Adds a node. Its `edges` come from nodes that were added earlier, and may repeat a parent.
    pub(super) fn push(&mut self, name: String, id: Id, edges: &[Edge]) {
        let index = self.names.len();
        let required = edges.iter().filter(|edge| !edge.is_optional);
        self.required
            .push(required.map(|edge| edge.parent.index).collect());
        let mut parents: Vec<usize> = edges.iter().map(|edge| edge.parent.index).collect();
        parents.sort_unstable();
        parents.dedup();
        for &parent in &parents {
            self.children[parent].push(index);
        }
        self.names.push(name);
        self.ids.push(id);
        self.parents.push(parents);
        self.children.push(Vec::new());
    }
}

/// The result of evaluating one node's own conditions, without regard to the node's parents.
#[derive(Clone, Debug)]
pub(super) enum Verdict {
    /// Every condition holds.
    Wanted,
    /// The dependents of this node and of the nodes after it are to be deleted.
    Unwanted,
    /// This node's dependents are to be kept, but those of the nodes after it are to be deleted.
    Inactive,
    /// Evaluating a condition failed or panicked. The value becomes the node's outcome.
    Unknown(NodeOutcome),
}

/// A piece of work on the node with the given index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    /// Runs a wanted node. This starts only when all the node's parents are ready.
    Apply(usize),
    /// Deletes the dependents that a node created earlier but did not ask for in this run. This
    /// starts only if the node was applied without failure.
    Prune(usize),
    /// Deletes all the dependents of an unwanted node. This starts only when the dependents of all
    /// the active nodes after it are gone.
    Remove(usize),
}

impl Task {
    /// Returns the index of the node that the task works on.
    pub(super) fn node(self) -> usize {
        match self {
            Self::Apply(node) | Self::Prune(node) | Self::Remove(node) => node,
        }
    }
}

/// What a run intends to do with a node, given the verdicts on the node and on its ancestors.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Apply,
    Remove,
    /// The node is inactive, so its dependents are neither written nor deleted.
    Leave,
    /// The node's conditions could not be evaluated. The node never counts as ready or as gone, so
    /// its children are not applied and its parents are not removed.
    Unknown,
}

/// The state machine that hands out the tasks of one run of a workflow. Each `Vec` has one entry
/// for each node.
pub(super) struct Schedule<'a> {
    shape: &'a Shape,
    intents: Vec<Intent>,
    /// For a node that is switched off, the unwanted or inactive node that is the cause. That is the
    /// node itself or an ancestor that it reaches without an optional edge.
    switched_off_by: Vec<Option<usize>>,
    /// Each node's outcome so far, or `None` if the run has not reached the node.
    outcomes: Vec<Option<NodeOutcome>>,
    /// For a node that is to be applied, the number of its parents that are not ready yet. For any
    /// other node, the number of its children that are not gone yet.
    blockers: Vec<usize>,
    /// The tasks that can start and have not been handed out.
    due: VecDeque<Task>,
    /// The number of tasks that have been handed out and have not finished.
    running: usize,
    /// Whether the run has finished applying nodes and has begun to delete.
    is_deleting: bool,
}

impl<'a> Schedule<'a> {
    /// Plans a run. `verdicts` has one entry for each node of `shape`.
    pub(super) fn new(shape: &'a Shape, verdicts: Vec<Verdict>) -> Self {
        let mut schedule = Self {
            shape,
            intents: Vec::new(),
            switched_off_by: Vec::new(),
            outcomes: Vec::new(),
            blockers: Vec::new(),
            due: VecDeque::new(),
            running: 0,
            is_deleting: false,
        };
        for (node, verdict) in verdicts.into_iter().enumerate() {
            let cause = match verdict {
                Verdict::Unwanted | Verdict::Inactive => Some(node),
                _ => shape.required[node]
                    .iter()
                    .find_map(|&parent| schedule.switched_off_by[parent]),
            };
            let is_off = cause.is_some();
            schedule.switched_off_by.push(cause);

            let (intent, outcome) = match verdict {
                Verdict::Inactive => (Intent::Leave, Some(NodeOutcome::Inactive)),
                Verdict::Unknown(outcome) => (Intent::Unknown, Some(outcome)),
                Verdict::Wanted if !is_off => (Intent::Apply, None),
                Verdict::Wanted | Verdict::Unwanted => (Intent::Remove, None),
            };
            schedule.intents.push(intent);
            schedule.outcomes.push(outcome);
        }
        for node in 0..schedule.intents.len() {
            let blockers = schedule.awaited_by(node).count();
            schedule.blockers.push(blockers);
            if schedule.intents[node] == Intent::Apply && blockers == 0 {
                schedule.due.push_back(Task::Apply(node));
            }
        }
        schedule
    }

    /// Returns the nodes that `node` has to wait for.
    ///
    /// A node that is to be applied waits for its parents, except those that are switched off. Any
    /// other node waits for its children, except those that stay. Both exceptions arise only from
    /// optional edges.
    fn awaited_by(&self, node: usize) -> impl Iterator<Item = usize> {
        let is_applied = self.intents[node] == Intent::Apply;
        let neighbours = if is_applied {
            &self.shape.parents[node]
        } else {
            &self.shape.children[node]
        };
        neighbours
            .iter()
            .copied()
            .filter(move |&other| match self.intents[other] {
                Intent::Apply => is_applied,
                Intent::Remove | Intent::Leave => !is_applied,
                Intent::Unknown => true,
            })
    }

    /// Returns the node that switched `node` off, and whether it is inactive rather than unwanted.
    pub(super) fn switched_off_by(&self, node: usize) -> Option<(usize, bool)> {
        let cause = self.switched_off_by[node]?;
        Some((cause, self.intents[cause] == Intent::Leave))
    }

    /// Returns a task that can start now. The run is over when this returns `None` while no task is
    /// running.
    pub(super) fn next(&mut self) -> Option<Task> {
        if self.due.is_empty() && self.running == 0 && !self.is_deleting {
            self.begin_deleting();
        }
        let task = self.due.pop_front()?;
        self.running += 1;
        Some(task)
    }

    /// Queues the pruning of every applied node, and the removal of the unwanted nodes that have no
    /// children to wait for. The caller has checked that no node can still be applied.
    fn begin_deleting(&mut self) {
        self.is_deleting = true;
        let mut leaves = Vec::new();
        for node in 0..self.intents.len() {
            if self.was_applied(node) {
                self.due.push_back(Task::Prune(node));
            }
            if self.intents[node] != Intent::Apply && self.blockers[node] == 0 {
                leaves.push(node);
            }
        }
        self.queue_removals(leaves);
    }

    /// Records how a task ended, and queues the tasks that were waiting for it.
    pub(super) fn finish(&mut self, task: Task, outcome: NodeOutcome) {
        self.running -= 1;
        let node = task.node();
        match (task, &outcome) {
            (Task::Apply(_), NodeOutcome::Ready) => self.unblock_children(node),
            // A node that retains its dependents answers `Inactive`, and holds nothing up.
            (Task::Remove(_), NodeOutcome::Deleted | NodeOutcome::Inactive) => {
                let parents = self.unblock_parents(node);
                self.queue_removals(parents);
            }
            (Task::Apply(_) | Task::Remove(_), _) | (Task::Prune(_), NodeOutcome::Failed(_)) => {}
            // Unless pruning fails, the node keeps the outcome that it got from being applied.
            (Task::Prune(_), _) => return,
        }
        self.outcomes[node] = Some(outcome);
    }

    /// Records that `node` is ready, and queues each child whose parents are now all ready.
    fn unblock_children(&mut self, node: usize) {
        for &child in &self.shape.children[node] {
            if self.intents[child] != Intent::Apply {
                continue;
            }
            self.blockers[child] -= 1;
            if self.blockers[child] == 0 {
                self.due.push_back(Task::Apply(child));
            }
        }
    }

    /// Records that `node` is gone, and returns each parent whose children are now all gone.
    /// Parents that are to be applied are left out, since they do not wait for their children.
    fn unblock_parents(&mut self, node: usize) -> Vec<usize> {
        let mut unblocked = Vec::new();
        for &parent in &self.shape.parents[node] {
            if self.intents[parent] == Intent::Apply {
                continue;
            }
            self.blockers[parent] -= 1;
            if self.blockers[parent] == 0 {
                unblocked.push(parent);
            }
        }
        unblocked
    }

    /// Queues the removal of the unwanted nodes among `nodes`, whose children must all be gone.
    ///
    /// An inactive node has nothing to delete. It counts as gone as soon as its children are, so
    /// that its own parents can be removed.
    fn queue_removals(&mut self, mut nodes: Vec<usize>) {
        while let Some(node) = nodes.pop() {
            match self.intents[node] {
                Intent::Remove => self.due.push_back(Task::Remove(node)),
                Intent::Leave => nodes.extend(self.unblock_parents(node)),
                Intent::Apply | Intent::Unknown => {}
            }
        }
    }

    /// Returns `true` if `node` has been applied without failure, whether or not it is ready.
    fn was_applied(&self, node: usize) -> bool {
        matches!(
            self.outcomes[node],
            Some(NodeOutcome::Ready | NodeOutcome::Waiting(_))
        )
    }

    /// Returns `true` if this run knows every object that `node` wants. An applied node has listed
    /// its objects, and a node that is to be removed wants none. A node that is blocked, failed or
    /// inactive might want any object.
    pub(super) fn knows_wanted_objects(&self, node: usize) -> bool {
        self.intents[node] == Intent::Remove || self.was_applied(node)
    }

    /// Returns the final outcome of each node. A node that the run never reached is reported as
    /// blocked by a parent or a child.
    pub(super) fn into_outcomes(self) -> Vec<NodeOutcome> {
        (0..self.outcomes.len())
            .map(|node| match &self.outcomes[node] {
                Some(outcome) => outcome.clone(),
                None => NodeOutcome::Blocked(self.blocker_name(node).unwrap_or_default()),
            })
            .collect()
    }

    /// Returns the name of the first parent that keeps `node` from being applied, or of the first
    /// child that keeps it from being removed.
    fn blocker_name(&self, node: usize) -> Option<String> {
        let mut awaited = self.awaited_by(node);
        let blocker = if self.intents[node] == Intent::Apply {
            awaited.find(|&parent| !self.is_ready(parent))
        } else {
            awaited.find(|&child| !self.is_gone(child))
        };
        blocker.map(|blocker| self.shape.names[blocker].clone())
    }

    fn is_ready(&self, node: usize) -> bool {
        matches!(self.outcomes[node], Some(NodeOutcome::Ready))
    }

    /// Returns `true` if `node` has been deleted, or is inactive and all its children are gone.
    fn is_gone(&self, node: usize) -> bool {
        match self.intents[node] {
            Intent::Leave => self.blockers[node] == 0,
            _ => matches!(
                self.outcomes[node],
                Some(NodeOutcome::Deleted | NodeOutcome::Inactive)
            ),
        }
    }
}
