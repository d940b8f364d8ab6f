//! The promises under faults.

mod answers;
mod audit;
mod chaos;
mod copier;
mod limits;
mod model;
mod outages;
pub(crate) mod relay;
mod replica;

use crate::support::*;

#[tokio::test]
async fn an_edit_is_served_after_the_api_server_has_been_down() {
    outages::outage(Duration::from_secs(1)).await;
}

#[tokio::test]
async fn a_restore_of_etcd_is_noticed_and_what_it_undid_is_done_again() {
    outages::restore(false).await;
}

#[tokio::test]
async fn a_restore_is_made_good_although_the_versions_have_caught_up_before_we_are_back() {
    outages::restore(true).await;
}

#[tokio::test]
async fn a_primary_that_we_released_and_a_restore_brought_back_has_its_status_written_again() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    let world = World::on(&plane).await;
    world.start(
        world.controller(),
        full_stack(),
        async |object: Arc<Foo>, cx: Context| cx.set_status(object.served()).map(|()| Action::Done),
    );
    world.create("a").await;
    world.served("a").await;
    plane.back_up().await.unwrap();

    // The operator sees its own release, and never the event of the deletion.
    let release = world
        .traffic()
        .hold_requests(|request| request.is("patch", "foos"));
    world.delete::<Foo>("a").await;
    release.reached().await.unwrap();
    let events = world
        .traffic()
        .hold_events(|watch| watch.resource == "foos");
    release.release();
    world.wait_gone::<Foo>("a").await.unwrap();
    until("the pass to end", || {
        world.probe.in_flight.lock().is_empty()
    })
    .await;
    plane.restore().await.unwrap();
    world
        .traffic()
        .expire_watches(|watch| watch.resource == "foos")
        .await
        .unwrap();
    events.release();
    world.edit("a", "second").await;
    world.served("a").await;
}

#[tokio::test]
#[ignore = "needs half a minute"]
async fn connections_that_go_silent_under_a_watch_or_a_write_are_given_up() {
    tokio::join!(outages::silence(false), outages::silence(true));
}
