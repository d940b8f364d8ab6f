//! The trait through which a workflow manages resources outside Kubernetes.

use lapstrake::Result;

/// A client for a service outside Kubernetes, which holds resources of one type and gives each
/// resource an id.
///
/// The workflow chooses a `key` for each resource before creating it, and the key stays the same
/// for the life of the primary. The operator may crash after `create` and before it has stored the
/// id. To avoid a second resource in that case, either `fetch` must be able to find a resource by
/// its key, or `create` must send the key to the service as an idempotency key.
///
/// An error from any method fails the resource's node.
///
/// ```
/// use lapstrake::{
///     layers::workflow::{External, Found},
///     prelude::*,
/// };
/// # struct Dns;
/// # impl Dns {
/// #     async fn find_by_tag(&self, _: &str) -> Result<Option<(String, String)>> { Ok(None) }
/// #     async fn add(&self, _: &str, _: &str) -> Result<String> { Ok(String::new()) }
/// #     async fn change(&self, _: &str, _: &str) -> Result<()> { Ok(()) }
/// #     async fn remove(&self, _: &str) -> Result<()> { Ok(()) }
/// # }
///
/// impl External for Dns {
///     type Spec = String;
///     type Live = String;
///
///     async fn fetch(&self, key: &str, _: Option<&str>) -> Result<Option<Found<String>>> {
///         let record = self.find_by_tag(key).await?;
///         Ok(record.map(|(id, host)| Found::new(id, host)))
///     }
///
///     async fn create(&self, key: &str, host: &String) -> Result<String> {
///         self.add(host, key).await
///     }
///
///     async fn update(&self, id: &str, host: &String) -> Result<()> {
///         self.change(id, host).await
///     }
///
///     async fn delete(&self, id: &str) -> Result<()> {
///         self.remove(id).await
///     }
/// }
///
/// # let mut flow = WorkflowLayer::<lapstrake::k8s_openapi::api::core::v1::Service>::new();
/// flow.external("dns", (), Dns, |app, ()| {
///     Ok(format!("{}.example.com", app.name_any()))
/// });
/// ```
pub trait External: Send + Sync + 'static {
    /// The desired state of a resource.
    type Spec: Send + Sync + 'static;
    /// The actual state of a resource. The workflow calls [`update`](Self::update) whenever the
    /// actual state does not equal the desired state.
    type Live: PartialEq<Self::Spec> + Send + Sync + 'static;

    /// Finds the resource with the given `id` or, if `id` is `None`, the resource that was created
    /// with `key`. Returns `None` if there is no such resource.
    ///
    /// The workflow updates and deletes whatever this method returns, and the id comes from a
    /// ConfigMap that others may be able to edit. Return only resources that your operator created.
    fn fetch(
        &self,
        key: &str,
        id: Option<&str>,
    ) -> impl Future<Output = Result<Option<Found<Self::Live>>>> + Send;

    /// Creates a resource, and returns its id. The workflow calls this only after
    /// [`fetch`](Self::fetch) has found nothing.
    fn create(&self, key: &str, spec: &Self::Spec) -> impl Future<Output = Result<String>> + Send;

    /// Changes a resource to match `spec`. The workflow calls this only after
    /// [`fetch`](Self::fetch) has returned the resource in a different state.
    fn update(&self, id: &str, spec: &Self::Spec) -> impl Future<Output = Result<()>> + Send;

    /// Deletes a resource. The workflow calls this only for a resource that [`fetch`](Self::fetch)
    /// has just returned, and calls it again in each reconcile until `fetch` finds nothing.
    fn delete(&self, id: &str) -> impl Future<Output = Result<()>> + Send;
}

/// An external resource that exists, as [`External::fetch`] returns it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found<L> {
    /// The id that the external service gave the resource.
    pub id: String,
    /// The resource's actual state.
    pub live: L,
}

impl<L> Found<L> {
    /// Describes a resource that has the given id and actual state.
    pub fn new(id: impl Into<String>, live: L) -> Self {
        Self {
            id: id.into(),
            live,
        }
    }
}
