//! The schedule layer in the real runtime, over days on the paused clock.

mod failures;
mod site;

use k8s_openapi::jiff::SignedDuration;
use lapstrake::layers::schedule::{Cron, Missed, Window};
use site::{HOUR, MINUTE, Mood, Site, short};
use tokio::time::sleep;

fn berlin(expression: &str) -> Cron {
    Cron::new(expression).in_zone("Europe/Berlin")
}

/// Runs one replica from `start` to `end`, and checks that each run starts on time.
async fn runs_between(start: &str, end: &str, cron: Cron) -> Vec<String> {
    let site = Site::new(start, cron);
    let replica = site.start();
    site.until(end).await;
    replica.abort();
    for call in site.calls() {
        let delay = call.run.scheduled().duration_until(call.at);
        assert!(!delay.is_negative() && delay.as_secs() < 5, "{delay}");
    }
    site.runs()
}

#[tokio::test(start_paused = true)]
async fn a_time_that_the_clocks_skip_runs_once_when_they_have_changed() {
    let cron = berlin("30 2 * * *");
    let runs = runs_between("2026-03-28T23:00Z", "2026-03-30T01:00Z", cron).await;
    assert_eq!(runs, ["29 01:00", "30 00:30"]);
}

#[tokio::test(start_paused = true)]
async fn a_time_that_the_clocks_repeat_runs_once() {
    let cron = berlin("30 2 * * *");
    let runs = runs_between("2026-10-24T23:00Z", "2026-10-26T02:00Z", cron).await;
    assert_eq!(runs, ["25 00:30", "26 01:30"]);
}

