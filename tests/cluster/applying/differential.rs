//! Applies one object, perhaps lets somebody interfere, and applies a second. The result is compared
//! with what the API server makes of the second object alone.
//!
//! `APPLY_SEEDS=0..2000` runs more seeds than the default.

use std::{collections::BTreeMap, ops::Range};

use futures::{StreamExt, stream};

use super::{
    pairs::{Interference, Pair, Shape, shapes},
    *,
};

/// The number of pairs in one reconcile. A new operator runs each batch.
const BATCH: usize = 100;

/// The fields that identify a list item, in order of preference.
const ITEM_KEYS: [&str; 4] = ["mountPath", "containerPort", "port", "name"];

fn seeds() -> Range<u64> {
    let range = std::env::var("APPLY_SEEDS").unwrap_or_else(|_| "0..60".into());
    let (start, end) = range.split_once("..").expect("a range such as 0..2000");
    start.parse().unwrap()..end.parse().unwrap()
}

#[tokio::test]
async fn a_second_apply_ends_as_a_fresh_one_would_or_names_the_immutable_field() {
    let world = World::new().await;
    install_gizmos(world).await;
    let shapes = leak(shapes());
    let mut endings = BTreeMap::new();
    let mut faults = Vec::new();
    for batch in Vec::from_iter(seeds()).chunks(BATCH) {
        for (seed, result) in run_batch(world, shapes, batch.to_vec()).await {
            match result {
                Ok(ending) => *endings.entry(ending).or_insert(0) += 1,
                Err(fault) => faults.push(format!("seed {seed}: {fault}")),
            }
        }
    }
    println!("{endings:?}");
    assert!(
        faults.is_empty(),
        "{} faults:\n{}",
        faults.len(),
        faults.join("\n")
    );
}

async fn run_batch(
    world: &'static World,
    shapes: &'static [Shape],
    seeds: Vec<u64>,
) -> Vec<(u64, Result<&'static str, String>)> {
    let mut controller = world.controller_of();
    for shape in shapes {
        controller = controller.watches(Source::untyped(shape.kind()));
    }
    let body = move |_, cx: Context| async move {
        let results = stream::iter(seeds).map(move |seed| {
            let pair = Pair::generate(shapes, seed);
            let child = Child::new(world, &cx, &pair.kind, &format!("pair-{seed}"));
            async move {
                let result = run_pair(&child, &pair).await;
                child.delete().await;
                (
                    seed,
                    result.map_err(|fault| format!("{}: {fault}", pair.kind)),
                )
            }
        });
        Ok(results.buffer_unordered(8).collect().await)
    };
    let results = world.in_pass(controller, filtered(), body).await;
    world.stop_all();
    results
}

/// Returns how the pair ended, or what is wrong with that.
async fn run_pair(child: &Child, pair: &Pair) -> Result<&'static str, String> {
    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    let fresh = child
        .api
        .create(&dry_run, &child.object(&pair.second))
        .await;
    let fresh = json!(fresh.map_err(|error| format!("the second object is invalid: {error}"))?);
    let applied = child.try_apply(&pair.first).await;
    applied.map_err(|error| format!("the first object is invalid: {error}"))?;
    let still_ours = interfere(child, pair).await?;

    let before = child.live().await;
    let live = match child.try_apply(&pair.second).await {
        Ok(live) => live,
        Err(error) => {
            let text = error.to_string();
            let mut immutable = pair
                .changed
                .iter()
                .filter_map(|slot| slot.immutable.as_ref());
            if !immutable.any(|field| text.contains(field)) || !text.contains("immutable") {
                return Err(text);
            }
            if child.live().await["spec"] != before["spec"] {
                return Err(format!("the spec changed in spite of: {text}"));
            }
            return Ok("refused as immutable");
        }
    };

    let mut faults = Vec::new();
    let second = as_stored(&pair.second);
    check_stated("", &second, &fresh, &live, &mut faults);
    check_dropped(
        "",
        &as_stored(&still_ours),
        &second,
        &fresh,
        &live,
        &mut faults,
    );
    if live["metadata"]["uid"] != before["metadata"]["uid"] {
        faults.push("it was created again".into());
    }
    let mark = "/metadata/annotations/edited";
    if live.pointer(mark) != before.pointer(mark) {
        faults.push("somebody else's annotation is gone".into());
    }
    if faults.is_empty() {
        Ok("reached")
    } else {
        Err(faults.join("; "))
    }
}

