//! Handles on nodes, and the typed values that flow along the edges.

use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

pub(super) type Value = Arc<dyn Any + Send + Sync>;
/// What each node has given so far in one run.
pub(super) type Values = [OnceLock<Value>];

/// A node whose value is a `V`. Pass it to later nodes, or to [`Report::get`](super::Report::get).
pub struct Node<V> {
    pub(super) id: Id,
    value: PhantomData<fn() -> V>,
}

/// A node's place in its workflow, and a number that no node of another workflow has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    pub(super) index: usize,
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

/// What a node comes after: `()`, a [`Node`], or a tuple or a `Vec` of those. It gets their values in the same shape,
/// each in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "a node cannot come after `{Self}`",
    note = "give `()`, a `Node`, or a tuple or a `Vec` of nodes; `.node()` ends a builder and gives its `Node`"
)]
pub trait After: Edges<Values = <Self as After>::Given> + Send + Sync + 'static {
    /// The values.
    type Given;
}

#[diagnostic::do_not_recommend]
impl<A: Edges + Send + Sync + 'static> After for A {
    type Given = A::Values;
}

/// Keeps the workings of [`After`] private.
pub trait Edges {
    type Values;

    fn nodes(&self) -> Vec<Id>;

    /// `None` unless all have run.
    fn values(&self, values: &Values) -> Option<Self::Values>;
}

impl<V: Send + Sync + 'static> Edges for Node<V> {
    type Values = Arc<V>;

    fn nodes(&self) -> Vec<Id> {
        vec![self.id]
    }

    fn values(&self, values: &Values) -> Option<Arc<V>> {
        values.get(self.id.index)?.get()?.clone().downcast().ok()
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

macro_rules! tuple {
    ($($name:ident $place:tt),+) => {
        impl<$($name: Edges),+> Edges for ($($name,)+) {
            type Values = ($($name::Values,)+);

            fn nodes(&self) -> Vec<Id> {
                [$(self.$place.nodes()),+].concat()
            }

            fn values(&self, values: &Values) -> Option<Self::Values> {
                Some(($(self.$place.values(values)?,)+))
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
tuple!(A 0, B 1, C 2, D 3, E 4);
tuple!(A 0, B 1, C 2, D 3, E 4, F 5);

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
