use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde::{
    Deserialize,
    de::{DeserializeOwned, Error as _, IgnoredAny},
};
use serde_json::{Value, from_str};
use smol_str::SmolStr;

use super::{
    Key, Kind, Target, Version,
    text::{MAX_BYTES, Received, Text},
};
use crate::error::{Error, ErrorKind};

/// One version of one object, of any kind, as the server sent it. Cheap to clone.
///
/// Caches, reads and writes deal in snapshots, so that one layer serves every kind, and so that an object which
/// does not fit its Rust type can still be named and tracked. Its `Debug` form shows no contents.
#[derive(Clone)]
pub struct Snapshot(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    target: Target,
    uid: Arc<str>,
    version: Version,
    generation: Option<i64>,
    terminating: bool,
    finalizers: usize,
    in_grace: bool,
    /// Whether nothing has been cut from it.
    whole: bool,
    owners: Box<[Owner]>,
    text: Text,
}

/// An entry of `ownerReferences`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Owner {
    pub(crate) api_version: SmolStr,
    pub(crate) kind: SmolStr,
    pub(crate) name: SmolStr,
    pub(crate) uid: Arc<str>,
    #[serde(default)]
    pub(crate) controller: bool,
}

#[derive(Default, Deserialize)]
struct Word<'a>(#[serde(borrow)] Cow<'a, str>);

impl Snapshot {
    pub(crate) fn parse(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        Self::new(kind, &from_str(json)?)
    }

    pub(crate) fn new(kind: &Kind, received: &Received<'_>) -> serde_json::Result<Self> {
        let [mut name, mut namespace, mut uid, mut version]: [Word<'_>; 4] = Default::default();
        let (mut generation, mut terminating, mut in_grace, mut finalizers, mut owners) =
            Default::default();
        let metadata = received
            .metadata
            .as_ref()
            .ok_or_else(|| serde_json::Error::missing_field("metadata"))?;
        for &(field, json) in metadata.iter().filter(|(_, json)| *json != "null") {
            match field.trim_matches('"') {
                "name" => name = from_str(json)?,
                "namespace" => namespace = from_str(json)?,
                "uid" => uid = from_str(json)?,
                "resourceVersion" => version = from_str(json)?,
                "generation" => generation = from_str(json)?,
                "deletionTimestamp" => terminating = true,
                "deletionGracePeriodSeconds" => in_grace = from_str::<i64>(json)? > 0,
                "finalizers" => finalizers = from_str::<Vec<IgnoredAny>>(json)?.len(),
                "ownerReferences" => owners = from_str(json)?,
                _ => {}
            }
        }
        let key = Key::new(
            Some(&*namespace.0).filter(|namespace| !namespace.is_empty()),
            &name.0,
        );
        // Some extension servers give no uid; the key is then all the identity that there is.
        let uid: Arc<str> = if uid.0.is_empty() {
            key.to_string().into()
        } else {
            uid.0.into()
        };
        Ok(Self(Arc::new(Inner {
            target: Target {
                kind: kind.clone(),
                key,
                uid: Some(uid.clone()),
            },
            uid,
            version: Version::from(&*version.0),
            generation,
            terminating,
            finalizers,
            in_grace,
            whole: true,
            owners,
            text: received.text(kind),
        })))
    }

    /// Its kind, key and uid.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Its namespace and name.
    pub fn key(&self) -> &Key {
        &self.0.target.key
    }

    /// Its uid.
    pub fn uid(&self) -> &str {
        &self.0.uid
    }

    /// Its `resourceVersion`.
    pub fn version(&self) -> &Version {
        &self.0.version
    }

    /// Its `generation`, for kinds that keep one.
    pub fn generation(&self) -> Option<i64> {
        self.0.generation
    }

    /// Whether it has a deletion mark.
    pub fn is_terminating(&self) -> bool {
        self.0.terminating
    }

    /// Whether both ask for the same: they have one generation or, for a kind that keeps none, they differ only in
    /// status and in metadata other than the deletion mark.
    pub fn asks_the_same_as(&self, other: &Self) -> bool {
        self.intent() == other.intent()
    }

    /// Decodes it as its Rust type, as a `serde_json::Value`, or as a struct with just the fields that you need.
    ///
    /// The result lacks `metadata.managedFields`, which [`managed_fields`](Self::managed_fields) gives.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let json = self.0.text.object();
        if json.is_empty() {
            let cause = format!("it is over the limit of {} MiB", MAX_BYTES >> 20);
            return Err(
                Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
                    .remedy("make it smaller"),
            );
        }
        from_str(json).map_err(|plain| {
            if plain.to_string().starts_with("recursion limit exceeded") {
                let cause = "it is nested deeper than the limit of 127 levels";
                return Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
                    .remedy("flatten it");
            }
            // Tracking the path slows decoding, so only a failure pays for it.
            let traced = serde_path_to_error::deserialize::<_, T>(
                &mut serde_json::Deserializer::from_str(json),
            );
            let path = traced
                .err()
                .map(|error| error.path().to_string())
                .unwrap_or_default();
            let detail = if self.0.target.kind.is_secret() {
                String::new()
            } else {
                format!(" ({plain})")
            };
            let cause = format!("`{path}` does not fit the Rust type{detail}");
            Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
                .remedy("mend the object, or make the type accept all that the schema does")
        })
    }

