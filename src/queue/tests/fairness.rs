//! Tests of whose turn it is, and of how many workers slow failures can hold.

use super::*;

const WIDE: QueueConfig = QueueConfig {
    concurrency: 16,
    ..CONFIG
};
const RETRY_AT_ONCE: Result<Action, RetryDecision> = Err(RetryDecision::After(Duration::ZERO));

impl Bench {
    /// Creates `count` primaries, whose names are `prefix` and a number.
    fn put_many(&mut self, prefix: &str, count: usize, lane: Lane) {
        for number in 0..count {
            let name = format!("{prefix}{number}");
            self.put(&name, &name, 1, lane);
        }
    }

    /// Starts as many reconciles as the queue allows.
    fn start_all(&mut self) -> Vec<Started> {
        std::iter::from_fn(|| self.start()).collect()
    }

    /// Lets `running` fail after ten seconds.
    fn time_out(&mut self, running: Vec<Started>) {
        self.now += 10 * SECOND;
        for started in running {
            self.finish(started, RETRY_AT_ONCE);
        }
    }
}

#[test]
fn fresh_changes_go_first_and_the_backlog_still_drains() {
    let mut bench = Bench::new(CONFIG);
    bench.put_many("old-", 100, Lane::Backlog);
    bench.put("old-99", "old-99", 2, Lane::Fresh);
    bench.put("busy", "busy", 1, Lane::Fresh);
    let mut order = Vec::new();
    for _ in 0..400 {
        let started = bench.start().unwrap();
        order.push(started.object.uid().to_owned());
        bench.finish(started, Ok(Action::Done));
        bench.put("busy", "busy", 1, Lane::Fresh);
    }
    assert_eq!(order[0], "old-99");
    let old = order.iter().filter(|name| name.starts_with("old"));
    assert_eq!(old.count(), 100);
}

#[test]
fn fresh_changes_get_three_turns_in_four_and_the_other_lanes_share_the_rest() {
    let mut bench = Bench::new(CONFIG);
    bench.put_many("retry", 50, Lane::Fresh);
    for _ in 0..50 {
        bench.reconcile(Err(RetryDecision::After(SECOND)));
    }
    bench.now += SECOND;
    bench.put_many("backlog", 50, Lane::Backlog);
    bench.put_many("shared", 50, Lane::FanOut);
    bench.put_many("fresh", 100, Lane::Fresh);

    let mut order = String::new();
    for _ in 0..24 {
        let started = bench.start().unwrap();
        order.push_str(&started.object.uid()[..1]);
        bench.finish(started, Ok(Action::Done));
    }
    assert_eq!(order, "sfffrfffbfffsfffrfffbfff");
}

#[test]
fn a_fan_out_alone_uses_every_worker() {
    let mut bench = Bench::new(WIDE);
    bench.put_many("shared", 100, Lane::FanOut);
    assert_eq!(bench.start_all().len(), 16);
}

#[test]
fn after_the_first_slow_failure_an_edit_always_finds_a_worker() {
    for lane in [Lane::Fresh, Lane::FanOut, Lane::Backlog] {
        let mut bench = Bench::new(WIDE);
        bench.put_many("sick", 64, lane);
        let mut running = bench.start_all();
        let mut tries = HashMap::<String, u32>::new();
        for round in 0..40 {
            bench.time_out(running);
            running = bench.start_all();
            for started in &running {
                *tries.entry(started.object.uid().into()).or_default() += 1;
            }

            bench.put("healthy", "healthy", round, Lane::Fresh);
            let edit = bench.start().expect("a worker is free");
            assert_eq!(edit.object.uid(), "healthy", "{lane:?}, round {round}");
            bench.finish(edit, Ok(Action::Done));
        }
        assert_eq!(running.len(), 8, "the retries get half of the workers");
        assert!(tries.len() == 64 && tries.values().all(|count| *count >= 3));
    }
}

#[test]
fn a_new_generation_does_not_wait_behind_slow_failures() {
    let mut bench = Bench::new(CONFIG);
    bench.put_many("sick", 2, Lane::Fresh);
    let running = bench.start_all();
    bench.time_out(running);
    assert_eq!(bench.start_all().len(), 1);
    bench.put("sick1", "sick1", 1, Lane::Fresh);
    assert!(bench.start().is_none());
    bench.put("sick1", "sick1", 2, Lane::Fresh);
    assert_eq!(bench.start().unwrap().object.uid(), "sick1");
}

#[test]
fn quick_failures_are_not_limited() {
    let mut bench = Bench::new(WIDE);
    bench.put_many("failing", 16, Lane::Fresh);
    for started in bench.start_all() {
        bench.finish(started, RETRY_AT_ONCE);
    }
    assert_eq!(bench.start_all().len(), 16);
}

#[test]
fn reserved_workers_are_given_back_even_if_no_reconcile_ends() {
    let mut bench = Bench::new(CONFIG);
    bench.put_many("any", 3, Lane::Backlog);
    let sick = bench.start().unwrap();
    let _hanging = bench.start().unwrap();
    bench.now += 10 * SECOND;
    bench.finish(sick, Err(RetryDecision::Never));
    assert!(bench.start().is_none());
    let wait = bench.next_wake();
    assert_eq!(wait, 60 * SECOND);
    bench.now += wait;
    assert_eq!(bench.start().unwrap().object.uid(), "any2");
}

#[test]
fn a_single_worker_still_serves_everybody() {
    let mut bench = Bench::new(QueueConfig {
        concurrency: 1,
        ..CONFIG
    });
    bench.put_many("sick", 3, Lane::Backlog);
    let mut served = BTreeSet::new();
    for _ in 0..6 {
        let running = bench.start_all();
        served.insert(running[0].object.uid().to_owned());
        bench.time_out(running);
    }
    assert_eq!(served.len(), 3);
}
