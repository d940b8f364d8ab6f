//! Tests of the queue by example, and the helpers that they share with the property test.

mod fairness;
mod model;

use serde_json::json;

use super::*;
use crate::object::Kind;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const CONFIG: QueueConfig = QueueConfig {
    concurrency: 2,
    debounce: Duration::ZERO,
    max_interval: HOUR,
    all_events: false,
};

fn object(name: &str, uid: &str, generation: u64) -> Snapshot {
    let json = json!({
        "metadata": {"name": name, "uid": uid, "generation": generation, "resourceVersion": "1"}
    });
    Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &json.to_string()).unwrap()
}

/// Returns the trigger for a secondary that changed to this resourceVersion.
fn change(version: u64) -> Trigger {
    Trigger::Changed {
        target: object("child", "c", 1).target().clone(),
        version: version.to_string().as_str().into(),
    }
}

/// A queue, and a clock that the test moves by hand.
struct Bench {
    queue: Queue,
    now: Instant,
}

impl Bench {
    fn new(config: QueueConfig) -> Self {
        Self {
            queue: Queue::new(config, 0),
            now: Instant::now(),
        }
    }

    /// Creates a queue with one primary, called `a`, that has been triggered once.
    fn with_one(config: QueueConfig) -> Self {
        let mut bench = Self::new(config);
        bench.put("a", "1", 1, Lane::Fresh);
        bench
    }

    /// Creates or updates a primary, and triggers it.
    fn put(&mut self, name: &str, uid: &str, generation: u64, lane: Lane) {
        self.queue.observe(&object(name, uid, generation), self.now);
        self.queue
            .trigger(&Key::new(None, name), Trigger::Relisted, lane, self.now);
    }

    /// Triggers the primary called `a`.
    fn trigger(&mut self, trigger: Trigger) {
        self.queue
            .trigger(&Key::new(None, "a"), trigger, Lane::Fresh, self.now);
    }

    fn start(&mut self) -> Option<Started> {
        self.queue.advance(self.now);
        self.queue.start(self.now)
    }

    fn finish(&mut self, started: Started, result: Result<Action, RetryDecision>) {
        let ending = Ending {
            result,
            wake_at: None,
        };
        self.queue.finish(started, ending, self.now);
    }

    /// Runs the reconcile that is due, ends it with `result`, and returns its attempt number.
    fn reconcile(&mut self, result: Result<Action, RetryDecision>) -> u32 {
        let started = self.start().expect("a reconcile is due");
        let attempt = started.attempt;
        self.finish(started, result);
        attempt
    }

    /// Returns the time until the queue next has to wake an entry.
    fn next_wake(&mut self) -> Duration {
        self.queue.advance(self.now).unwrap() - self.now
    }
}

#[test]
fn a_burst_of_primaries_leaves_no_large_table_behind() {
    let mut bench = Bench::with_one(CONFIG);
    let names: Vec<_> = (0..1000).map(|index| format!("burst-{index}")).collect();
    for name in &names {
        bench.put(name, name, 1, Lane::Fresh);
    }
    for name in &names {
        let last = object(name, name, 1);
        bench.queue.depart(&last, Departure::Deleted, bench.now);
    }
    let room = [
        bench.queue.entries.capacity(),
        bench.queue.current.capacity(),
    ];
    assert!(room.iter().all(|room| *room < 64), "{room:?}");
    assert_eq!(bench.start().unwrap().object.uid(), "1");
}

#[test]
fn done_cancels_a_requeue_and_skipped_keeps_it() {
    let mut bench = Bench::with_one(CONFIG);
    bench.reconcile(Ok(Action::Requeue(10 * SECOND)));
    bench.trigger(change(2));
    bench.reconcile(Ok(Action::Skipped));
    assert_eq!(bench.next_wake(), 10 * SECOND);
    bench.trigger(change(3));
    bench.reconcile(Ok(Action::Done));
    assert!((HOUR * 9 / 10..=HOUR).contains(&bench.next_wake()));
}

#[test]
fn a_timer_that_fired_into_a_skipped_reconcile_is_armed_again() {
    for (requeue, again) in [(10 * SECOND, 10 * SECOND), (Duration::ZERO, SECOND)] {
        let mut bench = Bench::with_one(CONFIG);
        bench.reconcile(Ok(Action::Requeue(requeue)));
        bench.now += requeue;
        bench.reconcile(Ok(Action::Skipped));
        assert_eq!(bench.next_wake(), again);
    }
}

