//! Builds one request to the API server, and the errors that describe its failure.

use bytes::Bytes;
use http::{HeaderValue, Method, header};
use kube::{client::Body, core::Status};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::refusal::{classify, complete_status_paths, withhold_values};
use crate::{
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind},
};

/// One request to the API server. It also names the operation and the object in any error about the
/// request.
pub(crate) struct Call<'a> {
    /// The verb for error messages, as in "cannot `operation` ConfigMap default/settings".
    operation: &'static str,
    kind: &'a Kind,
    namespace: Option<&'a str>,
    /// The object's name, or `None` in a request for a whole collection.
    name: Option<&'a str>,
    /// The segments of a path that replaces the one which the kind and the name would give.
    path: Option<&'a [&'a str]>,
    method: Method,
    /// The value of the `Accept` header.
    accept: &'static str,
    subresource: Option<&'static str>,
    /// The URL-encoded query string, without the leading `?`.
    query: String,
    body: Option<Payload>,
    /// Runs just before the request goes out, and stops it by failing.
    check: Option<&'a Check<'a>>,
    /// Whether the request is sent again if the server is too busy to process it.
    may_resend: bool,
}

type Check<'a> = dyn Fn() -> Result<(), Error> + Sync + 'a;

/// The body of a request, with the value of its `Content-Type` header.
struct Payload {
    media_type: &'static str,
    bytes: Bytes,
}

impl<'a> Call<'a> {
    /// Starts a GET of the objects of `kind` in one namespace, or in all namespaces if `namespace`
    /// is `None`.
    pub(crate) fn collection(
        operation: &'static str,
        kind: &'a Kind,
        namespace: Option<&'a str>,
    ) -> Self {
        Self {
            operation,
            kind,
            namespace,
            name: None,
            path: None,
            method: Method::GET,
            accept: "application/json",
            subresource: None,
            query: String::new(),
            body: None,
            check: None,
            // Lists and watches have back-offs of their own.
            may_resend: !matches!(operation, "list" | "watch"),
        }
    }

    /// Starts a GET of one object.
    ///
    /// If [`sending`](Self::sending) changes the method to POST, the request goes to the object's
    /// collection, and the name appears only in errors. A POST to a subresource keeps the name.
    pub(crate) fn object(operation: &'static str, kind: &'a Kind, key: &'a Key) -> Self {
        Self {
            name: Some(key.name()),
            ..Self::collection(operation, kind, key.namespace())
        }
    }

    /// Starts a GET of the list of resources that the API server serves at the API version of
    /// `kind`. The plural of `kind` must be empty, so that the URL ends with the API version.
    pub(super) fn discovery(kind: &'a Kind) -> Self {
        Self::collection("discover", kind, None)
    }

