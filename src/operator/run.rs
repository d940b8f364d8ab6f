//! Drives one run of an operator, from start-up to shutdown.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

#[cfg(feature = "webhook")]
use super::webhooks::Serving;
use super::{
    Health, Operator, SourceHealth, SourceState,
    admin::{self, Role},
    coordination::Coordination,
    gauges::{self, Gauges},
    lease::Sight,
    prometheus,
    sharding::Balancer,
    side_thread::SideThread,
    tasks::Supervisor,
    watchdog::Watchdog,
};
use crate::{
    cache::Registry,
    controller::{Overrides, RunningController},
    error::{Error, ErrorKind},
    object::{Cluster, Key},
    pass::{DryRun, LeaderPermit, LeaseStatus, read::OpenToReaders},
};

/// How often the gauges are updated and the Prometheus recorder's samples are drained.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The state of an operator while it is running.
pub(crate) struct Run {
    /// The name of the operator.
    pub(crate) name: String,
    /// The watches and caches that the controllers share.
    pub(crate) registry: Arc<Registry>,
    /// One entry for each of the operator's pipelines, in the same order.
    pub(crate) controllers: Vec<RunningController>,
    /// The leader tasks that this replica runs when it leads.
    pub(super) tasks: Vec<Supervisor>,
    /// The address of the inspector, which is set once the inspector is listening.
    pub(super) inspector: OnceLock<SocketAddr>,
    gauges: Gauges,
    /// The number of shards, which is 1 for an operator that is not sharded.
    shards: u32,
    pub(super) watchdog: Arc<Watchdog>,
    /// The operator's Lease, or `None` if the replicas neither elect a leader nor balance slots.
    lease: Option<LeaseHandle>,
    /// This is set if the replicas balance slots.
    pub(super) balancer: Option<Arc<Balancer>>,
    /// Whether start-up is over.
    has_started: AtomicBool,
    /// The webhook server, or `None` if the operator has no webhook or makes a dry run.
    #[cfg(feature = "webhook")]
    pub(crate) webhooks: Option<Serving>,
}

/// A read-only view of the Lease, for health reports and metrics.
struct LeaseHandle {
    key: Key,
    status: watch::Receiver<LeaseStatus>,
}

/// Runs `operator` until `shutdown` completes, a controller fails or a dry run is over.
///
/// Returns the report if the settings ask for a dry run, and `None` otherwise.
pub(super) async fn run(
    mut operator: Operator,
    shutdown: impl Future<Output = ()>,
) -> Result<Option<DryRun>, Error> {
    operator.validate()?;
    if operator.settings.dry_run {
        // A dry run is often given the settings of an operator that is running, so it must not
        // compete for that operator's ports.
        operator.settings.admin_address = None;
        operator.settings.inspector = None;
        // The report must cover every primary, so every cache has to sync.
        operator.settings.tolerant = false;
    }
    let settings = &operator.settings;
    if settings.admin_address.is_some() {
        prometheus::install();
    }
    gauges::describe();

    let cluster = Cluster::of_operator(&operator.name, operator.client.clone());
    let coordination = Coordination::new(&cluster, &operator.name, settings)?;
    let run = Run::start(&operator, cluster, coordination.as_ref())?;
    let pipelines = operator.pipelines.iter().zip(&run.controllers);
    let _readers: Vec<OpenToReaders> = pipelines
        .map(|(pipeline, controller)| pipeline.open_to_readers(controller))
        .collect();

    // The thread, the tasks and the servers stop when this function drops them.
    let side = if coordination.is_some() || settings.admin_address.is_some() {
        Some(SideThread::start()?)
    } else {
        None
    };
    let _watchdog = side
        .as_ref()
        .map(|side| side.spawn(run.watchdog.clone().run()));
    let _admin = match settings.admin_address.zip(side.as_ref()) {
        Some((address, side)) => Some(admin::serve(Role::Admin(side), address, operator.clone())?),
        None => None,
    };
    let inspector = match settings.inspector {
        Some(address) => Some(admin::serve(Role::Inspector, address, operator.clone())?),
        None => None,
    };
    if let Some(server) = &inspector {
        _ = run.inspector.set(server.address);
    }

    let stop = CancellationToken::new();
    // This future never completes, so that `work` goes on to drain after it is told to stop.
    let stop_on_shutdown = async {
        shutdown.await;
        tracing::info!(operator = operator.name, "stopping");
        stop.cancel();
        std::future::pending::<Infallible>().await
    };
    let work = run.work(&operator, coordination.zip(side.as_ref()), &stop);
    #[cfg(feature = "webhook")]
    let work = async {
        match &run.webhooks {
            Some(serving) => serving.outlast(work, &stop).await,
            None => work.await,
        }
    };
    tokio::select! {
        biased;
        result = work => result?,
        never = stop_on_shutdown => match never {},
        never = run.maintain_metrics(), if !settings.dry_run => match never {},
        never = run.maintain_watches() => match never {},
    }

    if !settings.dry_run {
        return Ok(None);
    }
    let dry_runs = run
        .controllers
        .iter()
        .filter_map(|controller| controller.state.dry_run.as_ref())
        .chain(run.tasks.iter().filter_map(|task| task.dry_run.as_deref()))
        .chain(operator.client_dry_run.as_deref());
    Ok(Some(DryRun::of(dry_runs)))
}

