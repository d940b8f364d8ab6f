//! Compares a JSON value that a write replaces as a whole with the value that is stored, and keeps
//! track of the path to the first difference.

use std::sync::LazyLock;

use serde_json::{Map, Number, Value};

use super::{
    built_in,
    hints::{Hints, Schema},
};

/// The metadata fields that identify an object or that the API server maintains. A write cannot
/// change them, and no field manager owns them.
pub(super) const UNMANAGED_METADATA: [&str; 10] = [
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

/// The fields of a JSON object.
pub(super) type Fields = Map<String, Value>;

/// An empty JSON object, which stands in for an object that is missing.
pub(super) static NO_FIELDS: LazyLock<Fields> = LazyLock::new(Map::new);

/// The result of a comparison: `Ok` for a match, or else the JSON pointer of the first difference.
pub(super) type Verdict = Result<(), String>;

/// The settings of one comparison of a request with a stored object, and the place in the object
/// that the comparison has reached.
pub(super) struct Comparison<'a> {
    /// The JSON pointers at and below which differences are ignored. `*` matches any one segment.
    pub(super) ignored: &'a [String],
    /// The name of the object's kind, if the comparison should allow for the ways in which the API
    /// server defaults and normalises built-in kinds.
    pub(super) built_in_kind: Option<&'a str>,
    pub(super) schema: Schema<'a>,
    /// The fields and list indexes that lead from the root of the object to the current value.
    pub(super) steps: Vec<Step<'a>>,
    /// The names of the fields that lead from the root of the object to the current value, without
    /// list indexes. An example is `["spec", "ports", "protocol"]`.
    pub(super) field_path: Vec<&'a str>,
    /// Returns `true` if some field manager owns individual items of the list at a field path.
    pub(super) is_keyed_list: &'a dyn Fn(&[&str]) -> bool,
}

/// One segment of a JSON pointer: the name of a field, or the index of a list item.
pub(super) enum Step<'a> {
    Field(&'a str),
    Item(usize),
}

impl<'a> Comparison<'a> {
    pub(super) fn new(ignored: &'a [String], built_in_kind: Option<&'a str>) -> Self {
        Self {
            ignored,
            built_in_kind,
            schema: Schema::Unknown,
            steps: Vec::with_capacity(16),
            field_path: Vec::with_capacity(16),
            is_keyed_list: &|_| false,
        }
    }

    pub(super) fn is_built_in(&self) -> bool {
        self.built_in_kind.is_some()
    }

    /// Reports a difference at the current value.
    pub(super) fn differs(&self) -> Verdict {
        Err(self.pointer())
    }

    /// Reports a difference at the current value unless `is_match` is `true`.
    pub(super) fn require(&self, is_match: bool) -> Verdict {
        if is_match { Ok(()) } else { self.differs() }
    }

