//! Decides whether a watch event is the echo of a write.

use super::Outcome;
use crate::{
    object::{Target, Version},
    queue::Trigger,
};

/// What one write did, kept to recognise its *echo*: the watch event that the write causes.
///
/// A receipt holds the write's target, resourceVersions and outcome. It holds nothing of the
/// object's content, so it is cheap to keep until the event arrives.
///
/// ```
/// use lapstrake::{
///     Trigger,
///     write::{Certainty, Receipt},
/// };
///
/// /// Returns `true` if our own writes provably caused every trigger.
/// fn are_all_ours(triggers: &[Trigger], receipts: &[Receipt]) -> bool {
///     triggers.iter().all(|trigger| {
///         receipts
///             .iter()
///             .any(|receipt| receipt.explains(trigger) == Certainty::Proved)
///     })
/// }
/// ```
///
/// After etcd has been restored from a backup, the API server can use a resourceVersion a second
/// time. A layer that drops triggers must therefore discard its receipts whenever
/// [`Watch::lists`](crate::Watch::lists) changes.
#[derive(Clone, Debug)]
pub struct Receipt {
    pub(super) target: Target,
    pub(super) outcome: Outcome,
    /// The resourceVersion in the response, which may be the work of another writer.
    pub(super) version: Version,
    /// The resourceVersions that the write is proved to have produced.
    pub(super) own_versions: Vec<Version>,
}

/// How certain it is that a write caused a trigger, as [`Receipt::explains`] reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Certainty {
    /// The trigger is not the echo of this write.
    No,
    /// The trigger has the resourceVersion that the write returned, but another writer may have
    /// produced that resourceVersion. That is enough to link traces, and never enough to drop the
    /// trigger.
    Likely,
    /// The write caused the trigger, so ignoring the trigger cannot lose another writer's change.
    Proved,
}

impl Receipt {
    /// Says whether `trigger` is the echo of this write.
    ///
    /// A change is proved to be ours if the write created the object, or if the resourceVersion
    /// moved while the write's precondition held. [`Write::seek_proof`](super::Write::seek_proof)
    /// adds such a precondition. A deletion is proved by the uid alone, because an object is
    /// deleted only once.
    pub fn explains(&self, trigger: &Trigger) -> Certainty {
        match trigger {
            Trigger::Changed { target, version } if self.is_about(target) => {
                let has_changed = matches!(self.outcome, Outcome::Created | Outcome::Changed);
                if self.own_versions.contains(version) {
                    Certainty::Proved
                } else if has_changed && self.version == *version {
                    Certainty::Likely
                } else {
                    Certainty::No
                }
            }
            Trigger::Deleted { target }
                if self.is_about(target) && self.outcome == Outcome::Deleted =>
            {
                Certainty::Proved
            }
            _ => Certainty::No,
        }
    }

    /// Compares uids rather than names, so that a re-created object is not taken for the old one.
    fn is_about(&self, target: &Target) -> bool {
        self.target.uid().is_some() && self.target.uid() == target.uid()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};

    fn receipt(outcome: Outcome, version: &str, own_versions: &[&str]) -> Receipt {
        Receipt {
            target: target(Some(UID)),
            outcome,
            version: version.into(),
            own_versions: own_versions.iter().copied().map(Version::from).collect(),
        }
    }

    fn changed(uid: &str, version: &str) -> Trigger {
        Trigger::Changed {
            target: target(Some(uid)),
            version: version.into(),
        }
    }

    fn deleted(uid: &str) -> Trigger {
        Trigger::Deleted {
            target: target(Some(uid)),
        }
    }

    #[test]
    fn each_resource_version_that_the_write_produced_is_proved() {
        let receipt = receipt(Outcome::Changed, "7", &["6", "7"]);
        assert_eq!(receipt.explains(&changed(UID, "6")), Certainty::Proved);
        assert_eq!(receipt.explains(&changed(UID, "7")), Certainty::Proved);
        assert_eq!(receipt.explains(&changed(UID, "8")), Certainty::No);
    }

    #[test]
    fn the_resource_version_of_a_response_is_at_best_likely() {
        for (outcome, expected) in [
            (Outcome::Changed, Certainty::Likely),
            (Outcome::Unchanged, Certainty::No),
            (Outcome::Skipped, Certainty::No),
        ] {
            let found = receipt(outcome, "7", &[]).explains(&changed(UID, "7"));
            assert_eq!(found, expected, "{outcome:?}");
        }
    }

    #[test]
    fn another_object_at_the_same_resource_version_is_no_echo() {
        let receipt = receipt(Outcome::Changed, "7", &["7"]);
        assert_eq!(receipt.explains(&changed("other", "7")), Certainty::No);
    }

    #[test]
    fn a_deletion_is_ours_only_if_our_write_removed_that_uid() {
        let ours = receipt(Outcome::Deleted, "7", &[]);
        assert_eq!(ours.explains(&deleted(UID)), Certainty::Proved);
        assert_eq!(ours.explains(&deleted("other")), Certainty::No);
        let already_gone = receipt(Outcome::Unchanged, "7", &[]);
        assert_eq!(already_gone.explains(&deleted(UID)), Certainty::No);
    }

    #[test]
    fn a_trigger_that_is_no_watch_event_is_no_echo() {
        let receipt = receipt(Outcome::Changed, "7", &["7"]);
        for trigger in [
            Trigger::Relisted,
            Trigger::Timer,
            Trigger::External,
            Trigger::Overflow,
        ] {
            assert_eq!(receipt.explains(&trigger), Certainty::No);
        }
    }
}