#[test]
fn a_deferred_reconcile_gets_its_triggers_back_and_is_not_brought_forward() {
    let mut bench = Bench::with_one(CONFIG);
    bench.reconcile(Ok(Action::Deferred(5 * SECOND)));
    bench.trigger(change(2));
    assert!(bench.start().is_none());
    bench.now += 5 * SECOND;
    assert_eq!(
        *bench.start().unwrap().triggers,
        [Trigger::Relisted, change(2)]
    );
}

#[test]
fn only_first_failures_and_retries_count() {
    let mut bench = Bench::with_one(CONFIG);
    assert_eq!(bench.reconcile(Err(RetryDecision::After(10 * SECOND))), 0);
    for version in 2..5 {
        bench.now += SECOND;
        bench.trigger(change(version));
        assert_eq!(bench.reconcile(Err(RetryDecision::After(20 * SECOND))), 1);
    }
    assert_eq!(bench.next_wake(), 7 * SECOND);
    bench.now += 7 * SECOND;
    assert_eq!(bench.reconcile(Err(RetryDecision::Undecided)), 1);
    assert_eq!(bench.next_wake(), DEFAULT_RETRY);
    bench.trigger(change(5));
    assert_eq!(bench.reconcile(Err(RetryDecision::Never)), 2);
    bench.put("a", "1", 2, Lane::Fresh);
    assert_eq!(bench.reconcile(Err(RetryDecision::Never)), 0);
    assert!(bench.next_wake() >= HOUR * 9 / 10);
}

#[test]
fn the_earliest_wake_wins_whatever_the_result_and_is_no_retry() {
    for result in [
        Ok(Action::Done),
        Ok(Action::Requeue(Duration::MAX)),
        Ok(Action::Skipped),
        Err(RetryDecision::After(HOUR)),
    ] {
        let mut bench = Bench::with_one(CONFIG);
        let started = bench.start().unwrap();
        let ending = Ending {
            result,
            wake_at: Some(bench.now + SECOND),
        };
        bench.queue.finish(started, ending, bench.now);
        assert_eq!(bench.next_wake(), SECOND);
        bench.now += SECOND;
        assert_eq!(bench.start().unwrap().counts_as_attempt, result.is_ok());
    }
}

#[test]
fn triggers_are_bounded() {
    let mut bench = Bench::with_one(CONFIG);
    for version in 0..1000 {
        bench.trigger(change(version));
    }
    let triggers = bench.start().unwrap().triggers;
    assert_eq!(triggers.len(), 65);
    assert_eq!(triggers.last(), Some(&Trigger::Overflow));
}

#[test]
fn debounce_waits_for_quiet_but_not_for_ever() {
    let mut bench = Bench::with_one(QueueConfig {
        debounce: 2 * SECOND,
        ..CONFIG
    });
    assert_eq!(bench.next_wake(), 2 * SECOND);
    for version in 1..20 {
        bench.now += SECOND;
        bench.trigger(change(version));
        assert!(bench.start().is_none());
    }
    bench.now += SECOND;
    bench.trigger(change(20));
    assert_eq!(bench.start().unwrap().triggers.len(), 21);
}

#[test]
fn a_replacing_decision_moves_or_cancels_a_pending_retry() {
    let mut bench = Bench::with_one(CONFIG);
    bench.reconcile(Err(RetryDecision::Instead(Some(SECOND))));
    bench.trigger(change(2));
    bench.reconcile(Err(RetryDecision::Instead(Some(10 * SECOND))));
    assert_eq!(bench.next_wake(), 10 * SECOND);
    bench.trigger(change(3));
    bench.reconcile(Err(RetryDecision::Instead(None)));
    assert!(bench.next_wake() >= HOUR * 9 / 10);
}

#[test]
fn a_namespace_waits_until_its_last_hold_is_released() {
    let mut bench = Bench::new(CONFIG);
    let hold = Hold::Namespace("a".into());
    for namespace in ["a", "a-b"] {
        let json = json!({"metadata": {"namespace": namespace, "name": "x", "uid": namespace}});
        let object = Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &json.to_string()).unwrap();
        bench.queue.observe(&object, bench.now);
        bench
            .queue
            .trigger(object.key(), change(1), Lane::Fresh, bench.now);
        bench.queue.hold(&hold);
    }
    // The primary in `a` was due before the hold, and is set aside when its turn comes.
    assert!(bench.start().is_none());
    assert_eq!(bench.start().unwrap().object.uid(), "a-b");
    bench.queue.release(&hold, bench.now);
    assert!(!bench.queue.can_start());
    bench.queue.release(&hold, bench.now);
    assert_eq!(bench.start().unwrap().object.uid(), "a");
    assert!(bench.queue.held.is_empty());
}
