//! Sends requests on one HTTP/2 connection, and pings the server to detect a dead connection.
//!
//! This module uses the h2 crate directly. hyper's client would pass each request through two more
//! tasks, which costs about a tenth of an operator's CPU time.

use std::{
    future::pending,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{self, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, RecvStream, client::SendRequest};
use http_body::Frame;
use http_body_util::BodyExt;
use kube::client::Body;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tower::BoxError;

use super::{
    connections::Response,
    pace::{Pace, Paced},
};
use crate::error::Result;

/// The time between the reply to one ping and the next ping.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// The connection is closed if neither the reply to a ping nor any data arrives for this long.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The flow-control window of one stream: how many bytes the server may send ahead of our reading.
const STREAM_WINDOW: u32 = 2 << 20;
/// The flow-control window that all streams share. It is much larger than [`STREAM_WINDOW`], so
/// that one stream that nobody reads cannot stall the other streams.
const CONNECTION_WINDOW: u32 = 16 << 20;

/// A handle for sending requests on one HTTP/2 connection, which a background task drives.
pub(super) struct Http2 {
    sender: SendRequest<Bytes>,
    liveness: Arc<Liveness>,
    pace: Arc<Pace>,
}

/// What is known about whether the server is still there. The connection's background task shares
/// this with the requests on the connection.
#[derive(Default)]
struct Liveness {
    /// Whether response data has arrived since the ping loop last cleared this flag. On a slow
    /// link, the reply to a ping can wait behind a large list, so data also counts as a reply.
    received_data: AtomicBool,
    /// Whether the connection was closed because the server stopped answering pings.
    ping_timed_out: AtomicBool,
}

impl Http2 {
    /// Performs the HTTP/2 handshake on `io`, and spawns the task that drives the connection.
    ///
    /// The connection stays open until it fails, or until the returned handle and the bodies of all
    /// its responses have been dropped.
    pub(super) async fn open(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self, h2::Error> {
        let mut settings = h2::client::Builder::new();
        settings
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false);
        let pace = Arc::<Pace>::default();
        let (sender, mut connection) = settings.handshake(Paced::new(io, pace.clone())).await?;
        let pings = connection.ping_pong();
        let liveness = Arc::<Liveness>::default();
        let task_liveness = liveness.clone();
        tokio::spawn(async move {
            // `connection` is only borrowed here, so it is dropped after the flag is set. The
            // requests that fail when it is dropped can then report the reason.
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = ping_until_timeout(pings, &task_liveness) => {
                    task_liveness.ping_timed_out.store(true, Ordering::Relaxed);
                }
            }
        });
        Ok(Self {
            sender,
            liveness,
            pace,
        })
    }

    /// Returns `false` if the connection has failed, or if the server has sent a GOAWAY frame.
    pub(super) fn accepts_requests(&self) -> bool {
        let mut task = task::Context::from_waker(Waker::noop());
        let readiness = self.sender.clone().poll_ready(&mut task);
        matches!(readiness, Poll::Ready(Ok(())))
    }

    /// Sends `request`, and returns the response as soon as its headers arrive.
    ///
    /// `stream_token` is kept until the response's body is dropped, which lets the caller count the
    /// streams that are open.
    pub(super) async fn send(
        &self,
        request: http::Request<Body>,
        stream_token: impl Unpin + Send + 'static,
    ) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        // Only writes count towards pausing the socket's reads. The response to a list arrives in
        // many parts, and pauses between those parts would slow it down.
        let _in_flight = if head.method == http::Method::GET {
            None
        } else {
            Some(self.pace.begin_write())
        };
        if !body.is_empty() {
            head.headers
                .insert(http::header::CONTENT_LENGTH, body.len().into());
        }
        let (response, mut upload) = self
            .sender
            .clone()
            .send_request(http::Request::from_parts(head, ()), body.is_empty())?;
        if !body.is_empty() {
            // Sending fails if the server has already refused the request because of its headers.
            // The error is ignored, because the response gives the reason for the refusal.
            _ = upload.send_data(body, true);
        }
        drop(upload);
        let response = response
            .await
            .map_err(|error| self.liveness.resolve_departure(error))?;
        Ok(response.map(|stream| {
            let body = ResponseBody {
                stream,
                liveness: self.liveness.clone(),
                _stream_token: stream_token,
            };
            body.boxed_unsync()
        }))
    }
}

/// Pings the server regularly. Returns when a ping is outstanding and neither its reply nor any
/// response data has arrived for [`PING_TIMEOUT`].
async fn ping_until_timeout(pings: Option<PingPong>, liveness: &Liveness) {
    let Some(mut pings) = pings else {
        return pending().await;
    };
    loop {
        sleep(PING_INTERVAL).await;
        liveness.received_data.store(false, Ordering::Relaxed);
        let mut reply = std::pin::pin!(pings.ping(Ping::opaque()));
        while timeout(PING_TIMEOUT, &mut reply).await.is_err() {
            let received_data = liveness.received_data.swap(false, Ordering::Relaxed);
            if !received_data {
                return;
            }
        }
    }
}

impl Liveness {
    /// Converts a stream's error. If we closed the connection after a ping timed out, the result
    /// says so, because h2's error would only report a closed connection.
    fn resolve_departure(&self, error: h2::Error) -> BoxError {
        if self.ping_timed_out.load(Ordering::Relaxed) {
            "the connection has stopped answering pings".into()
        } else {
            error.into()
        }
    }
}

/// The body of a response, read from its HTTP/2 stream.
struct ResponseBody<T> {
    stream: RecvStream,
    liveness: Arc<Liveness>,
    /// A value that is dropped with the body, so that the pool can count open streams.
    _stream_token: T,
}

impl<T: Unpin> http_body::Body for ResponseBody<T> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = match ready!(self.stream.poll_data(task)) {
            Some(Ok(data)) => {
                self.liveness.received_data.store(true, Ordering::Relaxed);
                _ = self.stream.flow_control().release_capacity(data.len());
                Some(Ok(Frame::data(data)))
            }
            // A server that has sent its whole response before reading the whole request resets the
            // stream with NO_ERROR. That is a normal end of the body.
            Some(Err(error))
                if error.is_reset() && error.reason() == Some(h2::Reason::NO_ERROR) =>
            {
                None
            }
            Some(Err(error)) => Some(Err(self.liveness.resolve_departure(error))),
            None => None,
        };
        Poll::Ready(frame)
    }
}
