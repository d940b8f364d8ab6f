//! The state of one reconcile, which all of its contexts share.

use std::{collections::HashMap, mem, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    ControllerState, LeaderPermit, Reached,
    write::{Write, WriteLog, Written},
};
use crate::{
    cache::{Waker, Watch},
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot},
    queue::{Lane, RetryDecision, Started, Trigger},
    source::ObstacleWatch,
    util::Slots,
};

/// A function from `Context::on_write`, which is called with each write and its result.
pub(crate) type WriteObserver = Arc<dyn Fn(&Write, Result<&Written, &Error>) + Send + Sync>;

/// The state of one reconcile of one primary. Every clone of the reconcile's `Context` shares it.
pub(crate) struct Pass {
    pub(crate) controller: Arc<ControllerState>,
    /// The primary, in the state that it had when the reconcile began.
    pub(crate) object: Snapshot,
    pub(crate) permit: LeaderPermit,
    /// In a dry run, the client that `Context::client` returns.
    pub(super) dry_run_client: Option<Box<kube::Client>>,
    /// The writes that this reconcile has made so far.
    pub(crate) write_log: Mutex<WriteLog>,
    /// How many attempts to reconcile the primary had failed in a row before this one.
    pub(super) attempt: u32,
    /// How long the oldest trigger waited in the queue before the reconcile began.
    pub(super) waited: Duration,
    /// Values that last from one reconcile of the primary to the next, one of each type.
    pub(crate) object_state: Arc<Slots>,
    /// Values that last only until this reconcile ends, one of each type.
    pub(super) extensions: Slots,
    pub(super) decisions: Mutex<LayerDecisions>,
}

/// A marker in a primary's per-object state: the response to one of our own writes has shown that
/// the primary no longer exists.
///
/// When the watch later reports the deletion, the controller need not ask the API server whether
/// the primary has only left the watch's selector.
pub(crate) struct SeenGone;

/// The watches on the objects that stand in one primary's way. They are kept in the primary's
/// per-object state, and so end when the primary is deleted.
#[derive(Default)]
struct ObstacleWatches(Mutex<HashMap<(Kind, Key), ObstacleWatch>>);

/// What the layers and the handler have asked of the runtime so far in one reconcile.
#[derive(Default)]
pub(crate) struct LayerDecisions {
    /// When to retry if the reconcile fails.
    pub(crate) retry: RetryDecision,
    /// The earliest time that was asked for with `Context::wake_within`.
    pub(crate) wake_at: Option<Instant>,
    /// Whether a layer has logged the reconcile's error, so that the runtime need not.
    pub(crate) failure_reported: bool,
    /// Whether a layer has found that our own writes caused every trigger of the reconcile.
    pub(crate) is_echo: bool,
    /// How far down the stack the reconcile has gone. It is kept up only for the inspector.
    pub(super) reached: Reached,
    pub(super) observers: Vec<WriteObserver>,
    /// Whether the reconcile has ended. Its contexts refuse to write from then on.
    ended: bool,
}

