//! An API server in memory, with only the rules of versions, preconditions and watches. Every request, response and
//! event is delayed by a seeded amount on the paused clock, so each seed is another order of them.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::{Client, client::Body};
use lapstrake::Result;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

#[derive(Clone)]
pub(crate) struct Server(Arc<Mutex<State>>);

pub(crate) struct State {
    pub(crate) objects: BTreeMap<(String, String), Value>,
    /// The event of version `n` is at index `n - 2`: no object has version 1.
    pub(crate) history: Vec<(String, Value)>,
    /// Not a `watch` channel, which wakes its receivers in an order that no seed decides.
    changed: Arc<Notify>,
    /// How many objects have been created, and how many restores there have been.
    created: usize,
    pub(crate) restores: usize,
    down: bool,
    pub(crate) rng: fastrand::Rng,
    /// Whether responses get lost and watches expire.
    pub(crate) faulty: bool,
    /// What has happened, for the report of a failure.
    pub(crate) journal: Vec<String>,
    began: Instant,
    pub(crate) violations: Vec<String>,
}

impl State {
    pub(crate) fn get(&self, resource: &str, name: &str) -> Option<Value> {
        self.objects.get(&(resource.into(), name.into())).cloned()
    }

    fn note(&mut self, what: std::fmt::Arguments<'_>) {
        self.journal
            .push(format!("{:8.3} {what}", self.began.elapsed().as_secs_f64()));
    }

    fn version(&self) -> usize {
        self.history.len() + 1
    }

    /// Stores an object. As on the real server, a write that changes nothing keeps the version and makes no event.
    pub(crate) fn put(&mut self, resource: &str, mut object: Value) -> Value {
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        let old = self.get(resource, &name);
        for field in ["uid", "resourceVersion", "generation"] {
            object["metadata"][field] = old
                .as_ref()
                .map_or(Value::Null, |old| old["metadata"][field].clone());
        }
        if old.as_ref() == Some(&object) {
            return object;
        }
        if old.is_none() {
            self.created += 1;
            object["metadata"]["uid"] = format!("uid-{}", self.created).into();
        }
        if old.as_ref().is_none_or(|old| old["spec"] != object["spec"]) {
            object["metadata"]["generation"] =
                (object["metadata"]["generation"].as_u64().unwrap_or(0) + 1).into();
        }
        let object = self.emit(
            resource,
            if old.is_some() { "MODIFIED" } else { "ADDED" },
            object,
        );
        self.objects.insert((resource.into(), name), object.clone());
        object
    }

    pub(crate) fn delete(&mut self, resource: &str, name: &str) {
        if let Some(object) = self.objects.remove(&(resource.into(), name.into())) {
            self.emit(resource, "DELETED", object);
        }
    }

    /// Goes back to an earlier version. Those after it will be used again.
    fn restore(&mut self) {
        let kept = self.history.len().saturating_sub(self.rng.usize(..12));
        self.history.truncate(kept);
        self.objects.clear();
        for (resource, event) in &self.history {
            let key = (
                resource.clone(),
                event["object"]["metadata"]["name"]
                    .as_str()
                    .unwrap()
                    .to_owned(),
            );
            _ = if event["type"] == "DELETED" {
                self.objects.remove(&key)
            } else {
                self.objects.insert(key, event["object"].clone())
            };
        }
        self.note(format_args!("restored to {}", kept + 1));
        self.restores += 1;
        self.changed.notify_waiters();
    }

