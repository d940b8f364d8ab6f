//! Answers one HTTP request: it finds the webhook, reads the body within limits, and contains faults.

use std::{
    io,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::activity::{Activity, Call};
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    webhook::endpoint::{Answer, Endpoint},
};

/// The most bytes that a body may have. That is room for two objects of the API server's own limit.
const MAX_BODY_BYTES: usize = 7 << 20;

/// The most bytes that the bodies of all unanswered requests may have together.
const MAX_BYTES_IN_FLIGHT: usize = 128 << 20;

/// How long a client may take to send a body.
const BODY_LIMIT: Duration = Duration::from_secs(10);

/// A webhook is cancelled this long before the API server would give up, so that the reason arrives.
const ANSWER_MARGIN: Duration = Duration::from_millis(250);

/// A failed TLS handshake is logged at most once in this period.
const HANDSHAKE_LOG_PERIOD: Duration = Duration::from_secs(60);

/// The webhooks of one server, and what its connections share.
pub(super) struct Router {
    routes: Vec<Route>,
    /// One permit for each byte of [`MAX_BYTES_IN_FLIGHT`].
    bytes: Semaphore,
    pub(super) keeps_alive: AtomicBool,
    handshake_logged_at: Mutex<Option<Instant>>,
}

struct Route {
    endpoint: Arc<dyn Endpoint>,
    activity: Arc<Activity>,
}

/// A request that gets no review in return. The API server applies the webhook's failure policy, and
/// gives the message to its client.
struct Refusal(StatusCode, String);

impl Router {
    pub(super) fn new(endpoints: Vec<Arc<dyn Endpoint>>) -> Self {
        let route = |endpoint: Arc<dyn Endpoint>| Route {
            activity: Arc::new(Activity::new(endpoint.path())),
            endpoint,
        };
        Self {
            routes: endpoints.into_iter().map(route).collect(),
            bytes: Semaphore::new(MAX_BYTES_IN_FLIGHT),
            keeps_alive: AtomicBool::new(true),
            handshake_logged_at: Mutex::default(),
        }
    }

    pub(super) fn activities(&self) -> Vec<Arc<Activity>> {
        let routes = self.routes.iter();
        routes.map(|route| route.activity.clone()).collect()
    }

    /// Returns how long the API server waits for the slowest of the webhooks.
    pub(super) fn longest_exchange(&self) -> Duration {
        let limits = self.routes.iter().map(|route| route.endpoint.time_limit());
        limits.max().unwrap_or_default()
    }

    /// Logs a handshake that the client has refused, which is how a wrong `caBundle` shows here. A
    /// client that only connects and leaves, as a TCP probe does, is no fault.
    pub(super) fn note_failed_handshake(&self, error: &io::Error) {
        let mut logged_at = self.handshake_logged_at.lock();
        let is_due = logged_at.is_none_or(|time| time.elapsed() >= HANDSHAKE_LOG_PERIOD);
        if error.kind() == io::ErrorKind::InvalidData && is_due {
            *logged_at = Some(Instant::now());
            tracing::warn!(%error, "a TLS handshake with the webhook server has failed");
        }
    }

    pub(super) async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, body) = match self.route(request).await {
            Ok(review) => (StatusCode::OK, review),
            Err(Refusal(status, message)) => {
                let body = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure",
                    "code": status.as_u16(), "message": message});
                (status, body.to_string().into_bytes())
            }
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        if !self.keeps_alive.load(Relaxed) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Vec<u8>, Refusal> {
        let path = request.uri().path();
        let Some(route) = self.routes.iter().find(|route| route.activity.path == path) else {
            let message = "this operator has no such webhook; apply its manifests again";
            return Err(Refusal(StatusCode::NOT_FOUND, message.into()));
        };
        if request.method() != Method::POST {
            let message = "a review must be sent with POST";
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, message.into()));
        }
        let mut call = route.activity.begin(request.headers());
        let span = call.span.clone();
        let answering = self.answer(&*route.endpoint, request.into_body(), &mut call);
        answering.instrument(span).await
    }

    async fn answer(
        &self,
        endpoint: &dyn Endpoint,
        body: Incoming,
        call: &mut Call<'_>,
    ) -> Result<Vec<u8>, Refusal> {
        let reading = timeout(BODY_LIMIT, self.read(body))
            .await
            .unwrap_or_else(|_| {
                let message = format!("the body has not arrived within {BODY_LIMIT:?}");
                Err(Refusal(StatusCode::REQUEST_TIMEOUT, message))
            });
        let accepting = reading.and_then(|(body, permit)| match endpoint.accept(&body) {
            Ok(accepted) => Ok((accepted, permit)),
            Err(error) => Err(Refusal(StatusCode::BAD_REQUEST, error.to_string())),
        });
        let (accepted, _permit) = accepting.inspect_err(|refusal| call.reject(&refusal.1))?;

        call.describe(&accepted);
        match contain(accepted.answer, endpoint.time_limit()).await {
            Ok(answer) => {
                call.finish(&answer);
                Ok(answer.body)
            }
            Err(error) => {
                call.fail(&*error);
                let message = error_chain(&*error);
                Err(Refusal(StatusCode::INTERNAL_SERVER_ERROR, message))
            }
        }
    }

    /// Reads a body, and returns it with the permit that counts it towards the bytes in flight.
    async fn read(
        &self,
        mut body: Incoming,
    ) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Refusal> {
        let too_large = || {
            let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
            Refusal(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        let mut held: Option<SemaphorePermit<'_>> = None;
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                let message = format!("the body is incomplete: {error}");
                Refusal(StatusCode::BAD_REQUEST, message)
            })?;
            let data = frame.into_data().unwrap_or_default();
            if bytes.len() + data.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            let permit = self
                .bytes
                .try_acquire_many(data.len() as u32)
                .map_err(|_| {
                    let message = "too many large reviews are being answered at once";
                    Refusal(StatusCode::SERVICE_UNAVAILABLE, message.into())
                })?;
            match &mut held {
                Some(held) => held.merge(permit),
                None => held = Some(permit),
            }
            bytes.extend_from_slice(&data);
        }
        Ok((bytes, held))
    }
}

/// Runs a webhook, and turns a panic or a late answer into an error.
async fn contain(answer: impl Future<Output = Result<Answer>>, limit: Duration) -> Result<Answer> {
    let answer = AssertUnwindSafe(answer).catch_unwind();
    match timeout(limit.saturating_sub(ANSWER_MARGIN), answer).await {
        Ok(Ok(result)) => result,
        Ok(Err(payload)) => Err(Error::from_panic(&*payload).into()),
        Err(_) => {
            let message = format!("the webhook has not answered within {limit:?}");
            Err(Error::new(ErrorKind::Layer, message).into())
        }
    }
}
