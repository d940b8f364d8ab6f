//! Checks the schedule on random graphs, whose tasks finish in a random order.

use std::collections::{HashMap, HashSet};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestCaseResult},
};

use super::*;

/// A randomly generated node.
#[derive(Debug)]
struct RandomNode {
    /// The node's parents. Each number is taken modulo the node's index, to name an earlier node.
    /// The flag makes the edge optional.
    parents: Vec<(usize, bool)>,
    verdict: Verdict,
    ending: Ending,
}

/// How the tasks of a generated node end.
#[derive(Clone, Copy, Debug)]
enum Ending {
    AllFail,
    /// The node is applied but not ready, or is being removed but not gone.
    Waits,
    PruningFails,
    AllSucceed,
}

fn random_node() -> impl Strategy<Value = RandomNode> {
    let parents = vec((any::<usize>(), proptest::bool::weighted(0.25)), 0..4);
    (parents, 0..14u8, 0..8u8).prop_map(|(parents, verdict, ending)| RandomNode {
        parents,
        verdict: match verdict {
            0 | 1 => Verdict::Unwanted,
            2 => Verdict::Inactive,
            3 => Verdict::Unknown(failed()),
            _ => Verdict::Wanted,
        },
        ending: match ending {
            0 => Ending::AllFail,
            1 => Ending::Waits,
            2 => Ending::PruningFails,
            _ => Ending::AllSucceed,
        },
    })
}

fn failed() -> NodeOutcome {
    NodeOutcome::Failed(lapstrake::BoxError::from("failed").into())
}

/// Builds the graph of the generated nodes. Each node's name is its index.
fn shape_of(nodes: &[RandomNode]) -> Shape {
    let mut shape = Shape::default();
    for (index, node) in nodes.iter().enumerate() {
        let mut edges = Vec::new();
        for &(parent, is_optional) in &node.parents {
            if let Some(parent) = parent.checked_rem(index) {
                edges.push(Edge {
                    parent: shape.ids[parent],
                    is_optional,
                });
            }
        }
        shape.push(index.to_string(), Id::new(index), &edges);
    }
    shape
}

/// Returns every node that can be reached from `node` by following one or more `edges`.
fn reachable(edges: &[Vec<usize>], node: usize) -> HashSet<usize> {
    edges[node]
        .iter()
        .flat_map(|&next| reachable(edges, next).into_iter().chain([next]))
        .collect()
}

/// An independent account of a run, against which the schedule's decisions are checked.
struct Model<'a> {
    nodes: &'a [RandomNode],
    shape: &'a Shape,
    started: Vec<Task>,
    ready: HashSet<usize>,
    deleted: HashSet<usize>,
    /// The outcome that the schedule should report for each node that has finished a task.
    expected: HashMap<usize, NodeOutcome>,
}

