//! A controller that has been built, and how an operator starts and runs it.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
};
use kube::Client;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    ThreadUse,
    config::{ControllerConfig, KeyStream},
    dispatch::{self, LeaderRun},
};
use crate::{
    cache::Registry,
    error::{Error, ErrorKind},
    object::{Kind, LabelSelector, Object, Shard, Snapshot},
    pass::{
        ControllerState, DryRunState, LeaderPermit, Publisher,
        read::{CacheReader, OpenToReaders},
    },
    queue::{Lane, QueueConfig, SharedQueue, Trigger},
    source::{Link, NamespaceChoice, Namespaces, Obstacles, PollState, Route, Sources, divide_all},
    stack::{OrderCheck, Right, Stack},
};

/// A controller together with its stack of layers. It can run alone, or with other controllers in
/// an [`Operator`](crate::Operator).
///
/// [`Controller::build`](crate::Controller::build) creates it. It is cheap to clone.
#[derive(Clone)]
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline {
    config: Arc<ControllerConfig>,
    /// Runs the dispatcher on a clone of the stack. The closure hides the stack's type.
    dispatch: Arc<dyn Fn(LeaderRun) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>,
    /// Decodes an object as the type of the primaries, and discards the result.
    decode: fn(&Snapshot) -> Result<(), Error>,
    /// A `Mutex<BoxedStack<K>>` that holds a clone of the stack, so that the test kit can put a
    /// layer on top of it.
    #[cfg(feature = "testkit")]
    stack: Arc<dyn std::any::Any + Send + Sync>,
}

/// A stack for primaries of type `K`, with the types of its layers erased.
#[cfg(feature = "testkit")]
type BoxedStack<K> =
    tower::util::BoxCloneService<crate::stack::Request<K>, crate::queue::Action, tower::BoxError>;

/// The operator's settings that apply to each of its controllers.
pub(crate) struct Overrides {
    /// Replaces the controller's own limit on concurrent reconciles.
    pub(crate) concurrency: Option<usize>,
    /// Replaces the controller's own namespaces.
    pub(crate) namespaces: Option<Namespaces>,
    /// Narrows the primaries, in addition to the controller's own selector.
    pub(crate) selector: Option<LabelSelector>,
    /// Narrows the primaries to those in one shard.
    pub(crate) shard: Option<Shard>,
    /// Whether the watches keep only the objects in the slots of their registry.
    pub(crate) balance: bool,
    /// The only namespace whose primaries are reconciled, if the controller would otherwise watch
    /// every namespace. The other sources are not affected.
    pub(crate) sandbox: Option<String>,
    pub(crate) dry_run: bool,
    /// Whether reconciles are recorded for the inspector.
    pub(crate) is_inspected: bool,
}

impl Overrides {
    /// Applies the operator's selector, shard and sandbox to `route`, if it is the route of the
    /// primaries. `namespaces` are those that the controller watches.
    fn narrow(&self, mut route: Route, namespaces: &Namespaces) -> Route {
        if matches!(route.link, Link::Primary) {
            let selector = self.selector.clone().unwrap_or_default();
            route.scope.labels = route.scope.labels.and(&selector);
            route.scope.shard = self.shard;
            route.is_narrowed = !selector.selects_all() || self.shard.is_some();
            if self.sandbox.is_some() && matches!(namespaces.choice(), NamespaceChoice::All) {
                route.namespaces = Some(vec![self.sandbox.clone()]);
            }
        }
        route
    }
}

/// A controller whose watches have been started.
#[derive(Clone)]
pub(crate) struct RunningController {
    pub(crate) state: Arc<ControllerState>,
    /// Knows the layers in the controller's stack, and checks them as reconciles enter them.
    pub(crate) order: Arc<OrderCheck>,
    pub(crate) thread_use: Arc<ThreadUse>,
}

