//! What one replica knows of the cluster.

use std::{
    collections::HashSet,
    time::{Instant, SystemTime},
};

use super::Ca;

/// The CAs of one webhook configuration or CRD, which has a `caBundle` for each of its webhooks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in super::super) struct Bundle {
    /// The CAs that some webhook has, in order.
    pub(in super::super) listed: Vec<Ca>,
    /// The CAs that every webhook has.
    pub(in super::super) trusted: HashSet<Ca>,
}

/// What a watch last showed of an object.
#[derive(Clone, Copy, Debug)]
pub(in super::super) enum Seen<T> {
    /// The object has not been read yet.
    Unknown,
    /// There is nothing that this replica may write to.
    Unusable,
    Found(T),
}

/// What a replica knows at one moment.
pub(in super::super) struct View<'a> {
    /// The time by the API server's clock.
    pub(in super::super) time: SystemTime,
    /// The time by a clock that never jumps.
    pub(in super::super) instant: Instant,
    /// The certificates in the Secret, with the newest last. An absent Secret has none.
    pub(in super::super) stored: Seen<&'a [Ca]>,
    /// The bundles, always in the same order.
    pub(in super::super) bundles: Vec<Seen<&'a Bundle>>,
}

impl View<'_> {
    pub(super) fn is_valid(&self, ca: &Ca) -> bool {
        ca.validity.contains(&self.time)
    }

    pub(super) fn stored(&self) -> &[Ca] {
        match self.stored {
            Seen::Found(stored) => stored,
            Seen::Unknown | Seen::Unusable => &[],
        }
    }

    pub(super) fn knows_every_bundle(&self) -> bool {
        let mut bundles = self.bundles.iter();
        bundles.all(|seen| !matches!(seen, Seen::Unknown))
    }

    pub(super) fn found_bundles(&self) -> impl Iterator<Item = (usize, &Bundle)> {
        let bundles = self.bundles.iter().enumerate();
        bundles.filter_map(|(index, bundle)| match bundle {
            Seen::Found(bundle) => Some((index, *bundle)),
            Seen::Unknown | Seen::Unusable => None,
        })
    }
}
