//! Holds a deleted primary until its cleanup is done.
//!
//! ```
//! use lapstrake::{k8s_openapi::api::core::v1::Service, prelude::*};
//!
//! async fn release_address(service: Arc<Service>, cx: Context) -> Result<Action> {
//!     # let still_draining = false;
//!     if still_draining {
//!         return Ok(Action::Requeue(Duration::from_secs(5))); // not yet
//!     }
//!     Ok(Action::Done)
//! }
//!
//! let layer = FinalizerLayer::new("example.com/address").cleanup(release_address);
//! ```
//!
//! | The primary is | The layer |
//! |---|---|
//! | live | adds the finalizer if it is missing, and goes on to the handler in the same pass |
//! | terminating, with the finalizer | calls the layers below, then the cleanup, and releases if both say `Done` |
//! | terminating, without it | calls the layers below |
//! | no longer in the selector or the namespaces | keeps the finalizer and warns, or releases it if told to |
//!
//! A cleanup can run again after it has succeeded, if the release then fails, so it must be idempotent. The layer
//! edits by a JSON patch that is guarded by uid and version, and touches no one else's entries.
//!
//! kube-apiserver has a race that no client can close: a delete with no precondition can remove an object in the instant
//! that it gains its first finalizer (kubernetes/kubernetes#77988). That object gets no cleanup.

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

/// Keeps a finalizer on each primary. See the [module's docs](self).
pub struct FinalizerLayer<K> {
    names: Arc<Names>,
    cleanup: Option<Handler<K>>,
    release_unwatched: bool,
    declaration: Declaration,
}

#[derive(Clone, Debug)]
struct Names {
    current: String,
    older: Vec<String>,
}

impl<K: Object> FinalizerLayer<K> {
    /// Keeps the finalizer `name`, which has the form `example.com/cleanup`.
    pub fn new(name: impl Into<String>) -> Self {
        let current = name.into();
        let fault = format!(
            "{current:?} is not a valid finalizer name; write a domain, a `/`, and up to 63 letters, digits, `-`, `_` \
             and `.`, as in \"example.com/cleanup\""
        );
        let declaration = super::writing_layer(NAME)
            .require(is_qualified(&current), fault)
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

    /// Runs `cleanup` before the finalizer is released. It has the form of a handler.
    ///
    /// `Done` releases. Anything else means "not yet": `Requeue` asks again later, and `Skipped` at the next trigger.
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

    /// Takes over from a finalizer that an earlier version of the operator used. A live primary has it replaced in
    /// one write; a terminating one is cleaned up and released.
    #[must_use]
    pub fn replaces(mut self, older: impl Into<String>) -> Self {
        let older = older.into();
        if older != self.names.current {
            Arc::make_mut(&mut self.names).older.push(older);
        }
        self
    }

    /// Releases the finalizer, with no cleanup, of a primary that leaves the controller's selector or namespaces.
    ///
    /// That is wrong where another operator with the same finalizer takes the object over, so it is not the default.
    #[must_use]
    pub fn release_unwatched(self) -> Self {
        Self {
            release_unwatched: true,
            ..self
        }
    }

    async fn run(self, mut req: Request<K>, next: Next<K>) -> Result<Action> {
        let (names, cx) = (self.names, req.context().clone());
        if req.phase() == Phase::Live && !names.is_settled(req.object().finalizers()) {
            let names = names.clone();
            match cx
                .patch(req.object(), move |object| names.claim(object))
                .mode(Mode::MatchAndFilter)
                .await
            {
                Ok(written) => req.advance(written.snapshot())?,
                Err(error) if error.kind() == ErrorKind::Gone => return Ok(Action::Done),
                Err(error) => return Err(error.into()),
            }
        }
        let object = req.object().clone();
        let (phase, is_held) = (
            req.phase(),
            object.finalizers().iter().any(|name| names.includes(name)),
        );
        if phase == Phase::Unwatched && is_held && !self.release_unwatched {
            tracing::warn!(object = %cx.primary(), finalizer = names.current, "no longer watched, and keeps its finalizer, which will hold up its deletion");
        }
        if !(is_held
            && (phase == Phase::Terminating || phase == Phase::Unwatched && self.release_unwatched))
        {
            return next.run(req).await;
        }

        let mut action = next.run(req).await?;
        if let Some(cleanup) = self
            .cleanup
            .filter(|_| action == Action::Done && phase == Phase::Terminating)
        {
            action = clean_up(&cleanup, &object, &cx).await?;
        }
        if action != Action::Done {
            return Ok(action);
        }
        let release = cx.patch(&object, move |object| {
            object.finalizers_mut().retain(|name| !names.includes(name))
        });
        match release.mode(Mode::MatchAndFilter).await {
            Err(error) if error.kind() != ErrorKind::Gone => Err(error.into()),
            _ => Ok(Action::Done),
        }
    }
}

async fn clean_up<K: Object>(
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
    result.inspect_err(|error| record_failure(&span, &**error))
}

impl Names {
    fn includes(&self, name: &String) -> bool {
        *name == self.current || self.older.contains(name)
    }

    fn is_settled(&self, finalizers: &[String]) -> bool {
        finalizers
            .iter()
            .filter(|name| self.includes(name))
            .eq([&self.current])
    }

    /// Runs on the latest state, which may have been deleted since the pass began and then takes no new finalizer.
    fn claim(&self, object: &mut impl Object) {
        if object.meta().deletion_timestamp.is_none() && !self.is_settled(object.finalizers()) {
            object.finalizers_mut().retain(|name| !self.includes(name));
            object.finalizers_mut().push(self.current.clone());
        }
    }
}

/// Kubernetes' rule for a qualified name, with the domain that it asks of finalizers.
fn is_qualified(finalizer: &str) -> bool {
    let word = |text: &str, allowed: fn(char) -> bool| {
        let edge = |c: char| c.is_ascii_alphanumeric();
        text.chars().all(allowed) && text.starts_with(edge) && text.ends_with(edge)
    };
    finalizer.split_once('/').is_some_and(|(domain, name)| {
        domain.len() <= 253
            && domain
                .split('.')
                .all(|label| word(label, |c| matches!(c, 'a'..='z' | '0'..='9' | '-')))
            && name.len() <= 63
            && word(name, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    })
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
        f.debug_struct(NAME)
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

/// The service of a [`FinalizerLayer`].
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
