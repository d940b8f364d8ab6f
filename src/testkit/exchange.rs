//! Describes an HTTP request to the API server in Kubernetes' terms: verb, resource and name.

use std::fmt;

use http::{Method, request::Parts};
use serde_json::Value;

/// One request that the operator sent to the API server, as [`Traffic`](super::Traffic) records it.
///
/// A field that does not apply to the request is empty.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Exchange {
    /// The verb: `get`, `list`, `watch`, `create`, `update`, `apply`, `patch` or `delete`.
    pub verb: &'static str,
    /// The plural name of the resource with any subresource, written as in an RBAC rule. Examples
    /// are `deployments` and `deployments/status`.
    pub resource: String,
    /// The namespace in the request's URL.
    pub namespace: String,
    /// The object's name in the request's URL. The URL of a create, a list or a watch has no name.
    pub name: String,
    /// The query string of the request's URL, without the `?`.
    pub query: String,
    /// The request's body, or null if the request has no JSON body.
    pub body: Value,
    /// The HTTP status code of the response, or `None` if the operator has not received a response.
    pub code: Option<u16>,
}

impl Exchange {
    pub(super) fn new(request: &Parts, body: &[u8]) -> Self {
        let path = ResourcePath::parse(request.uri.path());
        Self {
            verb: verb_of(request, &path),
            namespace: percent_decode(path.namespace),
            name: percent_decode(path.name),
            resource: path.resource,
            query: request.uri.query().unwrap_or_default().into(),
            body: serde_json::from_slice(body).unwrap_or_default(),
            code: None,
        }
    }

    /// Returns `true` if the request has this verb and this resource, as in
    /// `request.is("apply", "deployments/status")`.
    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    /// Returns `true` if the request is anything other than a get, a list or a watch.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }
}

/// The parts of a URL path in the Kubernetes API. A part that the path lacks is empty.
struct ResourcePath<'a> {
    namespace: &'a str,
    /// The plural name of the resource, followed by `/` and the subresource if there is one.
    resource: String,
    name: &'a str,
}

impl<'a> ResourcePath<'a> {
    fn parse(path: &'a str) -> Self {
        let segments: Vec<&str> = path.split('/').collect();
        let after_version = match segments.as_slice() {
            ["", "api", _version, rest @ ..] => rest,
            ["", "apis", _group, _version, rest @ ..] => rest,
            _ => &[],
        };
        let (namespace, after_namespace) = match after_version {
            // These are subresources of a Namespace object, and not resources in that namespace.
            ["namespaces", _, "status" | "finalize"] => ("", after_version),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", after_version),
        };
        let (resource, name) = match after_namespace {
            [] => (String::new(), ""),
            [plural] => ((*plural).into(), ""),
            [plural, name] => ((*plural).into(), *name),
            [plural, name, subresource, ..] => (format!("{plural}/{subresource}"), *name),
        };
        Self {
            namespace,
            resource,
            name,
        }
    }
}

/// Returns the Kubernetes verb of an HTTP request, with `apply` for a server-side apply.
fn verb_of(request: &Parts, path: &ResourcePath<'_>) -> &'static str {
    let content_type = request.headers.get(http::header::CONTENT_TYPE);
    let is_apply = content_type.is_some_and(|media| media == "application/apply-patch+yaml");
    let query = request.uri.query().unwrap_or_default();
    let is_watch = query.split('&').any(|pair| pair == "watch=true");
    let is_collection = path.name.is_empty() && !path.resource.is_empty();
    match request.method {
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH if is_apply => "apply",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ if is_watch => "watch",
        _ if is_collection => "list",
        _ => "get",
    }
}

fn percent_decode(segment: &str) -> String {
    percent_encoding::percent_decode_str(segment)
        .decode_utf8_lossy()
        .into_owned()
}

/// Formats the request like `apply configmaps settings: 201`. The body is left out, because it may
/// hold the data of a Secret.
impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let request = format!("{} {} {}", self.verb, self.resource, self.name);
        f.write_str(request.trim_end())?;
        if let Some(code) = self.code {
            write!(f, ": {code}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
