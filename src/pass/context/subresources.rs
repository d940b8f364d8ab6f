//! The methods of `Context` that write to subresources other than `status`.

use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, AsObject},
    pass::write::{
        Body, EVICTION, Eviction, RESIZE, SCALE, Subresource, SubresourceMethod, WriteCall,
    },
};

/// Writes to subresources.
///
/// These go through the layers like any other write, so they respect dry runs and leader election,
/// and never reach a re-created object. After each, the object is read from the API server, so that
/// later reads show the effect. They therefore need the RBAC permission to `get` the object, beside
/// the permission on the subresource. Their watch events always trigger a reconcile, except for the
/// deletion of an evicted pod.
impl Context {
    /// Asks the API server to evict a pod, which it does only if no PodDisruptionBudget objects.
    ///
    /// A pod that is already gone counts as evicted. The call needs the RBAC permission to `create`
    /// `pods/eviction`.
    ///
    /// ```
    /// use lapstrake::{k8s_openapi::api::core::v1::Pod, prelude::*, write::Eviction};
    ///
    /// async fn drain(pod: Arc<Pod>, cx: Context) -> Result<Action> {
    ///     match cx.evict(&pod).await? {
    ///         Eviction::Evicted => Ok(Action::Done),
    ///         _ => Ok(Action::Requeue(Duration::from_secs(10))),
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails as a [`WriteCall`] does. A refusal by a disruption budget is not an error.
    pub async fn evict(&self, pod: &impl AsObject<Pod>) -> Result<Eviction, Error> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction"});
        match self.create_subresource(pod, EVICTION, eviction).await {
            Ok(_) => Ok(Eviction::Evicted),
            Err(error) if error.kind() == ErrorKind::Gone => Ok(Eviction::Evicted),
            Err(error) => match budget_objection(&error) {
                Some(reason) => Ok(Eviction::Refused(reason)),
                None => Err(error),
            },
        }
    }

    /// Sets the number of replicas of `object` through its `scale` subresource.
    pub fn scale<K: AnyObject>(&self, object: &impl AsObject<K>, replicas: i32) -> WriteCall<K> {
        self.patch_subresource(object, SCALE, json!({"spec": {"replicas": replicas}}))
    }

    /// Changes the CPU and memory of one container of a running pod, through the pod's `resize`
    /// subresource. Requests and limits that `resources` leaves out stay as they are.
    pub fn resize(
        &self,
        pod: &impl AsObject<Pod>,
        container: &str,
        resources: &ResourceRequirements,
    ) -> WriteCall<Pod> {
        let patch = json!({"spec": {"containers": [{"name": container, "resources": resources}]}});
        self.write_subresource(pod, RESIZE, SubresourceMethod::StrategicMergePatch, patch)
    }

    /// Posts `content` to the subresource `name` of `object`, such as a `TokenRequest` to the `token`
    /// of a ServiceAccount. [`Written::response`](crate::write::Written::response) has the answer.
    pub fn create_subresource<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        name: &'static str,
        content: impl Serialize,
    ) -> WriteCall<K> {
        self.write_subresource(object, name, SubresourceMethod::Create, content)
    }

    /// Sends `patch`, a JSON merge patch, to the subresource `name` of `object`.
    pub fn patch_subresource<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        name: &'static str,
        patch: impl Serialize,
    ) -> WriteCall<K> {
        self.write_subresource(object, name, SubresourceMethod::MergePatch, patch)
    }

    fn write_subresource<K: AnyObject>(
        &self,
        object: &impl AsObject<K>,
        name: &'static str,
        method: SubresourceMethod,
        content: impl Serialize,
    ) -> WriteCall<K> {
        let body = serde_json::to_value(content).map(|content| {
            Body::Subresource(Subresource {
                name,
                method,
                content,
            })
        });
        WriteCall::new(self, object.as_object(), body)
    }
}

/// Returns the API server's reason if `error` is a refusal by a PodDisruptionBudget.
///
/// The status code 429 alone does not tell, because an overloaded API server sends it too.
fn budget_objection(error: &Error) -> Option<String> {
    let causes = &error.status()?.details.as_ref()?.causes;
    let cause = causes
        .iter()
        .find(|cause| cause.reason == "DisruptionBudget")?;
    Some(cause.message.clone())
}
