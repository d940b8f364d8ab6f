use std::fmt::Write as _;

use http::{HeaderValue, Method, header};
use kube::{client::Body, core::Status};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind},
};

/// One request to the API server, with what an error about it must say.
pub(crate) struct Call<'a> {
    operation: &'static str,
    kind: &'a Kind,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    method: Method,
    accept: &'static str,
    subresource: Option<&'static str>,
    query: String,
    body: Option<(&'static str, Vec<u8>)>,
}

impl<'a> Call<'a> {
    /// A GET of the objects of a kind, in one namespace or in all.
    pub(crate) fn collection(
        operation: &'static str,
        kind: &'a Kind,
        namespace: Option<&'a str>,
    ) -> Self {
        let query = String::new();
        Self {
            operation,
            kind,
            namespace,
            name: None,
            method: Method::GET,
            accept: "application/json",
            subresource: None,
            query,
            body: None,
        }
    }

    /// A GET of one object. A POST goes to its collection.
    pub(crate) fn object(operation: &'static str, kind: &'a Kind, key: &'a Key) -> Self {
        Self {
            name: Some(key.name()),
            ..Self::collection(operation, kind, key.namespace())
        }
    }

    /// A GET of the resources at the API version of a kind whose plural is not known yet, and so is empty.
    pub(super) fn discovery(kind: &'a Kind) -> Self {
        Self::collection("discover", kind, None)
    }

    pub(crate) fn subresource(self, subresource: Option<&'static str>) -> Self {
        Self {
            subresource,
            ..self
        }
    }

    pub(crate) fn accepting(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    pub(super) fn cluster(&self) -> Option<&'a Cluster> {
        self.kind.cluster()
    }

    pub(crate) fn param(mut self, name: &str, value: &str) -> Self {
        self.query.reserve(64);
        form_urlencoded::Serializer::for_suffix(&mut self.query, 0).append_pair(name, value);
        self
    }

    pub(crate) fn sending(self, method: Method, media_type: &'static str, body: Vec<u8>) -> Self {
        Self {
            method,
            body: Some((media_type, body)),
            ..self
        }
    }

    /// The server reads an apply as YAML, which refuses some characters that JSON lets stand raw, and takes others
    /// for line breaks.
    pub(crate) fn applying(self, mut text: String) -> Self {
        let is_unsafe = |c: char| {
            matches!(
                c,
                '\u{7f}'
                    ..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
            )
        };
        if text.contains('\u{7f}') || !text.is_ascii() && text.contains(is_unsafe) {
            text = text
                .chars()
                .map(|c| {
                    if is_unsafe(c) {
                        format!("\\u{:04x}", u32::from(c))
                    } else {
                        c.into()
                    }
                })
                .collect();
        }
        self.sending(Method::PATCH, "application/apply-patch+yaml", text.into())
    }

    pub(super) fn take_request(&mut self) -> Result<http::Request<Body>, Error> {
        let name = self.name.filter(|_| self.method != Method::POST);
        // Escaping cannot help these: servers and proxies resolve them as parts of the path.
        if [self.namespace, name]
            .into_iter()
            .flatten()
            .any(|part| matches!(part, "" | "." | "..") || part.contains('/'))
        {
            return Err(self
                .error(
                    ErrorKind::Usage,
                    "that is not a name that an object can have",
                )
                .remedy(
                    "give a name and a namespace that are not empty, `.` or `..`, and hold no `/`",
                ));
        }
        let mut uri = api_root(self.kind.api_version());
        let parts = [
            self.namespace.map(|_| "namespaces"),
            self.namespace,
            Some(self.kind.plural()),
            name,
            self.subresource,
        ];
        for part in parts.into_iter().flatten().filter(|part| !part.is_empty()) {
            push_segment(&mut uri, part);
        }
        if !self.query.is_empty() {
            uri.extend(["?", &self.query]);
        }
        let request = http::Request::builder()
            .method(&self.method)
            .uri(uri)
            .header(header::ACCEPT, HeaderValue::from_static(self.accept));
        match self.body.take() {
            Some((media_type, body)) => request
                .header(header::CONTENT_TYPE, HeaderValue::from_static(media_type))
                .body(body.into()),
            None => request.body(Body::empty()),
        }
        .map_err(|error| self.error(ErrorKind::Usage, error))
    }

