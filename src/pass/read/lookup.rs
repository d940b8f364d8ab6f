//! Carries out a get or a list: chooses the watches to read, and merges their answers.

use std::sync::Arc;

use smol_str::ToSmolStr;
use tokio::task::coop::consume_budget;

use super::{
    Demand, Read, Reader,
    by_label::Plan,
    coverage::{
        is_divided_for, is_unlistable_namespace, proves_absence, report_divided_list,
        report_implicit_filter, report_unlistable, subsumes,
    },
    options::{Options, Selection},
    outside::Connection,
    read_caches,
};
use crate::{
    api::alters_path,
    cache::{BY_OWNER, Query, Watch},
    error::{Error, ErrorKind},
    object::{Key, Kind, LabelSelector, Snapshot},
    pass::{Context, ControllerState},
    source::{Link, Route},
};

/// One get or list in progress.
pub(super) struct Lookup<'a> {
    controller: &'a ControllerState,
    /// The read service, as any layers have wrapped it.
    service: &'a Reader,
    /// The reconcile that is reading, or `None` for a `CacheReader`.
    cx: Option<&'a Context>,
    options: Options,
    /// The source whose watches must answer, for `related_by`. If this is `None`, any watch of the
    /// kind can answer.
    route: Option<Arc<Route>>,
}

impl<'a> Lookup<'a> {
    pub(super) fn in_pass(cx: &'a Context, options: Options) -> Self {
        Self {
            controller: &cx.pass.controller,
            service: &cx.reader,
            cx: Some(cx),
            options,
            route: None,
        }
    }

    pub(super) fn outside(run: &'a Connection, options: Options) -> Self {
        Self {
            controller: &run.controller,
            service: &run.service,
            cx: None,
            options,
            route: None,
        }
    }

