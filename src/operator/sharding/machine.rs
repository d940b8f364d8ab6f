//! Holds the rules by which replicas share the slots, as a state machine that does no I/O.
//!
//! Each replica renews a Lease of its own, its *seat*, and lists in it the slots that it *claims*.
//! Two replicas never serve one slot at once, for these reasons:
//!
//! - A replica serves a slot only after a list, sent after its claim was stored, has shown no other
//!   claim to that slot. Of two replicas that claim at once, at least one sees the other.
//! - A replica withdraws a claim only after it has stopped using the slot.
//! - Only a seat that has been seen unchanged for its whole lease duration is vacated by others, and
//!   with a resourceVersion precondition. Its holder has stopped by then, because it works only
//!   until the renew deadline after it *sent* its last successful renewal.
//!
//! Replicas without `--balance` know nothing of seats. To keep them out, every balanced replica also
//! renews the Lease of leader election, the *gate*, under one shared identity. A replica's term lasts
//! while both of its renewals are in time.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    assignment::share_of,
    requests::{Answer, Request},
    roster::{Listing, Offer, Roster, Seat},
};
use crate::{
    object::SlotSet,
    operator::{Settings, lease::Record},
    pass::Term,
    queue::after,
};

/// What a replica does next.
#[derive(Debug)]
pub(super) enum Step {
    /// Send this request, and then call [`Machine::answered`] or [`Machine::failed`].
    Send(Request),
    /// Ask again at this time, or when slots have been given back.
    Wait(Instant),
    /// The replica has released all that it had to.
    Done,
}

/// The kinds of request that take turns.
#[derive(Clone, Copy)]
enum Chore {
    Seat,
    Gate,
    Vacate,
    List,
}

/// How far a replica has come within one term.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The replica has yet to see that no sharded replica has slipped in beside it.
    Checking,
    /// The replica is available. If nobody claims anything, it waits until this time for others that
    /// are starting too, so that it does not fill its caches with their objects.
    Gathering(Instant),
    Claiming,
}

/// Whether a replica wants to work.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Serve,
    /// The replica takes no slots, and gives up its own as they are drained.
    Leave,
    /// The replica has stopped working, and releases its Leases.
    Finish,
}

/// One replica's part in the sharing of the slots. It has one request in flight at most.
pub(super) struct Machine {
    pub(super) identity: String,
    pub(super) roster: Roster,
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
    intent: Intent,
    /// Whether the replica only reads, because it could not do its work.
    is_abstaining: bool,

    /// The number of the seat that names this replica.
    seat: Option<u32>,
    /// When the latest successful renewals of the seat and of the gate were sent.
    seat_renewed: Option<Instant>,
    gate_renewed: Option<Instant>,
    term: Option<Term>,
    terms_started: u64,
    progress: Progress,

    /// The available seats, and the share that they give this replica.
    assignment: (Vec<u32>, u32, SlotSet),
    /// The slots that this replica should serve.
    wanted: SlotSet,
    /// The claims that the seat is sure to have, even if a write without an answer has been stored.
    stored: SlotSet,
    /// The slots that no other replica can serve before this term ends or the claim is withdrawn.
    exclusive: SlotSet,
    /// The slots that have been checked out, and not given back yet.
    in_use: SlotSet,

    in_flight: Option<(Chore, Request, Instant)>,
    /// Whether the roster may be wrong, so that a list must come before any write.
    must_list: bool,
    next_list: Instant,
    /// The time before which each [`Chore`] is not tried, because it has failed.
    not_before: [Instant; 4],
}

impl Machine {
    pub(super) fn new(identity: String, settings: &Settings, now: Instant) -> Self {
        Self {
            identity,
            roster: Roster::default(),
            lease_duration: settings.lease_duration,
            renew_deadline: settings.renew_deadline,
            retry_period: settings.retry_period,
            intent: Intent::Serve,
            is_abstaining: false,
            seat: None,
            seat_renewed: None,
            gate_renewed: None,
            term: None,
            terms_started: 0,
            progress: Progress::Checking,
            assignment: (Vec::new(), 0, SlotSet::NONE),
            wanted: SlotSet::NONE,
            stored: SlotSet::NONE,
            exclusive: SlotSet::NONE,
            in_use: SlotSet::NONE,
            in_flight: None,
            must_list: true,
            next_list: now,
            not_before: [now; 4],
        }
    }

