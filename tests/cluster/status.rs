//! The status layer.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use lapstrake::layers::retry::Backoff;

use crate::support::*;

fn condition(object: &Foo, name: &str) -> Option<Condition> {
    object
        .status()
        .conditions?
        .into_iter()
        .find(|condition| condition.type_ == name)
}

fn status_writes(world: &World) -> usize {
    world
        .requests(|request| request.resource == "foos/status")
        .len()
}

fn quick_retries(max: u32) -> RetryLayer {
    RetryLayer::new()
        .policy(Backoff::new(MS, MS))
        .max_retries(max)
}

#[tokio::test]
async fn the_parts_of_a_pass_go_in_one_write_and_an_unchanged_status_in_none() {
    let world = World::new().await;
    let certify = |req: Request<Foo>, next: Next<Foo>| async move {
        req.context()
            .set_condition("Certified", None, "Pending", "")?;
        next.run(req).await
    };
    let stack = || {
        filtered()
            .layer(StatusLayer::new().ready_condition())
            .layer(FinalizerLayer::new(FINALIZER))
            .layer(from_fn(certify))
    };
    let handler = |object: Arc<Foo>, cx: Context| async move {
        let count = (object.spec.value == "first").then_some(1);
        cx.set_status(FooStatus {
            value: Some(object.spec.value.clone()),
            count,
            ..object.status()
        })?;
        Result::<_>::Ok(Action::Done)
    };
    let running = world.run(stack(), handler).await;
    world.create("a").await;
    let object = world.served("a").await;
    let (ready, certified) = (
        condition(&object, "Ready").unwrap(),
        condition(&object, "Certified").unwrap(),
    );
    assert_eq!(
        (
            &*ready.status,
            ready.observed_generation,
            &*certified.status
        ),
        ("True", Some(1), "Unknown")
    );
    assert_eq!(
        (world.settled_runs("a").await, status_writes(world)),
        (1, 1)
    );

    running.stop().await;
    world.run(stack(), handler).await;
    assert_eq!(
        (world.settled_runs("a").await, status_writes(world)),
        (2, 1)
    );
    world.edit("a", "second").await;
    assert_eq!(world.served("a").await.status().count, None);

    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
    world.settle().await;
    assert_eq!(
        (
            status_writes(world),
            world.failed_requests(),
            logged("WARN")
        ),
        (2, vec![], vec![])
    );
}

#[tokio::test]
async fn a_condition_keeps_its_time_until_its_status_changes_and_others_conditions_stay() {
    // Foo's list is atomic, as schemars makes it; a Service's is keyed by type.
    async fn check<K: Object>(world: &'static World, object: Value) {
        const LONG_AGO: &str = "2020-01-01T00:00:00Z";
        let api = Api::<kube::api::DynamicObject>::default_namespaced_with(
            world.admin(),
            &kube::core::ApiResource::erase::<K>(&()),
        );
        let old = |name| json!({"type": name, "status": "True", "reason": "Old", "message": "", "lastTransitionTime": LONG_AGO});
        let set = |conditions: Value| {
            let api = api.clone();
            async move {
                api.patch_status(
                    "a",
                    &PatchParams::default(),
                    &Patch::Merge(json!({"status": {"conditions": conditions}})),
                )
                .await
                .unwrap()
            }
        };
        world.apply(&object).await.unwrap();
        set(json!([old("Theirs"), old("Steady"), old("Flips")])).await;

        let held = world
            .traffic()
            .hold_requests(|request| request.resource.ends_with("/status"))
            .times(1);
        world.start(
            world.controller_of::<K>(),
            filtered().layer(StatusLayer::new()),
            |object: Arc<K>, cx: Context| async move {
                cx.set_condition("Steady", true, "New", "")?;
                cx.set_condition("Flips", false, "New", "")?;
                match object.labels().is_empty() {
                    true => cx.set_condition("Brief", true, "New", "")?,
                    false => cx.remove_condition("Brief")?,
                }
                Result::<_>::Ok(Action::Done)
            },
        );
        // One more of theirs arrives while our write is on its way.
        held.reached().await.unwrap();
        set(json!([
            old("Theirs"),
            old("Steady"),
            old("Flips"),
            old("Late")
        ]))
        .await;
        held.release();
        let summary = |object: &K| {
            let all = json!(object)["status"]["conditions"]
                .as_array()
                .unwrap()
                .clone();
            let mut all: Vec<String> = all
                .iter()
                .map(|c| {
                    format!(
                        "{} {} {}",
                        c["type"],
                        c["reason"],
                        c["lastTransitionTime"] == LONG_AGO
                    )
                    .replace('"', "")
                })
                .collect();
            all.sort();
            all
        };
        let expected = [
            "Brief New false",
            "Flips New false",
            "Late Old true",
            "Steady New true",
            "Theirs Old true",
        ];
        world
            .wait_for("a", |object: &K| summary(object) == expected)
            .await
            .unwrap();
        world.label::<K>("a", "yes").await;
        world
            .wait_for("a", |object: &K| summary(object) == expected[1..])
            .await
            .unwrap();
    }
    check::<Foo>(World::new().await, json!(Foo::new("a", FooSpec::default()))).await;
    check::<Service>(
        World::new().await,
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": {"clusterIP": "None"}}),
    )
    .await;
}

