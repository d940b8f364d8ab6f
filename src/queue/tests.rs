use std::collections::HashSet;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use super::*;
use crate::object::{Kind, Version};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const CONFIG: QueueConfig = QueueConfig {
    concurrency: 2,
    debounce: Duration::ZERO,
    max_interval: HOUR,
    all_events: false,
};

fn object(name: &str, uid: &str, generation: u64) -> Snapshot {
    let json = json!({"metadata": {"name": name, "uid": uid, "generation": generation, "resourceVersion": "1"}});
    Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &json.to_string()).unwrap()
}

fn change(version: u64) -> Trigger {
    Trigger::Changed {
        target: object("child", "c", 1).target().clone(),
        version: version.to_string().as_str().into(),
    }
}

/// A queue and its clock.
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

    /// One object, called `a`, with its first pass due.
    fn with_one(config: QueueConfig) -> Self {
        let mut bench = Self::new(config);
        bench.put("a", "1", 1, Lane::Fresh);
        bench
    }

    fn put(&mut self, name: &str, uid: &str, generation: u64, lane: Lane) {
        self.queue.observe(&object(name, uid, generation), self.now);
        self.queue
            .trigger(&Key::new(None, name), Trigger::Relisted, lane, self.now);
    }

    fn poke(&mut self, trigger: Trigger) {
        self.queue
            .trigger(&Key::new(None, "a"), trigger, Lane::Fresh, self.now);
    }

    fn start(&mut self) -> Option<Started> {
        self.queue.advance(self.now);
        self.queue.start(self.now)
    }

    fn finish(&mut self, pass: Started, result: Result<Action, RetryDecision>) {
        self.queue.finish(
            pass,
            Ending {
                result,
                wake_at: None,
            },
            self.now,
        );
    }

    /// Runs the pass that is due, and gives its attempt.
    fn pass(&mut self, result: Result<Action, RetryDecision>) -> u32 {
        let pass = self.start().expect("a pass is due");
        let attempt = pass.attempt;
        self.finish(pass, result);
        attempt
    }

    fn next_wake(&mut self) -> Duration {
        self.queue.advance(self.now).unwrap() - self.now
    }
}

#[test]
fn a_burst_of_primaries_leaves_no_large_table_behind() {
    let mut bench = Bench::with_one(CONFIG);
    let names: Vec<_> = (0..1000).map(|index| format!("burst-{index}")).collect();
    names
        .iter()
        .for_each(|name| bench.put(name, name, 1, Lane::Fresh));
    names.iter().for_each(|name| {
        bench
            .queue
            .depart(&object(name, name, 1), Departure::Deleted, bench.now)
    });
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
    bench.pass(Ok(Action::Requeue(10 * SECOND)));
    bench.poke(change(2));
    bench.pass(Ok(Action::Skipped));
    assert_eq!(bench.next_wake(), 10 * SECOND);
    bench.poke(change(3));
    bench.pass(Ok(Action::Done));
    assert!((HOUR * 9 / 10..=HOUR).contains(&bench.next_wake()));
}

#[test]
fn a_timer_that_fired_into_a_skipped_pass_is_armed_again() {
    for (requeue, again) in [(10 * SECOND, 10 * SECOND), (Duration::ZERO, SECOND)] {
        let mut bench = Bench::with_one(CONFIG);
        bench.pass(Ok(Action::Requeue(requeue)));
        bench.now += requeue;
        bench.pass(Ok(Action::Skipped));
        assert_eq!(bench.next_wake(), again);
    }
}

#[test]
fn a_deferred_pass_gets_its_triggers_back_and_is_not_brought_forward() {
    let mut bench = Bench::with_one(CONFIG);
    bench.pass(Ok(Action::Deferred(5 * SECOND)));
    bench.poke(change(2));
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
    assert_eq!(bench.pass(Err(RetryDecision::After(10 * SECOND))), 0);
    for version in 2..5 {
        bench.now += SECOND;
        bench.poke(change(version));
        assert_eq!(bench.pass(Err(RetryDecision::After(20 * SECOND))), 1);
    }
    assert_eq!(bench.next_wake(), 7 * SECOND);
    bench.now += 7 * SECOND;
    assert_eq!(bench.pass(Err(RetryDecision::Undecided)), 1);
    assert_eq!(bench.next_wake(), DEFAULT_RETRY);
    bench.poke(change(5));
    assert_eq!(bench.pass(Err(RetryDecision::Never)), 2);
    bench.put("a", "1", 2, Lane::Fresh);
    assert_eq!(bench.pass(Err(RetryDecision::Never)), 0);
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
        let pass = bench.start().unwrap();
        bench.queue.finish(
            pass,
            Ending {
                result,
                wake_at: Some(bench.now + SECOND),
            },
            bench.now,
        );
        assert_eq!(bench.next_wake(), SECOND);
        bench.now += SECOND;
        assert_eq!(bench.start().unwrap().counts, result.is_ok());
    }
}

