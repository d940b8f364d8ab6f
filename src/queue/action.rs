//! The phase in which a reconcile finds its primary, and the action with which it ends.

use std::time::Duration;

use crate::object::Snapshot;

/// Where a primary is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It exists and nobody has asked to delete it.
    Live,
    /// It has a deletion mark, and finalizers hold it.
    Terminating,
    /// It no longer exists, and the request holds its last known state. Only in all-events mode.
    Gone,
    /// It has left the controller's selector or namespaces, and may well still exist. This is its last pass, and comes
    /// only if it has finalizers, or in all-events mode.
    Unwatched,
}

impl Phase {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        if snapshot.is_terminating() {
            Self::Terminating
        } else {
            Self::Live
        }
    }
}

/// How a pass ended, and so when the next one runs.
///
/// | Result | Triggers | Timer | Count of failures |
/// |---|---|---|---|
/// | `Done`, `Requeue` | consumed | replaced | reset |
/// | `Skipped` | consumed | kept | kept |
/// | `Deferred` | put back | kept | kept |
/// | an error | consumed | see [`Context::retry_after`](crate::Context::retry_after) | see [`Context::attempt`](crate::Context::attempt) |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// All is as it should be. The next pass comes with a trigger, or after the maximum interval.
    Done,
    /// Run again after this long, or sooner if a trigger comes.
    Requeue(Duration),
    /// Nothing was done, and these triggers need no pass. A pending requeue or retry stands.
    Skipped,
    /// Nothing was done yet. Run with these triggers after this long, and not before.
    Deferred(Duration),
}

impl Action {
    /// `done`, `requeue`, `skipped` or `deferred`, as spans and metrics have it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Requeue(_) => "requeue",
            Self::Skipped => "skipped",
            Self::Deferred(_) => "deferred",
        }
    }
}
