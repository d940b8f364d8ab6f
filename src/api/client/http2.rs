//! Sends requests on one HTTP/2 connection, and pings the server to detect a dead connection.
//!
//! This module uses the h2 crate directly. hyper's client would pass each request through two more
//! tasks, which costs about a tenth of an operator's CPU time.

use std::{
    future::{pending, poll_fn},
    pin::{Pin, pin},
    sync::Arc,
    task::{self, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{
    Ping, PingPong, Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderMap, HeaderName, Method, header};
use http_body::Frame;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};

use super::{
    Request,
    link::{Failure, Liveness},
    pace::{Pace, Paced},
    timeouts::timed_out,
};
use crate::error::Result;

/// The time between the reply to one ping and the next ping.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// The connection is closed if neither the reply to a ping nor any data arrives for this long.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The flow-control window of one stream: how many bytes the server may send ahead of our reading.
const STREAM_WINDOW: u32 = 512 << 10;
/// The flow-control window that all streams share, which bounds the memory of all the lists that
/// are waiting to be parsed. It is much larger than [`STREAM_WINDOW`], so that one stream that
/// nobody reads cannot stall the other streams.
const CONNECTION_WINDOW: u32 = 4 << 20;
/// The most bytes of headers in a request or a response. It is the API server's own limit, above
/// which it may close the whole connection.
const MAX_HEADER_BYTES: u32 = 1 << 20;

/// A handle for sending requests on one HTTP/2 connection, which a background task drives.
pub(super) struct Http2 {
    sender: SendRequest<Bytes>,
    pace: Arc<Pace>,
}

impl Http2 {
    /// Performs the HTTP/2 handshake on `io`, waits for the server's settings, and spawns the task
    /// that drives the connection.
    ///
    /// The connection stays open until it fails, until `liveness` is closed, or until the returned
    /// handle and the bodies of all its responses have been dropped.
    pub(super) async fn open(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        liveness: Arc<Liveness>,
    ) -> Result<Self> {
        let mut settings = h2::client::Builder::new();
        settings
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .initial_max_send_streams(0)
            .enable_push(false);
        let pace = Arc::<Pace>::default();
        let (sender, mut connection) = settings.handshake(Paced::new(io, pace.clone())).await?;

        // The settings say how many streams the server allows. They are also the first sign that it
        // has accepted our certificate, which in TLS 1.3 it checks after our handshake has ended.
        let has_settings = poll_fn(|task| match Pin::new(&mut connection).poll(task) {
            Poll::Ready(end) => Poll::Ready(end.map(|()| false)),
            Poll::Pending if connection.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(true)),
            Poll::Pending => Poll::Pending,
        });
        if !has_settings.await? {
            return Err("the server closed the connection during the handshake".into());
        }

        let pings = connection.ping_pong();
        tokio::spawn(async move {
            // `connection` is only borrowed here, so it is dropped after the reason is recorded.
            // The requests that fail when it is dropped can then report the reason.
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = liveness.closed.cancelled() => {}
                () = ping_until_timeout(pings, &liveness) => {
                    liveness.close("the connection has stopped answering pings");
                }
            }
        });
        Ok(Self { sender, pace })
    }

    /// Returns `false` if the connection has failed or used up its stream ids, if its task's
    /// runtime has ended, or if the server has sent a GOAWAY frame.
    pub(super) fn accepts_requests(&self) -> bool {
        let mut task = task::Context::from_waker(Waker::noop());
        let readiness = self.sender.clone().poll_ready(&mut task);
        matches!(readiness, Poll::Ready(Ok(())))
    }

    /// Returns how many streams the server allows at once. It may change that at any time.
    pub(super) fn stream_limit(&self) -> usize {
        self.sender.current_max_send_streams()
    }

    /// Sends `request`, and returns the response as soon as its headers arrive. `write_timeout`
    /// limits how long the server may accept no more of the request's body.
    pub(super) async fn send(
        &self,
        request: &Request,
        write_timeout: Option<Duration>,
    ) -> Result<http::Response<Data>, Failure> {
        let head = head_of(request).map_err(Failure::Other)?;
        let body = request.body();
        // Only writes count towards pausing the socket's reads. The response to a list arrives in
        // many parts, and pauses between those parts would slow it down.
        let _in_flight = (request.method() != Method::GET).then(|| self.pace.begin_write());
        let socket_writes = self.pace.socket_writes();
        let (response, mut upload) = match self.sender.clone().send_request(head, body.is_empty()) {
            Ok(stream) => stream,
            Err(error) if self.accepts_requests() => return Err(Failure::Other(error.into())),
            Err(error) => return Err(Failure::NotSent(error.into())),
        };

        let response = match write_timeout {
            Some(limit) if !body.is_empty() => {
                let exchange = upload_in_parts(upload, body.clone(), limit, response);
                Box::pin(exchange).await.map_err(Failure::Other)?
            }
            _ => {
                if !body.is_empty() {
                    // Sending fails if the server has already refused the request because of its
                    // headers. The error is ignored, because the response gives the reason.
                    _ = upload.send_data(body.clone(), true);
                }
                drop(upload);
                response.await
            }
        };
        match response {
            Ok(response) => Ok(response.map(Data)),
            Err(error) if says_unprocessed(&error) => Err(Failure::Unprocessed(error.into())),
            // The connection ended while the request was still in its queue.
            Err(error) if self.pace.socket_writes() == socket_writes => {
                Err(Failure::NotSent(error.into()))
            }
            Err(error) => Err(Failure::Other(error.into())),
        }
    }
}

