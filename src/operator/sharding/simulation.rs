//! Runs replicas against a simulated API server, with crashes, pauses, partitions, lost answers, late
//! requests and drifting clocks, and with replicas that elect a leader or run a shard.
//!
//! Set `SIMULATION_SEEDS` to try more seeds.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use tokio::time::Instant;

use super::{
    machine::{Machine, Step},
    requests::{Answer, Request},
    roster::{GROUP, Listing, Offer, Seat},
};
use crate::{
    object::{Slot, SlotSet, Version},
    operator::{
        Settings, election,
        lease::{Observer, Record},
    },
};

/// Times are in milliseconds since the start.
type Time = u64;

const LEASE: Time = 4000;
const DEADLINE: Time = 3000;
const PERIOD: Time = 1000;
/// Faults stop at this time, and all replicas without `--balance` do too.
const CALM: Time = 30_000;
const END: Time = CALM + 20_000;
const SHARD: &str = "shard";

/// A mistake that the simulation must be able to find.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Planted {
    /// Replicas vacate a silent seat after half of its duration.
    EarlyTakeover,
    /// Replicas give a slot back while it is still draining.
    EarlyRelease,
    /// Replicas do not see the Leases of shards.
    IgnoredShards,
}

fn ms(time: Time) -> Duration {
    Duration::from_millis(time)
}

#[derive(Default)]
struct Server {
    leases: Listing,
    last_version: u64,
}

impl Server {
    fn record(&mut self, holder: &str) -> Record {
        self.last_version += 1;
        Record {
            version: self.last_version.to_string().as_str().into(),
            holder: holder.into(),
            duration: ms(LEASE),
        }
    }

    /// Returns `None` if the request fails its precondition.
    fn handle(&mut self, sender: &str, request: Request) -> Option<Answer> {
        let written = match request {
            Request::List => return Some(Answer::Listed(self.leases.clone())),
            Request::WriteSeat {
                number,
                version,
                offer,
            } => self.write_seat(number, version, sender, offer),
            Request::Vacate { number, version } => {
                self.write_seat(number, Some(version), "", Offer::default())
            }
            Request::TakeGate { version, .. } => self.write_gate(version, GROUP),
            Request::RenewGate { .. } => {
                let gate = self
                    .leases
                    .gate
                    .clone()
                    .filter(|gate| gate.holder == GROUP)?;
                self.write_gate(Some(gate.version), GROUP)
            }
            Request::ReleaseGate { version } => self.write_gate(Some(version), ""),
        };
        written.map(Answer::Written)
    }

    fn write_seat(
        &mut self,
        number: u32,
        version: Option<Version>,
        holder: &str,
        offer: Offer,
    ) -> Option<Record> {
        let stored = self.leases.seats.get(&number);
        if stored.map(|seat| &seat.lease.version) != version.as_ref() {
            return None;
        }
        let lease = self.record(holder);
        let seat = Seat {
            lease: lease.clone(),
            offer,
        };
        self.leases.seats.insert(number, seat);
        Some(lease)
    }

    fn write_gate(&mut self, version: Option<Version>, holder: &str) -> Option<Record> {
        if self.leases.gate.as_ref().map(|gate| &gate.version) != version.as_ref() {
            return None;
        }
        self.leases.gate = Some(self.record(holder));
        self.leases.gate.clone()
    }
}

/// A replica's own clock, which has another origin and another rate than everyone else's.
struct Clock {
    origin: Instant,
    rate: f64,
}

impl Clock {
    fn at(&self, time: Time) -> Instant {
        self.origin + ms(time).mul_f64(self.rate)
    }
}

struct Replica {
    machine: Machine,
    clock: Clock,
    /// The response that is on its way, which is an error if it holds `None`.
    response: Option<Option<Answer>>,
    /// Whether a request is waiting for its response or its timeout.
    is_waiting: bool,
    /// The number of the latest request.
    requests: u64,
    wakes_at: Time,
    paused_until: Time,
    cut_off_until: Time,
    blind_until: Time,
    is_leaving: bool,
    is_finishing: bool,
    /// The term in which the slots were checked out.
    term: u64,
    serving: SlotSet,
    /// The slots whose reconciles go on until `drained_at`.
    draining: SlotSet,
    drained_at: Time,
}