    /// Returns the JSON pointer of the current value, escaped as RFC 6901 requires.
    fn pointer(&self) -> String {
        let segment = |step: &Step<'_>| match step {
            Step::Field(name) => format!("/{}", name.replace('~', "~0").replace('/', "~1")),
            Step::Item(index) => format!("/{index}"),
        };
        self.steps.iter().map(segment).collect()
    }

    /// Runs `check` with the field `name` as the current value. An ignored field always matches.
    pub(super) fn in_field(
        &mut self,
        name: &'a str,
        check: impl FnOnce(&mut Self) -> Verdict,
    ) -> Verdict {
        self.field_path.push(name);
        let verdict = self.descend(Step::Field(name), check);
        self.field_path.pop();
        verdict
    }

    /// Runs `check` with the item at `index` as the current value. An ignored item always matches.
    pub(super) fn in_item(
        &mut self,
        index: usize,
        check: impl FnOnce(&mut Self) -> Verdict,
    ) -> Verdict {
        self.descend(Step::Item(index), check)
    }

    fn descend(&mut self, step: Step<'a>, check: impl FnOnce(&mut Self) -> Verdict) -> Verdict {
        self.steps.push(step);
        let verdict = if self.is_ignored() {
            Ok(())
        } else {
            check(self)
        };
        self.steps.pop();
        verdict
    }

    /// Returns `true` if the current value is at or below one of the ignored paths.
    fn is_ignored(&self) -> bool {
        // Usually no path is ignored, and building the pointer of every value would be wasteful.
        if self.ignored.is_empty() {
            return false;
        }
        let pointer = self.pointer();
        self.ignored
            .iter()
            .any(|pattern| is_at_or_below(&pointer, pattern))
    }

    /// Checks that replacing `stored` with `sent` would change nothing. `stored` is `None` if the
    /// stored object lacks the value.
    pub(super) fn compare_values(&mut self, sent: &'a Value, stored: Option<&'a Value>) -> Verdict {
        match (sent, stored) {
            (Value::Object(sent), Some(Value::Object(stored))) => {
                self.compare_objects(sent, stored)
            }
            // An object that is not stored still matches if everything in it is ignored.
            (Value::Object(sent), None) if !sent.is_empty() && !self.ignored.is_empty() => {
                self.compare_objects(sent, &NO_FIELDS)
            }
            (Value::Array(sent), Some(Value::Array(stored))) if sent.len() == stored.len() => {
                for (index, (sent, stored)) in sent.iter().zip(stored).enumerate() {
                    self.in_item(index, |this| this.compare_values(sent, Some(stored)))?;
                }
                Ok(())
            }
            (Value::Number(sent), Some(Value::Number(stored)))
                if sent.is_f64() != stored.is_f64() =>
            {
                self.require(are_equal_as_floats(sent, stored))
            }
            _ if Some(sent) == stored => Ok(()),
            _ => self.require(
                self.is_built_in() && built_in::is_stored_as(&self.field_path, sent, stored),
            ),
        }
    }

    /// Checks that replacing the object `stored` with the object `sent` would change nothing.
    fn compare_objects(&mut self, sent: &'a Fields, stored: &'a Fields) -> Verdict {
        for (name, value) in sent {
            // The API server drops a null field of a struct, but stores a null entry of a map as a
            // zero value. Inside a value that is replaced as a whole we cannot tell a struct from a
            // map, so a null that is not stored counts as a difference. The exception is
            // `creationTimestamp`, which is known to be a field of a struct.
            let is_ambiguous_null =
                value.is_null() && !stored.contains_key(name) && name != "creationTimestamp";
            self.in_field(name, |this| {
                this.require(!is_ambiguous_null)?;
                this.compare_field_values(value, stored.get(name), stored)
            })?;
        }
        // The write removes each stored field that is not sent, unless the API server would fill in
        // the same value again as a default.
        for (name, value) in stored {
            if !sent.contains_key(name) {
                self.in_field(name, |this| this.require_default(value, stored))?;
            }
        }
        Ok(())
    }

    /// Checks that the API server would fill in `value` if the current field were missing. `siblings`
    /// is the stored object that contains the field.
    fn require_default(&mut self, value: &'a Value, siblings: &Fields) -> Verdict {
        match self.schema {
            Schema::Unknown => self.require(
                self.is_built_in() && built_in::is_default(&self.field_path, value, siblings),
            ),
            Schema::Assumed(has_assumed) => {
                has_assumed.set(true);
                Ok(())
            }
            Schema::Known(hints) => {
                let hints = hints.at(&self.field_path);
                match hints.and_then(|hints| hints.default.as_ref()) {
                    // The fields of a default get their own defaults in turn.
                    Some(default) => self.compare_values(default, Some(value)),
                    None => self.differs(),
                }
            }
        }
    }

    /// Returns `true` if a custom resource's schema gives the current field the `property`.
    pub(super) fn schema_says(&self, property: fn(&Hints) -> bool) -> bool {
        match self.schema {
            Schema::Unknown => false,
            Schema::Assumed(has_assumed) => {
                has_assumed.set(true);
                true
            }
            Schema::Known(hints) => hints.at(&self.field_path).is_some_and(property),
        }
    }

    /// Checks that setting a field to `sent` would leave it with the value `stored`. `siblings` is
    /// the stored object that contains the field.
    ///
    /// In built-in kinds, the API server treats some zero values as omitted and replaces them with
    /// a default. Such a zero value therefore matches a stored default.
    pub(super) fn compare_field_values(
        &mut self,
        sent: &'a Value,
        stored: Option<&'a Value>,
        siblings: &Fields,
    ) -> Verdict {
        if self.is_built_in()
            && built_in::counts_as_absent(&self.field_path, sent)
            && let Some(stored) = stored
            && built_in::is_default(&self.field_path, stored, siblings)
        {
            return Ok(());
        }
        self.compare_values(sent, stored)
    }
}

/// Returns `true` if the JSON pointer `pointer` starts with the segments of `pattern`, in which `*`
/// matches any one segment.
fn is_at_or_below(pointer: &str, pattern: &str) -> bool {
    let mut segments = pointer.split('/');
    pattern.split('/').all(|wanted| {
        segments
            .next()
            .is_some_and(|segment| wanted == "*" || wanted == segment)
    })
}

/// Compares an integer with a float, which is needed because the API server writes `2.0` as `2`.
/// Very large numbers never count as equal, since converting them to `f64` may round them.
fn are_equal_as_floats(sent: &Number, stored: &Number) -> bool {
    let is_exact = sent.as_f64().is_some_and(|number| number.abs() < 1e15);
    is_exact && sent.as_f64() == stored.as_f64()
}

/// Returns `true` for null, an empty list and an empty object.
pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    }
}
