//! Wraps an operator's client, so that a test can record, hold back and fail its requests.

use std::{fmt, io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::CancellationToken,
};
use tower::BoxError;

use super::{
    Exchange, Interception, eventually,
    interception::{Effect, Hit, Rule, Stage},
};
use crate::error::{Error, Result};

type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;

/// Sits between an operator and the API server, so that a test can see the operator's requests,
/// inject faults and force the order of a race.
///
/// ```
/// # async fn test(sandbox: lapstrake::testkit::Sandbox) -> lapstrake::Result<()> {
/// let held = sandbox
///     .traffic()
///     .hold_requests(|request| request.is("apply", "sites/status"));
/// // Trigger a reconcile here.
/// held.reached().await?;
/// // Edit the object here, while the operator's write is held back.
/// held.release();
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Traffic(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Every request so far, in the order in which the requests were made.
    requests: Vec<Exchange>,
    /// The rules for intercepting the operator's requests, oldest first. A rule ends when the test
    /// drops its [`Interception`], and is removed the next time that this list is consulted.
    rules: Vec<Rule>,
    watches: Vec<OpenWatch>,
}

/// A watch request whose events are being forwarded to the operator.
struct OpenWatch {
    request: Exchange,
    /// Cancelling this token ends the watch with 410 Gone. The token is also cancelled when the
    /// watch ends in any other way, which marks this entry as obsolete.
    ended: CancellationToken,
}

impl Traffic {
    /// Returns a client whose requests are recorded and intercepted by this `Traffic`, and are then
    /// sent through `inner`.
    pub fn wrap(&self, inner: Client) -> Client {
        let traffic = self.clone();
        let namespace = inner.default_namespace().to_owned();
        let forward = move |request| traffic.clone().forward(inner.clone(), request);
        Client::new(tower::service_fn(forward), namespace)
    }

    /// Returns every request so far, in the order in which the requests were made.
    pub fn requests(&self) -> Vec<Exchange> {
        self.0.lock().requests.clone()
    }

    /// Holds back the requests that match `filter`, before they reach the API server. They continue
    /// when the returned [`Interception`] is released or dropped.
    pub fn hold_requests(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add_rule(&[Stage::Request], filter, Effect::Hold)
    }

    /// Lets the API server process the requests that match `filter`, but holds back the responses
    /// until the returned [`Interception`] is released or dropped.
    pub fn hold_responses(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add_rule(&[Stage::Response], filter, Effect::Hold)
    }

    /// Holds back the events of the watches that match `filter`, including watches that are already
    /// open, until the returned [`Interception`] is released or dropped.
    pub fn hold_events(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add_rule(&[Stage::Event], filter, Effect::Hold)
    }

    /// Holds back all requests, responses and watch events without closing any connection, as a
    /// network partition would, until the returned [`Interception`] is released or dropped.
    pub fn silence(&self) -> Interception {
        self.add_rule(
            &[Stage::Request, Stage::Response, Stage::Event],
            |_| true,
            Effect::Hold,
        )
    }

    /// Answers the requests that match `filter` with the HTTP status `code`, without sending them
    /// to the API server.
    pub fn fail(
        &self,
        code: u16,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add_rule(&[Stage::Request], filter, Effect::Fail(code))
    }

    /// Lets the API server process the requests that match `filter`, but gives the operator a
    /// connection error in place of each response.
    pub fn lose_responses(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add_rule(&[Stage::Response], filter, Effect::ResetConnection)
    }

    /// Waits until a watch that matches `filter` is open, and then ends all such watches with 410
    /// Gone, which forces the operator to relist. Any events of those watches that are being held
    /// back are lost.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if no matching watch is open
    /// within 60 seconds.
    pub async fn expire_watches(&self, filter: impl Fn(&Exchange) -> bool) -> Result<(), Error> {
        eventually("a watch to expire", || async {
            let watches = &mut self.0.lock().watches;
            watches.retain(|watch| !watch.ended.is_cancelled());
            let mut has_expired_any = false;
            for watch in watches.extract_if(.., |watch| filter(&watch.request)) {
                watch.ended.cancel();
                has_expired_any = true;
            }
            if has_expired_any {
                Ok(())
            } else {
                Err("none is open")
            }
        })
        .await
    }

    fn add_rule(
        &self,
        stages: &'static [Stage],
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
        effect: Effect,
    ) -> Interception {
        let (rule, interception) = Rule::new(stages, filter, effect);
        self.0.lock().rules.push(rule);
        interception
    }