    fn emit(&mut self, resource: &str, event: &str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.version() + 1).to_string().into();
        let [name, uid, version] =
            ["name", "uid", "resourceVersion"].map(|field| &object["metadata"][field]);
        self.note(format_args!("{event} {resource} {name} {uid} at {version}"));
        self.history
            .push((resource.into(), json!({"type": event, "object": object})));
        self.changed.notify_waiters();
        object
    }

    pub(crate) fn handle(
        &mut self,
        method: &Method,
        media_type: &str,
        path: &[&str],
        mut body: Value,
    ) -> (u16, Value) {
        let (resource, name, is_status) = (
            path[0],
            path.get(1).copied().unwrap_or_default(),
            path.len() == 3,
        );
        let refuse = |code: u16| {
            (
                code,
                json!({"code": code, "message": "refused", "details": {"name": name, "kind": resource}}),
            )
        };
        let old = self.get(resource, name);
        if method == Method::GET {
            if !name.is_empty() {
                return old.map_or(refuse(404), |object| (200, object));
            }
            let items: Vec<_> = self
                .objects
                .iter()
                .filter(|((kind, _), _)| kind == resource)
                .map(|(_, object)| object)
                .collect();
            return (
                200,
                json!({"metadata": {"resourceVersion": self.version().to_string()}, "items": items}),
            );
        }
        let (is_apply, is_delete) = (media_type.contains("apply"), method == Method::DELETE);
        let Some(old) = old else {
            return match body["metadata"]["uid"].is_null() {
                _ if method == Method::POST => {
                    body["metadata"]["name"] = format!("generated-{}", self.created).into();
                    (201, self.put(resource, body))
                }
                _ if !is_apply || is_status => refuse(404),
                // Whatever its version, an apply with no uid creates.
                true => {
                    self.violations
                        .extend((resource == "foos").then(|| format!("{name} was brought back")));
                    (201, self.put(resource, body))
                }
                false => refuse(409),
            };
        };

        let mut new = old.clone();
        match body.as_array() {
            Some(_)
                if json_patch::patch(
                    &mut new,
                    &serde_json::from_value::<json_patch::Patch>(body.clone()).unwrap(),
                )
                .is_err() =>
            {
                return refuse(422);
            }
            Some(_) => {}
            None if is_delete => {
                json_patch::merge(&mut new["metadata"], &without_nulls(&body["preconditions"]))
            }
            None => json_patch::merge(&mut new, &body),
        }
        if new["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"] {
            return refuse(409);
        }
        // A custom resource's status ignores a wrong uid.
        if new["metadata"]["uid"] != old["metadata"]["uid"] && !is_status {
            let cause =
                json!({"name": name, "kind": resource, "causes": [{"field": "metadata.uid"}]});
            return if is_delete {
                refuse(409)
            } else {
                (
                    422,
                    json!({"code": 422, "message": "refused", "details": cause}),
                )
            };
        }
        if is_delete {
            self.delete(resource, name);
            return (200, json!({"kind": "Status", "metadata": {}}));
        }
        let signed = [
            &new["status"]["writer"],
            &new["metadata"]["annotations"]["writer"],
        ];
        if signed
            .iter()
            .any(|writer| !writer.is_null() && **writer != old["metadata"]["uid"])
        {
            self.violations
                .push(format!("a write landed on the wrong uid: {new}"));
        }
        (200, self.put(resource, new))
    }
}

fn without_nulls(value: &Value) -> Value {
    value
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

impl Server {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            objects: BTreeMap::new(),
            history: Vec::new(),
            changed: Arc::default(),
            created: 0,
            restores: 0,
            down: false,
            rng: fastrand::Rng::with_seed(seed),
            faulty: false,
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
        let body = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
        let path: Vec<&str> = parts
            .uri
            .path()
            .split_once("/namespaces/default/")
            .unwrap()
            .1
            .split('/')
            .collect();
        let query = parts.uri.query().unwrap_or_default();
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
        if query.contains("watch=true") {
            let param = |name| {
                query
                    .split('&')
                    .find_map(|pair| pair.strip_prefix(name))
                    .unwrap()
            };
            let limit = Duration::from_secs(param("timeoutSeconds=").parse()?);
            return Ok(self.watch(path[0].into(), param("resourceVersion=").parse()?, limit));
        }
        let media_type = parts
            .headers
            .get("content-type")
            .map_or("", |value| value.to_str().unwrap());
        let (code, answer) = self.state().handle(&parts.method, media_type, &path, body);
        self.state()
            .note(format_args!("{} {}: {code}", parts.method, path.join("/")));
        self.delay().await;
        if self.strikes() || self.state().restores != restores {
            return Err("the response was lost".into());
        }
        Ok(Response::builder()
            .status(code)
            .body(Full::from(answer.to_string()).boxed_unsync())?)
    }

    fn watch(self, resource: String, from: usize, limit: Duration) -> Answer {
        let restores = self.state().restores;
        let events = stream::unfold(from, move |mut version| {
            let (server, resource) = (self.clone(), resource.clone());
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
                    let (kind, mut event) = server.state().history[version - 1].clone();
                    version += 1;
                    if kind == resource {
                        server.delay().await;
                        if server.strikes() {
                            event = json!({"type": "ERROR", "object": {"code": 410, "message": "expired"}});
                        }
                        return Some((event, version));
                    }
                }
            }
        });
        let events = events.take_until(sleep(limit));
        Response::new(
            StreamBody::new(
                events.map(|event| Ok(http_body::Frame::data(format!("{event}\n").into()))),
            )
            .boxed_unsync(),
        )
    }
}
