//! Draws edits of a primary's spec from the schema of its CRD.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::testkit::samples::Sampler;

/// How often a draw is repeated if it changes nothing, or is the same as an earlier one.
const ATTEMPTS: usize = 32;

/// The chance that an edit of an optional field removes it.
const REMOVAL_CHANCE: f64 = 0.25;

/// A change of one field, as two JSON merge patches.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Edit {
    /// The field's path, such as `spec.storage.size`.
    pub(super) path: String,
    pub(super) patch: Value,
    pub(super) undo: Value,
}

/// A field that an edit can change as a whole.
struct Field<'a> {
    path: Vec<&'a str>,
    schema: &'a Value,
    value: &'a Value,
    is_required: bool,
}

/// Returns up to `count` different edits of `object`, which fits `schema`. The fields take turns, so
/// each is edited once before any is edited twice. Those for which `is_fixed` is true are left out.
pub(super) fn draw(
    schema: &Value,
    object: &Value,
    seed: u64,
    count: usize,
    is_fixed: impl Fn(&str) -> bool,
) -> Vec<Edit> {
    let mut fields = Vec::new();
    let spec = &schema["properties"]["spec"];
    collect_fields(&["spec"], spec, &object["spec"], &mut fields);
    fields.retain(|field| !is_fixed(&field.path.join(".")));
    let mut rng = Rng::with_seed(seed);
    rng.shuffle(&mut fields);

    let mut edits = Vec::new();
    while edits.len() < count && !fields.is_empty() {
        // A field that gives no new edit has few values, and all of them have been drawn.
        fields.retain(|field| {
            let mut drawn = (0..ATTEMPTS).filter_map(|_| field.draw(&mut rng));
            let edit = drawn.find(|edit| !edits.contains(edit));
            edit.map(|edit| edits.push(edit)).is_some()
        });
    }
    edits.truncate(count);
    edits
}

/// Adds the fields of the section at `path`. A section that is absent counts as one field.
fn collect_fields<'a>(
    path: &[&'a str],
    section: &'a Value,
    values: &'a Value,
    fields: &mut Vec<Field<'a>>,
) {
    let required = section["required"].as_array();
    for (name, schema) in section["properties"].as_object().into_iter().flatten() {
        let path = [path, &[name.as_str()]].concat();
        let value = &values[name];
        if value.is_object() && schema["properties"].is_object() {
            collect_fields(&path, schema, value, fields);
        } else {
            fields.push(Field {
                path,
                schema,
                value,
                is_required: required.is_some_and(|names| names.contains(&json!(name))),
            });
        }
    }
}

impl Field<'_> {
    fn draw(&self, rng: &mut Rng) -> Option<Edit> {
        let drawn = if !self.is_required && rng.f64() < REMOVAL_CHANCE {
            Value::Null
        } else {
            Sampler::new(rng.u64(..)).draw(self.schema)?
        };
        (drawn != *self.value).then(|| Edit {
            path: self.path.join("."),
            patch: self.at_path(merge_patch(self.value, &drawn)),
            undo: self.at_path(merge_patch(&drawn, self.value)),
        })
    }

    fn at_path(&self, value: Value) -> Value {
        let names = self.path.iter().rev();
        names.fold(value, |inner, name| json!({*name: inner}))
    }
}

/// Returns the JSON merge patch that turns `from` into `to`.
fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (from, to) else {
        return to.clone();
    };
    let mut patch = Map::new();
    for name in old.keys().chain(new.keys()) {
        patch.insert(name.clone(), merge_patch(&from[name], &to[name]));
    }
    patch.into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn schema() -> Value {
        let section = json!({"type": "object", "required": ["size"],
            "properties": {"size": {"type": "integer", "minimum": 1}}});
        json!({"properties": {"spec": {"required": ["tls"], "properties": {
            "tls": {"type": "boolean"},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
            "storage": section,
            "cache": section,
        }}}})
    }

    fn object() -> Value {
        json!({"spec": {"tls": true, "labels": {"a": "b"}, "storage": {"size": 3}}})
    }

    #[test]
    fn each_edit_changes_the_object_and_is_undone_exactly() {
        for seed in 0..50 {
            let edits = draw(&schema(), &object(), seed, 12, |_| false);
            assert_eq!(edits, draw(&schema(), &object(), seed, 12, |_| false));
            let first = BTreeSet::from_iter(edits[..4].iter().map(|edit| &edit.path));
            assert_eq!((edits.len(), first.len()), (12, 4));
            for edit in edits {
                let mut edited = object();
                json_patch::merge(&mut edited, &edit.patch);
                assert_ne!(edited, object());
                assert!(edited["spec"]["storage"]["size"].as_i64() >= Some(1));
                json_patch::merge(&mut edited, &edit.undo);
                assert_eq!(edited, object(), "{edit:?}");
            }
        }
    }

    #[test]
    fn a_field_with_few_values_gives_few_edits() {
        let edits = draw(&schema(), &object(), 0, 12, |path| path != "spec.tls");
        let patches = Vec::from_iter(edits.into_iter().map(|edit| edit.patch));
        assert_eq!(patches, [json!({"spec": {"tls": false}})]);
    }
}
