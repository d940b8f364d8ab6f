//! Decides what one replica serves and writes. No I/O happens here.
//!
//! Each certificate has a CA of its own, which stands for it here. A rotation has these steps:
//!
//! 1. After two thirds of the newest certificate's life, some replica adds another to the Secret.
//! 2. Some replica adds its CA to each bundle.
//! 3. Each replica switches once it has seen that CA in every bundle for a while.
//! 4. The old CA leaves the bundles when it expires.
//!
//! No step is recorded, so a replica may crash anywhere. A CA that the Secret does not have may be
//! one that another replica still serves: the Secret may have been deleted or restored, or this
//! replica's watch may be behind. Such a *stray* stays in a bundle for long enough to replace it.

mod rank;
#[cfg(test)]
mod tests;
mod view;

use std::{
    cmp::Reverse,
    collections::HashMap,
    time::{Duration, Instant},
};

use super::credential::{BACKDATING, Ca};
use rank::{Preference, Rank};
pub(super) use view::{Bundle, Seen, View};

/// The most time that API servers are given to read a bundle, before its new CA is relied on.
const MAX_SETTLING: Duration = Duration::from_secs(60);
/// The same for a replica that is not ready yet, and may be the only one.
const FIRST_SETTLING: Duration = Duration::from_millis(250);
/// The longest [`margin`].
const MAX_MARGIN: Duration = Duration::from_secs(300);
/// The most time that replicas are given to stop serving a stray.
const MAX_DRAINING: Duration = Duration::from_secs(3600);
/// How many strays a bundle keeps, which bounds its size.
const MAX_STRAYS: usize = 16;

/// A write, which must fail if its object has changed since the [`View`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Write {
    /// Stores a new certificate in the Secret, and keeps only this one of those that are there.
    Issue { keep: Option<Ca> },
    /// Sets a bundle to `cas`, of which it lacks some.
    Inject { bundle: usize, cas: Vec<Ca> },
    /// Sets a bundle to `cas`, which are fewer than it has. The view of the Secret and of the time
    /// must be confirmed first, or a replica that is behind would remove a CA that is in use.
    Prune { bundle: usize, cas: Vec<Ca> },
}

impl Write {
    /// Returns the index of the bundle that is written, or `None` for the Secret.
    pub(super) fn bundle(&self) -> Option<usize> {
        match self {
            Self::Issue { .. } => None,
            Self::Inject { bundle, .. } | Self::Prune { bundle, .. } => Some(*bundle),
        }
    }
}

/// What one replica remembers.
pub(super) struct Rotation {
    lifetime: Duration,
    served: Option<Ca>,
    /// The certificates whose keys this replica has. One that the Secret has lost may be the only
    /// settled successor of the served one, so it is remembered for as long as a bundle lists it.
    held: Vec<Ca>,
    /// Whether every bundle has trusted what this replica served, at some time.
    was_trusted: bool,
    /// Since when each bundle has trusted each of those certificates, without a break.
    trusted_since: HashMap<(usize, Ca), Instant>,
    stray_since: HashMap<Ca, Instant>,
}

