//! Proves from the cached object alone that a server-side apply would change nothing.
//!
//! An apply changes nothing if our field manager owns exactly the fields that are sent, and each of
//! those fields already has the value that is sent. The proof walks three trees together: the
//! request (`sent`), the cached object (`stored`) and our `managedFields` entry (`owned`).

use std::cell::LazyCell;

use base64::{Engine, prelude::BASE64_STANDARD};
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::{
    built_in,
    compare::{Comparison, Fields, NO_FIELDS, UNMANAGED_METADATA, Verdict, is_empty},
    field_set::{EMPTY_FIELD_SET, FieldSet, items_of, key_of},
};

/// Checks that applying `sent` to `stored` would change neither a value nor the fields that we own.
///
/// `our_fields` is the `fieldsV1` JSON of our field manager's apply entry in `managedFields`, and
/// `all_fields` has the `fieldsV1` JSON of every entry.
pub(super) fn compare(
    comparison: Comparison<'_>,
    sent: &Value,
    mut stored: Value,
    our_fields: &str,
    all_fields: &[&str],
) -> Verdict {
    let malformed = || String::from("/metadata/managedFields");
    let sent = sent.as_object().ok_or_else(malformed)?;
    let stored = stored.as_object_mut().ok_or_else(malformed)?;
    let mut renamed = None;
    if comparison.built_in_kind == Some("Secret") {
        restore_string_data(stored);
        renamed = owned_as_string_data(sent, our_fields);
    }
    let our_fields = renamed.as_deref().unwrap_or(our_fields);
    let owned = FieldSet::parse(our_fields).ok_or_else(malformed)?;

    // Finding the keyed lists parses every manager's entry, so it is done only if it is needed.
    let keyed_lists = LazyCell::new(|| KeyedLists::find(all_fields));
    let is_keyed_list = |field_path: &[&str]| keyed_lists.contains(field_path);
    let mut comparison = Comparison {
        is_keyed_list: &is_keyed_list,
        ..comparison
    };
    compare_fields(&mut comparison, sent, stored, &owned)
}

/// The lists of one object in which some field manager owns individual items.
///
/// The matcher usually has no schema, so this is how it learns that an apply merges a list item by item and
/// does not replace the list as a whole.
#[derive(Default)]
struct KeyedLists {
    /// For each list, the names of the fields that lead to it, joined with NUL characters.
    field_paths: HashSet<String>,
}

impl KeyedLists {
    /// Finds the keyed lists in the `fieldsV1` JSON of an object's `managedFields` entries.
    fn find(all_fields: &[&str]) -> Self {
        let mut lists = Self::default();
        for owned in all_fields.iter().filter_map(|json| FieldSet::parse(json)) {
            lists.add_from(&owned, &mut Vec::new());
        }
        lists
    }

    /// Adds the keyed lists in `owned`, which is the part of a field set at `field_path`.
    fn add_from<'a>(&mut self, owned: &'a FieldSet<'a>, field_path: &mut Vec<&'a str>) {
        for (key, child) in owned.children() {
            if let Some(name) = key.strip_prefix("f:") {
                field_path.push(name);
                self.add_from(child, field_path);
                field_path.pop();
            } else {
                // A child that is not a field is an item, so its parent is a keyed list.
                self.field_paths.insert(field_path.join("\0"));
                self.add_from(child, field_path);
            }
        }
    }

    fn contains(&self, field_path: &[&str]) -> bool {
        self.field_paths.contains(&field_path.join("\0"))
    }
}

/// Returns `true` if sending `value` for the field `name`, in the object at `parent_path`, would
/// make our field manager own something. No manager owns `apiVersion`, `kind`, or metadata such as
/// `name` and `uid`.
fn can_be_owned(parent_path: &[&str], name: &str, value: &Value) -> bool {
    match parent_path {
        [] if name == "metadata" => match value {
            Value::Object(metadata) => metadata
                .keys()
                .any(|name| !UNMANAGED_METADATA.contains(&name.as_str())),
            other => !is_empty(other),
        },
        [] => name != "apiVersion" && name != "kind",
        ["metadata"] => !UNMANAGED_METADATA.contains(&name),
        _ => true,
    }
}

/// Adds a `stringData` field to a stored Secret, with the decoded text of its `data`.
///
/// The values of a write's `stringData` are stored in `data`, encoded as base64. Values that are not
/// UTF-8 are left out.
fn restore_string_data(secret: &mut Fields) {
    let mut string_data = Fields::new();
    if let Some(Value::Object(data)) = secret.get("data") {
        for (key, encoded) in data {
            if let Some(text) = decode_base64_text(encoded) {
                string_data.insert(key.clone(), Value::String(text));
            }
        }
    }
    secret.insert("stringData".into(), Value::Object(string_data));
}

