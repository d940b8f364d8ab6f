//! Controllers that have watches in many namespaces.

use k8s_openapi::api::core::v1::Namespace;
use lapstrake::Namespaces;

use crate::support::*;

/// Returns the names of 60 namespaces. A list needs no namespace to exist.
fn many(world: &World) -> Vec<String> {
    let empty = (1..60).map(|number| format!("{}-{number}", world.namespace()));
    empty.chain([world.namespace().into()]).collect()
}

#[tokio::test]
async fn a_kind_has_eight_lists_in_flight_and_does_not_hold_back_other_kinds() {
    let world = World::new().await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("list", "configmaps"));
    let controller = world.controller().namespaces(many(world));
    let running = world.start(controller, filtered(), mirror);
    until("the other kind to be watched", || {
        world.requests(|request| request.is("watch", "foos")).len() == 60
    })
    .await;
    assert_eq!(held.hits(), 8);
    held.release();
    running.until_ready().await;
}

#[tokio::test]
async fn a_replica_that_finds_the_lease_free_lists_each_watch_once() {
    let world = World::new().await;
    let lists = || {
        let lists =
            world.requests(|request| request.verb == "list" && request.resource != "leases");
        lists.len()
    };
    // The first replica finds no Lease, and the second finds one that was released.
    for (started, name) in [(1, "a"), (2, "b")] {
        let controller = world.controller().namespaces(many(world));
        let running = launch(
            world.build(controller, filtered(), mirror),
            crate::election::LONG,
        );
        world.create(name).await;
        world.served(name).await;
        running.stop().await;
        assert_eq!(lists(), started * 120);
    }
}

#[tokio::test]
async fn labelled_namespaces_are_not_ready_for_an_instant_before_their_watches_have_synced() {
    let world = World::new().await;
    world
        .label::<Namespace>(world.namespace(), world.namespace())
        .await;
    let selector = format!("touched={}", world.namespace());
    let controller = world
        .controller()
        .namespaces(Namespaces::labelled(selector.parse().unwrap()));
    let held = world
        .traffic()
        .hold_requests(|request| request.is("list", "foos"));
    let operator = world
        .build(controller, filtered(), mirror)
        .unwrap()
        .into_operator();

    // Health is read just before each time that the operator's future is polled, which includes the
    // moment between the list of Namespaces and the start of the watches in them.
    let mut run = std::pin::pin!(operator.run_until(std::future::pending()));
    let mut held_list = std::pin::pin!(held.reached());
    std::future::poll_fn(|task| {
        assert!(!operator.health().is_ready());
        assert!(run.as_mut().poll(task).is_pending());
        held_list.as_mut().poll(task)
    })
    .await
    .unwrap();
    assert!(!operator.health().is_ready());
}
