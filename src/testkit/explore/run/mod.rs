//! Plays a scenario once, in a namespace of its own and under one plan.

mod claims;
mod janitor;
mod replica;
mod rest;
mod stage;
mod tap;
mod user;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;

use super::{
    Subject,
    fault::{Plan, Stale, Strike},
    judge::Names,
    recording::{Actor, Halt, Recording},
    scenario::Scenario,
};
use crate::{
    error::{Error, ErrorKind, error_chain},
    object::{Cluster, Snapshot, Version},
    testkit::{Traffic, failed},
};
use janitor::Janitor;
use replica::Replica;
pub(super) use replica::build;
use rest::Garbage;
use stage::Stage;
use tap::Wire;
use user::User;

struct Run<'a> {
    subject: &'a Subject,
    stage: Stage,
    wire: Arc<Wire>,
    /// The operator's present life. A dead one stays here while the operator is down.
    replica: Replica,
    user: User,
    janitor: Janitor,
    /// The resourceVersion of the latest list, and how many entries had been recorded before it.
    version: Version,
    listed_after: Option<usize>,
}

/// Plays `scenario` under `plan`, and then removes what it has made. `names` says which names vary.
pub(super) async fn play(
    cluster: &Cluster,
    subject: &Subject,
    scenario: &Scenario,
    plan: &Plan,
    names: Arc<Names>,
) -> Result<Recording, Error> {
    let stage = Stage::new(cluster).await?;
    let armed = match plan {
        Plan::AtWrite(strike, write) => Some((*strike, write.clone())),
        _ => None,
    };
    let wire = Arc::new(Wire {
        recording: stage.recording.clone(),
        traffic: Traffic::default(),
        names,
        armed: Mutex::new(armed),
        held: Mutex::default(),
        in_flight: 0.into(),
    });
    let mut run = Run {
        replica: Replica::start(subject, &stage, &wire, None)?,
        subject,
        stage,
        wire,
        user: User::default(),
        janitor: Janitor::default(),
        version: Version::default(),
        listed_after: None,
    };
    let halt = run.play_steps(scenario, plan).await.err();
    run.stop().await;
    let mut recording = run.stage.recording.lock().clone();
    recording.halt = halt;
    run.clean_up().await?;
    Ok(recording)
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Unplayable(error_chain(&error))
    }
}