/// Returns `our_fields` with the keys of `data` that `sent` has in `stringData` under that name, or
/// `None` if there is nothing to rename. An apply sends those keys in `data`, and so owns them there.
fn owned_as_string_data(sent: &Fields, our_fields: &str) -> Option<String> {
    let texts = sent.get("stringData")?.as_object()?;
    let mut owned: Fields = serde_json::from_str(our_fields).ok()?;
    let Value::Object(mut data) = owned.remove("f:data")? else {
        return None;
    };
    let sent_data = sent.get("data");
    let string_data = owned.entry("f:stringData").or_insert(Fields::new().into());
    for key in texts.keys() {
        let label = format!("f:{key}");
        if let Some(node) = data.get(&label) {
            string_data
                .as_object_mut()?
                .insert(label.clone(), node.clone());
        }
        if !fields_of(sent_data).contains_key(key) {
            data.remove(&label);
        }
    }
    if !data.is_empty() || sent_data.is_some() {
        owned.insert("f:data".into(), data.into());
    }
    Some(Value::Object(owned).to_string())
}

fn decode_base64_text(encoded: &Value) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(encoded.as_str()?).ok()?;
    String::from_utf8(bytes).ok()
}

/// Compares a JSON object whose fields are owned individually. Every field that is sent must be
/// owned and unchanged, and every field that is owned must be sent.
fn compare_fields<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a Fields,
    stored: &'a Fields,
    owned: &'a FieldSet<'a>,
) -> Verdict {
    for (name, value) in sent {
        if can_be_owned(&comparison.field_path, name, value) {
            comparison.in_field(name, |comparison| {
                let stored_value = stored.get(name);
                match owned.field(name) {
                    Some(owned) if owned.has_children() => {
                        compare_owned_in_parts(comparison, value, stored_value, owned)
                    }
                    Some(_) => compare_owned_whole(comparison, value, stored_value, stored),
                    None => compare_unowned(comparison, value, stored_value),
                }
            })?;
        }
    }
    require_owned_fields_are_sent(comparison, sent, owned)
}

/// Reports a difference if we own a field that is not in `sent`, because the apply would remove it.
fn require_owned_fields_are_sent<'a>(
    comparison: &mut Comparison<'a>,
    sent: &Fields,
    owned: &'a FieldSet<'a>,
) -> Verdict {
    for (key, child) in owned.children() {
        let Some(name) = key.strip_prefix("f:") else {
            // We own a list item here, and the request does not contain it.
            return comparison.differs();
        };
        let is_sent = sent
            .get(name)
            .is_some_and(|value| can_be_owned(&comparison.field_path, name, value));
        if is_sent {
            continue;
        }
        comparison.in_field(name, |comparison| {
            if child.has_children() {
                // The caller may have asked to ignore everything that we own inside this field.
                require_owned_fields_are_sent(comparison, &NO_FIELDS, child)
            } else {
                comparison.differs()
            }
        })?;
    }
    Ok(())
}

/// Compares a field inside which our field manager owns individual fields or list items.
fn compare_owned_in_parts<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a Value,
    stored: Option<&'a Value>,
    owned: &'a FieldSet<'a>,
) -> Verdict {
    match sent {
        Value::Object(sent) if !sent.is_empty() => {
            compare_fields(comparison, sent, fields_of(stored), owned)
        }
        Value::Array(sent) => compare_items(comparison, sent, items_of(stored), owned),
        _ => comparison.differs(),
    }
}

/// Compares a field that our `managedFields` entry lists without any children. `siblings` is the
/// stored object that contains the field.
///
/// Such an entry is ambiguous for objects and lists. Either the field is atomic, so that we own all
/// of it, or we last applied it empty or null, so that we own nothing inside it.
fn compare_owned_whole<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a Value,
    stored: Option<&'a Value>,
    siblings: &Fields,
) -> Verdict {
    let is_built_in = comparison.is_built_in();
    let field_path = &comparison.field_path;
    match sent {
        Value::Object(fields) => {
            // An apply merges a granular object, so sending it empty leaves its contents alone.
            if fields.is_empty() && is_built_in && built_in::is_granular(field_path) {
                return Ok(());
            }
            // Unless the object is atomic, the apply would make us an owner of the fields in it.
            let is_atomic = || {
                (is_built_in && built_in::is_atomic(field_path))
                    || comparison.schema_says(|hints| hints.is_atomic)
            };
            if !fields.is_empty() && !is_atomic() {
                return comparison.differs();
            }
        }
        Value::Array(items) => {
            // A keyed list is listed without children only if we last applied it as null. Applying
            // a list in its place would change what we own. An empty list in a built-in kind is
            // assumed to be such a list, unless it is known to be atomic.
            let may_be_keyed = (comparison.is_keyed_list)(field_path)
                || (items.is_empty() && is_built_in && !built_in::is_atomic_list(field_path));
            if may_be_keyed {
                return comparison.differs();
            }
        }
        _ => {}
    }
    comparison.compare_field_values(sent, stored, siblings)
}

