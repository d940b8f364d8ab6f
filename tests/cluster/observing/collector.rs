//! An OTLP receiver on loopback, for both protocols.

use std::collections::BTreeMap;

use axum::{
    Router,
    body::{Body, Bytes},
    routing::post,
};
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value as Any},
};
use prost::Message;

use super::*;

#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) name: String,
    pub(super) trace: String,
    pub(super) id: String,
    pub(super) parent: String,
    /// With the resource's.
    pub(super) attributes: BTreeMap<String, Value>,
    /// The relation and the span.
    pub(super) links: Vec<(Value, String)>,
    pub(super) error: Option<String>,
}

#[derive(Default)]
pub(super) struct Collector {
    pub(super) spans: Mutex<Vec<Span>>,
    /// All that came, as text.
    pub(super) raw: Mutex<String>,
}

fn attributes(pairs: &[KeyValue]) -> BTreeMap<String, Value> {
    let value = |pair: &KeyValue| match pair.value.clone().unwrap().value.unwrap() {
        Any::StringValue(text) => json!(text),
        Any::IntValue(number) => json!(number),
        Any::DoubleValue(number) => json!(number),
        other => json!(format!("{other:?}")),
    };
    pairs
        .iter()
        .map(|pair| (pair.key.clone(), value(pair)))
        .collect()
}

impl Collector {
    /// Gives its URL too.
    pub(super) async fn start(protocol: &str) -> (&'static Self, String) {
        let collector = leak(Self::default());
        let grpc = move |body: Bytes| async move {
            collector.take(&body[5..]);
            let trailers = http::HeaderMap::from_iter([(
                "grpc-status".parse().unwrap(),
                "0".parse().unwrap(),
            )]);
            let empty = Full::new(Bytes::from_static(&[0; 5]))
                .with_trailers(std::future::ready(Some(Ok(trailers))));
            ([("content-type", "application/grpc")], Body::new(empty))
        };
        let routes = match protocol {
            "grpc" => Router::new().route(
                "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
                post(grpc),
            ),
            _ => Router::new().route(
                "/v1/traces",
                post(move |body: Bytes| async move { collector.take(&body) }),
            ),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        (collector, url)
    }

    fn take(&self, message: &[u8]) {
        self.raw.lock().push_str(&String::from_utf8_lossy(message));
        for batch in ExportTraceServiceRequest::decode(message)
            .unwrap()
            .resource_spans
        {
            let resource = batch.resource.unwrap().attributes;
            self.spans.lock().extend(
                batch
                    .scope_spans
                    .into_iter()
                    .flat_map(|scope| scope.spans)
                    .map(|span| Span {
                        trace: hex::encode(span.trace_id),
                        id: hex::encode(span.span_id),
                        parent: hex::encode(span.parent_span_id),
                        attributes: attributes(&[&resource[..], &span.attributes].concat()),
                        links: span
                            .links
                            .iter()
                            .map(|link| {
                                (
                                    attributes(&link.attributes)["lapstrake.link"].clone(),
                                    hex::encode(&link.span_id),
                                )
                            })
                            .collect(),
                        error: span
                            .status
                            .filter(|status| status.code == 2)
                            .map(|status| status.message),
                        name: span.name,
                    }),
            );
        }
    }

    /// The spans of this name that have all these attributes, in the order in which they ended.
    pub(super) fn find(&self, name: &str, attributes: Value) -> Vec<Span> {
        let has_all = |span: &&Span| {
            attributes
                .as_object()
                .unwrap()
                .iter()
                .all(|(key, value)| span.attributes.get(key) == Some(value))
        };
        self.spans
            .lock()
            .iter()
            .filter(|span| span.name == name)
            .filter(has_all)
            .cloned()
            .collect()
    }

    #[track_caller]
    pub(super) fn first(&self, name: &str, attributes: Value) -> Span {
        let found = self.find(name, attributes.clone()).into_iter().next();
        found.unwrap_or_else(|| panic!("no {name} with {attributes} in {:#?}", self.spans.lock()))
    }

    pub(super) fn parent_of(&self, span: &Span) -> Span {
        self.spans
            .lock()
            .iter()
            .find(|other| other.id == span.parent && other.trace == span.trace)
            .unwrap()
            .clone()
    }
}
