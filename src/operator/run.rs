//! One run of an operator, from start-up to shutdown.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{OptionFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Health, Operator, Settings, SourceHealth, SourceState,
    admin::{self, Site},
    election::Election,
    gauges::{self, Gauges},
    prometheus,
};
use crate::{
    cache::{Registry, Watch},
    controller::RunningController,
    error::{Error, ErrorKind},
    object::{Cluster, Key},
    pass::{DryRun, LeaderPermit, LeaseStatus},
};

/// How often start-up looks at the watches, and how often it says what it is still waiting for.
const STARTUP_POLL: Duration = Duration::from_millis(10);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);
/// How long a standby remembers a primary that has gone, in case the leader died before its last pass.
const STANDBY_MEMORY: Duration = Duration::from_secs(300);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Run {
    pub(crate) name: String,
    pub(crate) registry: Arc<Registry>,
    pub(crate) controllers: Vec<RunningController>,
    pub(super) inspector: OnceLock<SocketAddr>,
    gauges: Gauges,
    lease: Option<(Key, watch::Receiver<LeaseStatus>)>,
}

/// Gives what it found, if it is a dry run.
pub(super) async fn run(
    mut operator: Operator,
    shutdown: impl Future<Output = ()>,
) -> Result<Option<DryRun>, Error> {
    operator.validate()?;
    if operator.settings.dry_run {
        // It may well have the settings of an operator that is running, and must cover every primary.
        let settings = &mut operator.settings;
        (
            settings.leader_elect,
            settings.tolerant,
            settings.admin_address,
            settings.inspector,
        ) = (false, false, None, None);
    }
    if operator.settings.admin_address.is_some() {
        prometheus::install();
    }
    gauges::describe();
    let (settings, cluster) = (
        &operator.settings,
        Cluster::new("", operator.client.clone()),
    );
    let mut election = settings
        .leader_elect
        .then(|| Election::new(cluster.clone(), &operator.name, settings))
        .transpose()?;
    let run = {
        let mut current = operator.current.lock();
        if current.strong_count() > 0 {
            return Err(Error::cannot(
                ErrorKind::Usage,
                "run operator",
                &operator.name,
                "it is running already",
            ));
        }
        let registry = Arc::new(Registry::new(cluster));
        let controllers = operator
            .pipelines
            .iter()
            .map(|pipeline| pipeline.start(&registry, &settings.overrides()))
            .collect();
        let lease = election
            .as_ref()
            .map(|election| (election.key.clone(), election.lease_status.subscribe()));
        let run = Arc::new(Run {
            name: operator.name.clone(),
            registry,
            controllers,
            lease,
            inspector: OnceLock::new(),
            gauges: Gauges::default(),
        });
        *current = Arc::downgrade(&run);
        run
    };
    let serve = |site, address: Option<SocketAddr>| {
        OptionFuture::from(address.map(|address| admin::serve(site, address, operator.clone())))
    };
    let _admin = serve(Site::Admin, settings.admin_address)
        .await
        .transpose()?;
    let inspector = serve(Site::Inspector, settings.inspector)
        .await
        .transpose()?;
    inspector
        .iter()
        .for_each(|server| _ = run.inspector.set(server.address));

    let stop = CancellationToken::new();
    let work = async {
        let Some(started) = stop
            .run_until_cancelled(run.start_up(settings, election.as_ref()))
            .await
        else {
            let cause = "it was stopped before the caches were whole";
            return if settings.dry_run {
                Err(Error::cannot(ErrorKind::Usage, "make", "a dry run", cause))
            } else {
                Ok(())
            };
        };
        started?;
        if settings.dry_run {
            return run.rehearse(&operator, &stop).await;
        }
        tracing::info!(operator = operator.name, "running");
        let Some(election) = &mut election else {
            return run.lead(&operator, LeaderPermit::default(), &stop).await;
        };
        let lease_status = election.lease_status.subscribe();
        // The Lease is renewed for as long as passes drain.
        let result = tokio::select! {
            result = run.lead_each_term(&operator, lease_status, &stop) => result,
            never = election.run() => match never {},
        };
        election.release().await;
        result
    };
    let on_shutdown = async {
        shutdown.await;
        tracing::info!(operator = operator.name, "stopping");
        stop.cancel();
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        biased;
        result = work => result?,
        never = on_shutdown => match never {},
        never = run.keep_up(), if !settings.dry_run => match never {},
        _ = join_all(run.controllers.iter().map(|controller| controller.state.sources.clone().maintain())) => {}
    }
    Ok(settings.dry_run.then(|| {
        DryRun::of(
            run.controllers
                .iter()
                .filter_map(|controller| controller.state.dry_run.as_ref()),
        )
    }))
}

impl Run {
    pub(crate) fn health(&self) -> Health {
        let mut sources: Vec<SourceHealth> = self
            .controllers
            .iter()
            .flat_map(|controller| SourceHealth::all_of(&controller.state))
            .collect();
        if let Some((key, lease_status)) = &self.lease {
            let failure = lease_status.borrow().failure.clone();
            sources.push(SourceHealth::new(
                &self.name,
                format!("Lease {key}"),
                failure.as_deref(),
                SourceState::Healthy,
            ));
        }
        Health {
            running: true,
            leading: self.is_leading(),
            sources,
        }
    }

    fn is_leading(&self) -> bool {
        let holds = |lease_status: &LeaseStatus| {
            lease_status
                .term
                .as_ref()
                .is_some_and(|term| Instant::now() < term.until)
        };
        self.lease
            .as_ref()
            .is_none_or(|(_, lease_status)| holds(&lease_status.borrow()))
    }

