//! Gets an apply past what the live object already holds. The functions here do no I/O.
//!
//! The API server validates the result of merging our fields into the live object. That result can
//! be invalid although our fields are valid: a default or another manager's field may exclude one of
//! ours. Such a field is an *obstacle*. After a 422, a repair takes these steps:
//!
//! 1. A dry-run create shows whether our object is invalid by itself, which nothing can repair.
//! 2. Dry-run patches, called *trials*, try the merged object without one suspect after another. A
//!    suspect counts as an obstacle only if one of the API server's objections goes with it.
//! 3. Once a trial passes, a handover makes us the only owner of the obstacles. The apply is sent
//!    again, and removes them in the same write that makes our change.
//!
//! Nothing is stored before a trial has passed, so a repair that fails leaves no trace.

mod causes;
mod explain;
mod merge;
mod suspects;
#[cfg(test)]
mod tests;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde_json::Value;

use super::{
    Body, Outcome, Write, Written, decide::NextStep, field_set::Path, state::WriteState, wire,
};
use crate::{
    error::{Error, ErrorKind, Recourse},
    object::Snapshot,
};
use causes::Cause;
pub(super) use explain::{describe, immutable};
use merge::Preview;
use suspects::Removal;

/// One repair tries at most this many suspects.
const MAX_SUSPECTS: usize = 24;

/// The progress of a write whose apply was refused because of the object's contents.
pub(super) struct Repair {
    /// The API server's refusal of the apply.
    pub(super) refusal: Error,
    stage: Stage,
    /// The last repair of the same object that failed, in an earlier write.
    earlier: Option<Failure>,
    /// Whether the API server found fault with the object as a new one, though for other reasons
    /// than with the apply. It may be only a part of an object, and so cannot replace the live one.
    is_partial: bool,
    /// The API server's objections to the merged object without `obstacles`.
    objections: Vec<Cause>,
    obstacles: Vec<Path>,
    /// The suspects that have been tried since the last obstacle was found.
    cleared: Vec<Removal>,
    suspects_tried: usize,
}

enum Stage {
    /// The dry-run create comes next.
    Refused,
    /// A trial with nothing removed comes next. Our merge only imitates the API server's, so later
    /// trials are compared with this one and not with the apply.
    Baseline,
    Searching,
    /// A trial has passed, with this response, and the handover comes next.
    Found(Snapshot),
    /// The `managedFields` name an API version that lacks some of the object's fields.
    OtherVersion,
    /// The handover is done, and the apply is sent again.
    Prepared,
    /// The object is invalid by itself.
    Invalid,
    /// The object is valid, but no removal was found that lets the apply through.
    Stuck,
    /// A request of the repair failed for a reason that may pass.
    Interrupted,
}

/// What the handover must do for a repair.
pub(super) enum Cure<'a> {
    Remove(&'a [Path]),
    /// To apply, the API server converts the object to the version of each `managedFields` entry.
    /// A CRD without a conversion webhook keeps the newer fields in that conversion, and the older
    /// schema then rejects them. Such versions name their fields alike, so the entries can move.
    MoveEntriesToOurVersion,
}

/// A dry run that a repair needs.
pub(super) enum Probe {
    /// Create this object.
    Create(Value),
    /// Replace the contents of the live object with those of `object`, which lacks `suspect`.
    Trial {
        object: Value,
        suspect: Option<Removal>,
    },
}

/// A repair that failed. It is remembered so that a retry of the same apply need not repeat it.
#[derive(Clone)]
pub(super) struct Failure {
    /// A hash of the apply, the refusal and the live object.
    situation: u64,
    /// The error that explains the refusal, or `None` if the refusal speaks for itself.
    explanation: Option<Arc<Error>>,
}

/// Returns `true` if `error` is a refusal of `write` that the live object's contents could explain.
pub(super) fn may_help(write: &Write, error: &Error) -> bool {
    if !write.body().is_apply() || write.is_status() || error.kind() != ErrorKind::Api {
        return false;
    }
    !causes::of(error).is_empty() || is_about_other_version(error)
}

