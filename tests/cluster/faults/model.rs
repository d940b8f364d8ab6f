//! Holds the simulation's model of the server to the real one, by sending both the same requests.

#[allow(dead_code, reason = "its delays and faults are the simulation's")]
#[path = "../../simulation/server/mod.rs"]
mod server;

use futures::{AsyncBufReadExt, TryStreamExt};
use http::Method;

use crate::support::*;

const GROUP: &str = "model.example.com";

/// A write with each precondition left out, right or stale. Each verb has a field of its own, since the model keeps no
/// `managedFields` for a Foo. A write to a ConfigMap may also set or remove a label and a finalizer.
/// A JSON patch may also test a label or the deletionTimestamp, and an apply may be a dry run.
fn write(choice: [u8; 8], resource: &str, live: &Value) -> (Method, &'static str, String, Value) {
    let [verb, status, uid, version, value, label, finalizer, extra] = choice;
    let is_status = resource == "foos" && status == 0 && verb < 3;
    let pick = |which: u8, field: &str, stale: &str| match which {
        0 => Value::Null,
        1 if !live.is_null() => live["metadata"][field].clone(),
        _ => stale.into(),
    };
    let mut guards = json!({});
    json_patch::merge(
        &mut guards,
        &json!({"uid": pick(uid, "uid", "stale"), "resourceVersion": pick(version, "resourceVersion", "1")}),
    );
    let (kind, api_version, part) = match resource {
        "foos" => (
            "Foo",
            format!("{GROUP}/v1"),
            if is_status { "status" } else { "spec" },
        ),
        _ => ("ConfigMap", "v1".into(), "data"),
    };
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": guards, part: {format!("by{verb}"): value.to_string()}});
    object["metadata"]["name"] = "x".into();
    if resource == "configmaps" && label < 2 {
        object["metadata"]["labels"] = json!({"shade": label.to_string()});
    }
    if resource == "configmaps" && verb == 0 && finalizer == 0 {
        object["metadata"]["finalizers"] = json!([FINALIZER]);
    }
    let path = format!("{resource}/x{}", if is_status { "/status" } else { "" });
    match verb {
        0 => (Method::PATCH, "application/apply-patch+yaml", path, object),
        1 => (Method::PATCH, "application/merge-patch+json", path, object),
        2 => {
            let mut merged = live[part].clone();
            json_patch::merge(&mut merged, &object[part]);
            let steps = [
                ("test", "/metadata/uid".into(), &guards["uid"]),
                ("add", format!("/{part}"), &merged),
                (
                    "replace",
                    "/metadata/resourceVersion".into(),
                    &guards["resourceVersion"],
                ),
            ];
            let steps = steps
                .into_iter()
                .filter(|step| !step.2.is_null())
                .map(|(op, path, value)| json!({"op": op, "path": path, "value": value}));
            let guard = match extra {
                0 => Some(("/metadata/labels", json!({"shade": "0"}))),
                1 => Some(("/metadata/deletionTimestamp", Value::Null)),
                _ => None,
            };
            let guard =
                guard.map(|(path, value)| json!({"op": "test", "path": path, "value": value}));
            (
                Method::PATCH,
                "application/json-patch+json",
                path,
                guard.into_iter().chain(steps).collect(),
            )
        }
        _ => (
            Method::DELETE,
            "application/json",
            path,
            json!({"preconditions": guards}),
        ),
    }
}

/// Builds the request for a write to the object `live`, in the collection below `root`.
fn request(root: &str, choice: [u8; 8], resource: &str, live: &Value) -> http::Request<Value> {
    let (method, media_type, path, body) = write(choice, resource, live);
    let query = match choice[0] {
        0 if choice[7] == 0 => "?fieldManager=applier&force=true&dryRun=All",
        0 => "?fieldManager=applier&force=true",
        1 | 2 => "?fieldManager=patcher",
        _ => "",
    };
    let request = http::Request::builder()
        .method(method)
        .uri(format!("{root}/{path}{query}"));
    request
        .header("content-type", media_type)
        .body(body)
        .unwrap()
}

