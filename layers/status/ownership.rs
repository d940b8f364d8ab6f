//! Works out from `managedFields` which parts of a stored status are this controller's.

use std::collections::HashMap;

use lapstrake::{Error, ManagedFields, Snapshot};
use serde_json::{Map, Value, json};

use super::{
    super::field_set::{FieldSet, key_of},
    FAILED, READY, RECONCILED,
    compose::{CONDITIONS, conditions_of, stored_condition},
};

/// Returns the part of the status of `live` that `manager` owns. `object` is `live` as JSON.
pub(super) fn owned_status(
    live: &Snapshot,
    object: &Value,
    manager: &str,
) -> Result<Map<String, Value>, Error> {
    let entries = live.managed_fields()?;
    Ok(StatusOwnership::new(&entries, manager).our_part_of(&object["status"]))
}

/// The conditions of a stored object, with what `managedFields` show about who set them.
pub(super) struct StoredConditions {
    object: Value,
    /// An object whose status is the part that our field manager owns.
    ours: Value,
    are_keyed: bool,
    has_other_owner: bool,
}

impl StoredConditions {
    pub(super) fn of(live: &Snapshot, manager: &str) -> Result<Self, Error> {
        let object: Value = live.decode()?;
        let entries = live.managed_fields()?;
        let ownership = StatusOwnership::new(&entries, manager);
        Ok(Self {
            ours: json!({"status": ownership.our_part_of(&object["status"])}),
            are_keyed: ownership.are_conditions_keyed,
            has_other_owner: ownership.do_others_own_conditions,
            object,
        })
    }

    pub(super) fn is_true(&self, name: &str) -> bool {
        stored_condition(&self.object, name).is_some_and(|condition| condition["status"] == "True")
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        stored_condition(&self.object, name).is_some()
    }

    /// Returns `true` if the stored condition `name` seems to be another writer's.
    ///
    /// An atomic list belongs to whoever changed it last, so another owner may only have added an
    /// item. A `Ready` that shows a failure then suggests that the error hook has set `name`.
    pub(super) fn seems_foreign(&self, name: &str) -> bool {
        let is_owned = stored_condition(&self.ours, name).is_some();
        if self.are_keyed {
            return !is_owned;
        }
        let ready = stored_condition(&self.object, READY);
        let shows_failure = ready.is_some_and(|ready| ready["reason"] == FAILED);
        (!is_owned || self.has_other_owner) && !shows_failure
    }

    /// Returns `true` if the stored object shows that this controller has set `Ready`.
    pub(super) fn is_ready_ours(&self) -> bool {
        let Some(ready) = stored_condition(&self.ours, READY) else {
            return false;
        };
        // The owner of an atomic list also owns the items that it has only repeated.
        let is_alone = conditions_of(&self.object).len() == 1;
        self.are_keyed || is_alone || ready["reason"] == RECONCILED
    }
}

/// What an object's `managedFields` show about its status.
pub(super) struct StatusOwnership<'a> {
    /// The field sets of the entries in which our field manager has written to the status.
    our_field_sets: Vec<FieldSet<'a>>,
    /// Whether any manager owns individual conditions. If so, the schema keys the list by type.
    pub(super) are_conditions_keyed: bool,
    do_others_own_conditions: bool,
}

impl<'a> StatusOwnership<'a> {
    pub(super) fn new(entries: &'a [ManagedFields], manager: &str) -> Self {
        let mut our_field_sets = Vec::new();
        let mut are_conditions_keyed = false;
        let mut do_others_own_conditions = false;
        for entry in entries {
            // Searching the text avoids parsing the entries that cannot own any of the status.
            if !entry.fields.contains("f:status") {
                continue;
            }
            let Some(field_set) = FieldSet::parse(&entry.fields) else {
                continue;
            };
            if let Some(status) = field_set.field("status")
                && let Some(conditions) = status.field(CONDITIONS)
            {
                are_conditions_keyed |= conditions.children().any(|(key, _)| key.starts_with("k:"));
                do_others_own_conditions |= entry.manager != manager;
            }
            if entry.is_of(manager, true) {
                our_field_sets.push(field_set);
            }
        }
        Self {
            our_field_sets,
            are_conditions_keyed,
            do_others_own_conditions,
        }
    }

