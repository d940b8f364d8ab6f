//! Compression, the `User-Agent` and the user's timeouts.

use kube::api::{Patch, PatchParams};

use super::{gateway::*, *};

#[tokio::test]
async fn lists_alone_are_compressed_and_on_loopback_only_on_request() {
    let world = World::new().await;
    let value = "0123456789".repeat(30_000);
    world.post(config_map("large", &value)).await;
    let gateway = Gateway::start(world, HTTP2).await;
    for (is_requested, is_disabled) in [(false, false), (true, false), (true, true)] {
        let mut config = gateway.config.clone();
        config.disable_compression = is_disabled;
        if is_requested {
            let gzip = (http::header::ACCEPT_ENCODING, "gzip".parse().unwrap());
            config.headers.push(gzip);
        }
        let client = client_for(&config);
        let api = Api::<ConfigMap>::default_namespaced(client.clone());
        let list = api.list(&Default::default()).await.unwrap();
        assert!(value_of(&list.items[0]) == value);
        assert!(value_of(&api.get("large").await.unwrap()) == value);
        until_watch_shows(&mut open_watch(&client).await, "large").await;

        let seen = gateway.seen("/configmaps");
        let [.., list, get, watch] = &seen[..] else {
            panic!("{seen:?}");
        };
        assert_eq!(list.was_compressed, is_requested && !is_disabled);
        assert!(!get.headers.contains_key("accept-encoding"));
        assert!(!watch.headers.contains_key("accept-encoding"));
    }
}

#[tokio::test]
async fn requests_name_the_program_and_lapstrake_unless_the_user_has_chosen_a_user_agent() {
    let gateway = Gateway::start(World::new().await, HTTP2).await;
    let program = std::env::current_exe().unwrap();
    let program = program.file_name().unwrap().display();
    let default = format!("{program} lapstrake/{}", env!("CARGO_PKG_VERSION"));
    for (configured, in_request, expected) in [
        (None, None, &*default),
        (None, Some("request/1"), "request/1"),
        (Some("mine/1"), None, "mine/1"),
        (Some("mine/1"), Some("operator lapstrake/0.1.0"), "mine/1"),
    ] {
        let header = |text: &str| (http::header::USER_AGENT, text.parse().unwrap());
        let mut config = gateway.config.clone();
        config.headers.extend(configured.map(header));
        let mut request = get("/version");
        request.headers_mut().extend(in_request.map(header));
        client_for(&config).send(request).await.unwrap();
        let headers = gateway.seen("/version").pop().unwrap().headers;
        assert_eq!(Vec::from_iter(headers.get_all("user-agent")), [expected]);
    }
}

#[tokio::test]
async fn a_direct_write_gets_the_field_manager_that_it_would_get_without_a_user_agent() {
    let world = World::new().await;
    let config = shared_config(world).await;
    let without_user_agent = Client::try_from(config.clone()).unwrap();
    for (name, client) in [("kube", without_user_agent), ("ours", client_for(&config))] {
        let api = Api::<ConfigMap>::default_namespaced(client);
        let unnamed = PatchParams::default();
        let patch = |key: &str| Patch::Merge(json!({"data": {key: ""}}));
        let created = api.create(&Default::default(), &config_map(name, "")).await;
        let mut object = created.unwrap();
        object.labels_mut().insert("a".into(), "b".into());
        api.replace(name, &Default::default(), &object)
            .await
            .unwrap();
        api.patch(name, &unnamed, &patch("b")).await.unwrap();
        let named = PatchParams::apply("named");
        let object = api.patch(name, &named, &patch("c")).await.unwrap();
        let entries = object.managed_fields().iter();
        let mut managers = Vec::from_iter(entries.filter_map(|entry| entry.manager.as_deref()));
        managers.sort();
        assert_eq!(managers, ["named", "unknown"], "{name}");

        let apply = Patch::Apply(config_map(name, ""));
        let error = api.patch(name, &unnamed, &apply).await.unwrap_err();
        assert!(
            error.to_string().contains("is required for apply"),
            "{error}"
        );
    }
}

#[track_caller]
fn assert_timed_out<T>(outcome: kube::Result<T>, text: &str) {
    let error = lapstrake::error_chain(&outcome.map(drop).unwrap_err());
    assert!(error.contains(text), "{error}");
}

#[tokio::test]
async fn the_connect_timeout_applies_to_a_handshake_that_hangs() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = authority::Authority::new().config_for(&listener);
    config.connect_timeout = Some(123 * MS);
    let outcome = client_for(&config).apiserver_version().await;
    assert_timed_out(outcome, "connecting timed out after 123ms");
}

#[tokio::test]
async fn the_read_timeout_applies_to_headers_and_bodies_but_not_to_a_quiet_watch() {
    for protocol in [HTTP2, HTTP1] {
        let world = World::new().await;
        let gateway = Gateway::start(world, protocol).await;
        gateway.answer("/readyz", Answer::Text(200, "ok"));
        gateway.answer("/headers", Answer::Never);
        gateway.answer("/body", Answer::Stall("{"));
        let mut config = gateway.config.clone();
        config.read_timeout = Some(Duration::from_secs(42));
        let client = client_for(&config);
        let watch = tokio::spawn(open_watch(&client).await.collect_bytes());

        let requests = ["/headers", "/body"].map(|path| {
            let client = client.clone();
            tokio::spawn(async move {
                client
                    .send(get(path))
                    .await?
                    .into_body()
                    .collect_bytes()
                    .await
            })
        });
        hurry_until("timeouts", || requests.iter().all(|it| it.is_finished())).await;
        let [headers, body] = requests;
        assert_timed_out(
            headers.await.unwrap(),
            "for the response timed out after 42s",
        );
        assert_timed_out(
            body.await.unwrap(),
            "reading the response timed out after 42s",
        );
        assert!(!watch.is_finished());
    }
}

#[tokio::test]
async fn the_write_timeout_applies_to_a_server_that_stops_reading() {
    for (protocol, text) in [
        (HTTP2, "sending the request timed out"),
        (HTTP1, "timed out"),
    ] {
        let gateway = Gateway::start(World::new().await, protocol).await;
        gateway.answer("/unread", Answer::Never);
        let mut config = gateway.config.clone();
        config.read_timeout = Some(HOUR);
        config.write_timeout = Some(Duration::from_secs(30));
        // This is more than the first window, so the body is sent in parts.
        let large = config_map("large", &"x".repeat(1_000_000));
        let api = Api::default_namespaced(client_for(&config));
        assert!(api.create(&Default::default(), &large).await.unwrap().data == large.data);

        config.write_timeout = Some(100 * MS);
        let request = http::Request::post("/unread").body(vec![0; 64 << 20]);
        let client = client_for(&config);
        assert_timed_out(soon(client.request_text(request.unwrap())).await, text);
    }
}
