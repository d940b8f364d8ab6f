//! An API server in memory, with only the rules of resourceVersions, preconditions, finalizers and
//! watches. Every request, response and event is delayed by a seeded amount on the paused clock, so
//! each seed is another order of them.

mod fields;
mod requests;
pub(crate) mod rival;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::{Client, client::Body};
use lapstrake::Result;
use parking_lot::{Mutex, MutexGuard};
pub(crate) use requests::Call;
use rival::Rival;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Sees the object before and after each request that changes a ConfigMap. A creation has nothing
/// before it, and a delete request has nothing after it.
type Observer = dyn Fn(&State, Option<&Value>, Option<&Value>) + Send;

#[derive(Clone)]
pub(crate) struct Server(Arc<Mutex<State>>);

pub(crate) struct State {
    /// Each object, by its resource and its [`place`].
    pub(crate) objects: BTreeMap<(String, String), Value>,
    /// The event of version `n` is at index `n - 2`: no object has version 1.
    pub(crate) history: Vec<Change>,
    /// Whether ConfigMaps have `managedFields`. Without them, an apply is a merge patch.
    pub(crate) tracks_fields: bool,
    pub(crate) observer: Option<Box<Observer>>,
    /// Not a `watch` channel, which wakes its receivers in an order that no seed decides.
    changed: Arc<Notify>,
    /// How many objects have been created, and how many restores there have been.
    created: usize,
    pub(crate) restores: usize,
    down: bool,
    pub(crate) rng: fastrand::Rng,
    /// Whether responses get lost and watches expire.
    pub(crate) faulty: bool,
    pub(crate) rival: Rival,
    /// Each object for which the last request was a get, as that request found it.
    just_read: BTreeMap<(String, String), Value>,
    /// What has happened, for the report of a failure.
    pub(crate) journal: Vec<String>,
    began: Instant,
    pub(crate) violations: Vec<String>,
}

/// One step in the history of an object.
pub(crate) struct Change {
    resource: String,
    /// The type of the event on a watch that has no selector.
    pub(crate) event: &'static str,
    pub(crate) object: Value,
    /// The object before a change to its labels, which may take it into or out of a selector.
    relabelled_from: Option<Value>,
}

/// Returns the name by which the model files an object, which leaves out the default namespace.
pub(crate) fn place(namespace: &str, name: &str) -> String {
    match namespace {
        "default" => name.into(),
        _ => format!("{namespace}/{name}"),
    }
}

pub(crate) fn place_of(object: &Value) -> String {
    let metadata = &object["metadata"];
    place(text(&metadata["namespace"]), text(&metadata["name"]))
}

/// Returns a JSON string's text, or an empty text for any other value.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn finalizers(object: &Value) -> &[Value] {
    let finalizers = object["metadata"]["finalizers"].as_array();
    finalizers.map_or(&[], Vec::as_slice)
}

impl State {
    pub(crate) fn get(&self, resource: &str, place: &str) -> Option<Value> {
        self.find(resource, place).cloned()
    }

    pub(crate) fn find(&self, resource: &str, place: &str) -> Option<&Value> {
        self.objects.get(&(resource.into(), place.into()))
    }

    pub(crate) fn all<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a Value> {
        let objects = self.objects.iter();
        objects.filter_map(move |((kind, _), object)| (kind == resource).then_some(object))
    }

    /// Returns a timestamp that advances by a second with each change.
    fn now(&self) -> String {
        let seconds = self.version();
        let [hour, minute, second] = [seconds / 3600 % 24, seconds / 60 % 60, seconds % 60];
        format!("2000-01-01T{hour:02}:{minute:02}:{second:02}Z")
    }

    /// Stores an object, and credits the fields that have changed to `manager`.
    pub(crate) fn update(&mut self, resource: &str, mut object: Value, manager: &str) -> Value {
        if self.tracks_fields && resource == "configmaps" {
            let old = self.find(resource, &place_of(&object));
            fields::credit_update(
                old.unwrap_or(&Value::Null),
                &mut object,
                manager,
                &self.now(),
            );
        }
        self.put(resource, object)
    }

