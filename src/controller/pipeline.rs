use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::BoxStream,
};
use kube::Client;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::dispatch::{self, LeaderRun};
use crate::{
    cache::Registry,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, LabelSelector, Object, Shard},
    pass::{ControllerState, DryRunState, LeaderPermit, Publisher, Warnings},
    queue::{self, Lane, SharedQueue, Trigger},
    source::{Link, Namespaces, Notifier, Poll, PollState, Route, Sources},
    stack::{Declaration, OrderCheck, Right, Stack},
    util::Slots,
};

/// A controller with its stack, ready to run alone or in an [`Operator`](crate::Operator). Cheap to clone.
#[derive(Clone)]
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline {
    config: Arc<ControllerConfig>,
    dispatch: Arc<dyn Fn(LeaderRun) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>,
    #[cfg(feature = "testkit")]
    stack: Arc<dyn std::any::Any + Send + Sync>,
}

#[cfg(feature = "testkit")]
type Erased<K> =
    tower::util::BoxCloneService<crate::stack::Request<K>, crate::queue::Action, tower::BoxError>;

/// All that was said to a `Controller`, with its type erased.
pub(super) struct ControllerConfig {
    pub(super) name: String,
    pub(super) client: Client,
    pub(super) manager: Option<String>,
    pub(super) kind: Kind,
    pub(super) routes: Vec<Route>,
    pub(super) namespaces: Namespaces,
    pub(super) polls: Vec<Poll>,
    pub(super) notifiers: Vec<Notifier>,
    /// Locked by the run that reads them, and left where they are for the next.
    pub(super) streams: Vec<tokio::sync::Mutex<BoxStream<'static, Key>>>,
    pub(super) queue: queue::QueueConfig,
    pub(super) state: Arc<Slots>,
    pub(super) rights: Vec<Right>,
    /// What the layers declared, from the top down, if `build` saw them.
    pub(super) layers: Option<Vec<Declaration>>,
    pub(super) warnings: Arc<Warnings>,
}

impl ControllerConfig {
    pub(super) fn manager(&self) -> &str {
        self.manager.as_deref().unwrap_or(&self.name)
    }
}

/// The operator's settings that apply to each of its controllers.
pub(crate) struct Overrides {
    /// Replaces the controller's own limit on concurrent reconciles.
    pub(crate) concurrency: Option<usize>,
    /// Replaces the controller's own namespaces.
    pub(crate) namespaces: Option<Namespaces>,
    /// Narrows the primaries, in addition to the controller's own selector.
    pub(crate) selector: Option<LabelSelector>,
    pub(crate) shard: Option<Shard>,
    pub(crate) dry_run: bool,
    /// Whether reconciles are recorded for the inspector.
    pub(crate) is_inspected: bool,
}

/// A controller whose watches have been started.
#[derive(Clone)]
pub(crate) struct RunningController {
    pub(crate) state: Arc<ControllerState>,
    pub(crate) order: Arc<OrderCheck>,
}

impl Pipeline {
    pub(super) fn new<K: Object>(config: Arc<ControllerConfig>, stack: impl Stack<K>) -> Self {
        #[cfg(feature = "testkit")]
        let erased = Arc::new(Mutex::new(Erased::new(tower::ServiceExt::map_err(
            stack.clone(),
            Into::into,
        ))));
        let stack = Mutex::new(stack);
        Self {
            config,
            dispatch: Arc::new(move |leader_run| {
                dispatch::run(leader_run, stack.lock().clone()).boxed()
            }),
            #[cfg(feature = "testkit")]
            stack: erased,
        }
    }

