//! Compares two structural schemas, and applies one to an object as the API server does.
//!
//! A schema is kept as JSON, in which a keyword that is absent reads as `null`. No I/O happens here.

mod diff;
mod prune;
#[cfg(test)]
mod tests;
mod text;
mod validate;

use serde_json::Value;

use super::Severity;
pub(super) use diff::diff;
use text::Patterns;

const PRESERVES_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";

/// The schema of one version of a CRD.
pub(crate) struct Schema {
    root: Value,
    patterns: Patterns,
}

/// Something that a schema has against one field of an object. It never quotes the field's value.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Fault {
    pub(super) severity: Severity,
    /// A sentence that is the same for every object with this fault.
    pub(super) cause: String,
    /// The path of the field in this object.
    pub(super) field: String,
}

impl Schema {
    pub(crate) fn new(root: Value) -> Self {
        Self {
            root,
            patterns: Patterns::default(),
        }
    }

    /// Fills in the defaults of `object`, and says why the API server would refuse or prune it, if it
    /// would.
    #[cfg(all(feature = "testkit", feature = "webhook"))]
    pub(crate) fn objection(&self, object: &mut Value) -> Option<String> {
        let mut faults = self.admit(object, self).into_iter();
        let fault = faults.find(|fault| fault.severity == Severity::Failure)?;
        Some(fault.cause)
    }

    /// Prunes `object`, fills in its defaults and validates it. To lose a field is no fault if it
    /// holds only the default that `installed` gives it.
    pub(super) fn admit(&self, object: &mut Value, installed: &Self) -> Vec<Fault> {
        let mut faults = Vec::new();
        prune::prune_and_default(
            &self.root,
            &installed.root,
            object,
            &Path::Root,
            &mut faults,
        );
        faults.extend(validate::faults(
            &self.root,
            &self.patterns,
            object,
            &Path::Root,
        ));
        faults
    }
}

/// The way from the root of an object to one of its values.
#[derive(Clone, Copy)]
enum Path<'a> {
    Root,
    /// A field that the schema names.
    Field(&'a Self, &'a str),
    /// An entry of a map, or a field that the schema does not name.
    Entry(&'a Self, &'a str),
    Item(&'a Self, usize),
}

impl Path<'_> {
    /// Returns the path with wildcards for keys and indexes, as in `spec.ports[*].name`.
    fn general(&self) -> String {
        match self {
            Self::Root => "the object".into(),
            _ => format!("`{}`", self.spell(false)),
        }
    }

    fn spell(&self, is_exact: bool) -> String {
        let (parent, name) = match *self {
            Self::Root => return String::new(),
            Self::Item(list, index) if is_exact => return format!("{}[{index}]", list.spell(true)),
            Self::Item(list, _) => return format!("{}[*]", list.spell(false)),
            Self::Entry(parent, _) if !is_exact => (parent, "*"),
            Self::Field(parent, name) | Self::Entry(parent, name) => (parent, name),
        };
        match parent {
            Self::Root => name.into(),
            _ => format!("{}.{name}", parent.spell(is_exact)),
        }
    }

    /// Returns the fault that the value here `does` something, such as "must be a string".
    fn fault(&self, severity: Severity, does: &str) -> Fault {
        Fault {
            severity,
            cause: format!("{} {does}", self.general()),
            field: self.spell(true),
        }
    }

    /// Returns `true` if `name` is one of the fields here that the API server itself defines.
    fn is_reserved(&self, schema: &Value, name: &str) -> bool {
        let is_resource = matches!(self, Self::Root) || schema[EMBEDDED] == true;
        is_resource && matches!(name, "apiVersion" | "kind" | "metadata")
    }
}

/// Returns the elements of a keyword whose value is an array.
fn elements<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

/// Returns the schema of the field `name`, or `None` if `schema` does not provide for that field.
fn schema_of_field<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    let any = schema.get("additionalProperties");
    schema["properties"]
        .get(name)
        .or(any.filter(|any| **any != false))
}

/// Returns the CEL rules of `schema` itself.
fn rules(schema: &Value) -> impl Iterator<Item = &str> {
    let rules = elements(schema, "x-kubernetes-validations").iter();
    rules.filter_map(|rule| rule["rule"].as_str())
}

/// Says that a field has `rule`. The diff and the validation use the same words, so that the report
/// has one entry for the rule.
fn has_new_rule(rule: &str) -> String {
    let rule = Vec::from_iter(rule.split_whitespace()).join(" ");
    format!("has the new CEL rule `{rule}`, which this check cannot evaluate")
}

/// Returns the type that `schema` asks for, or `None` if it takes any.
fn type_of(schema: &Value) -> Option<&str> {
    if schema[INT_OR_STRING] == true {
        return Some("integer or string");
    }
    schema["type"].as_str()
}

/// A keyword that limits a number or a size.
struct Bound {
    keyword: &'static str,
    is_upper: bool,
    /// The keyword that makes the limit itself invalid. It is empty for a size.
    exclusive: &'static str,
    /// Returns what is limited, or `None` if the keyword does not apply to the value.
    measure: fn(&Value) -> Option<f64>,
}

const BOUNDS: [Bound; 8] = {
    const fn bound(
        keyword: &'static str,
        is_upper: bool,
        exclusive: &'static str,
        measure: fn(&Value) -> Option<f64>,
    ) -> Bound {
        Bound {
            keyword,
            is_upper,
            exclusive,
            measure,
        }
    }
    let length = |value: &Value| Some(value.as_str()?.chars().count() as f64);
    let items = |value: &Value| Some(value.as_array()?.len() as f64);
    let fields = |value: &Value| Some(value.as_object()?.len() as f64);
    [
        bound("minimum", false, "exclusiveMinimum", Value::as_f64),
        bound("maximum", true, "exclusiveMaximum", Value::as_f64),
        bound("minLength", false, "", length),
        bound("maxLength", true, "", length),
        bound("minItems", false, "", items),
        bound("maxItems", true, "", items),
        bound("minProperties", false, "", fields),
        bound("maxProperties", true, "", fields),
    ]
};

impl Bound {
    /// Returns how strict `schema` is, as a pair that is greater for a stricter limit.
    fn strictness(&self, schema: &Value) -> Option<(f64, bool)> {
        let limit = schema[self.keyword].as_f64()?;
        let is_size = self.exclusive.is_empty();
        if is_size && !self.is_upper && limit == 0.0 {
            return None;
        }
        Some((self.signed(limit), schema[self.exclusive] == true))
    }

    fn is_broken(&self, schema: &Value, value: &Value) -> bool {
        let both = self.strictness(schema).zip((self.measure)(value));
        both.is_some_and(|(strictness, measured)| strictness > (self.signed(measured), false))
    }

    fn signed(&self, number: f64) -> f64 {
        if self.is_upper { -number } else { number }
    }

    /// Returns words such as "maxLength of 63".
    fn describe(&self, schema: &Value) -> String {
        let limit = schema[self.keyword].as_f64().unwrap_or_default();
        let exclusive = if schema[self.exclusive] == true {
            " (exclusive)"
        } else {
            ""
        };
        format!("{} of {limit}{exclusive}", self.keyword)
    }
}
