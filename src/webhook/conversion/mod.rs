//! Converts custom resources between the versions of their kind.
//!
//! [`typed`] calls the user's functions, [`partial`] lets them take the incomplete objects of
//! server-side apply, and [`kept`] carries what they would lose. [`erased`] puts those together, and
//! [`wire`] serves the result.

mod erased;
mod kept;
mod partial;
mod placeholders;
pub(crate) mod schema;
mod typed;
mod wire;

use std::{fmt, marker::PhantomData};

use super::endpoint::Endpoint;
use crate::{
    error::Result,
    object::{Kind, Object},
};
pub(crate) use erased::AnyConversion;
pub(super) use kept::{annotation_prefix, canonical, is_about_order, unconverted};
pub(super) use placeholders::vary;
use typed::Spoke;
pub(crate) use typed::Version;

/// The versions of one custom kind, with the functions that convert each to and from the version
/// `Hub`. Give it to [`Operator::conversion`](crate::Operator::conversion).
///
/// ```
/// # use lapstrake::{prelude::*, webhook::Conversion, kube::CustomResourceExt};
/// # mod v1alpha1 {
/// #     #[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
/// #     #[kube(group = "example.com", version = "v1alpha1", kind = "Site", namespaced)]
/// #     pub struct SiteSpec { pub host: String }
/// # }
/// # mod v1 {
/// #     #[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
/// #     #[kube(group = "example.com", version = "v1", kind = "Site", namespaced)]
/// #     pub struct SiteSpec { pub hostname: String, pub tls: Option<bool> }
/// # }
/// fn to_hub(site: v1alpha1::Site) -> v1::Site {
///     v1::Site::new("", v1::SiteSpec { hostname: site.spec.host, tls: None })
/// }
///
/// fn from_hub(site: v1::Site) -> v1alpha1::Site {
///     v1alpha1::Site::new("", v1alpha1::SiteSpec { host: site.spec.hostname })
/// }
///
/// # fn example(operator: Operator) -> Operator {
/// operator
///     .crd(v1alpha1::Site::crd())
///     .crd(v1::Site::crd())
///     .conversion(Conversion::<v1::Site>::new().version(to_hub, from_hub))
/// # }
/// ```
///
/// What the functions drop, such as `tls` here, is kept in annotations and restored on the way back.
///
/// An object that does not fit its Rust type, or on which a function panics, does not fail the
/// request, because that would fail every list of the kind. It is logged, and is converted to an
/// object that has only metadata, with its content in an annotation.
#[doc(alias = "ConversionWebhook")]
#[must_use]
pub struct Conversion<Hub> {
    pub(crate) erased: AnyConversion,
    hub: PhantomData<fn() -> Hub>,
}

impl<Hub: Object> Conversion<Hub> {
    /// Declares a kind whose stored version is `Hub`.
    ///
    /// Without any other [`version`](Self::version) it needs no webhook, and only migrates. The CRD
    /// may then still have several versions, if they have one schema.
    pub fn new() -> Self {
        Self {
            erased: AnyConversion::new::<Hub>(),
            hub: PhantomData,
        }
    }

    /// Adds the version `V`.
    ///
    /// The functions are given objects with empty metadata, and the metadata that they return is
    /// ignored. They must be quick, and must depend on nothing but their argument, because each
    /// conversion calls both several times.
    pub fn version<V: Object>(
        mut self,
        to_hub: impl Fn(V) -> Hub + Send + Sync + 'static,
        from_hub: impl Fn(Hub) -> V + Send + Sync + 'static,
    ) -> Self {
        self.erased.spokes.push(Spoke::new(to_hub, from_hub));
        self
    }

    /// Stores objects at the version `V` instead of the hub. Do this in the release that adds the
    /// hub, so that the release before it can still read every object after a rollback.
    pub fn stored_as<V: Object>(mut self) -> Self {
        self.erased.stored = Kind::of::<V>();
        self
    }

    /// Marks the version `V` as `served: false`. Clients can no longer use it, but objects and
    /// `managedFields` at that version can still be read.
    pub fn not_served<V: Object>(mut self) -> Self {
        self.erased.unserved.push(Kind::of::<V>());
        self
    }

    /// Sets how many writes a second the migration may send. The default is 50, and 0 turns the
    /// migration off, along with the RBAC permissions that it needs.
    pub fn migration_rate(mut self, writes_per_second: u32) -> Self {
        self.erased.migration_rate = writes_per_second;
        self
    }

    /// Answers one `ConversionReview`, given and returned as JSON, as the operator's server does. Use
    /// this in a test, or in an HTTP server of your own.
    ///
    /// It has no CRD to consult. It therefore tells the items of a list apart by fields such as
    /// `name`, and keeps unknown fields in annotations even if the other version could hold them.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Decode`](crate::ErrorKind::Decode) if `review` is malformed. An object
    /// of an unknown kind or version gets an answer with the status `Failure`.
    pub async fn answer(&self, review: &[u8]) -> Result<Vec<u8>> {
        Ok(self.erased.accept(review)?.answer.await?.body)
    }
}

impl<Hub: Object> Default for Conversion<Hub> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Hub> Clone for Conversion<Hub> {
    fn clone(&self) -> Self {
        Self {
            erased: self.erased.clone(),
            hub: PhantomData,
        }
    }
}

impl<Hub> fmt::Debug for Conversion<Hub> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versions: Vec<&Kind> = self.erased.kinds().collect();
        f.debug_struct("Conversion")
            .field("versions", &versions)
            .field("stored", &self.erased.stored)
            .finish_non_exhaustive()
    }
}