    /// Returns this replica's term, or `None` if it may do no work at `now`.
    pub(super) fn term(&self, now: Instant) -> Option<Term> {
        self.term.filter(|term| now < term.until)
    }

    /// Returns the slots that the replica should serve in the term with this `number`. Each stays
    /// claimed until it is [given back](Self::give_back), even once it is no longer returned here.
    pub(super) fn check_out(&mut self, number: u64, now: Instant) -> SlotSet {
        if self.term(now).is_none_or(|term| term.number != number) {
            return SlotSet::NONE;
        }
        let granted = self.exclusive & self.wanted;
        self.in_use = self.in_use | granted;
        granted
    }

    /// Records that nothing can be written for the primaries in `slots` any more.
    pub(super) fn give_back(&mut self, slots: SlotSet) {
        self.in_use = self.in_use - slots;
    }

    /// Makes the replica stop renewing, or start again. Its seat is left to expire, because writes
    /// that it has sent may still be on their way.
    pub(super) fn abstain(&mut self, is_abstaining: bool) {
        self.is_abstaining = is_abstaining;
        if is_abstaining {
            self.end_term();
        }
    }

    /// Makes the replica want no slots. It keeps its term, so that its reconciles can finish.
    pub(super) fn leave(&mut self) {
        self.intent = Intent::Leave;
        self.wanted = SlotSet::NONE;
    }

    /// Makes the replica release its Leases. Call this once nothing can write, and send no answer to
    /// a request that is in flight.
    pub(super) fn finish(&mut self, now: Instant) {
        self.intent = Intent::Finish;
        self.end_term();
        self.in_flight = None;
        self.must_list = true;
        self.next_list = now;
        self.not_before = [now; 4];
    }

    /// Picks the request that has been due for the longest, so that on a slow server each kind of
    /// request still gets its turn.
    pub(super) fn next(&mut self, now: Instant) -> Step {
        self.end_term_if_expired(now);
        let mut chores = Vec::new();
        if self.must_list {
            chores.push((Chore::List, Request::List, now));
        } else if self.intent == Intent::Finish {
            chores.extend(self.release(now));
        } else {
            if !self.is_abstaining {
                chores.push(self.renew_seat(now));
                chores.extend(self.renew_gate(now));
                chores.extend(self.vacate_expired());
            }
            chores.push((Chore::List, Request::List, self.next_list));
        }
        for (chore, _, due) in &mut chores {
            *due = self.not_before[*chore as usize].max(*due);
        }
        let Some((chore, request, due)) = chores.into_iter().min_by_key(|(.., due)| *due) else {
            return Step::Done;
        };
        if due > now {
            return Step::Wait(due);
        }
        if let Request::WriteSeat { offer, .. } = &request {
            self.stored = self.stored & offer.claims;
            self.exclusive = self.exclusive & offer.claims;
        }
        self.in_flight = Some((chore, request.clone(), now));
        Step::Send(request)
    }

    fn renew_seat(&self, now: Instant) -> (Chore, Request, Instant) {
        let offer = Offer {
            is_available: self.is_available(),
            claims: self.wanted | self.in_use,
        };
        let number = self
            .seat
            .unwrap_or_else(|| self.roster.seat_for(&self.identity));
        let seat = self.roster.listing.seats.get(&number);
        let is_current =
            seat.is_some_and(|seat| seat.offer == offer) && self.stored == offer.claims;
        let due = match self.seat_renewed {
            Some(renewed) if is_current => after(renewed, self.retry_period),
            Some(renewed) => renewed,
            None => now.min(self.next_list),
        };
        let request = Request::WriteSeat {
            number,
            version: seat.map(|seat| seat.lease.version.clone()),
            offer,
        };
        (Chore::Seat, request, due)
    }

