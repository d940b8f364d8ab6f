//! The reasons for which a primary is reconciled.

use std::{fmt, mem, ops::Deref};

use crate::object::{Target, Version};

/// A reason for a reconcile.
///
/// Triggers are meant for layers and for diagnosis. A handler should be level-triggered, and decide
/// what to do from the state of the objects alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// A watch reported that the primary or a secondary was created or updated.
    #[non_exhaustive]
    Changed {
        /// The object that changed.
        target: Target,
        /// The `resourceVersion` that the object has after the change.
        version: Version,
    },
    /// A watch reported that an object was deleted, or is no longer among the watched objects.
    #[non_exhaustive]
    Deleted {
        /// The object that was deleted or is no longer watched.
        target: Target,
    },
    /// The first list found the primary, or a later list found that something may have changed
    /// while a watch was down.
    Relisted,
    /// The primary's timer fired, for a requeue, a retry or the resync period.
    #[doc(alias = "resync")]
    Timer,
    /// Something other than a watch, such as a [`Notifier`](crate::Notifier) or a
    /// [`Poller`](crate::Poller), requested the reconcile.
    External,
    /// More triggers arrived than [`Triggers`] can hold, and this one stands for the rest.
    Overflow,
}

impl Trigger {
    /// Returns the name of the variant in lower case, such as `changed`.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Changed { .. } => "changed",
            Self::Deleted { .. } => "deleted",
            Self::Relisted => "relisted",
            Self::Timer => "timer",
            Self::External => "external",
            Self::Overflow => "overflow",
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed { target, version } => write!(f, "{target} changed to version {version}"),
            Self::Deleted { target } => write!(f, "{target} deleted"),
            Self::Relisted => f.write_str("listed"),
            Self::Timer => f.write_str("timer"),
            Self::External => f.write_str("external"),
            Self::Overflow => f.write_str("and more"),
        }
    }
}

/// The distinct triggers that have arrived since a primary's last reconcile, oldest first.
///
/// The list holds up to 64 triggers. If more arrive, it ends with one [`Trigger::Overflow`].
#[derive(Clone, Debug, Default)]
pub struct Triggers(Vec<Trigger>);

impl Triggers {
    /// How many triggers are kept, not counting the final [`Trigger::Overflow`].
    const LIMIT: usize = 64;

    /// Appends `trigger`, unless it is a duplicate or the list has already overflowed.
    pub(crate) fn insert(&mut self, trigger: Trigger) {
        if self.0.contains(&trigger) || self.0.len() > Self::LIMIT {
            return;
        }
        // Every primary of a backlog has a list, so spare room would add up.
        self.0.reserve_exact(1);
        if self.0.len() == Self::LIMIT {
            self.0.push(Trigger::Overflow);
        } else {
            self.0.push(trigger);
        }
    }

    /// Puts the `earlier` triggers of a deferred reconcile back, in front of the triggers that have
    /// arrived since that reconcile started.
    pub(crate) fn put_back(&mut self, earlier: Self) {
        let later = mem::replace(self, earlier);
        for trigger in later.0 {
            self.insert(trigger);
        }
    }
}

impl Deref for Triggers {
    type Target = [Trigger];

    fn deref(&self) -> &[Trigger] {
        &self.0
    }
}

impl fmt::Display for Triggers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, trigger) in self.iter().enumerate() {
            if index > 0 {
                f.write_str(", ")?;
            }
            write!(f, "{trigger}")?;
        }
        Ok(())
    }
}
