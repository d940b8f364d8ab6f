//! Builds the JSON that the inspector's page displays.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::row::{Row, State, rows};
use crate::{
    controller::RunningController,
    object::{Key, Slot},
    operator::{Health, Run, SourceHealth, SourceState, TaskHealth},
    pass::{ControllerState, History},
    queue::{Departure, Purpose},
    stack::Declaration,
};

/// The most primaries, and the most sources, that the overview lists for one controller.
const MAX_ROWS: usize = 100;

/// Which primaries the overview lists. All of them are counted.
pub(super) struct Listing<'a> {
    /// The text that a primary's `namespace/name` must contain, in either case.
    pub(super) search: &'a str,
    /// The state that a primary must be in, or an empty string for any.
    pub(super) state: &'a str,
    /// The page of the list, counted from 0. A page past the end stands for the last.
    pub(super) page: usize,
}

/// Returns the JSON of the overview page, which summarises each controller.
pub(super) fn overview(run: &Run, listing: &Listing<'_>) -> Value {
    let health = run.health();
    let controllers: Value = run
        .controllers
        .iter()
        .map(|controller| controller_summary(controller, &health, listing))
        .collect();
    let webhooks = cfg_select! {
        feature = "webhook" => run.webhooks.as_ref().map(|serving| serving.summary(&health)),
        _ => None::<Value>,
    };
    json!({
        "operator": run.name,
        "webhooks": webhooks,
        "balance": balance_summary(run, listing.search),
        "faults": fault_summaries(&health, |_| true),
        "ready": health.is_ready(),
        "leading": health.leading,
        "controllers": controllers,
        "tasks": health.tasks.iter().map(task_summary).collect::<Value>(),
    })
}

/// Lists the replicas and their shares, if they balance slots. `search` is taken for the full name of
/// a primary, whose replica is named.
fn balance_summary(run: &Run, search: &str) -> Option<Value> {
    let balancer = run.balancer.as_ref()?;
    let own = balancer.identity();
    let mut replicas = Vec::new();
    for (name, slots) in balancer.replicas() {
        replicas.push(json!({"name": name, "slots": slots.len(), "isOwn": name == own}));
    }
    let key = Key::parse(search);
    let has_its_scope = |running: &RunningController| {
        running.state.sources.primary.is_namespaced() == key.namespace().is_some()
    };
    let is_full_name = !key.name().is_empty() && run.controllers.iter().any(has_its_scope);
    let elsewhere = whereabouts(run, &key).filter(|_| is_full_name);
    Some(json!({"replicas": replicas, "elsewhere": elsewhere}))
}

/// Says which replica serves the primary at `key`, unless it is this one.
fn whereabouts(run: &Run, key: &Key) -> Option<String> {
    let balancer = run.balancer.as_ref()?;
    let slot = Slot::of(key);
    if balancer.serving.borrow().contains(slot) {
        return None;
    }
    let mut claimants = balancer.replicas();
    claimants.retain(|(_, slots)| slots.contains(slot));
    let place = match claimants.as_slice() {
        [(name, _)] if *name != balancer.identity() => format!("replica {name} serves"),
        [] => "no replica serves".into(),
        _ => "is moving between replicas".into(),
    };
    Some(format!("{key} is in slot {slot}, which {place}"))
}

/// Describes a leader task in the form that the page has for a source.
fn task_summary(task: &TaskHealth) -> Value {
    let state = match (&task.error, task.running) {
        (Some(_), _) => "failing",
        (None, true) => "running",
        (None, false) => "not running",
    };
    let source = match &task.progress {
        Some(progress) => format!("{}: {progress}", task.name),
        None => task.name.clone(),
    };
    json!({"source": source, "state": state, "error": task.error})
}

/// Returns one controller's part of the overview page.
fn controller_summary(
    controller: &RunningController,
    health: &Health,
    listing: &Listing<'_>,
) -> Value {
    let state = &controller.state;
    let mut rows = rows(state, |_| true);
    let count = |state| rows.iter().filter(|row| row.state == state).count();
    let counts = json!({
        "primaries": rows.len(),
        "failing": count(State::Failing),
        "undecodable": count(State::Undecodable),
        "waiting": count(State::Waiting),
        "skipped": count(State::Skipped),
        "running": count(State::Running),
        "queued": count(State::Queued),
    });

    if !listing.search.is_empty() {
        let search = listing.search.to_lowercase();
        rows.retain(|row| row.key().to_string().to_lowercase().contains(&search));
    }
    if !listing.state.is_empty() {
        rows.retain(|row| row.state.label() == listing.state);
    }
    let found = rows.len();
    let page = listing.page.min(found.saturating_sub(1) / MAX_ROWS);
    // Selecting the first rows before sorting avoids a sort of every primary in a large cluster.
    let end = (page + 1) * MAX_ROWS;
    if found > end {
        rows.select_nth_unstable_by(end, Row::display_order);
        rows.truncate(end);
    }
    rows.sort_unstable_by(Row::display_order);
    rows.drain(..page * MAX_ROWS);

    json!({
        "name": state.name,
        "kind": state.sources.primary.name(),
        "stack": controller.order.layers().iter().map(Declaration::name).collect::<Vec<_>>(),
        "sources": source_summaries(health, &state.name),
        "counts": counts,
        "found": found,
        "page": page,
        "pageSize": MAX_ROWS,
        "objects": rows.iter().map(|row| row.summary(health.leading)).collect::<Value>(),
    })
}

