//! A bundle overwrites and deletes only what is provably its own.

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::DeleteParams;

use super::*;

#[tokio::test]
async fn a_strangers_object_is_taken_only_with_adopt() {
    let world = World::new().await;
    world.post(config_map("taken", "theirs")).await;
    world.flow(bundle_flow());
    world.render(&[json!(config_map("taken", "ours"))]).await;
    world.says("a", "has no controller").await;
    assert_eq!(value_of(&world.get("taken").await), "theirs");

    world.stop_all();
    let mut flow = Flow::new();
    add_bundle(&mut flow).adopt();
    world.flow(flow);
    world.ready("a").await;
    assert_eq!(value_of(&world.get("taken").await), "ours");
}

#[tokio::test]
async fn a_copy_with_all_the_marks_is_kept_and_reported() {
    let world = World::new().await;
    world.flow(cluster_wide_flow());
    world.install_bundle(&[plain("Secret", "original")]).await;
    let mut copy = backup_of(&world.get::<Secret>("original").await);
    copy.metadata.name = Some("copy".into());
    world.post(copy).await;
    world.says("a", "but is a copy").await;
    world.delete_primary().await;
    assert_eq!(world.names::<Secret>().await, ["copy"]);
}

#[tokio::test]
async fn a_restored_bundle_is_taken_back() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let objects = [plain("Secret", "restored")];
    world.install_bundle(&objects).await;
    let secret = backup_of(&world.get::<Secret>("restored").await);
    let inventory = backup_of(&world.inventory().await.unwrap());
    world.delete_primary().await;

    let uid = world.post(secret).await.uid();
    world.post(inventory).await;
    world.install_bundle(&objects).await;
    assert_eq!(world.get::<Secret>("restored").await.uid(), uid);
    world.delete_primary().await;
    assert!(world.names::<Secret>().await.is_empty());
    assert!(world.inventory().await.is_none());
}

#[tokio::test]
async fn an_object_moves_between_a_bundle_and_another_node_and_cannot_be_in_both() {
    let world = World::new().await;
    let mut flow = bundle_flow();
    flow.apply("single", (), |primary: &Foo, ()| {
        let is_wanted = primary.spec.value.contains("single");
        is_wanted.then(|| config_map("moving", ""))
    });
    world.flow(flow);
    let (moving, single) = (plain("ConfigMap", "moving"), plain("Secret", "single"));
    let mut uids = Vec::new();
    for (object, node) in [(&moving, "all"), (&single, "single"), (&moving, "all")] {
        world.install_bundle(std::slice::from_ref(object)).await;
        let live: ConfigMap = world.get("moving").await;
        assert_eq!(live.annotations()["lapstrake.dev/node"], node);
        uids.push(live.uid());
    }
    uids.dedup();
    assert_eq!(uids.len(), 1);

    world.render(&[moving, single]).await;
    world.says("a", "wants it too").await;
}

#[tokio::test]
async fn a_dropped_nodes_object_is_kept_while_a_bundle_may_still_want_it() {
    let world = World::new().await;
    let mut earlier = Flow::new();
    earlier.apply("dropped", (), |_, ()| config_map("moving", ""));
    world.flow(earlier);
    world.render_text("not: [valid").await;
    world.ready("a").await;
    world.stop_all();

    let mut flow = bundle_flow();
    flow.apply("other", (), |_, ()| config_map("other", ""));
    world.flow(flow);
    world.says("a", "document 1").await;
    world.install_bundle(&[plain("ConfigMap", "moving")]).await;
    assert!(world.sent("delete").is_empty());
}

#[tokio::test]
async fn an_object_outside_the_nodes_namespaces_is_refused_before_any_write() {
    let world = World::new().await;
    world.flow(bundle_flow());
    let far = placed(plain("Service", "far"), "default");
    world.render(&[plain("ConfigMap", "near"), far]).await;
    let message = world.says("a", "does not reach that namespace").await;
    assert!(message.contains("document 2"), "{message}");
    assert!(world.names::<ConfigMap>().await.is_empty());
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_policy_that_the_primary_is_deleted_with_is_respected() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    World::on(&plane).await;
    let controllers = ["garbage-collector-controller"];
    plane.start_controller_manager(&controllers, &[]).unwrap();
    for is_orphaning in [false, true] {
        let world = World::bare(&plane).await;
        let running = world.flow(bundle_flow());
        let role = object(
            "rbac.authorization.k8s.io/v1",
            "ClusterRole",
            world.namespace(),
        );
        world.install_bundle(&[role, plain("Secret", "near")]).await;
        running.stop().await;

        // The garbage collector does all that it can before the operator comes back.
        let params = match is_orphaning {
            true => DeleteParams::orphan(),
            false => DeleteParams::foreground(),
        };
        let primaries = Api::<Foo>::default_namespaced(world.admin());
        primaries.delete("a", &params).await.unwrap();
        let inventory = world.inventory().await.unwrap().name_any();
        if is_orphaning {
            let is_released = |primary: &Foo| primary.finalizers() == [FINALIZER];
            world.wait_for("a", is_released).await.unwrap();
        } else {
            let is_deleted = |map: &ConfigMap| map.metadata.deletion_timestamp.is_some();
            world.wait_for(&*inventory, is_deleted).await.unwrap();
        }
        world.flow(bundle_flow());
        world.wait_gone::<Foo>("a").await.unwrap();

        let role = world.find::<ClusterRole>(world.namespace()).await;
        assert_eq!(role.is_some(), is_orphaning);
        assert_eq!(world.find::<Secret>("near").await.is_some(), is_orphaning);
        let finalizers = world.inventory().await.map(|it| it.finalizers().len());
        assert_eq!(finalizers, is_orphaning.then_some(0));
    }
}

#[tokio::test]
async fn a_bundle_in_another_cluster_is_repaired_replaced_pruned_and_deleted_there() {
    let (home, away) = (World::new().await, World::in_other_cluster().await);
    let mut flow = Flow::new();
    add_bundle(&mut flow)
        .in_cluster(&lapstrake::Cluster::new("edge", away.client()))
        .in_namespaces([away.namespace()])
        .replace_if_immutable();
    home.flow(flow);
    let far = |object| placed(object, away.namespace());
    let sealed = |value| {
        far(with(
            json!(config_map("sealed", value)),
            json!({"immutable": true}),
        ))
    };
    // The kind of the Widget exists only in the other cluster.
    let group = home.group();
    let widget = far(object(&format!("{group}/v1"), "Widget", "widget"));
    let crd = open_crd(&group, "Widget", &["v1"]);
    home.install_bundle(&[sealed("first"), crd, widget]).await;
    assert_eq!(home.maps().await, [""; 0]);
    assert!(home.inventory().await.is_some() && away.inventory().await.is_none());

    away.delete::<ConfigMap>("sealed").await;
    assert_eq!(value_of(&away.get("sealed").await), "first");
    home.install_bundle(&[sealed("second")]).await;
    assert_eq!(value_of(&away.get("sealed").await), "second");
    let crd_name = format!("widgets.{group}");
    away.wait_gone::<Crd>(crd_name.as_str()).await.unwrap();

    home.delete_primary().await;
    assert_eq!(away.maps().await, [""; 0]);
    assert_eq!(home.sent("delete"), [""; 0]);
}
