//! A workflow as it was declared, checked and made ready to run.

use std::{collections::HashSet, fmt, sync::Arc, time::Duration};

use kube::api::DynamicObject;
use lapstrake::{Cluster, Declaration, Kind, Object, Right, Source};

use super::{
    Readiness,
    node::{Id, Value},
    order::Shape,
    report::NODE_OUTCOMES,
    state,
    work::Work,
};

/// The annotation that stands for an owner reference, unless a node chooses another.
const OWNER: &str = "lapstrake.dev/owner";
pub(super) const WRITE_VERBS: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];

type Condition<K> = dyn Fn(&K) -> bool + Send + Sync;
type ReadyCheck<K> = dyn Fn(&K, &Value) -> Readiness + Send + Sync;
type DeletedCheck<K> = dyn Fn(&K, Option<&Value>) -> Readiness + Send + Sync;

/// One node.
#[derive(Clone)]
pub(super) struct Spec<K> {
    pub(super) name: String,
    pub(super) id: Id,
    pub(super) after: Vec<Id>,
    pub(super) role: Role,
    pub(super) work: Arc<dyn Work<K>>,
    /// Whether anyone can look at its value. If not, its objects are not decoded.
    pub(super) is_read: bool,
    pub(super) faults: Vec<String>,

    pub(super) only_if: Vec<Arc<Condition<K>>>,
    pub(super) active_if: Vec<Arc<Condition<K>>>,
    pub(super) optional: bool,
    pub(super) recheck: Option<Arc<dyn Fn(Duration) -> Duration + Send + Sync>>,
    pub(super) ready_when: Option<Arc<ReadyCheck<K>>>,
    pub(super) ready_within: Option<Duration>,
    pub(super) poll: Option<Duration>,
    pub(super) deleted_when: Option<Arc<DeletedCheck<K>>>,
    pub(super) in_order: bool,

    pub(super) kind: Option<Kind>,
    pub(super) source: Option<Source<DynamicObject>>,
    pub(super) reach: Reach,
    pub(super) cluster: Option<Cluster>,
    pub(super) annotation: Option<String>,
    pub(super) adopt: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Write,
    Read,
    Step,
    External,
}

/// The namespaces that a node's objects may be in.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Reach {
    /// The primary's or, if it has none, any of the controller's.
    Home,
    Named(Vec<String>),
    All,
}

#[derive(Debug)]
pub(super) struct Graph<K> {
    pub(super) nodes: Vec<Spec<K>>,
    pub(super) shape: Arc<Shape>,
    pub(super) declaration: Declaration,
    /// Whether it has state objects.
    pub(super) keeps_state: bool,
}

impl<K> Spec<K> {
    pub(super) fn new(
        name: String,
        id: Id,
        after: Vec<Id>,
        role: Role,
        work: Arc<dyn Work<K>>,
    ) -> Self {
        Self {
            name,
            id,
            after,
            role,
            work,
            is_read: false,
            faults: Vec::new(),
            only_if: Vec::new(),
            active_if: Vec::new(),
            optional: false,
            recheck: None,
            ready_when: None,
            ready_within: None,
            poll: None,
            deleted_when: None,
            in_order: false,
            kind: None,
            source: None,
            reach: Reach::Home,
            cluster: None,
            annotation: None,
            adopt: false,
        }
    }

    pub(super) fn source_name(&self) -> String {
        format!("node {}", self.name)
    }

    /// Whether the garbage collector cannot reach what it makes.
    fn needs_state(&self) -> bool {
        self.role == Role::External || self.annotation.is_some()
    }

    /// Works out how its objects name their primary, and what is watched for it.
    fn place(&mut self, primary: &Kind) {
        match self.kind.take() {
            Some(kind) if self.role == Role::Write => {
                let kind = self.cluster.iter().fold(kind, Kind::in_cluster);
                let leaves_home =
                    primary.is_namespaced() && (self.reach != Reach::Home || !kind.is_namespaced());
                if leaves_home || kind.cluster().is_some() {
                    self.annotation.get_or_insert_with(|| OWNER.into());
                }
                let source = self.annotation.iter().fold(
                    Source::untyped(kind.clone()).managed(),
                    Source::by_annotation,
                );
                self.source = Some(match &self.reach {
                    Reach::Home => source,
                    Reach::Named(names) => source.in_namespaces(names),
                    Reach::All => source.in_all_namespaces(),
                });
                self.kind = Some(kind);
            }
            None if self.role == Role::Write => self
                .faults
                .push("its objects are untyped; add `.of_kind(..)`".into()),
            kind => self.kind = kind,
        }
        self.source = self.source.take().map(|source| match self.recheck.clone() {
            Some(schedule) => source.recheck(move |missing| schedule(missing)),
            None if self.optional => source.optional(),
            None => source,
        });
        self.in_order |= self.needs_state();
    }

