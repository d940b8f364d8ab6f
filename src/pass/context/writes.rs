use kube::api::PropagationPolicy;
use serde::Serialize;
use serde_json::json;

use crate::{
    object::{AnyObject, AsObject},
    pass::Context,
    pass::write::{Body, Edit, WriteCall},
};

/// Writes. An object with no namespace is put in the primary's. One with a uid is written only if it still has it,
/// and so is the primary, whether or not the caller gives its uid.
impl Context {
    /// Creates an object, with a name or a `generateName`. Fails if the name is taken.
    pub fn create<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        WriteCall::new(
            self,
            &object,
            serde_json::to_value(&object).map(Body::Create),
        )
    }

    /// Makes an object have the given fields, and no others of ours, by server-side apply. Creates it if need be.
    ///
    /// A `resourceVersion` in the object is a lock. An apply to the primary never drops a finalizer.
    pub fn apply<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        WriteCall::new(
            self,
            &object,
            serde_json::to_value(&object).map(Body::Apply),
        )
    }

    /// Short for [`apply`](Self::apply) with [`owned`](WriteCall::owned).
    pub fn apply_owned<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        self.apply(object).owned()
    }

    /// Applies `status` as the status of `object`, which only says where to write. A field that is `None` is left
    /// out, and so removed if it was ours.
    pub fn apply_status<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        status: impl Serialize,
    ) -> WriteCall<K> {
        let body =
            serde_json::to_value(status).map(|status| Body::Apply(json!({"status": status})));
        WriteCall::new(self, object.as_object(), body).status()
    }

    /// Replaces an object. Its `resourceVersion`, if it has one, is a lock.
    pub fn update<K: AnyObject>(&self, object: K) -> WriteCall<K> {
        WriteCall::new(
            self,
            &object,
            serde_json::to_value(&object).map(Body::Update),
        )
    }

    /// Runs `edit` on a copy of the latest state of `object`, and sends the difference as a JSON patch.
    ///
    /// If the object changes meanwhile, `edit` runs again on the new state. Fields that `K` does not know stay.
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::api::apps::v1::Deployment, prelude::*};
    /// # async fn example(app: Arc<Deployment>, cx: Context) -> Result<()> {
    /// cx.patch(&app, |app| _ = app.annotations_mut().remove("example.com/restart")).await?;
    /// # Ok(()) }
    /// ```
    pub fn patch<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        edit: impl Fn(&mut K) + Send + Sync + 'static,
    ) -> WriteCall<K> {
        WriteCall::new(
            self,
            object.as_object(),
            Ok(Body::JsonPatch(Edit::new(edit))),
        )
    }

    /// Sends an RFC 7386 merge patch to `object`: what `patch` leaves out stays, and null removes.
    pub fn merge_patch<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        patch: impl Serialize,
    ) -> WriteCall<K> {
        WriteCall::new(
            self,
            object.as_object(),
            serde_json::to_value(patch).map(Body::MergePatch),
        )
    }

    /// Deletes an object, and its dependents in the background. One that is already gone is no error.
    pub fn delete<K: AnyObject>(&self, object: &impl AsObject<K>) -> WriteCall<K> {
        WriteCall::new(
            self,
            object.as_object(),
            Ok(Body::Delete(PropagationPolicy::Background)),
        )
    }
}
