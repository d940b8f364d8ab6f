//! tower's layers, users' layers, and the order of a stack.

use std::task::{self, Poll};

use lapstrake::{BoxError, Declaration, Handler};
use tokio::sync::Semaphore;
use tower::{
    limit::GlobalConcurrencyLimitLayer,
    timeout::TimeoutLayer,
    util::{BoxCloneSyncServiceLayer, BoxLayer},
};

use crate::support::*;

fn pausing(
    pause: &'static Pause,
) -> impl Fn(Arc<Foo>, Context) -> lapstrake::PassFuture + Send + Sync {
    move |_, _| {
        Box::pin(async move {
            pause.here().await;
            Ok(Action::Done)
        })
    }
}

#[tokio::test]
async fn a_concurrency_limit_holds_passes_back_and_they_then_see_the_latest_state() {
    let (world, pause) = (World::new().await, Pause::new());
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .concurrency_limit(2)
        .layer(from_fn(|req, next: Next<Foo>| next.run(req)));
    world.run(stack, pausing(pause)).await;
    let watch = world
        .mark_primaries()
        .await
        .watches(&lapstrake::Kind::of::<Foo>(), None)
        .remove(0);
    for name in ["a", "b", "c"] {
        world.create(name).await;
    }
    world.edit("c", "while it waited").await;
    let edited = world.get::<Foo>("c").await.resource_version().unwrap();
    until("the edit to arrive", || {
        watch.position() >= edited.as_str().into()
    })
    .await;
    assert_eq!(pause.arrivals(), 2);
    pause.release();
    assert_eq!(world.settled_runs("c").await, 1);
    assert_eq!(
        world.runs("c")[0].object["spec"]["value"],
        "while it waited"
    );
}

#[tokio::test]
async fn no_permit_is_held_while_idle() {
    let (world, permits) = (World::new().await, Arc::new(Semaphore::new(1)));
    let limit = GlobalConcurrencyLimitLayer::with_semaphore(permits.clone());
    world
        .run(
            ServiceBuilder::new()
                .layer(RateLimitLayer::new(1, HOUR))
                .layer(limit),
            no_handler,
        )
        .await;
    let watch = world
        .mark_primaries()
        .await
        .watches(&lapstrake::Kind::of::<Foo>(), None)
        .remove(0);
    world.create("deferred").await;
    world.until_runs("deferred", 1).await;
    world.edit("deferred", "second").await;
    world.settle().await;
    assert_eq!(permits.available_permits(), 1);

    // An object that is deleted while the controller waits for a permit.
    let taken = permits.acquire().await.unwrap();
    let key = lapstrake::Key::new(Some(world.namespace()), "brief");
    world.create("brief").await;
    until("its creation to arrive", || watch.get(&key).is_some()).await;
    world.delete::<Foo>("brief").await;
    until("its deletion to arrive", || watch.get(&key).is_none()).await;
    drop(taken);
    until("the permit to be free", || permits.available_permits() == 1).await;
    assert_eq!(world.settled_runs("brief").await, 0);
}

#[tokio::test]
async fn what_load_shed_refuses_is_retried() {
    let (world, pause) = (World::new().await, Pause::new());
    let retry = RetryLayer::new().policy(|_, _: &_| Some(10 * MS));
    world
        .run(
            ServiceBuilder::new()
                .layer(retry)
                .load_shed()
                .concurrency_limit(1),
            pausing(pause),
        )
        .await;
    world.create("a").await;
    pause.reached().await;
    world.create("b").await;
    until_logged("service overloaded").await;
    pause.release();
    assert!(world.until_runs("b", 1).await[0].attempt > 0);
}

#[tokio::test]
async fn buffer_boxing_and_optional_layers_work_in_a_stack() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .boxed_clone()
        .layer(TraceLayer::new())
        .option_layer(Some(RetryLayer::new()))
        .option_layer(None::<TimeoutLayer>)
        .buffer(4)
        .layer(BoxLayer::new(tower::limit::RateLimitLayer::new(100, MS)))
        .layer(BoxCloneSyncServiceLayer::new(FinalizerLayer::new(
            FINALIZER,
        )));
    world.run(stack, mirror).await;
    world.create("a").await;
    assert_eq!(world.served("a").await.finalizers(), [FINALIZER]);
}

