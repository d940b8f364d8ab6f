//! Validates a workflow's nodes, and turns them into a graph that can run.

use std::{collections::HashSet, sync::Arc};

use lapstrake::{Declaration, Kind, Object, Right};

use super::super::{finalizer, schedule, status, writing_layer};
use super::{
    NAME,
    node::Id,
    order::Shape,
    ready::StatusSchemas,
    report::NODE_OUTCOMES,
    spec::{NodeSpec, Role},
    state,
};

/// A workflow whose nodes have been validated and resolved. All reconciles share one graph.
#[derive(Debug)]
pub(super) struct Graph<K> {
    /// The nodes in the order in which they were added, so that parents come before children.
    pub(super) nodes: Vec<NodeSpec<K>>,
    pub(super) shape: Arc<Shape>,
    /// The layer's ordering rules, watches, RBAC permissions and configuration errors.
    pub(super) declaration: Declaration,
    /// Whether the workflow keeps state in ConfigMaps, which it does if the garbage collector
    /// cannot reach some node's dependents, or if a node runs only once or is a bundle.
    pub(super) keeps_state: bool,
    /// What readiness checks have found out about the status of custom kinds.
    pub(super) schemas: StatusSchemas,
}

impl<K: Object> Graph<K> {
    /// Builds the graph. `Layer::layer` cannot fail, so mistakes in the nodes are put in the
    /// declaration, where they make the controller refuse the stack.
    pub(super) fn new(mut nodes: Vec<NodeSpec<K>>, ignores_unread_status: bool) -> Self {
        let primary = Kind::of::<K>();
        validate(&mut nodes);
        for node in &mut nodes {
            node.resolve(&primary);
            if ignores_unread_status {
                node.ignore_unread_status();
            }
        }
        let declaration = declare(&nodes, &primary);

        let mut shape = Shape::default();
        for node in &nodes {
            shape.push(node.name.clone(), node.id, &node.after);
        }

        // If a node is deleted in order, the dependents of its children must be gone first. The
        // garbage collector would delete those only after the primary, so the children are deleted
        // in order too.
        for (index, parents) in shape.parents.iter().enumerate() {
            if parents.iter().any(|&parent| nodes[parent].delete_in_order) {
                nodes[index].delete_in_order = true;
            }
        }
        Self {
            keeps_state: nodes.iter().any(NodeSpec::needs_state),
            schemas: StatusSchemas::default(),
            shape: Arc::new(shape),
            declaration,
            nodes,
        }
    }
}

/// Records a fault on each node that has an empty or duplicate name, or a parent from another
/// workflow.
fn validate<K>(nodes: &mut [NodeSpec<K>]) {
    let ids: Vec<Id> = nodes.iter().map(|node| node.id).collect();
    let mut names = HashSet::new();
    for node in nodes {
        if node.name.is_empty() {
            node.faults.push("it has no name".into());
        }
        if !names.insert(node.name.clone()) {
            let fault = "another node has that name; rename one";
            node.faults.push(fault.into());
        }
        // A parent from another workflow is dropped, since its index may be out of bounds here.
        let parent_count = node.after.len();
        node.after
            .retain(|edge| ids.get(edge.parent.index) == Some(&edge.parent));
        if node.after.len() < parent_count {
            let fault = "it comes after a node of another workflow";
            node.faults.push(fault.into());
        }
    }
}

/// Declares where the layer may stand in a stack, and what its nodes need from the controller.
fn declare<K: 'static>(nodes: &[NodeSpec<K>], primary: &Kind) -> Declaration {
    let mut declaration = writing_layer(NAME)
        .below(status::NAME, "its failures would never reach the status")
        .below(finalizer::NAME, "dependents would outlive the finalizer")
        .once("each would delete the other's dependents as unwanted; put all the nodes in one")
        .upkeep(|_| {
            metrics::describe_counter!(NODE_OUTCOMES, "What became of workflow nodes, in each run.")
        });

    let deleted_in_order: Vec<String> = nodes
        .iter()
        .filter(|node| node.delete_in_order)
        .map(|node| format!("{:?}", node.name))
        .collect();
    if !deleted_in_order.is_empty() {
        let names = deleted_in_order.join(" and ");
        let harm = format!("nothing would hold the primary while it deletes for {names}");
        declaration = declaration.needs_above(finalizer::NAME, harm);
    }

    if let Some(node) = nodes.iter().find(|node| node.needs_state()) {
        let harm = format!("nothing would release the state objects of {:?}", node.name);
        declaration = declaration.needs_above(finalizer::NAME, harm);
    }

    if let Some(window) = nodes.iter().find_map(|node| node.window.as_ref()) {
        let harm = format!("nothing would say when the window {window:?} is open");
        declaration = declaration.needs_above(schedule::NAME, harm);
    }

    let sets_owners =
        |node: &NodeSpec<K>| matches!(node.role, Role::Write | Role::External) || node.runs_once;
    if nodes.iter().any(sets_owners) {
        // Our ownerReferences set `blockOwnerDeletion`. Clusters with the admission plugin
        // `OwnerReferencesPermissionEnforcement` allow that only with this RBAC permission.
        let permission = Right::untyped(primary.clone(), &["update"]).subresource("finalizers");
        declaration = declaration.uses(permission);
    }
    if nodes.iter().any(NodeSpec::needs_state) {
        declaration = state::declare(declaration, primary);
    }
    for node in nodes {
        declaration = node.declare(declaration);
    }
    declaration
}
