//! The webhook server under bad input, slow clients and shutdown.

use bytes::Bytes;
use lapstrake::webhook::{Review, Validator, Verdict};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    caller::{Caller, review_of},
    *,
};

async fn allow(_: Review<ConfigMap>) -> Result<Verdict> {
    Ok(Verdict::allow())
}

fn allowing(operator: Operator) -> Operator {
    operator.validator(Validator::new("allow", allow))
}

/// Reads until the server has closed the connection.
async fn rest_of(mut stream: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    let reading = tokio::time::timeout(Duration::from_secs(60), stream.read_to_end(&mut bytes));
    _ = reading.await.expect("the connection stays open");
    String::from_utf8_lossy(&bytes).into()
}

#[tokio::test]
async fn a_bad_request_gets_a_refusal_that_names_the_cause_and_quotes_nothing() {
    let world = World::new().await;
    let _running = world.serve(allowing).await;
    let caller = Caller::of(world).await;
    let mut connection = caller.connect().await;

    let good = String::from_utf8(review_of("x").into()).unwrap();
    let deep = format!("{}1{}", "[".repeat(100_000), "]".repeat(100_000));
    for (body, cause) in [
        (String::new(), "not valid JSON"),
        (good[..good.len() / 2].into(), "not valid JSON"),
        (format!("{good}{good}"), "more text follows"),
        (
            good.replace("\"uid\":\"1\"", "\"uid\":\"1\",\"dryRun\":\"hunter2\""),
            "`request.dryRun`",
        ),
        (
            good.replace("admission.k8s.io/v1", "hunter2"),
            "not of admission.k8s.io/v1",
        ),
        (good.replace("ConfigMap", "hunter2"), "not about a"),
        (
            good.replace("CREATE", "UPDATE"),
            "`oldObject` is not an object",
        ),
        (good.replace("CREATE", "CONNECT"), "its operation"),
        (deep, "AdmissionReview"),
    ] {
        let response = connection.post(&caller.path, body.into()).await;
        let message = response.body()["message"].to_string();
        assert_eq!(response.status(), 400, "{message}");
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
    let response = connection.post(&caller.path, good.into()).await;
    assert_eq!(response.body()["response"]["uid"], "1");
    let response = connection.post("/validate/other", Bytes::new()).await;
    assert_eq!(response.status(), 404);
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_unread_and_one_below_it_is_answered() {
    let world = World::new().await;
    let _running = world.serve(allowing).await;
    let caller = Caller::of(world).await;

    let mut stream = caller.stream().await;
    let head = format!(
        "POST {} HTTP/1.1\r\nhost: a\r\ncontent-length: 7340033\r\n\r\n",
        caller.path
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    let response = rest_of(stream).await;
    assert!(
        response.starts_with("HTTP/1.1 413") && response.contains("7 MiB"),
        "{response}"
    );

    // More than the limit on all bodies together goes through, one body after another.
    let large = review_of(&"x".repeat(6 << 20));
    let mut connection = caller.connect().await;
    for _ in 0..23 {
        assert_eq!(
            connection.post(&caller.path, large.clone()).await.status(),
            200
        );
    }
}

#[tokio::test]
async fn slow_clients_are_cut_off_and_hold_up_nobody() {
    let world = World::new().await;
    let _running = world.serve(allowing).await;
    let caller = Caller::of(world).await;

    let no_handshake = TcpStream::connect(("127.0.0.1", caller.port))
        .await
        .unwrap();
    let no_request = caller.stream().await;
    let mut half_a_head = caller.stream().await;
    half_a_head.write_all(b"POST /vali").await.unwrap();
    let mut half_a_body = caller.stream().await;
    let request = format!(
        "POST {} HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{{",
        caller.path
    );
    half_a_body.write_all(request.as_bytes()).await.unwrap();
    let mut idle = caller.connect().await;
    idle.post(&caller.path, review_of("x")).await;
    world.post(config_map("meanwhile", "x")).await;

    assert_eq!(rest_of(no_handshake).await, "");
    assert_eq!(rest_of(no_request).await, "");
    assert_eq!(rest_of(half_a_head).await, "");
    assert!(rest_of(half_a_body).await.starts_with("HTTP/1.1 408"));
    assert_eq!(idle.post(&caller.path, review_of("x")).await.status(), 200);
}

#[tokio::test]
async fn shutdown_fails_the_probe_at_once_and_answers_the_reviews_that_have_begun() {
    let world = World::new().await;
    let pause = Pause::new();
    let slow = move |review: Review<ConfigMap>| async move {
        if value_of(review.object()) == "slow" {
            pause.here().await;
        }
        Result::<_>::Ok(Verdict::allow())
    };
    let validator = Validator::new("slow", slow).timeout(Duration::from_secs(30));
    let operator = world.install_webhooks(|operator| operator.validator(validator));
    let running = Running::new(
        operator
            .await
            .settings(flags("--admin-address 127.0.0.1:0")),
    );
    world.wait_for_webhooks(&running.operator).await.unwrap();
    assert_eq!(admin_get("/readyz/webhooks").await.0, 200);
    let caller = Caller::of(world).await;
    let (mut busy, idle) = (caller.connect().await, caller.stream().await);

    let stop = async {
        pause.reached().await;
        running.ask_to_stop();
        until("the probe to fail", || {
            !running.operator.health().serves_webhooks
        })
        .await;
        assert_eq!(admin_get("/readyz/webhooks").await.0, 503);
        // The idle connection is closed when the server has stopped lingering.
        rest_of(idle).await;
        assert!(!running.task.is_finished());
        pause.release();
    };
    let (response, ()) = tokio::join!(busy.post(&caller.path, review_of("slow")), stop);
    assert_eq!(response.body()["response"]["allowed"], true);
    assert_eq!(response.headers()["connection"], "close");
    running.stop().await;
}

#[tokio::test]
async fn a_standby_serves_once_its_caches_have_synced_and_goes_on_if_a_watch_breaks() {
    let world = World::new().await;
    let replica = async || {
        let build = |client| {
            let controller = Controller::<Foo>::new("operator", client);
            let pipeline = controller.build(ServiceBuilder::new(), no_handler)?;
            Ok(allowing(pipeline.into_operator()).settings(flags("--leader-elect")))
        };
        Running::new(world.install(build).await.unwrap())
    };
    let leader = replica().await;
    until("a leader", || leader.leads()).await;

    let lists = world
        .traffic()
        .hold_requests(|sent| sent.is("list", "foos"));
    let standby = replica().await;
    lists.reached().await.unwrap();
    let has_certificate = || {
        !standby
            .operator
            .health()
            .to_string()
            .contains("certificate")
    };
    until("the certificate", has_certificate).await;
    assert!(!standby.operator.health().serves_webhooks);
    lists.release();
    world.wait_for_webhooks(&standby.operator).await.unwrap();

    // The leader dies, and keeps its Lease for a while.
    leader.task.abort();
    let _broken = world.traffic().fail(500, |sent| sent.resource == "foos");
    let is_of_foos = |sent: &lapstrake::testkit::Exchange| sent.resource == "foos";
    world.traffic().expire_watches(is_of_foos).await.unwrap();
    standby.until_health("out of contact").await;
    world.post(config_map("served", "x")).await;
}
