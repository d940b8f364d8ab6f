//! Answers each request other than a watch.

use std::{collections::BTreeMap, fmt};

use http::{Method, request::Parts};
use serde_json::{Value, json};

use super::{State, fields, finalizers, is_terminating, place, rival, text};

/// A status code and a body.
type Reply = (u16, Value);

/// All of a request but its body.
pub(crate) struct Call {
    method: Method,
    is_apply: bool,
    namespace: String,
    pub(super) resource: String,
    /// The object's name, which is empty in a request for a collection.
    name: String,
    is_status: bool,
    params: BTreeMap<String, String>,
}

impl Call {
    pub(crate) fn new(request: &Parts) -> Self {
        let path = request.uri.path().split_once("/v1/").unwrap().1;
        let (namespace, path) = match path.strip_prefix("namespaces/") {
            Some(rest) => rest.split_once('/').unwrap(),
            None => ("", path),
        };
        let mut segments = path.split('/');
        let query = request.uri.query().unwrap_or_default();
        let params = query.split('&').filter_map(|pair| pair.split_once('='));
        let unescape = |value: &str| value.replace("%2F", "/").replace("%3D", "=");
        let media_type = request.headers.get("content-type");
        Self {
            method: request.method.clone(),
            is_apply: media_type.is_some_and(|value| value.to_str().unwrap().contains("apply")),
            namespace: namespace.into(),
            resource: segments.next().unwrap().into(),
            name: segments.next().unwrap_or_default().into(),
            is_status: segments.next().is_some(),
            params: params
                .map(|(name, value)| (name.into(), unescape(value)))
                .collect(),
        }
    }

    pub(super) fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", String::as_str)
    }

    pub(super) fn place(&self) -> String {
        place(&self.namespace, &self.name)
    }

    pub(super) fn may_store(&self) -> bool {
        self.method != Method::GET && !self.is_dry_run()
    }

    fn is_dry_run(&self) -> bool {
        self.param("dryRun") == "All"
    }

    /// Returns `true` if a list or watch covers `object`. A selector can only ask for one label's
    /// value, or for one name.
    pub(super) fn selects(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let label = self.param("labelSelector").split_once('=');
        let name = self.param("fieldSelector").strip_prefix("metadata.name=");
        metadata["namespace"] == self.namespace
            && label.is_none_or(|(key, value)| metadata["labels"][key] == value)
            && name.is_none_or(|name| metadata["name"] == name)
    }

    fn refuse(&self, code: u16) -> Reply {
        let details = json!({"name": self.name, "kind": self.resource});
        (
            code,
            json!({"code": code, "message": "refused", "details": details}),
        )
    }

    fn refuse_field(&self, field: &str) -> Reply {
        let (code, mut status) = self.refuse(422);
        status["details"]["causes"] = json!([{"field": field}]);
        (code, status)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = place(&self.namespace, &self.name);
        let subresource = if self.is_status { "/status" } else { "" };
        let dry_run = if self.is_dry_run() { " (dry run)" } else { "" };
        write!(
            f,
            "{} {} {place}{subresource}{dry_run}",
            self.method, self.resource
        )
    }
}

impl State {
    pub(crate) fn handle(&mut self, call: &Call, body: Value) -> Reply {
        if call.method == Method::GET && call.name.is_empty() {
            let items: Vec<_> = self
                .all(&call.resource)
                .filter(|object| call.selects(object))
                .collect();
            let metadata = json!({"resourceVersion": self.version().to_string()});
            return (200, json!({"metadata": metadata, "items": items}));
        }
        let old = self.get(&call.resource, &call.place());
        let name = (call.resource.clone(), call.place());
        let just_read = self.just_read.remove(&name);
        if call.method == Method::GET {
            self.just_read
                .extend(old.clone().map(|object| (name, object)));
            return old.map_or_else(|| call.refuse(404), |object| (200, object));
        }
        // A delete cannot require an owner, so one without a resourceVersion is judged by what the
        // read just before it showed.
        let is_unlocked_delete =
            call.method == Method::DELETE && body["preconditions"]["resourceVersion"].is_null();
        let judged = just_read.filter(|_| is_unlocked_delete);
        let judged = judged.filter(|read| read["metadata"]["uid"] == body["preconditions"]["uid"]);
        let version = self.version();
        let (code, answer) = match &old {
            Some(old) => self.change(call, old, body),
            None => self.create(call, body),
        };
        if let Some(observer) = &self.observer
            && call.resource == "configmaps"
            && self.version() != version
        {
            let new = (call.method != Method::DELETE).then_some(&answer);
            observer(self, judged.as_ref().or(old.as_ref()), new);
        }
        (code, answer)
    }

