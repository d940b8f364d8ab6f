//! Turns rendered text into a checked list of objects, without asking the API server anything.

use std::collections::HashMap;

use kube::api::{DynamicObject, ObjectMeta};
use lapstrake::{Key, Kind};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    super::{group_kind::GroupKind, marks::RETAIN_ANNOTATION, ready::StatusSchemas},
    MAX_INLINE_BYTES,
    stage::{Stage, Step, WAVE_ANNOTATION},
    yaml::{self, Document, Place},
};

/// The annotation whose value `false` keeps a bundle from waiting for an object.
const WAIT_ANNOTATION: &str = "lapstrake.dev/wait";

/// The annotation whose value `keep` is how a Helm chart asks for an object never to be deleted.
const HELM_POLICY_ANNOTATION: &str = "helm.sh/resource-policy";

const MAX_OBJECTS: usize = 10_000;

/// The size of the largest request that an API server accepts.
const MAX_OBJECT_BYTES: usize = 3 << 20;

/// The fields of `metadata` that the API server sets, and that an exported object still has.
const SERVER_METADATA: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// The objects of one rendered text, in the order of the text.
#[derive(Default)]
pub(super) struct Manifest {
    pub(super) members: Vec<Member>,
    /// The kinds that the CRDs among the objects define, once for each served version.
    pub(super) definitions: Vec<Definition>,
}

/// One object of a bundle.
pub(super) struct Member {
    pub(super) place: Place,
    /// The object's `apiVersion` and `kind`. The text does not say what its plural and scope are.
    pub(super) stated_kind: Kind,
    /// The object's name, and its namespace if the text gives one.
    pub(super) stated_key: Key,
    pub(super) step: Step,
    pub(super) is_retained: bool,
    /// Whether the bundle is ready only when this object is.
    pub(super) is_awaited: bool,
    /// The object as JSON, which takes a fraction of the memory of a parsed value.
    json: Box<str>,
}

/// A kind that one of the bundle's CRDs defines.
pub(super) struct Definition {
    pub(super) kind: Kind,
    /// Whether the kind's status has the fields in which a controller reports progress.
    pub(super) reports_progress: bool,
    /// Whether the CRD is retained.
    pub(super) is_retained: bool,
}

impl Manifest {
    /// Reads `text`. An error gives the place of the first mistake, and quotes no value.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut manifest = Self::default();
        yaml::read(text, |document| manifest.add_document(document))?;
        let members = manifest.members.iter();
        check_unique(members.map(|member| (member, &member.stated_key)))?;
        Ok(manifest)
    }

    /// Returns the kind of `member`, if one of the bundle's CRDs defines it.
    pub(super) fn defined_kind(&self, member: &Member) -> Option<&Kind> {
        let mut kinds = self.definitions.iter().map(|definition| &definition.kind);
        kinds.find(|kind| member.is_of(kind))
    }

    fn add_document(&mut self, document: Document) -> Result<(), String> {
        let mut lines = document.item_lines.into_iter();
        self.add(document.value, document.place, &mut lines)
    }

    /// Adds an object, or the items of a list. `item_lines` has the lines of those items.
    fn add(
        &mut self,
        mut value: Value,
        place: Place,
        item_lines: &mut dyn Iterator<Item = usize>,
    ) -> Result<(), String> {
        if value.is_null() || value.as_object().is_some_and(Map::is_empty) {
            return Ok(());
        }
        if let Some(items) = take_items(&mut value) {
            for item in items {
                let line = item_lines.next().unwrap_or(place.line);
                self.add(item, Place { line, ..place }, &mut std::iter::empty())?;
            }
            return Ok(());
        }
        if self.members.len() == MAX_OBJECTS {
            return Err(format!(
                "{place}: a bundle can have only {MAX_OBJECTS} objects"
            ));
        }
        let member = Member::new(&mut value, place).map_err(|cause| format!("{place}: {cause}"))?;
        if member.step.stage == Stage::Definitions {
            self.definitions
                .extend(definitions_in(&value, member.is_retained));
        }
        self.members.push(member);
        Ok(())
    }
}

