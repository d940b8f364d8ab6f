//! Makes the queues, the caches and the leader tasks follow the slots that this replica is given.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{Balancer, labels};
use crate::{
    error::Error,
    object::{Slot, SlotSet},
    operator::{Operator, Run},
    pass::LeaderPermit,
    queue::{Hold, Queue, after},
};

/// The replica that serves this slot also runs the tasks that only one replica may run.
const LEADER_SLOT: Slot = Slot(0);

/// How often slots that are draining are checked for running reconciles.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Run {
    /// Runs the controllers and tasks for one term, on whichever slots this replica has, until `stop`
    /// is cancelled and they have drained. Dropping the future gives up every slot at once.
    pub(in crate::operator) async fn serve_slots(
        &self,
        operator: &Operator,
        balancer: &Balancer,
        permit: LeaderPermit,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let runs_leader_tasks = AtomicBool::new(false);
        let mut held = HeldSlots {
            run: self,
            balancer,
            runs_leader_tasks: &runs_leader_tasks,
            serving: SlotSet::NONE,
            draining: Vec::new(),
            writable: watch::Sender::default(),
        };
        let permit = permit.within(held.writable.subscribe());
        let work = async {
            let (outcome, (), ()) = tokio::join!(
                self.lead_controllers(operator, permit.clone(), stop),
                self.lead_tasks(operator, &permit, stop, |task| task.is_per_shard()),
                self.lead_with_slot(operator, balancer, &permit, stop, &runs_leader_tasks),
            );
            outcome
        };
        let term = permit.term().unwrap_or_default();
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = held.follow(term) => match never {},
            never = labels::keep_correct(&self.registry, &permit) => match never {},
        }
    }

    /// Runs the leader tasks whenever this replica serves [`LEADER_SLOT`]. `is_running` keeps that
    /// slot from being given up until they have ended.
    async fn lead_with_slot(
        &self,
        operator: &Operator,
        balancer: &Balancer,
        permit: &LeaderPermit,
        stop: &CancellationToken,
        is_running: &AtomicBool,
    ) {
        let until_leading = |wanted: bool| async move {
            let mut serving = balancer.serving.subscribe();
            _ = serving
                .wait_for(|slots| slots.contains(LEADER_SLOT) == wanted)
                .await;
        };
        while stop
            .run_until_cancelled(until_leading(true))
            .await
            .is_some()
        {
            is_running.store(true, Relaxed);
            let stop_tasks = stop.child_token();
            let stop_when_lost = async {
                stop_tasks.run_until_cancelled(until_leading(false)).await;
                stop_tasks.cancel();
            };
            let tasks = self.lead_tasks(operator, permit, &stop_tasks, |task| !task.is_per_shard());
            tokio::join!(tasks, stop_when_lost);
            is_running.store(false, Relaxed);
        }
    }

    /// Calls `change` with the queue of each controller.
    fn update_queues(&self, mut change: impl FnMut(&mut Queue, Instant)) {
        for controller in &self.controllers {
            controller.state.queue.update(&mut change);
        }
    }

    /// Makes the queues and the caches hold no slot.
    pub(in crate::operator) fn drop_all_slots(&self) {
        self.update_queues(|queue, _| {
            queue.serve(SlotSet::NONE);
            queue.abandon(SlotSet::ALL);
        });
        self.registry.set_slots(SlotSet::NONE);
    }
}

/// The slots that this replica has checked out in one term.
struct HeldSlots<'a> {
    run: &'a Run,
    balancer: &'a Balancer,
    runs_leader_tasks: &'a AtomicBool,
    /// The slots in which reconciles may start.
    serving: SlotSet,
    /// The slots that are being given up, each with the time at which its reconciles are cancelled.
    draining: Vec<(SlotSet, Instant)>,
    /// The slots in which reconciles may go on.
    writable: watch::Sender<SlotSet>,
}

