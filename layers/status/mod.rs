//! Writes the primary's status once in each reconcile, also when the reconcile fails.
//!
//! ```
//! use lapstrake::{prelude::*, serde_json::json};
//!
//! # type Site = lapstrake::k8s_openapi::api::core::v1::Service;
//! async fn reconcile(site: Arc<Site>, cx: Context) -> Result<Action> {
//!     cx.set_status(json!({"url": "https://example.com"}))?;
//!     cx.set_condition("Certified", false, "Pending", "waiting for the issuer")?;
//!     Ok(Action::Done)
//! }
//!
//! let layer = StatusLayer::<Site>::new().ready_condition();
//! ```
//!
//! A hook can record failures in the status:
//!
//! ```
//! # use lapstrake::prelude::*;
//! # type Site = lapstrake::k8s_openapi::api::core::v1::Service;
//! let layer = StatusLayer::new().on_error(|_: &Site, error, cx| {
//!     cx.set_condition("Stalled", cx.attempt() >= 5, "Failing", &error.to_string())
//! });
//! ```
//!
//! Two server-side applies under one field manager erase each other's fields. The handler and the
//! layers below this one therefore stage their parts of the status through [`StatusExt`], and this
//! layer sends all the parts in one apply. A call of `Context::apply_status` below this layer is
//! still sent at once, and the layer adds our conditions to it so that they are kept. After a failed
//! reconcile, a true `Ready` that was staged before that call waits until the retry has succeeded.
//!
//! On a custom resource the layer also sets `status.observedGeneration`. A condition keeps its
//! `lastTransitionTime` until its status changes, and the conditions of other writers are left as
//! they are. The CRD's status schema should have `observedGeneration`. If conditions are set, it
//! should also have `conditions`, as a list of Kubernetes' standard `Condition` type.
//!
//! # When the status is refused
//!
//! The layer fits conditions to a schema that limits their messages or lacks some of their fields.
//! If the API server refuses anything else, or the primary would no longer decode, the reconcile has
//! failed. The layer then writes as much of the status as is accepted, with `Ready` false, and
//! publishes a `StatusRefused` Event. A refused status never holds up the primary's deletion.

mod compose;
mod decodable;
mod error_conditions;
mod fallback;
mod in_place;
mod kstatus;
mod old_versions;
mod ownership;
mod pass;
mod refusal;
mod schema;
mod stage;
mod trail;
mod writes;

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
    task::{self, Poll},
};

use lapstrake::{
    Action, BoxError, Context, Declaration, Error, Kind, Next, Object, PassFuture, Request, Result,
    Right, Stack,
};
use tower::{Layer, Service};

pub use kstatus::stalled;
pub use stage::StatusExt;
pub(super) use stage::answer_for_ready;

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "StatusLayer";

/// The type of the condition that [`StatusLayer::ready_condition`] maintains.
const READY: &str = "Ready";

/// The reason of `Ready` after a successful reconcile.
const RECONCILED: &str = "Reconciled";

/// The reason of `Ready` after a failed reconcile.
const FAILED: &str = "Failed";

type ErrorHook<K> = dyn Fn(&K, &BoxError, &Context) -> Result<(), Error> + Send + Sync;

/// Writes the primary's status once in each reconcile. The [module's documentation](self) has
/// examples.
pub struct StatusLayer<K> {
    ready_condition: bool,
    kstatus_conditions: bool,
    observed_generation: bool,
    on_error: Option<Arc<ErrorHook<K>>>,
    has_warned_of_dropped_fields: Arc<AtomicBool>,
    declaration: Declaration,
}

impl<K: Object> StatusLayer<K> {
    /// Creates a layer that writes what each reconcile stages, and `status.observedGeneration`.
    ///
    /// A built-in kind gets no `observedGeneration`, because Kubernetes' own controller sets it.
    pub fn new() -> Self {
        let patch_status = Right::of::<K>(&["patch"]).subresource("status");
        Self {
            ready_condition: false,
            kstatus_conditions: false,
            observed_generation: !Kind::of::<K>().is_built_in(),
            on_error: None,
            has_warned_of_dropped_fields: Arc::default(),
            declaration: super::writing_layer(NAME).uses(patch_status),
        }
    }

    /// Maintains a `Ready` condition on the primary.
    ///
    /// After a failed reconcile the condition is false, with the error as its message. After a
    /// successful one it is what the reconcile has set. If the reconcile did not set it, it is false
    /// for a primary that is being deleted, and otherwise true.
    #[must_use]
    pub fn ready_condition(self) -> Self {
        Self {
            ready_condition: true,
            ..self
        }
    }

    /// Maintains kstatus's `Reconciling` and `Stalled` conditions, as well as
    /// [`Ready`](Self::ready_condition). With them, Flux and `kubectl wait` tell failure from progress.
    ///
    /// While `Ready` is true, both are absent. Otherwise exactly one is present and true:
    ///
    /// - `Stalled`, if a person must step in. That is so after an error that is
    ///   [permanent](super::retry::permanent) or [`stalled`], or whose recourse is
    ///   [`Report`](lapstrake::Recourse::Report), when the retries are used up, when a workflow
    ///   node has failed for good, and while a schedule is invalid.
    /// - `Reconciling`, while the primary is waiting, and after any other error.
    ///
    /// The handler or the [error hook](Self::on_error) can set either condition to true. That makes
    /// `Ready` false, and lasts until a reconcile does not set it.
    #[must_use]
    #[doc(alias = "Flux", alias = "Stalled", alias = "Reconciling")]
    pub fn kstatus_conditions(self) -> Self {
        Self {
            kstatus_conditions: true,
            ..self.ready_condition()
        }
    }

    /// Stops the layer from writing `status.observedGeneration`, for a CRD that has no such field.
    #[must_use]
    pub fn without_observed_generation(self) -> Self {
        Self {
            observed_generation: false,
            ..self
        }
    }

    /// Calls `hook` when a reconcile fails, so that it can stage a status that shows the failure.
    ///
    /// [`Context::attempt`] tells the hook how many earlier attempts have failed in a row.
    ///
    /// The next successful reconcile removes the conditions that the hook has set, unless it sets
    /// them itself. So that this works after a restart, the layer lists their types in the
    /// annotation `lapstrake.dev/error-conditions`, if it may patch the primary. `Stalled` needs no
    /// annotation. Other fields that the hook sets stay until they are set again.
    #[must_use]
    pub fn on_error(
        self,
        hook: impl Fn(&K, &BoxError, &Context) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self {
            on_error: Some(Arc::new(hook)),
            ..self
        }
    }
}

impl<K: Object> Default for StatusLayer<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> Clone for StatusLayer<K> {
    fn clone(&self) -> Self {
        Self {
            on_error: self.on_error.clone(),
            has_warned_of_dropped_fields: self.has_warned_of_dropped_fields.clone(),
            declaration: self.declaration.clone(),
            ..*self
        }
    }
}

impl<K> fmt::Debug for StatusLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatusLayer")
            .field("ready_condition", &self.ready_condition)
            .finish_non_exhaustive()
    }
}

impl<K, S> Layer<S> for StatusLayer<K> {
    type Service = Status<K, S>;

    fn layer(&self, inner: S) -> Status<K, S> {
        self.declaration.register();
        Status {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service that a [`StatusLayer`] wraps around the layers below it.
#[derive(Clone, Debug)]
pub struct Status<K, S> {
    layer: StatusLayer<K>,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Status<K, S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let next = Next::take(&mut self.inner);
        self.layer
            .declaration
            .enter(req, |req| pass::run(self.layer.clone(), req, next))
    }
}
