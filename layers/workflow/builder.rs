use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use lapstrake::{Cluster, Kind};

use super::{
    Node, Readiness,
    graph::{Reach, Role, Spec},
};

/// The options of a node that has just been added, whose value is a `V`. Drop it, or end it with [`node`](Self::node).
///
/// An option that does not fit the kind of node is refused when the controller is built.
pub struct NodeBuilder<'a, K, V> {
    pub(super) spec: &'a mut Spec<K>,
    value: PhantomData<fn() -> V>,
}

impl<'a, K, V> NodeBuilder<'a, K, V> {
    pub(super) fn new(spec: &'a mut Spec<K>) -> Self {
        Self {
            spec,
            value: PhantomData,
        }
    }

    /// Notes a fault unless the node has one of `roles`.
    fn only_for(self, roles: &[Role], option: &str, set: impl FnOnce(&mut Spec<K>)) -> Self {
        if roles.contains(&self.spec.role) {
            set(self.spec);
        } else {
            self.spec
                .faults
                .push(format!("`{option}` is not for {}", self.spec.role));
        }
        self
    }
}

/// Conditions.
impl<K, V: Send + Sync + 'static> NodeBuilder<'_, K, V> {
    /// Gives the handle by which later nodes come after this one, and the handler reads its value.
    #[must_use]
    pub fn node(self) -> Node<V> {
        self.spec.is_read = true;
        Node::new(self.spec.id)
    }

    /// Holds later nodes back until `check` says so, with a `bool` or a [`Readiness`]. There are stock checks in
    /// [`ready`](super::ready).
    ///
    /// It sees the object as the cache has it now, and each change to that brings a pass. A step or an external
    /// resource that waits is asked again every 5 s.
    pub fn ready_when<R: Into<Readiness>>(
        self,
        check: impl Fn(&K, &V) -> R + Send + Sync + 'static,
    ) -> Self {
        self.spec.is_read = true;
        self.spec.ready_when = Some(Arc::new(move |primary, value| {
            value
                .downcast_ref()
                .map_or_else(|| false.into(), |value| check(primary, value).into())
        }));
        self
    }

    /// Fails the node when it has waited this long. The clock starts again with each generation of the primary, and
    /// when the operator restarts. A node that becomes ready later is ready.
    pub fn ready_within(self, limit: Duration) -> Self {
        self.spec.ready_within = Some(limit);
        self
    }

    /// While `holds` is false, what this node and those after it have made is deleted, leaves first.
    pub fn only_if(self, holds: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.spec.only_if.push(Arc::new(holds));
        self
    }

    /// While `holds` is false, the node's own object is left as it is, and what those after it have made is deleted.
    ///
    /// Its kind is watched only while some primary has the node active, so the server need not have it.
    pub fn active_if(self, holds: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.spec.active_if.push(Arc::new(holds));
        self
    }

    /// Makes the node inactive while the server lacks its kind. Each primary gets a pass when that comes or goes: see
    /// [`Source::optional`](lapstrake::Source::optional).
    pub fn if_installed(self) -> Self {
        self.only_for(&[Role::Write, Role::Read], "if_installed", |spec| {
            spec.optional = true
        })
    }

    /// As [`if_installed`](Self::if_installed), on the schedule of [`Source::recheck`](lapstrake::Source::recheck).
    pub fn recheck(self, schedule: impl Fn(Duration) -> Duration + Send + Sync + 'static) -> Self {
        self.spec.recheck = Some(Arc::new(schedule));
        self.if_installed()
    }

    /// Brings a pass this often while the node is wanted, or is being deleted.
    pub fn poll_every(self, period: Duration) -> Self {
        self.spec.faults.extend(
            period
                .is_zero()
                .then(|| "`poll_every` is 0, so passes would never pause".into()),
        );
        self.spec.poll = Some(period);
        self
    }

    /// When the primary is deleted, deletes what the nodes after this one have made, then this one's, and only then
    /// what those before it have. Each must be gone before the next goes. It takes a `FinalizerLayer` above.
    ///
    /// Otherwise all is left to the garbage collector. What that cannot reach is always deleted in order.
    pub fn delete_in_order(self) -> Self {
        self.spec.in_order = true;
        self
    }

    /// Says when the node counts as deleted, once that has been asked for, in place of "when nothing is left". `check`
    /// gets what is left. It implies [`delete_in_order`](Self::delete_in_order).
    pub fn deleted_when<R: Into<Readiness>>(
        self,
        check: impl Fn(&K, Option<&V>) -> R + Send + Sync + 'static,
    ) -> Self {
        self.spec.deleted_when = Some(Arc::new(move |primary, left| {
            check(primary, left.and_then(|left| left.downcast_ref())).into()
        }));
        self.delete_in_order()
    }
}

/// Where an `apply` or `create_once` node writes. A node that reads says this through its source.
impl<K, V> NodeBuilder<'_, K, V> {
    /// Says which kind its `DynamicObject`s are.
    pub fn of_kind(self, kind: &Kind) -> Self {
        self.only_for(&[Role::Write], "of_kind", |spec| {
            spec.kind = Some(kind.clone())
        })
    }

    /// Takes over an object of the desired name that has no controller.
    pub fn adopt(self) -> Self {
        self.only_for(&[Role::Write], "adopt", |spec| spec.adopt = true)
    }

    /// Watches these namespaces, and lets its objects be in them.
    pub fn in_namespaces(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        self.only_for(&[Role::Write], "in_namespaces", |spec| {
            spec.reach = Reach::Named(names)
        })
    }

    /// Watches every namespace, and lets its objects be in any.
    pub fn in_all_namespaces(self) -> Self {
        self.only_for(&[Role::Write], "in_all_namespaces", |spec| {
            spec.reach = Reach::All
        })
    }

    /// Watches and writes in another cluster.
    pub fn in_cluster(self, cluster: &Cluster) -> Self {
        self.only_for(&[Role::Write], "in_cluster", |spec| {
            spec.cluster = Some(cluster.clone())
        })
    }

    /// Names the primary in the annotation `key`, and not by an owner reference: see
    /// [`owned_by_annotation`](lapstrake::write::WriteCall::owned_by_annotation).
    ///
    /// Where a reference cannot reach, this is done anyway, with the key `lapstrake.dev/owner`: in another cluster, and
    /// outside a namespaced primary's namespace.
    pub fn owned_by_annotation(self, key: impl Into<String>) -> Self {
        self.only_for(&[Role::Write], "owned_by_annotation", |spec| {
            spec.annotation = Some(key.into())
        })
    }
}

impl<K, V> fmt::Debug for NodeBuilder<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NodeBuilder").field(&self.spec).finish()
    }
}
