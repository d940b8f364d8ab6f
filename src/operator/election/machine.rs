//! Holds the rules of leader election, as a state machine that does no I/O.
//!
//! The rules are those of client-go, so a lapstrake operator and a Go operator can share a Lease.
//!
//! The clocks of two replicas are never compared. A candidate takes the Lease only after it has
//! itself seen the Lease stay unchanged for the holder's lease duration. A leader leads only until
//! `renew_deadline` after it *sent* its last successful write, and no candidate can have seen that
//! write before it was sent. The renew deadline is shorter than the lease duration, so the leader
//! stops before a candidate can take over.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    operator::lease::{Observer, Record},
    pass::Term,
    queue::after,
};

/// Decides when one replica may write the Lease, and until when that replica leads.
pub(in crate::operator) struct Machine {
    /// The `holderIdentity` that this replica writes.
    pub(in crate::operator) identity: String,
    pub(in crate::operator) observer: Observer,
    /// How long this replica leads after it has sent a write that succeeds.
    renew_deadline: Duration,
    /// This replica's latest period of unbroken leadership, which may have expired.
    term: Option<Term>,
    /// How many terms this replica has started, which is also the number of its latest term.
    terms_started: u64,
}

impl Machine {
    pub(in crate::operator) fn new(identity: String, renew_deadline: Duration) -> Self {
        Self {
            identity,
            observer: Observer::default(),
            renew_deadline,
            term: None,
            terms_started: 0,
        }
    }

    /// Returns this replica's term of leadership, or `None` if it is not the leader at `now`.
    pub(in crate::operator) fn term(&self, now: Instant) -> Option<Term> {
        self.term.filter(|term| now < term.until)
    }

    /// Records a read of the Lease, and returns `true` if this replica may write itself as the
    /// holder. That write must have the resourceVersion that was read as its precondition.
    ///
    /// If the Lease does not name this replica, any term of this replica ends at once.
    pub(in crate::operator) fn may_write(&mut self, lease: Option<&Record>, now: Instant) -> bool {
        self.observer.observe(lease, now);
        if lease.is_some_and(|lease| lease.holder != self.identity) {
            self.term = None;
        }
        match self.observer.holder(now) {
            Some(holder) => holder.identity == self.identity,
            None => true,
        }
    }

    /// Records a successful write of the Lease, which was sent at `sent` and answered at `now`.
    /// Nothing else starts or extends a term.
    ///
    /// If the previous term expired before the answer came, a new term starts. Another replica may
    /// have led in between, so the reconciles of the old term must not resume.
    pub(in crate::operator) fn record_write(
        &mut self,
        lease: &Record,
        sent: Instant,
        now: Instant,
    ) {
        let until = after(sent, self.renew_deadline);
        self.term = Some(match self.term(now) {
            Some(term) => Term { until, ..term },
            None => {
                self.terms_started += 1;
                Term {
                    number: self.terms_started,
                    until,
                    // The write replaced the very state that was last observed.
                    vacant_since: self.observer.free_since(now),
                }
            }
        });
        self.observer.observe(Some(lease), now);
    }

