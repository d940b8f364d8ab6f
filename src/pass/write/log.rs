use foldhash::HashMap;

use super::{Known, Outcome, Write, Written};
use crate::{
    object::{Key, Kind, Snapshot, Target, Version},
    queue::Trigger,
};

/// What this pass has written. It spares a pass from conflicting with itself while the cache lags.
#[derive(Default)]
pub(crate) struct WriteLog(HashMap<(Kind, Key), Record>);

#[derive(Default)]
struct Record {
    latest: Option<Snapshot>,
    steps: Vec<Step>,
}

struct Step {
    /// The version that the write was locked on, if it was.
    from: Option<Version>,
    to: Version,
    status: bool,
}

impl WriteLog {
    pub(super) fn record(&mut self, write: &Write, locked_on: Option<Version>, written: &Written) {
        let record = self
            .0
            .entry((written.target.kind.clone(), written.target.key.clone()))
            .or_default();
        record.latest = written.snapshot.clone();
        if matches!(written.outcome, Outcome::Created | Outcome::Changed) {
            record.steps.push(Step {
                from: locked_on,
                to: written.version.clone(),
                status: write.0.status,
            });
        }
    }

    /// The later of what the cache says and what this pass was last told by the server.
    pub(super) fn latest(&self, target: &Target, cached: Known) -> Known {
        match (
            self.get(target).and_then(|record| record.latest.as_ref()),
            cached,
        ) {
            (Some(written), Known::At(cached)) if cached.version() < written.version() => {
                Known::At(written.clone())
            }
            (Some(written), Known::Nothing) => Known::At(written.clone()),
            (_, cached) => cached,
        }
    }

    /// Moves a caller's lock past this pass's own writes to the other half of the object: a status write cannot
    /// undo a write to the rest, nor the reverse.
    pub(super) fn carry(&self, target: &Target, mut lock: Version, status: bool) -> Version {
        for step in self
            .get(target)
            .into_iter()
            .flat_map(|record| &record.steps)
        {
            if step.status != status && step.from.as_ref() == Some(&lock) {
                lock = step.to.clone();
            }
        }
        lock
    }

    /// Whether a trigger looks like the echo of one of these writes.
    pub(crate) fn explains(&self, trigger: &Trigger) -> bool {
        match trigger {
            Trigger::Changed { target, version } => self
                .get(target)
                .is_some_and(|record| record.steps.iter().any(|step| step.to == *version)),
            Trigger::Deleted { target } => self
                .get(target)
                .is_some_and(|record| record.latest.is_none()),
            _ => false,
        }
    }

    fn get(&self, target: &Target) -> Option<&Record> {
        self.0.get(&(target.kind.clone(), target.key.clone()))
    }
}
