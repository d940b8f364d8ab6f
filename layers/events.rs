//! Publishes failures and recoveries as Kubernetes Events, so that `kubectl describe` shows them.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(EventsLayer::new()).layer(RetryLayer::new());
//! ```
//!
//! A failed pass gives a `Warning` with the reason `Failed` and the error's text, and the first success after it a
//! `Normal` with `Recovered`. Both are folded and limited as [`Context::event`](lapstrake::Context::event) says. The
//! layer also declares the rights that a handler's own events need.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    task::{self, Poll},
};

use lapstrake::{
    Action, BoxError, Declaration, EventType, PassFuture, Request, Result, Right, Stack,
    error_chain,
};
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "EventsLayer";

/// Publishes Events. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct EventsLayer {
    declaration: Declaration,
}

impl EventsLayer {
    /// A layer that publishes what goes wrong below it.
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

/// The service of an [`EventsLayer`].
#[derive(Clone, Debug)]
pub struct Events<S> {
    layer: EventsLayer,
    inner: S,
}

/// Whether a primary's last word was a failure.
#[derive(Default)]
struct HasFailed(AtomicBool);

impl<K, S: Stack<K>> Service<Request<K>> for Events<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.layer.declaration.enter(req, |req| {
            let (cx, pass) = (req.context().clone(), self.inner.call(req));
            async move {
                let result = pass.await.map_err(Into::into);
                let had_failed = || {
                    cx.object_state::<HasFailed>()
                        .0
                        .swap(result.is_err(), Ordering::Relaxed)
                };
                match &result {
                    Ok(Action::Skipped | Action::Deferred(_)) => {}
                    Ok(_) if had_failed() => {
                        cx.event(EventType::Normal, "Recovered", "a pass has succeeded again")
                    }
                    Ok(_) => {}
                    Err(error) => {
                        had_failed();
                        cx.event(EventType::Warning, "Failed", error_chain(&**error));
                    }
                }
                result
            }
        })
    }
}
