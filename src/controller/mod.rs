//! Builds and drives one controller, which joins sources, a queue and a stack of layers.
//!
//! This file has the [`Controller`] builder, and `build` turns that into a [`Pipeline`]. While the
//! pipeline runs, `dispatch` takes primaries from the queue, and `pass` runs each reconcile.

mod blocking;
mod build;
mod config;
mod dispatch;
mod from_kube;
mod pass;
mod pipeline;

use std::{any::Any, fmt, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use kube::Client;

use crate::{
    object::{AnyObject, Key, Kind, Object},
    pass::{
        Warnings,
        read::{CacheReader, Readers},
    },
    queue::QueueConfig,
    source::{Namespaces, Notifier, Poller, Source},
    stack::Right,
};
pub(crate) use blocking::ThreadUse;
use config::ControllerConfig;
pub use pipeline::Pipeline;
pub(crate) use pipeline::{Overrides, RunningController};

/// How many reconciles run at once, unless `Controller::concurrency` is called.
const DEFAULT_CONCURRENCY: usize = 16;

/// The resync period, unless `Controller::max_interval` is called.
const DEFAULT_MAX_INTERVAL: Duration = Duration::from_secs(10 * 60 * 60);

/// A builder for a controller that reconciles objects of kind `K`, which are called its primaries.
///
/// Say what the controller watches, then call [`build`](Self::build) with a stack of layers and a
/// handler.
///
/// ```no_run
/// use lapstrake::{
///     k8s_openapi::api::core::v1::{ConfigMap, Secret},
///     prelude::*,
/// };
///
/// async fn reconcile(settings: Arc<ConfigMap>, cx: Context) -> Result<Action> {
///     let secret = Secret {
///         string_data: settings.data.clone(),
///         ..Default::default()
///     };
///     cx.apply_owned(secret).await?;
///     Ok(Action::Done)
/// }
///
/// # async fn example() -> Result<()> {
/// let client = lapstrake::client().await?;
/// let stack = ServiceBuilder::new()
///     .layer(TraceLayer::new())
///     .layer(RetryLayer::new());
/// let controller = Controller::<ConfigMap>::new("mirror", client).owns::<Secret>();
/// controller.build(stack, reconcile)?.run().await?;
/// # Ok(()) }
/// ```
#[must_use = "a controller does nothing until it is built and run"]
pub struct Controller<K> {
    primary: Source<K>,
    config: ControllerConfig,
}

impl<K: Object> Controller<K> {
    /// Creates a controller for every `K` in every namespace.
    ///
    /// `name` appears in logs and metrics, and is the default [field manager](Self::field_manager).
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        let name: String = name.into();
        let config = ControllerConfig {
            warnings: Arc::new(Warnings::new(&name, false)),
            name,
            client,
            manager: None,
            kind: Kind::of::<K>(),
            routes: Vec::new(),
            namespaces: Namespaces::all(),
            polls: Vec::new(),
            notifiers: Vec::new(),
            streams: Vec::new(),
            queue: QueueConfig {
                concurrency: DEFAULT_CONCURRENCY,
                debounce: Duration::ZERO,
                max_interval: DEFAULT_MAX_INTERVAL,
                all_events: false,
            },
            state: Arc::default(),
            rights: Vec::new(),
            layers: None,
            readers: Readers::default(),
            has_lent_reader: false.into(),
        };
        Self {
            primary: Source::new(),
            config,
        }
    }

    /// Watches the primaries through `source`, so that its selectors, filter, transform and indexes
    /// apply to them.
    ///
    /// A primary that stops matching a selector is not treated as deleted. See
    /// [`Phase::Unwatched`](crate::Phase::Unwatched).
    pub fn primaries(self, source: Source<K>) -> Self {
        Self {
            primary: source,
            ..self
        }
    }

    /// Watches and caches objects of kind `S`. A change to such an object triggers the primaries in
    /// its owner references.
    ///
    /// This also declares the RBAC permissions to create, patch and delete objects of kind `S`.
    pub fn owns<S: Object>(self) -> Self {
        // Our owner references set `blockOwnerDeletion`. A cluster that enables the
        // OwnerReferencesPermissionEnforcement admission plugin allows that only to a client that
        // may update the owner's finalizers.
        let update_finalizers = Right::of::<K>(&["update"]).subresource("finalizers");
        self.watches(Source::<S>::new())
            .uses(Right::of::<S>(&["create", "patch", "delete"]))
            .uses(update_finalizers)
    }

    /// Declares an RBAC permission that the handler needs, so that the manifests grant it.
    ///
    /// The permissions that watches and layers need are declared automatically.
    #[doc(alias = "RBAC", alias = "permission")]
    pub fn uses(mut self, right: Right) -> Self {
        self.config.rights.push(right);
        self
    }

    /// Watches and caches the objects of `source`. A change to such an object triggers the
    /// primaries that the source maps it to.
    ///
    /// This declares only the RBAC permissions to read those objects.
    pub fn watches<S: AnyObject>(mut self, source: Source<S>) -> Self {
        self.config.routes.push(source.route);
        self
    }

    /// Watches objects that primaries refer to by name, such as a Secret named in the spec. A
    /// change to such an object triggers every primary that refers to it.
    ///
    /// `names` returns what a primary refers to, as names in the primary's namespace or as
    /// [`Key`]s. It replaces any mapping that `source` already has.
    pub fn refers_to<S: AnyObject, I>(
        self,
        source: Source<S>,
        names: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item: Into<Key>>,
    {
        self.watches(source.named_by(names))
    }

    /// Adds a [`Poller`], which periodically fetches a `T` from a system that cannot be watched.
    ///
    /// Reconciles read the value with [`Context::polled`](crate::Context::polled), which finds the
    /// poller by the type `T`. A controller can therefore have only one poller for each type.
    pub fn polls<T>(mut self, poller: Poller<K, T>) -> Self {
        self.config.polls.push(poller.poll);
        self
    }

    /// Reconciles each primary whose key the stream `keys` yields.
    ///
    /// The stream is read only while this replica is the leader, and never in a dry run.
    pub fn triggered_by(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        self.config.streams.push(keys.fuse().boxed().into());
        self
    }

    /// Lets `notifier` trigger reconciles in this controller.
    pub fn notified_by(mut self, notifier: &Notifier) -> Self {
        self.config.notifiers.push(notifier.clone());
        self
    }

    /// Restricts the controller to these namespaces, given as a list of names or as [`Namespaces`].
    ///
    /// Each namespaced kind gets a separate watch in each namespace.
    pub fn namespaces(mut self, namespaces: impl Into<Namespaces>) -> Self {
        self.config.namespaces = namespaces.into();
        self
    }

    /// Calls the handler in every phase: also while a primary is terminating, and after it is gone.
    ///
    /// The handler finds the phase with [`Context::phase`](crate::Context::phase), and must manage
    /// any finalizer itself. If the last reconcile of a deleted primary fails, it is retried like
    /// any other.
    pub fn all_events(mut self) -> Self {
        self.config.queue.all_events = true;
        self
    }

    /// Makes `value` available to every reconcile, through
    /// [`Context::state`](crate::Context::state).
    ///
    /// The controller keeps one value of each type, so a second value of the same type replaces the
    /// first.
    pub fn state<T: Any + Send + Sync>(self, value: T) -> Self {
        self.config.state.insert(value);
        self
    }

    /// Returns a reader of this controller's caches, for code outside its reconciles. Its reads wait
    /// until the controller has been built and run.
    pub fn reader(&self) -> CacheReader {
        self.config.reader()
    }

    /// Sets the field manager of the controller's writes. The default is the controller's name.
    ///
    /// The API server stores this name in the `managedFields` of every object that the controller
    /// writes, so do not change it once the operator is deployed.
    pub fn field_manager(mut self, manager: impl Into<String>) -> Self {
        self.config.manager = Some(manager.into());
        self
    }

    /// Sets how many reconciles may run at once. The default is 16.
    ///
    /// Primaries whose reconciles keep failing slowly get at most half of that number.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.config.queue.concurrency = passes;
        self
    }

    /// Delays a triggered reconcile until the primary has had no new trigger for `quiet`.
    ///
    /// If triggers keep coming, the reconcile is delayed by at most ten times `quiet`. By default
    /// there is no delay.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.config.queue.debounce = quiet;
        self
    }

    /// Sets the resync period, which is the longest time that a primary goes without a reconcile.
    /// The default is 10 hours.
    ///
    /// The period applies whatever the last reconcile returned. Each wait is shortened at random by
    /// up to a tenth, so that the primaries are not all reconciled at the same moment.
    #[doc(alias = "resync")]
    pub fn max_interval(mut self, interval: Duration) -> Self {
        self.config.queue.max_interval = interval;
        self
    }

    /// Turns the warnings about this controller's configuration into errors.
    ///
    /// Some settings are legal but almost certainly not what was meant. By default the controller
    /// logs one warning for each of these, and runs:
    ///
    /// - A second [`Source::fields`] or [`Source::filter`] replaces the first, or [`Source::one`]
    ///   and [`Source::fields`] replace each other.
    /// - A [`Declaration::above`] or [`Declaration::below`] rule misspells the name of a layer.
    /// - A layer calls [`Declaration::enter`] but not [`Declaration::register`].
    /// - A layer reports a mistake in its own settings with [`Declaration::warn_unless`].
    ///
    /// A strict controller fails with [`ErrorKind::Config`] instead. [`build`](Self::build) returns
    /// that error if it can see the mistake. Otherwise the first reconcile that meets the mistake
    /// fails, and the controller stops with the error.
    ///
    /// [`Declaration::above`]: crate::Declaration::above
    /// [`Declaration::below`]: crate::Declaration::below
    /// [`Declaration::enter`]: crate::Declaration::enter
    /// [`Declaration::register`]: crate::Declaration::register
    /// [`Declaration::warn_unless`]: crate::Declaration::warn_unless
    /// [`ErrorKind::Config`]: crate::ErrorKind::Config
    pub fn strict(mut self) -> Self {
        self.config.warnings = Arc::new(Warnings::new(&self.config.name, true));
        self
    }
}

impl<K> fmt::Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller")
            .field("name", &self.config.name)
            .field("primary", &self.primary)
            .finish_non_exhaustive()
    }
}
