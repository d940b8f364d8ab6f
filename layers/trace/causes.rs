//! Remembers the recent writes of every controller in this process.
//!
//! When one controller's write triggers another controller, this lets the second trace link to the
//! first, without storing a trace id on the object.

use std::{
    collections::HashMap,
    mem,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use lapstrake::{
    Key, Kind, Result, Target, Trigger,
    telemetry::TraceParent,
    write::{Certainty, Outcome, Receipt, Write, Writer, Written},
};
use parking_lot::Mutex;

/// The writes to at least this many objects are remembered, and to at most twice as many.
const OBJECTS: usize = 4096;
const WRITES_PER_OBJECT: usize = 4;

static RECENT: LazyLock<Mutex<Recent>> = LazyLock::new(Mutex::default);

/// At least this many controllers in this process are traced.
static TRACED_CONTROLLERS: AtomicUsize = AtomicUsize::new(0);

/// Counts a controller whose stack is being built.
pub(super) fn count_controller() {
    TRACED_CONTROLLERS.fetch_add(1, Ordering::Relaxed);
}

/// Returns `true` if the process has a traced controller other than `controller`. Otherwise no
/// reconcile can link to its writes, and they need not be remembered.
pub(super) fn has_neighbour(controller: &str) -> bool {
    // Controllers that share one stack have been counted as one, but their names differ.
    static FIRST_NAME: OnceLock<String> = OnceLock::new();
    if FIRST_NAME.get_or_init(|| controller.to_owned()) != controller {
        TRACED_CONTROLLERS.fetch_max(2, Ordering::Relaxed);
    }
    TRACED_CONTROLLERS.load(Ordering::Relaxed) > 1
}

/// The kind, namespace and name of an object.
type Name = (Kind, Key);

/// Recent writes by object, newest first, in two generations. When the newer generation is full, it
/// replaces the older one, which bounds the memory without tracking the age of each write.
#[derive(Default)]
struct Recent {
    newer: HashMap<Name, Vec<Cause>>,
    older: HashMap<Name, Vec<Cause>>,
}

/// The reconcile that made a write.
#[derive(Clone, PartialEq)]
pub(super) struct WritingPass {
    pub(super) controller: Arc<str>,
    pub(super) pass: TraceParent,
}

/// A write that may trigger other controllers.
struct Cause {
    writer: WritingPass,
    /// The write's receipt, or `None` while the write is in flight. A write is recorded before it
    /// is sent, because its watch event can start and finish a reconcile before its response
    /// arrives.
    receipt: Option<Receipt>,
}

impl Recent {
    fn insert(&mut self, name: Name, cause: Cause) {
        if self.newer.len() >= OBJECTS {
            self.older = mem::take(&mut self.newer);
        }
        let causes = self.newer.entry(name).or_default();
        causes.truncate(WRITES_PER_OBJECT - 1);
        causes.insert(0, cause);
    }

    /// Returns the reconcile whose write explains `trigger`, or else one that is writing the object.
    fn writer_of(&self, trigger: &Trigger) -> Option<&WritingPass> {
        let (Trigger::Changed { target, .. } | Trigger::Deleted { target, .. }) = trigger else {
            return None;
        };
        let name = name_of(target);
        let generations = [self.newer.get(&name), self.older.get(&name)];
        let mut in_flight = None;
        for cause in generations.into_iter().flatten().flatten() {
            match &cause.receipt {
                Some(receipt) if receipt.explains(trigger) != Certainty::No => {
                    return Some(&cause.writer);
                }
                None if in_flight.is_none() => in_flight = Some(&cause.writer),
                _ => {}
            }
        }
        in_flight
    }
}

fn name_of(target: &Target) -> Name {
    (target.kind().clone(), target.key().clone())
}

/// Marks a write as in flight until this is dropped, which also happens if the write is cancelled.
struct InFlight<'a> {
    name: Name,
    writer: &'a WritingPass,
}

impl<'a> InFlight<'a> {
    fn begin(target: &Target, writer: &'a WritingPass) -> Self {
        let name = name_of(target);
        let cause = Cause {
            writer: writer.clone(),
            receipt: None,
        };
        RECENT.lock().insert(name.clone(), cause);
        Self { name, writer }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let Recent { newer, older } = &mut *RECENT.lock();
        for generation in [newer, older] {
            if let Some(causes) = generation.get_mut(&self.name) {
                causes.retain(|cause| cause.receipt.is_some() || cause.writer != *self.writer);
            }
        }
    }
}

/// Sends `write`, and remembers that `writer` made it.
pub(super) async fn note(writer: WritingPass, inner: Writer, write: Write) -> Result<Written> {
    if write.is_dry_run() {
        return inner.send(write).await;
    }
    let _in_flight = InFlight::begin(write.target(), &writer);
    let written = inner.send(write).await?;
    if let Outcome::Created | Outcome::Changed | Outcome::Deleted = written.outcome() {
        let cause = Cause {
            writer: writer.clone(),
            receipt: Some(written.receipt().clone()),
        };
        RECENT.lock().insert(name_of(written.target()), cause);
    }
    Ok(written)
}

/// Returns the reconciles of other controllers than `controller` whose writes caused `triggers`.
pub(super) fn of(triggers: &[Trigger], controller: &str) -> Vec<TraceParent> {
    let recent = RECENT.lock();
    let mut passes = Vec::new();
    for trigger in triggers {
        if let Some(writer) = recent.writer_of(trigger)
            && *writer.controller != *controller
            && !passes.contains(&writer.pass)
        {
            passes.push(writer.pass.clone());
        }
    }
    passes
}
