use std::{fmt, ops::Deref};

use crate::object::{Target, Version};

/// A reason for a pass. Triggers are for layers and for diagnosis; a handler looks at state alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// A watch saw the primary or a secondary appear or change.
    #[non_exhaustive]
    Changed {
        /// The object that changed.
        target: Target,
        /// The version that it changed to.
        version: Version,
    },
    /// A watch saw an object go.
    #[non_exhaustive]
    Deleted {
        /// The object that went.
        target: Target,
    },
    /// A list found the primary at start-up, or found that something may have changed while a watch was down.
    Relisted,
    /// The primary's timer fired: a requeue, a retry or the maximum interval.
    Timer,
    /// Something other than a watch asked for a pass.
    External,
    /// There were more triggers than a pass is told about.
    Overflow,
}

impl Trigger {
    /// The name of its variant in lower case.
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

/// The distinct triggers since the last pass, oldest first: up to 64, and then [`Trigger::Overflow`].
#[derive(Clone, Debug, Default)]
pub struct Triggers(Vec<Trigger>);

impl Triggers {
    const LIMIT: usize = 64;

    pub(crate) fn insert(&mut self, trigger: Trigger) {
        if self.0.contains(&trigger) || self.0.len() > Self::LIMIT {
            return;
        }
        self.0.push(if self.0.len() == Self::LIMIT {
            Trigger::Overflow
        } else {
            trigger
        });
    }

    /// Puts `earlier` back in front of what has come since.
    pub(crate) fn put_back(&mut self, earlier: Self) {
        for trigger in std::mem::replace(self, earlier).0 {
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
            write!(f, "{}{trigger}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
