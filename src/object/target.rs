//! Identifies objects by kind, namespace, name and uid, and validates names.

use std::{fmt, sync::Arc};

use smol_str::SmolStr;

use super::Kind;

/// The namespace and name of an object.
///
/// A key contains no uid. If an object is deleted and created again, the same key refers to the new
/// object.
#[doc(alias("NamespacedName", "ObjectKey"))]
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    namespace: Option<SmolStr>,
    name: SmolStr,
}

impl Key {
    /// Creates the key of the object called `name` in `namespace`. Pass `None` as the namespace of
    /// a cluster-scoped object.
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self {
            namespace: namespace.map(SmolStr::new),
            name: name.into(),
        }
    }

    /// Returns the namespace, or `None` if the object is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Returns the object's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Parses an annotation's value that names a primary as `name` or as `namespace/name`.
    pub(crate) fn parse(text: &str) -> Self {
        let text = text.trim();
        match text.split_once('/') {
            Some((namespace, name)) => Self::new(Some(namespace), name),
            None => text.into(),
        }
    }

    /// Returns this key with a namespace exactly if `kind` needs one. The default is the namespace
    /// of `referrer`, which is the object that names this key.
    pub(crate) fn completed(&self, kind: &Kind, referrer: &Self) -> Self {
        let namespace = if kind.is_namespaced() {
            self.namespace().or(referrer.namespace())
        } else {
            None
        };
        Self::new(namespace, self.name())
    }
}

/// Creates a key that has a name but no namespace. If a mapping such as
/// [`Source::map`](crate::Source::map) returns this key, the primary is looked for in the namespace
/// of the object that was mapped.
impl From<&str> for Key {
    fn from(name: &str) -> Self {
        Self::new(None, name)
    }
}

impl From<&String> for Key {
    fn from(name: &String) -> Self {
        Self::new(None, name)
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        Self::new(None, &name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace() {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The kind, key and uid of the object that a trigger or a write is about.
///
/// It displays as `ConfigMap default/settings`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) kind: Kind,
    pub(crate) key: Key,
    pub(crate) uid: Option<Arc<str>>,
}

impl Target {
    /// Returns the object's kind.
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// Returns the object's namespace and name. The name is empty in a create that uses
    /// `generateName`.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Returns the object's uid.
    ///
    /// Only the target of a write can lack a uid. Such a write goes to whichever object has the
    /// name when the write arrives.
    pub fn uid(&self) -> Option<&str> {
        self.uid.as_deref()
    }

    /// Returns `true` if both targets have the same cluster, API group, kind, namespace and name.
    /// Their API versions and uids may differ.
    pub fn is_namesake_of(&self, other: &Self) -> bool {
        self.key == other.key
            && self.kind.cluster() == other.kind.cluster()
            && self.kind.is(other.kind.api_version(), other.kind.name())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}

/// Returns `true` if `name` is an RFC 1123 DNS label, as the name of a namespace must be.
pub(crate) fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_dns_subdomain(name)
}

/// Returns `true` if `name` is an RFC 1123 DNS subdomain, as the names of most objects must be.
pub(crate) fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_segment)
}

/// Returns `true` if `segment` consists of lower-case letters, digits and hyphens, and starts and
/// ends with a letter or a digit.
fn is_dns_segment(segment: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    !segment.is_empty()
        && segment.bytes().all(is_allowed)
        && !segment.starts_with('-')
        && !segment.ends_with('-')
}
