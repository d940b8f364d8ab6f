//! A leader whose watches have lost their server, while its Lease requests still get through.

use lapstrake::testkit::Exchange;

use crate::{
    election::{LONG, Replica, SHORT},
    support::*,
};

fn is_foos(request: &Exchange) -> bool {
    request.resource == "foos"
}

#[tokio::test]
async fn a_leader_that_cannot_see_gives_up_its_lease_and_a_standby_serves_the_edit() {
    let world = World::new().await;
    let replica = Replica::start(world, SHORT, mirror).await;
    let (first, traffic) = (&replica.running, &replica.traffic);
    until("a leader", || first.leads()).await;
    let second = Replica::start(world, SHORT, mirror).await.running;
    second.until_health("standing by").await;

    let sick = traffic.fail(504, is_foos);
    traffic.expire_watches(is_foos).await.unwrap();
    first.until_health("out of contact").await;
    world.create("a").await;
    world.served("a").await;
    assert!(second.leads() && !first.leads());

    // It does not take a free Lease either, until it sees again.
    second.stop().await;
    replica.until_more_rounds_than(5).await;
    assert!(!first.leads());
    sick.release();
    world.edit("a", "edited").await;
    world.served("a").await;
}

#[tokio::test]
async fn a_leader_keeps_its_lease_through_a_short_outage() {
    let world = World::new().await;
    let replica = Replica::start(world, LONG, mirror).await;
    let (leader, traffic) = (&replica.running, &replica.traffic);
    until("a leader", || leader.leads()).await;
    let _sick = traffic.fail(504, is_foos);
    traffic.expire_watches(is_foos).await.unwrap();
    leader.until_health("out of contact").await;
    replica.until_more_rounds_than(5).await;
    assert!(leader.leads());
}

#[tokio::test]
async fn a_leader_keeps_its_lease_if_another_replica_would_do_no_better() {
    let world = World::new().await;
    let replica = Replica::start(world, SHORT, mirror).await;
    let (leader, traffic) = (&replica.running, &replica.traffic);
    until("a leader", || leader.leads()).await;
    // The server of one secondary kind is down, and reconciles go on without its events.
    let is_secondary = |request: &Exchange| request.resource == "configmaps";
    let _down = traffic.fail(503, is_secondary);
    traffic.expire_watches(is_secondary).await.unwrap();
    leader.until_health("out of contact").await;
    // That is more than the renew deadline.
    replica.until_more_rounds_than(40).await;
    assert_eq!(logged("not competing"), [""; 0]);
}
