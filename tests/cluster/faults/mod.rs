//! The promises under faults.

mod answers;
mod audit;
mod chaos;
mod limits;
mod model;
mod outages;
mod relay;
mod replica;

use std::time::Duration;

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
#[ignore = "needs half a minute"]
async fn connections_that_go_silent_under_a_watch_or_a_write_are_given_up() {
    tokio::join!(outages::silence(false), outages::silence(true));
}
