use std::{
    collections::HashMap,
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

use super::dispatch::{self, Shift};
use crate::{
    Cluster, Declaration, Error, ErrorKind, Key, Kind, Namespaces, Notifier, Object, Operator,
    Right, Settings, Stack, Trigger,
    dry_run::Rehearsal,
    events::Publisher,
    operator::Permit,
    queue::{self, Lane, SharedQueue},
    slots::Slots,
    source::{Claim, Link, Poll, PollState, Route, Sources},
    watch::Registry,
};

/// A controller with its stack, ready to run alone or in an [`Operator`]. Cheap to clone.
#[derive(Clone)]
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline {
    plan: Arc<Plan>,
    dispatch: Arc<dyn Fn(Shift) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>,
    #[cfg(feature = "testkit")]
    stack: Arc<dyn std::any::Any + Send + Sync>,
}

#[cfg(feature = "testkit")]
type Erased<K> = tower::util::BoxCloneService<crate::Request<K>, crate::Action, crate::BoxError>;

/// All that was said to a `Controller`, with its type erased.
pub(super) struct Plan {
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
    pub(super) queue: queue::Settings,
    pub(super) state: Arc<Slots>,
    pub(super) rights: Vec<Right>,
    /// What the layers declared, from the top down, if `build` saw them.
    pub(super) layers: Option<Vec<Declaration>>,
}

impl Plan {
    pub(super) fn manager(&self) -> &str {
        self.manager.as_deref().unwrap_or(&self.name)
    }
}

/// One run of a controller: what its passes share.
pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) manager: Arc<str>,
    pub(crate) cluster: Cluster,
    pub(crate) sources: Arc<Sources>,
    pub(crate) polls: Vec<PollState>,
    pub(crate) queue: Arc<SharedQueue>,
    pub(crate) state: Arc<Slots>,
    pub(crate) all_events: bool,
    /// Whether `build` saw the layers. If not, they are checked as passes go through them.
    pub(crate) order_checked: bool,
    /// Stops the controller, because its stack breaks a rule.
    pub(crate) refusal: OnceLock<String>,
    /// Keeps the watches of layers that `build` did not see.
    claims: Mutex<HashMap<String, Arc<Claim>>>,
    /// The layers that have declared themselves, from the top down.
    pub(crate) layers: Mutex<Vec<Declaration>>,
    pub(crate) events: Publisher,
    pub(crate) dry_run: Option<Rehearsal>,
    /// Whether passes are recorded for the inspector.
    pub(crate) is_inspected: bool,
    pub(super) queue_wait: metrics::Histogram,
}

impl Shared {
    /// Takes note of a layer that `build` did not see, and starts its watches.
    pub(crate) fn meet(&self, layer: &Declaration) -> Result<(), Error> {
        let mut layers = self.layers.lock();
        if layers.iter().all(|met| met.name() != layer.name()) {
            layers.push(layer.clone());
        }
        let mut claims = self.claims.lock();
        for (name, route) in layer.routes() {
            if !claims.contains_key(name) {
                claims.insert(
                    name.clone(),
                    self.sources.claim(name, route.clone(), &self.manager)?,
                );
            }
        }
        Ok(())
    }
}

impl Pipeline {
    pub(super) fn new<K: Object>(plan: Arc<Plan>, stack: impl Stack<K>) -> Self {
        #[cfg(feature = "testkit")]
        let erased = Arc::new(Mutex::new(Erased::new(tower::ServiceExt::map_err(
            stack.clone(),
            Into::into,
        ))));
        let stack = Mutex::new(stack);
        Self {
            plan,
            dispatch: Arc::new(move |shift| dispatch::run(shift, stack.lock().clone()).boxed()),
            #[cfg(feature = "testkit")]
            stack: erased,
        }
    }

    /// The controller's name.
    pub fn name(&self) -> &str {
        &self.plan.name
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.plan.kind
    }

    pub(crate) fn namespaces(&self) -> &Namespaces {
        &self.plan.namespaces
    }

    /// What its watches take, and what it and its layers declare.
    pub(crate) fn rights(&self) -> Result<Vec<Right>, Error> {
        let layers = self.plan.layers.as_ref().ok_or_else(|| {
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
            .plan
            .routes
            .iter()
            .map(|route| Right::along(route, &["get", "list", "watch"]));
        Ok(watched
            .chain(
                layers
                    .iter()
                    .flat_map(Declaration::rights)
                    .chain(&self.plan.rights)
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
        Some(Self::new(self.plan.clone(), layer.layer(stack)))
    }

    /// An operator with this one controller, and its name and client.
    pub fn into_operator(self) -> Operator {
        Operator::new(self.name(), self.plan.client.clone()).controller(self)
    }

    /// Runs it alone with the default settings, as [`Operator::run`] does.
    pub async fn run(self) -> Result<(), Error> {
        self.into_operator().run().await
    }

    /// Starts its watches.
    pub(crate) fn start(&self, registry: &Arc<Registry>, settings: &Settings) -> Arc<Shared> {
        let plan = &self.plan;
        let concurrency = settings.concurrency.unwrap_or(plan.queue.concurrency);
        let queue = Arc::new(SharedQueue::new(queue::Settings {
            concurrency,
            ..plan.queue
        }));
        plan.notifiers
            .iter()
            .for_each(|notifier| notifier.attach(&queue));
        let narrow = |mut route: Route| {
            if matches!(route.link, Link::Primary) {
                route.scope.labels = route
                    .scope
                    .labels
                    .and(&settings.selector.clone().unwrap_or_default());
                route.scope.shard = settings.shard;
            }
            Arc::new(route)
        };
        let routes = plan.routes.iter().cloned().map(narrow).collect();
        let namespaces = settings
            .named_namespaces()
            .unwrap_or_else(|| plan.namespaces.clone());
        Arc::new(Shared {
            name: plan.name.clone(),
            manager: plan.manager().into(),
            cluster: Cluster::new("", plan.client.clone()),
            sources: Sources::start(
                plan.kind.clone(),
                routes,
                namespaces,
                registry.clone(),
                queue.clone(),
            ),
            polls: plan.polls.iter().cloned().map(PollState::new).collect(),
            queue,
            state: plan.state.clone(),
            all_events: plan.queue.all_events,
            order_checked: plan.layers.is_some(),
            claims: Mutex::default(),
            layers: Mutex::new(plan.layers.clone().unwrap_or_default()),
            events: Publisher::new(&plan.name),
            dry_run: settings.dry_run.then(Rehearsal::default),
            is_inspected: settings.inspector.is_some(),
            queue_wait: metrics::histogram!("lapstrake_queue_wait_seconds", "controller" => plan.name.clone()),
            refusal: OnceLock::new(),
        })
    }

    /// Does what only a leader does: polls, reads its streams and runs passes, until `stop` and the drain.
    pub(crate) fn lead(
        &self,
        shared: Arc<Shared>,
        permit: Permit,
        stop: CancellationToken,
        drain_limit: Duration,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (plan, passes) = (
            self.plan.clone(),
            (self.dispatch)(Shift {
                shared: shared.clone(),
                permit,
                stop,
                drain_limit,
            }),
        );
        async move {
            let polls = join_all(shared.polls.iter().map(|state| state.run(&shared.queue)));
            // Reading a stream may take its messages from the operator that is really running.
            let streams = join_all(
                plan.streams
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
            .field("name", &self.plan.name)
            .finish_non_exhaustive()
    }
}
