//! Several callers that each stage a part of the status.

use crate::support::*;

#[tokio::test]
async fn merged_fields_join_in_one_write_and_stay_until_they_are_removed() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.step("count", (), |primary, (), cx| async move {
        match primary.spec.value.as_str() {
            "first" => cx.merge_status(json!({"count": 1}))?,
            "third" => cx.merge_status(json!({"count": null}))?,
            _ => {}
        }
        Ok(())
    });
    let handler = |primary: Arc<Foo>, cx: Context| async move {
        cx.merge_status(json!({"value": primary.spec.value}))?;
        Result::<_>::Ok(Action::Done)
    };
    world.run(full_stack().layer(flow), handler).await;
    world.create("a").await;
    assert_eq!(world.served("a").await.status().count, Some(1));
    assert_eq!(
        world
            .requests(|request| request.resource == "foos/status")
            .len(),
        1
    );

    world.edit("a", "second").await;
    assert_eq!(world.served("a").await.status().count, Some(1));
    world.edit("a", "third").await;
    assert_eq!(world.served("a").await.status().count, None);
    assert_eq!(warned("merge_status"), [""; 0]);
}

#[tokio::test]
async fn a_whole_status_keeps_what_the_same_reconcile_has_merged() {
    let world = World::new().await;
    let handler = |primary: Arc<Foo>, cx: Context| async move {
        cx.merge_status(json!({"count": 1}))?;
        cx.set_status(primary.served())?;
        Result::<_>::Ok(Action::Done)
    };
    world.run(full_stack(), handler).await;
    world.create("a").await;
    assert_eq!(world.served("a").await.status().count, Some(1));
}