    fn declare(&self, mut declaration: Declaration) -> Declaration {
        for fault in &self.faults {
            declaration = declaration.require(false, format!("node {:?}: {fault}", self.name));
        }
        let Some(source) = &self.source else {
            return declaration;
        };
        let verbs = if self.role == Role::Write {
            WRITE_VERBS
        } else {
            &["get", "list", "watch"]
        };
        let right = Right::over(source, verbs);
        if self.active_if.is_empty() {
            declaration
                .uses(right)
                .watches(self.source_name(), source.clone())
        } else {
            // Its kind need not be there until a primary makes it active.
            declaration.uses(right.optional())
        }
    }
}

impl<K: Object> Graph<K> {
    pub(super) fn new(mut nodes: Vec<Spec<K>>) -> Self {
        let (primary, ids) = (
            Kind::of::<K>(),
            nodes.iter().map(|node| node.id).collect::<Vec<_>>(),
        );
        let mut names = HashSet::new();
        for node in &mut nodes {
            if node.name.is_empty() {
                node.faults.push("it has no name".into());
            }
            if !names.insert(node.name.clone()) {
                node.faults
                    .push("another node has that name; rename one".into());
            }
            if node
                .after
                .extract_if(.., |parent| ids.get(parent.index) != Some(parent))
                .count()
                > 0
            {
                node.faults
                    .push("it comes after a node of another workflow".into());
            }
            node.place(&primary);
        }
        let declaration = declare(&nodes, &primary);
        let shape = Shape::new(nodes.iter().map(|node| {
            (
                node.name.clone(),
                node.id,
                node.after.iter().map(|id| id.index),
            )
        }));
        // What comes after an ordered node must go before it, and so cannot wait for the garbage collector.
        for (index, parents) in shape.parents.iter().enumerate() {
            nodes[index].in_order |= parents.iter().any(|&parent| nodes[parent].in_order);
        }
        Self {
            keeps_state: nodes.iter().any(Spec::needs_state),
            shape: Arc::new(shape),
            declaration,
            nodes,
        }
    }
}

fn declare<K>(nodes: &[Spec<K>], primary: &Kind) -> Declaration {
    let mut declaration = super::super::writing_layer(super::NAME)
        .below(
            super::super::status::NAME,
            "its failures would never reach the status",
        )
        .below(
            super::super::finalizer::NAME,
            "dependents would outlive the finalizer",
        )
        .once("each would delete the other's dependents as unwanted; put all the nodes in one")
        .upkeep(|_| {
            metrics::describe_counter!(NODE_OUTCOMES, "What became of workflow nodes, in each run.")
        });
    let ordered: Vec<String> = nodes
        .iter()
        .filter(|node| node.in_order)
        .map(|node| format!("{:?}", node.name))
        .collect();
    if !ordered.is_empty() {
        let harm = format!(
            "nothing would hold the primary while it deletes for {}",
            ordered.join(" and ")
        );
        declaration = declaration.needs_above(super::super::finalizer::NAME, harm);
    }
    if nodes
        .iter()
        .any(|node| matches!(node.role, Role::Write | Role::External))
    {
        // Some clusters ask this of whoever sets `blockOwnerDeletion`.
        declaration = declaration
            .uses(Right::untyped(primary.clone(), &["update"]).subresource("finalizers"));
    }
    if nodes.iter().any(Spec::needs_state) {
        declaration = state::declare(declaration, primary);
    }
    nodes
        .iter()
        .fold(declaration, |declaration, node| node.declare(declaration))
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Write => "a node that writes",
            Self::Read => "a node that reads",
            Self::Step => "a step",
            Self::External => "an external node",
        })
    }
}

impl<K> fmt::Debug for Spec<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
