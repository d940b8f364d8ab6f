//! Resources outside Kubernetes, and their state objects.

use lapstrake::layers::workflow::External;

use super::*;

impl World {
    pub(super) async fn record(&self) -> String {
        let names = self.names::<ConfigMap>().await;
        assert_eq!(names.len(), 1, "{names:?}");
        names[0].clone()
    }

    async fn remove_record(&self) {
        let record = self.record().await;
        self.set_finalizers::<ConfigMap>(&record, &[]).await;
        self.delete::<ConfigMap>(&record).await;
    }
}

#[tokio::test]
async fn resources_of_one_service_are_created_once_updated_in_place_polled_and_deleted_before_their_records()
 {
    let (world, shop) = (World::new().await, Shop::new(true));
    let mut flow = Flow::new();
    let first = flow
        .external("first", (), shop, |object, ()| {
            Ok(object.spec.value.clone())
        })
        .node();
    flow.external("second", first, shop, |object, first| {
        Ok(format!("{} after {}", object.spec.value, first.id))
    })
    .poll_every(100 * MS);
    world.flow(flow);
    world.create_ready("a").await;
    assert_eq!(shop.contents(), ["1=first", "2=first after 1"]);
    world.edit("a", "second").await;
    world.ready("a").await;
    shop.things.lock().get_mut("1").unwrap().1 = "drifted".into();
    until("the drift to be repaired", || {
        shop.contents() == ["1=second", "2=second after 1"]
    })
    .await;
    shop.things.lock().remove("2");
    until("it to be created again", || {
        shop.contents() == ["1=second", "3=second after 1"]
    })
    .await;
    until_logged("an external resource is gone").await;

    shop.refuses_deletes.store(true, SeqCst);
    world.delete::<Foo>("a").await;
    world
        .says("a", "first: blocked by second; second: failed (closed)")
        .await;
    assert_eq!(world.names::<ConfigMap>().await.len(), 2);
    shop.refuses_deletes.store(false, SeqCst);
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!(
        (
            shop.contents().len(),
            shop.count("delete"),
            world.names::<ConfigMap>().await.len()
        ),
        (0, 2, 0)
    );
}

#[tokio::test]
async fn a_handler_that_keeps_an_id_in_a_child_creates_one_resource_although_the_watch_lags() {
    let (world, shop) = (World::new().await, Shop::new(true));
    let finalizer =
        FinalizerLayer::new(FINALIZER).cleanup(move |_: Arc<Foo>, cx: Context| async move {
            if let Some(record) = cx.get::<ConfigMap>("id").await? {
                shop.delete(value_of(&record)).await?;
                cx.delete(&record).await?;
            }
            Result::<_>::Ok(Action::Done)
        });
    let lag = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    world.start(
        world.controller(),
        filtered().layer(finalizer),
        move |object: Arc<Foo>, cx| async move {
            match cx.get::<ConfigMap>("id").await? {
                Some(record) => shop.update(value_of(&record), &object.spec.value).await?,
                None => drop(
                    cx.apply_owned(config_map(
                        "id",
                        &shop.create("", &object.spec.value).await?,
                    ))
                    .await?,
                ),
            }
            show(&object, &cx, &object.spec.value).await
        },
    );
    world.create("a").await;
    world.shows("a", "first").await;
    world.edit("a", "second").await;
    world.shows("a", "second").await;
    assert_eq!(shop.contents(), ["1=second"]);
    lag.release();
    world.delete_for_good("a").await;
    assert_eq!(
        (
            shop.contents().len(),
            world.names::<ConfigMap>().await.len()
        ),
        (0, 0)
    );
}

#[tokio::test]
async fn a_resource_that_is_slow_to_show_is_waited_for_and_not_created_again() {
    let (world, shop) = (World::new().await, Shop::new(true));
    shop.lags.store(true, SeqCst);
    world.flow(shop.flow());
    world.create("a").await;
    for value in ["first", "second"] {
        world.edit("a", value).await;
        world.says("a", "resource 1 is not to be seen yet").await;
    }
    world.delete::<Foo>("a").await;
    world.says("a", "cannot be deleted").await;
    shop.lags.store(false, SeqCst);
    world.wait_gone::<Foo>("a").await.unwrap();
    assert_eq!((shop.count("create"), shop.contents().len()), (1, 0));
}

#[tokio::test]
async fn a_set_of_resources_has_one_record_for_each_as_it_grows_shrinks_and_changes() {
    let (world, shop, mut flow) = (World::new().await, Shop::new(false), Flow::new());
    let members = |object: &Foo, ()| {
        Ok((0..object.spec.count.unwrap_or(0))
            .map(|index| (index.to_string(), object.spec.value.clone()))
            .collect())
    };
    flow.external_set("things", (), shop, members)
        .ready_when(|object, all| all.len() == object.spec.count.unwrap_or(0) as usize);
    let mut running = world.flow(flow.clone());
    world.create("a").await;
    for count in [3, 1, 5] {
        running.stop().await;
        world.set_count("a", count).await;
        running = world.flow(flow.clone());
        world.ready("a").await;
        assert_eq!(
            (
                shop.contents().len(),
                world.names::<ConfigMap>().await.len()
            ),
            (count, count)
        );
    }
    world.edit("a", "second").await;
    world.ready("a").await;
    assert!(
        shop.contents()
            .iter()
            .all(|thing| thing.ends_with("=second"))
    );
    world.delete_for_good("a").await;
    assert_eq!(
        (
            shop.count("create"),
            shop.count("update"),
            shop.count("delete")
        ),
        (7, 5, 7)
    );
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}