    pub(crate) fn note(&mut self, what: std::fmt::Arguments<'_>) {
        self.journal
            .push(format!("{:8.3} {what}", self.began.elapsed().as_secs_f64()));
    }

    fn version(&self) -> usize {
        self.history.len() + 1
    }

    /// Stores an object. As on the real server, a write that changes nothing keeps the version and makes no event.
    pub(crate) fn put(&mut self, resource: &str, mut object: Value) -> Value {
        let name = place_of(&object);
        let old = self.get(resource, &name);
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.retain(|_, value| !value.as_array().is_some_and(Vec::is_empty));
        for field in ["uid", "resourceVersion", "generation"] {
            object["metadata"][field] = old
                .as_ref()
                .map_or(Value::Null, |old| old["metadata"][field].clone());
        }
        if old.as_ref() == Some(&object) {
            return object;
        }
        if is_terminating(&object) && finalizers(&object).is_empty() {
            self.remove(resource, &name);
            return object;
        }
        if old.is_none() {
            self.created += 1;
            object["metadata"]["creationTimestamp"] = self.now().into();
            object["metadata"]["uid"] = format!("uid-{}", self.created).into();
        }
        let is_new_generation = old.as_ref().is_none_or(|old| {
            old["spec"] != object["spec"] || is_terminating(old) != is_terminating(&object)
        });
        if is_new_generation {
            object["metadata"]["generation"] =
                (object["metadata"]["generation"].as_u64().unwrap_or(0) + 1).into();
        }
        let event = if old.is_some() { "MODIFIED" } else { "ADDED" };
        let relabelled_from =
            old.filter(|old| old["metadata"]["labels"] != object["metadata"]["labels"]);
        let object = self.emit(resource, event, object, relabelled_from);
        self.objects.insert((resource.into(), name), object.clone());
        object
    }

    /// Deletes an object, or gives it a deletionTimestamp if it has finalizers.
    pub(crate) fn delete(&mut self, resource: &str, place: &str) {
        if let Some(mut object) = self.get(resource, place)
            && !is_terminating(&object)
        {
            object["metadata"]["deletionTimestamp"] = self.now().into();
            self.put(resource, object);
        }
    }

    /// Deletes an object whatever its finalizers.
    pub(crate) fn remove(&mut self, resource: &str, place: &str) {
        if let Some(object) = self.objects.remove(&(resource.into(), place.into())) {
            self.emit(resource, "DELETED", object, None);
        }
    }

    /// Goes back to an earlier version. Those after it will be used again.
    fn restore(&mut self) {
        let kept = self.history.len().saturating_sub(self.rng.usize(..12));
        self.history.truncate(kept);
        self.objects.clear();
        for change in &self.history {
            let key = (change.resource.clone(), place_of(&change.object));
            if change.event == "DELETED" {
                self.objects.remove(&key);
            } else {
                self.objects.insert(key, change.object.clone());
            }
        }
        self.note(format_args!("restored to {}", kept + 1));
        self.restores += 1;
        self.changed.notify_waiters();
    }

    fn emit(
        &mut self,
        resource: &str,
        event: &'static str,
        mut object: Value,
        relabelled_from: Option<Value>,
    ) -> Value {
        let version = self.version() + 1;
        object["metadata"]["resourceVersion"] = version.to_string().into();
        let place = place_of(&object);
        let uid = text(&object["metadata"]["uid"]);
        self.note(format_args!(
            "{event} {resource} {place} {uid} at {version}"
        ));
        self.history.push(Change {
            resource: resource.into(),
            event,
            object: object.clone(),
            relabelled_from,
        });
        self.changed.notify_waiters();
        object
    }
}

impl Change {
    /// Returns the line that the watch `call` gets for this change, if it gets any.
    pub(crate) fn line_for(&self, call: &Call) -> Option<String> {
        if self.resource != call.resource {
            return None;
        }
        let line = |event, object| Some(format!("{{\"type\":\"{event}\",\"object\":{object}}}\n"));
        let before = self.relabelled_from.as_ref().unwrap_or(&self.object);
        match (call.selects(before), call.selects(&self.object)) {
            (true, true) => line(self.event, &self.object),
            (false, true) => line("ADDED", &self.object),
            (false, false) => None,
            (true, false) => {
                let mut last = before.clone();
                last["metadata"]["resourceVersion"] =
                    self.object["metadata"]["resourceVersion"].clone();
                line("DELETED", &last)
            }
        }
    }
}

