use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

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

use super::{Exchange, eventually};
use crate::error::{Error, Result};
use tower::BoxError;

type Answer = Response<UnsyncBoxBody<Bytes, BoxError>>;

/// Stands between an operator and the server, so that a test can see its requests and force the order of a race.
///
/// ```
/// # async fn test(sandbox: lapstrake::testkit::Sandbox) -> lapstrake::Result<()> {
/// let held = sandbox.traffic().hold_requests(|request| request.is("apply", "sites/status"));
/// // ... start a pass ...
/// held.reached().await?;
/// // ... edit the object while the write is on its way ...
/// held.release();
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Traffic(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    record: Vec<Exchange>,
    rules: Vec<Rule>,
    watches: Vec<(Exchange, CancellationToken)>,
}

struct Rule {
    stages: &'static [Stage],
    filter: Box<dyn FnMut(&Exchange) -> bool + Send>,
    effect: Effect,
    switch: Arc<Switch>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Request,
    Response,
    Event,
}

#[derive(Clone, Copy)]
enum Effect {
    Hold,
    Fail(u16),
    Cut,
}

#[derive(Debug)]
struct Switch {
    hits: AtomicUsize,
    limit: AtomicUsize,
    released: CancellationToken,
}

/// A rule of [`Traffic`]. It is in force until it is released or dropped; what it holds then goes on.
#[derive(Debug)]
#[must_use = "an interception ends when it is dropped"]
pub struct Interception(Arc<Switch>);

impl Interception {
    /// Catches no more than the first `hits`.
    pub fn times(self, hits: usize) -> Self {
        self.0.limit.store(hits, Ordering::SeqCst);
        self
    }

    /// How much it has caught.
    pub fn hits(&self) -> usize {
        self.0.hits.load(Ordering::SeqCst)
    }

    /// Waits until it has caught something.
    pub async fn reached(&self) -> Result<(), Error> {
        eventually("traffic to intercept", || async {
            if self.hits() > 0 {
                Ok(())
            } else {
                Err("none yet")
            }
        })
        .await
    }

    /// Ends the rule.
    pub fn release(self) {}
}

impl Drop for Interception {
    fn drop(&mut self) {
        self.0.released.cancel();
    }
}

impl Traffic {
    /// A client whose requests go through this, and then through `inner`.
    pub fn wrap(&self, inner: Client) -> Client {
        let (traffic, namespace) = (self.clone(), inner.default_namespace().to_owned());
        Client::new(
            tower::service_fn(move |request| traffic.clone().carry(inner.clone(), request)),
            namespace,
        )
    }

    /// Every request so far, in the order in which they were made.
    pub fn requests(&self) -> Vec<Exchange> {
        self.0.lock().record.clone()
    }

    /// Holds requests back before they reach the server.
    pub fn hold_requests(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add(&[Stage::Request], filter, Effect::Hold)
    }

    /// Lets requests land, and holds their responses back.
    pub fn hold_responses(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add(&[Stage::Response], filter, Effect::Hold)
    }

    /// Holds back the events of watches, also of those that are open already.
    pub fn hold_events(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add(&[Stage::Event], filter, Effect::Hold)
    }

    /// Holds everything, in both directions, and closes nothing.
    pub fn silence(&self) -> Interception {
        self.add(
            &[Stage::Request, Stage::Response, Stage::Event],
            |_| true,
            Effect::Hold,
        )
    }

    /// Answers requests with the status `code`, and does not send them.
    pub fn fail(
        &self,
        code: u16,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add(&[Stage::Request], filter, Effect::Fail(code))
    }

    /// Lets requests land, and breaks the connection in place of their responses.
    pub fn lose_responses(
        &self,
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
    ) -> Interception {
        self.add(&[Stage::Response], filter, Effect::Cut)
    }

