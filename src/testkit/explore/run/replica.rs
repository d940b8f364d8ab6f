//! One life of the operator, and what its runtime says about whether it is at rest.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{
    super::{
        Subject,
        recording::{Failing, Halt},
        state::{Id, Objects},
    },
    stage::Stage,
    tap::{Tap, Wire},
};
use crate::{
    cache::{Query, Watch},
    error::{Error, ErrorKind, error_chain},
    object::{Snapshot, Version},
    operator::Operator,
    pass::{ControllerState, History},
    queue::Trigger,
    testkit::failed,
};

/// Timers that are due within this time are fired at once. A later one, such as a resync, is not part
/// of the operator's reaction to a step.
const HORIZON: Duration = Duration::from_secs(600);

/// Dropping a replica ends the operator as a crash would.
pub(super) struct Replica {
    operator: Operator,
    tap: Arc<Tap>,
    /// The task that runs the operator, until it has ended.
    task: Option<AbortOnDropHandle<Result<(), Error>>>,
}

/// Builds the operator for one run, in which it elects no leader and listens on no port.
pub(in super::super) fn build(subject: &Subject, client: kube::Client) -> Result<Operator, Error> {
    let namespace = client.default_namespace().to_owned();
    let mut operator = (subject.build)(client).map_err(failed("build the operator"))?;
    operator.sandbox = Some(namespace);
    operator.records_passes = true;
    let settings = &mut operator.settings;
    settings.leader_elect = false;
    settings.balance = false;
    settings.admin_address = None;
    settings.inspector = None;
    Ok(operator)
}

impl Replica {
    /// Starts the operator. With `stale`, its cache of the primaries shows that resourceVersion until
    /// the wire's held watches are released.
    pub(super) fn start(
        subject: &Subject,
        stage: &Stage,
        wire: &Arc<Wire>,
        stale: Option<&Version>,
    ) -> Result<Self, Error> {
        let (tap, client) = Tap::new(wire, stage.cluster.client().clone());
        let operator = build(subject, client)?.without_webhooks();
        let kinds: Vec<_> = operator
            .pipelines
            .iter()
            .map(|pipeline| pipeline.kind().clone())
            .collect();
        if let Some(version) = stale {
            for kind in &kinds {
                wire.hold(kind.plural());
                tap.stale
                    .lock()
                    .push((kind.plural().into(), version.clone()));
            }
        }
        stage.recording.lock().primary_kinds = kinds;
        *tap.operator.lock() = Some(operator.clone());
        let task = tokio::spawn(operator.run_until(std::future::pending()));
        Ok(Self {
            operator,
            tap,
            task: Some(AbortOnDropHandle::new(task)),
        })
    }

    /// Ends the operator as a crash would.
    pub(super) async fn kill(&mut self) {
        self.tap.death.cancel();
        if let Some(task) = self.task.take() {
            task.abort();
            _ = task.await;
        }
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.tap.death.is_cancelled()
    }

    /// Fails if the operator's `run` has returned.
    pub(super) async fn ensure_running(&mut self) -> Result<(), Halt> {
        let Some(task) = self.task.take_if(|task| task.is_finished()) else {
            return Ok(());
        };
        Err(Halt::Stopped(match task.await {
            Ok(Ok(())) => "it has returned".into(),
            Ok(Err(error)) => error_chain(&error),
            Err(error) => error.to_string(),
        }))
    }

    pub(super) fn watches(&self) -> Vec<Watch> {
        watches_of(&self.operator)
    }

    fn controllers(&self) -> Vec<Arc<ControllerState>> {
        controllers_of(&self.operator)
    }

    /// Returns what the operator is busy with, or `None` if no reconcile is due or running.
    pub(super) fn business(&self) -> Option<String> {
        if !self.operator.current().is_some_and(|run| run.has_started()) {
            return Some("it is still starting".into());
        }
        for watch in self.watches() {
            let status = watch.status();
            if !status.is_up_to_date() && status.failure.is_none() {
                return Some(format!("it has not listed {}", watch.scope()));
            }
            watch.finish_announcing();
        }
        for controller in self.controllers() {
            let (stats, has_triggers) = controller
                .queue
                .with(|queue, now| (queue.stats(now), queue.has_triggers()));
            if has_triggers || stats.due > 0 || stats.running > 0 {
                return Some(format!(
                    "controller {} is still reconciling",
                    controller.name
                ));
            }
        }
        None
    }

