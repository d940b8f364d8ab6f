//! A property test that runs random steps against the queue and checks what the queue guarantees.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{Bench, CONFIG, change, object};
use crate::{
    object::Key,
    queue::{Action, Departure, Hold, Lane, Phase, QueueConfig, RetryDecision, Started},
    util::Slots,
};

/// How many different names the primaries have. The names are the numbers below this one.
const NAMES: u8 = 4;

#[derive(Clone, Debug)]
enum Step {
    /// Creates a primary with this name and a new uid, which replaces any that has the name.
    Create(u8),
    /// Deletes the primary with this name.
    Delete(u8),
    /// Triggers the primary with this name.
    Trigger(u8, Lane),
    /// Starts a reconcile, if one is due.
    Start,
    /// Ends one of the running reconciles, which the number picks, with this result.
    Finish(usize, Result<Action, RetryDecision>),
    /// Puts a hold on the queue, or releases the one that is on it.
    ToggleHold,
    /// Moves the clock forward by this many seconds.
    Wait(u64),
}

fn any_step() -> impl Strategy<Value = Step> {
    let delay = || (0..4u64).prop_map(Duration::from_secs);
    let result = prop_oneof![
        Just(Ok(Action::Done)),
        Just(Ok(Action::Skipped)),
        delay().prop_map(|delay| Ok(Action::Requeue(delay))),
        delay().prop_map(|delay| Ok(Action::Deferred(delay))),
        delay().prop_map(|delay| Err(RetryDecision::After(delay))),
        Just(Err(RetryDecision::Undecided)),
        Just(Err(RetryDecision::Never)),
        prop::option::of(delay()).prop_map(|delay| Err(RetryDecision::Instead(delay))),
    ];
    let lane = prop::sample::select(&[Lane::Fresh, Lane::FanOut, Lane::Backlog][..]);
    prop_oneof![
        2 => (0..NAMES).prop_map(Step::Create),
        1 => (0..NAMES).prop_map(Step::Delete),
        4 => (0..NAMES, lane).prop_map(|(name, lane)| Step::Trigger(name, lane)),
        5 => Just(Step::Start),
        4 => (0..4usize, result).prop_map(|(which, result)| Step::Finish(which, result)),
        1 => Just(Step::ToggleHold),
        2 => (0..3u64).prop_map(Step::Wait),
    ]
}

/// A record of the reconciles that the queue still owes, kept without looking inside the queue.
#[derive(Default)]
struct Model {
    all_events: bool,
    /// The uid of each existing primary, by name.
    uids: HashMap<String, String>,
    /// The triggers that no reconcile has consumed, by uid. Each is known by its resourceVersion.
    owed_triggers: HashMap<String, HashSet<u64>>,
    /// The uids that asked for a requeue or a retry, and have had no reconcile since that did work.
    owed_timers: HashSet<String>,
    /// The deleted uids that have yet to get their last reconcile.
    owed_last_reconciles: HashSet<String>,
    running: Vec<Started>,
    is_held: bool,
    /// The per-object state of every reconcile so far, which must all be dropped in the end.
    states: Vec<Weak<Slots>>,
    /// The number of steps so far, from which unique uids and resourceVersions are made.
    steps: u64,
}

impl Model {
    /// Applies `step` both to the queue and to the model.
    fn step(&mut self, bench: &mut Bench, step: Step) {
        self.steps += 1;
        match step {
            Step::Create(name) => {
                self.create(bench, &name.to_string());
                self.step(bench, Step::Trigger(name, Lane::Fresh));
            }
            Step::Delete(name) => self.delete(bench, &name.to_string()),
            Step::Trigger(name, lane) => self.trigger(bench, &name.to_string(), lane),
            Step::Start => self.start(bench),
            Step::Finish(which, result) => self.finish(bench, which, result),
            Step::ToggleHold => {
                self.is_held = !self.is_held;
                if self.is_held {
                    bench.queue.hold(&Hold::All);
                } else {
                    bench.queue.release(&Hold::All, bench.now);
                }
            }
            Step::Wait(seconds) => bench.now += Duration::from_secs(seconds),
        }
    }

    fn create(&mut self, bench: &mut Bench, name: &str) {
        self.forget(name);
        let uid = format!("uid-{}", self.steps);
        bench.queue.observe(&object(name, &uid, 1), bench.now);
        self.uids.insert(name.into(), uid);
    }

    fn delete(&mut self, bench: &mut Bench, name: &str) {
        if let Some(uid) = self.uids.get(name) {
            let last = object(name, uid, 1);
            bench.queue.depart(&last, Departure::Deleted, bench.now);
        }
        self.forget(name);
    }

