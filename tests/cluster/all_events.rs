//! All-events mode: the handler sees every phase, and keeps its own finalizer.

use lapstrake::layers::retry::Backoff;

use crate::support::*;

const FOREIGN: &str = "other.example.com/hold";

#[derive(Default)]
struct Script {
    phases: Mutex<Vec<(String, Phase)>>,
    /// How many more passes fail, of those that are not live.
    failures: AtomicUsize,
}

impl Script {
    async fn start(retry: RetryLayer) -> (&'static World, &'static Self) {
        let (world, script) = (World::new().await, leak(Self::default()));
        world.start(
            world.controller().all_events(),
            filtered().layer(retry),
            move |object, cx| script.handle(object, cx),
        );
        (world, script)
    }

    async fn handle(&self, object: Arc<Foo>, cx: Context) -> Result<Action> {
        self.phases.lock().push((object.name_any(), cx.phase()));
        let (wanted, held) = (
            object.spec.value == "first",
            object.finalizers().contains(&FINALIZER.into()),
        );
        match cx.phase() {
            Phase::Live if wanted && !held => {
                _ = cx
                    .patch(&object, |it| it.finalizers_mut().push(FINALIZER.into()))
                    .await?
            }
            Phase::Live => {}
            _ if self
                .failures
                .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
                .is_ok() =>
            {
                return Err("not now".into());
            }
            Phase::Terminating if held => {
                _ = cx
                    .patch(&object, |it| {
                        it.finalizers_mut().retain(|name| name != FINALIZER)
                    })
                    .await?
            }
            _ => {}
        }
        Ok(Action::Done)
    }

    fn phases(&self, name: &str) -> Vec<Phase> {
        self.phases
            .lock()
            .iter()
            .filter(|(other, _)| other == name)
            .map(|(_, phase)| *phase)
            .collect()
    }
}

fn quickly() -> RetryLayer {
    RetryLayer::new().policy(Backoff::new(MS, MS))
}

#[tokio::test]
async fn the_handler_sees_each_phase_and_chooses_which_primaries_get_a_finalizer() {
    let (world, script) = Script::start(quickly()).await;
    world.create("held").await;
    world.post(Foo::new("free", FooSpec::default())).await;
    world.settle().await;
    assert_eq!(world.get::<Foo>("held").await.finalizers(), [FINALIZER]);
    assert!(world.get::<Foo>("free").await.finalizers().is_empty());
    for name in ["held", "free"] {
        world.delete::<Foo>(name).await;
        world.wait_gone::<Foo>(name).await.unwrap();
    }
    world.settle().await;
    assert_eq!(
        script.phases("held"),
        [Phase::Live, Phase::Terminating, Phase::Gone]
    );
    assert_eq!(script.phases("free"), [Phase::Live, Phase::Gone]);
}

#[tokio::test]
async fn a_failed_last_pass_is_retried_also_when_a_namesake_has_come() {
    let (world, script) =
        Script::start(RetryLayer::new().policy(Backoff::new(50 * MS, 50 * MS))).await;
    let free = || world.post(Foo::new("a", FooSpec::default()));
    free().await;
    world.settle().await;
    script.failures.store(2, SeqCst);
    world.delete::<Foo>("a").await;
    free().await;
    world.until_runs("a", 5).await;
    world.settle().await;
    let count = |phase| {
        script
            .phases("a")
            .iter()
            .filter(|other| **other == phase)
            .count()
    };
    assert_eq!((count(Phase::Live), count(Phase::Gone)), (2, 3));
}

#[tokio::test]
async fn the_loss_of_a_foreign_finalizer_brings_exactly_the_last_pass() {
    let (world, script) = Script::start(quickly()).await;
    world.create("a").await;
    world.settle().await;
    world
        .set_finalizers::<Foo>("a", &[FINALIZER, FOREIGN])
        .await;
    world.delete::<Foo>("a").await;
    world
        .wait_for("a", |object: &Foo| object.finalizers() == [FOREIGN])
        .await
        .unwrap();
    let before = world.settled_runs("a").await;
    world.set_finalizers::<Foo>("a", &[]).await;
    world.settle().await;
    assert_eq!(script.phases("a")[before..], [Phase::Gone]);
}

#[tokio::test]
async fn while_it_terminates_an_event_runs_at_once_during_the_retries_and_after_them() {
    for retry in [
        RetryLayer::new().policy(Backoff::new(HOUR, HOUR)),
        quickly().max_retries(0),
    ] {
        let (world, script) = Script::start(retry).await;
        world.create("a").await;
        world.settle().await;
        script.failures.store(2, SeqCst);
        world.delete::<Foo>("a").await;
        assert_eq!(world.settled_runs("a").await, 2);
        world.label::<Foo>("a", "one").await;
        assert_eq!(world.settled_runs("a").await, 3);
        world.label::<Foo>("a", "two").await;
        world.wait_gone::<Foo>("a").await.unwrap();
        assert_eq!(world.attempts("a")[..4], [0, 0, 1, 1]);
    }
}

#[tokio::test]
async fn retries_of_a_terminating_primary_go_on_after_an_event() {
    let (world, script) =
        Script::start(RetryLayer::new().policy(Backoff::new(100 * MS, 100 * MS))).await;
    world.create("a").await;
    world.settle().await;
    script.failures.store(5, SeqCst);
    world.delete::<Foo>("a").await;
    world.until_runs("a", 2).await;
    world.label::<Foo>("a", "between").await;
    world.wait_gone::<Foo>("a").await.unwrap();
}
