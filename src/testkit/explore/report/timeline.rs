//! Lists what happened in a run, up to the point at which it went wrong.

use super::super::{
    recording::{Actor, Deed, Effect, Entry, Recording},
    scenario::NAMESPACE,
};

/// A timeline keeps this many lines on each side of the fault and before its end.
const CONTEXT: usize = 8;

/// Returns a line for each of the first `entries` entries that matters. Those of the fault are marked.
pub(super) fn lines(run: &Recording, entries: usize) -> Vec<String> {
    let is_shown = |entry: &&Entry| match (&entry.deed, entry.actor) {
        // The fault's own note says what its writes do.
        (Deed::Write(_), Actor::Fault) => false,
        (Deed::Write(write), Actor::Operator) => {
            write.effect != Effect::Unchanged || run.halt.is_some()
        }
        _ => true,
    };
    let shown: Vec<&Entry> = run.entries.iter().take(entries).filter(is_shown).collect();
    let is_near_fault = |index: usize| {
        let mut nearby = shown
            .iter()
            .take(index + CONTEXT + 1)
            .skip(index.saturating_sub(CONTEXT));
        nearby.any(|entry| entry.actor == Actor::Fault)
    };

    let mut lines = Vec::new();
    let mut left_out = 0;
    for (index, entry) in shown.iter().enumerate() {
        if entry.actor != Actor::User && !is_near_fault(index) && index + CONTEXT < shown.len() {
            left_out += 1;
            continue;
        }
        if left_out > 0 {
            lines.push(format!("{:20}({left_out} more)", ""));
            left_out = 0;
        }
        lines.push(describe(entry, &run.namespace));
    }
    lines
}

fn describe(entry: &Entry, namespace: &str) -> String {
    let (mark, actor) = match entry.actor {
        Actor::User => (" ", "scenario"),
        Actor::Operator => (" ", "operator"),
        Actor::Cluster => (" ", "cluster"),
        Actor::Fault => (">", "FAULT"),
    };
    let deed = match &entry.deed {
        Deed::Note(text) => text.replace(namespace, NAMESPACE),
        Deed::Write(write) => {
            let effect = match write.effect {
                Effect::Created => "created".into(),
                Effect::Changed => "changed".into(),
                Effect::Unchanged => "unchanged".into(),
                Effect::Terminating => "terminating".into(),
                Effect::Gone => "gone".into(),
                Effect::Refused(code) => format!("refused with {code}"),
            };
            format!(
                "{} {}{}: {effect}",
                write.verb,
                write.id.label(namespace),
                write.subresource
            )
        }
    };
    format!("{mark} step {:<2} {actor:9} {deed}", entry.step + 1)
}
