//! The phase in which a reconcile finds its primary, and the action with which the reconcile ends.

use std::time::Duration;

use crate::object::Snapshot;

/// The stage of its life cycle that a primary is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// The primary exists, and has no `deletionTimestamp`.
    Live,
    /// The primary has a `deletionTimestamp`, and finalizers keep it from being removed.
    #[doc(alias = "deletionTimestamp")]
    Terminating,
    /// The primary no longer exists, and the request holds its last known state.
    ///
    /// This phase occurs only with [`Controller::all_events`](crate::Controller::all_events).
    #[doc(alias = "deleted")]
    Gone,
    /// The primary has left the controller's selector or namespaces, and may still exist.
    ///
    /// This is the primary's last reconcile. It happens only if the primary has finalizers, or with
    /// [`Controller::all_events`](crate::Controller::all_events).
    Unwatched,
}

impl Phase {
    /// Returns the phase of a primary that exists and is still watched.
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        if snapshot.is_terminating() {
            Self::Terminating
        } else {
            Self::Live
        }
    }
}

/// The result of a reconcile that did not fail, which decides when the next reconcile runs.
///
/// Each primary has a set of pending triggers, one timer and a count of failures. The result of a
/// reconcile affects them as follows:
///
/// | Result | Triggers | Timer | Count of failures |
/// |---|---|---|---|
/// | `Done`, `Requeue` | consumed | replaced | reset |
/// | `Skipped` | consumed | kept | kept |
/// | `Deferred` | put back | kept | kept |
/// | an error | consumed | see [`Context::retry_after`] | see [`Context::attempt`] |
///
/// [`Context::retry_after`]: crate::Context::retry_after
/// [`Context::attempt`]: crate::Context::attempt
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// The primary is in its desired state. The next reconcile runs when a trigger arrives, or
    /// after the resync period.
    Done,
    /// Reconcile again after this long, or sooner if a trigger arrives.
    Requeue(Duration),
    /// No work was done, because these triggers need none. A pending requeue or retry still runs.
    Skipped,
    /// No work was done yet. Reconcile with the same triggers after this long, and not sooner, even
    /// if more triggers arrive.
    Deferred(Duration),
}

impl Action {
    /// Returns the name that spans and metrics use for this action: `done`, `requeue`, `skipped` or
    /// `deferred`.
    pub fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Requeue(_) => "requeue",
            Self::Skipped => "skipped",
            Self::Deferred(_) => "deferred",
        }
    }
}
