//! What the live object holds is removed if it would make the result of an apply invalid.

use super::*;

fn recreating() -> Value {
    deployment("/spec", json!({"strategy": {"type": "Recreate"}}))
}

#[tokio::test]
async fn a_defaulted_rolling_update_gives_way_to_recreate_in_one_change_of_the_spec() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        let before = child.apply(&deployment("", json!({}))).await;
        let after = child.apply(&recreating()).await;
        assert_eq!(after["spec"]["strategy"], json!({"type": "Recreate"}));
        assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
        assert_eq!(after["metadata"]["generation"], 2);
    })
    .await;
    assert_eq!(logged("spec.strategy.rollingUpdate\"").len(), 1);
}

#[tokio::test]
async fn a_repair_triggers_no_reconcile() {
    let world = World::new().await;
    let handler = async |primary: Arc<Foo>, cx: Context| {
        let strategy = json!({"strategy": {"type": primary.spec.value}});
        let mut desired = deployment("", json!({}));
        if primary.spec.value == "Recreate" {
            desired = with(desired, "/spec", strategy);
        }
        cx.apply_owned(typed::<Deployment>(desired)).await?;
        show(&primary, &cx, &primary.spec.value).await
    };
    world.start(world.controller().owns::<Deployment>(), filtered(), handler);
    world.create("a").await;
    world.shows("a", "first").await;
    world.edit("a", "Recreate").await;
    world.shows("a", "Recreate").await;
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn a_dry_run_reports_a_repair_and_keeps_the_replicas_without_storing_anything() {
    let world = World::new().await;
    let scaled = deployment("/spec", json!({"replicas": 5}));
    with_child(world, Kind::of::<Deployment>(), async move |child| {
        child.apply(&scaled).await;
    })
    .await;
    let before = world.get::<Deployment>(world.namespace()).await;

    for (desired, expected) in [
        (
            with(recreating(), "/spec", json!({"replicas": 5})),
            "+ spec.strategy.type",
        ),
        (
            deployment("/spec", json!({"paused": true})),
            "+ spec.paused",
        ),
        (recreating(), "+ spec.strategy.type"),
    ] {
        let desired = leak(with(
            desired,
            "/metadata",
            json!({"name": world.namespace()}),
        ));
        let handler = async move |_: Arc<Foo>, cx: Context| {
            cx.apply_owned(typed::<Deployment>(desired.clone())).await?;
            Result::<_>::Ok(Action::Done)
        };
        let pipeline = world.build(world.controller().owns::<Deployment>(), filtered(), handler);
        let report = pipeline.unwrap().into_operator().dry_run().await.unwrap();
        let report = report.to_string();
        assert!(report.contains(expected), "{report}");
        assert!(!report.contains("spec.replicas"), "{report}");
    }
    assert_eq!(world.get::<Deployment>(world.namespace()).await, before);
}

#[tokio::test]
async fn a_port_that_was_renumbered_by_hand_is_put_back_and_an_added_one_stays() {
    let world = World::new().await;
    with_child(world, Kind::of::<Service>(), async |child| {
        let desired = json!({"spec": {"ports": [{"name": "http", "port": 80}]}});
        child.apply(&desired).await;
        let ports = json!([{"name": "debug", "port": 9}, {"name": "http", "port": 83}]);
        child.edit("/spec", json!({"ports": ports})).await;

        let live = child.apply(&desired).await;
        let ports = live["spec"]["ports"].as_array().unwrap();
        let mut numbers = Vec::from_iter(ports.iter().map(|port| port["port"].as_u64()));
        numbers.sort();
        assert_eq!(numbers, [Some(9), Some(80)]);
    })
    .await;
}

#[tokio::test]
async fn an_unnamed_port_that_was_replaced_by_two_others_is_put_back() {
    let world = World::new().await;
    with_child(world, Kind::of::<Service>(), async |child| {
        let desired = json!({"spec": {"ports": [{"port": 80}]}});
        let before = child.apply(&desired).await;
        let ports = json!([{"name": "a", "port": 81}, {"name": "b", "port": 82}]);
        child.edit("/spec", json!({"ports": ports})).await;
        assert_eq!(child.apply(&desired).await["spec"], before["spec"]);
    })
    .await;
}

#[tokio::test]
async fn another_managers_member_of_a_union_goes_and_its_other_fields_stay() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        let ours = json!({"name": "files", "configMap": {"name": "files", "defaultMode": 420}});
        let desired = deployment(POD, json!({"volumes": [ours]}));
        child.apply(&desired).await;
        let cache = json!({"name": "cache", "emptyDir": {}});
        let volumes = json!([{"name": "files", "emptyDir": {}}, cache]);
        child
            .edit(POD, json!({"volumes": volumes, "hostname": "theirs"}))
            .await;

        let live = child.apply(&desired).await;
        let pod = live.pointer(POD).unwrap();
        assert_eq!(pod["volumes"], json!([ours, cache]));
        assert_eq!(pod["hostname"], "theirs");
    })
    .await;
}