/// Compares a field that is sent, but that our field manager does not own. The apply would make us
/// an owner of the field, which nearly always counts as a difference.
fn compare_unowned<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a Value,
    stored: Option<&'a Value>,
) -> Verdict {
    match sent {
        // This object matches only if the caller has asked to ignore everything in it.
        Value::Object(sent) if !sent.is_empty() => {
            compare_fields(comparison, sent, fields_of(stored), &EMPTY_FIELD_SET)
        }
        // A manager owns the items of a keyed list and not the list itself, so applying an empty
        // keyed list makes us the owner of nothing.
        Value::Array(sent) if sent.is_empty() => {
            let field_path = &comparison.field_path;
            let is_keyed = (comparison.is_keyed_list)(field_path)
                || (comparison.is_built_in() && built_in::is_keyed_list(field_path))
                // A custom resource stores an empty list, so a missing one would be added.
                || (stored.is_some_and(Value::is_array)
                    && comparison.schema_says(|hints| hints.is_merged_list));
            comparison.require(is_keyed)
        }
        _ => comparison.differs(),
    }
}

/// Compares a list whose items are owned individually, which is a keyed list or a set.
///
/// The items of other managers may be anywhere in the stored list. Our own items must be stored in
/// the order in which they are sent, because an apply would otherwise reorder them.
fn compare_items<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a [Value],
    stored: &'a [Value],
    owned: &'a FieldSet<'a>,
) -> Verdict {
    let Some(mut our_items) = OwnedItems::new(owned, stored) else {
        return comparison.differs();
    };
    let mut previous_index = None;
    for (sent_index, sent_item) in sent.iter().enumerate() {
        let our_item = our_items.take(sent_item);
        comparison.in_item(sent_index, |comparison| {
            let Some(our_item) = our_item else {
                return comparison.differs();
            };
            let is_in_order = previous_index.is_none_or(|previous| previous < our_item.index);
            previous_index = Some(our_item.index);
            comparison.require(is_in_order)?;
            compare_item(comparison, sent_item, our_item)
        })?;
    }
    // Any item that is left is owned but no longer sent, so the apply would remove it.
    comparison.require(our_items.by_key.is_empty())
}

fn compare_item<'a>(
    comparison: &mut Comparison<'a>,
    sent: &'a Value,
    item: OwnedItem<'a>,
) -> Verdict {
    match (sent, item.stored) {
        (Value::Object(sent), Value::Object(stored)) if item.owned.has_children() => {
            compare_fields(comparison, sent, stored, item.owned)
        }
        _ => comparison.compare_values(sent, Some(item.stored)),
    }
}

/// Returns the fields of `value`, or no fields if it is missing or is not an object.
fn fields_of(value: Option<&Value>) -> &Fields {
    value.and_then(Value::as_object).unwrap_or(&NO_FIELDS)
}

/// An item of a stored list that our field manager owns.
#[derive(Clone, Copy)]
struct OwnedItem<'a> {
    /// The index of the item in the stored list.
    index: usize,
    stored: &'a Value,
    /// The fields of the item that our field manager owns.
    owned: &'a FieldSet<'a>,
}

/// The items of one stored list that our field manager owns.
struct OwnedItems<'a> {
    /// The names of the fields that identify an item, such as `port` and `protocol`. This is empty
    /// for a set, whose items are their own keys.
    key_names: Vec<String>,
    /// The items, by their keys as we last applied them. Such a key lacks any key field that the
    /// API server filled in with a default.
    by_key: HashMap<Value, OwnedItem<'a>>,
}

impl<'a> OwnedItems<'a> {
    /// Finds the items that `owned` names in the list `stored`.
    ///
    /// Returns `None` if `owned` does not describe a list, if an item that we own is not stored, or
    /// if two items have the same key.
    fn new(owned: &'a FieldSet<'a>, stored: &'a [Value]) -> Option<Self> {
        let mut owned_keys = Vec::new();
        let mut key_names = Vec::new();
        for (label, owned_fields) in owned.children() {
            let json = label.strip_prefix("k:").or(label.strip_prefix("v:"))?;
            let key: Value = serde_json::from_str(json).ok()?;
            if label.starts_with("k:") {
                for name in fields_of(Some(&key)).keys() {
                    if !key_names.contains(name) {
                        key_names.push(name.clone());
                    }
                }
            }
            owned_keys.push((key, owned_fields));
        }

        let stored_indexes: HashMap<Value, usize> = stored
            .iter()
            .enumerate()
            .map(|(index, item)| (key_of(item, &key_names), index))
            .collect();
        if stored_indexes.len() != stored.len() {
            return None;
        }

        let mut by_key = HashMap::default();
        for (mut key, owned_fields) in owned_keys {
            let index = *stored_indexes.get(&key)?;
            let item = OwnedItem {
                index,
                stored: stored.get(index)?,
                owned: owned_fields,
            };
            // If we do not own a key field, we did not send it and the API server defaulted it, as
            // it does with a port's `protocol`. The same item will be sent without that field.
            if owned_fields.has_children()
                && let Some(key_fields) = key.as_object_mut()
            {
                key_fields.retain(|name, _| owned_fields.field(name).is_some());
            }
            let duplicate = by_key.insert(key, item);
            if duplicate.is_some() {
                return None;
            }
        }
        Some(Self { key_names, by_key })
    }

    /// Removes and returns the owned item that has the same key as the item `sent`.
    fn take(&mut self, sent: &Value) -> Option<OwnedItem<'a>> {
        self.by_key.remove(&key_of(sent, &self.key_names))
    }
}
