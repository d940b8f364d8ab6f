//! Detects a *fight*, in which another writer keeps undoing our write, and slows our side of it.

use std::{collections::BTreeSet, time::Duration};

use lapstrake::{
    ManagedFields, Snapshot, Target,
    write::{Outcome, Write, Written},
};
use tokio::time::Instant;

use super::last_writes::{Attempt, hash_version};

/// A write that has been undone this many times in a row is in a fight.
const THRESHOLD: u32 = 5;

/// A write counts as undone "in a row" if we must repeat it within this time, not counting any
/// delay that we have added ourselves.
const WINDOW: Duration = Duration::from_secs(10);

/// In a fight, our delay before each repair doubles from the first of these to the second.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(300);

/// A recent write that changed its object, and how often the same write has been undone before.
#[derive(Clone)]
pub(super) struct Round {
    request: u64,
    /// The hash of the resourceVersion at which the write left the object.
    version: u64,
    undone: u32,
    /// When the next repair may run. Outside a fight, this is the time of the write.
    resumes: Instant,
    fight: Option<Box<Fight>>,
}

#[derive(Clone)]
struct Fight {
    /// The object that is being fought over.
    object: Target,
    /// The primary as it was at our last write. Once its spec changes, we no longer wait.
    primary: Snapshot,
}

impl Round {
    /// Describes the write that has just been made, given the `last` one to the same destination.
    /// It logs a warning if the two are part of a fight.
    pub(super) fn new(
        last: Option<&Self>,
        attempt: &Attempt<'_>,
        written: &Written,
        primary: &Snapshot,
        now: Instant,
    ) -> Self {
        let undone = match last {
            Some(last)
                if last.was_undone_before(attempt, now) && had_effect(attempt.write, written) =>
            {
                last.undone + 1
            }
            _ => 0,
        };
        let mut round = Self {
            request: attempt.request,
            version: hash_version(written.version()),
            undone,
            resumes: now,
            fight: None,
        };
        if let Some(doublings) = undone.checked_sub(THRESHOLD) {
            let write = attempt.write;
            let factor = 2u32.saturating_pow(doublings);
            let delay = FIRST_DELAY.saturating_mul(factor).min(MAX_DELAY);
            tracing::warn!(
                %write,
                undone,
                by = opponent(write, written),
                ?delay,
                "this write keeps being undone; backing off"
            );
            round.resumes = now + delay;
            round.fight = Some(Box::new(Fight {
                object: write.target().clone(),
                primary: primary.clone(),
            }));
        }
        round
    }

    pub(super) fn is_fight(&self) -> bool {
        self.fight.is_some()
    }

    pub(super) fn has_expired(&self, now: Instant) -> bool {
        now > self.resumes + WINDOW
    }

    /// Returns how long a change to `object` must still wait for its repair, if this round is part
    /// of a fight over that object and the primary's spec has not changed since.
    pub(super) fn backoff_remaining(
        &self,
        object: &Target,
        primary: &Snapshot,
        now: Instant,
    ) -> Option<Duration> {
        let fight = self.fight.as_ref()?;
        let applies = self.resumes > now
            && fight.object.is_namesake_of(object)
            && fight.primary.asks_the_same_as(primary);
        applies.then(|| self.resumes - now)
    }

    /// Returns `true` if `attempt` repeats this write because someone has changed the object since.
    fn was_undone_before(&self, attempt: &Attempt<'_>, now: Instant) -> bool {
        let live = attempt.write.live();
        let is_untouched = live.is_some_and(|live| hash_version(live.version()) == self.version);
        self.request == attempt.request && !self.has_expired(now) && !is_untouched
    }
}

/// Returns `true` if there is a sign that the write itself changed the object.
///
/// On an object that others keep changing, even a needless write returns a new resourceVersion. Unless
/// that is proved to be ours, only a change in who owns which fields shows that we repaired something.
fn had_effect(write: &Write, written: &Written) -> bool {
    let is_unproved = written.outcome() == Outcome::Changed && written.own_versions().is_empty();
    if !is_unproved || write.live().is_none() {
        return true;
    }
    let ownership = |object| {
        let entries = managed_fields(object).into_iter();
        BTreeSet::from_iter(entries.map(|entry| (entry.manager, entry.fields)))
    };
    ownership(write.live()) != ownership(written.snapshot())
}

/// Names the field manager that our write took fields from, or else the last other one to write.
fn opponent(write: &Write, written: &Written) -> String {
    let after = managed_fields(written.snapshot());
    let likeliest = managed_fields(write.live())
        .into_iter()
        .filter(|entry| entry.manager != write.manager())
        .max_by_key(|entry| {
            let has_lost_fields = !after.contains(entry);
            (has_lost_fields, entry.time.clone())
        });
    match likeliest {
        Some(entry) => entry.manager,
        None => "someone who left no field manager's name".into(),
    }
}

fn managed_fields(object: Option<&Snapshot>) -> Vec<ManagedFields> {
    object
        .and_then(|object| object.managed_fields().ok())
        .unwrap_or_default()
}
