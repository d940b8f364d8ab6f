//! Holds one state of an object of any kind, as JSON with its essential metadata parsed.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use serde::{
    Deserialize,
    de::{DeserializeOwned, Error as _, IgnoredAny},
};
use serde_json::{Value, from_str};
use smol_str::SmolStr;

use super::{
    Key, Kind, Target, Version,
    interner::Interner,
    packed::Uids,
    text::{MAX_BYTES, Member, OpenText, Received, Text},
};
use crate::error::{Error, ErrorKind};

/// An object of any kind at one resourceVersion, as the API server sent it. Cloning is cheap.
///
/// Caches, reads and writes use snapshots rather than Rust types. One layer can therefore serve
/// every kind, and an object that does not fit its Rust type can still be named and tracked. Call
/// [`decode`](Self::decode) to get the typed object.
///
/// The `Debug` form shows the object's name and resourceVersion, and none of its contents.
#[derive(Clone)]
pub struct Snapshot(Arc<Inner>);

/// The data that all clones of a [`Snapshot`] share. The metadata that the runtime often needs is
/// parsed once, and everything else stays in `text`.
#[derive(Clone)]
struct Inner {
    /// The kind, the key and the uid, which is never `None`.
    target: Target,
    version: Version,
    /// This is not an `Option`, because `has_generation` fits in the padding beside the other flags.
    generation: i64,
    has_generation: bool,
    /// Whether the object has a deletionTimestamp.
    is_terminating: bool,
    finalizer_count: u32,
    /// Whether `deletionGracePeriodSeconds` is greater than zero.
    has_grace_period: bool,
    /// Whether `text` holds the complete object. It is `false` after a metadata-only watch or a
    /// source's transform.
    is_whole: bool,
    owners: Option<Arc<Owners>>,
    text: Text,
}

type Owners = Box<[Owner]>;

/// The lists of owners that are in use anywhere in the process. A primary's dependents share one.
static OWNERS: LazyLock<Mutex<Interner<Owners>>> = LazyLock::new(|| Mutex::new(Interner::new()));

/// An entry of `metadata.ownerReferences`.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Owner {
    pub(crate) api_version: SmolStr,
    pub(crate) kind: SmolStr,
    pub(crate) name: SmolStr,
    pub(crate) uid: Arc<str>,
    #[serde(default)]
    pub(crate) controller: bool,
}

/// A JSON string that is borrowed from the input unless it contains escapes. Without this wrapper,
/// serde always deserializes a `Cow<str>` by copying.
#[derive(Deserialize)]
struct BorrowedStr<'a>(#[serde(borrow)] Cow<'a, str>);

fn parse_string(json: &str) -> serde_json::Result<Cow<'_, str>> {
    let BorrowedStr(text) = from_str(json)?;
    Ok(text)
}

/// The members of `metadata` that a snapshot parses. A missing or null member keeps its default.
#[derive(Default)]
struct Metadata<'a> {
    name: Cow<'a, str>,
    namespace: Cow<'a, str>,
    uid: Cow<'a, str>,
    version: Cow<'a, str>,
    generation: Option<i64>,
    is_terminating: bool,
    has_grace_period: bool,
    finalizer_count: usize,
    owners: Owners,
}

impl<'a> Metadata<'a> {
    fn parse(members: &[Member<'a>]) -> serde_json::Result<Self> {
        let mut parsed = Self::default();
        for &Member { name, value } in members {
            if value == "null" {
                continue;
            }
            match name.trim_matches('"') {
                "name" => parsed.name = parse_string(value)?,
                "namespace" => parsed.namespace = parse_string(value)?,
                "uid" => parsed.uid = parse_string(value)?,
                "resourceVersion" => parsed.version = parse_string(value)?,
                "generation" => parsed.generation = from_str(value)?,
                "deletionTimestamp" => parsed.is_terminating = true,
                "deletionGracePeriodSeconds" => {
                    parsed.has_grace_period = from_str::<i64>(value)? > 0;
                }
                "finalizers" => parsed.finalizer_count = from_str::<Vec<IgnoredAny>>(value)?.len(),
                "ownerReferences" => parsed.owners = from_str(value)?,
                _ => {}
            }
        }
        Ok(parsed)
    }
}

fn uids<'a>(uid: &'a str, owners: &'a [Owner]) -> Uids<'a> {
    [uid, owners.first().map_or("", |owner| &owner.uid)]
}

impl Snapshot {
    /// Creates a snapshot from an object's JSON. Fails if the JSON is malformed, or if the object's
    /// `metadata` is missing or malformed.
    pub(crate) fn parse(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        Self::new(kind, &from_str(json)?)
    }

