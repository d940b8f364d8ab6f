//! Reads that accept a filtered cache, and strict controllers whose reads do not.

use crate::{
    filtered_reads::{gets, secret, writing_a_secret},
    support::*,
};

#[tokio::test]
async fn cached_only_neither_asks_the_server_nor_warns() {
    let world = World::new().await;
    world.post(secret("tls")).await;
    let stack = full_stack().layer(writing_a_secret());
    let controller = world.controller_of().strict();
    let results = world.in_pass(controller, stack, |_, cx| async move {
        let found = cx.get::<Secret>("tls").cached_only().await?;
        Ok((found, cx.list::<Secret>().cached_only().await?.len()))
    });
    assert_eq!(results.await, (None, 1));
    assert_eq!(gets(world, "tls"), [""; 0]);
}

#[tokio::test]
async fn a_strict_controller_stops_at_a_list_that_is_filtered_without_its_knowledge() {
    let world = World::new().await;
    let stack = full_stack().layer(writing_a_secret());
    let list = |_: Arc<Foo>, cx: Context| async move {
        cx.list::<Secret>().await?;
        Result::<_>::Ok(Action::Done)
    };
    let running = world.start(world.controller_of().strict(), stack, list);
    world.create("a").await;
    let ended = tokio::time::timeout(60_000 * MS, running.task).await;
    let error = ended.unwrap().unwrap().unwrap_err();
    assert_says(&error, ErrorKind::Config, &["Secret", "cached_only"]);
}