    /// Returns the fields of `status` that our field manager owns, with their current values.
    pub(super) fn our_part_of(&self, status: &Value) -> Map<String, Value> {
        let owned = owned_in_field(&self.our_field_sets, "status");
        match project(status, &owned) {
            Some(Value::Object(fields)) => fields,
            _ => Map::new(),
        }
    }
}

/// Returns the part of `value` that any of the `managedFields` subtrees in `owned` covers, or
/// `None` if `owned` is empty. If no subtree has children, `value` is owned as a whole.
fn project(value: &Value, owned: &[&FieldSet<'_>]) -> Option<Value> {
    if owned.is_empty() {
        return None;
    }
    let is_owned_whole = owned.iter().all(|set| !set.has_children());
    let part = match value {
        _ if is_owned_whole => value.clone(),
        Value::Object(fields) => project_fields(fields, owned),
        Value::Array(items) => project_items(items, owned),
        scalar => scalar.clone(),
    };
    Some(part)
}

/// Returns an object with the parts of `fields` that the `managedFields` subtrees in `owned` cover.
fn project_fields(fields: &Map<String, Value>, owned: &[&FieldSet<'_>]) -> Value {
    let mut parts = Map::new();
    for (name, value) in fields {
        let owned = owned_in_field(owned.iter().copied(), name);
        if let Some(part) = project(value, &owned) {
            parts.insert(name.clone(), part);
        }
    }
    Value::Object(parts)
}

/// Returns a list with the parts of `items` that the `managedFields` subtrees in `owned` cover.
fn project_items(items: &[Value], owned: &[&FieldSet<'_>]) -> Value {
    let index = ItemIndex::new(owned);
    items
        .iter()
        .filter_map(|item| project(item, &index.owned_in(item)))
        .collect()
}

/// Returns the subtree for the field `name` from each of the field sets that has one.
fn owned_in_field<'a>(
    field_sets: impl IntoIterator<Item = &'a FieldSet<'a>>,
    name: &str,
) -> Vec<&'a FieldSet<'a>> {
    field_sets
        .into_iter()
        .filter_map(|set| set.field(name))
        .collect()
}

/// Finds the `managedFields` subtrees that belong to an item of a list, without a linear search.
struct ItemIndex<'a> {
    /// The subtrees, grouped first by the names of the fields in an item's key, and then by the key
    /// itself. The keys of a set of scalars have no field names.
    by_key_names: HashMap<Vec<String>, SubtreesByKey<'a>>,
}

type SubtreesByKey<'a> = HashMap<Value, Vec<&'a FieldSet<'a>>>;

impl<'a> ItemIndex<'a> {
    /// Indexes the children of `owned`, which holds the `managedFields` subtrees for one list.
    fn new(owned: &[&'a FieldSet<'a>]) -> Self {
        let mut by_key_names: HashMap<_, SubtreesByKey<'a>> = HashMap::new();
        for (label, subtree) in owned.iter().flat_map(|set| set.children()) {
            // An item's label is the prefix `k:` or `v:`, followed by the item's key as JSON.
            let Some(key) = label.get(2..).and_then(|json| json.parse().ok()) else {
                continue;
            };
            let key_names = match &key {
                Value::Object(fields) => fields.keys().cloned().collect(),
                _ => Vec::new(),
            };
            let by_key = by_key_names.entry(key_names).or_default();
            by_key.entry(key).or_default().push(subtree);
        }
        Self { by_key_names }
    }

    /// Returns the subtrees that describe what is owned in `item`. There are none if the item is
    /// not owned.
    fn owned_in(&self, item: &Value) -> Vec<&'a FieldSet<'a>> {
        let mut owned = Vec::new();
        for (key_names, by_key) in &self.by_key_names {
            if let Some(subtrees) = by_key.get(&key_of(item, key_names)) {
                owned.extend_from_slice(subtrees);
            }
        }
        owned
    }
}
