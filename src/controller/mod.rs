//! Puts sources, a queue and a stack together.

mod dispatch;
mod from_kube;
mod pass;
mod pipeline;

use std::{any::Any, collections::HashSet, fmt, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use kube::Client;
use tower::{Layer, ServiceBuilder};

use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Key, Kind, Object},
    pass::{Context, Warnings, write::check_manager},
    queue::QueueConfig,
    source::{Link, Namespaces, Notifier, Poller, Source},
    stack::{
        Declaration, Handler, HandlerFuture, Right, Stack, check_order, collect, report_mistakes,
    },
};
use pipeline::ControllerConfig;
pub use pipeline::Pipeline;
pub(crate) use pipeline::{Overrides, RunningController};

/// Sets up a controller for primaries of kind `K`.
///
/// ```no_run
/// use lapstrake::{k8s_openapi::api::core::v1::{ConfigMap, Secret}, prelude::*};
///
/// async fn reconcile(settings: Arc<ConfigMap>, cx: Context) -> Result<Action> {
///     cx.apply_owned(Secret { string_data: settings.data.clone(), ..Default::default() }).await?;
///     Ok(Action::Done)
/// }
///
/// # async fn example() -> Result<()> {
/// let stack = ServiceBuilder::new().layer(TraceLayer::new()).layer(RetryLayer::new());
/// let controller = Controller::<ConfigMap>::new("mirror", lapstrake::client().await?).owns::<Secret>();
/// controller.build(stack, reconcile)?.run().await?;
/// # Ok(()) }
/// ```
#[must_use = "a controller does nothing until it is built and run"]
pub struct Controller<K> {
    primary: Source<K>,
    config: ControllerConfig,
}

impl<K: Object> Controller<K> {
    /// A controller for every `K` in every namespace. `name` shows in logs, and is the default field manager.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        let max_interval = Duration::from_secs(10 * 60 * 60);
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
                concurrency: 16,
                debounce: Duration::ZERO,
                max_interval,
                all_events: false,
            },
            state: Arc::default(),
            rights: Vec::new(),
            layers: None,
        };
        Self {
            primary: Source::new(),
            config,
        }
    }

    /// Watches the primaries through `source`, with its selectors, filter, transform and indexes.
    ///
    /// A primary that leaves a selector is not taken for deleted: see [`Phase::Unwatched`](crate::Phase::Unwatched).
    pub fn primaries(self, source: Source<K>) -> Self {
        Self {
            primary: source,
            ..self
        }
    }

    /// Watches and caches `S`, and declares the rights to create, patch and delete it. A change to one triggers the
    /// primaries that own it.
    pub fn owns<S: Object>(self) -> Self {
        // Some clusters ask this of whoever sets `blockOwnerDeletion`.
        let to_own = Right::of::<K>(&["update"]).subresource("finalizers");
        self.watches(Source::<S>::new())
            .uses(Right::of::<S>(&["create", "patch", "delete"]))
            .uses(to_own)
    }

    /// Declares a right that the handler needs, for the manifests. Watches and layers declare their own.
    pub fn uses(mut self, right: Right) -> Self {
        self.config.rights.push(right);
        self
    }

    /// Watches and caches a source, with its options and its mapping. It declares only the rights to read.
    pub fn watches<S: AnyObject>(mut self, source: Source<S>) -> Self {
        self.config.routes.push(source.route);
        self
    }

    /// Watches objects that primaries name, such as a Secret in the spec. A change to one triggers all that name it.
    ///
    /// `names` gives names in the primary's namespace, or [`Key`]s. This replaces the source's own mapping.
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

    /// Polls for a `T`. There can be one poller of each type.
    pub fn polls<T>(mut self, poller: Poller<K, T>) -> Self {
        self.config.polls.push(poller.poll);
        self
    }

    /// Runs a pass over each primary that `keys` yields. The stream is read only while this replica leads.
    pub fn triggered_by(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        self.config.streams.push(keys.fuse().boxed().into());
        self
    }

    /// Runs the passes that `notifier` asks for.
    pub fn notified_by(mut self, notifier: &Notifier) -> Self {
        self.config.notifiers.push(notifier.clone());
        self
    }

    /// Watches namespaced kinds in these namespaces only, with a watch for each: a list of names, or [`Namespaces`].
    pub fn namespaces(mut self, namespaces: impl Into<Namespaces>) -> Self {
        self.config.namespaces = namespaces.into();
        self
    }

    /// Calls the handler in every phase, which it finds in [`Context::phase`]: also while a primary terminates, and
    /// once it is gone. A failed last pass is retried like any other. The handler manages any finalizer itself.
    pub fn all_events(mut self) -> Self {
        self.config.queue.all_events = true;
        self
    }

    /// Gives every pass `value`, through [`Context::state`]. There can be one of each type.
    pub fn state<T: Any + Send + Sync>(self, value: T) -> Self {
        self.config.state.insert(value);
        self
    }

    /// Writes as this field manager. It is stored in every object that is written, so keep it once chosen.
    pub fn field_manager(mut self, manager: impl Into<String>) -> Self {
        self.config.manager = Some(manager.into());
        self
    }

    /// Runs at most this many passes at once. The default is 16.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.config.queue.concurrency = passes;
        self
    }

    /// Holds a triggered pass back until no trigger has come for `quiet`, or for ten times as long at most.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.config.queue.debounce = quiet;
        self
    }

    /// Lets no primary go longer than this without a pass, whatever the last one asked for. The default is 10 h.
    /// Each wait is cut by up to a tenth at random.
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
    pub fn strict(mut self) -> Self {
        self.config.warnings = Arc::new(Warnings::new(&self.config.name, true));
        self
    }

    /// Puts `stack` around `handler`, and checks the settings and the order of the layers.
    ///
    /// The handler is an `async fn(Arc<K>, Context) -> Result<Action, E>`, for any `E: Into<BoxError>`.
    pub fn build<L, F>(
        self,
        stack: ServiceBuilder<L>,
        handler: impl Fn(Arc<K>, Context) -> F + Send + Sync + 'static,
    ) -> Result<Pipeline, Error>
    where
        L: Layer<Handler<K>, Service: Stack<K>>,
        F: HandlerFuture,
    {
        let (service, layers) = collect(|| stack.service(Handler::new(handler)));
        self.finish(service, Some(layers))
    }

    /// Takes a service that is already finished, usually with a [`Handler`] at the bottom.
    ///
    /// The order of its layers is checked by the first pass, and a harmful one then ends the run.
    pub fn build_service(self, service: impl Stack<K>) -> Result<Pipeline, Error> {
        self.finish(service, None)
    }

    fn finish(
        self,
        service: impl Stack<K>,
        layers: Option<Vec<Declaration>>,
    ) -> Result<Pipeline, Error> {
        let Self {
            mut primary,
            mut config,
        } = self;
        check_order(layers.as_deref().unwrap_or_default())?;
        primary.route.link = Link::Primary;
        check_manager(config.manager())?;
        let declared = layers
            .iter()
            .flatten()
            .flat_map(Declaration::routes)
            .map(|(name, route)| route.clone().named(name));
        let routes = [primary.route]
            .into_iter()
            .chain(std::mem::take(&mut config.routes))
            .chain(declared);
        config.routes = routes
            .map(|route| route.bind(&config.kind, config.manager()))
            .collect::<Result<_, _>>()?;
        config.layers = layers;
        check(&config)?;
        report_warnings(&config)?;
        Ok(Pipeline::new(config.into(), service))
    }
}

