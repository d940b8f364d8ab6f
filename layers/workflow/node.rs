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
pub struct Id {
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
}

/// The nodes that a new node comes after: `()` for none, a [`Node`], or a tuple or `Vec` of those.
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

    /// Returns the ids of all the nodes that `self` refers to.
    fn nodes(&self) -> Vec<Id>;

    /// Picks the values of the nodes that `self` refers to. Returns `None` if any of those nodes
    /// has not produced a value.
    fn values(&self, values: &Values) -> Option<Self::Values>;
}

impl<V: Send + Sync + 'static> Edges for Node<V> {
    type Values = Arc<V>;

    fn nodes(&self) -> Vec<Id> {
        vec![self.id]
    }

    fn values(&self, values: &Values) -> Option<Arc<V>> {
        let value = values.get(self.id.index)?.get()?;
        value.clone().downcast().ok()
    }
}

impl<A: Edges> Edges for Vec<A> {
    type Values = Vec<A::Values>;

    fn nodes(&self) -> Vec<Id> {
        self.iter().flat_map(A::nodes).collect()
    }

    fn values(&self, values: &Values) -> Option<Self::Values> {
        self.iter().map(|after| after.values(values)).collect()
    }
}

impl Edges for () {
    type Values = ();

    fn nodes(&self) -> Vec<Id> {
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

            fn nodes(&self) -> Vec<Id> {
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