fn is_about_other_version(error: &Error) -> bool {
    let Some(status) = error.status() else {
        return false;
    };
    status.code == 500
        && status.message.contains("field not declared in schema")
        && !status.message.contains("failed to create typed")
}

impl Repair {
    pub(super) fn new(refusal: Error, earlier: Option<Failure>) -> Self {
        let stage = if is_about_other_version(&refusal) {
            Stage::OtherVersion
        } else {
            Stage::Refused
        };
        Self {
            refusal,
            stage,
            earlier,
            is_partial: false,
            objections: Vec::new(),
            obstacles: Vec::new(),
            cleared: Vec::new(),
            suspects_tried: 0,
        }
    }

    /// Returns what the next handover must do, if the repair has come that far.
    pub(super) fn cure(&self) -> Option<Cure<'_>> {
        match self.stage {
            Stage::Found(_) => Some(Cure::Remove(&self.obstacles)),
            Stage::OtherVersion => Some(Cure::MoveEntriesToOurVersion),
            _ => None,
        }
    }

    /// Notes that the API server has accepted the handover.
    pub(super) fn note_prepared(&mut self) {
        self.stage = Stage::Prepared;
    }

    /// Returns what the apply removes, once the handover is done.
    pub(super) fn removed(&self) -> &[Path] {
        match self.stage {
            Stage::Prepared => &self.obstacles,
            _ => &[],
        }
    }

    /// Returns what to remember of a repair that has ended with `error`, or `None` if it made no
    /// request or might end differently next time.
    pub(super) fn failure(&self, write: &Write, live: &Snapshot, error: &Error) -> Option<Failure> {
        let explanation = match self.stage {
            Stage::Invalid => None,
            Stage::Stuck | Stage::Searching => Some(Arc::new(error.duplicate())),
            _ => return None,
        };
        Some(Failure {
            situation: self.situation(write, live),
            explanation,
        })
    }

    /// Hashes everything that the outcome of the repair depends on.
    fn situation(&self, write: &Write, live: &Snapshot) -> u64 {
        let mut hasher = DefaultHasher::new();
        if let Body::Apply(stated) = write.body() {
            stated.hash(&mut hasher);
        }
        (write.manager(), write.is_forced()).hash(&mut hasher);
        // Some messages print addresses in the API server's memory, which differ every time.
        for cause in causes::of(&self.refusal) {
            (cause.field, cause.reason).hash(&mut hasher);
        }
        live.hash_content(&mut hasher);
        hasher.finish()
    }

    /// Takes in the API server's response to `probe`.
    pub(super) fn learn(&mut self, probe: Probe, response: Result<Snapshot, Error>) {
        if let Err(error) = &response
            && error.kind() != ErrorKind::AlreadyExists
            && error.recourse() == Recourse::RetrySoon
        {
            self.stage = Stage::Interrupted;
            return;
        }
        let objections = response.as_ref().err().map(causes::of).unwrap_or_default();
        self.stage = match probe {
            Probe::Create(_) => self.after_create(&objections),
            Probe::Trial { suspect: None, .. } if objections.is_empty() => Stage::Stuck,
            Probe::Trial { suspect: None, .. } => {
                self.objections = objections;
                Stage::Searching
            }
            Probe::Trial {
                suspect: Some(suspect),
                ..
            } => self.after_trial(suspect, response.ok(), objections),
        };
    }

    /// The API server validates a new object before it notices that the name is taken, so a valid
    /// object gets 409 AlreadyExists, and no `objections`.
    fn after_create(&mut self, objections: &[Cause]) -> Stage {
        let causes = causes::of(&self.refusal);
        self.is_partial = !objections.is_empty();
        if causes.iter().any(|cause| objections.contains(cause)) {
            Stage::Invalid
        } else if causes.iter().any(Cause::rules_out_removal) {
            Stage::Stuck
        } else {
            Stage::Baseline
        }
    }

    fn after_trial(
        &mut self,
        suspect: Removal,
        accepted: Option<Snapshot>,
        objections: Vec<Cause>,
    ) -> Stage {
        self.suspects_tried += 1;
        if let Some(object) = accepted {
            self.obstacles.extend(suspect);
            return Stage::Found(object);
        }
        if causes::is_progress(&self.objections, &objections) {
            self.obstacles.extend(suspect);
            self.objections = objections;
            self.cleared.clear();
        } else {
            self.cleared.push(suspect);
        }
        Stage::Searching
    }

    /// Picks the next step of the repair, or returns `None` if the write goes on as any other does.
    pub(super) fn decide(&self, write: &Write, state: &WriteState) -> Option<NextStep> {
        if matches!(self.stage, Stage::Prepared) {
            return None;
        }
        if !state.fresh {
            return Some(NextStep::GetObject);
        }
        let live = state.known.object().filter(|live| write.is_meant_for(live));
        let Some(live) = live else {
            return Some(NextStep::Finish(Err(self.refusal.duplicate())));
        };
        let step = match &self.stage {
            // A dry run stores no handover, so the apply would be refused again.
            Stage::Found(object) if write.parts().dry_run => {
                NextStep::Finish(Ok(Written::present(Outcome::Changed, object.clone())))
            }
            Stage::Found(_) | Stage::OtherVersion => return None,
            _ => match self.next_probe(write, state, live) {
                Ok(probe) => NextStep::Probe(Box::new(probe)),
                Err(error) => NextStep::Finish(Err(error)),
            },
        };
        Some(step)
    }

    /// Returns the next dry run to make, or the error with which the write ends.
    fn next_probe(
        &self,
        write: &Write,
        state: &WriteState,
        live: &Snapshot,
    ) -> Result<Probe, Error> {
        let Body::Apply(stated) = write.body() else {
            return Err(self.refusal.duplicate());
        };
        if matches!(self.stage, Stage::Invalid | Stage::Interrupted) {
            return Err(self.refusal.duplicate());
        }
        let desired = wire::object_to_apply(write, stated, state)?;
        if matches!(self.stage, Stage::Refused) {
            return match &self.earlier {
                Some(earlier) if earlier.situation == self.situation(write, live) => Err(earlier
                    .explanation
                    .as_deref()
                    .unwrap_or(&self.refusal)
                    .duplicate()),
                _ => Ok(Probe::Create(desired.into_owned())),
            };
        }

        let preview = Preview::new(write, live, &desired)?;
        if matches!(self.stage, Stage::Baseline) {
            return Ok(Probe::Trial {
                object: preview.without(&[]),
                suspect: None,
            });
        }
        let Some(suspect) = self.next_suspect(write, &preview) else {
            return Err(explain::stuck(
                write,
                &self.refusal,
                &preview,
                self.is_partial,
            ));
        };
        let mut removed = self.obstacles.clone();
        removed.extend_from_slice(&suspect);
        Ok(Probe::Trial {
            object: preview.without(&removed),
            suspect: Some(suspect),
        })
    }

    fn next_suspect(&self, write: &Write, preview: &Preview<'_>) -> Option<Removal> {
        if !matches!(self.stage, Stage::Searching) || self.suspects_tried >= MAX_SUSPECTS {
            return None;
        }
        // An unforced apply must not take other managers' fields, and a primary's are its author's.
        let may_take = write.is_forced() && !write.parts().is_primary;
        let suspects = suspects::ranked(preview, &self.objections, may_take);
        let is_removed = |path: &Path| self.obstacles.iter().any(|gone| path.starts_with(gone));
        let is_new =
            |suspect: &Removal| !self.cleared.contains(suspect) && !suspect.iter().all(is_removed);
        suspects.into_iter().find(is_new)
    }
}
