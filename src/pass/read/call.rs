//! The builders that `get` and `list` return, on a `Context` and on a `CacheReader`.

use std::{marker::PhantomData, sync::Arc};

use futures::{FutureExt, future::BoxFuture};

use super::{
    CacheReader,
    lookup::Lookup,
    options::{Options, Selection},
};
use crate::{
    error::Error,
    object::{AnyObject, Cluster, Kind, LabelSelector, Snapshot},
    pass::Context,
};

/// Who is reading.
#[derive(Debug)]
pub(in crate::pass) enum Origin {
    Pass(Context),
    Outside(CacheReader),
}

/// A read of one object, from [`Context::get`] or [`CacheReader::get`]. Set any options, and then
/// await it.
///
/// It resolves to `None` if the object does not exist. [`Context::get`] lists the errors.
#[derive(Debug)]
#[must_use = "a read does nothing until it is awaited"]
pub struct GetCall<K> {
    origin: Origin,
    options: Options,
    name: String,
    object: PhantomData<fn() -> K>,
}

/// A read of many objects, from [`Context::list`] or [`CacheReader::list`]. Set any options, and
/// then await it.
///
/// It resolves to the objects, sorted by namespace and name. [`Context::list`] lists the errors.
///
/// Each of [`owned`](Self::owned), [`related`](Self::related), [`related_by`](Self::related_by) and
/// [`index`](Self::index) replaces any of the four that was called earlier.
#[derive(Debug)]
#[must_use = "a read does nothing until it is awaited"]
pub struct ListCall<K> {
    origin: Origin,
    options: Options,
    selection: Selection,
    /// The error of the first selector that could not be parsed.
    malformed: Option<Error>,
    object: PhantomData<fn() -> K>,
}

/// Defines the builder methods that `GetCall` and `ListCall` both have.
macro_rules! common_options {
    () => {
        /// Reads from this namespace. This has no effect on a cluster-scoped kind.
        pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
            self.options.namespace = Some(namespace.into());
            self
        }

        /// Sets the kind to read. A read of `DynamicObject`s needs this, because that type does not
        /// imply a kind.
        pub fn of_kind(mut self, kind: &Kind) -> Self {
            self.options.kind = Some(kind.clone());
            self
        }

        /// Reads from another cluster than the controller's.
        pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
            self.options.cluster = Some(cluster.clone());
            self
        }

        /// Reads from the API server instead of the cache. The kind does not have to be watched.
        #[doc(alias = "live", alias = "uncached")]
        pub fn from_server(mut self) -> Self {
            self.options.from_server = true;
            self
        }

        /// Says that the cached objects are the ones that are wanted, even if a selector keeps
        /// others out of the cache.
        ///
        /// A get then returns `None` for an object that is not cached, without asking the API
        /// server, and a list does not warn that it may be incomplete. This has no effect together
        /// with [`from_server`](Self::from_server).
        pub fn cached_only(mut self) -> Self {
            self.options.cached_only = true;
            self
        }
    };
}

impl<K: AnyObject> GetCall<K> {
    pub(in crate::pass) fn new(origin: Origin, name: String) -> Self {
        Self {
            origin,
            options: Options::new::<K>(),
            name,
            object: PhantomData,
        }
    }

    common_options!();

    /// Makes the read, and returns the object without decoding it as a `K`.
    ///
    /// # Errors
    ///
    /// Fails in the cases that [`Context::get`] lists, except that it never fails with
    /// [`ErrorKind::Decode`](crate::ErrorKind::Decode).
    pub async fn snapshot(self) -> Result<Option<Snapshot>, Error> {
        let name = &self.name;
        match &self.origin {
            Origin::Pass(cx) => Lookup::in_pass(cx, self.options).get(name).await,
            Origin::Outside(reader) => {
                let options = &self.options;
                let get =
                    |run| async move { Lookup::outside(&run, options.clone()).get(name).await };
                // Boxing this keeps the future of a reconcile's read small.
                Box::pin(reader.read(get)).await
            }
        }
    }
}

impl<K: AnyObject> ListCall<K> {
    pub(in crate::pass) fn new(origin: Origin) -> Self {
        Self {
            origin,
            options: Options::new::<K>(),
            selection: Selection::All,
            malformed: None,
            object: PhantomData,
        }
    }

    common_options!();

