//! Code that runs outside any reconcile: cache readers, and tasks that only the leader runs.

use std::{future::pending, pin::pin};

use futures::poll;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use kube::Api;
use lapstrake::{Error, Namespaces, TaskContext, read::CacheReader, testkit::Traffic};

use crate::{
    election::{LONG, SHORT, hold_lease, holder},
    support::*,
};

fn operator(controller: Controller<Foo>, line: &str) -> Operator {
    let pipeline = controller.build(ServiceBuilder::new(), no_handler).unwrap();
    pipeline.into_operator().settings(flags(line))
}

/// Returns an operator with traffic of its own, as one replica of several has.
fn replica(world: &World, line: &str) -> (Operator, Traffic) {
    let traffic = Traffic::default();
    let controller = Controller::new("operator", traffic.wrap(world.admin()));
    let controller = controller.namespaces([world.namespace()]);
    (operator(controller, line), traffic)
}

async fn until_listed(reader: &CacheReader, expected: &[&str]) {
    let check = || async {
        let listed = reader.list::<Foo>().await.unwrap();
        let names = Vec::from_iter(listed.iter().map(|object| object.name_any()));
        if names == expected {
            Ok(())
        } else {
            Err(names)
        }
    };
    eventually("the list", check).await.unwrap();
}

async fn create(cx: &TaskContext, name: &str) -> kube::Result<ConfigMap> {
    let api = Api::default_namespaced(cx.client().clone());
    api.create(&Default::default(), &config_map(name, "")).await
}

async fn refusal(cx: &TaskContext) -> ErrorKind {
    let error = create(cx, "late").await.unwrap_err();
    Error::find(&error).unwrap().kind()
}

