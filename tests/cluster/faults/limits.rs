//! Objects at the limits, and past them.

use http_body_util::{BodyExt, Full};
use kube::client::Body;

use crate::support::*;

#[tokio::test]
async fn an_object_that_is_too_deep_or_too_large_is_set_aside_and_the_largest_real_one_is_served() {
    let world = World::new().await;
    world
        .apply(&open_crd("limits.example.com", "Blob", &["v1"]))
        .await
        .unwrap();
    #[derive(kube::CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize)]
    #[kube(
        group = "limits.example.com",
        version = "v1",
        kind = "Blob",
        namespaced,
        schema = "disabled"
    )]
    struct BlobSpec {
        content: Value,
    }
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    let contents = [
        ("deep", nested(9000)),
        ("nested", nested(120)),
        ("large", json!("x".repeat(1_500_000)).to_string()),
        ("huge", "\"inflate\"".into()),
    ];
    for (name, content) in contents {
        let body = format!(
            r#"{{"apiVersion": "limits.example.com/v1", "kind": "Blob", "metadata": {{"name": "{name}"}}, "spec": {{"content": {content}}}}}"#
        );
        let request = http::Request::post(format!(
            "/apis/limits.example.com/v1/namespaces/{}/blobs",
            world.namespace()
        ));
        world
            .admin()
            .request_text(
                request
                    .header("content-type", "application/json")
                    .body(body.into())
                    .unwrap(),
            )
            .await
            .unwrap();
    }

    // No real server stores so much, so one object grows on its way.
    let client = world.client();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let (client, is_watch) = (
            client.clone(),
            request.uri().to_string().contains("watch=true"),
        );
        async move {
            let (parts, body) = client.send(request).await?.into_parts();
            let body = match is_watch {
                true => body.boxed_unsync(),
                false => {
                    let text = String::from_utf8(body.collect_bytes().await?.into())?
                        .replace("inflate", &"x".repeat(17 << 20));
                    Full::from(text)
                        .map_err(|never| match never {})
                        .boxed_unsync()
                }
            };
            Result::<_>::Ok(http::Response::from_parts(parts, body))
        }
    });
    let controller = Controller::<Blob>::new("operator", kube::Client::new(service, "default"))
        .namespaces([world.namespace()]);
    world.start(controller, filtered(), no_handler);
    for name in ["large", "nested"] {
        world.until_runs(name, 1).await;
    }
    assert!(
        until_logged("nested deeper than the limit")
            .await
            .contains("/deep")
    );
    assert!(
        until_logged("over the limit of 16 MiB")
            .await
            .contains("/huge")
    );
    world
        .patch::<Blob>("huge", json!({"spec": {"content": "small"}}))
        .await;
    world.until_runs("huge", 1).await;
    assert!(world.runs("deep").is_empty());
}
