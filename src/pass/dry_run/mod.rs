//! A run in which each primary gets one pass, and the server stores nothing.

mod diff;

use std::{collections::HashSet, error::Error as StdError, fmt, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    object::{Snapshot, Target},
    pass::write::Write,
    queue::SharedQueue,
    telemetry::brief,
};

const POLL: Duration = Duration::from_millis(20);
/// How long to wait for primaries that layers keep deferring, once no other gets through.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a dry run found, from [`Operator::dry_run`](crate::Operator::dry_run). It displays as a diff and a summary.
///
/// The diff leaves out what the server assigns, and the values and annotations of Secrets.
#[derive(Clone, Debug, Default)]
pub struct DryRun {
    passes: usize,
    /// Primaries that had no pass, because the run was stopped or layers kept deferring them.
    missed: usize,
    findings: Vec<Finding>,
}

#[derive(Clone, Debug)]
struct Finding {
    primary: String,
    sort: Sort,
    heading: String,
    lines: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sort {
    Create,
    Change,
    Delete,
    Other,
    Failure,
}

/// One controller's part in a dry run.
#[derive(Default)]
pub(crate) struct DryRunState {
    /// The uids that are still to have their pass.
    pending: Mutex<HashSet<Box<str>>>,
    found: Mutex<DryRun>,
}

impl DryRunState {
    /// Reports something that the reconcile of `primary` would have done outside the cluster.
    pub(super) fn would(&self, primary: &Target, deed: &dyn fmt::Display) {
        self.find(primary, Sort::Other, format!("would {deed}"), Vec::new());
    }

    /// Notes the primaries that there are now. Later ones are left out, so that the run ends.
    pub(crate) fn begin(&self, queue: &SharedQueue) {
        *self.pending.lock() = queue.with(|queue, _| {
            queue
                .primaries()
                .map(|object| object.uid().into())
                .collect()
        });
    }

    /// Whether this is the primary's first pass.
    pub(crate) fn admit(&self, uid: &str) -> bool {
        let is_first = self.pending.lock().remove(uid);
        self.found.lock().passes += usize::from(is_first);
        is_first
    }

    pub(crate) async fn until_over(&self, queue: &SharedQueue) {
        let mut progress = (0, Instant::now());
        loop {
            let (is_at_rest, is_over) = queue.with(|queue, _| {
                (
                    queue.is_at_rest(),
                    !self.pending.lock().iter().any(|uid| queue.knows(uid)),
                )
            });
            let passes = self.found.lock().passes;
            if passes > progress.0 {
                progress = (passes, Instant::now());
            }
            if is_at_rest && (is_over || progress.1.elapsed() > PATIENCE) {
                return queue.with(|queue, _| self.pending.lock().retain(|uid| queue.knows(uid)));
            }
            sleep(POLL).await;
        }
    }

    /// Takes back a pass that a layer has put off.
    pub(crate) fn defer(&self, uid: &str) {
        self.pending.lock().insert(uid.into());
        self.found.lock().passes -= 1;
    }

    /// Notes what a write would do, and says whether that is anything.
    pub(crate) fn record(
        &self,
        primary: &Target,
        write: &Write,
        before: Option<&Snapshot>,
        after: Option<&Snapshot>,
    ) -> bool {
        let target = write.target();
        let (sort, lines) = match (before, after) {
            (None, None) => return false,
            (None, Some(_)) => (Sort::Create, diff::creation(write)),
            (Some(before), Some(after)) if after.is_terminating() == before.is_terminating() => {
                (Sort::Change, diff::change(before, after, write.is_status()))
            }
            (Some(_), _) => (Sort::Delete, Vec::new()),
        };
        if sort == Sort::Change && lines.is_empty() {
            return false;
        }
        let place = target
            .kind()
            .cluster()
            .map(|cluster| format!(" in cluster {}", cluster.name()))
            .unwrap_or_default();
        self.find(primary, sort, format!("{target}{place}"), lines);
        true
    }

    pub(crate) fn fail(&self, primary: &Target, error: &(dyn StdError + 'static)) {
        self.find(
            primary,
            Sort::Failure,
            format!("the pass failed: {}", brief(error)),
            Vec::new(),
        );
    }

    fn find(&self, primary: &Target, sort: Sort, heading: String, lines: Vec<String>) {
        self.found.lock().findings.push(Finding {
            primary: primary.to_string(),
            sort,
            heading,
            lines,
        });
    }
}

impl DryRun {
    pub(crate) fn of<'a>(dry_runs: impl Iterator<Item = &'a DryRunState>) -> Self {
        let mut all = Self::default();
        for dry_run in dry_runs {
            let found = std::mem::take(&mut *dry_run.found.lock());
            all.passes += found.passes;
            all.missed += dry_run.pending.lock().len();
            all.findings.extend(found.findings);
        }
        all.findings.sort_by(|a, b| a.primary.cmp(&b.primary));
        all
    }

    /// How many writes would have changed something, and how many other deeds were left undone.
    pub fn changes(&self) -> usize {
        self.findings.len() - self.failures()
    }

    /// How many passes failed.
    pub fn failures(&self) -> usize {
        self.count(Sort::Failure)
    }

    fn count(&self, sort: Sort) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.sort == sort)
            .count()
    }
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Names and error texts must not drive the terminal.
        let plain = |text: &str| text.replace(char::is_control, " ");
        for findings in self.findings.chunk_by(|a, b| a.primary == b.primary) {
            findings
                .iter()
                .take(1)
                .try_for_each(|first| writeln!(f, "{}", plain(&first.primary)))?;
            for Finding {
                sort,
                heading,
                lines,
                ..
            } in findings
            {
                let mark = match sort {
                    Sort::Create => "+ create",
                    Sort::Change => "~ change",
                    Sort::Delete => "- delete",
                    Sort::Other => "*",
                    Sort::Failure => "!",
                };
                writeln!(f, "  {mark} {}", plain(heading))?;
                lines
                    .iter()
                    .try_for_each(|line| writeln!(f, "      {}", plain(line)))?;
            }
            writeln!(f)?;
        }
        let [create, change, delete, other, failed] = [
            Sort::Create,
            Sort::Change,
            Sort::Delete,
            Sort::Other,
            Sort::Failure,
        ]
        .map(|sort| self.count(sort));
        let primaries = if self.passes == 1 {
            "primary"
        } else {
            "primaries"
        };
        write!(
            f,
            "Dry run over {} {primaries}: {create} to create, {change} to change, {delete} to delete, ",
            self.passes
        )?;
        write!(
            f,
            "{other} outside the cluster, {failed} failed. Nothing was written."
        )?;
        if self.missed > 0 {
            write!(f, " {} had no pass.", self.missed)?;
        }
        Ok(())
    }
}