    /// Applies the rules to `exchange` at `stage`. This waits for as long as any rule holds the
    /// exchange back, and returns the first effect that is not a hold, if there is one.
    async fn apply_rules(&self, stage: Stage, exchange: &Exchange) -> Option<Effect> {
        loop {
            let hit = self.first_hit(stage, exchange)?;
            match hit.effect {
                Effect::Hold => hit.released.cancelled().await,
                effect => return Some(effect),
            }
        }
    }

    /// Returns the hit of the oldest unreleased rule that applies to `exchange` at `stage`.
    fn first_hit(&self, stage: Stage, exchange: &Exchange) -> Option<Hit> {
        let rules = &mut self.0.lock().rules;
        rules.retain(|rule| !rule.is_released());
        rules
            .iter_mut()
            .find_map(|rule| rule.intercept(stage, exchange))
    }

    /// Records `request` and sends it through `inner`, applying the rules on the way out and back.
    async fn forward(
        self,
        inner: Client,
        request: Request<Body>,
    ) -> Result<Response<ResponseBody>> {
        let (mut parts, body) = request.into_parts();
        // Leader election would use the answer to build a spare client, which no rule could reach.
        parts.extensions.remove::<crate::api::ConfigRequest>();
        let body = body.collect_bytes().await?;
        let exchange = Exchange::new(&parts, &body);
        let index = self.record_request(&exchange);

        let request_effect = self.apply_rules(Stage::Request, &exchange).await;
        let response = if let Some(Effect::Fail(code)) = request_effect {
            failure_response(code)?
        } else {
            let response = inner.send(Request::from_parts(parts, body.into())).await?;
            let response_effect = self.apply_rules(Stage::Response, &exchange).await;
            if let Some(Effect::ResetConnection) = response_effect {
                return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
            }
            if exchange.verb == "watch" && response.status().is_success() {
                response.map(|body| self.clone().forward_events(exchange, body))
            } else {
                response.map(|body| body.map_err(Into::into).boxed_unsync())
            }
        };

        if let Some(recorded) = self.0.lock().requests.get_mut(index) {
            recorded.code = Some(response.status().as_u16());
        }
        Ok(response)
    }

    /// Adds `exchange` to the list of requests, and returns its index in that list.
    fn record_request(&self, exchange: &Exchange) -> usize {
        let requests = &mut self.0.lock().requests;
        requests.push(exchange.clone());
        requests.len() - 1
    }

    /// Wraps the response body of a watch, so that rules can hold back each event and
    /// [`expire_watches`](Self::expire_watches) can end the stream.
    fn forward_events(self, request: Exchange, body: Body) -> ResponseBody {
        let ended = CancellationToken::new();
        self.0.lock().watches.push(OpenWatch {
            request: request.clone(),
            ended: ended.clone(),
        });

        // The API server sends each watch event as one line of JSON.
        let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        let events = FramedRead::new(reader, LinesCodec::new()).then(move |line| {
            let traffic = self.clone();
            let request = request.clone();
            async move {
                traffic.apply_rules(Stage::Event, &request).await;
                line
            }
        });

        // This runs after the last event. If the token is cancelled by then, the test has expired
        // the watch. Otherwise the API server has ended the watch, and no error event is added.
        let expired = ended.clone();
        let cancel_on_drop = ended.clone().drop_guard();
        let error_event = stream::once(async move {
            let _cancel_on_drop = cancel_on_drop;
            if !expired.is_cancelled() {
                return None;
            }
            let event = json!({"type": "ERROR", "object": failure_status(410)});
            Some(Ok(event.to_string()))
        });

        let frames = events
            .take_until(ended.cancelled_owned())
            .chain(error_event.filter_map(std::future::ready))
            .map_ok(|line| http_body::Frame::data(Bytes::from(line + "\n")))
            .map_err(Into::into);
        StreamBody::new(frames).boxed_unsync()
    }
}

/// Returns a response with the HTTP status `code`, in the form of an API server's error.
fn failure_response(code: u16) -> Result<Response<ResponseBody>> {
    let body = Full::new(failure_status(code).to_string().into())
        .map_err(Into::into)
        .boxed_unsync();
    Ok(Response::builder().status(code).body(body)?)
}

/// Returns the Kubernetes `Status` object for an injected failure with the HTTP status `code`.
pub(super) fn failure_status(code: u16) -> serde_json::Value {
    json!({
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "message": "failed by the test",
    })
}

impl fmt::Debug for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.requests()).finish()
    }
}
