//! Keeps the `managedFields` of ConfigMaps, and merges a forced server-side apply by them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::text;

/// The maps and lists whose items have owners. All but `data` are in `metadata`.
const SECTIONS: [&str; 5] = [
    "data",
    "labels",
    "annotations",
    "finalizers",
    "ownerReferences",
];

/// An item's section, and its key in `fieldsV1`.
type Field = (&'static str, String);
type Items<'a> = BTreeMap<Field, &'a Value>;

/// One entry of `managedFields`.
struct Entry {
    manager: String,
    operation: String,
    time: String,
    fields: BTreeSet<Field>,
}

/// Corrects `new`, which is `sent` merged over `old`, to what an apply by `manager` leaves.
pub(super) fn apply(old: &Value, sent: &Value, new: &mut Value, manager: &str, now: &str) {
    let mut entries = entries_of(old);
    let before = items_of(old);
    let sent = items_of(sent);
    let ours = position(&mut entries, manager, "Apply");
    let applied_before = std::mem::take(&mut entries[ours].fields);

    let mut after = before.clone();
    after.retain(|field, _| {
        !applied_before.contains(field) || entries.iter().any(|entry| entry.fields.contains(field))
    });
    after.extend(sent.clone());
    disown_changes(&mut entries, &before, &after);
    entries[ours].fields = sent.into_keys().collect();
    if before != after || entries[ours].time.is_empty() {
        entries[ours].time = now.into();
    }
    set_items(new, &after);
    set_entries(new, entries);
}

/// Credits to `manager` each field in which `new` differs from `old`.
pub(super) fn credit_update(old: &Value, new: &mut Value, manager: &str, now: &str) {
    let mut entries = entries_of(new);
    let before = items_of(old);
    let after = items_of(new);
    disown_changes(&mut entries, &before, &after);
    let ours = position(&mut entries, manager, "Update");
    for (field, value) in after {
        if before.get(&field) != Some(&value) {
            entries[ours].fields.insert(field);
            entries[ours].time = now.into();
        }
    }
    set_entries(new, entries);
}

fn disown_changes(entries: &mut [Entry], before: &Items<'_>, after: &Items<'_>) {
    for entry in entries {
        entry
            .fields
            .retain(|field| before.get(field) == after.get(field));
    }
}

/// Returns the index of a manager's entry, which is added if it is missing.
fn position(entries: &mut Vec<Entry>, manager: &str, operation: &str) -> usize {
    let is_it = |entry: &Entry| entry.manager == manager && entry.operation == operation;
    if let Some(index) = entries.iter().position(is_it) {
        return index;
    }
    entries.push(Entry {
        manager: manager.into(),
        operation: operation.into(),
        time: String::new(),
        fields: BTreeSet::new(),
    });
    entries.len() - 1
}

fn items_of(object: &Value) -> Items<'_> {
    let mut items = Items::new();
    for section in SECTIONS {
        let parent = if section == "data" {
            object
        } else {
            &object["metadata"]
        };
        for (key, value) in parent[section].as_object().into_iter().flatten() {
            items.insert((section, format!("f:{key}")), value);
        }
        for item in parent[section].as_array().into_iter().flatten() {
            let key = match section {
                "finalizers" => format!("v:{item}"),
                _ => format!("k:{{\"uid\":{}}}", item["uid"]),
            };
            items.insert((section, key), item);
        }
    }
    items
}

fn set_items(object: &mut Value, items: &Items<'_>) {
    for section in SECTIONS {
        let mut map = Map::new();
        let mut list = Vec::new();
        for ((_, key), &value) in items.iter().filter(|(field, _)| field.0 == section) {
            match key.strip_prefix("f:") {
                Some(key) => _ = map.insert(key.into(), value.clone()),
                None => list.push(value.clone()),
            }
        }
        let parent = if section == "data" {
            &mut *object
        } else {
            &mut object["metadata"]
        };
        if !map.is_empty() {
            parent[section] = map.into();
        } else if !list.is_empty() {
            parent[section] = list.into();
        } else {
            parent.as_object_mut().unwrap().remove(section);
        }
    }
}

fn entries_of(object: &Value) -> Vec<Entry> {
    let mut entries = Vec::new();
    for entry in object["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let owned = &entry["fieldsV1"];
        let mut fields = BTreeSet::new();
        for section in SECTIONS {
            let parent = if section == "data" {
                owned
            } else {
                &owned["f:metadata"]
            };
            for (key, _) in parent[format!("f:{section}")]
                .as_object()
                .into_iter()
                .flatten()
            {
                fields.insert((section, key.clone()));
            }
        }
        entries.push(Entry {
            manager: text(&entry["manager"]).into(),
            operation: text(&entry["operation"]).into(),
            time: text(&entry["time"]).into(),
            fields,
        });
    }
    entries
}

fn set_entries(object: &mut Value, entries: Vec<Entry>) {
    let mut list = Vec::new();
    for entry in entries.into_iter().filter(|entry| !entry.fields.is_empty()) {
        let mut stored = json!({
            "manager": entry.manager,
            "operation": entry.operation,
            "apiVersion": "v1",
            "time": entry.time,
            "fieldsType": "FieldsV1",
        });
        for (section, key) in entry.fields {
            let owned = &mut stored["fieldsV1"];
            let parent = if section == "data" {
                owned
            } else {
                &mut owned["f:metadata"]
            };
            parent[format!("f:{section}")][key] = json!({});
        }
        list.push(stored);
    }
    object["metadata"]["managedFields"] = list.into();
}
