//! The order in which a bundle writes and deletes, and kinds that come and go.

use super::*;

fn webhook(name: &str) -> Value {
    let api_version = "admissionregistration.k8s.io/v1";
    object(api_version, "ValidatingWebhookConfiguration", name)
}

fn resources(requests: Vec<String>) -> Vec<String> {
    let resource = |line: &String| line.split(' ').next().unwrap().to_owned();
    let mut resources = Vec::from_iter(requests.iter().map(resource));
    resources.dedup();
    resources
}

#[tokio::test]
async fn definitions_come_first_and_webhooks_last_and_deletion_runs_backwards() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let group = world.group();
    let service = with(
        plain("Service", "web"),
        json!({"spec": {"clusterIP": "None"}}),
    );
    let objects = [
        webhook(world.namespace()),
        object(&format!("{group}/v1"), "Widget", "first"),
        service,
        plain("Secret", "password"),
        open_crd(&group, "Widget", &["v1"]),
    ];
    world.install_bundle(&objects).await;
    let mut order = [
        "customresourcedefinitions",
        "secrets",
        "services",
        "widgets",
        "validatingwebhookconfigurations",
    ];
    assert_eq!(resources(world.sent("apply")), order);

    world.delete_primary().await;
    order.reverse();
    assert_eq!(resources(world.sent("delete")), order);
    assert!(
        world
            .find::<Crd>(&format!("widgets.{group}"))
            .await
            .is_none()
    );
}

#[tokio::test]
async fn a_wave_waits_for_the_one_before_and_nothing_is_pruned_meanwhile() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let later = annotated(plain("ConfigMap", "later"), "lapstrake.dev/wave", "1");
    world.install_bundle(&[plain("ConfigMap", "old")]).await;

    let claim = with(
        plain("PersistentVolumeClaim", "unbound"),
        json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}),
    );
    world
        .render(&[later, claim, workload("Deployment", "web")])
        .await;
    let message = world.says("a", "/web: its controller has not seen").await;
    assert!(!message.contains("unbound"), "{message}");
    assert_eq!(world.maps().await, ["old"]);

    world.mark_ready::<Deployment>("web").await.unwrap();
    world.ready("a").await;
    assert_eq!(world.maps().await, ["later"]);
}

#[tokio::test]
async fn an_object_with_a_finalizer_holds_back_the_deletion_of_earlier_ones() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let later = annotated(plain("ConfigMap", "later"), "lapstrake.dev/wave", "1");
    world
        .install_bundle(&[plain("Secret", "first"), later])
        .await;
    world
        .set_finalizers::<ConfigMap>("later", &["example.com/hold"])
        .await;

    world.install_bundle(&[plain("ConfigMap", "new")]).await;
    world.says("a", "held by example.com/hold").await;
    assert_eq!(world.names::<Secret>().await, ["first"]);
    assert_eq!(world.listed_kinds().await, "ConfigMap,Secret");
    world.set_finalizers::<ConfigMap>("later", &[]).await;
    world.wait_gone::<Secret>("first").await.unwrap();
}

#[tokio::test]
async fn a_kind_that_is_not_served_is_awaited_or_with_if_installed_left_out() {
    for is_optional in [false, true] {
        let world = World::new().await;
        let mut flow = Flow::new();
        let kind = Kind::new(format!("{}/v1", world.group()), "Widget", "widgets");
        let bundle = add_bundle(&mut flow).of_kind(&kind);
        if is_optional {
            bundle.recheck(|_| 100 * MS);
        }
        world.flow(flow);
        let group = world.group();
        let widget = object(&format!("{group}/v1"), "Widget", "first");
        world.render(&[widget, plain("ConfigMap", "other")]).await;
        let expected = match is_optional {
            true => "True Reconciled",
            false => "does not serve Widget",
        };
        world.says("a", expected).await;
        assert_eq!(world.maps().await, ["other"]);

        world
            .apply(&open_crd(&group, "Widget", &["v1"]))
            .await
            .unwrap();
        until("the Widget", || {
            world.sent("apply").contains(&"widgets first".into())
        })
        .await;
        world.ready("a").await;

        world.delete::<Crd>(&format!("widgets.{group}")).await;
        world
            .wait_gone::<Crd>(&format!("widgets.{group}"))
            .await
            .unwrap();
        world.delete_primary().await;
    }
}

