//! Carries out a get or a list: chooses the watches to read, and merges their answers.

use std::sync::Arc;

use smol_str::ToSmolStr;
use tokio::task::coop::consume_budget;

use super::{
    Read,
    by_label::Plan,
    coverage::{
        is_unlistable_namespace, proves_absence, report_implicit_filter, report_unlistable,
    },
};
use crate::{
    api::alters_path,
    cache::{BY_OWNER, Query, Watch},
    error::{Error, ErrorKind},
    object::{AnyObject, Cluster, Key, Kind, LabelSelector, Snapshot},
    pass::Context,
    source::{Link, Route},
};

/// Where a get or a list looks for objects. `GetCall` and `ListCall` share these options.
#[derive(Debug)]
pub(super) struct Lookup {
    cx: Context,
    /// The kind to read. For a `DynamicObject` this is `None` until `of_kind` is called.
    pub(super) kind: Option<Kind>,
    /// The namespace that the caller has given, if any.
    pub(super) namespace: Option<String>,
    /// The cluster to read from, if it is not the controller's.
    pub(super) cluster: Option<Cluster>,
    /// Whether to read from the API server instead of the caches.
    pub(super) from_server: bool,
    /// Whether the caller accepts that a selector may keep objects out of the caches.
    pub(super) cached_only: bool,
    /// The labels that the objects of a list must have.
    pub(super) labels: LabelSelector,
    /// Whether the caller wants only metadata, so that a metadata-only watch can answer.
    metadata_only: bool,
    /// The source whose watches must answer, for `related_by`. If this is `None`, any watch of the
    /// kind can answer.
    route: Option<Arc<Route>>,
}

/// Which objects of a kind a list returns.
#[derive(Debug)]
pub(super) enum Selection {
    All,
    /// The objects that have an owner reference to the primary.
    Owned,
    /// The objects that any source of the kind maps to the primary.
    Related,
    /// The objects that the source with this name maps to the primary.
    RelatedBy(String),
    /// The objects that the index called `name` has under `value`.
    Index {
        name: String,
        value: String,
    },
}

impl Lookup {
    /// Creates a lookup of objects of type `K` in the controller's caches.
    pub(super) fn new<K: AnyObject>(cx: &Context) -> Self {
        Self {
            cx: cx.clone(),
            kind: Kind::if_typed::<K>(),
            namespace: None,
            cluster: None,
            from_server: false,
            cached_only: false,
            labels: LabelSelector::default(),
            metadata_only: K::metadata_api(),
            route: None,
        }
    }

    /// Returns the object called `name`. The namespace defaults to the primary's.
    pub(super) async fn get(self, name: String) -> Result<Option<Snapshot>, Error> {
        // A read from a cache does no I/O, and thousands of those must not hold the thread.
        consume_budget().await;
        let kind = &self.kind()?;
        let namespace = self.cx.namespace_for(kind, self.namespace.as_deref())?;
        let query = Query::Name(name.as_str().into());
        if let Some(found) = self.find(namespace, query).await?.pop() {
            return Ok(Some(found));
        }
        // No object has a name that cannot be part of a URL, so there is nothing to ask about it.
        if self.from_server || self.cached_only || alters_path(&name) {
            return Ok(None);
        }
        let key = Key::new(namespace, &name);
        let watches = self.suitable_watches(kind, namespace)?;
        if watches.iter().any(|watch| proves_absence(watch, &key)) {
            return Ok(None);
        }
        // Boxing the request keeps the future of a cached read small.
        let query = Query::Name(key.name().into());
        Ok(Box::pin(self.ask_server(kind, namespace, query))
            .await?
            .pop())
    }

    /// Sends `query` through the read service to the API server, either because the caller has
    /// asked for that, or because a filter may have kept objects out of the caches.
    async fn ask_server(
        &self,
        kind: &Kind,
        namespace: Option<&str>,
        query: Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let read = Read {
            kind: kind.clone(),
            namespace: namespace.map(Into::into),
            query,
            watch: None,
            labels: self.labels.clone(),
            follows_miss: !self.from_server,
        };
        let answer = self.cx.reader.send(read).await;
        let answer = answer.map_err(|error| Error::unbox(error, format!("read {kind}")))?;
        Ok(newest(answer.objects))
    }

