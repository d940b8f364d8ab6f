use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, value::RawValue};

use super::{Key, Kind, Target, Version};
use crate::{Error, ErrorKind};

/// Five times the largest request that kube-apiserver takes.
const MAX_BYTES: usize = 16 << 20;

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
    json: Box<str>,
}

/// An entry of `ownerReferences`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Owner {
    pub(crate) api_version: Box<str>,
    pub(crate) kind: Box<str>,
    pub(crate) name: Box<str>,
    pub(crate) uid: Box<str>,
    #[serde(default)]
    pub(crate) controller: bool,
}

#[derive(Deserialize)]
struct Head<'a> {
    kind: Option<IgnoredAny>,
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    uid: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    generation: Option<i64>,
    deletion_timestamp: Option<IgnoredAny>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Option<Vec<IgnoredAny>>,
    owner_references: Option<Vec<Owner>>,
}

impl Snapshot {
    pub(crate) fn parse(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        let Head { kind: stated_kind, metadata } = serde_json::from_str(json)?;
        let json = match json.strip_prefix('{') {
            // It is tracked like any other, and never decodes.
            _ if json.len() > MAX_BYTES => Box::default(),
            // Items in a list of a built-in kind leave these two out.
            Some(rest) if stated_kind.is_none() => {
                let (name, api_version) = (Value::from(kind.name()), Value::from(kind.api_version()));
                format!(r#"{{"kind":{name},"apiVersion":{api_version},{rest}"#).into()
            }
            _ => json.into(),
        };
        let key = Key::new(Some(&*metadata.namespace).filter(|namespace| !namespace.is_empty()), &metadata.name);
        // Some extension servers give no uid; the key is then all the identity that there is.
        let uid: Arc<str> = if metadata.uid.is_empty() { key.to_string().into() } else { metadata.uid.into() };
        Ok(Self(Arc::new(Inner {
            target: Target { kind: kind.clone(), key, uid: Some(uid.clone()) },
            uid,
            version: Version::from(&*metadata.resource_version),
            generation: metadata.generation,
            terminating: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.map_or(0, |finalizers| finalizers.len()),
            in_grace: metadata.deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0),
            whole: true,
            owners: metadata.owner_references.unwrap_or_default().into(),
            json,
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
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if self.0.json.is_empty() {
            let cause = format!("it is over the limit of {} MiB", MAX_BYTES >> 20);
            return Err(Error::cannot(ErrorKind::Decode, "decode", self.target(), cause).remedy("make it smaller"));
        }
        serde_json::from_str(&self.0.json).map_err(|plain| {
            if plain.to_string().starts_with("recursion limit exceeded") {
                let cause = "it is nested deeper than the limit of 127 levels";
                return Error::cannot(ErrorKind::Decode, "decode", self.target(), cause).remedy("flatten it");
            }
            // Tracking the path slows decoding, so only a failure pays for it.
            let traced =
                serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(&self.0.json));
            let path = traced.err().map(|error| error.path().to_string()).unwrap_or_default();
            let detail = if self.0.target.kind.is_secret() { String::new() } else { format!(" ({plain})") };
            let cause = format!("`{path}` does not fit the Rust type{detail}");
            Error::cannot(ErrorKind::Decode, "decode", self.target(), cause)
                .remedy("mend the object, or make the type accept all that the schema does")
        })
    }

    /// The same object as a watch keeps it that drops some of it: as `json`, or else as it is.
    pub(crate) fn reduced(&self, json: Option<String>) -> Self {
        let mut inner = Inner { whole: false, ..(*self.0).clone() };
        inner.json = json.map_or(inner.json, Into::into);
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
                && self.decode::<Value>().is_ok_and(|namespace| namespace.pointer("/spec/finalizers/0").is_some())
        };
        self.0.terminating && self.0.finalizers == 0 && !self.0.in_grace && !held_by_spec()
    }

    /// Whether nothing differs. A change to a CRD's schema alters objects without altering their versions.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.version() == other.version()
            && (self.0.json == other.0.json || self.decode::<Value>().ok() == other.decode().ok())
    }

    /// A number that changes when what is asked of the object does: its generation, or for a kind that keeps none,
    /// a hash of its deletion mark and of everything but metadata and status.
    pub(crate) fn intent(&self) -> u64 {
        if let Some(generation) = self.0.generation {
            return generation.cast_unsigned();
        }
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(&self.0.json).unwrap_or_default();
        let mut hasher = DefaultHasher::new();
        self.0.terminating.hash(&mut hasher);
        for (name, value) in fields.iter().filter(|(name, _)| !matches!(name.as_str(), "metadata" | "status")) {
            (name, value.get()).hash(&mut hasher);
        }
        hasher.finish()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at version {}", self.target(), self.version())
    }
}