#[test]
fn triggers_are_bounded() {
    let mut bench = Bench::with_one(CONFIG);
    (0..1000).for_each(|version| bench.poke(change(version)));
    let triggers = bench.start().unwrap().triggers;
    assert_eq!(
        (triggers.len(), triggers.last()),
        (65, Some(&Trigger::Overflow))
    );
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
        bench.poke(change(version));
        assert!(bench.start().is_none());
    }
    bench.now += SECOND;
    bench.poke(change(20));
    assert_eq!(bench.start().unwrap().triggers.len(), 21);
}

#[test]
fn fresh_changes_go_first_and_the_backlog_still_drains() {
    let mut bench = Bench::new(CONFIG);
    (0..100).for_each(|n| bench.put(&format!("old-{n}"), &format!("{n}"), 1, Lane::Backlog));
    bench.put("old-99", "99", 2, Lane::Fresh);
    bench.put("busy", "busy", 1, Lane::Fresh);
    let mut order = Vec::new();
    for _ in 0..400 {
        let pass = bench.start().unwrap();
        let name = pass.object.key().name().to_owned();
        bench.finish(
            pass,
            Ok(if name == "busy" {
                Action::Requeue(Duration::ZERO)
            } else {
                Action::Done
            }),
        );
        order.push(name);
    }
    assert_eq!(order[0], "old-99");
    assert_eq!(
        order.iter().filter(|name| name.starts_with("old")).count(),
        100
    );
}

#[derive(Clone, Debug)]
enum Step {
    Create(u8),
    Delete(u8),
    Trigger(u8, Lane),
    Start,
    Finish(usize, Result<Action, RetryDecision>),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let delay = || (0..4u64).prop_map(Duration::from_secs);
    let result = prop_oneof![
        Just(Ok(Action::Done)),
        Just(Ok(Action::Skipped)),
        delay().prop_map(|delay| Ok(Action::Requeue(delay))),
        delay().prop_map(|delay| Ok(Action::Deferred(delay))),
        delay().prop_map(|delay| Err(RetryDecision::After(delay))),
        Just(Err(RetryDecision::Undecided)),
        Just(Err(RetryDecision::Never)),
    ];
    prop_oneof![
        2 => (0..4u8).prop_map(Step::Create),
        1 => (0..4u8).prop_map(Step::Delete),
        4 => (0..4u8, prop_oneof![Just(Lane::Fresh), Just(Lane::Backlog)]).prop_map(|(name, lane)| Step::Trigger(name, lane)),
        5 => Just(Step::Start),
        4 => (0..4usize, result).prop_map(|(which, result)| Step::Finish(which, result)),
        2 => (0..3u64).prop_map(Step::Wait),
    ]
}

/// What the queue owes, kept with no knowledge of how it works.
#[derive(Default)]
struct Model {
    uids: HashMap<String, String>,
    /// Triggers, by uid, that no pass has consumed.
    owed: HashMap<String, HashSet<Version>>,
    /// Uids that have asked for a requeue or a retry, and have not had a pass that did any work since.
    owed_a_pass: HashSet<String>,
    all_events: bool,
    owed_a_last_pass: HashSet<String>,
    running: Vec<Started>,
    states: Vec<std::sync::Weak<Slots>>,
    count: u64,
}

