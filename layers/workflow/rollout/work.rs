//! The I/O of a rollout: it reads the members, and evicts the one that the plan names.
//!
//! Pods are not cached. They are read from the API server while a rollout is under way, because a
//! cache that had missed the last eviction would let a second member be taken down. The changes of
//! the StatefulSet's status, and a timer, trigger the reconciles meanwhile.

use std::{collections::HashMap, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::{
    api::{apps::v1::StatefulSet, core::v1::Pod},
    jiff::Timestamp,
};
use kube::{ResourceExt, core::Selector};
use lapstrake::{Context, Declaration, EventType, Object, Result, Right, write::Eviction};
use parking_lot::Mutex;

use super::super::super::status::stalled;
use super::{
    super::{
        Readiness,
        node::Values,
        spec::NodeSpec,
        work::{Job, Work, WorkOutput},
    },
    Rollout, members,
    plan::{self, Step},
};

type DescribeFn<K> = dyn Fn(&K, &Values) -> Result<Rollout> + Send + Sync;

pub(super) struct RolloutWork<K> {
    pub(super) describe: Box<DescribeFn<K>>,
}

/// For each node, the uid and generation of the StatefulSet whose rollout it has seen through.
#[derive(Default)]
struct Finished(Mutex<HashMap<usize, SetVersion>>);

type SetVersion = (Option<String>, Option<i64>);

/// What the API server's present state calls for.
enum Next {
    Done,
    Wait(String),
    Evict { pod: Arc<Pod>, is_down: bool },
}

impl<K: Object> Work<K> for RolloutWork<K> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        self.advance(job).boxed()
    }

    fn declare(&self, _: &NodeSpec<K>, declaration: Declaration) -> Declaration {
        declaration
            .uses(Right::of::<StatefulSet>(&["get"]))
            .uses(Right::of::<Pod>(&["get", "list"]))
            .uses(Right::of::<Pod>(&["create"]).subresource("eviction"))
    }
}

impl<K: Object> RolloutWork<K> {
    async fn advance(&self, job: Job<'_, K>) -> Result<WorkOutput> {
        let rollout = (self.describe)(job.primary(), &job.run.values)?;
        check_strategy(&rollout.set)?;
        if members::current_revision(&rollout.set).is_none() {
            return Ok(WorkOutput::waiting(not_observed(&rollout.set)));
        }

        // The user's health checks gate the last member too, so the status alone cannot end a
        // rollout that has any.
        let finished = job.cx().object_state::<Finished>();
        let version = (rollout.set.uid(), rollout.set.metadata.generation);
        let was_finished = finished.0.lock().remove(&job.index()).as_ref() == Some(&version);
        let is_checked = was_finished || rollout.health_checks.is_empty();
        let next = if is_checked && is_complete(&rollout.set) {
            Next::Done
        } else {
            look(job.cx(), &rollout).await?
        };
        match next {
            Next::Done => {
                finished.0.lock().insert(job.index(), version);
                Ok(WorkOutput::done(Arc::new(())))
            }
            Next::Wait(reason) => Ok(WorkOutput::waiting(reason)),
            Next::Evict { pod, is_down } => {
                // A member that is down is an outage already, and its repair waits for no window.
                if is_down {
                    return evict(job, &pod).await;
                }
                if job.holds_back(format_args!("the update of pod {}", pod.name_any()))? {
                    return Ok(WorkOutput::default());
                }
                match prepare(job.cx(), &rollout, &pod).await? {
                    Some(reason) => Ok(WorkOutput::waiting(reason)),
                    None => evict(job, &pod).await,
                }
            }
        }
    }
}

fn check_strategy(set: &StatefulSet) -> Result<()> {
    let spec = members::spec_of(set);
    let strategy = spec.and_then(|spec| spec.update_strategy.as_ref()?.type_.as_deref());
    if strategy == Some("OnDelete") {
        return Ok(());
    }
    let message = format!(
        "Kubernetes updates the pods of StatefulSet {} by itself, in an order of its own; set \
         `spec.updateStrategy.type` to `OnDelete`",
        set.name_any()
    );
    Err(stalled(message))
}

