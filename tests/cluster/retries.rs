//! What happens after a failure.

use lapstrake::layers::retry::{Backoff, permanent};

use crate::support::*;

fn quick() -> RetryLayer {
    RetryLayer::new().policy(Backoff::new(5 * MS, 20 * MS))
}

#[tokio::test]
async fn retries_go_on_until_one_succeeds() {
    let world = World::new().await;
    world
        .run(
            filtered().layer(quick().max_retries(5)),
            move |object, cx| async move {
                if world.runs("a").len() <= 3 {
                    failing(object, cx).await
                } else {
                    mirror(object, cx).await
                }
            },
        )
        .await;
    world.create("a").await;
    world.served("a").await;
    world.settle().await;
    world.label::<Foo>("a", "yes").await;
    world.settle().await;
    assert_eq!(world.attempts("a"), [0, 1, 2, 3, 0]);
}

#[tokio::test]
async fn retries_stop_at_the_maximum_and_each_failure_is_logged_once() {
    let world = World::new().await;
    world
        .run(ServiceBuilder::new().layer(quick().max_retries(3)), failing)
        .await;
    world.create("a").await;
    until_logged("no further retry").await;
    world.settle().await;
    assert_eq!(world.attempts("a"), [0, 1, 2, 3]);
    assert_eq!(logged("out of order").len(), 4);
}

#[tokio::test]
async fn a_programs_own_flag_sets_its_retries_beside_the_operators_settings() {
    #[derive(clap::Parser)]
    struct Program {
        #[arg(long)]
        retries: u32,
        #[command(flatten)]
        settings: lapstrake::Settings,
    }
    let (world, program) = (
        World::new().await,
        Program::parse_from(["operator", "--retries=2", "--concurrency=1"]),
    );
    let pipeline = world.build(
        world.controller(),
        ServiceBuilder::new().layer(quick().max_retries(program.retries)),
        failing,
    );
    let _running = Running::new(pipeline.unwrap().into_operator().settings(program.settings));
    world.create("a").await;
    until_logged("no further retry").await;
    world.settle().await;
    assert_eq!(world.attempts("a"), [0, 1, 2]);
}

#[tokio::test]
async fn edits_run_at_once_during_a_long_delay_and_start_the_count_afresh() {
    let world = World::new().await;
    world
        .run(
            ServiceBuilder::new().layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR))),
            failing,
        )
        .await;
    world.create("a").await;
    for n in 1..=5 {
        world.until_runs("a", n).await;
        world.edit("a", &format!("edit {n}")).await;
    }
    world.settle().await;
    assert_eq!(world.attempts("a"), [0; 6]);
}

#[tokio::test]
async fn an_edit_starts_the_count_afresh_for_a_kind_with_no_generation() {
    let world = World::new().await;
    let stack = ServiceBuilder::new().layer(RetryLayer::new().policy(Backoff::new(HOUR, HOUR)));
    world.start(world.controller_of::<ConfigMap>(), stack, |_, _| async {
        Result::<Action>::Err("out of order".into())
    });
    world.post(config_map("a", "first")).await;
    world.until_runs("a", 1).await;
    world.label::<ConfigMap>("a", "yes").await;
    world.until_runs("a", 2).await;
    world
        .patch::<ConfigMap>("a", json!({"data": {"value": "second"}}))
        .await;
    world.until_runs("a", 3).await;
    assert_eq!(world.attempts("a"), [0, 1, 0]);
}

#[tokio::test]
async fn child_events_neither_use_up_retries_nor_inflate_the_delay() {
    let (world, asked) = (World::new().await, leak(Mutex::new(Vec::new())));
    let policy = move |retry, _: &_| {
        asked.lock().push(retry);
        Some(HOUR)
    };
    world
        .run(
            ServiceBuilder::new().layer(RetryLayer::new().policy(policy).max_retries(3)),
            |object, cx| async move {
                cx.apply_owned(config_map("a", "fixed")).await?;
                failing(object, cx).await
            },
        )
        .await;
    world.create("a").await;
    world.get::<ConfigMap>("a").await;
    for n in 0..50 {
        let before = world.runs("a").len();
        world.label::<ConfigMap>("a", &n.to_string()).await;
        world.until_runs("a", before + 1).await;
    }
    world.settle().await;
    assert_eq!(world.attempts("a").iter().max(), Some(&1));
    assert_eq!(asked.lock().iter().max(), Some(&2));
}

#[tokio::test]
async fn the_maximum_interval_brings_passes_after_the_retries_ran_out() {
    let (world, broken) = (World::new().await, leak(AtomicBool::new(true)));
    world.start(
        world.controller().max_interval(50 * MS),
        ServiceBuilder::new().layer(quick().max_retries(1)),
        move |object, cx| async move {
            if broken.load(SeqCst) {
                failing(object, cx).await
            } else {
                mirror(object, cx).await
            }
        },
    );
    world.create("a").await;
    world.until_runs("a", 6).await;
    assert_eq!(world.attempts("a")[..6], [0, 1, 2, 2, 2, 2]);
    broken.store(false, SeqCst);
    world.served("a").await;
}

#[tokio::test]
async fn a_permanent_error_waits_for_a_change() {
    let world = World::new().await;
    world
        .run(
            ServiceBuilder::new().layer(RetryLayer::new().policy(|_, _: &_| Some(Duration::ZERO))),
            |object, _| async move {
                anyhow::ensure!(
                    object.spec.value != "first",
                    permanent("that value is not allowed")
                );
                Ok(Action::Done)
            },
        )
        .await;
    world.create("a").await;
    assert_eq!(world.settled_runs("a").await, 1);
    assert_eq!(
        logged("permanent failure: that value is not allowed").len(),
        1
    );
    world.edit("a", "second").await;
    assert_eq!(world.settled_runs("a").await, 2);
}

#[tokio::test]
async fn a_time_out_above_the_retry_layer_is_retried_by_it() {
    let world = World::new().await;
    world
        .run(
            ServiceBuilder::new().timeout(20 * MS).layer(quick()),
            |_, _| std::future::pending::<Result<Action>>(),
        )
        .await;
    world.create("a").await;
    world.until_runs("a", 3).await;
    assert_eq!(world.attempts("a")[..3], [0, 1, 2]);
    assert_eq!(logged("no layer set a retry"), [""; 0]);
}

#[tokio::test]
async fn a_failure_that_no_layer_handles_is_logged_with_its_retry() {
    let world = World::new().await;
    world.run(ServiceBuilder::new(), failing).await;
    world.create("a").await;
    let line = until_logged("no layer set a retry").await;
    assert!(
        ["WARN", "60s", "out of order", "/a"]
            .iter()
            .all(|part| line.contains(part)),
        "{line}"
    );
}
