//! The builder that a write method of `Context` returns, and what happens when it is awaited.

use std::{any::Any, fmt, marker::PhantomData, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kube::api::PropagationPolicy;
use tracing::Instrument;

use super::{
    Body, Takeover, Write, Written,
    draft::{Draft, StatedKind},
    observe::observe,
    replace::apply_or_replace,
    span,
};
use crate::{
    error::Error,
    object::{AnyObject, Cluster, Kind, Snapshot},
    pass::Context,
};

/// A write that has not been sent yet. Give it options, and then await it.
///
/// ```
/// # use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, prelude::*};
/// # async fn example(settings: ConfigMap, cx: Context) -> Result<()> {
/// let written = cx.apply_owned(settings).adopt().no_force().await?;
/// println!("{:?}: {:?}", written.outcome(), written.object()?.data);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Awaiting the call fails with an [`Error`] whose [`ErrorKind`](crate::ErrorKind) is usually one
/// of these:
///
/// - `Usage`, if the call cannot work as it was made, for example because the object has no name.
/// - `Gone`, if the object does not exist, or has been deleted and re-created with another uid.
/// - `AlreadyExists`, if a create finds its name taken.
/// - `Conflict`, if the caller's resourceVersion is stale, if an unforced apply meets a field of
///   another field manager, or if the object changes under each of 16 tries.
/// - `Ownership`, if the write sets an owner and the object is not the primary's.
/// - `PassEnded` or `NotLeader`, if this reconcile may no longer write.
/// - `Unreachable`, if no response came. The write may have been stored all the same.
/// - `Forbidden`, `TooLarge`, `NoStatus`, `UnknownKind` or `Api`, if the API server refused it.
#[must_use = "a write does nothing until it is awaited"]
pub struct WriteCall<K> {
    draft: Box<Draft>,
    object: PhantomData<fn() -> K>,
}

impl<K: AnyObject> WriteCall<K> {
    /// Starts a write of `body` to `object`. An error in `body` is reported when the call is awaited.
    pub(crate) fn new(cx: &Context, object: &K, body: serde_json::Result<Body>) -> Self {
        Self {
            draft: Box::new(Draft::new(cx, object, body)),
            object: PhantomData,
        }
    }
}

impl<K> WriteCall<K> {
    /// Writes only the object's status, through the `status` subresource.
    pub fn status(mut self) -> Self {
        self.draft.is_status = true;
        self
    }

    /// Sets a controller reference to the primary, so that the garbage collector deletes the object
    /// when the primary is deleted. An object without a name gets the name of the primary.
    ///
    /// If the object exists, its controller must be the primary, or a deleted primary of the same
    /// kind and name. Otherwise the write fails with
    /// [`ErrorKind::Ownership`](crate::ErrorKind::Ownership). The same check is made when the
    /// caller puts a controller reference to the primary in the object.
    #[doc(alias = "ownerReferences")]
    pub fn owned(mut self) -> Self {
        self.draft.owned = true;
        self
    }

    /// Marks the object as the primary's with annotations, for an object in another namespace or
    /// cluster, where an owner reference cannot point to the primary.
    ///
    /// The annotation `key` holds the primary's namespace and name, as
    /// [`Source::by_annotation`](crate::Source::by_annotation) reads them. The annotations
    /// `{key}-kind` and `{key}-uid` hold its kind and uid. An existing object is checked as for
    /// [`owned`](Self::owned).
    ///
    /// The garbage collector ignores annotations, so delete the object in a finalizer's cleanup.
    pub fn owned_by_annotation(mut self, key: &str) -> Self {
        self.draft.annotation = Some(key.into());
        self.owned()
    }

    /// Makes the primary the object's controller, also if the object exists and has no controller.
    /// [`owned`](Self::owned) alone refuses such an object.
    pub fn adopt(mut self) -> Self {
        self.draft.adopt = true;
        self.owned()
    }

    /// Makes the primary the object's controller, and lets `judge` decide whether an object that
    /// already exists may be written.
    ///
    /// Use it when you can tell your own object from a stranger's, or from a copy, by something
    /// other than its owner. `judge` sees exactly the state that the write would change, and is
    /// asked again if that state changes, except in the sections of a hot object that others keep
    /// changing, such as its status. It can refuse an object whose controller reference names
    /// this primary, because a copy may have that reference too. It is not asked about an object
    /// with an unrelated controller, which is never written.
    ///
    /// ```
    /// use lapstrake::{k8s_openapi::api::core::v1::Secret, prelude::*, write::Takeover};
    ///
    /// async fn keep(cx: Context, secret: Secret, uid_in_status: String) -> Result<()> {
    ///     let judge = move |live: &lapstrake::Snapshot| {
    ///         if live.uid() == uid_in_status {
    ///             Takeover::Allow
    ///         } else {
    ///             Takeover::Undecided
    ///         }
    ///     };
    ///     cx.apply(secret).take_over_if(judge).await?;
    ///     Ok(())
    /// }
    /// ```
    pub fn take_over_if(
        mut self,
        judge: impl Fn(&Snapshot) -> Takeover + Send + Sync + 'static,
    ) -> Self {
        self.draft.judge = Some(Arc::new(judge));
        self.owned()
    }

    /// Writes as this field manager.
    ///
    /// The default is the controller's field manager. For JSON patches and merge patches, `-patch`
    /// is appended to that default.
    pub fn manager(mut self, manager: impl Into<String>) -> Self {
        self.draft.manager = Some(manager.into());
        self
    }

    /// Makes an apply fail with [`ErrorKind::Conflict`](crate::ErrorKind::Conflict) if it would
    /// take a field from another field manager. By default an apply is forced.
    pub fn no_force(mut self) -> Self {
        self.draft.force = false;
        self
    }

    /// Lets an apply **delete** the object and create it again, if the API server refuses to change
    /// one of its immutable fields. The apply must set the primary as the owner.
    ///
    /// The object is deleted only after a dry-run create has shown that the new object is valid and
    /// admitted, and only by its uid. Whatever others have added to it is lost. If it is still
    /// terminating afterwards, the result holds it in that state, and an apply in a later reconcile
    /// creates the new object. Each replacement leaves an Event with the reason `Replaced`.
    ///
    /// A StatefulSet is deleted with the orphan policy, so its pods keep running and the new
    /// StatefulSet takes them back. The call needs the RBAC permissions `get`, `create` and `delete`.
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::api::apps::v1::StatefulSet, prelude::*};
    /// # async fn example(database: StatefulSet, cx: Context) -> Result<()> {
    /// cx.apply_owned(database).replace_if_immutable().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The apply fails, and nothing is deleted, in these cases:
    ///
    /// - The object is a PersistentVolumeClaim, a PersistentVolume, a Namespace or a CRD.
    /// - The dry-run create fails, also for a full quota or a port that the old object still holds.
    /// - The new object has a uid or a resourceVersion, and so was made from the old one.
    /// - A new StatefulSet would not select the old pods, or leaves out a replica count other than 1.
    /// - The object has been replaced with this very object since the primary's spec last changed.
    #[doc(alias = "recreate")]
    pub fn replace_if_immutable(mut self) -> Self {
        self.draft.replaces = true;
        self
    }

    /// Has the API server validate the write and store nothing. The result says what the write
    /// would have done.
    ///
    /// The write goes through the layers, which may skip it as they would any other. It is not for
    /// the primary itself, and the report of a controller's dry run leaves it out.
    pub fn dry_run(mut self) -> Self {
        self.draft.is_trial = true;
        self
    }

    /// Sets what the garbage collector does with the dependents of an object that this call
    /// deletes. The default is `Background`, and the other verbs ignore the setting.
    pub fn propagation(mut self, policy: PropagationPolicy) -> Self {
        if let Ok(Body::Delete(propagation)) = &mut self.draft.body {
            *propagation = policy;
        }
        self
    }

    /// Names the kind of a `DynamicObject`.
    ///
    /// Without this option, the object's `apiVersion` and `kind` are looked up by discovery, and
    /// the result is cached.
    pub fn of_kind(mut self, kind: &Kind) -> Self {
        self.draft.kind = StatedKind::Known(kind.clone());
        self
    }

    /// Writes the object in another cluster, through that cluster's client.
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        self.draft.cluster = Some(cluster.clone());
        self
    }

    /// Attaches a value to the write, which a layer can look up by its type with
    /// [`Write::option`](super::Write::option).
    pub fn option<T: Any + Clone + Send + Sync>(mut self, value: T) -> Self {
        self.draft.options.insert(value);
        self
    }
}

