//! Spreads the slots over the running replicas, as `--balance` asks.
//!
//! | File | Job |
//! |---|---|
//! | [`machine`] | Decides what to write to the Leases, and which slots this replica may serve |
//! | [`roster`], [`assignment`] | Track the replicas, and say which should serve each slot |
//! | [`requests`] | Reads and writes the Leases |
//! | This file | Drives the machine |
//! | [`serve`] | Makes the queues, the caches and the tasks follow the slots |
//! | [`labels`] | Corrects the slot labels that hide objects from their primaries |

mod assignment;
mod labels;
mod machine;
mod requests;
mod roster;
mod serve;
#[cfg(test)]
mod simulation;

use std::{convert::Infallible, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Settings,
    lease::{Leases, MIN_RELEASE_TIMEOUT, Sight, is_lost_race, new_identity},
    side_thread::SideThread,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Cluster, SlotSet, is_dns_subdomain},
    pass::LeaseStatus,
};
use machine::{Machine, Step};
use requests::{Request, Sender, seat_name};

/// The verbs that a balanced replica uses on the Leases of its namespace.
pub(super) const VERBS: &[&str] = &["list", "create", "patch"];

/// This replica's part in the sharing of the slots.
pub(super) struct Balancer {
    pub(super) leases: Leases,
    /// Tells the rest of the operator about this replica's term, after each request.
    pub(super) lease_status: watch::Sender<LeaseStatus>,
    /// The slots whose primaries are being reconciled here. Slots that are draining are not included.
    pub(super) serving: watch::Sender<SlotSet>,
    settings: Settings,
    machine: Mutex<Machine>,
    /// Wakes the task that drives the machine, when something else has changed the machine.
    changed: Notify,
}

impl Balancer {
    /// Prepares the balancing for the operator called `operator`, without making a request. Fails
    /// with [`ErrorKind::Config`] if the names or the namespace of the Leases are invalid.
    pub(super) fn new(
        cluster: &Cluster,
        operator: &str,
        settings: &Settings,
    ) -> Result<Arc<Self>, Error> {
        let leases = Leases::new(cluster, operator, settings)?;
        if !is_dns_subdomain(&seat_name(leases.key.name(), 9999)) {
            let cause = "its name leaves no room for the number of a replica";
            let error = Error::cannot(ErrorKind::Config, "balance on Lease", &leases.key, cause);
            return Err(error.remedy("give a --lease-name of up to 240 characters"));
        }
        let machine = Machine::new(new_identity(operator), settings, Instant::now());
        Ok(Arc::new(Self {
            leases,
            lease_status: watch::Sender::default(),
            serving: watch::Sender::default(),
            settings: settings.clone(),
            machine: Mutex::new(machine),
            changed: Notify::new(),
        }))
    }

    /// Returns the `holderIdentity` of this replica.
    pub(super) fn identity(&self) -> String {
        self.machine.lock().identity.clone()
    }

    /// Returns the identity and the claims of each replica, as they were last read.
    #[cfg(feature = "admin")]
    pub(super) fn replicas(&self) -> Vec<(String, SlotSet)> {
        let machine = self.machine.lock();
        let seats = machine.roster.occupied().map(|(_, seat)| seat);
        seats
            .map(|seat| (seat.lease.holder.clone(), seat.offer.claims))
            .collect()
    }

    /// Takes part until `drained` is cancelled, and then releases the Leases. Once `stop` is
    /// cancelled, the replica gives up each slot as soon as that has drained.
    pub(super) fn spawn(
        self: &Arc<Self>,
        side: &SideThread,
        sight: Sight,
        stop: CancellationToken,
        drained: CancellationToken,
    ) -> AbortOnDropHandle<()> {
        let balancer = self.clone();
        let watchdog = sight.watchdog.clone();
        let run = move |leases| async move {
            let sender = Sender {
                leases,
                identity: balancer.identity(),
                lease_duration: balancer.settings.lease_duration,
            };
            tokio::select! {
                biased;
                () = drained.cancelled() => {}
                never = balancer.leave_on(&stop) => match never {},
                never = balancer.run(&sender, sight) => match never {},
            }
            balancer.release(&sender).await;
        };
        self.leases.clone().spawn(side, watchdog, run)
    }