    /// Lists only the objects that match a [`LabelSelector`], such as `app=db,tier in (a,b)`.
    ///
    /// If this is called more than once, an object must match every selector. A malformed selector
    /// fails the read with [`ErrorKind::Config`](crate::ErrorKind::Config).
    ///
    /// The kind must be watched. The cache answers if it is sure to hold every match, which it is
    /// if this selector is at least as narrow as that of a source with no field selector, shard or
    /// transform. Otherwise the selector is sent to the API server, unless you add
    /// [`cached_only`](Self::cached_only). A change to an object that is not cached triggers no
    /// reconcile.
    ///
    /// Together with [`related`](Self::related), [`related_by`](Self::related_by) or
    /// [`index`](Self::index), the selector only narrows what those find in the cache.
    ///
    /// ```
    /// # use lapstrake::{k8s_openapi::api::core::v1::Pod, prelude::*};
    /// # async fn example(cx: Context) -> Result<()> {
    /// let pods = cx.list::<Pod>().in_namespace("shop");
    /// let replicas = pods.labels("app=db,role!=leader").await?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "labelSelector")]
    pub fn labels(mut self, selector: &str) -> Self {
        match selector.parse::<LabelSelector>() {
            Ok(labels) => self.options.labels = labels.and(&self.options.labels),
            Err(error) => self.malformed = self.malformed.or(Some(error)),
        }
        self
    }

    /// Lists only the objects that have an owner reference to the primary's uid.
    ///
    /// If one of those objects cannot be decoded, the read fails. Leaving the object out would make
    /// it look deleted.
    pub fn owned(self) -> Self {
        Self {
            selection: Selection::Owned,
            ..self
        }
    }

    /// Lists only the objects that a source relates to the primary: through an owner reference,
    /// through the source's mapping, or because the primary refers to them.
    ///
    /// If one of those objects cannot be decoded, the read fails.
    pub fn related(self) -> Self {
        Self {
            selection: Selection::Related,
            ..self
        }
    }

    /// Lists only the objects that the source called `name` relates to the primary.
    ///
    /// A source gets its name from [`Declaration::watches`](crate::Declaration::watches) or
    /// [`Context::add_source`]. If one of the objects cannot be decoded, the read fails.
    pub fn related_by(self, name: impl Into<String>) -> Self {
        Self {
            selection: Selection::RelatedBy(name.into()),
            ..self
        }
    }

    /// Lists only the objects that the index called `name` has under `value`.
    ///
    /// Define the index with [`Source::index`](crate::Source::index).
    pub fn index(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            selection: Selection::Index {
                name: name.into(),
                value: value.into(),
            },
            ..self
        }
    }

    /// Makes the read, and returns the objects without decoding them as `K`s.
    ///
    /// # Errors
    ///
    /// Fails in the cases that [`Context::list`] lists, except that it never fails with
    /// [`ErrorKind::Decode`](crate::ErrorKind::Decode).
    pub async fn snapshots(self) -> Result<Vec<Snapshot>, Error> {
        if let Some(error) = self.malformed {
            return Err(error);
        }
        let selection = &self.selection;
        match &self.origin {
            Origin::Pass(cx) => Lookup::in_pass(cx, self.options).list(selection).await,
            Origin::Outside(reader) => {
                let options = &self.options;
                let list = |run| async move {
                    Lookup::outside(&run, options.clone()).list(selection).await
                };
                // Boxing this keeps the future of a reconcile's read small.
                Box::pin(reader.read(list)).await
            }
        }
    }
}

impl<K: AnyObject> IntoFuture for GetCall<K> {
    type Output = Result<Option<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let snapshot = self.snapshot().await?;
            snapshot.as_ref().map(Snapshot::decode).transpose()
        }
        .boxed()
    }
}

impl<K: AnyObject> IntoFuture for ListCall<K> {
    type Output = Result<Vec<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            // A list of the primary's own secondaries must be complete, because the caller would
            // take a missing object for a deleted one. In a wider list, one undecodable object must
            // not fail the reconcile of every primary.
            let must_be_complete = matches!(
                self.selection,
                Selection::Owned | Selection::Related | Selection::RelatedBy(_)
            );
            let mut objects = Vec::new();
            for snapshot in self.snapshots().await? {
                match snapshot.decode() {
                    Ok(object) => objects.push(object),
                    Err(error) if must_be_complete => return Err(error),
                    Err(error) => tracing::warn!(%error, "left out of a list"),
                }
            }
            Ok(objects)
        }
        .boxed()
    }
}
