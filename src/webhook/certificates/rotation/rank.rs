//! Orders the certificates that a replica could serve. The greatest is served.

use std::{cmp::Reverse, time::SystemTime};

/// How safe it is to serve a certificate. An earlier field outweighs all later ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) is_valid: bool,
    /// Whether any bundle trusts it.
    pub(super) is_trusted: bool,
    /// Whether it is not in its last moments, in which even an unsettled certificate is safer.
    pub(super) is_clear_of_expiry: bool,
    /// Whether it has time left and, if the replica takes reviews, has settled in some bundle.
    /// This comes before the counts, so that a bundle which cannot be written does not keep the
    /// others on a certificate until it has expired.
    pub(super) is_dependable: bool,
    /// How many bundles trust it.
    pub(super) trusters: usize,
    /// How many have done so for long enough that every API server knows.
    pub(super) settled_trusters: usize,
    pub(super) preference: Preference,
}

/// The choice among certificates that are trusted equally. A later variant is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Preference {
    /// An API server that is behind is likelier to know a certificate that was issued earlier.
    Unsettled(Reverse<SystemTime>),
    /// It is likelier still to know the one that is being served.
    Served,
    /// The time of issue counts and the Secret does not, so a replica does not go back to a
    /// certificate from a backup that is about to expire.
    Settled(SystemTime),
    /// The certificate has settled, is fresh, and is at this position in the Secret.
    Fresh(usize),
}
