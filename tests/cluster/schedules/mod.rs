//! Schedules against a real API server. The paused clock's tests are in `tests/simulation`.

mod records;

use k8s_openapi::{
    api::batch::v1::Job,
    jiff::{SignedDuration, Timestamp},
};
use lapstrake::layers::{
    retry::Backoff,
    schedule::{Cron, Run as Scheduled, Window},
};

use crate::support::*;

/// A clock that stands still until the test moves it, and the runs that a task has been given.
#[derive(Default)]
struct Bench {
    hours: AtomicUsize,
    runs: Mutex<Vec<Scheduled>>,
    is_failing: AtomicBool,
}

impl Bench {
    fn new() -> &'static Self {
        leak(Self::default())
    }

    /// Returns a layer whose task makes a Job, on the schedule that `expression` finds.
    fn layer_for<K: Object>(&'static self, expression: fn(&K) -> &str) -> ScheduleLayer<K> {
        let schedule = move |object: &K| match expression(object) {
            "" => None,
            "first" => Some(Cron::new("@hourly")),
            expression => Some(Cron::new(expression)),
        };
        let back_up = move |_, run: Scheduled, cx: Context| async move {
            let mut job = batch_job(run.id(), None);
            job.metadata.namespace = Some(cx.client().default_namespace().into());
            self.runs.lock().push(run);
            if self.is_failing.load(SeqCst) {
                anyhow::bail!("the disk is full");
            }
            cx.apply_owned(job).await?;
            Ok(())
        };
        // The clock shows half past the hour, so no timer of the layer's fires during a test.
        let start: Timestamp = "2026-01-01T00:30:00Z".parse().unwrap();
        ScheduleLayer::new()
            .task("backup", schedule, back_up)
            .clock(move || start + SignedDuration::from_hours(self.hours.load(SeqCst) as i64))
    }

    fn layer(&'static self) -> ScheduleLayer<Foo> {
        self.layer_for(|object: &Foo| &object.spec.value)
    }

    /// Starts an operator that has no `FinalizerLayer`.
    fn start(&'static self, world: &'static World) -> Running {
        let stack = filtered()
            .layer(RetryLayer::new().policy(Backoff::new(20 * MS, 100 * MS)))
            .layer(StatusLayer::new().ready_condition())
            .layer(self.layer());
        world.start(world.controller_of(), stack, no_handler)
    }

    /// Moves the clock on, and has `a` reconciled as its timer would.
    async fn pass(&self, world: &World, hours: usize) {
        let hours = self.hours.fetch_add(hours, SeqCst) + hours;
        world.label::<Foo>("a", &hours.to_string()).await;
    }

    /// Returns the hour for which each call of the task was scheduled.
    fn hours_run(&self) -> Vec<i64> {
        let runs = self.runs.lock();
        let hour = |run: &Scheduled| run.scheduled().as_second() / 3600 % 24;
        runs.iter().map(hour).collect()
    }
}

/// Returns a world in which `a` has an hourly schedule that the operator has taken up.
async fn scheduled() -> (&'static World, &'static Bench, Running) {
    let (world, bench) = (World::new().await, Bench::new());
    world.create("a").await;
    let running = bench.start(world);
    world.ready("a").await;
    (world, bench, running)
}

async fn until_jobs(world: &World, count: usize) -> Vec<String> {
    let check = || async {
        let jobs = world.names::<Job>().await;
        (jobs.len() >= count).then_some(jobs).ok_or("not yet")
    };
    eventually("Jobs", check).await.unwrap()
}

#[tokio::test]
async fn the_timer_alone_starts_runs_under_the_derived_permissions() {
    let world = World::new().await;
    // The ids must be names for Jobs, whatever the name of the primary.
    let name = format!("{}.b", "a".repeat(200));
    world.create(&name).await;
    world.edit(&name, "* * * * * *").await;
    let build = |client| {
        let controller = Controller::<Foo>::new("operator", client)
            .uses(Right::of::<Job>(&["get", "create", "patch"]));
        let layer = Bench::new().layer().clock(Timestamp::now);
        let pipeline = controller.build(filtered().layer(layer), no_handler)?;
        Ok(pipeline.into_operator())
    };
    let running = Running::new(world.install(build).await.unwrap());
    let jobs = until_jobs(world, 2).await;
    running.stop().await;
    assert!(
        jobs[0].starts_with("aaa") && jobs[0].len() == 52,
        "{jobs:?}"
    );
}

