//! Leader election: between operators in this process, between processes, and against client-go.

use std::{process::Stdio, time::Instant};

use k8s_openapi::api::coordination::v1::Lease;
use lapstrake::{Namespaces, testkit::Traffic};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    examples::{example, signal},
    support::*,
};

pub(crate) const SHORT: &str =
    "--leader-elect --lease-duration 4s --renew-deadline 3s --retry-period 100ms";
/// A Lease that no test waits out.
pub(crate) const LONG: &str =
    "--leader-elect --lease-duration 1h --renew-deadline 30m --retry-period 100ms";

/// One of several operators on a Lease, with traffic of its own.
pub(crate) struct Replica {
    pub(crate) running: Running,
    pub(crate) traffic: Traffic,
}

impl Replica {
    pub(crate) async fn start<F: lapstrake::HandlerFuture>(
        world: &'static World,
        line: &str,
        handler: impl Fn(Arc<Foo>, Context) -> F + Send + Sync + 'static,
    ) -> Self {
        let traffic = Traffic::default();
        let controller =
            Controller::<Foo>::new("operator", traffic.wrap(world.admin())).owns::<ConfigMap>();
        let running = launch(
            world.build(
                controller.namespaces([world.namespace()]),
                filtered(),
                handler,
            ),
            line,
        );
        let replica = Self { running, traffic };
        replica.until_more_rounds().await;
        replica
    }

    async fn until_more_rounds(&self) {
        self.until_more_rounds_than(3).await;
    }

    pub(crate) async fn until_more_rounds_than(&self, count: usize) {
        let rounds = || {
            self.traffic
                .requests()
                .iter()
                .filter(|request| request.is("get", "leases"))
                .count()
        };
        let before = rounds();
        until("rounds of the election", || rounds() > before + count).await;
    }

    fn writes(&self) -> usize {
        let is_work = |resource: &str| !matches!(resource, "leases" | "selfsubjectaccessreviews");
        self.traffic
            .requests()
            .iter()
            .filter(|request| request.is_write() && is_work(&request.resource))
            .count()
    }
}

pub(crate) async fn holder(world: &World, name: &str) -> String {
    world
        .get::<Lease>(name)
        .await
        .spec
        .unwrap()
        .holder_identity
        .unwrap_or_default()
}

pub(crate) async fn hold_lease(world: &World, holder: &str) {
    let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 3600, "renewTime": "2001-01-01T00:00:00.000000Z"});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "operator"}, "spec": spec});
    world.apply(&lease).await.unwrap();
}

#[tokio::test]
async fn a_standby_is_ready_runs_nothing_and_goes_by_the_holders_duration_on_its_own_clock() {
    let (world, other) = (World::new().await, World::new().await);
    hold_lease(world, "someone").await;
    other.create("a").await;
    let namespaces = Namespaces::from([world.namespace()]);
    let pipeline = world.build(
        world.controller().namespaces(namespaces.clone()),
        filtered(),
        mirror,
    );
    let running = launch(
        pipeline,
        "--leader-elect --lease-duration 2s --renew-deadline 1s --retry-period 100ms",
    );
    namespaces.set([other.namespace()]).unwrap();
    // That is more than its own duration.
    until("30 rounds", || {
        world.requests(|request| request.is("get", "leases")).len() > 30
    })
    .await;
    running.until_health("ready, standing by").await;
    assert!(world.all_runs().is_empty() && holder(world, "operator").await == "someone");
    hold_lease(world, "").await;
    other.served("a").await;
}

#[tokio::test]
async fn a_leader_that_cannot_renew_cancels_its_passes_before_another_starts() {
    let world = World::new().await;
    let first = Replica::start(world, SHORT, |_, _| {
        std::future::pending::<Result<Action>>()
    })
    .await;
    let second = Replica::start(world, &SHORT.replace("4s", "9s"), mirror).await;
    world.create("a").await;
    world.until_runs("a", 1).await;
    let _hang = first
        .traffic
        .hold_requests(|request| request.resource == "leases");
    world.served("a").await;
    assert!(
        !world.probe.overlapped.load(SeqCst) && !first.running.leads() && second.running.leads()
    );
    first.running.until_health("Lease").await;
}

