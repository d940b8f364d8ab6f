//! Sits between one life of the operator and the API server. It records each write, and injects the
//! faults that strike at one.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    super::{
        fault::{Strike, WriteId},
        judge::Names,
        recording::{Actor, Effect, Recording, Write},
        state::Id,
    },
    replica::{has_seen, watches_of},
};
use crate::{
    error::Result,
    object::{Key, Kind, Snapshot, Version},
    operator::Operator,
    testkit::{Exchange, Interception, Traffic, traffic::failure_status},
};

/// The longest time for which a response is kept from the operator until its watch event has arrived.
const ECHO_LIMIT: Duration = Duration::from_secs(5);

/// What all the lives of the operator in one run share.
pub(super) struct Wire {
    pub(super) recording: Arc<Mutex<Recording>>,
    pub(super) traffic: Traffic,
    pub(super) names: Arc<Names>,
    /// The fault that has yet to strike. Its `repeat` counts down as earlier writes go by.
    pub(super) armed: Mutex<Option<(Strike, WriteId)>>,
    /// The kinds whose watch events are being held back, by their plurals.
    pub(super) held: Mutex<Vec<(String, Interception)>>,
    /// How many writes have been sent, and are not recorded yet.
    pub(super) in_flight: AtomicUsize,
}

pub(super) struct Tap {
    wire: Arc<Wire>,
    inner: Client,
    /// Cancelled when this life is over. No later request or response gets through.
    pub(super) death: CancellationToken,
    /// The operator, for as long as it lives. It holds this tap, so its owner must clear this.
    pub(super) operator: Mutex<Option<Operator>>,
    /// The kinds whose first list shows an earlier state, each with that state's resourceVersion.
    pub(super) stale: Mutex<Vec<(String, Version)>>,
}

impl Wire {
    pub(super) fn hold(&self, plural: &str) {
        let resource = plural.to_owned();
        let hold = self
            .traffic
            .hold_events(move |watch| watch.resource == resource);
        self.held.lock().push((plural.into(), hold));
    }

    pub(super) fn is_held(&self, plural: &str) -> bool {
        self.held.lock().iter().any(|(held, _)| held == plural)
    }

    /// Returns the fault, and disarms it, if it strikes at this write.
    fn strike_at(&self, verb: &str, id: &Id, subresource: &str) -> Option<Strike> {
        let mut armed = self.armed.lock();
        let (_, write) = armed.as_mut()?;
        let recording = self.recording.lock();
        let target = self.names.alias(id, &recording.namespace) + subresource;
        if write.step != recording.step || write.verb != verb || write.target != target {
            return None;
        }
        if write.repeat > 0 {
            write.repeat -= 1;
            return None;
        }
        armed.take().map(|(strike, _)| strike)
    }
}

impl Tap {
    /// Returns a tap, and the client whose requests go through it to `admin`.
    pub(super) fn new(wire: &Arc<Wire>, admin: Client) -> (Arc<Self>, Client) {
        let tap = Arc::new(Self {
            wire: wire.clone(),
            inner: wire.traffic.wrap(admin),
            death: CancellationToken::new(),
            operator: Mutex::default(),
            stale: Mutex::default(),
        });
        let forward = {
            let tap = tap.clone();
            move |request| tap.clone().forward(request)
        };
        let namespace = wire.recording.lock().namespace.clone();
        (tap, Client::new(tower::service_fn(forward), namespace))
    }

