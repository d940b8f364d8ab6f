//! The writes that one reconcile has made so far.

use foldhash::HashMap;

use super::{Certainty, Known, Outcome, Receipt, Written};
use crate::{
    object::{Key, Kind, Snapshot, Target, Version},
    queue::Trigger,
};

/// The responses that one reconcile has received, by object.
///
/// The cache lags behind our own writes. Without this log, a reconcile that wrote an object twice
/// would send a stale resourceVersion the second time, and conflict with itself.
#[derive(Default)]
pub(crate) struct WriteLog {
    objects: HashMap<(Kind, Key), ObjectLog>,
}

#[derive(Default)]
struct ObjectLog {
    /// The object in the latest response, or `None` if that response showed it as deleted.
    latest: Option<Snapshot>,
    /// The requests that created, changed or deleted the object, oldest first.
    changes: Vec<Change>,
}

struct Change {
    receipt: Receipt,
    /// The resourceVersion that the request carried as its precondition, if it had one.
    from: Option<Version>,
    is_status: bool,
}

impl WriteLog {
    /// Records the response to a request whose resourceVersion precondition was `from`.
    pub(super) fn record(&mut self, written: &Written, from: Option<Version>, is_status: bool) {
        let log = self.objects.entry(name_of(written.target())).or_default();
        log.latest = written.snapshot().cloned();
        if written.outcome() != Outcome::Unchanged {
            log.changes.push(Change {
                receipt: written.receipt().clone(),
                from,
                is_status,
            });
        }
    }

    /// Returns the newer of the `cached` state and the latest response about `target`.
    pub(super) fn latest(&self, target: &Target, cached: Known) -> Known {
        let log = self.objects.get(&name_of(target));
        let Some(written) = log.and_then(|log| log.latest.as_ref()) else {
            return cached;
        };
        match cached {
            Known::At(cached) if cached.version() < written.version() => Known::At(written.clone()),
            Known::Nothing => Known::At(written.clone()),
            cached => cached,
        }
    }

    /// Moves a caller's resourceVersion past this reconcile's writes to the other part of the object.
    ///
    /// A write to `/status` cannot undo a write to the rest of the object, nor the reverse. So a
    /// caller who read the object once may write both parts without a conflict.
    pub(super) fn advance(&self, target: &Target, version: &mut Version, is_status: bool) {
        for change in self.changes_to(target) {
            let is_next = change.from.as_ref() == Some(version);
            let still_exists = change.receipt.outcome != Outcome::Deleted;
            if is_next && still_exists && change.is_status != is_status {
                *version = change.receipt.version.clone();
            }
        }
    }

    /// Returns `true` if `trigger` is proved or likely to be the echo of one of these writes.
    pub(crate) fn explains(&self, trigger: &Trigger) -> bool {
        let (Trigger::Changed { target, .. } | Trigger::Deleted { target }) = trigger else {
            return false;
        };
        self.changes_to(target)
            .iter()
            .any(|change| change.receipt.explains(trigger) != Certainty::No)
    }

    fn changes_to(&self, target: &Target) -> &[Change] {
        match self.objects.get(&name_of(target)) {
            Some(log) => &log.changes,
            None => &[],
        }
    }
}

fn name_of(target: &Target) -> (Kind, Key) {
    (target.kind.clone(), target.key.clone())
}
