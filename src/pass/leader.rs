//! Whether this replica may write, as leader election has last reported it.

use std::sync::Arc;

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{
    error::Error,
    object::{Key, SlotSet},
};

/// One unbroken period in which this replica holds the leader-election Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Term {
    /// Tells this term from the replica's other terms. Renewing the Lease in time keeps the number.
    pub(crate) number: u64,
    /// When the term ends, unless the Lease is renewed before then.
    pub(crate) until: Instant,
    /// A time after which no earlier leader can have begun a write.
    pub(crate) vacant_since: Instant,
}

impl Term {
    fn is_unexpired(&self) -> bool {
        Instant::now() < self.until
    }
}

/// The latest state of leader election, as this replica sees it.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaseStatus {
    /// This replica's term, if it held the Lease when the status was sent. The term may have
    /// expired since then.
    pub(crate) term: Option<Term>,
    /// The error from the last attempt to read or write the Lease, if that attempt failed. Losing a
    /// race with another replica does not count as a failure.
    pub(crate) failure: Option<Arc<Error>>,
}

/// Permission to write while this replica holds the Lease.
///
/// It expires if the Lease is not renewed in time, and winning the Lease again does not revive it.
/// The default value is for an operator without leader election, and is always valid.
#[derive(Clone, Default)]
pub(crate) struct LeaderPermit {
    /// This is `None` if the operator runs without leader election.
    held: Option<HeldTerm>,
    /// The slots whose primaries may be written, or `None` unless the replicas balance them.
    slots: Option<watch::Receiver<SlotSet>>,
}

/// The term of leadership that a [`LeaderPermit`] was issued for.
#[derive(Clone)]
struct HeldTerm {
    number: u64,
    status: watch::Receiver<LeaseStatus>,
}

impl LeaderPermit {
    /// Waits until this replica holds the Lease, and returns a permit for that term.
    ///
    /// If leader election stops first, the returned permit is not valid.
    pub(crate) async fn acquire(mut status: watch::Receiver<LeaseStatus>) -> Self {
        let is_leading = |status: &LeaseStatus| status.term.is_some_and(|term| term.is_unexpired());
        let term = match status.wait_for(is_leading).await {
            Ok(leading) => leading.term,
            Err(_) => None,
        };
        let number = term.map_or(0, |term| term.number);
        Self {
            held: Some(HeldTerm { number, status }),
            slots: None,
        }
    }

    /// Limits the permit to the primaries that are in `slots` at the time of each check.
    pub(crate) fn within(self, slots: watch::Receiver<SlotSet>) -> Self {
        Self {
            slots: Some(slots),
            ..self
        }
    }

    /// Returns the number of the term that the permit was issued for.
    pub(crate) fn term(&self) -> Option<u64> {
        self.held.as_ref().map(|held| held.number)
    }

    /// Returns `true` unless the permit is limited to slots that lack the primary at `key`.
    pub(crate) fn covers(&self, key: &Key) -> bool {
        let slots = self.slots.as_ref();
        slots.is_none_or(|slots| slots.borrow().covers(key))
    }

    /// Waits until the permit no longer [covers](Self::covers) the primary at `key`.
    pub(crate) async fn until_slot_is_lost(&self, key: &Key) {
        let Some(mut slots) = self.slots.clone() else {
            return std::future::pending().await;
        };
        // Boxing keeps the future of every reconcile small.
        _ = Box::pin(slots.wait_for(|slots| !slots.covers(key))).await;
    }

    /// Returns `true` if this replica may write now.
    ///
    /// This compares the end of the term with the clock. The answer is therefore right even in a
    /// process that has just resumed after being suspended, before leader election has run again.
    pub(crate) fn is_valid(&self) -> bool {
        match &self.held {
            Some(held) => held.deadline().is_some(),
            None => true,
        }
    }

    /// Returns a time after which no earlier leader can have begun a write.
    pub(crate) fn vacant_since(&self) -> Instant {
        let term = self
            .held
            .as_ref()
            .and_then(|held| held.status.borrow().term);
        term.map_or_else(Instant::now, |term| term.vacant_since)
    }

    /// Waits until the permit is no longer valid. Without leader election, this never returns.
    pub(crate) async fn lost(&self) {
        let Some(held) = &self.held else {
            return std::future::pending().await;
        };
        let mut status = held.status.clone();
        while let Some(deadline) = held.deadline() {
            tokio::select! {
                () = sleep_until(deadline) => {}
                Ok(()) = status.changed() => {}
            }
        }
    }
}

impl HeldTerm {
    /// Returns when this term will end unless the Lease is renewed, or `None` if it has ended.
    fn deadline(&self) -> Option<Instant> {
        let current = self.status.borrow().term?;
        (current.number == self.number && current.is_unexpired()).then_some(current.until)
    }
}
