//! The report that says what became of each node in one run of a workflow.

use std::{error::Error as StdError, fmt, sync::Arc};

use lapstrake::{Context, Progress, error_chain};

use super::super::retry::{is_permanent, recourse};
use super::{Node, node::Value, order::Shape};

/// The name of the metric that counts each node's outcomes.
pub(super) const NODE_OUTCOMES: &str = "lapstrake_node_outcomes_total";

/// The error of a failed node, which a [`Report`] shares with its [`Failures`].
type Cause = Arc<dyn StdError + Send + Sync>;

/// What became of one node in one run of a workflow.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeOutcome {
    /// The node has run, and is ready.
    Ready,
    /// The node has run, but is not ready for the given reason.
    Waiting(String),
    /// The node did not run because of the node with the given name. That is either an earlier node
    /// that is not ready or, during deletion, a later node whose dependents are not gone yet.
    Blocked(String),
    /// The node, or one of its conditions, failed or panicked.
    Failed(Cause),
    /// The workflow left the node's dependents alone. The node's `active_if` is false, or its kind
    /// is not installed, or it is switched off and has `retain`, or the primary is being deleted and
    /// the garbage collector will delete or orphan the dependents.
    Inactive,
    /// The node is not wanted, but its dependents are not gone yet for the given reason.
    Deleting(String),
    /// The node is not wanted, and its dependents are gone.
    Deleted,
}

impl NodeOutcome {
    /// Returns the variant's name in lower case, as metrics and traces show it.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Waiting(_) => "waiting",
            // The inspector knows this word, and looks past such nodes for the cause of a wait.
            Self::Blocked(_) => Progress::BLOCKED,
            Self::Failed(_) => "failed",
            Self::Inactive => "inactive",
            Self::Deleting(_) => "deleting",
            Self::Deleted => "deleted",
        }
    }

    /// Returns `true` if the workflow has nothing left to do for the node.
    fn is_settled(&self) -> bool {
        matches!(self, Self::Ready | Self::Inactive | Self::Deleted)
    }

    /// Explains why the node is waiting, blocked, failed or still being deleted.
    fn detail(&self) -> Option<String> {
        match self {
            Self::Waiting(reason) | Self::Deleting(reason) => Some(reason.clone()),
            Self::Blocked(blocker) => Some(format!("by {blocker}")),
            Self::Failed(error) => Some(error_chain(&**error)),
            Self::Ready | Self::Inactive | Self::Deleted => None,
        }
    }
}

impl fmt::Display for NodeOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.detail() {
            Some(detail) if matches!(self, Self::Blocked(_)) => write!(f, "blocked {detail}"),
            Some(detail) => write!(f, "{} ({detail})", self.word()),
            None => f.write_str(self.word()),
        }
    }
}

/// The outcome and the value of each node after one run of a workflow.
///
/// The `Display` form lists the nodes that are waiting, blocked, failed or being deleted, each with
/// its reason. It also lists any copies of the nodes' objects that the run has kept.
pub struct Report {
    pub(super) shape: Arc<Shape>,
    /// Each node's outcome, at the node's index.
    pub(super) outcomes: Vec<NodeOutcome>,
    /// Each node's value, at the node's index.
    pub(super) values: Vec<Option<Value>>,
    /// A sentence for each thing that was not deleted, because nothing proves that it is ours.
    pub(super) kept: Vec<String>,
}

impl Report {
    /// Returns `true` if the workflow has nothing left to do, because every node is ready, inactive
    /// or deleted.
    pub fn all_ready(&self) -> bool {
        self.outcomes.iter().all(NodeOutcome::is_settled)
    }

    /// Returns a node's value, whether or not the node is ready. Returns `None` if the node
    /// produced no value in this run, or belongs to another workflow.
    pub fn get<V: Send + Sync + 'static>(&self, node: Node<V>) -> Option<Arc<V>> {
        let value = self.values.get(self.index_of(node)?)?.clone()?;
        value.downcast().ok()
    }

    /// Returns a node's outcome, or `None` if the node belongs to another workflow.
    pub fn outcome<V>(&self, node: Node<V>) -> Option<&NodeOutcome> {
        self.outcomes.get(self.index_of(node)?)
    }

    /// Returns each node's name and outcome, in the order in which the nodes were added.
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, &NodeOutcome)> {
        let names = self.shape.names.iter().map(String::as_str);
        names.zip(&self.outcomes)
    }

    /// Returns the errors of all failed nodes as one error, or `None` if no node failed.
    pub fn failures(&self) -> Option<Failures> {
        let mut failures = Vec::new();
        for (name, outcome) in self.outcomes() {
            if let NodeOutcome::Failed(error) = outcome {
                failures.push(Failure {
                    node: name.into(),
                    error: error.clone(),
                });
            }
        }
        if failures.is_empty() {
            None
        } else {
            Some(Failures(failures))
        }
    }

    /// Counts the nodes' outcomes in the metrics, and sends them to the operator's inspector.
    pub(super) fn publish(&self, cx: &Context) {
        for (name, outcome) in self.outcomes() {
            let counter = metrics::counter!(
                NODE_OUTCOMES,
                "controller" => cx.controller().to_owned(),
                "node" => name.to_owned(),
                "outcome" => outcome.word()
            );
            counter.increment(1);
        }
        cx.show_progress(|| self.progress());
    }

    /// Describes each node and its parents in the form from which the inspector draws the graph.
    fn progress(&self) -> Vec<Progress> {
        self.outcomes()
            .zip(&self.shape.parents)
            .map(|((name, outcome), parents)| {
                Progress::new(name, outcome.word(), outcome.detail(), parents.clone())
            })
            .collect()
    }

    /// Returns a node's index, or `None` if the node belongs to another workflow.
    fn index_of<V>(&self, node: Node<V>) -> Option<usize> {
        let index = node.id.index;
        (self.shape.ids.get(index) == Some(&node.id)).then_some(index)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unsettled: Vec<String> = self
            .outcomes()
            .filter(|(_, outcome)| !outcome.is_settled())
            .map(|(name, outcome)| format!("{name}: {outcome}"))
            .chain(self.kept.iter().cloned())
            .collect();
        if unsettled.is_empty() {
            f.write_str("all ready")
        } else {
            f.write_str(&unsettled.join("; "))
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.outcomes()).finish()
    }
}

/// The errors of all the nodes that failed in one run of a workflow.
///
/// This error's `source` is the node error that a retry is most likely to cure, and the retry
/// policy goes by that source. The error therefore counts as
/// [permanent](lapstrake::layers::retry::permanent) only if every node's error is permanent.
#[derive(Debug)]
pub struct Failures(Vec<Failure>);

/// The name and the error of one failed node.
#[derive(Debug)]
struct Failure {
    node: String,
    error: Cause,
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let descriptions: Vec<String> = self
            .0
            .iter()
            .map(|Failure { node, error }| format!("node {node} failed: {}", error_chain(&**error)))
            .collect();
        f.write_str(&descriptions.join("; "))
    }
}

impl StdError for Failures {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // Errors that are not permanent sort first, and among them those that are retried soonest.
        self.0
            .iter()
            .map(|failure| &*failure.error as &(dyn StdError + 'static))
            .min_by_key(|error| (is_permanent(*error), recourse(*error)))
    }
}
