//! Holds the simulation's model of the server to the real one, by sending both the same requests.

#[allow(dead_code, reason = "its delays and faults are the simulation's")]
#[path = "../../simulation/server.rs"]
mod server;

use futures::{AsyncBufReadExt, TryStreamExt};
use http::Method;

use crate::support::*;

const GROUP: &str = "model.example.com";

/// A write with each precondition left out, right or stale. Each verb has a field of its own, since the model keeps no
/// `managedFields`.
fn write(choice: [u8; 5], resource: &str, live: &Value) -> (Method, &'static str, String, Value) {
    let [verb, status, uid, version, value] = choice;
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
            (
                Method::PATCH,
                "application/json-patch+json",
                path,
                steps.collect(),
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

#[tokio::test]
async fn the_model_answers_writes_and_makes_events_as_the_real_server_does() {
    let (world, mut rng) = (World::new().await, fastrand::Rng::with_seed(7));
    world.apply(&open_crd(GROUP, "Foo", &["v1"])).await.unwrap();
    for (resource, root) in [
        ("configmaps", "/api/v1".to_owned()),
        ("foos", format!("/apis/{GROUP}/v1")),
    ] {
        let (model, root) = (
            server::Server::new(0),
            format!("{root}/namespaces/{}", world.namespace()),
        );
        let get = |path: String| {
            http::Request::get(format!("{root}/{path}"))
                .body(Vec::new())
                .unwrap()
        };
        let list: Value = world.admin().request(get(resource.into())).await.unwrap();
        let watch = get(format!(
            "{resource}?watch=true&resourceVersion={}",
            list["metadata"]["resourceVersion"].as_str().unwrap()
        ));
        let mut events = std::pin::pin!(world.admin().request_stream(watch).await.unwrap().lines());
        let (mut real, mut codes) = (Value::Null, std::collections::BTreeSet::new());
        for _ in 0..500 {
            let choice = [
                rng.u8(..4),
                rng.u8(..2),
                rng.u8(..3),
                rng.u8(..3),
                rng.u8(..2),
            ];
            let (method, media_type, path, body) = write(choice, resource, &real);
            let query = if choice[0] == 0 {
                "?fieldManager=m&force=true"
            } else {
                ""
            };
            let request = http::Request::builder()
                .method(method)
                .uri(format!("{root}/{path}{query}"))
                .header("content-type", media_type);
            let response = world
                .admin()
                .send(request.body(body.to_string().into_bytes().into()).unwrap())
                .await
                .unwrap();

            let before = model.state().history.len();
            let live = model.state().get(resource, "x").unwrap_or_default();
            let (method, media_type, path, body) = write(choice, resource, &live);
            let (code, _) = model.state().handle(
                &method,
                media_type,
                &path.split('/').collect::<Vec<_>>(),
                body.clone(),
            );
            assert_eq!(
                code,
                response.status().as_u16(),
                "{method} {media_type} {path} {body} on {live}"
            );
            codes.insert(code);

            let modelled = model
                .state()
                .history
                .get(before)
                .map(|(_, event)| event.clone());
            let content = |event: &Value| {
                json!([
                    event["type"],
                    event["object"]["data"],
                    event["object"]["spec"],
                    event["object"]["status"]
                ])
            };
            let now: Value = world
                .admin()
                .request(get(format!("{resource}/x")))
                .await
                .unwrap_or_default();
            assert_eq!(
                modelled.is_some(),
                now != real,
                "{method} {media_type} {path} {body} on {live}"
            );
            if let Some(modelled) = modelled {
                assert_eq!(
                    content(&modelled),
                    content(&events.try_next().await.unwrap().unwrap().parse().unwrap())
                );
            }
            real = now;
        }
        assert_eq!(Vec::from_iter(codes), [200, 201, 404, 409, 422]);
    }
}