/// Fails if two members are the same object. Each member comes with its name and namespace.
pub(super) fn check_unique<'a>(
    members: impl Iterator<Item = (&'a Member, &'a Key)>,
) -> Result<(), String> {
    let mut places = HashMap::new();
    for (member, key) in members {
        let (kind, place) = (&member.stated_kind, member.place);
        if let Some(first) = places.insert((GroupKind::of(kind), key), place) {
            return Err(format!("{place}: {kind} {key} is also in {first}"));
        }
    }
    Ok(())
}

/// Takes the items out of a `List`, or out of a list of one kind such as a `RoleList`. Returns `None`
/// for anything else, which includes a custom resource whose kind happens to end in `List`.
fn take_items(list: &mut Value) -> Option<Vec<Value>> {
    let item_kind = list["kind"].as_str()?.strip_suffix("List")?.to_owned();
    let has_name = !list["metadata"]["name"].is_null();
    let api_version = list["apiVersion"].clone();
    let mut items = match list.get_mut("items") {
        Some(Value::Array(items)) if !has_name || items.iter().all(has_metadata) => {
            std::mem::take(items)
        }
        None | Some(Value::Null) if !has_name || item_kind.is_empty() => Vec::new(),
        _ => return None,
    };
    // The API server leaves the kind out of the items of a list of one kind.
    if !item_kind.is_empty() {
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.entry("kind").or_insert(item_kind.as_str().into());
            item.entry("apiVersion").or_insert(api_version.clone());
        }
    }
    Some(items)
}

fn has_metadata(item: &Value) -> bool {
    item["metadata"].is_object()
}

impl Member {
    fn new(object: &mut Value, place: Place) -> Result<Self, String> {
        if !object.is_object() {
            return Err("it is not a Kubernetes object".into());
        }
        let api_version = name_at(object, "/apiVersion")?;
        let stated_kind = Kind::new(api_version, name_at(object, "/kind")?, "");
        if !stated_kind
            .name()
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return Err("its `kind` is not the name of a kind".into());
        }
        let namespace = match &object["metadata"]["namespace"] {
            namespace if namespace.is_null() || namespace == "" => None,
            _ => Some(name_at(object, "/metadata/namespace")?),
        };
        let stated_key = Key::new(namespace, name_at(object, "/metadata/name")?);
        remove_leftovers(object);
        check_metadata(&mut object["metadata"])?;

        let annotation = |key| object["metadata"]["annotations"][key].as_str();
        let flag = |key| {
            let parsed = annotation(key).map(str::parse::<bool>).transpose();
            parsed.map_err(|_| format!("its annotation {key} is neither \"true\" nor \"false\""))
        };
        let wave = annotation(WAVE_ANNOTATION).map(str::parse).transpose();
        let wave = wave.map_err(|_| format!("its annotation {WAVE_ANNOTATION} is no integer"))?;
        let json = object.to_string();
        if json.len() > MAX_OBJECT_BYTES {
            let (length, limit) = (json.len(), MAX_OBJECT_BYTES >> 20);
            return Err(format!(
                "it has {length} bytes, and the limit is {limit} MiB"
            ));
        }
        Ok(Self {
            place,
            step: Step::new(&stated_kind, wave),
            stated_kind,
            stated_key,
            is_retained: flag(RETAIN_ANNOTATION)?
                .unwrap_or(annotation(HELM_POLICY_ANNOTATION) == Some("keep")),
            is_awaited: flag(WAIT_ANNOTATION)?.unwrap_or(true),
            json: json.into(),
        })
    }

    /// Returns `true` if the member states the `apiVersion` and the name of `kind`.
    pub(super) fn is_of(&self, kind: &Kind) -> bool {
        let stated = &self.stated_kind;
        stated.name() == kind.name() && stated.api_version() == kind.api_version()
    }

    /// Decodes the object, and first lets other tasks run if many or large objects would hold them up.
    pub(super) async fn decode_in_turn(&self) -> serde_json::Result<DynamicObject> {
        if self.json.len() > MAX_INLINE_BYTES {
            tokio::task::yield_now().await;
        } else {
            tokio::task::coop::consume_budget().await;
        }
        self.decode()
    }

    pub(super) fn decode(&self) -> serde_json::Result<DynamicObject> {
        serde_json::from_str(&self.json)
    }
}

