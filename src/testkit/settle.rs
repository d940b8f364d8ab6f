//! Checks that an operator has become idle, and that reconciling again would write nothing.

use super::{Exchange, Sandbox, eventually};
use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, Run},
    queue::Trigger,
};

/// The resources that an idle operator may still write to. It publishes Events in the background,
/// renews its Lease, and checks its RBAC permissions by creating access reviews.
const BACKGROUND_RESOURCES: [&str; 3] = ["events", "leases", "selfsubjectaccessreviews"];

impl Sandbox {
    /// Asserts that a running `operator` has reached a steady state.
    ///
    /// This first waits until the operator's caches show everything in the cluster, and until no
    /// reconcile is due, running or waiting for a retry. It then reconciles every primary once
    /// more, and checks that none of those reconciles writes or fails.
    ///
    /// The operator must use this sandbox's [`client`](Self::client) or
    /// [`client_as`](Self::client_as). Writes are detected in that client, so writes through a
    /// plain `kube::Api` count too. Writes to Events and Leases do not count.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`] if the operator does not use this sandbox's client, or if
    /// one of the extra reconciles writes. It also fails with that kind after waiting 60 seconds
    /// for an operator that is not running, keeps writing, or has a failing reconcile.
    pub async fn assert_settled(&self, operator: &Operator) -> Result<(), Error> {
        let not_settled = |cause: &str| {
            let message = format!("operator {} has not settled: {cause}", operator.name);
            Error::new(ErrorKind::Testkit, message)
        };
        let run = eventually("the operator to run", || async {
            operator.current().ok_or("it is not running")
        })
        .await?;
        let quiet_since = self.wait_until_quiet(&run).await?;

        // The operator has just relisted. If no list was recorded, it uses some other client.
        let has_seen_list = self
            .requests_since(quiet_since)
            .any(|request| request.verb == "list");
        if !has_seen_list {
            let error = not_settled("its requests cannot be seen");
            return Err(error.remedy("give it `Sandbox::client`"));
        }

        for controller in run.controllers.iter() {
            let queue = &controller.state.queue;
            queue.update(|queue, now| queue.trigger_all(&Trigger::External, now));
        }
        // An outer `Err` means "not finished yet" and is retried. An inner `Err` ends the wait.
        let check = || async {
            // Idleness is checked first. In the other order, a reconcile could write and finish
            // between the two checks, and the operator would look idle with no writes.
            let idle = check_idle(&run);
            let writes = self.writes_since(quiet_since);
            if writes.is_empty() {
                idle.map(Ok)
            } else {
                Ok(Err(not_settled(&format!("another pass sent {writes:?}"))))
            }
        };
        eventually("one more pass over each primary", check).await?
    }

    /// Makes the operator relist and waits for it to become idle, repeating that until a whole
    /// round has no writes. Returns how many requests had been recorded before that last round.
    async fn wait_until_quiet(&self, run: &Run) -> Result<usize, Error> {
        // An outer `Err` asks for another round. An inner `Err` ends the wait.
        let round = || async {
            let start = self.traffic().requests().len();
            // Only a fresh list proves that no watch event is still on its way to the operator.
            run.registry.catch_up_with(tokio::time::Instant::now());
            let idle = eventually("the operator to come to rest", || async { check_idle(run) });
            if let Err(error) = idle.await {
                return Ok(Err(error));
            }
            let writes = self.writes_since(start);
            if writes.is_empty() {
                Ok(Ok(start))
            } else {
                Err(writes)
            }
        };
        eventually("the operator to stop writing", round).await?
    }

    /// Returns the operator's recorded requests, apart from the first `start` requests.
    fn requests_since(&self, start: usize) -> impl Iterator<Item = Exchange> {
        self.traffic().requests().into_iter().skip(start)
    }

    /// Returns the writes among the operator's recorded requests, apart from the first `start`
    /// requests. Writes that an idle operator makes in the background are left out.
    fn writes_since(&self, start: usize) -> Vec<Exchange> {
        self.requests_since(start)
            .filter(Exchange::is_write)
            .filter(|write| !BACKGROUND_RESOURCES.contains(&write.resource.as_str()))
            .collect()
    }
}

/// Returns `Ok` if every cache of the operator is up to date and no reconcile is due, running or
/// failing. Otherwise the `Err` says what the operator is still doing.
fn check_idle(run: &Run) -> Result<(), String> {
    for controller in run.controllers.iter().map(|running| &running.state) {
        if let Some(watch) = controller
            .sources
            .view()
            .all()
            .find(|watch| !watch.status().is_up_to_date())
        {
            return Err(format!("{watch:?} has not listed"));
        }
        // Both values are read under one lock, so that they describe the same moment.
        let (stats, has_triggers) = controller
            .queue
            .with(|queue, now| (queue.stats(now), queue.has_triggers()));
        let name = &controller.name;
        let failing = stats.failing + stats.undecodable;
        if failing > 0 {
            return Err(format!("{failing} primaries of {name} are failing"));
        }
        if has_triggers || stats.due > 0 || stats.running > 0 {
            return Err(format!("{name} has passes to run"));
        }
    }
    Ok(())
}
