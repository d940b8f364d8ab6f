use std::{cmp::Ordering, fmt};

use smol_str::SmolStr;

/// A `resourceVersion`.
///
/// Within one kind, kube-apiserver's versions are increasing integers of any width. An extension API server may
/// send any text, and such versions are equal or else have no order.
///
/// ```
/// use lapstrake::Version;
///
/// assert!(Version::from("9") < Version::from("10"));
/// assert_eq!(Version::from("a").partial_cmp(&Version::from("b")), None);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version(SmolStr);

impl Version {
    /// The text that the server sent.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is a number, and so has an order.
    pub fn is_ordered(&self) -> bool {
        !self.0.is_empty()
            && !self.0.starts_with('0')
            && self.0.bytes().all(|byte| byte.is_ascii_digit())
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let (ours, theirs) = (self.as_str(), other.as_str());
        let order = (ours.len(), ours).cmp(&(theirs.len(), theirs));
        (order.is_eq() || self.is_ordered() && other.is_ordered()).then_some(order)
    }
}

impl From<&str> for Version {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