impl Replica {
    /// Returns the slots for which a write would pass the checks of the runtime.
    fn writable(&self, now: Time) -> SlotSet {
        match self.machine.term(self.clock.at(now)) {
            Some(term) if term.number == self.term => self.serving | self.draining,
            _ => SlotSet::NONE,
        }
    }

    /// Does what `serve.rs` does.
    fn follow_slots(&mut self, now: Time, rng: &mut Rng, planted: Option<Planted>) {
        let local = self.clock.at(now);
        let term = self.machine.term(local).map_or(0, |term| term.number);
        if term != self.term {
            self.term = term;
            self.serving = SlotSet::NONE;
            self.draining = SlotSet::NONE;
            self.machine.give_back(SlotSet::ALL);
        }
        if now >= self.drained_at {
            self.machine.give_back(self.draining);
            self.draining = SlotSet::NONE;
        }
        let granted = self.machine.check_out(term, local);
        let lost = self.serving - granted;
        if !lost.is_empty() {
            self.draining = self.draining | lost;
            self.drained_at = now + rng.u64(..2000);
            if planted == Some(Planted::EarlyRelease) {
                self.machine.give_back(lost);
            }
        }
        self.serving = granted - self.draining;
    }
}

/// A replica without `--balance`, which follows the rules of leader election.
struct Outsider {
    machine: election::machine::Machine,
    is_sharded: bool,
    /// What a sharded replica knows of the gate.
    gate: Observer,
    /// The precondition of the write that it has decided on.
    decided: Option<Option<Version>>,
    wakes_at: Time,
}

/// A request that has yet to reach the server.
struct Flight {
    sender: String,
    number: u64,
    request: Request,
}

struct World {
    rng: Rng,
    planted: Option<Planted>,
    origin: Instant,
    now: Time,
    server: Server,
    replicas: Vec<Replica>,
    outsiders: Vec<Outsider>,
    /// The requests by their time of arrival, and by a number that makes the keys unique.
    flights: BTreeMap<(Time, u64), Flight>,
    next_fault: Time,
    serial: u64,
}

impl World {
    fn new(seed: u64, planted: Option<Planted>) -> Self {
        let mut world = Self {
            rng: Rng::with_seed(seed),
            planted,
            origin: Instant::now(),
            now: 0,
            server: Server::default(),
            replicas: Vec::new(),
            outsiders: Vec::new(),
            flights: BTreeMap::new(),
            next_fault: 0,
            serial: 0,
        };
        // A third of the runs have sharded outsiders, and the others have ones that elect a leader.
        if seed.is_multiple_of(3) {
            let released = world.server.record("");
            world.server.leases.shards.insert(SHARD.into(), released);
        }
        world
    }