impl Run<'_> {
    async fn play_steps(&mut self, scenario: &Scenario, plan: &Plan) -> Result<(), Halt> {
        let start = self.come_to_rest(Garbage::Collected).await?;
        self.stage.recording.lock().outside_at_start = start.outside;

        for (index, step) in scenario.steps.iter().enumerate() {
            self.stage.recording.lock().step = index;
            let version_before = self.version.clone();
            if matches!(plan, Plan::Merge(first, _) if *first == index) {
                self.strike("the operator goes down");
                self.stop().await;
            }
            self.user.play(&self.stage, &step.action).await?;
            match plan {
                Plan::Merge(first, last) if (*first..*last).contains(&index) => continue,
                Plan::Merge(_, last) if *last == index => self.restart(None).await?,
                Plan::AtWrite(Strike::HoldWatch, write) if write.step == index => {
                    self.endure_until_held().await?;
                }
                _ => {}
            }
            self.rest().await?;
            if self.disrupt(plan, index, &version_before).await? {
                self.rest().await?;
            }
        }
        Ok(())
    }

    /// The write from which a watch is held may come only after the garbage collector has acted.
    async fn endure_until_held(&mut self) -> Result<(), Halt> {
        let result = self.come_to_rest(Garbage::Collected).await;
        if self.wire.held.lock().is_empty() {
            return result.map(drop);
        }
        self.endure_held_watches().await
    }

    async fn rest(&mut self) -> Result<(), Halt> {
        let rest = self.come_to_rest(Garbage::Collected).await?;
        self.stage.recording.lock().rests.push(rest);
        Ok(())
    }

    /// Injects the plan's fault if that comes after `step`, and returns `true` if it does.
    async fn disrupt(
        &mut self,
        plan: &Plan,
        step: usize,
        version_before: &Version,
    ) -> Result<bool, Halt> {
        let objects = self.stage.recording.lock().latest.clone();
        match plan {
            Plan::DeleteChild(after, label) if *after == step => {
                let has_label = |id| {
                    self.wire.names.alias(id, &self.stage.namespace) == *label
                        && self.stage.is_ours(id)
                };
                let Some((_, child)) = objects.iter().find(|(id, _)| has_label(id)) else {
                    return Err(Halt::Unplayable(format!("{label} does not exist")));
                };
                self.strike(format!("somebody deletes {label}"));
                self.stage
                    .delete(Actor::Fault, child.target().kind(), child.key())
                    .await?;
            }
            Plan::Recreate(after, stale) if *after == step => self.recreate(*stale).await?,
            Plan::Rewind(after) if *after == step => {
                self.strike("the operator restarts, and sees the primaries as before this step");
                self.restart(Some(version_before)).await?;
                self.endure_held_watches().await?;
            }
            Plan::Restore(after, owners) if *after == step => {
                self.strike("the cluster is lost, and every object is restored from a backup");
                self.stop().await;
                user::restore(&self.stage, &objects, *owners).await?;
                self.restart(None).await?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    async fn recreate(&mut self, stale: Option<Stale>) -> Result<(), Halt> {
        self.strike("the primaries are deleted, and made again before any garbage is collected");
        let while_live = self.version.clone();
        let deletion = self
            .user
            .delete_primaries(&self.stage, Actor::Fault)
            .await?;
        let while_terminating = deletion.and_then(|write| Some(write.object?.version().clone()));

        // The operator's cleanup may be waiting for Kubernetes to finish a deletion.
        let rest = self.come_to_rest(Garbage::Left).await?;
        let is_held_up = |object: &Snapshot| object.is_terminating();
        if rest.objects.values().any(is_held_up) {
            self.come_to_rest(Garbage::Collected).await?;
        }
        self.user.create_primaries(&self.stage).await?;
        self.come_to_rest(Garbage::Left).await?;

        let version = match stale {
            None => return Ok(()),
            Some(Stale::Live) => while_live,
            Some(Stale::Terminating) => while_terminating.unwrap_or(while_live),
        };
        // The state is judged here too, so that a fault of the re-creation is not put down to the cache.
        self.rest().await?;
        self.strike("the operator restarts, and its cache shows the old primaries");
        self.restart(Some(&version)).await?;
        self.endure_held_watches().await
    }

    fn strike(&self, text: impl Into<String>) {
        self.stage.recording.lock().strike(text);
    }

    /// Ends the operator as a crash would, and waits for the writes that it had sent.
    async fn stop(&mut self) {
        self.replica.kill().await;
        while self.wire.in_flight.load(SeqCst) > 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }

    async fn restart(&mut self, stale: Option<&Version>) -> Result<(), Halt> {
        self.stop().await;
        self.stage
            .recording
            .lock()
            .note(Actor::Operator, "starts again");
        self.replica = Replica::start(self.subject, &self.stage, &self.wire, stale)?;
        Ok(())
    }

    async fn outside(&self) -> Result<Value, Error> {
        let Some(read) = &self.subject.outside else {
            return Ok(Value::Null);
        };
        let reading = read(self.stage.namespace.clone());
        reading
            .await
            .map_err(failed("read the state outside the cluster"))
    }

    /// Removes what the run has made, which would slow down or disturb the runs after it.
    async fn clean_up(&self) -> Result<(), Error> {
        let (objects, _) = self.stage.list().await?;
        let mut has_namespace = false;
        for (id, object) in objects.iter().filter(|(id, _)| self.stage.is_ours(id)) {
            has_namespace |= id.is_core("namespaces");
            match self.stage.remove(Actor::Cluster, object).await {
                Err(error) if error.kind() != ErrorKind::Gone => return Err(error),
                _ => {}
            }
        }
        if has_namespace {
            janitor::collect_garbage(&self.stage, &self.stage.list().await?.0).await?;
        }
        Ok(())
    }
}
