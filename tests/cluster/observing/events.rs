//! Kubernetes Events.

use k8s_openapi::api::events::v1::Event;
use lapstrake::layers::retry::Backoff;

use super::*;

pub(super) async fn events(world: &World) -> Vec<Event> {
    kube::Api::default_namespaced(world.admin())
        .list(&Default::default())
        .await
        .unwrap()
        .items
}

/// As in `Warning Failed x3: note`, sorted.
async fn summary(world: &World) -> Vec<String> {
    let line = |event: Event| {
        let count = event.series.map_or(1, |series| series.count);
        format!(
            "{} {} x{count}: {}",
            event.type_.unwrap(),
            event.reason.unwrap(),
            event.note.unwrap()
        )
    };
    let mut lines: Vec<_> = events(world).await.into_iter().map(line).collect();
    lines.sort();
    lines
}

#[tokio::test]
async fn failures_are_folded_and_limited_and_the_recovery_still_gets_through() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .layer(EventsLayer::new())
        .layer(RetryLayer::new().policy(Backoff::new(MS, MS)));
    let running = world.start(world.controller(), stack, async |_, cx: Context| {
        match cx.attempt() {
            0..3 => Err("no luck".to_owned()),
            3..30 => Err("é".repeat(5000)),
            _ => Ok(Action::Done),
        }
    });
    let uid = world.create("a").await.uid();
    world.until_runs("a", 31).await;
    running.stop().await;
    let long = format!("Warning Failed x7: {}…", "é".repeat(510));
    assert_eq!(
        summary(world).await,
        [
            "Normal Recovered x1: a pass has succeeded again",
            "Warning Failed x3: no luck",
            &long
        ]
    );
    assert!(
        events(world)
            .await
            .iter()
            .all(|event| event.regarding.as_ref().unwrap().uid == uid)
    );
}

#[tokio::test]
async fn an_event_that_is_refused_or_never_answered_does_not_touch_the_pass() {
    let world = World::new().await;
    let controller =
        Controller::<Foo>::new("any name, really", world.client()).namespaces([world.namespace()]);
    let running = world.start(
        controller.owns::<ConfigMap>(),
        filtered(),
        async |object: Arc<Foo>, cx: Context| {
            cx.event(EventType::Normal, "Seen", &object.spec.value);
            mirror(object, cx).await
        },
    );
    let refused = world
        .traffic()
        .fail(403, |request| request.resource == "events");
    world.create("a").await;
    until_logged("an event was not published").await;
    refused.release();
    let held = world
        .traffic()
        .hold_requests(|request| request.resource == "events");
    for value in ["second", "third"] {
        world.edit("a", value).await;
        world.served("a").await;
    }
    held.release();
    running.stop().await;
    assert_eq!(
        summary(world).await,
        ["Normal Seen x1: second", "Normal Seen x1: third"]
    );
    assert_eq!(world.attempts("a"), [0; 3]);
}
