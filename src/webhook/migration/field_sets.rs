//! Translates the `fieldsV1` of a `managedFields` entry to another version.
//!
//! The user's functions do not say which field becomes which, so that is found by experiment. The
//! object is converted as it is, then without the manager's fields, and then with other values in
//! them. The manager owns whatever comes out differently.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::{
    error::{Error, ErrorKind},
    util::pointer_to,
    webhook::conversion::{
        AnyConversion, Version, annotation_prefix, canonical, is_about_order, schema, vary,
    },
};

/// Returns the fields of `object`, which has this `schema`, that `entry` owns at the version `source`.
pub(super) fn translate(
    conversion: &AnyConversion,
    object: &Value,
    entry: &Value,
    source: &Version,
    schema: &Value,
) -> Result<Value, Error> {
    let target = object["apiVersion"].as_str().unwrap_or_default();
    let mut view = conversion.convert(object, source.kind.api_version())?;
    // Without its annotations, the view holds no field that only the target has.
    view["metadata"] = json!({"name": object["metadata"]["name"]});
    let mut owned = entry["fieldsV1"].as_object().cloned().unwrap_or_default();
    let metadata = owned.remove("f:metadata");
    let owned = Value::Object(owned);

    let convert = |view: &Value| conversion.convert(view, target);
    let without = |whole_items| {
        let mut rest = view.clone();
        remove(&mut rest, &owned, &source.schema, whole_items);
        convert(&rest).ok()
    };
    let whole = convert(&view)?;
    let removed = without(false);
    let mut scalars = Vec::new();
    find_scalars(&view, &owned, &source.schema, "", &mut scalars);
    let varied = convert(&vary(source, view.clone(), &scalars)).ok();
    if removed.is_none() && varied.is_none() {
        let cause = "the conversion fails both without those fields and with other values in them";
        let what = format!("the fields of manager {}", entry["manager"]);
        return Err(Error::cannot(ErrorKind::Decode, "translate", what, cause));
    }
    let without_items = without(true);

    let probe = Probe {
        actual: object,
        whole: &whole,
        removed: Some(removed.as_ref().unwrap_or(&whole)),
        varied: Some(varied.as_ref().unwrap_or(&whole)),
        without_items: Some(without_items.as_ref().unwrap_or(&whole)),
        view: Some(&view),
        owned: Some(&owned),
    };
    let mut fields = probe.fields(schema, entry["operation"] == "Update");
    fields.remove("f:metadata");
    let mut fields = Value::Object(fields);
    if let Some(metadata) = metadata {
        fields["f:metadata"] = metadata;
    }

    // A field that only the source has lives in an annotation, which its manager now owns.
    let prefix = annotation_prefix(source.name());
    let annotations = |object: &Value| object["metadata"]["annotations"].clone();
    let (actual, remaining) = (
        annotations(object),
        annotations(removed.as_ref().unwrap_or(&whole)),
    );
    for (name, value) in annotations(&whole).as_object().into_iter().flatten() {
        let is_ours = name.starts_with(&prefix) && remaining.get(name).is_none();
        if is_ours && actual.get(name).is_some() && !is_about_order(value) {
            let claim = json!({"f:metadata": {"f:annotations": {format!("f:{name}"): {}}}});
            add_all(&mut fields, &claim);
        }
    }
    Ok(fields)
}

/// Makes `into` the union of itself and `from`. A node without children is owned itself.
pub(super) fn add_all(into: &mut Value, from: &Value) {
    let (Value::Object(into), Value::Object(from)) = (into, from) else {
        return;
    };
    for (label, from) in from {
        let Some(node) = into.get_mut(label) else {
            into.insert(label.clone(), from.clone());
            continue;
        };
        if is_leaf(node) != is_leaf(from) {
            add_all(node, &json!({".": {}}));
        }
        add_all(node, from);
    }
}

fn is_leaf(node: &Value) -> bool {
    node.as_object().is_none_or(Map::is_empty)
}

