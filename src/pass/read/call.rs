use std::{marker::PhantomData, sync::Arc};

use futures::{FutureExt, future::BoxFuture};

use smol_str::ToSmolStr;

use crate::cache::Query;
use crate::{
    cache::{BY_OWNER, Watch},
    error::{Error, ErrorKind},
    object::{AnyObject, Cluster, Kind, Snapshot},
    pass::Context,
    source::{Link, Route},
};

/// Sorts by key, and keeps of each object its newest state, whole if any watch has it so.
pub(crate) fn newest(mut objects: Vec<Snapshot>) -> Vec<Snapshot> {
    objects.sort_by(|a, b| a.key().cmp(b.key()));
    objects.dedup_by(|next, kept| {
        let is_same = next.key() == kept.key();
        if is_same
            && (next.version() > kept.version()
                || next.version() == kept.version() && next.is_whole())
        {
            *kept = next.clone();
        }
        is_same
    });
    objects
}

/// A read of one object, from [`Context::get`].
#[derive(Debug)]
#[must_use = "a read does nothing until it is awaited"]
pub struct GetCall<K> {
    common: Common,
    name: String,
    object: PhantomData<fn() -> K>,
}

/// A read of many objects, from [`Context::list`].
#[derive(Debug)]
#[must_use = "a read does nothing until it is awaited"]
pub struct ListCall<K> {
    common: Common,
    selection: Selection,
    object: PhantomData<fn() -> K>,
}

#[derive(Debug)]
struct Common {
    cx: Context,
    kind: Option<Kind>,
    namespace: Option<String>,
    cluster: Option<Cluster>,
    from_server: bool,
    metadata_only: bool,
    /// The one source whose watches are to answer.
    route: Option<Arc<Route>>,
}

#[derive(Debug)]
enum Selection {
    All,
    Owned,
    Related,
    RelatedBy(String),
    Index { name: String, value: String },
}

macro_rules! common_options {
    () => {
        /// Looks in this namespace.
        pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
            self.common.namespace = Some(namespace.into());
            self
        }

        /// Says which kind a `DynamicObject` is to be.
        pub fn of_kind(mut self, kind: &Kind) -> Self {
            self.common.kind = Some(kind.clone());
            self
        }

        /// Looks in another cluster.
        pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
            self.common.cluster = Some(cluster.clone());
            self
        }

        /// Asks the server and not the cache. The kind need not be watched.
        pub fn from_server(mut self) -> Self {
            self.common.from_server = true;
            self
        }
    };
}

impl<K: AnyObject> GetCall<K> {
    pub(crate) fn new(cx: &Context, name: String) -> Self {
        Self {
            common: Common::new::<K>(cx),
            name,
            object: PhantomData,
        }
    }

    common_options!();

    /// Reads without decoding.
    pub async fn snapshot(self) -> Result<Option<Snapshot>, Error> {
        let Self { common, name, .. } = self;
        let namespace = common
            .cx
            .namespace_for(&common.kind()?, common.namespace.as_deref())?;
        Ok(common
            .find(namespace, Query::Name(name.into()))
            .await?
            .pop())
    }
}

impl<K: AnyObject> ListCall<K> {
    pub(crate) fn new(cx: &Context) -> Self {
        Self {
            common: Common::new::<K>(cx),
            selection: Selection::All,
            object: PhantomData,
        }
    }

    common_options!();

    /// Only the objects with an owner reference to the primary's uid.
    ///
    /// Here one that does not decode is an error: leaving it out would pass for its deletion.
    pub fn owned(self) -> Self {
        Self {
            selection: Selection::Owned,
            ..self
        }
    }

    /// Only the objects that a source links to the primary: by owner, by mapping, or because the primary refers to
    /// them. One that does not decode is an error.
    pub fn related(self) -> Self {
        Self {
            selection: Selection::Related,
            ..self
        }
    }

    /// As [`related`](Self::related), through the one source that a layer or a pass has added as `name`.
    pub fn related_by(self, name: impl Into<String>) -> Self {
        Self {
            selection: Selection::RelatedBy(name.into()),
            ..self
        }
    }

    /// Only the objects that the index called `name` files under `value`.
    pub fn index(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            selection: Selection::Index {
                name: name.into(),
                value: value.into(),
            },
            ..self
        }
    }

    /// Reads without decoding.
    pub async fn snapshots(self) -> Result<Vec<Snapshot>, Error> {
        let Self {
            mut common,
            selection,
            ..
        } = self;
        let view = common.cx.pass.controller.sources.view();
        if let Selection::RelatedBy(name) = &selection {
            let route = view
                .routes
                .iter()
                .find(|route| route.name.as_ref() == Some(name))
                .ok_or_else(|| {
                    Error::cannot(
                        ErrorKind::Usage,
                        "read from",
                        format!("source {name:?}"),
                        "none has that name",
                    )
                    .remedy("add it with `Declaration::watches` or `Context::add_source`")
                })?;
            (common.kind, common.route) = (Some(route.scope.kind.clone()), Some(route.clone()));
        }
        let kind = &common.kind()?;
        let mut routes = view.routes.iter().filter(|route| route.scope.kind == *kind);
        match selection {
            Selection::All => common.find(common.namespace(kind), Query::All).await,
            Selection::Owned => common.linked(kind, &Link::Owner).await,
            Selection::Index { name, value } => {
                let index =
                    routes.find_map(|route| route.indexes.iter().find(|(other, _)| *other == name));
                let (_, index) = index.ok_or_else(|| {
                    Error::cannot(
                        ErrorKind::Usage,
                        "list",
                        kind,
                        format!("it has no index called {name:?}"),
                    )
                    .remedy("add one with `Source::index`")
                })?;
                common
                    .find(
                        common.namespace(kind),
                        Query::Index(index.clone(), value.into()),
                    )
                    .await
            }
            Selection::Related if routes.clone().next().is_some() => {
                let mut objects = Vec::new();
                for route in routes {
                    objects.extend(common.linked(kind, &route.link).await?);
                }
                Ok(newest(objects))
            }
            Selection::Related | Selection::RelatedBy(_) => {
                common
                    .linked(
                        kind,
                        common
                            .route
                            .as_ref()
                            .map_or(&Link::Owner, |route| &route.link),
                    )
                    .await
            }
        }
    }
}

