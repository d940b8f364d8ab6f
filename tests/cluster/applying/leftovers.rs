//! What becomes of a field that an apply stops stating, or leaves for another controller to fill.

use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration, rbac::v1::ClusterRole,
};

use super::*;

fn keys(object: &Value) -> Vec<&str> {
    let data = object["data"].as_object().into_iter().flatten();
    data.map(|(key, _)| key.as_str()).collect()
}

#[tokio::test]
async fn a_key_that_leaves_string_data_leaves_the_secret_and_other_writers_keys_stay() {
    let world = World::new().await;
    with_child(world, Kind::of::<Secret>(), async |child| {
        child
            .apply(&json!({"stringData": {"kept": "1", "revoked": "2"}}))
            .await;
        child
            .apply_as("other", &json!({"stringData": {"theirs": "3"}}))
            .await;
        let live = child.apply(&json!({"stringData": {"kept": "1"}})).await;
        assert_eq!(keys(&live), ["kept", "theirs"]);
        assert_eq!(keys(&child.apply(&json!({})).await), ["theirs"]);
    })
    .await;
}

#[tokio::test]
async fn a_key_is_removed_from_a_secret_whose_managed_fields_name_string_data() {
    for caches_in_full in [true, false] {
        let world = World::new().await;
        let controller = if caches_in_full {
            world.controller_of().owns::<Secret>()
        } else {
            world
                .controller_of()
                .owns::<kube::core::PartialObjectMeta<Secret>>()
        };
        with_controller(world, Kind::of::<Secret>(), controller, async |child| {
            let created = child.apply(&json!({})).await;
            let earlier = json!({
                "metadata": {"ownerReferences": created["metadata"]["ownerReferences"]},
                "stringData": {"kept": "1", "revoked": "2", "shared": "3"},
            });
            child.apply_as("operator", &earlier).await;
            let theirs = json!({"stringData": {"shared": "3", "theirs": "4"}});
            child.apply_as("other", &theirs).await;

            let live = child.apply(&json!({"stringData": {"kept": "1"}})).await;
            assert_eq!(keys(&live), ["kept", "shared", "theirs"]);
        })
        .await;
    }
}

#[tokio::test]
async fn replicas_that_are_no_longer_stated_stay_until_somebody_scales() {
    let world = World::new().await;
    let gizmo = json!({"spec": {"region": "north"}});
    for (kind, unscaled) in [
        (Kind::of::<Deployment>(), deployment("", json!({}))),
        (install_gizmos(world).await, gizmo),
    ] {
        with_child(world, kind, async move |child| {
            let scaled = |count| with(unscaled.clone(), "/spec", json!({"replicas": count}));
            child.apply(&scaled(5)).await;
            let live = child.apply(&unscaled).await;
            assert_eq!(live["spec"]["replicas"], 5);
            assert_eq!(live["metadata"]["generation"], 1);

            child.edit("/spec", json!({"replicas": 7})).await;
            assert_eq!(child.apply(&unscaled).await["spec"]["replicas"], 7);
            assert_eq!(child.apply(&scaled(0)).await["spec"]["replicas"], 0);
            // An autoscaler would never raise a count of zero.
            assert_eq!(child.apply(&unscaled).await["spec"]["replicas"], 1);
        })
        .await;
    }
}

#[tokio::test]
async fn replicas_are_an_ordinary_field_in_a_kind_that_cannot_be_scaled() {
    let world = World::new().await;
    let crd = open_crd("applying.example.com", "Fixture", &["v1"]);
    world.apply(&crd).await.unwrap();
    let kind = Kind::new("applying.example.com/v1", "Fixture", "fixtures");
    with_child(world, kind, async |child| {
        child
            .apply(&json!({"spec": {"size": 1, "replicas": 5}}))
            .await;
        let live = child.apply(&json!({"spec": {"size": 1}})).await;
        assert_eq!(live["spec"], json!({"size": 1}));
    })
    .await;
}

