//! The builder that sets the options of one workflow node.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use lapstrake::{Cluster, Kind};

use super::{
    Node, Readiness,
    node::Value,
    spec::{Namespaces, NodeSpec, Role},
};

/// Sets the options of a workflow node whose value has the type `V`.
///
/// The node is already part of its workflow, so the builder can simply be dropped. Call
/// [`node`](Self::node) if other nodes or the handler need to refer to the node.
///
/// If an option does not apply to this kind of node, `Controller::build` fails with
/// [`ErrorKind::Config`](lapstrake::ErrorKind::Config).
pub struct NodeBuilder<'a, K, V> {
    pub(super) spec: &'a mut NodeSpec<K>,
    value: PhantomData<fn() -> V>,
}

impl<'a, K, V> NodeBuilder<'a, K, V> {
    pub(super) fn new(spec: &'a mut NodeSpec<K>) -> Self {
        Self {
            spec,
            value: PhantomData,
        }
    }

    /// Sets an option by calling `set`, if the node has one of `roles`. Otherwise it records a
    /// configuration error that names `option`.
    pub(super) fn only_for(
        self,
        roles: &[Role],
        option: &str,
        set: impl FnOnce(&mut NodeSpec<K>),
    ) -> Self {
        if roles.contains(&self.spec.role) {
            set(self.spec);
        } else {
            let fault = format!("`{option}` is not for {}", self.spec.role);
            self.spec.faults.push(fault);
        }
        self
    }
}

/// Options that say when a node runs, when it is ready and when its dependents are deleted.
impl<K, V: Send + Sync + 'static> NodeBuilder<'_, K, V> {
    /// Returns the node's handle. Later nodes use the handle to come after this node, and the
    /// handler uses it to read this node's value from the report.
    #[must_use]
    pub fn node(self) -> Node<V> {
        self.spec.value_is_used = true;
        Node::new(self.spec.id)
    }

    /// Makes later nodes wait until `check` says that this node is ready.
    ///
    /// `check` returns a `bool` or a [`Readiness`]. The module [`ready`](super::ready) has standard
    /// checks.
    ///
    /// `check` sees the node's object in its currently cached state, and each change to the object
    /// triggers a reconcile. A step or an external resource that is not ready is checked again
    /// every 5 s.
    ///
    /// This method **replaces** any readiness checks that the node already has. That is usually a
    /// mistake, so the controller logs a warning, and a [strict](lapstrake::Controller::strict)
    /// controller refuses to build. Use [`and_ready_when`](Self::and_ready_when) to add a check.
    pub fn ready_when<R: Into<Readiness>>(
        self,
        check: impl Fn(&K, &V) -> R + Send + Sync + 'static,
    ) -> Self {
        if !self.spec.ready_checks.is_empty() {
            self.spec.ready_checks.clear();
            self.spec.ready_check_was_replaced = true;
        }
        self.and_ready_when(check)
    }

    /// Adds a readiness check to those that the node already has, if any. The node is ready only
    /// when every check holds.
    ///
    /// The checks run in the order in which they were added. The first that does not hold decides
    /// whether the node waits or fails, and gives the reason. The checks after it do not run.
    /// [`ready_when`](Self::ready_when) describes what a check sees and returns.
    ///
    /// ```
    /// use lapstrake::{layers::workflow::ready::rolled_out, prelude::*};
    /// # use lapstrake::k8s_openapi::api::{apps::v1::Deployment, core::v1::Service as App};
    /// # fn frontend(_: &App, _: ()) -> Deployment { Deployment::default() }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// flow.apply("web", (), frontend)
    ///     .ready_when(rolled_out)
    ///     .and_ready_when(|_, web| web.annotations().contains_key("example.com/approved"));
    /// ```
    pub fn and_ready_when<R: Into<Readiness>>(
        self,
        check: impl Fn(&K, &V) -> R + Send + Sync + 'static,
    ) -> Self {
        self.spec.value_is_used = true;
        let untyped_check = move |primary: &K, value: &Value| match value.downcast_ref() {
            Some(value) => check(primary, value).into(),
            None => Readiness::from(false),
        };
        self.spec.ready_checks.push(Arc::new(untyped_check));
        self
    }

