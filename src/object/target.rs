use std::{fmt, sync::Arc};

use smol_str::SmolStr;

use super::Kind;

/// An object's namespace and name. A key outlives its object: delete and re-create, and it names another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    namespace: Option<SmolStr>,
    name: SmolStr,
}

impl Key {
    /// The key of `name` in `namespace`, which is `None` for a cluster-scoped object.
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self {
            namespace: namespace.map(SmolStr::new),
            name: name.into(),
        }
    }

    /// The namespace, unless the object is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// A bare name. Where a mapping gives one, it stands for the namespace of the object that was mapped.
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

/// The object that a trigger or a write is about. It displays as `ConfigMap default/settings`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) kind: Kind,
    pub(crate) key: Key,
    pub(crate) uid: Option<Arc<str>>,
}

impl Target {
    /// Its kind.
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// Its namespace and name. The name is empty in a create that leaves it to the server.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Its uid. Only a write can lack one, and then it goes to whichever object has the name.
    pub fn uid(&self) -> Option<&str> {
        self.uid.as_deref()
    }

    /// Whether both have one kind, at whatever version, and one key. Their uids may differ.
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

/// Whether a namespace could have this name.
pub(crate) fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_dns_subdomain(name)
}

/// Whether most other objects could.
pub(crate) fn is_dns_subdomain(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && word.trim_matches('-') == word
    };
    name.len() <= 253 && name.split('.').all(is_word)
}