/// Counts as a running call of a task until it is dropped.
struct Call(&'static AtomicUsize);

impl Call {
    fn begin(running: &'static AtomicUsize) -> Self {
        running.fetch_add(1, SeqCst);
        Self(running)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[tokio::test]
async fn a_reader_waits_for_the_cache_of_a_standby_and_fails_once_it_has_stopped() {
    let world = World::new().await;
    hold_lease(world, "someone").await;
    world.create("a").await;
    let controller = world.controller();
    let reader = controller.reader();
    let get = || {
        reader
            .get::<Foo>("a")
            .in_namespace(world.namespace())
            .into_future()
    };
    let mut early = pin!(get());
    assert!(poll!(&mut early).is_pending());

    let lists = world
        .traffic()
        .hold_responses(|request| request.is("list", "foos"));
    let operator = operator(controller, LONG);
    let running = Running::new(operator.clone());
    lists.reached().await.unwrap();
    assert!(poll!(&mut early).is_pending());
    lists.release();
    assert!(early.await.unwrap().is_some());
    world.create("b").await;
    until_listed(&reader, &["a", "b"]).await;
    assert!(!running.leads());
    assert_eq!(world.requests(|request| request.is("get", "foos")), [""; 0]);

    // A dry run beside the real run does not take the reader with it when it ends.
    operator.dry_run().await.unwrap();
    assert!(get().await.unwrap().is_some());
    running.stop().await;
    assert_says(
        &get().await.unwrap_err(),
        ErrorKind::Usage,
        &["has stopped"],
    );
    let running = Running::new(operator);
    running.until_ready().await;
    assert!(get().await.unwrap().is_some());
}

#[tokio::test]
async fn a_waiting_read_ends_with_the_operator_or_with_a_controller_that_never_runs() {
    let world = World::new().await;
    let unused = world.controller().reader();
    assert_says(
        &unused.list::<Foo>().await.unwrap_err(),
        ErrorKind::Usage,
        &["without being run"],
    );

    let lists = world
        .traffic()
        .hold_requests(|request| request.is("list", "foos"));
    let running = Running::new(operator(world.controller(), ""));
    lists.reached().await.unwrap();
    let mut list = pin!(
        running.operator.controllers()[0]
            .reader()
            .list::<Foo>()
            .into_future()
    );
    assert!(poll!(&mut list).is_pending());
    running.stop().await;
    assert_says(&list.await.unwrap_err(), ErrorKind::Usage, &["has stopped"]);
}

#[tokio::test]
async fn a_reader_waits_while_the_api_server_is_too_busy_to_list() {
    let world = World::new().await;
    world.create("a").await;
    let busy = world
        .traffic()
        .fail(429, |request| request.is("list", "foos"))
        .times(2);
    let controller = world.controller();
    let reader = controller.reader();
    let _running = Running::new(operator(controller, ""));
    let foos = reader.list::<Foo>().await.unwrap();
    assert_eq!((foos.len(), busy.hits()), (1, 2));
}

#[tokio::test]
async fn a_reader_says_what_it_cannot_read() {
    let (world, closed) = (World::new().await, World::new().await);
    world.create("a").await;
    let _ban = world
        .traffic()
        .fail(403, |request| request.namespace == closed.namespace());
    let controller = world
        .controller()
        .namespaces([world.namespace(), closed.namespace()]);
    let reader = controller.reader();
    let _running = Running::new(operator(controller, "--tolerant"));
    let foos = || reader.list::<Foo>();
    for (result, kind, text) in [
        (
            foos().await.map(drop),
            ErrorKind::Forbidden,
            closed.namespace(),
        ),
        (
            foos().await.map(drop),
            ErrorKind::Forbidden,
            closed.namespace(),
        ),
        (
            foos().in_namespace("default").await.map(drop),
            ErrorKind::Usage,
            "in namespace default",
        ),
        (
            foos().owned().await.map(drop),
            ErrorKind::Usage,
            "no primary",
        ),
        (
            foos().related().await.map(drop),
            ErrorKind::Usage,
            "no primary",
        ),
        (
            reader.list::<Secret>().await.map(drop),
            ErrorKind::Usage,
            "no watch",
        ),
        (
            reader.get::<Foo>("a").await.map(drop),
            ErrorKind::Usage,
            "in_namespace",
        ),
    ] {
        assert_says(&result.unwrap_err(), kind, &[text]);
    }
    assert_eq!(foos().cached_only().await.unwrap().len(), 1);
    let secrets = reader.list::<Secret>().in_namespace(world.namespace());
    assert!(secrets.from_server().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_reader_follows_the_namespaces() {
    let (world, other) = (World::new().await, World::new().await);
    world.create("a").await;
    other.create("b").await;
    world
        .label::<Namespace>(world.namespace(), world.namespace())
        .await;
    let selector = format!("touched={}", world.namespace());
    let namespaces = Namespaces::labelled(selector.parse().unwrap());
    let controller = world.controller().namespaces(namespaces.clone());
    let reader = controller.reader();
    let _running = Running::new(operator(controller, ""));
    assert_eq!(reader.list::<Foo>().await.unwrap().len(), 1);

    // This read is waiting for a watch that is then replaced.
    let lists = world
        .traffic()
        .hold_requests(|request| request.is("list", "foos"));
    namespaces.set([other.namespace()]).unwrap();
    lists.reached().await.unwrap();
    let mut list = pin!(reader.list::<Foo>().into_future());
    assert!(poll!(&mut list).is_pending());
    namespaces.set([""; 0]).unwrap();
    assert!(list.await.unwrap().is_empty());
    lists.release();

    namespaces.set([other.namespace()]).unwrap();
    until_listed(&reader, &["b"]).await;
}

#[tokio::test]
async fn a_read_by_index_finds_its_objects_although_its_source_moves_on_meanwhile() {
    let (world, other, pause) = (World::new().await, World::new().await, Pause::new());
    world.post(config_map("wanted", "x")).await;
    let namespaces = Namespaces::from([world.namespace()]);
    let source = Source::<ConfigMap>::new().index("value", |map| [value_of(map).to_owned()]);
    // This source keeps the watch running after the indexed one has left the namespace.
    let fixed = Source::<ConfigMap>::new().in_namespaces([world.namespace()]);
    let controller = world.controller_of().namespaces(namespaces.clone());
    let controller = controller.watches(fixed);
    let stack =
        ServiceBuilder::new().layer(from_fn(move |mut req: Request<Foo>, next: Next<Foo>| {
            req.wrap_reads(move |read, inner| async move {
                pause.here().await;
                inner.send(read).await
            });
            next.run(req)
        }));
    let read = world.in_pass(controller.watches(source), stack, |_, cx| async move {
        Ok(cx.list::<ConfigMap>().index("value", "x").await?)
    });
    let move_on = async {
        pause.reached().await;
        let lists = world.traffic().hold_requests(|it| it.verb == "list");
        namespaces.set([other.namespace()]).unwrap();
        lists.reached().await.unwrap();
        lists.release();
        pause.release();
    };
    let (found, ()) = tokio::join!(read, move_on);
    assert_eq!(found.len(), 1);
}

#[tokio::test]
async fn a_task_ends_with_the_term_and_starts_again_in_the_next() {
    let world = World::new().await;
    let running_calls = leak(AtomicUsize::new(0));
    let contexts = leak(Mutex::new(Vec::new()));
    let task = move |cx: TaskContext| async move {
        let _call = Call::begin(running_calls);
        contexts.lock().push(cx);
        pending().await
    };
    let (operator, traffic) = replica(world, SHORT);
    let running = Running::new(operator.leader_task("work", task));
    until("the first call", || running_calls.load(SeqCst) == 1).await;

    let outage = traffic.fail(503, |request| request.resource == "leases");
    until("the cancellation", || running_calls.load(SeqCst) == 0).await;
    let old = contexts.lock()[0].clone();
    assert_eq!(refusal(&old).await, ErrorKind::NotLeader);
    let calls = contexts.lock().len();
    outage.release();
    until("another call", || contexts.lock().len() > calls).await;
    assert_eq!(refusal(&old).await, ErrorKind::NotLeader);
    assert!(!old.is_leading());

    running.stop().await;
    assert_eq!(running_calls.load(SeqCst), 0);
    assert!(world.find::<ConfigMap>("late").await.is_none());
}

#[tokio::test]
async fn a_task_drains_under_the_lease_and_its_successor_waits_to_catch_up() {
    let (world, pause) = (World::new().await, Pause::new());
    let draining = move |cx: TaskContext| async move {
        let stopping = cx.stopping();
        create(&cx, "started").await?;
        stopping.await;
        pause.here().await;
        create(&cx, "finished").await?;
        Ok(())
    };
    let leader = Running::new(replica(world, LONG).0.leader_task("work", draining));
    world.get::<ConfigMap>("started").await;
    let identity = holder(world, "operator").await;

    let (operator, traffic) = replica(world, LONG);
    let succeeding = |cx: TaskContext| async move {
        create(&cx, "succeeded").await?;
        Ok(())
    };
    let standby = Running::new(operator.leader_task("work", succeeding));
    standby.until_health("ready, standing by").await;
    let catching_up = traffic.hold_requests(|request| request.is("list", "foos"));
    let until_renewed = async || {
        let version = world.get::<Lease>("operator").await.resource_version();
        let is_renewed = |lease: &Lease| lease.resource_version() != version;
        world.wait_for("operator", is_renewed).await.unwrap();
    };

    leader.ask_to_stop();
    pause.reached().await;
    until_renewed().await;
    assert_eq!(holder(world, "operator").await, identity);
    pause.release();
    leader.stop().await;
    assert!(world.find::<ConfigMap>("finished").await.is_some());

    catching_up.reached().await.unwrap();
    until_renewed().await;
    assert!(!standby.operator.health().tasks[0].running);
    assert!(world.find::<ConfigMap>("succeeded").await.is_none());
    catching_up.release();
    world.get::<ConfigMap>("succeeded").await;
}

#[tokio::test]
async fn a_task_that_ignores_the_shutdown_is_cancelled_at_the_drain_limit() {
    let world = World::new().await;
    let running_calls = leak(AtomicUsize::new(0));
    let task = move |cx: TaskContext| async move {
        let _call = Call::begin(running_calls);
        cx.stopping().await;
        pending().await
    };
    let running = Running::new(
        replica(world, "--drain-limit 50ms")
            .0
            .leader_task("slow", task),
    );
    until("the call", || running_calls.load(SeqCst) == 1).await;
    running.stop().await;
    assert_eq!(running_calls.load(SeqCst), 0);
    assert_eq!(warned("cancelling a task").len(), 1);
}

#[tokio::test]
async fn a_failing_task_is_shown_and_retried_while_reconciles_go_on() {
    // The test's tasks all run on its thread.
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (world, pause) = (World::new().await, Pause::new());
    let contexts = leak(Mutex::new(Vec::new()));
    let task = move |cx: TaskContext| {
        contexts.lock().push(cx);
        let call = contexts.lock().len();
        assert!(call > 1, "out of range");
        async move {
            if call == 2 {
                return Err("out of order".into());
            }
            pause.here().await;
            Ok(())
        }
    };
    let pipeline = world.build(world.controller(), filtered(), mirror).unwrap();
    let operator = pipeline
        .into_operator()
        .settings(flags("--inspector 127.0.0.1:0"));
    let running = Running::new(operator.leader_task("flaky", task));
    pause.reached().await;
    let health = running.operator.health();
    assert_eq!(
        health.to_string(),
        "ready\ntask flaky is failing: out of order"
    );
    assert_eq!(health.tasks[0].failures, 2);
    let counted = r#"lapstrake_task_failures_total{operator="operator",task="flaky"} 2"#;
    let metrics = recorder.handle().render();
    assert!(metrics.lines().any(|line| line == counted), "{metrics}");
    assert!(warned("a task failed")[0].contains("panicked: out of range"));
    let first = contexts.lock()[0].clone();
    assert_eq!(refusal(&first).await, ErrorKind::PassEnded);
    let (_, overview) = http_get(&format!("{}api/overview", running.inspector().await)).await;
    assert!(overview.contains("out of order"), "{overview}");
    world.create("a").await;
    world.served("a").await;

    pause.release();
    until("the success", || {
        running.operator.health().tasks[0].error.is_none()
    })
    .await;
    running.stop().await;
    assert_eq!(contexts.lock().len(), 3);
}

#[tokio::test]
async fn a_dry_run_reports_what_the_tasks_would_do() {
    let world = World::new().await;
    let task = |cx: TaskContext| async move {
        create(&cx, "report").await?;
        assert!(cx.would("send the report"));
        Err("out of paper".into())
    };
    let operator = replica(world, "").0.leader_task("report", task);
    let report = operator
        .leader_task("endless", |_| pending())
        .dry_run()
        .await
        .unwrap();
    assert_eq!((report.changes(), report.failures()), (2, 1), "{report}");
    assert!(
        report
            .to_string()
            .starts_with("Task report\n  + create configmaps"),
        "{report}"
    );
    assert!(world.find::<ConfigMap>("report").await.is_none());
}

#[tokio::test]
async fn a_task_runs_in_the_first_shard_or_in_each() {
    let world = World::new().await;
    let calls = leak(Mutex::new(Vec::new()));
    for shard in ["1/2", "0/2"] {
        let task = |name| {
            move |_| async move {
                calls.lock().push(format!("{name} {shard}"));
                Ok(())
            }
        };
        let operator = replica(world, &format!("--shard {shard}")).0;
        let operator = operator.leader_task("once", task("once"));
        let running = Running::new(operator.leader_task_per_shard("each", task("each")));
        until("a call", || calls.lock().contains(&format!("each {shard}"))).await;
        running.stop().await;
    }
    assert_eq!(*calls.lock(), ["each 1/2", "once 0/2", "each 0/2"]);
}

#[tokio::test]
async fn a_task_has_the_permissions_that_it_declares_and_a_name_of_its_own() {
    let world = World::new().await;
    let task = |cx: TaskContext| async move {
        create(&cx, "allowed").await?;
        Ok(())
    };
    let build = |client| {
        let controller = Controller::new("operator", client).namespaces([world.namespace()]);
        let operator = operator(controller, "").leader_task("work", task);
        Ok(operator.uses(Right::of::<ConfigMap>(&["create"])))
    };
    let operator = world.install(build).await.unwrap();
    let twice = Running::new(operator.clone().leader_task("work", task));
    assert_says(
        &twice.failure().await,
        ErrorKind::Config,
        &["two of its tasks"],
    );
    let _running = Running::new(operator);
    world.get::<ConfigMap>("allowed").await;
}
