//! The recent writes of every controller in this process, so that a pass can be linked to the one that caused it
//! with no mark on the object.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use lapstrake::{
    Key, Kind, Result, Target, Trigger, Version,
    telemetry::TraceParent,
    write::{self, Outcome, Write, Written},
};
use parking_lot::Mutex;

/// The writes to at least this many objects are remembered, and to at most twice as many.
const OBJECTS: usize = 4096;
const WRITES_PER_OBJECT: usize = 4;

/// The newer writes, and the older.
static RECENT: LazyLock<Mutex<[Causes; 2]>> = LazyLock::new(Mutex::default);

type Name = (Kind, Key);
type Causes = HashMap<Name, Vec<Cause>>;

#[derive(Clone, PartialEq)]
pub(super) struct WritingPass {
    pub(super) controller: Arc<str>,
    pub(super) pass: TraceParent,
}

#[derive(PartialEq)]
struct Cause(WritingPass, Effect);

#[derive(PartialEq)]
enum Effect {
    /// Not answered yet. Its event can come first, and a quick pass be over by then.
    InFlight,
    Made(Version),
    Deleted(Option<Box<str>>),
}

fn name(target: &Target) -> Name {
    (target.kind().clone(), target.key().clone())
}

fn remember(name: Name, cause: Cause) {
    let [newer, older] = &mut *RECENT.lock();
    if newer.len() >= OBJECTS {
        *older = std::mem::take(newer);
    }
    let causes = newer.entry(name).or_default();
    causes.truncate(WRITES_PER_OBJECT - 1);
    causes.insert(0, cause);
}

/// Takes a write out of flight, also if it is cancelled.
struct Flight(Name, Cause);

impl Drop for Flight {
    fn drop(&mut self) {
        for causes in RECENT
            .lock()
            .iter_mut()
            .filter_map(|recent| recent.get_mut(&self.0))
        {
            causes.retain(|cause| *cause != self.1);
        }
    }
}

pub(super) async fn note(
    writer: WritingPass,
    inner: write::Writer,
    write: Write,
) -> Result<Written> {
    let flight = Flight(
        name(write.target()),
        Cause(writer.clone(), Effect::InFlight),
    );
    remember(flight.0.clone(), Cause(writer.clone(), Effect::InFlight));
    let written = inner.send(write).await?;
    let effect = match written.outcome() {
        Outcome::Created | Outcome::Changed => Effect::Made(written.version().clone()),
        Outcome::Deleted => Effect::Deleted(written.target().uid().map(Into::into)),
        _ => return Ok(written),
    };
    remember(name(written.target()), Cause(writer, effect));
    Ok(written)
}

/// The passes of controllers other than `controller` whose writes are among `triggers`.
pub(super) fn of(triggers: &[Trigger], controller: &str) -> Vec<TraceParent> {
    let (recent, mut passes) = (RECENT.lock(), Vec::new());
    for trigger in triggers {
        let (name, effect) = match trigger {
            Trigger::Changed {
                target, version, ..
            } => (name(target), Effect::Made(version.clone())),
            Trigger::Deleted { target, .. } => {
                (name(target), Effect::Deleted(target.uid().map(Into::into)))
            }
            _ => continue,
        };
        let with = |effect: &Effect| {
            recent
                .iter()
                .filter_map(|recent| recent.get(&name))
                .flatten()
                .find(|cause| cause.1 == *effect)
        };
        let writer = with(&effect)
            .or_else(|| with(&Effect::InFlight))
            .map(|cause| &cause.0);
        passes.extend(
            writer
                .filter(|writer| {
                    *writer.controller != *controller && !passes.contains(&writer.pass)
                })
                .map(|writer| writer.pass.clone()),
        );
    }
    passes
}
