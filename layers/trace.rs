//! A span for each pass, and a log line for each failure.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(TraceLayer::new());
//! ```
//!
//! The span is called `pass`, at level `INFO`. Whatever the layers below and the handler log is inside it.
//!
//! | Field | Value |
//! |---|---|
//! | `controller` | The controller's name |
//! | `kind`, `namespace`, `name`, `uid`, `generation` | The primary's |
//! | `triggers` | Why the pass runs |
//! | `attempt` | [`Context::attempt`](lapstrake::Context::attempt) |
//! | `outcome` | `done`, `requeue`, `skipped`, `deferred` or `failed` |
//!
//! A failure is logged once, at level `WARN`, with its whole chain of causes.

use std::task::{self, Poll};

use lapstrake::{Action, BoxError, Declaration, PassFuture, Request, Result, Stack, report};
use tower::{Layer, Service};
use tracing::{Instrument, field};

/// Traces passes. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct TraceLayer {
    declaration: Declaration,
}

impl TraceLayer {
    /// A layer that traces every pass.
    pub fn new() -> Self {
        Self { declaration: Declaration::new("TraceLayer") }
    }
}

impl Default for TraceLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for TraceLayer {
    type Service = Trace<S>;

    fn layer(&self, inner: S) -> Trace<S> {
        self.declaration.register();
        Trace { layer: self.clone(), inner }
    }
}

/// The service of a [`TraceLayer`].
#[derive(Clone, Debug)]
pub struct Trace<S> {
    layer: TraceLayer,
    inner: S,
}

impl<K, S: Stack<K>> Service<Request<K>> for Trace<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.layer.declaration.enter(req, |req| {
            let (cx, primary) = (req.context().clone(), req.snapshot());
            let span = tracing::info_span!(
                "pass",
                controller = cx.controller(),
                kind = primary.target().kind().name(),
                namespace = primary.key().namespace(),
                name = primary.key().name(),
                uid = primary.uid(),
                generation = primary.generation(),
                triggers = %req.triggers(),
                attempt = cx.attempt(),
                outcome = field::Empty,
            );
            let pass = span.in_scope(|| self.inner.call(req));
            let traced = span.clone();
            async move {
                let result = pass.await.map_err(Into::into);
                span.record("outcome", outcome(&result));
                if let Err(error) = &result {
                    // The object again, since a filter at `WARN` leaves the span out.
                    tracing::warn!(object = %cx.primary(), error = report(&**error), "pass failed");
                    cx.mark_failure_reported();
                }
                result
            }
            .instrument(traced)
        })
    }
}

fn outcome(result: &Result<Action>) -> &'static str {
    match result {
        Ok(Action::Requeue(_)) => "requeue",
        Ok(Action::Skipped) => "skipped",
        Ok(Action::Deferred(_)) => "deferred",
        Ok(_) => "done",
        Err(_) => "failed",
    }
}
