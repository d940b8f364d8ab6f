//! Decides which node runs when, and what becomes of those that cannot. No I/O.
//!
//! First the wanted nodes are applied, each once its parents are ready. When none is left that can be, those that were
//! applied are pruned, and the unwanted ones removed, each once its children are gone. So an object that has moved
//! from one node to another is known to be wanted before anything is deleted.

use std::collections::VecDeque;

use super::{NodeOutcome, node::Id};

/// The names and edges of a graph. A node's parents come before it.
#[derive(Debug, Default)]
pub(super) struct Shape {
    pub(super) names: Vec<String>,
    pub(super) ids: Vec<Id>,
    pub(super) parents: Vec<Vec<usize>>,
    children: Vec<Vec<usize>>,
}

impl Shape {
    pub(super) fn new(
        nodes: impl Iterator<Item = (String, Id, impl Iterator<Item = usize>)>,
    ) -> Self {
        let mut shape = Self::default();
        for (index, (name, id, parents)) in nodes.enumerate() {
            let mut parents: Vec<usize> = parents.collect();
            parents.sort_unstable();
            parents.dedup();
            parents
                .iter()
                .for_each(|&parent| shape.children[parent].push(index));
            shape.names.push(name);
            shape.ids.push(id);
            shape.parents.push(parents);
            shape.children.push(Vec::new());
        }
        shape
    }
}

/// What a node's own conditions say.
#[derive(Clone, Debug)]
pub(super) enum Verdict {
    Wanted,
    Unwanted,
    Inactive,
    /// A condition failed, and this is the node's outcome.
    Unknown(NodeOutcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Apply(usize),
    /// Delete what the node made earlier and did not want this time.
    Prune(usize),
    Remove(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Apply,
    Remove,
    Leave,
    Unknown,
}

pub(super) struct Schedule<'a> {
    shape: &'a Shape,
    fates: Vec<Fate>,
    outcomes: Vec<Option<NodeOutcome>>,
    /// For a node to apply, its parents that are not ready yet. For any other, its children that are not gone yet.
    awaited: Vec<usize>,
    due: VecDeque<Task>,
    running: usize,
    deleting: bool,
}

impl<'a> Schedule<'a> {
    pub(super) fn new(shape: &'a Shape, verdicts: Vec<Verdict>) -> Self {
        let (fates, outcomes, awaited, due) = Default::default();
        let mut schedule = Self {
            shape,
            fates,
            outcomes,
            awaited,
            due,
            running: 0,
            deleting: false,
        };
        let mut doomed = Vec::<bool>::new();
        for (index, verdict) in verdicts.into_iter().enumerate() {
            let parents = &shape.parents[index];
            let is_doomed = matches!(verdict, Verdict::Unwanted | Verdict::Inactive)
                || parents.iter().any(|&parent| doomed[parent]);
            let (fate, outcome) = match verdict {
                Verdict::Inactive => (Fate::Leave, Some(NodeOutcome::Inactive)),
                Verdict::Unknown(outcome) => (Fate::Unknown, Some(outcome)),
                _ => (if is_doomed { Fate::Remove } else { Fate::Apply }, None),
            };
            doomed.push(is_doomed);
            schedule.fates.push(fate);
            schedule.outcomes.push(outcome);
            schedule.awaited.push(if fate == Fate::Apply {
                parents.len()
            } else {
                shape.children[index].len()
            });
            schedule
                .due
                .extend((fate == Fate::Apply && parents.is_empty()).then_some(Task::Apply(index)));
        }
        schedule
    }

    /// A task that can start now. `None` with none running is the end.
    pub(super) fn next(&mut self) -> Option<Task> {
        if self.due.is_empty() && self.running == 0 && !self.deleting {
            self.deleting = true;
            let nodes = 0..self.fates.len();
            let applied: Vec<Task> = nodes
                .clone()
                .filter(|&node| self.was_applied(node))
                .map(Task::Prune)
                .collect();
            self.due.extend(applied);
            self.release(
                nodes
                    .filter(|&node| self.shape.children[node].is_empty())
                    .collect(),
            );
        }
        self.due.pop_front().inspect(|_| self.running += 1)
    }