#[tokio::test]
async fn losing_the_race_for_the_lease_starts_nothing() {
    let world = World::new().await;
    world.create("a").await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("create", "leases"));
    let running = launch(world.build(world.controller(), filtered(), mirror), LONG);
    held.reached().await.unwrap();
    hold_lease(world, "quicker").await;
    held.release();
    until_logged("standing by: quicker leads").await;
    assert!(!running.leads() && world.all_runs().is_empty());
}

#[tokio::test]
async fn after_all_lease_calls_have_hung_exactly_one_leads_again() {
    let world = World::new().await;
    let replicas = [
        Replica::start(world, SHORT, mirror).await,
        Replica::start(world, SHORT, mirror).await,
    ];
    let leaders = || {
        replicas
            .iter()
            .filter(|replica| replica.running.leads())
            .count()
    };
    let hangs = replicas.each_ref().map(|replica| {
        replica
            .traffic
            .hold_requests(|request| request.resource == "leases")
    });
    until("several time-outs", || {
        leaders() == 0 && hangs.iter().all(|hang| hang.hits() > 3)
    })
    .await;
    world.create("a").await;
    drop(hangs);
    world.served("a").await;
    assert_eq!(
        (
            leaders(),
            replicas
                .iter()
                .filter(|replica| replica.writes() > 0)
                .count()
        ),
        (1, 1)
    );
}

#[tokio::test]
async fn on_shutdown_a_leader_drains_while_renewing_and_then_releases() {
    let (world, pause) = (World::new().await, Pause::new());
    let leader = Replica::start(world, LONG, move |object, cx| async move {
        pause.here().await;
        mirror(object, cx).await
    })
    .await;
    let (stopped, standby) = (
        Replica::start(world, LONG, mirror).await,
        Replica::start(world, LONG, mirror).await,
    );
    world.create("a").await;
    pause.reached().await;
    let identity = holder(world, "operator").await;
    stopped.running.ask_to_stop();
    stopped.running.task.await.unwrap().unwrap();
    assert!(
        !stopped
            .traffic
            .requests()
            .iter()
            .any(|request| matches!(request.verb, "update" | "apply"))
    );

    leader.running.ask_to_stop();
    leader.until_more_rounds().await;
    assert_eq!(holder(world, "operator").await, identity);
    // The standby's caches miss the leader's last writes, so it must catch up to know that there is nothing to do.
    let _lag = standby.traffic.hold_events(|_| true);
    pause.release();
    leader.running.stop().await;
    assert_eq!(
        world.until_runs("a", 2).await[1].object["status"]["value"],
        "first"
    );
    until("its pass to end", || {
        world.probe.in_flight.lock().is_empty()
    })
    .await;
    assert_eq!(standby.writes(), 0);
    assert_eq!(
        world
            .get::<Lease>("operator")
            .await
            .spec
            .unwrap()
            .lease_transitions,
        Some(1)
    );
}

#[tokio::test]
async fn a_replica_that_is_stopped_before_its_caches_are_whole_runs_nothing_and_keeps_no_lease() {
    let world = World::new().await;
    world.create("a").await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("list", "configmaps"));
    let running = launch(world.build(world.controller(), filtered(), mirror), LONG);
    held.reached().await.unwrap();
    running.stop().await;
    assert!(world.all_runs().is_empty());
    let _next = Replica::start(world, LONG, mirror).await;
    world.served("a").await;
}

#[tokio::test]
async fn a_replica_waits_while_another_number_of_shards_is_live() {
    let world = World::new().await;
    let old = Replica::start(world, &format!("{LONG} --shard 1/2"), no_handler).await;
    let new = Replica::start(world, &format!("{LONG} --shard 0/3"), no_handler).await;
    assert!(
        until_logged("another number of shards")
            .await
            .contains("operator-1-of-2")
            && !new.running.leads()
    );
    old.running.stop().await;
    until("the new shard to lead", || new.running.leads()).await;
}