    /// Returns the objects that `selection` describes, sorted by key.
    pub(super) async fn list(mut self, selection: Selection) -> Result<Vec<Snapshot>, Error> {
        consume_budget().await;
        let view = self.cx.pass.controller.sources.view();
        if let Selection::RelatedBy(name) = &selection {
            let route = route_named(&view.routes, name)?;
            self.kind = Some(route.scope.kind.clone());
            self.route = Some(route.clone());
        }
        let kind = &self.kind()?;
        let mut objects = match selection {
            Selection::All => self.find_all(kind, self.namespace(kind), Query::All).await,
            Selection::Owned => {
                let query = Query::Index(BY_OWNER.clone(), self.cx.latest.uid().into());
                self.find_all(kind, self.namespace_of_owned(kind), query)
                    .await
            }
            Selection::Related => self.related(kind, &view.routes).await,
            Selection::RelatedBy(_) => {
                let route = self.route.as_ref();
                let link = route.map_or(&Link::Owner, |route| &route.link);
                self.linked(kind, link).await
            }
            Selection::Index { name, value } => {
                let query = index_query(&view.routes, kind, &name, value)?;
                self.check_filters(kind, self.namespace(kind))?;
                self.find(self.namespace(kind), query).await
            }
        }?;
        // Only the newest state of an object may decide whether it has the labels.
        objects.retain(|object| self.labels.matches(object));
        Ok(objects)
    }

    /// Finds the objects for a list that the caller takes to be complete. Given labels, this asks
    /// the API server wherever the caches could lack a match.
    async fn find_all(
        &self,
        kind: &Kind,
        namespace: Option<&str>,
        query: Query,
    ) -> Result<Vec<Snapshot>, Error> {
        if self.labels.selects_all() || self.from_server || self.cached_only {
            self.check_filters(kind, namespace)?;
            return self.find(namespace, query).await;
        }
        let watches = self.suitable_watches(kind, namespace)?;
        let plan = Plan::new(watches, namespace, &self.labels);
        let cached = plan.cached.into_iter().map(Some);
        let mut objects = self
            .cx
            .read_through(cached, kind, namespace, &query)
            .await?;
        for namespace in plan.uncached {
            let listed = self.ask_server(kind, namespace.as_deref(), query.clone());
            objects.extend(Box::pin(listed).await?);
        }
        Ok(newest(objects))
    }

    /// Reports a list of `kind` in `namespace` that a filter makes incomplete without the caller's
    /// knowledge. A list of related objects needs no such check, because the sources define it.
    fn check_filters(&self, kind: &Kind, namespace: Option<&str>) -> Result<(), Error> {
        if self.from_server || self.cached_only {
            return Ok(());
        }
        report_implicit_filter(&self.cx, &self.suitable_watches(kind, namespace)?)
    }

    /// Returns the kind to read, in the cluster to read it from. Fails if the caller reads a
    /// `DynamicObject` and has not named its kind.
    fn kind(&self) -> Result<Kind, Error> {
        let Some(kind) = self.kind.clone() else {
            return Err(Error::cannot(
                ErrorKind::Usage,
                "read",
                "an untyped object",
                "its kind is not known",
            )
            .remedy("add `.of_kind(..)`"));
        };
        Ok(match &self.cluster {
            Some(cluster) => kind.in_cluster(cluster),
            None => kind,
        })
    }

    /// Returns the namespace that the caller has given, unless `kind` is cluster-scoped.
    fn namespace(&self, kind: &Kind) -> Option<&str> {
        if kind.is_namespaced() {
            self.namespace.as_deref()
        } else {
            None
        }
    }

    /// Returns the namespace in which to look for the objects of `kind` that the primary owns. A
    /// namespaced primary can own only objects in its own namespace.
    fn namespace_of_owned(&self, kind: &Kind) -> Option<&str> {
        if kind.is_namespaced() {
            self.namespace(kind).or(self.cx.latest.key().namespace())
        } else {
            None
        }
    }

    /// Returns the objects of `kind` that any of `routes` maps to the primary. If none of `routes`
    /// watches `kind`, this looks for the objects that the primary owns.
    async fn related(&self, kind: &Kind, routes: &[Arc<Route>]) -> Result<Vec<Snapshot>, Error> {
        if !routes.iter().any(|route| route.scope.kind == *kind) {
            return self.linked(kind, &Link::Owner).await;
        }
        let mut objects = Vec::new();
        for route in routes {
            if route.scope.kind == *kind {
                objects.extend(self.linked(kind, &route.link).await?);
            }
        }
        Ok(newest(objects))
    }

