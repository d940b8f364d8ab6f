//! Sends requests to a cluster's API server through kube's `Client`.
//!
//! This module does not use kube's `Api`, which hides things that the runtime needs: status codes,
//! the resourceVersion of a list, and objects that cannot be deserialized.

use std::{pin::pin, time::Duration};

use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::{client::Body, core::Status};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Call,
    congestion::{Resends, is_congestion},
    warnings,
};
use crate::{
    error::{Error, ErrorKind, error_chain},
    object::{Cluster, Key, Kind, Snapshot, Unauthorized},
    telemetry,
};

/// The time limit for a response's headers to arrive, and then again for its body. It applies even
/// if the user's client has no timeouts. The API server itself gives up after 60 s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);
/// How long health checks report a 401 response if no request succeeds after it. This is longer
/// than the longest default retry delay, five minutes, so the report lasts from retry to retry.
const UNAUTHORIZED_MEMORY: Duration = Duration::from_secs(360);

/// A successful response, with its whole body.
pub(crate) struct Reply {
    /// Whether the status code was 201 Created.
    pub(crate) created: bool,
    pub(crate) text: String,
    /// The texts of the `Warning` headers.
    pub(crate) warnings: Vec<String>,
}

impl Cluster {
    /// Sends `call`, and returns a successful response as soon as its headers arrive. Any other
    /// response becomes an error.
    ///
    /// If the call's kind belongs to another cluster, the request goes to that cluster. Once that
    /// cluster has been too busy for a request, each one waits for a slot. It holds the slot until
    /// its headers arrive, so an open watch holds none.
    pub(crate) async fn open(&self, call: &mut Call<'_>) -> Result<http::Response<Body>, Error> {
        let cluster = call.cluster().unwrap_or(self);
        let mut resends = Resends::default();
        loop {
            let mut slot = if cluster.is_urgent() {
                cluster.limiter().jump_queue()
            } else {
                cluster.limiter().acquire().await
            };
            let mut request = call.request()?;
            self.identify(request.headers_mut());
            telemetry::propagate(request.headers_mut());
            let sending = pin!(with_timeout(cluster.client().send(request)));
            let response = slot.hold_during(sending).await;
            call.count(response.as_ref().ok().map(http::Response::status));
            let response = response.map_err(|cause| call.unreachable(cause))?;
            warnings::report(cluster, call, response.headers());
            if response.status().is_success() {
                slot.admitted();
                *cluster.last_unauthorized().lock() = None;
                return Ok(response);
            }

            // Few requests fail, so boxing this future keeps the future of every request small.
            let refusal = Box::pin(cluster.read_refusal(call, response));
            let (error, is_congestion) = slot.hold_during(refusal).await;
            if !is_congestion {
                slot.admitted();
                return Err(error);
            }
            // Leader election has its own rhythm, and the others make room for its next attempt.
            if cluster.is_urgent() {
                slot.refused_urgent();
                return Err(error);
            }
            slot.refused();
            match resends.next_wait(error.retry_after()) {
                Some(wait) if call.may_resend() => sleep(wait).await,
                _ => return Err(error),
            }
        }
    }

    /// Returns the error for a failed response, and whether the server was too busy to process it.
    async fn read_refusal(&self, call: &Call<'_>, response: http::Response<Body>) -> (Error, bool) {
        let code = response.status();
        let retry_after = retry_after_seconds(response.headers());
        let body = with_timeout(response.into_body().collect_bytes())
            .await
            .unwrap_or_default();
        let status = parse_status(code, &body, retry_after);
        let is_congestion = is_congestion(&status, &body);
        let error = call.refused(status);
        if code == http::StatusCode::UNAUTHORIZED {
            *self.last_unauthorized().lock() = Some(Unauthorized {
                received_at: Instant::now(),
                error: error.duplicate(),
            });
        }
        (error, is_congestion)
    }

    /// Returns the error from a recent 401 Unauthorized response, unless a request has succeeded
    /// since that response.
    ///
    /// Health checks need this, because watches that are already open keep working after the
    /// credentials have expired or been revoked.
    pub(crate) fn recent_unauthorized(&self) -> Option<Error> {
        let last = self.last_unauthorized().lock();
        let unauthorized = last.as_ref()?;
        let is_recent = unauthorized.received_at.elapsed() < UNAUTHORIZED_MEMORY;
        is_recent.then(|| unauthorized.error.duplicate())
    }