    fn new_name(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    fn start_replica(&mut self) {
        let settings = Settings {
            lease_duration: ms(LEASE),
            renew_deadline: ms(DEADLINE),
            retry_period: ms(PERIOD),
            ..Settings::default()
        };
        let clock = Clock {
            origin: self.origin + ms(self.rng.u64(..3_600_000)),
            rate: 0.95 + self.rng.f64() / 10.0,
        };
        let machine = Machine::new(self.new_name(), &settings, clock.at(self.now));
        self.replicas.push(Replica {
            machine,
            clock,
            response: None,
            is_waiting: false,
            requests: 0,
            wakes_at: self.now,
            paused_until: 0,
            cut_off_until: 0,
            blind_until: 0,
            is_leaving: false,
            is_finishing: false,
            term: 0,
            serving: SlotSet::NONE,
            draining: SlotSet::NONE,
            drained_at: 0,
        });
    }

    fn start_outsider(&mut self) {
        let machine = election::machine::Machine::new(self.new_name(), ms(DEADLINE));
        self.outsiders.push(Outsider {
            machine,
            is_sharded: !self.server.leases.shards.is_empty(),
            gate: Observer::default(),
            decided: None,
            wakes_at: self.now,
        });
    }

    fn strike(&mut self) {
        if self.now >= CALM {
            self.outsiders.clear();
            if self.replicas.iter().all(|replica| replica.is_leaving) {
                self.start_replica();
            }
            self.next_fault = Time::MAX;
            return;
        }
        self.next_fault = CALM.min(self.now + self.rng.u64(..2500));
        let until = CALM.min(self.now + self.rng.u64(..2 * LEASE));
        let index = self.rng.usize(..self.replicas.len().max(1));
        let count = self.replicas.len();
        match (self.rng.u8(..13), self.replicas.get_mut(index)) {
            (0, _) if self.outsiders.is_empty() => self.start_outsider(),
            (1 | 2, _) => self.outsiders.clear(),
            (3, Some(_)) => drop(self.replicas.remove(index)),
            (4 | 5, Some(replica)) if !replica.is_leaving => {
                replica.is_leaving = true;
                replica.machine.leave();
            }
            (6, Some(replica)) => replica.paused_until = until,
            (7, Some(replica)) => replica.cut_off_until = until,
            (8, Some(replica)) => replica.blind_until = until,
            _ if count < 4 => self.start_replica(),
            _ => {}
        }
    }

    /// Returns how long a message takes. A few take longer than any timeout.
    fn latency(&mut self) -> Time {
        match self.rng.u8(..100) {
            0 if self.now < CALM - 2 * LEASE => self.rng.u64(..2 * LEASE),
            1..5 if self.now < CALM => self.rng.u64(..DEADLINE / 2),
            _ => self.rng.u64(1..30),
        }
    }

    fn deliver(&mut self, flight: Flight) {
        let mut response = self.server.handle(&flight.sender, flight.request);
        if let Some(Answer::Listed(listing)) = &mut response {
            if self.planted == Some(Planted::EarlyTakeover) {
                for seat in listing.seats.values_mut() {
                    seat.lease.duration /= 2;
                }
            } else if self.planted == Some(Planted::IgnoredShards) {
                listing.shards.clear();
            }
        }
        let arrives_at = self.now + self.latency();
        let is_lost = self.now < CALM && self.rng.u8(..50) == 0;
        let is_sender = |replica: &&mut Replica| replica.machine.identity == flight.sender;
        if let Some(replica) = self.replicas.iter_mut().find(is_sender)
            && replica.is_waiting
            && replica.requests == flight.number
            && arrives_at < replica.wakes_at
            && !is_lost
        {
            replica.response = Some(response);
            replica.wakes_at = arrives_at;
        }
    }

    fn wake_replica(&mut self, index: usize) {
        let latency = self.latency();
        let now = self.now;
        let replica = &mut self.replicas[index];
        let local = replica.clock.at(now);
        if replica.is_waiting {
            replica.is_waiting = false;
            match replica.response.take() {
                Some(Some(answer)) => replica.machine.answered(answer, local),
                refusal => replica.machine.failed(refusal.is_some(), local),
            }
        }
        replica.machine.abstain(now < replica.blind_until);
        replica.follow_slots(now, &mut self.rng, self.planted);
        let is_drained = (replica.serving | replica.draining).is_empty();
        if replica.is_leaving && is_drained && !replica.is_finishing {
            replica.is_finishing = true;
            replica.machine.finish(local);
        }
        match replica.machine.next(local) {
            Step::Done => drop(self.replicas.remove(index)),
            Step::Wait(until) => {
                let wait = (until - local).div_f64(replica.clock.rate);
                replica.wakes_at = now + 1 + wait.as_millis() as Time;
            }
            Step::Send(request) => {
                replica.is_waiting = true;
                replica.requests += 1;
                replica.wakes_at = now + DEADLINE / 2;
                if now >= replica.cut_off_until {
                    let flight = Flight {
                        sender: replica.machine.identity.clone(),
                        number: replica.requests,
                        request,
                    };
                    self.serial += 1;
                    self.flights.insert((now + latency, self.serial), flight);
                }
            }
        }
    }

    /// An outsider reads in one step, and writes in a later one.
    fn wake_outsider(&mut self) {
        let now = self.origin + ms(self.now);
        let outsider = &mut self.outsiders[0];
        let leases = &self.server.leases;
        let own = if outsider.is_sharded {
            leases.shards.get(SHARD)
        } else {
            leases.gate.as_ref()
        };
        let stored = own.map(|lease| lease.version.clone());
        outsider.wakes_at = self.now + self.rng.u64(1..PERIOD);

        let Some(precondition) = outsider.decided.take() else {
            let may_write = outsider.machine.may_write(own, now);
            outsider.gate.observe(leases.gate.as_ref(), now);
            let has_rival = outsider.is_sharded
                && outsider.machine.term(now).is_none()
                && outsider.gate.holder(now).is_some();
            if may_write && !has_rival {
                outsider.decided = Some(stored);
            }
            return;
        };
        if precondition != stored {
            return;
        }
        let written = self.server.record(&outsider.machine.identity);
        outsider.machine.record_write(&written, now, now);
        if outsider.is_sharded {
            self.server.leases.shards.insert(SHARD.into(), written);
        } else {
            self.server.leases.gate = Some(written);
        }
    }

    /// Lets the earliest thing happen.
    fn step(&mut self) {
        let wakes_at = |replica: &Replica| replica.wakes_at.max(replica.paused_until);
        let replica = self.replicas.iter().map(wakes_at).zip(0..).min();
        let flight = self.flights.keys().next().map(|(time, _)| *time);
        let outsider = self.outsiders.first().map(|outsider| outsider.wakes_at);
        let times = [replica.map(|(time, _)| time), flight, outsider];
        let next = times.into_iter().flatten().fold(self.next_fault, Time::min);
        self.now = self.now.max(next);

        if next == self.next_fault {
            self.strike();
        } else if flight == Some(next) {
            let (_, flight) = self.flights.pop_first().unwrap();
            self.deliver(flight);
        } else if outsider == Some(next) {
            self.wake_outsider();
        } else {
            self.wake_replica(replica.unwrap().1);
        }
    }

    fn check_exclusion(&self) -> Result<(), String> {
        let now = self.origin + ms(self.now);
        let leads = |outsider: &Outsider| outsider.machine.term(now).is_some();
        let mut taken = if self.outsiders.iter().any(leads) {
            SlotSet::ALL
        } else {
            SlotSet::NONE
        };
        for replica in &self.replicas {
            let writable = replica.writable(self.now);
            if !(taken & writable).is_empty() {
                return Err(format!("a slot has two writers at {} ms", self.now));
            }
            taken = taken | writable;
        }
        Ok(())
    }

    fn check_balance(&self) -> Result<(), String> {
        let share = |replica: &Replica| (replica.serving & replica.writable(self.now)).len();
        let shares: Vec<usize> = self.replicas.iter().map(share).collect();
        let even_share = Slot::COUNT / shares.len();
        let is_even = shares.iter().all(|share| *share >= even_share);
        if shares.iter().sum::<usize>() == Slot::COUNT && is_even {
            return Ok(());
        }
        Err(format!("the shares at the end are {shares:?}"))
    }
}

fn simulate(seed: u64, planted: Option<Planted>) -> Result<(), String> {
    let mut world = World::new(seed, planted);
    while world.now < END {
        world.step();
        world.check_exclusion()?;
    }
    world.check_balance()
}

#[test]
fn no_slot_ever_has_two_writers_and_all_are_served_evenly_in_the_end() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(500, |text| text.parse().unwrap());
    for seed in 0..seeds {
        assert_eq!(simulate(seed, None), Ok(()), "seed {seed}");
    }
}

#[test]
fn planted_mistakes_are_caught() {
    let mistakes = [
        Planted::EarlyTakeover,
        Planted::EarlyRelease,
        Planted::IgnoredShards,
    ];
    for planted in mistakes {
        let mut failures = (0..500).filter_map(|seed| simulate(seed, Some(planted)).err());
        let is_caught = failures.any(|failure| failure.contains("two writers"));
        assert!(is_caught, "{planted:?}");
    }
}