    /// `code` is `None` if no answer came.
    pub(super) fn count(&self, code: Option<http::StatusCode>) {
        let verb = match self.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if matches!(self.operation, "list" | "watch" | "discover") => self.operation,
            _ => "get",
        };
        let code = code.map_or_else(|| "none".into(), |code| code.as_str().to_owned());
        metrics::counter!("lapstrake_api_requests_total", "verb" => verb, "kind" => self.kind.label(), "code" => code)
            .increment(1);
    }

    pub(crate) fn error(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        let object = match (self.namespace, self.name) {
            (namespace, Some(name)) => format!("{} {}", self.kind, Key::new(namespace, name)),
            (Some(namespace), None) => format!("{:?} in namespace {namespace}", self.kind),
            (None, None) => format!("{:?}", self.kind),
        };
        Error::cannot(kind, self.operation, object, cause)
    }

    pub(crate) fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        self.error(
            ErrorKind::Unreachable,
            format!("no answer from the API server ({cause})"),
        )
        .remedy("check that the cluster is up and that the kubeconfig points to it")
    }

    /// Sorts the server's refusal, and adds the remedy.
    pub(crate) fn refused(&self, mut status: Status) -> Error {
        let details = status.details.as_ref();
        let has_cause = |reason| {
            details.is_some_and(|details| details.causes.iter().any(|cause| cause.reason == reason))
        };
        // etcd's and gRPC's limits come back as a plain 500; those on data and on annotations as a 422.
        let too_large = status.code == 413
            || status.code == 500
                && ["request is too large", "ResourceExhausted"]
                    .iter()
                    .any(|text| status.message.contains(text))
            || has_cause("FieldValueTooLong")
                && ["1048576 bytes", "262144 bytes"]
                    .iter()
                    .any(|limit| status.message.contains(limit));
        let missing = details
            .filter(|details| !details.name.is_empty())
            .map(|details| details.kind.as_str());
        let (kind, remedy) = match status.code {
            _ if too_large => (
                ErrorKind::TooLarge,
                "split the object, or keep the bulk of it outside the cluster",
            ),
            401 => (ErrorKind::Forbidden, "renew the credentials"),
            403 if status.message.contains(" cannot ") => (
                ErrorKind::Forbidden,
                "grant that right in a Role or ClusterRole",
            ),
            403 => (ErrorKind::Forbidden, ""),
            404 if missing.is_none() => (
                ErrorKind::UnknownKind,
                "install its CRD, or check the group and version",
            ),
            404 if missing == Some(self.kind.plural()) => (ErrorKind::Gone, ""),
            409 if status.is_already_exists() => (
                ErrorKind::AlreadyExists,
                "use `apply` to create or change it",
            ),
            409 if has_cause("FieldManagerConflict") => (
                ErrorKind::Conflict,
                "leave those fields out, or force the apply",
            ),
            409 => (ErrorKind::Conflict, "read it again and repeat the change"),
            _ => (ErrorKind::Api, ""),
        };
        if self.kind.is_secret()
            && self.method != Method::GET
            && matches!(status.code, 400 | 422 | 500)
        {
            withhold_values(&mut status);
        }
        let error = match kind {
            ErrorKind::UnknownKind => self.error(kind, "the server does not serve this kind"),
            _ => self.error(kind, format!("{} ({})", status.message, status.code)),
        };
        if remedy.is_empty() {
            error
        } else {
            error.remedy(remedy)
        }
        .with_status(status)
    }
}

/// The server quotes what it could not parse or would not accept. For a Secret, keep only where and why.
fn withhold_values(status: &mut Status) {
    status.message = "the server refused it, in words that may quote its values".into();
    for cause in status
        .details
        .iter_mut()
        .flat_map(|details| &mut details.causes)
    {
        cause.message.clear();
        _ = write!(status.message, ", {} at `{}`", cause.reason, cause.field);
    }
}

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

fn push_segment(path: &mut String, segment: &str) {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b':');
    path.push('/');
    path.extend(utf8_percent_encode(segment, ESCAPED));
}
