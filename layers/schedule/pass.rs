//! The layer's work in one reconcile: it reads the primary's schedules, sets the timer, and gives
//! the inner service and the tasks their turns.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::FutureExt;
use lapstrake::{Action, BoxError, Context, Error, Next, Object, Phase, Request, Result};

use super::{
    super::{retry::permanent, status},
    Cron, ScheduleLayer, failures,
    tasks::{Plan, Turn, Wanted},
    time::wake_at,
    window::Windows,
};

/// Whether the primary's last reconcile was cancelled in the inner service, as by a timeout, before
/// the tasks had had their turn.
#[derive(Default)]
struct Starved(AtomicBool);

pub(super) async fn run<K: Object>(
    layer: Arc<ScheduleLayer<K>>,
    req: Request<K>,
    next: Next<K>,
) -> Result<Action> {
    let cx = req.context().clone();
    let primary = req.object().clone();
    let mut faults = publish_windows(&layer, &primary, &cx);
    if req.phase() != Phase::Live {
        return next.run(req).await;
    }

    // The timer is set first, so that it stands however the reconcile ends.
    let now = (layer.clock)();
    let mut wanted = Vec::new();
    for task in &layer.tasks {
        let cron = (task.schedule)(&primary);
        match cron.map(|cron| plan(&layer, cron)).transpose() {
            Ok(plan) => wanted.push(Wanted { task, plan }),
            Err(cause) => faults.push(format!("task {:?} cannot run: {cause}", task.name)),
        }
    }
    status::answer_for_ready(&cx, "InvalidSchedule", !faults.is_empty());
    let plans = wanted.iter().filter_map(|wanted| wanted.plan.as_ref());
    for time in plans.filter_map(|plan| plan.timetable.after(now.as_second())) {
        wake_at(&cx, time, now);
    }

    // Tasks normally come second, so that they find the dependents that the layers below have made.
    // If one side hangs until a timeout, the other goes first in the next reconcile.
    let turn = Turn {
        cx: &cx,
        primary: &primary,
        wanted: &wanted,
        now: now.as_second(),
    };
    let starved = cx.object_state::<Starved>();
    let mut early = None;
    if starved.0.swap(false, Ordering::Relaxed) {
        early = Some(turn.take().await);
    }
    starved.0.store(early.is_none(), Ordering::Relaxed);
    let inner = AssertUnwindSafe(async { next.run(req).await }).catch_unwind();
    let inner = inner.await;
    let inner = inner.unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()));
    starved.0.store(false, Ordering::Relaxed);
    let mut failures = match early {
        Some(failures) => failures,
        None => turn.take().await,
    };

    if !faults.is_empty() {
        failures.insert(0, BoxError::from(permanent(faults.join("; "))));
    }
    failures::join(&cx, inner, failures)
}

/// Makes the primary's windows known to the layers below. Returns a sentence for each invalid one.
fn publish_windows<K>(layer: &ScheduleLayer<K>, primary: &K, cx: &Context) -> Vec<String> {
    let mut faults = Vec::new();
    let mut by_name = Vec::new();
    for (name, window_of) in &layer.windows {
        let window = window_of(primary).map(|window| window.parse());
        if let Some(Err(cause)) = &window {
            faults.push(format!("window {name:?} cannot open: {cause}"));
        }
        by_name.push((name.clone(), window));
    }
    let clock = layer.clock.clone();
    cx.insert_extension(Windows { clock, by_name });
    faults
}

/// Checks what a primary asks of a task, and returns what is wrong with it if it is invalid.
fn plan<K>(layer: &ScheduleLayer<K>, cron: Cron) -> Result<Plan, String> {
    if let Some(window) = &cron.window
        && !layer.windows.iter().any(|(name, _)| name == window)
    {
        return Err(format!("there is no window {window:?}"));
    }
    Ok(Plan {
        timetable: cron.timetable()?,
        rules: cron.rules()?,
        window: cron.window,
    })
}
