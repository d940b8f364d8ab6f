//! Moves the queue's entries between waiting, being ready and being reconciled.

use std::{mem, time::Duration};

use tokio::time::Instant;

use super::{Ending, Phase, Place, Queue, RunningKey, Started, Uid, lanes::Ticket};

impl Queue {
    /// Reschedules the sleeping entries whose time has come, and returns the time at which this
    /// must be called again.
    pub(crate) fn advance(&mut self, now: Instant) -> Option<Instant> {
        self.workers.end_reserve_if_due(now);
        while let Some((at, uid)) = self.asleep.first()
            && *at <= now
        {
            let uid = uid.clone();
            self.schedule(&uid, now);
        }
        self.next_wake_up()
    }

    /// Returns the earliest time at which an entry must be woken, or reserved workers are freed.
    pub(super) fn next_wake_up(&self) -> Option<Instant> {
        let first_asleep = self.asleep.first().map(|(at, _)| *at);
        let times = [first_asleep, self.workers.reserved_until()];
        times.into_iter().flatten().min()
    }

    /// Returns `true` if a primary is ready, the gate is open, and there is a worker for it.
    pub(crate) fn can_start(&self) -> bool {
        self.next_due().is_some()
    }

    /// Starts a reconcile of the primary whose turn it is.
    ///
    /// This can return `None` even if [`Queue::can_start`] was `true`, when that primary turns out
    /// to be blocked. The caller should then try again.
    pub(crate) fn start(&mut self, now: Instant) -> Option<Started> {
        let (ticket, uid) = self.next_due()?;
        let line = ticket.line;
        let uid = uid.clone();
        // A deleted primary and a new primary with the same key can both be due, and the second must
        // wait for the first. A hold may also have been put on the namespace since the primary
        // became due.
        let key = self.entries.get(&uid)?.object.key();
        if self.running.contains_key(key) || self.gate.blocks_namespace_of(key) {
            self.schedule(&uid, now);
            return None;
        }
        self.due.count_turn(line);
        self.move_to(&uid, Place::Nowhere);
        let started = self.entries.get_mut(&uid)?.start(now);
        let running = RunningKey {
            since: now,
            waiting: vec![uid],
        };
        self.running.insert(started.object.key().clone(), running);
        self.workers
            .take(started.follows_slow_failure, self.running.len());
        self.has_started = true;
        Some(started)
    }

    /// Returns the due entry that should start now, if any may.
    fn next_due(&self) -> Option<(&Ticket, &Uid)> {
        if self.gate.is_closed() {
            return None;
        }
        self.due.next(self.workers.admission(self.running.len())?)
    }

    /// Records that the stack was not ready for a long time while `running` reconciles were running.
    /// The share of slow failures is then taken from that number instead of the concurrency.
    pub(crate) fn note_stack_limit(&mut self, running: usize) {
        self.workers.limit_to(running);
    }

    /// Records how a reconcile ended, and schedules the entries that were waiting for its key.
    pub(crate) fn finish(&mut self, started: Started, ending: Ending, now: Instant) {
        self.workers.give_back(started.follows_slow_failure);
        if ending.result.is_err() && started.has_become_slow(now) && !started.follows_slow_failure {
            self.workers.reserve(self.due.issued(), now);
        }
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
            self.move_to(uid, Place::Held);
            return;
        }
        entry.fire_timer(now);
        let place = match (entry.next_reconcile(now), entry.place) {
            (None, _) => Place::Nowhere,
            // An entry that is already due keeps its place, unless it changes lines.
            (_, Place::Due(ticket)) if ticket.line == entry.line() => return,
            (Some(at), _) if at > now => Place::Asleep(at),
            (Some(_), _) => Place::Due(self.due.issue(entry.line())),
        };
        self.move_to(uid, place);
    }

    /// Sets an entry's [`Place`], and updates the `held`, `asleep` and `due` collections to match.
    pub(super) fn move_to(&mut self, uid: &Uid, place: Place) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        match mem::replace(&mut entry.place, place) {
            Place::Nowhere => {}
            Place::Held => {
                self.held.remove(&(entry.object.key().clone(), uid.clone()));
            }
            Place::Asleep(at) => {
                self.asleep.remove(&(at, uid.clone()));
            }
            Place::Due(ticket) => {
                self.due.remove(&ticket);
            }
        }
        match place {
            Place::Nowhere => {}
            Place::Held => {
                self.held.insert((entry.object.key().clone(), uid.clone()));
            }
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