impl Common {
    fn new<K: AnyObject>(cx: &Context) -> Self {
        let (kind, metadata_only) = (Kind::if_typed::<K>(), K::metadata_api());
        Self {
            cx: cx.clone(),
            kind,
            cluster: None,
            namespace: None,
            from_server: false,
            metadata_only,
            route: None,
        }
    }

    fn kind(&self) -> Result<Kind, Error> {
        let kind = self.kind.clone().ok_or_else(|| {
            Error::cannot(
                ErrorKind::Usage,
                "read",
                "an untyped object",
                "its kind is not known",
            )
            .remedy("add `.of_kind(..)`")
        })?;
        Ok(self.cluster.iter().fold(kind, Kind::in_cluster))
    }

    fn namespace(&self, kind: &Kind) -> Option<&str> {
        self.namespace.as_deref().filter(|_| kind.is_namespaced())
    }

    /// The objects that `link` ties to the primary.
    async fn linked(&self, kind: &Kind, link: &Link) -> Result<Vec<Snapshot>, Error> {
        let (primary, namespace) = (&self.cx.latest, self.namespace(kind));
        match link {
            Link::Owner => {
                let namespace = namespace
                    .or(primary.key().namespace())
                    .filter(|_| kind.is_namespaced());
                self.find(
                    namespace,
                    Query::Index(BY_OWNER.clone(), primary.uid().into()),
                )
                .await
            }
            Link::Mapped(_, Some(index)) => {
                self.find(
                    namespace,
                    Query::Index(index.clone(), primary.key().to_smolstr()),
                )
                .await
            }
            Link::Referred(names, _) => {
                let mut objects = Vec::new();
                for key in names(primary) {
                    objects.extend(
                        self.find(key.namespace(), Query::Name(key.name().into()))
                            .await?,
                    );
                }
                Ok(newest(objects))
            }
            _ => Ok(Vec::new()),
        }
    }

    async fn find(&self, namespace: Option<&str>, query: Query) -> Result<Vec<Snapshot>, Error> {
        let kind = &self.kind()?;
        if self.from_server {
            return self.cx.read_through([None], kind, namespace, &query).await;
        }
        let mut watches = self.cx.watches(kind, namespace);
        watches.retain(|watch| match &self.route {
            Some(route) => route.uses(watch),
            None => self.metadata_only || !watch.scope().metadata_only,
        });
        if watches.is_empty() {
            let place = namespace
                .map(|namespace| format!(" in namespace {namespace}"))
                .unwrap_or_default();
            return Err(Error::cannot(
                ErrorKind::Usage,
                "read",
                kind,
                format!("no watch holds it whole{place}"),
            )
            .remedy("watch it with `Controller::owns` or `watches`, or add `.from_server()`"));
        }
        // A namespace that has never been listed, and cannot be, must not hold up a read of all the others.
        let is_barred = |watch: &Watch| {
            watch.scope().namespace.is_some()
                && !watch.status().synced
                && watch.status().failure.is_some()
        };
        let are_named = self
            .route
            .as_ref()
            .is_some_and(|route| route.namespaces.is_some());
        watches.retain(|watch| namespace.is_some() || are_named || !is_barred(watch));
        self.cx
            .read_through(
                watches.into_iter().map(Some).collect::<Vec<_>>(),
                kind,
                namespace,
                &query,
            )
            .await
    }
}

impl<K: AnyObject> IntoFuture for GetCall<K> {
    type Output = Result<Option<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            self.snapshot()
                .await?
                .as_ref()
                .map(Snapshot::decode)
                .transpose()
        }
        .boxed()
    }
}

impl<K: AnyObject> IntoFuture for ListCall<K> {
    type Output = Result<Vec<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let all_or_nothing = matches!(
                self.selection,
                Selection::Owned | Selection::Related | Selection::RelatedBy(_)
            );
            let mut objects = Vec::new();
            for snapshot in self.snapshots().await? {
                match snapshot.decode() {
                    Ok(object) => objects.push(object),
                    Err(error) if all_or_nothing => return Err(error),
                    Err(error) => tracing::warn!(%error, "left out of a list"),
                }
            }
            Ok(objects)
        }
        .boxed()
    }
}