impl Model<'_> {
    /// Returns `true` if `node` or any ancestor that it requires is unwanted or inactive.
    fn is_switched_off(&self, node: usize) -> bool {
        reachable(&self.shape.required, node)
            .into_iter()
            .chain([node])
            .any(|node| {
                let verdict = &self.nodes[node].verdict;
                matches!(verdict, Verdict::Unwanted | Verdict::Inactive)
            })
    }

    fn is_unknown(&self, node: usize) -> bool {
        matches!(self.nodes[node].verdict, Verdict::Unknown(_))
    }

    /// Returns `true` if every descendant of `node` is deleted or inactive. A child that is not
    /// switched off has an optional edge, and stays with its own descendants.
    fn descendants_are_gone(&self, node: usize) -> bool {
        self.shape.children[node].iter().all(|&child| {
            let stays = !self.is_switched_off(child) && !self.is_unknown(child);
            let is_inactive = matches!(self.nodes[child].verdict, Verdict::Inactive);
            stays
                || ((self.deleted.contains(&child) || is_inactive)
                    && self.descendants_are_gone(child))
        })
    }

    /// Returns `true` if every ancestor of `node` is ready. A parent that is switched off has an
    /// optional edge, and is not waited for.
    fn ancestors_are_ready(&self, node: usize) -> bool {
        self.shape.parents[node].iter().all(|&parent| {
            let is_skipped = self.is_switched_off(parent) && !self.is_unknown(parent);
            is_skipped || (self.ready.contains(&parent) && self.ancestors_are_ready(parent))
        })
    }

    /// Checks that `task` is allowed to start now, and records that it has.
    fn start(&mut self, task: Task) -> TestCaseResult {
        prop_assert!(!self.started.contains(&task), "{task:?} ran twice");
        let verdict = &self.nodes[task.node()].verdict;
        match task {
            Task::Apply(node) => {
                prop_assert!(matches!(verdict, Verdict::Wanted));
                prop_assert!(!self.is_switched_off(node));
                prop_assert!(self.ancestors_are_ready(node));
                let is_apply = |task: &Task| matches!(task, Task::Apply(_));
                prop_assert!(self.started.iter().all(is_apply));
            }
            Task::Prune(node) => {
                let outcome = &self.expected[&node];
                let was_applied = matches!(outcome, NodeOutcome::Ready | NodeOutcome::Waiting(_));
                prop_assert!(was_applied);
            }
            Task::Remove(node) => {
                prop_assert!(matches!(verdict, Verdict::Wanted | Verdict::Unwanted));
                prop_assert!(self.is_switched_off(node));
                prop_assert!(self.descendants_are_gone(node));
            }
        }
        self.started.push(task);
        Ok(())
    }

    /// Ends `task` in the way that was generated for its node, and returns the task's outcome.
    fn finish(&mut self, task: Task) -> NodeOutcome {
        let node = task.node();
        let outcome = match (task, self.nodes[node].ending) {
            (Task::Prune(_), Ending::PruningFails) | (_, Ending::AllFail) => failed(),
            // Successful pruning leaves the node's expected outcome as it is.
            (Task::Prune(_), _) => return NodeOutcome::Deleted,
            (Task::Apply(_), Ending::Waits) => NodeOutcome::Waiting(String::new()),
            (Task::Apply(_), _) => {
                self.ready.insert(node);
                NodeOutcome::Ready
            }
            (Task::Remove(_), Ending::Waits) => NodeOutcome::Deleting(String::new()),
            (Task::Remove(_), _) => {
                self.deleted.insert(node);
                NodeOutcome::Deleted
            }
        };
        self.expected.insert(node, outcome.clone());
        outcome
    }

    /// Checks the outcome that the schedule reports for `node` at the end of the run. A node may be
    /// reported as blocked only if it really could not run, and the blocker must be a neighbour.
    fn check_outcome(&self, node: usize, outcome: &NodeOutcome) -> TestCaseResult {
        if let Some(expected) = self.expected.get(&node) {
            prop_assert_eq!(expected.to_string(), outcome.to_string());
            return Ok(());
        }
        match (&self.nodes[node].verdict, outcome) {
            (Verdict::Inactive, NodeOutcome::Inactive)
            | (Verdict::Unknown(_), NodeOutcome::Failed(_)) => {}
            (_, NodeOutcome::Blocked(blocker)) if self.is_switched_off(node) => {
                prop_assert!(!self.descendants_are_gone(node));
                prop_assert!(self.shape.children[node].contains(&blocker.parse().unwrap()));
            }
            (_, NodeOutcome::Blocked(blocker)) => {
                let parents = &self.shape.parents[node];
                prop_assert!(!self.ancestors_are_ready(node));
                prop_assert!(parents.contains(&blocker.parse().unwrap()));
            }
            other => prop_assert!(false, "node {node}: {other:?}"),
        }
        Ok(())
    }
}

/// Runs a schedule to its end, and checks it against the model. Each number in `picks` chooses
/// which of the running tasks finishes next.
fn check_run(nodes: &[RandomNode], picks: Vec<usize>) -> TestCaseResult {
    let shape = shape_of(nodes);
    let mut model = Model {
        nodes,
        shape: &shape,
        started: Vec::new(),
        ready: HashSet::new(),
        deleted: HashSet::new(),
        expected: HashMap::new(),
    };
    let verdicts = nodes.iter().map(|node| node.verdict.clone()).collect();
    let mut schedule = Schedule::new(&shape, verdicts);
    let mut running = Vec::new();
    let mut picks = picks.into_iter();
    loop {
        while let Some(task) = schedule.next() {
            model.start(task)?;
            running.push(task);
        }
        if running.is_empty() {
            break;
        }
        let task = running.swap_remove(picks.next().unwrap() % running.len());
        schedule.finish(task, model.finish(task));
    }

    let outcomes = schedule.into_outcomes();
    prop_assert_eq!(outcomes.len(), nodes.len());
    for (node, outcome) in outcomes.iter().enumerate() {
        model.check_outcome(node, outcome)?;
    }
    Ok(())
}

proptest! {
    #![proptest_config(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn nodes_run_in_order_and_each_gets_one_outcome(
        nodes in vec(random_node(), 1..12),
        picks in vec(any::<usize>(), 40),
    ) {
        check_run(&nodes, picks)?;
    }
}
