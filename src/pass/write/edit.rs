use std::{collections::HashMap, fmt, sync::Arc};

use json_patch::Patch;
use parking_lot::Mutex;
use serde_json::{Map, Value};

use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Snapshot},
};

type BeforeAndAfter = dyn Fn(&Snapshot) -> Result<[Value; 2], Error> + Send + Sync;

/// The closure of a JSON patch, with its type erased.
#[derive(Clone)]
pub struct Edit {
    typed: Arc<BeforeAndAfter>,
    pub(super) status_only: bool,
    /// The layers and the base service all ask about one state, and so get one answer.
    last: Arc<Mutex<Option<Worked>>>,
}

struct Worked {
    from: Snapshot,
    changes: Arc<Patch>,
}

impl Edit {
    pub(crate) fn new<K: AnyObject>(edit: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        let typed = move |live: &Snapshot| {
            let encode = |object: &K| {
                serde_json::to_value(object).map_err(|error| {
                    Error::cannot(ErrorKind::Usage, "encode", live.target(), error)
                })
            };
            let mut object: K = live.decode()?;
            let before = encode(&object)?;
            edit(&mut object);
            Ok([before, encode(&object)?])
        };
        Self {
            typed: Arc::new(typed),
            status_only: false,
            last: Arc::default(),
        }
    }

    /// The whole object that the patch would leave of `live`.
    pub fn apply_to(&self, live: &Snapshot) -> Result<Value, Error> {
        let mut object = live.decode()?;
        json_patch::patch(&mut object, &self.changes(live)?).map_err(|_| {
            Error::cannot(
                ErrorKind::Usage,
                "patch",
                live.target(),
                "the changes do not fit it",
            )
        })?;
        Ok(object)
    }

    /// Runs the closure on a copy of `live`, and gives what it has changed.
    pub fn changes(&self, live: &Snapshot) -> Result<Arc<Patch>, Error> {
        if let Some(last) = self
            .last
            .lock()
            .as_ref()
            .filter(|last| last.from.is_same_as(live))
        {
            return Ok(last.changes.clone());
        }
        let [mut before, mut after] = (self.typed)(live)?;
        if self.status_only {
            for object in [&mut before, &mut after]
                .into_iter()
                .filter_map(Value::as_object_mut)
            {
                object.retain(|name, _| name == "status");
            }
        }
        let mut stored: Value = live.decode()?;
        narrow(&mut stored, &before, &after);
        let mut wanted = stored.clone();
        graft(&mut wanted, &before, after);
        let changes = Arc::new(json_patch::diff(&stored, &wanted));
        *self.last.lock() = Some(Worked {
            from: live.clone(),
            changes: changes.clone(),
        });
        Ok(changes)
    }
}

/// Cuts `stored` down to the fields in which `before` and `after` differ, which are usually very few.
fn narrow(stored: &mut Value, before: &Value, after: &Value) {
    let (Value::Object(stored), Value::Object(before), Value::Object(after)) =
        (stored, before, after)
    else {
        return;
    };
    stored.retain(|name, stored| match (before.get(name), after.get(name)) {
        (old, new) if old == new => false,
        (Some(old), Some(new)) => {
            narrow(stored, old, new);
            true
        }
        _ => true,
    });
}

/// Makes in `stored` the changes that lead from `before` to `after`.
///
/// Those two went through the Rust type, so they lack the fields that it does not know and have nulls and defaults
/// that the server does not store. A patch from one to the other would name paths that are not there.
fn graft(stored: &mut Value, before: &Value, after: Value) {
    match (stored, before, after) {
        (_, before, after) if *before == after => {}
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            graft_fields(stored, before, after)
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
    for name in before.keys().filter(|name| !after.contains_key(*name)) {
        stored.remove(name);
    }
    for (name, after) in after {
        let before = before.get(&name).unwrap_or(&Value::Null);
        match stored.get_mut(&name) {
            _ if *before == after => {}
            _ if after.is_null() => _ = stored.remove(&name),
            Some(stored) => graft(stored, before, after),
            None => _ = stored.insert(name, without_nulls(after)),
        }
    }
}

/// An item keeps its unknown fields if it was moved unchanged, or edited where it stood.
fn graft_items(stored: &mut Vec<Value>, before: &[Value], after: Vec<Value>) {
    let mut places = HashMap::<&Value, Vec<usize>>::new();
    for (place, item) in before.iter().enumerate().rev() {
        places.entry(item).or_default().push(place);
    }
    let origins: Vec<Option<usize>> = after
        .iter()
        .map(|item| places.get_mut(item)?.pop())
        .collect();
    let mut old: Vec<Option<Value>> = stored.drain(..).map(Some).collect();
    let mut take = |place: usize| old.get_mut(place)?.take();
    let moved: Vec<Option<Value>> = origins.into_iter().map(|origin| take(origin?)).collect();
    for (place, (moved, after)) in moved.into_iter().zip(after).enumerate() {
        let same_item = before
            .get(place)
            .filter(|before| before.get("name") == after.get("name"));
        stored.push(moved.unwrap_or_else(|| {
            let (mut item, before) = same_item
                .and_then(|before| Some((take(place)?, before)))
                .unwrap_or((Value::Null, &Value::Null));
            graft(&mut item, before, after);
            item
        }));
    }
}

/// serde writes `None` as null unless told otherwise, and a schema that is not nullable refuses that.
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
}
