//! Compares resourceVersions.

use std::{cmp::Ordering, fmt};

use smol_str::SmolStr;

/// The `resourceVersion` of an object or a list.
///
/// Within one kind, the resourceVersions that kube-apiserver gives are increasing integers of any
/// width, and `Version` orders them as numbers. An extension API server may send any text. A
/// resourceVersion that is not a number is equal to the same text, and has no order relative to any
/// other.
///
/// ```
/// use lapstrake::Version;
///
/// assert!(Version::from("9") < Version::from("10"));
/// assert_eq!(Version::from("a").partial_cmp(&Version::from("b")), None);
/// ```
#[doc(alias("resourceVersion", "resource_version"))]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version(SmolStr);

impl Version {
    /// Returns the resourceVersion as the API server sent it.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns `true` if the resourceVersion is a decimal number with no leading zero. Only such
    /// resourceVersions can be ordered.
    pub fn is_ordered(&self) -> bool {
        !self.0.is_empty()
            && !self.0.starts_with('0')
            && self.0.bytes().all(|byte| byte.is_ascii_digit())
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        if self == other {
            return Some(Ordering::Equal);
        }
        if !self.is_ordered() || !other.is_ordered() {
            return None;
        }
        // The numbers may be too wide for any integer type. Without leading zeros, the longer
        // number is the greater, and numbers of equal length compare as their text does.
        let by_length = self.as_str().len().cmp(&other.as_str().len());
        Some(by_length.then_with(|| self.as_str().cmp(other.as_str())))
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
