//! Measures how soon an operator with default settings serves an edit after each fault, and fails past the limits.

#[path = "../cluster/faults/outages.rs"]
mod outages;
#[path = "../cluster/faults/relay.rs"]
mod relay;

use std::{process::ExitCode, time::Duration};

use futures::FutureExt;

#[tokio::main]
async fn main() -> ExitCode {
    let seconds = Duration::from_secs;
    let short = async || {
        let mut is_within = true;
        for (fault, limit, recovery) in [
            (
                "API server down for 5 s",
                10,
                outages::outage(seconds(5)).boxed(),
            ),
            ("Watches silent", 45, outages::silence(false).boxed()),
            (
                "A write's connection silent",
                45,
                outages::silence(true).boxed(),
            ),
            ("etcd restored", 60, outages::restore(false).boxed()),
            (
                "etcd restored, and its versions past ours",
                60,
                outages::restore(true).boxed(),
            ),
        ] {
            is_within &= report(fault, limit, recovery.await);
        }
        is_within
    };
    let long = async {
        report(
            "API server down for 3 min",
            30,
            outages::outage(seconds(180)).await,
        )
    };
    if tokio::join!(short(), long) == (true, true) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn report(fault: &str, limit: u64, took: Duration) -> bool {
    println!("{fault:45} {:5.1} s, limit {limit} s", took.as_secs_f64());
    took <= Duration::from_secs(limit)
}
