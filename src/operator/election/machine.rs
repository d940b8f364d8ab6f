//! The rules of the election, as a state machine with no I/O. They are client-go's, so the two can share a Lease.
//!
//! No two clocks are compared. A candidate takes the Lease only once it has itself seen it unchanged for the holder's
//! duration. A leader leads only until `renew_deadline` after it *sent* its last successful write, which nobody can
//! have seen sooner. So the leader's time runs out first.

use std::time::Duration;

use tokio::time::Instant;

use crate::{object::Version, pass::Term, queue::after};

/// What matters of a Lease.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Record {
    pub(super) version: Version,
    /// Empty once it is released.
    pub(super) holder: String,
    pub(super) duration: Duration,
}

/// Tells whether a Lease is held, by watching it change.
#[derive(Default)]
pub(super) struct Observer(Option<(Record, Instant)>);

impl Observer {
    /// `now` is when the read returned. A Lease that has been deleted is held until it would have run out.
    pub(super) fn observe(&mut self, lease: Option<&Record>, now: Instant) {
        if let Some(lease) =
            lease.filter(|lease| self.0.as_ref().is_none_or(|(seen, _)| seen != *lease))
        {
            self.0 = Some((lease.clone(), now));
        }
    }

    /// The holder, and when its time runs out if nothing changes.
    pub(super) fn holder(&self, now: Instant) -> Option<(&str, Instant)> {
        let (lease, since) = self.0.as_ref()?;
        Some((&*lease.holder, after(*since, lease.duration)))
            .filter(|(holder, until)| !holder.is_empty() && now < *until)
    }
}

pub(super) struct Machine {
    pub(super) identity: String,
    pub(super) observer: Observer,
    renew_deadline: Duration,
    term: Option<Term>,
    terms: u64,
}

impl Machine {
    pub(super) fn new(identity: String, renew_deadline: Duration) -> Self {
        Self {
            identity,
            observer: Observer::default(),
            renew_deadline,
            term: None,
            terms: 0,
        }
    }

    pub(super) fn term(&self, now: Instant) -> Option<Term> {
        self.term.filter(|term| now < term.until)
    }

    /// Takes in a read, and says whether to write the Lease as ours, locked on what was read.
    pub(super) fn may_write(&mut self, lease: Option<&Record>, now: Instant) -> bool {
        self.observer.observe(lease, now);
        let may = self
            .observer
            .holder(now)
            .is_none_or(|(holder, _)| holder == self.identity);
        if lease.is_some_and(|lease| lease.holder != self.identity) {
            self.term = None;
        }
        may
    }

    /// Takes in the answer to a write that was sent at `sent`. Only this starts or extends a term.
    pub(super) fn written(&mut self, lease: &Record, sent: Instant, now: Instant) {
        self.observer.observe(Some(lease), now);
        self.terms += u64::from(self.term(now).is_none());
        self.term = Some(Term {
            number: self.terms,
            until: after(sent, self.renew_deadline),
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// Where a candidate is in its round. Any time can pass between two stages.
    enum Stage {
        Idle,
        Read(Option<Record>),
        Sent(Option<Version>, Instant),
        Landed(Record, Instant),
    }

    struct World {
        now: Instant,
        lease: Option<Record>,
        versions: u64,
        candidates: Vec<(Machine, Stage)>,
        /// Writes that their senders gave up on, which may still land.
        strays: Vec<(usize, Option<Version>)>,
    }

    impl World {
        /// Their durations differ, and each has a deadline just short of its own.
        fn duration(who: usize) -> Duration {
            Duration::from_secs([15, 4, 30][who])
        }

        fn new() -> Self {
            let candidate = |who: usize| {
                (
                    Machine::new(
                        who.to_string(),
                        Self::duration(who) - Duration::from_secs(1),
                    ),
                    Stage::Idle,
                )
            };
            Self {
                now: Instant::now(),
                lease: None,
                versions: 0,
                candidates: (0..3).map(candidate).collect(),
                strays: Vec::new(),
            }
        }

        fn land(&mut self, who: usize, lock: Option<Version>) -> Option<Record> {
            if self.lease.as_ref().map(|lease| &lease.version) != lock.as_ref() {
                return None;
            }
            self.versions += 1;
            self.lease = Some(Record {
                version: self.versions.to_string().as_str().into(),
                holder: who.to_string(),
                duration: Self::duration(who),
            });
            self.lease.clone()
        }

        fn advance(&mut self, who: usize, lost: bool) {
            let now = self.now;
            self.candidates[who].1 =
                match std::mem::replace(&mut self.candidates[who].1, Stage::Idle) {
                    Stage::Sent(lock, _) if lost => {
                        self.strays.push((who, lock));
                        Stage::Idle
                    }
                    _ if lost => Stage::Idle,
                    Stage::Idle => Stage::Read(self.lease.clone()),
                    Stage::Read(lease) if self.candidates[who].0.may_write(lease.as_ref(), now) => {
                        Stage::Sent(lease.map(|lease| lease.version), now)
                    }
                    Stage::Read(_) => Stage::Idle,
                    Stage::Sent(lock, sent) => self
                        .land(who, lock)
                        .map_or(Stage::Idle, |lease| Stage::Landed(lease, sent)),
                    Stage::Landed(lease, sent) => {
                        self.candidates[who].0.written(&lease, sent, now);
                        Stage::Idle
                    }
                };
        }

        fn leaders(&self) -> usize {
            self.candidates
                .iter()
                .filter(|(machine, _)| machine.term(self.now).is_some())
                .count()
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn with_slow_lost_and_conflicting_calls_two_never_lead_and_in_the_end_one_does(
            steps in prop::collection::vec((0..3usize, 0..20u8, 0..9000u64), 0..400),
        ) {
            let mut world = World::new();
            for (who, what, millis) in steps {
                match what {
                    0..4 => world.now += Duration::from_millis(millis),
                    4 => world.advance(who, true),
                    5 => _ = world.strays.pop().map(|(who, lock)| world.land(who, lock)),
                    _ => world.advance(who, false),
                }
                prop_assert!(world.leaders() <= 1);
            }
            for second in 0..60 {
                world.now += Duration::from_secs(1);
                (0..12).for_each(|step| world.advance(step / 4, false));
                prop_assert!(world.leaders() <= 1 && (second < 40 || world.leaders() == 1));
            }
        }
    }

    #[test]
    fn a_deleted_lease_is_not_free_before_it_would_have_run_out() {
        let (now, mut machine) = (
            Instant::now(),
            Machine::new("us".into(), Duration::from_secs(10)),
        );
        let theirs = Record {
            version: "1".into(),
            holder: "them".into(),
            duration: Duration::from_secs(15),
        };
        assert!(!machine.may_write(Some(&theirs), now));
        assert!(!machine.may_write(None, now + Duration::from_secs(14)));
        assert!(machine.may_write(None, now + Duration::from_secs(15)));
    }

    #[test]
    fn a_renewal_after_the_deadline_starts_a_new_term() {
        let (now, mut machine) = (
            Instant::now(),
            Machine::new("us".into(), Duration::from_secs(10)),
        );
        let ours = Record {
            version: "1".into(),
            holder: "us".into(),
            duration: Duration::from_secs(15),
        };
        let numbers = [0, 9, 19].map(|second| {
            let at = now + Duration::from_secs(second);
            machine.written(&ours, at, at);
            machine.term(at).unwrap().number
        });
        assert_eq!(numbers, [1, 1, 2]);
    }
}
