//! Opens a `tracing` span for each reconcile, and logs each failure.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(TraceLayer::new());
//! ```
//!
//! The span is named `pass` and has the level `INFO`. It contains everything that the handler and
//! the layers below this layer log, including the spans of writes, workflow nodes and cleanups.
//!
//! | Field | Value |
//! |---|---|
//! | `controller` | The name of the controller |
//! | `api_version`, `kind`, `namespace`, `name`, `uid`, `generation` | The primary's values |
//! | `triggers` | Why the reconcile runs |
//! | `queued` | How many seconds the reconcile waited after it became due |
//! | `attempt` | How many attempts have failed in a row, from [`Context::attempt`] |
//! | `trace_id` | The OpenTelemetry trace ID, if traces are exported |
//! | `outcome` | `done`, `requeue`, `skipped`, `echo`, `deferred` or `failed` |
//!
//! A failure is logged once, at the level `WARN`, with its whole chain of causes.
//!
//! When traces are [exported](lapstrake::telemetry), each reconcile is a trace of its own. Its
//! span has links to:
//!
//! - the failed reconcile that it retries;
//! - the reconciles of other controllers in this process whose writes triggered it;
//! - the span that the primary's `traceparent` annotation names.

mod causes;

use std::task::{self, Poll};

use kube::ResourceExt;
use lapstrake::{
    Action, BoxError, Context, Declaration, Object, PassFuture, Request, Result, Stack, Triggers,
    error_chain,
    telemetry::{TraceParent, record_failure},
};
use parking_lot::Mutex;
use tower::{Layer, Service};
use tracing::{Instrument, Span, field::Empty};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "TraceLayer";

/// Opens a span for each reconcile, and logs each failure.
///
/// See the [module documentation](self) for the span's fields and links.
#[derive(Clone, Debug)]
pub struct TraceLayer {
    export_echoes: bool,
    declaration: Declaration,
}

impl TraceLayer {
    /// Creates a layer that traces every reconcile.
    pub fn new() -> Self {
        Self {
            export_echoes: false,
            declaration: Declaration::new(NAME),
        }
    }

    /// Also exports the spans of reconciles that were skipped because only the controller's own
    /// writes had triggered them. By default those spans are not exported.
    #[must_use]
    pub fn export_echoes(self) -> Self {
        Self {
            export_echoes: true,
            ..self
        }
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
        causes::count_controller();
        Trace {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service that [`TraceLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct Trace<S> {
    layer: TraceLayer,
    inner: S,
}

impl<K: Object, S: Stack<K>> Service<Request<K>> for Trace<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        let export_echoes = self.layer.export_echoes;
        self.layer.declaration.enter(req, |mut req| {
            let cx = req.context().clone();
            let span = open_span(&req);
            let exported = ExportedSpan::start(&mut req, &span);
            let reconcile = span.in_scope(|| self.inner.call(req));
            let enclosing_span = span.clone();
            async move {
                let result = reconcile.await.map_err(Into::into);
                record_result(&cx, &span, &result);
                if let Some(exported) = exported {
                    if cx.is_echo() && !export_echoes {
                        // lapstrake's exporter drops any span whose `export` field is false.
                        span.record("export", false);
                    } else {
                        exported.finish(&cx, &span, &result);
                    }
                }
                result
            }
            .instrument(enclosing_span)
        })
    }
}

/// Creates the span of a reconcile. The span has no parent, so each reconcile starts a new trace.
fn open_span<K>(req: &Request<K>) -> Span {
    let cx = req.context();
    let primary = req.snapshot();
    tracing::info_span!(
        parent: None,
        "pass",
        controller = cx.controller(),
        api_version = primary.target().kind().api_version(),
        kind = primary.target().kind().name(),
        namespace = primary.key().namespace(),
        name = primary.key().name(),
        uid = primary.uid(),
        generation = primary.generation(),
        triggers = %req.triggers(),
        attempt = i64::from(cx.attempt()),
        queued = cx.queue_wait().as_micros() as f64 / 1e6,
        trace_id = Empty,
        outcome = Empty,
        export = Empty,
        error = Empty,
        "error.type" = Empty,
    )
}

/// Records in `span` how a reconcile ended, and logs the error if the reconcile failed.
fn record_result(cx: &Context, span: &Span, result: &Result<Action>) {
    span.record("outcome", super::outcome(cx, result));
    if let Err(error) = result {
        // The log line names the object although the span does too, because a log filter at the
        // level `WARN` may leave out the span.
        tracing::warn!(object = %cx.primary(), error = error_chain(&**error), "pass failed");
        cx.mark_failure_reported();
        record_failure(span, &**error);
    }
}

/// The span of a primary's latest reconcile, if that reconcile failed. A retry links to this span.
#[derive(Default)]
struct LastFailure {
    span: Mutex<Option<TraceParent>>,
}

/// What the layer keeps during a reconcile whose span is exported to OpenTelemetry, in order to
/// link that span with the spans of other reconciles.
struct ExportedSpan {
    /// The trace ID and span ID by which other spans can link to this span.
    id: TraceParent,
    triggers: Triggers,
}

impl ExportedSpan {
    /// Adds to `span` the links that are known when a reconcile starts. Also starts recording the
    /// reconcile's writes, so that the reconciles which they trigger can link back to `span`.
    ///
    /// Returns `None`, and does nothing, if `span` is not exported.
    fn start<K: Object>(req: &mut Request<K>, span: &Span) -> Option<Self> {
        let id = TraceParent::of(span)?;
        span.record("trace_id", id.trace_id());

        let cx = req.context();
        let last_failure = cx.object_state::<LastFailure>();
        if cx.attempt() > 0
            && let Some(failed) = &*last_failure.span.lock()
        {
            failed.link_from(span, "retry");
        }
        if let Some(annotation) = req.object().annotations().get("traceparent")
            && let Some(annotated) = TraceParent::parse(annotation)
        {
            annotated.link_from(span, "annotation");
        }

        if causes::has_neighbour(cx.controller()) {
            let writer = causes::WritingPass {
                controller: cx.controller().into(),
                pass: id.clone(),
            };
            req.wrap_writes(move |write, inner| causes::note(writer.clone(), inner, write));
        }
        Some(Self {
            id,
            triggers: req.triggers().clone(),
        })
    }

    /// Links `span` to the reconciles whose writes triggered this reconcile. If this reconcile
    /// failed, also remembers its span so that the retry can link to it.
    fn finish(self, cx: &Context, span: &Span, result: &Result<Action>) {
        for cause in causes::of(&self.triggers, cx.controller()) {
            cause.link_from(span, "cause");
        }
        let failed_span = match result {
            // No work was done, so the retry of an earlier failure is still to come.
            Ok(Action::Skipped | Action::Deferred(_)) => return,
            Ok(_) => None,
            Err(_) => Some(self.id),
        };
        *cx.object_state::<LastFailure>().span.lock() = failed_span;
    }
}
