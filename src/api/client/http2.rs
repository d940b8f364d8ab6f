//! One HTTP/2 connection. Callers use its streams directly: hyper's client would hand each request through two more
//! tasks, which is a tenth of what an operator spends.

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

const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_LIMIT: Duration = Duration::from_secs(10);
/// How much the server may send ahead of our reading. A stream that nobody reads must leave room for the others.
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;

pub(super) struct Http2 {
    sender: SendRequest<Bytes>,
    pulse: Arc<Pulse>,
    pace: Arc<Pace>,
}

#[derive(Default)]
struct Pulse {
    /// Whether data has come since the last ping. On a slow link the reply can wait long behind a list.
    heard: AtomicBool,
    stopped: AtomicBool,
}

impl Http2 {
    /// The connection lasts until it fails, or until this and every response's body have been dropped.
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
        let (pings, pulse) = (connection.ping_pong(), Arc::<Pulse>::default());
        let watched = pulse.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = until_silent(pings, &watched) => watched.stopped.store(true, Ordering::Relaxed),
            }
        });
        Ok(Self {
            sender,
            pulse,
            pace,
        })
    }

    /// False once it has broken, or the server has said that it is going away.
    pub(super) fn takes_requests(&self) -> bool {
        matches!(
            self.sender
                .clone()
                .poll_ready(&mut task::Context::from_waker(Waker::noop())),
            Poll::Ready(Ok(()))
        )
    }

    /// The response's body keeps `hold`.
    pub(super) async fn send(
        &self,
        request: http::Request<Body>,
        hold: impl Unpin + Send + 'static,
    ) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        // A list comes in many parts, and should not wait between them.
        let _flight = (head.method != http::Method::GET).then(|| self.pace.begin());
        if !body.is_empty() {
            head.headers
                .insert(http::header::CONTENT_LENGTH, body.len().into());
        }
        let (answer, mut upload) = self
            .sender
            .clone()
            .send_request(http::Request::from_parts(head, ()), body.is_empty())?;
        if !body.is_empty() {
            // A server that has refused the request by its head takes no body, and its answer says why.
            _ = upload.send_data(body, true);
        }
        drop(upload);
        let response = answer.await.map_err(|error| self.pulse.explain(error))?;
        Ok(response.map(|stream| {
            Download {
                stream,
                pulse: self.pulse.clone(),
                _hold: hold,
            }
            .boxed_unsync()
        }))
    }
}

async fn until_silent(pings: Option<PingPong>, pulse: &Pulse) {
    let Some(mut pings) = pings else {
        return pending().await;
    };
    loop {
        sleep(PING_INTERVAL).await;
        pulse.heard.store(false, Ordering::Relaxed);
        let mut reply = std::pin::pin!(pings.ping(Ping::opaque()));
        while timeout(PING_LIMIT, &mut reply).await.is_err() {
            if !pulse.heard.swap(false, Ordering::Relaxed) {
                return;
            }
        }
    }
}

impl Pulse {
    fn explain(&self, error: h2::Error) -> BoxError {
        if self.stopped.load(Ordering::Relaxed) {
            "the connection has stopped answering pings".into()
        } else {
            error.into()
        }
    }
}

struct Download<H> {
    stream: RecvStream,
    pulse: Arc<Pulse>,
    _hold: H,
}

impl<H: Unpin> http_body::Body for Download<H> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready(match ready!(self.stream.poll_data(task)) {
            Some(Ok(data)) => {
                self.pulse.heard.store(true, Ordering::Relaxed);
                _ = self.stream.flow_control().release_capacity(data.len());
                Some(Ok(Frame::data(data)))
            }
            // How a server ends a stream whose whole answer it has sent before reading the whole request.
            Some(Err(error))
                if error.is_reset() && error.reason() == Some(h2::Reason::NO_ERROR) =>
            {
                None
            }
            Some(Err(error)) => Some(Err(self.pulse.explain(error))),
            None => None,
        })
    }
}
