//! What names an object, and the form in which the runtime holds one.

mod cluster;
mod fields;
mod kind;
mod select;
mod snapshot;
mod target;
mod text;
mod version;

use std::{fmt::Debug, sync::Arc};

use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};

pub use cluster::Cluster;
pub use fields::ManagedFields;
pub use kind::Kind;
pub(crate) use select::{FieldSelector, escape};
pub use select::{LabelSelector, Shard};
pub use snapshot::Snapshot;
pub use target::{Key, Target};
pub(crate) use target::{is_dns_label, is_dns_subdomain};
pub(crate) use text::Received;
pub use version::Version;

/// A Kubernetes object, typed or not: any [`Object`], or kube's `DynamicObject`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes object",
    note = "use a type from k8s-openapi, one made by `#[derive(CustomResource)]`, or `DynamicObject`"
)]
pub trait AnyObject:
    Resource<Scope: 'static> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

#[diagnostic::do_not_recommend]
impl<K> AnyObject for K where
    K: Resource<Scope: 'static>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// A Kubernetes object whose Rust type names its kind: built-in or custom, namespaced or cluster-scoped.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a typed Kubernetes object",
    note = "use a type from k8s-openapi, or one made by `#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]`"
)]
pub trait Object: AnyObject + Resource<DynamicType = ()> {}

#[diagnostic::do_not_recommend]
impl<K: AnyObject + Resource<DynamicType = ()>> Object for K {}

/// A `K`, or an `Arc` of one, so that `&object` names either in a write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a Kubernetes object nor an `Arc` of one"
)]
pub trait AsObject<K: AnyObject>: sealed::Sealed<K> {
    /// The object.
    fn as_object(&self) -> &K;
}

impl<K: AnyObject> AsObject<K> for K {
    fn as_object(&self) -> &K {
        self
    }
}

impl<K: AnyObject> AsObject<K> for Arc<K> {
    fn as_object(&self) -> &K {
        self
    }
}

mod sealed {
    pub trait Sealed<K> {}

    impl<K> Sealed<K> for K {}

    impl<K> Sealed<K> for std::sync::Arc<K> {}
}
