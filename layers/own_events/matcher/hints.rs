//! The parts of a CRD's schema that decide whether an apply changes a custom resource.

use std::cell::Cell;

use foldhash::HashMap;
use serde_json::Value;

/// What a comparison knows of a custom resource's schema.
#[derive(Clone, Copy)]
pub(super) enum Schema<'a> {
    /// Whatever would take a schema to prove counts as a difference.
    Unknown,
    /// Whatever would take a schema to prove counts as a match, and sets the flag. A difference is
    /// then one that no schema could explain.
    Assumed(&'a Cell<bool>),
    Known(&'a Hints),
}

/// How an apply treats one field and those below it. A list stands for its items too.
#[derive(Debug, Default)]
pub(in super::super) struct Hints {
    pub(super) is_atomic: bool,
    /// Whether the field is a list that an apply merges item by item.
    pub(super) is_merged_list: bool,
    /// The value that the API server fills in if the field is missing.
    pub(super) default: Option<Value>,
    fields: HashMap<String, Hints>,
    /// The hints for every value of a map.
    values: Option<Box<Hints>>,
}

impl Hints {
    /// Picks the hints out of an OpenAPI v3 schema.
    pub(in super::super) fn of(schema: &Value) -> Self {
        let mut contents = schema;
        while let Some(items) = contents.get("items") {
            contents = items;
        }
        let mut fields = HashMap::default();
        for (name, field) in contents["properties"].as_object().into_iter().flatten() {
            let hints = Self::of(field);
            if !hints.is_empty() {
                fields.insert(name.clone(), hints);
            }
        }
        // A default fills in a missing field, but never a missing key of a map.
        let values = contents.get("additionalProperties").map(|values| Self {
            default: None,
            ..Self::of(values)
        });
        Self {
            is_atomic: schema["x-kubernetes-map-type"] == "atomic",
            is_merged_list: matches!(
                schema["x-kubernetes-list-type"].as_str(),
                Some("set" | "map")
            ),
            default: schema.get("default").cloned(),
            fields,
            values: values.filter(|hints| !hints.is_empty()).map(Box::new),
        }
    }

    fn is_empty(&self) -> bool {
        let has_own = self.is_atomic || self.is_merged_list || self.default.is_some();
        !has_own && self.fields.is_empty() && self.values.is_none()
    }

    /// Returns the hints for the field that `field_path` leads to, if there are any.
    pub(super) fn at(&self, field_path: &[&str]) -> Option<&Self> {
        let mut hints = self;
        for name in field_path {
            hints = hints.fields.get(*name).or(hints.values.as_deref())?;
        }
        Some(hints)
    }
}
