//! When the client checks a connection, and what it concludes. The clock is moved by hand.

use tokio::task::JoinHandle;

use super::{gateway::*, *};

const READY: Answer = Answer::Text(200, "ok");
const LOST_ETCD: Answer = Answer::Text(
    500,
    "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n",
);

/// Starts a gateway that answers checks with `answer`, and reads a watch through it to its end.
async fn watch_through(
    protocol: &'static str,
    answer: Answer,
) -> (
    &'static Gateway,
    Client,
    JoinHandle<kube::Result<bytes::Bytes>>,
) {
    let gateway = Gateway::start(World::new().await, protocol).await;
    gateway.answer("/readyz", answer);
    let mut config = gateway.config.clone();
    config.auth_info.token = Some("for the gateway".into());
    let client = client_for(&config);
    let watch = tokio::spawn(open_watch(&client).await.collect_bytes());
    (gateway, client, watch)
}

async fn until_checks(gateway: &Gateway, count: usize) {
    hurry_until("checks", || gateway.seen("/readyz").len() >= count).await;
}

#[tokio::test]
async fn a_connection_is_checked_once_in_15_s_and_not_while_writes_succeed_on_it() {
    let (gateway, client, watch) = watch_through(HTTP2, READY).await;
    let began = tokio::time::Instant::now();
    until_checks(gateway, 4).await;
    assert!(began.elapsed() >= Duration::from_secs(45));
    for check in gateway.seen("/readyz") {
        assert!(check.connection == 0 && check.headers.contains_key("authorization"));
    }

    gateway.answer("/nodes", Answer::Text(201, "{}"));
    for (path, proves_health) in [("/api/v1/nodes", true), ("/api/v1/nodes?dryRun=All", false)] {
        let before = gateway.seen("/readyz").len();
        for _ in 0..20 {
            let write = http::Request::post(path).body(vec![]).unwrap();
            client.request_text(write).await.unwrap();
            hurry(2).await;
        }
        assert_eq!(gateway.seen("/readyz").len() == before, proves_health);
    }
    assert!(!watch.is_finished());
}

#[tokio::test]
async fn neither_a_refusal_nor_another_failure_nor_a_short_loss_of_etcd_closes_a_connection() {
    let (gateway, _client, watch) = watch_through(HTTP2, READY).await;
    for (answer, times) in [
        (Answer::Text(401, "who are you"), 5),
        (Answer::Text(404, "no route"), 5),
        (Answer::Text(429, "too many requests"), 5),
        (Answer::Text(500, "[+]etcd ok\n[-]shutdown failed\n"), 5),
        (LOST_ETCD, 2),
        (READY, 1),
        (Answer::Never, 1),
        (READY, 2),
    ] {
        gateway.answer("/readyz", answer);
        until_checks(gateway, gateway.seen("/readyz").len() + times).await;
    }
    assert!(!watch.is_finished());
}

#[tokio::test]
async fn a_sick_server_fails_its_watches_and_gets_no_request_until_it_recovers() {
    for protocol in [HTTP2, HTTP1] {
        let (gateway, client, watch) = watch_through(protocol, LOST_ETCD).await;
        hurry_until("the watch to fail", || watch.is_finished()).await;
        let error = watch.await.unwrap().unwrap_err().to_string();
        assert!(error.contains("cannot reach etcd"), "{error}");

        let error = client.apiserver_version().await.unwrap_err().to_string();
        assert!(error.contains("cannot reach etcd"), "{error}");
        assert_eq!(gateway.seen("/version").len(), 0);
        gateway.answer("/readyz", READY);
        client.apiserver_version().await.unwrap();
    }
}

#[tokio::test]
async fn a_server_that_answers_only_pings_fails_its_watches() {
    let (_, _client, watch) = watch_through(HTTP2, Answer::Never).await;
    hurry_until("the watch to fail", || watch.is_finished()).await;
    let error = watch.await.unwrap().unwrap_err().to_string();
    assert!(error.contains("stopped answering requests"), "{error}");
}

#[tokio::test]
async fn after_a_goaway_a_watch_ends_normally_but_never_within_an_event() {
    let (gateway, client, quiet) = watch_through(HTTP2, READY).await;
    gateway.answer("/nodes", Answer::Stall("{}\n"));
    gateway.answer("/pods", Answer::Stall("{}\n{"));
    let open = async |path| client.send(get(path)).await.unwrap().into_body();
    let read = |body: Body| tokio::spawn(body.collect_bytes());
    let after_an_event = read(open("/api/v1/nodes?watch=true").await);
    let within_an_event = read(open("/api/v1/pods?watch=true").await);
    let log = read(open("/api/v1/nodes/a/proxy/logs").await);

    gateway.go_away();
    hurry_until("the watch to end", || quiet.is_finished()).await;
    quiet.await.unwrap().unwrap();
    assert_eq!(after_an_event.await.unwrap().unwrap(), "{}\n");
    hurry(1).await;
    assert!(!within_an_event.is_finished() && !log.is_finished());
    within_an_event.abort();
    log.abort();
    until("the connection to close", || {
        gateway.open_connections() == 0
    })
    .await;
}