impl Pipeline {
    pub(super) fn new<K: Object>(config: Arc<ControllerConfig>, stack: impl Stack<K>) -> Self {
        #[cfg(feature = "testkit")]
        let boxed = BoxedStack::new(tower::ServiceExt::map_err(stack.clone(), Into::into));
        // A stack need not be `Sync`, but a pipeline is, so the stack is cloned under a mutex.
        let stack = Mutex::new(stack);
        let dispatch = move |leader_run| dispatch::run(leader_run, stack.lock().clone()).boxed();
        Self {
            config,
            dispatch: Arc::new(dispatch),
            decode: |object| object.decode::<K>().map(drop),
            #[cfg(feature = "testkit")]
            stack: Arc::new(Mutex::new(boxed)),
        }
    }

    /// Returns the controller's name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Returns a reader of the controller's caches, for code outside its reconciles. This is the
    /// same reader that [`Controller::reader`](crate::Controller::reader) returns.
    pub fn reader(&self) -> CacheReader {
        self.config.reader()
    }

    /// Returns `true` if code outside the reconciles may read the controller's caches.
    #[cfg(feature = "webhook")]
    pub(crate) fn has_lent_reader(&self) -> bool {
        let flag = &self.config.has_lent_reader;
        flag.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Fails if the controller's selectors pick `object` as a primary, and it does not fit the
    /// controller's Rust type.
    pub(crate) fn try_decode(&self, object: &Snapshot) -> Result<(), Error> {
        let Some(Route { scope, .. }) = self.config.routes.first() else {
            return Ok(());
        };
        if !scope.labels.matches(object) || !scope.fields.matches(object) {
            return Ok(());
        }
        let decode = AssertUnwindSafe(|| match &scope.transform {
            Some(transform) => (self.decode)(&(transform.0)(object)),
            None => (self.decode)(object),
        });
        catch_unwind(decode).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
    }

    /// Lets this pipeline's readers read the caches of `running`, until the result is dropped.
    pub(crate) fn open_to_readers(&self, running: &RunningController) -> OpenToReaders {
        self.config.readers.open(&running.state)
    }

    pub(crate) fn client(&self) -> &Client {
        &self.config.client
    }

    /// Returns the kind of the controller's primaries.
    pub(crate) fn kind(&self) -> &Kind {
        &self.config.kind
    }

    /// Returns the namespaces that were set on the controller. The operator may override them.
    pub(crate) fn namespaces(&self) -> &Namespaces {
        &self.config.namespaces
    }

    /// Returns the RBAC permissions that the controller's watches need, and those that the layers
    /// and the controller declare.
    ///
    /// Fails with `ErrorKind::Config` for a service that the user finished, because its layers are
    /// hidden.
    pub(crate) fn rights(&self) -> Result<Vec<Right>, Error> {
        let Some(layers) = &self.config.layers else {
            return Err(Error::cannot(
                ErrorKind::Config,
                "tell the rights of controller",
                self.name(),
                "its layers are hidden in a finished service",
            )
            .remedy("give the `ServiceBuilder` to `build`"));
        };
        let mut rights = Vec::new();
        for route in &self.config.routes {
            // A watch does not need `get`, but a write that meets a conflict gets the object to
            // find out why.
            rights.push(Right::for_route(route, &["get", "list", "watch"]));
        }
        for layer in layers {
            rights.extend_from_slice(layer.rights());
        }
        rights.extend_from_slice(&self.config.rights);
        Ok(rights)
    }

    /// Returns a copy of this pipeline that has `layer` on top of its stack, or `None` if the
    /// primaries are not of type `K`.
    #[cfg(feature = "testkit")]
    pub(crate) fn with_outer_layer<K: Object>(
        &self,
        layer: impl tower::Layer<BoxedStack<K>, Service: Stack<K>>,
    ) -> Option<Self> {
        let boxed = self.stack.downcast_ref::<Mutex<BoxedStack<K>>>()?;
        let stack = boxed.lock().clone();
        Some(Self::new(self.config.clone(), layer.layer(stack)))
    }

    /// Creates the controller's queue and starts its watches. No reconcile runs until
    /// [`lead`](Self::lead) is called.
    pub(crate) fn start(
        &self,
        registry: &Arc<Registry>,
        overrides: &Overrides,
    ) -> RunningController {
        let config = &self.config;
        let queue = Arc::new(SharedQueue::new(QueueConfig {
            concurrency: overrides.concurrency.unwrap_or(config.queue.concurrency),
            ..config.queue
        }));
        for notifier in &config.notifiers {
            notifier.attach(&queue);
        }

        let namespaces = overrides.namespaces.as_ref().unwrap_or(&config.namespaces);
        let mut routes: Vec<Route> = config
            .routes
            .iter()
            .map(|route| overrides.narrow(route.clone(), namespaces))
            .collect();
        if overrides.balance {
            routes = divide_all(routes, &config.kind);
        }
        let sources = Sources::start(
            config.kind.clone(),
            routes.into_iter().map(Arc::new).collect(),
            namespaces.clone(),
            registry.clone(),
            queue.clone(),
        );

        let dry_run = overrides.dry_run.then(DryRunState::default);
        // The context's writes ask for a dry run by themselves, but a subresource can ignore that.
        let client = match &dry_run {
            Some(dry_run) => {
                dry_run.guard(config.client.clone(), format!("Controller {}", config.name))
            }
            None => config.client.clone(),
        };
        let state = ControllerState {
            obstacles: Obstacles::new(registry.clone(), &queue),
            name: config.name.clone(),
            manager: config.manager().into(),
            cluster: registry.cluster().for_controller(client),
            sources,
            polls: config.polls.iter().cloned().map(PollState::new).collect(),
            queue,
            state: config.state.clone(),
            all_events: config.queue.all_events,
            events: Publisher::new(&config.name),
            dry_run,
            is_inspected: overrides.is_inspected,
            warnings: config.warnings.clone(),
            refusal: OnceLock::new(),
            queue_wait: metrics::histogram!(
                "lapstrake_queue_wait_seconds",
                "controller" => config.name.clone()
            ),
        };
        RunningController {
            state: Arc::new(state),
            order: Arc::new(OrderCheck::new(config.layers.clone())),
            thread_use: Arc::default(),
        }
    }

    /// Does the work that only the leader may do: it runs reconciles and pollers, reads the streams
    /// of keys, and publishes Events.
    ///
    /// When `stop` is cancelled, the running reconciles get `drain_limit` to finish, and the future
    /// then resolves. It fails if the stack's `poll_ready` fails, or if a reconcile finds a
    /// configuration error.
    pub(crate) fn lead(
        &self,
        controller: RunningController,
        permit: LeaderPermit,
        stop: CancellationToken,
        drain_limit: Duration,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let RunningController {
            state,
            order,
            thread_use,
        } = controller;
        let config = self.config.clone();
        let reconciles = (self.dispatch)(LeaderRun {
            controller: state.clone(),
            order,
            thread_use,
            permit,
            stop,
            drain_limit,
        });
        async move {
            let sources = async {
                run_leader_sources(&state, &config.streams).await;
                std::future::pending().await
            };
            // The sources are polled first. A poller discards the values from an earlier term of
            // leadership when it starts, and must do so before any reconcile can read them.
            let work = async {
                tokio::select! {
                    biased;
                    never = sources => never,
                    result = reconciles => result,
                }
            };
            state.events.publish_during(work).await
        }
    }
}

/// Runs the sources of triggers that only the leader uses: the pollers and the `streams` of keys.
async fn run_leader_sources(controller: &ControllerState, streams: &[KeyStream]) {
    let queue = &controller.queue;
    // Reading a stream may consume its messages, so a dry run could take them away from the
    // operator that is really running.
    let is_dry_run = controller.dry_run.is_some();
    let streams = if is_dry_run { &[] } else { streams };
    tokio::join!(
        join_all(controller.polls.iter().map(|poll| poll.run(queue))),
        join_all(streams.iter().map(|stream| trigger_each(stream, queue))),
    );
}

/// Triggers a reconcile of each primary whose key `stream` yields, until the stream ends.
async fn trigger_each(stream: &KeyStream, queue: &SharedQueue) {
    let mut stream = stream.lock().await;
    while let Some(key) = stream.next().await {
        queue.update(|queue, now| queue.trigger(&key, Trigger::External, Lane::Fresh, now));
        // A stream that is always ready must not starve the other futures on this task.
        tokio::task::coop::consume_budget().await;
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("name", &self.config.name)
            .finish_non_exhaustive()
    }
}