    /// The gate is written only while the seat is held. A replica that releases the gate has then
    /// either seen that seat, or fails its precondition.
    fn renew_gate(&self, now: Instant) -> Option<(Chore, Request, Instant)> {
        let seat_renewed = self.seat_renewed?;
        if !self.is_in_time(self.seat_renewed, now) || self.roster.outsider(now).is_some() {
            return None;
        }
        let duration = self.lease_duration.max(self.roster.longest_duration());
        let request = if self.roster.group_holds_gate() {
            Request::RenewGate { duration }
        } else {
            let gate = self.roster.listing.gate.as_ref();
            let version = gate.map(|gate| gate.version.clone());
            Request::TakeGate { version, duration }
        };
        let due = match self.gate_renewed {
            Some(renewed) => after(renewed, self.retry_period),
            None => seat_renewed,
        };
        Some((Chore::Gate, request, due))
    }

    fn vacate_expired(&self) -> Option<(Chore, Request, Instant)> {
        let (number, version, expiry) = self.roster.next_to_expire(self.seat)?;
        let version = version.clone();
        Some((Chore::Vacate, Request::Vacate { number, version }, expiry))
    }

    /// The seat is vacated before the list that decides about the gate. Of two replicas that stop at
    /// once, at least one thus sees that it is the last.
    fn release(&self, now: Instant) -> Option<(Chore, Request, Instant)> {
        let listing = &self.roster.listing;
        if let Some(number) = self.seat {
            let version = listing.seats.get(&number)?.lease.version.clone();
            return Some((Chore::Vacate, Request::Vacate { number, version }, now));
        }
        if !self.roster.group_holds_gate() || self.roster.occupied().next().is_some() {
            return None;
        }
        let version = listing.gate.as_ref()?.version.clone();
        Some((Chore::Gate, Request::ReleaseGate { version }, now))
    }

    /// Records that the request in flight has failed, or has had no answer and may yet be stored.
    pub(super) fn failed(&mut self, is_lost_race: bool, now: Instant) {
        let Some((chore, ..)) = self.in_flight.take() else {
            return;
        };
        let pause = self.retry_period / if is_lost_race { 20 } else { 2 };
        self.not_before[chore as usize] = after(now, pause);
        self.must_list = true;
    }

