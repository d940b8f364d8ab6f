//! The read service, and the calls on [`Context`](crate::Context) that use it.
//!
//! A [`GetCall`] or a [`ListCall`] becomes one [`Read`] for each watch that covers it, or a single
//! `Read` for the API server. A get that misses in filtered caches is followed by a `Read` for the
//! API server, and a list by label asks the API server about the namespaces in which no cache holds
//! all that it selects. A layer can intercept each `Read` with
//! [`Request::wrap_reads`](crate::Request::wrap_reads).

mod bodies;
mod by_label;
mod call;
mod coverage;
mod lookup;
mod options;
mod outside;

use smol_str::SmolStr;

use super::{ControllerState, Pass, Port};
use crate::{
    api::Call,
    cache::{Query, Scope, Watch},
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, LabelSelector, Snapshot, Version, escape},
};
pub use crate::{api::Discovery, cache::Answer};
pub(super) use bodies::Demand;
pub(crate) use bodies::keep_used_bodies;
pub(super) use call::Origin;
pub use call::{GetCall, ListCall};
use lookup::newest;
pub use outside::CacheReader;
pub(crate) use outside::{OpenToReaders, Readers};

/// The read service of a reconcile. It takes a [`Read`] and returns an [`Answer`].
pub type Reader = Port<Read, Answer>;

/// A request for objects of one kind, from the cache of one watch or from the API server.
#[derive(Clone, Debug)]
pub struct Read {
    pub(super) kind: Kind,
    /// This is `None` for a cluster-scoped kind, and for a list across all namespaces.
    pub(super) namespace: Option<SmolStr>,
    pub(super) query: Query,
    /// The watch whose cache is read, or `None` to read from the API server.
    pub(super) watch: Option<Watch>,
    /// The label selector for the API server. A read from a cache has none, because its answer is
    /// filtered only after it has been merged with the answers of the other caches.
    pub(super) labels: LabelSelector,
    /// Whether this is a read that goes to the API server only because the caches could not tell.
    pub(super) follows_miss: bool,
}

impl Read {
    /// Returns the kind of the objects that are being read.
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// Returns the watch whose cache is being read, or `None` if the read goes to the API server.
    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    /// Returns the namespace and name of the object if this read is a get, or `None` for a list.
    pub fn key(&self) -> Option<Key> {
        match &self.query {
            Query::Name(name) => Some(Key::new(self.namespace.as_deref(), name)),
            Query::All | Query::Index(..) => None,
        }
    }

    /// Returns `true` if `object` belongs in the answer to this read.
    ///
    /// The kind is not compared, so `object` must be of the [kind](Self::kind) that is being read.
    pub fn selects(&self, object: &Snapshot) -> bool {
        if let Some(namespace) = self.namespace.as_deref()
            && object.key().namespace() != Some(namespace)
        {
            return false;
        }
        if !self.labels.matches(object) {
            return false;
        }
        match &self.query {
            Query::Name(name) => object.key().name() == name,
            Query::All => true,
            Query::Index(index, value) => index.contains(object, value),
        }
    }
}

/// Sends `query` through `service` once for each of `watches`. Returns the newest state of each
/// object in the answers, sorted by key. With no `demand`, the metadata of each object is enough.
pub(super) async fn read_caches(
    service: &Reader,
    watches: impl IntoIterator<Item = Watch>,
    kind: &Kind,
    namespace: Option<&str>,
    query: &Query,
    demand: Option<Demand<'_>>,
) -> Result<Vec<Snapshot>, Error> {
    let mut objects = Vec::new();
    for watch in watches {
        let demand = demand.filter(|_| watch.scope().bodies_on_demand);
        let read = Read {
            kind: kind.clone(),
            namespace: namespace.map(Into::into),
            query: query.clone(),
            watch: Some(watch),
            labels: LabelSelector::default(),
            follows_miss: false,
        };
        let answer = match demand {
            // Boxing this keeps the future of an ordinary read small.
            Some(demand) => Box::pin(bodies::read_whole(service, read, demand)).await,
            None => service.send(read).await,
        };
        let answer = answer.map_err(|error| Error::unbox(error, format!("read {kind}")))?;
        // Most reads have a single answer, whose vector is reused to save an allocation.
        if objects.is_empty() {
            objects = answer.objects;
        } else {
            objects.extend(answer.objects);
        }
    }
    Ok(newest(objects))
}

