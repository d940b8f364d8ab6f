//! Runs an operator's controllers and tasks while this replica is allowed to reconcile.

use std::{pin::pin, time::Duration};

use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Operator, Run, tasks::Supervisor};
use crate::{
    cache::Watch,
    error::Error,
    pass::{LeaderPermit, LeaseStatus},
};

/// How long a standby keeps a primary in its queue after the primary has gone.
///
/// The leader may die before it reconciles the deletion, and then the standby has to. A standby
/// does not work off its queue, so without this limit such entries would pile up for ever.
const DEPARTED_RETENTION: Duration = Duration::from_secs(300);

impl Run {
    /// Runs every controller and task until `stop` is cancelled and they have drained.
    ///
    /// If a controller fails, the rest are stopped and drained, and the first error is returned.
    pub(super) async fn lead(
        &self,
        operator: &Operator,
        permit: LeaderPermit,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let (outcome, ()) = tokio::join!(
            self.lead_controllers(operator, permit.clone(), stop),
            self.lead_tasks(operator, &permit, stop, |_| true),
        );
        outcome
    }

    /// Runs the tasks that `is_included` picks.
    pub(super) async fn lead_tasks(
        &self,
        operator: &Operator,
        permit: &LeaderPermit,
        stop: &CancellationToken,
        is_included: impl Fn(&Supervisor) -> bool,
    ) {
        let tasks: Vec<&Supervisor> = self.tasks.iter().filter(|task| is_included(task)).collect();
        if tasks.is_empty() {
            return;
        }
        stop.run_until_cancelled(self.until_caught_up()).await;
        join_all(tasks.iter().map(|task| task.lead(operator, permit, stop))).await;
    }

    /// Waits until each cache is up to date or its watch has failed. One failing watch must not keep
    /// the tasks from running, and a read of its cache fails instead of giving a stale answer.
    async fn until_caught_up(&self) {
        for controller in &self.controllers {
            let view = controller.state.sources.view();
            let watches: Vec<Watch> = view.all().cloned().collect();
            for watch in watches {
                _ = watch.until_up_to_date().await;
            }
        }
    }

    pub(super) async fn lead_controllers(
        &self,
        operator: &Operator,
        permit: LeaderPermit,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        if self.controllers.is_empty() {
            stop.cancelled().await;
        }
        let mut running = FuturesUnordered::new();
        for (pipeline, controller) in operator.pipelines.iter().zip(&self.controllers) {
            let future = pipeline.lead(
                controller.clone(),
                permit.clone(),
                stop.clone(),
                operator.settings.drain_limit,
            );
            running.push(future.boxed());
        }
        let mut outcome = Ok(());
        while let Some(result) = running.next().await {
            stop.cancel();
            if outcome.is_ok() {
                outcome = result;
            }
        }
        outcome
    }

    /// Runs the controllers whenever this replica holds the Lease, and stands by in between, until
    /// `stop` is cancelled or a controller fails.
    pub(super) async fn lead_each_term(
        &self,
        operator: &Operator,
        lease_status: watch::Receiver<LeaseStatus>,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        while let Some(permit) = self.stand_by(lease_status.clone(), stop).await {
            tokio::select! {
                biased;
                () = permit.lost() => {
                    tracing::warn!(
                        "the Lease was not renewed in time; running passes are cancelled"
                    );
                }
                result = self.lead_term(operator, permit.clone(), stop) => return result,
            }
        }
        Ok(())
    }

    async fn lead_term(
        &self,
        operator: &Operator,
        permit: LeaderPermit,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        if let Some(balancer) = &self.balancer {
            return self.serve_slots(operator, balancer, permit, stop).await;
        }
        // The previous leader's last writes may not have reached our caches yet, so a cache that was
        // filled before that leader stopped has to list again.
        self.registry.catch_up_with(permit.vacant_since());
        self.lead(operator, permit, stop).await
    }

    /// Waits until this replica wins the Lease. Returns `None` if `stop` is cancelled first.
    async fn stand_by(
        &self,
        lease_status: watch::Receiver<LeaseStatus>,
        stop: &CancellationToken,
    ) -> Option<LeaderPermit> {
        let mut acquire = pin!(LeaderPermit::acquire(lease_status));
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => return None,
                permit = &mut acquire => return Some(permit),
                () = sleep(DEPARTED_RETENTION) => self.forget_departed(),
            }
        }
    }

    /// Drops the queue entries of primaries that went longer than [`DEPARTED_RETENTION`] ago.
    fn forget_departed(&self) {
        for controller in &self.controllers {
            let queue = &controller.state.queue;
            queue.with(|queue, now| queue.forget_departed(DEPARTED_RETENTION, now));
        }
    }

    /// Runs the controllers of a dry run, and stops them once each primary that existed at the
    /// start has been reconciled, and the tasks have had their time.
    pub(super) async fn lead_dry_run(
        &self,
        operator: &Operator,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let mut endings = Vec::new();
        for controller in &self.controllers {
            let state = &controller.state;
            if let Some(dry_run) = &state.dry_run {
                dry_run.begin(&state.queue);
                endings.push(dry_run.until_over(&state.queue));
            }
        }
        // This future never completes, so that `lead` goes on to drain after it is told to stop.
        let stop_when_over = async {
            let tasks = self.tasks.iter().map(Supervisor::until_dry_run_is_over);
            tokio::join!(join_all(endings), join_all(tasks));
            stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            result = self.lead(operator, LeaderPermit::default(), stop) => result,
            never = stop_when_over => never,
        }
    }
}
