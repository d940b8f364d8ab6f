//! Turns a closure that edits a typed object into a JSON patch for the stored object.

use std::{collections::HashMap, fmt, sync::Arc};

use json_patch::Patch;
use parking_lot::Mutex;
use serde_json::{Map, Value};

use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Snapshot},
};

/// The closure that was given to [`Context::patch`](crate::Context::patch), with the object's Rust
/// type erased.
#[derive(Clone)]
pub struct Edit {
    run: Arc<RunEdit>,
    /// Whether changes outside the object's `status` are ignored.
    pub(super) status_only: bool,
    /// The latest result. The layers and the base service all ask about the same state of the
    /// object, and must get the same patch even if the closure is not deterministic.
    last: Arc<Mutex<Option<LastPatch>>>,
}

/// Decodes an object into its Rust type, and runs the caller's closure on it.
type RunEdit = dyn Fn(&Snapshot) -> Result<Edited, Error> + Send + Sync;

/// An object as its Rust type serialises it, before and after the caller's closure has run.
struct Edited {
    before: Value,
    after: Value,
}

struct LastPatch {
    from: Snapshot,
    changes: Arc<Patch>,
}

impl Edit {
    pub(crate) fn new<K: AnyObject>(edit: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        let run = move |live: &Snapshot| {
            let encode = |object: &K| {
                serde_json::to_value(object).map_err(|error| {
                    Error::cannot(ErrorKind::Usage, "encode", live.target(), error)
                })
            };
            let mut object: K = live.decode()?;
            let before = encode(&object)?;
            edit(&mut object);
            let after = encode(&object)?;
            Ok(Edited { before, after })
        };
        Self {
            run: Arc::new(run),
            status_only: false,
            last: Arc::default(),
        }
    }

    /// Returns the whole object that results from applying this edit to `live`.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Decode`] if `live` does not fit the closure's Rust type, and with
    /// [`ErrorKind::Usage`] if the edited object cannot be serialised.
    pub fn apply_to(&self, live: &Snapshot) -> Result<Value, Error> {
        let mut object = live.decode()?;
        if json_patch::patch(&mut object, &self.changes(live)?).is_err() {
            let cause = "the changes do not fit it";
            return Err(Error::cannot(
                ErrorKind::Usage,
                "patch",
                live.target(),
                cause,
            ));
        }
        Ok(object)
    }

    /// Runs the closure on a copy of `live`, and returns its changes as a JSON patch.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Decode`] if `live` does not fit the closure's Rust type, and with
    /// [`ErrorKind::Usage`] if the edited object cannot be serialised.
    pub fn changes(&self, live: &Snapshot) -> Result<Arc<Patch>, Error> {
        if let Some(last) = &*self.last.lock()
            && last.from.is_same_as(live)
        {
            return Ok(last.changes.clone());
        }

        let mut edited = (self.run)(live)?;
        if self.status_only {
            keep_only_status(&mut edited.before);
            keep_only_status(&mut edited.after);
        }
        let changes = Arc::new(changes_between(
            live.decode()?,
            &edited.before,
            edited.after,
        ));
        *self.last.lock() = Some(LastPatch {
            from: live.clone(),
            changes: changes.clone(),
        });
        Ok(changes)
    }
}

/// Returns the patch that makes in `stored` the changes from `before` to `after`, which are the
/// object as its Rust type serialises it before and after an edit.
pub(crate) fn changes_between(mut stored: Value, before: &Value, after: Value) -> Patch {
    narrow(&mut stored, before, &after);
    let mut wanted = stored.clone();
    graft(&mut wanted, before, after);
    json_patch::diff(&stored, &wanted)
}

fn keep_only_status(object: &mut Value) {
    if let Value::Object(fields) = object {
        fields.retain(|name, _| name == "status");
    }
}

/// Removes from `stored` the fields in which `before` and `after` agree. Few fields usually remain,
/// which makes the rest of the work cheap.
fn narrow(stored: &mut Value, before: &Value, after: &Value) {
    let (Value::Object(stored), Value::Object(before), Value::Object(after)) =
        (stored, before, after)
    else {
        return;
    };
    stored.retain(|name, _| before.get(name) != after.get(name));
    for (name, stored) in stored {
        if let (Some(before), Some(after)) = (before.get(name), after.get(name)) {
            narrow(stored, before, after);
        }
    }
}

/// Makes in `stored` the changes that lead from `before` to `after`.
///
/// `before` and `after` went through the Rust type. They lack the fields that the type does not
/// know, and they have nulls and defaults that the API server does not store. A patch computed
/// directly from one to the other would name paths that the stored object does not have.
fn graft(stored: &mut Value, before: &Value, after: Value) {
    if *before == after {
        return;
    }
    match (stored, before, after) {
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            graft_fields(stored, before, after);
        }
        (Value::Array(stored), Value::Array(before), Value::Array(after))
            if stored.len() == before.len() =>
        {
            graft_items(stored, before, after);
        }
        (stored, _, after) => *stored = without_nulls(after),
    }
}

