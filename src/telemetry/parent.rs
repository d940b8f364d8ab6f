//! Identifies spans across traces and processes, in the W3C Trace Context format.

use tracing::Span;

/// The identity of a span, as a W3C `traceparent` header carries it: a trace id, a span id and
/// flags.
///
/// A layer can keep one after its span has ended, and link later spans to it. Without the `otel`
/// feature, both constructors always return `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceParent(backend::Context);

impl TraceParent {
    /// Returns the identity of `span`, or `None` if the span has no OpenTelemetry context, as when
    /// traces are not being exported.
    pub fn of(span: &Span) -> Option<Self> {
        backend::of(span).map(Self)
    }

    /// Parses the value of a `traceparent` header or annotation. Returns `None` if the value is
    /// malformed.
    pub fn parse(text: &str) -> Option<Self> {
        backend::parse(text).map(Self)
    }

    /// Returns the id of the trace, in hexadecimal.
    pub fn trace_id(&self) -> String {
        backend::trace_id(&self.0)
    }

    /// Adds to `span` a link to the span that `self` identifies. `relation` says how the two spans
    /// are related, and is exported as the link's `lapstrake.link` attribute.
    pub fn link_from(&self, span: &Span, relation: &'static str) {
        backend::link(span, &self.0, relation);
    }
}

/// Adds a `traceparent` header that identifies the current span, if traces are being exported.
pub(crate) fn propagate(headers: &mut http::HeaderMap) {
    if let Some(context) = backend::of(&Span::current())
        && let Ok(value) = http::HeaderValue::try_from(backend::header(&context))
    {
        headers.insert(http::HeaderName::from_static("traceparent"), value);
    }
}

/// The implementation on OpenTelemetry's span contexts.
#[cfg(feature = "otel")]
mod backend {
    use std::collections::HashMap;

    pub(super) use opentelemetry::trace::SpanContext as Context;
    use opentelemetry::{KeyValue, propagation::TextMapPropagator, trace::TraceContextExt};
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    /// Returns the identity of the span in `context`, or `None` if `context` holds no valid span.
    fn span_in(context: &opentelemetry::Context) -> Option<Context> {
        let span = context.span().span_context().clone();
        span.is_valid().then_some(span)
    }

    pub(super) fn of(span: &Span) -> Option<Context> {
        span_in(&span.context())
    }

    pub(super) fn parse(text: &str) -> Option<Context> {
        let headers = HashMap::from([("traceparent".to_owned(), text.to_owned())]);
        let empty = opentelemetry::Context::new();
        let context = TraceContextPropagator::new().extract_with_context(&empty, &headers);
        span_in(&context)
    }

    pub(super) fn header(context: &Context) -> String {
        format!(
            "00-{}-{}-{:02x}",
            context.trace_id(),
            context.span_id(),
            context.trace_flags()
        )
    }

    pub(super) fn trace_id(context: &Context) -> String {
        context.trace_id().to_string()
    }

    pub(super) fn link(span: &Span, to: &Context, relation: &'static str) {
        span.add_link_with_attributes(to.clone(), vec![KeyValue::new("lapstrake.link", relation)]);
    }
}

/// The implementation for builds without OpenTelemetry. Its `Context` type has no values, so no
/// `TraceParent` can exist.
#[cfg(not(feature = "otel"))]
mod backend {
    pub(super) use std::convert::Infallible as Context;

    use tracing::Span;

    pub(super) fn of(_: &Span) -> Option<Context> {
        None
    }

    pub(super) fn parse(_: &str) -> Option<Context> {
        None
    }

    pub(super) fn header(context: &Context) -> String {
        match *context {}
    }

    pub(super) use header as trace_id;

    pub(super) fn link(_: &Span, _: &Context, _: &'static str) {}
}