    /// Answers a write whose path names no existing object.
    fn create(&mut self, call: &Call, mut body: Value) -> Reply {
        if call.method == Method::POST {
            let name = text(&body["metadata"]["name"]);
            if name.is_empty() {
                body["metadata"]["name"] = format!("generated-{}", self.created).into();
            } else if self
                .find(&call.resource, &place(&call.namespace, name))
                .is_some()
            {
                let (code, mut status) = call.refuse(409);
                status["reason"] = "AlreadyExists".into();
                return (code, status);
            }
            body["metadata"]["namespace"] = call.namespace.clone().into();
            return (
                201,
                self.update(&call.resource, body, call.param("fieldManager")),
            );
        }
        if !call.is_apply || call.is_status {
            return call.refuse(404);
        }
        // Whatever its resourceVersion, an apply with no uid creates.
        if !body["metadata"]["uid"].is_null() {
            return call.refuse(409);
        }
        if call.resource == "foos" {
            self.violations
                .push(format!("{} was brought back", call.name));
        }
        let blank = json!({"metadata": {"namespace": call.namespace}});
        let object = self.applied(call, &blank, &body);
        if call.is_dry_run() {
            return (201, object);
        }
        (201, self.put(&call.resource, object))
    }

    fn applied(&self, call: &Call, old: &Value, sent: &Value) -> Value {
        let mut new = old.clone();
        json_patch::merge(&mut new, sent);
        if self.tracks_fields && call.resource == "configmaps" {
            fields::apply(old, sent, &mut new, call.param("fieldManager"), &self.now());
        }
        new
    }

    fn change(&mut self, call: &Call, old: &Value, body: Value) -> Reply {
        let is_delete = call.method == Method::DELETE;
        let new = if call.is_apply {
            Some(self.applied(call, old, &body))
        } else if is_delete {
            Some(with_preconditions(old, &body["preconditions"]))
        } else {
            patched(old, body)
        };
        let Some(mut new) = new else {
            return call.refuse(422);
        };
        if new["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"] {
            return call.refuse(409);
        }
        // A custom resource's status ignores a wrong uid.
        if new["metadata"]["uid"] != old["metadata"]["uid"] && !call.is_status {
            return if is_delete {
                call.refuse(409)
            } else {
                call.refuse_field("metadata.uid")
            };
        }
        if is_delete {
            let place = place(&call.namespace, &call.name);
            self.delete(&call.resource, &place);
            let remaining = self.get(&call.resource, &place);
            return (
                200,
                remaining.unwrap_or_else(|| json!({"kind": "Status", "metadata": {}})),
            );
        }
        let adds_finalizer = finalizers(&new)
            .iter()
            .any(|name| !finalizers(old).contains(name));
        if is_terminating(old) && adds_finalizer {
            return call.refuse_field("metadata.finalizers");
        }
        forget_wall_clock(&mut new);
        if call.is_dry_run() {
            new["metadata"]["uid"] = old["metadata"]["uid"].clone();
            return (200, new);
        }
        self.violations.extend(rival::objection(old, &new));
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
        if call.is_apply {
            return (200, self.put(&call.resource, new));
        }
        (
            200,
            self.update(&call.resource, new, call.param("fieldManager")),
        )
    }
}

/// Replaces the times in an object's conditions, which come from the real clock. Whether a later write
/// changes anything would otherwise depend on how fast the machine is.
fn forget_wall_clock(object: &mut Value) {
    let conditions = object.pointer_mut("/status/conditions");
    for condition in conditions
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        condition["lastTransitionTime"] = "2000-01-01T00:00:00Z".into();
    }
}

/// Returns `old` with the uid and resourceVersion that a delete request expects it to have.
fn with_preconditions(old: &Value, preconditions: &Value) -> Value {
    let mut expected = old.clone();
    for field in ["uid", "resourceVersion"] {
        if !preconditions[field].is_null() {
            expected["metadata"][field] = preconditions[field].clone();
        }
    }
    expected
}

/// Applies a merge patch or a JSON patch. Returns `None` if a step of a JSON patch fails.
fn patched(old: &Value, mut patch: Value) -> Option<Value> {
    let mut new = old.clone();
    let Some(steps) = patch.as_array_mut() else {
        json_patch::merge(&mut new, &patch);
        return Some(new);
    };
    // The API server lets a missing field pass a test for null.
    steps.retain(|step| {
        step["op"] != "test"
            || !step["value"].is_null()
            || old.pointer(text(&step["path"])).is_some()
    });
    let steps: json_patch::Patch = serde_json::from_value(patch).unwrap();
    json_patch::patch(&mut new, &steps).ok()?;
    Some(new)
}