    pub(super) fn finish(&mut self, task: Task, outcome: NodeOutcome) {
        self.running -= 1;
        let (Task::Apply(node) | Task::Prune(node) | Task::Remove(node)) = task;
        match (task, &outcome) {
            (Task::Apply(_), NodeOutcome::Ready) => {
                for &child in self.shape.children[node]
                    .iter()
                    .filter(|&&child| self.fates[child] == Fate::Apply)
                {
                    self.awaited[child] -= 1;
                    self.due
                        .extend((self.awaited[child] == 0).then_some(Task::Apply(child)));
                }
            }
            (Task::Remove(_), NodeOutcome::Deleted) => {
                let parents = self.freed_by(node);
                self.release(parents);
            }
            (Task::Prune(_), NodeOutcome::Failed(_)) | (Task::Apply(_) | Task::Remove(_), _) => {}
            (Task::Prune(_), _) => return,
        }
        self.outcomes[node] = Some(outcome);
    }

    /// Takes nodes whose children are all gone. One that is left alone counts as gone itself.
    fn release(&mut self, mut nodes: Vec<usize>) {
        while let Some(node) = nodes.pop() {
            match self.fates[node] {
                Fate::Remove => self.due.push_back(Task::Remove(node)),
                Fate::Leave => nodes.extend(self.freed_by(node)),
                Fate::Apply | Fate::Unknown => {}
            }
        }
    }

    /// Notes that `node` is gone, and gives the parents whose last child it was.
    fn freed_by(&mut self, node: usize) -> Vec<usize> {
        let mut freed = Vec::new();
        for &parent in self.shape.parents[node]
            .iter()
            .filter(|&&parent| self.fates[parent] != Fate::Apply)
        {
            self.awaited[parent] -= 1;
            freed.extend((self.awaited[parent] == 0).then_some(parent));
        }
        freed
    }

    fn was_applied(&self, node: usize) -> bool {
        matches!(
            self.outcomes[node],
            Some(NodeOutcome::Ready | NodeOutcome::Waiting(_))
        )
    }

    /// Whether this run knows all that `node` wants.
    pub(super) fn has_spoken(&self, node: usize) -> bool {
        self.fates[node] == Fate::Remove || self.was_applied(node)
    }

