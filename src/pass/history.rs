//! Each primary's latest passes. They are kept only while the inspector is on, and go with the primary.

use std::{collections::VecDeque, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    error::Result,
    pass::{
        Context,
        write::{Outcome, ending},
    },
    queue::{Action, Started},
    telemetry::{brief, cut},
};

const PASSES: usize = 10;
/// Of a pass's triggers, and of its writes.
const LINES: usize = 20;
const DETAIL_BYTES: usize = 1024;

#[derive(Clone, Default, Serialize)]
pub(crate) struct History {
    /// The latest first.
    pub(crate) passes: VecDeque<PassRecord>,
    pub(crate) echoes: u64,
    pub(crate) graph: Vec<Progress>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PassRecord {
    /// In milliseconds since 1970.
    began: i64,
    queued_seconds: f64,
    seconds: f64,
    attempt: u32,
    triggers: Vec<String>,
    more_triggers: usize,
    pub(crate) outcome: &'static str,
    pub(crate) error: Option<String>,
    writes: Vec<WriteRecord>,
    more_writes: usize,
    skipped_writes: usize,
}

#[derive(Clone, Serialize)]
struct WriteRecord {
    write: String,
    outcome: &'static str,
}

/// How far one part of the work on a primary has got, for [`Context::show_progress`].
#[derive(Clone, Debug, Serialize)]
pub struct Progress {
    pub(crate) name: String,
    pub(crate) outcome: &'static str,
    pub(crate) detail: Option<String>,
    after: Vec<usize>,
}

impl Progress {
    /// The outcome of a part that waits only because a part that it depends on is held up.
    ///
    /// When the inspector says in one line why a primary is waiting, it passes over such parts and
    /// shows the `detail` of the part that is the cause.
    pub const BLOCKED: &'static str = "blocked";

    /// A part with its `outcome` in one word. `detail` says what holds it up, and `None` that nothing does. `after` has
    /// the places of the earlier parts that it depends on.
    ///
    /// The page has colours for `ready`, `waiting`, `deleting`, `blocked` and `failed`.
    pub fn new(
        name: impl Into<String>,
        outcome: &'static str,
        detail: Option<String>,
        after: Vec<usize>,
    ) -> Self {
        Self {
            name: name.into(),
            outcome,
            detail: detail.map(|detail| cut(detail, DETAIL_BYTES)),
            after,
        }
    }
}

/// A pass that is being written down.
pub(crate) struct Recording {
    history: Arc<Mutex<History>>,
    record: Arc<Mutex<PassRecord>>,
    began: Instant,
}

impl Recording {
    pub(crate) fn begin(cx: &Context, started: &Started) -> Self {
        let record = Arc::new(Mutex::new(PassRecord {
            began: Timestamp::now().as_millisecond(),
            queued_seconds: started.waited.as_secs_f64(),
            attempt: started.attempt,
            triggers: started
                .triggers
                .iter()
                .take(LINES)
                .map(ToString::to_string)
                .collect(),
            more_triggers: started.triggers.len().saturating_sub(LINES),
            ..PassRecord::default()
        }));
        let shared = record.clone();
        cx.on_write(move |write, result| {
            let mut record = shared.lock();
            match result.map(|written| written.outcome()) {
                Ok(Outcome::Skipped) => record.skipped_writes += 1,
                _ if record.writes.len() == LINES => record.more_writes += 1,
                outcome => {
                    let outcome = outcome.map_or(ending(result), Outcome::word);
                    record.writes.push(WriteRecord {
                        write: write.to_string(),
                        outcome,
                    });
                }
            }
        });
        Self {
            history: cx.object_state(),
            record,
            began: Instant::now(),
        }
    }

    pub(crate) fn end(self, result: &Result<Action>, is_echo: bool) {
        let mut record = std::mem::take(&mut *self.record.lock());
        record.seconds = self.began.elapsed().as_secs_f64();
        record.outcome = result.as_ref().map_or("failed", |action| action.word());
        record.error = result.as_ref().err().map(|error| brief(&**error));
        let mut history = self.history.lock();
        if is_echo {
            history.echoes += 1;
        } else {
            history.passes.truncate(PASSES - 1);
            history.passes.push_front(record);
        }
    }
}
