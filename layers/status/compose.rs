//! Builds the complete status to apply, from the changes that a reconcile has staged and from the
//! status that the object already has.

use std::collections::HashMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use lapstrake::{Error, ManagedFields, Snapshot};
use serde_json::{Map, Value, json};

use super::super::field_set::{FieldSet, items_of, key_of};

const CONDITIONS: &str = "conditions";
const OBSERVED_GENERATION: &str = "observedGeneration";
const LAST_TRANSITION_TIME: &str = "lastTransitionTime";

/// The changes to a primary's status that a reconcile has asked for.
#[derive(Clone, Default)]
pub(super) struct Staged {
    /// The new values of all our status fields other than `conditions`. If this is `None`, the
    /// fields that our field manager owns keep their current values.
    pub(super) fields: Option<Map<String, Value>>,
    /// The type and the new value of each changed condition, in the order in which they were last
    /// set. The value `None` removes the condition.
    pub(super) conditions: Vec<(String, Option<Value>)>,
    /// The new `status.observedGeneration`, or `None` to leave that field alone.
    pub(super) observed_generation: Option<i64>,
}

impl Staged {
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_none() && self.conditions.is_empty() && self.observed_generation.is_none()
    }

    /// Stages a whole status, which replaces any fields that were staged before.
    ///
    /// A handler often builds its status from a copy of the primary's status. Conditions that are
    /// unchanged from `original`, the primary at the start of the reconcile, are therefore not
    /// staged. They may belong to other writers, or have been set again during this reconcile.
    pub(super) fn set_status(
        &mut self,
        mut status: Map<String, Value>,
        original: &Snapshot,
    ) -> Result<(), Error> {
        if let Some(Value::Array(conditions)) = status.remove(CONDITIONS) {
            let original: Value = original.decode()?;
            let original_conditions = conditions_of(&original);
            for condition in conditions {
                let is_copied = original_conditions
                    .iter()
                    .any(|original| is_copy_of(&condition, original));
                if !is_copied {
                    let name = text_field(&condition, "type").to_owned();
                    self.set_condition(name, Some(condition));
                }
            }
        }
        self.fields = Some(status);
        Ok(())
    }

    /// Stages the condition of the type `name`, or its removal if `condition` is `None`.
    pub(super) fn set_condition(&mut self, name: String, condition: Option<Value>) {
        self.conditions.retain(|(other, _)| *other != name);
        self.conditions.push((name, condition));
    }

    /// Returns the body of a server-side apply that makes the staged changes to the status of
    /// `live`.
    ///
    /// An apply removes the fields that its manager owns but does not send. The body therefore
    /// repeats everything that `manager` owns in the status and that has not been replaced.
    pub(super) fn compose(&self, live: &Snapshot, manager: &str) -> Result<Value, Error> {
        let object: Value = live.decode()?;
        let entries = live.managed_fields()?;
        let ownership = StatusOwnership::new(&entries, manager);
        let mut our_status = ownership.our_part_of(&object["status"]);

        let mut status = match &self.fields {
            Some(fields) => fields.clone(),
            None => our_status.clone(),
        };
        // These two fields are staged separately, so replacing the other fields keeps them.
        for name in [CONDITIONS, OBSERVED_GENERATION] {
            if let Some(value) = our_status.remove(name) {
                status.entry(name).or_insert(value);
            }
        }
        if let Some(generation) = self.observed_generation {
            status.insert(OBSERVED_GENERATION.into(), generation.into());
        }

        if !self.conditions.is_empty() {
            let live_conditions = conditions_of(&object);
            // If the schema keys the conditions by type, an apply merges them and we send only our
            // own. Otherwise an apply replaces the list, so we must send other writers' too.
            let mut conditions = if ownership.are_conditions_keyed {
                items_of(status.get(CONDITIONS)).to_vec()
            } else {
                live_conditions.to_vec()
            };
            self.update_conditions(&mut conditions, live_conditions);
            status.insert(CONDITIONS.into(), conditions.into());
        }

        let kind = live.target().kind();
        Ok(json!({"apiVersion": kind.api_version(), "kind": kind.name(), "status": status}))
    }

    /// Makes the staged changes to `conditions`. A changed condition keeps its place in the list,
    /// and a new condition goes at the end. `live_conditions` supplies the transition times.
    fn update_conditions(&self, conditions: &mut Vec<Value>, live_conditions: &[Value]) {
        for (name, staged) in &self.conditions {
            let has_this_type = |condition: &Value| text_field(condition, "type") == name;
            let index = conditions.iter().position(has_this_type);
            let Some(staged) = staged else {
                if let Some(index) = index {
                    conditions.remove(index);
                }
                continue;
            };
            let live = live_conditions.iter().find(|live| has_this_type(live));
            let updated = with_transition_time(staged.clone(), live);
            match index.and_then(|index| conditions.get_mut(index)) {
                Some(existing) => *existing = updated,
                None => conditions.push(updated),
            }
        }
    }
}

