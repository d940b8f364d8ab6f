use std::fmt;

use http::{Method, request::Parts};
use serde_json::Value;

/// One request of the operator's, as [`Traffic`](super::Traffic) records it. Parts that do not apply are empty.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Exchange {
    /// `get`, `list`, `watch`, `create`, `update`, `apply`, `patch` or `delete`.
    pub verb: &'static str,
    /// The plural, with any subresource, as in an RBAC rule: `deployments`, or `deployments/status`.
    pub resource: String,
    /// The namespace.
    pub namespace: String,
    /// The name in the URL.
    pub name: String,
    /// The query string.
    pub query: String,
    /// The body.
    pub body: Value,
    /// The status code that the operator got, once it has.
    pub code: Option<u16>,
}

impl Exchange {
    pub(super) fn new(request: &Parts, body: &[u8]) -> Self {
        let decode = |segment| {
            percent_encoding::percent_decode_str(segment)
                .decode_utf8_lossy()
                .into_owned()
        };
        let segments: Vec<&str> = request.uri.path().split('/').collect();
        let below_version = match segments.as_slice() {
            ["", "api", _, rest @ ..] | ["", "apis", _, _, rest @ ..] => rest,
            _ => &[],
        };
        let (namespace, rest) = match below_version {
            ["namespaces", _, "status" | "finalize"] => ("", below_version),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", below_version),
        };
        let (resource, name) = match rest {
            [] => (String::new(), ""),
            [plural] => ((*plural).into(), ""),
            [plural, name] => ((*plural).into(), *name),
            [plural, name, subresource, ..] => (format!("{plural}/{subresource}"), *name),
        };
        let query = request.uri.query().unwrap_or_default();
        let is_apply = request
            .headers
            .get(http::header::CONTENT_TYPE)
            .is_some_and(|media| media == "application/apply-patch+yaml");
        let verb = match request.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH if is_apply => "apply",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if query.split('&').any(|pair| pair == "watch=true") => "watch",
            _ if name.is_empty() && !resource.is_empty() => "list",
            _ => "get",
        };
        let body = serde_json::from_slice(body).unwrap_or_default();
        Self {
            verb,
            resource,
            namespace: decode(namespace),
            name: decode(name),
            query: query.into(),
            body,
            code: None,
        }
    }

    /// Whether it has this verb and this resource.
    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    /// Whether it is anything but a get, a list or a watch.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }
}

/// As in `apply configmaps settings: 201`. The body is left out, since it may be a Secret's.
impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{} {} {}", self.verb, self.resource, self.name).trim_end())?;
        self.code.map_or(Ok(()), |code| write!(f, ": {code}"))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
