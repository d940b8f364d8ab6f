//! Puts kept fields back, except where an edit at the other version has contradicted them.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::{How, Kept, Step, canonical, diff::key_of, digest};

/// How many candidates are tried for one object. Each contradiction takes a few.
const MAX_TRIALS: usize = 256;

/// Returns `content` with as many of the `kept` fields as leave it consistent with the edit.
///
/// Fields that are close to each other are tried together, because the fields of one variant of a
/// union make no sense apart.
pub(in super::super) fn restore_consistent(
    content: &Value,
    kept: &[Kept],
    is_consistent: impl Fn(&Value) -> bool,
) -> Value {
    let mut best = content.clone();
    let mut accepted: Vec<&Kept> = Vec::new();
    // Each entry holds groups of fields, and the number of steps that the paths in a group share.
    let mut pending = vec![(vec![Vec::from_iter(kept)], 0)];
    for _ in 0..MAX_TRIALS {
        let Some((mut groups, depth)) = pending.pop() else {
            break;
        };
        let mut trial = accepted.clone();
        trial.extend(groups.iter().flatten());
        let candidate = restore(content, &trial);
        if candidate == best || is_consistent(&candidate) {
            best = candidate;
            accepted = trial;
            continue;
        }
        let mut depth = depth;
        while let [group] = groups.as_slice()
            && group.iter().any(|kept| kept.path.len() > depth)
        {
            let (here, below) = split(group, depth);
            groups = below.into_iter().map(|(_, group)| group).collect();
            groups.extend((!here.is_empty()).then_some(here));
            depth += 1;
        }
        if groups.len() > 1 {
            let second_half = groups.split_off(groups.len() / 2);
            pending.extend([(second_half, depth), (groups, depth)]);
        }
    }
    best
}

/// Returns `content` with each of the `kept` fields whose place has not been edited.
pub(super) fn restore(content: &Value, kept: &[&Kept]) -> Value {
    restore_at(Some(content.clone()), kept, 0).unwrap_or_else(|| json!({}))
}

type Groups<'a> = Vec<(&'a Step, Vec<&'a Kept>)>;

/// Separates the fields whose path ends after `depth` steps, and groups the rest by their next step.
fn split<'a>(kept: &[&'a Kept], depth: usize) -> (Vec<&'a Kept>, Groups<'a>) {
    let mut here = Vec::new();
    let mut below: BTreeMap<String, (&Step, Vec<&Kept>)> = BTreeMap::new();
    for &one in kept {
        match one.path.get(depth) {
            Some(step) => {
                let (_, group) = below.entry(step.identity()).or_insert((step, Vec::new()));
                group.push(one);
            }
            None => here.push(one),
        }
    }
    (here, below.into_values().collect())
}

fn restore_at(mut now: Option<Value>, kept: &[&Kept], depth: usize) -> Option<Value> {
    let is_absent = now.as_ref().is_none_or(Value::is_null);
    let mut kept = kept.to_vec();
    kept.retain(|kept| !is_absent || kept.anchor < depth || kept.was == now && now.is_some());
    let (here, below) = split(&kept, depth);
    if let Some(set) = here.iter().find(|kept| kept.how == How::Set)
        && (set.was == now || set.was.is_none() && is_absent)
    {
        return set.value.clone();
    }

    match (&mut now, below.first()) {
        (Some(Value::Object(fields)), _) => restore_fields(fields, below, depth),
        (Some(Value::Array(items)), _) => restore_items(items, below, depth),
        (_, Some((Step::Field(_), _))) if is_absent => {
            let mut fields = Map::new();
            restore_fields(&mut fields, below, depth);
            now = (!fields.is_empty()).then(|| fields.into()).or(now);
        }
        (_, Some(_)) if is_absent => {
            let mut items = Vec::new();
            restore_items(&mut items, below, depth);
            now = (!items.is_empty()).then(|| items.into()).or(now);
        }
        _ => {}
    }
    if let Some(Value::Array(items)) = &mut now {
        for kept in here {
            match (kept.how, &kept.value) {
                (How::Append, Some(Value::Array(tail))) => items.extend_from_slice(tail),
                (How::Order, Some(Value::Array(order))) => sort(items, order),
                _ => {}
            }
        }
    }
    now
}

fn restore_fields(fields: &mut Map<String, Value>, groups: Groups<'_>, depth: usize) {
    for (step, group) in groups {
        if let Step::Field(name) = step
            && let Some(value) = restore_at(fields.remove(name), &group, depth + 1)
        {
            fields.insert(name.clone(), value);
        }
    }
}

fn restore_items(items: &mut Vec<Value>, groups: Groups<'_>, depth: usize) {
    let Some((first, _)) = groups.first() else {
        return;
    };
    let keys: Vec<&str> = match first {
        Step::Keyed { key } => key.keys().map(String::as_str).collect(),
        _ => Vec::new(),
    };
    let digests: Vec<u32> = items.iter().map(digest).collect();
    let sum = digests.iter().fold(0u32, |sum, it| sum.wrapping_add(*it));
    let mut by_key: HashMap<String, usize> = HashMap::new();
    let mut by_digest: HashMap<u32, Vec<usize>> = HashMap::new();
    for (index, (item, digest)) in items.iter().zip(&digests).enumerate() {
        let key = canonical(&json!(key_of(item, &keys)));
        by_key.entry(key).or_insert(index);
        by_digest.entry(*digest).or_default().push(index);
    }

    let mut slots: Vec<Option<Value>> = items.drain(..).map(Some).collect();
    for (step, group) in groups {
        let index = match step {
            Step::Field(_) => None,
            Step::Keyed { .. } => by_key.get(&step.identity()),
            Step::Placed {
                digest,
                nth,
                index,
                rest,
            } => {
                let unchanged = by_digest.get(digest).and_then(|all| all.get(*nth));
                let others = digests.get(*index).map(|it| sum.wrapping_sub(*it));
                unchanged.or((others == Some(*rest)).then_some(index))
            }
        };
        if let Some(slot) = index.and_then(|index| slots.get_mut(*index)) {
            *slot = restore_at(slot.take(), &group, depth + 1);
        } else if let Step::Keyed { key } = step
            && let Some(Value::Object(mut fields)) = restore_at(None, &group, depth + 1)
        {
            fields.extend(key.clone());
            slots.push(Some(fields.into()));
        }
    }
    items.extend(slots.into_iter().flatten());
}

/// Sorts `items` by the place of their keys in `order`. New items come last.
fn sort(items: &mut [Value], order: &[Value]) {
    let Some(Value::Object(first)) = order.first() else {
        return;
    };
    let keys: Vec<&str> = first.keys().map(String::as_str).collect();
    let places: HashMap<String, usize> = order.iter().map(canonical).zip(0..).collect();
    items.sort_by_cached_key(|item| {
        let place = places.get(&canonical(&json!(key_of(item, &keys))));
        place.copied().unwrap_or(usize::MAX)
    });
}
