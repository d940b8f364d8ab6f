//! Drops the fields that a schema does not know, and fills in its defaults.

use serde_json::{Map, Value};

use super::{Fault, PRESERVES_UNKNOWN, Path, Severity, schema_of_field, type_of};

/// Changes `value` as the API server does when it reads it under `schema`, and adds a fault for each
/// field whose data is lost. `installed` is the schema that the same place has now.
pub(super) fn prune_and_default(
    schema: &Value,
    installed: &Value,
    value: &mut Value,
    path: &Path<'_>,
    lost: &mut Vec<Fault>,
) {
    walk(schema, installed, false, value, path, lost);
}

/// `is_preserved` says that `value` is an item of a list that preserves unknown fields.
fn walk(
    schema: &Value,
    installed: &Value,
    is_preserved: bool,
    value: &mut Value,
    path: &Path<'_>,
    lost: &mut Vec<Fault>,
) {
    if value.is_null()
        && schema["nullable"] != true
        && let Some(default) = schema.get("default")
    {
        *value = default.clone();
    }
    let is_preserved = is_preserved || schema[PRESERVES_UNKNOWN] == true;
    // A value of the wrong type is left for the validation to report.
    match (value, type_of(schema)) {
        (Value::Object(fields), None | Some("object")) => {
            walk_fields(schema, installed, is_preserved, fields, path, lost);
        }
        (Value::Array(items), None | Some("array")) => {
            for (index, item) in items.iter_mut().enumerate() {
                let path = Path::Item(path, index);
                walk(
                    &schema["items"],
                    &installed["items"],
                    is_preserved,
                    item,
                    &path,
                    lost,
                );
            }
        }
        _ => {}
    }
}

fn walk_fields(
    schema: &Value,
    installed: &Value,
    is_preserved: bool,
    fields: &mut Map<String, Value>,
    path: &Path<'_>,
    lost: &mut Vec<Fault>,
) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if let Some(default) = property.get("default") {
            fields.entry(name).or_insert_with(|| default.clone());
        }
    }
    fields.retain(|name, value| {
        if path.is_reserved(schema, name) {
            return true;
        }
        let is_named = |schema: &Value| schema["properties"].get(name).is_some();
        let path = if is_named(schema) || is_named(installed) {
            Path::Field(path, name)
        } else {
            Path::Entry(path, name)
        };
        let installed = schema_of_field(installed, name).unwrap_or(&Value::Null);
        if let Some(schema) = schema_of_field(schema, name) {
            walk(schema, installed, false, value, &path, lost);
            return !value.is_null() || schema["nullable"] == true || schema.is_boolean();
        }
        if !is_preserved && !value.is_null() && !is_default(installed, value) {
            let does = "is not in the new schema, so its data would be lost";
            lost.push(path.fault(Severity::Failure, does));
        }
        is_preserved
    });
}

/// Returns `true` if `schema` gives `value` to an object that lacks the field. Nobody could remove
/// such a value before the upgrade.
fn is_default(schema: &Value, value: &Value) -> bool {
    let Some(mut default) = schema.get("default").cloned() else {
        return false;
    };
    let path = Path::Field(&Path::Root, "");
    prune_and_default(schema, &Value::Null, &mut default, &path, &mut Vec::new());
    default == *value
}
