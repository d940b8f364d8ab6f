//! Names a kind without its version, because every version of a kind serves the same objects.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
};

use lapstrake::Kind;

/// A kind's name and API group. It is displayed as in `Deployment.apps`, or `Secret`.
#[derive(Clone, Debug)]
pub(super) struct GroupKind(Kind);

impl GroupKind {
    pub(super) fn of(kind: &Kind) -> Self {
        Self(kind.clone())
    }

    /// Reads the form in which a `GroupKind` is displayed.
    pub(super) fn parse(text: &str) -> Self {
        let (name, group) = text.split_once('.').unwrap_or((text, ""));
        Self(Kind::new(format!("{group}/"), name, ""))
    }

    pub(super) fn group(&self) -> &str {
        self.0.group()
    }

    pub(super) fn name(&self) -> &str {
        self.0.name()
    }

    /// Returns `true` if `kind` is a version of this kind.
    pub(super) fn matches(&self, kind: &Kind) -> bool {
        self.name() == kind.name() && self.group() == kind.group()
    }
}

impl PartialEq for GroupKind {
    fn eq(&self, other: &Self) -> bool {
        self.matches(&other.0)
    }
}

impl Eq for GroupKind {}

impl Ord for GroupKind {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_name = self.name().cmp(other.name());
        by_name.then_with(|| self.group().cmp(other.group()))
    }
}

impl PartialOrd for GroupKind {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for GroupKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group() {
            "" => f.write_str(self.name()),
            group => write!(f, "{}.{group}", self.name()),
        }
    }
}
