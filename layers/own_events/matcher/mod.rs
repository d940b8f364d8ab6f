//! Decides whether a write would change an object, by comparing the write with the cached object.
//!
//! The two possible mistakes have very different costs. Wrongly reporting a difference costs one
//! needless request, but wrongly reporting a match leaves drift unrepaired. The standard matcher
//! therefore reports a match only when it can prove one.

mod applied;
mod built_in;
mod compare;
mod hints;
mod quantity;

use std::{cell::Cell, sync::Arc};

use compare::{Comparison, UNMANAGED_METADATA, Verdict};
pub(super) use hints::Hints;
use hints::Schema;
use json_patch::PatchOperation;
use kube::api::PropagationPolicy;
use lapstrake::{
    AnyObject, Error, ErrorKind, Snapshot,
    write::{Body, Write},
};
use serde_json::Value;

use super::super::field_set;

/// Decides whether a write to an object of the type `K` is needed, or can be skipped.
///
/// Any closure of the form `|wanted: &K, live: &K| -> bool` is a matcher. It returns `true` if the
/// two objects match, and the write is then skipped. `live` is the cached object, and `wanted` is
/// the object that is sent. For a patch or a status write, `wanted` is the cached object with the
/// write applied to it.
///
/// [`OwnEventsLayer`](super::OwnEventsLayer) does not call the matcher if it remembers that the
/// same request left the object in its current state. It skips such a write in any case.
pub trait Matcher<K>: Send + Sync + 'static {
    /// Returns the name of a field that `write` would change in `live`, or `None` if the write can
    /// be skipped. The text is logged, so it must never contain a field's value.
    ///
    /// # Errors
    ///
    /// An error fails the write, which is then not sent. [`Standard`] and closures fail with
    /// [`ErrorKind::Decode`] if an object cannot be decoded, and with [`ErrorKind::Usage`] if a
    /// patch cannot be applied to `live`. [`Standard`] also fails with [`ErrorKind::Usage`] if an
    /// ignored path is not a JSON pointer.
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error>;
}

impl<K: AnyObject, F: Fn(&K, &K) -> bool + Send + Sync + 'static> Matcher<K> for F {
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error> {
        let wanted = serde_json::from_value(wanted_object(write, live)?).map_err(|_| {
            write.error(
                ErrorKind::Decode,
                "the result would not fit the Rust type that the matcher takes",
            )
        })?;
        let is_match = self(&wanted, &live.decode()?);
        if is_match {
            Ok(None)
        } else {
            Ok(Some("one that the matcher looks at".into()))
        }
    }
}

/// The default matcher, which skips a write only if it can prove that the write changes nothing.
///
/// - A server-side apply is skipped if our field manager owns exactly the fields that are sent, and
///   each field already has the value that is sent. The comparison allows for the known ways in
///   which the API server defaults and normalises built-in kinds.
/// - An update is skipped if the object that is sent equals the cached object, apart from the
///   metadata that the API server maintains.
/// - A JSON patch or a merge patch is skipped if it would leave the cached object unchanged.
/// - A delete is skipped if the object is already being deleted with the same propagation policy.
#[derive(Clone, Debug, Default)]
pub struct Standard {
    ignored: Vec<String>,
}

impl Standard {
    /// Creates a matcher that compares every field.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ignores differences at and below `path`, so that they alone do not cause a write.
    ///
    /// `path` is a JSON pointer in which `*` stands for any one key or index, such as
    /// `/spec/template/spec/containers/*/image`. If it does not start with `/`, the write fails
    /// with [`ErrorKind::Usage`].
    ///
    /// A write that is sent because of another difference still contains the ignored field, and
    /// overwrites it. To leave a field to other writers, omit it from the object that you send.
    #[must_use]
    pub fn ignore(mut self, path: impl Into<String>) -> Self {
        self.ignored.push(path.into());
        self
    }

    /// Returns an error for `write` if any of the ignored paths is not a JSON pointer.
    fn validate_ignored_paths(&self, write: &Write) -> Result<(), Error> {
        let Some(path) = self.ignored.iter().find(|path| !path.starts_with('/')) else {
            return Ok(());
        };
        let cause = format!("the path to ignore, {path:?}, is not a JSON pointer");
        let error = write.error(ErrorKind::Usage, cause);
        Err(error.remedy("write it as in \"/spec/replicas\""))
    }