#[tokio::test]
async fn a_span_describes_the_pass_and_a_failure_is_one_line_with_its_causes() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(RetryLayer::new().policy(|_, _: &_| Some(MS)))
        .map_err(|error: BoxError| anyhow::Error::from_boxed(error).context("mapped"));
    world
        .run(stack, |_, cx: Context| async move {
            anyhow::ensure!(
                cx.attempt() > 0,
                anyhow::anyhow!("root cause").context("middle")
            );
            Ok(Action::Done)
        })
        .await;
    let created = world.create("a").await;
    let done = until_logged("outcome=\"done\"").await;
    let (namespace, uid) = (world.namespace(), created.uid().unwrap());
    let fields = format!(
        "controller=\"operator\" api_version=\"test.example.com/v1\" kind=\"Foo\" namespace=\"{namespace}\" name=\"a\" uid=\"{uid}\" generation=1"
    );
    assert!(
        done.contains(&format!("pass{{{fields} triggers=timer attempt=1")),
        "{done}"
    );

    let failures = logged("WARN");
    assert!(
        failures.len() == 1 && failures[0].contains("mapped: middle: root cause"),
        "{failures:?}"
    );
    assert!(
        failures[0].contains(&format!("triggers=Foo {namespace}/a changed"))
            && failures[0].contains("outcome=\"failed\"")
    );
}

#[tokio::test]
async fn a_layer_that_panics_fails_only_that_pass() {
    let world = World::new().await;
    let stack = ServiceBuilder::new().map_request(|req: Request<Foo>| {
        assert_ne!(req.object().name_any(), "bad", "a bug in a layer");
        req
    });
    launch(world.controller().build(stack, mirror), "");
    world.create("bad").await;
    until_logged("a bug in a layer").await;
    world.create("good").await;
    world.served("good").await;
}

#[tokio::test]
async fn an_error_from_poll_ready_ends_the_controller() {
    #[derive(Clone)]
    struct Broken;

    impl tower::Service<Request<Foo>> for Broken {
        type Response = Action;
        type Error = &'static str;
        type Future = std::future::Pending<Result<Action, &'static str>>;

        fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), &'static str>> {
            Poll::Ready(Err("worn out"))
        }

        fn call(&mut self, _: Request<Foo>) -> Self::Future {
            unreachable!("called without being ready")
        }
    }

    let world = World::new().await;
    world.create("a").await;
    let error = launch(world.controller().build_service(Broken), "")
        .failure()
        .await;
    assert_eq!(
        format!("{error:?}"),
        "cannot run controller operator: its stack has failed: worn out"
    );
}

#[tokio::test]
async fn writes_and_reads_meet_the_layers_from_the_handler_outward() {
    let (world, met) = (World::new().await, leak(Mutex::new(Vec::new())));
    let tap = |name: &'static str| {
        from_fn(move |mut req: Request<Foo>, next: Next<Foo>| {
            req.wrap_writes(move |write, inner| {
                met.lock().push(format!("{name} {}", write.body().verb()));
                inner.send(write)
            });
            req.wrap_reads(move |read, inner| {
                met.lock().push(format!("{name} {}", read.kind()));
                inner.send(read)
            });
            next.run(req)
        })
    };
    let stack = ServiceBuilder::new()
        .layer(tap("outer"))
        .layer(tap("inner"));
    world
        .in_pass(world.controller(), stack, |_, cx| async move {
            cx.get::<Foo>("a").await?;
            Ok(cx.create(config_map("a", "")).await?)
        })
        .await;
    assert_eq!(
        *met.lock(),
        ["inner Foo", "outer Foo", "inner create", "outer create"]
    );
}

