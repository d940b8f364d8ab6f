//! Keeps a finalizer on each primary, so that a cleanup can run before the primary is deleted.
//!
//! ```
//! use lapstrake::{k8s_openapi::api::core::v1::Service, prelude::*};
//!
//! async fn release_address(service: Arc<Service>, cx: Context) -> Result<Action> {
//!     # let still_draining = false;
//!     if still_draining {
//!         // The finalizer stays, and this function is called again in five seconds.
//!         return Ok(Action::Requeue(Duration::from_secs(5)));
//!     }
//!     Ok(Action::Done)
//! }
//!
//! let layer = FinalizerLayer::new("example.com/address").cleanup(release_address);
//! ```
//!
//! # When the finalizer is added
//!
//! If a primary lacks the finalizer and has no deletionTimestamp, the layer adds the finalizer. It
//! then calls the layers below it and the handler, in the same reconcile.
//!
//! kube-apiserver has a race that no client can prevent: a delete request without a precondition
//! can remove an object at the moment when the object gains its first finalizer
//! (kubernetes/kubernetes#77988). No cleanup runs for such an object.
//!
//! # When the finalizer is removed
//!
//! Removing the finalizer lets Kubernetes finish deleting the primary, and the garbage collector
//! then deletes the objects that the primary owns.
//!
//! When a primary has both the finalizer and a deletionTimestamp, the layer first calls the layers
//! below it. If they return [`Action::Done`], it runs the [cleanup](FinalizerLayer::cleanup), if
//! there is one. It removes the finalizer only if the cleanup returns `Done` too. After any other
//! action or an error, the finalizer stays.
//!
//! The cleanup must be idempotent. If the cleanup succeeds but removing the finalizer fails, the
//! cleanup runs again.
//!
//! When a primary has a deletionTimestamp but not the finalizer, the layer calls the layers below
//! it and does not run the cleanup.
//!
//! When a primary leaves the controller's selector or namespaces, the layer keeps the finalizer
//! and logs a warning, because the finalizer will block the deletion of that object. With
//! [`release_unwatched`](FinalizerLayer::release_unwatched), the layer removes the finalizer
//! instead, without running the cleanup.
//!
//! The layer edits `metadata.finalizers` with a JSON patch that has the uid and the resourceVersion
//! as preconditions. It never changes the finalizers of other controllers.

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
};

use kube::ResourceExt;
use lapstrake::{
    Action, BoxError, Context, Declaration, ErrorKind, Handler, HandlerFuture, Next, Object,
    PassFuture, Phase, Request, Result, Right, Stack, telemetry::record_failure,
};
use tower::{Layer, Service};
use tracing::{Instrument, field::Empty};

use super::own_events::{Mode, OwnEventsExt};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "FinalizerLayer";

/// Keeps a finalizer on each primary, and removes it once the primary's cleanup is done.
///
/// See the [module documentation](self) for when the finalizer is added and removed.
pub struct FinalizerLayer<K> {
    names: Arc<Names>,
    cleanup: Option<Handler<K>>,
    release_unwatched: bool,
    declaration: Declaration,
}

impl<K: Object> FinalizerLayer<K> {
    /// Creates a layer that keeps the finalizer `name` on each primary.
    ///
    /// `name` must be a qualified name with a domain, such as `example.com/cleanup`. Otherwise the
    /// controller refuses the stack with [`ErrorKind::Config`].
    pub fn new(name: impl Into<String>) -> Self {
        let current = name.into();
        let fault = format!(
            "{current:?} is not a valid finalizer name; write a domain, a `/`, and up to 63 \
             letters, digits, `-`, `_` and `.`, as in \"example.com/cleanup\""
        );
        let declaration = super::writing_layer(NAME)
            .require(is_qualified_name(&current), fault)
            .uses(Right::of::<K>(&["patch"]));
        Self {
            names: Arc::new(Names {
                current,
                older: Vec::new(),
            }),
            cleanup: None,
            release_unwatched: false,
            declaration,
        }
    }