/// Returns the text at the JSON `pointer`, which must be fit for a URL.
fn name_at<'a>(object: &'a Value, pointer: &str) -> Result<&'a str, String> {
    let field = || pointer.trim_start_matches('/').replace('/', ".");
    let most_parts = if pointer == "/apiVersion" { 2 } else { 1 };
    let is_unfit = |name: &str| {
        let mut parts = name.split('/');
        parts.clone().count() > most_parts || parts.any(|part| matches!(part, "" | "." | ".."))
    };
    match object.pointer(pointer) {
        None | Some(Value::Null) => Err(format!("it has no `{}`", field())),
        Some(Value::String(name)) if is_unfit(name) => {
            Err(format!("its `{}` is empty or malformed", field()))
        }
        Some(Value::String(name)) => Ok(name),
        Some(_) => Err(format!("its `{}` is not text; put it in quotes", field())),
    }
}

/// Removes what an object has only because it was exported from a cluster.
fn remove_leftovers(object: &mut Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    let Some(metadata) = object["metadata"].as_object_mut() else {
        return;
    };
    // The garbage collector would delete an object whose owners were those of the exported one.
    if metadata.get("uid").is_some_and(Value::is_string) {
        metadata.remove("ownerReferences");
    }
    metadata.retain(|name, value| !value.is_null() && !SERVER_METADATA.contains(&name.as_str()));
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
}

/// Checks that `metadata` can be decoded. A label or an annotation with no value gets an empty one.
fn check_metadata(metadata: &mut Value) -> Result<(), String> {
    for (field, noun) in [("labels", "label"), ("annotations", "annotation")] {
        let entries = metadata.get_mut(field).and_then(Value::as_object_mut);
        for (key, value) in entries.into_iter().flatten() {
            match value {
                Value::Null => *value = "".into(),
                Value::String(_) => {}
                _ => return Err(format!("its {noun} {key} is not text; put it in quotes")),
            }
        }
    }
    let mut track = serde_path_to_error::Track::new();
    let decoded = ObjectMeta::deserialize(serde_path_to_error::Deserializer::new(
        &*metadata, &mut track,
    ));
    match decoded {
        Ok(_) => Ok(()),
        Err(_) => Err(format!("its `metadata.{}` is malformed", track.path())),
    }
}

/// Returns what a CRD defines. Any other object, and a malformed CRD, defines nothing.
fn definitions_in(crd: &Value, is_retained: bool) -> Vec<Definition> {
    let spec = &crd["spec"];
    let define = |version: &Value| {
        let api_version = format!("{}/{}", spec["group"].as_str()?, version["name"].as_str()?);
        let names = &spec["names"];
        let mut kind = Kind::new(
            api_version,
            names["kind"].as_str()?,
            names["plural"].as_str()?,
        );
        if spec["scope"] == "Cluster" {
            kind = kind.cluster_scoped();
        }
        let schema = &version["schema"]["openAPIV3Schema"];
        Some(Definition {
            kind,
            reports_progress: StatusSchemas::has_progress_fields(schema),
            is_retained,
        })
    };
    let versions = spec["versions"].as_array().into_iter().flatten();
    versions
        .filter(|version| version["served"] == true)
        .filter_map(define)
        .collect()
}
