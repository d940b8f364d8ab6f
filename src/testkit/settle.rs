//! Whether an operator has come to rest, and would stay there.

use super::{Exchange, Sandbox, eventually};
use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, Run},
    queue::Trigger,
};

impl Sandbox {
    /// Waits until a running `operator` has seen all that is in the cluster and has no pass due, running or failed.
    /// Then it gives every primary one more pass, and fails if any of those writes or fails.
    ///
    /// The operator must use this sandbox's [`client`](Self::client) or [`client_as`](Self::client_as), so that writes through a bare `Api` count too.
    /// Events and the Lease do not.
    pub async fn assert_settled(&self, operator: &Operator) -> Result<(), Error> {
        let refuse = |cause: String| {
            Error::new(
                ErrorKind::Testkit,
                format!("operator {} has not settled: {cause}", operator.name),
            )
        };
        let run = eventually("the operator to run", || async {
            operator.current().ok_or("it is not running")
        })
        .await?;
        let round = || async {
            let before = self.traffic().requests().len();
            // A list is the one way to know that no event is still on its way.
            run.registry.catch_up();
            let rested = until_at_rest(&run).await;
            match self.writes_since(before) {
                writes if writes.is_empty() || rested.is_err() => Ok(rested.map(|()| before)),
                writes => Err(writes),
            }
        };
        let before = eventually("the operator to stop writing", round).await??;
        if !self
            .traffic()
            .requests()
            .iter()
            .skip(before)
            .any(|request| request.verb == "list")
        {
            return Err(
                refuse("its requests cannot be seen".into()).remedy("give it `Sandbox::client`")
            );
        }
        for controller in run.controllers.iter().map(|running| &running.state) {
            controller
                .queue
                .update(|queue, now| queue.trigger_all(&Trigger::External, now));
        }
        let ended = || async {
            // In this order, so that a pass which ends in between has its writes counted.
            match (rest(&run), self.writes_since(before)) {
                (rested, writes) if writes.is_empty() => rested.map(Ok),
                (_, writes) => Ok(Err(refuse(format!("another pass sent {writes:?}")))),
            }
        };
        eventually("one more pass over each primary", ended).await?
    }

    fn writes_since(&self, place: usize) -> Vec<Exchange> {
        let counts = |request: &Exchange| {
            request.is_write()
                && !matches!(
                    &*request.resource,
                    "events" | "leases" | "selfsubjectaccessreviews"
                )
        };
        self.traffic()
            .requests()
            .into_iter()
            .skip(place)
            .filter(counts)
            .collect()
    }
}

async fn until_at_rest(run: &Run) -> Result<(), Error> {
    eventually("the operator to come to rest", || async { rest(run) }).await
}

fn rest(run: &Run) -> Result<(), String> {
    for controller in run.controllers.iter().map(|running| &running.state) {
        if let Some(watch) = controller
            .sources
            .view()
            .all()
            .find(|watch| !watch.status().is_up_to_date())
        {
            return Err(format!("{watch:?} has not listed"));
        }
        let (stats, triggered) = controller
            .queue
            .with(|queue, now| (queue.stats(now), queue.has_triggers()));
        if stats.failing + stats.undecodable > 0 {
            return Err(format!(
                "{} primaries of {} are failing",
                stats.failing + stats.undecodable,
                controller.name
            ));
        }
        if triggered || stats.due + stats.running > 0 {
            return Err(format!("{} has passes to run", controller.name));
        }
    }
    Ok(())
}