impl Pass {
    /// Creates the state for the reconcile that the queue has just `started`.
    pub(crate) fn new(
        controller: Arc<ControllerState>,
        permit: LeaderPermit,
        started: &Started,
    ) -> Self {
        let dry_run_client = controller.dry_run.as_ref().map(|dry_run| {
            let client = controller.cluster.client().clone();
            Box::new(dry_run.guard(client, started.object.target().to_string()))
        });
        Self {
            controller,
            dry_run_client,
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

    /// Fails if `write` must not be sent any more: with `ErrorKind::PassEnded` if the reconcile has
    /// ended, and with `ErrorKind::NotLeader` if this replica's Lease has expired or the primary's
    /// slot is lost.
    ///
    /// A context can outlive its reconcile, for example in a spawned task. Without this check it
    /// could write at the same time as the next reconcile of the same primary.
    pub(crate) fn ensure_running(&self, write: &Write) -> Result<(), Error> {
        if self.decisions.lock().ended {
            let cause = format!("the pass over {} has ended", self.object.target());
            let error = write.error(ErrorKind::PassEnded, cause);
            return Err(error.remedy("await every write before the handler returns"));
        }
        if !self.permit.is_valid() {
            let cause = "this replica's hold on the Lease has run out";
            return Err(write.error(ErrorKind::NotLeader, cause));
        }
        if !self.permit.covers(self.object.key()) {
            let cause = format!("{} has moved to another replica", self.object.target());
            return Err(write.error(ErrorKind::NotLeader, cause));
        }
        Ok(())
    }

    /// Returns `true` unless the term of leadership in which the reconcile began has ended, or the
    /// primary's slot is lost.
    pub(crate) fn is_leading(&self) -> bool {
        self.permit.is_valid() && self.permit.covers(self.object.key())
    }

    /// Queues this primary again if a relist skips events for an object that the reconcile has seen
    /// in a response.
    ///
    /// For example, we create an object, someone deletes it, and the relist shows neither change.
    /// Call this before a request for objects that `watches` cover, and then pass each object in
    /// the response to the returned closure.
    pub(crate) fn wake_on_relist(&self, watches: Vec<Watch>) -> impl Fn(&Snapshot) + use<> {
        // Other controllers can share a watch and keep it running, so the waker that the watch
        // stores must not keep this controller's queue alive.
        let queue = Arc::downgrade(&self.controller.queue);
        let key = self.object.key().clone();
        let wake: Waker = Arc::new(move || {
            if let Some(queue) = queue.upgrade() {
                queue.update(|queue, now| queue.trigger(&key, Trigger::Relisted, Lane::Fresh, now));
            }
        });
        // The lists are counted before the request is sent, so that each watch can also detect a
        // relist that happens while the request is in flight.
        let list_counts: Vec<(u64, Watch)> = watches
            .into_iter()
            .map(|watch| (watch.lists(), watch))
            .collect();
        move |object| {
            for (lists_before, watch) in &list_counts {
                watch.await_event(object, *lists_before, &wake);
            }
        }
    }

    /// Records how far down the stack the reconcile has gone, if the inspector is on.
    pub(crate) fn reach(&self, update: impl FnOnce(Reached) -> Reached) {
        if self.controller.is_inspected {
            let mut decisions = self.decisions.lock();
            decisions.reached = update(decisions.reached);
        }
    }

    /// Queues this primary again once `obstacle` is deleted, replaced or given other owners.
    pub(crate) fn wake_when_released(&self, obstacle: &Snapshot) {
        let kind = obstacle.target().kind();
        let key = obstacle.key();
        // Only an existing watch shows that we have the RBAC permission to watch the kind.
        let view = self.controller.sources.view();
        if self.controller.dry_run.is_some() || view.covering(kind, key.namespace()).is_empty() {
            return;
        }
        let watches = self.object_state.get_or_default::<ObstacleWatches>();
        let mut watches = watches.0.lock();
        watches.retain(|_, watch| !watch.is_spent());
        let name = (kind.clone(), key.clone());
        if !watches.contains_key(&name)
            && let Some(watch) = self
                .controller
                .obstacles
                .watch(obstacle, self.object.key().clone())
        {
            watches.insert(name, watch);
        }
    }

    /// Returns the functions that must be told the result of each write. The list is a copy, so
    /// that they are called without a lock held and can use the context themselves.
    pub(crate) fn observers(&self) -> Vec<WriteObserver> {
        self.decisions.lock().observers.clone()
    }

    /// Ends the reconcile, so that its contexts refuse to write, and returns the layers' decisions.
    ///
    /// This also removes the write observers and the extensions. They may hold a context, which
    /// holds this `Pass`, and that reference cycle would never be freed.
    pub(crate) fn end(&self) -> LayerDecisions {
        let ended = LayerDecisions {
            ended: true,
            ..LayerDecisions::default()
        };
        let decisions = mem::replace(&mut *self.decisions.lock(), ended);
        self.extensions.clear();
        decisions
    }
}
