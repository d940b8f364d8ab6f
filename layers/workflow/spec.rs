//! The settings of one workflow node, and the watch and RBAC permissions that follow from them.

use std::{fmt, sync::Arc, time::Duration};

use kube::api::DynamicObject;
use lapstrake::{Cluster, Declaration, Filter, Kind, Right, Source};

use super::{
    Readiness,
    bundle::Sample,
    node::{Edge, Id, Value},
    work::Work,
};

/// The annotation that names an object's primary where an ownerReference cannot, unless the node
/// chooses another key.
pub(super) const DEFAULT_OWNER_ANNOTATION: &str = "lapstrake.dev/owner";

/// The RBAC verbs that a workflow needs for a kind that it writes.
pub(super) const WRITE_VERBS: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];

/// The RBAC verbs that a workflow needs for a kind that it writes and never deletes.
const RETAIN_VERBS: &[&str] = &["get", "list", "watch", "create", "patch"];

/// The RBAC verbs that a workflow needs for a kind that it only reads.
const READ_VERBS: &[&str] = &["get", "list", "watch"];

type Condition<K> = dyn Fn(&K) -> bool + Send + Sync;
type KeyFn<K> = dyn Fn(&K) -> String + Send + Sync;
type ReadyCheck<K> = dyn Fn(&K, &Value) -> Readiness + Send + Sync;
type DeletedCheck<K> = dyn Fn(&K, Option<&Value>) -> Readiness + Send + Sync;

/// One node of a workflow, as the user declared it. A field that has the name of a `NodeBuilder`
/// method holds that option.
#[derive(Clone)]
pub(super) struct NodeSpec<K> {
    pub(super) name: String,
    pub(super) id: Id,
    /// The node's parents. Each must be ready before the node runs, unless the edge is optional and
    /// the parent is switched off.
    pub(super) after: Vec<Edge>,
    pub(super) role: Role,
    pub(super) work: Arc<dyn Work<K>>,
    /// Whether a readiness check, a later node or the handler can read the node's value. If none
    /// can, the objects that the node writes are not decoded.
    pub(super) value_is_used: bool,
    /// Mistakes in the node's settings, which make `Controller::build` fail.
    pub(super) faults: Vec<String>,

    pub(super) only_if: Vec<Arc<Condition<K>>>,
    pub(super) active_if: Vec<Arc<Condition<K>>>,
    pub(super) if_installed: bool,
    pub(super) recheck: Option<Arc<dyn Fn(Duration) -> Duration + Send + Sync>>,
    /// The user's checks from `ready_when` and `and_ready_when`, in order. The library must add no
    /// default check here, or the user's first `ready_when` would be reported as replacing it.
    pub(super) ready_checks: Vec<Arc<ReadyCheck<K>>>,
    /// Whether a call to `ready_when` has discarded an earlier check, which deserves a warning.
    pub(super) ready_check_was_replaced: bool,
    pub(super) ready_within: Option<Duration>,
    pub(super) poll_every: Option<Duration>,
    pub(super) deleted_when: Option<Arc<DeletedCheck<K>>>,
    /// Whether the workflow, rather than the garbage collector, deletes the node's dependents when
    /// the primary is deleted. `Graph::new` also sets this for nodes that need it without asking.
    pub(super) delete_in_order: bool,
    pub(super) retain: bool,
    /// Whether the node has `replace_if_immutable`.
    pub(super) replaces: bool,
    /// The name of the maintenance window that `during` has given.
    pub(super) window: Option<String>,
    /// Whether this is a `run_once` or `step_once` node.
    pub(super) runs_once: bool,
    pub(super) keyed_by: Option<Arc<KeyFn<K>>>,