    async fn leave_on(&self, stop: &CancellationToken) -> Infallible {
        stop.cancelled().await;
        self.machine.lock().leave();
        self.publish();
        self.changed.notify_one();
        std::future::pending().await
    }

    /// Makes the requests that the machine asks for, for ever.
    async fn run(&self, sender: &Sender, mut sight: Sight) -> Infallible {
        let mut last_logged = None;
        let mut last_failure = Instant::now();
        loop {
            let obstacle = self.find_obstacle(&mut sight);
            if let Some(obstacle) = &obstacle
                && last_logged.as_ref() != Some(obstacle)
            {
                tracing::info!(lease = %self.leases.key, "serving no slots, because {obstacle}");
            }
            last_logged = obstacle;

            let step = self.machine.lock().next(Instant::now());
            self.publish();
            let request = match step {
                Step::Send(request) => request,
                Step::Wait(until) => {
                    tokio::select! {
                        () = sleep_until(until) => {}
                        () = self.changed.notified() => {}
                    }
                    continue;
                }
                Step::Done => return std::future::pending().await,
            };
            // One kind of request may fail while the others succeed, so a failure is shown until a
            // whole period has gone by without one.
            if let Err(error) = self.exchange(sender, request).await {
                let error = sight.explain(error);
                tracing::warn!(%error, "the balancing of slots is failing");
                last_failure = Instant::now();
                let failure = Some(Arc::new(error));
                self.lease_status
                    .send_modify(|status| status.failure = failure);
            } else if last_failure.elapsed() >= self.settings.retry_period {
                self.lease_status
                    .send_modify(|status| status.failure = None);
            }
        }
    }

    /// Tells the machine whether this replica can see, and returns why it may not serve, if so.
    fn find_obstacle(&self, sight: &mut Sight) -> Option<String> {
        let has_term = self.machine.lock().term(Instant::now()).is_some();
        let blindness = sight.reason_to_abstain(has_term, self.settings.renew_deadline);
        let mut machine = self.machine.lock();
        machine.abstain(blindness.is_some());
        blindness.or_else(|| machine.roster.outsider(Instant::now()))
    }

    /// Sends `request`, and gives the machine the result. A lost race does not count as an error.
    async fn exchange(&self, sender: &Sender, request: Request) -> Result<(), Error> {
        match sender.send(request).await {
            Ok(answer) => self.machine.lock().answered(answer, Instant::now()),
            Err(error) => {
                let is_lost_race = is_lost_race(&error);
                self.machine.lock().failed(is_lost_race, Instant::now());
                if !is_lost_race {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn publish(&self) {
        let term = self.machine.lock().term(Instant::now());
        self.lease_status.send_modify(|status| status.term = term);
    }

    /// Vacates the seat, and releases the gate if this is the last replica. A failure is logged and
    /// otherwise ignored.
    async fn release(&self, sender: &Sender) {
        self.machine.lock().finish(Instant::now());
        self.publish();
        let release = async {
            loop {
                let step = self.machine.lock().next(Instant::now());
                match step {
                    Step::Send(request) => self.exchange(sender, request).await?,
                    Step::Wait(until) => sleep_until(until).await,
                    Step::Done => return Ok::<_, Error>(()),
                }
            }
        };
        let limit = self.settings.retry_period.max(MIN_RELEASE_TIMEOUT);
        if !matches!(timeout(limit, release).await, Ok(Ok(()))) {
            tracing::warn!(
                lease = %self.leases.key,
                "cannot release this replica's Lease; the others must wait for it to run out"
            );
        }
    }

    fn check_out(&self, term: u64) -> SlotSet {
        self.machine.lock().check_out(term, Instant::now())
    }

    fn give_back(&self, slots: SlotSet) {
        self.machine.lock().give_back(slots);
        self.changed.notify_one();
    }
}
