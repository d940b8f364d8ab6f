//! Describes a state without what is bound to differ between two runs, such as uids and times.

use std::collections::{BTreeMap, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    super::{
        recording::{Recording, Rest},
        scenario::NAMESPACE,
        state::{Id, Objects, json_of},
    },
    Names,
};
use crate::object::Snapshot;

/// The label under which the state outside the cluster is compared.
pub(super) const OUTSIDE: &str = "outside";

/// The fields of `metadata` that say only how an object came to be as it is.
const HISTORY: [&str; 5] = [
    "creationTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "uid",
];

/// Each scalar of an object, as text, by its path.
pub(super) type Fields = BTreeMap<String, String>;

/// The objects of a run, by their aliases. Objects that share an alias are numbered.
pub(super) type State = BTreeMap<String, Described>;

pub(super) struct Described {
    pub(super) alias: String,
    pub(super) fields: Fields,
    /// Whether the object exists only because of the way that has led to the state.
    pub(super) depends_on_history: bool,
}

/// Replaces the names and uids of one run with words that any run would have.
pub(super) struct Normalizer<'a> {
    names: &'a Names,
    namespace: &'a str,
    /// Each text and its replacement, with the longest text first.
    replacements: Vec<(String, String)>,
}

impl<'a> Normalizer<'a> {
    /// A uid is described as that of a deleted object unless one of `live` has it.
    pub(super) fn new(names: &'a Names, run: &'a Recording, live: &Objects) -> Self {
        let live: HashSet<&str> = live.values().map(Snapshot::uid).collect();
        let mut replacements = BTreeMap::new();
        for object in run.all_seen() {
            let alias = names.alias(&Id::of(object), &run.namespace);
            let deleted = if live.contains(object.uid()) {
                ""
            } else {
                "a deleted "
            };
            replacements.insert(
                object.uid().to_owned(),
                format!("<the uid of {deleted}{alias}>"),
            );
            if let Some((_, name)) = alias.rsplit_once('/')
                && name.ends_with('*')
            {
                replacements.insert(object.key().name().into(), name.into());
            }
        }
        replacements.insert(run.namespace.clone(), NAMESPACE.into());
        let mut replacements = Vec::from_iter(replacements);
        replacements.sort_by_key(|(text, _)| std::cmp::Reverse(text.len()));
        Self {
            names,
            namespace: &run.namespace,
            replacements,
        }
    }

    pub(super) fn state(&self, rest: &Rest) -> State {
        let mut by_alias = BTreeMap::<String, Vec<Described>>::new();
        for (id, object) in &rest.objects {
            if is_bookkeeping(object) {
                continue;
            }
            let alias = self.names.alias(id, self.namespace);
            by_alias.entry(alias.clone()).or_default().push(Described {
                alias,
                fields: self.fields_of(object),
                depends_on_history: is_retained(object) || is_finished_work(object),
            });
        }
        let outside = Described {
            alias: OUTSIDE.into(),
            fields: self.flatten(&rest.outside),
            depends_on_history: false,
        };
        let mut state = State::from([(OUTSIDE.into(), outside)]);
        for (alias, mut namesakes) in by_alias {
            // Objects with generated names are usually told apart by their labels.
            let is_label = |(path, _): &(&String, &String)| path.starts_with("metadata.labels");
            namesakes.sort_by_key(|object| {
                json!(Vec::from_iter(object.fields.iter().filter(is_label))).to_string()
            });
            for (index, object) in namesakes.into_iter().enumerate() {
                let number = if index == 0 {
                    String::new()
                } else {
                    format!(" (number {})", index + 1)
                };
                state.insert(format!("{alias}{number}"), object);
            }
        }
        state
    }

