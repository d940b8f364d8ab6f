//! The operator is killed before and after each of its writes, and leaves no orphan.

use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, Role},
};

use super::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The bundle's objects that exist, of the kinds that it has at any point of the story.
async fn others(world: &World) -> Vec<String> {
    let cluster_role = world.find::<ClusterRole>(world.namespace()).await;
    [
        world.names::<Secret>().await,
        world.names::<ServiceAccount>().await,
        world.names::<Role>().await,
        Vec::from_iter(cluster_role.map(|role| role.name_any())),
    ]
    .concat()
}

/// Installs, upgrades and deletes a bundle, and kills the operator at its write with this `number`.
/// Returns `false` if the story has fewer writes.
async fn survives_a_kill(number: usize, is_write_stored: bool) -> bool {
    let world = World::new().await;
    let mut count = 0;
    let is_fatal = move |request: &Exchange| {
        let counts = request.is_write() && request.resource != "events";
        count += usize::from(counts);
        counts && count == number
    };
    let trap = if is_write_stored {
        world.traffic().hold_responses(is_fatal)
    } else {
        world.traffic().hold_requests(is_fatal)
    };
    world.flow(bundle_flow());

    // The kill interrupts only the waits, so that none of the test's own writes is left in flight.
    let is_killed_during = async |wait: futures::future::BoxFuture<'_, ()>| {
        tokio::select! {
            reached = trap.reached() => reached.map(|()| true).unwrap(),
            () = wait => false,
        }
    };
    let cluster_role = object(RBAC, "ClusterRole", world.namespace());
    let first = [plain("Secret", "first"), cluster_role];
    let second = [
        plain("ServiceAccount", "second"),
        object(RBAC, "Role", "second"),
    ];
    let mut is_killed = false;
    for objects in [first, second] {
        if !is_killed {
            world.render(&objects).await;
            is_killed = is_killed_during(Box::pin(world.ready("a"))).await;
        }
    }
    if is_killed {
        // The next operator never renders the kinds that this one was writing.
        world.stop_all();
        world.render(&[plain("ConfigMap", "last")]).await;
        world.flow(bundle_flow());
        world.ready("a").await;
        assert_eq!(others(world).await, [""; 0], "write {number}");
        assert_eq!(world.listed_kinds().await, "ConfigMap", "write {number}");
    }

    world.delete::<Foo>("a").await;
    let gone = async || world.wait_gone::<Foo>("a").await.unwrap();
    if !is_killed && is_killed_during(Box::pin(gone())).await {
        is_killed = true;
        world.stop_all();
        world.flow(bundle_flow());
    }
    gone().await;
    world.stop_all();
    assert_eq!(others(world).await, [""; 0], "write {number}");
    assert_eq!(world.maps().await, [""; 0], "write {number}");
    assert!(world.inventory().await.is_none(), "write {number}");
    is_killed
}

async fn survives_every_kill(is_write_stored: bool) {
    let mut number = 1;
    while survives_a_kill(number, is_write_stored).await {
        number += 1;
    }
    assert!(number > 15, "the story has only {number} writes");
}

#[tokio::test]
async fn a_kill_before_any_write_leaves_no_orphan() {
    survives_every_kill(false).await;
}

#[tokio::test]
async fn a_kill_after_any_write_leaves_no_orphan() {
    survives_every_kill(true).await;
}

#[tokio::test]
async fn a_failed_deletion_keeps_its_kind_in_the_inventory() {
    let world = World::new().await;
    world.flow(bundle_flow());
    world.install_bundle(&[plain("Secret", "old")]).await;
    let outage = world.traffic().fail(500, |it| it.is("delete", "secrets"));
    world.render(&[plain("ConfigMap", "new")]).await;
    world.says("a", "False Failed").await;
    assert_eq!(world.listed_kinds().await, "ConfigMap,Secret");
    outage.release();
    world.ready("a").await;
    assert!(world.names::<Secret>().await.is_empty());
}