#[tokio::test]
async fn of_two_processes_one_reconciles_and_one_that_was_stopped_writes_nothing_when_it_wakes() {
    let (world, plane) = (World::new().await, ControlPlane::shared().await.unwrap());
    world
        .apply(&open_crd("bench.example.com", "Site", &["v1"]))
        .await
        .unwrap();
    let start = || {
        let mut command = example("site");
        command
            .args(SHORT.split(' '))
            .env("KUBECONFIG", plane.kubeconfig())
            .stderr(Stdio::inherit());
        command
            .env("LAPSTRAKE_NAMESPACE", world.namespace())
            .env("LAPSTRAKE_LEASE_NAMESPACE", world.namespace());
        let (mut child, calls) = (command.spawn().unwrap(), leak(AtomicUsize::new(0)));
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let reader = tokio::spawn(async move {
            while lines.next_line().await.unwrap().is_some() {
                calls.fetch_add(1, SeqCst);
            }
        });
        (child, calls, reader)
    };
    let serve = async |html: &str| {
        let site = json!({"apiVersion": "bench.example.com/v1", "kind": "Site", "metadata": {"name": "a"}, "spec": {"html": html, "replicas": 1}});
        world.apply(&site).await.unwrap();
        world
            .wait_for("a", |child: &ConfigMap| {
                json!(child.data)["index.html"] == html
            })
            .await
            .unwrap();
    };
    let (first, first_calls, first_reader) = start();
    serve("one").await;
    let (second, second_calls, _) = start();
    serve("two").await;
    until("its lines", || first_calls.load(SeqCst) == 2).await;
    signal(&first, "STOP").await;
    assert_eq!(second_calls.load(SeqCst), 0);

    serve("three").await;
    signal(&first, "CONT").await;
    serve("four").await;
    signal(&first, "TERM").await;
    first_reader.await.unwrap();
    assert_eq!(first_calls.load(SeqCst), 2);

    let _third = start();
    signal(&second, "KILL").await;
    serve("five").await;
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn client_go_and_we_never_both_lead() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    let world = World::on(&plane).await;
    let first = Replica::start(world, SHORT, mirror).await;
    let ours = holder(world, "operator").await;
    let namespace = format!("--leader-elect-resource-namespace={}", world.namespace());
    let timings = [
        "--leader-elect-lease-duration=5s",
        "--leader-elect-renew-deadline=4s",
        "--leader-elect-retry-period=200ms",
    ];
    let election = [
        "--leader-elect=true",
        "--leader-elect-resource-name=operator",
        &namespace,
    ];
    // A leading manager shows itself by giving the namespace its default account.
    plane
        .start_controller_manager(
            &["serviceaccount-controller"],
            &[timings, election].concat(),
        )
        .unwrap();
    let manager_has_led = async || {
        world
            .find::<k8s_openapi::api::core::v1::ServiceAccount>("default")
            .await
            .is_some()
    };
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(12) {
        first.until_more_rounds().await;
        assert!(holder(world, "operator").await == ours && !manager_has_led().await);
    }

    let hang = first
        .traffic
        .hold_requests(|request| request.resource == "leases");
    world
        .wait_for("operator", |lease: &Lease| {
            json!(lease.spec)["holderIdentity"] != ours
        })
        .await
        .unwrap();
    assert!(!first.running.leads());
    hang.release();
    eventually("the manager to lead", || async {
        manager_has_led().await.then_some(()).ok_or("not yet")
    })
    .await
    .unwrap();
    let (theirs, began) = (holder(world, "operator").await, Instant::now());
    world.create("a").await;
    while began.elapsed() < Duration::from_secs(7) {
        first.until_more_rounds().await;
        assert!(holder(world, "operator").await == theirs && !first.running.leads());
    }
    assert_eq!(first.writes(), 0);
}
