//! Waits until the operator has done all that it is going to do about a step.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    super::{
        judge::timeless,
        recording::{Actor, Halt, Rest},
        state::{Id, Objects},
    },
    Run, claims, janitor,
};
use crate::testkit::DEADLINE;

/// The operator is restless if it makes this many writes without coming to rest.
const MAX_WRITES: usize = 300;

/// The operator is restless if its timers have changed something this many times in a row.
const MAX_TIMER_ROUNDS: usize = 30;

/// The operator is at rest once its timers have been fired this many times in a row, with no effect.
const IDLE_TIMER_ROUNDS: usize = 3;

/// While a watch is held back, a reconcile may be waiting for it, so it is given only this long.
const HELD_DEADLINE: Duration = Duration::from_secs(10);

/// The objects are listed again after this long, in case the caches are waiting for an outdated state.
const RELIST_AFTER: Duration = Duration::from_millis(500);

const POLL: Duration = Duration::from_millis(2);

/// Whether the explorer plays the garbage collector while it waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Garbage {
    Collected,
    Left,
}

impl Run<'_> {
    /// Waits until the operator is idle, Kubernetes has nothing to do, and timers change nothing.
    pub(super) async fn come_to_rest(&mut self, garbage: Garbage) -> Result<Rest, Halt> {
        let first_entry = self.stage.recording.lock().entries.len();
        let mut before_timers: Option<Value> = None;
        let mut idle_rounds = 0;
        let mut busy_rounds = 0;
        loop {
            let objects = self.until_idle(first_entry).await?;
            let is_collecting = garbage == Garbage::Collected;
            if is_collecting && janitor::collect_garbage(&self.stage, &objects).await? {
                continue;
            }
            if claims::create_missing(&self.stage, &objects).await? {
                continue;
            }
            let becomes_ready = &self.subject.becomes_ready;
            if self
                .janitor
                .start_workloads(&self.stage, &objects, becomes_ready)
                .await?
            {
                continue;
            }

            let outside = self.outside().await?;
            let state = timeless(&objects, &outside);
            if before_timers.as_ref() == Some(&state) {
                idle_rounds += 1;
            } else {
                idle_rounds = 0;
                busy_rounds += 1;
            }
            if busy_rounds > MAX_TIMER_ROUNDS {
                return Err(Halt::Restless(
                    "each of its timers changes something again".into(),
                ));
            }
            let failing = self.replica.failing();
            let has_timers = || self.replica.fire_timers() || self.has_stirred();
            if idle_rounds >= IDLE_TIMER_ROUNDS || !has_timers() {
                let recording = self.stage.recording.lock();
                return Ok(Rest {
                    step: recording.step,
                    entries: recording.entries.len(),
                    objects,
                    outside,
                    failing,
                });
            }
            before_timers = Some(state);
        }
    }

    /// Waits until the operator's caches show the cluster and it has no reconcile to run, and returns
    /// the objects. It is started again if it has crashed.
    async fn until_idle(&mut self, first_entry: usize) -> Result<Objects, Halt> {
        let began = Instant::now();
        let mut listed_at = began;
        let mut reconciling_since = None;
        loop {
            if self.replica.has_crashed() {
                self.restart(None).await?;
            }
            self.replica.ensure_running().await?;
            let entries = self.stage.recording.lock().entries.len();
            if entries > first_entry + MAX_WRITES {
                return Err(Halt::Restless(format!(
                    "it has made {MAX_WRITES} writes in one step"
                )));
            }
            let business = match self.business() {
                Some(business) => business,
                None => {
                    let has_new_kind = self.note_watches();
                    if self.listed_after != Some(entries)
                        || has_new_kind
                        || listed_at.elapsed() > RELIST_AFTER
                    {
                        let (objects, version) = self.stage.list().await?;
                        self.stage.recording.lock().latest = objects;
                        (self.version, self.listed_after) = (version, Some(entries));
                        listed_at = Instant::now();
                    }
                    if let Some(objects) = self.objects_if_idle(entries) {
                        return Ok(objects);
                    }
                    "its caches do not show the cluster".into()
                }
            };
            let is_held = !self.wire.held.lock().is_empty();
            // A slow start must not use up the shorter time, or the watch would catch up unseen.
            if reconciling_since.is_none() && self.replica.is_reconciling() {
                reconciling_since = Some(Instant::now());
            }
            let (since, deadline) = match reconciling_since {
                Some(since) if is_held => (since, HELD_DEADLINE),
                _ => (began, DEADLINE),
            };
            if since.elapsed() > deadline {
                return Err(Halt::Restless(format!("after {deadline:?}, {business}")));
            }
            sleep(POLL).await;
        }
    }

    /// Returns `true` if the operator has started to work since it was last found idle. A timer may
    /// come due by itself, for example while the state outside the cluster is being read.
    fn has_stirred(&self) -> bool {
        self.business().is_some()
            || self.listed_after != Some(self.stage.recording.lock().entries.len())
    }

    fn business(&self) -> Option<String> {
        if self.wire.in_flight.load(SeqCst) > 0 {
            return Some("a write is unanswered".into());
        }
        self.replica.business()
    }

    /// Returns the listed objects, if the operator has seen them and has written nothing since there
    /// were that many `entries`.
    ///
    /// The order of the checks matters. A cache that shows a change has queued its trigger by the time
    /// that `business` looks, and a reconcile that has ended by then has recorded its writes.
    fn objects_if_idle(&self, entries: usize) -> Option<Objects> {
        let objects = self.stage.recording.lock().latest.clone();
        let elsewhere = self.stage.written_elsewhere();
        let is_of_run =
            |id: &Id| id.key.namespace() == Some(&self.stage.namespace) || elsewhere.contains(id);
        let is_idle = self.replica.has_seen_all(&objects, &self.wire, is_of_run)
            && self.business().is_none()
            && !self.replica.has_crashed()
            && self.stage.recording.lock().entries.len() == entries;
        is_idle.then_some(objects)
    }

    /// Records the kinds that the operator watches now. Returns `true` if one of them is new.
    fn note_watches(&self) -> bool {
        let watches = self.replica.watches();
        let mut recording = self.stage.recording.lock();
        let kinds = recording.kinds.len();
        for watch in watches.iter().filter(|watch| !watch.status().absent) {
            let kind = &watch.scope().kind;
            recording.add_kind(kind);
            recording.watched.insert(kind.plural().into());
        }
        recording.kinds.len() > kinds
    }

    /// Lets the operator act on its held caches, reconciles once more, and then lets them catch up.
    ///
    /// An operator need not come to rest while it is being misinformed, so only a stop ends the run.
    pub(super) async fn endure_held_watches(&mut self) -> Result<(), Halt> {
        let mut result = self.come_to_rest(Garbage::Left).await;
        if result.is_ok() {
            self.replica.reconcile_all();
            result = self.come_to_rest(Garbage::Left).await;
        }
        self.wire.held.lock().clear();
        self.stage
            .recording
            .lock()
            .note(Actor::Fault, "the watch catches up");
        match result {
            Ok(_) | Err(Halt::Restless(_)) => Ok(()),
            Err(halt) => Err(halt),
        }
    }
}