fn graft_fields(
    stored: &mut Map<String, Value>,
    before: &Map<String, Value>,
    after: Map<String, Value>,
) {
    for name in before.keys() {
        if !after.contains_key(name) {
            stored.remove(name);
        }
    }
    for (name, after) in after {
        let before = before.get(&name).unwrap_or(&Value::Null);
        if *before == after {
            continue;
        }
        if after.is_null() {
            stored.remove(&name);
        } else if let Some(stored) = stored.get_mut(&name) {
            graft(stored, before, after);
        } else {
            stored.insert(name, without_nulls(after));
        }
    }
}

/// Grafts the changes to a list, whose `stored` items correspond one to one to those of `before`.
///
/// An item keeps the fields that the Rust type does not know if the closure only moved it, or edited
/// it without changing its `name`. An edited item that has no name of its own must stay in place.
fn graft_items(stored: &mut Vec<Value>, before: &[Value], after: Vec<Value>) {
    let mut unused: Vec<Option<Value>> = stored.drain(..).map(Some).collect();
    let mut take_stored = |place: usize| unused.get_mut(place).and_then(Option::take);

    // Equal items are matched in order, so each list of places is reversed and then popped.
    let mut places = HashMap::<&Value, Vec<usize>>::new();
    for (place, item) in before.iter().enumerate().rev() {
        places.entry(item).or_default().push(place);
    }
    let mut unchanged = Vec::with_capacity(after.len());
    for item in &after {
        let old_place = places.get_mut(item).and_then(Vec::pop);
        unchanged.push(old_place.and_then(&mut take_stored));
    }

    // A name that several items share identifies none of them.
    let mut named = HashMap::<&Value, Option<usize>>::new();
    for (place, item) in before.iter().enumerate() {
        if let Some(name) = item.get("name").filter(|name| !name.is_null()) {
            named
                .entry(name)
                .and_modify(|first| *first = None)
                .or_insert(Some(place));
        }
    }

    for (place, (unchanged, after)) in unchanged.into_iter().zip(after).enumerate() {
        let namesake = after.get("name").and_then(|name| *named.get(name)?);
        let place = namesake.unwrap_or(place);
        if let Some(item) = unchanged {
            stored.push(item);
        } else if let Some(before) = before.get(place)
            && before.get("name") == after.get("name")
            && let Some(mut item) = take_stored(place)
        {
            graft(&mut item, before, after);
            stored.push(item);
        } else {
            stored.push(without_nulls(after));
        }
    }
}

/// Removes every field whose value is null. serde writes `None` as null unless it is told
/// otherwise, and a CRD schema refuses null for a field that is not nullable.
pub(super) fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Edit").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn grafted(mut stored: Value, before: Value, after: Value) -> Value {
        graft(&mut stored, &before, after);
        stored
    }

    #[test]
    fn fields_that_the_type_does_not_know_stay() {
        let stored = grafted(
            json!({"a": 1, "b": 1, "new": 1}),
            json!({"a": 1, "b": 1}),
            json!({"a": 2}),
        );
        assert_eq!(stored, json!({"a": 2, "new": 1}));
    }

    #[test]
    fn the_types_nulls_and_defaults_are_not_written() {
        let before = json!({"status": null, "size": 0, "note": "x"});
        let after = json!({"status": {"id": 1, "url": null}, "size": 0, "note": null});
        assert_eq!(
            grafted(json!({"note": "x"}), before, after),
            json!({"status": {"id": 1}})
        );
    }

    #[test]
    fn unknown_fields_follow_their_item_through_a_list() {
        let stored = json!([{"name": "a", "x": 1}, {"name": "b", "x": 2}, {"name": "c", "x": 3}]);
        let before = json!([{"name": "a"}, {"name": "b"}, {"name": "c"}]);
        let after = json!([{"name": "b"}, {"name": "d"}, {"name": "c", "on": true}]);
        let expected =
            json!([{"name": "b", "x": 2}, {"name": "d"}, {"name": "c", "x": 3, "on": true}]);
        assert_eq!(grafted(stored, before, after), expected);
    }

    #[test]
    fn unknown_fields_follow_an_item_that_is_both_moved_and_edited() {
        let stored = json!([{"name": "a", "x": 1}, {"name": "b", "x": 2}]);
        let before = json!([{"name": "a"}, {"name": "b"}]);
        let after = json!([{"name": "b", "on": true}]);
        let expected = json!([{"name": "b", "x": 2, "on": true}]);
        assert_eq!(grafted(stored, before, after), expected);
    }
}
