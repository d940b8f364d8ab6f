//! What the status shows when a reconcile fails, and when a later one succeeds.

use super::*;

fn workflow() -> WorkflowLayer<Gadget> {
    let mut flow = WorkflowLayer::new();
    flow.step("idle", (), |_, (), _| async { Ok(()) });
    flow
}

/// Starts an operator whose `Ready` is the workflow's. A layer above the workflow fails or panics
/// if the spec says so.
fn start_workflow(world: &'static World) -> Running {
    let early = |req: Request<Gadget>, next: Next<Gadget>| async move {
        match req.object().spec["early"].as_str() {
            Some("panic") => panic!("out of its mind"),
            Some(error) => Err(error.into()),
            None => next.run(req).await,
        }
    };
    let stack = filtered()
        .layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)))
        .layer(StatusLayer::new())
        .layer(from_fn(early))
        .layer(workflow());
    world.start(world.controller_of(), stack, obey)
}

#[tokio::test]
async fn a_failure_that_the_workflow_shows_updates_observed_generation() {
    let world = world_with(crd(json!({})), json!({})).await;
    start_workflow(world);
    until_ready_is(world, "True", "").await;
    set_spec(world, json!({"error": "out of order"})).await;
    assert_eq!(
        until_ready_is(world, "False", "out of order").await["observedGeneration"],
        2
    );
}

#[tokio::test]
async fn a_failure_or_a_panic_before_the_workflow_ends_its_ready_also_after_a_restart() {
    let world = world_with(crd(json!({})), json!({"reason": "Fine"})).await;
    let running = start_workflow(world);
    until_ready_is(world, "True", "").await;
    running.stop().await;
    set_spec(world, json!({"early": "out of order"})).await;
    start_workflow(world);
    until_ready_is(world, "False", "out of order").await;
    set_spec(world, json!({"early": "panic"})).await;
    until_ready_is(world, "False", "out of its mind").await;
}

#[tokio::test]
async fn a_failure_leaves_another_controllers_ready_alone() {
    let world = world_with(crd(json!({})), json!({"reason": "Fine"})).await;
    let theirs =
        json!({"status": {"conditions": [{"type": "Ready", "status": "True", "reason": "Up"}]}});
    let api = Api::<Gadget>::default_namespaced(world.admin());
    api.patch_status("a", &PatchParams::default(), &Patch::Merge(theirs))
        .await
        .unwrap();
    start_with(world, StatusLayer::new());
    world
        .wait_for("a", |gadget: &Gadget| {
            json!(gadget.status)["observedGeneration"] == 1
        })
        .await
        .unwrap();
    set_spec(world, json!({"reason": "Failing", "error": "out of order"})).await;
    let has_failed =
        |gadget: &Gadget| condition(&json!(gadget.status), "Checked")["reason"] == "Failing";
    let status = json!(world.wait_for("a", has_failed).await.unwrap().status);
    assert_eq!(condition(&status, "Ready")["status"], "True");
    assert_eq!(status["observedGeneration"], 1);
}

#[tokio::test]
async fn a_timeout_above_the_layer_shows_in_ready_without_waiting_for_the_retry() {
    let world = world_with(crd(json!({})), json!({})).await;
    let stack = filtered()
        .layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)))
        .timeout(1500 * MS)
        .layer(StatusLayer::new().ready_condition());
    world.start(world.controller_of(), stack, obey);
    until_ready_is(world, "True", "").await;
    set_spec(world, json!({"hang": true})).await;
    until_ready_is(world, "False", "cut short").await;
    set_spec(world, json!({"hang": null})).await;
    until_ready_is(world, "True", "").await;
}

fn with_hook(types: &'static [&str]) -> StatusLayer<Gadget> {
    StatusLayer::new()
        .ready_condition()
        .on_error(move |_, _, cx| {
            for name in types {
                cx.set_condition(name, true, "Failing", "see Ready")?;
            }
            Ok(())
        })
}

fn condition_types(status: &Value) -> Vec<&str> {
    let conditions = status["conditions"].as_array().unwrap();
    let mut types = Vec::from_iter(
        conditions
            .iter()
            .filter_map(|condition| condition["type"].as_str()),
    );
    types.sort_unstable();
    types
}

