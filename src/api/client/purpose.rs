//! Tells from a request's method and URL how the client must treat it.

use http::{Method, Uri, header};

/// What a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Watch,
    List,
    /// A log that is followed. It may be silent like a watch, but it cannot be resumed.
    Follow,
    /// Any other GET.
    Read,
    /// A write whose success proves that the server can reach etcd.
    StoredWrite,
    /// A write that can succeed without the main etcd cluster, such as a dry run.
    OtherWrite,
    /// A request that takes over its connection, as `exec`, `attach` and `portforward` do.
    Upgrade,
}

impl Purpose {
    /// Classifies a request whose URL does not yet have the server's address and path prefix.
    pub(super) fn of<B>(request: &http::Request<B>) -> Self {
        let uri = request.uri();
        if request.headers().contains_key(header::UPGRADE) {
            return Self::Upgrade;
        }
        let target = Target::of(uri);
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            // Reviews are never stored, and Events are often kept in an etcd cluster of their own.
            let is_stored = target.is_some_and(|target| {
                target.resource != "events"
                    && !target.resource.ends_with("reviews")
                    && !matches!(target.subresource, Some("proxy" | "token"))
            });
            return if is_stored && parameter(uri, "dryRun").is_none() {
                Self::StoredWrite
            } else {
                Self::OtherWrite
            };
        }
        // The API server takes every value but these two for true.
        let is_on = |name| {
            parameter(uri, name).is_some_and(|it| it != "0" && !it.eq_ignore_ascii_case("false"))
        };
        match target {
            // The deprecated form of a watch has `watch` before the resource in its path.
            Some(target) if target.resource == "watch" => Self::Watch,
            Some(target) if target.name.is_none() && is_on("watch") => Self::Watch,
            Some(target) if target.name.is_none() => Self::List,
            Some(target) if target.subresource == Some("proxy") || is_on("follow") => Self::Follow,
            _ => Self::Read,
        }
    }

    pub(super) fn is_write(self) -> bool {
        matches!(self, Self::StoredWrite | Self::OtherWrite)
    }
}

/// The part of a resource's URL that follows the API version and the namespace.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    resource: &'a str,
    name: Option<&'a str>,
    pub(super) subresource: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// Returns `None` if `uri` names no resource, as with `/readyz` and discovery.
    pub(super) fn of(uri: &'a Uri) -> Option<Self> {
        let mut segments = uri.path().split('/').filter(|segment| !segment.is_empty());
        match segments.next()? {
            "api" => segments.next()?,
            "apis" => segments.nth(1)?,
            _ => return None,
        };
        let mut resource = segments.next()?;
        let mut name = segments.next();
        let mut subresource = segments.next();
        if resource == "namespaces"
            && let Some(inner) = subresource.filter(|it| !matches!(*it, "status" | "finalize"))
        {
            resource = inner;
            name = segments.next();
            subresource = segments.next();
        }
        Some(Self {
            resource,
            name,
            subresource,
        })
    }
}

/// Returns the value of a query parameter, still percent-encoded.
pub(super) fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<&'a str> {
    uri.query()?.split('&').find_map(|pair| {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        (key == name).then_some(value)
    })
}

#[cfg(test)]
mod tests {
    use super::{Purpose::*, *};

    #[test]
    fn requests_are_told_apart_by_method_path_and_query() {
        for (line, expected) in [
            ("GET /api/v1/namespaces", List),
            ("GET /api/v1/namespaces/a", Read),
            ("GET /api/v1/namespaces/a/status", Read),
            ("GET /api/v1/namespaces/a/pods?&limit=5", List),
            ("GET /apis/apps/v1/deployments?watch=false", List),
            ("GET /apis/apps/v1/deployments?labelSelector=watch", List),
            ("GET /apis/apps/v1/deployments?&watch=true", Watch),
            ("GET /api/v1/namespaces/a/pods?watch=1", Watch),
            ("GET /api/v1/watch/pods", Watch),
            ("GET /api/v1/namespaces/a/pods/b/log?follow=true", Follow),
            ("GET /api/v1/namespaces/a/pods/b/log", Read),
            ("GET /apis/apps/v1", Read),
            ("GET /readyz", Read),
            ("PATCH /api/v1/namespaces/a/pods/events", StoredWrite),
            ("PATCH /api/v1/namespaces/a/pods/b?dryRun=All", OtherWrite),
            ("POST /api/v1/namespaces/a/events", OtherWrite),
            ("POST /api/v1/nodes/a/proxy/run", OtherWrite),
            (
                "POST /apis/authentication.k8s.io/v1/tokenreviews",
                OtherWrite,
            ),
        ] {
            let (method, uri) = line.split_once(' ').unwrap();
            let request = http::Request::builder().method(method).uri(uri).body(());
            assert_eq!(Purpose::of(&request.unwrap()), expected, "{line}");
        }
    }
}
