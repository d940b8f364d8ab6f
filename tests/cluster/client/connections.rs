//! How many connections the client opens, and when it closes them.

use futures::future::join_all;

use super::{gateway::*, *};

#[tokio::test]
async fn no_request_waits_behind_watches_on_a_server_that_allows_few_streams() {
    let flags = ["--http2-max-streams-per-connection=5"];
    let plane = ControlPlane::start(&flags).await.unwrap();
    let world = World::bare(&plane).await;
    let mut config = config_on(&plane, world).await;
    let relay = relay_for(&mut config).await;
    let client = client_for(&config);

    let mut watches = soon(join_all((0..20).map(|_| open_watch(&client)))).await;
    // Each connection keeps one stream free for its check.
    assert_eq!(relay.accepted(), 5);
    let api = Api::default_namespaced(client);
    let created = soon(api.create(&Default::default(), &config_map("late", ""))).await;
    created.unwrap();
    for watch in &mut watches {
        until_watch_shows(watch, "late").await;
    }
}

#[tokio::test]
async fn a_burst_opens_only_the_connections_that_it_needs_and_they_close_with_the_client() {
    let world = World::new().await;
    let mut config = shared_config(world).await;
    let relay = relay_for(&mut config).await;
    let client = client_for(&config);
    for version in join_all((0..90).map(|_| client.apiserver_version())).await {
        version.unwrap();
    }
    assert_eq!(relay.accepted(), 1);

    // 32 watches share the first connection, and the other 180 fill two of their own.
    let watches = soon(join_all((0..212).map(|_| open_watch(&client)))).await;
    client.apiserver_version().await.unwrap();
    assert_eq!(relay.accepted(), 3);
    drop((client, watches));
    until("the connections to close", || relay.open() == 0).await;
}

#[tokio::test]
async fn an_unused_connection_is_closed_and_never_checked() {
    let gateway = Gateway::start(World::new().await, HTTP2).await;
    let client = client_for(&gateway.config);
    client.apiserver_version().await.unwrap();
    hurry(60).await;
    assert_eq!(gateway.open_connections(), 1);
    hurry_until("it to close", || gateway.open_connections() == 0).await;
    client.apiserver_version().await.unwrap();
    assert_eq!(gateway.seen("/").len(), 2);
}

#[tokio::test]
async fn headers_that_http2_cannot_carry_do_not_break_the_connection() {
    let gateway = Gateway::start(World::new().await, HTTP2).await;
    let client = client_for(&gateway.config);
    let request = http::Request::get("/version")
        .header("connection", "keep-alive, x-hop")
        .header("keep-alive", "timeout=5")
        .header("x-hop", "1")
        .header("x-kept", "1");
    client
        .request_text(request.body(vec![]).unwrap())
        .await
        .unwrap();

    let huge = http::Request::get("/version").header("x-huge", "x".repeat(2 << 20));
    let error = client.request_text(huge.body(vec![]).unwrap()).await;
    assert!(error.unwrap_err().to_string().contains("bytes of headers"));

    client.apiserver_version().await.unwrap();
    let [first, last] = &gateway.seen("/")[..] else {
        panic!("{:?}", gateway.seen("/"));
    };
    assert!(first.headers.contains_key("x-kept") && !first.headers.contains_key("x-hop"));
    assert_eq!(last.connection, 0);
}

#[tokio::test]
async fn a_leader_whose_connection_goes_silent_renews_its_lease_on_another() {
    let (world, mut config) = (
        World::new().await,
        ControlPlane::shared()
            .await
            .unwrap()
            .config()
            .await
            .unwrap(),
    );
    let relay = Relay::to(&config).await;
    (config.cluster_url, config.default_namespace) =
        (relay.url.parse().unwrap(), world.namespace().into());
    let client = world.traffic().wrap(lapstrake::client_for(config).unwrap());
    let controller = Controller::<Foo>::new("operator", client).namespaces([world.namespace()]);
    let running = launch(
        controller.build(filtered(), no_handler),
        "--leader-elect --renew-deadline 4s --retry-period 200ms",
    );
    until("it to lead", || running.leads()).await;
    relay.silence();
    until_logged("did not answer in time").await;
    let renewals = || {
        world
            .requests(|request| request.is("update", "leases") && request.code == Some(200))
            .len()
    };
    let before = renewals();
    until("a renewal", || renewals() > before).await;
    // On the dead connection there would be one of these every 2 s, until the pings had found it out.
    assert!(warned("did not answer in time").len() < 4);
}
