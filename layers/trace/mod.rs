//! A span for each pass, and a log line for each failure.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(TraceLayer::new());
//! ```
//!
//! The span is called `pass`, at level `INFO`. Whatever the layers below and the handler log is inside it, and so are
//! the spans of writes, workflow nodes and cleanups.
//!
//! | Field | Value |
//! |---|---|
//! | `controller` | The controller's name |
//! | `api_version`, `kind`, `namespace`, `name`, `uid`, `generation` | The primary's |
//! | `triggers`, `queued` | Why the pass runs, and for how many seconds it has been due |
//! | `attempt` | [`Context::attempt`] |
//! | `trace_id` | If traces are exported |
//! | `outcome` | `done`, `requeue`, `skipped`, `echo`, `deferred` or `failed` |
//!
//! A failure is logged once, at level `WARN`, with its whole chain of causes.
//!
//! [Exported](lapstrake::telemetry), each pass is a trace. It links to the pass that it retries, to the passes of other
//! controllers in this process whose writes triggered it, and to what the primary's annotation `traceparent` names.

mod causes;

use std::task::{self, Poll};

use kube::ResourceExt;
use lapstrake::{
    Action, BoxError, Context, Declaration, Object, PassFuture, Request, Result, Stack,
    error_chain,
    telemetry::{TraceParent, record_failure},
};
use parking_lot::Mutex;
use tower::{Layer, Service};
use tracing::{Instrument, Span, field::Empty};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "TraceLayer";

/// Traces passes. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct TraceLayer {
    export_echoes: bool,
    declaration: Declaration,
}

impl TraceLayer {
    /// A layer that traces every pass.
    pub fn new() -> Self {
        Self {
            export_echoes: false,
            declaration: Declaration::new(NAME),
        }
    }

    /// Also exports the passes that are skipped as echoes of our own writes.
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
        Trace {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service of a [`TraceLayer`].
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
            let (cx, span) = (req.context().clone(), open(&req));
            let exported = TraceParent::of(&span).map(|parent| {
                link(&mut req, &span, &parent);
                (parent, req.triggers().clone())
            });
            let pass = span.in_scope(|| self.inner.call(req));
            let traced = span.clone();
            async move {
                let result = pass.await.map_err(Into::into);
                span.record("outcome", super::outcome(&cx, &result));
                if let Err(error) = &result {
                    // The object again, since a filter at `WARN` may leave the span out.
                    tracing::warn!(object = %cx.primary(), error = error_chain(&**error), "pass failed");
                    cx.mark_failure_reported();
                    record_failure(&span, &**error);
                }
                match exported {
                    Some(_) if cx.is_echo() && !export_echoes => _ = span.record("export", false),
                    Some((parent, triggers)) => {
                        causes::of(&triggers, cx.controller()).iter().for_each(|cause| cause.link_from(&span, "cause"));
                        if !matches!(result, Ok(Action::Skipped | Action::Deferred(_))) {
                            *last_failure(&cx).0.lock() = result.is_err().then_some(parent);
                        }
                    }
                    None => {}
                }
                result
            }
            .instrument(traced)
        })
    }
}

/// A primary's last pass, if that failed.
#[derive(Default)]
struct LastFailure(Mutex<Option<TraceParent>>);

fn last_failure(cx: &Context) -> std::sync::Arc<LastFailure> {
    cx.object_state()
}

fn open<K>(req: &Request<K>) -> Span {
    let (cx, primary) = (req.context(), req.snapshot());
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

/// Makes the links that are known at the start, and notes the pass's writes for those that they will trigger.
fn link<K: Object>(req: &mut Request<K>, span: &Span, parent: &TraceParent) {
    span.record("trace_id", parent.trace_id());
    let cx = req.context();
    if let Some(failed) = last_failure(cx)
        .0
        .lock()
        .as_ref()
        .filter(|_| cx.attempt() > 0)
    {
        failed.link_from(span, "retry");
    }
    if let Some(named) = req
        .object()
        .annotations()
        .get("traceparent")
        .and_then(|text| TraceParent::parse(text))
    {
        named.link_from(span, "annotation");
    }
    let writer = causes::WritingPass {
        controller: cx.controller().into(),
        pass: parent.clone(),
    };
    req.wrap_writes(move |write, inner| causes::note(writer.clone(), inner, write));
}
