//! Requests to one API server, over kube's client. kube's `Api` hides what the runtime needs: status codes, a
//! list's version, and objects that do not decode.

use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResourceList, ListMeta};
use kube::{
    client::Body,
    core::{Status, response::StatusDetails},
};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

use super::Call;
use crate::{
    error::{Error, ErrorKind, Recourse, error_chain},
    object::{Cluster, Key, Kind, Received, Snapshot, Version},
    telemetry,
};

/// Bounds each half of a request, whatever client the user brought. The server gives up after 60 s itself.
const REQUEST_LIMIT: Duration = Duration::from_secs(65);
/// Longer than the longest standard retry.
const REFUSAL_MEMORY: Duration = Duration::from_secs(360);
const PAGE_SIZE: &str = "500";
const PAGE_RETRIES: u32 = 4;

/// A successful answer.
pub(crate) struct Reply {
    pub(crate) created: bool,
    pub(crate) text: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<Received<'a>>>,
}

impl Cluster {
    /// Sends a call, to its kind's cluster if that is another, and returns a successful response with its body still to come.
    pub(crate) async fn open(&self, call: &mut Call<'_>) -> Result<http::Response<Body>, Error> {
        let mut request = call.take_request()?;
        telemetry::propagate(request.headers_mut());
        let cluster = call.cluster().unwrap_or(self);
        let response = within_limit(cluster.client().send(request)).await;
        call.count(response.as_ref().ok().map(http::Response::status));
        let response = response.map_err(|cause| call.unreachable(cause))?;
        let code = response.status();
        if code.is_success() {
            cluster.last_unauthorized().lock().take();
            return Ok(response);
        }
        let asked = response
            .headers()
            .get(http::header::RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let body = within_limit(response.into_body().collect_bytes())
            .await
            .unwrap_or_default();
        // An unknown group, and a proxy, answer in plain text.
        let mut status = serde_json::from_slice(&body)
            .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(&body).trim(), ""));
        if let Some(seconds) = asked {
            let none = || serde_json::from_str("{}").ok();
            status.details = status.details.or_else(none).map(|details| StatusDetails {
                retry_after_seconds: seconds,
                ..details
            });
        }
        let error = call.refused(status.with_code(code.as_u16()));
        if code == http::StatusCode::UNAUTHORIZED {
            *cluster.last_unauthorized().lock() = Some((Instant::now(), error.duplicate()));
        }
        Err(error)
    }

    /// The 401 that the last answer was, if it is recent. Open watches go on whatever becomes of the credentials.
    pub(crate) fn refusal(&self) -> Option<Error> {
        self.last_unauthorized()
            .lock()
            .as_ref()
            .filter(|(at, _)| at.elapsed() < REFUSAL_MEMORY)
            .map(|(_, error)| error.duplicate())
    }

    pub(crate) async fn send(&self, call: &mut Call<'_>) -> Result<Reply, Error> {
        let response = self.open(call).await?;
        let created = response.status() == http::StatusCode::CREATED;
        let body = within_limit(response.into_body().collect_bytes())
            .await
            .map_err(|cause| call.unreachable(cause))?;
        let text = String::from_utf8(body.into()).map_err(|error| call.unreachable(error))?;
        Ok(Reply { created, text })
    }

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

    /// Lists in pages, handing each object to `each`, and returns the version that all pages were read at.
    ///
    /// It names no version, so the server answers with its latest state and a cache never goes back in time.
    pub(crate) async fn list<'a>(
        &self,
        kind: &Kind,
        request: impl Fn() -> Call<'a>,
        paged: bool,
        mut each: impl FnMut(Snapshot),
    ) -> Result<Version, Error> {
        let (mut token, mut failures): (Option<String>, _) = (None, 0);
        loop {
            let mut call = if paged {
                request().param("limit", PAGE_SIZE)
            } else {
                request()
            };
            if let Some(token) = &token {
                call = call.param("continue", token);
            }
            let reply = match self.send(&mut call).await {
                // With many pages, a list that began again at each failure would never end.
                Err(error)
                    if token.is_some()
                        && failures < PAGE_RETRIES
                        && error.recourse() == Recourse::RetrySoon
                        && error.code() != Some(410) =>
                {
                    failures += 1;
                    sleep(
                        error.retry_after()
                            + Duration::from_millis(fastrand::u64(50..100) << failures),
                    )
                    .await;
                    continue;
                }
                reply => reply?,
            };
            failures = 0;
            let page: Page<'_> =
                serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))?;
            for item in page.items.unwrap_or_default() {
                each(Snapshot::new(kind, &item).map_err(|error| call.unreachable(error))?);
            }
            token = page.metadata.continue_.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(page
                    .metadata
                    .resource_version
                    .unwrap_or_default()
                    .as_str()
                    .into());
            }
        }
    }

    /// Finds the plural and the scope of a kind that an untyped object names.
    pub(crate) async fn discover(&self, api_version: &str, name: &str) -> Result<Kind, Error> {
        let id = (api_version.to_owned(), name.to_owned());
        if let Some(kind) = self.discovered().lock().get(&id) {
            return Ok(kind.clone());
        }
        let kind = self.discover_afresh(api_version, name).await?;
        self.discovered().lock().insert(id, kind.clone());
        Ok(kind)
    }

    /// Fails with `UnknownKind` if the kind is not served. Every client may ask this.
    pub(crate) async fn discover_afresh(
        &self,
        api_version: &str,
        name: &str,
    ) -> Result<Kind, Error> {
        let unknown = Kind::new(api_version, name, "");
        let mut call = Call::discovery(&unknown);
        let reply = self.send(&mut call).await?;
        let served: APIResourceList =
            serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))?;
        let resource = served
            .resources
            .iter()
            .find(|resource| resource.kind == name && !resource.name.contains('/'));
        let resource =
            resource.ok_or_else(|| call.refused(Status::failure("", "NotFound").with_code(404)))?;
        let kind = Kind::new(api_version, name, &resource.name);
        Ok(if resource.namespaced {
            kind
        } else {
            kind.cluster_scoped()
        })
    }
}

/// Not an `async fn`, whose future would hold `io` twice.
fn within_limit<T>(
    io: impl Future<Output = kube::Result<T>>,
) -> impl Future<Output = Result<T, String>> {
    timeout(REQUEST_LIMIT, io).map(|ended| match ended {
        Ok(Err(kube::Error::Service(error))) => Err(error_chain(&*error)),
        Ok(result) => result.map_err(|error| error_chain(&error)),
        Err(_) => Err(format!("timed out after {REQUEST_LIMIT:?}")),
    })
}