/// Lists the watches, pollers and other sources of the controller named `controller`.
fn source_summaries(health: &Health, controller: &str) -> Value {
    let mut sources: Vec<&SourceHealth> = health
        .sources
        .iter()
        .filter(|source| source.controller == controller)
        .collect();
    // A controller may have a watch in each of thousands of namespaces. The healthy ones go last,
    // so that cutting the list short does not hide the others.
    sources.sort_by_key(|source| source.state == SourceState::Healthy);
    summarize_sources(sources)
}

/// Lists the sources that are at fault and that `filter` accepts. What the page shows may then be old.
fn fault_summaries(health: &Health, filter: impl Fn(&SourceHealth) -> bool) -> Value {
    summarize_sources(health.faults().filter(|source| filter(source)))
}

fn summarize_sources<'a>(sources: impl IntoIterator<Item = &'a SourceHealth>) -> Value {
    let mut summaries = Vec::new();
    for source in sources.into_iter().take(MAX_ROWS) {
        summaries.push(json!({
            "source": source.source,
            "state": source.state.label(),
            "error": source.error,
        }));
    }
    Value::Array(summaries)
}

/// Returns the JSON of one primary's page, or `None` if the controller or the primary is unknown.
pub(super) fn object(run: &Run, controller: &str, key: &Key) -> Option<Value> {
    let state = find_controller(run, controller)?;
    // If an object was deleted and re-created, the queue can hold both uids under one key. The page
    // shows the one that needs more attention.
    let row = rows(state, |other| other == key)
        .into_iter()
        .min_by_key(|row| row.state)?;

    let health = run.health();
    let is_relevant =
        |source: &SourceHealth| [controller, &run.name].contains(&&*source.controller);
    let mut view = row.summary(health.leading);
    let object = &row.entry.object;
    let next = row
        .entry
        .next
        .map(|(at, purpose)| next_reconcile(at, purpose));
    let details = json!({
        "operator": run.name,
        "controller": controller,
        "replica": run.balancer.as_ref().map(|balancer| balancer.identity()),
        "kind": object.target().kind().name(),
        "uid": object.uid(),
        "generation": object.generation(),
        "terminating": object.is_terminating(),
        "finalizers": row.finalizers(),
        "leading": health.leading,
        "faults": fault_summaries(&health, is_relevant),
        "next": next,
        "history": row.read_history(History::clone),
    });
    json_patch::merge(&mut view, &details);
    Some(view)
}

fn find_controller<'a>(run: &'a Run, name: &str) -> Option<&'a ControllerState> {
    let mut states = run.controllers.iter().map(|running| &*running.state);
    states.find(|state| state.name == name)
}

/// Says why `controller` has no primary at `key`.
pub(super) async fn explain_absence(run: &Run, controller: &str, key: &Key) -> String {
    if let Some(elsewhere) = whereabouts(run, key) {
        return elsewhere;
    }
    let Some(state) = find_controller(run, controller) else {
        return "the operator has no such controller".into();
    };
    let Some((target, departure)) = state.queue.with(|queue, _| queue.departure(key)) else {
        return "the controller knows no such primary".into();
    };
    // A watch does not say whether an object was deleted or has left its selector. Only former
    // primaries are asked about, so the page cannot be used to probe for other objects.
    let found = match departure {
        Departure::Deleted => Ok(None),
        _ => state.cluster.get(target.kind(), key).await,
    };
    let fate = match found {
        Ok(Some(live)) if Some(live.uid()) == target.uid() => {
            "still exists, but has left the controller's selector or namespaces"
        }
        Ok(_) => "was deleted",
        Err(_) => "was deleted, or has left the controller's selector or namespaces",
    };
    format!("{key} {fate}")
}

/// Describes a reconcile that is scheduled for `at`: how far off it is, and why it is scheduled.
fn next_reconcile(at: Instant, purpose: Purpose) -> Value {
    let why = match purpose {
        Purpose::Requeue => "the last pass asked for a requeue",
        Purpose::Retry => "a retry",
        Purpose::Asked => "a layer or a node asked to be woken",
        Purpose::Resync => "the maximum interval",
        Purpose::Held => "its triggers are deferred or debounced",
    };
    let seconds = at.saturating_duration_since(Instant::now()).as_secs_f64();
    json!({"seconds": seconds, "why": why})
}