    /// Sends `call`, and reads the whole body of a successful response. Any other response becomes
    /// an error.
    pub(crate) async fn send(&self, call: &mut Call<'_>) -> Result<Reply, Error> {
        let response = self.open(call).await?;
        let created = response.status() == http::StatusCode::CREATED;
        let warnings = warnings::texts(response.headers());
        let body = with_timeout(response.into_body().collect_bytes())
            .await
            .map_err(|cause| call.unreachable(cause))?;
        let text = String::from_utf8(body.into()).map_err(|error| call.unreachable(error))?;
        Ok(Reply {
            created,
            text,
            warnings,
        })
    }

    /// Reads one object from the API server. Returns `None` if the object does not exist.
    pub(crate) async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Snapshot>, Error> {
        let mut call = Call::object("get", kind, key);
        match self.send(&mut call).await {
            Ok(reply) => Snapshot::parse(kind, &reply.text)
                .map(Some)
                .map_err(|error| call.unreachable(error)),
            Err(error) if error.kind() == ErrorKind::Gone => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Finds the plural and the scope of the kind called `name` at `api_version`, which an untyped
    /// object does not state. A successful result is cached for the life of the `Cluster`.
    pub(crate) async fn discover(&self, api_version: &str, name: &str) -> Result<Kind, Error> {
        let id = (api_version.to_owned(), name.to_owned());
        if let Some(kind) = self.discovered().lock().get(&id) {
            return Ok(kind.clone());
        }
        let kind = self.discover_uncached(api_version, name).await?;
        self.discovered().lock().insert(id, kind.clone());
        Ok(kind)
    }

    /// Asks discovery whether `kind` has a subresource, such as `scale`.
    pub(crate) async fn has_subresource(&self, kind: &Kind, name: &str) -> Result<bool, Error> {
        let without_plural = Kind::new(kind.api_version(), kind.name(), "");
        let mut call = Call::discovery(&without_plural);
        let reply = kind.cluster().unwrap_or(self).send(&mut call).await?;
        let served: APIResourceList =
            serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))?;
        let wanted = format!("{}/{name}", kind.plural());
        Ok(served
            .resources
            .iter()
            .any(|resource| resource.name == wanted))
    }

    /// Asks the API server for the plural and the scope of a kind, without using the cache.
    ///
    /// Fails with [`ErrorKind::UnknownKind`] if the server does not serve the kind. Kubernetes lets
    /// every client use discovery, so the request needs no RBAC permission of its own.
    pub(crate) async fn discover_uncached(
        &self,
        api_version: &str,
        name: &str,
    ) -> Result<Kind, Error> {
        let without_plural = Kind::new(api_version, name, "");
        let mut call = Call::discovery(&without_plural);
        let reply = self.send(&mut call).await?;
        let served: APIResourceList =
            serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))?;
        // A subresource, such as `deployments/status`, can be listed with the same kind.
        let resource = served
            .resources
            .iter()
            .find(|resource| resource.kind == name && !resource.name.contains('/'));
        let Some(resource) = resource else {
            return Err(call.refused(Status::failure("", "NotFound").with_code(404)));
        };
        let kind = Kind::new(api_version, name, &resource.name);
        if resource.namespaced {
            Ok(kind)
        } else {
            Ok(kind.cluster_scoped())
        }
    }
}

/// Returns the value of the `Retry-After` header, if it is a number of seconds.
fn retry_after_seconds(headers: &http::HeaderMap) -> Option<u32> {
    let value = headers.get(http::header::RETRY_AFTER)?;
    value.to_str().ok()?.parse().ok()
}

/// Builds the `Status` of a failed response from its code, its body and its `Retry-After` header.
fn parse_status(code: http::StatusCode, body: &[u8], retry_after: Option<u32>) -> Status {
    // The body is plain text if it comes from a proxy, or if the API group is not served.
    let mut status = serde_json::from_slice(body)
        .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(body).trim(), ""));
    if let Some(seconds) = retry_after {
        if status.details.is_none() {
            // kube's `StatusDetails` does not implement `Default`.
            status.details = serde_json::from_str("{}").ok();
        }
        if let Some(details) = &mut status.details {
            details.retry_after_seconds = seconds;
        }
    }
    status.with_code(code.as_u16())
}

/// Runs `io` for at most [`REQUEST_TIMEOUT`], and turns its error or the timeout into a message.
///
/// This is not an `async fn`, because the future of an `async fn` would have room for `io` twice.
pub(super) fn with_timeout<T>(
    io: impl Future<Output = kube::Result<T>>,
) -> impl Future<Output = Result<T, String>> {
    timeout(REQUEST_TIMEOUT, io).map(|result| match result {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(kube::Error::Service(error))) => Err(error_chain(&*error)),
        Ok(Err(error)) => Err(error_chain(&error)),
        Err(_) => Err(format!("timed out after {REQUEST_TIMEOUT:?}")),
    })
}
