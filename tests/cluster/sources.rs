//! Sources that are untyped, optional, trimmed, or added while the controller runs.

use kube::core::PartialObjectMeta;

use crate::support::*;

fn untyped(kind: &Kind, value: &str) -> DynamicObject {
    let object = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": {}, "data": {"value": value}});
    serde_json::from_value(object).unwrap()
}

#[tokio::test]
async fn an_untyped_child_is_created_updated_repaired_and_owned() {
    let (world, kind) = (
        World::new().await,
        leak(Kind::new("v1", "ConfigMap", "configmaps")),
    );
    let controller = world.controller_of().watches(Source::untyped(kind.clone()));
    world.start(
        controller,
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            cx.apply_owned(untyped(kind, &object.spec.value)).await?;
            let child = cx.get::<DynamicObject>("a").of_kind(kind).await?.unwrap();
            show(&object, &cx, child.data["data"]["value"].as_str().unwrap()).await
        },
    );
    let primary = world.create("a").await;
    world.shows("a", "first").await;
    world.edit("a", "second").await;
    world.shows("a", "second").await;
    world.delete::<ConfigMap>("a").await;
    let child: ConfigMap = world.get("a").await;
    assert_eq!(
        (
            value_of(&child),
            Some(child.owner_references()[0].uid.clone())
        ),
        ("second", primary.uid())
    );
    assert_eq!(world.settled_runs("a").await, 3);
}

#[tokio::test]
async fn two_children_of_one_kind_can_have_a_watch_each() {
    const PARTS: [&str; 2] = ["left", "right"];
    let (world, source) = (World::new().await, |part| {
        Source::<ConfigMap>::new().labels(&format!("part={part}"))
    });
    let controller = world
        .controller_of()
        .watches(source(PARTS[0]))
        .watches(source(PARTS[1]));
    world.start(controller, filtered(), async |object: Arc<Foo>, cx| {
        for part in PARTS {
            let mut child = config_map(part, &object.spec.value);
            child.labels_mut().insert("part".into(), part.into());
            cx.apply_owned(child).await?;
        }
        show(&object, &cx, &object.spec.value).await
    });
    world.create("a").await;
    world.shows("a", "first").await;
    world.edit("a", "second").await;
    world.shows("a", "second").await;
    for part in PARTS {
        assert_eq!(value_of(&world.get(part).await), "second");
        world.delete::<ConfigMap>(part).await;
        assert_eq!(value_of(&world.get(part).await), "second");
    }
    assert_eq!(
        world
            .requests(|request| request.is("watch", "configmaps"))
            .len(),
        2
    );
}

#[tokio::test]
async fn sources_that_passes_add_are_shared_and_stop_with_their_last_user() {
    let world = World::new().await;
    let running = world.start(
        world.controller_of(),
        filtered(),
        |object: Arc<Foo>, cx: Context| async move {
            for kind in [Kind::of::<ConfigMap>(), Kind::of::<Secret>()] {
                match object.spec.value.as_str() {
                    "off" => cx.remove_source(kind.name()),
                    _ => cx.add_source(kind.name(), Source::untyped(kind.clone()))?,
                }
            }
            if object.spec.value == "off" {
                show(&object, &cx, "off").await
            } else {
                mirror(object, cx).await
            }
        },
    );
    let sources = || running.operator.health().sources.len();
    for name in ["a", "b"] {
        world.create(name).await;
        world.served(name).await;
    }
    world.edit("a", "off").await;
    world.shows("a", "off").await;
    world.delete::<ConfigMap>("b").await;
    world.get::<ConfigMap>("b").await;
    world.settle().await;
    assert_eq!(
        (
            sources(),
            world.requests(|request| request.verb == "watch").len()
        ),
        (3, 3)
    );
    world.delete::<Foo>("b").await;
    until("the added sources to stop", || sources() == 1).await;
}