    /// Waits for an open watch that matches, and ends all such with 410, which forces a relist. Events that are
    /// being held are lost.
    pub async fn expire_watches(&self, filter: impl Fn(&Exchange) -> bool) -> Result<(), Error> {
        eventually("a watch to expire", || async {
            let mut state = self.0.lock();
            state.watches.retain(|(_, ended)| !ended.is_cancelled());
            let expired = state
                .watches
                .extract_if(.., |(watch, _)| filter(watch))
                .map(|(_, ended)| ended.cancel());
            if expired.count() > 0 {
                Ok(())
            } else {
                Err("none is open")
            }
        })
        .await
    }

    fn add(
        &self,
        stages: &'static [Stage],
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
        effect: Effect,
    ) -> Interception {
        let switch = Arc::new(Switch {
            hits: 0.into(),
            limit: usize::MAX.into(),
            released: CancellationToken::new(),
        });
        self.0.lock().rules.push(Rule {
            stages,
            filter: Box::new(filter),
            effect,
            switch: switch.clone(),
        });
        Interception(switch)
    }

    /// Waits out every hold, and gives the first other effect.
    async fn check(&self, stage: Stage, exchange: &Exchange) -> Option<Effect> {
        loop {
            let (effect, switch) = {
                let mut state = self.0.lock();
                state
                    .rules
                    .retain(|rule| !rule.switch.released.is_cancelled());
                state.rules.iter_mut().find_map(|rule| {
                    let Switch { hits, limit, .. } = &*rule.switch;
                    let armed = rule.stages.contains(&stage)
                        && hits.load(Ordering::SeqCst) < limit.load(Ordering::SeqCst);
                    (armed && (rule.filter)(exchange)).then(|| {
                        hits.fetch_add(1, Ordering::SeqCst);
                        (rule.effect, rule.switch.clone())
                    })
                })?
            };
            match effect {
                Effect::Hold => switch.released.cancelled().await,
                other => return Some(other),
            }
        }
    }

    async fn carry(self, inner: Client, request: Request<Body>) -> Result<Answer> {
        let (parts, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let exchange = Exchange::new(&parts, &body);
        let number = {
            let record = &mut self.0.lock().record;
            record.push(exchange.clone());
            record.len() - 1
        };
        let answer = if let Some(Effect::Fail(code)) = self.check(Stage::Request, &exchange).await {
            let body = Full::new(failure(code).to_string().into())
                .map_err(Into::into)
                .boxed_unsync();
            Response::builder().status(code).body(body)?
        } else {
            let response = inner.send(Request::from_parts(parts, body.into())).await?;
            if self.check(Stage::Response, &exchange).await.is_some() {
                return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
            }
            if exchange.verb == "watch" && response.status().is_success() {
                response.map(|body| self.clone().events(exchange, body))
            } else {
                response.map(|body| body.map_err(Into::into).boxed_unsync())
            }
        };
        if let Some(recorded) = self.0.lock().record.get_mut(number) {
            recorded.code = Some(answer.status().as_u16());
        }
        Ok(answer)
    }

    fn events(self, watch: Exchange, body: Body) -> UnsyncBoxBody<Bytes, BoxError> {
        let ended = CancellationToken::new();
        self.0.lock().watches.push((watch.clone(), ended.clone()));
        let lines = FramedRead::new(
            StreamReader::new(body.into_data_stream().map_err(io::Error::other)),
            LinesCodec::new(),
        );
        let passed = lines.then(move |line| {
            let (traffic, watch) = (self.clone(), watch.clone());
            async move {
                traffic.check(Stage::Event, &watch).await;
                line
            }
        });
        let (expired, on_drop) = (ended.clone(), ended.clone().drop_guard());
        let last = stream::once(async move {
            let _on_drop = on_drop;
            expired
                .is_cancelled()
                .then(|| Ok(json!({"type": "ERROR", "object": failure(410)}).to_string()))
        });
        let lines = passed
            .take_until(ended.cancelled_owned())
            .chain(last.filter_map(std::future::ready));
        let frames = lines
            .map_ok(|line| http_body::Frame::data(Bytes::from(line + "\n")))
            .map_err(Into::into);
        StreamBody::new(frames).boxed_unsync()
    }
}

fn failure(code: u16) -> serde_json::Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "failed by the test"})
}

impl fmt::Debug for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.requests()).finish()
    }
}
