//! Records each primary's latest reconciles for the inspector.
//!
//! The records are kept only while the inspector is enabled. They are stored in the primary's
//! per-object state, so they are dropped when the primary is deleted.

use std::{collections::VecDeque, fmt, mem, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    Context, LayerDecisions,
    write::{Outcome, Write, Written, ending},
};
use crate::{
    error::{Error, ErrorKind, Result},
    queue::{Action, Phase, Started, Trigger},
    telemetry::{truncate, truncated_error},
};

/// How many reconciles are kept for each primary.
const MAX_PASSES: usize = 10;

/// How many triggers, and how many writes, are listed for one reconcile. The rest are only counted.
const MAX_LISTED: usize = 20;

/// The length to which the `detail` of a [`Progress`] is truncated.
const MAX_DETAIL_BYTES: usize = 1024;

/// What the inspector shows about the past reconciles of one primary. The inspector's page receives
/// this as JSON, so it depends on the names of the fields.
#[derive(Clone, Default, Serialize)]
pub(crate) struct History {
    /// The latest reconciles, newest first. Echoes are left out.
    pub(crate) passes: VecDeque<PassRecord>,
    /// How many reconciles were echoes, which means that only our own writes triggered them.
    pub(crate) echoes: u64,
    /// The parts from the latest call of `Context::show_progress`.
    pub(crate) graph: Vec<Progress>,
}

/// What happened in one reconcile, in the form in which the inspector's page receives it.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PassRecord {
    /// When the reconcile began, in milliseconds since the Unix epoch.
    began: i64,
    /// How long the oldest trigger waited in the queue.
    queued_seconds: f64,
    /// How long the reconcile ran.
    seconds: f64,
    /// How many attempts had failed in a row before this reconcile.
    attempt: u32,
    triggers: Vec<String>,
    /// How many triggers did not fit in `triggers`.
    more_triggers: usize,
    /// The word for the `Action` that the reconcile returned, or `failed`.
    pub(crate) outcome: &'static str,
    /// Which layer skipped the reconcile, as far as that is known.
    pub(crate) skipped_by: Option<String>,
    pub(crate) error: Option<String>,
    /// The kind of the first lapstrake error in the chain of `error`.
    #[serde(skip)]
    pub(crate) error_kind: Option<ErrorKind>,
    writes: Vec<WriteRecord>,
    /// How many writes did not fit in `writes`.
    more_writes: usize,
    /// How many writes a layer skipped. Those are not listed in `writes`.
    skipped_writes: usize,
}

impl PassRecord {
    /// Lists or counts a write that the reconcile has made.
    fn add_write(&mut self, write: &Write, result: Result<&Written, &Error>) {
        let outcome = match result.map(Written::outcome) {
            Ok(Outcome::Skipped) => {
                self.skipped_writes += 1;
                return;
            }
            Ok(outcome) => outcome.word(),
            Err(_) => ending(result),
        };
        if self.writes.len() == MAX_LISTED {
            self.more_writes += 1;
            // A failed write says more than a successful one, so it takes the place of the last of those.
            let success = self.writes.iter().rposition(|listed| !listed.has_failed);
            match success {
                Some(index) if result.is_err() => _ = self.writes.remove(index),
                _ => return,
            }
        }
        self.writes.push(WriteRecord {
            write: write.to_string(),
            outcome,
            has_failed: result.is_err(),
        });
    }
}

/// One write in a [`PassRecord`].
#[derive(Clone, Serialize)]
struct WriteRecord {
    /// The verb and the target of the write.
    write: String,
    /// The word for the write's `Outcome`, or else `conflicted` or `failed`.
    outcome: &'static str,
    #[serde(skip)]
    has_failed: bool,
}

/// The state of one part of the work on a primary, such as a node of a workflow.
///
/// Give these to [`Context::show_progress`], and the inspector draws them as a graph.
#[derive(Clone, Debug, Serialize)]
pub struct Progress {
    pub(crate) name: String,
    pub(crate) outcome: &'static str,
    /// What this part is waiting for, or `None` if nothing holds it up.
    pub(crate) detail: Option<String>,
    /// The indexes, in the list of parts, of the parts that this part depends on.
    after: Vec<usize>,
}

