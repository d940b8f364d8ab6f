//! Moves the queue's entries between waiting, being ready and being reconciled.

use std::{mem, time::Duration};

use tokio::time::Instant;

use super::{Ending, Lane, Phase, Place, Queue, RunningKey, Started, Ticket, Uid};

/// While both lanes have work, one reconcile in this many comes from [`Lane::Backlog`]. A steady
/// stream of changes therefore cannot starve the backlog.
const BACKLOG_SHARE: u32 = 4;

impl Queue {
    /// Reschedules the sleeping entries whose time has come, and returns the time at which the next
    /// sleeping entry must be woken.
    pub(crate) fn advance(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let (at, uid) = self.asleep.first()?;
            if *at > now {
                return Some(*at);
            }
            let uid = uid.clone();
            self.schedule(&uid, now);
        }
    }

    /// Returns the earliest time at which a sleeping entry must be woken.
    pub(super) fn next_wake_up(&self) -> Option<Instant> {
        self.asleep.first().map(|(at, _)| *at)
    }

    /// Returns `true` if a primary is ready, and neither the gate nor the concurrency limit keeps
    /// its reconcile from starting.
    pub(crate) fn can_start(&self) -> bool {
        !self.gate.closed && !self.due.is_empty() && self.running.len() < self.config.concurrency
    }

    /// Starts a reconcile of the primary whose turn it is.
    ///
    /// This can return `None` even if [`Queue::can_start`] was `true`, when that primary turns out
    /// to be blocked by a running reconcile. The caller should then try again.
    pub(crate) fn start(&mut self, now: Instant) -> Option<Started> {
        if !self.can_start() {
            return None;
        }
        let (ticket, uid) = self.next_due()?;
        let uid = uid.clone();
        self.fresh_streak = match ticket.lane {
            Lane::Fresh => (self.fresh_streak + 1).min(BACKLOG_SHARE),
            Lane::Backlog => 0,
        };
        // A deleted primary and a new primary with the same key can both be due. Once one of them
        // has started, the other must wait until that reconcile ends.
        let key = self.entries.get(&uid)?.object.key();
        if self.running.contains_key(key) {
            self.schedule(&uid, now);
            return None;
        }
        self.move_to(&uid, Place::Nowhere);
        let started = self.entries.get_mut(&uid)?.start(now);
        let running = RunningKey {
            since: now,
            waiting: vec![uid],
        };
        self.running.insert(started.object.key().clone(), running);
        Some(started)
    }

    /// Returns the due entry that should start next. That is the entry with the lowest ticket,
    /// unless it is the backlog's turn.
    fn next_due(&self) -> Option<(&Ticket, &Uid)> {
        let is_backlog_turn = self.fresh_streak + 1 >= BACKLOG_SHARE;
        let backlog_start = Ticket {
            lane: Lane::Backlog,
            number: 0,
        };
        if is_backlog_turn && let Some(first) = self.due.range(backlog_start..).next() {
            return Some(first);
        }
        self.due.first_key_value()
    }

    /// Records how a reconcile ended, and schedules the entries that were waiting for its key.
    pub(crate) fn finish(&mut self, started: Started, ending: Ending, now: Instant) {
        let waiting = match self.running.remove(started.object.key()) {
            Some(running) => running.waiting,
            None => Vec::new(),
        };
        // During the reconcile, the primary may have left a watch and come back with the same uid.
        // It then has a new entry, which the result of this reconcile must not affect.
        if let Some(entry) = self.entries.get_mut(started.object.uid())
            && entry.is_origin_of(&started)
        {
            let resync_period = jittered(self.config.max_interval, &mut self.jitter);
            let uid = started.object.shared_uid().clone();
            let was_last_reconcile = matches!(started.phase, Some(Phase::Gone | Phase::Unwatched))
                && !ending.asks_for_another_reconcile();
            entry.finish(started, ending, resync_period, now);
            if was_last_reconcile && entry.departed.is_some() && entry.triggers.is_empty() {
                self.forget(&uid);
            }
        }
        for uid in waiting {
            self.schedule(&uid, now);
        }
    }

    /// Moves an entry to the [`Place`] that its triggers and its timer call for. This must be
    /// called after any change that can affect when the entry is reconciled.
    pub(super) fn schedule(&mut self, uid: &Uid, now: Instant) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        if let Some(running) = self.running.get_mut(entry.object.key()) {
            if !running.waiting.contains(uid) {
                running.waiting.push(uid.clone());
            }
            self.move_to(uid, Place::Nowhere);
            return;
        }
        if self.gate.blocks_namespace_of(entry.object.key()) {
            self.move_to(uid, Place::Nowhere);
            return;
        }
        entry.fire_timer(now);
        let place = match (entry.next_reconcile(now), entry.place) {
            (None, _) => Place::Nowhere,
            // An entry that is already due keeps its place in line, unless it changes lanes.
            (_, Place::Due(ticket)) if ticket.lane == entry.lane => return,
            (Some(at), _) if at > now => Place::Asleep(at),
            (Some(_), _) => {
                self.last_ticket += 1;
                Place::Due(Ticket {
                    lane: entry.lane,
                    number: self.last_ticket,
                })
            }
        };
        self.move_to(uid, place);
    }

    /// Sets an entry's [`Place`], and updates the `asleep` and `due` collections to match.
    pub(super) fn move_to(&mut self, uid: &Uid, place: Place) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        match mem::replace(&mut entry.place, place) {
            Place::Nowhere => {}
            Place::Asleep(at) => {
                self.asleep.remove(&(at, uid.clone()));
            }
            Place::Due(ticket) => {
                self.due.remove(&ticket);
            }
        }
        match place {
            Place::Nowhere => {}
            Place::Asleep(at) => {
                self.asleep.insert((at, uid.clone()));
            }
            Place::Due(ticket) => {
                self.due.insert(ticket, uid.clone());
            }
        }
    }
}

/// Shortens `period` by a random amount of up to a tenth, so that primaries which were listed
/// together do not all resync together.
fn jittered(period: Duration, random: &mut fastrand::Rng) -> Duration {
    period - period.mul_f64(random.f64() / 10.0)
}
