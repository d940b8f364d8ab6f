//! Namespaces that change while the controller runs.

use k8s_openapi::api::core::v1::Namespace;
use lapstrake::Namespaces;

use crate::support::*;

#[tokio::test]
async fn a_namespace_that_is_added_is_served_and_one_that_is_removed_is_left() {
    let (home, other) = (World::new().await, World::new().await);
    let namespaces = Namespaces::from([home.namespace()]);
    // The source is added by a pass, and must follow the namespaces like any other.
    let stack = filtered().layer(FinalizerLayer::new(FINALIZER));
    home.start(
        home.controller_of().namespaces(namespaces.clone()),
        stack,
        |object, cx: Context| async move {
            cx.add_source("children", Source::<ConfigMap>::new())?;
            mirror(object, cx).await
        },
    );
    other.create("a").await;
    assert_eq!(home.settled_runs("a").await, 0);

    namespaces
        .set([home.namespace(), other.namespace()])
        .unwrap();
    other.served("a").await;
    other.delete::<ConfigMap>("a").await;
    other.get::<ConfigMap>("a").await;

    namespaces.set([home.namespace()]).unwrap();
    assert!(
        until_logged("keeps its finalizer")
            .await
            .contains(other.namespace())
    );
    let before = home.settled_runs("a").await;
    other.delete::<ConfigMap>("a").await;
    other.create("b").await;
    assert_eq!(
        (home.settled_runs("a").await, home.runs("b").len()),
        (before, 0)
    );
    assert_says(
        &namespaces.set(["a/../b"]).unwrap_err(),
        ErrorKind::Config,
        &["a/../b"],
    );
}

#[tokio::test]
async fn coverage_widens_to_all_namespaces_and_narrows_again_during_a_pass() {
    let (home, other, pause) = (World::new().await, World::new().await, Pause::new());
    let namespaces = Namespaces::from([home.namespace()]);
    let ours = Source::new().labels(&format!("touched={}", home.namespace()));
    let create = async |world: &World, name| {
        world.create(name).await;
        world.label::<Foo>(name, home.namespace()).await;
    };
    let controller = home
        .controller()
        .primaries(ours)
        .namespaces(namespaces.clone());
    let running = home.start(
        controller,
        filtered(),
        move |object: Arc<Foo>, cx| async move {
            if object.name_any() == "slow" {
                pause.here().await;
            }
            mirror(object, cx).await
        },
    );
    create(home, "slow").await;
    pause.reached().await;
    namespaces.set(Namespaces::all()).unwrap();
    create(other, "a").await;
    other.served("a").await;
    namespaces.set([home.namespace()]).unwrap();
    until("the watches to narrow", || {
        running
            .operator
            .health()
            .sources
            .iter()
            .all(|source| source.source.contains("in namespace"))
    })
    .await;

    create(other, "b").await;
    home.edit("slow", "second").await;
    pause.release();
    home.served("slow").await;
    assert!(home.runs("b").is_empty() && !home.probe.overlapped.load(SeqCst));
}

#[tokio::test]
async fn namespaces_follow_a_label_selector() {
    let (home, other) = (World::new().await, World::new().await);
    home.label::<Namespace>(home.namespace(), home.namespace())
        .await;
    let selector = format!("touched={}", home.namespace()).parse().unwrap();
    let running = home.start(
        home.controller().namespaces(Namespaces::labelled(selector)),
        filtered(),
        mirror,
    );
    other.create("a").await;
    assert_eq!(home.settled_runs("a").await, 0);
    home.label::<Namespace>(other.namespace(), home.namespace())
        .await;
    other.served("a").await;
    home.label::<Namespace>(other.namespace(), "no").await;
    until("its watches to stop", || {
        running.operator.health().sources.len() == 3
    })
    .await;
    other.edit("a", "second").await;
    assert_eq!(home.settled_runs("a").await, 1);
}

#[tokio::test]
async fn one_namespaces_relist_leaves_the_others_cached() {
    let (home, other) = (World::new().await, World::new().await);
    let line = format!(
        "--namespace {0},,{1} --namespace {0}",
        home.namespace(),
        other.namespace()
    );
    home.create("a").await;
    other.create("b").await;
    launch(home.build(home.controller(), filtered(), mirror), &line);
    other.served("b").await;
    home.traffic()
        .expire_watches(|watch| watch.namespace == home.namespace() && watch.resource == "foos")
        .await
        .unwrap();
    until("the relist", || {
        home.requests(|request| request.is("list", "foos") && request.code.is_some())
            .len()
            == 3
    })
    .await;
    let cached = home.mark_primaries().await.list::<Foo>().await.unwrap();
    assert_eq!((cached.len(), home.runs("b").len()), (3, 1));
}
