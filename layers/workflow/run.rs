//! The async shell around the schedule: it asks the conditions, runs the tasks and keeps the timers.

use std::{
    collections::{HashMap, HashSet},
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use lapstrake::{Context, Error, Kind, Object, Phase, Result, telemetry::record_failure};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{Instrument, field::Empty};

use super::{
    NodeOutcome, Readiness, Report,
    graph::{Graph, Role, Spec},
    order::{Schedule, Task, Verdict},
    state,
    work::{Job, Made, Run},
};

/// How soon to look again at a wait whose end no watch will show.
const RECHECK: Duration = Duration::from_secs(5);
const EXTERNAL_POLL: Duration = Duration::from_secs(60);

/// For each node with a time limit: since when it has waited, and for which generation of the primary.
#[derive(Default)]
struct Waits(Mutex<HashMap<usize, (Instant, Option<i64>)>>);

pub(super) async fn run<K: Object>(
    graph: &Graph<K>,
    primary: Arc<K>,
    cx: Context,
) -> Result<Report, Error> {
    let (run, phase) = (&Run::new(graph, primary, cx.clone()), cx.phase());
    if graph.keeps_state {
        state::watch(&cx)?;
    }
    let is_orphaned = phase == Phase::Terminating && Box::pin(state::is_orphaned(run)).await?;
    let mut verdicts = Vec::new();
    for node in &graph.nodes {
        let is_ours =
            phase == Phase::Live || phase == Phase::Terminating && node.in_order && !is_orphaned;
        let verdict = if is_ours {
            guarded(judge(run, node)).await
        } else {
            Ok(Verdict::Inactive)
        };
        verdicts.push(verdict.unwrap_or_else(Verdict::Unknown));
    }

    let (mut schedule, mut running) = (
        Schedule::new(&graph.shape, verdicts),
        FuturesUnordered::new(),
    );
    // The kinds of which some node may still want an object.
    let mut open: Option<HashSet<&Kind>> = None;
    loop {
        while let Some(task) = schedule.next() {
            let (Task::Apply(index) | Task::Prune(index) | Task::Remove(index)) = task;
            let node = &graph.nodes[index];
            let sweeps = !matches!(task, Task::Apply(_)) && {
                let silent = graph
                    .nodes
                    .iter()
                    .filter(|node| node.role == Role::Write && !schedule.has_spoken(node.id.index));
                let open = open
                    .get_or_insert_with(|| silent.filter_map(|node| node.kind.as_ref()).collect());
                node.kind.as_ref().is_some_and(|kind| !open.contains(kind))
            };
            running.push(perform(Job { run, node, sweeps }, task));
        }
        let Some((task, outcome)) = running.next().await else {
            break;
        };
        schedule.finish(task, outcome);
    }

    if run.has_stale_reads().await? {
        cx.wake_within(Duration::ZERO);
    }
    let outcomes = schedule.into_outcomes();
    if let Some(waits) = graph
        .nodes
        .iter()
        .any(|node| node.ready_within.is_some())
        .then(|| cx.object_state::<Waits>())
    {
        waits.0.lock().retain(|&node, _| {
            matches!(
                outcomes[node],
                NodeOutcome::Waiting(_) | NodeOutcome::Failed(_)
            )
        });
    }
    let values = run
        .values
        .iter()
        .map(OnceLock::get)
        .map(Option::<&_>::cloned)
        .collect();
    let report = Report {
        shape: graph.shape.clone(),
        outcomes,
        values,
    };
    report.publish(&cx);
    // In a dry run, the records that would have gone are still there.
    if phase == Phase::Terminating && graph.keeps_state && report.all_ready() && !cx.is_dry_run() {
        Box::pin(state::let_go(&cx, is_orphaned)).await?;
    }
    Ok(report)
}

/// Asks a node's conditions, and keeps its watch running if that depends on them.
async fn judge<K>(run: &Run<'_, K>, node: &Spec<K>) -> Result<Verdict> {
    let (cx, primary) = (&run.cx, &*run.primary);
    if !node.active_if.iter().all(|holds| holds(primary)) {
        cx.remove_source(&node.source_name());
        return Ok(Verdict::Inactive);
    }
    if let Some(source) = &node.source {
        if !node.active_if.is_empty() {
            cx.add_source(&node.source_name(), source.clone())?;
        }
        if node.optional && !cx.is_installed(source.kind()).await? {
            return Ok(Verdict::Inactive);
        }
    }
    let is_wanted = cx.phase() == Phase::Live && node.only_if.iter().all(|holds| holds(primary));
    Ok(if is_wanted {
        Verdict::Wanted
    } else {
        Verdict::Unwanted
    })
}

async fn perform<K: Object>(job: Job<'_, K>, task: Task) -> (Task, NodeOutcome) {
    let work = async {
        match task {
            Task::Apply(_) => apply(job).await,
            Task::Prune(_) | Task::Remove(_) => remove(job, matches!(task, Task::Remove(_))).await,
        }
    };
    // Pruning nearly always finds nothing, and would double the spans.
    let span = match task {
        Task::Prune(_) => tracing::Span::none(),
        _ => tracing::info_span!(
            "node",
            node = job.node.name,
            outcome = Empty,
            reason = Empty,
            error = Empty,
            "error.type" = Empty
        ),
    };
    let outcome = guarded(work)
        .instrument(span.clone())
        .await
        .unwrap_or_else(|failed| failed);
    span.record("outcome", outcome.word());
    match &outcome {
        NodeOutcome::Failed(error) => record_failure(&span, &**error),
        NodeOutcome::Waiting(reason) | NodeOutcome::Deleting(reason) => {
            _ = span.record("reason", reason)
        }
        _ => {}
    }
    (task, outcome)
}

async fn apply<K: Object>(job: Job<'_, K>) -> Result<NodeOutcome> {
    let (node, cx) = (job.node, job.cx());
    if let Some(period) = node
        .poll
        .or((node.role == Role::External).then_some(EXTERNAL_POLL))
    {
        cx.wake_within(period);
    }
    let Made {
        value,
        waiting,
        unwatched,
    } = node.work.apply(job).await?;
    let value = value.map(|value| job.run.values[job.index()].get_or_init(|| value));
    let readiness = match (waiting, &node.ready_when, value) {
        (Some(reason), ..) => Readiness::Waiting(reason),
        (None, Some(check), Some(value)) => check(job.primary(), value),
        _ => Readiness::Ready,
    };
    let reason = match readiness {
        Readiness::Ready => return Ok(NodeOutcome::Ready),
        Readiness::Waiting(reason) => reason,
        Readiness::Failed(reason) => return Err(reason.into()),
    };
    if let Some(limit) = node.ready_within {
        let (waits, fresh) = (
            cx.object_state::<Waits>(),
            (Instant::now(), job.primary().meta().generation),
        );
        let mut waits = waits.0.lock();
        let (since, _) = waits
            .entry(job.index())
            .and_modify(|wait| *wait = if wait.1 == fresh.1 { *wait } else { fresh })
            .or_insert(fresh);
        let left = limit.checked_sub(since.elapsed());
        cx.wake_within(left.ok_or_else(|| format!("not ready within {limit:?}: {reason}"))?);
    }
    look_again(job, unwatched);
    Ok(NodeOutcome::Waiting(reason))
}

/// `whole` is false where the node itself stays, and only what it no longer wants goes.
async fn remove<K: Object>(job: Job<'_, K>, whole: bool) -> Result<NodeOutcome> {
    let left = job.node.work.remove(job).await?;
    let verdict = match job.node.deleted_when.as_ref().filter(|_| whole) {
        Some(check) => check(job.primary(), left.value.as_ref()),
        None => left.waiting.map_or(Readiness::Ready, Readiness::Waiting),
    };
    match verdict {
        Readiness::Ready => Ok(NodeOutcome::Deleted),
        Readiness::Failed(reason) => Err(reason.into()),
        Readiness::Waiting(reason) => {
            look_again(job, left.unwatched);
            Ok(NodeOutcome::Deleting(reason))
        }
    }
}

fn look_again<K>(job: Job<'_, K>, unwatched: bool) {
    if let Some(delay) = job
        .node
        .poll
        .or((unwatched || job.node.source.is_none()).then_some(RECHECK))
    {
        job.cx().wake_within(delay);
    }
}

/// Turns an error or a panic into the outcome of one node.
fn guarded<T>(
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T, NodeOutcome>> {
    AssertUnwindSafe(work).catch_unwind().map(|result| {
        result
            .unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()))
            .map_err(|error| NodeOutcome::Failed(error.into()))
    })
}