impl Run {
    /// Starts the watches of every controller, and records the result as the current run of
    /// `operator`. Fails with [`ErrorKind::Usage`] if the operator is running already.
    fn start(
        operator: &Operator,
        cluster: Cluster,
        coordination: Option<&Coordination>,
    ) -> Result<Arc<Self>, Error> {
        // The lock is held until the new run is stored. Otherwise two clones of the operator could
        // both find that it is not running, and both start.
        let mut current = operator.current.lock();
        if current.strong_count() > 0 {
            return Err(Error::cannot(
                ErrorKind::Usage,
                "run operator",
                &operator.name,
                "it is running already",
            ));
        }
        #[cfg(feature = "webhook")]
        let webhooks = Serving::start(operator, &cluster)?;
        let registry = Arc::new(Registry::new(cluster));
        let mut overrides = Overrides {
            sandbox: operator.sandbox.clone(),
            ..operator.settings.overrides()
        };
        overrides.is_inspected |= operator.records_passes;
        let mut controllers = Vec::new();
        for pipeline in &operator.pipelines {
            controllers.push(pipeline.start(&registry, &overrides));
        }
        let lease = coordination.map(|coordination| LeaseHandle {
            key: coordination.leases().key.clone(),
            status: coordination.lease_status(),
        });
        let balancer = match coordination {
            Some(Coordination::Balance(balancer)) => Some(balancer.clone()),
            _ => None,
        };
        let thread_use = controllers.iter().map(|running| running.thread_use.clone());
        let freeze_limit = operator.settings.lease_duration.saturating_mul(2);
        let watchdog = Arc::new(Watchdog::new(thread_use.collect(), freeze_limit));
        let tasks = operator
            .tasks
            .iter()
            .filter(|task| task.runs_in(operator.settings.shard))
            .map(|task| Supervisor::new(operator, task))
            .collect();
        let run = Arc::new(Self {
            watchdog,
            name: operator.name.clone(),
            registry,
            controllers,
            tasks,
            lease,
            balancer,
            inspector: OnceLock::new(),
            gauges: Gauges::default(),
            shards: operator.settings.shard.map_or(1, |shard| shard.count),
            has_started: AtomicBool::new(false),
            #[cfg(feature = "webhook")]
            webhooks,
        });
        if run.balancer.is_some() {
            run.drop_all_slots();
        }
        #[cfg(feature = "webhook")]
        if let Some((replicas, _)) = &operator.test_service {
            replicas.0.lock().push(Arc::downgrade(&run));
        }
        *current = Arc::downgrade(&run);
        Ok(run)
    }

