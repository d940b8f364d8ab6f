//! Rotations and restarts, under a client that writes without pause.

use super::*;

#[tokio::test]
async fn no_request_fails_through_three_rotations_and_a_rolling_restart() {
    // A rotation has a third of this, which is enough on a busy machine.
    const LINE: &str = "--leader-elect --webhook-certificate-lifetime 24s";
    let world = World::new().await;
    let mut replicas = vec![world.replica(LINE).await, world.replica(LINE).await];
    let writer = Writer::start(world).await;

    let first = world.stored_ca().await;
    let mut ca = first.clone();
    for rotation in 0..3 {
        ca = world.next_ca(&ca).await;
        // Two of the rotations each have a replica replaced in their midst.
        let restart = async {
            if rotation < 2 {
                replicas.push(world.replica(LINE).await);
                replicas.remove(0).stop().await;
            }
        };
        tokio::join!(restart, world.until_served(&ca));
    }
    println!("requests: {}", writer.finish().await);
    world.until_ca_bundle(|it| !it.contains(&first)).await;
    assert_eq!(warned("certificate"), [""; 0]);
}

#[tokio::test]
async fn no_request_fails_through_a_rolling_restart_on_kept_alive_connections() {
    let world = World::new().await;
    let start = || world.serve(|operator| with_webhooks(operator, "--leader-elect"));
    let mut replicas = vec![start().await, start().await];
    let ca = world.stored_ca().await;
    let writer = Writer::start(world).await;
    for _ in 0..2 {
        replicas.push(start().await);
        replicas.remove(0).stop().await;
    }
    writer.finish().await;

    // Each start has applied the manifests again, which must leave the bundle alone.
    assert_eq!(world.ca_bundle().await, ca);
    let injection = format!("patch {VALIDATING}");
    let mut writes = world.writes();
    writes.retain(|write| write.starts_with(&injection) && write.ends_with("200"));
    assert_eq!(writes.len(), 1, "{writes:?}");
}

#[tokio::test]
async fn a_replica_serves_the_old_certificate_until_every_bundle_has_the_new_ca() {
    let world = World::new().await;
    let _replica = world.replica("--webhook-certificate-lifetime 100s").await;
    let old = world.stored_ca().await;
    let writer = Writer::start(world).await;

    let traffic = world.traffic();
    let held = traffic.hold_requests(|it| it.verb == "patch" && it.resource == MUTATING);
    world.delete::<Secret>(NAME).await;
    let new = world.next_ca(&old).await;
    world
        .until_ca_bundle(|it| it.contains(&old) && it.contains(&new))
        .await;
    world.until_served(&old).await;
    drop(held);
    world.until_served(&new).await;
    writer.finish().await;
}

#[tokio::test]
async fn a_shorter_lifetime_takes_effect_and_an_expired_certificate_is_replaced_at_once() {
    let world = World::new().await;
    world.replica("").await.stop().await;
    let long = world.stored_ca().await;
    let replica = world.replica("--webhook-certificate-lifetime 10s").await;
    world
        .until_ca_bundle(|bundle| !bundle.contains(&long))
        .await;
    replica.stop().await;

    // Only one short certificate is left, and nobody runs until it has expired.
    let previous = json!({"data": {"previous-tls.key": null}});
    world.patch::<Secret>(NAME, previous).await;
    let short = world.stored_ca().await;
    world.set_ca_bundle(&short).await;
    let expiry = std::time::Instant::now() + Duration::from_secs(10);
    until("the expiry", || std::time::Instant::now() > expiry).await;

    let _replica = world.replica("").await;
    world.until_validated().await;
    world
        .until_ca_bundle(|bundle| !bundle.contains(&short))
        .await;
}

#[tokio::test]
async fn a_certificate_is_dated_by_the_api_servers_clock_and_its_expiry_is_a_metric() {
    use k8s_openapi::jiff::{Timestamp, fmt::rfc2822};

    const AHEAD: Duration = Duration::from_secs(1800);
    const LINE: &str = "--webhook-service dated --webhook-certificate-lifetime 1h";
    let world = World::new().await;
    let build = |client: Client| {
        let shift_date = tower::service_fn(move |request| {
            let client = client.clone();
            async move {
                let mut response = client.send(request).await?;
                let date = response.headers_mut().get_mut("date").unwrap();
                let time = rfc2822::DateTimeParser::new()
                    .parse_timestamp(&date)
                    .unwrap();
                let printer = rfc2822::DateTimePrinter::new();
                let shifted = printer.timestamp_to_rfc9110_string(&(time + AHEAD));
                *date = shifted.unwrap().parse().unwrap();
                Ok::<_, kube::Error>(response)
            }
        });
        let client = Client::new(shift_date, world.namespace());
        Ok(with_webhooks(Operator::new("operator", client), LINE))
    };
    let earliest = (Timestamp::now() + AHEAD + HOUR).as_second() - 60;
    let operator = world.install(build).await.unwrap();
    let settings = flags(&format!("{LINE} --admin-address 127.0.0.1:0"));
    let replica = Running::new(operator.settings(settings));
    replica.until_ready().await;
    world.until_validated().await;

    let (_, metrics) = admin_get("/metrics").await;
    let gauge = r#"lapstrake_webhook_certificate_expiration_timestamp_seconds{service="dated"} "#;
    let expiry = metrics.lines().find_map(|line| line.strip_prefix(gauge));
    let expiry: i64 = expiry.expect(&metrics).parse().unwrap();
    let latest = (Timestamp::now() + AHEAD + HOUR).as_second() + 2;
    assert!((earliest..=latest).contains(&expiry), "{expiry}");
    assert!(metrics.contains(r#"lapstrake_webhook_ca_injections_total{service="dated","#));
    assert!(metrics.contains(r#"lapstrake_webhook_certificate_failures{service="dated"} "#));
}
