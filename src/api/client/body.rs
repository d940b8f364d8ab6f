//! Reads a response's body, and ends it early if it is late or its connection is given up.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{StatusCode, header};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::time::{Sleep, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tower::BoxError;

use super::{
    Response,
    link::{Incoming, Link, Liveness},
    purpose::Purpose,
    timeouts::{Timeouts, timed_out},
};
use crate::error::Result;

/// Wraps the body of a response that has arrived on `link`. `slot` is kept until the body is
/// dropped, which lets the pool count the streams that are open.
pub(super) fn supervise(
    response: http::Response<Incoming>,
    link: &Link,
    purpose: Purpose,
    timeouts: Timeouts,
    slot: impl Unpin + Send + 'static,
) -> Response {
    let is_json = |it: &http::HeaderValue| it.as_bytes().starts_with(b"application/json");
    let has_event_lines = purpose == Purpose::Watch
        && response.status() == StatusCode::OK
        && response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(is_json)
        && !response.headers().contains_key(header::CONTENT_ENCODING);
    // An HTTP/2 stream fails by itself when its connection is closed.
    let leaving = (has_event_lines || link.is_http1())
        .then(|| Box::pin(link.liveness.leaving.clone().cancelled_owned()));
    response.map(|incoming| {
        let body = Supervised {
            incoming,
            liveness: link.liveness.clone(),
            leaving,
            has_event_lines,
            is_between_lines: true,
            has_left: false,
            silence_limit: timeouts.silence(purpose),
            silence: None,
            _slot: slot,
        };
        body.boxed_unsync()
    })
}

struct Supervised<T> {
    incoming: Incoming,
    liveness: Arc<Liveness>,
    leaving: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    /// Whether this is a watch with one event on each line. Such a body can end after any line, as
    /// it does when the server ends it, and its reader resumes from the last resourceVersion.
    has_event_lines: bool,
    is_between_lines: bool,
    /// Whether the watch has been ended early.
    has_left: bool,
    silence_limit: Option<Duration>,
    /// The timer that runs while the reader waits for the next frame.
    silence: Option<Pin<Box<Sleep>>>,
    _slot: T,
}

impl<T> Supervised<T> {
    /// Decides whether to stop waiting for the next frame. `Ok` means a normal end of the body.
    fn poll_early_end(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if let Some(leaving) = &mut self.leaving
            && leaving.as_mut().poll(task).is_ready()
        {
            if let Some(reason) = self.liveness.reason_for_closing() {
                return Poll::Ready(Err(reason.into()));
            }
            if self.has_event_lines && self.is_between_lines {
                self.has_left = true;
                return Poll::Ready(Ok(()));
            }
        }
        let Some(limit) = self.silence_limit else {
            return Poll::Pending;
        };
        let silence = self.silence.get_or_insert_with(|| Box::pin(sleep(limit)));
        ready!(silence.as_mut().poll(task));
        Poll::Ready(Err(timed_out("reading the response", limit)))
    }
}

impl<T: Unpin> Body for Supervised<T> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if this.has_left {
            return Poll::Ready(None);
        }
        let Poll::Ready(frame) = this.incoming.poll_frame(task) else {
            return this.poll_early_end(task).map(|end| end.err().map(Err));
        };
        this.silence = None;
        if let Some(Ok(frame)) = &frame
            && let Some(last_byte) = frame.data_ref().and_then(|data| data.last())
        {
            this.liveness.count_frame();
            this.is_between_lines = *last_byte == b'\n';
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|error| this.liveness.explain(error))))
    }
}
