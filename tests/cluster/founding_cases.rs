//! The reports that this project exists to answer.

use lapstrake::layers::retry::Backoff;

use crate::support::*;

#[tokio::test]
async fn silence_edits_creations_deletions_and_timers_keep_flowing_in_namespaces_chosen_at_run_time() {
    let worlds = [World::new().await, World::new().await];
    for world in worlds {
        world.create("before").await;
    }
    let chosen: Vec<String> = worlds.iter().map(|world| world.namespace().to_owned()).collect();
    let stack = ServiceBuilder::new().layer(RetryLayer::new()).layer(FinalizerLayer::new(FINALIZER));
    worlds[0].start(worlds[0].controller().namespaces(chosen), stack, |object: Arc<Foo>, cx| async move {
        if object.name_any() == "timed" { Ok(Action::Requeue(30 * MS)) } else { mirror(object, cx).await }
    });
    for world in worlds {
        world.served("before").await;
        world.edit("before", "second").await;
        world.served("before").await;
        world.create("after").await;
        world.served("after").await;
        world.delete::<Foo>("before").await;
        world.wait_gone::<Foo>("before").await.unwrap();
    }
    worlds[1].create("timed").await;
    worlds[0].until_runs("timed", 6).await;

    let _deaf = worlds[0].traffic().fail(503, |request| request.resource == "foos");
    worlds[0].traffic().expire_watches(|watch| watch.namespace == worlds[1].namespace()).await.unwrap();
    assert!(until_logged("changes are not seen").await.contains(worlds[1].namespace()));
}

#[tokio::test]
async fn own_events_an_edit_during_or_after_the_retries_starts_the_count_afresh() {
    let world = World::new().await;
    // For the first spec the second retry never comes, so that the edit falls among the retries.
    let policy = move |retry, error: &_| match world.runs("a").last().unwrap().object["spec"]["value"] == "first"
        && retry == 2
    {
        true => Some(HOUR),
        false => lapstrake::layers::retry::Policy::delay(&Backoff::new(MS, MS), retry, error),
    };
    world
        .run(ServiceBuilder::new().layer(RetryLayer::new().policy(policy).max_retries(2)), |object, cx| async move {
            if object.spec.value == "mended" { mirror(object, cx).await } else { failing(object, cx).await }
        })
        .await;
    world.create("a").await;
    world.until_runs("a", 2).await;
    world.edit("a", "during the retries").await;
    until_logged("no further retry").await;
    world.edit("a", "after they ran out").await;
    world.until_runs("a", 8).await;
    world.edit("a", "mended").await;
    world.served("a").await;
    assert_eq!(world.attempts("a")[..9], [0, 1, 0, 1, 2, 0, 1, 2, 0]);
}
