//! The option that lets a node replace an object whose immutable fields have changed.

use lapstrake::{AnyObject, Object, Result, Snapshot};

use super::{
    NodeBuilder,
    marks::MarkedObject,
    spec::Role,
    work::Job,
    write::{WriteMethod, write_all},
};

impl<K, V> NodeBuilder<'_, K, V> {
    /// Lets an `apply` node **delete** an object and create it again when a change to an immutable
    /// field is refused. [`WriteCall::replace_if_immutable`] says what is checked first.
    ///
    /// The node waits while the old object is terminating. A node whose function is a
    /// [`compute`](super::compute) replaces an object only if the function returns the same object
    /// without the live one, because that is all that it would have after a crash.
    ///
    /// ```
    /// use lapstrake::prelude::*;
    /// # use lapstrake::k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Service as App};
    /// # fn database(_: &App, _: ()) -> StatefulSet { StatefulSet::default() }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// flow.apply("db", (), database).replace_if_immutable();
    /// ```
    ///
    /// [`WriteCall::replace_if_immutable`]: lapstrake::write::WriteCall::replace_if_immutable
    #[doc(alias = "force", alias = "recreate")]
    pub fn replace_if_immutable(self) -> Self {
        self.only_for(&[Role::Write], "replace_if_immutable", |spec| {
            spec.replaces = true;
        })
    }
}

/// Writes the objects that a node has `computed` from its live objects, after an immutable field of
/// one of them was refused. Returns `None`, and writes nothing, unless the node's function has
/// returned the same objects `afresh`, with no live objects to look at.
///
/// Otherwise the new object holds something of the old, such as a password, which would be lost if
/// the operator stopped between the delete and the create.
pub(super) async fn write_if_independent<K: Object, T: AnyObject>(
    job: Job<'_, K>,
    computed: Vec<T>,
    afresh: Vec<T>,
) -> Result<Option<Vec<Snapshot>>> {
    let computed = job.validate_and_mark(computed)?;
    let afresh = job.validate_and_mark(afresh)?;
    let as_json = |objects: &[MarkedObject<T>]| {
        let objects: Vec<&T> = objects.iter().map(|marked| &*marked.object).collect();
        serde_json::to_value(objects)
    };
    if as_json(&computed)? != as_json(&afresh)? {
        return Ok(None);
    }
    Ok(Some(write_all(job, WriteMethod::Apply, afresh).await?))
}
