//! Identifies one run of a task.

use k8s_openapi::jiff::Timestamp;
use lapstrake::Target;

use super::{names, time::timestamp, timetable::Second};

/// One run of a task. A retry, also by another replica, is given an equal `Run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    scheduled: Timestamp,
    id: String,
    previous_id: Option<String>,
}

impl Run {
    pub(super) fn new(primary: &Target, task: &str, time: Second, last: Option<Second>) -> Self {
        Self {
            scheduled: timestamp(time),
            id: names::run_id(primary, task, time),
            previous_id: last.map(|last| names::run_id(primary, task, last)),
        }
    }

    /// Returns the time for which the run was scheduled. The run may have started much later.
    pub fn scheduled(&self) -> Timestamp {
        self.scheduled
    }

    /// Returns a name for what the run creates, such as `shop-backup-5f0c81d2-20260329-010000`.
    ///
    /// It is a DNS label of at most 52 characters, made from the primary's name, the task's name, a
    /// hash of both with the primary's kind and namespace, and the scheduled time in UTC. The ids of
    /// one primary's task sort by time.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the [id](Self::id) of the last run that succeeded. With it, a task can find out
    /// whether the Job that it started last time is still running.
    pub fn previous_id(&self) -> Option<&str> {
        self.previous_id.as_deref()
    }
}