    /// Compares the body `sent` of a server-side apply with `stored`, which is `live` as JSON.
    fn compare_apply(
        &self,
        write: &Write,
        live: &Snapshot,
        sent: &Value,
        stored: Value,
        schema: Schema<'_>,
    ) -> Result<Verdict, Error> {
        let kind = write.target().kind();
        let entries = live.managed_fields()?;
        let our_entry = entries
            .iter()
            .find(|entry| entry.is_applied() && entry.is_of(write.manager(), write.is_status()));

        // Our `managedFields` entry proves nothing in two cases. The apply may also take over the
        // fields that our manager wrote by create or update, and remove those that it omits. Or the
        // entry may name its fields in another API version than the request does.
        let is_other_version =
            our_entry.is_some_and(|entry| entry.api_version != kind.api_version());
        let inherits = write.inherits_fields_of(&entries);
        if is_other_version || (inherits && !(write.is_status() && write.is_forced())) {
            return Ok(Err("/metadata/managedFields".into()));
        }
        // A forced apply of a status leaves our other entry in place for as long as it states all the
        // fields in it, so the two entries count as one.
        let joined = inherits.then(|| {
            let mut joined = Value::Object(Default::default());
            for entry in entries
                .iter()
                .filter(|entry| entry.is_of(write.manager(), true))
            {
                json_patch::merge(&mut joined, &entry.tree());
            }
            joined.to_string()
        });

        let built_in_kind = kind.is_built_in().then(|| kind.name());
        let mut comparison = Comparison::new(&self.ignored, built_in_kind);
        if built_in_kind.is_none() {
            comparison.schema = schema;
        }
        let our_fields = our_entry.map_or("{}", |entry| &entry.fields);
        let our_fields = joined.as_deref().unwrap_or(our_fields);
        let all_fields: Vec<&str> = entries.iter().map(|entry| entry.fields.as_str()).collect();
        let verdict = applied::compare(comparison, sent, stored, our_fields, &all_fields);
        Ok(verdict)
    }

    /// Does the work of [`Matcher::difference`], with what is known of the object's `schema`.
    fn compare(
        &self,
        write: &Write,
        live: &Snapshot,
        schema: Schema<'_>,
    ) -> Result<Option<String>, Error> {
        self.validate_ignored_paths(write)?;

        // The finalizer layer patches every primary, to add its finalizer and later to remove it.
        // This shortcut recognises such patches without decoding the object.
        if let Body::JsonPatch(edit) = write.body()
            && self.ignored.is_empty()
            && let Some(path) = edit.changes(live)?.iter().find_map(changed_finalizer_path)
        {
            return Ok(Some(path.into()));
        }

        let mut stored: Value = live.decode()?;
        let verdict = match write.body() {
            Body::Apply(sent) => self.compare_apply(write, live, sent, stored, schema)?,
            Body::Update(_) | Body::JsonPatch(_) | Body::MergePatch(_) => {
                let mut wanted = wanted_object(write, live)?;
                normalize_metadata(&mut wanted);
                normalize_metadata(&mut stored);
                Comparison::new(&self.ignored, None).compare_values(&wanted, Some(&stored))
            }
            Body::Delete(propagation) if is_already_deleting(propagation, live, &stored) => Ok(()),
            _ => Err("/metadata/deletionTimestamp".into()),
        };
        Ok(verdict.err())
    }
}

impl<K> Matcher<K> for Standard {
    fn difference(&self, write: &Write, live: &Snapshot) -> Result<Option<String>, Error> {
        self.compare(write, live, Schema::Unknown)
    }
}

/// The matcher that the caller chose for one write. Its object type is erased, so that it can be
/// stored among the options of a [`Write`], which is not generic.
#[derive(Clone)]
pub(super) struct ChosenMatcher {
    difference: Arc<DifferenceFn>,
}

/// The signature of [`Matcher::difference`].
type DifferenceFn = dyn Fn(&Write, &Snapshot) -> Result<Option<String>, Error> + Send + Sync;