#[tokio::test]
async fn a_primary_at_rest_makes_no_request_and_a_run_takes_one_reconcile() {
    let (world, bench, _running) = scheduled().await;
    let requests = || world.requests(|request| request.verb != "watch");
    assert_eq!(world.settled_runs("a").await, 1);
    let before = requests();
    bench.pass(world, 0).await;
    assert_eq!(world.settled_runs("a").await, 2);
    assert_eq!(requests(), before);

    bench.pass(world, 1).await;
    assert_eq!(world.settled_runs("a").await, 3);
    assert_eq!(bench.hours_run(), [1]);
}

#[tokio::test]
async fn a_crash_between_the_work_and_the_record_repeats_the_run_and_makes_one_job() {
    let (world, bench, _running) = scheduled().await;
    let held = world.traffic().hold_requests(|request| {
        request.is("apply", "configmaps") && request.body.to_string().contains("succeeded")
    });
    bench.pass(world, 1).await;
    held.reached().await.unwrap();
    world.stop_all();
    until("the crash", || world.probe.in_flight.lock().is_empty()).await;
    held.release();

    bench.start(world);
    world.settle().await;
    let runs = bench.runs.lock().clone();
    assert!(runs.len() == 2 && runs[0] == runs[1], "{runs:?}");
    assert_eq!(world.names::<Job>().await, [runs[0].id()]);
}

#[tokio::test]
async fn a_run_neither_starts_unrecorded_nor_repeats_because_its_success_was_not_recorded() {
    let (world, bench, _running) = scheduled().await;
    let refuse = |word: &'static str| {
        world.traffic().fail(403, move |request| {
            request.is("apply", "configmaps") && request.body.to_string().contains(word)
        })
    };
    let (start, success) = (refuse("started"), refuse("succeeded"));
    bench.pass(world, 1).await;
    until("retries", || start.hits() > 2).await;
    assert!(bench.hours_run().is_empty());
    start.release();
    until("retries", || success.hits() > 2).await;
    success.release();
    world.ready("a").await;
    assert_eq!(bench.hours_run(), [1]);
}

#[tokio::test]
async fn a_failing_task_and_the_runs_that_are_lost_are_reported() {
    let (world, bench, _running) = scheduled().await;
    bench.is_failing.store(true, SeqCst);
    bench.pass(world, 3).await;
    let failure = "task \"backup\" failed in its run for 2026-01-01T03:00:00Z: the disk is full";
    world.says("a", failure).await;
    let missed = "missed its runs from 2026-01-01T01:00:00Z to 2026-01-01T02:00:00Z";
    world.until_event(missed).await;
    world.edit("a", "").await;
    world.ready("a").await;
    world.until_event("gave up its run for 2026-01-01T03").await;
}

#[tokio::test]
async fn an_invalid_schedule_shows_in_ready_and_the_workflow_goes_on() {
    let (world, bench) = (World::new().await, Bench::new());
    let window = |object: &Foo| {
        let zone = object.annotations().get("zone")?;
        Some(Window::new(Cron::new("@daily").in_zone(zone), HOUR))
    };
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("copy", (), |object, ()| {
        config_map("copy", &object.spec.value)
    });
    let layer = bench.layer().window("night", window);
    let handler = async |object: Arc<Foo>, cx: Context| {
        assert!(cx.window("day").is_err());
        show(&object, &cx, cx.window("night")?.to_string()).await
    };
    let stack = full_stack().layer(layer).layer(flow);
    world.start(world.controller_of(), stack, handler);
    world.create("a").await;
    world.ready("a").await;
    world.shows("a", "window \"night\" is open").await;

    world.edit("a", "0 25 * * *").await;
    let ready = world.says("a", "False InvalidSchedule").await;
    let cause = "task \"backup\" cannot run: \"0 25 * * *\" is not a cron expression";
    assert!(ready.contains(cause), "{ready}");
    assert_eq!(value_of(&world.get("copy").await), "0 25 * * *");
    // The handler's own write of the status must not carry the workflow's true `Ready`.
    world.settle().await;
    let before = world.get::<Foo>("a").await.status;
    let sent = world.traffic().requests().len();
    world.label::<Foo>("a", "again").await;
    world.settle().await;
    assert_eq!(world.get::<Foo>("a").await.status, before);
    let later = world.traffic().requests().split_off(sent);
    assert!(!later.iter().any(|request| request.is_write()));

    world.annotate::<Foo>("a", "zone", "Mars/Olympus").await;
    world.edit("a", "@daily").await;
    let cause = "window \"night\" cannot open: \"Mars/Olympus\" is not an IANA time zone";
    world.says("a", cause).await;
    let closed = "window \"night\" is closed, because its schedule is invalid";
    world.shows("a", closed).await;
    world.delete::<Foo>("a").await;
    world.wait_gone::<Foo>("a").await.unwrap();
}

