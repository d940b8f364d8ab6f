//! Drives the state machine through outages, failures, edits and steps of the clock.

use std::collections::BTreeSet;

use super::{
    super::machine::{Loss, Progress, Rules},
    *,
};

/// Each schedule is due when the time is a multiple of its period.
const SCHEDULES: [(&str, i64); 3] = [("* * * * *", 60), ("*/5 * * * *", 300), ("0 * * * *", 3600)];

#[test]
fn every_due_run_starts_once_and_in_order_or_is_reported() {
    let timetables = SCHEDULES.map(|(expression, period)| (timetable(expression), period));
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rules = Rules {
            backlog: rng.usize(1..4),
            deadline: rng.choice([0, 90, 1000, i64::MAX]).unwrap(),
        };
        let mut now = second("2026-01-01T00:00:00Z");
        let mut chosen = None;
        let mut progress = Progress::default();
        // The model: the runs that have come due and have not started, and the one that has.
        let mut owed = BTreeSet::new();
        let mut running = None;
        let mut latest_time = now;
        let mut latest_start = 0;

        for _ in 0..100 {
            now += match rng.u8(..10) {
                0 => -rng.i64(0..500),
                1 => rng.i64(0..10_000),
                2 => 60 - now % 60,
                _ => rng.i64(0..100),
            };
            let before = chosen;
            if rng.u8(..8) == 0 {
                chosen = rng.choice([None, Some(0), Some(1), Some(2)]).unwrap();
            }
            if let Some((_, period)) = before.map(|index: usize| &timetables[index]) {
                let due = (latest_time / period + 1..=now / period).map(|n| n * period);
                owed.extend(due);
            }
            let timetable = chosen.map(|index| &timetables[index].0);
            if timetable.is_some() || before.is_some() {
                latest_time = latest_time.max(now);
            }

            // The record is all that survives a restart.
            progress = serde_json::from_value(serde_json::json!(progress)).unwrap();
            let mut losses = progress.follow(timetable, now);
            if before != chosen {
                let is_reported = losses
                    .iter()
                    .any(|loss| matches!(loss, Loss::Rescheduled(_)));
                let overdue = owed.first().is_some_and(|first| *first <= now);
                assert_eq!(is_reported, overdue, "seed {seed}");
                owed.clear();
                latest_time = progress.through;
                assert!(latest_time >= now.max(latest_start), "seed {seed}");
            }
            let is_window_open = rng.u8(..5) != 0;
            if let Some(timetable) = timetable.filter(|_| is_window_open) {
                losses.extend(progress.advance(timetable, rules, now));
            }

            let in_time = |time: &&i64| **time <= now && now - **time <= rules.deadline;
            let latest = owed.iter().rev().filter(in_time).take(rules.backlog);
            let kept: BTreeSet<i64> = latest.copied().collect();
            for loss in losses {
                match loss {
                    Loss::Missed(times) => {
                        assert!(owed.contains(times.start()), "seed {seed}");
                        assert!(owed.contains(times.end()), "seed {seed}");
                        assert!(kept.range(times.clone()).next().is_none(), "seed {seed}");
                        owed.retain(|time| !times.contains(time));
                    }
                    Loss::Abandoned(time) => {
                        assert_eq!(running.take(), Some(time), "seed {seed}");
                        assert!(chosen.is_none() || kept.len() == rules.backlog);
                    }
                    Loss::Rescheduled(_) => assert_ne!(before, chosen, "seed {seed}"),
                }
            }
            if timetable.is_some() && is_window_open {
                assert!(owed.range(..=now).eq(&kept), "seed {seed}");
                if running.is_none() && !kept.is_empty() {
                    running = owed.pop_first();
                    assert!(running > Some(latest_start), "seed {seed}");
                    latest_start = running.unwrap();
                }
            }
            assert_eq!(progress.started, running, "seed {seed}");
            if let Some(time) = running.take_if(|_| rng.u8(..3) != 0) {
                progress.finish(time);
                assert_eq!(progress.succeeded, Some(time), "seed {seed}");
            }
        }
    }
}

/// A walk through these three billion runs would not end within any test's time limit.
#[test]
fn an_outage_of_a_century_is_one_step() {
    let timetable = timetable("* * * * * *");
    let (start, end) = (second("2000-01-01T00:00Z"), second("2100-01-01T00:00Z"));
    let rules = Rules {
        backlog: 100,
        deadline: i64::MAX,
    };
    let mut progress = Progress::default();
    progress.follow(Some(&timetable), start);
    let losses = progress.advance(&timetable, rules, end);
    assert_eq!(losses, [Loss::Missed(start + 1..=end - 100)]);
    assert_eq!(progress.started, Some(end - 99));
}