    /// One for each node. One that was never reached is blocked by a neighbour.
    pub(super) fn into_outcomes(self) -> Vec<NodeOutcome> {
        let holds_up_applying =
            |&&parent: &&usize| !matches!(self.outcomes[parent], Some(NodeOutcome::Ready));
        let holds_up_removing = |&&child: &&usize| match self.fates[child] {
            Fate::Leave => self.awaited[child] > 0,
            _ => !matches!(self.outcomes[child], Some(NodeOutcome::Deleted)),
        };
        let outcome = |(node, outcome): (usize, &Option<NodeOutcome>)| {
            outcome.clone().unwrap_or_else(|| {
                let by = match self.fates[node] {
                    Fate::Apply => self.shape.parents[node].iter().find(holds_up_applying),
                    _ => self.shape.children[node].iter().find(holds_up_removing),
                };
                NodeOutcome::Blocked(
                    by.map(|&by| self.shape.names[by].clone())
                        .unwrap_or_default(),
                )
            })
        };
        self.outcomes.iter().enumerate().map(outcome).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn failed() -> NodeOutcome {
        NodeOutcome::Failed(lapstrake::BoxError::from("failed").into())
    }

    /// All the nodes that `edges` lead to from `node`.
    fn reachable(edges: &[Vec<usize>], node: usize) -> HashSet<usize> {
        edges[node]
            .iter()
            .flat_map(|&next| reachable(edges, next).into_iter().chain([next]))
            .collect()
    }

    proptest! {
        #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

        /// A node is a set of parents, a verdict, and how each of its tasks ends.
        #[test]
        fn nodes_run_in_order_and_each_gets_one_outcome(
            nodes in vec((vec(any::<usize>(), 0..4), 0..14u8, 0..8u8), 1..12),
            picks in vec(any::<usize>(), 40),
        ) {
            let shape = Shape::new(nodes.iter().enumerate().map(|(index, (parents, ..))| {
                (index.to_string(), Id::new(index), parents.iter().filter_map(move |parent| parent.checked_rem(index)))
            }));
            let verdict = |node: usize| match nodes[node].1 {
                0 | 1 => Verdict::Unwanted,
                2 => Verdict::Inactive,
                3 => Verdict::Unknown(failed()),
                _ => Verdict::Wanted,
            };
            let is_doomed = |node: usize| reachable(&shape.parents, node).iter().chain([&node]).any(|&node| nodes[node].1 <= 2);
            let (mut ready, mut deleted, mut started) = (HashSet::new(), HashSet::new(), Vec::new());
            let (mut running, mut picks, mut last) = (Vec::new(), picks.into_iter(), HashMap::new());
            let all_gone = |node, deleted: &HashSet<usize>| {
                reachable(&shape.children, node).iter().all(|below| deleted.contains(below) || nodes[*below].1 == 2)
            };

            let mut schedule = Schedule::new(&shape, (0..nodes.len()).map(verdict).collect());
            loop {
                while let Some(task) = schedule.next() {
                    prop_assert!(!started.contains(&task), "{task:?} ran twice");
                    match task {
                        Task::Apply(node) => {
                            prop_assert!(nodes[node].1 > 3 && !is_doomed(node));
                            prop_assert!(reachable(&shape.parents, node).is_subset(&ready));
                            prop_assert!(started.iter().all(|task| matches!(task, Task::Apply(_))));
                        }
                        Task::Prune(node) => prop_assert!(matches!(last[&node], NodeOutcome::Ready | NodeOutcome::Waiting(_))),
                        Task::Remove(node) => prop_assert!(!matches!(nodes[node].1, 2 | 3) && is_doomed(node) && all_gone(node, &deleted)),
                    }
                    started.push(task);
                    running.push(task);
                }
                if running.is_empty() {
                    break;
                }
                let task = running.swap_remove(picks.next().unwrap() % running.len());
                let (Task::Apply(node) | Task::Prune(node) | Task::Remove(node)) = task;
                let outcome = match (task, nodes[node].2) {
                    (Task::Prune(_), 2) | (_, 0) => failed(),
                    (Task::Apply(_), 1) => NodeOutcome::Waiting(String::new()),
                    (Task::Apply(_), _) => { ready.insert(node); NodeOutcome::Ready }
                    (Task::Remove(_), 1) => NodeOutcome::Deleting(String::new()),
                    (Task::Remove(_), _) => { deleted.insert(node); NodeOutcome::Deleted }
                    (Task::Prune(_), _) => NodeOutcome::Deleted,
                };
                if !matches!((task, &outcome), (Task::Prune(_), NodeOutcome::Deleted)) {
                    last.insert(node, outcome.clone());
                }
                schedule.finish(task, outcome);
            }

            let outcomes = schedule.into_outcomes();
            prop_assert_eq!(outcomes.len(), nodes.len());
            for (node, outcome) in outcomes.iter().enumerate() {
                match (last.get(&node), verdict(node), outcome) {
                    (Some(reported), ..) => prop_assert_eq!(reported.to_string(), outcome.to_string()),
                    (None, Verdict::Inactive, NodeOutcome::Inactive) | (None, Verdict::Unknown(_), NodeOutcome::Failed(_)) => {}
                    // Nothing that could have run is left out, and the one that is blamed is a neighbour.
                    (None, _, NodeOutcome::Blocked(by)) if is_doomed(node) => {
                        prop_assert!(!all_gone(node, &deleted) && shape.children[node].contains(&by.parse().unwrap()));
                    }
                    (None, _, NodeOutcome::Blocked(by)) => {
                        prop_assert!(shape.parents[node].iter().any(|parent| !ready.contains(parent)));
                        prop_assert!(shape.parents[node].contains(&by.parse().unwrap()));
                    }
                    other => prop_assert!(false, "node {node}: {other:?}"),
                }
            }
        }
    }
}
