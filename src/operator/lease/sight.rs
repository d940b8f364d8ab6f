//! Tells whether this replica could do the work that a Lease gives it.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    error::{Error, ErrorKind},
    operator::watchdog::Watchdog,
    source::Sources,
};

/// What the task that keeps the Leases sees of the rest of the operator.
pub(in crate::operator) struct Sight {
    /// The sources of each controller.
    controllers: Vec<Arc<Sources>>,
    pub(in crate::operator) watchdog: Arc<Watchdog>,
    /// The first of the latest calls to [`Sight::blindness`] that all found the replica blind.
    blind_since: Option<Instant>,
}

impl Sight {
    pub(in crate::operator) fn new(
        controllers: Vec<Arc<Sources>>,
        watchdog: Arc<Watchdog>,
    ) -> Self {
        Self {
            controllers,
            watchdog,
            blind_since: None,
        }
    }

    /// Returns why this replica should leave the work to others, if it should.
    ///
    /// A replica that cannot see starts no term. One that `has_term` keeps it for the time `grace`, so
    /// that a short outage causes no failover.
    pub(in crate::operator) fn reason_to_abstain(
        &mut self,
        has_term: bool,
        grace: Duration,
    ) -> Option<String> {
        let (reason, lasted) = self.blindness()?;
        (!has_term || lasted >= grace).then_some(reason)
    }

    /// If no controller can work, returns the reason and for how long that has been so.
    ///
    /// One controller that works is reason enough to lead. What stops the others, such as a broken
    /// conversion webhook, probably stops them in every replica.
    fn blindness(&mut self) -> Option<(String, Duration)> {
        // An operator with only webhooks and tasks has no watch to lose.
        let are_all_blind = !self.controllers.is_empty()
            && self.controllers.iter().all(|sources| sources.is_blind());
        let reason = if self.watchdog.freeze().is_some() {
            "every thread of the program's runtime is blocked"
        } else if are_all_blind {
            "the watches have lost their API server"
        } else {
            self.blind_since = None;
            return None;
        };
        let since = self.blind_since.get_or_insert_with(Instant::now);
        Some((reason.into(), since.elapsed()))
    }

    /// Adds the likely cause to the `error` of a request that got no response in a stalled runtime.
    pub(in crate::operator) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Unreachable || !self.watchdog.has_stalled() {
            return error;
        }
        error.remedy(
            "the program's threads have been blocked or starved of CPU, so the server may not be \
             at fault",
        )
    }
}
