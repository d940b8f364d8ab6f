//! Tasks, manifests, metrics, the inspector and dry runs under `--balance`.

use lapstrake::{Install, TaskContext};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::*;

#[tokio::test]
async fn a_leader_task_runs_on_one_replica_at_a_time_and_a_task_per_shard_on_all() {
    let (world, log) = (World::new().await, leak(Mutex::new(Vec::new())));
    let (pause, per_shard) = (Pause::new(), leak(AtomicUsize::new(0)));
    let start = |name: &'static str| {
        let single = move |cx: TaskContext| async move {
            log.lock().push(format!("{name} starts"));
            cx.stopping().await;
            pause.here().await;
            log.lock().push(format!("{name} ends"));
            Ok(())
        };
        let each = |_| async {
            per_shard.fetch_add(1, SeqCst);
            Ok(())
        };
        let pipeline = world.build(world.controller(), filtered(), mirror).unwrap();
        let operator = pipeline.into_operator().settings(flags(LONG));
        Running::new(
            operator
                .leader_task("single", single)
                .leader_task_per_shard("each", each),
        )
    };
    let first = start("first");
    until("the task", || log.lock().len() == 1).await;
    let second = start("second");
    until("both tasks per shard", || per_shard.load(SeqCst) == 2).await;

    // The first replica keeps the leader's slot, and no other, until its task has ended.
    first.ask_to_stop();
    pause.reached().await;
    let has_kept_one = || async {
        let kept = seats(world.admin()).await.remove(0).1;
        (kept == [0]).then_some(()).ok_or(kept)
    };
    eventually("all other slots to move", has_kept_one)
        .await
        .unwrap();
    assert_eq!(*log.lock(), ["first starts"]);
    pause.release();
    until("the next task", || log.lock().len() == 3).await;
    second.stop().await;
    assert_eq!(
        *log.lock(),
        ["first starts", "first ends", "second starts", "second ends"]
    );
}

#[tokio::test]
async fn the_manifests_roll_and_grant_all_that_balancing_needs() {
    let world = World::new().await;
    let build = |client| {
        let controller = Controller::<Foo>::new("operator", client).owns::<ConfigMap>();
        let operator = controller.build(full_stack(), mirror)?.into_operator();
        Ok(operator.settings(flags(LONG)))
    };
    let operator = world.install(build).await.unwrap();
    let mut install = Install::new("image");
    install.replicas = 3;
    let deployment = documents(&operator.manifests(&install).unwrap())
        .pop()
        .unwrap();
    let args = deployment["spec"]["template"]["spec"]["containers"][0]["args"].to_string();
    assert!(
        args.contains("--balance") && !args.contains("--leader-elect"),
        "{args}"
    );
    assert_eq!(deployment["spec"]["strategy"]["type"], "RollingUpdate");

    install.replicas = 1;
    install.shards = Some(2);
    let error = operator.manifests(&install).unwrap_err();
    assert_says(&error, ErrorKind::Config, &["--balance and --shards"]);

    let running = Running::new(operator);
    world.create("a").await;
    world.served("a").await;
    running.stop().await;
    assert_eq!(world.requests(|request| request.code == Some(403)), [""; 0]);
    assert_eq!(seats(world.admin()).await, []);
}

#[tokio::test]
async fn settings_or_permissions_that_cannot_work_end_start_up_with_the_cause() {
    let world = World::new().await;
    let long_name = format!("--balance --lease-name {}", "a".repeat(250));
    for (line, cause) in [
        ("--balance --shard 0/2", "--balance and --shard"),
        ("--balance --renew-deadline 20s", "two could lead at once"),
        (&long_name, "no room for the number of a replica"),
    ] {
        let error = Replica::usual(world, "first", line).running.failure().await;
        assert_says(&error, ErrorKind::Config, &[cause]);
    }
    let account = Account::new(world).await;
    account
        .grant(world, "leases", &["get", "create", "update"])
        .await;
    let controller = Controller::<Foo>::new("operator", account.client().await);
    let running = launch(world.build(controller, filtered(), mirror), "--balance");
    let error = running.failure().await;
    assert_says(&error, ErrorKind::Forbidden, &["no right to list, patch"]);
}

