//! What a bundle node remembers about one primary from one task or reconcile to the next.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use lapstrake::{Context, Kind};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    super::{group_kind::GroupKind, work::Job},
    containers::Finding,
    inventory::Contents,
    manifest::Manifest,
};

/// The memory of one bundle node for one primary. Nothing is lost if a restart forgets it.
#[derive(Default)]
pub(super) struct Memory {
    /// The hash of the latest rendered text, and its objects.
    pub(super) parsed: Option<(u64, Arc<Manifest>)>,
    /// The names of the sources that the node has added.
    pub(super) sources: BTreeSet<String>,
    /// What the inventory must list. This outlasts a deletion of the inventory, or a stale read.
    pub(super) recorded: Contents,
    /// What the latest run asked for, if it wrote all of that. Otherwise nothing may be pruned.
    pub(super) installed: Option<Installed>,
    /// Since when the API server has not served some kind of the bundle.
    pub(super) unserved_since: Option<Instant>,
    /// Why each unwanted CRD and Namespace is still there, by its uid.
    pub(super) findings: HashMap<String, Finding>,
}

/// What a run has written.
#[derive(Clone, Default)]
pub(super) struct Installed {
    pub(super) contents: Contents,
    /// The kinds, at the versions at which they are watched.
    pub(super) kinds: Vec<Kind>,
    /// The names of the sources that watch them.
    pub(super) sources: BTreeSet<String>,
    /// The kinds whose objects were wanted but left out, because discovery did not list them.
    pub(super) left_out: BTreeSet<GroupKind>,
}

/// The memories of all the bundle nodes of one primary, by node index.
#[derive(Default)]
struct Memories(Mutex<HashMap<usize, Arc<Mutex<Memory>>>>);

impl Memory {
    pub(super) fn of<K>(job: Job<'_, K>) -> Arc<Mutex<Self>> {
        Self::of_node(job.cx(), job.index())
    }

    pub(super) fn of_node(cx: &Context, node: usize) -> Arc<Mutex<Self>> {
        let memories = cx.object_state::<Memories>();
        memories.0.lock().entry(node).or_default().clone()
    }

    /// Gives up the sources that are not needed. A watch stops when no primary needs it.
    pub(super) fn release_sources(&mut self, cx: &Context, is_needed: impl Fn(&String) -> bool) {
        for name in self.sources.extract_if(.., |name| !is_needed(name)) {
            cx.remove_source(&name);
        }
    }
}
