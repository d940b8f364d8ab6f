//! Pollers.

use std::collections::HashMap;

use lapstrake::Poller;

use crate::support::*;

/// Something outside the cluster, with a value for each name.
#[derive(Default)]
struct Outside {
    values: Mutex<HashMap<String, String>>,
    fetched: Mutex<Vec<String>>,
}

impl Outside {
    fn set(&self, name: &str, value: &str) {
        self.values.lock().insert(name.into(), value.into());
    }

    fn fetch(&self, name: &str) -> Result<Option<String>> {
        self.fetched.lock().push(name.into());
        match self.values.lock().get(name).cloned() {
            Some(value) if value == "error" => Err("the service is down".into()),
            Some(value) if value == "panic" => panic!("the client broke"),
            value => Ok(value),
        }
    }

    fn fetches(&self, name: &str) -> usize {
        self.fetched
            .lock()
            .iter()
            .filter(|other| *other == name)
            .count()
    }

    async fn until_fetched_again(&self, name: &str) {
        let before = self.fetches(name);
        until("more polls", || self.fetches(name) > before + 3).await;
    }

    fn each(&'static self) -> Poller<Foo, String> {
        Poller::each("outside", 10 * MS, move |object: Arc<Foo>| async move {
            self.fetch(&object.name_any())
        })
    }
}

async fn show_polled(object: Arc<Foo>, cx: Context) -> Result<Action> {
    show(
        &object,
        &cx,
        cx.polled::<String>()
            .await?
            .map_or("none".into(), |value| value.to_string()),
    )
    .await
}

#[tokio::test]
async fn each_primary_is_polled_while_it_exists_and_triggered_only_by_a_difference() {
    let (world, outside) = (World::new().await, leak(Outside::default()));
    world.start(
        world.controller().polls(outside.each()),
        filtered(),
        show_polled,
    );
    for name in ["a", "b"] {
        world.create(name).await;
        world.shows(name, "none").await;
        for value in ["one", "two"] {
            outside.set(name, value);
            world.shows(name, value).await;
        }
        outside.until_fetched_again(name).await;
        assert_eq!(world.settled_runs(name).await, 3);
    }
    world.delete::<Foo>("a").await;
    world.settle().await;
    outside.until_fetched_again("b").await;
    let before = outside.fetches("a");
    outside.until_fetched_again("b").await;
    assert_eq!(outside.fetches("a"), before);
}

#[tokio::test]
async fn a_failed_fetch_shows_in_health_and_polling_goes_on_also_after_a_restart() {
    let (world, outside) = (World::new().await, leak(Outside::default()));
    let operator = world
        .build(
            world.controller().polls(outside.each()),
            filtered(),
            show_polled,
        )
        .unwrap()
        .into_operator();
    world.create("a").await;
    for (fault, cause) in [
        ("error", "the service is down"),
        ("panic", "the client broke"),
    ] {
        outside.set("a", "before");
        let running = Running::new(operator.clone());
        world.shows("a", "before").await;
        outside.set("a", fault);
        assert!(
            running
                .until_health(cause)
                .await
                .contains("poller outside is out of contact")
        );
        outside.set("a", "after");
        world.shows("a", "after").await;
        running.until_ready().await;
        running.stop().await;
    }
}

#[tokio::test]
async fn a_poll_that_began_before_our_write_does_not_undo_it() {
    let (world, outside, pause) = (World::new().await, leak(Outside::default()), Pause::new());
    let (stall, creates) = (leak(AtomicBool::new(false)), leak(AtomicUsize::new(0)));
    let poller = Poller::<Foo, String>::all("outside", 10 * MS, move || async move {
        let found = outside.fetch("a")?;
        if stall.load(SeqCst) {
            pause.here().await;
        }
        Result::<_>::Ok(
            found
                .map(|value| (Key::new(Some(world.namespace()), "a"), value))
                .into_iter()
                .collect(),
        )
    });
    world.start(
        world.controller().polls(poller),
        filtered(),
        move |object: Arc<Foo>, cx: Context| async move {
            if cx.polled::<String>().await?.is_none() {
                creates.fetch_add(1, SeqCst);
                outside.set("a", "created");
                cx.set_polled(Some("created".to_owned()))?;
            }
            show_polled(object, cx).await
        },
    );
    outside.until_fetched_again("a").await;
    stall.store(true, SeqCst);
    pause.reached().await;
    world.create("a").await;
    world.shows("a", "created").await;
    pause.release();
    outside.until_fetched_again("a").await;
    assert_eq!(
        (world.settled_runs("a").await, creates.load(SeqCst)),
        (1, 1)
    );

    outside.values.lock().clear();
    until("it to be made again", || creates.load(SeqCst) == 2).await;
}