#[tokio::test]
async fn the_intent_is_recorded_first_and_a_crash_before_the_id_is_makes_no_second_resource() {
    for by_key in [true, false] {
        let (world, shop) = (World::new().await, Shop::new(by_key));
        let intent = world
            .traffic()
            .hold_requests(|request| request.body["data"]["phase"] == "creating");
        let result = world
            .traffic()
            .fail(500, |request| request.body["data"]["phase"] == "created");
        world.flow(shop.flow());
        world.create("a").await;
        intent.reached().await.unwrap();
        assert_eq!(shop.count("create"), 0);
        intent.release();
        result.reached().await.unwrap();
        world.stop_all();
        result.release();
        world.flow(shop.flow());
        world.ready("a").await;
        assert_eq!(shop.contents(), ["1=first"]);
        assert_eq!(
            json!(world.get::<ConfigMap>(&world.record().await).await.data)["id"],
            "1"
        );
    }
}

#[tokio::test]
async fn a_record_that_is_damaged_or_missing_is_mended_with_a_warning_and_causes_no_second_resource()
 {
    for (by_key, while_down) in [(true, false), (true, true), (false, false)] {
        let (world, shop) = (World::new().await, Shop::new(by_key));
        world.flow(shop.flow());
        world.create_ready("a").await;
        let record = world.record().await;
        let sound = world.get::<ConfigMap>(&record).await.data;
        let damages = [
            json!(null),
            json!({"id": ""}),
            json!({"id": "99"}),
            json!({"phase": "?"}),
            json!("delete"),
        ];
        for (round, damage) in damages.into_iter().enumerate() {
            let held = world
                .traffic()
                .hold_events(|watch| watch.resource == "configmaps");
            if while_down {
                world.stop_all();
            }
            match damage {
                Value::String(_) => world.remove_record().await,
                data => {
                    world
                        .patch::<ConfigMap>(&record, json!({"data": data}))
                        .await
                }
            }
            // A removal takes two requests. Shown the first alone, the operator would put the record back unwarned.
            if !while_down && round == 4 {
                world
                    .traffic()
                    .expire_watches(|watch| watch.resource == "configmaps")
                    .await
                    .unwrap();
            }
            held.release();
            if while_down {
                world.flow(shop.flow());
            }
            world
                .wait_for(&record, |record: &ConfigMap| record.data == sound)
                .await
                .unwrap();
            world.settle().await;
            assert_eq!(
                (logged("missing or damaged").len(), shop.count("create")),
                (round + 1, 1)
            );
        }
    }
}

#[tokio::test]
async fn a_damaged_record_whose_resource_cannot_be_found_stops_the_node_until_someone_decides() {
    let (world, shop) = (World::new().await, Shop::new(false));
    let running = world.flow(shop.flow());
    world.create_ready("a").await;
    running.stop().await;
    world
        .patch::<ConfigMap>(&world.record().await, json!({"data": null}))
        .await;
    world.flow(shop.flow());
    world.says("a", "it is damaged, and the resource that it stood for was not found by its key; restore it").await;
    assert_eq!(shop.count("create"), 1);
    world.remove_record().await;
    world.ready("a").await;
    assert_eq!(shop.contents(), ["1=first"]);
}

#[tokio::test]
async fn a_resource_is_deleted_without_its_record_and_one_that_no_node_knows_is_named_in_a_warning()
{
    let (world, shop) = (World::new().await, Shop::new(true));
    for (name, flow) in [("lost", shop.flow()), ("unknown", Shop::new(true).flow())] {
        let mut earlier = Flow::new();
        earlier.external(
            if name == "lost" { "thing" } else { "renamed" },
            (),
            shop,
            |_, ()| Ok(String::new()),
        );
        let running = world.flow(earlier);
        world.create_ready(name).await;
        running.stop().await;
        if name == "lost" {
            world.remove_record().await;
        }
        world.delete::<Foo>(name).await;
        let running = world.flow(flow);
        world.wait_gone::<Foo>(name).await.unwrap();
        running.stop().await;
    }
    assert_eq!(shop.contents(), ["2="]);
    assert!(
        until_logged("may outlive its primary")
            .await
            .contains(r#"node="renamed" id="2""#)
    );
    assert_eq!(
        world
            .get::<ConfigMap>(&world.record().await)
            .await
            .finalizers(),
        [""; 0]
    );
}

#[tokio::test]
async fn a_cluster_scoped_primary_keeps_its_records_in_the_client_s_namespace() {
    let (world, shop, mut flow) = (
        World::new().await,
        Shop::new(true),
        WorkflowLayer::<Globe>::new(),
    );
    let (name, selector) = (
        world.namespace(),
        format!("metadata.name={}", world.namespace()),
    );
    flow.external("thing", (), shop, |globe, ()| Ok(globe.spec.value.clone()));
    let stack = filtered().layer(FinalizerLayer::new(FINALIZER)).layer(flow);
    world.start(
        world
            .controller_of()
            .primaries(Source::<Globe>::new().fields(&selector)),
        stack,
        no_handler,
    );
    world
        .post(Globe::new(name, GlobeSpec { value: "x".into() }))
        .await;
    world.until_runs(name, 1).await;
    assert_eq!(
        (shop.contents(), world.record().await.starts_with(name)),
        (vec!["1=x".into()], true)
    );
    world.delete::<Globe>(name).await;
    world.wait_gone::<Globe>(name).await.unwrap();
    assert_eq!(
        (
            shop.contents().len(),
            world.names::<ConfigMap>().await.len()
        ),
        (0, 0)
    );
}
