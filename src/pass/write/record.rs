//! Updates what the runtime remembers about writes. No other step of a write changes those records.

use std::mem;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    Outcome, Write, Written,
    classify::Sent,
    hot::{Heat, HotObjects},
    repair::{Failure, describe},
    span,
    state::WriteState,
    written::Warnings,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot, Version},
    pass::{DryRunState, Pass, SeenGone, dry_run::would_change},
};

/// One primary remembers the failed repairs of at most this many objects.
const MAX_FAILED_REPAIRS: usize = 256;

/// The last repair that failed for each object that one primary applies.
#[derive(Default)]
struct FailedRepairs(Mutex<HashMap<(Kind, Key), Failure>>);

/// Records the responses of one write.
pub(super) struct Recorder<'a> {
    pass: &'a Pass,
    write: &'a Write,
    /// Queues the primary again if a relist skips the watch event for the given object.
    wake_on_relist: Box<dyn Fn(&Snapshot) + Send + Sync>,
    /// The resourceVersions that the write's requests are proved to have produced.
    own_versions: Vec<Version>,
    /// The distinct warnings that came with the responses.
    warnings: Vec<String>,
    /// In a dry run, the stored object with which the response is compared.
    before: Option<Snapshot>,
}

impl<'a> Recorder<'a> {
    /// Starts recording. Call this before the first request, because it counts the lists that the
    /// watches have made so far, and a relist during a request must show as a change in that count.
    pub(super) fn begin(pass: &'a Pass, write: &'a Write) -> Self {
        Self {
            pass,
            write,
            wake_on_relist: Box::new(pass.wake_on_relist(write.watches().to_vec())),
            own_versions: Vec::new(),
            warnings: Vec::new(),
            before: None,
        }
    }

    /// Records the result of reading the object, which a dry run needs for its report.
    pub(super) fn read(&mut self, object: Option<&Snapshot>, state: &WriteState) {
        if self.write.parts().dry_run && state.tries == 0 {
            self.before = object.cloned();
        }
    }

    /// Records a request that the API server accepted. Each is recorded at once, so that a
    /// preparatory patch is in the reconcile's log even if the write itself then fails.
    pub(super) fn response(&mut self, sent: &Sent, written: &Written) {
        if self.write.parts().dry_run {
            return;
        }
        self.own_versions.extend_from_slice(written.own_versions());
        let required = sent.preconditions.version.clone();
        let mut log = self.pass.write_log.lock();
        log.record(written, required, self.write.is_status());
    }