    /// Sets the function that runs when a primary is being deleted, before the finalizer is
    /// removed. It has the same signature as a handler, and it must be idempotent.
    ///
    /// The finalizer is removed only when `cleanup` returns [`Action::Done`]. Any other action or
    /// an error keeps the finalizer. After [`Action::Requeue`] the cleanup runs again when the
    /// delay has passed, and after [`Action::Skipped`] it runs again at the next trigger.
    #[must_use]
    pub fn cleanup<F: HandlerFuture>(
        self,
        cleanup: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Self {
        Self {
            cleanup: Some(Handler::new(cleanup)),
            ..self
        }
    }

    /// Takes over the finalizer `older`, which an earlier version of the operator used.
    ///
    /// On a primary without a deletionTimestamp, one write replaces `older` with this layer's
    /// finalizer. On a primary that is being deleted, the layer runs the cleanup and then removes
    /// `older`, just as it does for its own finalizer.
    #[must_use]
    pub fn replaces(mut self, older: impl Into<String>) -> Self {
        let older = older.into();
        if older != self.names.current {
            Arc::make_mut(&mut self.names).older.push(older);
        }
        self
    }

    /// Removes the finalizer from a primary that leaves the controller's selector or namespaces,
    /// without running the cleanup.
    ///
    /// Do not use this if another operator with the same finalizer name takes such objects over,
    /// because this layer would remove the finalizer on which that operator relies. By default the
    /// finalizer stays.
    #[must_use]
    pub fn release_unwatched(self) -> Self {
        Self {
            release_unwatched: true,
            ..self
        }
    }

    /// Runs one reconcile, adding the finalizer before it or removing the finalizer after it.
    async fn run(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        let cx = req.context().clone();
        if req.phase() == Phase::Live && !self.names.is_up_to_date(req.object().finalizers()) {
            let names = self.names.clone();
            let add = cx.patch(req.object(), move |object| names.add_to(object));
            match add.mode(Mode::MatchAndFilter).await {
                Ok(written) => req.advance(written.snapshot())?,
                Err(error) if error.kind() == ErrorKind::Gone => return Ok(Action::Done),
                Err(error) => return Err(error.into()),
            }
        }

        // The phase is read after the patch, whose response may show that deletion has begun.
        let phase = req.phase();
        let object = req.object().clone();
        let has_finalizer = self.names.is_any_in(object.finalizers());
        if has_finalizer && phase == Phase::Unwatched && !self.release_unwatched {
            tracing::warn!(
                object = %cx.primary(),
                finalizer = self.names.current,
                "no longer watched, and keeps its finalizer, which will hold up its deletion"
            );
        }
        let should_remove = has_finalizer && self.removes_finalizer_in(phase);
        if !should_remove {
            return next.run(req).await;
        }

        let mut action = next.run(req).await?;
        if action == Action::Done
            && phase == Phase::Terminating
            && let Some(cleanup) = &self.cleanup
        {
            action = run_cleanup(cleanup, &object, &cx).await?;
        }
        if action != Action::Done {
            return Ok(action);
        }

        let names = self.names;
        let remove = cx.patch(&object, move |object| names.remove_from(object));
        match remove.mode(Mode::MatchAndFilter).await {
            Ok(_) => Ok(Action::Done),
            Err(error) if error.kind() == ErrorKind::Gone => Ok(Action::Done),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns `true` if the layer works towards removing the finalizer from a primary in `phase`.
    fn removes_finalizer_in(&self, phase: Phase) -> bool {
        match phase {
            Phase::Terminating => true,
            Phase::Unwatched => self.release_unwatched,
            _ => false,
        }
    }
}

/// Runs the user's cleanup function in a span of its own. In a dry run the function is not called,
/// because it may have effects outside Kubernetes, and it is assumed to return `Done`.
async fn run_cleanup<K: Object>(
    cleanup: &Handler<K>,
    object: &Arc<K>,
    cx: &Context,
) -> Result<Action> {
    if cx.would("run the finalizer's cleanup") {
        return Ok(Action::Done);
    }
    let span = tracing::info_span!(
        "cleanup",
        outcome = Empty,
        error = Empty,
        "error.type" = Empty
    );
    let result = cleanup
        .run(object.clone(), cx.clone())
        .instrument(span.clone())
        .await;
    span.record("outcome", super::outcome(cx, &result));
    if let Err(error) = &result {
        record_failure(&span, &**error);
    }
    result
}

/// The finalizer names that the layer treats as its own.
#[derive(Clone, Debug)]
struct Names {
    /// The finalizer that the layer adds.
    current: String,
    /// Finalizers that earlier versions of the operator added. The layer only removes these.
    older: Vec<String>,
}

impl Names {
    fn includes(&self, name: &String) -> bool {
        *name == self.current || self.older.contains(name)
    }

    /// Returns `true` if `finalizers` has the current name or any of the older names.
    fn is_any_in(&self, finalizers: &[String]) -> bool {
        finalizers.iter().any(|name| self.includes(name))
    }

    /// Returns `true` if `finalizers` has the current name exactly once, and no older name.
    fn is_up_to_date(&self, finalizers: &[String]) -> bool {
        let ours = finalizers.iter().filter(|name| self.includes(name));
        ours.eq([&self.current])
    }

    /// Adds the current finalizer to `object`, and removes the older finalizers.
    ///
    /// After a conflict, this is called again with the latest state of the object, which may have
    /// gained a deletionTimestamp since the reconcile began. The API server refuses new finalizers
    /// on such an object, so the object is then left unchanged.
    fn add_to(&self, object: &mut impl Object) {
        let is_terminating = object.meta().deletion_timestamp.is_some();
        if is_terminating || self.is_up_to_date(object.finalizers()) {
            return;
        }
        self.remove_from(object);
        object.finalizers_mut().push(self.current.clone());
    }

    /// Removes the current finalizer and the older finalizers from `object`.
    fn remove_from(&self, object: &mut impl Object) {
        object.finalizers_mut().retain(|name| !self.includes(name));
    }
}

/// Returns `true` if `finalizer` is a Kubernetes qualified name of the form `domain/name`. The
/// domain is optional in other qualified names, but Kubernetes asks finalizers to have one.
fn is_qualified_name(finalizer: &str) -> bool {
    let Some((domain, name)) = finalizer.split_once('/') else {
        return false;
    };
    let is_domain_character = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_domain_label = |label| is_name_part(label, is_domain_character);

    let is_valid_domain = domain.len() <= 253 && domain.split('.').all(is_domain_label);
    let is_valid_name = name.len() <= 63 && is_name_part(name, is_name_character);
    is_valid_domain && is_valid_name
}

/// Returns `true` if `text` has only allowed characters, and starts and ends with a letter or a
/// digit.
fn is_name_part(text: &str, is_allowed: fn(char) -> bool) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.chars().all(is_allowed)
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
}

impl<K> Clone for FinalizerLayer<K> {
    fn clone(&self) -> Self {
        Self {
            names: self.names.clone(),
            cleanup: self.cleanup.clone(),
            release_unwatched: self.release_unwatched,
            declaration: self.declaration.clone(),
        }
    }
}

impl<K> fmt::Debug for FinalizerLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FinalizerLayer")
            .field("names", &self.names)
            .finish_non_exhaustive()
    }
}

impl<K, S> Layer<S> for FinalizerLayer<K> {
    type Service = Finalizer<K, S>;

    fn layer(&self, inner: S) -> Finalizer<K, S> {
        self.declaration.register();
        Finalizer {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service that [`FinalizerLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct Finalizer<K, S> {
    layer: FinalizerLayer<K>,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Finalizer<K, S> {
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
            .enter(req, |req| self.layer.clone().run(req, next))
    }
}
