//! `ready_when`, its time limit, and the stock checks.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use lapstrake::layers::workflow::{Readiness, ready::*};

use super::*;

#[tokio::test]
async fn a_node_that_we_have_changed_is_not_ready_until_its_controller_says_so_again() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let app = flow.apply("app", (), |object, ()| {
        let mut app = workload("Deployment", "app");
        app["spec"]["template"]["spec"]["containers"][0]["image"] = json!(object.spec.value);
        typed::<Deployment>(app)
    });
    let app = app.ready_when(rolled_out).node();
    flow.apply("after", app, copy("after"));
    world.flow(flow);
    world.create("a").await;
    world
        .says(
            "a",
            "app: waiting (its controller has not seen generation 1); after: blocked by app",
        )
        .await;
    assert_eq!(world.names::<ConfigMap>().await, [""; 0]);
    world.mark_ready::<Deployment>("app").await.unwrap();
    world.holds("after", "first").await;
    world.edit("a", "second").await;
    world.says("a", "has not seen generation 2").await;
    world.holds("after", "first").await;
    world.mark_ready::<Deployment>("app").await.unwrap();
    world.holds("after", "second").await;
}

#[tokio::test]
async fn a_time_limit_fails_a_node_with_no_event_and_starts_again_with_a_new_spec() {
    let (world, mut flow, waits) = (
        World::new().await,
        Flow::new(),
        leak(Mutex::new(Vec::new())),
    );
    flow.apply("app", (), |_, ()| {
        typed::<Deployment>(workload("Deployment", "app"))
    })
    .ready_when(rolled_out)
    .ready_within(300 * MS);
    world.start(
        world.controller_of(),
        full_stack().layer(flow),
        move |object: Arc<Foo>, cx| {
            waits.lock().push(object.spec.value.clone());
            no_handler(object, cx)
        },
    );
    world.create("a").await;
    world
        .says(
            "a",
            "False Failed: app: failed (not ready within 300ms: its controller has not seen",
        )
        .await;
    world.edit("a", "second").await;
    world.says("a", "not ready within").await;
    // The handler runs only while the node has not failed.
    assert!(waits.lock().contains(&"second".into()));
    world.mark_ready::<Deployment>("app").await.unwrap();
    world.ready("a").await;
}

#[tokio::test]
async fn a_step_that_waits_is_asked_again_with_no_event() {
    let (world, mut flow, calls) = (World::new().await, Flow::new(), leak(AtomicUsize::new(0)));
    let step = flow.step("probe", (), move |_, (), _| async move {
        Ok(calls.fetch_add(1, SeqCst))
    });
    step.ready_when(|_, calls| *calls >= 1);
    world.flow(flow);
    world.create_ready("a").await;
    assert_eq!(calls.load(SeqCst), 2);
}

#[tokio::test]
async fn the_stock_checks_wait_for_real_objects_until_they_are_ready() {
    let (world, mut flow) = (World::new().await, Flow::new());
    let pod = json!({"containers": [{"name": "main", "image": "nginx"}], "restartPolicy": "Never"});
    let object = |spec: Value| json!({"metadata": {"name": "x"}, "spec": spec});
    let (job, pod) = (object(json!({"template": {"spec": pod}})), object(pod));
    let claim = object(
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}),
    );
    let balancer = object(json!({"type": "LoadBalancer", "ports": [{"port": 80}]}));
    world
        .post(typed::<k8s_openapi::api::core::v1::ServiceAccount>(
            json!({"metadata": {"name": "default"}}),
        ))
        .await;
    flow.apply("sets", (), |_, ()| {
        vec![typed::<StatefulSet>(workload("StatefulSet", "x"))]
    })
    .ready_when(all(rolled_out));
    flow.apply("daemon", (), |_, ()| {
        typed::<DaemonSet>(workload("DaemonSet", "x"))
    })
    .ready_when(rolled_out);
    flow.apply("job", (), move |_, ()| typed::<Job>(job.clone()))
        .ready_when(completed);
    flow.create_once("pod", (), move |_, ()| typed::<Pod>(pod.clone()))
        .ready_when(running);
    flow.apply("claim", (), move |_, ()| {
        typed::<PersistentVolumeClaim>(claim.clone())
    })
    .ready_when(bound);
    flow.apply("balancer", (), move |_, ()| {
        typed::<Service>(balancer.clone())
    })
    .ready_when(has_address);
    world.flow(flow);
    world.create("a").await;
    assert_eq!(
        world
            .says("a", "Waiting: sets: waiting (x: its controller")
            .await
            .matches("waiting")
            .count(),
        6
    );
    world.mark_ready::<StatefulSet>("x").await.unwrap();
    world.mark_ready::<DaemonSet>("x").await.unwrap();
    world.mark_ready::<Job>("x").await.unwrap();
    world.mark_ready::<Pod>("x").await.unwrap();
    world
        .mark_ready::<PersistentVolumeClaim>("x")
        .await
        .unwrap();
    world
        .says(
            "a",
            "Waiting: balancer: waiting (its load balancer has no address)",
        )
        .await;
    let address = kube::api::Patch::Merge(
        json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}),
    );
    kube::Api::<Service>::default_namespaced(world.admin())
        .patch_status("x", &Default::default(), &address)
        .await
        .unwrap();
    world.ready("a").await;
}

