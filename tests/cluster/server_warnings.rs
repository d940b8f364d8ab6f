//! The `Warning` headers of the API server's responses, and the `User-Agent` of our requests.

use kube::{Client, client::Body};
use lapstrake::EventType;

use crate::support::*;

#[tokio::test]
async fn each_distinct_warning_is_logged_once_and_returned_by_every_write() {
    let world = World::new().await;
    let misspelt = |name: &str| {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "dta": 1, "dat": 2});
        typed::<DynamicObject>(object)
    };
    let pass = world.in_pass(world.controller(), filtered(), move |_, cx| async move {
        for name in ["first", "second"] {
            let mut warnings = cx.create(misspelt(name)).await?.warnings().to_vec();
            warnings.sort();
            assert_eq!(
                warnings,
                [r#"unknown field "dat""#, r#"unknown field "dta""#]
            );
        }
        assert!(
            cx.create(config_map("third", ""))
                .await?
                .warnings()
                .is_empty()
        );
        Ok(())
    });
    pass.await;
    let lines = warned("the API server sent a warning");
    assert_eq!(lines.len(), 2, "{lines:?}");
    let names_object = |line: &String| line.contains("unknown field") && line.contains("/first");
    assert!(lines.iter().all(names_object), "{lines:?}");
}

#[tokio::test]
async fn a_warning_about_a_secret_reaches_the_caller_and_no_log() {
    let world = World::new().await;
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "hunter2": 1});
    let pass = world.in_pass(world.controller(), filtered(), move |_, cx| async move {
        Ok(cx.create(typed::<DynamicObject>(secret)).await?)
    });
    let written = pass.await;
    assert_eq!(written.warnings(), [r#"unknown field "hunter2""#]);
    assert!(!format!("{written:?}").contains("hunter2"));
    assert_eq!(warned("the API server sent a warning").len(), 1);
    assert_eq!(logged("hunter2"), [""; 0]);
}

#[tokio::test]
async fn every_request_of_the_runtime_names_the_operator_and_the_library() {
    let world = World::new().await;
    let agents = leak(Mutex::new(std::collections::BTreeSet::new()));
    let send = move |request: http::Request<Body>| async move {
        let agent = request.headers().get("user-agent");
        agents
            .lock()
            .insert(agent.map(|agent| agent.to_str().unwrap().to_owned()));
        world.client().send(request).await
    };
    let client = Client::new(tower::service_fn(send), world.namespace());
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let handler = |object: Arc<Foo>, cx: Context| {
        cx.event(EventType::Normal, "Seen", "it was seen");
        mirror(object, cx)
    };
    launch(
        world.build(controller, filtered(), handler),
        "--leader-elect",
    );
    world.create("a").await;
    world.served("a").await;
    world.until_event("it was seen").await;
    let expected = format!("operator lapstrake/{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(*agents.lock(), [Some(expected)].into());
}