#[tokio::test]
async fn a_dry_run_covers_every_slot_takes_no_seat_and_keeps_the_labels() {
    let world = World::new().await;
    let names = one_for_each(world);
    let replicas = start_two(world, |name| Replica::usual(world, name, LONG)).await;
    for name in &names {
        world.create(name).await;
        world.served(name).await;
    }
    for replica in replicas {
        replica.running.stop().await;
    }
    world
        .patch::<ConfigMap>(&names[1], json!({"data": {"value": "drift"}}))
        .await;

    let pipeline = world.build(world.controller(), filtered(), mirror).unwrap();
    let operator = pipeline.into_operator().settings(flags(LONG));
    let report = operator.dry_run().await.unwrap().to_string();
    assert!(
        report.contains("drift") && !report.contains(SLOT_LABEL),
        "{report}"
    );
    assert_eq!(
        world.requests(|request| request.resource == "leases"),
        [""; 0]
    );
}

#[tokio::test]
async fn the_metrics_count_the_slots_and_the_inspector_names_the_replica_of_any_primary() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let world = World::new().await;
    let [own, other] = one_for_each(world);
    let line = format!("{LONG} --inspector 127.0.0.1:0");
    let [first, _second] = start_two(world, |name| Replica::usual(world, name, &line)).await;
    world.create(&own).await;
    world.served(&own).await;
    let gauge = r#"lapstrake_slots_served{operator="operator"} 128"#;
    until(gauge, || recorder.handle().render().contains(gauge)).await;

    let (url, namespace) = (first.running.inspector().await, world.namespace());
    let holders: Vec<String> = seats(world.admin())
        .await
        .into_iter()
        .map(|seat| seat.0)
        .collect();
    let object =
        |name| format!("{url}api/object?controller=operator&namespace={namespace}&name={name}");
    let (_, page) = http_get(&object(&own)).await;
    assert_eq!(page.parse::<Value>().unwrap()["replica"], holders[0]);

    let slot = slot_of(namespace, &other);
    let answer = format!(
        "{namespace}/{other} is in slot {slot}, which replica {} serves",
        holders[1]
    );
    assert_eq!(http_get(&object(&other)).await, (404, answer.clone()));
    let (_, overview) = http_get(&format!("{url}api/overview?search={namespace}/{other}")).await;
    let replicas =
        [0, 1].map(|index| json!({"name": holders[index], "slots": 128, "isOwn": index == 0}));
    assert_eq!(
        overview.parse::<Value>().unwrap()["balance"],
        json!({"replicas": replicas, "elsewhere": answer})
    );
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_inspectors_page_lists_the_replicas() {
    let world = World::new().await;
    let line = format!("{LONG} --inspector 127.0.0.1:0");
    let [first, _second] = start_two(world, |name| Replica::usual(world, name, &line)).await;
    let page = browse(&first.running.inspector().await).await;
    assert_eq!(page.matches("128 slots").count(), 2, "{page}");
    assert!(page.contains("(this replica)"), "{page}");
}

#[tokio::test]
async fn an_operator_with_webhooks_and_no_controller_serves_on_all_replicas_and_has_one_leader() {
    use lapstrake::webhook::{Validator, Verdict};

    for line in [LONG, crate::election::LONG] {
        let (world, starts) = (World::new().await, leak(AtomicUsize::new(0)));
        let build = |client| {
            let allow = async |_| Result::<_>::Ok(Verdict::allow());
            let count = |_| async {
                starts.fetch_add(1, SeqCst);
                Ok(())
            };
            let operator = Operator::new("guard", client).settings(flags(line));
            Ok(operator
                .validator(Validator::<Foo>::new("any", allow))
                .leader_task("count", count))
        };
        let mut replicas = Vec::new();
        for _ in 0..2 {
            let running = Running::new(world.install(build).await.unwrap());
            world.wait_for_webhooks(&running.operator).await.unwrap();
            replicas.push(running);
            until("the task", || starts.load(SeqCst) > 0).await;
        }
        assert!(
            replicas
                .iter()
                .all(|replica| replica.operator.health().serves_webhooks)
        );
        assert_eq!(starts.load(SeqCst), 1);
    }
}