/// Carries out the pair's interference, and returns the part of the first object that it left alone.
async fn interfere(child: &Child, pair: &Pair) -> Result<Value, String> {
    let mut still_ours = pair.first.clone();
    match &pair.interference {
        Interference::Nothing => {}
        Interference::Edit(edits) => {
            let edit = |object: &mut Value| {
                object["metadata"]["annotations"] = json!({"edited": "true"});
                for (slot, choice) in edits {
                    slot.set(object, *choice);
                }
            };
            // The API server refuses some edits, and the pair then goes on without one.
            if child.try_edit(edit).await.is_ok() {
                for (slot, _) in edits {
                    slot.clear(&mut still_ours);
                }
            }
        }
        Interference::Restore => {
            child
                .restore()
                .await
                .map_err(|error| format!("cannot restore: {error}"))?;
            let applied = child.try_apply(&pair.first).await;
            applied.map_err(|error| format!("after the restore: {error}"))?;
        }
    }
    Ok(still_ours)
}

/// Moves the keys of a Secret's `stringData` to `data`. The checks read only the keys.
fn as_stored(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(texts) = object.as_object_mut().unwrap().remove("stringData") {
        json_patch::merge(&mut object, &json!({"data": texts}));
    }
    object
}

/// Returns the item of `list` that has the same key as `item`, or null. An item with no key is its
/// own key.
fn counterpart<'a>(list: &'a Value, item: &Value) -> &'a Value {
    let key = ITEM_KEYS.iter().find(|key| item.get(key).is_some());
    let is_same = |other: &&Value| match key {
        Some(key) => other[key] == item[key],
        None => *other == item,
    };
    let found = list.as_array().into_iter().flatten().find(is_same);
    found.unwrap_or(&Value::Null)
}

/// Returns `true` for the lists that an apply merges item by item.
fn is_merged(path: &str) -> bool {
    let lists = [
        "containers",
        "env",
        "volumes",
        "volumeMounts",
        "users",
        "tags",
    ];
    let is_port_list = path == ".spec.ports" || path.ends_with("containers.ports");
    is_port_list || lists.iter().any(|name| path.ends_with(name))
}

/// Checks that everything in `stated` has the same value in `live` as in `fresh`.
fn check_stated(path: &str, stated: &Value, fresh: &Value, live: &Value, faults: &mut Vec<String>) {
    match stated {
        Value::Object(fields) => {
            for (name, value) in fields {
                check_stated(
                    &format!("{path}.{name}"),
                    value,
                    &fresh[name],
                    &live[name],
                    faults,
                );
            }
        }
        Value::Array(items) if is_merged(path) => {
            for item in items {
                check_stated(
                    path,
                    item,
                    counterpart(fresh, item),
                    counterpart(live, item),
                    faults,
                );
            }
        }
        _ if live != fresh => faults.push(format!("{path} is {live}, not {fresh}")),
        _ => {}
    }
}

/// Checks that everything in `first` that is not in `second` is absent from `live`, or has the
/// default that it has in `fresh`.
fn check_dropped(
    path: &str,
    first: &Value,
    second: &Value,
    fresh: &Value,
    live: &Value,
    faults: &mut Vec<String>,
) {
    match first {
        Value::Object(fields) if !fields.is_empty() => {
            for (name, value) in fields {
                let path = format!("{path}.{name}");
                check_dropped(
                    &path,
                    value,
                    &second[name],
                    &fresh[name],
                    &live[name],
                    faults,
                );
            }
        }
        Value::Array(items) if is_merged(path) => {
            for item in items {
                let [second, fresh, live] =
                    [second, fresh, live].map(|list| counterpart(list, item));
                check_dropped(path, item, second, fresh, live, faults);
            }
        }
        _ if !second.is_null() || path == ".metadata" => {}
        // A replica count is left to an autoscaler, so it keeps its value.
        _ if path == ".spec.replicas" && first != 0 => {
            check_stated(path, first, first, live, faults);
        }
        // The API server shows some unset numbers as zero while a sibling keeps their parent alive.
        _ if live.is_null() || (live == 0 && first != 0) => {}
        _ if live != fresh => faults.push(format!("{path} is still {live}, not {fresh}")),
        _ => {}
    }
}