impl Server {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            objects: BTreeMap::new(),
            history: Vec::new(),
            tracks_fields: false,
            observer: None,
            changed: Arc::default(),
            created: 0,
            restores: 0,
            down: false,
            rng: fastrand::Rng::with_seed(seed),
            faulty: false,
            rival: Rival::default(),
            just_read: BTreeMap::new(),
            journal: Vec::new(),
            began: Instant::now(),
            violations: Vec::new(),
        })))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub(crate) fn client(&self) -> Client {
        let server = self.clone();
        Client::new(
            tower::service_fn(move |request| server.clone().serve(request)),
            "default",
        )
    }

    /// Mostly short, and now and then long enough for much else to happen.
    pub(crate) async fn delay(&self) {
        let longest = if self.state().rng.u8(..8) == 0 {
            600
        } else {
            20
        };
        let millis = self.state().rng.u64(..longest);
        sleep(Duration::from_millis(millis)).await;
    }

    /// Refuses all for a while, breaks what was open, and comes back on an older state.
    pub(crate) async fn restore(&self) {
        self.state().down = true;
        self.state().restore();
        sleep(Duration::from_secs(5)).await;
        self.state().down = false;
    }

    fn strikes(&self) -> bool {
        let mut state = self.state();
        state.faulty && state.rng.u8(..12) == 0
    }

    async fn serve(self, request: Request<Body>) -> Result<Answer> {
        let (parts, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let call = Call::new(&parts);
        // Nothing reads Events, so they are neither stored nor delayed.
        if call.resource == "events" {
            return Ok(Response::new(Full::from(body).boxed_unsync()));
        }
        let body = serde_json::from_slice(&body).unwrap_or_default();
        // The model has no RBAC, so an operator that asks is allowed everything.
        if call.resource == "selfsubjectaccessreviews" {
            let review = json!({"metadata": {}, "spec": {}, "status": {"allowed": true}});
            return Ok(Response::new(Full::from(review.to_string()).boxed_unsync()));
        }
        self.delay().await;
        let restores = self.state().restores;
        if self.state().down {
            return Err("connection refused".into());
        }
        if self.strikes() {
            let code = [429, 500, 503][self.state().rng.usize(..3)];
            return Ok(Response::builder()
                .status(code)
                .body(Full::from("busy").boxed_unsync())?);
        }
        if call.param("watch") == "true" {
            let limit = Duration::from_secs(call.param("timeoutSeconds").parse()?);
            let from = call.param("resourceVersion").parse()?;
            return Ok(self.watch(call.into(), from, limit));
        }
        self.state().interfere(&call);
        let (code, answer) = self.state().handle(&call, body);
        self.state().note(format_args!("{call}: {code}"));
        self.delay().await;
        if self.strikes() || self.state().restores != restores {
            return Err("the response was lost".into());
        }
        Ok(Response::builder()
            .status(code)
            .body(Full::from(answer.to_string()).boxed_unsync())?)
    }

    fn watch(self, call: Arc<Call>, from: usize, limit: Duration) -> Answer {
        let restores = self.state().restores;
        let events = stream::unfold(from, move |mut version| {
            let server = self.clone();
            let call = call.clone();
            async move {
                loop {
                    let changed = server.state().changed.clone();
                    while server.state().restores == restores && server.state().version() <= version
                    {
                        changed.notified().await;
                    }
                    if server.state().restores != restores {
                        return None;
                    }
                    let line = server.state().history[version - 1].line_for(&call);
                    version += 1;
                    if let Some(mut line) = line {
                        server.delay().await;
                        if server.strikes() {
                            let status = json!({"code": 410, "message": "expired"});
                            line = format!("{}\n", json!({"type": "ERROR", "object": status}));
                        }
                        return Some((line, version));
                    }
                }
            }
        });
        let events = events.take_until(sleep(limit));
        Response::new(
            StreamBody::new(events.map(|line| Ok(http_body::Frame::data(line.into()))))
                .boxed_unsync(),
        )
    }
}
