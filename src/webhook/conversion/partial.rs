//! Converts content so that what is absent stays absent.
//!
//! To find what an apply removes, the API server strips the applier's fields from the object, required
//! ones too, and converts the rest to the version of each other manager and back. A field that
//! reappears on the way, even as `null` or `[]`, is never pruned.

use serde_json::{Value, json};

use super::{
    placeholders::complete,
    schema,
    typed::{Function, Version},
};

/// One direction between a spoke and the hub.
#[derive(Clone, Copy)]
pub(super) struct Leg<'a> {
    pub(super) from: &'a Version,
    pub(super) to: &'a Version,
    pub(super) function: &'a Function,
}

impl Leg<'_> {
    /// Converts `content`, which may lack any field. Fails with the reason if it does not fit its
    /// type, or if the function panics.
    pub(super) fn carry(&self, content: &Value) -> Result<Value, String> {
        if is_empty(content) {
            return Ok(json!({}));
        }
        let completed = complete(self.from, content).map_err(|misfit| misfit.describe())?;
        let full = (self.function)(&completed.first)?;
        let mut converted = full.clone();
        if let Some(second) = &completed.second
            && let Ok(other) = (self.function)(second)
        {
            keep_agreed(&mut converted, &other);
        }
        drop_blanks(&mut converted, Some(content), completed.second.is_some());

        // An object that is whole must mean at the other version just what the function returned.
        if !completed.is_partial && converted != full {
            let mut reread = (self.to.reread)(&converted);
            if reread.is_err() {
                converted = full.clone();
                drop_blanks(&mut converted, Some(content), false);
                reread = (self.to.reread)(&converted);
            }
            put_back(&mut converted, &full, &reread.unwrap_or_default());
        }
        if completed.is_partial {
            drop_items_without_keys(&mut converted, &self.to.schema);
        }
        copy_unknown(&mut converted, content, &completed.reread, &self.to.schema);
        Ok(converted)
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

/// Removes from `value` what differs in `other`. Returns `false` if nothing of it is left.
fn keep_agreed(value: &mut Value, other: &Value) -> bool {
    if value == other {
        return true;
    }
    match (value, other) {
        (Value::Object(fields), Value::Object(others)) => {
            fields.retain(|name, value| others.get(name).is_some_and(|it| keep_agreed(value, it)));
            !fields.is_empty()
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            let mut others = others.iter();
            items.retain_mut(|item| others.next().is_some_and(|it| keep_agreed(item, it)));
            !items.is_empty()
        }
        _ => false,
    }
}

/// Removes the fields that are `null`, and optionally those that are empty, unless `source` states a
/// field at the same place.
fn drop_blanks(value: &mut Value, source: Option<&Value>, drops_empty: bool) {
    match value {
        Value::Object(fields) => fields.retain(|name, value| {
            let source = source.and_then(|source| source.get(name));
            drop_blanks(value, source, drops_empty);
            match value {
                Value::Null => source.is_some_and(Value::is_null),
                _ => !drops_empty || !is_empty(value) || source.is_some_and(|it| !it.is_null()),
            }
        }),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                drop_blanks(item, source.and_then(|it| it.get(index)), drops_empty);
            }
        }
        _ => {}
    }
}

/// Gives `value` those fields of `full` back whose absence the Rust type has `reread` differently.
fn put_back(value: &mut Value, full: &Value, reread: &Value) {
    if full == reread {
        return;
    }
    match (value, full) {
        (Value::Object(fields), Value::Object(all)) => {
            for (name, whole) in all {
                if let Some(value) = fields.get_mut(name) {
                    put_back(value, whole, &reread[name]);
                } else if reread.get(name) != Some(whole) {
                    fields.insert(name.clone(), whole.clone());
                }
            }
        }
        (Value::Array(items), Value::Array(all)) if items.len() == all.len() => {
            for (index, (item, whole)) in items.iter_mut().zip(all).enumerate() {
                put_back(item, whole, &reread[index]);
            }
        }
        (value, _) => *value = full.clone(),
    }
}

/// The API server refuses an item of a keyed list that lacks a key with no default.
fn drop_items_without_keys(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                drop_items_without_keys(value, schema::field(schema, name));
            }
        }
        Value::Array(items) => {
            let mut keys = schema::list_keys(schema);
            keys.retain(|key| schema::field(&schema["items"], key)["default"].is_null());
            items.retain(|item| keys.iter().all(|key| item.get(key).is_some()));
            for item in items {
                drop_items_without_keys(item, &schema["items"]);
            }
        }
        _ => {}
    }
}

/// Copies the fields of `source` that its Rust type has not `reread`, wherever the target's `schema`
/// preserves unknown fields at the same place.
fn copy_unknown(value: &mut Value, source: &Value, reread: &Value, schema: &Value) {
    match (value, source) {
        (Value::Object(fields), Value::Object(stated)) if schema.is_object() => {
            for (name, source) in stated {
                let inner = schema::field(schema, name);
                match (fields.get_mut(name), reread.get(name)) {
                    (Some(value), Some(reread)) => copy_unknown(value, source, reread, inner),
                    (None, None) if inner.is_null() && schema::preserves_unknown_fields(schema) => {
                        fields.insert(name.clone(), source.clone());
                    }
                    _ => {}
                }
            }
        }
        (Value::Array(items), Value::Array(stated)) if items.len() == stated.len() => {
            for (index, (item, source)) in items.iter_mut().zip(stated).enumerate() {
                // Only an item that the function has left as it was is known to be the same item.
                let is_same = |(name, value): (&String, &Value)| reread[index][name] == *value;
                if item.as_object().is_some_and(|it| it.iter().all(is_same)) {
                    copy_unknown(item, source, &reread[index], &schema["items"]);
                }
            }
        }
        _ => {}
    }
}
