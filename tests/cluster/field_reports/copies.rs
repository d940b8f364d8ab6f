//! Objects that were copied, restored or stripped of their metadata.

use k8s_openapi::{api::rbac::v1::ClusterRole, apimachinery::pkg::apis::meta::v1::OwnerReference};

use super::{shop::Shop, *};

/// Returns a workflow that generates a Secret with `password`, unless the Secret exists.
fn generating(password: &'static str) -> Flow {
    let mut flow = Flow::new();
    flow.create_once("login", (), move |_, ()| secret("login", password))
        .delete_in_order();
    flow
}

/// Returns a workflow that keeps the primary's value in the ConfigMap `settings`.
fn mirroring() -> Flow {
    let mut flow = Flow::new();
    flow.apply("settings", (), |primary, ()| {
        config_map("settings", &primary.spec.value)
    });
    flow
}

fn owner_uids(object: &impl ResourceExt) -> Vec<String> {
    let owners = object.owner_references().iter();
    owners.map(|owner| owner.uid.clone()).collect()
}

/// Edits the primary, starts `flow`, and waits until a reconcile has dealt with the edit.
async fn restart_after_an_edit(world: &'static World, flow: Flow) {
    world.edit("a", "second").await;
    run(world, flow);
    until_says::<Foo>(world, &[]).await;
}

#[tokio::test]
async fn stripped_finalizers_come_back_so_that_the_external_resource_is_still_deleted() {
    let world = World::new().await;
    let shop = leak(Shop::default());
    run(world, shop.flow());
    world.create("a").await;
    until_ready(world).await;
    let state = world.names::<ConfigMap>().await.remove(0);

    world.set_finalizers::<ConfigMap>(&state, &[]).await;
    world.set_finalizers::<Foo>("a", &[]).await;
    let protected = world.wait_for(&state, |state: &ConfigMap| !state.finalizers().is_empty());
    protected.await.unwrap();
    let protected = world.wait_for("a", |primary: &Foo| !primary.finalizers().is_empty());
    protected.await.unwrap();

    delete_primary::<Foo>(world).await;
    assert_eq!(shop.ids(), [""; 0]);
}

#[tokio::test]
async fn a_restore_in_place_neither_doubles_nor_deletes_the_external_resource() {
    let world = World::new().await;
    let shop = leak(Shop::default());
    run_once(world, shop.flow()).await;
    let before = shop.ids();
    let state = world.names::<ConfigMap>().await.remove(0);
    restore::<ConfigMap>(world, &state).await;
    restore::<Foo>(world, "a").await;

    run(world, shop.flow());
    until_says::<Foo>(world, &[]).await;
    assert_eq!(shop.ids(), before);
}

#[tokio::test]
async fn a_restored_secret_is_deleted_with_its_restored_primary() {
    let world = World::new().await;
    run_once(world, generating("old")).await;
    restore::<Secret>(world, "login").await;
    restore::<Foo>(world, "a").await;

    run(world, generating("new"));
    until_says::<Foo>(world, &[]).await;
    delete_primary::<Foo>(world).await;
    assert_eq!(world.names::<Secret>().await, [""; 0]);
}

#[tokio::test]
async fn a_generated_secret_that_loses_its_owner_reference_is_owned_again() {
    let world = World::new().await;
    run_once(world, generating("old")).await;
    let before = world.get::<Secret>("login").await;
    let strip = json!({"metadata": {"ownerReferences": null}});
    world.patch::<Secret>("login", strip).await;

    restart_after_an_edit(world, generating("new")).await;
    until_ready(world).await;
    let after = world.get::<Secret>("login").await;
    assert_eq!(owner_uids(&after), owner_uids(&before));
    assert_eq!(after.data, before.data);
}

#[tokio::test]
async fn a_restored_reference_to_the_old_uid_is_corrected_and_other_owners_stay() {
    let world = World::new().await;
    run_once(world, generating("old")).await;
    let other = world.post(config_map("other", "")).await;
    let lost = lose::<Secret>(world, "login").await;
    let mut restored = backed_up(lost.clone());
    let owners = restored.owner_references_mut();
    owners.extend_from_slice(lost.owner_references());
    owners.push(OwnerReference {
        api_version: "v1".into(),
        kind: "ConfigMap".into(),
        name: other.name_any(),
        uid: other.uid().unwrap(),
        ..Default::default()
    });
    world.post(restored).await;
    let primary = restore::<Foo>(world, "a").await;

    run(world, generating("new"));
    until_ready(world).await;
    let after = world.get::<Secret>("login").await;
    let mut owners = owner_uids(&after);
    let mut expected = [primary.uid().unwrap(), other.uid().unwrap()];
    owners.sort();
    expected.sort();
    assert_eq!(owners, expected);
    assert_eq!(after.data, lost.data);
}

