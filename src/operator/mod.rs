//! Runs controllers as one process: start-up, leader election, health and shutdown.
//!
//! [`Operator`] only describes what to run. To follow a running operator, start at `run.rs`, which
//! calls `startup.rs` to wait for the caches and then `lead.rs` to reconcile.

mod admin;
mod coordination;
mod election;
mod gauges;
mod health;
mod inspector;
mod lead;
mod lease;
mod pipeline;
mod prometheus;
mod run;
mod settings;
mod sharding;
mod side_thread;
mod signal;
mod startup;
mod tasks;
mod watchdog;
#[cfg(feature = "webhook")]
mod webhooks;

use std::{
    collections::HashSet,
    fmt,
    io::Write,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use parking_lot::Mutex;

#[cfg(feature = "webhook")]
use crate::webhook::{WebhookService, Webhooks};
use crate::{
    controller::Pipeline,
    error::{Error, ErrorKind},
    object::Kind,
    pass::{DryRun, DryRunState},
    stack::Right,
};
pub use health::{Health, SourceHealth, SourceState, TaskHealth};
pub(crate) use run::Run;
pub use settings::Settings;
#[cfg(feature = "webhook")]
pub use settings::WebhookSettings;
use tasks::Task;
pub use tasks::TaskContext;
#[cfg(feature = "webhook")]
pub(crate) use webhooks::Replicas;

/// A set of controllers that run together in one process.
///
/// The controllers share one watch and one cache for each kind and scope, one Lease for leader
/// election, and one readiness probe.
///
/// ```no_run
/// # use lapstrake::{Operator, Pipeline, Settings, prelude::*};
/// # async fn example(client: Client, sites: Pipeline, certificates: Pipeline) -> Result<()> {
/// let mut settings = Settings::default();
/// settings.leader_elect = true;
/// Operator::new("web", client)
///     .settings(settings)
///     .controller(sites)
///     .controller(certificates)
///     .run()
///     .await?;
/// # Ok(()) }
/// ```
///
/// A clone is a handle on the same operator, so one task can run the operator while another asks
/// for its [`health`](Self::health). An operator that has stopped can be run again, and then starts
/// with empty caches.
#[derive(Clone)]
#[doc(alias = "Manager")]
#[must_use = "an operator does nothing until it is run"]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    pub(crate) pipelines: Vec<Pipeline>,
    pub(crate) tasks: Vec<Task>,
    /// The RBAC permissions from `Operator::uses`.
    pub(crate) rights: Vec<Right>,
    pub(crate) crds: Vec<CustomResourceDefinition>,
    #[cfg(feature = "webhook")]
    pub(crate) webhooks: Webhooks,
    /// The replicas and the name of the stand-in Service that `Sandbox::install` has put the
    /// operator behind.
    #[cfg(feature = "webhook")]
    pub(crate) test_service: Option<(Arc<Replicas>, WebhookService)>,
    /// The namespace to which `Sandbox::install` has confined the operator's primaries.
    pub(crate) sandbox: Option<String>,
    /// Whether reconciles are recorded although there is no inspector, as the fault explorer needs.
    pub(crate) records_passes: bool,
    /// What the client that `Cli` provides in a dry run would have done.
    pub(crate) client_dry_run: Option<Arc<DryRunState>>,
    /// The run that is in progress, which all clones of the operator share. The reference is weak
    /// so that the watches stop when the future that runs the operator ends or is dropped.
    current: Arc<Mutex<Weak<Run>>>,
}

