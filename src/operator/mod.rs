//! Runs controllers: start-up, leadership, health and shutdown.

mod admin;
mod election;
mod gauges;
mod health;
mod inspector;
mod pipeline;
mod prometheus;
mod run;
mod settings;
mod signal;

use std::{
    collections::HashSet,
    fmt,
    io::Write,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use futures::TryFutureExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use parking_lot::Mutex;

use crate::{
    controller::Pipeline,
    error::{Error, ErrorKind},
    object::Kind,
    pass::DryRun,
};
pub use health::{Health, SourceHealth, SourceState};
pub(crate) use run::Run;
pub use settings::Settings;

/// Runs controllers together. They share one watch and cache for each kind and scope, one Lease, and one readiness.
///
/// ```no_run
/// # use lapstrake::{Operator, Pipeline, Settings, prelude::*};
/// # async fn example(client: lapstrake::kube::Client, sites: Pipeline, certificates: Pipeline) -> Result<()> {
/// let mut settings = Settings::default();
/// settings.leader_elect = true;
/// Operator::new("web", client).settings(settings).controller(sites).controller(certificates).run().await?;
/// # Ok(()) }
/// ```
///
/// A clone is a handle on the same operator, for asking its [`health`](Self::health). One that has stopped can be run
/// again, with empty caches.
#[derive(Clone)]
#[must_use = "an operator does nothing until it is run"]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    pub(crate) pipelines: Vec<Pipeline>,
    pub(crate) crds: Vec<CustomResourceDefinition>,
    current: Arc<Mutex<Weak<Run>>>,
}

impl Operator {
    /// An operator with no controllers yet. `name` is the default name of its Lease.
    ///
    /// Its controllers must be for the cluster of `client`, through which their watches go. Each one's own client
    /// carries its writes.
    pub fn new(name: impl Into<String>, client: Client) -> Self {
        Self {
            name: name.into(),
            client,
            settings: Settings::default(),
            pipelines: Vec::new(),
            crds: Vec::new(),
            current: Arc::default(),
        }
    }

    /// Sets how it runs. Namespaces and concurrency that are given there replace each controller's, and a selector
    /// adds to each one's.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a controller.
    pub fn controller(mut self, pipeline: Pipeline) -> Self {
        self.pipelines.push(pipeline);
        self
    }

    /// Adds a CRD that comes with the operator, as `K::crd()` makes it, for its manifests. A controller of that kind
    /// then also has the right to write its primaries' status.
    pub fn crd(mut self, crd: CustomResourceDefinition) -> Self {
        self.crds.push(crd);
        self
    }

    pub(crate) fn crd_of(&self, kind: &Kind) -> Option<&CustomResourceDefinition> {
        self.crds
            .iter()
            .find(|crd| crd.spec.group == kind.group() && crd.spec.names.kind == kind.name())
    }

    /// Its controllers, in the order in which they were added.
    pub fn controllers(&self) -> &[Pipeline] {
        &self.pipelines
    }

    /// How it stands now.
    pub fn health(&self) -> Health {
        self.current().map(|run| run.health()).unwrap_or_default()
    }

    /// Where its [inspector](Settings::inspector) listens, while it does. This tells the port if that was given as 0.
    pub fn inspector_address(&self) -> Option<SocketAddr> {
        self.current()?.inspector.get().copied()
    }

    pub(crate) fn current(&self) -> Option<Arc<Run>> {
        self.current.lock().upgrade()
    }

    /// Fills the caches, then runs passes until SIGTERM or SIGINT, and drains those in flight.
    ///
    /// It fails if start-up does, or if a stack's `poll_ready` does. It never exits the process. With
    /// [`Settings::dry_run`] it makes a [`dry_run`](Self::dry_run), prints that to standard output, and returns.
    pub async fn run(&self) -> Result<(), Error> {
        let signal = signal::signal()
            .map_err(|error| Error::cannot(ErrorKind::Config, "listen for", "signals", error))?;
        self.run_until(signal).await
    }

    /// As [`run`](Self::run), but stops when `shutdown` completes, and leaves signals alone.
    ///
    /// Dropping the future stops it as a crash would: passes are cancelled, and the Lease is left to run out.
    pub fn run_until<F: Future<Output = ()>>(
        &self,
        shutdown: F,
    ) -> impl Future<Output = Result<(), Error>> + use<F> {
        run::run(self.clone(), shutdown).and_then(async |found| {
            let printed = found.map_or(Ok(()), |found| writeln!(std::io::stdout(), "{found}"));
            printed.map_err(|error| Error::cannot(ErrorKind::Config, "print", "the dry run", error))
        })
    }

    /// Gives each primary one pass in which the server checks every write and stores none, and says what would change.
    ///
    /// It takes no Lease, serves nothing and publishes no Event, so it can run beside the real operator.
    pub async fn dry_run(&self) -> Result<DryRun, Error> {
        let settings = Settings {
            dry_run: true,
            ..self.settings.clone()
        };
        let twin = Self {
            settings,
            current: Arc::default(),
            ..self.clone()
        };
        Ok(run::run(twin, std::future::pending())
            .await?
            .unwrap_or_default())
    }

    fn validate(&self) -> Result<(), Error> {
        let refuse = |cause: &str, remedy| {
            Err(Error::cannot(ErrorKind::Config, "run operator", &self.name, cause).remedy(remedy))
        };
        let mut names = HashSet::new();
        if let Some(twin) = self
            .pipelines
            .iter()
            .find(|pipeline| !names.insert(pipeline.name()))
        {
            return refuse(
                &format!("two of its controllers are called {:?}", twin.name()),
                "rename one",
            );
        }
        if names.is_empty() {
            return refuse(
                "it has no controller",
                "add one with `Operator::controller`",
            );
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