#[test]
fn the_stock_checks_tell_each_stage_of_a_rollout_and_its_failure() {
    fn says<T: serde::de::DeserializeOwned>(
        check: impl Fn(&(), &T) -> Readiness,
        spec: Value,
        status: Value,
    ) -> String {
        let mut object = json!({"metadata": {"generation": 2}, "spec": {"selector": {}, "template": {}}, "status": {"observedGeneration": 2}});
        json_patch::merge(&mut object, &json!({"spec": spec, "status": status}));
        format!("{:?}", check(&(), &typed(object)))
    }
    let pods = |all, updated, available| json!({"replicas": all, "updatedReplicas": updated, "availableReplicas": available});
    let has = |name, status, more: Value| {
        let mut condition = json!({"type": name, "status": status, "reason": "R", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        json_patch::merge(&mut condition, &more);
        json!({"conditions": [condition]})
    };
    let (two, none) = (json!({"replicas": 2}), json!({}));
    let staged = |strategy| json!({"replicas": 2, "updateStrategy": strategy});
    let (deployment, set) = (rolled_out::<(), Deployment>, rolled_out::<(), StatefulSet>);
    let daemons = |updated| json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": updated, "numberAvailable": 2});
    for (said, expected) in [
        (
            says(deployment, two.clone(), pods(2, 1, 2)),
            "1 of 2 pods are updated",
        ),
        (
            says(deployment, two.clone(), pods(3, 2, 2)),
            "1 old pods remain",
        ),
        (
            says(deployment, two.clone(), pods(2, 2, 1)),
            "1 of 2 pods are available",
        ),
        (
            says(deployment, json!({"replicas": 0}), none.clone()),
            "Ready",
        ),
        (
            says(
                deployment,
                two.clone(),
                has(
                    "Progressing",
                    "False",
                    json!({"reason": "ProgressDeadlineExceeded"}),
                ),
            ),
            "Failed",
        ),
        (says(set, two, pods(2, 1, 2)), "1 of 2 pods are updated"),
        (
            says(
                set,
                staged(json!({"rollingUpdate": {"partition": 1}})),
                pods(2, 1, 2),
            ),
            "Ready",
        ),
        (
            says(set, staged(json!({"type": "OnDelete"})), pods(2, 0, 2)),
            "Ready",
        ),
        (
            says(rolled_out::<(), DaemonSet>, none.clone(), daemons(1)),
            "1 of 2 pods are updated",
        ),
        (
            says(
                completed,
                none.clone(),
                has("Failed", "True", json!({"message": "gave up"})),
            ),
            "Failed(\"Failed is True: gave up",
        ),
        (
            says(running, none.clone(), json!({"phase": "Failed"})),
            "Failed",
        ),
        (
            says(
                running,
                none.clone(),
                has("Ready", "True", json!({"observedGeneration": 1})),
            ),
            "not seen generation 2",
        ),
        (
            says(bound, none.clone(), json!({"phase": "Lost"})),
            "Failed",
        ),
        (says(has_address, none.clone(), none.clone()), "Ready"),
        (
            says(condition::<(), Foo>("Ready"), none.clone(), none.clone()),
            "it has no Ready condition",
        ),
        (
            says(
                condition::<(), Foo>("Ready"),
                none.clone(),
                has("Ready", "False", none.clone()),
            ),
            "Ready is False: R",
        ),
        (
            says(
                condition::<(), Foo>("Ready"),
                none.clone(),
                has("Ready", "True", json!({"observedGeneration": 1})),
            ),
            "not seen",
        ),
        (
            says(
                condition::<(), Foo>("Ready"),
                none.clone(),
                has("Ready", "True", none),
            ),
            "Ready",
        ),
    ] {
        assert!(
            if expected == "Ready" {
                said == expected
            } else {
                said.contains(expected)
            },
            "{said} for {expected}"
        );
    }
}

/// A part of the warning that a replaced readiness check causes.
const REPLACED: &str = "`.ready_when` replaces";

/// Returns a workflow whose node `twice` has a check that never holds, replaced by one that does.
fn flow_with_a_replaced_check() -> Flow {
    let mut flow = Flow::new();
    flow.apply("twice", (), copy("twice"))
        .ready_when(|_, _| false)
        .ready_when(|_, _| true);
    flow
}

/// Returns a check that waits, with `word` as its reason, until the ConfigMap's value has `word`.
fn has_word(word: &'static str) -> impl Fn(&Foo, &ConfigMap) -> Readiness {
    move |_, settings| {
        if value_of(settings).contains(word) {
            Readiness::Ready
        } else {
            Readiness::Waiting(format!("no {word}"))
        }
    }
}

#[tokio::test]
async fn a_second_ready_when_replaces_the_first_and_warns_once() {
    let world = World::new().await;
    world.flow(flow_with_a_replaced_check());
    world.create_ready("a").await;
    world.edit("a", "second").await;
    world.ready("a").await;

    let warnings = warned(REPLACED);
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    for part in [r#"node "twice""#, "`.and_ready_when`"] {
        assert!(warnings[0].contains(part), "{warnings:?}");
    }
}

#[tokio::test]
async fn a_strict_controller_refuses_a_ready_when_that_replaces_a_check() {
    let world = World::new().await;
    let mut after_and = Flow::new();
    after_and
        .apply("twice", (), copy("twice"))
        .and_ready_when(|_, _| false)
        .ready_when(|_, _| true);
    for flow in [flow_with_a_replaced_check(), after_and] {
        let error = world
            .controller_of()
            .strict()
            .build(ServiceBuilder::new().layer(flow), no_handler)
            .unwrap_err();
        let parts = [r#"node "twice""#, REPLACED, "`.and_ready_when`"];
        assert_says(&error, ErrorKind::Config, &parts);
    }
}

#[tokio::test]
async fn a_strict_controller_accepts_one_ready_when_on_a_node_that_also_waits_by_itself() {
    let world = World::new().await;
    let mut flow = Flow::new();
    // These nodes wait without any check, for a missing or a terminating object.
    flow.read("read", (), Source::<Secret>::new(), |_| "input")
        .ready_when(|_, _| true);
    flow.apply("apply", (), copy("apply"))
        .ready_within(300 * MS)
        .ready_when(|_, _| true);
    flow.create_once("create", (), copy("create"))
        .ready_when(|_, _| true);
    let _pipeline = world
        .controller_of()
        .strict()
        .build(ServiceBuilder::new().layer(flow), no_handler)
        .unwrap();
}

#[tokio::test]
async fn and_ready_when_needs_every_check_and_the_first_that_does_not_hold_gives_the_reason() {
    let world = World::new().await;
    let mut flow = Flow::new();
    let gate = flow
        .apply("gate", (), copy("gate"))
        .ready_when(has_word("red"))
        .and_ready_when(has_word("green"))
        .and_ready_when(|_, settings| {
            if value_of(settings).contains("broken") {
                Readiness::Failed("it is broken".into())
            } else {
                Readiness::Ready
            }
        })
        .node();
    flow.apply("after", gate, copy("after"));
    let controller = world.controller_of().strict();
    world.start(controller, full_stack().layer(flow), no_handler);

    world.create("a").await;
    world.says("a", "gate: waiting (no red)").await;
    for (value, expected) in [
        ("green", "gate: waiting (no red)"),
        ("red", "gate: waiting (no green)"),
        ("red broken", "gate: waiting (no green)"),
        ("red green broken", "gate: failed (it is broken)"),
    ] {
        world.edit("a", value).await;
        world.says("a", expected).await;
    }
    assert_eq!(world.names::<ConfigMap>().await, ["gate"]);

    world.edit("a", "red green").await;
    world.ready("a").await;
    world.holds("after", "red green").await;
}
