//! Whether this replica may write, as leader election has last reported it.

use std::sync::Arc;

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::error::Error;

/// A stretch of unbroken leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Term {
    pub(crate) number: u64,
    pub(crate) until: Instant,
}

/// How the election stands.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaseStatus {
    pub(crate) term: Option<Term>,
    pub(crate) failure: Option<Arc<Error>>,
}

/// Leave to write, for one term. With no election it never ends.
#[derive(Clone, Default)]
pub(crate) struct LeaderPermit(Option<(u64, watch::Receiver<LeaseStatus>)>);

impl LeaderPermit {
    /// Waits for a term to begin.
    pub(crate) async fn acquire(mut status: watch::Receiver<LeaseStatus>) -> Self {
        let current = |status: &LeaseStatus| status.term.filter(|term| Instant::now() < term.until);
        let term = status
            .wait_for(|status| current(status).is_some())
            .await
            .ok()
            .and_then(|status| status.term);
        Self(Some((term.map_or(0, |term| term.number), status)))
    }

    /// Reads the clock, and so also holds for a process that has just woken from being stopped.
    pub(crate) fn is_valid(&self) -> bool {
        self.0.is_none() || self.deadline().is_some()
    }

    pub(crate) async fn lost(&self) {
        let Some((_, mut status)) = self.0.clone() else {
            return std::future::pending().await;
        };
        while let Some(deadline) = self.deadline() {
            tokio::select! {
                () = sleep_until(deadline) => {}
                Ok(()) = status.changed() => {}
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let (number, status) = self.0.as_ref()?;
        status
            .borrow()
            .term
            .filter(|term| term.number == *number && Instant::now() < term.until)
            .map(|term| term.until)
    }
}
