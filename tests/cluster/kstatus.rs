//! `Reconciling` and `Stalled` tell failure from progress.

use kube::CustomResource;
use lapstrake::layers::{
    retry::{Backoff, permanent},
    schedule::Cron,
    status::stalled,
    workflow::Readiness,
};

use crate::support::*;

/// Does what the spec's value says.
async fn obey(value: String, cx: Context) -> Result<Action> {
    match &*value {
        "wait" => cx.set_condition("Ready", false, "Waiting", "for the disk")?,
        "give up" => cx.set_condition("Stalled", true, "NoDisk", "there is none")?,
        "fail" => return Err("out of order".into()),
        "permanent" => return Err(permanent("bad port").into()),
        "stalled" => return Err(stalled("no licence")),
        "invalid" => _ = cx.apply_owned(config_map("No Name", "")).await?,
        "refused" => cx.set_condition("Checked", true, "Checked", "")?,
        _ => {}
    }
    Ok(Action::Done)
}

fn retries() -> RetryLayer {
    RetryLayer::new().policy(Backoff::new(20 * MS, 100 * MS))
}

fn start(world: &'static World, retry: RetryLayer, status: StatusLayer<Foo>) -> Running {
    let stack = filtered().layer(retry).layer(status);
    world.start(world.controller(), stack, |object: Arc<Foo>, cx| {
        obey(object.spec.value.clone(), cx)
    })
}

fn kstatus() -> StatusLayer<Foo> {
    StatusLayer::new().kstatus_conditions()
}

/// Returns the conditions as `Type=Status/Reason`, if they are all about the present spec.
fn conditions(object: &impl serde::Serialize) -> String {
    let object = json!(object);
    let (generation, status) = (&object["metadata"]["generation"], &object["status"]);
    let all = status["conditions"].as_array().cloned().unwrap_or_default();
    let mut observed = all.iter().chain([status]);
    if observed.any(|part| part["observedGeneration"] != *generation) {
        return "outdated".into();
    }
    let line = |one: &Value| format!("{}={}/{}", one["type"], one["status"], one["reason"]);
    let mut lines = Vec::from_iter(all.iter().map(line));
    lines.sort();
    lines.join(" ").replace('"', "")
}

async fn until_conditions<K: Object>(world: &World, wanted: &str) {
    let check = || async {
        let found = conditions(&world.get::<K>("a").await);
        (found == wanted).then_some(()).ok_or(found)
    };
    eventually(wanted, check).await.unwrap();
}

const AT_REST: &str = "Ready=True/Reconciled";
const WAITING: &str = "Ready=False/Waiting Reconciling=True/Waiting";
const RETRYING: &str = "Ready=False/Failed Reconciling=True/ProgressingWithRetry";
const STALLED: &str = "Ready=False/Failed Stalled=True/Failed";

#[tokio::test]
async fn each_result_has_its_condition_in_one_write_and_retries_write_nothing() {
    let world = World::new().await;
    world.create("a").await;
    start(world, retries(), kstatus());
    until_conditions::<Foo>(world, AT_REST).await;
    let steps = [
        ("wait", WAITING),
        ("permanent", STALLED),
        ("fail", RETRYING),
        ("stalled", STALLED),
        ("fine", AT_REST),
        ("give up", "Ready=False/NoDisk Stalled=True/NoDisk"),
        ("wait", WAITING),
        ("invalid", STALLED),
        ("fine", AT_REST),
    ];
    for (value, wanted) in steps {
        world.edit("a", value).await;
        until_conditions::<Foo>(world, wanted).await;
        if matches!(value, "fail" | "stalled") {
            world.until_runs("a", world.runs("a").len() + 3).await;
        }
    }
    world.label::<Foo>("a", "again").await;
    world.settle().await;
    let writes = world.requests(|request| request.is("apply", "foos/status"));
    assert_eq!(writes.len(), 1 + steps.len(), "{writes:?}");
}

#[tokio::test]
async fn the_last_retry_stalls() {
    let world = World::new().await;
    world.create("a").await;
    world.edit("a", "fail").await;
    start(world, retries().max_retries(2), kstatus());
    until_conditions::<Foo>(world, STALLED).await;
    assert_eq!(world.attempts("a"), [0, 1, 2]);
}

#[tokio::test]
async fn a_node_that_waits_is_progress_and_one_that_has_failed_is_a_stall() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new().tolerate_failures();
    flow.apply("copy", (), |object, ()| {
        config_map("copy", &object.spec.value)
    })
    .ready_when(|_, copy| match value_of(copy) {
        "first" => Readiness::Waiting("for the disk".into()),
        _ => Readiness::Failed("the disk is lost".into()),
    });
    world.create("a").await;
    let stack = filtered().layer(kstatus()).layer(flow);
    world.start(world.controller_of(), stack, no_handler);
    until_conditions::<Foo>(world, WAITING).await;
    world.edit("a", "lost").await;
    until_conditions::<Foo>(world, STALLED).await;
    world.says("a", "copy: failed (the disk is lost)").await;
}

