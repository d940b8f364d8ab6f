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
        if rotation < 2 {
            replicas.push(world.replica(LINE).await);
            replicas.remove(0).stop().await;
        }
        world.until_served(&ca).await;
    }
    println!("requests: {}", writer.finish().await);
    assert!(!world.ca_bundle().await.contains(&first));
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
    let short = world.next_ca(&long).await;
    world.until_served(&short).await;
    replica.stop().await;

    // Only the short certificate is left, and nobody runs until it has expired.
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