    /// Ends this replica's term at once.
    pub(in crate::operator) fn resign(&mut self) {
        self.term = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::object::Version;

    /// The lease duration of each simulated candidate, in seconds.
    const LEASE_SECONDS: [u64; 3] = [15, 4, 30];

    fn lease_duration(who: usize) -> Duration {
        Duration::from_secs(LEASE_SECONDS[who])
    }

    /// How far a candidate has got in one attempt on the Lease. Any amount of time can go by
    /// between two stages.
    enum Stage {
        Idle,
        /// The server has answered a read, and the candidate has not seen the answer yet.
        Read(Option<Record>),
        /// The candidate has sent a write, and the server has not received it yet.
        Sent {
            write: Write,
            sent: Instant,
        },
        /// The server has stored the write, and the candidate has not seen the answer yet.
        Stored {
            lease: Record,
            sent: Instant,
        },
    }

    /// A request to make the candidate `who` the holder of the Lease.
    struct Write {
        who: usize,
        /// The resourceVersion that the Lease must have, or `None` to create the Lease.
        precondition: Option<Version>,
    }

    struct Candidate {
        machine: Machine,
        stage: Stage,
    }

    /// A simulated API server with one Lease, and the candidates that compete for that Lease.
    struct World {
        now: Instant,
        lease: Option<Record>,
        last_version: u64,
        candidates: Vec<Candidate>,
        /// Writes that their senders have given up on, but that may still reach the server.
        abandoned: Vec<Write>,
        /// The end of the latest term that each candidate has had.
        led_until: [Option<Instant>; 3],
    }

    impl World {
        fn new() -> Self {
            let mut candidates = Vec::new();
            for who in 0..LEASE_SECONDS.len() {
                // This is the longest renew deadline that the settings accept.
                let renew_deadline = lease_duration(who) - Duration::from_secs(1);
                candidates.push(Candidate {
                    machine: Machine::new(who.to_string(), renew_deadline),
                    stage: Stage::Idle,
                });
            }
            Self {
                now: Instant::now(),
                lease: None,
                last_version: 0,
                candidates,
                abandoned: Vec::new(),
                led_until: [None; 3],
            }
        }

        /// Lets the server receive `write`. Returns the new Lease, or `None` on a conflict.
        fn receive(&mut self, write: Write) -> Option<Record> {
            let version = self.lease.as_ref().map(|lease| &lease.version);
            if version != write.precondition.as_ref() {
                return None;
            }
            self.last_version += 1;
            self.lease = Some(Record {
                version: self.last_version.to_string().as_str().into(),
                holder: write.who.to_string(),
                duration: lease_duration(write.who),
            });
            self.lease.clone()
        }

        fn take_stage(&mut self, who: usize) -> Stage {
            std::mem::replace(&mut self.candidates[who].stage, Stage::Idle)
        }

        /// Moves the candidate `who` to the next stage of its attempt.
        fn advance(&mut self, who: usize) {
            let now = self.now;
            let next = match self.take_stage(who) {
                Stage::Idle => Stage::Read(self.lease.clone()),
                Stage::Read(lease) => {
                    if self.candidates[who].machine.may_write(lease.as_ref(), now) {
                        let precondition = lease.map(|lease| lease.version);
                        let write = Write { who, precondition };
                        Stage::Sent { write, sent: now }
                    } else {
                        Stage::Idle
                    }
                }
                Stage::Sent { write, sent } => match self.receive(write) {
                    Some(lease) => Stage::Stored { lease, sent },
                    None => Stage::Idle,
                },
                Stage::Stored { lease, sent } => {
                    self.candidates[who].machine.record_write(&lease, sent, now);
                    self.check_vacancy(who);
                    Stage::Idle
                }
            };
            self.candidates[who].stage = next;
        }

        /// Checks that nobody else has led since the time that the term of `who` calls vacant.
        fn check_vacancy(&mut self, who: usize) {
            let Some(term) = self.candidates[who].machine.term(self.now) else {
                return;
            };
            self.led_until[who] = None;
            for until in self.led_until.iter().flatten() {
                assert!(*until <= term.vacant_since);
            }
            self.led_until[who] = Some(term.until);
        }

        /// Makes the candidate `who` give up its attempt, as it does when a request times out.
        fn abandon(&mut self, who: usize) {
            if let Stage::Sent { write, .. } = self.take_stage(who) {
                self.abandoned.push(write);
            }
        }

        /// Lets the server receive the write that was abandoned last, if there is one.
        fn receive_abandoned(&mut self) {
            if let Some(write) = self.abandoned.pop() {
                self.receive(write);
            }
        }

        /// Counts the candidates that believe that they are the leader.
        fn leaders(&self) -> usize {
            self.candidates
                .iter()
                .filter(|candidate| candidate.machine.term(self.now).is_some())
                .count()
        }
    }

    proptest! {
        #![proptest_config(Config {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn with_slow_lost_and_conflicting_calls_two_never_lead_and_in_the_end_one_does(
            steps in prop::collection::vec((0..3usize, 0..20u8, 0..9000u64), 0..400),
        ) {
            let mut world = World::new();
            for (who, action, millis) in steps {
                match action {
                    0..4 => world.now += Duration::from_millis(millis),
                    4 => world.abandon(who),
                    5 => world.receive_abandoned(),
                    _ => world.advance(who),
                }
                prop_assert!(world.leaders() <= 1);
            }

            // The faults are over. Each candidate now goes through all four stages every second,
            // so there must be a leader soon after the longest lease duration.
            for second in 0..60 {
                world.now += Duration::from_secs(1);
                for who in 0..LEASE_SECONDS.len() {
                    for _ in 0..4 {
                        world.advance(who);
                    }
                }
                prop_assert!(world.leaders() <= 1);
                if second >= 40 {
                    prop_assert_eq!(world.leaders(), 1);
                }
            }
        }
    }

    fn lease_held_by(holder: &str) -> Record {
        Record {
            version: "1".into(),
            holder: holder.into(),
            duration: Duration::from_secs(15),
        }
    }

    #[test]
    fn a_deleted_lease_is_not_free_before_it_would_have_run_out() {
        let now = Instant::now();
        let mut machine = Machine::new("us".into(), Duration::from_secs(10));
        assert!(!machine.may_write(Some(&lease_held_by("them")), now));
        assert!(!machine.may_write(None, now + Duration::from_secs(14)));
        assert!(machine.may_write(None, now + Duration::from_secs(15)));
    }

    #[test]
    fn a_renewal_after_the_deadline_starts_a_new_term() {
        let now = Instant::now();
        let mut machine = Machine::new("us".into(), Duration::from_secs(10));
        let mut term_numbers = Vec::new();
        for second in [0, 9, 19] {
            let at = now + Duration::from_secs(second);
            machine.record_write(&lease_held_by("us"), at, at);
            term_numbers.push(machine.term(at).unwrap().number);
        }
        assert_eq!(term_numbers, [1, 1, 2]);
    }
}