#[tokio::test(start_paused = true)]
async fn an_interval_keeps_its_rhythm_through_both_changes() {
    for (month, day) in [("03", 29), ("10", 25)] {
        let at = |time| format!("2026-{month}-{day}T{time}Z");
        let runs = runs_between(&at("00:01"), &at("02:31"), berlin("*/15 * * * *")).await;
        let quarters = (1..=10).map(|n| format!("{day} {:02}:{:02}", n / 4, n % 4 * 15));
        assert_eq!(runs, quarters.collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_in_the_repeated_hour_repeats_nothing() {
    let site = Site::new("2026-10-25T00:00Z", berlin("30 2 * * *"));
    for time in ["25T00:40", "25T01:10", "25T01:40", "25T03:00"] {
        let replica = site.start();
        site.until(&format!("2026-10-{time}Z")).await;
        replica.abort();
    }
    assert_eq!(site.runs(), ["25 00:30"]);
}

#[tokio::test(start_paused = true)]
async fn the_policy_decides_which_runs_are_made_up_after_an_outage() {
    let hourly = |missed| Cron::new("@hourly").if_missed(missed);
    for (cron, made_up) in [
        (hourly(Missed::Skip), &[][..]),
        (hourly(Missed::RunLatest), &["05 05:00"]),
        (hourly(Missed::RunLatest).deadline(20 * MINUTE), &[]),
        (hourly(Missed::RunUpTo(2)), &["05 04:00", "05 05:00"]),
        (hourly(Missed::RunUpTo(9)).deadline(HOUR), &["05 05:00"]),
    ] {
        let site = Site::new("2026-01-01T00:30Z", cron);
        let replica = site.start();
        site.until("2026-01-01T01:30Z").await;
        replica.abort();
        site.until("2026-01-05T05:30Z").await;
        let replica = site.start();
        sleep(MINUTE).await;
        assert_eq!(site.runs()[1..], *made_up);
        sleep(HOUR).await;
        assert_eq!(
            site.runs(),
            [&["01 01:00"], made_up, &["05 06:00"]].concat()
        );
        replica.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_whose_clock_is_behind_finishes_the_open_run_and_repeats_no_other() {
    let site = Site::new("2026-01-01T00:01Z", Cron::new("*/10 * * * *"));
    site.state.lock().has_leases = true;
    let first = site.start_replica("first", SignedDuration::ZERO);
    sleep(MINUTE).await;
    site.start_replica("second", SignedDuration::from_mins(-25));
    site.until("2026-01-01T00:25Z").await;

    site.state.lock().task = Mood::Hangs;
    site.until("2026-01-01T00:31Z").await;
    first.abort();
    site.state.lock().task = Mood::Works;
    site.until("2026-01-01T01:06Z").await;

    let calls = site.calls();
    let describe = |call: &site::Call| {
        let (scheduled, at) = (short(call.run.scheduled()), short(call.at));
        format!("{scheduled} by {} at {at}", call.replica)
    };
    assert_eq!(
        calls.iter().map(describe).collect::<Vec<_>>(),
        [
            "01 00:10 by first at 01 00:10",
            "01 00:20 by first at 01 00:20",
            "01 00:30 by first at 01 00:30",
            "01 00:30 by second at 01 00:31",
            "01 00:40 by second at 01 01:05",
        ]
    );
    assert_eq!(calls[2].run, calls[3].run);
    assert_eq!(calls[4].run.previous_id(), Some(calls[3].run.id()));
}

#[tokio::test(start_paused = true)]
async fn a_step_of_the_wall_clock_is_noticed_and_repeats_nothing() {
    let site = Site::new("2026-01-01T00:10Z", Cron::new("0 2,3 * * *"));
    site.start();
    sleep(MINUTE).await;
    // To the operator, a machine that was suspended for two hours looks like this.
    site.state.lock().step = SignedDuration::from_hours(2);
    sleep(15 * MINUTE).await;
    assert_eq!(site.runs(), ["01 02:00"]);

    site.state.lock().step = SignedDuration::ZERO;
    sleep(16 * MINUTE).await;
    let ready = site.primary()["status"]["conditions"][0].to_string();
    assert!(ready.contains("far ahead of the operator's"), "{ready}");
    site.until("2026-01-01T03:10Z").await;
    assert_eq!(site.runs(), ["01 02:00", "01 03:00"]);
    assert_eq!(site.primary()["status"]["conditions"][0]["status"], "True");
}

#[tokio::test(start_paused = true)]
async fn a_schedule_that_is_new_edited_or_resumed_counts_from_then_on() {
    let site = Site::new("2026-01-01T00:10:30Z", Cron::new("10 * * * *"));
    site.start();
    site.until("2026-01-01T00:40Z").await;
    site.reschedule(Some(Cron::new("30 * * * *"))).await;
    site.until("2026-01-01T01:40Z").await;
    site.reschedule(None).await;
    site.until("2026-01-01T02:40Z").await;
    site.reschedule(Some(Cron::new("30 * * * *"))).await;
    site.until("2026-01-01T03:20Z").await;
    // A mistake is no suspension, so the run that it costs is made up.
    site.reschedule(Some(Cron::new("30 * * *"))).await;
    site.until("2026-01-01T03:40Z").await;
    assert_eq!(site.runs(), ["01 01:30"]);
    site.reschedule(Some(Cron::new("30 * * * *"))).await;
    assert_eq!(site.runs(), ["01 01:30", "01 03:30"]);
}

#[tokio::test(start_paused = true)]
async fn a_window_holds_back_the_task_that_names_it_and_wakes_whoever_asked() {
    let cron = Cron::new("20 * * * *").during("maintenance");
    let site = Site::new("2026-03-28T20:07Z", cron);
    // The clocks skip the time at which this window opens.
    site.state.lock().window = Some(Window::new(berlin("30 2 * * *"), HOUR));
    site.start();
    site.until("2026-03-29T12:00Z").await;
    let started: Vec<_> = site.calls().iter().map(|call| short(call.at)).collect();
    assert_eq!(site.runs(), ["29 00:20", "29 01:20"]);
    assert_eq!(started, ["29 01:00", "29 01:20"]);

    // With no task, only the handler's question can set the timer.
    site.reschedule(None).await;
    site.until("2026-03-30T00:31Z").await;
    let mut seen = site.state.lock().reconciles.clone();
    seen.dedup_by(|later, earlier| later.1 == earlier.1);
    let lines = seen
        .iter()
        .map(|(at, text)| format!("{} {text}", short(*at)));
    assert_eq!(
        lines.collect::<Vec<_>>(),
        [
            "28 20:07 window \"maintenance\" is closed until 2026-03-29T01:00:00Z",
            "29 01:00 window \"maintenance\" is open",
            "29 02:05 window \"maintenance\" is closed until 2026-03-30T00:30:00Z",
            "30 00:30 window \"maintenance\" is open",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_takes_three_requests_and_the_time_between_runs_takes_none() {
    let site = Site::new("2026-01-01T11:00Z", Cron::new("0 12 * * *"));
    site.start();
    sleep(MINUTE).await;
    site.server.state().journal.clear();
    site.until("2026-01-01T13:00Z").await;
    let mut journal = site.server.state().journal.clone();
    // The model keeps no managedFields for primaries, so their status is sent again now and then.
    journal.retain(|line| !line.contains("MODIFIED") && !line.contains("a/status"));
    let verbs = journal
        .iter()
        .filter_map(|line| line.split_whitespace().nth(1));
    assert!(verbs.eq(["GET", "PATCH", "PATCH"]), "{journal:#?}");
}
