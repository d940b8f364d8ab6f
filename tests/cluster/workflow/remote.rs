//! Dependents that an owner reference cannot reach.

use k8s_openapi::api::rbac::v1::ClusterRole;
use lapstrake::Cluster;

use super::*;

pub(super) fn placed<A>(world: &'static World) -> impl Fn(&Foo, A) -> ConfigMap {
    |object, _| {
        typed(
            json!({"metadata": {"name": "far", "namespace": world.namespace()}, "data": {"value": object.spec.value}}),
        )
    }
}

#[tokio::test]
async fn a_dependent_elsewhere_is_owned_by_annotation_repaired_and_deleted_with_its_primary() {
    for place in ["annotation", "namespace", "cluster"] {
        let (home, mut flow) = (World::new().await, Flow::new());
        let away = match place {
            "annotation" => home,
            "namespace" => World::new().await,
            _ => World::in_other_cluster().await,
        };
        let node = flow.apply("far", (), placed(away));
        let (key, _) = match place {
            "annotation" => (
                "example.com/for",
                node.owned_by_annotation("example.com/for"),
            ),
            "namespace" => (
                "lapstrake.dev/owner",
                node.in_namespaces([away.namespace()]),
            ),
            _ => (
                "lapstrake.dev/owner",
                node.in_cluster(&Cluster::new("edge", away.client()))
                    .in_namespaces([away.namespace()]),
            ),
        };
        home.flow(flow).until_ready().await;
        home.create_ready("a").await;
        let far = away.holds("far", "first").await;
        assert_eq!(
            (far.owner_references().len(), &far.annotations()[key]),
            (0, &format!("{}/a", home.namespace()))
        );
        away.patch::<ConfigMap>("far", json!({"data": {"value": "damaged"}}))
            .await;
        away.holds("far", "first").await;
        assert_eq!(home.settled_runs("a").await, 2);
        home.edit("a", "second").await;
        away.holds("far", "second").await;

        away.patch::<ConfigMap>("far", json!({"metadata": {"annotations": null}}))
            .await;
        away.wait_for("far", |repaired: &ConfigMap| {
            repaired.annotations() == far.annotations()
        })
        .await
        .unwrap();
        // Lost again, and this time there is no pass to repair it before the deletion.
        home.settle().await;
        let held = away
            .traffic()
            .hold_events(|watch| watch.resource == "configmaps");
        away.patch::<ConfigMap>("far", json!({"metadata": {"annotations": null}}))
            .await;
        home.delete_for_good("a").await;
        held.release();
        assert!(away.find::<ConfigMap>("far").await.is_none(), "{place}");
    }
}

#[tokio::test]
async fn two_primaries_do_not_share_or_delete_each_other_s_cluster_scoped_dependent() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("role", (), |_, ()| ClusterRole {
        metadata: named(world.namespace()),
        ..Default::default()
    });
    world.flow(flow);
    world.create_ready("a").await;
    world.create("b").await;
    world
        .says(
            "b",
            &format!(
                "it is controlled by Foo.test.example.com {}/a",
                world.namespace()
            ),
        )
        .await;
    world.delete_for_good("b").await;
    assert_eq!(world.deletes(), [""; 0]);
    world.delete_for_good("a").await;
    assert!(world.find::<ClusterRole>(world.namespace()).await.is_none());
}
