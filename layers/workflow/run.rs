//! Runs a workflow once: evaluates the nodes' conditions, performs their tasks and sets timers.
//!
//! The [`Schedule`] decides the order of the tasks, and this module does the I/O around it.

use std::{collections::HashMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use foldhash::HashSet;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use lapstrake::{Context, Error, Object, Phase, Result, telemetry::record_failure};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{Instrument, Span, field::Empty};

use super::super::status::stalled;
use super::{
    NodeOutcome, Readiness, Report,
    graph::Graph,
    group_kind::GroupKind,
    notices::{self, DeletionCause},
    order::{Schedule, Task, Verdict},
    spec::{NodeSpec, Role},
    state,
    work::{Job, Run, Uncertain},
};

/// How often a node is checked again while it waits for something that no watch would report,
/// unless the node has `poll_every`.
const WAITING_POLL_PERIOD: Duration = Duration::from_secs(5);

/// How often an external resource is checked for drift, unless its node has `poll_every`.
const EXTERNAL_POLL_PERIOD: Duration = Duration::from_secs(60);

/// Runs the workflow for `primary`. The failure of a node goes into the report, and only a failure
/// outside any node is returned as an error.
pub(super) async fn run<K: Object>(
    graph: &Graph<K>,
    primary: Arc<K>,
    cx: Context,
) -> Result<Report, Error> {
    let run = &Run::new(graph, primary, cx.clone());
    let phase = cx.phase();
    let is_terminating = phase == Phase::Terminating;
    if graph.keeps_state {
        state::ensure_watched(&cx)?;
    }
    let is_orphaning = is_terminating && Box::pin(state::is_orphaning(run)).await?;

    let mut verdicts = Vec::new();
    for node in &graph.nodes {
        // Once the primary is being deleted, the workflow touches only the nodes that are deleted
        // in order, and leaves the rest to the garbage collector. It touches no node at all if the
        // primary was deleted with the orphan policy, or is already gone.
        let takes_part =
            phase == Phase::Live || (is_terminating && node.delete_in_order && !is_orphaning);
        let verdict = if takes_part {
            let verdict = catch_failure(evaluate_conditions(run, node)).await;
            verdict.unwrap_or_else(Verdict::Unknown)
        } else {
            Verdict::Inactive
        };
        verdicts.push(verdict);
    }
    let outcomes = perform_all(run, verdicts).await;
    for (node, outcome) in graph.nodes.iter().zip(&outcomes) {
        if let NodeOutcome::Inactive = outcome {
            node.work.suspend(&cx, node.id.index);
        }
    }

    if run.has_stale_reads().await? {
        cx.wake_within(Duration::ZERO);
    }
    if graph.nodes.iter().any(|node| node.ready_within.is_some()) {
        cx.object_state::<WaitClocks>().stop_finished(&outcomes);
    }
    let kept = Vec::from_iter(std::mem::take(&mut *run.kept.lock()));
    notices::announce_kept(&cx, &kept);
    let report = Report {
        kept,
        shape: graph.shape.clone(),
        outcomes,
        values: run.values.iter().map(|cell| cell.get().cloned()).collect(),
    };
    report.publish(&cx);

    // The remaining records of external resources lose their finalizers only once every node is
    // deleted or inactive. A dry run skips this step, because the records that a real run would
    // have deleted are still there and would be reported as left behind.
    if is_terminating && graph.keeps_state && report.all_ready() && !cx.is_dry_run() {
        Box::pin(release(run, is_orphaning)).await?;
    }
    Ok(report)
}

/// Removes the finalizers that the workflow has put on other objects for this primary.
async fn release<K: Object>(run: &Run<'_, K>, is_orphaning: bool) -> Result<(), Error> {
    for node in &run.graph.nodes {
        let job = Job {
            run,
            node,
            may_delete_strays: false,
            cause: DeletionCause::PrimaryDeleted,
        };
        node.work.release(job, is_orphaning).await?;
    }
    state::release_records(&run.cx, is_orphaning).await
}

/// Evaluates a node's `active_if`, `if_installed` and `only_if` conditions. An active node of a
/// terminating primary is always unwanted.
///
/// A node with `active_if` has no permanent watch, so this function also starts that node's watch
/// or gives up this primary's need for it.
async fn evaluate_conditions<K>(run: &Run<'_, K>, node: &NodeSpec<K>) -> Result<Verdict> {
    let cx = &run.cx;
    let primary = &*run.primary;
    if !node.active_if.iter().all(|holds| holds(primary)) {
        cx.remove_source(&node.source_name());
        return Ok(Verdict::Inactive);
    }
    if let Some(source) = &node.source {
        if node.is_watched_on_demand() {
            cx.add_source(&node.source_name(), source.clone())?;
        }
        if node.if_installed && !cx.is_installed(source.kind()).await? {
            return Ok(Verdict::Inactive);
        }
    }
    if cx.phase() == Phase::Live && node.only_if.iter().all(|holds| holds(primary)) {
        Ok(Verdict::Wanted)
    } else {
        Ok(Verdict::Unwanted)
    }
}

/// Performs the run's tasks, as many at once as the schedule allows, and returns each node's
/// outcome.
async fn perform_all<K: Object>(run: &Run<'_, K>, verdicts: Vec<Verdict>) -> Vec<NodeOutcome> {
    let graph = run.graph;
    let mut schedule = Schedule::new(&graph.shape, verdicts);
    let mut running = FuturesUnordered::new();
    loop {
        while let Some(task) = schedule.next() {
            let node = &graph.nodes[task.node()];
            let may_delete_strays = match task {
                Task::Apply(_) => false,
                Task::Prune(_) | Task::Remove(_) => {
                    run.uncertain
                        .get_or_init(|| find_uncertain(graph, &schedule));
                    let kind = node.kind.as_ref();
                    kind.is_some_and(|kind| run.may_delete_strays(kind))
                }
            };
            let cause = match schedule.switched_off_by(task.node()) {
                _ if run.cx.phase() != Phase::Live => DeletionCause::PrimaryDeleted,
                Some((ancestor, true)) => DeletionCause::Inactive(ancestor),
                Some((node, false)) => DeletionCause::Unwanted(node),
                None => DeletionCause::NoLongerListed,
            };
            let job = Job {
                cause,
                run,
                node,
                may_delete_strays,
            };
            running.push(perform(job, task));
        }
        let Some((task, outcome)) = running.next().await else {
            break;
        };
        schedule.finish(task, outcome);
    }
    schedule.into_outcomes()
}

/// Finds the kinds for which some node has not said which objects it wants.
fn find_uncertain<K>(graph: &Graph<K>, schedule: &Schedule<'_>) -> Uncertain {
    let mut kinds = HashSet::default();
    for node in &graph.nodes {
        if node.role != Role::Write || schedule.knows_wanted_objects(node.id.index) {
            continue;
        }
        match &node.kind {
            Some(kind) => kinds.insert((GroupKind::of(kind), kind.cluster().cloned())),
            None => return Uncertain::Everything,
        };
    }
    Uncertain::Kinds(kinds)
}

/// Performs one task in the node's span, and returns the task together with its outcome.
async fn perform<K: Object>(job: Job<'_, K>, task: Task) -> (Task, NodeOutcome) {
    let work = async {
        match task {
            Task::Apply(_) => apply(job).await,
            Task::Prune(_) | Task::Remove(_) => remove(job, task).await,
        }
    };
    let span = match task {
        Task::Apply(_) | Task::Remove(_) => node_span(&job.node.name),
        // Pruning nearly always finds nothing to delete, and would double the number of spans.
        Task::Prune(_) => Span::none(),
    };
    let outcome = match catch_failure(work).instrument(span.clone()).await {
        Ok(outcome) => outcome,
        Err(failed) => failed,
    };
    record_outcome(&span, &outcome);
    (task, outcome)
}

/// Opens the span for the node named `name`. [`record_outcome`] fills in its result.
///
/// The span is exported as `node NAME`, and its fields have the names of the exported attributes.
fn node_span(name: &str) -> Span {
    tracing::info_span!(
        "node",
        // `format_args!` formats nothing unless a subscriber records the field.
        otel.name = format_args!("node {name}"),
        lapstrake.node.name = name,
        lapstrake.outcome = Empty,
        lapstrake.node.reason = Empty,
        error = Empty,
        "error.type" = Empty,
        // This field stays empty. It keeps the span out of logs unless `debug` is enabled.
        lapstrake.detail = Empty
    )
}

/// Records a node's outcome in its span, with the error or the reason for waiting.
fn record_outcome(span: &Span, outcome: &NodeOutcome) {
    span.record("lapstrake.outcome", outcome.word());
    match outcome {
        NodeOutcome::Failed(error) => record_failure(span, &**error),
        NodeOutcome::Waiting(reason) | NodeOutcome::Deleting(reason) => {
            span.record("lapstrake.node.reason", reason);
        }
        _ => {}
    }
}

/// Runs a wanted node, stores its value for later nodes, and decides whether the node is ready.
async fn apply<K: Object>(job: Job<'_, K>) -> Result<NodeOutcome> {
    let node = job.node;
    if let Some(period) = node.poll_every {
        job.cx().wake_within(period);
    } else if node.role == Role::External {
        job.cx().wake_within(EXTERNAL_POLL_PERIOD);
    }

    let output = node.work.apply(job).await?;
    let stored_value = &job.run.values[job.index()];
    if let Some(value) = output.value {
        // A node is applied at most once in a run, so its cell is still empty.
        _ = stored_value.set(value);
    }
    // The schedule layer wakes the primary when the window opens, however long that takes.
    if let Some(reason) = job.run.held.lock().remove(&job.index()) {
        return Ok(NodeOutcome::Waiting(reason));
    }
    let readiness = if let Some(reason) = output.waiting {
        Readiness::Waiting(reason)
    } else if let Some(value) = stored_value.get()
        && !node.ready_checks.is_empty()
    {
        let check = || node.readiness(job.primary(), value);
        job.check_readiness(check).await?
    } else {
        Readiness::Ready
    };

    match readiness {
        Readiness::Ready => Ok(NodeOutcome::Ready),
        Readiness::Failed(reason) => Err(stalled(reason)),
        Readiness::Waiting(reason) => {
            enforce_time_limit(job, &reason)?;
            poll_while_waiting(job, output.needs_polling);
            Ok(NodeOutcome::Waiting(reason))
        }
    }
}

/// Fails a waiting node that has exceeded its `ready_within` limit. If the node has time left, this
/// asks for a reconcile at the deadline, since there may be no other trigger by then.
fn enforce_time_limit<K: Object>(job: Job<'_, K>, reason: &str) -> Result<()> {
    let Some(limit) = job.node.ready_within else {
        return Ok(());
    };
    let clocks = job.cx().object_state::<WaitClocks>();
    let waited = clocks.time_waited(job.index(), job.primary().meta().generation);
    let Some(time_left) = limit.checked_sub(waited) else {
        return Err(stalled(format!("not ready within {limit:?}: {reason}")));
    };
    job.cx().wake_within(time_left);
    Ok(())
}

/// Deletes the node's dependents that no node has asked for in this run, and decides whether they
/// count as gone. The node's own `Work::remove` checks that each dependent is the node's.
///
/// The user's `deleted_when` check applies only when the whole node is removed, and not when a
/// wanted node is pruned.
async fn remove<K: Object>(job: Job<'_, K>, task: Task) -> Result<NodeOutcome> {
    if job.node.retain {
        return Ok(NodeOutcome::Inactive);
    }
    let remaining = job.node.work.remove(job).await?;
    if let Some(reason) = job.run.held.lock().remove(&job.index()) {
        if let Task::Prune(_) = task {
            job.note_pruning_waits(&reason);
        }
        return Ok(NodeOutcome::Deleting(reason));
    }
    let readiness = if let Task::Remove(_) = task
        && let Some(check) = &job.node.deleted_when
    {
        check(job.primary(), remaining.value.as_ref())
    } else if let Some(reason) = remaining.waiting {
        Readiness::Waiting(reason)
    } else {
        Readiness::Ready
    };
    match readiness {
        Readiness::Ready => Ok(NodeOutcome::Deleted),
        Readiness::Failed(reason) => Err(stalled(reason)),
        Readiness::Waiting(reason) => {
            poll_while_waiting(job, remaining.needs_polling);
            Ok(NodeOutcome::Deleting(reason))
        }
    }
}

/// Asks for another reconcile for a waiting node, if the node has `poll_every` or if no watch event
/// would end its wait.
fn poll_while_waiting<K>(job: Job<'_, K>, needs_polling: bool) {
    if let Some(period) = job.node.poll_every {
        job.cx().wake_within(period);
    } else if needs_polling || (job.node.source.is_none() && job.node.bundle.is_none()) {
        job.cx().wake_within(WAITING_POLL_PERIOD);
    }
}

/// Turns an error or a panic in `work` into [`NodeOutcome::Failed`], so that it affects only one
/// node and the others still run.
fn catch_failure<T>(
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T, NodeOutcome>> {
    AssertUnwindSafe(work).catch_unwind().map(|caught| {
        let result = caught.unwrap_or_else(|payload| Err(Error::from_panic(&*payload).into()));
        result.map_err(|error| NodeOutcome::Failed(error.into()))
    })
}

/// The clocks that measure how long each node with `ready_within` has been waiting, for one
/// primary. They are kept in memory from one reconcile to the next.
#[derive(Default)]
struct WaitClocks {
    by_node: Mutex<HashMap<usize, WaitClock>>,
}

/// The start of one node's wait to become ready.
#[derive(Clone, Copy)]
struct WaitClock {
    started: Instant,
    /// The primary's generation when the wait started.
    generation: Option<i64>,
}

impl WaitClocks {
    /// Returns how long `node` has been waiting. The node's clock starts now if it is not running,
    /// or if it was started for another generation of the primary.
    fn time_waited(&self, node: usize, generation: Option<i64>) -> Duration {
        let new_clock = WaitClock {
            started: Instant::now(),
            generation,
        };
        let mut clocks = self.by_node.lock();
        let clock = clocks.entry(node).or_insert(new_clock);
        if clock.generation != generation {
            *clock = new_clock;
        }
        clock.started.elapsed()
    }

    /// Stops the clocks of the nodes that are no longer waiting. A failed node keeps its clock, or
    /// a node that has exceeded its limit would get a new limit in the next reconcile.
    fn stop_finished(&self, outcomes: &[NodeOutcome]) {
        self.by_node.lock().retain(|&node, _| {
            matches!(
                outcomes[node],
                NodeOutcome::Waiting(_) | NodeOutcome::Failed(_)
            )
        });
    }
}
