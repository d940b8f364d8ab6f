//! Expressions mean what they mean in a CronJob, also on the days when the clocks change.

use std::{collections::BTreeSet, iter};

use jiff::tz::TimeZone;

use super::{super::time::timestamp, *};

/// Returns the first four times of `expression` in 2026, whose first day is a Thursday.
fn first_times(expression: &str) -> String {
    let timetable = timetable(expression);
    let start = timetable.after(second("2025-12-31T23:59:59Z"));
    let times = iter::successors(start, |time| timetable.after(*time)).take(4);
    let texts = times.map(|time| timestamp(time).strftime("%m-%d %H:%M").to_string());
    texts.collect::<Vec<_>>().join(", ")
}

#[test]
fn expressions_are_read_as_a_cronjob_reads_them() {
    let daily = "01-01 00:00, 01-02 00:00, 01-03 00:00, 01-04 00:00";
    let mondays = "01-05 00:00, 01-12 00:00, 01-19 00:00, 01-26 00:00";
    let in_tokyo = "01-01 15:00, 01-02 15:00, 01-03 15:00, 01-04 15:00";
    for (expression, times) in [
        ("@daily", daily),
        (" @Midnight\n", daily),
        ("\t0  0 * *\u{a0}* \r\n", daily),
        ("0 0 ? ? ?", daily),
        ("0 0 0 * * *", daily),
        ("00 00 * jan-dec sun-sat", daily),
        ("0 0 ? * mon", mondays),
        ("0 0 */1 * 1", mondays),
        ("0 0 2,* * 1", mondays),
        ("CRON_TZ=Asia/Tokyo 0 0 * * *", in_tokyo),
        (" TZ=Asia/Tokyo  @daily", in_tokyo),
        // Two restricted day fields are alternatives, and a step restricts a field.
        (
            "0 0 13 * WED",
            "01-07 00:00, 01-13 00:00, 01-14 00:00, 01-21 00:00",
        ),
        (
            "0 0 */10 * MON",
            "01-01 00:00, 01-05 00:00, 01-11 00:00, 01-12 00:00",
        ),
        (
            "0 0 * * 1/2",
            "01-02 00:00, 01-05 00:00, 01-07 00:00, 01-09 00:00",
        ),
        (
            "5/20 * * * *",
            "01-01 00:05, 01-01 00:25, 01-01 00:45, 01-01 01:05",
        ),
        (
            "0 0 29 2 *",
            "02-29 00:00, 02-29 00:00, 02-29 00:00, 02-29 00:00",
        ),
    ] {
        assert_eq!(first_times(expression), times, "{expression:?}");
    }
}

#[test]
fn a_mistake_is_named() {
    let long = "1,".repeat(200);
    for (expression, zone, cause) in [
        ("", "", "0 fields"),
        ("0 3 * *", "", "4 fields"),
        ("0 0 3 * * * 2030", "", "7 fields"),
        ("TZ=UTC", "", "0 fields"),
        ("61 * * * *", "", "out of bounds"),
        ("*/0 * * * *", "", "cannot be zero"),
        ("0 0 * * ü", "", "illegal character"),
        ("0 0 30 2 *", "", "never comes"),
        ("* * 2 * 3 0L", "", "L, W, # or +"),
        ("@every 1h", "", "\"0 * * * *\" for every hour"),
        ("@reboot", "", "the macros are @yearly"),
        ("@daily", "Europe/Atlantis", "not an IANA time zone"),
        ("@daily", "Etc/Unknown", "not an IANA time zone"),
        ("TZ= @daily", "", "not an IANA time zone"),
        ("TZ=UTC @daily", "Asia/Tokyo", "two time zones"),
        (&long, "", "400 bytes, and the limit is 256"),
        ("@daily", &long, "400 bytes, and the limit is 256"),
    ] {
        let error = Timetable::parse(expression, zone).unwrap_err();
        assert!(error.contains(cause), "{expression:?}: {error}");
    }
}

#[test]
fn no_text_makes_the_parser_panic() {
    let pieces = [
        "*", "?", "/", "-", ",", "0", "7", "31", "59", "65535", "SUN", "feb", "é", "@", "TZ=",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut valid = 0;
    for _ in 0..5000 {
        let mut field = || match rng.usize(..6) {
            length @ 1..=3 => (0..length).map(|_| rng.choice(pieces).unwrap()).collect(),
            _ => String::from("*"),
        };
        let expression = [(); 5].map(|()| field()).join(" ");
        valid += usize::from(Timetable::parse(&expression, "").is_ok());
    }
    assert!((100..4900).contains(&valid), "{valid}");
}

#[test]
fn another_spelling_is_not_an_edit() {
    let spelt = Timetable::parse(" 0  3 ? * mon", "europe/berlin").unwrap();
    assert_eq!(spelt.text, timetable("TZ=Europe/Berlin 0 3 * * MON").text);
}

/// Compares the search, in both directions and from every minute, with a walk along the wall clock.
/// A fixed time of day is due when the clock first reaches or passes it. A schedule with a wildcard
/// is due whenever the clock shows a matching time.
#[test]
fn the_clocks_change_without_a_lost_or_repeated_run() {
    type Matches = fn(i64, i64) -> bool;
    let schedules: [(&str, bool, Matches); 6] = [
        ("30 2 * * *", true, |h, m| (h, m) == (2, 30)),
        ("0 0 * * *", true, |h, m| (h, m) == (0, 0)),
        ("0,45 1-3,23 * * *", true, |h, m| {
            matches!((h, m), (1..=3 | 23, 0 | 45))
        }),
        ("15 2,14 * * *", true, |h, m| matches!((h, m), (2 | 14, 15))),
        ("*/15 * * * *", false, |_, m| m % 15 == 0),
        ("30 * * * *", false, |_, m| m == 30),
    ];
    for (name, change) in [
        ("Europe/Berlin", "2026-03-29T01:00:00Z"),
        ("Europe/Berlin", "2026-10-25T01:00:00Z"),
        // These clocks change at midnight.
        ("America/Santiago", "2025-04-06T03:00:00Z"),
        ("America/Santiago", "2025-09-07T04:00:00Z"),
        // These clocks change by half an hour.
        ("Australia/Lord_Howe", "2026-04-04T15:00:00Z"),
        ("Australia/Lord_Howe", "2026-10-03T15:30:00Z"),
    ] {
        let zone = TimeZone::get(name).unwrap();
        let wall = |time: Second| {
            let offset = zone.to_offset(jiff::Timestamp::from_second(time).unwrap());
            (time + i64::from(offset.seconds())) / 60
        };
        let change = second(change);
        assert_ne!(wall(change) - wall(change - 60), 1, "{name}");
        let around = |hours: i64| (change - hours * 3600..change + hours * 3600).step_by(60);

        for (expression, is_fixed, matches) in schedules {
            let mut due = BTreeSet::new();
            let mut reached = wall(change - 30 * 3600);
            for time in around(30) {
                let first = if is_fixed { reached + 1 } else { wall(time) };
                if (first..=wall(time)).any(|minute| matches(minute / 60 % 24, minute % 60)) {
                    due.insert(time);
                }
                reached = reached.max(wall(time));
            }
            let timetable = Timetable::parse(expression, name).unwrap();
            for time in around(2).step_by(5).flat_map(|time| time - 1..=time + 1) {
                let found = (timetable.at_or_before(time), timetable.after(time));
                let before = due.range(..=time).next_back().copied();
                let after = due.range(time + 1..).next().copied();
                let at = timestamp(time);
                assert_eq!(found, (before, after), "{expression} in {name} at {at}");
            }
        }
    }
}
