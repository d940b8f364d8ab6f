//! The stateless proof never panics, and never says "matches" while a value that is sent is not the stored one.

#![no_main]

#[path = "../../layers/own_events/matcher"]
mod matcher {
    mod applied;
    mod built_in;
    #[allow(dead_code, reason = "this target compares without a schema")]
    mod compare;
    #[path = "../../field_set.rs"]
    mod field_set;
    #[allow(dead_code, reason = "this target compares without a schema")]
    mod hints;
    mod quantity;

    use serde_json::Value;

    pub fn matches(built_in: Option<&str>, sent: &Value, stored: &Value, owned: &Value) -> bool {
        let at = compare::Comparison::new(&[], built_in);
        let owned = owned.to_string();
        applied::compare(at, sent, stored.clone(), &owned, &[&owned]).is_ok()
    }
}

use libfuzzer_sys::{
    arbitrary::{Result, Unstructured},
    fuzz_target,
};
use serde_json::{Value, json};

/// Few names, so that the three trees often agree.
const NAMES: [&str; 10] = [
    "spec",
    "name",
    "ports",
    "port",
    "data",
    "stringData",
    "resources",
    "limits",
    "a/~",
    "",
];

fn tree(input: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
    let count = input.int_in_range(0..=3)?;
    Ok(
        match input.int_in_range(0..=if depth == 0 { 0 } else { 3 })? {
            0 => input
                .choose(&[
                    json!(null),
                    json!(0),
                    json!(1),
                    json!(""),
                    json!("0.5"),
                    json!("500m"),
                    json!("YQ=="),
                ])?
                .clone(),
            1 => (0..count)
                .map(|_| tree(input, depth - 1))
                .collect::<Result<_>>()?,
            _ => (0..count)
                .map(|_| Ok((*input.choose(&NAMES)?, tree(input, depth - 1)?)))
                .collect::<Result<_>>()?,
        },
    )
}

/// The fields that an apply of `value` might own, with mistakes.
fn field_set(input: &mut Unstructured<'_>, value: &Value) -> Result<Value> {
    Ok(match (input.int_in_range(0..=7)?, value) {
        (7, _) => json!({ input.arbitrary::<&str>()?: tree(input, 2)? }),
        (0..=5, Value::Object(fields)) => fields
            .iter()
            .map(|(name, value)| Ok((format!("f:{name}"), field_set(input, value)?)))
            .collect::<Result<_>>()?,
        (0..=5, Value::Array(items)) => {
            let key = |item: &Value| {
                item.get("name").map_or(format!("v:{item}"), |name| {
                    format!("k:{}", json!({"name": name}))
                })
            };
            items
                .iter()
                .map(|item| Ok((key(item), field_set(input, item)?)))
                .collect::<Result<_>>()?
        }
        _ => json!({}),
    })
}

fn holds(stored: &Value, sent: &Value) -> bool {
    match sent {
        Value::Object(sent) => sent.iter().all(|(name, value)| holds(&stored[name], value)),
        Value::Array(sent) => sent.iter().all(|item| {
            stored
                .as_array()
                .into_iter()
                .flatten()
                .any(|other| holds(other, item))
        }),
        _ => sent == stored,
    }
}

fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let sent = json!({ *input.choose(&NAMES)?: tree(input, 4)? });
    let mut stored = sent.clone();
    let mut place = &mut stored;
    for _ in 0..input.int_in_range(0..=5)? {
        place = match place {
            Value::Object(fields) => fields.entry(*input.choose(&NAMES)?).or_insert(Value::Null),
            Value::Array(items) => {
                let index = input.choose_index(items.len())?;
                &mut items[index]
            }
            other => other,
        };
    }
    *place = tree(input, 2)?;
    let source = if input.arbitrary()? { &sent } else { &stored };
    let owned = field_set(input, source)?;
    for kind in ["Secret", "Deployment"] {
        matcher::matches(Some(kind), &sent, &stored, &owned);
    }
    assert!(
        !matcher::matches(None, &sent, &stored, &owned) || holds(&stored, &sent),
        "{sent} {stored} {owned}"
    );
    Ok(())
}

fuzz_target!(|bytes: &[u8]| check(&mut Unstructured::new(bytes)).unwrap_or_default());