    pub(super) fn warned(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// Returns what earlier writes have learned about how others change the object.
    pub(super) fn earlier_heat(&self) -> Heat {
        let mut heat = match self.pass.object_state.get::<HotObjects>() {
            Some(hot) => hot.recall(self.write.target()),
            None => Heat::default(),
        };
        let mut watches = self.write.watches().iter();
        if let Some(live) = self.write.parts().known.object()
            && watches.any(|watch| watch.is_churning(live.uid()))
        {
            heat.warm_up();
        }
        heat
    }

    fn remember_heat(&self, heat: &Heat) {
        let slots = &self.pass.object_state;
        let hot = if heat.is_hot() {
            Some(slots.get_or_default::<HotObjects>())
        } else {
            slots.get()
        };
        if let Some(hot) = hot {
            hot.remember(self.write.target(), heat);
        }
    }

    /// Returns the last repair of the write's object that failed.
    pub(super) fn earlier_failure(&self) -> Option<Failure> {
        let failed = self.pass.object_state.get::<FailedRepairs>()?;
        failed.0.lock().get(&self.name()).cloned()
    }

    /// Records a repair that `decide` has given up, so that a retry costs only the apply.
    pub(super) fn decided(&self, result: &Result<Written, Error>, state: &WriteState) {
        if let (Err(error), Some(repair), Some(live)) =
            (result, &state.repair, state.known.object())
            && let Some(failure) = repair.failure(self.write, live, error)
        {
            let failed = self.pass.object_state.get_or_default::<FailedRepairs>();
            let mut failed = failed.0.lock();
            if failed.len() >= MAX_FAILED_REPAIRS {
                failed.clear();
            }
            failed.insert(self.name(), failure);
        }
    }

    fn name(&self) -> (Kind, Key) {
        let target = self.write.target();
        (target.kind.clone(), target.key.clone())
    }

    /// Records the end of the write, and completes its result.
    pub(super) fn finish(
        mut self,
        result: Result<Written, Error>,
        state: &WriteState,
    ) -> Result<Written, Error> {
        span::record_conflicts(state.conflicts);
        let mut written = match result {
            Ok(written) => written,
            Err(error) => {
                self.note_refusal(&error, state);
                return Err(error);
            }
        };
        self.remember_heat(&state.heat);
        self.warn_of_unproved_takeover(state);
        self.log_removed_obstacles(state);
        if state.accepted.is_some() && !self.write.parts().dry_run {
            self.pass.write_log.lock().record(&written, None, false);
        }
        written.warnings = Warnings(mem::take(&mut self.warnings).into());
        written.receipt.own_versions = mem::take(&mut self.own_versions);
        match (&self.pass.controller.dry_run, written.snapshot()) {
            _ if self.write.parts().is_trial => self.judge_trial(&mut written),
            (Some(dry_run), _) => self.report(dry_run, &mut written),
            (None, Some(object)) => (self.wake_on_relist)(object),
            (None, None) => self.note_deletion(&written),
        }
        Ok(written)
    }

    /// Corrects the outcome of a dry run that the caller asked for. Its response keeps the old
    /// resourceVersion, so it always looks unchanged.
    fn judge_trial(&self, written: &mut Written) {
        if let (Some(before), Some(after)) = (&self.before, written.snapshot())
            && written.outcome() == Outcome::Unchanged
            && would_change(before, after, self.write.is_status())
        {
            written.receipt.outcome = Outcome::Changed;
        }
    }

    /// Adds the write to the report of a dry run.
    fn report(&self, dry_run: &DryRunState, written: &mut Written) {
        let primary = self.pass.object.target();
        // A subresource's response does not show the object, so there is nothing to compare.
        if let Some(subresource) = self.write.body().subresource() {
            dry_run.record_subresource(primary, self.write, subresource.name);
            return;
        }
        let is_same_object = |before: &&Snapshot| Some(before.uid()) == written.target().uid();
        let before = self.before.as_ref().filter(is_same_object);
        let would_change = dry_run.record(primary, self.write, before, written.snapshot());
        // The response to a dry run keeps the old resourceVersion, so it always looks unchanged.
        if would_change && written.outcome() == Outcome::Unchanged {
            written.receipt.outcome = Outcome::Changed;
        }
    }

    /// Arranges for a reconcile as soon as another owner's object is no longer in the write's way.
    fn note_refusal(&self, error: &Error, state: &WriteState) {
        if error.kind() == ErrorKind::Ownership
            && !self.write.body().is_delete()
            && let Some(obstacle) = state.known.object()
        {
            self.pass.wake_when_released(obstacle);
        }
    }

    fn warn_of_unproved_takeover(&self, state: &WriteState) {
        if let Some(owner) = &self.write.parts().owner
            && let Some(before) = state.known.object()
            && owner.succeeds_without_proof(before)
        {
            tracing::warn!(
                write = %self.write,
                "took an object in another cluster from a primary with the same name and another \
                 uid, which may still exist elsewhere; confirm this with `.adopt()`, or use a \
                 workflow, which asks for proof"
            );
        }
    }

    fn log_removed_obstacles(&self, state: &WriteState) {
        for path in state.repair.iter().flat_map(|repair| repair.removed()) {
            tracing::info!(
                write = %self.write,
                field = describe(path),
                "removed a field that was in the way of an apply"
            );
        }
    }

    fn note_deletion(&self, written: &Written) {
        for watch in self.write.watches() {
            watch.await_deletion(written.target());
        }
        if written.target().uid() == Some(self.pass.object.uid()) {
            self.pass.object_state.insert(SeenGone);
        }
    }
}