    /// The kind that the node writes or reads. Steps and external nodes have none.
    pub(super) kind: Option<Kind>,
    /// The sample of a bundle, or `None` for any other node. A bundle has no `kind` and no `source`,
    /// and derives a copy of its settings with those for each kind that it renders.
    pub(super) bundle: Option<Sample>,
    /// The text that tells apart the names of the sources of those copies.
    pub(super) source_suffix: String,
    /// The source that watches the node's objects. The user gives it for a node that reads, and
    /// `resolve` derives it for a node that writes.
    pub(super) source: Option<Source<DynamicObject>>,
    pub(super) namespaces: Namespaces,
    /// The cluster that the node writes to, if it is not the primary's.
    pub(super) cluster: Option<Cluster>,
    /// The annotation in which the node's objects name their primary. If this is `None`, the
    /// objects have an ownerReference instead.
    pub(super) owner_annotation: Option<String>,
    pub(super) adopt: bool,
}

/// What a node does, which decides the options that it accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// An `apply`, `create_once`, `run_once` or `bundle` node.
    Write,
    /// A `read` or `read_all` node.
    Read,
    /// A `step` or `step_once` node.
    Step,
    /// An `external` or `external_set` node.
    External,
}

/// The namespaces in which a node may write objects.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Namespaces {
    /// The primary's namespace or, for a cluster-scoped primary, any namespace that the controller
    /// watches.
    OfPrimary,
    Named(Vec<String>),
    All,
}

impl<K> NodeSpec<K> {
    /// Creates a node with no options set.
    pub(super) fn new(
        name: String,
        id: Id,
        after: Vec<Edge>,
        role: Role,
        work: Arc<dyn Work<K>>,
    ) -> Self {
        Self {
            name,
            id,
            after,
            role,
            work,
            value_is_used: false,
            faults: Vec::new(),
            only_if: Vec::new(),
            active_if: Vec::new(),
            if_installed: false,
            recheck: None,
            ready_checks: Vec::new(),
            ready_check_was_replaced: false,
            ready_within: None,
            poll_every: None,
            deleted_when: None,
            delete_in_order: false,
            retain: false,
            replaces: false,
            window: None,
            runs_once: false,
            keyed_by: None,
            kind: None,
            bundle: None,
            source_suffix: String::new(),
            source: None,
            namespaces: Namespaces::OfPrimary,
            cluster: None,
            owner_annotation: None,
            adopt: false,
        }
    }

    /// Returns the name under which the controller knows this node's source.
    pub(super) fn source_name(&self) -> String {
        format!("node {}{}", self.name, self.source_suffix)
    }

    /// Returns `true` if the node's dependents are to be deleted with the primary, and the garbage
    /// collector cannot reach them. The workflow must then delete them itself.
    fn is_beyond_garbage_collector(&self) -> bool {
        !self.retain && (self.role == Role::External || self.owner_annotation.is_some())
    }

    /// Returns `true` if the node's objects need the witness, which is the state object that shows
    /// whether the primary was deleted with the orphan policy.
    pub(super) fn needs_witness(&self) -> bool {
        self.role == Role::Write && self.is_beyond_garbage_collector()
    }

    /// Returns `true` if the workflow keeps state objects for this node.
    pub(super) fn needs_state(&self) -> bool {
        self.role == Role::External
            || self.runs_once
            || self.bundle.is_some()
            || self.needs_witness()
    }

    /// Returns `true` if the node's watch runs only while the node is active for some primary. A node
    /// that runs once is always watched, because it must find its Jobs to remove their finalizers.
    pub(super) fn is_watched_on_demand(&self) -> bool {
        !self.active_if.is_empty() && !self.runs_once
    }

    /// Runs the node's readiness checks on its value, and returns the result of the first check
    /// that does not hold. A node with no checks is ready.
    pub(super) fn readiness(&self, primary: &K, value: &Value) -> Readiness {
        self.ready_checks
            .iter()
            .map(|check| check(primary, value))
            .find(|readiness| *readiness != Readiness::Ready)
            .unwrap_or(Readiness::Ready)
    }
}