impl Operator {
    /// Creates an operator that has no controllers yet. `name` is also the default name of the
    /// Lease for leader election.
    ///
    /// The watches of every controller go through `client`, so every controller must be for the
    /// cluster that `client` reaches. A controller's writes go through its own client.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        Self {
            name: name.into(),
            client,
            settings: Settings::default(),
            pipelines: Vec::new(),
            tasks: Vec::new(),
            rights: Vec::new(),
            crds: Vec::new(),
            #[cfg(feature = "webhook")]
            webhooks: Webhooks::default(),
            #[cfg(feature = "webhook")]
            test_service: None,
            sandbox: None,
            records_passes: false,
            client_dry_run: None,
            current: Arc::default(),
        }
    }

    /// Replaces the operator's settings.
    ///
    /// If `settings` gives namespaces or a concurrency, they replace those of each controller. If
    /// it gives a label selector, that applies in addition to each controller's own selector.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a controller to the operator.
    pub fn controller(mut self, pipeline: Pipeline) -> Self {
        self.pipelines.push(pipeline);
        self
    }

    /// Adds a CRD, such as the result of `K::crd()`, to the operator's
    /// [manifests](Self::manifests).
    ///
    /// If the CRD has a status subresource and a controller reconciles its kind, the manifests also
    /// grant the RBAC permission to patch that status.
    ///
    /// CRDs of one name, such as those that kube derives for two versions of a kind, are merged
    /// into one. If several versions have `storage: true` and their schemas are equal, the version
    /// that Kubernetes prefers is stored, such as `v1` rather than `v1alpha1`. If their schemas
    /// differ, or the CRDs contradict each other, [`crds`](Self::crds) and the manifests fail. For a
    /// kind that has a `Conversion`, that decides which version is stored.
    pub fn crd(mut self, crd: CustomResourceDefinition) -> Self {
        #[cfg(feature = "webhook")]
        for conversion in &mut self.webhooks.conversions {
            conversion.learn(&crd);
        }
        self.crds.push(crd);
        self
    }

    /// Returns the CRDs that were given to [`crd`](Self::crd) for any version of `kind`.
    pub(crate) fn crds_of(&self, kind: &Kind) -> impl Iterator<Item = &CustomResourceDefinition> {
        self.crds
            .iter()
            .filter(|crd| crd.spec.group == kind.group() && crd.spec.names.kind == kind.name())
    }

    /// Returns the operator's controllers, in the order in which they were added.
    pub fn controllers(&self) -> &[Pipeline] {
        &self.pipelines
    }

    /// Reports whether the operator is running and leading, and the state of each of its watches.
    #[doc(alias = "readiness", alias = "readyz")]
    pub fn health(&self) -> Health {
        self.current().map(|run| run.health()).unwrap_or_default()
    }

    /// Returns the address that the [inspector](Settings::inspector) is listening on, or `None` if
    /// it is not listening. Use this to learn the port when the settings asked for port 0.
    pub fn inspector_address(&self) -> Option<SocketAddr> {
        self.current()?.inspector.get().copied()
    }

    /// Returns the state of the running operator, or `None` if the operator is not running.
    pub(crate) fn current(&self) -> Option<Arc<Run>> {
        self.current.lock().upgrade()
    }

    /// Syncs the caches, and then reconciles until the process gets SIGTERM or SIGINT.
    ///
    /// After the signal, running reconciles get [`Settings::drain_limit`] to finish. This method
    /// never exits the process. With [`Settings::dry_run`] it makes a [`dry_run`](Self::dry_run)
    /// instead, prints the report to standard output, and returns.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Config`] if a setting is invalid, the operator has no controller and no webhook, two
    ///   controllers or two tasks have the same name, it cannot listen for signals or on an
    ///   address, or it cannot print the report of a dry run.
    /// - [`ErrorKind::Usage`] if the operator is running already, or if a dry run is stopped before
    ///   the caches have synced.
    /// - [`ErrorKind::Forbidden`] if an RBAC permission on the Lease is missing.
    /// - The error of a watch that fails during start-up, unless [`Settings::tolerant`] is set.
    ///   [`ErrorKind::Forbidden`] and [`ErrorKind::UnknownKind`] are returned at once. An API
    ///   server that is [unreachable](ErrorKind::Unreachable) or [answers 5xx](ErrorKind::Api) is
    ///   retried for [`Settings::startup_limit`] first.
    /// - [`ErrorKind::Layer`] if `poll_ready` fails in a controller's stack of layers, and
    ///   [`ErrorKind::Config`] if a reconcile finds that those layers are in a harmful order. The
    ///   other controllers drain before the error is returned.
    pub async fn run(&self) -> Result<(), Error> {
        let signal = signal::shutdown_signal()
            .map_err(|error| Error::cannot(ErrorKind::Config, "listen for", "signals", error))?;
        self.run_until(signal).await
    }

    /// Runs the operator until `shutdown` completes. Unlike [`run`](Self::run), this method
    /// installs no signal handlers.
    ///
    /// Dropping the returned future stops the operator as a crash would: running reconciles are
    /// cancelled, and the Lease is left to expire.
    ///
    /// # Errors
    ///
    /// Fails in the ways that [`run`](Self::run) lists, such as [`ErrorKind::Config`] for an
    /// invalid setting and [`ErrorKind::Forbidden`] for a missing RBAC permission.
    pub fn run_until<F: Future<Output = ()>>(
        &self,
        shutdown: F,
    ) -> impl Future<Output = Result<(), Error>> + use<F> {
        let operator = self.clone();
        async move {
            if let Some(report) = run::run(operator, shutdown).await? {
                writeln!(std::io::stdout(), "{report}").map_err(|error| {
                    Error::cannot(ErrorKind::Config, "print", "the dry run", error)
                })?;
            }
            Ok(())
        }
    }

    /// Reconciles each primary once without changing anything, and reports what would change.
    ///
    /// The API server validates every write but stores none. A dry run takes no Lease, listens on
    /// no port and publishes no Event, so it can run beside the real operator.
    ///
    /// That includes the writes through [`Context::client`](crate::Context::client). It does not
    /// include those through a client that your code has kept for itself, such as a clone of the one
    /// that the operator was built with, unless [`Cli`](crate::Cli) provided it under `--dry-run`.
    ///
    /// # Errors
    ///
    /// Fails in the ways that [`run`](Self::run) lists, such as [`ErrorKind::Config`] for an
    /// invalid setting and [`ErrorKind::Forbidden`] for a kind that may not be listed.
    /// [`Settings::tolerant`] is ignored. A reconcile that fails is not an error here, but is
    /// counted in [`DryRun::failures`].
    pub async fn dry_run(&self) -> Result<DryRun, Error> {
        let settings = Settings {
            dry_run: true,
            ..self.settings.clone()
        };
        // With a `current` of its own, the copy can run while `self` is running.
        let copy = Self {
            settings,
            current: Arc::default(),
            ..self.clone()
        };
        let report = run::run(copy, std::future::pending()).await?;
        Ok(report.unwrap_or_default())
    }

    /// Returns this operator without its admission webhooks and conversions.
    #[cfg(feature = "testkit")]
    pub(crate) fn without_webhooks(self) -> Self {
        Self {
            #[cfg(feature = "webhook")]
            webhooks: Webhooks::default(),
            ..self
        }
    }

    /// Returns `true` if the operator has a webhook to serve.
    pub(crate) fn has_webhooks(&self) -> bool {
        cfg_select! {
            feature = "webhook" => !self.webhooks.is_empty(),
            _ => false,
        }
    }

    /// Checks that the operator has controllers or webhooks, that their names differ and those of its tasks too,
    /// and that its settings are valid.
    fn validate(&self) -> Result<(), Error> {
        let refuse = |cause: &str, remedy| {
            Err(Error::cannot(ErrorKind::Config, "run operator", &self.name, cause).remedy(remedy))
        };
        #[cfg(feature = "webhook")]
        self.webhooks.check()?;
        let has_conversions = cfg_select! {
            feature = "webhook" => !self.webhooks.conversions.is_empty(),
            _ => false,
        };
        if self.pipelines.is_empty() && !self.has_webhooks() && !has_conversions {
            return refuse(
                "it has no controller",
                "add one with `Operator::controller`",
            );
        }
        let mut names = HashSet::new();
        for pipeline in &self.pipelines {
            let name = pipeline.name();
            if !names.insert(name) {
                let cause = format!("two of its controllers are called {name:?}");
                return refuse(&cause, "rename one");
            }
        }
        let mut names = HashSet::new();
        if let Some(task) = self.tasks.iter().find(|task| !names.insert(&task.name)) {
            let cause = format!("two of its tasks are called {:?}", task.name);
            return refuse(&cause, "rename one");
        }
        self.settings.check()
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator")
            .field("name", &self.name)
            .field("controllers", &self.pipelines)
            .finish_non_exhaustive()
    }
}
