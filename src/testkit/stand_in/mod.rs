//! An in-memory stand-in for the API server, which answers the requests of a
//! [`Trial`](super::Trial). It does not validate objects or fill in defaults, and its watches
//! never send an event.

mod discovery;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Parts};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Exchange;
use crate::{
    error::Result,
    object::{FieldSelector, Key, Kind, LabelSelector, Snapshot},
};

/// The state of a stand-in API server.
#[derive(Clone, Default)]
pub(super) struct StandIn {
    /// The kinds that discovery lists, in addition to Namespace.
    kinds: Vec<Kind>,
    objects: BTreeMap<ObjectId, Value>,
    /// How many writes have been stored. Generated uids, names and resourceVersions are derived
    /// from this count.
    writes: u64,
}

/// Identifies all the objects of one kind, in the way that a request's URL does.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Collection {
    api_version: String,
    plural: String,
}

/// Identifies one object among the objects of all kinds.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ObjectId {
    collection: Collection,
    key: Key,
}

impl ObjectId {
    fn new(kind: &Kind, key: Key) -> Self {
        let collection = Collection {
            api_version: kind.api_version().into(),
            plural: kind.plural().into(),
        };
        Self { collection, key }
    }
}

/// The HTTP status code and the JSON body with which the stand-in answers a request.
struct Reply {
    code: StatusCode,
    body: Value,
}

impl Reply {
    fn ok(body: Value) -> Self {
        Self {
            code: StatusCode::OK,
            body,
        }
    }

    /// Returns a reply with a Kubernetes `Status` that refuses a request for the object `id`.
    fn failure(code: StatusCode, reason: &str, id: &ObjectId) -> Self {
        let body = json!({
            "status": "Failure",
            "reason": reason,
            "message": reason,
            "details": {"name": id.key.name(), "kind": id.collection.plural},
        });
        Self { code, body }
    }
}

/// Returns a client whose requests are answered by `stand_in`, with no network in between.
pub(super) fn client(stand_in: Arc<Mutex<StandIn>>) -> Client {
    let service = tower::service_fn(move |request| respond(stand_in.clone(), request));
    Client::new(service, "default")
}

async fn respond(
    stand_in: Arc<Mutex<StandIn>>,
    request: Request<Body>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let request = Exchange::new(&head, &body.collect_bytes().await?);
    if request.verb == "watch" {
        let no_events = futures::stream::pending::<Result<Frame<Bytes>, Infallible>>();
        return Ok(Response::new(StreamBody::new(no_events).boxed_unsync()));
    }
    // A delete has its options in its body.
    let is_dry_run =
        query_parameter(&request.query, "dryRun").is_some() || request.body["dryRun"].is_array();
    let reply = if is_dry_run {
        stand_in.lock().clone().answer(&head, request)?
    } else {
        stand_in.lock().answer(&head, request)?
    };
    let body = Full::from(reply.body.to_string()).boxed_unsync();
    Ok(Response::builder().status(reply.code).body(body)?)
}

impl StandIn {
    /// Creates a stand-in with no objects, whose discovery lists `kinds`.
    pub(super) fn new(kinds: Vec<Kind>) -> Self {
        Self {
            kinds,
            ..Self::default()
        }
    }

    /// Stores `object`, and adds its kind to discovery.
    pub(super) fn insert(&mut self, kind: &Kind, key: Key, object: Value) {
        self.kinds.push(kind.clone());
        self.store(ObjectId::new(kind, key), object);
    }

    pub(super) fn get(&self, kind: &Kind, key: Key) -> Option<&Value> {
        self.objects.get(&ObjectId::new(kind, key))
    }

    /// Stores `object` with the name, namespace, uid and resourceVersion that an API server would
    /// give it, and returns the result. An object that has a deletionTimestamp and no finalizers is
    /// removed instead of being stored.
    fn store(&mut self, id: ObjectId, mut object: Value) -> Value {
        let old = self.objects.remove(&id);
        self.writes += 1;
        let old_metadata = |name| old.as_ref().map(|old| old["metadata"][name].clone());
        let uid = old_metadata("uid")
            .or(object["metadata"].get("uid").cloned())
            .unwrap_or_else(|| format!("uid-{}", self.writes).into());
        let metadata = json!({
            "name": id.key.name(),
            "namespace": id.key.namespace(),
            "uid": uid,
            "resourceVersion": old_metadata("resourceVersion"),
        });
        json_patch::merge(&mut object, &json!({"metadata": metadata}));

        // A write that changes nothing keeps the resourceVersion, as it does on a real API server.
        if old.as_ref() != Some(&object) {
            object["metadata"]["resourceVersion"] = self.resource_version().into();
        }
        let is_terminating = !object["metadata"]["deletionTimestamp"].is_null();
        let has_finalizers = object["metadata"]["finalizers"].get(0).is_some();
        if !is_terminating || has_finalizers {
            self.objects.insert(id, object.clone());
        }
        object
    }

    /// Returns the resourceVersion of the latest write.
    ///
    /// The first write gets 2, so that no object has the resourceVersion 1. lapstrake sends 1 as
    /// the precondition of an apply that may only create, and expects a conflict if the object
    /// exists.
    fn resource_version(&self) -> String {
        (self.writes + 1).to_string()
    }

