//! Checks guarded patches by running them on an object that has changed meanwhile.

use serde_json::{Value, json};

use super::{
    super::{decide::NextStep, fixtures::object},
    GuardedPatch, Purpose,
    walk::{Trees, Walk},
};

fn body_of(patch: GuardedPatch) -> String {
    match patch.into_step(&object("5"), Purpose::Write) {
        Some(NextStep::SendGuarded { body, .. }) => body,
        _ => panic!("the patch is too large"),
    }
}

/// Runs `patch` on `object` as the API server does, and returns `None` if it would be refused.
fn run(patch: GuardedPatch, mut object: Value) -> Option<Value> {
    let mut steps: Vec<Value> = serde_json::from_str(&body_of(patch)).unwrap();
    steps.retain(|step| {
        let is_missing = object.pointer(step["path"].as_str().unwrap()).is_none();
        !(step["op"] == "test" && step["value"].is_null() && is_missing)
    });
    let steps: json_patch::Patch = serde_json::from_value(steps.into()).unwrap();
    json_patch::patch(&mut object, &steps).ok()?;
    Some(object)
}

fn edit(stored: &Value, wanted: &Value) -> GuardedPatch {
    let mut patch = GuardedPatch::default();
    patch.edit(stored, &json_patch::diff(stored, wanted));
    patch
}

#[test]
fn an_edit_holds_only_while_what_it_overwrites_is_unchanged() {
    let stored = json!({"list": ["ours", "theirs"], "count": 1, "tick": 1});
    let wanted = json!({"list": ["theirs"], "count": 2, "tick": 1, "map": {"a": 1}});
    for (meanwhile, holds) in [
        (json!({"tick": 2}), true),
        (json!({"count": 5}), false),
        (json!({"list": ["ours"]}), false),
        (json!({"list": ["ours", "theirs", "new"]}), false),
        (json!({"map": {"b": 1}}), false),
    ] {
        let (mut live, mut expected) = (stored.clone(), wanted.clone());
        json_patch::merge(&mut live, &meanwhile);
        json_patch::merge(&mut expected, &meanwhile);
        let found = run(edit(&stored, &wanted), live);
        assert_eq!(found, holds.then_some(expected), "{meanwhile}");
    }
}

#[test]
fn a_merge_has_the_effect_of_the_merge_patch_on_the_changed_object() {
    let stored = json!({"a": {"b": 1, "tick": 1}});
    let changes = json!({"a": {"b": 1, "gone": null}, "new": {"c": 1, "d": null}});
    let mut patch = GuardedPatch::default();
    patch.merge("", &stored, &changes);
    let mut live = json!({"a": {"b": 2, "tick": 2, "gone": 1}});
    let found = run(patch, live.clone());
    json_patch::merge(&mut live, &changes);
    assert_eq!(found, Some(live));
}

#[test]
fn no_test_holds_what_the_api_server_cannot_compare() {
    let mut patch = GuardedPatch::default();
    patch.require("/a", Some(&json!({"list": [null, "<"], "small": 1e-6})));
    assert_eq!(
        serde_json::from_str::<Value>(&body_of(patch)).unwrap(),
        json!([{"op": "test", "path": "/a/list/1", "value": "<"}])
    );
}

#[test]
fn our_items_of_a_list_change_while_another_item_is_hot() {
    let item = |name: &str, value: u8| json!({"name": name, "value": value});
    let owned = |names: &[&str]| {
        let mut list = json!({});
        for name in names {
            list[format!(r#"k:{{"name":"{name}"}}"#)] = json!({"f:name": {}, "f:value": {}});
        }
        json!({"f:list": list})
    };
    let patch = || {
        let trees = Trees {
            before: Some(&owned(&["dropped", "kept"])),
            after: Some(&owned(&["kept", "new"])),
            others: Some(&owned(&["hot"])),
        };
        let stored = json!({"list": [item("dropped", 1), item("hot", 1), item("kept", 1)]});
        let preview = json!({"list": [item("hot", 2), item("kept", 2), item("new", 1)]});
        let mut patch = GuardedPatch::default();
        Walk::new(&mut patch).fields("", &stored, &preview, trees);
        patch
    };
    let live = json!({"list": [item("dropped", 1), item("hot", 3), item("kept", 1)]});
    let expected = json!({"list": [item("hot", 3), item("kept", 2), item("new", 1)]});
    assert_eq!(run(patch(), live), Some(expected));
    let moved = json!({"list": [item("dropped", 1), item("kept", 1), item("hot", 3)]});
    assert_eq!(run(patch(), moved), None);
}
