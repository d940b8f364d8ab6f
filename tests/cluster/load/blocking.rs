//! Reconciles that keep their thread, on purpose or because they have much to do.

use std::sync::mpsc;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::oneshot;

use crate::support::*;

/// An operator on a thread of its own, whose handler blocks that thread until it is let go.
struct Blocked {
    operator: Operator,
    /// The URL of the admin server.
    admin: String,
    /// Dropping this lets the handler go on.
    unblock: mpsc::Sender<()>,
    /// Dropping this stops the operator.
    _stop: oneshot::Sender<()>,
}

impl Blocked {
    async fn start(world: &'static World, line: &'static str) -> Self {
        let config = ControlPlane::shared()
            .await
            .unwrap()
            .config()
            .await
            .unwrap();
        let (unblock, blocked) = mpsc::channel::<()>();
        let blocked = leak(Mutex::new(blocked));
        let (stop, stopped) = oneshot::channel::<()>();
        let (tell, started) = oneshot::channel();
        let run = async move {
            let controller =
                Controller::<Foo>::new("operator", lapstrake::client_for(config).unwrap())
                    .owns::<ConfigMap>()
                    .namespaces([world.namespace()]);
            let pipeline = world.build(controller, filtered(), move |object, cx| async move {
                _ = blocked.lock().recv();
                mirror(object, cx).await
            });
            let namespace = world.namespace();
            let running = launch(
                pipeline,
                &format!("{line} --lease-namespace {namespace} --admin-address 127.0.0.1:0"),
            );
            let line = until_logged("the admin server is listening").await;
            let admin = format!("http://{}", line.rsplit_once("address=").unwrap().1);
            until("it to lead", || running.leads()).await;
            _ = tell.send((running.operator.clone(), admin));
            _ = stopped.await;
        };
        std::thread::spawn(|| {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(run);
        });
        let (operator, admin) = started.await.unwrap();
        world.create("a").await;
        world.until_runs("a", 1).await;
        Self {
            operator,
            admin,
            unblock,
            _stop: stop,
        }
    }

    async fn probe(&self, path: &str) -> (u16, String) {
        http_get(&format!("{}{path}", self.admin)).await
    }
}

#[tokio::test]
async fn the_lease_is_renewed_and_the_probes_answer_while_every_thread_is_blocked() {
    let world = World::new().await;
    let line = crate::election::LONG;
    let blocked = Blocked::start(world, line).await;
    for _ in 0..5 {
        let before = world.get::<Lease>("operator").await.spec;
        let is_renewed = |lease: &Lease| lease.spec != before;
        world.wait_for("operator", is_renewed).await.unwrap();
        assert_eq!(blocked.probe("/healthz").await, (200, "ok\n".into()));
        assert_eq!(blocked.probe("/readyz").await, (200, "ready\n".into()));
    }
    drop(blocked.unblock);
    world.served("a").await;
    assert_eq!(world.runs("a").len(), 1);
}

#[tokio::test]
async fn a_replica_that_stays_blocked_fails_its_probes_and_gives_up_its_lease() {
    let world = World::new().await;
    let line = "--leader-elect --lease-duration 3s --renew-deadline 2s --retry-period 100ms";
    let blocked = Blocked::start(world, line).await;
    let is_dead = || async {
        let (code, text) = blocked.probe("/healthz").await;
        if code == 503 { Ok(text) } else { Err(text) }
    };
    let text = eventually("liveness to fail", is_dead).await.unwrap();
    assert!(text.contains("every thread has been blocked"), "{text}");
    assert_eq!(blocked.probe("/readyz").await.0, 503);
    until("it to resign", || !blocked.operator.health().leading).await;

    drop(blocked.unblock);
    world.served("a").await;
    until("it to be ready", || blocked.operator.health().is_ready()).await;
}

#[tokio::test]
async fn a_warning_names_the_pass_that_blocks() {
    let world = World::new().await;
    world.create("culprit").await;
    world.start(world.controller(), filtered(), |object, cx| async move {
        std::thread::sleep(600 * MS);
        mirror(object, cx).await
    });
    let warning = until_logged("has blocked its thread").await;
    assert!(warning.contains("culprit") && warning.contains("spawn_blocking"));
}

#[tokio::test]
async fn a_pass_lets_other_tasks_run_between_reads_and_writes_that_need_no_request() {
    let world = World::new().await;
    let most_in_a_row = world
        .in_pass(world.controller(), filtered(), |_, cx| async move {
            cx.apply_owned(config_map("child", "same")).await.unwrap();
            let in_a_row = leak(AtomicUsize::new(0));
            let other_task = tokio::spawn(async {
                loop {
                    in_a_row.store(0, SeqCst);
                    tokio::task::yield_now().await;
                }
            });
            let mut most = 0;
            for step in 0..1500 {
                match step / 500 {
                    0 => _ = cx.apply_owned(config_map("child", "same")).await.unwrap(),
                    1 => _ = cx.get::<ConfigMap>("child").await.unwrap(),
                    _ => _ = cx.list::<ConfigMap>().owned().await.unwrap(),
                }
                most = most.max(in_a_row.fetch_add(1, SeqCst));
            }
            other_task.abort();
            Ok(most)
        })
        .await;
    assert_eq!(world.writes().len(), 1);
    assert!(most_in_a_row <= 256, "{most_in_a_row}");
}
