//! Reads and edits the `fieldsV1` tree of a `managedFields` entry.
//!
//! Each node of the tree is a JSON object. Its keys, called labels here, are `f:name` for a field,
//! `k:{"port":80}` for an item of a keyed list, `v:"text"` for an item of a set, and `.` for the
//! node itself. A node without children is owned as a whole.

use serde_json::{Map, Value, json};

/// The labels that lead from the root of an object to one of its fields or list items.
pub(super) type Path = Vec<String>;

/// Returns the path that consists of the fields called `names`.
pub(super) fn path_of(names: &[&str]) -> Path {
    names.iter().map(|name| format!("f:{name}")).collect()
}

/// Returns the names of the fields in `path`, without its list items.
pub(super) fn names_in(path: &[String]) -> Vec<&str> {
    let names = path.iter().filter_map(|label| label.strip_prefix("f:"));
    names.collect()
}

/// Iterates over the children of `tree`, with their labels.
pub(super) fn children(tree: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let nodes = tree.as_object().into_iter().flatten();
    nodes.filter(|(label, _)| *label != ".")
}

/// Returns `true` if `tree` has the node at `path`, or anything below that node.
pub(super) fn contains(tree: &Value, path: &[String]) -> bool {
    let node = path.iter().try_fold(tree, |node, label| node.get(label));
    node.is_some()
}

/// Makes `into` the union of itself and `from`.
pub(super) fn add_all(into: &mut Value, from: Value) {
    let (Value::Object(into), Value::Object(from)) = (into, from) else {
        return;
    };
    for (label, fields) in from {
        add_all(into.entry(label).or_insert_with(|| json!({})), fields);
    }
}

/// Makes `tree` own the node at `path` as a whole.
pub(super) fn insert(tree: &mut Value, path: &[String]) {
    remove(tree, path);
    let mut branch = json!({});
    for label in path.iter().rev() {
        branch = json!({label: branch});
    }
    add_all(tree, branch);
}

/// Removes the node at `path` from `tree`, and returns `true` if it was there.
///
/// A parent that loses its last child goes too, because it would otherwise be owned as a whole.
pub(super) fn remove(tree: &mut Value, path: &[String]) -> bool {
    let (Value::Object(nodes), Some((label, rest))) = (tree, path.split_first()) else {
        return false;
    };
    if rest.is_empty() {
        return nodes.remove(label).is_some();
    }
    let Some(child) = nodes.get_mut(label) else {
        return false;
    };
    let was_there = remove(child, rest);
    if was_there && children(child).next().is_none() {
        nodes.remove(label);
    }
    was_there
}

/// Returns the fields and list items that `tree` owns and that `object` does not state.
pub(super) fn unstated(tree: &Value, object: Option<&Value>) -> Vec<Path> {
    let mut paths = Vec::new();
    for (label, child) in children(tree) {
        let value = object.and_then(|object| part_of(object, label));
        let is_whole = !label.starts_with("f:") || children(child).next().is_none();
        if value.is_none() && is_whole {
            paths.push(vec![label.clone()]);
            continue;
        }
        for mut path in unstated(child, value) {
            path.insert(0, label.clone());
            paths.push(path);
        }
    }
    paths
}

/// Returns the field or the list item of `value` that `label` names.
pub(super) fn part_of<'a>(value: &'a Value, label: &str) -> Option<&'a Value> {
    match label.strip_prefix("f:") {
        Some(name) => value.get(name),
        None => value.get(position_of(value.as_array()?, label)?),
    }
}

/// Returns the index of the item that `label` names.
pub(super) fn position_of(items: &[Value], label: &str) -> Option<usize> {
    if let Some(member) = label.strip_prefix("v:") {
        let member: Value = member.parse().ok()?;
        return items.iter().position(|item| *item == member);
    }
    let key = key_in(label)?;
    let has_key = |item: &Value| key.iter().all(|(name, value)| item[name] == *value);
    // A label includes the key fields that the API server has defaulted, and a request may not.
    let has_key_by_default = |item: &Value| {
        key.iter().all(|(name, value)| match &item[name] {
            Value::Null => name != "protocol" || value == "TCP",
            stated => stated == value,
        })
    };
    let exact = items.iter().position(has_key);
    exact.or_else(|| items.iter().position(has_key_by_default))
}

/// Returns the key fields in the label of an item of a keyed list.
pub(super) fn key_in(label: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(label.strip_prefix("k:")?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_the_last_child_does_not_leave_its_parent_owned() {
        let mut tree = json!({"f:spec": {".": {}, "f:replicas": {}}, "f:data": {}});
        assert!(remove(&mut tree, &path_of(&["spec", "replicas"])));
        assert!(!remove(&mut tree, &path_of(&["data", "key"])));
        assert_eq!(tree, json!({"f:data": {}}));
    }

    #[test]
    fn an_item_is_stated_even_if_its_key_is_partly_defaulted() {
        let tcp = r#"k:{"port":53,"protocol":"TCP"}"#;
        let udp = r#"k:{"port":53,"protocol":"UDP"}"#;
        let tree = json!({"f:ports": {tcp: {"f:name": {}}, udp: {"f:name": {}}}});
        let found = unstated(&tree, Some(&json!({"ports": [{"port": 53}]})));
        assert_eq!(
            found,
            [vec!["f:ports", tcp, "f:name"], vec!["f:ports", udp]]
        );
    }
}
