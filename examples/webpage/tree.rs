//! Draws the spans of one reconcile as a tree, so that the demo can show what a trace looks like.

use std::{collections::HashMap, fmt, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tracing::{
    Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

/// A `tracing` layer that keeps the trace of the reconcile that sent the most writes. Its `Display`
/// output is that trace, drawn as a tree.
#[derive(Clone, Default)]
pub(crate) struct Tree {
    /// The lines of the drawing.
    busiest: Arc<Mutex<Vec<String>>>,
}

/// What has been recorded about a span that is still open.
struct Branch {
    began: Instant,
    fields: HashMap<&'static str, String>,
    /// The lines of the drawing of each child span that has closed.
    children: Vec<Vec<String>>,
}

impl Visit for Branch {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}").replace('"', "");
        self.fields.insert(field.name(), text);
    }
}

impl Branch {
    /// Draws this span, which is called `name`, with its children below it.
    fn draw(&self, name: &str) -> Vec<String> {
        let subject = self.join_fields(&["node", "verb", "kind", "name", "subresource"]);
        let outcome = self.join_fields(&["outcome", "effect"]);
        let elapsed = self.began.elapsed();
        let mut lines = vec![format!("{name} {subject}: {outcome}, {elapsed:.1?}")];

        for (index, child) in self.children.iter().enumerate() {
            let is_last_child = index + 1 == self.children.len();
            for (row, line) in child.iter().enumerate() {
                let prefix = match row {
                    0 if is_last_child => "└─ ",
                    0 => "├─ ",
                    _ if is_last_child => "   ",
                    _ => "│  ",
                };
                lines.push(format!("{prefix}{line}"));
            }
        }
        lines
    }

    /// Joins the values of the fields `names` with spaces, and leaves out any that the span lacks.
    fn join_fields(&self, names: &[&str]) -> String {
        let values: Vec<String> = names
            .iter()
            .filter_map(|name| self.fields.get(name).cloned())
            .collect();
        values.join(" ")
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Tree {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, cx: Context<'_, S>) {
        let mut branch = Branch {
            began: Instant::now(),
            fields: HashMap::new(),
            children: Vec::new(),
        };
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
        let Some(span) = cx.span(&id) else {
            return;
        };
        let Some(branch) = span.extensions_mut().remove::<Branch>() else {
            return;
        };
        let lines = branch.draw(span.name());

        if let Some(parent) = span.parent() {
            if let Some(parent_branch) = parent.extensions_mut().get_mut::<Branch>() {
                parent_branch.children.push(lines);
            }
            return;
        }
        // A span without a parent is the root of a trace, so that trace is now complete.
        let mut busiest = self.busiest.lock();
        if count_sent_writes(&lines) > count_sent_writes(&busiest) {
            *busiest = lines;
        }
    }
}

/// Counts the lines of a drawn trace that show a write being sent to the API server.
fn count_sent_writes(lines: &[String]) -> usize {
    lines.iter().filter(|line| line.contains(": sent ")).count()
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.busiest.lock().iter() {
            writeln!(f, "  {line}")?;
        }
        Ok(())
    }
}
