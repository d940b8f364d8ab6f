use std::{fmt, io, pin::pin, sync::Arc, time::Duration};

use futures::future::{BoxFuture, try_join_all};
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Shared;
use crate::{Error, ErrorKind, Watch};

/// How often start-up says what it is still waiting for.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

type Dispatch =
    Box<dyn FnOnce(Arc<Shared>, CancellationToken, Duration) -> BoxFuture<'static, Result<(), Error>> + Send>;

/// A controller with its stack, ready to run.
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline {
    shared: Arc<Shared>,
    dispatch: Dispatch,
    startup_limit: Duration,
    drain_limit: Duration,
}

impl Pipeline {
    pub(super) fn new(shared: Arc<Shared>, dispatch: Dispatch) -> Self {
        Self { shared, dispatch, startup_limit: Duration::from_secs(10), drain_limit: Duration::from_secs(25) }
    }

    /// For how long start-up goes on trying a server that fails or does not answer. The default is 10 s.
    ///
    /// A refusal, or a kind that is not served, fails it at once. A slow list and "too many requests" never do.
    pub fn startup_limit(self, startup_limit: Duration) -> Self {
        Self { startup_limit, ..self }
    }

    /// How long running passes get to finish on shutdown before they are cancelled. The default is 25 s, inside the
    /// 30 s that Kubernetes gives a pod.
    pub fn drain_limit(self, drain_limit: Duration) -> Self {
        Self { drain_limit, ..self }
    }

    /// Fills the caches, then runs passes until SIGTERM or SIGINT, and drains those in flight.
    ///
    /// It fails if start-up does, or if the stack's `poll_ready` does. It never exits the process.
    pub async fn run(self) -> Result<(), Error> {
        let signal = signal().map_err(|error| Error::cannot(ErrorKind::Config, "listen for", "signals", error))?;
        self.run_until(signal).await
    }

    /// As [`run`](Self::run), but stops when `shutdown` completes, and leaves signals alone.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { shared, dispatch, startup_limit, drain_limit } = self;
        let mut shutdown = pin!(shutdown);
        // They run until this returns, so that passes still read fresh caches while they drain.
        let mut watches = JoinSet::new();
        for watch in shared.sources.all() {
            watches.spawn(watch.clone().reflect(shared.cluster.clone()));
        }
        let stop = CancellationToken::new();
        let mut running = pin!(async {
            let synced = try_join_all(shared.sources.all().map(|watch| until_synced(watch, startup_limit)));
            let Some(synced) = stop.run_until_cancelled(synced).await else { return Ok(()) };
            synced?;
            tracing::info!(controller = shared.name, "running");
            dispatch(shared.clone(), stop.clone(), drain_limit).await
        });
        let reason = tokio::select! {
            result = &mut running => return result,
            () = &mut shutdown => Ok(()),
            Some(Err(crash)) = watches.join_next() => Err(Error::cannot(ErrorKind::Panic, "run controller", &shared.name, crash)),
        };
        tracing::info!(controller = shared.name, "stopping");
        stop.cancel();
        running.await.and(reason)
    }
}

async fn until_synced(watch: &Watch, limit: Duration) -> Result<(), Error> {
    let mut contact = watch.contact();
    let mut failing_since = None;
    loop {
        let state = contact.borrow_and_update().clone();
        if state.synced {
            return Ok(());
        }
        if let Some(error) = state.failure {
            let busy = error.code() == Some(429);
            let refused = matches!(error.code(), Some(400..500)) && !busy && error.code() != Some(410);
            if failing_since.is_none() && !refused {
                tracing::warn!(%error, "starting up, and trying again");
            }
            if refused || failing_since.get_or_insert_with(Instant::now).elapsed() >= limit && !busy {
                return Err(error.duplicate());
            }
        }
        while timeout(PROGRESS_INTERVAL, contact.changed()).await.is_err() {
            tracing::warn!(watch = %watch.scope(), "still waiting for the first list");
        }
    }
}

/// Listens from now on, and not only once it is polled.
#[cfg(unix)]
fn signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { _ = interrupt.recv().await })
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").field("name", &self.shared.name).finish_non_exhaustive()
    }
}
