//! What a balanced replica caches, and what it reads of the rest.

use k8s_openapi::api::batch::v1::Job;
use lapstrake::Source;

use super::*;

fn owned_by(owners: &[&Foo], mut child: ConfigMap) -> ConfigMap {
    let references = owners
        .iter()
        .filter_map(|owner| kube::Resource::owner_ref(*owner, &()));
    child.metadata.owner_references = Some(references.collect());
    child
}

#[tokio::test]
async fn a_read_of_another_replicas_object_never_says_that_it_is_absent() {
    let world = World::new().await;
    let [own, other] = one_for_each(world);
    let elsewhere = leak(other.clone());
    let read = move |object: Arc<Foo>, cx: Context| async move {
        let mut child = config_map(&object.name_any(), "");
        child.labels_mut().insert("role".into(), "child".into());
        cx.apply_owned(child).await?;
        let seen = [
            cx.get::<Foo>(elsewhere).await?.iter().count(),
            cx.get::<ConfigMap>(elsewhere).await?.iter().count(),
            cx.get::<ConfigMap>("missing").await?.iter().count(),
            cx.list::<Foo>().await?.len(),
            cx.list::<ConfigMap>().await?.len(),
            cx.list::<ConfigMap>().labels("role=child").await?.len(),
            cx.list::<ConfigMap>().owned().await?.len(),
            cx.list::<ConfigMap>().cached_only().await?.len(),
        ];
        show(&object, &cx, format!("{seen:?}")).await
    };
    // The server's answer must leave out what the source's selector does.
    world.post(config_map("unselected", "")).await;
    let [first, _second] = start_two(world, |name| {
        Replica::start(world, name, LONG, |controller| {
            let children = Source::<ConfigMap>::new().labels("role");
            world.build(controller.watches(children), filtered(), read)
        })
    })
    .await;
    world.create(&other).await;
    world.shows(&other, "[1, 1, 0, 1, 1, 1, 1, 1]").await;
    world.create(&own).await;
    world.shows(&own, "[1, 1, 0, 2, 2, 2, 1, 1]").await;
    assert_eq!(first.reader.list::<Foo>().await.unwrap().len(), 2);
    assert_eq!(warned("each list of Foo goes to the API server").len(), 2);
}

#[tokio::test]
async fn an_index_finds_the_objects_of_every_replica_in_the_cache() {
    let world = World::new().await;
    let [own, other] = one_for_each(world);
    let [first, _second] = start_two(world, |name| {
        Replica::start(world, name, LONG, |controller| {
            let primaries = Source::<Foo>::new().index("value", |foo| [foo.spec.value.clone()]);
            let children = Source::<ConfigMap>::new().index("all", |_| ["all"]);
            let controller = controller.primaries(primaries).watches(children);
            world.build(controller, filtered(), noting)
        })
    })
    .await;
    for name in [&own, &other] {
        world.create(name).await;
        world.served(name).await;
    }
    let lists = || first.requests(|request| request.verb == "list" && request.resource != "leases");
    let before = lists().len();
    let finds_both = || async {
        let found = [
            first
                .reader
                .list::<Foo>()
                .index("value", "first")
                .await
                .unwrap()
                .len(),
            first
                .reader
                .list::<ConfigMap>()
                .index("all", "all")
                .await
                .unwrap()
                .len(),
            first.reader.list::<Foo>().await.unwrap().len(),
        ];
        (found == [2; 3]).then_some(()).ok_or(found)
    };
    eventually("both", finds_both).await.unwrap();
    assert_eq!(lists().len(), before);
    assert_eq!([callers(&own), callers(&other)], [["first"], ["second"]]);
}