    /// Fails the node once it has been waiting to become ready for longer than `limit`.
    ///
    /// The clock starts again when the primary's generation changes, and when the operator
    /// restarts. A node that becomes ready after the limit stops failing.
    #[doc(alias = "timeout")]
    pub fn ready_within(self, limit: Duration) -> Self {
        self.spec.ready_within = Some(limit);
        self
    }

    /// Runs the node only while `holds` returns true for the primary.
    ///
    /// While `holds` returns false, the workflow **deletes** the dependents of this node and of
    /// every active node after it. A node's dependents are deleted only once those of the nodes
    /// after it are gone. If you call this method several times, every condition must hold.
    ///
    /// A later node is spared if it comes after this one through [`Node::optional`], or if it has
    /// [`retain`](Self::retain).
    pub fn only_if(self, holds: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.spec.only_if.push(Arc::new(holds));
        self
    }

    /// Makes the node inactive while `holds` returns false for the primary.
    ///
    /// The workflow leaves an inactive node's own dependents as they are, but **deletes** those of
    /// every active node after it. If you call this method several times, every condition must
    /// hold. A later node is spared if it comes after this one through [`Node::optional`], or if it
    /// has [`retain`](Self::retain). For work that is needed only once, use
    /// [`run_once`](super::WorkflowLayer::run_once) and not a condition.
    ///
    /// The node's kind is watched only while the node is active for some primary, so the API server
    /// need not serve the kind at other times.
    pub fn active_if(self, holds: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.spec.active_if.push(Arc::new(holds));
        self
    }

    /// Makes the node [inactive](Self::active_if) while the API server does not serve its kind.
    ///
    /// Uninstalling the kind's CRD therefore **deletes** the dependents of every active node after
    /// this one. Every primary is reconciled when the kind appears or disappears, as
    /// [`Source::optional`](lapstrake::Source::optional) describes.
    ///
    /// A bundle stays active, and leaves out only its objects of those kinds in its sample that are
    /// not served.
    pub fn if_installed(self) -> Self {
        self.only_for(&[Role::Write, Role::Read], "if_installed", |spec| {
            spec.if_installed = true;
        })
    }

    /// Sets [`if_installed`](Self::if_installed), and also says how often to look for the node's
    /// kind while it is missing. [`Source::recheck`](lapstrake::Source::recheck) describes
    /// `schedule`.
    pub fn recheck(self, schedule: impl Fn(Duration) -> Duration + Send + Sync + 'static) -> Self {
        self.spec.recheck = Some(Arc::new(schedule));
        self.if_installed()
    }

    /// Reconciles the primary at least once in each `period`, while this node runs or its
    /// dependents are being deleted. `Controller::build` refuses a period of zero.
    pub fn poll_every(self, period: Duration) -> Self {
        if period.is_zero() {
            let fault = "`poll_every` is 0, so passes would never pause";
            self.spec.faults.push(fault.into());
        }
        self.spec.poll_every = Some(period);
        self
    }

    /// Makes the node never delete its dependents, whether it is switched off, stops asking for them,
    /// or its primary is deleted. Use it for volume claims, passwords and databases.
    ///
    /// The node's objects name their primary in annotations and have no ownerReference, so the
    /// garbage collector leaves them alone too. A new primary with the same name takes them over.
    /// The node's RBAC permissions do not include `delete`.
    ///
    /// An external resource is left in place, and its id is given in an Event when the primary is
    /// deleted.
    pub fn retain(self) -> Self {
        self.only_for(&[Role::Write, Role::External], "retain", |spec| {
            spec.retain = true
        })
    }

    /// Makes a [`run_once`](super::WorkflowLayer::run_once) or
    /// [`step_once`](super::WorkflowLayer::step_once) node run once for each value that `key`
    /// returns, such as a schema version.
    ///
    /// Returning to an earlier key does not run the work again. The last 500 keys are remembered,
    /// and a key that is longer than 256 bytes fails the node.
    pub fn keyed_by<T: fmt::Display>(self, key: impl Fn(&K) -> T + Send + Sync + 'static) -> Self {
        if self.spec.runs_once {
            self.spec.keyed_by = Some(Arc::new(move |primary| key(primary).to_string()));
        } else {
            let fault = "`keyed_by` is only for `run_once` and `step_once`";
            self.spec.faults.push(fault.into());
        }
        self
    }

