//! Parses the `fieldsV1` of a `managedFields` entry: the set of fields that a field manager owns.
//!
//! The set is a tree of JSON objects with these keys:
//!
//! | Key | What it names |
//! |---|---|
//! | `f:name` | The field `name` of an object |
//! | `k:{"port":80}` | The item of a keyed list that has these key fields |
//! | `v:"text"` | The item of a set that has this value |
//! | `.` | The parent node itself |
//!
//! A node without children is owned as a whole.
//!
//! This module also has the helpers that find a field set's list items in an object.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::Value;

/// One node in the tree of fields that a field manager owns. It borrows its keys from the JSON text
/// where it can, and most nodes are leaves, which allocate nothing.
#[derive(Default)]
pub(super) struct FieldSet<'a> {
    /// The key and the subtree of each child, sorted by key. The key `.` is left out.
    children: Vec<(Cow<'a, str>, FieldSet<'a>)>,
}

/// The field set of a manager that owns nothing.
pub(super) static EMPTY_FIELD_SET: FieldSet<'static> = FieldSet {
    children: Vec::new(),
};

impl<'a> FieldSet<'a> {
    /// Parses the JSON text of a `fieldsV1`. Returns `None` if the text is not a tree of objects,
    /// or is nested more deeply than `serde_json` allows.
    pub(super) fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    pub(super) fn has_children(&self) -> bool {
        !self.children.is_empty()
    }

    /// Iterates over the children with their keys, which include the prefix `f:`, `k:` or `v:`.
    pub(super) fn children(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.children.iter().map(|(key, child)| (&**key, child))
    }

    /// Returns the child for the field `name`, which is given without the prefix `f:`.
    pub(super) fn field(&self, name: &str) -> Option<&Self> {
        // Each key is split after its prefix, so that the search need not allocate `f:{name}`.
        let wanted = ("f:", name);
        let found = self.children.binary_search_by(|(key, _)| {
            let prefix_and_name = key.split_at_checked(2).unwrap_or((key, ""));
            prefix_and_name.cmp(&wanted)
        });
        let (_, child) = self.children.get(found.ok()?)?;
        Some(child)
    }
}

impl<'de> Deserialize<'de> for FieldSet<'de> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(FieldSetVisitor)
    }
}

struct FieldSetVisitor;

impl<'de> Visitor<'de> for FieldSetVisitor {
    type Value = FieldSet<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a set of fields")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<FieldSet<'de>, M::Error> {
        /// A map key that borrows from the input. serde always copies into a bare `Cow`.
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut children = Vec::new();
        while let Some((Key(key), child)) = map.next_entry()? {
            if key != "." {
                children.push((key, child));
            }
        }
        children.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Ok(FieldSet { children })
    }
}

/// Returns the key by which `managedFields` identifies a list item: an object with those fields of
/// `item` that are in `key_names`. A set has no key names, and each of its items is its own key.
pub(super) fn key_of(item: &Value, key_names: &[String]) -> Value {
    if key_names.is_empty() {
        return item.clone();
    }
    key_names
        .iter()
        .filter_map(|name| Some((name.clone(), item.get(name)?.clone())))
        .collect()
}

/// Returns the items of `value`, or no items if it is missing or is not a list.
pub(super) fn items_of(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