    /// Answers any request other than a watch.
    fn answer(&mut self, head: &Parts, request: Exchange) -> Result<Reply> {
        let api_version = api_version_in(head.uri.path());
        let (plural, subresource) = request
            .resource
            .split_once('/')
            .unwrap_or((&request.resource, ""));
        if plural.is_empty() {
            return Ok(discovery::answer(&self.kinds, head.uri.path()));
        }
        let collection = Collection {
            api_version,
            plural: plural.into(),
        };
        let namespace = match request.namespace.as_str() {
            "" => None,
            namespace => Some(namespace),
        };
        if request.verb == "list" {
            let list = self.list(&collection, namespace, &request.query)?;
            return Ok(Reply::ok(list));
        }

        let key = Key::new(namespace, &self.object_name(&request));
        let id = ObjectId { collection, key };
        if let Some(object) = self.objects.get(&id).cloned() {
            return self.answer_for_existing(id, object, request);
        }
        let can_create = matches!(request.verb, "create" | "apply") && subresource.is_empty();
        if !can_create {
            return Ok(Reply::failure(StatusCode::NOT_FOUND, "NotFound", &id));
        }
        Ok(Reply {
            code: StatusCode::CREATED,
            body: self.store(id, request.body),
        })
    }

    /// Returns the name of the object that `request` is about. A create has the name in its body or
    /// asks for a generated name, and every other request has the name in its URL.
    fn object_name(&self, request: &Exchange) -> String {
        if request.verb != "create" || !request.name.is_empty() {
            return request.name.clone();
        }
        let metadata = &request.body["metadata"];
        if let Some(name) = metadata["name"].as_str() {
            return name.into();
        }
        let prefix = metadata["generateName"].as_str().unwrap_or_default();
        format!("{prefix}{}", self.writes)
    }

    /// Answers a request about the object `id`, which exists and has the contents `object`.
    fn answer_for_existing(
        &mut self,
        id: ObjectId,
        mut object: Value,
        request: Exchange,
    ) -> Result<Reply> {
        let sent = request.body;
        let is_stale = sent["metadata"]
            .get("resourceVersion")
            .is_some_and(|version| *version != object["metadata"]["resourceVersion"]);
        match request.verb {
            "get" => return Ok(Reply::ok(object)),
            "create" if request.resource == "pods/eviction" => {
                object["metadata"]["deletionTimestamp"] = json!(Timestamp::now().to_string());
            }
            // Anything else that is posted to a subresource is sent back, and changes nothing.
            "create" if request.resource.contains('/') => return Ok(Reply::ok(sent)),
            "create" => return Ok(Reply::failure(StatusCode::CONFLICT, "AlreadyExists", &id)),
            _ if is_stale => return Ok(Reply::failure(StatusCode::CONFLICT, "Conflict", &id)),
            "delete" => {
                object["metadata"]["deletionTimestamp"] = json!(Timestamp::now().to_string());
            }
            "update" => object = sent,
            _ if request.resource == "pods/resize" => resize(&mut object, &sent),
            // Only the body of a JSON patch is a list.
            _ if sent.is_array() => {
                let patch: json_patch::Patch = serde_json::from_value(sent)?;
                json_patch::patch(&mut object, &patch)?;
            }
            // A server-side apply is treated as a merge patch, so the fields that it omits stay.
            _ => json_patch::merge(&mut object, &sent),
        }
        Ok(Reply::ok(self.store(id, object)))
    }

    /// Returns the list of the objects in `collection` that are in `namespace`, if one is given,
    /// and that match the label selector and the field selector in the query string `query`.
    fn list(&self, collection: &Collection, namespace: Option<&str>, query: &str) -> Result<Value> {
        let labels = match query_parameter(query, "labelSelector") {
            Some(text) => text.parse()?,
            None => LabelSelector::default(),
        };
        let fields = match query_parameter(query, "fieldSelector") {
            Some(text) => text.parse()?,
            None => FieldSelector::default(),
        };
        // Selectors match snapshots, and a snapshot needs a kind. The kind's name plays no part.
        let kind = Kind::new(&collection.api_version, "", &collection.plural);
        let mut items = Vec::new();
        for (id, object) in &self.objects {
            let snapshot = Snapshot::parse(&kind, &object.to_string())?;
            let is_in_namespace = namespace.is_none() || namespace == id.key.namespace();
            if id.collection == *collection
                && is_in_namespace
                && labels.matches(&snapshot)
                && fields.matches(&snapshot)
            {
                items.push(object);
            }
        }
        Ok(json!({"metadata": {"resourceVersion": self.resource_version()}, "items": items}))
    }
}

/// Returns the API version in a request's URL path, such as `apps/v1` for `/apis/apps/v1/...`.
fn api_version_in(path: &str) -> String {
    let segments: Vec<&str> = path.split('/').collect();
    match segments.as_slice() {
        ["", "apis", group, version, ..] => format!("{group}/{version}"),
        _ => "v1".into(),
    }
}

/// Returns the decoded value of the parameter `name` in the query string `query`.
fn query_parameter(query: &str, name: &str) -> Option<String> {
    form_urlencoded::parse(query.as_bytes())
        .find(|(other, _)| other == name)
        .map(|(_, value)| value.into_owned())
}

/// Merges each container in `patch` into the container of `pod` that has the same name.
fn resize(pod: &mut Value, patch: &Value) {
    let Some(Value::Array(containers)) = pod.pointer_mut("/spec/containers") else {
        return;
    };
    for patched in patch["spec"]["containers"].as_array().into_iter().flatten() {
        let has_name = |container: &&mut Value| container["name"] == patched["name"];
        if let Some(container) = containers.iter_mut().find(has_name) {
            json_patch::merge(container, patched);
        }
    }
}