    pub(super) fn measure(&self) {
        self.gauges
            .measure(&self.name, self.is_leading(), &self.controllers);
    }

    async fn keep_up(&self) -> Infallible {
        loop {
            self.measure();
            prometheus::keep_up();
            sleep(UPKEEP_INTERVAL).await;
        }
    }

    /// Leads until every primary has had its pass.
    async fn rehearse(&self, operator: &Operator, stop: &CancellationToken) -> Result<(), Error> {
        let dry_runs = || {
            self.controllers
                .iter()
                .filter_map(|shared| Some((shared.state.dry_run.as_ref()?, &*shared.state.queue)))
        };
        dry_runs().for_each(|(dry_run, queue)| dry_run.begin(queue));
        let end = async {
            join_all(dry_runs().map(|(dry_run, queue)| dry_run.until_over(queue))).await;
            stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            result = self.lead(operator, LeaderPermit::default(), stop) => result,
            never = end => never,
        }
    }

    /// Waits for the rights on the Lease and, unless tolerant, for every cache.
    async fn start_up(
        &self,
        settings: &Settings,
        election: Option<&Election>,
    ) -> Result<(), Error> {
        let mut patience = Patience {
            settings,
            failing_since: None,
        };
        if let Some(election) = election {
            while let Err(error) = election.check_rights().await {
                patience.bear(&error)?;
                sleep(settings.retry_period).await;
            }
        }
        if !settings.tolerant {
            self.until_synced(&mut patience).await?;
        }
        self.registry.report_failures();
        Ok(())
    }

    async fn until_synced(&self, patience: &mut Patience<'_>) -> Result<(), Error> {
        // A failure stands while the next list runs, which may rightly take long, so each is weighed once.
        let (mut reported, mut borne) = (Instant::now(), HashMap::<Watch, Arc<Error>>::new());
        patience.failing_since = None;
        loop {
            // A namespace selector that has just been answered brings more watches.
            self.controllers
                .iter()
                .for_each(|controller| controller.state.sources.align());
            let views: Vec<_> = self
                .controllers
                .iter()
                .map(|controller| controller.state.sources.view())
                .collect();
            let waiting: Vec<_> = views
                .iter()
                .flat_map(|view| view.all())
                .filter(|watch| !watch.status().synced)
                .collect();
            let Some(first) = waiting.first() else {
                return Ok(());
            };
            let failures: Vec<_> = waiting
                .iter()
                .filter_map(|watch| Some((*watch, watch.status().failure?)))
                .collect();
            patience.failing_since.take_if(|_| failures.is_empty());
            for (watch, error) in failures {
                if borne
                    .insert(watch.clone(), error.clone())
                    .is_none_or(|last| !Arc::ptr_eq(&last, &error))
                {
                    patience.bear(&error)?;
                }
            }
            if reported.elapsed() >= PROGRESS_INTERVAL {
                tracing::warn!(watch = %first.scope(), others = waiting.len() - 1, "still waiting for the first list");
                reported = Instant::now();
            }
            sleep(STARTUP_POLL).await;
        }
    }

    async fn lead_each_term(
        &self,
        operator: &Operator,
        lease_status: watch::Receiver<LeaseStatus>,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        loop {
            let mut acquire = pin!(LeaderPermit::acquire(lease_status.clone()));
            let permit = loop {
                tokio::select! {
                    biased;
                    () = stop.cancelled() => return Ok(()),
                    permit = &mut acquire => break permit,
                    () = sleep(STANDBY_MEMORY) => for controller in &self.controllers {
                        controller.state.queue.with(|queue, now| queue.forget_departed(STANDBY_MEMORY, now));
                    },
                }
            };
            // The old leader's last writes may not have reached our caches.
            self.registry.catch_up();
            self.controllers
                .iter()
                .for_each(|controller| controller.state.sources.align());
            tokio::select! {
                biased;
                () = permit.lost() => tracing::warn!("the Lease was not renewed in time; running passes are cancelled"),
                result = self.lead(operator, permit.clone(), stop) => return result,
            }
        }
    }

    /// Runs every controller until `stop`, or until one fails and the rest have drained.
    async fn lead(
        &self,
        operator: &Operator,
        permit: LeaderPermit,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let start = |(pipeline, controller): (&crate::controller::Pipeline, &RunningController)| {
            pipeline
                .lead(
                    controller.clone(),
                    permit.clone(),
                    stop.clone(),
                    operator.settings.drain_limit,
                )
                .boxed()
        };
        let mut controllers: FuturesUnordered<_> = operator
            .pipelines
            .iter()
            .zip(&self.controllers)
            .map(start)
            .collect();
        let mut outcome = Ok(());
        while let Some(result) = controllers.next().await {
            stop.cancel();
            outcome = outcome.and(result);
        }
        outcome
    }
}

/// Decides which failures end start-up.
struct Patience<'a> {
    settings: &'a Settings,
    failing_since: Option<Instant>,
}

impl Patience<'_> {
    fn bear(&mut self, error: &Error) -> Result<(), Error> {
        let busy = error.code() == Some(429);
        if matches!(error.code(), Some(400..500)) && !busy && error.code() != Some(410)
            || error.kind() == ErrorKind::Forbidden
        {
            return Err(error.duplicate());
        }
        let since = *self.failing_since.get_or_insert_with(|| {
            tracing::warn!(%error, "starting up, and trying again");
            Instant::now()
        });
        let has_run_out =
            since.elapsed() >= self.settings.startup_limit && !busy && !self.settings.tolerant;
        if has_run_out {
            Err(error.duplicate())
        } else {
            Ok(())
        }
    }
}
