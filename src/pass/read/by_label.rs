//! Decides which parts of a list by label the caches can answer.

use std::collections::BTreeSet;

use super::coverage::is_divided_for;
use crate::{
    cache::{Query, Watch},
    object::LabelSelector,
};

/// Where to read the objects that a label selector selects.
#[derive(Debug)]
pub(super) struct Plan {
    /// The watches to read. Between them they hold every selected object of their namespaces.
    pub(super) cached: Vec<Watch>,
    /// The namespaces to list from the API server, where `None` stands for the whole cluster.
    pub(super) uncached: Vec<Option<String>>,
}

impl Plan {
    /// Plans a list of the objects with `labels` in `namespace`, or in all the namespaces of
    /// `watches` if that is `None`.
    ///
    /// The API server is asked only about namespaces that are watched, so the list needs no RBAC
    /// permission that the watches do not need.
    pub(super) fn new(
        watches: Vec<Watch>,
        namespace: Option<&str>,
        labels: &LabelSelector,
        query: &Query,
    ) -> Self {
        let extent = |watch: &Watch| {
            let watched = watch.scope().namespace.as_deref();
            namespace.or(watched).map(String::from)
        };
        let complete = watches
            .iter()
            .filter(|watch| holds_all(watch, labels, query));
        let covered: BTreeSet<Option<String>> = complete.map(extent).collect();

        let mut uncached = BTreeSet::new();
        let mut cached = Vec::new();
        for watch in watches {
            let extent = extent(&watch);
            if !covered.contains(&None) && !covered.contains(&extent) {
                uncached.insert(extent);
            } else if watch.scope().transform.is_none() {
                // A narrower watch is read too, because it may be the one that has triggered this
                // reconcile, and be ahead of the complete one.
                cached.push(watch);
            }
        }
        if uncached.contains(&None) {
            return Self {
                cached: Vec::new(),
                uncached: vec![None],
            };
        }
        Self {
            cached,
            uncached: uncached.into_iter().collect(),
        }
    }
}

/// Returns `true` if `watch` holds every object of its namespaces that has `labels` and fits
/// `query`, and shows those labels. A transform may have changed the labels in the cache.
fn holds_all(watch: &Watch, labels: &LabelSelector, query: &Query) -> bool {
    let scope = watch.scope();
    let would_hold_them = scope.shard.is_none()
        && !is_divided_for(watch, query)
        && scope.transform.is_none()
        && scope.fields.selects_all()
        && labels.implies(&scope.labels);
    // No object of an optional kind exists while the kind is not installed.
    would_hold_them || watch.status().absent
}
