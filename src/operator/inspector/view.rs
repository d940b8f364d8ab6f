//! The JSON behind the page.

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::pass::{History, Progress};
use crate::{
    controller::RunningController,
    object::Key,
    operator::{Run, SourceState},
    pass::ControllerState,
    queue::{EntryView, Purpose},
    stack::Declaration,
};

/// How many objects of one controller a page lists.
const ROWS: usize = 100;

/// In the order in which they are listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Undecodable,
    Failing,
    Running,
    Waiting,
    Queued,
    Settled,
}

struct Row {
    state: State,
    entry: EntryView,
    running_since: Option<Instant>,
}

/// Lists the primaries that need a look first, and then the rest, of those whose keys hold `search`.
pub(super) fn overview(run: &Run, search: &str) -> Value {
    let health = run.health();
    let sources_of = |controller: &str| -> Value {
        let source = |source: &crate::operator::SourceHealth| {
            let state = match source.state {
                SourceState::Healthy => "healthy",
                SourceState::NotInstalled => "not installed",
                SourceState::Unsynced => "unsynced",
                SourceState::Forbidden => "forbidden",
                SourceState::OutOfContact => "out of contact",
            };
            json!({"source": source.source, "state": state, "error": source.error})
        };
        // Those at fault first, since there may be one for each of thousands of namespaces.
        let mut own: Vec<_> = health
            .sources
            .iter()
            .filter(|source| source.controller == controller)
            .collect();
        own.sort_by_key(|source| source.state == SourceState::Healthy);
        own.into_iter().take(ROWS).map(source).collect()
    };
    let controller = |running: &RunningController| {
        let shared = &running.state;
        let mut rows = rows(shared, |_| true);
        let count = |state| rows.iter().filter(|row| row.state == state).count();
        let counts = json!({
            "primaries": rows.len(), "failing": count(State::Failing), "undecodable": count(State::Undecodable),
            "waiting": count(State::Waiting), "running": count(State::Running), "queued": count(State::Queued),
        });
        rows.retain(|row| search.is_empty() || row.key().to_string().contains(search));
        let (found, order) = (rows.len(), |a: &Row, b: &Row| {
            (a.state, a.key()).cmp(&(b.state, b.key()))
        });
        if found > ROWS {
            rows.select_nth_unstable_by(ROWS, order);
            rows.truncate(ROWS);
        }
        rows.sort_unstable_by(order);
        json!({
            "name": shared.name,
            "kind": shared.sources.primary.name(),
            "stack": running.order.layers().iter().map(Declaration::name).collect::<Vec<_>>(),
            "sources": sources_of(&shared.name),
            "counts": counts,
            "found": found,
            "objects": rows.iter().map(Row::summary).collect::<Value>(),
        })
    };
    let (ready, controllers): (_, Value) = (
        health.is_ready(),
        run.controllers.iter().map(controller).collect(),
    );
    json!({"operator": run.name, "ready": ready, "leading": health.leading, "controllers": controllers})
}

pub(super) fn object(run: &Run, controller: &str, key: &Key) -> Option<Value> {
    let shared = run
        .controllers
        .iter()
        .map(|running| &running.state)
        .find(|shared| shared.name == controller)?;
    let row = rows(shared, |other| other == key)
        .into_iter()
        .min_by_key(|row| row.state)?;
    let (mut view, object) = (row.summary(), &row.entry.object);
    let next = row.entry.next.map(|(at, purpose)| {
        let why = match purpose {
            Purpose::Requeue => "the last pass asked for a requeue",
            Purpose::Retry => "a retry",
            Purpose::Asked => "a layer or a node asked to be woken",
            Purpose::Interval => "the maximum interval",
            Purpose::Held => "its triggers are deferred or debounced",
        };
        json!({"seconds": at.saturating_duration_since(Instant::now()).as_secs_f64(), "why": why})
    });
    let more = json!({
        "operator": run.name, "controller": controller, "kind": object.target().kind().name(), "uid": object.uid(),
        "generation": object.generation(), "terminating": object.is_terminating(), "next": next,
        "history": row.history(History::clone),
    });
    json_patch::merge(&mut view, &more);
    Some(view)
}

fn rows(shared: &ControllerState, filter: impl Fn(&Key) -> bool) -> Vec<Row> {
    let classify = |(entry, running_since): (EntryView, Option<Instant>)| {
        let mut row = Row {
            state: State::Settled,
            entry,
            running_since,
        };
        row.state = match &row.entry {
            EntryView {
                is_undecodable: true,
                ..
            } => State::Undecodable,
            EntryView { failures: 1.., .. } => State::Failing,
            _ if running_since.is_some() => State::Running,
            EntryView {
                triggers: 1..,
                next: None,
                ..
            } => State::Queued,
            EntryView { triggers: 1.., .. } => State::Waiting,
            EntryView { object, .. } if object.is_terminating() => State::Waiting,
            _ if row.history(|history| history.graph.iter().any(|part| part.detail.is_some())) => {
                State::Waiting
            }
            _ => State::Settled,
        };
        row
    };
    shared
        .queue
        .with(|queue, now| queue.views(filter, now))
        .into_iter()
        .map(classify)
        .collect()
}

impl Row {
    fn key(&self) -> &Key {
        self.entry.object.key()
    }

    fn history<T: Default>(&self, look: impl FnOnce(&History) -> T) -> T {
        self.entry
            .state
            .get::<Mutex<History>>()
            .map(|history| look(&history.lock()))
            .unwrap_or_default()
    }

    fn summary(&self) -> Value {
        let held_up = |history: &History| {
            // A part that is blocked only passes on what holds up another.
            let causes = history
                .graph
                .iter()
                .filter(|part| part.outcome != Progress::BLOCKED);
            causes
                .filter_map(|part| Some(format!("{}: {}", part.name, part.detail.as_ref()?)))
                .next()
        };
        let (state, why) = match self.state {
            // The decoder's own words quote the object.
            State::Undecodable => (
                "undecodable",
                Some("it does not fit its Rust type; the log says where".into()),
            ),
            State::Failing => (
                "failing",
                self.history(|history| history.passes.iter().find_map(|pass| pass.error.clone())),
            ),
            State::Running => (
                "running",
                self.running_since
                    .map(|since| format!("for {:.1?}", since.elapsed())),
            ),
            State::Waiting if self.entry.triggers > 0 => {
                ("waiting", Some("its next pass is held back".into()))
            }
            State::Waiting => (
                "waiting",
                self.history(held_up)
                    .or(Some("it is terminating, and finalizers hold it".into())),
            ),
            State::Queued => ("queued", None),
            State::Settled
                if self.history(|history| history.passes.front().map(|pass| pass.outcome))
                    == Some("skipped") =>
            {
                ("settled", Some("a layer skipped its last pass".into()))
            }
            State::Settled => ("settled", None),
        };
        let (key, failures) = (self.key(), self.entry.failures);
        json!({"namespace": key.namespace(), "name": key.name(), "state": state, "why": why, "failures": failures})
    }
}