/// Returns the label of `item` in a field set, or `None` if its list is owned as a whole.
fn label(item: &Value, list: &Value) -> Option<String> {
    match list["x-kubernetes-list-type"].as_str()? {
        "set" => Some(format!("v:{}", canonical(item))),
        "map" => {
            let key = |name: &str| {
                let default = &schema::field(&list["items"], name)["default"];
                (name.to_owned(), item.get(name).unwrap_or(default).clone())
            };
            let keys: Map<_, _> = schema::list_keys(list).into_iter().map(key).collect();
            Some(format!("k:{}", canonical(&keys.into())))
        }
        _ => None,
    }
}

/// Returns the children of `node`, by labels that are written as [`label`] writes them.
fn by_label(node: &Value) -> HashMap<String, &Value> {
    let mut children = HashMap::new();
    for (label, child) in node.as_object().into_iter().flatten() {
        if let Some((sort @ ("k" | "v"), json)) = label.split_once(':')
            && let Ok(json) = json.parse()
        {
            children.insert(format!("{sort}:{}", canonical(&json)), child);
        }
    }
    children
}

/// Returns `true` if the API server tracks no owners inside `value`.
fn is_atomic(value: &Value, schema: &Value) -> bool {
    match value {
        Value::Object(_) => schema["x-kubernetes-map-type"] == "atomic",
        Value::Array(_) => label(&Value::Null, schema).is_none(),
        _ => true,
    }
}

/// Removes the `owned` fields from `value`, and the containers that this empties. An item that still
/// has fields of other managers keeps its keys, unless `whole_items` is set. Returns `false` if nothing
/// of `value` is left.
fn remove(value: &mut Value, owned: &Value, schema: &Value, whole_items: bool) -> bool {
    if is_atomic(value, schema) {
        return false;
    }
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| match owned.get(format!("f:{name}")) {
                Some(owned) => remove(value, owned, schema::field(schema, name), whole_items),
                None => true,
            });
            !fields.is_empty()
        }
        Value::Array(items) => {
            let children = by_label(owned);
            let keys = schema::list_keys(schema);
            items.retain_mut(|item| {
                let Some(owned) = label(item, schema).and_then(|it| children.get(&it)) else {
                    return true;
                };
                let owns_item = is_leaf(owned) || owned.get(".").is_some();
                if keys.is_empty()
                    || is_atomic(item, &schema["items"])
                    || (owns_item && whole_items)
                {
                    return false;
                }
                let original = item.clone();
                remove(item, owned, &schema["items"], whole_items);
                for key in &keys {
                    if let Some(value) = original.get(key) {
                        item[key] = value.clone();
                    }
                }
                let mut names = item.as_object().into_iter().flat_map(Map::keys);
                !owns_item || names.any(|name| !keys.contains(&name.as_str()))
            });
            !items.is_empty()
        }
        _ => false,
    }
}

/// Collects the JSON pointers of the `owned` scalars that are not keys of a list.
fn find_scalars(value: &Value, owned: &Value, schema: &Value, at: &str, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                if let Some(owned) = owned.get(format!("f:{name}")) {
                    let at = pointer_to(at, name);
                    find_scalars(value, owned, schema::field(schema, name), &at, found);
                }
            }
        }
        Value::Array(items) => {
            let children = by_label(owned);
            for (index, item) in items.iter().enumerate() {
                let owned = label(item, schema).and_then(|it| children.get(&it));
                if let Some(Value::Object(owned)) = owned.filter(|_| item.is_object()) {
                    let mut owned = owned.clone();
                    for key in schema::list_keys(schema) {
                        owned.remove(&format!("f:{key}"));
                    }
                    let at = format!("{at}/{index}");
                    find_scalars(item, &owned.into(), &schema["items"], &at, found);
                }
            }
        }
        _ => found.push(at.into()),
    }
}

/// One place in the object, and in each of the conversions.
#[derive(Clone, Copy)]
struct Probe<'a> {
    actual: &'a Value,
    whole: &'a Value,
    removed: Option<&'a Value>,
    varied: Option<&'a Value>,
    /// The conversion without any item that the manager has added, whoever owns its fields.
    without_items: Option<&'a Value>,
    /// The value and the field set at the same place in the source version.
    view: Option<&'a Value>,
    owned: Option<&'a Value>,
}

