//! CRDs whose status differs from the conventions.

use super::*;

#[tokio::test]
async fn a_required_field_that_nothing_has_set_is_named_in_an_event_and_deletion_ends() {
    let world = world_with(
        crd(json!({"required": ["phase"]})),
        json!({"error": "out of order"}),
    )
    .await;
    start(world);
    until_warning_event(world, "status.phase").await;
    assert_retries_write_nothing(world).await;
    delete_and_wait(world).await;
}

#[tokio::test]
async fn a_field_that_has_become_required_does_not_keep_ready_true() {
    let world = world_with(crd(json!({})), json!({"status": {"note": "kept"}})).await;
    start(world);
    until_ready_is(world, "True", "").await;
    tighten(
        world,
        crd(json!({"required": ["count"]})),
        json!({"note": "new"}),
    )
    .await;
    set_spec(world, json!({"error": "out of order"})).await;
    assert_eq!(
        until_ready_is(world, "False", "out of order").await["note"],
        "kept"
    );
}

#[tokio::test]
async fn a_message_is_cut_to_the_limit_in_the_schema() {
    let limited = in_condition(json!({"properties": {"message": {"maxLength": 1024}}}));
    let long = format!("the start {}", "é".repeat(20_000));
    let staged = json!({"conditions": [{"type": "Synced", "status": "False", "message": long}]});
    let world = world_with(crd(limited), json!({"error": long, "status": staged})).await;
    start(world);
    let status = until_ready_is(world, "False", "the start").await;
    assert_eq!(
        condition(&status, "Synced")["message"]
            .as_str()
            .unwrap()
            .len(),
        1024
    );
    assert_retries_write_nothing(world).await;
}

#[tokio::test]
async fn conditions_are_fitted_to_a_condition_type_of_the_crds_own() {
    let own_type = in_condition(json!({
        "required": ["type", "status", "lastUpdateTime"],
        "properties": {
            "observedGeneration": null, "lastTransitionTime": null,
            "lastUpdateTime": {"type": "string"}, "message": {"minLength": 1},
        },
    }));
    let mut keyed = json!({"properties": {"conditions": {
        "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"],
    }}});
    json_patch::merge(&mut keyed, &own_type);
    let world = world_with(crd(keyed), json!({})).await;
    start(world);
    until_ready_is(world, "True", "Reconciled").await;
    set_spec(world, json!({"error": "out of order"})).await;
    until_ready_is(world, "False", "out of order").await;
    assert_retries_write_nothing(world).await;
}

#[tokio::test]
async fn a_status_without_the_conventional_fields_gets_the_rest_and_an_event() {
    let bare = json!({"properties": {"conditions": null, "observedGeneration": null}});
    let world = world_with(crd(bare), json!({"status": {"note": "landed"}})).await;
    start(world);
    until_warning_event(world, "status.conditions").await;
    let has_status = |gadget: &Gadget| json!(gadget.status) == json!({"note": "landed"});
    world.wait_for("a", has_status).await.unwrap();
}

#[tokio::test]
async fn conditions_that_are_pruned_in_silence_are_named_in_an_event() {
    let world = world_with(
        crd(json!({"properties": null})),
        json!({"error": "out of order"}),
    )
    .await;
    start(world);
    until_warning_event(world, "status.conditions").await;
    assert_retries_write_nothing(world).await;
}

#[tokio::test]
async fn ready_turns_false_although_the_schema_lacks_the_reason_for_a_failure() {
    let reasons = in_condition(json!({
        "required": ["type", "status", "reason"],
        "properties": {"reason": {"enum": ["Reconciled"]}},
    }));
    let world = world_with(crd(reasons), json!({})).await;
    start(world);
    until_ready_is(world, "True", "").await;
    set_spec(world, json!({"error": "out of order"})).await;
    until_ready_is(world, "False", "out of order").await;
    assert_retries_write_nothing(world).await;
    set_spec(world, json!({"error": null})).await;
    until_ready_is(world, "True", "").await;
}

#[tokio::test]
async fn ready_is_removed_if_a_rule_forbids_it_to_be_false() {
    let rule = json!({"properties": {"status": {"maxLength": 8, "x-kubernetes-validations": [{"rule": "self == 'True'"}]}}});
    let mut schema = in_condition(rule);
    schema["properties"]["conditions"]["maxItems"] = 8.into();
    let world = world_with(crd(schema), json!({})).await;
    start(world);
    until_ready_is(world, "True", "").await;
    set_spec(world, json!({"error": "out of order"})).await;
    let is_removed = |gadget: &Gadget| condition(&json!(gadget.status), "Ready").is_null();
    world.wait_for("a", is_removed).await.unwrap();
    until_warning_event(world, "status.conditions").await;
}