/// Returns `true` if the server has said that it has not processed a stream, in one of the two ways
/// of RFC 9113, section 8.7. h2 reports a server's GOAWAY only to the streams above its last id.
fn says_unprocessed(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

/// Copies the method, the URL and the headers of `request`, in the form that HTTP/2 requires.
fn head_of(request: &Request) -> Result<http::Request<()>> {
    let mut size = 0;
    let mut has_connection_headers = false;
    for (name, value) in request.headers() {
        // RFC 9113, section 6.5.2, counts 32 bytes of overhead for each header.
        size += name.as_str().len() + value.len() + 32;
        has_connection_headers |= is_about_connection(name);
    }
    if size > MAX_HEADER_BYTES as usize {
        return Err(
            format!("the request has more than {MAX_HEADER_BYTES} bytes of headers").into(),
        );
    }

    let mut head = http::Request::new(());
    *head.method_mut() = request.method().clone();
    *head.uri_mut() = request.uri().clone();
    *head.headers_mut() = if has_connection_headers {
        without_connection_headers(request.headers())
    } else {
        request.headers().clone()
    };
    let length = request.body().len();
    if length > 0 || matches!(*head.method(), Method::POST | Method::PUT | Method::PATCH) {
        head.headers_mut()
            .insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(head)
}

/// Returns `true` for the headers of HTTP/1.1 that RFC 9113 forbids in section 8.2.2.
fn is_about_connection(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade"
    )
}

/// Copies `headers` without the forbidden ones, and without those that `Connection` names.
fn without_connection_headers(headers: &HeaderMap) -> HeaderMap {
    let allowed = headers.iter().filter(|(it, _)| !is_about_connection(it));
    let mut kept: HeaderMap = allowed
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    for names in headers.get_all(header::CONNECTION) {
        for name in names.to_str().unwrap_or_default().split(',') {
            kept.remove(name.trim());
        }
    }
    kept
}

/// Sends `body` as fast as the server accepts it, and returns what `response` gives. Fails if the
/// server neither responds nor accepts more of the body for `limit`.
async fn upload_in_parts(
    mut stream: SendStream<Bytes>,
    mut body: Bytes,
    limit: Duration,
    mut response: ResponseFuture,
) -> Result<Result<http::Response<RecvStream>, h2::Error>> {
    stream.reserve_capacity(body.len());
    while !body.is_empty() {
        let capacity = tokio::select! {
            biased;
            response = &mut response => return Ok(response),
            capacity = timeout(limit, poll_fn(|task| stream.poll_capacity(task))) => capacity,
        };
        // If the stream has been closed, the response gives the reason.
        let Some(Ok(capacity)) = capacity.map_err(|_| timed_out("sending the request", limit))?
        else {
            break;
        };
        let part = body.split_to(capacity.min(body.len()));
        _ = stream.send_data(part, body.is_empty());
    }
    Ok(response.await)
}

/// Pings the server regularly. Returns when a ping is outstanding and neither its reply nor any
/// response data has arrived for [`PING_TIMEOUT`]. On a slow link, the reply can wait behind a
/// large list, so data also counts as a reply.
async fn ping_until_timeout(pings: Option<PingPong>, liveness: &Liveness) {
    let Some(mut pings) = pings else {
        return pending().await;
    };
    loop {
        sleep(PING_INTERVAL).await;
        let mut reply = pin!(pings.ping(Ping::opaque()));
        loop {
            let frames = liveness.frames_received();
            if timeout(PING_TIMEOUT, &mut reply).await.is_ok() {
                break;
            }
            if liveness.frames_received() == frames {
                return;
            }
        }
    }
}

/// The body of a response, read from its HTTP/2 stream.
pub(super) struct Data(RecvStream);

impl Data {
    pub(super) fn poll_frame(
        &mut self,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = match ready!(self.0.poll_data(task)) {
            Some(Ok(data)) => {
                _ = self.0.flow_control().release_capacity(data.len());
                Some(Ok(Frame::data(data)))
            }
            // A server that has sent its whole response before reading the whole request resets the
            // stream with NO_ERROR. That is a normal end of the body.
            Some(Err(error)) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => {
                None
            }
            Some(Err(error)) => Some(Err(error.into())),
            None => None,
        };
        Poll::Ready(frame)
    }
}
