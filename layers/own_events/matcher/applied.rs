//! The stateless proof that an apply is needless: our manager owns exactly the fields that are sent, and each has the
//! value that is sent. It walks the request, the stored object and our `managedFields` entry together.

use std::cell::LazyCell;

use base64::{Engine, prelude::BASE64_STANDARD};
use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value};

use super::{
    built_in,
    compare::{BOOKKEEPING, Comparison, NONE, Verdict},
    field_set::{FieldSet, NOTHING},
};

type Fields = Map<String, Value>;

/// `ours` is the set of fields that our manager has applied, and `all` are those of every manager.
pub(super) fn compare(
    at: Comparison<'_>,
    sent: &Value,
    mut stored: Value,
    ours: &str,
    all: &[&str],
) -> Verdict {
    let (Value::Object(sent), Value::Object(stored), Some(ours)) =
        (sent, &mut stored, FieldSet::parse(ours))
    else {
        return Err("/metadata/managedFields".into());
    };
    if at.built_in == Some("Secret") {
        restore_string_data(stored);
    }
    let keyed = LazyCell::new(|| {
        let mut found = HashSet::default();
        for owned in all.iter().filter_map(|json| FieldSet::parse(json)) {
            find_keyed_lists(&owned, &mut Vec::new(), &mut found);
        }
        found
    });
    let is_keyed = |route: &[&str]| keyed.contains(&route.join("\0"));
    fields(
        &mut Comparison {
            is_keyed: &is_keyed,
            ..at
        },
        sent,
        stored,
        &ours,
    )
}

fn find_keyed_lists<'a>(
    owned: &'a FieldSet<'a>,
    route: &mut Vec<&'a str>,
    found: &mut HashSet<String>,
) {
    for (key, below) in owned.children() {
        let depth = route.len();
        match key.strip_prefix("f:") {
            Some(name) => route.push(name),
            None => _ = found.insert(route.join("\0")),
        }
        find_keyed_lists(below, route, found);
        route.truncate(depth);
    }
}

/// Whether a field of the object at `route` is one that a manager can own.
fn can_be_owned(route: &[&str], name: &str, value: &Value) -> bool {
    match (route, name, value) {
        ([], "metadata", Value::Object(metadata)) => metadata
            .keys()
            .any(|name| !BOOKKEEPING.contains(&name.as_str())),
        ([], "metadata", other) => !super::compare::is_empty(other),
        ([], ..) => name != "apiVersion" && name != "kind",
        (["metadata"], ..) => !BOOKKEEPING.contains(&name),
        _ => true,
    }
}

/// `stringData` is owned under that name, and stored encoded in `data`.
fn restore_string_data(secret: &mut Fields) {
    let decode =
        |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok();
    let data = secret
        .get("data")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let text: Value = data
        .filter_map(|(key, value)| Some((key.clone(), Value::from(decode(value)?))))
        .collect();
    secret.insert("stringData".into(), text);
}

/// An object whose fields are owned one by one.
fn fields<'a>(
    at: &mut Comparison<'a>,
    sent: &'a Fields,
    stored: &'a Fields,
    owned: &'a FieldSet<'a>,
) -> Verdict {
    for (name, value) in sent {
        if can_be_owned(&at.route, name, value) {
            at.field(name, |at| {
                field(at, value, stored.get(name), stored, owned.field(name))
            })?;
        }
    }
    for (key, below) in owned.children() {
        match key.strip_prefix("f:") {
            Some(name)
                if sent
                    .get(name)
                    .is_some_and(|value| can_be_owned(&at.route, name, value)) => {}
            // Ours and no longer sent, so the apply would remove it.
            Some(name) if below.has_children() => {
                at.field(name, |at| fields(at, &NONE, &NONE, below))?
            }
            Some(name) => at.field(name, |at| at.require(false))?,
            None => at.require(false)?,
        }
    }
    Ok(())
}