    pub(super) fn fields_of(&self, object: &Snapshot) -> Fields {
        let mut json = json_of(object);
        if let Some(Value::Object(metadata)) = json.get_mut("metadata") {
            metadata.retain(|name, _| !HISTORY.contains(&name.as_str()));
            if let Some(Value::Array(finalizers)) = metadata.get_mut("finalizers") {
                finalizers.sort_by_key(Value::to_string);
            }
        }
        if object.target().kind().is_secret()
            && let Some(Value::Object(data)) = json.get_mut("data")
        {
            for value in data.values_mut() {
                let bytes = BASE64_STANDARD.decode(value.as_str().unwrap_or_default());
                if let Some(text) = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok()) {
                    *value = text.into();
                }
            }
        }
        let mut fields = self.flatten(&json);
        let generation = object.generation().unwrap_or_default().to_string();
        for (path, value) in &mut fields {
            if path.ends_with("observedGeneration") {
                let age = if *value == generation {
                    "current"
                } else {
                    "an earlier"
                };
                *value = format!("<{age} generation>");
            }
        }
        fields
    }

    pub(super) fn flatten(&self, json: &Value) -> Fields {
        let mut fields = Fields::new();
        self.add_fields(&mut fields, String::new(), json);
        fields
    }

    fn add_fields(&self, fields: &mut Fields, path: String, json: &Value) {
        match json {
            Value::Null => {}
            Value::Object(members) => {
                for (name, member) in members {
                    let dot = if path.is_empty() { "" } else { "." };
                    self.add_fields(fields, format!("{path}{dot}{}", self.text(name)), member);
                }
            }
            Value::Array(items) => {
                let key = ["type", "name"]
                    .into_iter()
                    .find(|key| is_keyed_by(items, key));
                for (index, item) in items.iter().enumerate() {
                    let name = key
                        .and_then(|key| item[key].as_str())
                        .map(|name| self.text(name));
                    // Names that vary may become alike here, and must still be told apart.
                    let name = name.filter(|name| !name.contains('*'));
                    let name = name.unwrap_or_else(|| index.to_string());
                    self.add_fields(fields, format!("{path}[{name}]"), item);
                }
            }
            Value::String(text) if is_time(text) => _ = fields.insert(path, "<a time>".into()),
            Value::String(text) => _ = fields.insert(path, self.text(text)),
            other => _ = fields.insert(path, other.to_string()),
        }
    }

    pub(super) fn text(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (old, new) in &self.replacements {
            if text.contains(old) {
                text = text.replace(old, new);
            }
        }
        text
    }
}

/// Returns `true` if each item has a different text under `key`. The order of such a list is ignored.
fn is_keyed_by(items: &[Value], key: &str) -> bool {
    let mut keys = HashSet::new();
    items
        .iter()
        .all(|item| item[key].as_str().is_some_and(|key| keys.insert(key)))
}

fn is_time(text: &str) -> bool {
    text.parse::<Timestamp>().is_ok()
}

/// Returns the state without its times and resourceVersions, so that a heartbeat does not change it.
pub(in super::super) fn timeless(objects: &Objects, outside: &Value) -> Value {
    fn drop_times(json: &mut Value) {
        match json {
            Value::Object(members) => {
                members.retain(|name, _| name != "resourceVersion");
                members.values_mut().for_each(drop_times);
            }
            Value::Array(items) => items.iter_mut().for_each(drop_times),
            Value::String(text) if is_time(text) => text.clear(),
            _ => {}
        }
    }
    let mut state = json!([objects.values().map(json_of).collect::<Value>(), outside]);
    drop_times(&mut state);
    state
}

fn has_annotation(object: &Snapshot, name: &str) -> bool {
    !json_of(object)["metadata"]["annotations"][name].is_null()
}

/// Returns `true` for the ConfigMaps in which lapstrake itself remembers what it has done.
pub(super) fn is_bookkeeping(object: &Snapshot) -> bool {
    object.target().kind().is("v1", "ConfigMap")
        && (has_annotation(object, "lapstrake.dev/state-of")
            || has_annotation(object, "lapstrake.dev/schedule-of"))
}

/// Returns `true` for an object that is meant to outlive its primary.
pub(super) fn is_retained(object: &Snapshot) -> bool {
    has_annotation(object, "lapstrake.dev/retain")
}

/// Returns `true` for a Job that has completed. Nobody expects it to be made again.
pub(in super::super) fn is_finished_work(object: &Snapshot) -> bool {
    object.target().kind().is("batch/v1", "Job")
        && !json_of(object)["status"]["completionTime"].is_null()
}