#[tokio::test]
async fn a_harmful_order_is_refused_with_the_reason_and_the_mend_also_through_buffer_and_boxing() {
    let world = World::new().await;
    let stack = ServiceBuilder::new()
        .layer(FinalizerLayer::new(FINALIZER))
        .buffer(1)
        .layer(BoxLayer::new(RetryLayer::new()));
    assert_eq!(
        world
            .controller()
            .build(stack, no_handler)
            .unwrap_err()
            .to_string(),
        "FinalizerLayer is above RetryLayer, so its failures would escape the retry policy; \
         add RetryLayer to the ServiceBuilder before FinalizerLayer"
    );
}

#[tokio::test]
async fn a_users_layer_declares_rules_as_the_built_in_ones_do() {
    let world = World::new().await;
    let layer = |rules| from_fn(|req, next: Next<Foo>| next.run(req)).declare(rules);
    let audit = || Declaration::new("audit");
    let build = |rules| {
        world.controller().build(
            ServiceBuilder::new()
                .layer(RetryLayer::new())
                .layer(layer(rules)),
            no_handler,
        )
    };
    assert!(
        build(
            audit()
                .below("RetryLayer", "")
                .needs_above("RetryLayer", "")
                .above("TraceLayer", "")
        )
        .is_ok()
    );
    for (rules, message) in [
        (
            audit().above("RetryLayer", "it is blind"),
            "RetryLayer is above audit, so it is blind; add audit to",
        ),
        (
            audit().needs_above("TraceLayer", "it is mute"),
            "audit has no TraceLayer above it, so it is mute; add TraceLayer to",
        ),
    ] {
        assert!(build(rules).unwrap_err().to_string().starts_with(message));
    }
}

#[tokio::test]
async fn a_finished_service_runs_and_its_order_is_checked_by_the_first_pass() {
    let world = World::new().await;
    let (retry, finalizer) = (RetryLayer::new(), FinalizerLayer::new(FINALIZER));
    let good = ServiceBuilder::new()
        .layer(retry.clone())
        .layer(finalizer.clone())
        .service(Handler::new(mirror));
    let running = launch(world.controller().build_service(good), "");
    world.create("a").await;
    assert_eq!(world.served("a").await.finalizers(), [FINALIZER]);
    running.stop().await;

    let harmful = ServiceBuilder::new()
        .layer(finalizer)
        .layer(retry)
        .service(Handler::new(mirror));
    let error = launch(world.controller().build_service(harmful), "")
        .failure()
        .await;
    assert!(
        error.kind() == ErrorKind::Config
            && error
                .to_string()
                .starts_with("FinalizerLayer is above RetryLayer")
    );
}

#[tokio::test]
async fn each_harmful_order_of_the_built_in_layers_is_refused() {
    let world = World::new().await;
    macro_rules! refusal {
        ($($layer:expr),+) => {
            world.controller().build(ServiceBuilder::new()$(.layer($layer))+, no_handler).unwrap_err().to_string()
        };
    }
    let (cache, filter, limit) = (ReadAfterWriteLayer::new, OwnEventsLayer::new, || {
        RateLimitLayer::new(1, HOUR)
    });
    let (status, finalizer) = (StatusLayer::<Foo>::new, || {
        FinalizerLayer::<Foo>::new(FINALIZER)
    });
    for (message, start) in [
        (
            refusal!(filter()),
            "OwnEventsLayer has no ReadAfterWriteLayer above it",
        ),
        (
            refusal!(filter(), cache()),
            "OwnEventsLayer has no ReadAfterWriteLayer above it",
        ),
        (
            refusal!(cache(), limit(), filter()),
            "RateLimitLayer is above OwnEventsLayer",
        ),
        (
            refusal!(status(), cache()),
            "StatusLayer is above ReadAfterWriteLayer",
        ),
        (
            refusal!(status(), RetryLayer::new()),
            "StatusLayer is above RetryLayer",
        ),
        (
            refusal!(cache(), finalizer(), filter()),
            "FinalizerLayer is above OwnEventsLayer",
        ),
        (
            refusal!(finalizer(), limit()),
            "FinalizerLayer is above RateLimitLayer",
        ),
    ] {
        assert!(message.starts_with(start), "{message}");
    }
}
