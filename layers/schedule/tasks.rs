//! Runs the tasks that are due, between a write that records their start and one that records their
//! success.

use std::{collections::HashMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, future::join_all};
use lapstrake::{BoxError, Context, Error, Object, Result, telemetry::record_failure};
use parking_lot::Mutex;
use tracing::{Instrument, field::Empty};

use super::{
    super::retry::permanent,
    Run, ScheduleExt, Task,
    failures::TaskFailed,
    machine::{Loss, Rules},
    record::{Record, Tasks},
    reports,
    time::timestamp,
    timetable::{Second, Timetable},
};

/// How many seconds a record may be ahead of the clock before that is reported. Until the clock has
/// caught up no run starts, so a record from a replica whose clock was years ahead would otherwise
/// stop its tasks in silence.
const MAX_SKEW: i64 = 3600;

/// A valid schedule of a task.
pub(super) struct Plan {
    pub(super) timetable: Timetable,
    pub(super) rules: Rules,
    pub(super) window: Option<String>,
}

/// A task and the primary's schedule for it, which is `None` if the task is suspended.
pub(super) struct Wanted<'a, K> {
    pub(super) task: &'a Task<K>,
    pub(super) plan: Option<Plan>,
}

/// The last run of each task that has succeeded in this process. A failure to write the record then
/// does not repeat the run.
#[derive(Default)]
struct Succeeded(Mutex<HashMap<String, Second>>);

/// The tasks' turn in one reconcile.
pub(super) struct Turn<'a, K> {
    pub(super) cx: &'a Context,
    pub(super) primary: &'a Arc<K>,
    /// The tasks, other than those whose schedule is invalid.
    pub(super) wanted: &'a [Wanted<'a, K>],
    /// When the reconcile reached the layer. A slow inner service does not make a run count as late.
    pub(super) now: Second,
}

/// What is to be recorded, reported and run.
struct Decision<'a, K> {
    tasks: Tasks,
    losses: Vec<(&'a str, Loss)>,
    runs: Vec<(&'a Task<K>, &'a Plan, Run)>,
}

impl<'a, K: Object> Turn<'a, K> {
    /// Runs each task that is due, once. Returns all that has failed.
    pub(super) async fn take(&self) -> Vec<BoxError> {
        let mut failures = Vec::new();
        if !self.wanted.is_empty()
            && let Err(error) = Box::pin(self.run_due(&mut failures)).await
        {
            failures.push(error.into());
        }
        failures
    }

    async fn run_due(&self, failures: &mut Vec<BoxError>) -> Result<(), Error> {
        let mut record = Record::cached(self.cx).await?;
        let mut decision = self.decide(&record)?;
        // The cache may not show what the last reconcile or the last leader has recorded.
        if !decision.runs.is_empty() || !record.holds(&decision.tasks) {
            record = Record::from_server(self.cx).await?;
            decision = self.decide(&record)?;
        }
        let Decision {
            mut tasks,
            losses,
            runs,
        } = decision;
        failures.extend(self.check_clock(&record));
        record.save(&tasks).await?;
        for (task, loss) in losses {
            reports::loss(self.cx, task, &loss);
        }

        let results = join_all(runs.iter().map(|(task, _, run)| self.run(task, run))).await;
        failures.extend(results.into_iter().filter_map(Result::err));
        self.note_successes(&mut tasks);
        record.save(&tasks).await?;

        // Each further missed run gets a reconcile of its own, with a fresh copy of the primary.
        for (task, plan, _) in runs {
            if let Some(progress) = tasks.get(&task.name)
                && progress.started.is_none()
                && progress.has_work(&plan.timetable, self.now)
            {
                self.cx.wake_within(Duration::ZERO);
            }
        }
        Ok(())
    }

    fn decide(&self, record: &Record<'_>) -> Result<Decision<'a, K>, Error> {
        let mut tasks = record.tasks.clone();
        self.note_successes(&mut tasks);
        let mut losses = Vec::new();
        let mut runs = Vec::new();
        for Wanted { task, plan } in self.wanted {
            let name = task.name.as_str();
            if plan.is_none() && !tasks.contains_key(name) {
                continue;
            }
            let progress = tasks.entry(name.into()).or_default();
            let mut lost = progress.follow(plan.as_ref().map(|plan| &plan.timetable), self.now);
            if let Some(plan) = plan
                && progress.has_work(&plan.timetable, self.now)
                && self.is_window_open(plan)?
            {
                lost.extend(progress.advance(&plan.timetable, plan.rules, self.now));
                if let Some(time) = progress.started {
                    let run = Run::new(self.cx.primary(), name, time, progress.succeeded);
                    runs.push((*task, plan, run));
                }
            }
            losses.extend(lost.into_iter().map(|loss| (name, loss)));
        }
        Ok(Decision {
            tasks,
            losses,
            runs,
        })
    }

    fn is_window_open(&self, plan: &Plan) -> Result<bool, Error> {
        match &plan.window {
            Some(name) => Ok(self.cx.window(name)?.is_open()),
            None => Ok(true),
        }
    }

    fn note_successes(&self, tasks: &mut Tasks) {
        let succeeded = self.cx.object_state::<Succeeded>();
        for (name, time) in succeeded.0.lock().iter() {
            if let Some(progress) = tasks.get_mut(name) {
                progress.finish(*time);
            }
        }
    }

    /// Returns an error if the record of a task that has a schedule is far ahead of the clock.
    fn check_clock(&self, record: &Record<'_>) -> Option<BoxError> {
        let active = self.wanted.iter().filter(|wanted| wanted.plan.is_some());
        let (through, name) = active
            .map(|wanted| &wanted.task.name)
            .filter_map(|name| Some((record.tasks.get(name)?.through, name)))
            .max()?;
        (through.saturating_sub(self.now) > MAX_SKEW).then(|| {
            let (through, key) = (timestamp(through), record.key());
            let message = format!(
                "task {name:?} cannot run: its record has reached {through}, which is far ahead of \
                 the operator's clock; set the clock right or, if it is right, delete ConfigMap {key}"
            );
            permanent(message).into()
        })
    }

    /// Calls the task's function in a span of its own. A dry run does not call it, because it may
    /// have effects outside Kubernetes.
    async fn run(&self, task: &Task<K>, run: &Run) -> Result<()> {
        let (cx, name, scheduled) = (self.cx, &task.name, run.scheduled());
        if cx.would(format_args!("run task {name:?} for {scheduled}")) {
            return Ok(());
        }
        let span = tracing::info_span!(
            "task",
            otel.name = format_args!("task {name}"),
            lapstrake.task.name = name.as_str(),
            lapstrake.task.run = run.id(),
            outcome = Empty,
            error = Empty,
            "error.type" = Empty
        );
        let work = async { (task.work)(self.primary.clone(), run.clone(), cx.clone()).await };
        let caught = AssertUnwindSafe(work).catch_unwind();
        let caught = caught.instrument(span.clone()).await;
        let result = caught.unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()));

        let outcome = if result.is_ok() { "done" } else { "failed" };
        span.record("outcome", outcome);
        reports::count(cx.controller(), name, outcome, 1);
        if let Err(source) = result {
            record_failure(&span, &*source);
            let task = name.clone();
            return Err(Box::new(TaskFailed {
                task,
                scheduled,
                source,
            }));
        }
        let succeeded = cx.object_state::<Succeeded>();
        let time = scheduled.as_second();
        succeeded.0.lock().insert(name.clone(), time);
        Ok(())
    }
}