#[tokio::test]
async fn an_object_that_inherits_the_labels_and_annotations_of_a_dependent_is_left_alone() {
    let world = World::new().await;
    run_once(world, mirroring()).await;
    let mut derived = backed_up(world.get::<ConfigMap>("settings").await);
    derived.metadata.name = Some("derived".into());
    let derived = world.post(derived).await;

    restart_after_an_edit(world, mirroring()).await;
    assert_eq!(value_of(&world.get("settings").await), "second");
    assert_eq!(world.find("derived").await, Some(derived));
}

#[tokio::test]
async fn a_renamed_copy_of_a_dependent_is_not_pruned_although_it_has_the_owner_reference() {
    let world = World::new().await;
    run_once(world, mirroring()).await;
    let original = world.get::<ConfigMap>("settings").await;
    let mut spare = backed_up(original.clone());
    spare.metadata.name = Some("spare".into());
    spare.metadata.owner_references = original.metadata.owner_references;
    let spare = world.post(spare).await;

    restart_after_an_edit(world, mirroring()).await;
    assert_eq!(world.find("spare").await, Some(spare));
    until_told::<Foo>(world, "spare").await;
}

#[tokio::test]
async fn a_replica_in_another_namespace_is_not_pruned_and_outlives_the_primary() {
    let elsewhere = World::new().await;
    let world = World::new().await;
    let flow = || {
        let mut flow = Flow::new();
        let desired = |primary: &Foo, ()| {
            let mut shared = config_map("shared", &primary.spec.value);
            shared.metadata.namespace = primary.namespace();
            shared
        };
        flow.apply("settings", (), desired)
            .in_namespaces([world.namespace(), elsewhere.namespace()]);
        flow
    };
    run_once(world, flow()).await;
    let original = world.get::<ConfigMap>("shared").await;
    let replica = elsewhere.post(backed_up(original)).await;

    restart_after_an_edit(world, flow()).await;
    assert_eq!(elsewhere.find("shared").await, Some(replica.clone()));
    until_told::<Foo>(world, elsewhere.namespace()).await;
    delete_primary::<Foo>(world).await;
    assert_eq!(world.find::<ConfigMap>("shared").await, None);
    assert_eq!(elsewhere.find("shared").await, Some(replica));
}

#[tokio::test]
async fn a_cloned_namespace_neither_takes_nor_deletes_the_cluster_role_of_the_original() {
    let world = World::new().await;
    let clone = World::new().await;
    let name = world.namespace();
    let flow = || {
        let mut flow = Flow::new();
        flow.apply("role", (), move |primary, ()| {
            let mut role = ClusterRole {
                metadata: named(name),
                ..Default::default()
            };
            let served = primary.namespace().unwrap_or_default();
            role.labels_mut().insert("serves".into(), served);
            role
        });
        flow
    };
    run_once(world, flow()).await;
    let role = world.find::<ClusterRole>(name).await.unwrap();
    for state in world.names::<ConfigMap>().await {
        let state = world.get::<ConfigMap>(&state).await;
        clone.post(backed_up(state)).await;
    }
    clone.post(backed_up(world.get::<Foo>("a").await)).await;

    run(clone, flow());
    until_says::<Foo>(clone, &["False ", name]).await;
    delete_primary::<Foo>(clone).await;
    assert_eq!(world.find(name).await, Some(role));
}

#[tokio::test]
async fn marks_that_a_dependent_inherits_from_its_primary_do_not_disown_it() {
    let world = World::new().await;
    let mut primary = Foo::new("a", FooSpec::default());
    primary.metadata = typed(json!({
        "name": "a",
        "labels": {lapstrake::MANAGED_BY: "platform"},
        "annotations": {
            "lapstrake.dev/node": "application",
            "lapstrake.dev/owner": "platform/tenant",
            "lapstrake.dev/owner-kind": "Tenant.example.com",
            "lapstrake.dev/owner-uid": "0b6f3c1e-52a7-4d08-9c35-7e1d2a4f8b90",
        },
    }));
    world.post(primary).await;
    let mut flow = Flow::new();
    let inheriting = |primary: &Foo, ()| {
        let mut child = config_map("settings", &primary.spec.value);
        child.labels_mut().clone_from(primary.labels());
        child.annotations_mut().clone_from(primary.annotations());
        child
    };
    flow.apply("settings", (), inheriting)
        .only_if(|primary| primary.spec.value != "off");
    run(world, flow);
    until_ready(world).await;

    world.edit("a", "second").await;
    until_ready(world).await;
    assert_eq!(value_of(&world.get("settings").await), "second");
    world.edit("a", "off").await;
    until_ready(world).await;
    assert_eq!(world.find::<ConfigMap>("settings").await, None);
}
