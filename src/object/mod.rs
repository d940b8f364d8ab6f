//! Names, holds and selects Kubernetes objects.

mod by_key;
mod cluster;
mod interner;
mod kind;
mod managed_fields;
mod packed;
#[cfg(any(feature = "testkit", feature = "webhook"))]
pub(crate) mod schema;
mod select;
mod snapshot;
mod target;
mod template;
mod text;
mod version;

use std::{fmt::Debug, sync::Arc};

use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};

pub(crate) use by_key::ByKey;
pub use cluster::Cluster;
pub(crate) use cluster::Unauthorized;
pub use kind::Kind;
pub use managed_fields::ManagedFields;
pub(crate) use select::{FieldSelector, Slot, SlotSet, escape, scramble};
pub use select::{LabelSelector, Shard};
pub use snapshot::Snapshot;
pub use target::{Key, Target};
pub(crate) use target::{is_dns_label, is_dns_subdomain};
pub(crate) use text::Received;
pub use version::Version;

/// A Kubernetes object, with or without a Rust type of its own: any [`Object`], or kube's
/// `DynamicObject`.
///
/// The trait is implemented automatically for every type that meets its bounds.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes object",
    note = "use a type from k8s-openapi, one made by `#[derive(CustomResource)]`, \
            or `DynamicObject`"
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

/// A Kubernetes object whose Rust type determines its kind. The kind may be built-in or custom, and
/// namespaced or cluster-scoped.
///
/// The trait is implemented automatically for the types of k8s-openapi, and for types that
/// `#[derive(CustomResource)]` generates.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a typed Kubernetes object",
    note = "use a type from k8s-openapi, or one made by \
            `#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]`"
)]
pub trait Object: AnyObject + Resource<DynamicType = ()> {}

#[diagnostic::do_not_recommend]
impl<K: AnyObject + Resource<DynamicType = ()>> Object for K {}

/// An object of type `K`, or an `Arc<K>`.
///
/// Handlers receive their object in an `Arc`. This trait lets the write methods accept `&object` in
/// either form.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a Kubernetes object nor an `Arc` of one"
)]
pub trait AsObject<K: AnyObject>: sealed::Sealed<K> {
    /// Returns a reference to the object.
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

/// Prevents other crates from implementing [`AsObject`].
mod sealed {
    pub trait Sealed<K> {}

    impl<K> Sealed<K> for K {}

    impl<K> Sealed<K> for std::sync::Arc<K> {}
}