    /// Sends the request to the path with these segments. The kind then appears only in errors.
    pub(super) fn at_path(self, segments: &'a [&'a str]) -> Self {
        Self {
            path: Some(segments),
            ..self
        }
    }

    /// Sends the request to a subresource, such as `status`, or to the main resource if
    /// `subresource` is `None`.
    pub(crate) fn subresource(self, subresource: Option<&'static str>) -> Self {
        Self {
            subresource,
            ..self
        }
    }

    /// Sets the `Accept` header, which is `application/json` by default.
    pub(crate) fn accepting(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    /// Returns the cluster that the request must go to, or `None` for the controller's own cluster.
    pub(super) fn cluster(&self) -> Option<&'a Cluster> {
        self.kind.cluster()
    }

    /// Makes the call fail unsent if `check` fails. A call may wait for its turn or be sent again, so
    /// `check` runs just before each time that the request goes out.
    pub(crate) fn checked_by(self, check: &'a Check<'a>) -> Self {
        Self {
            check: Some(check),
            ..self
        }
    }

    /// Makes a refusal by a busy server fail the call, which is otherwise sent again after a wait.
    pub(crate) fn without_resends(self) -> Self {
        Self {
            may_resend: false,
            ..self
        }
    }

    pub(super) fn may_resend(&self) -> bool {
        self.may_resend
    }

    pub(super) fn kind(&self) -> &Kind {
        self.kind
    }

    /// Returns `true` if the response may quote a Secret's values that the request holds.
    pub(super) fn writes_secret(&self) -> bool {
        self.kind.is_secret() && self.method != Method::GET
    }

    /// Appends a query parameter.
    pub(crate) fn param(mut self, name: &str, value: &str) -> Self {
        self.query.reserve(64);
        form_urlencoded::Serializer::for_suffix(&mut self.query, 0).append_pair(name, value);
        self
    }

    /// Sets the HTTP method and the body.
    pub(crate) fn sending(self, method: Method, media_type: &'static str, body: Vec<u8>) -> Self {
        Self {
            method,
            body: Some(Payload {
                media_type,
                bytes: body.into(),
            }),
            ..self
        }
    }

    /// Makes the request a server-side apply of the JSON in `text`.
    pub(crate) fn applying(self, text: String) -> Self {
        let body = escape_for_yaml(text);
        self.sending(Method::PATCH, "application/apply-patch+yaml", body.into())
    }

    /// Builds the HTTP request, which must be sent at once.
    ///
    /// Fails with [`ErrorKind::Usage`] if the name or the namespace cannot be part of a URL, and with
    /// the error of the call's [check](Self::checked_by).
    pub(super) fn request(&self) -> Result<http::Request<Body>, Error> {
        if let Some(check) = self.check {
            check()?;
        }
        let builder = http::Request::builder()
            .method(&self.method)
            .uri(self.uri()?)
            .header(header::ACCEPT, HeaderValue::from_static(self.accept));
        let request = match &self.body {
            Some(Payload { media_type, bytes }) => builder
                .header(header::CONTENT_TYPE, HeaderValue::from_static(media_type))
                .body(bytes.clone().into()),
            None => builder.body(Body::empty()),
        };
        request.map_err(|error| self.error(ErrorKind::Usage, error))
    }

    /// Returns the path and the query string of the request.
    fn uri(&self) -> Result<String, Error> {
        if let Some(segments) = self.path {
            let mut uri = String::new();
            for segment in segments {
                if alters_path(segment) {
                    let cause = "that is not a name that an API group or a version can have";
                    return Err(self.error(ErrorKind::Usage, cause));
                }
                push_segment(&mut uri, segment);
            }
            return Ok(uri);
        }
        // A create goes to the collection, and has the object's name only in its body.
        let name = if self.method == Method::POST && self.subresource.is_none() {
            None
        } else {
            self.name
        };
        if self.namespace.is_some_and(alters_path) || name.is_some_and(alters_path) {
            let cause = "that is not a name that an object can have";
            return Err(self.error(ErrorKind::Usage, cause).remedy(
                "give a name and a namespace that are not empty, `.` or `..`, and hold no `/`",
            ));
        }

        let mut uri = api_root(self.kind.api_version());
        if let Some(namespace) = self.namespace {
            push_segment(&mut uri, "namespaces");
            push_segment(&mut uri, namespace);
        }
        // The plural is empty in a discovery request.
        for segment in [Some(self.kind.plural()), name, self.subresource] {
            if let Some(segment) = segment
                && !segment.is_empty()
            {
                push_segment(&mut uri, segment);
            }
        }
        if !self.query.is_empty() {
            uri.push('?');
            uri.push_str(&self.query);
        }
        Ok(uri)
    }

    /// Counts the request in the metric `lapstrake_api_requests_total`. `code` is the response's
    /// status code, or `None` if no response came.
    pub(super) fn count(&self, code: Option<http::StatusCode>) {
        let verb = match self.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if matches!(self.operation, "list" | "watch" | "discover") => self.operation,
            _ => "get",
        };
        let code = match code {
            Some(code) => code.as_str().to_owned(),
            None => "none".to_owned(),
        };
        metrics::counter!(
            "lapstrake_api_requests_total",
            "verb" => verb,
            "kind" => self.kind.label(),
            "code" => code,
        )
        .increment(1);
    }

    /// Returns an error that names this request's operation, and its object or collection.
    pub(crate) fn error(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        Error::cannot(kind, self.operation, self.subject(), cause)
    }

    /// Returns the words that name the request's object or collection.
    pub(super) fn subject(&self) -> String {
        match (self.namespace, self.name) {
            (namespace, Some(name)) => format!("{} {}", self.kind, Key::new(namespace, name)),
            (Some(namespace), None) => format!("{:?} in namespace {namespace}", self.kind),
            (None, None) => format!("{:?}", self.kind),
        }
    }

    /// Returns the error for a request that got no response, or an incomplete or unreadable one.
    pub(crate) fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        self.error(
            ErrorKind::Unreachable,
            format!("no answer from the API server ({cause})"),
        )
        .remedy("check that the cluster is up and that the kubeconfig points to it")
    }

    /// Returns the error for a request that the API server refused with `status`. The error has the
    /// matching [`ErrorKind`], and advice on the fix if there is any.
    pub(crate) fn refused(&self, mut status: Status) -> Error {
        if self.subresource == Some("status") {
            complete_status_paths(&mut status, self.kind);
        }
        // Classifying reads the server's message, so it must come before the message is withheld.
        let (kind, remedy) = classify(&status, self.kind);
        if self.writes_secret() && matches!(status.code, 400 | 422 | 500) {
            withhold_values(&mut status);
        }
        let mut error = match kind {
            ErrorKind::UnknownKind => self.error(kind, "the server does not serve this kind"),
            _ => self.error(kind, format!("{} ({})", status.message, status.code)),
        };
        if let Some(remedy) = remedy {
            error = error.remedy(remedy);
        }
        error.with_status(status)
    }
}

/// Escapes the characters in `json` that would change its meaning if it were read as YAML.
///
/// The API server parses the body of a server-side apply as YAML. YAML rejects some characters that
/// JSON allows unescaped in a string, and treats some others as line breaks.
fn escape_for_yaml(json: String) -> String {
    // DEL is the only such character in ASCII, so most bodies need no scan character by character.
    let needs_escaping =
        json.contains('\u{7f}') || (!json.is_ascii() && json.contains(is_unsafe_in_yaml));
    if !needs_escaping {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe_in_yaml(c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn is_unsafe_in_yaml(c: char) -> bool {
    let is_control = ('\u{7f}'..='\u{9f}').contains(&c);
    let is_line_break = matches!(c, '\u{2028}' | '\u{2029}');
    let is_byte_order_mark_or_invalid = matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    is_control || is_line_break || is_byte_order_mark_or_invalid
}

/// Returns `true` if using `name` as a path segment would send the request to a different resource.
/// Percent-encoding cannot make such a name safe, because servers and proxies still resolve it as a
/// part of the path.
pub(crate) fn alters_path(name: &str) -> bool {
    matches!(name, "" | "." | "..") || name.contains('/')
}

/// Returns the path under which an API version is served, such as `/api/v1` or `/apis/apps/v1`.
fn api_root(api_version: &str) -> String {
    let mut path = String::with_capacity(192);
    path.push_str(if api_version.contains('/') {
        "/apis"
    } else {
        "/api"
    });
    for part in api_version.splitn(2, '/') {
        push_segment(&mut path, part);
    }
    path
}

/// Appends a slash and the percent-encoded `segment` to `path`.
fn push_segment(path: &mut String, segment: &str) {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b':');
    path.push('/');
    path.extend(utf8_percent_encode(segment, ESCAPED));
}
