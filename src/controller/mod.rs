//! Puts sources, a queue and a stack together.

mod dispatch;
mod pipeline;

use std::{
    any::Any,
    collections::BTreeSet,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::FutureExt;
use kube::Client;
use tower::{Layer, ServiceBuilder};

use crate::{
    AnyObject, Context, Error, ErrorKind, Handler, HandlerFuture, Object, Source, Stack,
    cluster::Cluster,
    declaration,
    queue::{Settings, SharedQueue},
    slots::Slots,
    source::{Sources, Spec},
    write::check_manager,
};
pub use pipeline::Pipeline;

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
    name: String,
    client: Client,
    manager: Option<String>,
    primary: Source<K>,
    secondaries: Vec<Spec>,
    namespaces: Option<BTreeSet<String>>,
    settings: Settings,
    state: Slots,
}

/// What a running controller's passes share.
pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) manager: Arc<str>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) sources: Sources,
    pub(crate) queue: Arc<SharedQueue>,
    pub(crate) state: Slots,
    /// Whether `build` saw the layers. If not, they are checked as passes go through them.
    pub(crate) order_checked: bool,
    refusal: OnceLock<String>,
}

impl Shared {
    /// Stops the controller, because its stack breaks a rule.
    pub(crate) fn refuse(&self, error: &Error) {
        self.refusal.get_or_init(|| error.to_string());
    }
}

impl<K: Object> Controller<K> {
    /// A controller for every `K` in every namespace. `name` shows in logs, and is the default field manager.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        let max_interval = Duration::from_secs(10 * 60 * 60);
        Self {
            name: name.into(),
            client,
            manager: None,
            primary: Source::new(),
            secondaries: Vec::new(),
            namespaces: None,
            settings: Settings { concurrency: 16, debounce: Duration::ZERO, max_interval },
            state: Slots::default(),
        }
    }

    /// Watches and caches `S`. A change to one triggers the primaries that own it.
    pub fn owns<S: Object>(self) -> Self {
        self.watches(Source::<S>::new())
    }

    /// As [`owns`](Self::owns), for a source with options.
    pub fn watches<S: AnyObject>(mut self, source: Source<S>) -> Self {
        self.secondaries.push(source.spec);
        self
    }

    /// Indexes the primaries, as [`Source::index`] does secondaries.
    pub fn index<I>(self, name: impl Into<String>, values: impl Fn(&K) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        Self { primary: self.primary.index(name, values), ..self }
    }

    /// Watches namespaced kinds in these namespaces only, with a watch for each.
    pub fn namespaces(self, namespaces: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { namespaces: Some(namespaces.into_iter().map(Into::into).collect()), ..self }
    }

    /// Gives every pass `value`, through [`Context::state`]. There can be one of each type.
    pub fn state<T: Any + Send + Sync>(self, value: T) -> Self {
        self.state.insert(value);
        self
    }

    /// Writes as this field manager. It is stored in every object that is written, so keep it once chosen.
    pub fn field_manager(self, manager: impl Into<String>) -> Self {
        Self { manager: Some(manager.into()), ..self }
    }

    /// Runs at most this many passes at once. The default is 16.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.settings.concurrency = passes;
        self
    }

    /// Holds a triggered pass back until no trigger has come for `quiet`, or for ten times as long at most.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.settings.debounce = quiet;
        self
    }

    /// Lets no primary go longer than this without a pass, whatever the last one asked for. The default is 10 h.
    /// Each wait is cut by up to a tenth at random.
    pub fn max_interval(mut self, interval: Duration) -> Self {
        self.settings.max_interval = interval;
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
        let service = declaration::checked(|| stack.service(Handler::new(handler)))?;
        self.finish(service, true)
    }

    /// Takes a service that is already finished, usually with a [`Handler`] at the bottom.
    ///
    /// The order of its layers is checked by the first pass, and a harmful one then ends [`Pipeline::run`].
    pub fn build_service(self, service: impl Stack<K>) -> Result<Pipeline, Error> {
        self.finish(service, false)
    }

    fn finish(self, service: impl Stack<K>, order_checked: bool) -> Result<Pipeline, Error> {
        self.check()?;
        let queue = Arc::new(SharedQueue::new(self.settings));
        let shared = Arc::new(Shared {
            manager: self.manager.as_deref().unwrap_or(&self.name).into(),
            name: self.name,
            cluster: Arc::new(Cluster::new(self.client)),
            sources: Sources::new(&self.primary.spec, &self.secondaries, self.namespaces.as_ref(), &queue),
            queue,
            state: self.state,
            order_checked,
            refusal: OnceLock::new(),
        });
        Ok(Pipeline::new(
            shared,
            Box::new(|shared, stop, drain_limit| dispatch::run(shared, service, stop, drain_limit).boxed()),
        ))
    }

    fn check(&self) -> Result<(), Error> {
        check_manager(self.manager.as_deref().unwrap_or(&self.name))?;
        let refuse = |cause: &str, remedy| {
            Err(Error::cannot(ErrorKind::Config, "build controller", &self.name, cause).remedy(remedy))
        };
        if self.settings.concurrency == 0 {
            return refuse("with a concurrency of 0 no pass would run", "give 1 or more");
        }
        if self.settings.max_interval.is_zero() {
            return refuse("with a maximum interval of 0 passes would never pause", "give a longer one");
        }
        if self.namespaces.as_ref().is_some_and(BTreeSet::is_empty) {
            return refuse("its set of namespaces is empty", "name one, or leave `namespaces` out to watch them all");
        }
        let is_label = |name: &str| {
            (1..=63).contains(&name.len())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
                && name.trim_matches('-') == name
        };
        if let Some(name) = self.namespaces.iter().flatten().find(|name| !is_label(name)) {
            return refuse(
                &format!("no namespace can be called {name:?}"),
                "use up to 63 lower-case letters, digits and inner hyphens",
            );
        }
        let mut indexes = std::collections::HashSet::new();
        for spec in self.secondaries.iter().chain([&self.primary.spec]) {
            if let Some((name, _)) = spec.indexes.iter().find(|(name, _)| !indexes.insert((&spec.kind, name))) {
                return refuse(&format!("{} has two indexes called {name:?}", spec.kind), "rename one");
            }
        }
        Ok(())
    }
}

impl<K> fmt::Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller").field("name", &self.name).field("primary", &self.primary).finish_non_exhaustive()
    }
}
