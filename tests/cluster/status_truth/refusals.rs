//! Statuses that the handler stages, and that must not or cannot be stored.

use super::*;

/// Lets a first reconcile succeed, and checks that `spec` then gives a failure that names `field`.
async fn check_refused(schema: Value, spec: Value, field: &str) -> (&'static World, Value) {
    let world = world_with(crd(schema), json!({"status": {"note": "old", "count": 1}})).await;
    start(world);
    until_ready_is(world, "True", "").await;
    set_spec(world, spec).await;
    let status = until_ready_is(world, "False", field).await;
    assert_eq!(status["observedGeneration"], 2);
    (world, status)
}

#[tokio::test]
async fn a_refused_field_fails_the_reconcile_and_the_other_fields_land() {
    let schema = json!({"properties": {"count": {"maximum": 5}}});
    let spec = json!({"status": {"note": "new", "count": 6}});
    let (world, status) = check_refused(schema, spec, "status.count").await;
    assert_eq!(
        (&status["note"], &status["count"]),
        (&json!("new"), &json!(1))
    );
    assert_retries_write_nothing(world).await;
    set_spec(world, json!({"status": {"count": 5}})).await;
    assert_eq!(until_ready_is(world, "True", "").await["count"], 5);
}

#[tokio::test]
async fn a_field_that_the_schema_lacks_fails_the_reconcile() {
    check_refused(
        json!({}),
        json!({"status": {"colour": "red"}}),
        "status.colour",
    )
    .await;
}

#[tokio::test]
async fn a_rule_that_names_no_field_leaves_the_stored_fields() {
    let rule =
        json!({"x-kubernetes-validations": [{"rule": "self.count < 5", "message": "too many"}]});
    let (world, status) = check_refused(rule, json!({"status": {"count": 6}}), "too many").await;
    assert_eq!(status["count"], 1);
    assert_retries_write_nothing(world).await;
}

#[tokio::test]
async fn an_invalid_reason_fails_the_reconcile() {
    let strict = in_condition(json!({"properties": {"reason": {"pattern": "^[A-Za-z]+$"}}}));
    check_refused(strict, json!({"reason": "two words"}), "two words").await;
}

#[tokio::test]
async fn a_status_that_is_too_large_fails_the_reconcile() {
    // The spec and the status each fit into etcd, but not both.
    let spec = json!({"status": {"note": "x".repeat(900_000)}});
    let (world, status) = check_refused(json!({}), spec, "too large").await;
    assert_eq!(status["note"], "old");
    delete_and_wait(world).await;
}

#[tokio::test]
async fn a_staged_status_that_would_not_decode_is_not_sent() {
    let (world, _) =
        check_refused(json!({}), json!({"status": {"count": -1}}), "status.count").await;
    delete_and_wait(world).await;
}

#[tokio::test]
async fn an_applied_status_that_would_not_decode_is_not_sent() {
    let spec = json!({"status": null, "apply": {"size": {}}});
    let (world, _) = check_refused(json!({}), spec, "unit").await;
    delete_and_wait(world).await;
}

#[tokio::test]
async fn a_status_that_decodes_thanks_to_a_default_is_sent() {
    let schema = json!({"properties": {"size": {"properties": {"unit": {"default": "GiB"}}}}});
    let world = world_with(crd(schema), json!({"status": {"size": {}}})).await;
    start(world);
    assert_eq!(
        until_ready_is(world, "True", "").await["size"]["unit"],
        "GiB"
    );
}

#[tokio::test]
async fn a_forbidden_status_is_named_in_an_event_and_does_not_hold_up_a_slow_cleanup() {
    let world = world_with(crd(json!({})), json!({})).await;
    let _forbidden = world
        .traffic()
        .fail(403, |request| request.resource == "gadgets/status");
    let calls = leak(AtomicUsize::new(0));
    let cleanup = move |_, _| async move {
        let is_done = calls.fetch_add(1, SeqCst) >= 3;
        Result::<_>::Ok(if is_done {
            Action::Done
        } else {
            Action::Requeue(MS)
        })
    };
    let stack = filtered()
        .layer(RetryLayer::new().max_retries(0))
        .layer(StatusLayer::new().ready_condition())
        .layer(FinalizerLayer::new(FINALIZER).cleanup(cleanup));
    world.start(world.controller_of(), stack, obey);
    world.until_runs("a", 1).await;
    delete_and_wait(world).await;
    until_warning_event(world, "cannot apply the status").await;
}
