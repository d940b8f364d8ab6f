//! The stateless proof that an apply is needless: our manager owns exactly the fields that are sent, and each has the
//! value that is sent. It walks the request, the stored object and our `managedFields` entry together.
//!
//! In that entry `f:name` is a field, `k:{..}` an item of a keyed list, `v:..` a member of a set, and `.` the parent
//! itself. A node with nothing below it is owned whole.

use std::collections::{HashMap, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};

use super::{
    built_in,
    compare::{BOOKKEEPING, Comparison, Verdict},
};

type Fields = Map<String, Value>;

/// `ours` is the set of fields that our manager has applied, and `all` are those of every manager.
pub(super) fn compare<'a>(
    mut at: Comparison<'_>,
    sent: &Value,
    stored: Value,
    ours: Option<&Value>,
    all: impl Iterator<Item = &'a Value>,
) -> Verdict {
    all.for_each(|fields| find_keyed_lists(fields, &mut Vec::new(), &mut at.keyed));
    let mut sent = sent.as_object().cloned().unwrap_or_default();
    if let Some(Value::Object(metadata)) = sent.get_mut("metadata") {
        metadata.retain(|name, _| !BOOKKEEPING.contains(&name.as_str()));
    }
    sent.retain(|name, value| {
        !(name == "apiVersion" || name == "kind" || name == "metadata" && super::compare::is_empty(value))
    });

    let Value::Object(mut stored) = stored else { return at.require(false) };
    if at.built_in == Some("Secret") {
        restore_string_data(&mut stored);
    }
    fields(&mut at, &sent, &stored, ours.and_then(Value::as_object).unwrap_or(&Fields::new()))
}

fn find_keyed_lists(owned: &Value, route: &mut Vec<String>, found: &mut HashSet<Vec<String>>) {
    for (key, below) in owned.as_object().into_iter().flatten().filter(|(key, _)| *key != ".") {
        let depth = route.len();
        match key.strip_prefix("f:") {
            Some(name) => route.push(name.into()),
            None if found.contains(route) => {}
            None => _ = found.insert(route.clone()),
        }
        find_keyed_lists(below, route, found);
        route.truncate(depth);
    }
}

/// `stringData` is owned under that name, and stored encoded in `data`.
fn restore_string_data(secret: &mut Fields) {
    let decode = |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok();
    let data = secret.get("data").and_then(Value::as_object).into_iter().flatten();
    let text: Value = data.filter_map(|(key, value)| Some((key.clone(), Value::from(decode(value)?)))).collect();
    secret.insert("stringData".into(), text);
}

/// An object whose fields are owned one by one.
fn fields(at: &mut Comparison<'_>, sent: &Fields, stored: &Fields, owned: &Fields) -> Verdict {
    for (name, value) in sent {
        let owned = owned.get(&format!("f:{name}")).and_then(Value::as_object);
        at.field(name, |at| field(at, value, stored.get(name), stored, owned))?;
    }
    for (key, below) in owned.iter().filter(|(key, _)| *key != ".") {
        match key.strip_prefix("f:") {
            Some(name) if sent.contains_key(name) => {}
            // Ours and no longer sent, so the apply would remove it.
            Some(name) => at.field(name, |at| match below.as_object().filter(|below| has_children(below)) {
                Some(below) => fields(at, &Fields::new(), &Fields::new(), below),
                None => at.require(false),
            })?,
            None => at.require(false)?,
        }
    }
    Ok(())
}

