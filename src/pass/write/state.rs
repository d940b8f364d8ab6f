//! What one write has learned from its requests so far.

use std::sync::Arc;

use super::{
    Known, Outcome, Write, Written, hot::Heat, repair::Repair, subresource::SubresourceResponse,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Snapshot, Target, Version},
};

/// What must be true of the stored object for the API server to accept a request.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Preconditions {
    pub(super) uid: Option<Arc<str>>,
    pub(super) version: Option<Version>,
}

impl Preconditions {
    /// Requires the object to have the uid and the resourceVersion of `live`.
    pub(super) fn at(live: &Snapshot) -> Self {
        Self {
            uid: Some(live.shared_uid().clone()),
            version: Some(live.version().clone()),
        }
    }

    /// Requires the object to have the uid of `live`, at any resourceVersion.
    pub(super) fn uid_of(live: &Snapshot) -> Self {
        Self {
            version: None,
            ..Self::at(live)
        }
    }

    pub(super) fn hold_for(&self, live: &Snapshot) -> bool {
        let has_uid = self.uid.as_deref().is_none_or(|uid| uid == live.uid());
        let version = self.version.as_ref();
        has_uid && version.is_none_or(|version| version == live.version())
    }
}

/// A request that the API server refused in a way that a stale view of the object could explain.
pub(super) struct Rejection {
    pub(super) error: Error,
    pub(super) preconditions: Preconditions,
    /// Whether the API server had reported the object as absent just before the request.
    pub(super) was_absent: bool,
    /// The resourceVersion from which the request was built, if it was a guarded patch or a preview.
    pub(super) guarded_at: Option<Version>,
}

/// The input from which `decide` picks the next step of a write.
pub(super) struct WriteState {
    pub(super) known: Known,
    /// Whether `known` came from the API server during this write, and no request has been refused
    /// since. A cache may lag, so a write is refused only on fresh knowledge.
    pub(super) fresh: bool,
    /// The resourceVersion that the caller requires, moved on by our own preparatory requests.
    pub(super) required_version: Option<Version>,
    /// The result of reading the primary, which is good only until the next request.
    pub(super) owner: Option<Result<Option<Snapshot>, Error>>,
    /// The refusal of the latest mutating request, if a stale view of the object could explain it.
    pub(super) rejection: Option<Box<Rejection>>,
    /// The response of a subresource that has accepted the write. Only a read of the object is left.
    pub(super) accepted: Option<SubresourceResponse>,
    /// The search for what made the API server refuse an apply. A write makes at most one.
    pub(super) repair: Option<Box<Repair>>,
    /// Whether the object's kind has the `scale` subresource, if discovery has been asked.
    pub(super) has_scale: Option<bool>,
    pub(super) heat: Heat,
    /// How many mutating requests have been answered.
    pub(super) tries: u32,
    /// How many of those requests ended in a [`Rejection`].
    pub(super) conflicts: u32,
}

impl WriteState {
    pub(super) fn new(write: &Write) -> Self {
        Self {
            known: write.parts().known.clone(),
            fresh: false,
            required_version: write.parts().required_version.clone(),
            owner: None,
            rejection: None,
            accepted: None,
            repair: None,
            has_scale: None,
            heat: Heat::default(),
            tries: 0,
            conflicts: 0,
        }
    }

    /// Bases the next request on the object as the API server has just returned it.
    pub(super) fn learn(&mut self, object: Option<Snapshot>) {
        if let (Some(rejection), Some(earlier), Some(later)) =
            (&self.rejection, self.known.object(), &object)
        {
            self.heat.compare(earlier, later);
            if rejection.guarded_at.as_ref() == Some(later.version()) {
                self.heat.give_up_guards();
            }
        }
        self.heat.has_read = true;
        self.heat.preview = None;
        self.known = Known::from(object);
        self.fresh = true;
        self.owner = None;
    }

    /// Bases the next request on the response to our previous one.
    pub(super) fn continue_from(&mut self, written: Written) {
        // We changed the resourceVersion ourselves, so the caller's precondition follows it.
        if self.required_version.is_some() {
            self.required_version = Some(written.version().clone());
        }
        if let Some(repair) = &mut self.repair {
            repair.note_prepared();
        }
        self.rejection = None;
        self.learn(written.snapshot);
        self.tries += 1;
    }

    /// Notes that a subresource has accepted the write, so that the object is read for the result.
    pub(super) fn accept(&mut self, response: SubresourceResponse) {
        self.accepted = Some(response);
        self.rejection = None;
        self.fresh = false;
        self.tries += 1;
    }

    /// Notes that a request was refused, so that the object is read again before the next one.
    ///
    /// The read is left out if the refusal shows the object to be hot, and we know in which sections.
    /// What the read returned would be out of date at once, and the guards check what matters.
    pub(super) fn reject(&mut self, error: Error, preconditions: Preconditions) {
        let is_our_conflict = error.kind() == ErrorKind::Conflict
            && preconditions.version.is_some()
            && self.required_version.is_none()
            && self.known.object().is_some();
        let needs_no_read = is_our_conflict && self.heat.note_conflict(self.fresh);
        let was_absent = self.fresh && matches!(self.known, Known::Absent);
        self.rejection = (!needs_no_read).then(|| {
            Box::new(Rejection {
                error,
                preconditions,
                was_absent,
                guarded_at: None,
            })
        });
        self.fresh = false;
        self.tries += 1;
        self.conflicts += 1;
    }

    /// Notes that a guarded patch or a preview was refused, so that the object is read again.
    pub(super) fn reject_guarded(&mut self, error: Error, preconditions: Preconditions) {
        // No test causes a 404, so a change to the object does not explain one.
        let is_by_test = error.code() != Some(404);
        self.reject(error, preconditions);
        if is_by_test && let Some(rejection) = &mut self.rejection {
            rejection.guarded_at = self.known.object().map(|live| live.version().clone());
        }
    }

    /// Returns `true` if the write does without a resourceVersion precondition where it can.
    pub(super) fn uses_guards(&self) -> bool {
        self.heat.is_hot() && self.required_version.is_none()
    }

    /// Notes that an apply with these preconditions was refused because of the object's contents.
    pub(super) fn begin_repair(&mut self, repair: Repair, preconditions: &Preconditions) {
        // The API server checks the resourceVersion before it validates, so the refusal confirms it.
        let is_whole = self.known.object().is_some_and(Snapshot::is_whole);
        self.fresh = is_whole && preconditions.version.is_some();
        self.repair = Some(Box::new(repair));
        self.rejection = None;
        self.tries += 1;
    }

    /// Builds the result of a write whose object no longer exists.
    ///
    /// The result names the uid that is gone and the last resourceVersion that we saw it at, which
    /// is what a cache needs to hide that object and no other. `deleted` is the uid that a delete
    /// request carried as its precondition.
    pub(super) fn gone(&self, write: &Write, outcome: Outcome, deleted: Option<&str>) -> Written {
        let cached = write.parts().known.object();
        let uid = deleted
            .or(write.target().uid())
            .or(cached.map(Snapshot::uid));
        let last_seen = [self.known.object(), cached]
            .into_iter()
            .flatten()
            .find(|seen| Some(seen.uid()) == uid);
        let version = match last_seen {
            Some(seen) => seen.version().clone(),
            None => write.parts().given_version.clone().unwrap_or_default(),
        };
        let target = Target {
            uid: uid.map(Into::into),
            ..write.target().clone()
        };
        Written::absent(outcome, target, version)
    }
}