    async fn forward(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>> {
        let (mut parts, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let exchange = Exchange::new(&parts, &body);
        self.hang_if_dead().await;
        let is_background = exchange.resource == "events" || exchange.resource.ends_with("reviews");
        let is_dry_run =
            exchange.query.contains("dryRun=All") || !exchange.body["dryRun"].is_null();
        if exchange.is_write() && !is_background && !is_dry_run {
            return self.write(parts, body, &exchange).await;
        }
        if exchange.verb == "list" {
            self.make_stale(&mut parts, &exchange)?;
        }
        Ok(self
            .inner
            .send(Request::from_parts(parts, body.into()))
            .await?)
    }

    async fn hang_if_dead(&self) {
        if self.death.is_cancelled() {
            std::future::pending().await
        }
    }

    /// Asks the API server for the earlier state, if this is the first list of a stale kind.
    fn make_stale(&self, parts: &mut Parts, list: &Exchange) -> Result<()> {
        let mut stale = self.stale.lock();
        if let Some(index) = stale
            .iter()
            .position(|(plural, _)| *plural == list.resource)
        {
            let (_, version) = stale.remove(index);
            let (path, query) = (parts.uri.path(), &list.query);
            let exact = format!("resourceVersion={version}&resourceVersionMatch=Exact");
            parts.uri = format!("{path}?{query}&{exact}").parse()?;
        }
        Ok(())
    }

    async fn write(
        self: Arc<Self>,
        parts: Parts,
        body: Bytes,
        exchange: &Exchange,
    ) -> Result<Response<Body>> {
        let (id, subresource) = target_of(&parts, exchange);
        let strike = self.wire.strike_at(exchange.verb, &id, &subresource);
        let request = format!(
            "{} {}{subresource}",
            exchange.verb,
            id.label(&exchange.namespace)
        );
        let note = |text: String| self.wire.recording.lock().strike(text);
        match strike {
            Some(Strike::CrashBefore) => {
                note(format!("the operator crashes, about to {request}"));
                self.death.cancel();
                self.hang_if_dead().await;
            }
            Some(Strike::Refuse) => {
                note(format!("the API server answers 500 to {request}"));
                let status = failure_status(500).to_string().into_bytes();
                return Ok(Response::builder().status(500).body(status.into())?);
            }
            Some(Strike::HoldWatch) => {
                note(format!(
                    "the watch of {} is held back from here on",
                    id.plural
                ));
                self.wire.hold(&id.plural);
            }
            _ => {}
        }

        // A write that is under way when the operator dies may still be stored, so it has a task of
        // its own that records it.
        self.wire.in_flight.fetch_add(1, SeqCst);
        let tap = self.clone();
        let verb = exchange.verb;
        let sending = tokio::spawn(async move {
            let result = tap
                .send(
                    Request::from_parts(parts, body.into()),
                    (verb, id, &subresource),
                )
                .await;
            tap.wire.in_flight.fetch_sub(1, SeqCst);
            result
        });
        let (response, write) = sending.await??;
        if strike == Some(Strike::CrashAfter) {
            note("the operator crashes before it hears of that write".into());
            self.death.cancel();
        }
        self.until_echoed(&write).await;
        self.hang_if_dead().await;
        if strike == Some(Strike::LoseAnswer) {
            note("the answer to that write is lost".into());
            return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
        }
        Ok(response)
    }

    async fn send(
        &self,
        request: Request<Body>,
        what: (&'static str, Id, &str),
    ) -> Result<(Response<Body>, Write)> {
        let (head, body) = self.inner.send(request).await?.into_parts();
        let body = body.collect_bytes().await?;
        let (_, id, subresource) = &what;
        let object = match *subresource {
            "" | "/status" if head.status.is_success() => object_in(&body, id),
            _ => None,
        };
        let write =
            self.wire
                .recording
                .lock()
                .write(Actor::Operator, what, head.status.as_u16(), object);
        Ok((Response::from_parts(head, body.into()), write))
    }

    /// Waits until the operator's caches show `write`. A stale read then happens only where a plan
    /// asks for one, so every run of a plan takes the same course.
    async fn until_echoed(&self, write: &Write) {
        let object = match (write.effect, &write.object) {
            (Effect::Gone, _) => None,
            (_, Some(object)) => Some(object),
            (_, None) => return,
        };
        let deadline = Instant::now() + ECHO_LIMIT;
        while !self.wire.is_held(&write.id.plural) && Instant::now() < deadline {
            let watches = self
                .operator
                .lock()
                .as_ref()
                .map(watches_of)
                .unwrap_or_default();
            if watches
                .iter()
                .all(|watch| has_seen(watch, &write.id, object))
            {
                return;
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Returns the object that a write goes to, and its subresource with a slash before it. An object
/// whose name has yet to be generated is given one that the API server could generate.
fn target_of(parts: &Parts, write: &Exchange) -> (Id, String) {
    let segments: Vec<&str> = parts.uri.path().split('/').collect();
    let group = match segments.as_slice() {
        ["", "apis", group, ..] => group,
        _ => "",
    };
    let (plural, subresource) = write
        .resource
        .split_at(write.resource.find('/').unwrap_or(write.resource.len()));
    let metadata = &write.body["metadata"];
    let name = match (metadata["name"].as_str(), metadata["generateName"].as_str()) {
        _ if !write.name.is_empty() => write.name.clone(),
        (Some(name), _) => name.to_owned(),
        (None, prefix) => format!("{}*", prefix.unwrap_or_default()),
    };
    let namespace = Some(&*write.namespace).filter(|namespace| !namespace.is_empty());
    let id = Id {
        plural: plural.into(),
        group: group.into(),
        key: Key::new(namespace, &name),
    };
    (id, subresource.into())
}

/// Returns the object in a response, or `None` if the response is something else, such as a `Status`.
fn object_in(body: &[u8], id: &Id) -> Option<Snapshot> {
    let json: Value = serde_json::from_slice(body).ok()?;
    json["metadata"]["name"].as_str()?;
    let mut kind = Kind::new(
        json["apiVersion"].as_str()?,
        json["kind"].as_str()?,
        &id.plural,
    );
    if id.key.namespace().is_none() {
        kind = kind.cluster_scoped();
    }
    let object = Snapshot::parse(&kind, str::from_utf8(body).ok()?).ok()?;
    (kind.group() == id.group).then_some(object)
}