    /// Makes the workflow delete this node's dependents itself when the primary is deleted.
    ///
    /// The dependents of the nodes after this one are deleted first, then this node's, and only
    /// then those of the nodes before it. Each node's dependents must be gone before the next
    /// node's are deleted. The stack needs a `FinalizerLayer` above the workflow. Nothing is
    /// deleted if the primary was deleted with the `orphan` propagation policy.
    ///
    /// Without this option, the Kubernetes garbage collector deletes the dependents in no
    /// particular order. External resources, and objects that name their primary in annotations,
    /// are out of the garbage collector's reach, so they are always deleted in order.
    pub fn delete_in_order(self) -> Self {
        self.spec.delete_in_order = true;
        self
    }

    /// Lets `check` decide when this node counts as deleted. By default, a node counts as deleted
    /// once none of its dependents exist.
    ///
    /// `check` is called after the workflow has asked for the deletion of the node's dependents. It
    /// receives those that still exist, or `None` if all are gone. This option implies
    /// [`delete_in_order`](Self::delete_in_order).
    pub fn deleted_when<R: Into<Readiness>>(
        self,
        check: impl Fn(&K, Option<&V>) -> R + Send + Sync + 'static,
    ) -> Self {
        self.spec.deleted_when = Some(Arc::new(move |primary, remaining| {
            let remaining = remaining.and_then(|value| value.downcast_ref());
            check(primary, remaining).into()
        }));
        self.delete_in_order()
    }
}

/// Options that say where an `apply`, `create_once` or `bundle` node writes. A node that reads takes
/// these settings from its `Source`.
impl<K, V> NodeBuilder<'_, K, V> {
    /// Sets the kind of the node's objects. A node that returns `DynamicObject`s needs this option.
    ///
    /// For a bundle, each call adds one kind to the [`sample`](Self::sample), with its exact plural
    /// and scope.
    pub fn of_kind(self, kind: &Kind) -> Self {
        self.only_for(&[Role::Write], "of_kind", |spec| match &mut spec.bundle {
            Some(sample) => sample.add_kind(kind),
            None => spec.kind = Some(kind.clone()),
        })
    }

    /// Lets the node take over an existing object that has the desired name.
    ///
    /// The node first checks that the object has no controller, and that the primary still exists
    /// on the API server and is not terminating. From then on the object is treated like one that
    /// the node created, so it is deleted once it is no longer wanted. Without this option, such an
    /// object fails the node with [`ErrorKind::Ownership`](lapstrake::ErrorKind::Ownership).
    pub fn adopt(self) -> Self {
        self.only_for(&[Role::Write], "adopt", |spec| spec.adopt = true)
    }

    /// Lets the node write objects in these namespaces and no others, and watches its kind there.
    pub fn in_namespaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        self.only_for(&[Role::Write], "in_namespaces", |spec| {
            spec.namespaces = Namespaces::Named(names);
        })
    }

    /// Lets the node write objects in any namespace, and watches its kind in all namespaces.
    pub fn in_all_namespaces(self) -> Self {
        self.only_for(&[Role::Write], "in_all_namespaces", |spec| {
            spec.namespaces = Namespaces::All;
        })
    }

    /// Makes the node write and watch its objects in another cluster than the primary's.
    pub fn in_cluster(self, cluster: &Cluster) -> Self {
        self.only_for(&[Role::Write], "in_cluster", |spec| {
            spec.cluster = Some(cluster.clone());
        })
    }

    /// Makes the node's objects name their primary in the annotation `key` instead of in an
    /// ownerReference. [`WriteCall::owned_by_annotation`] describes the annotations.
    ///
    /// An ownerReference cannot point to another cluster, or to a namespaced primary from outside
    /// its namespace. A node whose objects can be in such places uses annotations even without this
    /// option, with the key `lapstrake.dev/owner`.
    ///
    /// [`WriteCall::owned_by_annotation`]: lapstrake::write::WriteCall::owned_by_annotation
    pub fn owned_by_annotation(self, key: impl Into<String>) -> Self {
        self.only_for(&[Role::Write], "owned_by_annotation", |spec| {
            spec.owner_annotation = Some(key.into());
        })
    }
}

impl<K, V> fmt::Debug for NodeBuilder<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NodeBuilder").field(&self.spec).finish()
    }
}
