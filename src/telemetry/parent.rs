use tracing::Span;

/// What identifies a span from outside: the contents of a W3C `traceparent`. Without the `otel` feature there are none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceParent(backend::Context);

impl TraceParent {
    /// That of `span`, if traces are being exported.
    pub fn of(span: &Span) -> Option<Self> {
        backend::of(span).map(Self)
    }

    /// Reads a `traceparent`, unless it is malformed.
    pub fn parse(text: &str) -> Option<Self> {
        backend::parse(text).map(Self)
    }

    /// The trace's id, in hexadecimal.
    pub fn trace_id(&self) -> String {
        backend::trace_id(&self.0)
    }

    /// Links `span` to this one. `relation` goes in the link's attribute `lapstrake.link`.
    pub fn link_from(&self, span: &Span, relation: &'static str) {
        backend::link(span, &self.0, relation);
    }
}

/// Names the current span in a request's headers.
pub(crate) fn propagate(headers: &mut http::HeaderMap) {
    let header =
        backend::of(&Span::current()).and_then(|context| backend::header(&context).try_into().ok());
    headers.extend(
        header.map(|header: http::HeaderValue| {
            (http::HeaderName::from_static("traceparent"), header)
        }),
    );
}

#[cfg(feature = "otel")]
mod backend {
    use std::collections::HashMap;

    pub(super) use opentelemetry::trace::SpanContext as Context;
    use opentelemetry::{KeyValue, propagation::TextMapPropagator, trace::TraceContextExt};
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    fn valid(context: &opentelemetry::Context) -> Option<Context> {
        Some(context.span().span_context().clone()).filter(Context::is_valid)
    }

    pub(super) fn of(span: &Span) -> Option<Context> {
        valid(&span.context())
    }

    pub(super) fn parse(text: &str) -> Option<Context> {
        let headers = HashMap::from([("traceparent".to_owned(), text.to_owned())]);
        valid(
            &TraceContextPropagator::new()
                .extract_with_context(&opentelemetry::Context::new(), &headers),
        )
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
