use std::{marker::PhantomData, sync::Arc};

use futures::{FutureExt, future::BoxFuture};

use super::{Query, Read};
use crate::{AnyObject, Context, Error, ErrorKind, Kind, Snapshot, Watch, watch::BY_OWNER};

impl Context {
    /// Reads one object from the cache, by default in the primary's namespace. Await it, after any options.
    ///
    /// An object that does not decode is an error, never `None`.
    pub fn get<K: AnyObject>(&self, name: impl Into<String>) -> GetCall<K> {
        GetCall { common: Common::new::<K>(self), name: name.into(), object: PhantomData }
    }

    /// Reads the cached objects of a kind, in order of key. Await it, after any options.
    ///
    /// An object that does not decode is named in the log and left out.
    pub fn list<K: AnyObject>(&self) -> ListCall<K> {
        ListCall { common: Common::new::<K>(self), selection: Selection::All, object: PhantomData }
    }

    /// Asks each of `watches` through the read service, and keeps the newest state of each object.
    pub(crate) async fn read_through(
        &self,
        watches: impl IntoIterator<Item = Option<Watch>>,
        kind: &Kind,
        namespace: Option<&str>,
        query: &Query,
    ) -> Result<Vec<Snapshot>, Error> {
        let mut objects = Vec::new();
        for watch in watches {
            let read = Read { kind: kind.clone(), namespace: namespace.map(Into::into), query: query.clone(), watch };
            let found = self.reader.send(read).await.map_err(|error| Error::unbox(error, format!("read {kind}")))?;
            objects.extend(found.objects);
        }
        objects.sort_by(|a, b| a.key().cmp(b.key()));
        objects.dedup_by(|next, kept| {
            if next.key() == kept.key() && next.version() > kept.version() {
                *kept = next.clone();
            }
            next.key() == kept.key()
        });
        Ok(objects)
    }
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
    from_server: bool,
}

#[derive(Debug)]
enum Selection {
    All,
    Owned,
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

        /// Asks the server and not the cache. The kind need not be watched.
        pub fn from_server(mut self) -> Self {
            self.common.from_server = true;
            self
        }
    };
}

impl<K: AnyObject> GetCall<K> {
    common_options!();

    /// Reads without decoding.
    pub async fn snapshot(self) -> Result<Option<Snapshot>, Error> {
        let Self { common, name, .. } = self;
        let namespace = common.cx.namespace_for(common.kind()?, common.namespace.as_deref())?;
        Ok(common.find(namespace, Query::Name(name)).await?.pop())
    }
}

impl<K: AnyObject> ListCall<K> {
    common_options!();

    /// Only the objects with an owner reference to the primary's uid.
    ///
    /// Here one that does not decode is an error: leaving it out would pass for its deletion.
    pub fn owned(self) -> Self {
        Self { selection: Selection::Owned, ..self }
    }

    /// Only the objects that the index called `name` files under `value`.
    pub fn index(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { selection: Selection::Index { name: name.into(), value: value.into() }, ..self }
    }

    /// Reads without decoding.
    pub async fn snapshots(self) -> Result<Vec<Snapshot>, Error> {
        let Self { common, selection, .. } = self;
        let (cx, kind, mut namespace) = (&common.cx, common.kind()?, common.namespace.as_deref());
        let query = match selection {
            Selection::All => Query::All,
            Selection::Owned => {
                namespace = namespace.or(cx.primary().key().namespace());
                Query::Index(BY_OWNER.clone(), cx.primary().uid().unwrap_or_default().into())
            }
            Selection::Index { name, value } => {
                let index = cx.pass.controller.sources.index(kind, &name).ok_or_else(|| {
                    Error::cannot(ErrorKind::Usage, "list", kind, format!("it has no index called {name:?}"))
                        .remedy("add one with `Controller::index` or `Source::index`")
                })?;
                Query::Index(index, value)
            }
        };
        common.find(namespace.filter(|_| kind.is_namespaced()), query).await
    }
}

impl Common {
    fn new<K: AnyObject>(cx: &Context) -> Self {
        Self { cx: cx.clone(), kind: Kind::if_typed::<K>(), namespace: None, from_server: false }
    }

    fn kind(&self) -> Result<&Kind, Error> {
        self.kind.as_ref().ok_or_else(|| {
            Error::cannot(ErrorKind::Usage, "read", "an untyped object", "its kind is not known")
                .remedy("add `.of_kind(..)`")
        })
    }

    async fn find(&self, namespace: Option<&str>, query: Query) -> Result<Vec<Snapshot>, Error> {
        let kind = self.kind()?;
        let watches: Vec<_> = if self.from_server {
            vec![None]
        } else {
            self.cx.watches(kind, namespace).into_iter().map(Some).collect()
        };
        if watches.is_empty() {
            let place = namespace.map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
            return Err(Error::cannot(ErrorKind::Usage, "read", kind, format!("no watch covers it{place}"))
                .remedy("watch it with `Controller::owns` or `watches`, or add `.from_server()`"));
        }
        self.cx.read_through(watches, kind, namespace, &query).await
    }
}

impl<K: AnyObject> IntoFuture for GetCall<K> {
    type Output = Result<Option<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move { self.snapshot().await?.as_ref().map(Snapshot::decode).transpose() }.boxed()
    }
}

impl<K: AnyObject> IntoFuture for ListCall<K> {
    type Output = Result<Vec<Arc<K>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let all_or_nothing = matches!(self.selection, Selection::Owned);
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
