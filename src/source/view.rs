//! An immutable list of a controller's watches, in which reconciles look up the cache to read.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use smol_str::SmolStr;

use super::{Route, indexes::AddedIndex};
use crate::{cache::Watch, object::Kind};

/// A controller's watches at one moment. A new view replaces this one when the watches change.
#[derive(Default)]
pub(crate) struct View {
    /// The watches by kind and then by namespace, where `None` stands for every namespace.
    watches: HashMap<Kind, BTreeMap<Option<SmolStr>, Vec<Watch>>>,
    /// The watches that hold the controller's primaries.
    pub(super) primaries: Vec<Watch>,
    /// All the controller's routes, including those that reconciles have added.
    pub(crate) routes: Vec<Arc<Route>>,
    /// Keeps the indexes of the watches for as long as a read uses this view.
    pub(super) indexes: Vec<Arc<AddedIndex>>,
}

impl View {
    /// Creates a view that has these routes and no watches yet.
    pub(super) fn new(routes: Vec<Arc<Route>>) -> Self {
        Self {
            routes,
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, watch: &Watch, holds_primaries: bool) {
        if holds_primaries {
            self.primaries.push(watch.clone());
        }
        let scope = watch.scope();
        let namespace = scope.namespace.as_deref().map(SmolStr::from);
        let of_kind = self.watches.entry(scope.kind.clone()).or_default();
        of_kind.entry(namespace).or_default().push(watch.clone());
    }

    /// Returns the watches that can hold objects of `kind` in `namespace`, or in any namespace if
    /// `namespace` is `None`.
    pub(crate) fn covering(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Watch> {
        let Some(watches) = self.watches.get(kind) else {
            return Vec::new();
        };
        let Some(namespace) = namespace else {
            return watches.values().flatten().cloned().collect();
        };
        let cluster_wide = watches.get(&None).into_iter().flatten();
        let in_namespace = watches.get(&Some(namespace.into())).into_iter().flatten();
        cluster_wide.chain(in_namespace).cloned().collect()
    }

    /// Returns every watch of the controller.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Watch> {
        self.watches.values().flat_map(BTreeMap::values).flatten()
    }
}
