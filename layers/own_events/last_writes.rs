//! What the layer remembers about the last write that a primary made to each object.

use std::{hash::BuildHasher, sync::LazyLock, time::Duration};

use foldhash::quality::RandomState;
use lapstrake::{
    Error, Snapshot, Trigger, Version,
    write::{Body, Outcome, Write, Written},
};
use tokio::time::Instant;

use super::super::small_map::SmallMap;
use super::{fight::Round, memory::Remembered};

/// Hashes requests, their destinations and resourceVersions. Only the operator, the primary's author
/// and the API server choose those, so a quick hash with a random seed is enough.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// One primary's last writes, by the hash of their object, subresource and field manager.
#[derive(Default)]
pub(super) struct LastWrites {
    entries: SmallMap<u64, LastWrite>,
}

/// The two parts of an entry expire separately, and the entry is dropped when both have.
struct LastWrite {
    /// The state that the write left, which proves that repeating the write would change nothing.
    remembered: Option<Remembered>,
    /// How often the write has been undone lately.
    round: Option<Round>,
}

/// A write, with what identifies it among a primary's last writes.
pub(super) struct Attempt<'a> {
    pub(super) write: &'a Write,
    /// The hash of what the write asks for, from [`hash_request`].
    pub(super) request: u64,
    /// How many lists the watches that cover the object had made before the write.
    pub(super) lists: u64,
}

impl LastWrites {
    /// Returns `true` if the same request was the last to be sent, and left the object as `live` is.
    pub(super) fn prove_needless(&self, attempt: &Attempt<'_>, live: &Snapshot) -> bool {
        let entry = self.entries.get(&hash_destination(attempt.write));
        let remembered = entry.and_then(|entry| entry.remembered.as_ref());
        remembered.is_some_and(|remembered| remembered.proves_needless(attempt, live))
    }

    /// Records a write that was sent. Returns `true` if it is part of a fight with another writer.
    pub(super) fn record(
        &mut self,
        attempt: &Attempt<'_>,
        written: &Written,
        primary: &Snapshot,
        now: Instant,
    ) -> bool {
        let write = attempt.write;
        let destination = hash_destination(write);
        let last = self.entries.get(&destination);
        let mut round = last.and_then(|entry| entry.round.clone());
        let mut is_fight = false;
        // Each create with a generated name makes another object, so it never repeats a write.
        let is_generated = write.target().key().name().is_empty();
        if written.outcome() != Outcome::Unchanged && !is_generated {
            let next = Round::new(round.as_ref(), attempt, written, primary, now);
            is_fight = next.is_fight();
            round = Some(next);
        }
        let remembered = Remembered::new(attempt, written, now);
        self.entries
            .insert(destination, LastWrite { remembered, round });
        is_fight
    }

    /// Returns how long to wait before reconciling, if every trigger comes from an object that we
    /// are fighting over. Any other trigger, or a new spec of the primary, means no wait.
    pub(super) fn backoff_remaining(
        &self,
        triggers: &[&Trigger],
        primary: &Snapshot,
        now: Instant,
    ) -> Option<Duration> {
        let mut shortest: Option<Duration> = None;
        for trigger in triggers {
            let (Trigger::Changed { target, .. } | Trigger::Deleted { target, .. }) = trigger
            else {
                return None;
            };
            let wait = self
                .entries
                .iter()
                .filter_map(|(_, entry)| entry.round.as_ref())
                .find_map(|round| round.backoff_remaining(target, primary, now))?;
            shortest = Some(shortest.map_or(wait, |shortest| shortest.min(wait)));
        }
        shortest
    }

    /// Forgets whatever has outlived its use.
    pub(super) fn expire(&mut self, now: Instant) {
        self.entries.retain(|entry| {
            entry.remembered.take_if(|part| part.has_expired(now));
            entry.round.take_if(|part| part.has_expired(now));
            entry.remembered.is_some() || entry.round.is_some()
        });
    }
}

/// Hashes the object and subresource that a write goes to, and the field manager that makes it.
fn hash_destination(write: &Write) -> u64 {
    let target = write.target();
    HASHER.hash_one((
        target.kind(),
        target.key(),
        write.is_status(),
        write.manager(),
    ))
}

/// Hashes a resourceVersion, to keep it in a third of the space.
pub(super) fn hash_version(version: &Version) -> u64 {
    HASHER.hash_one(version)
}

/// Hashes what a write asks for: its verb, whether it is forced, and its content.
pub(super) fn hash_request(write: &Write) -> Result<u64, Error> {
    let verb = (write.body().verb(), write.is_forced());
    Ok(match (write.body(), write.live()) {
        (
            Body::Create(sent) | Body::Update(sent) | Body::Apply(sent) | Body::MergePatch(sent),
            _,
        ) => HASHER.hash_one((verb, sent)),
        (Body::JsonPatch(edit), Some(live)) => {
            let changes = edit.changes(live)?;
            HASHER.hash_one((verb, serde_json::to_vec(&*changes).ok()))
        }
        (Body::Subresource(sent), _) => HASHER.hash_one((verb, sent.name(), sent.content())),
        _ => HASHER.hash_one(verb),
    })
}
