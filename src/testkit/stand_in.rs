//! Answers a [`Trial`](super::Trial)'s requests from made-up objects. It checks nothing and defaults nothing.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Parts};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Exchange;
use crate::{
    error::Result,
    object::{FieldSelector, Key, Kind, LabelSelector, Snapshot},
};

/// An API version and a plural, and a key.
type Place = ((String, String), Key);

#[derive(Clone, Default)]
pub(super) struct StandIn {
    /// The kinds that discovery shows.
    pub(super) kinds: Vec<Kind>,
    objects: BTreeMap<Place, Value>,
    writes: u64,
}

fn place(kind: &Kind, key: Key) -> Place {
    ((kind.api_version().into(), kind.plural().into()), key)
}

pub(super) fn client(stand_in: Arc<Mutex<StandIn>>) -> Client {
    let answer = move |request: Request<Body>| {
        let stand_in = stand_in.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = Exchange::new(&head, &body.collect_bytes().await?);
            if request.verb == "watch" {
                let silence = futures::stream::pending::<Result<Frame<Bytes>, Infallible>>();
                return Ok(Response::new(StreamBody::new(silence).boxed_unsync()));
            }
            let (code, body) = stand_in.lock().answer(&head, request)?;
            Result::<_>::Ok(
                Response::builder()
                    .status(code)
                    .body(Full::from(body.to_string()).boxed_unsync())?,
            )
        }
    };
    Client::new(tower::service_fn(answer), "default")
}

impl StandIn {
    pub(super) fn insert(&mut self, kind: &Kind, key: Key, object: Value) {
        self.kinds.push(kind.clone());
        self.store(place(kind, key), object);
    }

    pub(super) fn get(&self, kind: &Kind, key: Key) -> Option<&Value> {
        self.objects.get(&place(kind, key))
    }

    /// Fills in what the server would have, and gives the result. A terminating object with no finalizers is gone.
    fn store(&mut self, place: Place, mut object: Value) -> Value {
        let old = self.objects.remove(&place);
        self.writes += 1;
        let kept = |name| old.as_ref().map(|old| old["metadata"][name].clone());
        let uid = kept("uid")
            .or(object["metadata"].get("uid").cloned())
            .unwrap_or_else(|| format!("uid-{}", self.writes).into());
        let marks = json!({"name": place.1.name(), "namespace": place.1.namespace(), "uid": uid, "resourceVersion": kept("resourceVersion")});
        json_patch::merge(&mut object, &json!({"metadata": marks}));
        if old.as_ref() != Some(&object) {
            // Version 1 is the lock of an apply that may only create.
            object["metadata"]["resourceVersion"] = (self.writes + 1).to_string().into();
        }
        if object["metadata"]["deletionTimestamp"].is_null()
            || object["metadata"]["finalizers"].get(0).is_some()
        {
            self.objects.insert(place, object.clone());
        }
        object
    }

    fn answer(&mut self, head: &Parts, request: Exchange) -> Result<(StatusCode, Value)> {
        let api_version = match Vec::from_iter(head.uri.path().split('/')).as_slice() {
            ["", "apis", group, version, ..] => format!("{group}/{version}"),
            _ => "v1".into(),
        };
        let (plural, subresource) = request
            .resource
            .split_once('/')
            .unwrap_or((&request.resource, ""));
        let (collection, namespace) = (
            (api_version, plural.to_owned()),
            Some(&*request.namespace).filter(|name| !name.is_empty()),
        );
        if plural.is_empty() {
            return Ok((StatusCode::OK, self.discover(&collection.0)));
        }
        if request.verb == "list" {
            return Ok((
                StatusCode::OK,
                self.list(&collection, namespace, &request.query)?,
            ));
        }
        let (mut sent, generated) = (request.body, self.writes);
        let name = match (
            sent["metadata"]["name"].as_str(),
            sent["metadata"]["generateName"].as_str(),
        ) {
            _ if request.verb != "create" => request.name,
            (Some(name), _) => name.into(),
            (None, stem) => format!("{}{generated}", stem.unwrap_or_default()),
        };
        let refuse = |code: StatusCode, reason: &str| {
            let details = json!({"name": name, "kind": plural});
            Ok((
                code,
                json!({"status": "Failure", "reason": reason, "message": reason, "details": details}),
            ))
        };
        let place = (collection, Key::new(namespace, &name));
        let Some(mut object) = self.objects.get(&place).cloned() else {
            let creates = matches!(request.verb, "create" | "apply") && subresource.is_empty();
            return if creates {
                Ok((StatusCode::CREATED, self.store(place, sent)))
            } else {
                refuse(StatusCode::NOT_FOUND, "NotFound")
            };
        };
        let lock = sent["metadata"].get("resourceVersion");
        match request.verb {
            "get" => return Ok((StatusCode::OK, object)),
            "create" => return refuse(StatusCode::CONFLICT, "AlreadyExists"),
            _ if lock.is_some_and(|lock| *lock != object["metadata"]["resourceVersion"]) => {
                return refuse(StatusCode::CONFLICT, "Conflict");
            }
            "delete" => {
                object["metadata"]["deletionTimestamp"] = json!(Timestamp::now().to_string())
            }
            "update" => object = sent.take(),
            _ if sent.is_array() => json_patch::patch(
                &mut object,
                &serde_json::from_value::<json_patch::Patch>(sent)?,
            )?,
            _ => json_patch::merge(&mut object, &sent),
        }
        Ok((StatusCode::OK, self.store(place, object)))
    }

    fn discover(&self, api_version: &str) -> Value {
        let namespaces = Kind::of::<k8s_openapi::api::core::v1::Namespace>();
        let served = self
            .kinds
            .iter()
            .chain([&namespaces])
            .filter(|kind| kind.api_version() == api_version);
        let resource = |kind: &Kind| json!({"name": kind.plural(), "singularName": "", "kind": kind.name(), "namespaced": kind.is_namespaced(), "verbs": []});
        json!({"groupVersion": api_version, "resources": Value::from_iter(served.map(resource))})
    }

    fn list(
        &self,
        collection: &(String, String),
        namespace: Option<&str>,
        query: &str,
    ) -> Result<Value> {
        let parameter = |name| {
            form_urlencoded::parse(query.as_bytes())
                .find(|(other, _)| other == name)
                .map(|(_, value)| value)
        };
        let labels: LabelSelector = parameter("labelSelector")
            .map(|text| text.parse())
            .transpose()?
            .unwrap_or_default();
        let fields: FieldSelector = parameter("fieldSelector")
            .map(|text| text.parse())
            .transpose()?
            .unwrap_or_default();
        let (kind, mut items) = (Kind::new(&collection.0, "", &collection.1), Vec::new());
        for ((other, key), object) in &self.objects {
            let snapshot = Snapshot::parse(&kind, &object.to_string())?;
            let is_within =
                other == collection && (namespace.is_none() || namespace == key.namespace());
            items.extend(
                (is_within && labels.matches(&snapshot) && fields.matches(&snapshot))
                    .then_some(object),
            );
        }
        Ok(json!({"metadata": {"resourceVersion": (self.writes + 1).to_string()}, "items": items}))
    }
}