    /// Records the answer to the request in flight.
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        self.end_term_if_expired(now);
        let Some((_, request, sent)) = self.in_flight.take() else {
            return;
        };
        match (request, answer) {
            (_, Answer::Listed(listing)) => self.listed(listing, sent, now),
            (Request::WriteSeat { number, offer, .. }, Answer::Written(lease)) => {
                self.seat_written(number, Seat { lease, offer }, sent, now);
            }
            (Request::TakeGate { .. } | Request::RenewGate { .. }, Answer::Written(gate)) => {
                self.gate_written(gate, sent, now);
            }
            (_, Answer::Written(_)) => self.must_list = true,
        }
    }

    fn seat_written(&mut self, number: u32, seat: Seat, sent: Instant, now: Instant) {
        if !self.is_in_time(self.seat_renewed, now) {
            // The seat may have been vacated meanwhile, and the gate released.
            self.gate_renewed = None;
        }
        if !(seat.offer.claims - self.stored).is_empty() {
            self.next_list = now;
        }
        self.seat = Some(number);
        self.seat_renewed = Some(sent);
        self.stored = seat.offer.claims;
        self.roster.seat_written(number, seat, now);
        self.extend_term();
    }

    fn gate_written(&mut self, gate: Record, sent: Instant, now: Instant) {
        self.roster.gate_written(gate, now);
        self.gate_renewed = Some(sent);
        if self.term.is_none() && !self.is_abstaining {
            self.terms_started += 1;
            self.term = Some(Term {
                number: self.terms_started,
                until: now,
                vacant_since: now,
            });
            self.next_list = now;
        }
        self.extend_term();
    }

    fn listed(&mut self, listing: Listing, sent: Instant, now: Instant) {
        self.roster.update(listing, now);
        self.must_list = false;
        self.find_own_seat();
        if !self.roster.group_holds_gate() || self.roster.outsider(now).is_some() {
            self.gate_renewed = None;
            self.end_term();
        }

        let others = self.roster.occupied();
        let others = others.filter(|(number, _)| Some(*number) != self.seat);
        let claimed = others.fold(SlotSet::NONE, |all, (_, seat)| all | seat.offer.claims);
        if let Some(term) = self.term {
            self.exclusive = (self.exclusive & self.stored) | (self.stored - claimed);
            self.advance(term, sent, !claimed.is_empty());
            self.wanted = self.share();
        }

        let is_expecting =
            self.progress != Progress::Claiming || !(self.wanted - self.exclusive).is_empty();
        let reads_per_period = if self.term.is_some() && is_expecting {
            10
        } else {
            2
        };
        self.next_list = after(now, self.retry_period / reads_per_period);
    }

    /// Finds the seat that names this replica. That may be one whose write had no answer.
    fn find_own_seat(&mut self) {
        let seats = &self.roster.listing.seats;
        let is_ours = |seat: &Seat| seat.lease.holder == self.identity;
        if let Some(seat) = self.seat.and_then(|number| seats.get(&number))
            && is_ours(seat)
        {
            self.stored = self.stored & seat.offer.claims;
            return;
        }
        let found = seats.iter().find(|(_, seat)| is_ours(seat));
        self.seat = found.map(|(number, _)| *number);
        self.seat_renewed = None;
        self.stored = SlotSet::NONE;
        self.end_term();
    }

    /// Moves on within `term`, after a list that was `sent` at this time has shown no outsider.
    fn advance(&mut self, term: Term, sent: Instant, others_claim: bool) {
        if self.progress == Progress::Checking {
            // A sharded replica looks at the gate, and only then takes its own Lease. One that looked
            // just before we took the gate has written by its renew deadline, or never will.
            let wait = if self.roster.listing.shards.is_empty() {
                Duration::ZERO
            } else {
                self.renew_deadline
            };
            if sent >= after(term.vacant_since, wait) {
                self.progress = Progress::Gathering(after(sent, self.retry_period));
            }
        }
        if let Progress::Gathering(until) = self.progress
            && (others_claim || sent >= until)
        {
            self.progress = Progress::Claiming;
        }
    }

    /// Returns the slots that the assignment gives this replica now.
    fn share(&mut self) -> SlotSet {
        let is_claiming = self.is_available() && self.progress == Progress::Claiming;
        let (Some(own), true) = (self.seat, is_claiming) else {
            return SlotSet::NONE;
        };
        let seats = self.roster.occupied();
        let available = seats.filter(|(number, seat)| *number == own || seat.offer.is_available);
        let available: Vec<u32> = available.map(|(number, _)| number).collect();
        let (known_seats, known_own, _) = &self.assignment;
        if (known_seats, *known_own) != (&available, own) {
            let share = share_of(own, &available);
            self.assignment = (available, own, share);
        }
        self.assignment.2
    }

    fn is_available(&self) -> bool {
        self.intent == Intent::Serve && self.progress != Progress::Checking
    }

    /// Returns `true` if a renewal that was `sent` at this time still holds at `now`.
    fn is_in_time(&self, sent: Option<Instant>, now: Instant) -> bool {
        sent.is_some_and(|sent| now < after(sent, self.renew_deadline))
    }

    /// Lets the term last until the older of the two renewals runs out.
    fn extend_term(&mut self) {
        // `None` is less than any time.
        if let Some(older) = self.seat_renewed.min(self.gate_renewed)
            && let Some(term) = &mut self.term
        {
            term.until = after(older, self.renew_deadline);
        }
    }

    fn end_term_if_expired(&mut self, now: Instant) {
        if self.term(now).is_none() {
            self.end_term();
        }
    }

    /// Others may serve our slots before the next term, so each has to be won again.
    fn end_term(&mut self) {
        self.term = None;
        self.progress = Progress::Checking;
        self.wanted = SlotSet::NONE;
        self.exclusive = SlotSet::NONE;
    }
}
