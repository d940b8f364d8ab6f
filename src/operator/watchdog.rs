//! Watches the program's tokio runtime from the side thread, and tells whether it keeps up.
//!
//! The times here are on the system's clock, because the program's clock may be paused.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::sleep};

use crate::{
    controller::ThreadUse,
    error::{Error, ErrorKind},
};

/// How often the runtime is given a task that does nothing, to see how soon the task runs.
const BEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A runtime that takes this long to run such a task is stalled.
const LATE: Duration = Duration::from_millis(250);
/// How long a stall is remembered. Handlers that have blocked once will probably do so again.
const STALL_MEMORY: Duration = Duration::from_secs(30);

/// What is known about the program's runtime.
pub(super) struct Watchdog {
    /// The runtime on which the operator was started.
    pub(super) runtime: Handle,
    controllers: Vec<Arc<ThreadUse>>,
    /// The runtime counts as frozen once it has got nothing done for this long.
    freeze_limit: Duration,
    beats: Mutex<Beats>,
}

#[derive(Default)]
struct Beats {
    /// When the task that has yet to run was spawned.
    waiting_since: Option<Instant>,
    /// When a task last ran late.
    last_late: Option<Instant>,
}

impl Watchdog {
    /// Creates a watchdog for the current runtime. It does nothing until [`run`](Self::run).
    pub(super) fn new(controllers: Vec<Arc<ThreadUse>>, freeze_limit: Duration) -> Self {
        Self {
            runtime: Handle::current(),
            controllers,
            freeze_limit,
            beats: Mutex::default(),
        }
    }

    /// Measures the runtime, and warns of blocking reconciles, for ever.
    pub(super) async fn run(self: Arc<Self>) {
        let beat = async {
            loop {
                sleep(BEAT_INTERVAL).await;
                let began = Instant::now();
                self.beats.lock().waiting_since = Some(began);
                _ = self.runtime.spawn(async {}).await;
                let mut beats = self.beats.lock();
                beats.waiting_since = None;
                if began.elapsed() >= LATE {
                    beats.last_late = Some(Instant::now());
                }
            }
        };
        let report = async {
            loop {
                sleep(BEAT_INTERVAL).await;
                for controller in &self.controllers {
                    controller.report_blocking();
                }
            }
        };
        tokio::join!(beat, report);
    }

    /// Returns `true` if tasks on the runtime are being delayed, or were a short while ago.
    ///
    /// One blocked thread can delay some tasks while the other threads keep up, so blocking
    /// reconciles count as well as late tasks.
    pub(super) fn has_stalled(&self) -> bool {
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < STALL_MEMORY);
        let beats = self.beats.lock();
        let is_late = beats.waiting_since.is_some_and(|at| at.elapsed() >= LATE);
        if is_late || is_recent(beats.last_late) {
            return true;
        }
        drop(beats);
        self.controllers.iter().any(|controller| {
            controller.report_blocking() || is_recent(controller.last_unblocked())
        })
    }

    /// Returns an error if the runtime has got nothing done for so long that it may be deadlocked.
    pub(super) fn freeze(&self) -> Option<Error> {
        let mut last_progress = self.beats.lock().waiting_since?;
        // A runtime whose tasks block one after another is slow to get to ours, but is not frozen.
        for controller in &self.controllers {
            if let Some(at) = controller.last_unblocked() {
                last_progress = last_progress.max(at);
            }
        }
        if last_progress.elapsed() < self.freeze_limit {
            return None;
        }
        let cause = format!("every thread has been blocked for {:?}", self.freeze_limit);
        let error = Error::cannot(ErrorKind::Usage, "run", "any task", cause);
        Some(error.remedy("look for a deadlock, or for a blocking call that never returns"))
    }
}