#[tokio::test]
async fn ready_stays_false_through_the_retries_of_a_task_although_the_handler_writes_the_status() {
    let (world, bench) = (World::new().await, Bench::new());
    let mut flow = WorkflowLayer::<Foo>::new();
    flow.apply("copy", (), |_, ()| config_map("copy", ""));
    let stack = full_stack().layer(bench.layer()).layer(flow);
    let handler = async |object: Arc<Foo>, cx: Context| show(&object, &cx, "shown").await;
    world.start(world.controller_of(), stack, handler);
    world.create_ready("a").await;

    bench.is_failing.store(true, SeqCst);
    bench.pass(world, 1).await;
    world.says("a", "the disk is full").await;
    let version = async || world.get::<Foo>("a").await.resource_version();
    let before = version().await;
    let calls = bench.hours_run().len();
    until("retries", || bench.hours_run().len() > calls + 2).await;
    assert_eq!(version().await, before);

    bench.is_failing.store(false, SeqCst);
    world.ready("a").await;
}

#[tokio::test]
async fn ready_shows_a_mistake_and_its_repair_although_nothing_else_maintains_it() {
    let (world, bench) = (World::new().await, Bench::new());
    let start = || {
        let stack = full_stack().layer(bench.layer());
        world.start(world.controller_of(), stack, no_handler)
    };
    world.create("a").await;
    world.edit("a", "0 0 31 4 *").await;
    let running = start();
    world.says("a", "a date that never comes").await;
    running.stop().await;
    world.edit("a", "0 0 30 4 *").await;
    start();
    world.ready("a").await;
}

#[tokio::test]
async fn a_terminating_primary_has_no_runs() {
    let (world, bench, _running) = scheduled().await;
    world.set_finalizers::<Foo>("a", &[FINALIZER]).await;
    world.delete::<Foo>("a").await;
    world.says("a", "Terminating").await;
    bench.pass(world, 1).await;
    world.settle().await;
    assert!(bench.hours_run().is_empty());
}

#[tokio::test]
async fn a_dry_run_names_the_run_that_is_due_and_stores_nothing() {
    let (world, bench, running) = scheduled().await;
    running.stop().await;
    world.create("b").await;
    bench.pass(world, 1).await;
    let before = records::record_of(world, "a").await;
    let stack = filtered().layer(bench.layer());
    let pipeline = world.build(world.controller_of(), stack, no_handler);
    let report = pipeline.unwrap().into_operator().dry_run().await;
    let report = report.unwrap().to_string();
    let deed = "would run task \"backup\" for 2026-01-01T01:00:00Z";
    assert!(report.contains(deed), "{report}");
    assert!(bench.hours_run().is_empty());
    assert_eq!(world.names::<ConfigMap>().await, [before.name_any()]);
    assert_eq!(records::record_of(world, "a").await, before);
}

#[tokio::test]
async fn a_stack_that_could_not_work_is_refused() {
    let (world, bench) = (World::new().await, Bench::new());
    let below = filtered().layer(WorkflowLayer::<Foo>::new());
    let built = world.build(world.controller(), below.layer(bench.layer()), no_handler);
    let cause = "WorkflowLayer is above ScheduleLayer";
    assert_says(&built.unwrap_err(), ErrorKind::Config, &[cause]);

    let twice = bench.layer().window("w", |_| None).window("w", |_| None);
    let built = world.build(world.controller(), filtered().layer(twice), no_handler);
    let cause = "two windows are called \"w\"";
    assert_says(&built.unwrap_err(), ErrorKind::Config, &[cause]);
}