/// Returns the parts of a watch event in which the model must agree with the real server.
fn content(event: &str) -> Value {
    let event: Value = event.parse().unwrap();
    let object = &event["object"];
    let metadata = &object["metadata"];
    let mut owned = json!({});
    if object["kind"] == "ConfigMap" {
        for entry in metadata["managedFields"].as_array().unwrap() {
            owned[entry["manager"].as_str().unwrap()] = entry["fieldsV1"]["f:data"].clone();
        }
        // A manager may own nothing but an empty map of labels, which the model does not track.
        owned
            .as_object_mut()
            .unwrap()
            .retain(|_, data| !data.is_null());
    }
    json!({
        "type": event["type"],
        "contents": [object["data"], object["spec"], object["status"]],
        "label": metadata["labels"]["shade"],
        "finalizers": metadata["finalizers"],
        "terminating": server::is_terminating(object),
        "owned": owned,
    })
}

#[tokio::test]
async fn the_model_answers_writes_and_makes_events_as_the_real_server_does() {
    let world = World::new().await;
    world.apply(&open_crd(GROUP, "Foo", &["v1"])).await.unwrap();
    compare(world, "/api/v1", "configmaps", "&labelSelector=shade%3D0").await;
    compare(world, &format!("/apis/{GROUP}/v1"), "foos", "").await;
}

/// Sends the same random writes to both servers, and compares what a watch with `selector` shows.
async fn compare(world: &World, api: &str, resource: &str, selector: &str) {
    let mut rng = fastrand::Rng::with_seed(7);
    let model = server::Server::new(0);
    model.state().tracks_fields = true;
    let root = format!("{api}/namespaces/{}", world.namespace());
    let place = server::place(world.namespace(), "x");
    let get = |path: &str| {
        http::Request::get(format!("{root}/{path}"))
            .body(Vec::new())
            .unwrap()
    };

    let list: Value = world.admin().request(get(resource)).await.unwrap();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    let watch = format!("{resource}?watch=true&resourceVersion={version}{selector}");
    let events = world.admin().request_stream(get(&watch)).await.unwrap();
    let mut events = std::pin::pin!(events.lines());
    let watch = server::Call::new(&get(&watch).into_parts().0);

    let mut real = Value::Null;
    let mut codes = std::collections::BTreeSet::new();
    for _ in 0..500 {
        let choice = [4, 2, 3, 3, 2, 3, 2, 4].map(|options| rng.u8(..options));
        let sent = request(&root, choice, resource, &real);
        let sent = sent.map(|body| body.to_string().into_bytes().into());
        let response = world.admin().send(sent).await.unwrap();

        let before = model.state().history.len();
        let live = model.state().get(resource, &place).unwrap_or_default();
        let (parts, body) = request(&root, choice, resource, &live).into_parts();
        let case = format!("{} {} {body} on {live}", parts.method, parts.uri);
        let (code, answer) = model.state().handle(&server::Call::new(&parts), body);
        assert_eq!(code, response.status().as_u16(), "{case}");
        codes.insert(code);
        if code < 300 && parts.uri.to_string().contains("dryRun") {
            let real = response.into_body().collect_bytes().await.unwrap();
            let real: Value = serde_json::from_slice(&real).unwrap();
            let [answer, real] =
                [answer, real].map(|it| content(&json!({"object": it}).to_string()));
            assert_eq!(answer, real, "{case}");
        }

        let now = world.admin().request(get(&format!("{resource}/x"))).await;
        let now: Value = now.unwrap_or_default();
        assert_eq!(model.state().history.len() > before, now != real, "{case}");
        let modelled = model
            .state()
            .history
            .get(before)
            .and_then(|change| change.line_for(&watch));
        if let Some(modelled) = modelled {
            let event = events.try_next().await.unwrap().unwrap();
            assert_eq!(content(&modelled), content(&event), "{case}");
        }
        real = now;
    }
    assert_eq!(Vec::from_iter(codes), [200, 201, 404, 409, 422]);
}
