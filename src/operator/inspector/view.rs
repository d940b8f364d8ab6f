//! Builds the JSON that the inspector's page displays.

use std::cmp::Ordering;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    controller::RunningController,
    object::{Key, Slot},
    operator::{Health, Run, SourceHealth, SourceState, TaskHealth},
    pass::{ControllerState, History, Progress},
    queue::{EntryView, Purpose},
    stack::Declaration,
};

/// The most primaries, and the most sources, that the overview lists for one controller.
const MAX_ROWS: usize = 100;

/// What is happening to a primary. The overview lists primaries in the order of these variants, so
/// that those which need attention come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// The object does not deserialize into its Rust type, so it is not reconciled.
    Undecodable,
    /// A reconcile has failed, and none has succeeded since.
    Failing,
    /// A reconcile is running now.
    Running,
    /// The next reconcile is held back, the object is terminating, or part of its workflow is held
    /// up.
    Waiting,
    /// A reconcile is due, and has not started yet.
    Queued,
    /// There is nothing to do until the next change or timer.
    Settled,
}

impl State {
    /// Returns the word that the page shows for this state. `page.js` picks a colour by this word.
    fn label(self) -> &'static str {
        match self {
            Self::Undecodable => "undecodable",
            Self::Failing => "failing",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Queued => "queued",
            Self::Settled => "settled",
        }
    }
}