#[tokio::test]
async fn a_success_removes_the_hooks_conditions_and_keeps_the_handlers_also_after_a_restart() {
    let world = world_with(crd(json!({})), json!({})).await;
    let start = || start_with(world, with_hook(&["Degraded", "Stalled"]));
    let mut running = start();
    for restarts in [false, true] {
        set_spec(world, json!({"reason": "Fine", "error": "out of order"})).await;
        let status = until_ready_is(world, "False", "out of order").await;
        assert_eq!(
            condition_types(&status),
            ["Checked", "Degraded", "Ready", "Stalled"]
        );
        // The annotation is a stored format: later releases read what this one has written.
        let gadget = world.get::<Gadget>("a").await;
        assert_eq!(
            gadget.annotations()["lapstrake.dev/error-conditions"],
            r#"{"operator":["Degraded","Stalled"]}"#
        );
        let mend = set_spec(world, json!({"reason": null, "error": null}));
        if restarts {
            running.stop().await;
            mend.await;
            running = start();
        } else {
            mend.await;
        }
        assert_eq!(
            condition_types(&until_ready_is(world, "True", "").await),
            ["Checked", "Ready"]
        );
        world
            .wait_for("a", |gadget: &Gadget| gadget.annotations().is_empty())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_stalled_that_an_older_operator_left_beside_a_true_ready_goes() {
    let left =
        json!({"conditions": [{"type": "Stalled", "status": "True", "observedGeneration": 1}]});
    let world = world_with(crd(json!({})), json!({"status": left})).await;
    let running = start(world);
    assert_eq!(
        condition_types(&until_ready_is(world, "True", "").await),
        ["Ready", "Stalled"]
    );
    running.stop().await;
    set_spec(world, json!({"status": null})).await;
    start_with(world, with_hook(&["Stalled"]));
    world
        .wait_for("a", |gadget: &Gadget| {
            condition_types(&json!(gadget.status)) == ["Ready"]
        })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_stalled_that_the_handler_set_stays_after_a_restart() {
    let set =
        json!({"conditions": [{"type": "Stalled", "status": "True", "observedGeneration": 1}]});
    let world = world_with(crd(json!({})), json!({"status": set})).await;
    let running = start_with(world, with_hook(&[]));
    until_ready_is(world, "True", "").await;
    running.stop().await;
    set_spec(world, json!({"status": null})).await;
    start_with(world, with_hook(&[]));
    let is_served = |gadget: &Gadget| json!(gadget.status)["observedGeneration"] == 2;
    let status = json!(world.wait_for("a", is_served).await.unwrap().status);
    assert_eq!(condition_types(&status), ["Ready", "Stalled"]);
}

#[tokio::test]
async fn a_second_whole_status_that_drops_fields_is_warned_of_once() {
    let world = World::new().await;
    let handler = |primary: Arc<Foo>, cx: Context| async move {
        cx.set_status(json!({"count": 1}))?;
        cx.set_status(primary.served())?;
        Result::<_>::Ok(Action::Done)
    };
    world.run(full_stack(), handler).await;
    for name in ["a", "b"] {
        world.create(name).await;
        assert_eq!(world.served(name).await.status().count, None);
    }
    let warnings = warned("merge_status");
    assert!(
        warnings.len() == 1 && warnings[0].contains("count"),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn another_controllers_stalled_stays() {
    let world = world_with(crd(json!({})), json!({})).await;
    let theirs = json!({"status": {"conditions": [{"type": "Stalled", "status": "True", "observedGeneration": 1}]}});
    let api = Api::<Gadget>::default_namespaced(world.admin());
    api.patch_status("a", &PatchParams::default(), &Patch::Merge(theirs))
        .await
        .unwrap();
    start_with(world, with_hook(&[]));
    until_ready_is(world, "True", "").await;
    set_spec(world, json!({"error": "out of order"})).await;
    until_ready_is(world, "False", "").await;
    set_spec(world, json!({"error": null})).await;
    assert_eq!(
        condition_types(&until_ready_is(world, "True", "").await),
        ["Ready", "Stalled"]
    );
}

#[tokio::test]
async fn a_failure_whose_status_met_an_outage_is_written_without_a_retry() {
    let world = world_with(crd(json!({})), json!({})).await;
    start_workflow(world);
    until_ready_is(world, "True", "").await;
    let _outage = world
        .traffic()
        .fail(500, |request| request.resource == "gadgets/status")
        .times(1);
    set_spec(world, json!({"error": "out of order"})).await;
    until_ready_is(world, "False", "out of order").await;
}