impl<K: 'static> NodeSpec<K> {
    /// Derives the settings that depend on several options, once the user has set all of them.
    pub(super) fn resolve(&mut self, primary: &Kind) {
        if let Some(sample) = &self.bundle {
            if sample.is_empty() {
                let fault = "its RBAC permissions are not known; add `.sample(..)`";
                self.faults.push(fault.into());
            }
            // A bundle may render objects that the garbage collector cannot reach, and deletes its
            // objects in an order of its own.
            self.delete_in_order |= !self.retain;
        } else if self.role == Role::Write {
            self.resolve_owner_and_source(primary);
        }
        if let Some(source) = self.source.take() {
            self.source = Some(match self.recheck.clone() {
                Some(schedule) => source.recheck(move |missing| schedule(missing)),
                None if self.if_installed => source.optional(),
                None => source,
            });
        }
        if self.replaces && (self.retain || !self.work.applies()) {
            let fault = "`replace_if_immutable` is only for a node that applies, and may delete";
            self.faults.push(fault.into());
        }
        self.delete_in_order |= self.is_beyond_garbage_collector();
    }

    /// Keeps changes to the status of the node's objects from triggering a reconcile, if nothing in
    /// the workflow reads that status. The node must have been resolved.
    pub(super) fn ignore_unread_status(&mut self) {
        let is_read = self.value_is_used || self.deleted_when.is_some() || !self.work.applies();
        if !is_read && let Some(source) = self.source.take() {
            self.source = Some(source.filter(Filter::all_but_status()));
        }
    }

    /// Decides how the objects of a node that writes name their primary, and builds the source that
    /// watches those objects.
    fn resolve_owner_and_source(&mut self, primary: &Kind) {
        let Some(mut kind) = self.kind.take() else {
            let fault = "its objects are untyped; add `.of_kind(..)`";
            self.faults.push(fault.into());
            return;
        };
        if let Some(cluster) = &self.cluster {
            kind = kind.in_cluster(cluster);
        }

        // An ownerReference cannot point to another cluster, or to a namespaced owner from outside
        // its namespace.
        let may_leave_namespace = primary.is_namespaced()
            && (self.namespaces != Namespaces::OfPrimary || !kind.is_namespaced());
        // An ownerReference would also make the garbage collector delete a retained object.
        let needs_annotation = may_leave_namespace || kind.cluster().is_some() || self.retain;
        if needs_annotation && self.owner_annotation.is_none() {
            self.owner_annotation = Some(DEFAULT_OWNER_ANNOTATION.into());
        }

        let mut source = Source::untyped(kind.clone()).managed();
        if let Some(key) = &self.owner_annotation {
            source = source.by_annotation(key);
        }
        self.source = Some(match &self.namespaces {
            Namespaces::OfPrimary => source,
            Namespaces::Named(names) => source.in_namespaces(names),
            Namespaces::All => source.in_all_namespaces(),
        });
        self.kind = Some(kind);
    }

    /// Returns the RBAC permission that the node needs for its kind, if it has one.
    pub(super) fn permission(&self) -> Option<Right> {
        let verbs = match self.role {
            Role::Write if self.retain => RETAIN_VERBS,
            Role::Write => WRITE_VERBS,
            _ => READ_VERBS,
        };
        Some(Right::over(self.source.as_ref()?, verbs))
    }

    /// Adds the node's errors, warnings, watch and RBAC permissions to the layer's declaration.
    pub(super) fn declare(&self, mut declaration: Declaration) -> Declaration {
        for fault in &self.faults {
            declaration = declaration.require(false, format!("node {:?}: {fault}", self.name));
        }
        let warning = format!(
            "node {:?}: `.ready_when` replaces the node's earlier readiness check; \
             use `.and_ready_when` to require both",
            self.name
        );
        declaration = declaration.warn_unless(!self.ready_check_was_replaced, warning);

        declaration = self.work.declare(self, declaration);

        let (Some(source), Some(permission)) = (&self.source, self.permission()) else {
            return declaration;
        };
        if !self.is_watched_on_demand() {
            declaration
                .uses(permission)
                .watches(self.source_name(), source.clone())
        } else {
            // The node's kind need not exist until the node is active for some primary, so the
            // watch is started by that primary's reconcile rather than at start-up.
            declaration.uses(permission.optional())
        }
    }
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

impl<K> fmt::Debug for NodeSpec<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