#[tokio::test]
async fn the_rules_of_an_aggregated_cluster_role_stay_and_those_of_a_plain_one_do_not() {
    let world = World::new().await;
    with_child(world, Kind::of::<ClusterRole>(), async move |child| {
        let selectors = json!({"clusterRoleSelectors": [{"matchLabels": {"gather": "true"}}]});
        let desired = json!({"aggregationRule": selectors, "rules": []});
        child.apply(&desired).await;
        let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]);
        child.apply_as("aggregator", &json!({"rules": rules})).await;
        assert_eq!(child.apply(&desired).await["rules"], rules);
        assert_eq!(world.writes().len(), 1);

        let plain = child.apply(&json!({"rules": []})).await;
        assert_eq!(plain["rules"], Value::Null);
    })
    .await;
}

#[tokio::test]
async fn an_empty_ca_bundle_does_not_erase_an_injected_one() {
    let world = World::new().await;
    let kind = Kind::of::<ValidatingWebhookConfiguration>();
    with_child(world, kind, async |child| {
        // The webhook has no rules, so the API server never calls it.
        let desired = json!({"webhooks": [{
            "name": "idle.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"service": {"namespace": "none", "name": "none"}, "caBundle": ""},
        }]});
        child.apply(&desired).await;
        child
            .edit("/webhooks/0/clientConfig", json!({"caBundle": "Y2E="}))
            .await;
        let live = child.apply(&desired).await;
        assert_eq!(live["webhooks"][0]["clientConfig"]["caBundle"], "Y2E=");
    })
    .await;
}

#[tokio::test]
async fn a_service_account_that_is_no_longer_stated_does_not_return_through_its_alias() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        child
            .apply(&deployment(POD, json!({"serviceAccountName": "admin"})))
            .await;
        let live = child.apply(&deployment("", json!({}))).await;
        assert_eq!(
            live.pointer(POD).unwrap()["serviceAccountName"],
            Value::Null
        );
    })
    .await;
}

#[tokio::test]
async fn a_key_can_be_dropped_after_a_restore_or_a_reset_of_the_managed_fields() {
    for is_restored in [true, false] {
        let world = World::new().await;
        with_child(world, Kind::of::<ConfigMap>(), async move |child| {
            let both = json!({"data": {"kept": "1", "dropped": "2"}});
            child.apply(&both).await;
            child.edit("/data", json!({"theirs": "3"})).await;
            if is_restored {
                child.restore().await.unwrap();
            } else {
                child
                    .edit("/metadata", json!({"managedFields": [{}]}))
                    .await;
            }
            child.apply(&both).await;
            let live = child.apply(&json!({"data": {"kept": "1"}})).await;
            assert_eq!(keys(&live), ["kept", "theirs"]);
            assert_eq!(keys(&child.apply(&json!({})).await), ["theirs"]);
        })
        .await;
    }
}

#[tokio::test]
async fn a_key_that_another_writer_also_wants_is_not_dropped() {
    let world = World::new().await;
    with_child(world, Kind::of::<ConfigMap>(), async |child| {
        child.apply(&json!({"data": {"ours": "1"}})).await;
        child.restore().await.unwrap();
        // An applier that shares our ownerReference is still no copy of our work.
        let applied = json!({
            "metadata": {"ownerReferences": child.live().await["metadata"]["ownerReferences"]},
            "data": {"applied": "2"},
        });
        child.apply_as("other", &applied).await;
        let patch = Patch::Merge(json!({"data": {"patched": "3"}}));
        let params = PatchParams::apply("patcher");
        child.api.patch(&child.name, &params, &patch).await.unwrap();

        child
            .apply(&json!({"data": {"ours": "1", "applied": "2", "patched": "3"}}))
            .await;
        assert_eq!(keys(&child.apply(&json!({})).await), ["applied", "patched"]);
    })
    .await;
}

#[tokio::test]
async fn a_finalizer_that_a_restore_has_put_back_is_not_dropped() {
    let world = World::new().await;
    with_child(world, Kind::of::<ConfigMap>(), async |child| {
        let held = json!({"metadata": {"finalizers": ["example.com/held"]}});
        child.apply(&held).await;
        child.restore().await.unwrap();
        child.apply(&held).await;
        let live = child.apply(&json!({})).await;
        assert_eq!(live["metadata"]["finalizers"], json!(["example.com/held"]));
    })
    .await;
}
