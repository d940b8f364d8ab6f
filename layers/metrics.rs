//! Counts and times reconciles, and counts their writes, through the `metrics` crate.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new()
//!     .layer(TraceLayer::new())
//!     .layer(MetricsLayer::new());
//! ```
//!
//! The layer measures only what the layers below it do, so put it near the top of the stack. With
//! the `prometheus` feature, the admin server serves the metrics at `/metrics`. Otherwise, install
//! a `metrics` recorder before the operator runs.
//!
//! Every metric has the label `controller`, and no label holds the name of an object. In the names
//! of metrics, a *pass* is one reconcile.
//!
//! - `lapstrake_passes_total` counts reconciles. Its label `outcome` is `done`, `requeue`,
//!   `skipped`, `echo`, `deferred` or `failed`. The outcome `echo` means that the reconcile was
//!   skipped because only the controller's own writes had triggered it.
//! - `lapstrake_pass_duration_seconds` is a histogram of how long reconciles took. It leaves out
//!   the outcomes `echo` and `deferred`.
//! - `lapstrake_retries_total` counts the reconciles that retried a failed reconcile.
//! - `lapstrake_triggers_total` counts the triggers with which reconciles started. Its label
//!   `trigger` is `changed`, `deleted`, `relisted`, `timer`, `external` or `overflow`.
//! - `lapstrake_writes_total` counts writes by the labels `verb`, `kind` and `outcome`. The
//!   outcome is `sent`, `skipped`, `conflicted` or `failed`.

use std::{
    sync::{Arc, OnceLock},
    task::{self, Poll},
};

use foldhash::HashMap;
use lapstrake::{
    Action, BoxError, Declaration, Kind, PassFuture, Request, Result, Stack, Trigger,
    write::{Write, ending},
};
use metrics::{Counter, Histogram, counter, describe_counter, describe_histogram, histogram};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "MetricsLayer";

const PASSES_TOTAL: &str = "lapstrake_passes_total";
const PASS_DURATION: &str = "lapstrake_pass_duration_seconds";
const RETRIES_TOTAL: &str = "lapstrake_retries_total";
const TRIGGERS_TOTAL: &str = "lapstrake_triggers_total";
const WRITES_TOTAL: &str = "lapstrake_writes_total";

/// Every value of the `outcome` label of `lapstrake_passes_total`.
const OUTCOMES: [&str; 6] = ["done", "requeue", "skipped", "echo", "deferred", "failed"];

/// Every value of the `trigger` label of `lapstrake_triggers_total`.
const TRIGGERS: [&str; 6] = [
    "changed", "deleted", "relisted", "timer", "external", "overflow",
];

/// Records metrics about reconciles and their writes.
///
/// See the [module documentation](self) for the list of metrics.
#[derive(Clone, Debug)]
pub struct MetricsLayer {
    declaration: Declaration,
}

impl MetricsLayer {
    /// Creates a layer that records metrics for every reconcile.
    pub fn new() -> Self {
        Self {
            declaration: Declaration::new(NAME),
        }
    }
}

impl Default for MetricsLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for MetricsLayer {
    type Service = Metrics<S>;

    fn layer(&self, inner: S) -> Metrics<S> {
        let meters = Arc::new(OnceLock::new());
        let upkeep_meters = meters.clone();
        // Prometheus computes no rate for a series that first appears with the value 1. The
        // controller's periodic upkeep therefore registers the series at 0, even if no reconcile
        // has run yet.
        let declaration = self.declaration.clone().upkeep(move |controller| {
            upkeep_meters.get_or_init(|| Meters::register(controller));
        });
        declaration.register();
        Metrics {
            declaration,
            meters,
            inner,
        }
    }
}

/// The service that [`MetricsLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct Metrics<S> {
    declaration: Declaration,
    /// The metric handles, which are not created until the operator runs. The program may install
    /// its recorder after it has built the stack, and a handle from before then records nothing.
    meters: Arc<OnceLock<Arc<Meters>>>,
    inner: S,
}

impl<K, S: Stack<K>> Service<Request<K>> for Metrics<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.declaration.enter(req, |req| {
            let cx = req.context().clone();
            let register = || Meters::register(cx.controller());
            let meters = self.meters.get_or_init(register).clone();
            meters.record_start(&req);
            let write_meters = meters.clone();
            cx.on_write(move |write, result| write_meters.count_write(write, ending(result)));

            let began = Instant::now();
            let reconcile = self.inner.call(req);
            async move {
                let result = reconcile.await.map_err(Into::into);
                meters.record_end(super::outcome(&cx, &result), began);
                result
            }
        })
    }
}