    /// The controller's name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub(crate) fn client(&self) -> &Client {
        &self.config.client
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.config.kind
    }

    pub(crate) fn namespaces(&self) -> &Namespaces {
        &self.config.namespaces
    }

    /// What its watches take, and what it and its layers declare.
    pub(crate) fn rights(&self) -> Result<Vec<Right>, Error> {
        let layers = self.config.layers.as_ref().ok_or_else(|| {
            Error::cannot(
                ErrorKind::Config,
                "tell the rights of controller",
                self.name(),
                "its layers are hidden in a finished service",
            )
            .remedy("give the `ServiceBuilder` to `build`")
        })?;
        // With `get`, by which a write that meets a conflict finds out why.
        let watched = self
            .config
            .routes
            .iter()
            .map(|route| Right::along(route, &["get", "list", "watch"]));
        Ok(watched
            .chain(
                layers
                    .iter()
                    .flat_map(Declaration::rights)
                    .chain(&self.config.rights)
                    .cloned(),
            )
            .collect())
    }

    /// The same pipeline with one more layer on top, if its primaries are `K`s.
    #[cfg(feature = "testkit")]
    pub(crate) fn below<K: Object>(
        &self,
        layer: impl tower::Layer<Erased<K>, Service: Stack<K>>,
    ) -> Option<Self> {
        let stack = self
            .stack
            .downcast_ref::<Mutex<Erased<K>>>()?
            .lock()
            .clone();
        Some(Self::new(self.config.clone(), layer.layer(stack)))
    }

    /// Starts its watches.
    pub(crate) fn start(
        &self,
        registry: &Arc<Registry>,
        overrides: &Overrides,
    ) -> RunningController {
        let config = &self.config;
        let concurrency = overrides.concurrency.unwrap_or(config.queue.concurrency);
        let queue = Arc::new(SharedQueue::new(queue::QueueConfig {
            concurrency,
            ..config.queue
        }));
        config
            .notifiers
            .iter()
            .for_each(|notifier| notifier.attach(&queue));
        let narrow = |mut route: Route| {
            if matches!(route.link, Link::Primary) {
                route.scope.labels = route
                    .scope
                    .labels
                    .and(&overrides.selector.clone().unwrap_or_default());
                route.scope.shard = overrides.shard;
            }
            Arc::new(route)
        };
        let routes = config.routes.iter().cloned().map(narrow).collect();
        let namespaces = overrides
            .namespaces
            .clone()
            .unwrap_or_else(|| config.namespaces.clone());
        let state = Arc::new(ControllerState {
            name: config.name.clone(),
            manager: config.manager().into(),
            cluster: Cluster::new("", config.client.clone()),
            sources: Sources::start(
                config.kind.clone(),
                routes,
                namespaces,
                registry.clone(),
                queue.clone(),
            ),
            polls: config.polls.iter().cloned().map(PollState::new).collect(),
            queue,
            state: config.state.clone(),
            all_events: config.queue.all_events,
            events: Publisher::new(&config.name),
            dry_run: overrides.dry_run.then(DryRunState::default),
            is_inspected: overrides.is_inspected,
            warnings: config.warnings.clone(),
            refusal: OnceLock::new(),
            queue_wait: metrics::histogram!("lapstrake_queue_wait_seconds", "controller" => config.name.clone()),
        });
        RunningController {
            state,
            order: Arc::new(OrderCheck::new(config.layers.clone())),
        }
    }

    /// Does what only a leader does: polls, reads its streams and runs passes, until `stop` and the drain.
    pub(crate) fn lead(
        &self,
        controller: RunningController,
        permit: LeaderPermit,
        stop: CancellationToken,
        drain_limit: Duration,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let RunningController {
            state: shared,
            order,
        } = controller;
        let (config, passes) = (
            self.config.clone(),
            (self.dispatch)(LeaderRun {
                shared: shared.clone(),
                order,
                permit,
                stop,
                drain_limit,
            }),
        );
        async move {
            let polls = join_all(shared.polls.iter().map(|state| state.run(&shared.queue)));
            // Reading a stream may take its messages from the operator that is really running.
            let streams = join_all(
                config
                    .streams
                    .iter()
                    .filter(|_| shared.dry_run.is_none())
                    .map(async |stream| {
                        let mut stream = stream.lock().await;
                        while let Some(key) = stream.next().await {
                            shared.queue.update(|queue, now| {
                                queue.trigger(&key, Trigger::External, Lane::Fresh, now)
                            });
                            tokio::task::coop::consume_budget().await;
                        }
                    }),
            );
            let sources = async {
                tokio::join!(polls, streams);
                std::future::pending().await
            };
            // Sources first, so that pollers forget an earlier term before any pass reads them.
            let work = async {
                tokio::select! {
                    biased;
                    never = sources => never,
                    result = passes => result,
                }
            };
            shared.events.publish_during(work).await
        }
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("name", &self.config.name)
            .finish_non_exhaustive()
    }
}