    /// Returns the objects of `kind` that `link`, which is a source's mapping, ties to the primary.
    async fn linked(&self, kind: &Kind, link: &Link) -> Result<Vec<Snapshot>, Error> {
        let primary = &self.cx.latest;
        match link {
            Link::Owner => {
                let namespace = self.namespace_of_owned(kind);
                let query = Query::Index(BY_OWNER.clone(), primary.uid().into());
                self.find(namespace, query).await
            }
            Link::Mapped(_, Some(index)) => {
                let query = Query::Index(index.clone(), primary.key().to_smolstr());
                self.find(self.namespace(kind), query).await
            }
            Link::Referred(referred_keys, _) => {
                let mut objects = Vec::new();
                for key in referred_keys(primary) {
                    let query = Query::Name(key.name().into());
                    objects.extend(self.find(key.namespace(), query).await?);
                }
                Ok(newest(objects))
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Sends `query` through the read service, to the API server or to each suitable watch, and
    /// returns the newest state of each object in the answers.
    async fn find(&self, namespace: Option<&str>, query: Query) -> Result<Vec<Snapshot>, Error> {
        let kind = &self.kind()?;
        if self.from_server {
            return Box::pin(self.ask_server(kind, namespace, query)).await;
        }
        let watches: Vec<Option<Watch>> = self
            .suitable_watches(kind, namespace)?
            .into_iter()
            .map(Some)
            .collect();
        self.cx.read_through(watches, kind, namespace, &query).await
    }

    /// Returns the watches that should answer a read of `kind` in `namespace`, or in every
    /// namespace if that is `None`. Fails if the controller has no watch that could answer.
    fn suitable_watches(&self, kind: &Kind, namespace: Option<&str>) -> Result<Vec<Watch>, Error> {
        let mut watches = self.cx.watches(kind, namespace);
        match &self.route {
            Some(route) => watches.retain(|watch| route.uses(watch)),
            None if self.metadata_only => {}
            None => watches.retain(|watch| !watch.scope().metadata_only),
        }
        if watches.is_empty() {
            return Err(not_watched(kind, namespace));
        }
        // One namespace that cannot be listed, for example because it is forbidden, must not fail a
        // read across all of the controller's namespaces. If the caller or the source has named the
        // namespaces to read, then each of them is needed, and the read does fail.
        let source_names_namespaces = self
            .route
            .as_ref()
            .is_some_and(|route| route.namespaces.is_some());
        if namespace.is_none() && !source_names_namespaces {
            for left_out in watches.extract_if(.., |watch| is_unlistable_namespace(watch)) {
                if !self.cached_only {
                    report_unlistable(&self.cx, kind, &left_out);
                }
            }
        }
        Ok(watches)
    }
}

/// Returns the error for a cached read of a kind that no suitable watch covers.
fn not_watched(kind: &Kind, namespace: Option<&str>) -> Error {
    let cause = match namespace {
        Some(namespace) => format!("no watch holds it whole in namespace {namespace}"),
        None => "no watch holds it whole".to_owned(),
    };
    Error::cannot(ErrorKind::Usage, "read", kind, cause)
        .remedy("watch it with `Controller::owns` or `watches`, or add `.from_server()`")
}

/// Finds the source that a layer or a reconcile has added under `name`.
fn route_named<'a>(routes: &'a [Arc<Route>], name: &str) -> Result<&'a Arc<Route>, Error> {
    let found = routes
        .iter()
        .find(|route| route.name.as_deref() == Some(name));
    found.ok_or_else(|| {
        let source = format!("source {name:?}");
        Error::cannot(ErrorKind::Usage, "read from", source, "none has that name")
            .remedy("add it with `Declaration::watches` or `Context::add_source`")
    })
}

/// Returns the query for the objects of `kind` that the index called `name` has under `value`.
/// Fails if no source of `kind` in `routes` has an index with that name.
fn index_query(
    routes: &[Arc<Route>],
    kind: &Kind,
    name: &str,
    value: String,
) -> Result<Query, Error> {
    let found = routes
        .iter()
        .filter(|route| route.scope.kind == *kind)
        .flat_map(|route| &route.indexes)
        .find(|(index_name, _)| index_name == name);
    let Some((_, index)) = found else {
        let cause = format!("it has no index called {name:?}");
        let error = Error::cannot(ErrorKind::Usage, "list", kind, cause);
        return Err(error.remedy("add one with `Source::index`"));
    };
    Ok(Query::Index(index.clone(), value.into()))
}

/// Sorts `objects` by key, and keeps only the newest state of each object.
///
/// Several watches can hold the same object. If they have it at the same resourceVersion, a
/// complete copy is preferred to one that holds only metadata or was trimmed by a transform.
pub(crate) fn newest(mut objects: Vec<Snapshot>) -> Vec<Snapshot> {
    objects.sort_by(|a, b| a.key().cmp(b.key()));
    objects.dedup_by(|next, kept| {
        if next.key() != kept.key() {
            return false;
        }
        let is_better = next.version() > kept.version()
            || (next.version() == kept.version() && next.is_whole());
        if is_better {
            *kept = next.clone();
        }
        true
    });
    objects
}