fn field<'a>(
    at: &mut Comparison<'a>,
    sent: &'a Value,
    stored: Option<&'a Value>,
    siblings: &Fields,
    owned: Option<&'a FieldSet<'a>>,
) -> Verdict {
    let is_built_in = at.built_in.is_some();
    let stored_fields = stored.and_then(Value::as_object).unwrap_or(&NONE);
    match (sent, owned) {
        (Value::Object(sent), Some(owned)) if owned.has_children() => {
            at.require(!sent.is_empty())?;
            fields(at, sent, stored_fields, owned)
        }
        (Value::Array(sent), Some(owned)) if owned.has_children() => items(
            at,
            sent,
            stored.and_then(Value::as_array).map_or(&[], Vec::as_slice),
            owned,
        ),
        (_, Some(owned)) if owned.has_children() => at.require(false),
        // Owned whole: it is atomic, or else we last sent it empty, and would now come to own what is in it.
        (Value::Object(inner), Some(_))
            if !(inner.is_empty() || is_built_in && built_in::is_atomic(&at.route)) =>
        {
            at.require(false)
        }
        (Value::Object(inner), Some(_))
            if inner.is_empty() && is_built_in && built_in::is_granular(&at.route) =>
        {
            Ok(())
        }
        // So is a keyed list that we last sent as null.
        (Value::Array(_), Some(_)) if (at.is_keyed)(&at.route) => at.require(false),
        (Value::Array(items), Some(_))
            if items.is_empty() && is_built_in && !built_in::is_atomic_list(&at.route) =>
        {
            at.require(false)
        }
        (_, Some(_)) => at.member(sent, stored, siblings),
        // Not ours. This can only end well if all that is in it is ignored.
        (Value::Object(sent), None) if !sent.is_empty() => {
            fields(at, sent, stored_fields, &NOTHING)
        }
        // An empty keyed list names no item, and so is never owned.
        (Value::Array(sent), None) if sent.is_empty() => {
            at.require((at.is_keyed)(&at.route) || is_built_in && built_in::is_keyed(&at.route))
        }
        (_, None) => at.require(false),
    }
}

/// A keyed list or a set. Others' items may stand anywhere, but an apply puts ours in the order in which they are sent.
fn items<'a>(
    at: &mut Comparison<'a>,
    sent: &'a [Value],
    stored: &'a [Value],
    owned: &'a FieldSet<'a>,
) -> Verdict {
    let Some(mut ours) = OwnedItems::index(owned, stored) else {
        return at.require(false);
    };
    let mut last_place = None;
    for (index, item) in sent.iter().enumerate() {
        let found = ours.take(item);
        at.item(index, |at| {
            let Some((place, stored, owned)) = found else {
                return at.require(false);
            };
            at.require(last_place.replace(place) < Some(place))?;
            match (item, stored) {
                (Value::Object(sent), Value::Object(stored)) if owned.has_children() => {
                    fields(at, sent, stored, owned)
                }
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
    items: HashMap<Value, (usize, &'a Value, &'a FieldSet<'a>)>,
}

impl<'a> OwnedItems<'a> {
    /// `None` if one of ours is not stored, or if two items cannot be told apart.
    fn index(owned: &'a FieldSet<'a>, stored: &'a [Value]) -> Option<Self> {
        let mut keys = Vec::new();
        let mut key_names = Vec::new();
        for (name, below) in owned.children() {
            let key: Value = serde_json::from_str(
                name.strip_prefix("k:")
                    .or_else(|| name.strip_prefix("v:"))?,
            )
            .ok()?;
            for name in key
                .as_object()
                .filter(|_| name.starts_with("k:"))
                .into_iter()
                .flat_map(Fields::keys)
            {
                if !key_names.contains(name) {
                    key_names.push(name.clone());
                }
            }
            keys.push((key, below));
        }
        let mut index = Self {
            key_names,
            items: HashMap::default(),
        };
        let places: HashMap<Value, (usize, &Value)> = stored
            .iter()
            .enumerate()
            .map(|(place, item)| (index.key_of(item), (place, item)))
            .collect();
        if places.len() != stored.len() {
            return None;
        }
        for (mut key, below) in keys {
            let &(place, item) = places.get(&key)?;
            // A key field that we do not own was not sent, and has its default, as a port's protocol does.
            if let Some(key) = key.as_object_mut().filter(|_| below.has_children()) {
                key.retain(|name, _| below.field(name).is_some());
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
        self.key_names
            .iter()
            .filter_map(|name| Some((name.clone(), item.get(name)?.clone())))
            .collect()
    }

    fn take(&mut self, sent: &Value) -> Option<(usize, &'a Value, &'a FieldSet<'a>)> {
        self.items.remove(&self.key_of(sent))
    }
}
