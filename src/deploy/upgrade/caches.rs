//! Fills the caches that a webhook may read while the live objects are tried.

use std::sync::Arc;

use tokio::time::timeout;

use super::{Severity, UpgradeCheck};
use crate::{
    cache::{Registry, Watch},
    controller::{Overrides, RunningController},
    error::ErrorKind,
    object::Cluster,
    operator::Operator,
    pass::read::OpenToReaders,
};

/// Starts the watches of each controller that has lent out a reader, and waits for their first
/// lists. The watches stop when the result is dropped. Nothing is reconciled.
pub(super) async fn fill(
    operator: &Operator,
    cluster: &Cluster,
    report: &mut UpgradeCheck,
) -> Vec<(OpenToReaders, RunningController)> {
    let mut caches = Vec::new();
    if operator.webhooks.admissions.is_empty() {
        return caches;
    }
    let registry = Arc::new(Registry::new(cluster.clone()));
    let overrides = Overrides {
        concurrency: None,
        namespaces: operator.settings.named_namespaces(),
        selector: operator.settings.selector.clone(),
        shard: operator.settings.shard,
        balance: false,
        sandbox: operator.sandbox.clone(),
        // Readers prefer a real run, if the operator has one in progress.
        dry_run: true,
        is_inspected: false,
    };
    for pipeline in operator.controllers() {
        if pipeline.has_lent_reader() {
            let running = pipeline.start(&registry, &overrides);
            caches.push((pipeline.open_to_readers(&running), running));
        }
    }
    registry.begin_lists();

    let limit = operator.settings.startup_limit;
    let all_listed = async {
        for (_, running) in &caches {
            let view = running.state.sources.view();
            let watches: Vec<Watch> = view.all().cloned().collect();
            for watch in watches {
                await_list(&watch, report).await;
            }
        }
    };
    if timeout(limit, all_listed).await.is_err() {
        let cause = format!("the caches that webhooks may read were not filled in {limit:?}");
        report.add(Severity::Incomplete, cause);
    }
    caches
}

/// Reports a cache that cannot be filled, because a webhook may take the failed read for an answer.
async fn await_list(watch: &Watch, report: &mut UpgradeCheck) {
    let scope = watch.scope();
    match watch.until_up_to_date().await {
        Ok(()) => {}
        // A change of namespaces has replaced this watch.
        Err(error) if error.kind() == ErrorKind::Usage => {}
        Err(error) if error.kind() == ErrorKind::UnknownKind => {
            let kind = &scope.kind;
            let cause = format!(
                "{kind:?} is not served yet, so a webhook that reads its cache was given an error"
            );
            report.add(Severity::Unjudged, cause);
        }
        Err(error) => report.could_not(format!("fill the cache of {scope} for webhooks"), &error),
    }
}
