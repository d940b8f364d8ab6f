//! The indexes that a controller has added to the caches of its watches.

use std::{slice, sync::Arc};

use crate::cache::{Index, Watch};

/// Keeps an index on a watch until it is dropped.
///
/// Each [`View`](super::view::View) shares the indexes that were in use when it was published. A
/// read that began before the sources changed therefore still finds its index, and does not come
/// back empty.
pub(super) struct AddedIndex {
    watch: Watch,
    index: Index,
}

impl AddedIndex {
    /// Returns the one of `added` that keeps `index`, or else adds `index` to `watch`.
    pub(super) fn find_or_add(added: &[Arc<Self>], watch: &Watch, index: Index) -> Arc<Self> {
        if let Some(found) = added.iter().find(|added| added.index == index) {
            return found.clone();
        }
        watch.reindex(&[], slice::from_ref(&index));
        let watch = watch.clone();
        Arc::new(Self { watch, index })
    }
}

impl Drop for AddedIndex {
    fn drop(&mut self) {
        self.watch.reindex(slice::from_ref(&self.index), &[]);
    }
}