/// The handles of one controller's metrics. They are kept so that a reconcile does not have to
/// look up each series in the recorder.
#[derive(Debug)]
struct Meters {
    controller: Arc<str>,
    passes: CounterFamily<{ OUTCOMES.len() }>,
    triggers: CounterFamily<{ TRIGGERS.len() }>,
    retries: Counter,
    duration: Histogram,
    /// The counters of writes. The kinds that a controller writes are not known in advance, so
    /// each counter is registered on first use.
    writes: Mutex<HashMap<WriteLabels, Counter>>,
}

/// The labels that tell apart one controller's series of `lapstrake_writes_total`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct WriteLabels {
    kind: Kind,
    verb: &'static str,
    outcome: &'static str,
}

impl Meters {
    /// Describes the metrics to the installed recorder, and registers the series of `controller`.
    fn register(controller: &str) -> Arc<Self> {
        describe_counter!(PASSES_TOTAL, "Passes, by how they ended.");
        describe_histogram!(
            PASS_DURATION,
            "How long passes took, echoes and deferrals aside."
        );
        describe_counter!(RETRIES_TOTAL, "Passes that retried a failed one.");
        describe_counter!(TRIGGERS_TOTAL, "Triggers that passes were started with.");
        describe_counter!(WRITES_TOTAL, "Writes, by whether they were sent.");

        let controller: Arc<str> = controller.into();
        Arc::new(Self {
            passes: CounterFamily::register(PASSES_TOTAL, &controller, "outcome", OUTCOMES),
            triggers: CounterFamily::register(TRIGGERS_TOTAL, &controller, "trigger", TRIGGERS),
            retries: counter!(RETRIES_TOTAL, "controller" => controller.clone()),
            duration: histogram!(PASS_DURATION, "controller" => controller.clone()),
            writes: Mutex::default(),
            controller,
        })
    }

    /// Counts the triggers of a reconcile that is starting, and counts the reconcile as a retry if
    /// its timer fired after a failure.
    fn record_start<K>(&self, req: &Request<K>) {
        for trigger in req.triggers().iter() {
            self.triggers.increment(trigger.word());
        }
        let is_retry = req.context().attempt() > 0 && req.triggers().contains(&Trigger::Timer);
        // Adding 0 still updates the series, so a recorder that expires idle series keeps it.
        self.retries.increment(if is_retry { 1 } else { 0 });
    }

    /// Counts a reconcile that has ended, and records how long it took.
    fn record_end(&self, outcome: &str, began: Instant) {
        self.passes.increment(outcome);
        // Echoes and deferred reconciles do no work, so their durations would skew the histogram.
        if !matches!(outcome, "echo" | "deferred") {
            self.duration.record(began.elapsed());
        }
    }

    fn count_write(&self, write: &Write, outcome: &'static str) {
        let kind = write.target().kind();
        let verb = write.body().verb();
        let register = || {
            counter!(
                WRITES_TOTAL,
                "controller" => self.controller.clone(),
                "verb" => verb,
                "kind" => kind.name().to_owned(),
                "outcome" => outcome,
            )
        };
        let labels = WriteLabels {
            kind: kind.clone(),
            verb,
            outcome,
        };
        let mut counters = self.writes.lock();
        counters.entry(labels).or_insert_with(register).increment(1);
    }
}

/// The counters of one metric, with a counter for each of the `N` values of one label.
#[derive(Debug)]
struct CounterFamily<const N: usize> {
    by_label_value: [(&'static str, Counter); N],
}

impl<const N: usize> CounterFamily<N> {
    fn register(
        metric: &'static str,
        controller: &Arc<str>,
        label: &'static str,
        values: [&'static str; N],
    ) -> Self {
        let by_label_value = values.map(|value| {
            let counter = counter!(metric, "controller" => controller.clone(), label => value);
            (value, counter)
        });
        Self { by_label_value }
    }

    /// Adds 1 to the counter for `label_value`. A value that was not registered is not counted.
    fn increment(&self, label_value: &str) {
        for (value, counter) in &self.by_label_value {
            if *value == label_value {
                counter.increment(1);
            }
        }
    }
}
