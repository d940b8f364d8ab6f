//! Finds the kinds of a bundle through discovery, and watches them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use lapstrake::{Error, ErrorKind, Kind, Object, read::Discovery};
use parking_lot::Mutex;

use super::{
    super::{
        group_kind::GroupKind,
        spec::{DEFAULT_OWNER_ANNOTATION, NodeSpec},
        work::Job,
    },
    memory::Memory,
    stage::{Stage, Step},
};

/// The settings that an `apply` node would have for one kind of a bundle.
pub(super) struct View<K> {
    pub(super) spec: NodeSpec<K>,
    pub(super) kind: Kind,
    /// Whether the kind has been installed again, and its watch has yet to notice that.
    pub(super) is_watch_behind: bool,
}

impl<K: Object> View<K> {
    /// Derives the view of the bundle `node` for its objects of `kind` that are retained, or for
    /// those that are not.
    pub(super) fn new(node: &NodeSpec<K>, kind: &Kind, is_retained: bool) -> Self {
        let mut spec = node.clone();
        spec.bundle = None;
        spec.kind = Some(kind.clone());
        spec.retain |= is_retained;
        spec.replaces &= !spec.retain;
        // A CRD can be deleted at any time, and that must not count as a failure of the watch.
        spec.if_installed = !kind.is_built_in();
        spec.recheck.take_if(|_| kind.is_built_in());
        // The garbage collector would delete a CRD or a Namespace whatever it holds.
        if Step::new(kind, None).stage == Stage::Definitions {
            spec.owner_annotation
                .get_or_insert(DEFAULT_OWNER_ANNOTATION.into());
        }
        spec.resolve(&Kind::of::<K>());

        let scope = if kind.is_namespaced() {
            ""
        } else {
            " (cluster)"
        };
        let link = spec.owner_annotation.as_deref().unwrap_or("owner");
        let (version, plural) = (kind.api_version(), kind.plural());
        spec.source_suffix = format!(": {version} {plural}{scope} by {link}");
        Self {
            kind: spec.kind.clone().unwrap_or_else(|| kind.clone()),
            spec,
            is_watch_behind: false,
        }
    }

    /// Returns the task `job` as that of an `apply` node with this view's settings.
    pub(super) fn job<'a>(&'a self, job: Job<'a, K>) -> Job<'a, K> {
        Job {
            node: &self.spec,
            may_delete_strays: job.run.may_delete_strays(&self.kind),
            ..job
        }
    }
}

/// The kinds that discovery has listed, by API group. All the reconciles of a node share them.
#[derive(Default)]
pub(super) struct Catalog(Mutex<HashMap<String, Arc<[Kind]>>>);

impl Catalog {
    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}

/// Finds kinds for one task, which asks discovery about each API group at most once.
pub(super) struct Finder<'a, K> {
    job: Job<'a, K>,
    catalog: &'a Catalog,
    refreshed: HashSet<String>,
}

impl<'a, K: Object> Finder<'a, K> {
    pub(super) fn new(job: Job<'a, K>, catalog: &'a Catalog) -> Self {
        Self {
            job,
            catalog,
            refreshed: HashSet::new(),
        }
    }

    /// Watches `wanted` at `api_version`, or else at its preferred version, and waits until the
    /// cache is synced. Returns `None` if the API server does not serve it.
    pub(super) async fn watch(
        &mut self,
        wanted: &GroupKind,
        api_version: Option<&str>,
        is_retained: bool,
    ) -> Result<Option<View<K>>, Error> {
        let Some(kind) = self.find(wanted, api_version).await? else {
            return Ok(None);
        };
        let view = self.start(&kind, is_retained).await?;
        if !view.is_watch_behind {
            return Ok(Some(view));
        }
        // The watch has found the kind missing, so either the watch or the catalog is out of date.
        self.refresh(wanted.group()).await?;
        match self.known(wanted, api_version) {
            Some(kind) => Ok(Some(self.start(&kind, is_retained).await?)),
            None => Ok(None),
        }
    }

    /// Looks `wanted` up in the catalog, and asks discovery if it is not there.
    pub(super) async fn find(
        &mut self,
        wanted: &GroupKind,
        api_version: Option<&str>,
    ) -> Result<Option<Kind>, Error> {
        if self.known(wanted, api_version).is_none() {
            self.refresh(wanted.group()).await?;
        }
        Ok(self.known(wanted, api_version))
    }

    /// Returns the kind in the catalog whose name differs from that of `wanted` at most in case.
    pub(super) fn lookalike(&self, wanted: &GroupKind) -> Option<Kind> {
        let catalog = self.catalog.0.lock();
        let mut kinds = catalog.get(wanted.group())?.iter();
        kinds
            .find(|kind| kind.name().eq_ignore_ascii_case(wanted.name()))
            .cloned()
    }

    fn known(&self, wanted: &GroupKind, api_version: Option<&str>) -> Option<Kind> {
        let catalog = self.catalog.0.lock();
        let mut kinds = catalog.get(wanted.group())?.iter();
        let has_version = |kind: &Kind| api_version.is_none_or(|it| it == kind.api_version());
        kinds
            .find(|kind| wanted.matches(kind) && has_version(kind))
            .cloned()
    }

    async fn refresh(&mut self, group: &str) -> Result<(), Error> {
        if self.refreshed.insert(group.into()) {
            let kinds = discovery(self.job).kinds(group).await?;
            let mut catalog = self.catalog.0.lock();
            // A text can name any number of groups that do not exist, and those must not pile up.
            if kinds.is_empty() {
                catalog.remove(group);
            } else {
                catalog.insert(group.into(), kinds.into());
            }
        }
        Ok(())
    }

    async fn start(&self, kind: &Kind, is_retained: bool) -> Result<View<K>, Error> {
        let cx = self.job.cx();
        let mut view = View::new(self.job.node, kind, is_retained);
        if let Some(source) = &view.spec.source {
            let name = view.spec.source_name();
            cx.add_source(&name, source.clone())?;
            Memory::of(self.job).lock().sources.insert(name);
        }
        let synced = view.job(self.job).list_cached().await;
        synced.map_err(|error| self.explain(kind, error))?;
        view.is_watch_behind = !kind.is_built_in() && !cx.is_installed(&view.kind).await?;
        Ok(view)
    }

    /// Points to the node's sample if that is why the operator may not list `kind`.
    fn explain(&self, kind: &Kind, error: Error) -> Error {
        let sample = self.job.node.bundle.as_ref();
        if error.kind() != ErrorKind::Forbidden || sample.is_some_and(|it| it.covers(kind)) {
            return error;
        }
        error.remedy(format!(
            "the bundle's sample does not give {kind} as the resource {:?}, so add it to \
             `.sample(..)`, or state it with `.of_kind(..)`",
            kind.plural()
        ))
    }
}

/// Returns the discovery of the cluster that the node writes to.
pub(super) fn discovery<K>(job: Job<'_, K>) -> Discovery {
    let discovery = job.cx().discovery();
    match &job.node.cluster {
        Some(cluster) => discovery.in_cluster(cluster),
        None => discovery,
    }
}