/// Returns the JSON of the overview page, which summarises each controller.
///
/// Only primaries whose `namespace/name` contains `search` are listed, but all are counted.
pub(super) fn overview(run: &Run, search: &str) -> Value {
    let health = run.health();
    let controllers: Value = run
        .controllers
        .iter()
        .map(|controller| controller_summary(controller, &health, search))
        .collect();
    let webhooks = cfg_select! {
        feature = "webhook" => run.webhooks.as_ref().map(|serving| serving.summary(&health)),
        _ => None::<Value>,
    };
    json!({
        "operator": run.name,
        "webhooks": webhooks,
        "balance": balance_summary(run, search),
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
pub(super) fn whereabouts(run: &Run, key: &Key) -> Option<String> {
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
fn controller_summary(controller: &RunningController, health: &Health, search: &str) -> Value {
    let state = &controller.state;
    let mut rows = rows(state, |_| true);
    let count = |state| rows.iter().filter(|row| row.state == state).count();
    let counts = json!({
        "primaries": rows.len(),
        "failing": count(State::Failing),
        "undecodable": count(State::Undecodable),
        "waiting": count(State::Waiting),
        "running": count(State::Running),
        "queued": count(State::Queued),
    });

    if !search.is_empty() {
        rows.retain(|row| row.key().to_string().contains(search));
    }
    let found = rows.len();
    // Selecting the first rows before sorting avoids a sort of every primary in a large cluster.
    if found > MAX_ROWS {
        rows.select_nth_unstable_by(MAX_ROWS, Row::display_order);
        rows.truncate(MAX_ROWS);
    }
    rows.sort_unstable_by(Row::display_order);

    json!({
        "name": state.name,
        "kind": state.sources.primary.name(),
        "stack": controller.order.layers().iter().map(Declaration::name).collect::<Vec<_>>(),
        "sources": source_summaries(health, &state.name),
        "counts": counts,
        "found": found,
        "objects": rows.iter().map(Row::summary).collect::<Value>(),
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
    sources.truncate(MAX_ROWS);

    let mut summaries = Vec::new();
    for source in sources {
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
    let state = run
        .controllers
        .iter()
        .map(|running| &running.state)
        .find(|state| state.name == controller)?;
    // If an object was deleted and re-created, the queue can hold both uids under one key. The page
    // shows the one that needs more attention.
    let row = rows(state, |other| other == key)
        .into_iter()
        .min_by_key(|row| row.state)?;

    let mut view = row.summary();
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
        "next": next,
        "history": row.read_history(History::clone),
    });
    json_patch::merge(&mut view, &details);
    Some(view)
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

/// Returns a row for each primary of `controller` whose key `filter` accepts.
fn rows(controller: &ControllerState, filter: impl Fn(&Key) -> bool) -> Vec<Row> {
    // The entries are copied out, so that the queue is not locked while they are classified.
    let entries = controller.queue.with(|queue, now| queue.views(filter, now));
    entries
        .into_iter()
        .map(|(entry, running_since)| Row::new(entry, running_since))
        .collect()
}

/// One primary, as the inspector lists it.
struct Row {
    state: State,
    /// A copy of the primary's entry in the controller's queue.
    entry: EntryView,
    /// When the running reconcile started, or `None` if no reconcile is running.
    running_since: Option<Instant>,
}

impl Row {
    fn new(entry: EntryView, running_since: Option<Instant>) -> Self {
        let mut row = Self {
            state: State::Settled,
            entry,
            running_since,
        };
        row.state = row.classify();
        row
    }

    /// Works out the primary's state from its queue entry and from the progress of its workflow.
    fn classify(&self) -> State {
        let entry = &self.entry;
        let is_triggered = entry.triggers > 0;
        if entry.is_undecodable {
            State::Undecodable
        } else if entry.failures > 0 {
            State::Failing
        } else if self.running_since.is_some() {
            State::Running
        } else if is_triggered && entry.next.is_none() {
            State::Queued
        } else if is_triggered || entry.object.is_terminating() || self.read_history(is_held_up) {
            State::Waiting
        } else {
            State::Settled
        }
    }

    fn key(&self) -> &Key {
        self.entry.object.key()
    }

    /// Orders rows by state, and then by namespace and name.
    fn display_order(&self, other: &Self) -> Ordering {
        (self.state, self.key()).cmp(&(other.state, other.key()))
    }

    /// Calls `read` with the record of the primary's latest reconciles. Returns the default value
    /// if this replica has not reconciled the primary yet.
    fn read_history<T: Default>(&self, read: impl FnOnce(&History) -> T) -> T {
        match self.entry.state.get::<Mutex<History>>() {
            Some(history) => read(&history.lock()),
            None => T::default(),
        }
    }

    /// Returns the JSON of the primary's line in the overview.
    fn summary(&self) -> Value {
        json!({
            "namespace": self.key().namespace(),
            "name": self.key().name(),
            "state": self.state.label(),
            "why": self.reason(),
            "failures": self.entry.failures,
        })
    }

    /// Explains in one line why the primary is in its state, if there is anything to explain.
    fn reason(&self) -> Option<String> {
        match self.state {
            // The deserializer's error is not shown, because it quotes the object's contents.
            State::Undecodable => Some("it does not fit its Rust type; the log says where".into()),
            State::Failing => self.read_history(latest_error),
            State::Running => {
                let elapsed = self.running_since?.elapsed();
                Some(format!("for {elapsed:.1?}"))
            }
            State::Waiting if self.entry.triggers > 0 => Some("its next pass is held back".into()),
            State::Waiting => self
                .read_history(cause_of_delay)
                .or_else(|| Some("it is terminating, and finalizers hold it".into())),
            State::Settled if self.read_history(was_last_skipped) => {
                Some("a layer skipped its last pass".into())
            }
            State::Queued | State::Settled => None,
        }
    }
}

/// Returns `true` if any part of the primary's workflow reports that something holds it up.
fn is_held_up(history: &History) -> bool {
    history.graph.iter().any(|part| part.detail.is_some())
}

/// Names the first part of the primary's workflow that is held up, and says what holds it up.
fn cause_of_delay(history: &History) -> Option<String> {
    for part in &history.graph {
        // A blocked part only waits for another part, and that other part is the cause.
        if part.outcome == Progress::BLOCKED {
            continue;
        }
        if let Some(detail) = &part.detail {
            return Some(format!("{}: {detail}", part.name));
        }
    }
    None
}

/// Returns the error of the most recent reconcile that failed.
fn latest_error(history: &History) -> Option<String> {
    history.passes.iter().find_map(|pass| pass.error.clone())
}

/// Returns `true` if a layer skipped the most recent reconcile in `history`.
fn was_last_skipped(history: &History) -> bool {
    let latest = history.passes.front();
    latest.is_some_and(|pass| pass.outcome == "skipped")
}
