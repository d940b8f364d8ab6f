use std::{fmt, str::FromStr};

use serde_json::Value;

use crate::{
    error::{Error, ErrorKind},
    object::Snapshot,
};

/// Terms such as `type=Opaque` and `spec.nodeName!=`. Which fields a kind offers is the server's to say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FieldSelector(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Term {
    path: String,
    equal: bool,
    /// As it was written, with `\` before any `,`, `=` or `\`.
    value: String,
}

impl FieldSelector {
    pub(crate) fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, object: &Snapshot) -> bool {
        if self.selects_all() {
            return true;
        }
        let object: Value = object.decode().unwrap_or_default();
        self.0.iter().all(|term| {
            let same = match term
                .path
                .split('.')
                .fold(&object, |value, name| &value[name])
            {
                // A zero value is not stored.
                Value::Null => matches!(&*term.value, "" | "false" | "0"),
                Value::String(text) => escape(text) == term.value,
                other => term
                    .value
                    .parse::<Value>()
                    .is_ok_and(|value| value == *other),
            };
            same == term.equal
        })
    }
}

/// `text` as the value of a term.
pub(crate) fn escape(text: &str) -> String {
    text.replace('\\', r"\\")
        .replace(',', r"\,")
        .replace('=', r"\=")
}

impl FromStr for FieldSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut escaped = false;
        let terms = text.split(|c| {
            let splits = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            splits
        });
        let parse = |term: &str| {
            let (path, value) = term.split_once('=')?;
            let (path, equal) = path
                .strip_suffix('!')
                .map_or((path, true), |path| (path, false));
            let (path, value) = (
                path.trim(),
                value
                    .strip_prefix('=')
                    .filter(|_| equal)
                    .unwrap_or(value)
                    .trim(),
            );
            let valid = !path.is_empty()
                && path
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            valid.then(|| Term {
                path: path.into(),
                equal,
                value: value.into(),
            })
        };
        terms
            .filter(|term| !term.trim().is_empty())
            .map(parse)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or_else(|| {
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

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |term: &Term| {
            format!(
                "{}{}{}",
                term.path,
                if term.equal { "=" } else { "!=" },
                term.value
            )
        };
        f.write_str(&self.0.iter().map(term).collect::<Vec<_>>().join(","))
    }
}
