//! What one reconcile can do: read, write, report, and ask for the next reconcile.

mod context;
mod dry_run;
mod events;
mod history;
mod leader;
mod port;
pub mod read;
mod state;
mod warnings;
pub mod write;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    cache::{Waker, Watch},
    error::{Error, ErrorKind},
    object::Snapshot,
    queue::{Lane, RetryDecision, Started, Trigger},
    util::Slots,
};
pub use context::Context;
pub use dry_run::DryRun;
pub(crate) use dry_run::DryRunState;
pub(crate) use events::Publisher;
pub use history::Progress;
pub(crate) use history::{History, Recording};
pub(crate) use leader::{LeaderPermit, LeaseStatus, Term};
pub use port::Port;
pub(crate) use state::ControllerState;
pub(crate) use warnings::Warnings;
use write::{Write, WriteLog, Written};

pub(crate) type WriteObserver = Arc<dyn Fn(&Write, Result<&Written, &Error>) + Send + Sync>;

/// What all the contexts of one pass share.
pub(crate) struct Pass {
    pub(crate) controller: Arc<ControllerState>,
    /// The primary as the pass began with it.
    pub(crate) object: Snapshot,
    permit: LeaderPermit,
    pub(crate) write_log: Mutex<WriteLog>,
    attempt: u32,
    waited: Duration,
    pub(crate) object_state: Arc<Slots>,
    extensions: Slots,
    decisions: Mutex<LayerDecisions>,
}

/// In a primary's state: one of our own writes has seen it go.
pub(crate) struct SeenGone;

/// What the layers have asked for so far.
#[derive(Default)]
pub(crate) struct LayerDecisions {
    pub(crate) retry: RetryDecision,
    pub(crate) wake_at: Option<Instant>,
    pub(crate) failure_reported: bool,
    pub(crate) is_echo: bool,
    observers: Vec<WriteObserver>,
    ended: bool,
}

impl Pass {
    pub(crate) fn new(
        controller: Arc<ControllerState>,
        permit: LeaderPermit,
        started: &Started,
    ) -> Self {
        Self {
            controller,
            object: started.object.clone(),
            permit,
            write_log: Mutex::default(),
            attempt: started.attempt,
            waited: started.waited,
            object_state: started.state.clone(),
            extensions: Slots::default(),
            decisions: Mutex::default(),
        }
    }

    /// Keeps a context that outlived its pass from writing beside the next one.
    pub(crate) fn ensure_running(&self, write: &Write) -> Result<(), Error> {
        if self.decisions.lock().ended {
            return Err(write
                .error(
                    ErrorKind::PassEnded,
                    format!("the pass over {} has ended", self.object.target()),
                )
                .remedy("await every write before the handler returns"));
        }
        if !self.permit.is_valid() {
            return Err(write.error(
                ErrorKind::NotLeader,
                "this replica's hold on the Lease has run out",
            ));
        }
        Ok(())
    }

    /// Call it before a request for objects that `watches` cover, and call what it gives with those that come back.
    /// This primary is then woken if a relist hides what became of them.
    pub(crate) fn wake_on_relist(&self, watches: Vec<Watch>) -> impl Fn(&Snapshot) + use<> {
        let (queue, key) = (
            Arc::downgrade(&self.controller.queue),
            self.object.key().clone(),
        );
        let wake: Waker = Arc::new(move || {
            if let Some(queue) = queue.upgrade() {
                queue.update(|queue, now| queue.trigger(&key, Trigger::Relisted, Lane::Fresh, now));
            }
        });
        let before: Vec<(u64, Watch)> = watches
            .into_iter()
            .map(|watch| (watch.lists(), watch))
            .collect();
        move |object| {
            for (lists, watch) in &before {
                watch.await_event(object, *lists, &wake);
            }
        }
    }

    pub(crate) fn observers(&self) -> Vec<WriteObserver> {
        self.decisions.lock().observers.clone()
    }

    /// Also drops observers and extensions, which may hold a context and so this pass.
    pub(crate) fn end(&self) -> LayerDecisions {
        let decisions = std::mem::replace(
            &mut *self.decisions.lock(),
            LayerDecisions {
                ended: true,
                ..LayerDecisions::default()
            },
        );
        self.extensions.clear();
        decisions
    }
}
