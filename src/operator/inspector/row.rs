//! Works out what is happening to each primary, and says why in one line.

use std::cmp::Ordering;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    object::Key,
    pass::{ControllerState, History, Progress},
    queue::EntryView,
};

/// What is happening to a primary. The overview lists primaries in the order of these variants, so
/// that those which need attention come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    /// The object does not deserialize into its Rust type, so it is not reconciled.
    Undecodable,
    /// A reconcile has failed, and none has succeeded since.
    Failing,
    /// A reconcile is running now.
    Running,
    /// The next reconcile is held back, the object is terminating, or part of its workflow is held
    /// up.
    Waiting,
    /// A layer has skipped the latest reconcile, for example because the primary is paused.
    Skipped,
    /// A reconcile is due, and has not started yet.
    Queued,
    /// There is nothing to do until the next change or timer.
    Settled,
}

impl State {
    /// Returns the word that the page shows for this state. `draw.js` picks a colour by this word.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Undecodable => "undecodable",
            Self::Failing => "failing",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Skipped => "skipped",
            Self::Queued => "queued",
            Self::Settled => "settled",
        }
    }
}

/// Returns a row for each primary of `controller` whose key `filter` accepts.
pub(super) fn rows(controller: &ControllerState, filter: impl Fn(&Key) -> bool) -> Vec<Row> {
    // The entries are copied out, so that the queue is not locked while they are classified.
    let entries = controller.queue.with(|queue, now| queue.views(filter, now));
    entries
        .into_iter()
        .map(|(entry, running_since)| Row::new(entry, running_since))
        .collect()
}

/// One primary, as the inspector lists it.
pub(super) struct Row {
    pub(super) state: State,
    /// A copy of the primary's entry in the controller's queue.
    pub(super) entry: EntryView,
    /// When the running reconcile started, or `None` if no reconcile is running.
    running_since: Option<Instant>,
}

impl Row {
    fn new(entry: EntryView, running_since: Option<Instant>) -> Self {
        let mut row = Self {
            state: State::Settled,
            entry,
            running_since,
        };
        row.state = row.classify();
        row
    }

    /// Works out the primary's state from its queue entry and from the progress of its workflow.
    fn classify(&self) -> State {
        let entry = &self.entry;
        let is_triggered = entry.triggers > 0;
        let is_idle = !is_triggered && self.running_since.is_none();
        if entry.is_undecodable {
            State::Undecodable
        } else if is_idle && self.read_history(skipper).is_some() {
            State::Skipped
        } else if entry.failures > 0 {
            State::Failing
        } else if self.running_since.is_some() {
            State::Running
        } else if is_triggered && entry.next.is_none() {
            State::Queued
        } else if is_triggered || entry.object.is_terminating() || self.read_history(is_held_up) {
            State::Waiting
        } else {
            State::Settled
        }
    }

    pub(super) fn key(&self) -> &Key {
        self.entry.object.key()
    }

    /// Orders rows by state, and then by namespace and name.
    pub(super) fn display_order(&self, other: &Self) -> Ordering {
        (self.state, self.key()).cmp(&(other.state, other.key()))
    }

    /// Calls `read` with the record of the primary's latest reconciles. Returns the default value
    /// if this replica has not reconciled the primary yet.
    pub(super) fn read_history<T: Default>(&self, read: impl FnOnce(&History) -> T) -> T {
        match self.entry.state.get::<Mutex<History>>() {
            Some(history) => read(&history.lock()),
            None => T::default(),
        }
    }

    /// Returns the JSON of the primary's line in the overview.
    pub(super) fn summary(&self, is_leading: bool) -> Value {
        let mut why = self.reason();
        if self.entry.is_unwatched {
            let then = why.map_or(String::new(), |why| format!("; {why}"));
            why = Some(format!("it has left the selector{then}"));
        } else if !is_leading && self.state == State::Queued {
            why = Some("this replica is a standby, and does not reconcile".into());
        }
        json!({
            "namespace": self.key().namespace(),
            "name": self.key().name(),
            "state": self.state.label(),
            "why": why,
            "failures": self.entry.failures,
        })
    }

    /// Explains in one line why the primary is in its state, if there is anything to explain.
    fn reason(&self) -> Option<String> {
        match self.state {
            // The deserializer's error is not shown, because it quotes the object's contents.
            State::Undecodable => Some("it does not fit its Rust type; the log says where".into()),
            State::Failing => self.read_history(latest_error),
            State::Running => {
                let elapsed = self.running_since?.elapsed();
                Some(format!("for {elapsed:.1?}"))
            }
            State::Waiting if self.entry.triggers > 0 => Some("its next pass is held back".into()),
            State::Waiting => self
                .read_history(cause_of_delay)
                .or_else(|| Some(self.cause_of_lingering())),
            State::Skipped => {
                let mut why = format!("skipped by {}", self.read_history(skipper)?);
                if self.entry.failures > 0
                    && let Some(error) = self.read_history(latest_error)
                {
                    why += &format!("; before that it failed: {error}");
                }
                Some(why)
            }
            State::Queued | State::Settled => None,
        }
    }

    /// Says what keeps a terminating primary from being deleted.
    fn cause_of_lingering(&self) -> String {
        let finalizers = self.finalizers().join(", ");
        if finalizers.is_empty() {
            return "it is terminating".into();
        }
        format!("it is terminating, and these finalizers hold it: {finalizers}")
    }

    pub(super) fn finalizers(&self) -> Vec<String> {
        #[derive(Default, Deserialize)]
        struct Header {
            metadata: ObjectMeta,
        }
        let header: Header = self.entry.object.decode().unwrap_or_default();
        header.metadata.finalizers.unwrap_or_default()
    }
}

/// Returns `true` if any part of the primary's workflow reports that something holds it up.
fn is_held_up(history: &History) -> bool {
    history.graph.iter().any(|part| part.detail.is_some())
}

/// Names the first part of the primary's workflow that is held up, and says what holds it up.
fn cause_of_delay(history: &History) -> Option<String> {
    for part in &history.graph {
        // A blocked part only waits for another part, and that other part is the cause.
        if part.outcome == Progress::BLOCKED {
            continue;
        }
        if let Some(detail) = &part.detail {
            return Some(format!("{}: {detail}", part.name));
        }
    }
    None
}

/// Returns the error of the most recent reconcile that failed.
fn latest_error(history: &History) -> Option<String> {
    history.passes.iter().find_map(|pass| pass.error.clone())
}

/// Names the layer that skipped the most recent reconcile in `history`, if one did.
fn skipper(history: &History) -> Option<String> {
    history.passes.front()?.skipped_by.clone()
}
