//! Publishes failures and recoveries as Kubernetes Events, so that `kubectl describe` shows them.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new()
//!     .layer(EventsLayer::new())
//!     .layer(RetryLayer::new());
//! ```
//!
//! A failed reconcile publishes a `Warning` Event with the reason `Failed` and the error's text.
//! The first successful reconcile after a failure publishes a `Normal` Event with the reason
//! `Recovered`. Repeated Events are aggregated and rate-limited, as [`Context::event`] describes.
//!
//! The layer declares the RBAC permissions for publishing Events. They also cover any Events that
//! the handler publishes itself.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    task::{self, Poll},
};

use lapstrake::{
    Action, BoxError, Context, Declaration, EventType, PassFuture, Request, Result, Right, Stack,
    error_chain,
};
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "EventsLayer";

/// Publishes a Kubernetes Event when a reconcile fails, and when the primary recovers.
///
/// See the [module documentation](self) for details.
#[derive(Clone, Debug)]
pub struct EventsLayer {
    declaration: Declaration,
}

impl EventsLayer {
    /// Creates a layer that reports the failures of the handler and of the layers below it.
    pub fn new() -> Self {
        Self {
            declaration: Declaration::new(NAME).uses(Right::events()),
        }
    }
}

impl Default for EventsLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for EventsLayer {
    type Service = Events<S>;

    fn layer(&self, inner: S) -> Events<S> {
        self.declaration.register();
        Events {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service that [`EventsLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct Events<S> {
    layer: EventsLayer,
    inner: S,
}

impl<K, S: Stack<K>> Service<Request<K>> for Events<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.layer.declaration.enter(req, |req| {
            let cx = req.context().clone();
            let reconcile = self.inner.call(req);
            async move {
                let result = reconcile.await.map_err(Into::into);
                publish_result(&cx, &result);
                result
            }
        })
    }
}

/// How a primary's latest reconcile ended, not counting skipped and deferred reconciles.
#[derive(Default)]
struct LastResult {
    failed: AtomicBool,
}

/// Publishes an Event if `result` is a failure, or is the first success after a failure.
fn publish_result(cx: &Context, result: &Result<Action>) {
    match result {
        // No work was done, so the result does not show whether the primary has recovered.
        Ok(Action::Skipped | Action::Deferred(_)) => {}
        Ok(_) => {
            let last_result = cx.object_state::<LastResult>();
            let had_failed = last_result.failed.swap(false, Ordering::Relaxed);
            if had_failed {
                cx.event(EventType::Normal, "Recovered", "a pass has succeeded again");
            }
        }
        Err(error) => {
            let last_result = cx.object_state::<LastResult>();
            last_result.failed.store(true, Ordering::Relaxed);
            cx.event(EventType::Warning, "Failed", error_chain(&**error));
        }
    }
}