#[tokio::test]
async fn a_deployment_as_primary_gets_our_condition_once_beside_its_own() {
    let world = World::new().await;
    world.apply(&workload("Deployment", "a")).await.unwrap();
    world.mark_ready::<Deployment>("a").await.unwrap();
    world.start(
        world.controller_of::<Deployment>(),
        filtered().layer(StatusLayer::new()),
        |_, cx: Context| async move {
            cx.set_condition("Scanned", true, "Clean", "")
                .map(|()| Action::Done)
        },
    );
    for round in 1..=3 {
        world.until_runs("a", round).await;
        world.label::<Deployment>("a", &round.to_string()).await;
    }
    world.until_runs("a", 4).await;
    let conditions = world
        .get::<Deployment>("a")
        .await
        .status
        .unwrap()
        .conditions
        .unwrap();
    assert_eq!(
        conditions
            .iter()
            .map(|condition| &*condition.type_)
            .collect::<Vec<_>>(),
        ["Available", "Progressing", "Scanned"]
    );
    assert_eq!(
        world
            .writes()
            .iter()
            .filter(|write| write.ends_with("200"))
            .count(),
        1
    );
}

#[tokio::test]
async fn the_error_hook_sees_each_attempt() {
    let world = World::new().await;
    let layer = StatusLayer::new().on_error(|object: &Foo, _, cx| {
        cx.set_status(json!({"value": format!("{}{}", object.status().value.unwrap_or_default(), cx.attempt())}))
    });
    world
        .run(filtered().layer(quick_retries(3)).layer(layer), failing)
        .await;
    world.create("a").await;
    until_logged("no further retry").await;
    assert_eq!(world.settled_runs("a").await, 4);
    assert_eq!(
        world.get::<Foo>("a").await.status().value.as_deref(),
        Some("0123")
    );
}

#[tokio::test]
async fn a_failure_shows_in_ready_keeps_the_other_fields_and_does_not_trigger_itself() {
    for has_filter in [true, false] {
        let world = World::new().await;
        let stack = ServiceBuilder::new()
            .option_layer(has_filter.then(|| filtered().into_inner()))
            .layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)))
            .layer(StatusLayer::new().ready_condition());
        world
            .run(stack, |object: Arc<Foo>, cx: Context| async move {
                if object.spec.value == "bad" {
                    return Err(format!(
                        "at {:?}: {}",
                        std::time::Instant::now(),
                        "é".repeat(20_000)
                    )
                    .into());
                }
                cx.set_status(json!({"value": object.spec.value}))?;
                Result::<_>::Ok(Action::Done)
            })
            .await;
        world.create("a").await;
        let before = world.settled_runs("a").await;
        world.edit("a", "bad").await;
        assert_eq!(
            world.settled_runs("a").await - before,
            if has_filter { 1 } else { 2 }
        );
        let object: Foo = world.get("a").await;
        let ready = condition(&object, "Ready").unwrap();
        assert_eq!(
            (&*ready.status, &*ready.reason, ready.observed_generation),
            ("False", "Failed", Some(2))
        );
        assert!(ready.message.starts_with("at ") && ready.message.len() <= 32768);
        assert_eq!(object.status().value.as_deref(), Some("first"));
    }
}

#[tokio::test]
async fn a_failed_status_write_loses_neither_the_first_error_nor_its_retry() {
    for (code, handler_fails) in [(403, true), (422, true), (403, false)] {
        let world = World::new().await;
        let _refused = world
            .traffic()
            .fail(code, |request| request.resource == "foos/status");
        let stack = filtered()
            .layer(TraceLayer::new())
            .layer(quick_retries(2))
            .layer(StatusLayer::new().ready_condition());
        world
            .run(stack, move |object, cx| async move {
                if handler_fails {
                    failing(object, cx).await
                } else {
                    no_handler(object, cx).await
                }
            })
            .await;
        world.create("a").await;
        until_logged("no further retry").await;
        world.settle().await;
        assert_eq!(world.attempts("a"), [0, 1, 2]);
        assert_eq!(
            (
                warned("out of order").len(),
                warned("cannot apply the status of").len()
            ),
            (if handler_fails { 3 } else { 0 }, 3)
        );
    }
}

#[tokio::test]
async fn a_primary_that_has_just_gone_is_no_error() {
    let world = World::new().await;
    world
        .run(filtered().layer(StatusLayer::new()), no_handler)
        .await;
    let held = world
        .traffic()
        .hold_requests(|request| request.resource == "foos/status");
    world.create("a").await;
    held.reached().await.unwrap();
    world.delete::<Foo>("a").await;
    held.release();
    world.settle().await;
    assert_eq!(logged("WARN"), [""; 0]);
}

#[tokio::test]
async fn a_direct_status_write_and_the_layers_do_not_erase_each_other() {
    let world = World::new().await;
    world
        .run(
            filtered().layer(StatusLayer::new().ready_condition()),
            |object: Arc<Foo>, cx: Context| async move {
                let written = cx
                    .apply_status(&object, json!({"value": "id-1"}))
                    .await?
                    .object()?;
                assert_eq!(written.status().value.as_deref(), Some("id-1"));
                cx.merge_patch(&object, json!({"status": {"count": 2}}))
                    .status()
                    .await?;
                Result::<_>::Ok(Action::Done)
            },
        )
        .await;
    world.create("a").await;
    world.settle().await;
    let writes = status_writes(world);
    world.label::<Foo>("a", "yes").await;
    assert_eq!(
        (world.settled_runs("a").await, status_writes(world)),
        (2, writes)
    );
    let object: Foo = world.get("a").await;
    assert_eq!(
        (
            object.status().value.as_deref(),
            object.status().count,
            condition(&object, "Ready").is_some()
        ),
        (Some("id-1"), Some(2), true)
    );
}

#[tokio::test]
async fn staging_with_no_status_layer_says_so() {
    let world = World::new().await;
    let error = world
        .in_pass(world.controller(), filtered(), |_, cx| async move {
            Ok(cx.set_status(json!({})).unwrap_err())
        })
        .await;
    assert!(
        error.kind() == ErrorKind::Usage && error.to_string().contains("no StatusLayer"),
        "{error}"
    );
}
