//! Sources: what a controller watches or polls, and how a change there becomes a trigger.
//!
//! A user describes a watch with a [`Source`], whose untyped form is a [`Route`]. [`Sources`] runs
//! the watches that a controller's routes need, and a [`feed::Feed`] on each watch turns changes
//! into triggers. [`Poller`] and [`Notifier`] bring triggers from outside Kubernetes.

mod division;
mod feed;
mod filter;
mod indexes;
mod mapping;
mod namespaces;
mod notifier;
mod obstacles;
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
    object::{AnyObject, Cluster, Key, Kind, Object, Snapshot, escape},
    util::Function,
};
pub(crate) use division::divide_all;
pub use filter::Filter;
use mapping::Mapper;
pub(crate) use namespaces::NamespaceChoice;
pub use namespaces::Namespaces;
pub use notifier::Notifier;
pub(crate) use obstacles::{ObstacleWatch, Obstacles};
pub use poller::Poller;
pub(crate) use poller::{Poll, PollState};
pub(crate) use route::{Link, Route};
pub(crate) use set::{SourceHandle, Sources};

/// The label that holds the field manager's name on objects that a controller manages.
///
/// [`Source::managed`] selects objects by this label.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// The default schedule on which an optional kind is looked for while it is missing.
///
/// Scopes compare their schedules by address, so optional sources must all use this one value in
/// order to share watches.
static DEFAULT_RECHECK: LazyLock<Arc<Recheck>> = LazyLock::new(|| {
    Arc::new(|missing_for| {
        if missing_for < Duration::from_secs(600) {
            Duration::from_secs(15)
        } else {
            Duration::from_secs(60)
        }
    })
});

/// A kind to watch and cache, and the rule for which primaries its changes trigger.
///
/// By default the kind is watched in the controller's namespaces, and a change to an object
/// triggers the primaries in that object's `ownerReferences`.
///
/// ```
/// use lapstrake::{
///     Filter, Source,
///     k8s_openapi::api::core::v1::{Pod, Secret},
///     kube::core::PartialObjectMeta,
/// };
///
/// let pods = Source::<Pod>::new()
///     .labels("app=web")
///     .by_label("example.com/site")
///     .filter(Filter::generation());
/// let only_metadata = Source::<PartialObjectMeta<Secret>>::new();
/// ```
///
/// A mapping such as [`by_label`](Self::by_label) is applied to both the old and the new state of
/// an object. When a secondary moves from one primary to another, both primaries are triggered.
///
/// The methods here never fail. An invalid setting, such as a malformed selector, is reported as
/// [`ErrorKind::Config`](crate::ErrorKind::Config) by
/// [`Controller::build`](crate::Controller::build), or by
/// [`Context::add_source`](crate::Context::add_source) for a source that a reconcile adds.
#[must_use = "a source does nothing until a controller watches it"]
pub struct Source<K> {
    pub(crate) route: Route,
    object: PhantomData<fn(&K)>,
}

impl<K: Object> Source<K> {
    /// Creates a source of all objects of kind `K`.
    ///
    /// With kube's `PartialObjectMeta<K>` as the type, only metadata is fetched and cached.
    pub fn new() -> Self {
        Self::of(Kind::of::<K>())
    }
}

impl Source<DynamicObject> {
    /// Creates a source of all objects of a kind that has no Rust type.
    #[doc(alias = "dynamic")]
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

    /// Returns the kind that this source watches.
    pub fn kind(&self) -> &Kind {
        &self.route.scope.kind
    }

    /// Erases the source's Rust type and keeps all its settings, so that a layer can store sources
    /// of several kinds together.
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

    /// Watches only the objects that match a [`LabelSelector`](crate::LabelSelector), such as
    /// `app=web`. Other objects are not cached.
    ///
    /// If this is called more than once, an object must match every selector.
    #[doc(alias = "labelSelector")]
    pub fn labels(mut self, selector: &str) -> Self {
        self.route.add_labels(selector);
        self
    }

    /// Watches only the objects that match a field selector, such as `type=kubernetes.io/tls`.
    ///
    /// A source has one field selector. This call replaces the selector of an earlier `fields` or
    /// [`one`](Self::one), and [`Controller::build`](crate::Controller::build) warns if a term is
    /// lost. To require several terms, separate them with commas in one selector.
    #[doc(alias = "fieldSelector")]
    pub fn fields(mut self, selector: &str) -> Self {
        let remedy = "put all the terms in one selector, with commas between";
        self.route.set_fields(selector, "Source::fields", remedy);
        self
    }

