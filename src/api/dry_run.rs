//! Wraps a client so that none of its requests can change the cluster.

use std::sync::Arc;

use http::{Method, Request, Response, Uri, header, request::Parts};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tower::BoxError;

use crate::error::{Error, ErrorKind};

/// The subresources that open a connection to a container or a server. The API server passes such a
/// request on whatever its method is, and ignores `dryRun`.
const CONNECTIONS: [&str; 4] = ["attach", "exec", "portforward", "proxy"];

/// The subresources whose writes are known to respect `dryRun`. An aggregated API server can define
/// others, such as a `restart`, that ignore it.
const SUBRESOURCES_WITH_DRY_RUN: [&str; 9] = [
    "approval",
    "binding",
    "ephemeralcontainers",
    "eviction",
    "finalize",
    "resize",
    "scale",
    "status",
    "token",
];

/// The API groups of reviews such as SubjectAccessReview, which are posted but never stored.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

/// A request that would have had an effect outside a dry run.
pub(crate) struct Averted {
    pub(crate) effect: Effect,
    /// The resource and the object, as in `pods/eviction default/web-0`. It has neither the query
    /// nor the contents of the request, because those can hold secret values.
    pub(crate) subject: String,
}

/// What an [`Averted`] request would have done.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    Create,
    Change,
    Delete,
    /// The request has no dry-run form, so it was not sent.
    Unknown,
}

type Observer = dyn Fn(Averted) + Send + Sync;

/// Returns a client that sends each write to `inner` as a dry run, and fails each request that has
/// no dry-run form. Call this function inside a tokio runtime.
///
/// `observer` is told of the requests that were not sent, and of the writes that the API server
/// accepted. It is not told of a write that was a dry run already, so one such client can wrap
/// another and each request is still reported once.
pub(crate) fn dry_run_client(
    inner: Client,
    observer: impl Fn(Averted) + Send + Sync + 'static,
) -> Client {
    let namespace = inner.default_namespace().to_owned();
    let observer: Arc<Observer> = Arc::new(observer);
    let forward = move |request| forward(inner.clone(), observer.clone(), request);
    Client::new(tower::service_fn(forward), namespace)
}

async fn forward(
    inner: Client,
    observer: Arc<Observer>,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let (mut head, body) = request.into_parts();
    let path = ResourcePath::parse(head.uri.path());
    let refuse = || {
        let subject = path.describe(&Value::Null);
        let cause = "this is a dry run, and that request has no dry-run form";
        let error = Error::cannot(ErrorKind::Usage, "send a request to", &subject, cause);
        observer(Averted {
            effect: Effect::Unknown,
            subject,
        });
        error.remedy("skip it if `Context::would` returns true")
    };

    let subresource = path.subresource.as_str();
    if CONNECTIONS.contains(&subresource) || head.headers.contains_key(header::UPGRADE) {
        return Err(refuse().into());
    }
    let is_review = head.method == Method::POST && REVIEW_GROUPS.contains(&path.group.as_str());
    if head.method.is_safe() || is_review {
        return Ok(inner.send(Request::from_parts(head, body)).await?);
    }
    let Some(effect) = path.effect_of(&head.method) else {
        return Err(refuse().into());
    };

    let mut body = Vec::from(body.collect_bytes().await?);
    let mut content: Value = serde_json::from_slice(&body).unwrap_or_default();
    let mut was_dry_run = set_dry_run_parameter(&mut head)?;
    // The API server ignores the query parameters of a DELETE that has a body.
    if head.method == Method::DELETE && !body.is_empty() {
        let Some(options) = content.as_object_mut() else {
            return Err(refuse().into());
        };
        was_dry_run = options.insert("dryRun".into(), json!(["All"])) == Some(json!(["All"]));
        body = content.to_string().into();
        head.headers.remove(header::CONTENT_LENGTH);
    }

    let subject = path.describe(&content);
    let response = inner.send(Request::from_parts(head, body.into())).await?;
    if response.status().is_success() && !was_dry_run {
        observer(Averted { effect, subject });
    }
    Ok(response)
}

/// Replaces any `dryRun` parameters of a request with `dryRun=All`. Returns `true` if the request
/// had that parameter already.
fn set_dry_run_parameter(head: &mut Parts) -> Result<bool, http::Error> {
    let mut was_set = false;
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()) {
        if name != "dryRun" {
            query.append_pair(&name, &value);
        } else if value == "All" {
            was_set = true;
        }
    }
    query.append_pair("dryRun", "All");

    let mut uri = head.uri.clone().into_parts();
    uri.path_and_query = Some(format!("{}?{}", head.uri.path(), query.finish()).parse()?);
    head.uri = Uri::from_parts(uri)?;
    Ok(was_set)
}

/// The parts of a URL path in the Kubernetes API. A part that the path lacks is empty.
#[derive(Default)]
struct ResourcePath {
    /// The whole path.
    text: String,
    group: String,
    namespace: String,
    plural: String,
    name: String,
    subresource: String,
}

impl ResourcePath {
    fn parse(path: &str) -> Self {
        // The API server decodes the path before it splits it.
        let text = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let segments: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
        let (group, after_version) = match segments.as_slice() {
            ["api", _version, rest @ ..] => ("", rest),
            ["apis", group, _version, rest @ ..] => (*group, rest),
            _ => ("", [].as_slice()),
        };
        let (namespace, rest) = match after_version {
            // These are subresources of a Namespace object, and not resources in that namespace.
            ["namespaces", _, "status" | "finalize"] => ("", after_version),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", after_version),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
        Self {
            text: text.to_string(),
            group: group.into(),
            namespace: namespace.into(),
            plural: part(0),
            name: part(1),
            subresource: part(2),
        }
    }

    /// Returns what a request with `method` does at this path, or `None` if it is not a write that
    /// is known to respect `dryRun`.
    fn effect_of(&self, method: &Method) -> Option<Effect> {
        let subresource = self.subresource.as_str();
        let is_known = subresource.is_empty() || SUBRESOURCES_WITH_DRY_RUN.contains(&subresource);
        if self.plural.is_empty() || !is_known {
            return None;
        }
        match *method {
            Method::POST if subresource == "eviction" => Some(Effect::Delete),
            Method::POST => Some(Effect::Create),
            Method::PUT | Method::PATCH => Some(Effect::Change),
            Method::DELETE => Some(Effect::Delete),
            _ => None,
        }
    }

    /// Names what a request to this path is about. A create has the name only in its `content`.
    fn describe(&self, content: &Value) -> String {
        if self.plural.is_empty() {
            return self.text.clone();
        }
        let mut resource = self.plural.clone();
        if !self.subresource.is_empty() {
            resource = format!("{resource}/{}", self.subresource);
        }
        let metadata = &content["metadata"];
        let name = match (metadata["name"].as_str(), metadata["generateName"].as_str()) {
            _ if !self.name.is_empty() => self.name.clone(),
            (Some(name), _) => name.to_owned(),
            (None, prefix) => format!("{}*", prefix.unwrap_or_default()),
        };
        if self.namespace.is_empty() {
            format!("{resource} {name}")
        } else {
            format!("{resource} {}/{name}", self.namespace)
        }
    }
}