    fn trigger(&mut self, bench: &mut Bench, name: &str, lane: Lane) {
        let version = self.steps;
        if let Some(uid) = self.uids.get(name) {
            let owed = self.owed_triggers.entry(uid.clone()).or_default();
            owed.insert(version);
        }
        let key = Key::new(None, name);
        bench.queue.trigger(&key, change(version), lane, bench.now);
    }

    fn start(&mut self, bench: &mut Bench) {
        let Some(started) = bench.start() else {
            return;
        };
        let key = started.object.key();
        let uid = started.object.uid();
        let overlaps = self.running.iter().any(|other| other.object.key() == key);
        assert!(!overlaps, "two reconciles of one key at once");
        assert!(self.running.len() < CONFIG.concurrency);
        assert!(!started.triggers.is_empty() && !self.is_held);

        let exists = self.uids.get(key.name()).is_some_and(|live| live == uid);
        let expected_phase = if exists { Phase::Live } else { Phase::Gone };
        assert_eq!(started.phase, Some(expected_phase));
        assert!(exists || self.all_events, "a reconcile of a deleted uid");
        self.owed_last_reconciles.remove(uid);

        if let Some(earlier_uid) = started.state.get::<String>() {
            assert_eq!(*earlier_uid, uid, "state passed from one uid to another");
        }
        started.state.insert(uid.to_owned());
        self.states.push(Arc::downgrade(&started.state));
        self.running.push(started);
    }

    fn finish(&mut self, bench: &mut Bench, which: usize, result: Result<Action, RetryDecision>) {
        if self.running.is_empty() {
            return;
        }
        let started = self.running.remove(which % self.running.len());
        let uid = started.object.uid();
        let is_deferred = matches!(result, Ok(Action::Deferred(_)));
        if !is_deferred && let Some(owed) = self.owed_triggers.get_mut(uid) {
            owed.retain(|version| !started.triggers.contains(&change(*version)));
            match result {
                Ok(Action::Done) | Err(RetryDecision::Never | RetryDecision::Instead(None)) => {
                    self.owed_timers.remove(uid);
                }
                Ok(Action::Requeue(_)) | Err(_) => {
                    self.owed_timers.insert(uid.to_owned());
                }
                Ok(Action::Skipped | Action::Deferred(_)) => {}
            }
        }
        bench.finish(started, result);
    }

    /// Records that the primary called `name` no longer exists.
    fn forget(&mut self, name: &str) {
        let Some(uid) = self.uids.remove(name) else {
            return;
        };
        self.owed_triggers.remove(&uid);
        self.owed_timers.remove(&uid);
        if self.all_events {
            self.owed_last_reconciles.insert(uid);
        }
    }

    /// Lets every pending reconcile run and succeed.
    ///
    /// The clock stays well short of the resync period, because a resync would hide a lost trigger.
    fn drain(&mut self, bench: &mut Bench) {
        if self.is_held {
            self.step(bench, Step::ToggleHold);
        }
        for _ in 0..80 {
            self.step(bench, Step::Finish(0, Ok(Action::Done)));
            self.step(bench, Step::Wait(10));
            self.step(bench, Step::Start);
        }
    }
}

/// Runs `steps`, and checks that the queue then delivers all that it owes and leaks nothing.
fn check(steps: Vec<Step>, debounce: Duration, all_events: bool) {
    let mut bench = Bench::new(QueueConfig {
        debounce,
        all_events,
        ..CONFIG
    });
    let mut model = Model {
        all_events,
        ..Model::default()
    };
    for step in steps {
        model.step(&mut bench, step);
    }

    model.drain(&mut bench);
    assert!(model.running.is_empty(), "the queue does not come to rest");
    for owed in model.owed_triggers.values() {
        assert!(owed.is_empty(), "lost triggers: {:?}", model.owed_triggers);
    }
    let timers = &model.owed_timers;
    assert!(timers.is_empty(), "lost timers: {timers:?}");
    let asleep = bench.queue.asleep.len();
    assert_eq!(asleep, model.uids.len(), "every primary has a timer");

    for name in 0..NAMES {
        model.step(&mut bench, Step::Delete(name));
    }
    model.drain(&mut bench);
    let deletions = &model.owed_last_reconciles;
    assert!(deletions.is_empty(), "lost deletions: {deletions:?}");
    assert_eq!(bench.queue.entries.len(), 0);
    assert_eq!(bench.queue.current.len(), 0);
    assert_eq!(bench.queue.running.len(), 0);
    assert_eq!(bench.queue.asleep.len(), 0);
    assert_eq!(bench.queue.due.len(), 0);
    for state in &model.states {
        assert!(state.upgrade().is_none(), "per-object state leaked");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn reconciles_never_overlap_no_trigger_is_lost_and_nothing_is_left_behind(
        steps in prop::collection::vec(any_step(), 0..120),
        debounce in 0..2u64,
        all_events: bool,
    ) {
        check(steps, Duration::from_secs(debounce), all_events);
    }
}
