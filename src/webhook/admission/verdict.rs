//! The answers of validators and mutators.

use std::fmt;

/// A validator's answer. It allows the write unless a field has been denied.
///
/// ```
/// use lapstrake::webhook::Verdict;
///
/// # let (replicas, image) = (0, "nginx:latest");
/// let verdict = Verdict::allow()
///     .deny_if(replicas < 1, "spec.replicas", "must be at least 1")
///     .warn_if(image.ends_with(":latest"), "spec.image: pin a version");
/// assert_eq!(verdict.to_string(), "spec.replicas: must be at least 1");
/// ```
///
/// A denial reaches the client as 422 Invalid with one cause for each field, just as a fault against
/// the kind's schema does. The `Display` form lists the denied fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    /// The path of each denied field, with the message about it.
    pub(super) denials: Vec<(String, String)>,
    pub(super) warnings: Vec<String>,
}

impl Verdict {
    /// Returns a verdict that allows the write, with no warning.
    pub fn allow() -> Self {
        Self::default()
    }

    /// Denies the write because of `field`, a path such as `spec.ports[0].name`. Leave `field` empty
    /// if the reason concerns the whole object.
    pub fn deny(mut self, field: impl Into<String>, message: impl Into<String>) -> Self {
        self.denials.push((field.into(), message.into()));
        self
    }

    /// Calls [`deny`](Self::deny) if `is_wrong` is true.
    pub fn deny_if(
        self,
        is_wrong: bool,
        field: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        if is_wrong {
            self.deny(field, message)
        } else {
            self
        }
    }

    /// Adds a warning, which `kubectl` prints whether or not the write is allowed. The API server
    /// cuts warnings off once they have 4,096 characters in all.
    pub fn warn(mut self, message: impl Into<String>) -> Self {
        // The API server drops a warning that has a control character, such as a line break.
        let message = message.into().replace(char::is_control, " ");
        self.warnings.push(message);
        self
    }

    /// Calls [`warn`](Self::warn) if `is_doubtful` is true.
    pub fn warn_if(self, is_doubtful: bool, message: impl Into<String>) -> Self {
        if is_doubtful {
            self.warn(message)
        } else {
            self
        }
    }

    /// Returns `true` if no field has been denied.
    pub fn is_allowed(&self) -> bool {
        self.denials.is_empty()
    }

    /// Returns the warnings.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_allowed() {
            return f.write_str("allowed");
        }
        for (index, (field, message)) in self.denials.iter().enumerate() {
            if index > 0 {
                f.write_str("; ")?;
            }
            if !field.is_empty() {
                write!(f, "{field}: ")?;
            }
            f.write_str(message)?;
        }
        Ok(())
    }
}

/// A mutator's answer: the object as it should be stored, and a verdict.
///
/// The patch that is sent holds only the difference from [`Review::object`](super::Review::object).
/// Fields that the Rust type does not know, and those that it fills with defaults, stay as they are.
///
/// A [`Verdict`] converts into a mutation that changes nothing. The `Debug` form never shows the
/// object.
#[derive(Clone)]
#[must_use]
pub struct Mutation<K> {
    pub(super) object: Option<K>,
    pub(super) verdict: Verdict,
}

impl<K> Mutation<K> {
    /// Returns the answer that the write is allowed, with `object` in place of the reviewed one.
    pub fn to(object: K) -> Self {
        Self {
            object: Some(object),
            verdict: Verdict::allow(),
        }
    }

    /// Adds a warning, as [`Verdict::warn`] does.
    pub fn warn(mut self, message: impl Into<String>) -> Self {
        self.verdict = self.verdict.warn(message);
        self
    }

    /// Returns the object as it should be stored, or `None` if the mutator has left it alone.
    pub fn object(&self) -> Option<&K> {
        self.object.as_ref()
    }

    /// Returns whether the write is allowed, and the warnings.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }
}

impl<K> From<Verdict> for Mutation<K> {
    fn from(verdict: Verdict) -> Self {
        Self {
            object: None,
            verdict,
        }
    }
}

impl<K> fmt::Debug for Mutation<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mutation")
            .field("verdict", &self.verdict)
            .finish_non_exhaustive()
    }
}