    /// Creates a snapshot from an object that is already split into its members, such as an item of
    /// a list. Fails if the object's `metadata` is missing or malformed.
    pub(crate) fn new(kind: &Kind, received: &Received<'_>) -> serde_json::Result<Self> {
        let Some(members) = &received.metadata else {
            return Err(serde_json::Error::missing_field("metadata"));
        };
        let metadata = Metadata::parse(members)?;
        let namespace = (!metadata.namespace.is_empty()).then_some(&*metadata.namespace);
        let key = Key::new(namespace, &metadata.name);
        // Some extension API servers give their objects no uid. The namespace and name are then the
        // object's only identity, so they serve as its uid.
        let uid: Arc<str> = if metadata.uid.is_empty() {
            key.to_string().into()
        } else {
            metadata.uid.into()
        };
        let text = received.text(kind, uids(&uid, &metadata.owners));
        let owners = Some(metadata.owners).filter(|owners| !owners.is_empty());
        Ok(Self(Arc::new(Inner {
            target: Target {
                kind: kind.clone(),
                key,
                uid: Some(uid),
            },
            version: Version::from(&*metadata.version),
            generation: metadata.generation.unwrap_or_default(),
            has_generation: metadata.generation.is_some(),
            is_terminating: metadata.is_terminating,
            finalizer_count: metadata.finalizer_count.try_into().unwrap_or(u32::MAX),
            has_grace_period: metadata.has_grace_period,
            is_whole: true,
            owners: owners.map(|owners| OWNERS.lock().intern(owners)),
            text,
        })))
    }

    /// Returns the object's kind, key and uid.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Returns the object's namespace and name.
    pub fn key(&self) -> &Key {
        &self.0.target.key
    }

    /// Returns the object's uid. If an extension API server gave the object no uid, this is the
    /// object's namespace and name.
    pub fn uid(&self) -> &str {
        self.shared_uid()
    }

    /// Returns the object's `resourceVersion`.
    #[doc(alias("resourceVersion", "resource_version"))]
    pub fn version(&self) -> &Version {
        &self.0.version
    }

    /// Returns the object's `generation`, or `None` if its kind does not have one.
    pub fn generation(&self) -> Option<i64> {
        self.0.has_generation.then_some(self.0.generation)
    }

    /// Returns `true` if the object has a `deletionTimestamp`.
    #[doc(alias("deletionTimestamp", "deletion_timestamp"))]
    pub fn is_terminating(&self) -> bool {
        self.0.is_terminating
    }

    /// Returns `true` if two snapshots of an object have the same desired state.
    ///
    /// For a kind that has a `generation`, this compares the generations. For any other kind, such
    /// as ConfigMap, it compares everything except `status` and `metadata`, and also whether the
    /// snapshots have a `deletionTimestamp`.
    pub fn asks_the_same_as(&self, other: &Self) -> bool {
        self.desired_state_id() == other.desired_state_id()
    }

