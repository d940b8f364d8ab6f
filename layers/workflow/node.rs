//! The handles that refer to workflow nodes, and pass typed values from one node to the next.

use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

/// A node's value with its type erased. The node's [`Node`] handle knows the type.
pub(super) type Value = Arc<dyn Any + Send + Sync>;

/// The values that the nodes have produced so far in one run, each at its node's index.
pub(super) type Values = [OnceLock<Value>];

/// A handle on a workflow node whose value has the type `V`.
///
/// Give the handle to later nodes as their `after` argument, or to
/// [`Report::get`](super::Report::get) to read the node's value.
pub struct Node<V> {
    pub(super) id: Id,
    value: PhantomData<fn() -> V>,
}

/// The identity of a workflow node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Id {
    /// The node's position among the nodes of its workflow.
    pub(super) index: usize,
    /// A number that is unique in the process. It tells the node from a node that has the same
    /// index in another workflow.
    serial: u64,
}

impl Id {
    pub(super) fn new(index: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            index,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
        }
    }
}

impl<V> Node<V> {
    pub(super) fn new(id: Id) -> Self {
        Self {
            id,
            value: PhantomData,
        }
    }

    /// Lets a later node come after this one without needing it to exist.
    ///
    /// While this node is wanted, the later node waits until it is ready, and receives `Some` of its
    /// value. While this node is switched off by `only_if`, `active_if` or `if_installed`, the later
    /// node runs and receives `None`. Without `optional`, its dependents would be **deleted** then.
    ///
    /// ```
    /// use lapstrake::prelude::*;
    /// # use lapstrake::k8s_openapi::api::{
    /// #     apps::v1::StatefulSet, core::v1::Service as App, policy::v1::PodDisruptionBudget,
    /// # };
    /// # fn budget(_: &App, _: ()) -> PodDisruptionBudget { Default::default() }
    /// # fn is_replicated(_: &App) -> bool { true }
    ///
    /// fn database(app: &App, budget: Option<Arc<PodDisruptionBudget>>) -> StatefulSet {
    ///     StatefulSet::default()
    /// }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// let budget = flow.apply("budget", (), budget).only_if(is_replicated).node();
    /// flow.apply("db", budget.optional(), database);
    /// ```
    pub fn optional(self) -> Optional<V> {
        Optional { node: self }
    }
}

/// A node that a later node comes after without needing it to exist. [`Node::optional`] returns this.
pub struct Optional<V> {
    node: Node<V>,
}

/// One entry in the list of nodes that a node comes after.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub(super) parent: Id,
    /// Whether the node also runs while the parent is switched off.
    pub(super) is_optional: bool,
}

/// The nodes that a new node comes after: `()` for none, a [`Node`], an [`Optional`] node, or a tuple
/// or `Vec` of those.
///
/// The new node receives the values of these nodes in the same shape, each in an `Arc`. For
/// example, a node that comes after `(Node<A>, Node<B>)` receives `(Arc<A>, Arc<B>)`.
#[diagnostic::on_unimplemented(
    message = "a node cannot come after `{Self}`",
    note = "give `()`, a `Node`, or a tuple or a `Vec` of nodes; \
            `.node()` ends a builder and gives its `Node`"
)]
pub trait After: Edges<Values = <Self as After>::Given> + Send + Sync + 'static {
    /// The values of the earlier nodes, in the form in which the new node's function receives them.
    type Given;
}

#[diagnostic::do_not_recommend]
impl<A: Edges + Send + Sync + 'static> After for A {
    type Given = A::Values;
}

/// The methods behind [`After`]. This trait is not exported, so users cannot implement `After`.
pub trait Edges {
    type Values;

    /// Returns an edge from each of the nodes that `self` refers to.
    fn nodes(&self) -> Vec<Edge>;

    /// Picks the values of the nodes that `self` refers to. Returns `None` if any of those nodes
    /// has not produced a value.
    fn values(&self, values: &Values) -> Option<Self::Values>;
}

impl<V: Send + Sync + 'static> Edges for Node<V> {
    type Values = Arc<V>;

    fn nodes(&self) -> Vec<Edge> {
        vec![Edge {
            parent: self.id,
            is_optional: false,
        }]
    }

    fn values(&self, values: &Values) -> Option<Arc<V>> {
        let value = values.get(self.id.index)?.get()?;
        value.clone().downcast().ok()
    }
}

impl<V: Send + Sync + 'static> Edges for Optional<V> {
    type Values = Option<Arc<V>>;

    fn nodes(&self) -> Vec<Edge> {
        vec![Edge {
            parent: self.node.id,
            is_optional: true,
        }]
    }

    fn values(&self, values: &Values) -> Option<Self::Values> {
        Some(self.node.values(values))
    }
}

impl<A: Edges> Edges for Vec<A> {
    type Values = Vec<A::Values>;

    fn nodes(&self) -> Vec<Edge> {
        self.iter().flat_map(A::nodes).collect()
    }

    fn values(&self, values: &Values) -> Option<Self::Values> {
        self.iter().map(|after| after.values(values)).collect()
    }
}

impl Edges for () {
    type Values = ();

    fn nodes(&self) -> Vec<Edge> {
        Vec::new()
    }

    fn values(&self, _: &Values) -> Option<()> {
        Some(())
    }
}

/// Implements [`Edges`] for a tuple, given the type parameter and the position of each element.
macro_rules! impl_edges_for_tuple {
    ($($name:ident $position:tt),+) => {
        impl<$($name: Edges),+> Edges for ($($name,)+) {
            type Values = ($($name::Values,)+);

            fn nodes(&self) -> Vec<Edge> {
                [$(self.$position.nodes()),+].concat()
            }

            fn values(&self, values: &Values) -> Option<Self::Values> {
                Some(($(self.$position.values(values)?,)+))
            }
        }
    };
}

impl_edges_for_tuple!(A 0, B 1);
impl_edges_for_tuple!(A 0, B 1, C 2);
impl_edges_for_tuple!(A 0, B 1, C 2, D 3);
impl_edges_for_tuple!(A 0, B 1, C 2, D 3, E 4);
impl_edges_for_tuple!(A 0, B 1, C 2, D 3, E 4, F 5);

impl<V> Clone for Node<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Node<V> {}

impl<V> fmt::Debug for Node<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.id.index).finish()
    }
}

impl<V> Clone for Optional<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Optional<V> {}

impl<V> fmt::Debug for Optional<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Optional").field(&self.node).finish()
    }
}