    /// Watches these namespaces instead of the controller's namespaces.
    pub fn in_namespaces(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.route.namespaces = Some(names.into_iter().map(|name| Some(name.into())).collect());
        self
    }

    /// Watches every namespace, even if the controller is limited to some namespaces.
    pub fn in_all_namespaces(mut self) -> Self {
        self.route.namespaces = Some(vec![None]);
        self
    }

    /// Watches the kind in another cluster.
    ///
    /// Owner references cannot point to another cluster, so the source also needs a mapping such as
    /// [`by_annotation`](Self::by_annotation).
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        self.route.scope.kind = self.route.scope.kind.in_cluster(cluster);
        self
    }

    /// Allows the kind to be missing from the cluster, as when its CRD is not installed.
    ///
    /// The cache is empty while the kind is missing. Every primary is reconciled when the kind is
    /// installed or removed.
    ///
    /// A missing kind is looked for through API discovery, which needs no RBAC permission. The
    /// check runs every 15 seconds for 10 minutes, and then once a minute.
    pub fn optional(mut self) -> Self {
        if self.route.scope.recheck.is_none() {
            self.route.scope.recheck = Some(Function(DEFAULT_RECHECK.clone()));
        }
        self
    }

    /// Makes the kind [`optional`](Self::optional), and sets how often it is looked for.
    ///
    /// `schedule` takes how long the kind has been missing, and returns how long to wait before the
    /// next check.
    pub fn recheck(
        mut self,
        schedule: impl Fn(Duration) -> Duration + Send + Sync + 'static,
    ) -> Self {
        self.route.scope.recheck = Some(Function(Arc::new(schedule)));
        self
    }

    /// Triggers reconciles only for the updates that `filter` accepts.
    ///
    /// A source has one filter. A second call replaces the first filter, and
    /// [`Controller::build`](crate::Controller::build) warns about that. To use several filters,
    /// combine them with [`Filter::and`] or [`Filter::or`].
    #[doc(alias = "predicate")]
    pub fn filter(mut self, filter: Filter<K>) -> Self {
        self.route.set_filter(filter.passes);
        self
    }

    /// Trims each object before it is cached, to save memory.
    ///
    /// The transform cannot change an object's name, namespace, uid, `resourceVersion`,
    /// `deletionTimestamp` or finalizers.
    ///
    /// A trimmed object does not show what the server stores. Writes to this kind are therefore
    /// never skipped as unchanged, and a patch first reads the object from the server. A source
    /// that watches only metadata has the same costs.
    pub fn transform(mut self, transform: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        let trim = move |whole: &Snapshot| {
            let encode = || mapping::transformed_json(whole, &transform);
            whole.reduced(guarded(whole, "transform", encode))
        };
        self.route.scope.transform = Some(Function(Arc::new(trim)));
        self
    }

    /// Caches only the metadata of the objects, and fetches the rest of those that reconciles use.
    ///
    /// This suits a kind such as Secret, of which a cluster has many large objects and the operator
    /// needs a few. Reads and triggers behave as they do without it. Each version of an object costs
    /// one get, when a reconcile first reads it or writes to it. The object then stays in memory for
    /// as long as the latest reconcile of some primary has used it.
    ///
    /// The source cannot also have a [`filter`](Self::filter), a [`transform`](Self::transform), an
    /// [`index`](Self::index) or a [`map`](Self::map), because those look at every object.
    /// [`Controller::build`](crate::Controller::build) fails if it has, or if it is the source of the
    /// primaries.
    ///
    /// ```
    /// # use lapstrake::{Source, k8s_openapi::api::{core::v1::Secret, networking::v1::Ingress}, prelude::*};
    /// # fn example(controller: Controller<Ingress>) {
    /// let secrets = Source::<Secret>::new().bodies_on_demand();
    /// let controller = controller.refers_to(secrets, |ingress| {
    ///     let entries = ingress.spec.iter().flat_map(|spec| spec.tls.iter().flatten());
    ///     Vec::from_iter(entries.filter_map(|tls| tls.secret_name.clone()))
    /// });
    /// # }
    /// ```
    #[doc(alias = "lazy")]
    pub fn bodies_on_demand(mut self) -> Self {
        self.route.scope.bodies_on_demand = !K::metadata_api();
        self.route.scope.metadata_only = true;
        self
    }

    /// Adds an index called `name`, which finds each cached object under the strings that `values`
    /// returns for it.
    ///
    /// Query the index with [`ListCall::index`](crate::read::ListCall::index).
    pub fn index<I>(
        mut self,
        name: impl Into<String>,
        values: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        let index = Index::of(move |object| mapping::decode_and_collect(object, "index", &values));
        self.route.indexes.push((name.into(), index));
        self
    }

    /// Makes a change to an object trigger the primaries that `primaries` returns for that object.
    ///
    /// A name with no namespace refers to a primary in the object's own namespace.
    pub fn map<I: IntoIterator<Item: Into<Key>>>(
        self,
        primaries: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self {
        let mut source = self.link_to_primaries(mapping::mapper(primaries));
        source.route.maps_whole_objects = true;
        source
    }

    /// Makes a change to an object trigger the primary that is named in its annotation `key`.
    ///
    /// The annotation's value is either `name` or `namespace/name`.
    pub fn by_annotation(self, key: impl Into<String>) -> Self {
        let key = key.into();
        let annotation = key.clone();
        let mut source = self.link_to_primaries(Arc::new(move |object| {
            match object.annotations().get(&key) {
                Some(value) => vec![Key::parse(value)],
                None => Vec::new(),
            }
        }));
        source.route.annotation = Some(annotation);
        source
    }

    /// Makes a change to an object trigger the primary that is named in its label `key`.
    ///
    /// A namespaced primary must be in the same namespace as the object.
    pub fn by_label(self, key: impl Into<String>) -> Self {
        let key = key.into();
        self.link_to_primaries(Arc::new(move |object| match object.labels().remove(&key) {
            Some(name) => vec![Key::from(name)],
            None => Vec::new(),
        }))
    }

    /// Makes a change to an object trigger the primaries that refer to that object.
    ///
    /// `names` takes a primary and returns the objects that it refers to, either as names in the
    /// primary's namespace or as [`Key`]s.
    ///
    /// [`Controller::refers_to`](crate::Controller::refers_to) is a shorthand for this method that
    /// also infers the primary's type.
    pub fn named_by<P: Object, I>(self, names: impl Fn(&P) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<Key>>,
    {
        self.link_from_primaries(mapping::mapper(names))
    }

    /// Watches a single object, such as the operator's settings, and triggers every primary when
    /// that object changes.
    ///
    /// If `key` has no namespace, each primary is linked to the object with that name in the
    /// primary's own namespace.
    ///
    /// This sets the source's namespaces, and sets its field selector to `metadata.name=NAME`. It
    /// therefore replaces the selector of an earlier [`fields`](Self::fields), and a later `fields`
    /// replaces this one. [`Controller::build`](crate::Controller::build) warns if a term is lost
    /// either way. To add terms, call `fields("metadata.name=NAME,OTHER=VALUE")` after `one`.
    pub fn one(mut self, key: impl Into<Key>) -> Self {
        let key = key.into();
        let selector = format!("metadata.name={}", escape(key.name()));
        let remedy = "call `Source::fields` after `Source::one`, and put all the terms in that \
                      one selector, with commas between";
        self.route.set_fields(&selector, "Source::one", remedy);
        self.route.namespaces = key
            .namespace()
            .map(|namespace| vec![Some(namespace.into())]);
        self.link_from_primaries(Arc::new(move |_| vec![key.clone()]))
    }

    /// Links the source by a function that takes a primary and returns the keys of its secondaries.
    fn link_from_primaries(mut self, secondaries: Arc<Mapper>) -> Self {
        let secondaries = mapping::with_default_namespace(secondaries, self.kind());
        let index = mapping::index_by_keys(&secondaries);
        self.route.link = Link::Referred(secondaries, index);
        self
    }

    /// Links the source by a function that takes a secondary and returns the keys of its primaries.
    fn link_to_primaries(mut self, primaries: Arc<Mapper>) -> Self {
        self.route.link = Link::Mapped(primaries, None);
        self.route.annotation = None;
        self.route.maps_whole_objects = false;
        self
    }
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
