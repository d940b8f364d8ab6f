//! Fresh changes go ahead of fan-outs and of slow failures.

use kube::runtime::controller::Action as KubeAction;

use crate::support::*;

#[tokio::test]
async fn an_edit_goes_ahead_of_a_fan_out_which_still_reaches_every_primary() {
    let (world, pause) = (World::new().await, Pause::new());
    world.post(config_map("shared", "old")).await;
    let names = (0..40).map(|number| format!("user-{number}"));
    world.create_many(names.chain(["other".into()])).await;
    let controller = world.controller_of::<Foo>().concurrency(1).refers_to(
        Source::<ConfigMap>::new(),
        |object: &Foo| {
            let is_user = object.name_any().starts_with("user");
            is_user.then_some("shared")
        },
    );
    let other_context = leak(Mutex::new(None));
    world.start(
        controller,
        filtered(),
        move |object, cx: Context| async move {
            let shared = cx.get::<ConfigMap>("shared").await?.unwrap();
            if value_of(&shared) == "new" {
                pause.here().await;
            } else if object.name_any() == "other" {
                *other_context.lock() = Some(cx);
            }
            Result::<_>::Ok(Action::Done)
        },
    );
    until("the first passes", || world.all_runs().len() == 41).await;
    let cx = eventually("a context", || async {
        other_context.lock().take().ok_or("none")
    });
    let cx = cx.await.unwrap();

    let change = json!({"data": {"value": "new"}});
    world.patch::<ConfigMap>("shared", change).await;
    pause.reached().await;
    world.edit("other", "edited").await;
    let is_cached = || async {
        let other = cx.get::<Foo>("other").await.unwrap().unwrap();
        (other.spec.value == "edited")
            .then_some(())
            .ok_or("not yet")
    };
    eventually("the edit to arrive", is_cached).await.unwrap();
    pause.release();

    until("the fan-out", || world.all_runs().len() == 82).await;
    assert_eq!(world.all_runs()[42].object["spec"]["value"], "edited");
}

/// Lets 24 primaries fail slowly once, and then hang in their retries. Returns how many workers the
/// retries hold once a healthy primary has been served.
async fn workers_held_by_slow_failures(concurrency: usize, stack_limit: usize) -> usize {
    let (world, retries) = (World::new().await, Pause::new());
    let names = (0..24).map(|number| format!("sick-{number}"));
    world.create_many(names).await;
    let retry = lapstrake::layers::retry::Backoff::new(MS, MS);
    let stack = filtered()
        .layer(RetryLayer::new().policy(retry))
        .concurrency_limit(stack_limit);
    let controller = world.controller().concurrency(concurrency);
    let failures = leak(AtomicUsize::new(0));
    world.start(controller, stack, move |object, cx: Context| async move {
        if !object.name_any().starts_with("sick") {
            return mirror(object, cx).await;
        }
        if cx.attempt() > 0 {
            retries.here().await;
        }
        tokio::time::sleep(600 * MS).await;
        failures.fetch_add(1, SeqCst);
        Err("the webhook timed out".into())
    });
    until("each to fail", || failures.load(SeqCst) == 24).await;
    world.create("healthy").await;
    world.served("healthy").await;
    world.edit("healthy", "edited").await;
    world.served("healthy").await;
    retries.arrivals()
}

#[tokio::test]
async fn slow_failures_hold_half_of_the_workers_and_a_healthy_primary_is_served() {
    assert_eq!(workers_held_by_slow_failures(8, 100).await, 4);
}

#[tokio::test]
async fn slow_failures_hold_half_of_a_limit_in_the_stack() {
    assert_eq!(workers_held_by_slow_failures(16, 8).await, 4);
}

#[tokio::test]
async fn the_latest_answer_of_a_kube_error_policy_replaces_an_earlier_retry() {
    let world = World::new().await;
    let calls = leak(Mutex::new(Vec::<String>::new()));
    let reconcile = move |object: Arc<Foo>, _: Arc<()>| async move {
        calls.lock().push(object.name_any());
        Err::<KubeAction, _>(std::io::Error::other("out of order"))
    };
    // An annotation changes no generation, so it leaves the count of failures and the retry alone.
    let error_policy = |object: Arc<Foo>, _: &std::io::Error, _| match object
        .annotations()
        .get("retry")
        .map(String::as_str)
    {
        None => KubeAction::requeue(HOUR),
        Some("often") => KubeAction::requeue(200 * MS),
        Some(_) => KubeAction::await_change(),
    };
    let pipeline =
        world
            .controller()
            .build_kube(ServiceBuilder::new(), reconcile, error_policy, Arc::new(()));
    let _running = launch(pipeline, "");
    let count = |name: &str| calls.lock().iter().filter(|call| *call == name).count();
    for name in ["a", "clock"] {
        world.create(name).await;
        until("the first failure", || count(name) == 1).await;
        world.annotate::<Foo>(name, "retry", "often").await;
        until("the earlier retries", || count(name) > 3).await;
    }

    world.annotate::<Foo>("a", "retry", "never").await;
    world.create("marker").await;
    until("the watch to catch up", || count("marker") > 0).await;
    let (before, ticks) = (count("a"), count("clock"));
    until("three periods", || count("clock") > ticks + 3).await;
    assert_eq!(count("a"), before);
}
