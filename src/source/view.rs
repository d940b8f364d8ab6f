use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use smol_str::SmolStr;

use super::Route;
use crate::{cache::Watch, object::Kind};

/// A controller's watches at one moment, as passes look them up.
#[derive(Default)]
pub(crate) struct View {
    /// By kind, and then by namespace, where `None` covers them all.
    pub(super) watches: HashMap<Kind, BTreeMap<Option<SmolStr>, Vec<Watch>>>,
    pub(super) primaries: Vec<Watch>,
    pub(crate) routes: Vec<Arc<Route>>,
}

impl View {
    /// The watches that hold objects of `kind` in `namespace`, or anywhere if that is `None`.
    pub(crate) fn covering(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Watch> {
        let Some(watches) = self.watches.get(kind) else {
            return Vec::new();
        };
        match namespace {
            None => watches.values().flatten().cloned().collect(),
            Some(namespace) => [None, Some(namespace.into())]
                .iter()
                .filter_map(|place| watches.get(place))
                .flatten()
                .cloned()
                .collect(),
        }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Watch> {
        self.watches.values().flat_map(BTreeMap::values).flatten()
    }
}
