use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{Spec, feed::Feed};
use crate::{
    Kind, Watch,
    queue::SharedQueue,
    watch::{Index, Scope},
};

/// The watches of one controller. Sources of one kind share them.
pub(crate) struct Sources(HashMap<Kind, Watched>);

#[derive(Default)]
struct Watched {
    /// By namespace. `None` covers them all.
    watches: BTreeMap<Option<String>, Watch>,
    indexes: Vec<(String, Index)>,
}

impl Sources {
    /// With no `namespaces`, every namespace is watched.
    pub(crate) fn new(
        primary: &Spec,
        secondaries: &[Spec],
        namespaces: Option<&BTreeSet<String>>,
        queue: &Arc<SharedQueue>,
    ) -> Self {
        let mut kinds = HashMap::<Kind, Watched>::new();
        for spec in [primary].into_iter().chain(secondaries) {
            let watched = kinds.entry(spec.kind.clone()).or_default();
            watched.indexes.extend(spec.indexes.iter().cloned());
            let namespaces = match namespaces.filter(|_| spec.kind.is_namespaced()) {
                Some(namespaces) => namespaces.iter().cloned().map(Some).collect(),
                None => vec![None],
            };
            for namespace in namespaces {
                let scope = Scope { kind: spec.kind.clone(), namespace: namespace.clone() };
                let watch = watched.watches.entry(namespace).or_insert_with(|| {
                    let is_owned = secondaries.iter().any(|secondary| secondary.kind == spec.kind);
                    let owned_by = is_owned.then(|| primary.kind.clone());
                    let watch = Watch::new(scope);
                    watch.subscribe(Arc::new(Feed {
                        queue: queue.clone(),
                        is_primary: spec.kind == primary.kind,
                        owned_by,
                    }));
                    watch
                });
                for (_, index) in &spec.indexes {
                    watch.add_index(index.clone());
                }
            }
        }
        Self(kinds)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Watch> {
        self.0.values().flat_map(|watched| watched.watches.values())
    }

    /// The watches that hold objects of `kind` in `namespace`, or anywhere if that is `None`.
    pub(crate) fn covering(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Watch> {
        let Some(Watched { watches, .. }) = self.0.get(kind) else { return Vec::new() };
        match namespace {
            None => watches.values().cloned().collect(),
            Some(namespace) => {
                watches.get(&None).or_else(|| watches.get(&Some(namespace.into()))).cloned().into_iter().collect()
            }
        }
    }

    pub(crate) fn index(&self, kind: &Kind, name: &str) -> Option<Index> {
        self.0.get(kind)?.indexes.iter().find(|(other, _)| other == name).map(|(_, index)| index.clone())
    }
}