#[tokio::test]
async fn a_probe_changes_its_handler_although_somebody_owns_a_part_of_the_old_one() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        let probing = |probe: Value| deployment(CONTAINER, json!({"livenessProbe": probe}));
        child
            .apply(&probing(json!({"httpGet": {"port": 80}})))
            .await;
        let probe = format!("{CONTAINER}/livenessProbe");
        let headers = json!({"httpHeaders": [{"name": "Accept", "value": "text/plain"}]});
        child.edit(&format!("{probe}/httpGet"), headers).await;
        child.edit(&probe, json!({"timeoutSeconds": 7})).await;

        let live = child
            .apply(&probing(json!({"exec": {"command": ["true"]}})))
            .await;
        let probe = live.pointer(&probe).unwrap();
        assert_eq!(probe["httpGet"], Value::Null);
        assert_eq!(probe["timeoutSeconds"], 7);
    })
    .await;
}

#[tokio::test]
async fn of_another_managers_limits_only_the_one_in_the_way_goes() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        let requesting =
            |cpu| deployment(CONTAINER, json!({"resources": {"requests": {"cpu": cpu}}}));
        child.apply(&requesting("1")).await;
        let resources = format!("{CONTAINER}/resources");
        child
            .edit(&resources, json!({"limits": {"cpu": "2", "memory": "1Gi"}}))
            .await;

        let live = child.apply(&requesting("3")).await;
        assert_eq!(
            live.pointer(&resources).unwrap()["limits"],
            json!({"memory": "1Gi"})
        );
    })
    .await;
}

#[tokio::test]
async fn a_custom_resources_union_is_repaired_but_no_room_is_made_in_a_full_list() {
    let world = World::new().await;
    with_child(world, install_gizmos(world).await, async |child| {
        child.apply(&json!({"spec": {"tags": ["a"]}})).await;
        let theirs = json!({"disk": {"size": 1}, "settings": {"k": "v"}, "tags": ["a", "x", "y"]});
        child.edit("/spec", theirs).await;

        let live = child
            .apply(&json!({"spec": {"tags": ["a"], "bucket": {"name": "b"}}}))
            .await;
        assert_eq!(live["spec"]["disk"], Value::Null);
        assert_eq!(live["spec"]["settings"], json!({"k": "v"}));

        let refused = child
            .try_apply(&json!({"spec": {"tags": ["a", "b"]}}))
            .await;
        assert_says(&refused.unwrap_err(), ErrorKind::Api, &["`spec.tags`"]);
        assert_eq!(child.live().await, live);
    })
    .await;
}

#[tokio::test]
async fn an_unforced_apply_removes_a_default_but_not_another_managers_field() {
    let world = World::new().await;
    with_child(world, Kind::of::<Deployment>(), async |child| {
        let unforced =
            async |fields: Value| child.cx.apply_owned(child.object(&fields)).no_force().await;
        child.apply(&deployment("", json!({}))).await;
        unforced(recreating()).await.unwrap();

        child
            .edit(
                CONTAINER,
                json!({"livenessProbe": {"tcpSocket": {"port": 80}}}),
            )
            .await;
        let before = child.live().await;
        let probe = json!({"livenessProbe": {"exec": {"command": ["true"]}}});
        let error = unforced(with(recreating(), CONTAINER, probe))
            .await
            .unwrap_err();
        assert_says(&error, ErrorKind::Api, &["livenessProbe"]);
        assert_eq!(child.live().await, before);
    })
    .await;
}

#[tokio::test]
async fn an_object_that_was_applied_in_an_older_api_version_takes_the_fields_of_a_newer_one() {
    let world = World::new().await;
    let group = format!("{}.example.com", world.namespace());
    let mut crd = open_crd(&group, "Relic", &["v1alpha1", "v1"]);
    for (index, names) in [["a", "b", "c"].as_slice(), &["a", "b", "c", "new"]]
        .iter()
        .enumerate()
    {
        let fields: Value = names
            .iter()
            .map(|name| (*name, json!({"type": "string"})))
            .collect();
        let spec = json!({"type": "object", "properties": fields});
        let schema = json!({"type": "object", "properties": {"spec": spec}});
        crd["spec"]["versions"][index]["schema"]["openAPIV3Schema"] = schema;
    }
    world.apply(&crd).await.unwrap();
    let kind = |version| Kind::new(format!("{group}/{version}"), "Relic", "relics");

    with_child(world, kind("v1alpha1"), async |child| {
        child.apply(&json!({"spec": {"a": "1", "b": "1"}})).await;
        child.apply_as("other", &json!({"spec": {"c": "1"}})).await;
    })
    .await;
    with_child(world, kind("v1"), async |child| {
        let live = child.apply(&json!({"spec": {"a": "2", "new": "2"}})).await;
        assert_eq!(live["spec"], json!({"a": "2", "c": "1", "new": "2"}));
    })
    .await;
}