/// Answers `read` from its watch's cache or from the API server. This is the innermost read
/// service, which the layers wrap. `pass` is `None` for a read from outside a reconcile.
pub(super) async fn perform(
    controller: &ControllerState,
    pass: Option<&Pass>,
    read: Read,
) -> Result<Answer, Error> {
    let Some(watch) = &read.watch else {
        // This future is large. Boxing it keeps the future of a cached read small.
        return Box::pin(ask_server(controller, pass, &read)).await;
    };
    watch.until_up_to_date().await?;
    Ok(watch.find(read.namespace.as_deref(), &read.query))
}

/// Answers `read` with a request to the API server.
///
/// The response can be ahead of the watches. If a relist then skips the events for an object in the
/// response, the primary is reconciled again.
async fn ask_server(
    controller: &ControllerState,
    pass: Option<&Pass>,
    read: &Read,
) -> Result<Answer, Error> {
    let namespace = read.namespace.as_deref();
    let cluster = &controller.cluster;
    let watches = controller.sources.view().covering(&read.kind, namespace);
    let wake_on_relist = pass.map(|pass| pass.wake_on_relist(watches.clone()));
    let answer = match read.key() {
        Some(key) => get_from_server(cluster, read, &key, &watches).await?,
        None => list_from_server(cluster, read).await?,
    };
    if let Some(wake_on_relist) = wake_on_relist {
        for object in &answer.objects {
            wake_on_relist(object);
        }
    }
    Ok(answer)
}

/// Gets the object at `key` from the API server. `watches` are the watches that cover the object.
async fn get_from_server(
    cluster: &Cluster,
    read: &Read,
    key: &Key,
    watches: &[Watch],
) -> Result<Answer, Error> {
    // This is collected before the request. An object that a watch first sees later may have been
    // created after the server answered, so a 404 would not show that it was deleted.
    let seen_before: Vec<(&Watch, Snapshot)> = watches
        .iter()
        .filter_map(|watch| Some((watch, watch.last_seen(key)?)))
        .collect();
    let found = match cluster.get(&read.kind, key).await {
        Err(error) if read.follows_miss && error.code() == Some(403) => {
            list_by_name(cluster, &read.kind, key, error).await?
        }
        // An optional kind may have been removed before its watch has noticed.
        Err(error) if read.follows_miss && error.kind() == ErrorKind::UnknownKind => None,
        result => result?,
    };
    if found.is_none() {
        // If a later relist shows the deleted object again, the watch will then know that etcd has
        // been restored.
        for (watch, object) in &seen_before {
            watch.await_deletion(object.target());
        }
    }
    Ok(Answer {
        objects: Vec::from_iter(found),
        position: Version::default(),
    })
}

/// Finds the object at `key` with a list, after a get was refused with `forbidden`. Hand-written
/// RBAC rules often let an operator list and watch a kind, but not get it.
async fn list_by_name(
    cluster: &Cluster,
    kind: &Kind,
    key: &Key,
    forbidden: Error,
) -> Result<Option<Snapshot>, Error> {
    let selector = format!("metadata.name={}", escape(key.name()));
    let call = || Call::collection("list", kind, key.namespace()).param("fieldSelector", &selector);
    let mut found = None;
    let is_paged = false;
    let keep = |object| found = Some(object);
    let listed = cluster.list(kind, call, is_paged, keep).await;
    match listed {
        Ok(_) => Ok(found),
        Err(error) if error.code() == Some(403) => Err(forbidden.remedy(
            "the cache holds only some objects of that kind, so it cannot tell whether this one \
             exists; add `.cached_only()` if the others do not matter",
        )),
        Err(error) => Err(error),
    }
}

/// Lists the objects in the namespace of `read` from the API server, and keeps those that `read`
/// selects. The server knows nothing of our indexes, so the selection is made here.
async fn list_from_server(cluster: &Cluster, read: &Read) -> Result<Answer, Error> {
    let scope = Scope {
        namespace: read.namespace.as_deref().map(Into::into),
        labels: read.labels.clone(),
        ..Scope::all(read.kind.clone())
    };
    let mut objects = Vec::new();
    let keep_selected = |object| {
        if read.selects(&object) {
            objects.push(object);
        }
    };
    let is_paged = true;
    let listed = cluster
        .list(&scope.kind, || scope.call("list"), is_paged, keep_selected)
        .await;
    let position = match listed {
        // An optional kind may be missing before its watch has noticed.
        Err(error) if read.follows_miss && error.kind() == ErrorKind::UnknownKind => {
            Version::default()
        }
        result => result?,
    };
    Ok(Answer { objects, position })
}