    /// Returns the object called `name`. The namespace defaults to the primary's.
    pub(super) async fn get(self, name: &str) -> Result<Option<Snapshot>, Error> {
        // A read from a cache does no I/O, and thousands of those must not hold the thread.
        consume_budget().await;
        let kind = &self.options.kind()?;
        let namespace = self.namespace_of_one(kind)?;
        let query = Query::Name(name.into());
        if let Some(found) = self.find(namespace, query).await?.pop() {
            return Ok(Some(found));
        }
        // No object has a name that cannot be part of a URL, so there is nothing to ask about it.
        if self.options.from_server || self.options.cached_only || alters_path(name) {
            return Ok(None);
        }
        let key = Key::new(namespace, name);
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

    /// Returns the namespace in which to get an object of `kind`.
    fn namespace_of_one(&self, kind: &Kind) -> Result<Option<&str>, Error> {
        let given = self.options.namespace(kind);
        if let Some(cx) = self.cx {
            return cx.namespace_for(kind, given);
        }
        if kind.is_namespaced() && given.is_none_or(str::is_empty) {
            let cause = "outside a reconcile there is no default namespace";
            let error = Error::cannot(ErrorKind::Usage, "get a", kind, cause);
            return Err(error.remedy("add `.in_namespace(..)`"));
        }
        Ok(given)
    }

    /// Returns the primary that is being reconciled. Fails outside a reconcile.
    fn primary(&self) -> Result<&Snapshot, Error> {
        let Some(cx) = self.cx else {
            let cause = "outside a reconcile there is no primary";
            let error = Error::cannot(ErrorKind::Usage, "list", "a primary's objects", cause);
            return Err(error.remedy("select them with `.labels(..)` or `.index(..)`"));
        };
        Ok(&cx.latest)
    }

    /// Sends `query` through the read service to the API server, either because the caller has
    /// asked for that, or because a filter may have kept objects out of the caches.
    async fn ask_server(
        &self,
        kind: &Kind,
        namespace: Option<&str>,
        query: Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let labels = self.options.labels.clone();
        self.ask_server_with(labels, kind, namespace, query).await
    }

    async fn ask_server_with(
        &self,
        labels: LabelSelector,
        kind: &Kind,
        namespace: Option<&str>,
        query: Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let read = Read {
            kind: kind.clone(),
            namespace: namespace.map(Into::into),
            query,
            watch: None,
            labels,
            follows_miss: !self.options.from_server,
        };
        let answer = self.service.send(read).await;
        let answer = answer.map_err(|error| Error::unbox(error, format!("read {kind}")))?;
        Ok(newest(answer.objects))
    }

    /// Returns the objects that `selection` describes, sorted by key.
    pub(super) async fn list(mut self, selection: &Selection) -> Result<Vec<Snapshot>, Error> {
        consume_budget().await;
        let view = self.controller.sources.view();
        if let Selection::RelatedBy(name) = selection {
            let route = route_named(&view.routes, name)?;
            self.options.kind = Some(route.scope.kind.clone());
            self.route = Some(route.clone());
        }
        let kind = &self.options.kind()?;
        let mut objects = match selection {
            Selection::All => {
                self.find_all(kind, self.options.namespace(kind), Query::All)
                    .await
            }
            Selection::Owned => {
                let query = Query::Index(BY_OWNER.clone(), self.primary()?.uid().into());
                self.find_all(kind, self.namespace_of_owned(kind)?, query)
                    .await
            }
            Selection::Related => self.related(kind, &view.routes).await,
            Selection::RelatedBy(_) => {
                let route = self.route.as_ref();
                let link = route.map_or(&Link::Owner, |route| &route.link);
                self.linked(kind, link).await
            }
            Selection::Index { name, value } => {
                let query = index_query(&view.routes, kind, name, value)?;
                self.check_filters(kind, self.options.namespace(kind))?;
                self.find(self.options.namespace(kind), query).await
            }
        }?;
        // Only the newest state of an object may decide whether it has the labels.
        objects.retain(|object| self.options.labels.matches(object));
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
        if self.options.labels.selects_all() || self.options.from_server || self.options.cached_only
        {
            self.check_filters(kind, namespace)?;
            return self.find_in_every_slot(kind, namespace, query).await;
        }
        let watches = self.suitable_watches(kind, namespace)?;
        let plan = Plan::new(watches, namespace, &self.options.labels, &query);
        let mut objects = self.read(plan.cached, kind, namespace, &query).await?;
        for namespace in plan.uncached {
            let listed = self.ask_server(kind, namespace.as_deref(), query.clone());
            objects.extend(Box::pin(listed).await?);
        }
        Ok(newest(objects))
    }

    /// Finds what [`find`](Self::find) would if the replicas did not divide the caches among them.
    async fn find_in_every_slot(
        &self,
        kind: &Kind,
        namespace: Option<&str>,
        query: Query,
    ) -> Result<Vec<Snapshot>, Error> {
        if self.options.from_server || self.options.cached_only {
            return self.find(namespace, query).await;
        }
        let mut whole = self.suitable_watches(kind, namespace)?;
        let divided: Vec<Watch> = whole
            .extract_if(.., |watch| is_divided_for(watch, &query))
            .collect();
        let mut cached = whole.clone();
        let mut objects = Vec::new();
        for watch in divided {
            if whole.iter().any(|other| subsumes(other, &watch)) || watch.status().absent {
                // This watch may be the one that has triggered the reconcile, and be ahead.
                cached.push(watch);
            } else {
                objects.extend(Box::pin(self.list_scope_of(&watch, namespace, &query)).await?);
                whole.push(watch);
            }
        }
        objects.extend(self.read(cached, kind, namespace, &query).await?);
        Ok(newest(objects))
    }

    /// Lists from the API server what `watch` would answer to `query` if it had every slot.
    async fn list_scope_of(
        &self,
        watch: &Watch,
        namespace: Option<&str>,
        query: &Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let scope = watch.scope();
        report_divided_list(self.controller, &scope.kind);
        let namespace = namespace.or(scope.namespace.as_deref());
        let listed = self
            .ask_server_with(scope.labels.clone(), &scope.kind, namespace, query.clone())
            .await?;
        let selected = listed
            .into_iter()
            .filter(|object| scope.fields.matches(object));
        if scope.bodies_on_demand {
            return Ok(selected.collect());
        }
        Ok(selected.map(|object| scope.reduce(object)).collect())
    }

    /// Reports a list of `kind` in `namespace` that a filter makes incomplete without the caller's
    /// knowledge. A list of related objects needs no such check, because the sources define it.
    fn check_filters(&self, kind: &Kind, namespace: Option<&str>) -> Result<(), Error> {
        if self.options.from_server || self.options.cached_only {
            return Ok(());
        }
        let reported =
            report_implicit_filter(self.controller, &self.suitable_watches(kind, namespace)?);
        // Only a mistake in its own reconciles stops a strict controller.
        match self.cx {
            Some(_) => reported.map_err(|error| self.controller.refuse(error)),
            None => reported,
        }
    }

    /// Returns the namespace in which to look for the objects of `kind` that the primary owns. A
    /// namespaced primary can own only objects in its own namespace.
    fn namespace_of_owned(&self, kind: &Kind) -> Result<Option<&str>, Error> {
        if !kind.is_namespaced() {
            return Ok(None);
        }
        let of_primary = self.primary()?.key().namespace();
        Ok(self.options.namespace(kind).or(of_primary))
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
        let primary = self.primary()?;
        match link {
            Link::Owner => {
                let namespace = self.namespace_of_owned(kind)?;
                let query = Query::Index(BY_OWNER.clone(), primary.uid().into());
                self.find_in_every_slot(kind, namespace, query).await
            }
            Link::Mapped(_, Some(index)) => {
                let query = Query::Index(index.clone(), primary.key().to_smolstr());
                self.find(self.options.namespace(kind), query).await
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
        let kind = &self.options.kind()?;
        if self.options.from_server {
            return Box::pin(self.ask_server(kind, namespace, query)).await;
        }
        let watches = self.suitable_watches(kind, namespace)?;
        self.read(watches, kind, namespace, &query).await
    }

    /// Sends `query` through the read service to each of `watches`.
    fn read<'b>(
        &'b self,
        watches: Vec<Watch>,
        kind: &'b Kind,
        namespace: Option<&'b str>,
        query: &'b Query,
    ) -> impl Future<Output = Result<Vec<Snapshot>, Error>> + 'b {
        let demand = (!self.options.metadata_only).then(|| Demand {
            pass: self.cx.map(|cx| &*cx.pass),
            labels: &self.options.labels,
        });
        read_caches(self.service, watches, kind, namespace, query, demand)
    }

    /// Returns the watches that should answer a read of `kind` in `namespace`, or in every
    /// namespace if that is `None`. Fails if the controller has no watch that could answer.
    fn suitable_watches(&self, kind: &Kind, namespace: Option<&str>) -> Result<Vec<Watch>, Error> {
        let view = self.controller.sources.view();
        let mut watches = view.covering(kind, namespace);
        match &self.route {
            Some(route) => watches.retain(|watch| route.uses(watch)),
            None if self.options.metadata_only => {}
            None => watches.retain(|watch| watch.scope().offers_bodies()),
        }
        if watches.is_empty() {
            // A controller whose set of namespaces is empty for now has no object of the kind.
            let would_watch = |route: &Arc<Route>| {
                route.scope.kind == *kind
                    && (self.options.metadata_only || route.scope.offers_bodies())
            };
            if self.cx.is_none() && namespace.is_none() && view.routes.iter().any(would_watch) {
                return Ok(watches);
            }
            return Err(not_watched(kind, namespace));
        }
        // One namespace that cannot be listed, for example because it is forbidden, must not fail a
        // read across all of the controller's namespaces. If the caller or the source has named the
        // namespaces to read, then each of them is needed, and the read does fail. So does a read
        // from outside a reconcile, whose caller may decide something by an object's absence.
        let source_names_namespaces = self
            .route
            .as_ref()
            .is_some_and(|route| route.namespaces.is_some());
        let may_leave_out = self.cx.is_some() || self.options.cached_only;
        if namespace.is_none() && !source_names_namespaces && may_leave_out {
            for left_out in watches.extract_if(.., |watch| is_unlistable_namespace(watch)) {
                if !self.options.cached_only {
                    report_unlistable(self.controller, kind, &left_out);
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
    value: &str,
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
pub(super) fn newest(mut objects: Vec<Snapshot>) -> Vec<Snapshot> {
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