fn not_observed(set: &StatefulSet) -> String {
    let name = set.name_any();
    format!("Kubernetes has not seen the current spec of StatefulSet {name}")
}

/// Returns `true` if the status of `set` counts every pod as updated and available.
fn is_complete(set: &StatefulSet) -> bool {
    let Some(status) = &set.status else {
        return false;
    };
    let counts = [
        status.replicas,
        status.updated_replicas.unwrap_or(0),
        status.available_replicas.unwrap_or(0),
    ];
    counts.iter().all(|count| *count == members::replicas(set))
}

/// Reads the StatefulSet and its pods from the API server, and plans the next step.
async fn look(cx: &Context, rollout: &Rollout) -> Result<Next> {
    let name = rollout.set.name_any();
    let namespace = rollout.set.namespace().unwrap_or_default();
    let get = cx.get::<StatefulSet>(&name).in_namespace(&namespace);
    let live = get.from_server().await?;
    let Some(set) = live.filter(|live| live.uid() == rollout.set.uid()) else {
        let reason = format!("StatefulSet {name} is no longer in the primary's cluster");
        return Ok(Next::Wait(reason));
    };
    if set.metadata.deletion_timestamp.is_some() {
        return Ok(Next::Wait(format!("StatefulSet {name} is terminating")));
    }
    if members::current_revision(&set).is_none() {
        return Ok(Next::Wait(not_observed(&set)));
    }

    let selector = members::spec_of(&set).map(|spec| spec.selector.clone());
    let selector = Selector::try_from(selector.unwrap_or_default())?;
    let list = cx.list::<Pod>().labels(&selector.to_string());
    let pods = list.in_namespace(namespace).from_server().await?;
    let (members, mut pods) = members::of(rollout, &set, pods, Timestamp::now());
    match plan::next_step(&members) {
        Step::Done => Ok(Next::Done),
        Step::Wait(reason) => Ok(Next::Wait(reason)),
        Step::Fail(reason) => Err(stalled(reason)),
        Step::Evict(index) => {
            let member = &members[index];
            let pod = pods.remove(&member.name).ok_or("a member has no pod")?;
            let is_down = member.is_down();
            Ok(Next::Evict { pod, is_down })
        }
    }
}

/// Runs the user's `before_eviction`, and returns the reason to wait if `pod` may not go yet.
async fn prepare(cx: &Context, rollout: &Rollout, pod: &Arc<Pod>) -> Result<Option<String>> {
    let name = pod.name_any();
    let Some(hook) = &rollout.before_eviction else {
        return Ok(None);
    };
    if cx.would(format_args!("prepare pod {name} for its eviction")) {
        return Ok(None);
    }
    match hook(pod.clone(), cx.clone()).await? {
        Readiness::Ready => {}
        Readiness::Waiting(reason) => {
            return Ok(Some(format!("{name} cannot be evicted yet ({reason})")));
        }
        Readiness::Failed(reason) => {
            return Err(stalled(format!("{name} cannot be evicted ({reason})")));
        }
    }
    // The hook may have taken long, and another member may have failed meanwhile.
    Ok(match look(cx, rollout).await? {
        Next::Evict { pod: next, .. } if next.uid() == pod.uid() => None,
        Next::Wait(reason) => Some(reason),
        _ => Some(format!("it is no longer the turn of {name}")),
    })
}

/// Evicts `pod`, by its uid, unless a PodDisruptionBudget objects.
async fn evict<K>(job: Job<'_, K>, pod: &Arc<Pod>) -> Result<WorkOutput> {
    let cx = job.cx();
    let name = pod.name_any();
    if let Eviction::Refused(reason) = cx.evict(pod).await? {
        let reason = format!("{name} is next, but may not be evicted: {reason}");
        return Ok(WorkOutput::waiting(reason));
    }
    if !cx.is_dry_run() {
        let note = format!(
            "evicted pod {name}, so that node {:?} can update it",
            job.node.name
        );
        tracing::info!(object = %cx.primary(), "{note}");
        cx.unlimited_event(EventType::Normal, "Evicted", note);
    }
    Ok(WorkOutput::waiting(format!("{name} is being updated")))
}
