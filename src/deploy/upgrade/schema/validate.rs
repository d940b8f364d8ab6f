//! Finds the values of an object that a schema does not allow.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{
    BOUNDS, Fault, LIST_KEYS, LIST_TYPE, Path, Severity, elements, has_new_rule, rules,
    text::{Patterns, has_format},
    type_of,
};

/// Returns what `schema` has against `value`, which has been pruned and given its defaults.
pub(super) fn faults(
    schema: &Value,
    patterns: &Patterns,
    value: &Value,
    path: &Path<'_>,
) -> Vec<Fault> {
    let mut validation = Validation {
        patterns,
        faults: Vec::new(),
    };
    validation.check(schema, value, path);
    validation.faults
}

struct Validation<'a> {
    patterns: &'a Patterns,
    faults: Vec<Fault>,
}

impl Validation<'_> {
    fn fail(&mut self, path: &Path<'_>, does: &str) {
        self.faults.push(path.fault(Severity::Failure, does));
    }

    fn check(&mut self, schema: &Value, value: &Value, path: &Path<'_>) {
        if !schema.is_object() || value.is_null() && schema["nullable"] == true {
            return;
        }
        if let Some(wanted) = type_of(schema)
            && !has_type(value, wanted)
        {
            return self.fail(path, &format!("is not of the type {wanted}"));
        }
        let allowed = elements(schema, "enum");
        let is_value =
            |one: &Value| one == value || one.is_number() && one.as_f64() == value.as_f64();
        if !allowed.is_empty() && !allowed.iter().any(is_value) {
            self.fail(path, "has a value that the enum does not list");
        }
        for bound in BOUNDS.iter().filter(|bound| bound.is_broken(schema, value)) {
            self.fail(path, &format!("breaks the {}", bound.describe(schema)));
        }
        if let Some((number, factor)) = value.as_f64().zip(schema["multipleOf"].as_f64()) {
            let quotient = number / factor;
            if (quotient - quotient.round()).abs() > 1e-9 {
                self.fail(path, &format!("is not a multiple of {factor}"));
            }
        }
        for rule in rules(schema) {
            self.faults
                .push(path.fault(Severity::Unjudged, &has_new_rule(rule)));
        }
        self.check_alternatives(schema, value, path);
        match value {
            Value::String(text) => self.check_text(schema, text, path),
            Value::Array(items) => self.check_items(schema, items, path),
            Value::Object(fields) => self.check_fields(schema, fields, path),
            _ => {}
        }
    }

    fn check_text(&mut self, schema: &Value, text: &str, path: &Path<'_>) {
        for keyword in ["pattern", "format"] {
            let Some(wanted) = schema[keyword].as_str() else {
                continue;
            };
            let fits = match keyword {
                "pattern" => self.patterns.matches(wanted, text),
                _ => has_format(wanted, text),
            };
            match fits {
                Some(true) => {}
                Some(false) => self.fail(path, &format!("does not fit the {keyword} `{wanted}`")),
                None => {
                    let does =
                        format!("has the {keyword} `{wanted}`, which this check cannot evaluate");
                    self.faults.push(path.fault(Severity::Unjudged, &does));
                }
            }
        }
    }

    fn check_items(&mut self, schema: &Value, items: &[Value], path: &Path<'_>) {
        let mut seen = HashSet::new();
        for (index, item) in items.iter().enumerate() {
            let path = Path::Item(path, index);
            self.check(&schema["items"], item, &path);
            let (identity, does) = match schema[LIST_TYPE].as_str() {
                Some("set") => (item.clone(), "repeats an earlier item of a set"),
                Some("map") => {
                    let keys = elements(schema, LIST_KEYS).iter().filter_map(Value::as_str);
                    let values: Vec<&Value> = keys.map(|key| &item[key]).collect();
                    (json!(values), "repeats the keys of an earlier item")
                }
                _ => continue,
            };
            if !seen.insert(identity) {
                self.fail(&path, does);
            }
        }
    }

    fn check_fields(&mut self, schema: &Value, fields: &Map<String, Value>, path: &Path<'_>) {
        for name in elements(schema, "required")
            .iter()
            .filter_map(Value::as_str)
        {
            if !fields.contains_key(name) {
                self.fail(&Path::Field(path, name), "is required but missing");
            }
        }
        for (name, value) in fields {
            match schema["properties"].get(name) {
                Some(property) => self.check(property, value, &Path::Field(path, name)),
                None if path.is_reserved(schema, name) => {}
                None => self.check(
                    &schema["additionalProperties"],
                    value,
                    &Path::Entry(path, name),
                ),
            }
        }
    }

    fn check_alternatives(&mut self, schema: &Value, value: &Value, path: &Path<'_>) {
        for part in elements(schema, "allOf") {
            self.check(part, value, path);
        }
        for (keyword, alternatives, fitting) in [
            ("anyOf", elements(schema, "anyOf"), 1..=usize::MAX),
            ("oneOf", elements(schema, "oneOf"), 1..=1),
            (
                "not",
                schema.get("not").map_or(&[][..], std::slice::from_ref),
                0..=0,
            ),
        ] {
            let mut count = 0;
            let mut doubts = Vec::new();
            for alternative in alternatives {
                let found = faults(alternative, self.patterns, value, path);
                if found
                    .iter()
                    .all(|fault| fault.severity != Severity::Failure)
                {
                    count += 1;
                    doubts.extend(found);
                }
            }
            if !alternatives.is_empty() && doubts.is_empty() && !fitting.contains(&count) {
                self.fail(path, &format!("does not satisfy its `{keyword}`"));
            }
            self.faults.extend(doubts);
        }
    }
}

fn has_type(value: &Value, wanted: &str) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(_) => wanted == "boolean",
        Value::Number(number) => {
            let is_whole = number.as_f64().is_some_and(|number| number.fract() == 0.0);
            wanted == "number" || is_whole && wanted.starts_with("integer")
        }
        Value::String(_) => wanted.ends_with("string"),
        Value::Array(_) => wanted == "array",
        Value::Object(_) => wanted == "object",
    }
}
