//! Tracks a dry run, in which each primary is reconciled once and the API server stores nothing.

mod diff;
mod report;

use std::{collections::HashSet, error::Error as StdError, fmt, mem, sync::Arc, time::Duration};

use kube::Client;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::write::{EVICTION, Write};
use crate::{
    api::{Averted, Effect, dry_run_client},
    object::{Snapshot, Target},
    queue::SharedQueue,
    telemetry::truncated_error,
};
pub use report::DryRun;
use report::{Category, Finding};

/// How often to check whether a dry run is over.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How long a dry run waits for primaries that layers keep deferring. The wait starts again each
/// time that another primary is reconciled.
const DEFERRAL_TIMEOUT: Duration = Duration::from_secs(60);

/// The progress and the findings of one controller in a dry run.
#[derive(Default)]
pub(crate) struct DryRunState {
    /// The uids of the primaries that have not been reconciled yet.
    pending: Mutex<HashSet<Box<str>>>,
    /// What this controller's reconciles have found so far.
    report: Arc<Mutex<DryRun>>,
}

impl DryRunState {
    /// Marks every primary that `queue` has now as pending. Primaries that are created later are
    /// not reconciled, so that the dry run is sure to end.
    pub(crate) fn begin(&self, queue: &SharedQueue) {
        let uids = queue.with(|queue, _| {
            queue
                .primaries()
                .map(|object| object.uid().into())
                .collect()
        });
        *self.pending.lock() = uids;
    }

    /// Returns `true`, and counts a reconcile, if the primary with `uid` is still pending. A dry
    /// run skips any other reconcile.
    pub(crate) fn admit(&self, uid: &str) -> bool {
        let was_pending = self.pending.lock().remove(uid);
        if was_pending {
            self.report.lock().passes += 1;
        }
        was_pending
    }

    /// Undoes [`admit`](Self::admit) for a reconcile that a layer has deferred, so that the primary
    /// with `uid` is reconciled again.
    pub(crate) fn defer(&self, uid: &str) {
        self.pending.lock().insert(uid.into());
        self.report.lock().passes -= 1;
    }