    /// Returns `true` if two snapshots are known to differ in no more than `status`,
    /// `resourceVersion` and `managedFields`.
    pub(crate) fn has_content_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.open_text(), other.open_text());
        // The text of an object that is too large to keep is empty.
        !ours.content().is_empty() && ours.content() == theirs.content()
    }

    /// Deserializes the object into its Rust type, into a `serde_json::Value`, or into a struct
    /// that has only the fields that you need.
    ///
    /// The result lacks `metadata.managedFields`. Call [`managed_fields`](Self::managed_fields) to
    /// get those.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::Decode`] if the object does not fit `T`, is larger than 16 MiB, or is
    /// nested deeper than 127 levels. The error never quotes the values of a Secret.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let text = self.open_text();
        let json = text.object();
        if json.is_empty() {
            let cause = format!("it is over the limit of {} MiB", MAX_BYTES >> 20);
            return Err(self.cannot_decode(cause).remedy("make it smaller"));
        }
        from_str(json).map_err(|error| self.explain_decode_failure::<T>(json, &error))
    }

    /// Turns serde's failure to deserialize `json` as a `T` into an error that names the field.
    fn explain_decode_failure<T: DeserializeOwned>(
        &self,
        json: &str,
        error: &serde_json::Error,
    ) -> Error {
        if error.to_string().starts_with("recursion limit exceeded") {
            return self
                .cannot_decode("it is nested deeper than the limit of 127 levels")
                .remedy("flatten it");
        }
        // Tracking the path to the current field slows decoding. The first attempt therefore did
        // not track it, and the object is now decoded again to find the field.
        let mut deserializer = serde_json::Deserializer::from_str(json);
        let path = match serde_path_to_error::deserialize::<_, T>(&mut deserializer) {
            Ok(_) => String::new(),
            Err(error) => error.path().to_string(),
        };
        // serde's message may quote the value, which must not be shown for a Secret.
        let detail = if self.0.target.kind.is_secret() {
            String::new()
        } else {
            format!(" ({error})")
        };
        self.cannot_decode(format!("`{path}` does not fit the Rust type{detail}"))
            .remedy("mend the object, or make the type accept all that the schema does")
    }

    fn cannot_decode(&self, cause: impl fmt::Display) -> Error {
        Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
    }

    /// Feeds `hasher` everything in the object except its `status`, `resourceVersion` and
    /// `managedFields`, without decoding the object.
    ///
    /// Objects with different contents give the hasher different input. Objects with equal contents
    /// give it the same input, as long as the API server serializes them in the same way.
    pub fn hash_content(&self, hasher: &mut impl Hasher) {
        self.hash_part(self.open_text().content(), hasher);
    }

    /// Feeds `hasher` the object's `status`, without decoding the object.
    ///
    /// Different statuses give the hasher different input. Equal statuses give it the same input,
    /// as long as the API server serializes them in the same way.
    pub fn hash_status(&self, hasher: &mut impl Hasher) {
        self.hash_part(self.open_text().status(), hasher);
    }

    /// Feeds `hasher` one part of the object's text.
    fn hash_part(&self, part: &str, hasher: &mut impl Hasher) {
        if part.is_empty() {
            // A part is empty only if the object was too large to keep. The resourceVersion is then
            // all that distinguishes one state of the object from another.
            self.version().as_str().hash(hasher);
        } else {
            part.hash(hasher);
        }
    }

    /// Parses the object's labels. The map is empty if they are missing or malformed.
    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        from_str(self.open_text().labels()).unwrap_or_default()
    }

    /// Parses the object's annotations. The map is empty if they are missing or malformed.
    pub(crate) fn annotations(&self) -> BTreeMap<String, String> {
        from_str(self.open_text().annotations()).unwrap_or_default()
    }

    pub(super) fn text(&self) -> &Text {
        &self.0.text
    }

    pub(super) fn open_text(&self) -> OpenText<'_> {
        self.0.text.open(uids(self.uid(), self.owners()))
    }

    /// Returns a copy that is marked as incomplete, for a cache that keeps only a part of each
    /// object.
    ///
    /// If `json` holds a valid object, it replaces the contents of the copy. Otherwise the contents
    /// stay as they are. The parsed metadata, such as the uid, resourceVersion and owners, always
    /// comes from `self`.
    pub(crate) fn reduced(&self, json: Option<String>) -> Self {
        let mut inner = Inner::clone(&self.0);
        inner.is_whole = false;
        if let Some(json) = &json
            && let Ok(received) = from_str::<Received<'_>>(json)
        {
            inner.text = received.text(self.target().kind(), uids(self.uid(), self.owners()));
        }
        Self(Arc::new(inner))
    }

    /// Returns `false` if fields may be missing, because the snapshot came from a metadata-only
    /// watch or went through a source's transform.
    pub(crate) fn is_whole(&self) -> bool {
        self.0.is_whole
    }

    pub(crate) fn finalizer_count(&self) -> usize {
        self.0.finalizer_count as usize
    }

    /// Returns the uid in a form that can be cloned without allocating.
    pub(crate) fn shared_uid(&self) -> &Arc<str> {
        let uid = self.0.target.uid.as_ref();
        uid.expect("every snapshot is given a uid")
    }

    /// Returns the uid in the object's controller ownerReference, if the object has one.
    pub fn controller_uid(&self) -> Option<&str> {
        let controller = self.owners().iter().find(|owner| owner.controller)?;
        Some(&controller.uid)
    }

    pub(crate) fn owners(&self) -> &[Owner] {
        self.0.owners.as_ref().map_or(&[], |owners| owners)
    }

    /// Returns the keys of the object's owners that have this `kind`.
    ///
    /// The uid in each owner reference is ignored. A primary that was deleted and created again is
    /// thus linked to the objects that its predecessor left behind.
    pub(crate) fn owner_keys(&self, kind: &Kind) -> Vec<Key> {
        self.owners()
            .iter()
            .filter(|owner| kind.is(&owner.api_version, &owner.kind))
            .map(|owner| Key::new(None, &owner.name).completed(kind, self.key()))
            .collect()
    }

    /// Returns `true` if a response that contains this snapshot means that the object has been
    /// deleted: it has a deletionTimestamp, and no finalizer or grace period delays the deletion.
    ///
    /// The write that removes the last finalizer returns such an object, with the resourceVersion
    /// that the object had before the write.
    pub(crate) fn is_gone(&self) -> bool {
        self.0.is_terminating
            && self.0.finalizer_count == 0
            && !self.0.has_grace_period
            && !self.is_namespace_with_finalizers()
    }

    /// Returns `true` for a Namespace that has entries in `spec.finalizers`, which delay its
    /// deletion just as those in `metadata.finalizers` do.
    fn is_namespace_with_finalizers(&self) -> bool {
        self.0.target.kind.is("v1", "Namespace")
            && self
                .decode::<Value>()
                .is_ok_and(|namespace| namespace.pointer("/spec/finalizers/0").is_some())
    }

    /// Returns `true` if both snapshots have the same resourceVersion and the same contents.
    ///
    /// Comparing resourceVersions is not enough, because a change to a CRD's schema alters the
    /// objects that the API server returns without altering their resourceVersions.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        if self.version() != other.version() {
            return false;
        }
        if self.0.text.template() == other.0.text.template()
            && self.open_text() == other.open_text()
        {
            return true;
        }
        // Equal objects can have different text, for example with their members in another order.
        self.decode::<Value>().ok() == other.decode::<Value>().ok()
            && self.managed_fields().ok() == other.managed_fields().ok()
    }

    /// Returns a number that changes whenever the object's desired state changes.
    ///
    /// The number is the object's generation. For a kind that has no generation, it is a hash of
    /// everything except `metadata` and `status`, and of whether there is a deletionTimestamp.
    pub(crate) fn desired_state_id(&self) -> u64 {
        if let Some(generation) = self.generation() {
            return generation.cast_unsigned();
        }
        let mut hasher = DefaultHasher::new();
        self.0.is_terminating.hash(&mut hasher);
        self.open_text().body().hash(&mut hasher);
        hasher.finish()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at version {}", self.target(), self.version())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_generation_of_zero_differs_from_none() {
        for generation in [None, Some(0), Some(7)] {
            let json = json!({"metadata": {"name": "a", "generation": generation}});
            let object = Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &json.to_string());
            assert_eq!(object.unwrap().generation(), generation);
        }
    }

    #[test]
    fn the_part_that_every_cached_object_has_stays_small() {
        assert!(size_of::<Inner>() <= 184, "{}", size_of::<Inner>());
    }
}
