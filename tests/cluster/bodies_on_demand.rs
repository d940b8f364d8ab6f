//! Sources that cache metadata, and fetch the bodies that reconciles use.

use kube::core::PartialObjectMeta;
use lapstrake::{Filter, Source, read::CacheReader};

use crate::support::*;

fn on_demand() -> Source<ConfigMap> {
    Source::new().bodies_on_demand()
}

fn gets(world: &World) -> Vec<String> {
    world.requests(|request| request.is("get", "configmaps"))
}

/// Shows the value of the ConfigMap that the primary's own value names.
async fn show_named(object: Arc<Foo>, cx: Context) -> Result<Action> {
    let found = cx.get::<ConfigMap>(&object.spec.value).await?;
    let value = found.map_or("absent".into(), |found| value_of(&found).to_string());
    show(&object, &cx, value).await
}

fn start_referring(world: &'static World) -> (Running, CacheReader) {
    let names = |object: &Foo| [object.spec.value.clone()];
    let controller = world.controller_of::<Foo>().refers_to(on_demand(), names);
    let pipeline = world.build(controller, filtered(), show_named).unwrap();
    let reader = pipeline.reader();
    (launch(Ok(pipeline), ""), reader)
}

#[tokio::test]
async fn each_version_of_a_named_object_is_fetched_once_and_no_other_object_is() {
    let world = World::new().await;
    world.post(config_map("first", "old")).await;
    let mut unrelated = config_map("unrelated", "large");
    let last_applied = "kubectl.kubernetes.io/last-applied-configuration";
    let annotations = unrelated.annotations_mut();
    annotations.insert(last_applied.into(), "large".into());
    world.post(unrelated).await;
    let names = ["a", "b", "c", "d"];
    world.create_many(names.into_iter().map(String::from)).await;
    let (_running, reader) = start_referring(world);
    for name in names {
        world.shows(name, "old").await;
    }
    assert_eq!(gets(world).len(), 1);

    let edit = json!({"data": {"value": "new"}});
    world.patch::<ConfigMap>("first", edit).await;
    for name in names {
        world.shows(name, "new").await;
    }
    world.delete::<ConfigMap>("first").await;
    world.shows("a", "absent").await;
    assert_eq!(gets(world).len(), 2);

    let heads = reader.list::<PartialObjectMeta<ConfigMap>>();
    let head = heads.snapshots().await.unwrap().remove(0);
    assert!(
        !head
            .decode::<Value>()
            .unwrap()
            .to_string()
            .contains("large")
    );
    assert_eq!(gets(world).len(), 2);
    let whole = reader.list::<ConfigMap>().await.unwrap().remove(0);
    assert_eq!(whole.annotations()[last_applied], "large");
}

#[tokio::test]
async fn a_body_is_held_only_while_some_primary_uses_it() {
    let world = World::new().await;
    for name in ["first", "second"] {
        world.post(config_map(name, name)).await;
    }
    let (_running, reader) = start_referring(world);
    let is_held = async |name: &str| {
        let before = gets(world).len();
        let get = reader
            .get::<ConfigMap>(name)
            .in_namespace(world.namespace());
        assert_eq!(value_of(&get.await.unwrap().unwrap()), name);
        gets(world).len() == before
    };
    let until_released = |name| async move {
        let check = || async { (!is_held(name).await).then_some(()).ok_or("held") };
        eventually("the release", check).await.unwrap();
    };
    for name in ["a", "b"] {
        world.create(name).await;
        world.shows(name, "first").await;
    }
    world.edit("a", "second").await;
    world.shows("a", "second").await;
    assert!(is_held("first").await && is_held("second").await);

    world.edit("b", "missing").await;
    until_released("first").await;
    assert!(is_held("second").await);
    world.delete::<Foo>("a").await;
    until_released("second").await;
}

#[tokio::test]
async fn own_writes_are_read_back_and_are_skipped_when_needless() {
    let world = World::new().await;
    let _late = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    let controller = world.controller_of::<Foo>().watches(on_demand());
    let seen = world.in_pass(controller, filtered(), |_, cx| async move {
        let mut seen = Vec::new();
        for value in ["one", "one", "two"] {
            let outcome = cx.apply_owned(config_map("child", value)).await?.outcome();
            let children = cx.list::<ConfigMap>().owned().await?;
            seen.push(format!("{outcome:?} {}", value_of(&children[0])));
        }
        Ok(seen)
    });
    assert_eq!(seen.await, ["Created one", "Skipped one", "Changed two"]);
}

#[tokio::test]
async fn a_list_fetches_only_its_matches_and_leaves_out_those_that_have_left_meanwhile() {
    let world = World::new().await;
    for (name, role) in [
        ("stays", "db"),
        ("moves", "db"),
        ("goes", "db"),
        ("other", "web"),
    ] {
        let mut object = config_map(name, name);
        object.labels_mut().insert("role".into(), role.into());
        world.post(object).await;
    }
    let _late = world
        .traffic()
        .hold_events(|watch| watch.resource == "configmaps");
    let controller = world.controller_of::<Foo>().watches(on_demand());
    let found = world.in_pass(controller, ServiceBuilder::new(), move |_, cx| async move {
        world.delete::<ConfigMap>("goes").await;
        let labels = json!({"metadata": {"labels": {"role": "web"}}});
        world.patch::<ConfigMap>("moves", labels).await;
        let found = cx.list::<ConfigMap>().labels("role=db").await?;
        Ok(Vec::from_iter(
            found.iter().map(|object| value_of(object).to_string()),
        ))
    });
    assert_eq!(found.await, ["stays"]);
    assert_eq!(gets(world).len(), 3);
}

#[tokio::test]
async fn settings_that_need_every_body_are_refused() {
    let world = World::new().await;
    for (source, cause) in [
        (on_demand().map(|_| ["a"]), "`Source::map`"),
        (on_demand().index("all", |_| ["all"]), "`Source::index`"),
        (on_demand().transform(|_| {}), "`Source::transform`"),
        (on_demand().filter(Filter::labels()), "`Source::filter`"),
    ] {
        let controller = world.controller_of::<Foo>().watches(source);
        let error = world.build(controller, filtered(), no_handler).unwrap_err();
        assert_says(&error, ErrorKind::Config, &[cause, "`bodies_on_demand`"]);
    }
}
