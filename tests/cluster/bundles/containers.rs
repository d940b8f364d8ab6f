//! A CRD or a Namespace is deleted only if nothing else goes with it.

use k8s_openapi::api::core::v1::Namespace;

use super::*;

#[tokio::test]
async fn a_crd_that_has_somebody_elses_objects_is_kept() {
    let (world, elsewhere) = (World::new().await, World::new().await);
    world.flow(bundle_flow());
    let group = world.group();
    let widget = |name| object(&format!("{group}/v1"), "Widget", name);
    let objects = [open_crd(&group, "Widget", &["v1"]), widget("ours")];
    world.install_bundle(&objects).await;
    elsewhere.apply(&widget("theirs")).await.unwrap();

    world.install_bundle(&[plain("ConfigMap", "other")]).await;
    world.says("a", "/theirs would be deleted with it").await;
    let listed = "ConfigMap,CustomResourceDefinition.apiextensions.k8s.io";
    assert_eq!(world.listed_kinds().await, listed);
    world.delete_primary().await;
    assert_eq!(world.sent("delete"), ["widgets ours", "configmaps other"]);
    world
        .until_event("Kept: kept CustomResourceDefinition")
        .await;

    // A new primary of the same name takes the CRD over.
    world.install_bundle(&objects).await;
}

#[tokio::test]
async fn a_namespace_is_deleted_only_if_it_holds_nothing_else() {
    let world = World::new().await;
    world.flow(cluster_wide_flow());
    let [empty, used, retaining] =
        ["empty", "used", "retaining"].map(|suffix| format!("{}-{suffix}", world.namespace()));
    let retained = annotated(plain("Secret", "kept"), "lapstrake.dev/retain", "true");
    let mut objects = vec![placed(retained, &retaining)];
    for namespace in [&empty, &used, &retaining] {
        objects.push(plain("Namespace", namespace));
        objects.push(placed(plain("ConfigMap", "ours"), namespace));
    }
    world.install_bundle(&objects).await;
    let listed = world.inventory().await.unwrap();
    assert_eq!(
        listed.annotations()["applyset.kubernetes.io/additional-namespaces"],
        format!("{empty},{retaining},{used}")
    );
    let theirs = with(
        object("test.example.com/v1", "Foo", "theirs"),
        json!({"spec": {}}),
    );
    world.apply(&placed(theirs, &used)).await.unwrap();
    let fixture = placed(plain("ServiceAccount", "default"), &empty);
    world.apply(&fixture).await.unwrap();

    world.install_bundle(&[plain("ConfigMap", "other")]).await;
    let message = world.says("a", "/theirs would be deleted with it").await;
    assert!(message.contains("/kept would be deleted"), "{message}");
    for namespace in [&empty, &used, &retaining] {
        let live: Namespace = world.get(namespace).await;
        let is_deleted = live.metadata.deletion_timestamp.is_some();
        assert_eq!(is_deleted, *namespace == empty, "{namespace}");
    }
}

#[tokio::test]
async fn a_namespace_whose_contents_cannot_be_listed_is_kept() {
    let world = World::new().await;
    world.flow(cluster_wide_flow());
    let namespace = format!("{}-closed", world.namespace());
    world
        .install_bundle(&[plain("Namespace", &namespace)])
        .await;
    let _refusal = world.traffic().fail(403, |it| it.is("list", "secrets"));
    world.delete_primary().await;
    world.until_event("its contents cannot be checked").await;
    assert!(world.sent("delete").is_empty());
}

#[tokio::test]
async fn the_primarys_own_namespace_is_kept() {
    let world = World::new().await;
    let mut flow = Flow::new();
    add_bundle(&mut flow).adopt();
    world.flow(flow);
    world
        .install_bundle(&[plain("Namespace", world.namespace())])
        .await;
    world.delete_primary().await;
    assert!(world.sent("delete").is_empty());
}