impl Probe<'_> {
    /// Returns the manager's field set at this place, or `None` if it owns nothing here. `is_member`
    /// says whether creating this place makes one its owner.
    fn set(&self, schema: &Value, is_member: bool, is_update: bool) -> Option<Value> {
        let is_same = self.view == Some(self.actual);
        if is_atomic(self.actual, schema) {
            let has_effect = self.removed != Some(self.whole) || self.varied != Some(self.whole);
            return (has_effect || (is_same && self.owned.is_some())).then(|| json!({}));
        }
        let mut set = match self.actual {
            Value::Array(_) => self.items(schema, is_update),
            _ => self.fields(schema, is_update),
        };
        let was_owned = self
            .owned
            .is_some_and(|it| is_leaf(it) || it.get(".").is_some());
        let is_created = self.removed.is_none() && (is_member || is_update || set.is_empty());
        let is_added = is_member && self.without_items.is_none();
        if was_owned || is_created || is_added {
            if !set.is_empty() {
                set.insert(".".into(), json!({}));
            }
            return Some(set.into());
        }
        (!set.is_empty()).then(|| set.into())
    }

    /// Returns the probe of a child. What is inside an item that the manager has added may be others'.
    fn child<'a>(
        &self,
        [actual, whole]: [&'a Value; 2],
        [removed, varied, without_items, view, owned]: [Option<&'a Value>; 5],
        is_inside_item: bool,
    ) -> Probe<'a> {
        let is_hidden = self.without_items.is_none() && is_inside_item;
        Probe {
            actual,
            whole,
            removed,
            varied,
            without_items: if is_hidden {
                Some(whole)
            } else {
                without_items
            },
            view,
            owned,
        }
    }

    fn fields(&self, schema: &Value, is_update: bool) -> Map<String, Value> {
        let mut set = Map::new();
        for (name, actual) in self.actual.as_object().into_iter().flatten() {
            let Some(whole) = self.whole.get(name) else {
                continue;
            };
            let label = format!("f:{name}");
            let others = [self.removed, self.varied, self.without_items, self.view];
            let [removed, varied, without_items, view] = others.map(|it| it?.get(name));
            let owned = self.owned.and_then(|it| it.get(&label));
            let is_entry = schema["properties"].get(name).is_none();
            let others = [removed, varied, without_items, view, owned];
            let child = self.child([actual, whole], others, schema["properties"].is_object());
            if let Some(owned) = child.set(schema::field(schema, name), is_entry, is_update) {
                set.insert(label, owned);
            }
        }
        set
    }

    fn items(&self, schema: &Value, is_update: bool) -> Map<String, Value> {
        let lists = [
            Some(self.whole),
            self.removed,
            self.varied,
            self.without_items,
            self.view,
        ];
        let [all, removed, varied, without_items, view] = lists.map(|list| {
            let items = list.and_then(Value::as_array).into_iter().flatten();
            let labelled = items.filter_map(|item| Some((label(item, schema)?, item)));
            labelled.collect::<HashMap<String, &Value>>()
        });
        let owned = self.owned.map(by_label).unwrap_or_default();
        let mut set = Map::new();
        for actual in self.actual.as_array().into_iter().flatten() {
            let label = label(actual, schema).unwrap_or_default();
            let Some(whole) = all.get(&label) else {
                continue;
            };
            let others = [&removed, &varied, &without_items, &view, &owned];
            let child = self.child(
                [actual, whole],
                others.map(|it| it.get(&label).copied()),
                false,
            );
            let Some(mut item) = child.set(&schema["items"], true, is_update) else {
                continue;
            };
            // Whoever adds an item states its keys.
            if !is_atomic(actual, &schema["items"]) && (is_leaf(&item) || item.get(".").is_some()) {
                for key in schema::list_keys(schema) {
                    item["."] = json!({});
                    item[format!("f:{key}")] = json!({});
                }
            }
            set.insert(label, item);
        }
        set
    }
}
