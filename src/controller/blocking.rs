//! Notices reconciles that block their thread, which delays every other task on that thread.
//!
//! The times here are on the system's clock, because tokio's may be paused.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::pass::Pass;

/// A reconcile counts as blocking if it runs for this long without returning to the runtime.
const BLOCKING: Duration = Duration::from_millis(500);
/// The shortest time between two warnings of one controller.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Times how long each of one controller's reconciles keeps its thread.
#[derive(Default)]
pub(crate) struct ThreadUse(Mutex<State>);

#[derive(Default)]
struct State {
    /// The reconciles that are on a thread now, each with the time since when.
    on_thread: Vec<(Arc<Pass>, Instant)>,
    /// When a blocking reconcile last let go of its thread.
    last_unblocked: Option<Instant>,
    last_warned: Option<Instant>,
}

impl ThreadUse {
    /// Calls `work`, which is a part of `pass` and must not panic, and warns if it blocks.
    pub(super) fn time<T>(&self, pass: &Arc<Pass>, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.0.lock().on_thread.push((pass.clone(), began));
        let result = work();

        let mut state = self.0.lock();
        state
            .on_thread
            .retain(|(other, _)| !Arc::ptr_eq(other, pass));
        if began.elapsed() >= BLOCKING {
            state.last_unblocked = Some(Instant::now());
            drop(state);
            self.warn(pass, began);
        }
        result
    }

    /// Warns of a reconcile that is blocking now, and returns `true` if there is one. A reconcile
    /// that never lets go of its thread can be reported only in this way, from another thread.
    pub(crate) fn report_blocking(&self) -> bool {
        let oldest = self.0.lock().on_thread.first().cloned();
        match oldest {
            Some((pass, since)) if since.elapsed() >= BLOCKING => {
                self.warn(&pass, since);
                true
            }
            _ => false,
        }
    }

    /// Returns when a blocking reconcile last let go of its thread.
    pub(crate) fn last_unblocked(&self) -> Option<Instant> {
        self.0.lock().last_unblocked
    }

    fn warn(&self, pass: &Pass, since: Instant) {
        let mut state = self.0.lock();
        if state
            .last_warned
            .is_some_and(|at| at.elapsed() < WARNING_INTERVAL)
        {
            return;
        }
        state.last_warned = Some(Instant::now());
        drop(state);
        tracing::warn!(
            controller = pass.controller.name,
            object = %pass.object.target(),
            "a pass has blocked its thread for {:.1?}, which delays other passes and the watches; \
             move blocking work to `tokio::task::spawn_blocking`",
            since.elapsed()
        );
    }
}