#[tokio::test]
async fn a_workflows_dependents_from_before_are_labelled_once_and_pruned_after_a_move() {
    let world = World::new().await;
    let names = one_for_each(world);
    let start = |name, line| {
        let mut flow = WorkflowLayer::<Foo>::new();
        flow.apply("items", (), |object, ()| {
            let name = |index| format!("{}-{index}", object.name_any());
            let indexes = 0..object.spec.count.unwrap_or(2);
            Vec::from_iter(indexes.map(|index| config_map(&name(index), "")))
        });
        let secret = |object: &Foo, ()| Secret {
            metadata: named(&object.name_any()),
            ..Secret::default()
        };
        // A retained object names its primary in an annotation.
        flow.apply("kept", (), secret).retain();
        Replica::start(world, name, line, |controller| {
            world.build(controller, full_stack().layer(flow), no_handler)
        })
    };
    let old = start("old", "");
    for name in &names {
        world.create_ready(name).await;
    }
    old.running.stop().await;
    let item = format!("{}-0", names[1]);
    let uid = world.get::<ConfigMap>(&item).await.uid();

    let first = start("first", LONG);
    until("the labels", || first.writes().len() >= 6).await;
    let second = start("second", LONG);
    until_even(world.admin(), 2).await;
    world.set_count(&names[1], 1).await;
    world
        .wait_gone::<ConfigMap>(format!("{}-1", names[1]))
        .await
        .unwrap();
    assert_eq!(first.writes().len(), 6, "{:?}", first.writes());
    assert_eq!(world.get::<ConfigMap>(&item).await.uid(), uid);
    assert_eq!(first.cached::<Secret>().await, names[..1]);
    assert_eq!(second.cached::<Secret>().await, names[1..]);

    world.delete::<Secret>(&names[1]).await;
    let secret = world.get::<Secret>(&names[1]).await;
    let slot = slot_of(world.namespace(), &names[1]);
    assert_eq!(secret.labels()[SLOT_LABEL], slot.to_string());
}

#[tokio::test]
async fn a_secondary_with_no_label_or_a_wrong_one_or_two_owners_still_reaches_each_owner() {
    let world = World::new().await;
    let names = one_for_each(world);
    let [first, second] = start_two(world, |name| {
        Replica::start(world, name, LONG, |controller| {
            world.build(
                controller.owns::<ConfigMap>(),
                filtered(),
                async |object: Arc<Foo>, cx: Context| {
                    if object.spec.value == "writes" {
                        cx.apply_owned(config_map("shared", "s")).await?;
                    }
                    gather(object, cx).await
                },
            )
        })
    })
    .await;
    let [own, other] = [world.create(&names[0]).await, world.create(&names[1]).await];

    world.post(owned_by(&[&own], config_map("bare", "b"))).await;
    world.shows(&names[0], "b").await;
    let references = owned_by(&[&other], ConfigMap::default())
        .metadata
        .owner_references;
    world
        .patch::<ConfigMap>("bare", json!({"metadata": {"ownerReferences": references}}))
        .await;
    world.shows(&names[0], "").await;
    world.shows(&names[1], "b").await;
    assert_eq!(first.cached::<ConfigMap>().await, [""; 0]);
    assert_eq!(second.cached::<ConfigMap>().await, ["bare"]);

    let mut copy = owned_by(&[&other], config_map("copy", "c"));
    let wrong_slot = slot_of(world.namespace(), &names[0]).to_string();
    copy.labels_mut().insert(SLOT_LABEL.into(), wrong_slot);
    world.post(copy).await;
    world.shows(&names[1], "b,c").await;

    world.edit(&names[0], "writes").await;
    world.shows(&names[0], "s").await;
    let mut shared = world.get::<ConfigMap>("shared").await;
    shared.owner_references_mut().extend(references.unwrap());
    let metadata = json!({"ownerReferences": shared.owner_references()});
    world
        .patch::<ConfigMap>("shared", json!({"metadata": metadata}))
        .await;
    world.shows(&names[1], "b,c,s").await;

    // The controller's next write leaves the corrected label as it is.
    world
        .patch::<ConfigMap>("shared", json!({"data": {"value": "drift"}}))
        .await;
    let is_repaired = |child: &ConfigMap| value_of(child) == "s";
    let shared = world.wait_for("shared", is_repaired).await.unwrap();
    assert_eq!(shared.labels()[SLOT_LABEL], "any");
}

#[tokio::test]
async fn a_job_without_labels_still_gets_those_of_its_pods() {
    let world = World::new().await;
    let _replica = Replica::start(world, "first", LONG, |controller| {
        world.build(
            controller.owns::<Job>(),
            filtered(),
            async |_, cx: Context| {
                let mut job = json!(batch_job("job", None));
                job["spec"]["template"]["metadata"] = json!({"labels": {"app": "backup"}});
                cx.apply_owned(typed::<Job>(job)).await?;
                Result::<_>::Ok(Action::Done)
            },
        )
    });
    world.create("a").await;
    assert_eq!(world.get::<Job>("job").await.labels()["app"], "backup");
}
