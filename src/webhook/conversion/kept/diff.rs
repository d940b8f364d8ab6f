//! Finds what the round trip of an object has lost or changed.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::{How, Kept, Step, canonical, digest, restore::restore};
use crate::webhook::conversion::schema;

/// The fields that commonly identify an item, for a list whose schema names none.
const USUAL_KEYS: [&str; 4] = ["name", "type", "key", "id"];

/// Returns what turns `returned` into `original`, which has this `schema`.
pub(in super::super) fn losses(original: &Value, returned: &Value, schema: &Value) -> Vec<Kept> {
    let mut walk = Walk::default();
    walk.compare(Some(original), Some(returned), schema, 0);
    let all: Vec<&Kept> = walk.kept.iter().collect();
    if all.is_empty() || restore(returned, &all) == *original {
        return walk.kept;
    }
    // Two items may share a digest. Whole top-level fields can always be restored.
    let mut walk = Walk::default();
    for name in names(original.as_object(), returned.as_object()) {
        if original.get(name) != returned.get(name) {
            walk.path = vec![Step::Field(name.clone())];
            walk.keep(How::Set, original.get(name), returned.get(name), 0);
        }
    }
    walk.kept
}

#[derive(Default)]
struct Walk {
    path: Vec<Step>,
    kept: Vec<Kept>,
}

impl Walk {
    fn keep(&mut self, how: How, value: Option<&Value>, was: Option<&Value>, anchor: usize) {
        self.kept.push(Kept {
            path: self.path.clone(),
            anchor,
            how,
            was: was.cloned(),
            value: value.cloned(),
        });
    }

    fn descend(&mut self, step: Step, pair: [Option<&Value>; 2], schema: &Value, anchor: usize) {
        let [original, returned] = pair;
        self.path.push(step);
        self.compare(original, returned, schema, anchor);
        self.path.pop();
    }

    fn compare(
        &mut self,
        original: Option<&Value>,
        returned: Option<&Value>,
        schema: &Value,
        anchor: usize,
    ) {
        if original == returned {
            return;
        }
        let anchor = returned.map_or(anchor, |_| self.path.len());
        match (original, returned) {
            (Some(Value::Object(fields)), None | Some(Value::Object(_)))
                if returned.is_some() || !fields.is_empty() =>
            {
                let returned = returned.and_then(Value::as_object);
                for name in names(Some(fields), returned) {
                    let pair = [fields.get(name), returned.and_then(|it| it.get(name))];
                    let step = Step::Field(name.clone());
                    self.descend(step, pair, schema::field(schema, name), anchor);
                }
            }
            (Some(Value::Array(items)), None | Some(Value::Array(_))) if !items.is_empty() => {
                let others = returned.and_then(Value::as_array);
                let others = others.map_or(&[][..], Vec::as_slice);
                if let Some(keys) = choose_keys(items, others, schema) {
                    self.compare_keyed(items, others, &keys, &schema["items"], anchor);
                } else if items.len() == others.len() && items.iter().all(Value::is_object) {
                    self.compare_placed(items, others, &schema["items"], anchor);
                } else if let Some(tail) = items.strip_prefix(others)
                    && !others.is_empty()
                {
                    self.keep(How::Append, Some(&json!(tail)), None, anchor);
                } else {
                    self.keep(How::Set, original, returned, anchor);
                }
            }
            _ => self.keep(How::Set, original, returned, anchor),
        }
    }

    fn compare_keyed(
        &mut self,
        items: &[Value],
        returned: &[Value],
        keys: &[&str],
        schema: &Value,
        anchor: usize,
    ) {
        let mut others: HashMap<String, &Value> = HashMap::new();
        for item in returned {
            others.insert(canonical(&json!(key_of(item, keys))), item);
        }
        for item in items {
            let key = key_of(item, keys);
            let other = others.remove(&canonical(&json!(key)));
            // The step itself holds the keys of an item that is lost.
            let mut rest = item.clone();
            if let (None, Value::Object(fields)) = (other, &mut rest) {
                fields.retain(|name, _| !key.contains_key(name));
            }
            self.descend(Step::Keyed { key }, [Some(&rest), other], schema, anchor);
        }
        for item in returned {
            let key = key_of(item, keys);
            if others.contains_key(&canonical(&json!(key))) {
                self.descend(Step::Keyed { key }, [None, Some(item)], schema, anchor);
            }
        }
        let order = |items: &[Value]| items.iter().map(|it| key_of(it, keys)).collect::<Value>();
        if items.len() > 1 && order(items) != order(returned) {
            self.keep(How::Order, Some(&order(items)), None, anchor);
        }
    }

    fn compare_placed(
        &mut self,
        items: &[Value],
        returned: &[Value],
        schema: &Value,
        anchor: usize,
    ) {
        let digests: Vec<u32> = returned.iter().map(digest).collect();
        let sum = digests.iter().fold(0u32, |sum, it| sum.wrapping_add(*it));
        let mut counts: HashMap<u32, usize> = HashMap::new();
        for (index, ((item, other), digest)) in items.iter().zip(returned).zip(digests).enumerate()
        {
            let count = counts.entry(digest).or_default();
            let step = Step::Placed {
                digest,
                nth: *count,
                index,
                rest: sum.wrapping_sub(digest),
            };
            *count += 1;
            self.descend(step, [Some(item), Some(other)], schema, anchor);
        }
    }
}

fn names<'a>(
    one: Option<&'a Map<String, Value>>,
    other: Option<&'a Map<String, Value>>,
) -> BTreeSet<&'a String> {
    one.into_iter().chain(other).flat_map(Map::keys).collect()
}

/// Returns the fields of `item` that are called `keys`.
pub(super) fn key_of(item: &Value, keys: &[&str]) -> Map<String, Value> {
    let field = |key: &&str| Some((key.to_string(), item.get(key)?.clone()));
    keys.iter().filter_map(field).collect()
}

/// Returns fields that every item has, and that tell the items of each list apart.
fn choose_keys<'a>(one: &[Value], other: &[Value], schema: &'a Value) -> Option<Vec<&'a str>> {
    let identifies = |keys: &[&str], items: &[Value]| {
        let mut seen = HashSet::new();
        items.iter().all(|item| {
            let key = key_of(item, keys);
            key.len() == keys.len() && seen.insert(canonical(&json!(key)))
        })
    };
    let usual = USUAL_KEYS.map(|key| vec![key]);
    let mut choices = [schema::list_keys(schema)].into_iter().chain(usual);
    choices.find(|keys| !keys.is_empty() && identifies(keys, one) && identifies(keys, other))
}
