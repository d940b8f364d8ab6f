//! Notices someone undoing our write again and again, and slows our side down.

use std::time::Duration;

use foldhash::HashMap;
use lapstrake::{
    ManagedFields, Snapshot, Target, Trigger, Version,
    write::{Outcome, Write, Written},
};
use tokio::time::Instant;

use super::memory::slot;

/// How many times running a write must be undone.
const THRESHOLD: u32 = 5;
/// How soon after our write, beyond any delay of our own, the next must be needed for it to count as running.
const PROMPTLY: Duration = Duration::from_secs(10);
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(300);

/// One primary's recent writes that changed something.
#[derive(Default)]
pub(super) struct Fights(HashMap<u64, Round>);

struct Round {
    request: u64,
    version: Version,
    undone: u32,
    /// When the next repair may run. In a fight that is later than the write.
    resumes: Instant,
    /// In a fight: the object, and the primary as it was.
    over: Option<Box<(Target, Snapshot)>>,
}

impl Fights {
    /// Says whether the write is a round of a fight.
    pub(super) fn record(
        &mut self,
        write: &Write,
        request: u64,
        written: &Written,
        primary: &Snapshot,
        now: Instant,
    ) -> bool {
        // Each create with a generated name makes another object.
        if written.outcome() == Outcome::Unchanged || write.target().key().name().is_empty() {
            return false;
        }
        let touched = |last: &&Round| {
            write
                .live()
                .is_none_or(|live| *live.version() != last.version)
        };
        let last = self
            .0
            .get(&slot(write))
            .filter(|last| last.request == request && now <= last.resumes + PROMPTLY);
        let undone = last.filter(touched).map_or(0, |last| last.undone + 1);
        let mut round = Round {
            request,
            version: written.version().clone(),
            undone,
            resumes: now,
            over: None,
        };
        if let Some(excess) = undone.checked_sub(THRESHOLD) {
            let delay = FIRST_DELAY
                .saturating_mul(2u32.saturating_pow(excess))
                .min(MAX_DELAY);
            tracing::warn!(%write, undone, by = opponent(write, written), ?delay, "this write keeps being undone; backing off");
            (round.resumes, round.over) = (
                now + delay,
                Some((write.target().clone(), primary.clone()).into()),
            );
        }
        self.0.insert(slot(write), round);
        undone >= THRESHOLD
    }

    /// How long to wait, if all of `triggers` come from objects that are being fought over. A new spec never waits.
    pub(super) fn backoff_remaining(
        &mut self,
        triggers: &[&Trigger],
        primary: &Snapshot,
        now: Instant,
    ) -> Option<Duration> {
        self.0.retain(|_, round| now <= round.resumes + PROMPTLY);
        let wait = |trigger: &&Trigger| {
            let (Trigger::Changed { target, .. } | Trigger::Deleted { target, .. }) = trigger
            else {
                return None;
            };
            let is_over_it = |(object, was): &(Target, Snapshot)| {
                object.is_namesake_of(target) && was.asks_the_same_as(primary)
            };
            let round = self.0.values().find(|round| {
                round.resumes > now && round.over.as_deref().is_some_and(is_over_it)
            })?;
            Some(round.resumes - now)
        };
        // `None` sorts first, so one other trigger ends the wait.
        triggers.iter().map(wait).min().flatten()
    }
}

/// The manager that our write took fields from, or else the last other one to write.
fn opponent(write: &Write, written: &Written) -> String {
    let entries = |object: Option<&Snapshot>| {
        object
            .and_then(|object| object.managed_fields().ok())
            .unwrap_or_default()
    };
    let (before, after) = (entries(write.live()), entries(written.snapshot()));
    let others = before
        .into_iter()
        .filter(|entry| entry.manager != write.manager());
    let rank = |entry: &ManagedFields| (!after.contains(entry), entry.time.clone());
    others.max_by_key(rank).map_or_else(
        || "someone who left no field manager's name".into(),
        |entry| entry.manager,
    )
}