    /// Feeds `hasher` all of it but its status, version and `managedFields`, without decoding it.
    ///
    /// Other contents give other input. The same contents give the same, as long as the server spells them alike.
    pub fn hash_content(&self, hasher: &mut impl Hasher) {
        self.hash_part(self.0.text.content(), hasher);
    }

    /// The same for its status alone.
    pub fn hash_status(&self, hasher: &mut impl Hasher) {
        self.hash_part(self.0.text.status(), hasher);
    }

    /// Of an object that is too large to keep, only the version tells one state from another.
    fn hash_part(&self, part: &str, hasher: &mut impl Hasher) {
        if part.is_empty() {
            self.version().as_str()
        } else {
            part
        }
        .hash(hasher);
    }

    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        from_str(self.0.text.labels()).unwrap_or_default()
    }

    pub(crate) fn annotations(&self) -> BTreeMap<String, String> {
        from_str(self.0.text.annotations()).unwrap_or_default()
    }

    pub(super) fn text(&self) -> &Text {
        &self.0.text
    }

    /// The same object as a watch keeps it that drops some of it: as `json`, or else as it is.
    pub(crate) fn reduced(&self, json: Option<String>) -> Self {
        let mut inner = Inner {
            whole: false,
            ..(*self.0).clone()
        };
        if let Some(received) = json
            .as_deref()
            .and_then(|json| from_str::<Received<'_>>(json).ok())
        {
            inner.text = received.text(self.target().kind());
        }
        Self(Arc::new(inner))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.0.whole
    }

    pub(crate) fn finalizer_count(&self) -> usize {
        self.0.finalizers
    }

    pub(crate) fn shared_uid(&self) -> &Arc<str> {
        &self.0.uid
    }

    pub(crate) fn owners(&self) -> &[Owner] {
        &self.0.owners
    }

    /// Whether a response with this in it means that the object is no more. The write that removes the last
    /// finalizer returns such an object, at its old version.
    pub(crate) fn is_gone(&self) -> bool {
        // A Namespace is also held by finalizers in its spec.
        let held_by_spec = || {
            self.0.target.kind.is("v1", "Namespace")
                && self
                    .decode::<Value>()
                    .is_ok_and(|namespace| namespace.pointer("/spec/finalizers/0").is_some())
        };
        self.0.terminating && self.0.finalizers == 0 && !self.0.in_grace && !held_by_spec()
    }

    /// Whether nothing differs. A change to a CRD's schema alters objects without altering their versions.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.version() == other.version()
            && (self.0.text == other.0.text
                || self.decode::<Value>().ok() == other.decode().ok()
                    && self.managed_fields().ok() == other.managed_fields().ok())
    }

    /// A number that changes when what is asked of the object does: its generation, or for a kind that keeps none,
    /// a hash of its deletion mark and of everything but metadata and status.
    pub(crate) fn intent(&self) -> u64 {
        if let Some(generation) = self.0.generation {
            return generation.cast_unsigned();
        }
        let mut hasher = DefaultHasher::new();
        (self.0.terminating, self.0.text.body()).hash(&mut hasher);
        hasher.finish()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at version {}", self.target(), self.version())
    }
}
