use std::{error::Error as StdError, fmt, sync::Arc};

use lapstrake::{Context, Progress};

use super::{
    super::retry::{is_permanent, recourse},
    Node,
    node::Value,
    order::Shape,
};

pub(super) const NODE_OUTCOMES: &str = "lapstrake_node_outcomes_total";

type Cause = Arc<dyn StdError + Send + Sync>;

/// What became of one node in one run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeOutcome {
    /// It is as desired, and ready.
    Ready,
    /// It has run, and is not ready for this reason.
    Waiting(String),
    /// It did not run because of the node of this name: one before it is not ready, or one after it is not gone.
    Blocked(String),
    /// It failed or panicked, or one of its conditions did.
    Failed(Cause),
    /// It was left alone: it is not active, its kind is not installed, or its deletion is the garbage collector's.
    Inactive,
    /// It is not wanted, and is not gone yet for this reason.
    Deleting(String),
    /// It is not wanted, and is gone.
    Deleted,
}

impl NodeOutcome {
    /// The outcome in one lower-case word, with no detail.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Waiting(_) => "waiting",
            Self::Blocked(_) => "blocked",
            Self::Failed(_) => "failed",
            Self::Inactive => "inactive",
            Self::Deleting(_) => "deleting",
            Self::Deleted => "deleted",
        }
    }

    fn is_settled(&self) -> bool {
        matches!(self, Self::Ready | Self::Inactive | Self::Deleted)
    }

    /// What keeps it from being settled.
    fn detail(&self) -> Option<String> {
        match self {
            Self::Waiting(reason) | Self::Deleting(reason) => Some(reason.clone()),
            Self::Blocked(by) => Some(format!("by {by}")),
            Self::Failed(error) => Some(lapstrake::error_chain(&**error)),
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

/// What one run of a workflow did. It displays as the nodes that are not settled, and why.
pub struct Report {
    pub(super) shape: Arc<Shape>,
    pub(super) outcomes: Vec<NodeOutcome>,
    pub(super) values: Vec<Option<Value>>,
}

impl Report {
    /// Whether nothing is left to do: every node is ready, inactive or deleted.
    pub fn all_ready(&self) -> bool {
        self.outcomes.iter().all(NodeOutcome::is_settled)
    }

    /// The value of a node that has run, whether or not it is ready.
    pub fn get<V: Send + Sync + 'static>(&self, node: Node<V>) -> Option<Arc<V>> {
        self.values.get(self.index(node)?)?.clone()?.downcast().ok()
    }

    /// The outcome of a node, unless it is another workflow's.
    pub fn outcome<V>(&self, node: Node<V>) -> Option<&NodeOutcome> {
        self.outcomes.get(self.index(node)?)
    }

    /// Each node's name and outcome, in the order in which they were added.
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, &NodeOutcome)> {
        self.shape
            .names
            .iter()
            .map(String::as_str)
            .zip(&self.outcomes)
    }

    /// The failures as one error, if there are any.
    pub fn failures(&self) -> Option<Failures> {
        let failure = |(name, outcome): (&str, &NodeOutcome)| match outcome {
            NodeOutcome::Failed(error) => Some((name.into(), error.clone())),
            _ => None,
        };
        Some(Failures(self.outcomes().filter_map(failure).collect()))
            .filter(|failures| !failures.0.is_empty())
    }

    /// Shows it in the metrics and the inspector.
    pub(super) fn publish(&self, cx: &Context) {
        for (node, outcome) in self.outcomes() {
            let (controller, node) = (cx.controller().to_owned(), node.to_owned());
            metrics::counter!(NODE_OUTCOMES, "controller" => controller, "node" => node, "outcome" => outcome.word())
                .increment(1);
        }
        let part = |((name, outcome), after): ((_, &NodeOutcome), &Vec<usize>)| {
            Progress::new(name, outcome.word(), outcome.detail(), after.clone())
        };
        cx.show_progress(|| self.outcomes().zip(&self.shape.parents).map(part).collect());
    }

    fn index<V>(&self, node: Node<V>) -> Option<usize> {
        Some(node.id.index).filter(|&index| self.shape.ids.get(index) == Some(&node.id))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unsettled = self.outcomes().filter(|(_, outcome)| !outcome.is_settled());
        let parts: Vec<String> = unsettled
            .map(|(name, outcome)| format!("{name}: {outcome}"))
            .collect();
        if parts.is_empty() {
            f.write_str("all ready")
        } else {
            f.write_str(&parts.join("; "))
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.outcomes()).finish()
    }
}

/// The errors of all the nodes that failed in one run. It is [permanent](super::super::retry::permanent) only if
/// they all are, and its source is the one that a retry is likeliest to cure.
#[derive(Debug)]
pub struct Failures(Vec<(String, Cause)>);

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(name, error): &(String, Cause)| {
            format!("node {name} failed: {}", lapstrake::error_chain(&**error))
        };
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join("; "))
    }
}

impl StdError for Failures {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        let errors = self
            .0
            .iter()
            .map(|(_, error)| &**error as &(dyn StdError + 'static));
        errors.min_by_key(|error| (is_permanent(*error), recourse(*error)))
    }
}
