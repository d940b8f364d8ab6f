//! Waits until an operator is able to reconcile, and decides which failures end start-up.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Run, Settings, coordination::Coordination, health::is_synced};
use crate::{
    cache::Watch,
    controller::RunningController,
    error::{Error, ErrorKind},
};

/// How often start-up checks whether the caches have synced.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What each watch adds to that interval, because each check looks at all of them.
const POLL_INTERVAL_PER_WATCH: Duration = Duration::from_micros(25);

/// How often start-up logs which watch it is still waiting for.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Part of the API server's message when it cannot convert the objects of a list.
const CONVERSION_FAILED: &str = "conversion webhook for";

impl Run {
    /// Checks the RBAC permissions on the Lease, and then waits until every cache has synced. With
    /// [`Settings::tolerant`] it does not wait for the caches.
    pub(super) async fn start_up(
        &self,
        settings: &Settings,
        coordination: Option<&mut Coordination>,
    ) -> Result<(), Error> {
        if let Some(coordination) = coordination {
            let mut budget = RetryBudget::new(settings);
            while let Err(error) = coordination.check_permissions().await {
                budget.allow_retry(&error)?;
                sleep(settings.retry_period).await;
            }
            if let Coordination::Election(election) = coordination {
                election.look_ahead().await;
            }
        }
        self.registry.begin_lists();
        if !settings.tolerant {
            self.wait_for_caches(settings).await?;
        }
        // Start-up has reported the failures of watches so far. From now on they log their own.
        self.registry.report_failures();
        Ok(())
    }

    /// Waits until every watch has completed its first list. Fails with the error of a watch if
    /// that error is not worth retrying, or if watches have kept failing for too long.
    async fn wait_for_caches(&self, settings: &Settings) -> Result<(), Error> {
        let mut budget = RetryBudget::new(settings);
        let mut last_logged = Instant::now();
        // A watch keeps showing its last error while its next list runs, and a large list may take
        // longer than the start-up limit. Each error is therefore judged only when it first shows.
        let mut last_errors = HashMap::<Watch, Arc<Error>>::new();
        loop {
            let unsynced = self.unsynced_watches();
            let Some(first) = unsynced.first() else {
                return Ok(());
            };

            let mut is_any_failing = false;
            for watch in &unsynced {
                let Some(error) = watch.status().failure else {
                    continue;
                };
                is_any_failing = true;
                let previous = last_errors.insert(watch.clone(), error.clone());
                let is_new = previous.is_none_or(|previous| !Arc::ptr_eq(&previous, &error));
                // The API server reaches our own conversion webhook only once the Service has a ready
                // pod. A restart would start that wait again.
                let awaits_us = self.converts() && error.to_string().contains(CONVERSION_FAILED);
                if is_new && !awaits_us {
                    budget.allow_retry(&error)?;
                }
            }
            if !is_any_failing {
                budget.reset();
            }

            if last_logged.elapsed() >= PROGRESS_INTERVAL {
                tracing::warn!(
                    watch = %first.scope(),
                    others = unsynced.len() - 1,
                    "still waiting for the first list"
                );
                last_logged = Instant::now();
            }
            sleep(POLL_INTERVAL + POLL_INTERVAL_PER_WATCH.mul_f64(self.watch_count() as f64)).await;
        }
    }

    fn watch_count(&self) -> usize {
        let count = |controller: &RunningController| controller.state.sources.view().all().count();
        self.controllers.iter().map(count).sum()
    }

    /// Returns the watches, of all controllers, that have not completed their first list.
    fn unsynced_watches(&self) -> Vec<Watch> {
        let mut unsynced = Vec::new();
        for controller in &self.controllers {
            let sources = &controller.state.sources;
            let awaits_namespaces = sources.awaits_namespaces();
            for watch in sources.view().all() {
                if !is_synced(watch, awaits_namespaces) {
                    unsynced.push(watch.clone());
                }
            }
        }
        unsynced
    }
}

/// Decides whether start-up tries again after an error, or gives up.
struct RetryBudget<'a> {
    settings: &'a Settings,
    /// When the present series of failures began, or `None` if nothing is failing.
    failing_since: Option<Instant>,
}

impl<'a> RetryBudget<'a> {
    fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            failing_since: None,
        }
    }

    /// Ends the present series of failures, so that the next one gets the whole start-up limit.
    fn reset(&mut self) {
        self.failing_since = None;
    }

    /// Returns `Ok` if start-up should try again after `error`, and a copy of `error` otherwise.
    ///
    /// An error that a retry would only repeat ends start-up at once. Other errors end it when they
    /// have lasted for [`Settings::startup_limit`]. That limit does not apply to 429 Too Many
    /// Requests, or to an operator with [`Settings::tolerant`].
    fn allow_retry(&mut self, error: &Error) -> Result<(), Error> {
        if is_permanent(error) {
            return Err(error.duplicate());
        }
        if self.failing_since.is_none() {
            tracing::warn!(%error, "starting up, and trying again");
        }
        let failing_since = *self.failing_since.get_or_insert_with(Instant::now);

        let is_throttled = error.code() == Some(429);
        if is_throttled || self.settings.tolerant {
            return Ok(());
        }
        if failing_since.elapsed() >= self.settings.startup_limit {
            return Err(error.duplicate());
        }
        Ok(())
    }
}

/// Returns `true` if the API server would refuse the same request again.
fn is_permanent(error: &Error) -> bool {
    if error.kind() == ErrorKind::Forbidden {
        return true;
    }
    match error.code() {
        // 410 Gone means that a paged list expired, and 429 means that the server is busy.
        Some(410 | 429) => false,
        Some(400..500) => true,
        _ => false,
    }
}
