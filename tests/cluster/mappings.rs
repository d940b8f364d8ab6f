//! How a change to a secondary finds its primaries, and a primary its secondaries.

use kube::CustomResource;

use crate::support::*;

fn annotated(name: &str, value: &str, primary: &str) -> ConfigMap {
    let mut object = config_map(name, value);
    object
        .annotations_mut()
        .insert("example.com/for".into(), primary.into());
    object
}

#[tokio::test]
async fn by_annotation_and_by_label_creation_change_and_deletion_each_trigger() {
    for source in [
        Source::<ConfigMap>::new().by_annotation("example.com/for"),
        Source::new().by_label("for"),
    ] {
        let world = World::new().await;
        world.start(world.controller_of().watches(source), filtered(), gather);
        world.create("a").await;
        world.shows("a", "").await;
        let mut secondary = annotated("settings", "one", &format!("{}/a", world.namespace()));
        secondary.labels_mut().insert("for".into(), "a".into());
        world.post(secondary).await;
        world.shows("a", "one").await;
        world
            .patch::<ConfigMap>("settings", json!({"data": {"value": "two"}}))
            .await;
        world.shows("a", "two").await;
        world.delete::<ConfigMap>("settings").await;
        world.shows("a", "").await;
        assert_eq!(world.settled_runs("a").await, 4);
    }
}

#[tokio::test]
async fn when_a_secondary_moves_the_old_primaries_hear_of_it_as_the_new_do() {
    let world = World::new().await;
    let targets = |secondary: &ConfigMap| {
        secondary
            .annotations()
            .values()
            .flat_map(|names| names.split(',').map(String::from))
            .collect::<Vec<_>>()
    };
    // Even behind a filter that passes nothing.
    let source = Source::new()
        .map(targets)
        .filter(lapstrake::Filter::new(|_, _| false));
    world.post(annotated("shared", "held", "a,b")).await;
    world
        .create_many(["a", "b", "c"].map(String::from).into_iter())
        .await;
    world.start(world.controller_of().watches(source), filtered(), gather);
    for (targets, values) in [("a,b", ["held", "held", ""]), ("b,c", ["", "held", "held"])] {
        world
            .annotate::<ConfigMap>("shared", "example.com/for", targets)
            .await;
        for (name, value) in ["a", "b", "c"].into_iter().zip(values) {
            world.shows(name, value).await;
        }
    }
}

#[tokio::test]
async fn primaries_that_refer_to_one_secondary_find_it_and_follow_it() {
    let world = World::new().await;
    let controller = world
        .controller_of()
        .refers_to(Source::<ConfigMap>::new(), |object: &Foo| {
            [object.spec.value.clone()]
        });
    world.start(controller, filtered(), gather);
    for name in ["a", "b"] {
        world.create(name).await;
        world.shows(name, "").await;
    }
    world.post(config_map("first", "one")).await;
    assert_eq!(
        [world.settled_runs("a").await, world.settled_runs("b").await],
        [2, 2]
    );

    // The secondary is older than this one, whose first pass finds it.
    world.create("late").await;
    world.shows("late", "one").await;
    assert_eq!(world.settled_runs("late").await, 1);
    world.edit("b", "another").await;
    world.shows("b", "").await;
    world
        .patch::<ConfigMap>("first", json!({"data": {"value": "two"}}))
        .await;
    world.shows("a", "two").await;
    world.shows("late", "two").await;
    assert_eq!(world.settled_runs("b").await, 3);
}

#[tokio::test]
async fn with_no_mapping_a_secondary_is_cached_but_not_related() {
    let world = World::new().await;
    world.post(config_map("first", "one")).await;
    let found = world.in_pass(world.controller(), filtered(), |_, cx| async move {
        Ok((
            cx.list::<ConfigMap>().related().await?.len(),
            cx.get::<ConfigMap>("first").await?.is_some(),
        ))
    });
    assert_eq!(found.await, (0, true));
}

#[tokio::test]
async fn an_owner_reference_at_an_older_version_still_triggers() {
    #[derive(CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize)]
    #[kube(
        group = "moved.example.com",
        version = "v2",
        kind = "Mover",
        namespaced,
        schema = "disabled"
    )]
    struct MoverSpec {}

    let world = World::new().await;
    world
        .apply(&open_crd("moved.example.com", "Mover", &["v1"]))
        .await
        .unwrap();
    let old = json!({"apiVersion": "moved.example.com/v1", "kind": "Mover", "metadata": {"name": "a"}, "spec": {}});
    let uid = world.apply(&old).await.unwrap().uid().to_owned();
    world.post(config_map("child", "")).await;
    let owner =
        json!({"apiVersion": "moved.example.com/v1", "kind": "Mover", "name": "a", "uid": uid});
    world
        .patch::<ConfigMap>("child", json!({"metadata": {"ownerReferences": [owner]}}))
        .await;
    world
        .apply(&open_crd("moved.example.com", "Mover", &["v1", "v2"]))
        .await
        .unwrap();
    world.start(
        world.controller_of::<Mover>().owns::<ConfigMap>(),
        filtered(),
        no_handler,
    );
    world.until_runs("a", 1).await;
    world.label::<ConfigMap>("child", "edited").await;
    world.until_runs("a", 2).await;
}

#[tokio::test]
async fn a_mapping_reaches_a_cluster_scoped_primary() {
    let world = World::new().await;
    let (name, source) = (
        world.namespace(),
        Source::<ConfigMap>::new().by_annotation("example.com/for"),
    );
    world.post(Globe::new(name, GlobeSpec::default())).await;
    let only_ours = Source::<Globe>::new().fields(&format!("metadata.name={name}"));
    world.start(
        world.controller_of().primaries(only_ours).watches(source),
        filtered(),
        no_handler,
    );
    world.until_runs(name, 1).await;
    world.post(annotated("settings", "", name)).await;
    world.until_runs(name, 2).await;
}

#[tokio::test]
async fn another_cluster_is_watched_read_and_written_through_its_own_client() {
    let remote = World::in_other_cluster().await;
    let world = World::new().await;
    let edge = leak(lapstrake::Cluster::new("edge", remote.client()));
    let source = Source::<ConfigMap>::new()
        .in_cluster(edge)
        .in_namespaces([remote.namespace()]);
    let primary = format!("{}/a", world.namespace());
    let controller = world
        .controller()
        .watches(source.by_annotation("example.com/for"));
    world.create("a").await;
    world.start(
        controller,
        filtered(),
        move |object: Arc<Foo>, cx: Context| {
            let mut copy = annotated("copy", &object.spec.value, &primary);
            copy.metadata.namespace = Some(remote.namespace().into());
            async move {
                cx.apply(copy).in_cluster(edge).await?;
                let related = cx.list::<ConfigMap>().in_cluster(edge).related().await?;
                show(
                    &object,
                    &cx,
                    related
                        .iter()
                        .map(|found| value_of(found))
                        .collect::<Vec<_>>()
                        .join(","),
                )
                .await
            }
        },
    );
    world.shows("a", "first").await;
    remote
        .post(annotated(
            "theirs",
            "one",
            &format!("{}/a", world.namespace()),
        ))
        .await;
    world.shows("a", "first,one").await;
    remote
        .patch::<ConfigMap>("theirs", json!({"data": {"value": "two"}}))
        .await;
    world.shows("a", "first,two").await;
    assert_eq!(
        (world.runs("a").len(), remote.writes()),
        (3, vec!["apply configmaps copy: 201".to_owned()])
    );
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
}
