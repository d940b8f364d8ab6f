//! What happens to a `caBundle`, and to the object that has it.

use std::time::Instant;

use futures::{StreamExt, TryStreamExt};
use kube::api::{WatchEvent, WatchParams};

use super::*;

#[tokio::test]
async fn a_cleared_or_replaced_bundle_is_restored_while_the_replica_stays_ready() {
    let world = World::new().await;
    let replica = world.replica("").await;
    let ca = world.stored_ca().await;

    let traffic = world.traffic();
    let held = traffic.hold_requests(|it| it.verb == "patch");
    let before = world.writes().len();
    world.set_ca_bundle("not PEM").await;
    until("the attempt", || world.writes().len() > before).await;
    assert!(replica.operator.health().is_ready() && replica.operator.health().serves_webhooks);
    drop(held);
    world.until_ca_bundle(|bundle| bundle == ca).await;

    // The time runs from before the request that clears the bundle to the event that restores it.
    let api = Api::<Validating>::all(world.admin());
    let params =
        WatchParams::default().fields(&format!("metadata.name={}", world.configuration_name()));
    let version = world.validating().await.metadata.resource_version.unwrap();
    let mut events = api.watch(&params, &version).await.unwrap().boxed();
    let mut times = Vec::new();
    for _ in 0..7 {
        let start = Instant::now();
        world.set_ca_bundle("").await;
        loop {
            if let WatchEvent::Modified(object) = events.try_next().await.unwrap().unwrap()
                && object.webhooks.unwrap()[0]
                    .client_config
                    .ca_bundle
                    .is_some()
            {
                break;
            }
        }
        times.push(start.elapsed());
    }
    times.sort();
    println!("restored in: {times:?}");

    let (foreign, _) = self_signed(world);
    world.set_ca_bundle(&foreign).await;
    world.until_ca_bundle(|bundle| bundle.contains(&ca)).await;
    world.until_validated().await;
}

#[tokio::test]
async fn a_missing_configuration_is_reported_and_is_injected_when_it_is_applied_again() {
    let world = World::new().await;
    let replica = world.replica("").await;
    let api = Api::<Validating>::all(world.admin());
    api.delete(&world.configuration_name(), &Default::default())
        .await
        .unwrap();
    replica
        .until_health("it does not exist; apply the operator's manifests")
        .await;
    assert!(replica.operator.health().serves_webhooks);
    world.replica("").await.stop().await;
    world.until_validated().await;
    replica.until_ready().await;
    let creates = world.requests(|it| it.verb == "create" && it.resource == VALIDATING);
    assert_eq!(creates, [""; 0]);
}

#[tokio::test]
async fn only_the_bundles_of_our_service_are_written() {
    let world = World::new().await;
    let operator = world.install_replica("").await;
    let mut expected = world.validating().await.webhooks.unwrap();
    let (foreign, _) = self_signed(world);
    for (name, namespace) in [("other", world.namespace()), (NAME, "elsewhere")] {
        let mut webhook = expected[0].clone();
        webhook.name = format!("{name}.{namespace}.example.com");
        webhook.client_config.ca_bundle = Some(ByteString(foreign.clone().into()));
        let service = webhook.client_config.service.as_mut().unwrap();
        (service.name, service.namespace) = (name.into(), namespace.into());
        expected.insert(0, webhook);
    }
    let name = world.configuration_name();
    world
        .patch::<Validating>(&name, json!({"webhooks": expected}))
        .await;

    let replica = Running::new(operator);
    world.wait_for_webhooks(&replica.operator).await.unwrap();
    expected[2].client_config.ca_bundle = Some(ByteString(world.stored_ca().await.into()));
    assert_eq!(world.validating().await.webhooks.unwrap(), expected);

    world
        .patch::<Validating>(&name, json!({"webhooks": expected[..2]}))
        .await;
    replica
        .until_health("it has no webhook that calls the Service")
        .await;
}

#[tokio::test]
async fn a_fight_with_another_injector_is_reported() {
    let world = World::new().await;
    let replica = world.replica("").await;
    let ca = world.stored_ca().await;
    let (foreign, _) = self_signed(world);

    // An injector that announces itself is not fought at all.
    let name = world.configuration_name();
    let annotation = "cert-manager.io/inject-ca-from";
    world.annotate::<Validating>(&name, annotation, "a/b").await;
    world.set_ca_bundle(&foreign).await;
    replica
        .until_health("gives that job to another injector")
        .await;
    world.until_served(&ca).await;
    assert_eq!(world.ca_bundle().await, foreign);
    world
        .annotate::<Validating>(&name, annotation, Value::Null)
        .await;

    for _ in 0..10 {
        world.until_ca_bundle(|bundle| bundle.contains(&ca)).await;
        world.set_ca_bundle(&foreign).await;
    }
    replica
        .until_health("another writer keeps undoing the change")
        .await;
    assert!(replica.operator.health().serves_webhooks);
    world.until_ca_bundle(|bundle| bundle.contains(&ca)).await;
}

#[tokio::test]
async fn a_missing_permission_is_reported_and_stops_no_other_bundle() {
    let world = World::new().await;
    let replica = world.replica("").await;
    let old = world.stored_ca().await;
    let writer = Writer::start(world).await;

    let traffic = world.traffic();
    let refusal = traffic.fail(403, |it| it.verb == "patch" && it.resource == MUTATING);
    world.delete::<Secret>(NAME).await;
    let new = world.next_ca(&old).await;
    replica
        .until_health("cannot patch MutatingWebhookConfiguration")
        .await;
    world.until_ca_bundle(|bundle| bundle.contains(&new)).await;
    assert!(replica.operator.health().serves_webhooks);
    drop(refusal);
    replica.until_ready().await;
    writer.finish().await;
}
