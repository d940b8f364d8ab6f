//! Opens one connection, and sends requests on it in the HTTP version that the server has chosen.

use std::{
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    task::{self, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper_util::{client::legacy::connect::Connection as _, rt::TokioIo};
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::{
    Request, Response,
    connector::{Http1, is_tls_failure},
    credentials::{Credentials, Identity},
    http2::{Data, Http2},
    timeouts::{Timeouts, timed_out},
};
use crate::error::Result;

/// The most concurrent requests on one HTTP/2 connection, however many the server allows. This
/// limits how many watches have to start over when one connection is lost.
const MAX_STREAMS: usize = 90;

/// The body of a response, in either HTTP version.
pub(super) enum Incoming {
    Http2(Data),
    Http1(UnsyncBoxBody<Bytes, BoxError>),
}

impl Incoming {
    pub(super) fn poll_frame(
        &mut self,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        match self {
            Self::Http2(data) => data.poll_frame(task),
            Self::Http1(body) => Pin::new(body).poll_frame(task),
        }
    }
}

/// Why a request has got no response.
pub(super) enum Failure {
    /// The connection was closing, and no part of the request has left this process.
    NotSent(BoxError),
    /// The server has said that it has not processed the request, and never will.
    Unprocessed(BoxError),
    /// The server may have processed the request, or sending it again would not help.
    Other(BoxError),
}

/// An open connection to the server.
pub(super) struct Link {
    protocol: Protocol,
    /// The credentials that were current when the connection was opened.
    pub(super) identity: Arc<Identity>,
    pub(super) liveness: Arc<Liveness>,
    /// When the connection was opened, or last passed a check or carried a stored write.
    trusted_at: Mutex<Instant>,
}

enum Protocol {
    Http2(Http2),
    /// A whole pool of connections to a server or gateway that lacks HTTP/2.
    Http1(Box<Http1>),
}

/// Why a connection could not be opened.
struct OpenFailure {
    error: BoxError,
    /// Whether newer certificates could be the cure.
    may_be_certificates: bool,
}

impl Link {
    /// Opens a connection. If the handshake fails, this reads the credentials again and tries once
    /// more, because the client's certificate or the server's CA may have been rotated.
    pub(super) async fn open(credentials: &Arc<Credentials>, limit: Duration) -> Result<Self> {
        let mut may_reload = true;
        loop {
            let outcome = timeout(limit, Self::handshake(credentials.identity())).await;
            let failure = match outcome.map_err(|_| timed_out("connecting", limit))? {
                Ok(link) => return Ok(link),
                Err(failure) => failure,
            };
            if !(failure.may_be_certificates && may_reload && credentials.reload().await) {
                return Err(failure.error);
            }
            may_reload = false;
        }
    }

    async fn handshake(identity: Arc<Identity>) -> Result<Self, OpenFailure> {
        let socket = identity.connector.connect().await;
        let socket = socket.map_err(|error| OpenFailure {
            may_be_certificates: is_tls_failure(&*error),
            error,
        })?;
        let liveness = Arc::new(Liveness::new());
        let protocol = if socket.connected().is_negotiated_h2() {
            let http2 = Http2::open(TokioIo::new(socket), liveness.clone()).await;
            // A server that rejects our certificate closes the socket at this point, and the reset
            // can overtake the TLS alert that says why.
            Protocol::Http2(http2.map_err(|error| OpenFailure {
                error,
                may_be_certificates: true,
            })?)
        } else {
            // `socket` is dropped, and hyper opens connections of its own.
            Protocol::Http1(identity.connector.http1().into())
        };
        Ok(Self {
            protocol,
            identity,
            liveness,
            trusted_at: Mutex::new(Instant::now()),
        })
    }

    /// Returns how many requests may be open at once. One stream is left over for the monitor's
    /// check, unless the server allows only one.
    pub(super) fn capacity(&self) -> usize {
        match &self.protocol {
            Protocol::Http2(http2) => match http2.stream_limit() {
                limit @ (0 | 1) => limit,
                limit => MAX_STREAMS.min(limit - 1),
            },
            Protocol::Http1(_) => usize::MAX,
        }
    }

    /// Returns `true` if one more request would be sent at once, beside `open` others.
    pub(super) fn can_send_beside(&self, open: usize) -> bool {
        match &self.protocol {
            Protocol::Http2(http2) => http2.accepts_requests() && open < http2.stream_limit(),
            Protocol::Http1(_) => true,
        }
    }

    pub(super) fn is_http1(&self) -> bool {
        matches!(self.protocol, Protocol::Http1(_))
    }

    /// Records that nothing speaks against the server at this moment.
    pub(super) fn trust(&self) {
        *self.trusted_at.lock() = Instant::now();
    }

    pub(super) fn trusted_at(&self) -> Instant {
        *self.trusted_at.lock()
    }

    /// Sends `request` once, and returns the response as soon as its headers arrive.
    pub(super) async fn send(
        &self,
        request: &Request,
        timeouts: Timeouts,
    ) -> Result<http::Response<Incoming>, Failure> {
        let outcome = match &self.protocol {
            Protocol::Http2(http2) => {
                let response = http2.send(request, timeouts.write).await;
                response.map(|response| response.map(Incoming::Http2))
            }
            Protocol::Http1(pool) => {
                let closed = &self.liveness.closed;
                match Box::pin(closed.run_until_cancelled(send_http1(pool, request))).await {
                    Some(Ok(response)) => Ok(response.map(Incoming::Http1)),
                    Some(Err(error)) => Err(Failure::Other(error)),
                    None => Err(Failure::Other("the connection was closed".into())),
                }
            }
        };
        outcome.map_err(|failure| match failure {
            Failure::Other(error) => Failure::Other(self.liveness.explain(error)),
            other => other,
        })
    }
}

/// Sends `request` over HTTP/1.1. If a kept connection turns out to be closed before the request is
/// written to it, hyper uses another.
pub(super) async fn send_http1(pool: &Http1, request: &Request) -> Result<Response> {
    let response = pool.request(request.clone().map(Body::from)).await?;
    Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
}

/// What a connection's tasks and its responses know about whether the connection is still of use.
pub(super) struct Liveness {
    frames_received: AtomicU64,
    reason_for_closing: OnceLock<&'static str>,
    /// Cancelled when we close the connection, which makes all its requests fail.
    pub(super) closed: CancellationToken,
    /// Cancelled when the connection's watches must end, and also when it is closed.
    pub(super) leaving: CancellationToken,
}

impl Liveness {
    fn new() -> Self {
        let closed = CancellationToken::new();
        Self {
            frames_received: AtomicU64::new(0),
            reason_for_closing: OnceLock::new(),
            leaving: closed.child_token(),
            closed,
        }
    }

    /// Returns how many frames of response bodies have been read from the connection.
    pub(super) fn frames_received(&self) -> u64 {
        self.frames_received.load(Ordering::Relaxed)
    }

    pub(super) fn count_frame(&self) {
        self.frames_received.fetch_add(1, Ordering::Relaxed);
    }

    /// Closes the connection. Its open requests fail with `reason`.
    pub(super) fn close(&self, reason: &'static str) {
        _ = self.reason_for_closing.set(reason);
        self.closed.cancel();
    }

    pub(super) fn reason_for_closing(&self) -> Option<&'static str> {
        self.reason_for_closing.get().copied()
    }

    /// Replaces a request's error with our reason for closing the connection, if we have closed it.
    /// The error itself would only report a closed connection.
    pub(super) fn explain(&self, error: BoxError) -> BoxError {
        self.reason_for_closing().map_or(error, BoxError::from)
    }
}
