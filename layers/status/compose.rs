//! Builds the whole status to apply, from what a pass has staged and what the object has.

use std::collections::HashMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use lapstrake::{Error, Snapshot};
use serde_json::{Map, Value, json};

const CONDITIONS: &str = "conditions";
const OBSERVED_GENERATION: &str = "observedGeneration";

#[derive(Clone, Default)]
pub(super) struct Staged {
    /// The fields other than conditions. With `None`, ours stay as they are.
    pub(super) fields: Option<Map<String, Value>>,
    /// By type, in order. `None` removes the condition.
    pub(super) conditions: Vec<(String, Option<Value>)>,
    pub(super) observed_generation: Option<i64>,
}

impl Staged {
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_none() && self.conditions.is_empty() && self.observed_generation.is_none()
    }

    /// Takes a whole status. Of its conditions only those count that `original` lacks: the rest were copied from it.
    pub(super) fn set_status(
        &mut self,
        mut status: Map<String, Value>,
        original: &Snapshot,
    ) -> Result<(), Error> {
        if let Some(Value::Array(conditions)) = status.remove(CONDITIONS) {
            let original: Value = original.decode()?;
            // The time tells a copy from a condition that the pass has built anew.
            let copied = |condition: &Value| {
                let same_text = |old: &Value| {
                    ["type", "status", "reason", "message", "lastTransitionTime"]
                        .iter()
                        .all(|name| text(old, name) == text(condition, name))
                };
                list(original["status"].get(CONDITIONS)).iter().any(|old| {
                    same_text(old) && old[OBSERVED_GENERATION] == condition[OBSERVED_GENERATION]
                })
            };
            for condition in conditions
                .into_iter()
                .filter(|condition| !copied(condition))
            {
                self.set_condition(text(&condition, "type").to_owned(), Some(condition));
            }
        }
        self.fields = Some(status);
        Ok(())
    }

    pub(super) fn set_condition(&mut self, name: String, condition: Option<Value>) {
        self.conditions.retain(|(other, _)| *other != name);
        self.conditions.push((name, condition));
    }

    /// The object to apply on top of `live`. What an apply leaves out is removed, so it repeats all of ours that
    /// this pass has not replaced.
    pub(super) fn compose(&self, live: &Snapshot, manager: &str) -> Result<Value, Error> {
        let (object, entries): (Value, _) = (live.decode()?, live.managed_fields()?);
        let trees: Vec<(bool, Value)> = entries
            .iter()
            .filter(|entry| entry.fields.contains("f:status"))
            .map(|entry| (entry.is_of(manager, true), entry.tree()))
            .collect();
        let owned: Vec<&Value> = trees
            .iter()
            .filter(|(ours, _)| *ours)
            .filter_map(|(_, tree)| tree.get("f:status"))
            .collect();
        let mut ours = project(&object["status"], &owned)
            .as_object()
            .cloned()
            .unwrap_or_default();

        let mut status = self.fields.clone().unwrap_or_else(|| ours.clone());
        for name in [CONDITIONS, OBSERVED_GENERATION] {
            if let Some(value) = ours.remove(name) {
                status.entry(name).or_insert(value);
            }
        }
        status.extend(
            self.observed_generation
                .map(|generation| (OBSERVED_GENERATION.into(), generation.into())),
        );

        if !self.conditions.is_empty() {
            let all = list(object["status"].get(CONDITIONS));
            // Unless the schema keys the list by type, it is replaced whole, and must then hold others' conditions too.
            let lists = trees
                .iter()
                .filter_map(|(_, tree)| tree.pointer("/f:status/f:conditions")?.as_object());
            let is_keyed = lists.flat_map(Map::keys).any(|key| key.starts_with("k:"));
            let mut conditions = if is_keyed {
                list(status.get(CONDITIONS))
            } else {
                all
            }
            .to_vec();
            for (name, condition) in &self.conditions {
                let is_it = |other: &Value| text(other, "type") == name;
                let new = condition
                    .clone()
                    .map(|new| with_transition_time(new, all.iter().find(|old| is_it(old))));
                let place = conditions
                    .iter()
                    .position(is_it)
                    .map_or(conditions.len()..conditions.len(), |place| place..place + 1);
                conditions.splice(place, new);
            }
            status.insert(CONDITIONS.into(), conditions.into());
        }
        let kind = live.target().kind();
        Ok(json!({"apiVersion": kind.api_version(), "kind": kind.name(), "status": status}))
    }
}

/// The time is that of the last change of `status`, whatever else changes.
fn with_transition_time(mut new: Value, old: Option<&Value>) -> Value {
    let kept = old
        .filter(|old| old["status"] == new["status"])
        .and_then(|old| old.get("lastTransitionTime"))
        .cloned();
    if let Some(fields) = new.as_object_mut() {
        let time = kept
            .or_else(|| fields.remove("lastTransitionTime"))
            .unwrap_or_else(|| json!(Time(Timestamp::now())));
        fields.insert("lastTransitionTime".into(), time);
    }
    new
}

/// The part of `value` that any of the `managedFields` trees in `owned` covers. Null if that is nothing.
fn project(value: &Value, owned: &[&Value]) -> Value {
    let keys = || {
        owned
            .iter()
            .filter_map(|tree| tree.as_object())
            .flatten()
            .filter(|(key, _)| *key != ".")
    };
    let part =
        |value: &Value, below: Vec<&Value>| (!below.is_empty()).then(|| project(value, &below));
    match value {
        _ if owned.is_empty() => Value::Null,
        _ if keys().next().is_none() => value.clone(),
        Value::Object(fields) => {
            let below = |name: &str| {
                owned
                    .iter()
                    .filter_map(|tree| tree.get(format!("f:{name}")))
                    .collect()
            };
            fields
                .iter()
                .filter_map(|(name, value)| Some((name.clone(), part(value, below(name))?)))
                .collect()
        }
        Value::Array(items) => {
            // By the names of a key's fields, which a set has none of, and then by the key.
            let mut index = HashMap::<Vec<String>, HashMap<Value, Vec<&Value>>>::new();
            for (key, below) in keys()
                .filter_map(|(key, below)| Some((key.get(2..)?.parse::<Value>().ok()?, below)))
            {
                let names = key
                    .as_object()
                    .map(|key| key.keys().cloned().collect())
                    .unwrap_or_default();
                index
                    .entry(names)
                    .or_default()
                    .entry(key)
                    .or_default()
                    .push(below);
            }
            let key_of = |item: &Value, names: &[String]| match names {
                [] => item.clone(),
                _ => names
                    .iter()
                    .filter_map(|name| Some((name.clone(), item.get(name)?.clone())))
                    .collect(),
            };
            let below = |item: &Value| {
                index
                    .iter()
                    .filter_map(|(names, keys)| keys.get(&key_of(item, names)))
                    .flatten()
                    .copied()
                    .collect()
            };
            items
                .iter()
                .filter_map(|item| part(item, below(item)))
                .collect()
        }
        scalar => scalar.clone(),
    }
}

fn list(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn text<'a>(condition: &'a Value, name: &str) -> &'a str {
    condition[name].as_str().unwrap_or_default()
}
