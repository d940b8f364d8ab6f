//! Validators and mutators, and the options with which they are registered.

mod erased;
mod exempt;
mod judge;
mod options;
mod patch;
mod review;
mod verdict;
mod wire;

use std::{fmt, time::Duration};

use tower::{BoxError, Layer, Service, ServiceExt, util::BoxCloneSyncService};

use super::endpoint::Endpoint;
use crate::{error::Result, object::Object};
pub(crate) use erased::{AnyAdmission, Sort};
use options::Options;
pub use review::{Operation, Review};
pub use verdict::{Mutation, Verdict};

/// An admission webhook that allows or denies writes of the kind `K`.
///
/// It sees an object after the mutators and the schema have had their say. An object that does not
/// fit `K` is denied, with the field that is at fault.
#[doc(alias = "ValidatingWebhook")]
pub type Validator<K> = Admission<K, Verdict>;

/// An admission webhook that changes objects of the kind `K` before they are stored.
///
/// It sees an object before the schema has checked it. An object that does not fit `K` is passed on
/// unchanged, with a warning, so that the schema can name the fault.
///
/// ```
/// use lapstrake::{
///     k8s_openapi::api::core::v1::ConfigMap,
///     prelude::*,
///     webhook::{Mutation, Mutator, Review},
/// };
///
/// async fn name_the_team(review: Review<ConfigMap>) -> Result<Mutation<ConfigMap>> {
///     let mut object = review.object().clone();
///     object.labels_mut().entry("team".into()).or_insert("platform".into());
///     Ok(Mutation::to(object))
/// }
///
/// let mutator = Mutator::new("team", name_the_team).namespace_selector("env=production");
/// ```
#[doc(alias("MutatingWebhook", "Defaulter"))]
pub type Mutator<K> = Admission<K, Mutation<K>>;

/// A [`Validator`] or a [`Mutator`]: a tower service from a [`Review`] to an answer of the type `A`,
/// with the options that say which requests the API server sends to it.
///
/// If the service fails, panics or takes too long, the write is refused with the reason, unless the
/// webhook [ignores failures](Self::ignore_failures). To read a controller's caches, give your
/// function a [`CacheReader`](crate::read::CacheReader).
///
/// An invalid option makes [`Operator::run`](crate::Operator::run) and the manifests fail with
/// [`ErrorKind::Config`](crate::ErrorKind::Config).
#[must_use]
pub struct Admission<K, A> {
    name: String,
    service: BoxCloneSyncService<Review<K>, A, BoxError>,
    options: Options,
}