impl<K: 'static> IntoFuture for WriteCall<K> {
    type Output = Result<Written<K>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        submit(self.draft)
            .map(|result| result.map(Written::typed))
            .boxed()
    }
}

/// Builds the write, and carries it out.
async fn submit(draft: Box<Draft>) -> Result<Written, Error> {
    // A write that a layer skips does no I/O, and thousands of those must not hold the thread.
    tokio::task::coop::consume_budget().await;
    let cx = draft.cx.clone();
    let kind = draft.resolve_kind().await?;
    let replaces = draft.replaces;
    let write = draft.into_write(kind)?;
    if replaces {
        // Few writes may replace, so boxing this future keeps the future of every write small.
        Box::pin(apply_or_replace(&cx, write)).await
    } else {
        send(&cx, write).await
    }
}

/// Sends a write through the layers, and tells the reconcile's observers the result.
pub(super) async fn send(cx: &Context, mut write: Write) -> Result<Written, Error> {
    cx.pass.ensure_running(&write)?;
    observe(cx, &mut write).await?;
    super::slot_label::add_to(&mut write);

    let span = span::open(&write);
    let sending = cx.writer.send(write.clone()).instrument(span.clone());
    let result = sending.await.map_err(|error| Error::unbox(error, &write));
    span::close(&span, &result);

    if !write.parts().is_trial {
        for observer in cx.pass.observers() {
            observer(&write, result.as_ref());
        }
    }
    result
}

impl<K> fmt::Debug for WriteCall<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteCall")
            .field("kind", &self.draft.kind)
            .field("name", &self.draft.name)
            .finish_non_exhaustive()
    }
}
