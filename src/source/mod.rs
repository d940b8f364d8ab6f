//! Sources: what a controller watches or polls, and how a change there becomes a trigger.

mod feed;
mod filter;
mod namespaces;
mod notifier;
mod poller;
mod route;
mod set;
#[cfg(test)]
mod tests;
mod view;

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, LazyLock},
    time::Duration,
};

use kube::api::DynamicObject;

use crate::{
    cache::{Index, Recheck, Scope, guarded},
    error::{Error, ErrorKind},
    object::{AnyObject, Cluster, Key, Kind, LabelSelector, Object, Snapshot},
    util::Function,
};
pub use filter::Filter;
pub(crate) use namespaces::Choice;
pub use namespaces::Namespaces;
pub use notifier::Notifier;
pub use poller::Poller;
pub(crate) use poller::{Poll, PollState};
pub(crate) use route::{Link, Route};
use route::{Mapper, index_of, placed};
pub(crate) use set::{SourceHandle, Sources};

/// The label that names the field manager of an object's controller: see [`Source::managed`].
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// A kind to watch and cache. By default it is watched in the controller's namespaces, and a change to an object
/// triggers the primaries that own it.
///
/// ```
/// use lapstrake::{Filter, Source, k8s_openapi::api::core::v1::{Pod, Secret}, kube::core::PartialObjectMeta};
///
/// let pods = Source::<Pod>::new().labels("app=web").by_label("example.com/site").filter(Filter::generation());
/// let only_metadata = Source::<PartialObjectMeta<Secret>>::new();
/// ```
///
/// A mapping is applied to an object's old state and its new one, so a primary hears when a secondary moves away.
#[must_use = "a source does nothing until a controller watches it"]
pub struct Source<K> {
    pub(crate) route: Route,
    object: PhantomData<fn(&K)>,
}

impl<K: Object> Source<K> {
    /// All objects of kind `K`. With kube's `PartialObjectMeta<K>`, only their metadata is fetched and cached.
    pub fn new() -> Self {
        Self::of(Kind::of::<K>())
    }
}

impl Source<DynamicObject> {
    /// The same for a kind that has no Rust type.
    pub fn untyped(kind: Kind) -> Self {
        Self::of(kind)
    }
}

impl<K: AnyObject> Source<K> {
    fn of(kind: Kind) -> Self {
        let scope = Scope {
            metadata_only: K::metadata_api(),
            ..Scope::all(kind)
        };
        Self {
            route: Route::new(scope, Link::Owner),
            object: PhantomData,
        }
    }

    /// The kind that it watches.
    pub fn kind(&self) -> &Kind {
        &self.route.scope.kind
    }

    /// The same source without its Rust type, so that a layer can keep sources of several kinds together.
    pub fn into_untyped(self) -> Source<DynamicObject> {
        Source {
            route: self.route,
            object: PhantomData,
        }
    }

    /// Watches only the objects whose [`MANAGED_BY`] label is the controller's field manager.
    pub fn managed(mut self) -> Self {
        self.route.managed = true;
        self
    }

    /// Watches only the objects that a [`LabelSelector`] selects. The cache knows nothing of the rest.
    pub fn labels(self, selector: &str) -> Self {
        self.parsed(selector.parse(), |scope, labels: LabelSelector| {
            scope.labels = labels.and(&scope.labels)
        })
    }

    /// Watches only the objects that a field selector, such as `type=kubernetes.io/tls`, selects.
    ///
    /// A source has one field selector. This call replaces the selector of an earlier `fields` or
    /// [`one`](Self::one), and [`Controller::build`](crate::Controller::build) warns if a term is
    /// lost. To require several terms, separate them with commas in one selector.
    pub fn fields(mut self, selector: &str) -> Self {
        let remedy = "put all the terms in one selector, with commas between";
        self.route.set_fields(selector, "Source::fields", remedy);
        self
    }

    fn parsed<T>(mut self, setting: Result<T, Error>, set: impl FnOnce(&mut Scope, T)) -> Self {
        match setting {
            Ok(setting) => set(&mut self.route.scope, setting),
            Err(error) => _ = self.route.fault.get_or_insert(error.to_string()),
        }
        self
    }

    /// Watches these namespaces, whatever the controller's are.
    pub fn in_namespaces(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.route.namespaces = Some(names.into_iter().map(|name| Some(name.into())).collect());
        self
    }

    /// Watches every namespace, whatever the controller's are.
    pub fn in_all_namespaces(mut self) -> Self {
        self.route.namespaces = Some(vec![None]);
        self
    }

