//! The record of runs survives other writers, and no copy is taken for it.

use super::*;

/// Waits for a record whose name starts with that of `primary`.
pub(super) async fn record_of(world: &World, primary: &str) -> ConfigMap {
    let prefix = format!("{primary}-schedule-");
    let find = || async {
        let mut names = world.names::<ConfigMap>().await.into_iter();
        names.find(|name| name.starts_with(&prefix)).ok_or("none")
    };
    let name = eventually("a record", find).await.unwrap();
    world.get(&name).await
}

#[tokio::test]
async fn a_restored_primary_starts_afresh_and_leaves_the_restored_record_alone() {
    let (world, bench, running) = scheduled().await;
    running.stop().await;
    let (primary, record) = (world.get::<Foo>("a").await, record_of(world, "a").await);
    world.delete::<Foo>("a").await;
    world.delete::<ConfigMap>(&record.name_any()).await;
    world.post(backup_of(&primary)).await;
    let restored = world.post(backup_of(&record)).await;

    bench.pass(world, 2).await;
    bench.start(world);
    world.ready("a").await;
    bench.pass(world, 1).await;
    world.settle().await;
    assert_eq!(bench.hours_run(), [3]);
    assert_eq!(world.get::<ConfigMap>(&record.name_any()).await, restored);
}

#[tokio::test]
async fn another_primarys_object_under_the_records_name_is_not_overwritten() {
    let (world, bench, running) = scheduled().await;
    running.stop().await;
    let name = record_of(world, "a").await.name_any();
    world.delete::<ConfigMap>(&name).await;
    let squatter = world.post(config_map(&name, "mine")).await;
    bench.start(world);
    world.says("a", "not written for this primary").await;
    assert_eq!(world.get::<ConfigMap>(&name).await, squatter);
    world.delete::<ConfigMap>(&name).await;
    world.ready("a").await;
}

#[tokio::test]
async fn a_stripped_record_is_repaired_and_a_damaged_or_deleted_one_starts_afresh() {
    let (world, bench, running) = scheduled().await;
    running.stop().await;
    let record = record_of(world, "a").await;
    let name = &record.name_any();
    let stripped = json!({"metadata": {"labels": null, "ownerReferences": null}});
    world.patch::<ConfigMap>(name, stripped).await;
    bench.pass(world, 1).await;
    bench.start(world);
    world.settle().await;
    let repaired: ConfigMap = world.get(name).await;
    assert_eq!(repaired.owner_references(), record.owner_references());
    assert_eq!(repaired.labels(), record.labels());

    let damage = json!({"data": {"tasks": "{"}});
    world.patch::<ConfigMap>(name, damage).await;
    world.until_event("ScheduleReset").await;
    world.delete::<ConfigMap>(name).await;
    record_of(world, "a").await;
    bench.pass(world, 1).await;
    world.settle().await;
    assert_eq!(bench.hours_run(), [1, 2]);
}

#[tokio::test]
async fn a_cache_that_lags_behind_the_record_repeats_no_run() {
    let (world, bench) = (World::new().await, Bench::new());
    world.create("a").await;
    let stack = ServiceBuilder::new().layer(bench.layer());
    world.start(world.controller_of(), stack, no_handler);
    record_of(world, "a").await;
    world.settle().await;
    let _held = world
        .traffic()
        .hold_events(|request| request.resource == "configmaps");
    bench.pass(world, 1).await;
    until_jobs(world, 1).await;
    let runs = world.runs("a").len();
    world.label::<Foo>("a", "again").await;
    world.until_runs("a", runs + 1).await;
    until("its end", || world.probe.in_flight.lock().is_empty()).await;
    assert_eq!(bench.hours_run(), [1]);
    assert!(!world.writes().iter().any(|write| write.ends_with("409")));
}

#[tokio::test]
async fn of_two_replicas_that_have_read_the_same_record_only_one_starts_the_run() {
    let (world, bench, _running) = scheduled().await;
    let held = world
        .traffic()
        .hold_requests(|request| request.is("apply", "configmaps"));
    bench.pass(world, 1).await;
    held.reached().await.unwrap();
    let rival = Controller::<Foo>::new("operator", world.admin()).namespaces([world.namespace()]);
    let rival = launch(rival.build(filtered().layer(bench.layer()), no_handler), "");
    until_jobs(world, 1).await;
    rival.stop().await;
    held.release();
    world.settle().await;
    world.ready("a").await;
    assert_eq!(bench.hours_run(), [1]);
}

#[derive(
    kube::CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
)]
#[kube(group = "schedules.example.com", version = "v1", kind = "Planet")]
struct PlanetSpec {
    schedule: String,
}

#[tokio::test]
async fn a_cluster_scoped_primary_has_its_record_in_the_operators_namespace() {
    let world = World::new().await;
    let build = |client| {
        let controller = Controller::<Planet>::new("operator", client)
            .uses(Right::of::<Job>(&["get", "create", "patch"]));
        let layer = Bench::new().layer_for(|planet: &Planet| &planet.spec.schedule);
        let stack = filtered().layer(layer.clock(Timestamp::now));
        let pipeline = controller.build(stack, no_handler)?;
        Ok(pipeline.into_operator().crd(Planet::crd()))
    };
    let running = Running::new(world.install(build).await.unwrap());
    let schedule = "* * * * * *".into();
    let planet = Planet::new("earth", PlanetSpec { schedule });
    world.apply(&json!(planet)).await.unwrap();
    until_jobs(world, 2).await;
    running.stop().await;
    let record = record_of(world, "earth").await;
    assert_eq!(record.owner_references()[0].name, "earth");
}

#[tokio::test]
async fn each_task_has_its_own_progress_and_its_own_counts() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (world, bench) = (World::new().await, Bench::new());
    let fail = async |_, _, _| Err("out of order");
    let layer = bench
        .layer()
        .task("failing", |_| Some(Cron::new("@hourly")), fail)
        .task("invalid", |_| Some(Cron::new("hourly")), fail);
    world.create("a").await;
    world.start(world.controller_of(), full_stack().layer(layer), no_handler);
    world.says("a", "task \"invalid\" cannot run").await;
    bench.pass(world, 2).await;
    world.says("a", "task \"failing\" failed").await;
    world.until_runs("a", world.runs("a").len() + 3).await;
    assert_eq!(bench.hours_run(), [2]);

    let served = recorder.handle().render();
    let count = |task: &str, outcome: &str| -> u32 {
        let labels = format!("task=\"{task}\",outcome=\"{outcome}\"}} ");
        let line = served.lines().find_map(|line| line.split_once(&labels));
        line.expect(&served).1.parse().unwrap()
    };
    assert_eq!(
        [count("backup", "done"), count("backup", "skipped")],
        [1, 1]
    );
    assert!(count("failing", "failed") >= 3 && count("backup", "failed") == 0);
}