#[tokio::test]
async fn the_conditions_are_opt_in() {
    let world = World::new().await;
    world.create("a").await;
    world.edit("a", "permanent").await;
    start(world, retries(), StatusLayer::new().ready_condition());
    until_conditions::<Foo>(world, "Ready=False/Failed").await;
}

#[tokio::test]
async fn kubectl_waits_for_a_stall_and_for_the_recovery() {
    let world = World::new().await;
    let plane = ControlPlane::shared().await.unwrap();
    let home = tempfile::tempdir().unwrap();
    let holds = async |condition: &str, timeout: &str| {
        let mut kubectl = tokio::process::Command::new(plane.kubectl().unwrap());
        kubectl.env("KUBECONFIG", plane.kubeconfig());
        kubectl.env("HOME", home.path());
        kubectl.args(["wait", "foos.test.example.com/a", "-n", world.namespace()]);
        kubectl.args(["--for", &format!("condition={condition}")]);
        let output = kubectl.args(["--timeout", timeout]).output().await;
        output.unwrap().status.success()
    };
    world.create("a").await;
    world.edit("a", "fail").await;
    start(world, retries(), kstatus());
    assert!(holds("Reconciling", "120s").await && !holds("Stalled", "0").await);
    world.edit("a", "permanent").await;
    assert!(holds("Stalled", "120s").await && !holds("Ready", "0").await);
    world.edit("a", "fine").await;
    assert!(holds("Ready", "120s").await && !holds("Stalled", "0").await);
}

#[tokio::test]
async fn the_error_hook_can_call_a_stall_which_a_restarted_operator_ends() {
    let world = World::new().await;
    let with_hook = |limit| {
        kstatus().on_error(move |_, _, cx| {
            cx.set_condition("Stalled", cx.attempt() >= limit, "Tired", "of trying")
        })
    };
    world.create("a").await;
    world.edit("a", "fail").await;
    let running = start(world, retries(), with_hook(u32::MAX));
    until_conditions::<Foo>(world, RETRYING).await;
    running.stop().await;

    let running = start(world, retries(), with_hook(2));
    until_conditions::<Foo>(world, "Ready=False/Failed Stalled=True/Tired").await;
    running.stop().await;
    world.edit("a", "fine").await;
    start(world, retries(), with_hook(2));
    until_conditions::<Foo>(world, AT_REST).await;
    assert!(world.get::<Foo>("a").await.annotations().is_empty());
}

#[tokio::test]
async fn a_hopeless_node_or_schedule_stalls_beside_a_failure_that_may_pass() {
    let world = World::new().await;
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.step("flaky", (), async |_, (), _| {
        Result::<()>::Err("out of order".into())
    });
    flow.step("obedient", (), |object, (), cx| {
        obey(object.spec.value.clone(), cx)
    });
    let schedule = |object: &Foo| (object.spec.value == "never").then(|| Cron::new("never"));
    let schedules = ScheduleLayer::new().task("t", schedule, async |_, _, _| Result::<_>::Ok(()));
    let stack = filtered().layer(retries()).layer(kstatus());
    let stack = stack.layer(schedules).layer(flow);
    world.create("a").await;
    world.start(world.controller(), stack, no_handler);
    until_conditions::<Foo>(world, RETRYING).await;
    world.edit("a", "permanent").await;
    until_conditions::<Foo>(world, STALLED).await;
    world.edit("a", "never").await;
    let invalid = "Ready=False/InvalidSchedule Stalled=True/InvalidSchedule";
    until_conditions::<Foo>(world, invalid).await;
    // The invalid schedule does not stop the retries of the node.
    let begun = || world.probe.begun.load(SeqCst);
    let before = begun();
    until("retries", || begun() > before + 3).await;
}

#[derive(
    CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
)]
#[kube(group = "kstatus.example.com", version = "v1", kind = "Picky")]
#[kube(namespaced, plural = "pickys", status = "FooStatus")]
struct PickySpec {
    value: String,
}

#[tokio::test]
async fn a_schema_that_allows_only_one_of_them_is_not_left_with_the_wrong_one() {
    let world = World::new().await;
    let mut crd = json!(Picky::crd());
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let list = &mut schema["properties"]["status"]["properties"]["conditions"];
    list["x-kubernetes-list-type"] = "map".into();
    list["x-kubernetes-list-map-keys"] = json!(["type"]);
    list["items"]["properties"]["type"]["enum"] = json!(["Ready", "Stalled"]);
    world.apply(&crd).await.unwrap();
    let value = "refused".into();
    let picky = Picky::new("a", PickySpec { value });
    world.apply(&json!(picky)).await.unwrap();
    let status = StatusLayer::new().kstatus_conditions();
    let stack = filtered().layer(retries()).layer(status);
    world.start(world.controller_of(), stack, |object: Arc<Picky>, cx| {
        obey(object.spec.value.clone(), cx)
    });

    // Only a person can make the schema accept the handler's condition.
    until_conditions::<Picky>(world, STALLED).await;
    for (value, wanted) in [("fail", "Ready=False/Failed"), ("fine", AT_REST)] {
        let spec = json!({"spec": {"value": value}});
        world.patch::<Picky>("a", spec).await;
        until_conditions::<Picky>(world, wanted).await;
    }
}