    /// Waits until every pending primary has been reconciled or deleted, and `queue` is at rest.
    ///
    /// If no further primary is reconciled for [`DEFERRAL_TIMEOUT`], this gives up on the pending
    /// ones, and the report counts them as missed.
    pub(crate) async fn until_over(&self, queue: &SharedQueue) {
        let mut most_passes = 0;
        let mut last_progress = Instant::now();
        loop {
            // Both facts are read under one lock of the queue. Otherwise the last reconcile could
            // start between the two reads, and the run would look finished while it is running.
            let (is_idle, has_pending) = queue.with(|queue, _| {
                let is_idle = queue.is_idle();
                let has_pending = self.pending.lock().iter().any(|uid| queue.knows(uid));
                (is_idle, has_pending)
            });
            let passes = self.report.lock().passes;
            if passes > most_passes {
                most_passes = passes;
                last_progress = Instant::now();
            }
            if is_idle && (!has_pending || last_progress.elapsed() > DEFERRAL_TIMEOUT) {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        // A primary that was deleted before its turn does not count as missed.
        queue.with(|queue, _| self.pending.lock().retain(|uid| queue.knows(uid)));
    }

    /// Adds to the report what `write`, made in the reconcile of `primary`, would have done.
    /// Returns `false`, and adds nothing, if the write would have changed nothing.
    ///
    /// `before` is the stored object, and `after` is the object in the API server's dry-run
    /// response. Each is `None` if the object does not exist at that point.
    pub(crate) fn record(
        &self,
        primary: &Target,
        write: &Write,
        before: Option<&Snapshot>,
        after: Option<&Snapshot>,
    ) -> bool {
        let (category, lines) = match (before, after) {
            (None, None) => return false,
            (None, Some(_)) => (Category::Create, diff::creation(write)),
            (Some(before), Some(after)) if after.is_terminating() == before.is_terminating() => {
                let lines = diff::change(before, after, write.is_status());
                if lines.is_empty() {
                    return false;
                }
                (Category::Change, lines)
            }
            // The object is gone, or it has gained a deletionTimestamp.
            (Some(_), _) => (Category::Delete, Vec::new()),
        };
        self.add_finding(primary, category, describe(write.target()), lines);
        true
    }

    /// Adds to the report a `write` to the subresource `name`, made in the reconcile of `primary`.
    /// There is no diff, because the response does not show the object.
    pub(crate) fn record_subresource(&self, primary: &Target, write: &Write, name: &str) {
        let category = match name {
            EVICTION => Category::Delete,
            _ => Category::Change,
        };
        let heading = format!("{} ({name})", describe(write.target()));
        self.add_finding(primary, category, heading, Vec::new());
    }

    /// Adds to the report something that the reconcile of `primary` would have done outside the
    /// cluster.
    pub(crate) fn would(&self, primary: &dyn fmt::Display, deed: &dyn fmt::Display) {
        let heading = format!("would {deed}");
        self.add_finding(primary, Category::External, heading, Vec::new());
    }

    /// Wraps `client` so that it cannot change the cluster. What it would have done is added to the
    /// report under `user`, which is the primary if the client belongs to one reconcile.
    pub(crate) fn guard(&self, client: Client, user: String) -> Client {
        let report = self.report.clone();
        dry_run_client(client, move |Averted { effect, subject }| {
            let category = match effect {
                Effect::Create => Category::Create,
                Effect::Change => Category::Change,
                Effect::Delete => Category::Delete,
                Effect::Unknown => Category::External,
            };
            let heading = match effect {
                Effect::Unknown => {
                    format!("would send a request to {subject}, which has no dry run")
                }
                _ => format!("{subject} (through a client)"),
            };
            report.lock().findings.push(Finding {
                primary: user.clone(),
                category,
                heading,
                diff: Vec::new(),
            });
        })
    }

    /// Adds to the report that the reconcile of `primary` has failed with `error`.
    pub(crate) fn fail(&self, primary: &Target, error: &(dyn StdError + 'static)) {
        let heading = format!("the pass failed: {}", truncated_error(error));
        self.add_finding(primary, Category::Failure, heading, Vec::new());
    }

    /// Adds to the report that a leader task has failed with `error`.
    pub(crate) fn fail_task(&self, task: &dyn fmt::Display, error: &(dyn StdError + 'static)) {
        let heading = format!("the task failed: {}", truncated_error(error));
        self.add_finding(task, Category::Failure, heading, Vec::new());
    }

    fn add_finding(
        &self,
        primary: &dyn fmt::Display,
        category: Category,
        heading: String,
        diff: Vec<String>,
    ) {
        self.report.lock().findings.push(Finding {
            primary: primary.to_string(),
            category,
            heading,
            diff,
        });
    }
}

/// Returns `true` if `after`, the response to a dry run, differs from the stored object `before`.
pub(super) fn would_change(before: &Snapshot, after: &Snapshot, only_status: bool) -> bool {
    !diff::change(before, after, only_status).is_empty()
}

/// Names `target` in the report, with its cluster if that is not the controller's.
fn describe(target: &Target) -> String {
    match target.kind().cluster() {
        Some(cluster) => format!("{target} in cluster {}", cluster.name()),
        None => target.to_string(),
    }
}

impl DryRun {
    /// Takes the findings out of each controller's state, and merges them into one report.
    pub(crate) fn of<'a>(dry_runs: impl Iterator<Item = &'a DryRunState>) -> Self {
        let mut merged = Self::default();
        for dry_run in dry_runs {
            let report = mem::take(&mut *dry_run.report.lock());
            merged.passes += report.passes;
            merged.missed += dry_run.pending.lock().len();
            merged.findings.extend(report.findings);
        }
        // The sort is stable, so the findings of each primary stay in the order in which they came.
        merged.findings.sort_by(|a, b| a.primary.cmp(&b.primary));
        merged
    }
}
