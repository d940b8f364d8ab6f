//! Holds a Helm template as a tree, and writes it as text.
//!
//! Users' text enters a template only through [`yaml_string`] and [`go_string`], so neither Helm nor
//! a YAML parser can take it for anything but text.

use std::{collections::BTreeMap, fmt::Write as _};

use serde_json::Value;

/// The name of the helper in `json.tpl`.
const TO_JSON: &str = "lapstrake.json";

/// A YAML value, parts of which are decided when the chart is rendered.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Template {
    /// Nothing: the field, item or document is left out.
    Absent,
    /// A scalar, an empty list or an empty map.
    Fixed(Value),
    /// The value of a pipeline in Go's template language.
    Computed(String),
    Map(BTreeMap<String, Template>),
    List(Vec<Template>),
    If {
        condition: String,
        yes: Box<Template>,
        no: Box<Template>,
    },
}

impl Template {
    /// Converts `value`. `compute` may return a pipeline that stands for any part of it.
    pub(super) fn of(value: &Value, compute: &impl Fn(&Value) -> Option<String>) -> Self {
        if let Some(pipeline) = compute(value) {
            return Self::Computed(pipeline);
        }
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                let convert =
                    |(name, field): (&String, _)| (name.clone(), Self::of(field, compute));
                Self::Map(fields.iter().map(convert).collect())
            }
            Value::Array(items) if !items.is_empty() => {
                Self::List(items.iter().map(|item| Self::of(item, compute)).collect())
            }
            _ => Self::Fixed(value.clone()),
        }
    }

    /// Returns the value of `pipeline`, or nothing if that is empty.
    pub(super) fn unless_empty(pipeline: &str) -> Self {
        Self::Computed(pipeline.into()).only_if(pipeline)
    }

    pub(super) fn only_if(self, condition: &str) -> Self {
        Self::either(condition, self, Self::Absent)
    }

    /// Returns a template that gives `yes` if `condition` holds, and otherwise `no`. What the two have
    /// in common is written once.
    pub(super) fn either(condition: &str, yes: Self, no: Self) -> Self {
        match (yes, no) {
            (yes, no) if yes == no => yes,
            (Self::Map(yes), Self::Map(mut no)) => {
                let mut merged = BTreeMap::new();
                for (name, yes) in yes {
                    let no = no.remove(&name).unwrap_or(Self::Absent);
                    merged.insert(name, Self::either(condition, yes, no));
                }
                for (name, no) in no {
                    merged.insert(name, Self::either(condition, Self::Absent, no));
                }
                Self::Map(merged)
            }
            (Self::List(yes), Self::List(no)) => Self::List(merge_items(condition, yes, no)),
            (yes, no) => Self::If {
                condition: condition.into(),
                yes: Box::new(yes),
                no: Box::new(no),
            },
        }
    }

    /// Replaces the field at `path`, and makes any missing map on the way there. In a list, a step of
    /// the path is an index.
    pub(super) fn set(&mut self, path: &[&str], value: Self) {
        let Some((first, rest)) = path.split_first() else {
            *self = value;
            return;
        };
        match self {
            Self::Map(fields) => {
                let field = fields.entry((*first).into()).or_insert(Self::Absent);
                field.set(rest, value);
            }
            Self::List(items) => {
                let index = first.parse::<usize>().ok();
                if let Some(item) = index.and_then(|index| items.get_mut(index)) {
                    item.set(rest, value);
                }
            }
            _ => {
                *self = Self::Map(BTreeMap::new());
                self.set(path, value);
            }
        }
    }

    /// Appends the value to `text` as the field `name` of a top-level map.
    pub(super) fn write_field(&self, name: &str, text: &mut String) {
        self.write(&format!("{}:", yaml_string(name)), 0, text);
    }

    /// Appends each value of this map to `text`, as a YAML document.
    pub(super) fn write_documents(&self, text: &mut String) {
        if let Self::Map(documents) = self {
            for document in documents.values() {
                document.write_document(text);
            }
        }
    }

    pub(super) fn write_document(&self, text: &mut String) {
        self.write("---", 0, text);
    }

    /// Appends the value after `head`, which is a field's name, a list's dash or a document's start.
    fn write(&self, head: &str, depth: usize, text: &mut String) {
        let indent = "  ".repeat(depth);
        let inner = if head == "---" { 0 } else { depth + 1 };
        match self {
            Self::Absent => {}
            Self::Fixed(Value::String(fixed)) => {
                _ = writeln!(text, "{indent}{head} {}", yaml_string(fixed));
            }
            Self::Fixed(fixed) => _ = writeln!(text, "{indent}{head} {fixed}"),
            Self::Computed(pipeline) => {
                _ = writeln!(
                    text,
                    "{indent}{head} {{{{ {pipeline} | include {TO_JSON:?} }}}}"
                );
            }
            Self::Map(fields) => {
                _ = writeln!(text, "{indent}{head}");
                for (name, field) in fields {
                    field.write(&format!("{}:", yaml_string(name)), inner, text);
                }
            }
            Self::List(items) => {
                _ = writeln!(text, "{indent}{head}");
                for item in items {
                    item.write("-", inner, text);
                }
            }
            Self::If { condition, yes, no } => {
                _ = writeln!(text, "{indent}{{{{- if {condition} }}}}");
                yes.write(head, depth, text);
                if **no != Self::Absent {
                    _ = writeln!(text, "{indent}{{{{- else }}}}");
                    no.write(head, depth, text);
                }
                _ = writeln!(text, "{indent}{{{{- end }}}}");
            }
        }
    }

    /// Returns `true` if both are the same item of a list: they are equal, or have the same `name`.
    fn corresponds_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Map(ours), Self::Map(theirs)) if ours.contains_key("name") => {
                ours.get("name") == theirs.get("name")
            }
            _ => self == other,
        }
    }
}

/// Merges two lists, so that each keeps its order.
fn merge_items(condition: &str, yes: Vec<Template>, mut no: Vec<Template>) -> Vec<Template> {
    let only_no = |item| Template::either(condition, Template::Absent, item);
    let mut merged = Vec::new();
    for item in yes {
        let mut counterpart = Template::Absent;
        if let Some(index) = no.iter().position(|other| item.corresponds_to(other)) {
            counterpart = no.remove(index);
            merged.extend(no.drain(..index).map(only_no));
        }
        merged.push(Template::either(condition, item, counterpart));
    }
    merged.extend(no.into_iter().map(only_no));
    merged
}

/// Writes `text` as a YAML scalar, without quotes if it is a word that cannot be mistaken.
fn yaml_string(text: &str) -> String {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "./-".contains(it))
        && !KEYWORDS.contains(&text.to_lowercase().as_str());
    if is_word {
        return text.into();
    }
    // Helm would run `{{`, and it removes `<no value>` from what a template gives.
    go_string(text)
        .replace("{{", r"{\u007b")
        .replace("<no value>", r"\u003cno value>")
}

/// Writes `text` in double quotes, with escapes that mean the same to Go and to YAML.
pub(super) fn go_string(text: &str) -> String {
    let mut quoted = String::new();
    for character in Value::from(text).to_string().chars() {
        match character {
            // JSON leaves these as they are, but YAML refuses them or takes them for line breaks.
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                _ = write!(quoted, r"\u{:04x}", u32::from(character));
            }
            _ => quoted.push(character),
        }
    }
    quoted
}

/// Returns a pipeline whose value is the JSON object `value`.
pub(super) fn go_map(value: &Value) -> String {
    format!("(fromJson {})", go_string(&value.to_string()))
}
