//! Tells people of runs, through a metric, and of lost runs, through Events and the log as well.

use lapstrake::{Context, EventType};

use super::{machine::Loss, time::timestamp};

const TASK_RUNS: &str = "lapstrake_task_runs_total";

/// Describes the counter and starts it at zero, so that its first rise shows as a rate.
pub(super) fn register_metrics(controller: &str, tasks: &[String]) {
    metrics::describe_counter!(TASK_RUNS, "What became of the runs of scheduled tasks.");
    for task in tasks {
        for outcome in ["done", "failed", "skipped"] {
            count(controller, task, outcome, 0);
        }
    }
}

pub(super) fn count(controller: &str, task: &str, outcome: &'static str, more: u64) {
    let counter = metrics::counter!(
        TASK_RUNS,
        "controller" => controller.to_owned(),
        "task" => task.to_owned(),
        "outcome" => outcome
    );
    counter.increment(more);
}

pub(super) fn loss(cx: &Context, task: &str, loss: &Loss) {
    let what = match loss {
        Loss::Missed(times) if times.start() == times.end() => {
            format!("missed its run for {}", timestamp(*times.start()))
        }
        Loss::Missed(times) => {
            let (first, last) = (timestamp(*times.start()), timestamp(*times.end()));
            format!("missed its runs from {first} to {last}")
        }
        Loss::Rescheduled(first) => format!(
            "left out the runs that were due from {}, because its schedule has changed",
            timestamp(*first)
        ),
        Loss::Abandoned(time) => format!(
            "gave up its run for {}, which had started and is not known to have succeeded",
            timestamp(*time)
        ),
    };
    let note = format!("task {task:?} {what}");
    tracing::warn!(object = %cx.primary(), "{note}");
    count(cx.controller(), task, "skipped", 1);
    cx.event(EventType::Warning, "RunsSkipped", note);
}
