//! What a workflow must not delete or create, and the Events that say what it has deleted.

use k8s_openapi::api::{core::v1::ServiceAccount, rbac::v1::ClusterRole};

use super::*;

#[tokio::test]
async fn a_copy_of_a_child_is_kept_and_reported_however_faithful_it_is() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.apply("settings", (), named_by_value).delete_in_order();
    serve(&[world], flow);
    create_and_wait(world, "a").await;
    let original: ConfigMap = world.get("first").await;
    for name in ["copy", "copy-in-format-1", "copy-with-managed-fields"] {
        let mut copy = backup_of(&original);
        copy.metadata.name = Some(name.into());
        copy.metadata.owner_references = original.metadata.owner_references.clone();
        if name == "copy-in-format-1" {
            copy.annotations_mut().remove("lapstrake.dev/origin");
        }
        world.post(copy).await;
    }
    let entries = json!({"metadata": {"managedFields": original.metadata.managed_fields}});
    world
        .patch::<ConfigMap>("copy-with-managed-fields", entries)
        .await;
    world.settle().await;
    world.edit("a", "second").await;
    let said = world.says("a", "True Reconciled").await;

    let copies = ["copy", "copy-in-format-1", "copy-with-managed-fields"];
    assert_eq!(
        world.names::<ConfigMap>().await,
        [&copies[..], &["second"]].concat()
    );
    assert_eq!(said.matches("is a copy").count(), 3, "{said}");
    world.until_event("Kept: kept ConfigMap").await;
    delete_and_wait(world, "a").await;
    assert_eq!(world.names::<ConfigMap>().await, copies);
}

#[tokio::test]
async fn each_deletion_leaves_an_event_with_its_reason() {
    let (world, shop) = (World::new().await, Shop::new(true));
    let mut flow = shop.flow();
    let fixed = |name: &'static str| move |_: &Foo, _: Arc<ConfigMap>| config_map(name, "");
    let is_first = |object: &Foo| object.spec.value == "first";
    let budget = flow
        .apply("budget", (), |_, ()| config_map("budget", ""))
        .only_if(is_first)
        .node();
    flow.apply("db", budget, fixed("db"));
    let init = flow
        .apply("init", (), |_, ()| config_map("init", ""))
        .active_if(is_first)
        .node();
    flow.apply("web", init, fixed("web"));
    flow.apply("items", (), move |object, ()| {
        let count = if is_first(object) { 15 } else { 0 };
        (0..count)
            .map(|index| config_map(&format!("item-{index}"), ""))
            .collect::<Vec<_>>()
    });
    serve(&[world], flow);
    create_and_wait(world, "a").await;
    world.edit("a", "second").await;
    world.ready("a").await;
    delete_and_wait(world, "a").await;

    let deleted =
        |name: &str| format!("Deleted: deleted ConfigMap {}/{name} of", world.namespace());
    for (thing, reason) in [
        (deleted("budget"), "the node's `only_if` is false"),
        (
            deleted("db"),
            "after node \"budget\", whose `only_if` is false",
        ),
        (deleted("web"), "after node \"init\", which is inactive"),
        (deleted("item-0"), "the node no longer asks for it"),
        (
            "deleted external resource \"1\"".into(),
            "the primary is being deleted",
        ),
    ] {
        let event = world.until_event(&thing).await;
        assert!(event.contains(reason), "{event}");
    }
    assert_eq!(world.event_lines().await.len(), 19);
}

#[tokio::test]
async fn an_object_that_says_it_is_of_another_kind_than_its_node_s_is_refused() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let document = |_: &Foo, ()| typed::<DynamicObject>(json!(config_map("mixed-up", "")));
    flow.apply("account", (), document)
        .of_kind(&Kind::of::<ServiceAccount>());
    serve(&[world], flow);
    world.create("a").await;
    let said = world.says("a", "").await;
    assert!(
        said.contains("is a ConfigMap (v1), but is written as a ServiceAccount"),
        "{said}"
    );
    assert!(world.find::<ServiceAccount>("mixed-up").await.is_none());
}

#[tokio::test]
async fn a_create_once_job_that_its_ttl_will_repeat_is_pointed_out() {
    let (world, mut flow) = (World::new().await, Flow::new());
    flow.create_once("init", (), |_, ()| batch_job("init", Some(3)));
    serve(&[world], flow);
    create_and_wait(world, "a").await;
    assert_eq!(warned("use `run_once`").len(), 1);
    world.until_event("WillRepeat").await;
}

#[tokio::test]
async fn events_are_published_for_primaries_whose_names_no_event_can_have() {
    let world = World::new().await;
    let label = format!("events={}", world.namespace());
    let source = Source::<ClusterRole>::new().labels(&label);
    let controller = world.controller_of::<ClusterRole>().primaries(source);
    world.start(controller, filtered(), async |_, cx: Context| {
        cx.event(EventType::Normal, "Seen", "hello");
        Result::<_>::Ok(Action::Done)
    });
    let long = format!("{:a<253}", world.namespace());
    for name in [format!("System:{}:viewer", world.namespace()), long] {
        let mut role = ClusterRole {
            metadata: named(&name),
            ..Default::default()
        };
        role.labels_mut()
            .insert("events".into(), world.namespace().into());
        let uid = world.post(role).await.uid().unwrap();
        let events =
            kube::Api::<k8s_openapi::api::events::v1::Event>::namespaced(world.admin(), "default");
        let about_it = kube::api::ListParams::default().fields(&format!("regarding.uid={uid}"));
        let find = || async {
            events
                .list(&about_it)
                .await
                .unwrap()
                .items
                .pop()
                .ok_or("none")
        };
        let event = eventually("an Event", find).await.unwrap();
        assert_eq!(event.regarding.unwrap().name, Some(name));
    }
}
