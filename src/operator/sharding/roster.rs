//! What one replica knows about the Leases of its operator. No I/O happens here.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    object::{SlotSet, Version},
    operator::lease::{Observer, Record},
};

/// The `holderIdentity` of the gate while the balanced replicas hold it together.
pub(super) const GROUP: &str = "balanced-replicas";

/// What a replica tells the others in its seat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Offer {
    /// Whether the replica takes a share of the slots.
    pub(super) is_available: bool,
    /// The slots that the replica may be serving, or is about to.
    pub(super) claims: SlotSet,
}

/// The Lease of one replica. A seat with no holder is vacant, and the next replica takes it.
#[derive(Clone, Debug)]
pub(super) struct Seat {
    pub(super) lease: Record,
    pub(super) offer: Offer,
}

/// The operator's Leases at one moment.
#[derive(Clone, Debug, Default)]
pub(super) struct Listing {
    pub(super) seats: BTreeMap<u32, Seat>,
    /// The numbers of the seats whose names are taken by Leases that are not ours.
    pub(super) foreign: BTreeSet<u32>,
    /// The Lease that leader election would use.
    pub(super) gate: Option<Record>,
    /// The Leases of replicas that run, or once ran, with `--shard`, by name.
    pub(super) shards: BTreeMap<String, Record>,
}

/// The latest listing, and how long each Lease in it has been unchanged.
#[derive(Default)]
pub(super) struct Roster {
    pub(super) listing: Listing,
    /// The seats that have a holder. A deleted seat stays until it would have expired, because its
    /// holder may not have noticed yet.
    occupied: BTreeMap<u32, (Seat, Observer)>,
    pub(super) gate: Observer,
    shards: BTreeMap<String, Observer>,
}

impl Roster {
    /// Takes in a listing that arrived at `now`.
    pub(super) fn update(&mut self, listing: Listing, now: Instant) {
        for (number, seat) in &listing.seats {
            self.observe_seat(*number, seat, now);
        }
        self.occupied.retain(|number, (_, observer)| {
            listing.seats.contains_key(number) || observer.holder(now).is_some()
        });
        self.gate.observe(listing.gate.as_ref(), now);
        for (name, lease) in &listing.shards {
            let observer = self.shards.entry(name.clone()).or_default();
            observer.observe(Some(lease), now);
        }
        self.listing = listing;
    }

    /// Takes in a seat as the response to our own write has shown it.
    pub(super) fn seat_written(&mut self, number: u32, seat: Seat, now: Instant) {
        self.observe_seat(number, &seat, now);
        self.listing.seats.insert(number, seat);
    }

    /// Takes in the gate as the response to our own write has shown it.
    pub(super) fn gate_written(&mut self, gate: Record, now: Instant) {
        self.gate.observe(Some(&gate), now);
        self.listing.gate = Some(gate);
    }

    fn observe_seat(&mut self, number: u32, seat: &Seat, now: Instant) {
        let earlier = self.occupied.remove(&number);
        if seat.lease.holder.is_empty() {
            return;
        }
        let mut observer = earlier.map(|(_, observer)| observer).unwrap_or_default();
        observer.observe(Some(&seat.lease), now);
        self.occupied.insert(number, (seat.clone(), observer));
    }

    /// Returns the seats that have a holder. One that has expired counts until it is vacated.
    pub(super) fn occupied(&self) -> impl Iterator<Item = (u32, &Seat)> {
        let seats = self.occupied.iter();
        seats.map(|(number, (seat, _))| (*number, seat))
    }

    /// Returns the seat that `identity` should take: its own if that was deleted, or else the lowest
    /// one that is free.
    pub(super) fn seat_for(&self, identity: &str) -> u32 {
        let is_usable = |number: &u32| !self.listing.foreign.contains(number);
        let own = self
            .occupied()
            .find(|(_, seat)| seat.lease.holder == identity);
        let own = own.map(|(number, _)| number).filter(is_usable);
        let free = || (0..).find(|number| is_usable(number) && !self.occupied.contains_key(number));
        own.or_else(free).unwrap_or_default()
    }

    /// Returns the listed seat, other than `own`, that expires first, with its resourceVersion and
    /// its expiry. The expiry may have passed.
    pub(super) fn next_to_expire(&self, own: Option<u32>) -> Option<(u32, &Version, Instant)> {
        let mut seats = Vec::new();
        for (number, (seat, observer)) in &self.occupied {
            if Some(*number) != own
                && self.listing.seats.contains_key(number)
                && let Some(expiry) = observer.expiry()
            {
                seats.push((*number, &seat.lease.version, expiry));
            }
        }
        seats.into_iter().min_by_key(|(.., expiry)| *expiry)
    }

    /// Returns the longest lease duration of any replica. The gate must outlast each of their terms.
    pub(super) fn longest_duration(&self) -> Duration {
        let durations = self.occupied().map(|(_, seat)| seat.lease.duration);
        durations.max().unwrap_or_default()
    }

    pub(super) fn group_holds_gate(&self) -> bool {
        let gate = self.listing.gate.as_ref();
        gate.is_some_and(|gate| gate.holder == GROUP)
    }

    /// Describes a replica without `--balance` that may be reconciling at `now`, if there is one.
    pub(super) fn outsider(&self, now: Instant) -> Option<String> {
        if let Some(holder) = self.gate.holder(now)
            && holder.identity != GROUP
        {
            return Some(format!("{} leads", holder.identity));
        }
        let mut shards = self.shards.iter();
        let (name, _) = shards.find(|(_, shard)| shard.holder(now).is_some())?;
        Some(format!("Lease {name} is held for a shard"))
    }
}