    /// Waits for start-up to finish, and then reconciles until `stop` is cancelled and the running
    /// reconciles have drained. With `coordination`, it reconciles only while it has a term.
    async fn work(
        &self,
        operator: &Operator,
        mut coordination: Option<(Coordination, &SideThread)>,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let settings = &operator.settings;
        let start_up = self.start_up(settings, coordination.as_mut().map(|(chosen, _)| chosen));
        match stop.run_until_cancelled(start_up).await {
            Some(result) => result?,
            None if settings.dry_run => {
                let cause = "it was stopped before the caches were whole";
                return Err(Error::cannot(ErrorKind::Usage, "make", "a dry run", cause));
            }
            None => return Ok(()),
        }
        self.has_started.store(true, Relaxed);
        if settings.dry_run {
            return self.lead_dry_run(operator, stop).await;
        }

        tracing::info!(operator = operator.name, "running");
        let Some((coordination, side)) = coordination else {
            return self.lead(operator, LeaderPermit::default(), stop).await;
        };
        let lease_status = coordination.lease_status();
        let sources = self
            .controllers
            .iter()
            .map(|running| running.state.sources.clone());
        let sight = Sight::new(sources.collect(), self.watchdog.clone());
        // The Leases are renewed while reconciles drain.
        let drained = CancellationToken::new();
        let mut keeper = coordination.spawn(side, sight, stop.clone(), drained.clone());
        let result = tokio::select! {
            result = self.lead_each_term(operator, lease_status, stop) => result,
            // Until reconciles have drained, only a panic ends the task that keeps the Leases.
            Err(error) = &mut keeper => {
                return Err(Error::cannot(ErrorKind::Panic, "elect", "a leader", error));
            }
        };
        drained.cancel();
        _ = keeper.await;
        result
    }

    /// Reports the state of the Lease and of every controller's watches, pollers and client.
    pub(crate) fn health(&self) -> Health {
        let mut sources = Vec::new();
        for controller in &self.controllers {
            sources.extend(SourceHealth::all_of(&controller.state));
        }
        if let Some(lease) = &self.lease {
            let failure = lease.status.borrow().failure.clone();
            sources.push(SourceHealth::new(
                &self.name,
                format!("Lease {}", lease.key),
                failure.as_deref(),
                SourceState::Healthy,
            ));
        }
        if let Some(freeze) = self.watchdog.freeze() {
            sources.push(SourceHealth::new(
                &self.name,
                "its runtime".into(),
                Some(&freeze),
                SourceState::Healthy,
            ));
        }
        #[cfg(feature = "webhook")]
        if let Some(serving) = &self.webhooks {
            sources.push(serving.certificate_health(&self.name));
        }
        Health {
            running: true,
            leading: self.is_leading(),
            serves_webhooks: self.serves_webhooks(&sources),
            sources,
            tasks: self.tasks.iter().map(Supervisor::health).collect(),
        }
    }

    /// Returns `true` if start-up is over.
    #[cfg_attr(not(any(feature = "testkit", feature = "webhook")), expect(dead_code))]
    pub(crate) fn has_started(&self) -> bool {
        self.has_started.load(Relaxed)
    }

    /// Returns `true` if the Service should send reviews to this replica.
    #[cfg(feature = "webhook")]
    fn serves_webhooks(&self, sources: &[SourceHealth]) -> bool {
        let is_failing = sources.iter().any(|source| source.error.is_some());
        let serving = self.webhooks.as_ref();
        serving.is_some_and(|serving| serving.is_ready(self.has_started(), is_failing))
    }

    #[cfg(not(feature = "webhook"))]
    fn serves_webhooks(&self, _: &[SourceHealth]) -> bool {
        false
    }

    /// Returns `true` if the API server calls this operator to convert objects.
    pub(super) fn converts(&self) -> bool {
        cfg_select! {
            feature = "webhook" => self.webhooks.as_ref().is_some_and(|serving| serving.converts),
            _ => false,
        }
    }

    /// Returns `true` if this replica holds the Lease, or if leader election is off.
    fn is_leading(&self) -> bool {
        let Some(lease) = &self.lease else {
            return true;
        };
        let term = lease.status.borrow().term;
        term.is_some_and(|term| Instant::now() < term.until)
    }

    /// Sets the gauges from the present state of the queues, the watches and the Lease.
    pub(super) fn update_gauges(&self) {
        let slots = self.balancer.as_ref();
        let slots = slots.map(|balancer| balancer.serving.borrow().len());
        self.gauges.update(
            &self.name,
            self.is_leading(),
            self.shards,
            slots,
            &self.controllers,
        );
    }

    /// Updates the gauges and drains the Prometheus recorder at a fixed interval, for ever.
    async fn maintain_metrics(&self) -> Infallible {
        loop {
            self.update_gauges();
            prometheus::run_upkeep();
            sleep(UPKEEP_INTERVAL).await;
        }
    }

    /// Starts and stops each controller's watches as its namespaces and sources change.
    async fn maintain_watches(&self) -> Infallible {
        let mut tasks = Vec::new();
        for controller in &self.controllers {
            tasks.push(controller.state.sources.clone().maintain());
        }
        join_all(tasks).await;
        // An operator that only serves webhooks has no watch to maintain.
        std::future::pending().await
    }
}
