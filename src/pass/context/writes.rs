//! The methods of `Context` that write objects.

use kube::api::PropagationPolicy;
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::{
    object::{AnyObject, AsObject},
    pass::write::{Body, Edit, WriteCall},
};

/// The methods that write objects. Each returns a [`WriteCall`]: set any options on it, and then
/// await it.
///
/// An object without a namespace is written in the primary's namespace. If the object has a uid, it
/// is written only if the stored object still has that uid. A write to the primary always checks
/// the uid, even if the caller leaves it out.
///
/// # Errors
///
/// Each method lists the errors that are particular to it. Any awaited write can also fail with:
///
/// - [`Usage`](crate::ErrorKind::Usage) if the call cannot work, for example because the object has
///   no name.
/// - [`Gone`](crate::ErrorKind::Gone) if the object must exist but does not, or has another uid.
/// - [`Ownership`](crate::ErrorKind::Ownership) if the write would make the primary the owner of an
///   object that it may not own.
/// - [`PassEnded`](crate::ErrorKind::PassEnded) if the reconcile has ended, or
///   [`NotLeader`](crate::ErrorKind::NotLeader) if this replica's Lease has expired.
/// - [`Forbidden`](crate::ErrorKind::Forbidden), [`UnknownKind`](crate::ErrorKind::UnknownKind),
///   [`TooLarge`](crate::ErrorKind::TooLarge) or [`Api`](crate::ErrorKind::Api) if the API server
///   rejects the request, or [`Unreachable`](crate::ErrorKind::Unreachable) if it does not answer.
/// - [`Layer`](crate::ErrorKind::Layer) if a layer fails the write with an error of its own.
impl Context {
    /// Creates `object`, which must have a `name` or a `generateName`.
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if an object
    /// with that name exists.
    pub fn create<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        let body = serde_json::to_value(&object).map(Body::Create);
        WriteCall::new(self, &object, body)
    }

    /// Writes `object` by server-side apply, and creates it if it does not exist.
    ///
    /// The stored object gets the fields in `object`, and loses any other field that only our field
    /// manager owned. An apply to the primary never removes a finalizer. If `object` has a
    /// resourceVersion, that is sent as a precondition.
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`Conflict`](crate::ErrorKind::Conflict) if that precondition
    /// does not hold, or if an apply that is not forced would change another manager's field.
    #[doc(alias = "SSA")]
    pub fn apply<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        let body = serde_json::to_value(&object).map(Body::Apply);
        WriteCall::new(self, &object, body)
    }

    /// Writes `object` by server-side apply, with the primary as its controlling owner. This is
    /// short for [`apply`](Self::apply) followed by [`owned`](WriteCall::owned).
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`Ownership`](crate::ErrorKind::Ownership) if the object exists
    /// and does not belong to the primary, or if Kubernetes would not allow the owner reference. It
    /// can also fail in the ways that [`apply`](Self::apply) can.
    pub fn apply_owned<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        self.apply(object).owned()
    }

    /// Writes `status` to the `status` subresource of `object`, by server-side apply.
    ///
    /// `object` only identifies what to write to, and its own status is ignored. A field of
    /// `status` that is `None` is left out of the request, which removes the field if our field
    /// manager owned it.
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`NoStatus`](crate::ErrorKind::NoStatus) if the kind has no
    /// `status` subresource.
    pub fn apply_status<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        status: impl Serialize,
    ) -> WriteCall<K> {
        let body =
            serde_json::to_value(status).map(|status| Body::Apply(json!({"status": status})));
        WriteCall::new(self, object.as_object(), body).status()
    }

    /// Replaces the stored object with `object`. If `object` has a resourceVersion, that is sent as
    /// a precondition.
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`Conflict`](crate::ErrorKind::Conflict) if that precondition
    /// does not hold.
    #[doc(alias = "replace", alias = "put")]
    pub fn update<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        let body = serde_json::to_value(&object).map(Body::Update);
        WriteCall::new(self, &object, body)
    }

    /// Calls `edit` on a copy of the latest state of `object`, and sends the difference as a JSON
    /// patch.
    ///
    /// If someone else changes the object before the patch arrives, `edit` is called again on the
    /// new state. Fields that the type `K` does not have are left as they are.
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::api::apps::v1::Deployment, prelude::*};
    /// # async fn example(app: Arc<Deployment>, cx: Context) -> Result<()> {
    /// cx.patch(&app, |app| {
    ///     app.annotations_mut().remove("example.com/restart");
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`Gone`](crate::ErrorKind::Gone) if the object does not exist,
    /// and with [`Decode`](crate::ErrorKind::Decode) if its latest state cannot be decoded as a
    /// `K`.
    pub fn patch<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        edit: impl Fn(&mut K) + Send + Sync + 'static,
    ) -> WriteCall<K> {
        let body = Body::JsonPatch(Edit::new(edit));
        WriteCall::new(self, object.as_object(), Ok(body))
    }

    /// Sends `patch` to `object` as a JSON merge patch (RFC 7386).
    ///
    /// Fields that `patch` leaves out are not changed, and a field that it sets to null is removed.
    ///
    /// # Errors
    ///
    /// The awaited call fails with [`Gone`](crate::ErrorKind::Gone) if the object does not exist,
    /// and with [`Conflict`](crate::ErrorKind::Conflict) if `patch` has a
    /// `metadata.resourceVersion` that is out of date.
    pub fn merge_patch<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        patch: impl Serialize,
    ) -> WriteCall<K> {
        let body = serde_json::to_value(patch).map(Body::MergePatch);
        WriteCall::new(self, object.as_object(), body)
    }

    /// Deletes `object`. The garbage collector then deletes the objects that it owns, in the
    /// background.
    ///
    /// Deleting an object that is already gone succeeds.
    ///
    /// # Errors
    ///
    /// The awaited call fails if the API server rejects the request, for example with
    /// [`Forbidden`](crate::ErrorKind::Forbidden), or does not answer.
    pub fn delete<K: AnyObject>(&self, object: &impl AsObject<K>) -> WriteCall<K> {
        let body = Body::Delete(PropagationPolicy::Background);
        WriteCall::new(self, object.as_object(), Ok(body))
    }
}