/// Returns `true` if `condition` is an unchanged copy of the condition `original`.
///
/// `lastTransitionTime` is compared too. It tells a copy from a condition that the handler has
/// built afresh with the same status, reason and message.
fn is_copy_of(condition: &Value, original: &Value) -> bool {
    let has_same_text = ["type", "status", "reason", "message", LAST_TRANSITION_TIME]
        .iter()
        .all(|name| text_field(original, name) == text_field(condition, name));
    has_same_text && original[OBSERVED_GENERATION] == condition[OBSERVED_GENERATION]
}

/// Sets the `lastTransitionTime` of `condition`, which replaces the condition `live`.
///
/// The time from `live` is kept while the condition's `status` is unchanged, even if its reason or
/// message has changed. Otherwise the time is the one in `condition`, or else the current time.
fn with_transition_time(mut condition: Value, live: Option<&Value>) -> Value {
    let kept_time = match live {
        Some(live) if live["status"] == condition["status"] => live.get(LAST_TRANSITION_TIME),
        _ => None,
    };
    if let Some(fields) = condition.as_object_mut() {
        let time = kept_time
            .cloned()
            .or_else(|| fields.remove(LAST_TRANSITION_TIME))
            .unwrap_or_else(|| json!(Time(Timestamp::now())));
        fields.insert(LAST_TRANSITION_TIME.into(), time);
    }
    condition
}

/// What an object's `managedFields` show about its status.
struct StatusOwnership<'a> {
    /// The field sets of the entries in which our field manager has written to the status.
    our_field_sets: Vec<FieldSet<'a>>,
    /// Whether any manager owns individual conditions. If so, the schema keys the list by type.
    are_conditions_keyed: bool,
}

impl<'a> StatusOwnership<'a> {
    fn new(entries: &'a [ManagedFields], manager: &str) -> Self {
        let mut our_field_sets = Vec::new();
        let mut are_conditions_keyed = false;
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
                && conditions.children().any(|(key, _)| key.starts_with("k:"))
            {
                are_conditions_keyed = true;
            }
            if entry.is_of(manager, true) {
                our_field_sets.push(field_set);
            }
        }
        Self {
            our_field_sets,
            are_conditions_keyed,
        }
    }

    /// Returns the fields of `status` that our field manager owns, with their current values.
    fn our_part_of(&self, status: &Value) -> Map<String, Value> {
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

/// Returns the `status.conditions` of `object`, or an empty slice if it has none.
fn conditions_of(object: &Value) -> &[Value] {
    items_of(object["status"].get(CONDITIONS))
}

/// Returns the field `name` of `condition`, or `""` if the field is missing or is not a string.
fn text_field<'a>(condition: &'a Value, name: &str) -> &'a str {
    condition[name].as_str().unwrap_or_default()
}
