//! Parses and evaluates field selectors.

use std::{fmt, str::FromStr};

use serde_json::Value;

use crate::{
    error::{Error, ErrorKind},
    object::{Key, Snapshot},
};

/// A field selector, such as `type=Opaque,spec.nodeName!=`. An object must match every term.
///
/// Parsing checks only the syntax. The API server decides which fields of a kind can be selected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FieldSelector(Vec<Term>);

/// One comparison in a field selector: `path=value` or `path!=value`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Term {
    /// The path to the field, with dots between its parts.
    path: String,
    /// `true` for the operators `=` and `==`, and `false` for `!=`.
    wants_equal: bool,
    /// The value in its escaped form, with a backslash before each `,`, `=` and `\`.
    value: String,
}

impl FieldSelector {
    /// Returns the selector for the object called `name`.
    #[cfg(feature = "webhook")]
    pub(crate) fn of_name(name: &str) -> Self {
        Self(vec![Term {
            path: "metadata.name".into(),
            wants_equal: true,
            value: escape(name).to_string(),
        }])
    }

    /// Returns `true` if the selector has no terms.
    pub(crate) fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns `true` if any object at `key` matches, whatever its other fields are.
    pub(crate) fn always_selects(&self, key: &Key) -> bool {
        self.0.iter().all(|term| {
            let field = match term.path.as_str() {
                "metadata.name" => key.name(),
                "metadata.namespace" => key.namespace().unwrap_or_default(),
                _ => return false,
            };
            (escape(field) == term.value) == term.wants_equal
        })
    }

    /// Returns `true` if `object` matches every term. An object that cannot be decoded is treated
    /// as having no fields.
    pub(crate) fn matches(&self, object: &Snapshot) -> bool {
        if self.selects_all() {
            return true;
        }
        let object: Value = object.decode().unwrap_or_default();
        self.0.iter().all(|term| term.matches(&object))
    }
}

impl Term {
    /// Parses one term, or returns `None` if it is malformed.
    fn parse(text: &str) -> Option<Self> {
        let (before, after) = text.split_once('=')?;
        let wants_equal = !before.ends_with('!');
        let path = before.strip_suffix('!').unwrap_or(before).trim();
        let value = if wants_equal {
            // The operator may be written as `==`.
            after.strip_prefix('=').unwrap_or(after)
        } else {
            after
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if path.is_empty() || !path.chars().all(is_allowed) {
            return None;
        }
        Some(Self {
            path: path.into(),
            wants_equal,
            value: value.trim().into(),
        })
    }

    fn matches(&self, object: &Value) -> bool {
        let mut field = object;
        for name in self.path.split('.') {
            field = field.get(name).unwrap_or(&Value::Null);
        }
        let is_equal = match field {
            // The API server omits a field that has its zero value, but still matches that value.
            Value::Null => matches!(&*self.value, "" | "false" | "0"),
            Value::String(text) => escape(text) == self.value,
            other => {
                let wanted = self.value.parse::<Value>();
                wanted.is_ok_and(|wanted| wanted == *other)
            }
        };
        is_equal == self.wants_equal
    }
}

/// Escapes `text` for use as a value in a field selector.
pub(crate) fn escape(text: &str) -> String {
    text.replace('\\', r"\\")
        .replace(',', r"\,")
        .replace('=', r"\=")
}

/// Splits a selector at each comma that is not escaped by a backslash.
fn split_terms(text: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    text.split(move |c| {
        let is_separator = c == ',' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_separator
    })
}

impl FromStr for FieldSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let terms: Option<Vec<Term>> = split_terms(text)
            .filter(|term| !term.trim().is_empty())
            .map(Term::parse)
            .collect();
        terms.map(Self).ok_or_else(|| {
            Error::cannot(
                ErrorKind::Config,
                "read the field selector",
                format!("{text:?}"),
                "it is malformed",
            )
            .remedy("write terms such as `field=value` or `field!=value`, with commas between")
        })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operator = if self.wants_equal { "=" } else { "!=" };
        write!(f, "{}{operator}{}", self.path, self.value)
    }
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms: Vec<String> = self.0.iter().map(Term::to_string).collect();
        f.write_str(&terms.join(","))
    }
}