impl HeldSlots<'_> {
    /// Takes up and gives up slots as the balancer decides, for ever.
    async fn follow(&mut self, term: u64) -> Infallible {
        let mut status = self.balancer.lease_status.subscribe();
        loop {
            let granted = self.balancer.check_out(term);
            let lost = self.serving - granted;
            if !lost.is_empty() {
                self.begin_drain(lost);
            }
            // A slot that is granted again while it drains is first given back, and is then checked
            // out like any other.
            let gained = granted - self.all();
            if !gained.is_empty() {
                self.take_up(gained);
            }
            self.end_drains();
            tokio::select! {
                _ = status.changed() => {}
                () = sleep(DRAIN_POLL_INTERVAL), if !self.draining.is_empty() => {}
            }
        }
    }

    fn all(&self) -> SlotSet {
        let draining = self.draining.iter();
        draining.fold(self.serving, |all, (slots, _)| all | *slots)
    }

    fn take_up(&mut self, gained: SlotSet) {
        self.serving = self.serving | gained;
        self.writable.send_modify(|slots| *slots = *slots | gained);
        // No primary of the new slots may be reconciled before every watch has been asked to catch
        // up with what the last holder wrote. From then on, those watches hold the queues.
        self.run.update_queues(|queue, _| {
            queue.hold(&Hold::All);
            queue.serve(self.serving);
        });
        self.run.registry.set_slots(self.all());
        self.run.registry.catch_up_with(Instant::now());
        self.run
            .update_queues(|queue, now| queue.release(&Hold::All, now));
        self.announce();
    }

    fn begin_drain(&mut self, lost: SlotSet) {
        self.serving = self.serving - lost;
        self.run.update_queues(|queue, _| queue.serve(self.serving));
        let limit = after(Instant::now(), self.balancer.settings.drain_limit);
        self.draining.push((lost, limit));
        self.announce();
    }

    /// Gives back the slots that have drained, and cancels the reconciles that have had their time.
    fn end_drains(&mut self) {
        if self.draining.is_empty() {
            return;
        }
        let mut busy = SlotSet::NONE;
        self.run
            .update_queues(|queue, _| busy = busy | queue.busy_slots());
        if self.runs_leader_tasks.load(Relaxed) {
            busy = busy | LEADER_SLOT.into();
        }

        let mut drained = SlotSet::NONE;
        let mut overdue = SlotSet::NONE;
        for (slots, limit) in &mut self.draining {
            drained = drained | (*slots - busy);
            *slots = *slots & busy;
            if Instant::now() >= *limit {
                overdue = overdue | *slots;
            }
        }
        self.draining.retain(|(slots, _)| !slots.is_empty());

        let writable = *self.writable.borrow();
        if !(overdue & writable).is_empty() {
            let limit = self.balancer.settings.drain_limit;
            tracing::warn!("cancelling passes that have held up a move for {limit:?}");
        }
        if !((drained | overdue) & writable).is_empty() {
            self.writable.send_replace(writable - drained - overdue);
        }
        if !overdue.is_empty() {
            self.run.update_queues(|queue, _| queue.abandon(overdue));
        }
        if !drained.is_empty() {
            self.run.update_queues(|queue, _| queue.abandon(drained));
            self.run.registry.set_slots(self.all());
            self.balancer.give_back(drained);
        }
    }

    fn announce(&self) {
        self.balancer.serving.send_replace(self.serving);
        tracing::info!(
            replica = self.balancer.identity(),
            "serving {} of {} slots",
            self.serving.len(),
            Slot::COUNT
        );
    }
}

impl Drop for HeldSlots<'_> {
    /// Either all work has drained, or the term is over and no reconcile can write any more.
    fn drop(&mut self) {
        self.writable.send_replace(SlotSet::NONE);
        self.balancer.serving.send_replace(SlotSet::NONE);
        self.run.drop_all_slots();
        self.balancer.give_back(SlotSet::ALL);
    }
}
