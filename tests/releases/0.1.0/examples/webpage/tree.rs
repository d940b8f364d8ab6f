//! A `tracing` layer that keeps the busiest pass as a tree of spans, for the demo to print.

use std::{collections::HashMap, fmt, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tracing::{
    Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

/// The lines of that tree.
#[derive(Clone, Default)]
pub(crate) struct Tree(Arc<Mutex<Vec<String>>>);

struct Branch {
    began: Instant,
    fields: HashMap<&'static str, String>,
    children: Vec<Vec<String>>,
}

impl Visit for Branch {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.fields.insert(field.name(), format!("{value:?}").replace('"', ""));
    }
}

impl Branch {
    fn lines(self, name: &str) -> Vec<String> {
        let words = |names: &[&str]| {
            names.iter().filter_map(|name| self.fields.get(name).cloned()).collect::<Vec<_>>().join(" ")
        };
        let (what, how) = (words(&["node", "verb", "kind", "name", "subresource"]), words(&["outcome", "effect"]));
        let mut lines = vec![format!("{name} {what}: {how}, {:.1?}", self.began.elapsed())];
        for (index, child) in self.children.iter().enumerate() {
            let marks = if index + 1 == self.children.len() { ["└─ ", "   "] } else { ["├─ ", "│  "] };
            lines.extend(child.iter().enumerate().map(|(row, line)| format!("{}{line}", marks[row.min(1)])));
        }
        lines
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Tree {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, cx: Context<'_, S>) {
        let mut branch = Branch { began: Instant::now(), fields: HashMap::new(), children: Vec::new() };
        attributes.record(&mut branch);
        if let Some(span) = cx.span(id) {
            span.extensions_mut().insert(branch);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, cx: Context<'_, S>) {
        if let Some(span) = cx.span(id)
            && let Some(branch) = span.extensions_mut().get_mut::<Branch>()
        {
            values.record(branch);
        }
    }

    fn on_close(&self, id: Id, cx: Context<'_, S>) {
        let Some(span) = cx.span(&id) else { return };
        let Some(lines) = span.extensions_mut().remove::<Branch>().map(|branch| branch.lines(span.name())) else {
            return;
        };
        match span.parent() {
            Some(parent) => parent
                .extensions_mut()
                .get_mut::<Branch>()
                .into_iter()
                .for_each(|parent| parent.children.push(lines.clone())),
            None if writes(&lines) > writes(&self.0.lock()) => *self.0.lock() = lines,
            None => {}
        }
    }
}

fn writes(lines: &[String]) -> usize {
    lines.iter().filter(|line| line.contains(": sent ")).count()
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.lock().iter().try_for_each(|line| writeln!(f, "  {line}"))
    }
}