impl<K: Object, A: Into<Mutation<K>> + Send + 'static> Admission<K, A> {
    /// Creates a webhook that calls `judge` for each create and update of a `K`.
    ///
    /// `name` must be a DNS label. It is part of the webhook's path, and of the name under which the
    /// API server reports a denial.
    pub fn new<F, E>(
        name: impl Into<String>,
        judge: impl Fn(Review<K>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<A, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let service = tower::service_fn(judge).map_err(Into::into);
        Self {
            name: name.into(),
            service: BoxCloneSyncService::new(service),
            options: Options::default(),
        }
    }

    /// Wraps the webhook's service in a tower layer, or in a whole `ServiceBuilder`. A later call
    /// wraps an earlier one.
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::api::core::v1::Pod, prelude::*, webhook::*};
    /// # async fn check_signature(_: Review<Pod>) -> Result<Verdict> { Ok(Verdict::allow()) }
    /// let limits = ServiceBuilder::new().load_shed().concurrency_limit(16);
    /// let validator = Validator::new("signature", check_signature).layer(limits);
    /// ```
    ///
    /// Each review is sent through a clone of the service. Put `buffer` above a layer whose service
    /// cannot be cloned, such as `rate_limit`.
    pub fn layer<L>(self, layer: L) -> Self
    where
        L: Layer<BoxCloneSyncService<Review<K>, A, BoxError>>,
        L::Service: Service<Review<K>, Response = A> + Clone + Send + Sync + 'static,
        <L::Service as Service<Review<K>>>::Error: Into<BoxError>,
        <L::Service as Service<Review<K>>>::Future: Send + 'static,
    {
        let service = layer.layer(self.service).map_err(Into::into);
        Self {
            service: BoxCloneSyncService::new(service),
            ..self
        }
    }

    /// Sets the operations that the webhook sees. The default is create and update.
    pub fn on(mut self, operations: impl IntoIterator<Item = Operation>) -> Self {
        self.options.operations = operations.into_iter().collect();
        self
    }

    /// Lets the webhook also see writes to the `status` subresource.
    pub fn on_status(mut self) -> Self {
        self.options.sees_status = true;
        self
    }

    /// Lets the webhook also see an update that only changes finalizers or removes ownerReferences.
    ///
    /// By default such an update is allowed unseen, because a validator that refuses an existing
    /// object would otherwise keep it from ever being deleted.
    pub fn on_finalizers(mut self) -> Self {
        self.options.sees_finalizers = true;
        self
    }

    /// Limits the webhook to the namespaces whose labels match `selector`, such as `env=production`.
    /// Further calls narrow the selection.
    pub fn namespace_selector(mut self, selector: &str) -> Self {
        self.options.namespace_selectors.push(selector.into());
        self
    }

    /// Limits the webhook to the objects whose labels match `selector`, before or after the write.
    /// Further calls narrow the selection. Whoever writes an object can evade this by its labels.
    pub fn object_selector(mut self, selector: &str) -> Self {
        self.options.object_selectors.push(selector.into());
        self
    }

    /// Limits the webhook to the requests for which the CEL `expression` is true. The API server
    /// evaluates it, and reports it under `name`.
    pub fn match_condition(
        mut self,
        name: impl Into<String>,
        expression: impl Into<String>,
    ) -> Self {
        let condition = (name.into(), expression.into());
        self.options.match_conditions.push(condition);
        self
    }

    /// Lets a webhook for a built-in kind also see what the operator needs in order to start.
    ///
    /// By default it does not see objects in `kube-system` or in the operator's own namespace. For a
    /// cluster-scoped kind, it does not see the requests of nodes, of Kubernetes' own controllers or
    /// of the operator. With this option and without [`ignore_failures`](Self::ignore_failures), an
    /// operator that is down may be unable to come back.
    pub fn including_system(mut self) -> Self {
        self.options.sees_system = true;
        self
    }

    /// Lets a write go ahead if the webhook fails or cannot be reached. By default it is refused.
    #[doc(alias = "failurePolicy")]
    pub fn ignore_failures(mut self) -> Self {
        self.options.ignores_failures = true;
        self
    }

    /// Sets how long the API server waits for the webhook, in whole seconds from 1 to 30. The default
    /// is 10 s. Your function is cancelled just before then, so that the client gets the reason.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.options.timeout = limit;
        self
    }
}

impl<K: Object> Validator<K> {
    /// Answers one `AdmissionReview`, given and returned as JSON, as the operator's server does. Use
    /// this in a test, or in an HTTP server of your own.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Decode`](crate::ErrorKind::Decode) if `review` is malformed or is
    /// about another kind, and with the service's own error if that fails.
    pub async fn answer(&self, review: &[u8]) -> Result<Vec<u8>> {
        answer(AnyAdmission::new(self, Sort::Validator), review).await
    }
}

impl<K: Object> Mutator<K> {
    /// Has the API server call the mutator once more if a later mutator changes the object.
    #[doc(alias = "reinvocationPolicy")]
    pub fn reinvoke_if_needed(mut self) -> Self {
        self.options.is_reinvoked = true;
        self
    }

    /// Answers one `AdmissionReview` as [`Validator::answer`] does.
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub async fn answer(&self, review: &[u8]) -> Result<Vec<u8>> {
        answer(AnyAdmission::new(self, Sort::Mutator), review).await
    }
}

async fn answer(admission: AnyAdmission, review: &[u8]) -> Result<Vec<u8>> {
    Ok(admission.accept(review)?.answer.await?.body)
}

impl<K, A> Clone for Admission<K, A> {
    fn clone(&self) -> Self {
        Self {
            name: self.name.clone(),
            service: self.service.clone(),
            options: self.options.clone(),
        }
    }
}

impl<K, A> fmt::Debug for Admission<K, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("name", &self.name)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