impl Progress {
    /// The outcome of a part that waits only because a part that it depends on is held up.
    ///
    /// When the inspector says in one line why a primary is waiting, it passes over such parts and
    /// shows the `detail` of the part that is the cause.
    pub const BLOCKED: &'static str = "blocked";

    /// Describes the part called `name`.
    ///
    /// - `outcome` is the state of the part in one word. The inspector has colours for `ready`,
    ///   `waiting`, `deleting`, `failed` and [`blocked`](Self::BLOCKED).
    /// - `detail` says what holds the part up, and is `None` if nothing does. It is truncated to
    ///   1 KiB.
    /// - `after` holds the indexes of the parts that this part depends on. Those parts must come
    ///   earlier in the list that is given to [`Context::show_progress`].
    pub fn new(
        name: impl Into<String>,
        outcome: &'static str,
        detail: Option<String>,
        after: Vec<usize>,
    ) -> Self {
        Self {
            name: name.into(),
            outcome,
            detail: detail.map(|detail| truncate(detail, MAX_DETAIL_BYTES)),
            after,
        }
    }
}

/// How far down its stack a reconcile has gone. tower's layers have no name, and leave no trace.
#[derive(Clone, Copy, Default)]
pub(crate) enum Reached {
    /// It has entered no layer with a name.
    #[default]
    Top,
    /// It has entered this layer, and gone no further.
    Exactly(&'static str),
    /// It has entered this layer, and may have gone on into layers that have no name.
    AtLeast(&'static str),
}

impl fmt::Display for Reached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Top => f.write_str("a layer that has no name"),
            Self::Exactly(name) => f.write_str(name),
            Self::AtLeast(name) => write!(f, "{name}, or a layer below it that has no name"),
        }
    }
}

/// Describes one of the triggers of the reconcile that has `started`.
fn describe(trigger: &Trigger, started: &Started) -> String {
    let has_left = started.phase == Some(Phase::Unwatched);
    match trigger {
        Trigger::Timer if started.attempt > 0 => "retry".into(),
        Trigger::Deleted { target } if has_left && target.uid() == Some(started.object.uid()) => {
            format!("{target} left the selector")
        }
        _ => trigger.to_string(),
    }
}

/// The record of a reconcile that is still running.
pub(crate) struct Recording {
    /// The primary's history, which receives the record when the reconcile ends.
    history: Arc<Mutex<History>>,
    /// This is shared with the observer that adds the reconcile's writes to it.
    record: Arc<Mutex<PassRecord>>,
    began: Instant,
}

impl Recording {
    /// Starts to record the reconcile that `cx` belongs to, including all of its later writes.
    pub(crate) fn begin(cx: &Context, started: &Started) -> Self {
        let listed_triggers = started.triggers.iter().take(MAX_LISTED);
        let record = Arc::new(Mutex::new(PassRecord {
            began: Timestamp::now().as_millisecond(),
            queued_seconds: started.waited.as_secs_f64(),
            attempt: started.attempt,
            triggers: listed_triggers.map(|it| describe(it, started)).collect(),
            more_triggers: started.triggers.len().saturating_sub(MAX_LISTED),
            ..PassRecord::default()
        }));
        let for_observer = record.clone();
        cx.on_write(move |write, result| for_observer.lock().add_write(write, result));
        Self {
            history: cx.object_state(),
            record,
            began: Instant::now(),
        }
    }

    /// Adds the finished reconcile to the primary's history. An echo is only counted, so that
    /// echoes do not push out the reconciles that did some work.
    pub(crate) fn end(self, result: &Result<Action>, decisions: &LayerDecisions) {
        let mut record = mem::take(&mut *self.record.lock());
        record.seconds = self.began.elapsed().as_secs_f64();
        match result {
            Ok(action) => record.outcome = action.word(),
            Err(error) => {
                record.outcome = "failed";
                record.error_kind = Error::find(&**error).map(Error::kind);
                record.error = Some(truncated_error(&**error));
            }
        }
        if matches!(result, Ok(Action::Skipped)) {
            record.skipped_by = Some(decisions.reached.to_string());
        }
        let mut history = self.history.lock();
        if decisions.is_echo {
            history.echoes += 1;
        } else {
            history.passes.truncate(MAX_PASSES - 1);
            history.passes.push_front(record);
        }
    }
}