/// Reports the probable mistakes in the sources and the layers. Fails if the controller is strict
/// and there is a mistake.
fn report_warnings(config: &ControllerConfig) -> Result<(), Error> {
    // A route with a name was declared by a layer, and is reported with that layer below.
    for route in config.routes.iter().filter(|route| route.name.is_none()) {
        for warning in &route.warnings {
            config.warnings.report(warning)?;
        }
    }
    let layers = config.layers.as_deref().unwrap_or_default();
    report_mistakes(layers, &config.warnings)
}

fn check(config: &ControllerConfig) -> Result<(), Error> {
    config.namespaces.check()?;
    let refuse = |cause: &str, remedy| {
        Err(
            Error::cannot(ErrorKind::Config, "build controller", &config.name, cause)
                .remedy(remedy),
        )
    };
    if config.queue.concurrency == 0 {
        return refuse(
            "with a concurrency of 0 no pass would run",
            "give 1 or more",
        );
    }
    if config.queue.max_interval.is_zero() {
        return refuse(
            "with a maximum interval of 0 passes would never pause",
            "give a longer one",
        );
    }
    let (mut indexes, mut polled) = (HashSet::new(), HashSet::new());
    for route in &config.routes {
        if let Some((name, _)) = route
            .indexes
            .iter()
            .find(|(name, _)| !indexes.insert((&route.scope.kind, name)))
        {
            return refuse(
                &format!("{} has two indexes called {name:?}", route.scope.kind),
                "rename one",
            );
        }
    }
    for poll in &config.polls {
        if poll.period.is_zero() {
            return refuse(
                &format!("poller {:?} has a period of 0", poll.name),
                "give a longer one",
            );
        }
        if !polled.insert(poll.value_type) {
            return refuse(
                &format!("poller {:?} gives the same type as another", poll.name),
                "wrap one in a type of its own",
            );
        }
    }
    Ok(())
}

impl<K> fmt::Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller")
            .field("name", &self.config.name)
            .field("primary", &self.primary)
            .finish_non_exhaustive()
    }
}