#[tokio::test]
async fn an_optional_kind_is_followed_as_it_comes_goes_and_returns_with_no_right_to_read_crds() {
    let (world, kind) = (
        World::new().await,
        leak(Kind::new("optional.example.com/v1", "Extra", "extras")),
    );
    let account = Account::new(world).await;
    for resource in ["foos", "extras"] {
        account.grant(world, resource, &["*"]).await;
    }
    let controller =
        Controller::<Foo>::new("operator", account.client().await).namespaces([world.namespace()]);
    let source = Source::untyped(kind.clone()).recheck(|_| 100 * MS);
    let stack = filtered().layer(RetryLayer::new());
    let running = world.start(
        controller.watches(source),
        stack,
        move |object: Arc<Foo>, cx: Context| async move {
            if !cx.is_installed(kind).await? {
                return show(
                    &object,
                    &cx,
                    format!(
                        "{} cached",
                        cx.list::<DynamicObject>().of_kind(kind).await?.len()
                    ),
                )
                .await;
            }
            let child = cx.apply_owned(untyped(kind, "")).await?.object()?;
            show(
                &object,
                &cx,
                child
                    .labels()
                    .get("touched")
                    .map_or("installed", String::as_str),
            )
            .await
        },
    );
    world.create("a").await;
    for round in ["one", "two"] {
        world.shows("a", "0 cached").await;
        running.until_ready().await;
        world
            .apply(&open_crd("optional.example.com", "Extra", &["v1"]))
            .await
            .unwrap();
        world.shows("a", "installed").await;
        let mut edit = json!(untyped(kind, ""));
        edit["metadata"] = json!({"name": "a", "labels": {"touched": round}});
        world.apply(&edit).await.unwrap();
        world.shows("a", round).await;
        world.delete::<Crd>("extras.optional.example.com").await;
        world
            .wait_gone::<Crd>("extras.optional.example.com")
            .await
            .unwrap();
    }
    world.shows("a", "0 cached").await;
    assert!(
        logged("the watch is down").len() <= 4,
        "{:?}",
        logged("the watch is down")
    );
}

#[tokio::test]
async fn a_watch_of_metadata_or_with_a_transform_caches_less_and_skips_no_repair() {
    let world = World::new().await;
    let secret = |value: &str| Secret {
        string_data: Some([("key".into(), value.into())].into()),
        ..Default::default()
    };
    let controller = world
        .controller_of()
        .watches(Source::<PartialObjectMeta<Secret>>::new())
        .watches(Source::new().transform(|child: &mut ConfigMap| {
            *child = ConfigMap {
                metadata: child.metadata.clone(),
                ..Default::default()
            }
        }));
    world.start(
        controller,
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            cx.apply_owned(secret("wanted")).await?;
            mirror(object, cx).await
        },
    );
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "drift"}}))
        .await;
    world
        .wait_for("a", |child: &ConfigMap| value_of(child) == "first")
        .await
        .unwrap();
    world
        .patch::<Secret>("a", json!({"stringData": {"key": "drift"}}))
        .await;
    world
        .wait_for("a", |child: &Secret| {
            child.data.as_ref().unwrap()["key"].0 == b"wanted"
        })
        .await
        .unwrap();
    assert_eq!(world.settled_runs("a").await, 3);

    let cx = world.mark_primaries().await;
    assert_eq!(cx.get::<ConfigMap>("a").await.unwrap().unwrap().data, None);
    let cached = cx
        .get::<PartialObjectMeta<Secret>>("a")
        .snapshot()
        .await
        .unwrap()
        .unwrap();
    assert_eq!(cached.decode::<Value>().unwrap().get("data"), None);
    assert_says(
        &cx.get::<Secret>("a").await.unwrap_err(),
        ErrorKind::Usage,
        &["no watch holds it whole"],
    );
}

#[tokio::test]
async fn a_stream_and_a_notifier_trigger_passes() {
    let (world, notifier) = (World::new().await, lapstrake::Notifier::new());
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let keys = futures::stream::poll_fn(move |task| receiver.poll_recv(task));
    world.start(
        world.controller().triggered_by(keys).notified_by(&notifier),
        filtered(),
        no_handler,
    );
    world
        .create_many(["a", "b"].map(String::from).into_iter())
        .await;
    world.settle().await;
    let key = |name| Key::new(Some(world.namespace()), name);
    sender.send(key("nobody")).unwrap();
    sender.send(key("a")).unwrap();
    drop(sender);
    world.until_runs("a", 2).await;
    notifier.notify(&key("a"));
    world.until_runs("a", 3).await;
    notifier.notify_all();
    assert_eq!(
        [world.settled_runs("a").await, world.settled_runs("b").await],
        [4, 2]
    );
}