#[tokio::test]
async fn a_condition_that_has_become_invalid_does_not_keep_ready_true() {
    let world = world_with(crd(json!({})), json!({"reason": "two words"})).await;
    start(world);
    until_ready_is(world, "True", "").await;
    let strict = in_condition(json!({"properties": {"reason": {"pattern": "^[A-Za-z]+$"}}}));
    let probe = json!({"conditions": [{"type": "Probe", "status": "True", "reason": "?"}]});
    tighten(world, crd(strict), probe).await;
    set_spec(world, json!({"reason": null, "error": "out of order"})).await;
    until_ready_is(world, "False", "out of order").await;
}

#[tokio::test]
async fn without_a_status_subresource_a_restored_ready_turns_false_once() {
    let mut crd = crd(json!({}));
    json_patch::merge(
        &mut crd["spec"]["versions"][0],
        &json!({"subresources": null}),
    );
    let world = world_with(crd, json!({"error": "out of order"})).await;
    let restored =
        json!({"status": {"conditions": [{"type": "Ready", "status": "True", "message": ""}]}});
    world.patch::<Gadget>("a", restored).await;
    start(world);
    until_ready_is(world, "False", "out of order").await;
    until_warning_event(world, "no status subresource").await;
    assert_retries_write_nothing(world).await;
    delete_and_wait(world).await;
}

/// Applies a Gadget as `v1alpha1`, and then gives its CRD a `v1` with a new field that has a default.
async fn world_with_upgraded_crd() -> &'static World {
    let version = |name: &str, fields: Value| {
        let mut version = crd(json!({}))["spec"]["versions"][0].take();
        version["name"] = name.into();
        version["schema"]["openAPIV3Schema"]["properties"]["spec"] =
            json!({"type": "object", "properties": fields});
        version
    };
    let mut old = version("v1alpha1", json!({"value": {"type": "string"}}));
    let new = version(
        "v1",
        json!({"value": {"type": "string"}, "tier": {"type": "string", "default": "gold"}}),
    );
    let world = World::new().await;
    let mut crd = crd(json!({}));
    crd["spec"]["versions"] = json!([old]);
    world.apply(&crd).await.unwrap();
    let gadget = json!({
        "apiVersion": format!("{}/v1alpha1", Gadget::group(&())), "kind": "Gadget",
        "metadata": {"name": "a", "finalizers": [FINALIZER]}, "spec": {"value": "first"},
    });
    world.apply(&gadget).await.unwrap();
    old["storage"] = false.into();
    crd["spec"]["versions"] = json!([old, new]);
    world.apply(&crd).await.unwrap();

    // The default appears once a write has stored the object as `v1`. That write must be an apply,
    // because a patch would make the server drop the object's managedFields.
    let store_again = || async {
        let mut edited = gadget.clone();
        edited["spec"]["value"] = fastrand::u64(..).to_string().into();
        world.apply(&edited).await.unwrap();
        let gadget = world.get::<Gadget>("a").await;
        gadget.spec.get("tier").map(drop).ok_or("no default yet")
    };
    eventually("the default", store_again).await.unwrap();
    world
}

#[tokio::test]
async fn the_status_lands_on_an_object_of_an_older_version_whose_managers_keep_their_fields() {
    let world = world_with_upgraded_crd().await;
    let before = world.get::<Gadget>("a").await.managed_fields()[0].clone();
    start(world);
    until_ready_is(world, "True", "").await;
    let after = world.get::<Gadget>("a").await;
    assert_ne!(before.api_version, Some(Gadget::api_version(&()).into()));
    let entry = after
        .managed_fields()
        .iter()
        .find(|entry| entry.manager == before.manager);
    assert_eq!(entry.unwrap().fields_v1, before.fields_v1);
}

#[tokio::test]
async fn the_status_lands_on_an_object_of_an_older_version_that_may_not_be_patched() {
    let world = world_with_upgraded_crd().await;
    let forbidden = world.traffic().fail(403, |request| {
        request.is_write() && request.resource == "gadgets"
    });
    start(world);
    until_ready_is(world, "True", "").await;
    assert_eq!(forbidden.hits(), 1);
}