#[tokio::test]
async fn an_object_survives_a_change_of_its_version_and_a_wrong_version() {
    let world = World::new().await;
    let group = world.group();
    world
        .apply(&open_crd(&group, "Widget", &["v1", "v2"]))
        .await
        .unwrap();
    world.flow(bundle_flow());
    let widget = |version| [object(&format!("{group}/{version}"), "Widget", "first")];
    world.install_bundle(&widget("v1")).await;
    world.install_bundle(&widget("v2")).await;
    world.render(&widget("v3")).await;
    world
        .says("a", &format!("({group}/v2), not Widget ({group}/v3)"))
        .await;
    assert!(world.sent("delete").is_empty());

    world.stop_all();
    world.render(&[plain("ConfigMap", "other")]).await;
    world.flow(bundle_flow());
    world.ready("a").await;
    assert_eq!(world.sent("delete"), ["widgets first"]);
}

#[tokio::test]
async fn a_deleted_crd_comes_back_with_its_objects() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let group = world.group();
    let widget = object(&format!("{group}/v1"), "Widget", "first");
    world
        .install_bundle(&[open_crd(&group, "Widget", &["v1"]), widget])
        .await;

    world.delete::<Crd>(&format!("widgets.{group}")).await;
    let creations = || world.requests(|it| it.is("apply", "widgets") && it.code == Some(201));
    until("a second Widget", || creations().len() == 2).await;
    world.delete_primary().await;
    assert_eq!(world.sent("delete")[0], "widgets first");
}

#[tokio::test]
async fn a_misspelled_kind_prunes_nothing_even_with_if_installed() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow).if_installed();
    world.flow(flow);
    world.install_bundle(&[plain("ConfigMap", "kept")]).await;
    for (kind, expected) in [
        ("configmap", "has ConfigMap (v1), not configmap (v1)"),
        ("ConfigMaps", "does not serve ConfigMaps"),
    ] {
        world.render(&[plain(kind, "kept")]).await;
        world.says("a", expected).await;
        assert_eq!(world.maps().await, ["kept"]);
    }
}

#[tokio::test]
async fn a_kind_that_discovery_misses_for_a_moment_is_not_pruned() {
    let world = World::new().await;
    let group = world.group();
    let crd = typed(open_crd(&group, "Widget", &["v1"]));
    world.install_crd(&crd).await.unwrap();
    let objects = [object(&format!("{group}/v1"), "Widget", "data")];
    let renders = leak(AtomicUsize::new(0));
    let start = || {
        let mut flow = Flow::new();
        let render = |primary: &Foo, ()| {
            renders.fetch_add(1, SeqCst);
            primary.spec.value.clone()
        };
        flow.bundle("all", (), render)
            .sample(yaml(&objects))
            .if_installed();
        world.flow(flow)
    };
    let running = start();
    world.install_bundle(&objects).await;
    running.stop().await;

    // An API server that has just started does not list the groups of CRDs yet.
    renders.store(0, SeqCst);
    let has_missed = leak(AtomicBool::new(false));
    let _miss = world.traffic().fail(404, |request| {
        let is_discovery = request.resource.is_empty();
        is_discovery && renders.load(SeqCst) > 0 && !has_missed.swap(true, SeqCst)
    });
    start();
    until("the bundle to look again", || renders.load(SeqCst) > 1).await;
    assert!(has_missed.load(SeqCst));
    assert_eq!(world.sent("delete"), [""; 0]);
    assert_eq!(world.listed_kinds().await, format!("Widget.{group}"));
}