fn field(
    at: &mut Comparison<'_>,
    sent: &Value,
    stored: Option<&Value>,
    siblings: &Fields,
    owned: Option<&Fields>,
) -> Verdict {
    let (none, is_built_in) = (Fields::new(), at.built_in.is_some());
    let stored_fields = stored.and_then(Value::as_object).unwrap_or(&none);
    match (sent, owned) {
        (Value::Object(sent), Some(owned)) if has_children(owned) => {
            at.require(!sent.is_empty())?;
            fields(at, sent, stored_fields, owned)
        }
        (Value::Array(sent), Some(owned)) if has_children(owned) => {
            items(at, sent, stored.and_then(Value::as_array).map_or(&[], Vec::as_slice), owned)
        }
        (_, Some(owned)) if has_children(owned) => at.require(false),
        // Owned whole: it is atomic, or else we last sent it empty, and would now come to own what is in it.
        (Value::Object(inner), Some(_)) if !(inner.is_empty() || is_built_in && built_in::is_atomic(&at.route)) => {
            at.require(false)
        }
        (Value::Object(inner), Some(_)) if inner.is_empty() && is_built_in && built_in::is_granular(&at.route) => {
            Ok(())
        }
        // So is a keyed list that we last sent as null.
        (Value::Array(_), Some(_)) if at.keyed.contains(&at.route) => at.require(false),
        (Value::Array(items), Some(_)) if items.is_empty() && is_built_in && !built_in::is_atomic_list(&at.route) => {
            at.require(false)
        }
        (_, Some(_)) => at.member(sent, stored, siblings),
        // Not ours. This can only end well if all that is in it is ignored.
        (Value::Object(sent), None) if !sent.is_empty() => fields(at, sent, stored_fields, &none),
        // An empty keyed list names no item, and so is never owned.
        (Value::Array(sent), None) if sent.is_empty() => {
            at.require(at.keyed.contains(&at.route) || is_built_in && built_in::is_keyed(&at.route))
        }
        (_, None) => at.require(false),
    }
}

fn has_children(owned: &Fields) -> bool {
    owned.keys().any(|key| key != ".")
}

/// A keyed list or a set. Others' items may stand anywhere, but an apply puts ours in the order in which they are sent.
fn items(at: &mut Comparison<'_>, sent: &[Value], stored: &[Value], owned: &Fields) -> Verdict {
    let Some(mut ours) = OwnedItems::index(owned, stored) else { return at.require(false) };
    let mut last_place = None;
    for (index, item) in sent.iter().enumerate() {
        let found = ours.take(item);
        at.item(index, |at| {
            let Some((place, stored, owned)) = found else { return at.require(false) };
            at.require(last_place.replace(place) < Some(place))?;
            match (item, stored) {
                (Value::Object(sent), Value::Object(stored)) if has_children(owned) => fields(at, sent, stored, owned),
                _ => at.values(item, Some(stored)),
            }
        })?;
    }
    at.require(ours.items.is_empty())
}

/// Our items of a list, each with its place, its stored value and its owned fields, found by what was sent of its key.
struct OwnedItems<'a> {
    /// The fields that make up a key. None do in a set, whose members are their own keys.
    key_names: Vec<String>,
    items: HashMap<Value, (usize, &'a Value, &'a Fields)>,
}

impl<'a> OwnedItems<'a> {
    /// `None` if one of ours is not stored, or if two items cannot be told apart.
    fn index(owned: &'a Fields, stored: &'a [Value]) -> Option<Self> {
        let mut keys = Vec::new();
        let mut key_names = Vec::new();
        for (name, below) in owned.iter().filter(|(name, _)| *name != ".") {
            let key: Value = serde_json::from_str(name.strip_prefix("k:").or_else(|| name.strip_prefix("v:"))?).ok()?;
            for name in key.as_object().filter(|_| name.starts_with("k:")).into_iter().flat_map(Fields::keys) {
                if !key_names.contains(name) {
                    key_names.push(name.clone());
                }
            }
            keys.push((key, below.as_object()?));
        }
        let mut index = Self { key_names, items: HashMap::new() };
        let places: HashMap<Value, (usize, &Value)> =
            stored.iter().enumerate().map(|(place, item)| (index.key_of(item), (place, item))).collect();
        if places.len() != stored.len() {
            return None;
        }
        for (mut key, below) in keys {
            let &(place, item) = places.get(&key)?;
            // A key field that we do not own was not sent, and has its default, as a port's protocol does.
            if let Some(key) = key.as_object_mut().filter(|_| has_children(below)) {
                key.retain(|name, _| below.contains_key(&format!("f:{name}")));
            }
            if index.items.insert(key, (place, item, below)).is_some() {
                return None;
            }
        }
        Some(index)
    }

    fn key_of(&self, item: &Value) -> Value {
        if self.key_names.is_empty() {
            return item.clone();
        }
        self.key_names.iter().filter_map(|name| Some((name.clone(), item.get(name)?.clone()))).collect()
    }

    fn take(&mut self, sent: &Value) -> Option<(usize, &'a Value, &'a Fields)> {
        self.items.remove(&self.key_of(sent))
    }
}