    /// Watches in another cluster. Owner references do not reach that far, so give it another mapping.
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        self.route.scope.kind = self.route.scope.kind.in_cluster(cluster);
        self
    }

    /// Lets the kind be missing. Its cache is then empty, and every primary gets a pass when it comes or goes.
    ///
    /// The server's discovery is asked, which takes no rights: every 15 s for 10 minutes, and then every minute.
    pub fn optional(mut self) -> Self {
        static STANDARD: LazyLock<Arc<Recheck>> = LazyLock::new(|| {
            Arc::new(|missing| Duration::from_secs(if missing.as_secs() < 600 { 15 } else { 60 }))
        });
        self.route
            .scope
            .recheck
            .get_or_insert_with(|| Function(STANDARD.clone()));
        self
    }

    /// As [`optional`](Self::optional), where `schedule` is given how long the kind has been missing, and says how
    /// long to wait before asking again.
    pub fn recheck(
        mut self,
        schedule: impl Fn(Duration) -> Duration + Send + Sync + 'static,
    ) -> Self {
        self.route.scope.recheck = Some(Function(Arc::new(schedule)));
        self
    }

    /// Lets only the changes that pass `filter` trigger.
    ///
    /// A source has one filter. A second call replaces the first filter, and
    /// [`Controller::build`](crate::Controller::build) warns about that. To use several filters,
    /// combine them with [`Filter::and`] or [`Filter::or`].
    pub fn filter(mut self, filter: Filter<K>) -> Self {
        self.route.set_filter(filter.passes);
        self
    }

    /// Trims each object before it is cached, to save memory. It cannot change what identifies the object.
    ///
    /// A trimmed object proves nothing about the stored one, so writes to such a kind are never skipped, and a
    /// patch reads the object first. The same goes for a watch of metadata alone.
    pub fn transform(mut self, transform: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        let trim = move |whole: &Snapshot| {
            let trimmed = guarded(whole, "transform", || {
                let mut object: K = whole.decode()?;
                let before = object.meta().clone();
                transform(&mut object);
                let meta = object.meta_mut();
                (meta.name, meta.namespace, meta.uid) = (before.name, before.namespace, before.uid);
                (meta.resource_version, meta.deletion_timestamp) =
                    (before.resource_version, before.deletion_timestamp);
                meta.finalizers = before.finalizers;
                serde_json::to_string(&object).map_err(|error| {
                    Error::cannot(ErrorKind::Usage, "encode", whole.target(), error)
                })
            });
            whole.reduced(trimmed)
        };
        self.route.scope.transform = Some(Function(Arc::new(trim)));
        self
    }

    /// Files each object under the values that `values` gives, for [`ListCall::index`](crate::read::ListCall::index).
    pub fn index<I>(
        mut self,
        name: impl Into<String>,
        values: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        let index = Index::of(move |object| each(object, "index", &values));
        self.route.indexes.push((name.into(), index));
        self
    }

    /// Triggers the primaries that `primaries` names. A bare name is looked for in the object's namespace.
    pub fn map<I: IntoIterator<Item: Into<Key>>>(
        self,
        primaries: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self {
        self.mapped(mapper(primaries))
    }

    /// Triggers the primary that the annotation `key` names, as `name` or `namespace/name`.
    pub fn by_annotation(self, key: impl Into<String>) -> Self {
        let (key, parse) = (key.into(), |text: &String| {
            match text.trim().split_once('/') {
                Some((namespace, name)) => Key::new(Some(namespace), name),
                None => text.trim().into(),
            }
        });
        self.mapped(Arc::new(move |object| {
            object
                .annotations()
                .get(&key)
                .map(parse)
                .into_iter()
                .collect()
        }))
    }

    /// Triggers the primary that the label `key` names, in the object's namespace.
    pub fn by_label(self, key: impl Into<String>) -> Self {
        let key = key.into();
        self.mapped(Arc::new(move |object| {
            object
                .labels()
                .remove(&key)
                .map(Key::from)
                .into_iter()
                .collect()
        }))
    }

    /// Triggers the primaries that name the object. `names` gives names in the primary's namespace, or [`Key`]s.
    ///
    /// [`Controller::refers_to`](crate::Controller::refers_to) is short for this, and knows the primary's type.
    pub fn named_by<P: Object, I>(self, names: impl Fn(&P) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<Key>>,
    {
        self.referred(mapper(names))
    }

    /// Watches just one object, such as the operator's settings, and triggers every primary when it changes. With a
    /// bare name, each primary has the one in its own namespace.
    ///
    /// This sets the source's namespaces, and sets its field selector to `metadata.name=NAME`. It
    /// therefore replaces the selector of an earlier [`fields`](Self::fields), and a later `fields`
    /// replaces this one. [`Controller::build`](crate::Controller::build) warns if a term is lost
    /// either way. To add terms, call `fields("metadata.name=NAME,OTHER=VALUE")` after `one`.
    pub fn one(mut self, key: impl Into<Key>) -> Self {
        let key = key.into();
        let selector = format!("metadata.name={}", crate::object::escape(key.name()));
        let remedy = "call `Source::fields` after `Source::one`, and put all the terms in that \
                      one selector, with commas between";
        self.route.set_fields(&selector, "Source::one", remedy);
        self.route.namespaces = key
            .namespace()
            .map(|namespace| vec![Some(namespace.into())]);
        self.referred(Arc::new(move |_| vec![key.clone()]))
    }

    fn referred(mut self, names: Arc<Mapper>) -> Self {
        let names = placed(names, self.kind());
        self.route.link = Link::Referred(names.clone(), index_of(&names));
        self
    }

    fn mapped(mut self, mapper: Arc<Mapper>) -> Self {
        self.route.link = Link::Mapped(mapper, None);
        self
    }
}

fn mapper<K: AnyObject, I: IntoIterator<Item: Into<Key>>>(
    keys: impl Fn(&K) -> I + Send + Sync + 'static,
) -> Arc<Mapper> {
    Arc::new(move |object| each(object, "mapping", &keys))
}

fn each<K: AnyObject, I: IntoIterator<Item: Into<T>>, T>(
    object: &Snapshot,
    role: &str,
    function: &impl Fn(&K) -> I,
) -> Vec<T> {
    guarded(object, role, || {
        Ok(function(&object.decode()?)
            .into_iter()
            .map(Into::into)
            .collect())
    })
    .unwrap_or_default()
}

impl<K: Object> Default for Source<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> Clone for Source<K> {
    fn clone(&self) -> Self {
        Self {
            route: self.route.clone(),
            object: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Source<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.route.fmt(f)
    }
}