    pub(super) fn is_reconciling(&self) -> bool {
        self.controllers().iter().any(|controller| {
            let stats = controller.queue.with(|queue, now| queue.stats(now));
            stats.running > 0
        })
    }

    /// Returns `true` if every cache that is not held back shows `objects`, and nothing else for which
    /// `is_of_run` is true.
    pub(super) fn has_seen_all(
        &self,
        objects: &Objects,
        wire: &Wire,
        is_of_run: impl Fn(&Id) -> bool,
    ) -> bool {
        let mut watches = self.watches();
        watches.retain(|watch| !wire.is_held(watch.scope().kind.plural()));
        watches.iter().all(|watch| {
            let cached = watch.find(None, &Query::All).objects;
            let mut cached = cached.iter().map(Id::of);
            objects
                .iter()
                .all(|(id, object)| has_seen(watch, id, Some(object)))
                && cached.all(|id| objects.contains_key(&id) || !is_of_run(&id))
        })
    }

    /// Makes the timers that are within the horizon due now. Returns `false` if there are none.
    pub(super) fn fire_timers(&self) -> bool {
        let mut has_fired = false;
        for controller in self.controllers() {
            has_fired |= controller
                .queue
                .update(|queue, now| queue.hasten_timers(HORIZON, now));
        }
        has_fired
    }

    pub(super) fn reconcile_all(&self) {
        for controller in self.controllers() {
            let queue = &controller.queue;
            queue.update(|queue, now| queue.trigger_all(&Trigger::External, now));
        }
    }

    /// Returns the primaries whose last reconcile has failed, with the errors.
    pub(super) fn failing(&self) -> Vec<Failing> {
        let mut failing = Vec::new();
        for controller in self.controllers() {
            for (primary, state) in controller.queue.with(|queue, _| queue.failing()) {
                let history = state.get_or_default::<Mutex<History>>();
                let history = history.lock();
                let failure = history
                    .passes
                    .iter()
                    .find_map(|pass| Some((pass.error.clone()?, pass.error_kind)));
                let undecodable = (
                    "it does not fit its Rust type".into(),
                    Some(ErrorKind::Decode),
                );
                let (error, kind) = failure.unwrap_or(undecodable);
                let primary = Id::of(&primary);
                failing.push(Failing {
                    primary,
                    error,
                    kind,
                });
            }
        }
        failing.sort_by(|a, b| a.primary.cmp(&b.primary));
        failing
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.tap.death.cancel();
        self.tap.operator.lock().take();
    }
}

fn controllers_of(operator: &Operator) -> Vec<Arc<ControllerState>> {
    let Some(run) = operator.current() else {
        return Vec::new();
    };
    run.controllers
        .iter()
        .map(|running| running.state.clone())
        .collect()
}

/// Returns the operator's watches on the explorer's cluster.
pub(super) fn watches_of(operator: &Operator) -> Vec<Watch> {
    let mut watches = Vec::new();
    for controller in controllers_of(operator) {
        watches.extend(controller.sources.view().all().cloned());
    }
    watches.retain(|watch| watch.scope().kind.cluster().is_none());
    watches
}

/// Returns `true` if `watch` has nothing left to learn about `id` being `object`, or being gone.
pub(super) fn has_seen(watch: &Watch, id: &Id, object: Option<&Snapshot>) -> bool {
    if !id.is_of(&watch.scope().kind) || !watch.status().is_up_to_date() || watch.status().absent {
        return true;
    }
    match (watch.get(&id.key), object) {
        (Some(cached), Some(object)) => cached.version() >= object.version(),
        (None, Some(object)) => {
            watch.as_cached(object).is_none() || watch.position() >= *object.version()
        }
        (cached, None) => cached.is_none(),
    }
}
