//! Builds a JSON patch whose `test` operations make it safe without a resourceVersion.

use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::{super::decide::NextStep, Purpose};
use crate::{object::Snapshot, util::pointer_to};

/// The API server refuses a JSON patch with more operations than this.
const MAX_OPERATIONS: usize = 10_000;
/// The API server refuses a request with a larger body than this.
const MAX_BYTES: usize = 3 << 20;

pub(super) const MANAGED_FIELDS: &str = "/metadata/managedFields";

/// A JSON patch whose tests all run before its first change.
#[derive(Default)]
pub(super) struct GuardedPatch {
    tests: Vec<Value>,
    changes: Vec<Value>,
}

impl GuardedPatch {
    pub(super) fn for_uid(uid: &str) -> Self {
        let mut patch = Self::default();
        patch.require("/metadata/uid", Some(&uid.into()));
        patch
    }

    /// Requires `value` at `path`, or with `None`, that its parent has no such member.
    pub(super) fn require(&mut self, path: &str, value: Option<&Value>) {
        match value {
            // A test for null passes if the member is missing.
            None | Some(Value::Null) => self.test(path, &Value::Null),
            Some(value) => self.require_parts(path, value),
        }
    }

    fn require_parts(&mut self, path: &str, value: &Value) {
        match value {
            _ if is_comparable(value) => self.test(path, value),
            Value::Object(fields) => {
                for (name, value) in fields {
                    self.require_parts(&pointer_to(path, name), value);
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.require_parts(&format!("{path}/{index}"), item);
                }
            }
            _ => {}
        }
    }

    fn test(&mut self, path: &str, value: &Value) {
        let test = json!({"op": "test", "path": path, "value": value});
        // Neighbouring changes to one list ask for the same test.
        if self.tests.last() != Some(&test) {
            self.tests.push(test);
        }
    }

    /// Requires the object to be at `path` as `stored` is, also if `stored` has nothing there.
    pub(super) fn require_unchanged(&mut self, stored: &Value, mut path: &str) {
        while let Some((parent, _)) = path.rsplit_once('/')
            && stored.pointer(parent).is_none_or(Value::is_null)
        {
            path = parent;
        }
        self.require(path, stored.pointer(path));
    }

    /// Sets a member of an object, or inserts an item into a list.
    pub(super) fn add(&mut self, path: &str, value: &Value) {
        let add = json!({"op": "add", "path": path, "value": value});
        self.changes.push(add);
    }

    pub(super) fn replace(&mut self, path: &str, value: &Value) {
        let replace = json!({"op": "replace", "path": path, "value": value});
        self.changes.push(replace);
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.changes.push(json!({"op": "remove", "path": path}));
    }

    /// Removes a member of an object, whether or not it is there.
    pub(super) fn clear(&mut self, path: &str) {
        self.add(path, &Value::Null);
        self.remove(path);
    }

    /// Adds `changes`, which were worked out from `stored`, and requires what they overwrite.
    pub(super) fn edit(&mut self, stored: &Value, changes: &[PatchOperation]) {
        for change in changes {
            self.require_unchanged(stored, overwritten_by(change, stored));
            self.changes.push(json!(change));
        }
    }

    /// Adds the changes of the JSON merge patch `changes` to the object at `path`, last seen as `stored`.
    pub(super) fn merge(&mut self, path: &str, stored: &Value, changes: &Value) {
        for (name, change) in changes.as_object().into_iter().flatten() {
            let is_identity = matches!(
                name.as_str(),
                "name" | "namespace" | "uid" | "resourceVersion"
            );
            if is_identity && path == "/metadata" {
                continue;
            }
            let path = pointer_to(path, name);
            match (change, stored.get(name)) {
                (Value::Null, _) => self.clear(&path),
                (Value::Object(_), Some(stored)) if stored.is_object() => {
                    self.merge(&path, stored, change);
                }
                (Value::Object(_), stored) => {
                    let mut merged = Value::Null;
                    json_patch::merge(&mut merged, change);
                    self.require(&path, stored);
                    self.add(&path, &merged);
                }
                _ => self.add(&path, change),
            }
        }
    }

    /// Makes the `managedFields` of `live` into `wanted`, and leaves alone the entries that stay. The
    /// entry of whoever makes the object hot may therefore change meanwhile.
    pub(super) fn set_managed_fields(&mut self, live: &Snapshot, wanted: &[Value]) {
        let stored = stored_entries(live);
        if stored.is_empty() {
            self.require(MANAGED_FIELDS, None);
            self.add(MANAGED_FIELDS, &wanted.into());
            return;
        }
        for (index, entry) in stored.iter().enumerate().rev() {
            if !wanted.contains(entry) {
                let path = format!("{MANAGED_FIELDS}/{index}");
                self.require(&path, Some(entry));
                self.remove(&path);
            }
        }
        for entry in wanted.iter().filter(|entry| !stored.contains(entry)) {
            self.add(&format!("{MANAGED_FIELDS}/-"), entry);
        }
    }

    /// Returns the step that sends the patch to `live`, or `None` if the patch is too large.
    pub(super) fn into_step(mut self, live: &Snapshot, purpose: Purpose) -> Option<NextStep> {
        self.tests.append(&mut self.changes);
        let count = self.tests.len();
        let body = escape_as_go_does(&Value::Array(self.tests).to_string());
        (count <= MAX_OPERATIONS && body.len() <= MAX_BYTES).then(|| NextStep::SendGuarded {
            live: live.clone(),
            body,
            purpose,
        })
    }
}

/// Returns the `managedFields` entries of `live` as the API server sent them.
pub(super) fn stored_entries(live: &Snapshot) -> Vec<Value> {
    serde_json::from_str(&live.managed_fields_json()).unwrap_or_default()
}

/// Returns the path of the part of `stored` that must hold for `change` to mean the same.
///
/// An index means nothing once a list has changed. So a change inside an item requires that whole
/// item, and adding or removing an item requires the whole list.
fn overwritten_by<'a>(change: &'a PatchOperation, stored: &Value) -> &'a str {
    let path = change.path().as_str();
    let mut ends = path.match_indices('/').map(|(index, _)| index);
    let is_list = |end: &usize| stored.pointer(&path[..*end]).is_some_and(Value::is_array);
    match (ends.find(is_list), ends.next()) {
        (None, _) => path,
        (Some(_), Some(item_end)) => &path[..item_end],
        (Some(list_end), None) => &path[..list_end],
    }
}

/// Returns `true` if the API server can be trusted to find `value` equal to itself.
///
/// It compares numbers by their text, and Go writes very large, very small and whole floats in
/// another way than we do. A null inside a list makes its handler panic.
fn is_comparable(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Number(number) if number.is_f64() => number
            .as_f64()
            .is_some_and(|float| float.abs() >= 1e-4 && float.fract() != 0.0),
        Value::Object(fields) => fields.values().all(is_comparable),
        Value::Array(items) => items.iter().all(is_comparable),
        _ => true,
    }
}

/// The API server compares the strings of a `test` as they are spelt in JSON, so we must escape the
/// same characters as Go's encoder. They can occur only inside strings.
fn escape_as_go_does(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if matches!(c, '<' | '>' | '&' | '\u{2028}' | '\u{2029}') {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
