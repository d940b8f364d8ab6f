//! Predicts the object that an apply would store, which the API server does not show in a refusal.
//!
//! There is no schema here, so `managedFields` must tell which lists are keyed. The prediction may
//! be wrong, and is therefore only ever sent in a dry run.

use serde_json::{Map, Value};

use super::super::{
    Write,
    field_set::{self, Path},
};
use crate::{error::Error, object::Snapshot};

/// The inputs and the predicted result of an apply.
pub(super) struct Preview<'a> {
    pub(super) desired: &'a Value,
    pub(super) live: Value,
    pub(super) merged: Value,
    /// The fields that our field manager has applied.
    ours: Option<Value>,
    /// The fields of each other `managedFields` entry.
    others: Vec<Value>,
}

/// The parts of the `managedFields` entries that describe one value in an object.
pub(super) struct Owners<'a> {
    ours: Option<&'a Value>,
    others: Vec<&'a Value>,
}

impl<'a> Preview<'a> {
    pub(super) fn new(write: &Write, live: &Snapshot, desired: &'a Value) -> Result<Self, Error> {
        let mut preview = Self {
            desired,
            live: live.decode()?,
            merged: Value::Null,
            ours: None,
            others: Vec::new(),
        };
        for entry in live.managed_fields()? {
            if entry.is_applied() && entry.is_of(write.manager(), false) {
                preview.ours = Some(entry.tree());
            } else {
                preview.others.push(entry.tree());
            }
        }
        preview.merged = merge(&preview.live, Some(desired), &preview.owners());
        Ok(preview)
    }

    pub(super) fn owners(&self) -> Owners<'_> {
        Owners {
            ours: self.ours.as_ref(),
            others: self.others.iter().collect(),
        }
    }

    /// Returns the merged object without the fields and list items at `paths`.
    pub(super) fn without(&self, paths: &[Path]) -> Value {
        let mut object = self.merged.clone();
        for path in paths {
            remove(&mut object, path);
        }
        object
    }
}

impl Owners<'_> {
    pub(super) fn of_part(&self, label: &str) -> Self {
        Self {
            ours: self.ours.and_then(|tree| tree.get(label)),
            others: self
                .others
                .iter()
                .filter_map(|tree| tree.get(label))
                .collect(),
        }
    }

    pub(super) fn include_others(&self) -> bool {
        !self.others.is_empty()
    }

    /// Returns `true` if an apply removes the part called `label` by leaving it out.
    fn let_go(&self, label: &str) -> bool {
        let part = self.of_part(label);
        // A manager that owns only fields inside a list item does not keep the item alive.
        let keeps_it = |tree: &&Value| {
            let owns_node = tree.get(".").is_some() || field_set::children(tree).next().is_none();
            owns_node || label.starts_with("f:")
        };
        part.ours.is_some() && !part.others.iter().any(keeps_it)
    }

    /// Returns the fields of an object or the items of a keyed list, each with its label. Returns
    /// `None` for a value that an apply replaces as a whole.
    pub(super) fn parts<'v>(&self, value: &'v Value) -> Option<Vec<(String, &'v Value)>> {
        if let Value::Object(fields) = value {
            let labelled = fields
                .iter()
                .map(|(name, value)| (format!("f:{name}"), value));
            return Some(labelled.collect());
        }
        let items = value.as_array()?;
        let trees = self.ours.iter().chain(&self.others);
        let labels: Vec<&String> = trees
            .flat_map(|tree| field_set::children(tree))
            .map(|(label, _)| label)
            .collect();
        let key = field_set::key_in(labels.first()?);
        let mut parts = Vec::new();
        for item in items {
            let alone = std::slice::from_ref(item);
            let known = labels
                .iter()
                .find(|label| field_set::position_of(alone, label).is_some());
            let label = match (known, &key) {
                (Some(label), _) => (*label).clone(),
                (None, Some(key)) => {
                    let fields = key
                        .keys()
                        .filter_map(|name| Some((name, item.get(name)?.clone())));
                    format!("k:{}", fields.collect::<Value>())
                }
                (None, None) => format!("v:{item}"),
            };
            parts.push((label, item));
        }
        Some(parts)
    }
}

/// Returns what an apply that states `desired` would make of `live`.
fn merge(live: &Value, desired: Option<&Value>, owners: &Owners<'_>) -> Value {
    let has_same_shape = desired.is_none_or(|desired| {
        desired.is_object() == live.is_object() && desired.is_array() == live.is_array()
    });
    let Some(parts) = owners.parts(live).filter(|_| has_same_shape) else {
        return desired.unwrap_or(live).clone();
    };

    let mut merged = match desired {
        Some(desired) => desired.clone(),
        None if live.is_array() => Value::Array(Vec::new()),
        None => Value::Object(Map::new()),
    };
    for (label, live_part) in parts {
        let stated = desired.and_then(|desired| field_set::part_of(desired, &label));
        if stated.is_none() && owners.let_go(&label) {
            continue;
        }
        let part = merge(live_part, stated, &owners.of_part(&label));
        match (part_mut(&mut merged, &label), stated) {
            (Some(slot), Some(_)) => *slot = part,
            _ => push(&mut merged, &label, part),
        }
    }
    merged
}

fn part_mut<'a>(value: &'a mut Value, label: &str) -> Option<&'a mut Value> {
    match value {
        Value::Object(fields) => fields.get_mut(label.strip_prefix("f:")?),
        Value::Array(items) => {
            let index = field_set::position_of(items, label)?;
            items.get_mut(index)
        }
        _ => None,
    }
}

fn push(value: &mut Value, label: &str, part: Value) {
    match (value, label.strip_prefix("f:")) {
        (Value::Object(fields), Some(name)) => _ = fields.insert(name.into(), part),
        (Value::Array(items), None) => items.push(part),
        _ => {}
    }
}

fn remove(object: &mut Value, path: &[String]) -> Option<Value> {
    let (last, parents) = path.split_last()?;
    let parent = parents
        .iter()
        .try_fold(object, |value, label| part_mut(value, label))?;
    match parent {
        Value::Object(fields) => fields.remove(last.strip_prefix("f:")?),
        Value::Array(items) => Some(items.remove(field_set::position_of(items, last)?)),
        _ => None,
    }
}
