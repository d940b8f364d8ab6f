//! Compares a value that is sent whole with the one that is stored.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::built_in;

/// Metadata that names the object or that the server keeps, which no write sets and no manager owns.
pub(super) const BOOKKEEPING: [&str; 10] = [
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

pub(super) static NONE: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);

/// `Err` holds the JSON pointer of the first difference.
pub(super) type Verdict = Result<(), String>;

/// A walk over an object, and where it has got to.
pub(super) struct Comparison<'a> {
    pub(super) ignored: &'a [String],
    /// The name of the kind, if the server's known rewrites are to be allowed for.
    pub(super) built_in: Option<&'a str>,
    pub(super) path: Vec<Step<'a>>,
    /// The names of the fields that lead here, without list indexes: `spec.ports.protocol`.
    pub(super) route: Vec<&'a str>,
    /// Whether some manager owns the list at a route item by item.
    pub(super) is_keyed: &'a dyn Fn(&[&str]) -> bool,
}

pub(super) enum Step<'a> {
    Field(&'a str),
    Item(usize),
}

impl<'a> Comparison<'a> {
    pub(super) fn new(ignored: &'a [String], built_in: Option<&'a str>) -> Self {
        Self {
            ignored,
            built_in,
            path: Vec::with_capacity(16),
            route: Vec::with_capacity(16),
            is_keyed: &|_| false,
        }
    }

    pub(super) fn require(&self, holds: bool) -> Verdict {
        if holds { Ok(()) } else { Err(self.pointer()) }
    }

    fn pointer(&self) -> String {
        let segment = |step: &Step<'_>| match step {
            Step::Field(name) => format!("/{}", name.replace('~', "~0").replace('/', "~1")),
            Step::Item(index) => format!("/{index}"),
        };
        self.path.iter().map(segment).collect()
    }

    /// Runs `check` on a field, unless that is ignored.
    pub(super) fn field(
        &mut self,
        name: &'a str,
        check: impl FnOnce(&mut Self) -> Verdict,
    ) -> Verdict {
        self.route.push(name);
        let verdict = self.descend(Step::Field(name), check);
        self.route.pop();
        verdict
    }

    pub(super) fn item(
        &mut self,
        index: usize,
        check: impl FnOnce(&mut Self) -> Verdict,
    ) -> Verdict {
        self.descend(Step::Item(index), check)
    }

    fn descend(&mut self, step: Step<'a>, check: impl FnOnce(&mut Self) -> Verdict) -> Verdict {
        self.path.push(step);
        let verdict = if !self.ignored.is_empty() && self.is_ignored() {
            Ok(())
        } else {
            check(self)
        };
        self.path.pop();
        verdict
    }

    fn is_ignored(&self) -> bool {
        let pointer = self.pointer();
        self.ignored.iter().any(|pattern| {
            let mut segments = pointer.split('/');
            pattern.split('/').all(|wanted| {
                segments
                    .next()
                    .is_some_and(|segment| wanted == "*" || wanted == segment)
            })
        })
    }

    /// Whether storing `sent` in place of `stored` would change nothing.
    pub(super) fn values(&mut self, sent: &'a Value, stored: Option<&'a Value>) -> Verdict {
        match (sent, stored) {
            (Value::Object(sent), Some(Value::Object(stored))) => self.objects(sent, stored),
            (Value::Object(sent), None) if !sent.is_empty() && !self.ignored.is_empty() => {
                self.objects(sent, &NONE)
            }
            (Value::Array(sent), Some(Value::Array(stored))) if sent.len() == stored.len() => {
                let mut pairs = sent.iter().zip(stored).enumerate();
                pairs.try_for_each(|(index, (sent, stored))| {
                    self.item(index, |at| at.values(sent, Some(stored)))
                })
            }
            // The server writes 2.0 as 2.
            (Value::Number(sent), Some(Value::Number(stored)))
                if sent.is_f64() != stored.is_f64() =>
            {
                self.require(
                    sent.as_f64() == stored.as_f64()
                        && sent.as_f64().is_some_and(|number| number.abs() < 1e15),
                )
            }
            _ => self.require(
                Some(sent) == stored
                    || self.built_in.is_some() && built_in::is_stored_as(&self.route, sent, stored),
            ),
        }
    }

    fn objects(&mut self, sent: &'a Map<String, Value>, stored: &'a Map<String, Value>) -> Verdict {
        for (name, value) in sent {
            // In here nothing tells a struct's null, which is dropped, from a map's, which becomes a zero value.
            let is_doubtful =
                value.is_null() && !stored.contains_key(name) && name != "creationTimestamp";
            self.field(name, |at| {
                at.require(!is_doubtful)
                    .and_then(|()| at.member(value, stored.get(name), stored))
            })?;
        }
        for (name, value) in stored.iter().filter(|(name, _)| !sent.contains_key(*name)) {
            self.field(name, |at| {
                at.require(at.built_in.is_some() && built_in::is_default(&at.route, value, stored))
            })?;
        }
        Ok(())
    }

    /// As [`values`](Self::values), for a field of `siblings`. The server treats some zero values as left out.
    pub(super) fn member(
        &mut self,
        sent: &'a Value,
        stored: Option<&'a Value>,
        siblings: &Map<String, Value>,
    ) -> Verdict {
        let defaulted = self.built_in.is_some()
            && built_in::counts_as_absent(&self.route, sent)
            && stored.is_some_and(|stored| built_in::is_default(&self.route, stored, siblings));
        if defaulted {
            Ok(())
        } else {
            self.values(sent, stored)
        }
    }
}

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    }
}
