//! Matchers say whether a write is needed. A false "differs" costs one request, and a false "matches" leaves drift
//! unrepaired, so the standard one says "matches" only on proof.

mod applied;
mod built_in;
mod compare;
mod field_set;
mod quantity;

use std::sync::Arc;

use compare::{BOOKKEEPING, Comparison};
use json_patch::PatchOperation;
use kube::api::PropagationPolicy;
use lapstrake::{
    AnyObject, Error, ErrorKind, Snapshot,
    write::{Body, Write},
};
use serde_json::Value;

/// Says whether a write to a `K` is needed.
///
/// A closure `|wanted: &K, live: &K| -> bool` is a matcher that answers `true` when they match. `wanted` is the object
/// that is sent or, for a patch or a status write, the live object as that would leave it.
///
/// No matcher is asked about a write that the layer remembers to have left the object just as it now is.
pub trait Matcher<K>: Send + Sync + 'static {
    /// Where `write` would change `live`, for the log, or `None` to skip it. Name a field, never a value.
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error>;
}

impl<K: AnyObject, F: Fn(&K, &K) -> bool + Send + Sync + 'static> Matcher<K> for F {
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error> {
        let wanted = serde_json::from_value(wanted(write, live)?).map_err(|_| {
            write.error(
                ErrorKind::Decode,
                "the result would not fit the Rust type that the matcher takes",
            )
        })?;
        Ok((!self(&wanted, &live.decode()?)).then(|| "one that the matcher looks at".into()))
    }
}

/// The default matcher.
///
/// | Write | Matches when |
/// |---|---|
/// | apply | our manager owns exactly the fields that are sent, and each has its value, allowing for the server's known rewrites of built-in kinds |
/// | update | the object is equal, apart from the server's own metadata |
/// | either patch | it would leave the object as it is |
/// | delete | the object is already terminating, under the same propagation |
#[derive(Clone, Debug, Default)]
pub struct Standard {
    ignored: Vec<String>,
}

impl Standard {
    /// A matcher that ignores nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a difference at or below `path` no reason to write. It is a JSON pointer in which `*` stands for any one
    /// key or index: `/spec/template/spec/containers/*/image`.
    ///
    /// A write that is sent for another reason still holds the field. To leave a field to others, do not send it.
    #[must_use]
    pub fn ignore(mut self, path: impl Into<String>) -> Self {
        self.ignored.push(path.into());
        self
    }
}

impl<K> Matcher<K> for Standard {
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error> {
        if let Some(path) = self.ignored.iter().find(|path| !path.starts_with('/')) {
            let error = write.error(
                ErrorKind::Usage,
                format!("the path to ignore, {path:?}, is not a JSON pointer"),
            );
            return Err(error.remedy("write it as in \"/spec/replicas\""));
        }
        if let Body::JsonPatch(edit) = write.body()
            && self.ignored.is_empty()
            && let Some(path) = edit.changes(live)?.iter().find_map(certain_change)
        {
            return Ok(Some(path.into()));
        }
        let mut stored: Value = live.decode()?;
        let kind = write.target().kind();
        let result = match write.body() {
            Body::Apply(sent) => {
                let entries = live.managed_fields()?;
                let ours = entries.iter().find(|entry| {
                    entry.is_applied() && entry.is_of(write.manager(), write.is_status())
                });
                if write.inherits_fields_of(&entries)
                    || ours.is_some_and(|ours| ours.api_version != kind.api_version())
                {
                    return Ok(Some("/metadata/managedFields".into()));
                }
                let comparison =
                    Comparison::new(&self.ignored, kind.is_built_in().then(|| kind.name()));
                let all: Vec<&str> = entries.iter().map(|entry| &*entry.fields).collect();
                applied::compare(
                    comparison,
                    sent,
                    stored,
                    ours.map_or("{}", |ours| &ours.fields),
                    &all,
                )
            }
            Body::Delete(propagation) if is_deleted(propagation, live, &stored) => Ok(()),
            Body::Update(_) | Body::JsonPatch(_) | Body::MergePatch(_) => {
                let mut wanted = wanted(write, live)?;
                [&mut wanted, &mut stored]
                    .into_iter()
                    .for_each(strip_bookkeeping);
                Comparison::new(&self.ignored, None).values(&wanted, Some(&stored))
            }
            _ => Err("/metadata/deletionTimestamp".into()),
        };
        Ok(result.err())
    }
}

/// A matcher that a caller chose, with its type erased.
#[derive(Clone)]
pub(super) struct Chosen(Arc<Difference>);

type Difference = dyn Fn(&Write, &Snapshot) -> Result<Option<String>, Error> + Send + Sync;

impl Chosen {
    pub(super) fn new<K>(matcher: impl Matcher<K>) -> Self {
        Self(Arc::new(move |write, live| matcher.difference(write, live)))
    }
}

pub(super) fn difference(
    chosen: Option<&Chosen>,
    write: &Write,
    live: &Snapshot,
) -> Result<Option<String>, Error> {
    match chosen {
        Some(Chosen(difference)) => difference(write, live),
        None => Matcher::<()>::difference(&Standard::new(), write, live),
    }
}

/// The whole object that a write asks for.
fn wanted(write: &Write, live: &Snapshot) -> Result<Value, Error> {
    match write.body() {
        Body::JsonPatch(edit) => edit.apply_to(live),
        Body::Create(sent) | Body::Update(sent) | Body::Apply(sent) if !write.is_status() => {
            Ok(sent.clone())
        }
        body => {
            let mut object: Value = live.decode()?;
            match (body, object.as_object_mut()) {
                (Body::MergePatch(patch), _) => json_patch::merge(&mut object, patch),
                (Body::Update(sent) | Body::Apply(sent), Some(fields)) => {
                    fields.remove("status");
                    fields.extend(
                        sent.get("status")
                            .map(|status| ("status".into(), status.clone())),
                    );
                }
                _ => {}
            }
            Ok(object)
        }
    }
}

/// Where an operation changes the object, if that is plain without a look at it. It is for finalizers.
fn certain_change(operation: &PatchOperation) -> Option<&str> {
    let adds_nothing =
        matches!(operation, PatchOperation::Add(add) if compare::is_empty(&add.value));
    Some(operation.path().as_str())
        .filter(|path| path.starts_with("/metadata/finalizers") && !adds_nothing)
}

/// Also removes empty labels and the like, which are stored as absent.
fn strip_bookkeeping(object: &mut Value) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, value| {
            !BOOKKEEPING.contains(&name.as_str()) && !compare::is_empty(value)
        });
    }
}

/// A second delete does nothing, unless it asks for another propagation, which the server keeps as a finalizer.
fn is_deleted(propagation: &PropagationPolicy, live: &Snapshot, stored: &Value) -> bool {
    let has = |name: &str| {
        stored["metadata"]["finalizers"]
            .as_array()
            .is_some_and(|all| all.iter().any(|held| held == name))
    };
    live.is_terminating()
        && has("orphan") == (*propagation == PropagationPolicy::Orphan)
        && has("foregroundDeletion") == (*propagation == PropagationPolicy::Foreground)
}
