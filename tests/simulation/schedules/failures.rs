//! Neither a task nor the handler can starve the other, and no fault loses a run.

use std::time::Duration;

use super::*;

#[tokio::test(start_paused = true)]
async fn tasks_run_whatever_becomes_of_the_handler() {
    for mood in [Mood::Fails, Mood::Panics, Mood::Hangs] {
        let site = Site::new("2026-01-01T00:01Z", Cron::new("@hourly"));
        site.state.lock().handler = mood;
        let replica = site.start();
        site.until("2026-01-01T03:59Z").await;
        replica.abort();
        assert_eq!(site.runs(), ["01 01:00", "01 02:00", "01 03:00"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_run_is_retried_past_its_deadline_until_the_next_one_is_due() {
    for mood in [Mood::Fails, Mood::Panics, Mood::Hangs] {
        let cron = Cron::new("@hourly").if_missed(Missed::Skip);
        let cron = match mood {
            // A hanging reconcile lasts longer than the minute by which a run may be late.
            Mood::Hangs => cron.deadline(10 * MINUTE),
            _ => cron,
        };
        let site = Site::new("2026-01-01T00:01Z", cron);
        site.state.lock().task = mood;
        let replica = site.start();
        site.until("2026-01-01T02:30Z").await;
        let failed = site.calls().len();
        assert!(site.state.lock().reconciles.len() > failed);
        site.state.lock().task = Mood::Works;
        site.until("2026-01-01T02:59Z").await;
        replica.abort();

        let mut runs = site.runs();
        assert!(failed > 10 && runs.len() == failed + 1, "{runs:?}");
        runs.dedup();
        assert_eq!(runs, ["01 01:00", "01 02:00"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sick_server_and_crashes_lose_no_run_and_only_a_crash_repeats_one() {
    for seed in 0..20 {
        let cron = Cron::new("* * * * *").if_missed(Missed::RunUpTo(100));
        let site = Site::seeded(seed, "2026-01-01T00:00:01Z", cron);
        let mut replica = site.start();
        sleep(Duration::from_secs(30)).await;
        site.server.state().faulty = true;
        let crashes = if seed % 2 == 0 { 0 } else { 20 };
        for minute in 1..=crashes {
            site.until(&format!("2026-01-01T00:{minute:02}Z")).await;
            site.server.delay().await;
            site.server.delay().await;
            replica.abort();
            replica = site.start();
        }
        site.until("2026-01-01T00:25Z").await;
        site.server.state().faulty = false;
        site.until("2026-01-01T00:40:30Z").await;
        replica.abort();

        let mut runs = site.runs();
        assert!(runs.len() <= 40 + crashes, "seed {seed}: {runs:?}");
        runs.dedup();
        let minutes = (1..=40).map(|minute| format!("01 00:{minute:02}"));
        assert_eq!(runs, minutes.collect::<Vec<_>>(), "seed {seed}");
    }
}