impl Rotation {
    /// Starts a replica whose own certificates last for `lifetime`.
    pub(super) fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            served: None,
            held: Vec::new(),
            was_trusted: false,
            trusted_since: HashMap::new(),
            stray_since: HashMap::new(),
        }
    }

    pub(super) fn served(&self) -> Option<&Ca> {
        self.served.as_ref()
    }

    /// Returns the certificates that may be served now or later.
    pub(super) fn held(&self) -> &[Ca] {
        &self.held
    }

    /// Returns `true` if the replica should take reviews. A cleared bundle does not change that,
    /// because no other replica could do better.
    pub(super) fn is_ready(&self, view: &View<'_>) -> bool {
        self.was_trusted && self.served().is_some_and(|ca| view.is_valid(ca))
    }

    /// Returns how soon [`step`](Self::step) must be called again if nothing changes.
    pub(super) fn pause(&self, view: &View<'_>) -> Duration {
        if self.was_trusted || self.served.is_none() {
            self.settling(view) / 10
        } else {
            FIRST_SETTLING / 2
        }
    }

    /// Takes in `view`, chooses what to serve, and returns the writes that are due.
    pub(super) fn step(&mut self, view: &View<'_>) -> Vec<Write> {
        self.observe(view);
        self.served = self.best(view, self.held.iter());
        if let Some(served) = &self.served
            && view.knows_every_bundle()
            && view.is_valid(served)
            && view.time + margin(served) < served.validity.end
            && self.is_trusted_by_all(view, served, FIRST_SETTLING)
        {
            self.was_trusted = true;
        }

        let mut writes = Vec::from_iter(self.issue(view));
        for (index, bundle) in view.found_bundles() {
            writes.extend(self.mend(view, index, bundle));
        }
        writes
    }

    fn observe(&mut self, view: &View<'_>) {
        self.held.retain(|ca| {
            let is_listed = view.found_bundles().any(|(_, it)| it.listed.contains(ca));
            (is_listed || self.served.as_ref() == Some(ca)) && !view.stored().contains(ca)
        });
        self.held.extend_from_slice(view.stored());

        let mut trusted_since = HashMap::new();
        let mut stray_since = HashMap::new();
        for (index, bundle) in view.found_bundles() {
            for ca in &self.held {
                if bundle.trusted.contains(ca) {
                    let key = (index, ca.clone());
                    let since = *self.trusted_since.get(&key).unwrap_or(&view.instant);
                    trusted_since.insert(key, since);
                }
            }
            for ca in &bundle.listed {
                if !view.stored().contains(ca) {
                    let since = *self.stray_since.get(ca).unwrap_or(&view.instant);
                    stray_since.insert(ca.clone(), since);
                }
            }
        }
        self.trusted_since = trusted_since;
        self.stray_since = stray_since;
    }

    /// Returns the lifetime that sets the pace. While the setting is being changed, replicas differ
    /// in it. They all follow the shorter one, so that none undoes the work of another.
    fn pace(&self, view: &View<'_>) -> Duration {
        let newest = view.stored().last().map(lifetime_of);
        newest.map_or(self.lifetime, |newest| newest.min(self.lifetime))
    }

    fn settling(&self, view: &View<'_>) -> Duration {
        (self.pace(view) / 10).clamp(Duration::from_secs(1), MAX_SETTLING)
    }

    /// Counts the bundles that have held `ca` for at least `time`.
    fn trusters(&self, view: &View<'_>, ca: &Ca, time: Duration) -> usize {
        let bundles = view.found_bundles();
        bundles
            .filter_map(|(index, _)| self.trusted_since.get(&(index, ca.clone())))
            .filter(|since| view.instant.duration_since(**since) >= time)
            .count()
    }

    fn is_trusted_by_all(&self, view: &View<'_>, ca: &Ca, time: Duration) -> bool {
        self.trusters(view, ca, time) == view.found_bundles().count()
    }

    /// Returns `true` if `ca` is valid and is not yet due to be replaced.
    fn is_fresh(&self, view: &View<'_>, ca: &Ca) -> bool {
        let renewal = ca.validity.start + BACKDATING + self.pace(view) * 2 / 3;
        view.is_valid(ca) && view.time < renewal
    }

    /// Returns the certificate that it is safest to serve.
    fn best<'a>(&self, view: &View<'_>, candidates: impl Iterator<Item = &'a Ca>) -> Option<Ca> {
        candidates.max_by_key(|ca| self.rank(view, ca)).cloned()
    }

    fn rank(&self, view: &View<'_>, ca: &Ca) -> Rank {
        let trusters = self.trusters(view, ca, Duration::ZERO);
        let settled_trusters = self.trusters(view, ca, self.settling(view));
        let has_no_bundle = view.found_bundles().next().is_none();
        let is_settled = settled_trusters == trusters && (trusters > 0 || has_no_bundle);
        let position = view.stored().iter().position(|stored| stored == ca);
        let issued = ca.validity.start;
        let preference = match position {
            Some(position) if is_settled && self.is_fresh(view, ca) => Preference::Fresh(position),
            _ if is_settled => Preference::Settled(issued),
            _ if self.was_trusted && self.served() == Some(ca) => Preference::Served,
            _ => Preference::Unsettled(Reverse(issued)),
        };
        Rank {
            is_valid: view.is_valid(ca),
            is_trusted: trusters > 0,
            is_clear_of_expiry: view.time + margin(ca) / 4 < ca.validity.end,
            is_dependable: view.time + margin(ca) < ca.validity.end
                && (settled_trusters > 0 || !self.was_trusted),
            trusters,
            settled_trusters,
            preference,
        }
    }

    fn issue(&self, view: &View<'_>) -> Option<Write> {
        let Seen::Found(stored) = view.stored else {
            return None;
        };
        if stored.last().is_some_and(|ca| self.is_fresh(view, ca)) {
            return None;
        }
        let keep = self.best(view, stored.iter().filter(|ca| view.is_valid(ca)));
        Some(Write::Issue { keep })
    }

    /// Returns the write that `bundle` needs, if it needs one.
    fn mend(&self, view: &View<'_>, index: usize, bundle: &Bundle) -> Option<Write> {
        let mut needed: Vec<Ca> = Vec::new();
        for ca in self.served.iter().chain(view.stored()) {
            if view.is_valid(ca) && !needed.contains(ca) {
                needed.push(ca.clone());
            }
        }
        if needed.is_empty() {
            return None;
        }
        let mut others = bundle.listed.clone();
        others.retain(|ca| !needed.contains(ca));

        if !needed.iter().all(|ca| bundle.trusted.contains(ca)) {
            let mut cas = others.split_off(others.len().saturating_sub(MAX_STRAYS));
            cas.extend(needed);
            return Some(Write::Inject { bundle: index, cas });
        }

        // A replica leaves a stray only for a fresh, stored certificate that every bundle trusts.
        let draining = (self.pace(view) / 3).min(MAX_DRAINING);
        let is_way_out = |ca| self.is_fresh(view, ca) && self.is_trusted_by_all(view, ca, draining);
        let has_way_out = view.knows_every_bundle() && view.stored().iter().any(is_way_out);
        let has_drained = |since: &Instant| view.instant.duration_since(*since) >= draining;
        let count = others.len();
        others.retain(|ca| {
            let is_abandoned = has_way_out && self.stray_since.get(ca).is_some_and(has_drained);
            view.time < ca.validity.end && !is_abandoned
        });
        if others.len() == count {
            return None;
        }
        let cas = [others, needed].concat();
        Some(Write::Prune { bundle: index, cas })
    }
}

/// Returns how long before its expiry a certificate gives way to one that fewer bundles trust.
fn margin(ca: &Ca) -> Duration {
    (lifetime_of(ca) / 10).min(MAX_MARGIN)
}

/// Returns the lifetime with which the certificate of `ca` was issued.
fn lifetime_of(ca: &Ca) -> Duration {
    let issued = ca.validity.start + BACKDATING;
    ca.validity.end.duration_since(issued).unwrap_or_default()
}