impl ChosenMatcher {
    pub(super) fn new<K>(matcher: impl Matcher<K>) -> Self {
        Self {
            difference: Arc::new(move |write, live| matcher.difference(write, live)),
        }
    }
}

/// The result of comparing a write with an object whose schema has not been read.
pub(super) enum Finding {
    Match,
    /// The write would change this field.
    Difference(String),
    /// Only [`difference_given`] the schema can tell.
    DependsOnSchema,
}

/// Compares `write` with `live`. It asks the `chosen` matcher, or the standard matcher if the caller
/// chose none.
pub(super) fn find_difference(
    chosen: Option<&ChosenMatcher>,
    write: &Write,
    live: &Snapshot,
) -> Result<Finding, Error> {
    let has_assumed = Cell::new(false);
    let difference = match chosen {
        Some(chosen) => (chosen.difference)(write, live)?,
        None => Standard::new().compare(write, live, Schema::Assumed(&has_assumed))?,
    };
    Ok(match difference {
        Some(field) => Finding::Difference(field),
        None if has_assumed.get() => Finding::DependsOnSchema,
        None => Finding::Match,
    })
}

/// Returns a field that `write` would change in `live`, or `None` if the standard matcher can prove
/// with these `hints` that the write can be skipped.
pub(super) fn difference_given(
    hints: Option<&Hints>,
    write: &Write,
    live: &Snapshot,
) -> Result<Option<String>, Error> {
    let schema = hints.map_or(Schema::Unknown, Schema::Known);
    Standard::new().compare(write, live, schema)
}

/// Returns the whole object that `write` asks for. That is the object which is sent or, for a patch
/// or a status write, `live` with the write applied to it.
fn wanted_object(write: &Write, live: &Snapshot) -> Result<Value, Error> {
    match write.body() {
        Body::JsonPatch(edit) => edit.apply_to(live),
        Body::MergePatch(patch) => {
            let mut object: Value = live.decode()?;
            json_patch::merge(&mut object, patch);
            Ok(object)
        }
        Body::Create(sent) | Body::Update(sent) | Body::Apply(sent) if !write.is_status() => {
            Ok(sent.clone())
        }
        Body::Update(sent) | Body::Apply(sent) => {
            let mut object: Value = live.decode()?;
            if let Some(fields) = object.as_object_mut() {
                fields.remove("status");
                if let Some(status) = sent.get("status") {
                    fields.insert("status".into(), status.clone());
                }
            }
            Ok(object)
        }
        _ => live.decode(),
    }
}

/// Returns the path of a JSON patch operation if the operation is certain to change the object's
/// finalizers. Adding an empty list changes nothing, because the API server stores it as absent.
fn changed_finalizer_path(operation: &PatchOperation) -> Option<&str> {
    let path = operation.path().as_str();
    let adds_nothing =
        matches!(operation, PatchOperation::Add(add) if compare::is_empty(&add.value));
    if path.starts_with("/metadata/finalizers") && !adds_nothing {
        Some(path)
    } else {
        None
    }
}

/// Removes the metadata that must not count as a difference: the fields that no write can change,
/// and empty fields such as `labels: {}`, which the API server stores as absent.
fn normalize_metadata(object: &mut Value) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|name, value| {
            !UNMANAGED_METADATA.contains(&name.as_str()) && !compare::is_empty(value)
        });
    }
}

/// Returns `true` if the object is already being deleted with the policy `propagation`.
///
/// A second delete request changes nothing unless it asks for another propagation policy. The API
/// server records the policy as the finalizer `orphan` or `foregroundDeletion`.
fn is_already_deleting(propagation: &PropagationPolicy, live: &Snapshot, stored: &Value) -> bool {
    let finalizers = stored["metadata"]["finalizers"].as_array();
    let has_finalizer =
        |name: &str| finalizers.is_some_and(|all| all.iter().any(|finalizer| finalizer == name));
    let wants_orphan = *propagation == PropagationPolicy::Orphan;
    let wants_foreground = *propagation == PropagationPolicy::Foreground;
    live.is_terminating()
        && has_finalizer("orphan") == wants_orphan
        && has_finalizer("foregroundDeletion") == wants_foreground
}