impl Model {
    fn step(&mut self, bench: &mut Bench, step: Step) {
        self.count += 1;
        match step {
            Step::Create(name) => {
                self.forget(name);
                self.uids
                    .insert(name.to_string(), format!("uid-{}", self.count));
                bench.queue.observe(
                    &object(&name.to_string(), &format!("uid-{}", self.count), 1),
                    bench.now,
                );
                self.step(bench, Step::Trigger(name, Lane::Fresh));
            }
            Step::Delete(name) => {
                if let Some(uid) = self.uids.get(&name.to_string()) {
                    bench.queue.depart(
                        &object(&name.to_string(), uid, 1),
                        Departure::Deleted,
                        bench.now,
                    );
                }
                self.forget(name);
            }
            Step::Trigger(name, lane) => {
                if let Some(uid) = self.uids.get(&name.to_string()) {
                    self.owed
                        .entry(uid.clone())
                        .or_default()
                        .insert(self.count.to_string().as_str().into());
                }
                bench.queue.trigger(
                    &Key::new(None, &name.to_string()),
                    change(self.count),
                    lane,
                    bench.now,
                );
            }
            Step::Start => {
                let Some(pass) = bench.start() else { return };
                assert!(
                    self.running
                        .iter()
                        .all(|other| other.object.key() != pass.object.key()),
                    "two passes at once"
                );
                assert!(self.running.len() < CONFIG.concurrency);
                let is_up_to_date = self
                    .uids
                    .get(pass.object.key().name())
                    .is_some_and(|uid| uid == pass.object.uid());
                assert_eq!(
                    pass.phase,
                    Some(if is_up_to_date {
                        Phase::Live
                    } else {
                        Phase::Gone
                    })
                );
                assert!(
                    is_up_to_date || self.all_events,
                    "a pass over a deleted uid"
                );
                self.owed_a_last_pass.remove(pass.object.uid());
                assert!(!pass.triggers.is_empty());
                let first_uid = pass
                    .state
                    .get::<String>()
                    .unwrap_or_else(|| pass.object.uid().to_owned().into());
                assert_eq!(
                    *first_uid,
                    pass.object.uid(),
                    "state passed from one uid to another"
                );
                pass.state.insert(pass.object.uid().to_owned());
                self.states.push(Arc::downgrade(&pass.state));
                self.running.push(pass);
            }
            Step::Finish(which, result) if !self.running.is_empty() => {
                let pass = self.running.remove(which % self.running.len());
                let uid = pass.object.uid().to_owned();
                if let Some(owed) = self
                    .owed
                    .get_mut(&uid)
                    .filter(|_| !matches!(result, Ok(Action::Deferred(_))))
                {
                    owed.retain(|version| {
                        !pass
                            .triggers
                            .contains(&change(version.as_str().parse().unwrap()))
                    });
                    match result {
                        Ok(Action::Done) => _ = self.owed_a_pass.remove(&uid),
                        Ok(Action::Requeue(_))
                        | Err(RetryDecision::After(_) | RetryDecision::Undecided) => {
                            _ = self.owed_a_pass.insert(uid)
                        }
                        Err(RetryDecision::Never) => _ = self.owed_a_pass.remove(&uid),
                        _ => {}
                    }
                }
                bench.finish(pass, result);
            }
            Step::Finish(..) => {}
            Step::Wait(seconds) => bench.now += Duration::from_secs(seconds),
        }
    }

    fn forget(&mut self, name: u8) {
        if let Some(uid) = self.uids.remove(&name.to_string()) {
            self.owed.remove(&uid);
            self.owed_a_pass.remove(&uid);
            self.owed_a_last_pass.extend(self.all_events.then_some(uid));
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn passes_never_overlap_no_trigger_is_lost_and_nothing_is_left_behind(
        steps in prop::collection::vec(step(), 0..120),
        debounce in 0..2u64,
        all_events: bool,
    ) {
        let mut bench = Bench::new(QueueConfig { debounce: Duration::from_secs(debounce), all_events, ..CONFIG });
        let mut model = Model { all_events, ..Model::default() };
        for step in steps {
            model.step(&mut bench, step);
        }
        // Well short of the maximum interval, which would make good any loss.
        let come_to_rest = |model: &mut Model, bench: &mut Bench| {
            for _ in 0..80 {
                for step in [Step::Finish(0, Ok(Action::Done)), Step::Wait(10), Step::Start] {
                    model.step(bench, step);
                }
            }
        };
        come_to_rest(&mut model, &mut bench);
        prop_assert!(model.running.is_empty(), "it does not come to rest");
        prop_assert!(model.owed.values().all(HashSet::is_empty), "lost triggers: {:?}", model.owed);
        prop_assert!(model.owed_a_pass.is_empty(), "lost timers: {:?}", model.owed_a_pass);
        prop_assert_eq!(bench.queue.asleep.len(), model.uids.len(), "every object has a timer");

        (0..4).for_each(|name| model.step(&mut bench, Step::Delete(name)));
        come_to_rest(&mut model, &mut bench);
        prop_assert!(model.owed_a_last_pass.is_empty(), "lost deletions: {:?}", model.owed_a_last_pass);
        let Queue { entries, current, running, asleep, due, .. } = &bench.queue;
        prop_assert_eq!([entries.len(), current.len(), running.len(), asleep.len(), due.len()], [0; 5]);
        prop_assert!(model.states.iter().all(|state| state.upgrade().is_none()), "per-object state leaked");
    }
}
