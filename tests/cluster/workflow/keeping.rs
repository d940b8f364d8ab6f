//! Order without existence, and nodes that never delete.

use super::*;

#[tokio::test]
async fn a_node_after_an_optional_edge_waits_for_its_parent_and_outlives_it() {
    for is_inactive in [false, true] {
        let (world, mut flow) = (World::new().await, Flow::new());
        let budget = flow
            .apply("budget", (), copy("budget"))
            .ready_when(|_, budget| value_of(budget) != "first");
        let budget = if is_inactive {
            budget.active_if(is_on)
        } else {
            budget.only_if(is_on)
        }
        .node();
        flow.apply("db", budget.optional(), |_, budget| {
            config_map("db", budget.as_deref().map_or("alone", value_of))
        });
        assert!(flow.mermaid().contains("n0 -.-> n1"));
        world.flow(flow);
        world.create("a").await;
        world.says("a", "db: blocked by budget").await;
        world.edit("a", "second").await;
        let uid = world.holds("db", "second").await.uid();
        world.edit("a", "off").await;
        world.ready("a").await;
        assert_eq!(world.holds("db", "alone").await.uid(), uid);
        assert_eq!(
            world.find::<ConfigMap>("budget").await.is_some(),
            is_inactive
        );
    }
}

#[tokio::test]
async fn a_node_that_returns_none_deletes_its_object_and_later_nodes_go_on() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let budget = flow
        .apply("budget", (), |object, ()| {
            is_on(object).then(|| config_map("budget", ""))
        })
        .node();
    flow.apply("db", budget, |_, budget: Arc<Option<ConfigMap>>| {
        config_map("db", &budget.is_some().to_string())
    });
    world.flow(flow);
    world.create_ready("a").await;
    world.holds("db", "true").await;
    world.edit("a", "off").await;
    world.ready("a").await;
    world.holds("db", "false").await;
    assert_eq!(world.deletes(), ["budget"]);
}

fn with_claims(retain: bool) -> Flow {
    let mut flow = Flow::new();
    let gate = flow
        .step("gate", (), async |_, (), _| Ok(()))
        .only_if(is_on)
        .node();
    let claims = flow.apply("claims", gate, many);
    if retain {
        claims.retain();
    }
    let password = flow.create_once("password", gate, copy("password"));
    if retain {
        password.retain();
    }
    flow
}

#[tokio::test]
async fn a_retained_object_survives_everything_and_passes_to_a_new_primary_of_the_same_name() {
    let world = World::new().await;
    let all = ["item-0", "item-1", "password"];
    // The objects get their ownerReferences from a version of the operator that does not retain them.
    let running = world.flow(with_claims(false));
    world.create("a").await;
    world.set_count("a", 2).await;
    world.ready("a").await;
    running.stop().await;

    world.flow(with_claims(true));
    for patch in [
        json!({"value": "second"}),
        json!({"count": 1}),
        json!({"value": "off"}),
    ] {
        world.patch::<Foo>("a", json!({"spec": patch})).await;
        world.ready("a").await;
    }
    world.delete_for_good("a").await;
    assert_eq!(world.names::<ConfigMap>().await, all);
    for name in all {
        assert_eq!(
            world.get::<ConfigMap>(name).await.owner_references(),
            [],
            "{name}"
        );
    }

    world.create("a").await;
    world.set_count("a", 1).await;
    world.ready("a").await;
    world.holds("item-0", "first").await;
    assert_eq!(world.deletes(), [""; 0]);
}

#[tokio::test]
async fn a_retained_object_is_kept_after_its_node_is_dropped_and_pruned_once_it_is_not_retained() {
    let world = World::new().await;
    let running = world.flow(with_claims(true));
    world.create("a").await;
    world.set_count("a", 2).await;
    world.ready("a").await;
    running.stop().await;

    let mut without = Flow::new();
    without
        .apply("other", (), copy("other"))
        .in_namespaces([world.namespace()]);
    let running = world.flow(without);
    world.edit("a", "second").await;
    world.ready("a").await;
    assert_eq!(world.deletes(), [""; 0]);
    running.stop().await;

    world.flow(with_claims(false));
    for value in ["third", "off"] {
        world.edit("a", value).await;
        world.ready("a").await;
    }
    assert_eq!(world.deletes().len(), 3);
}

#[tokio::test]
async fn a_retained_external_resource_outlives_its_primary_and_an_event_gives_its_id() {
    let (world, shop, mut flow) = (World::new().await, Shop::new(true), Flow::new());
    flow.external("thing", (), shop, |_, ()| Ok("data".into()))
        .retain()
        .only_if(is_on);
    world.flow(flow);
    world.create_ready("a").await;
    world.edit("a", "off").await;
    world.ready("a").await;
    world.delete_for_good("a").await;
    assert_eq!(shop.contents(), ["1=data"]);
    world.until_event("kept external resource \"1\"").await;
}

#[tokio::test]
async fn a_node_that_retains_is_not_granted_delete() {
    let world = World::new().await;
    let pipeline = world.build(
        world.controller_of::<Foo>(),
        filtered().layer(with_claims(true)),
        no_handler,
    );
    let granted = granted(&pipeline.unwrap().into_operator());
    let on_config_maps: Vec<_> = granted
        .iter()
        .filter(|line| line.contains("configmaps"))
        .collect();
    assert!(
        !on_config_maps.is_empty() && on_config_maps.iter().all(|line| !line.contains("delete")),
        "{granted:?}"
    );
}
