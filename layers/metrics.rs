//! Counts and times passes and their writes, through the `metrics` facade.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(TraceLayer::new()).layer(MetricsLayer::new());
//! ```
//!
//! It sees what the layers below it do, so put it near the top. With the `prometheus` feature the admin server has the
//! figures at `/metrics`; otherwise install a recorder before the operator runs. No label holds an object's name.
//!
//! | Metric | Labels beside `controller` |
//! |---|---|
//! | `lapstrake_passes_total` | `outcome`: `done`, `requeue`, `skipped`, `echo`, `deferred` or `failed` |
//! | `lapstrake_pass_duration_seconds` | None. Echoes and deferrals are left out |
//! | `lapstrake_retries_total` | |
//! | `lapstrake_triggers_total` | `trigger`: `changed`, `deleted`, `relisted`, `timer`, `external` or `overflow` |
//! | `lapstrake_writes_total` | `verb`, `kind`, and `outcome`: `sent`, `skipped`, `conflicted` or `failed` |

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

const OUTCOMES: [&str; 6] = ["done", "requeue", "skipped", "echo", "deferred", "failed"];
const TRIGGERS: [&str; 6] = [
    "changed", "deleted", "relisted", "timer", "external", "overflow",
];

/// Records metrics. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct MetricsLayer {
    declaration: Declaration,
}

impl MetricsLayer {
    /// A layer that records every pass.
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
        let meters = Arc::<OnceLock<Arc<Meters>>>::default();
        let early = meters.clone();
        // A series that first appears at 1 shows no rate, so all start at 0.
        let declaration = self
            .declaration
            .clone()
            .upkeep(move |controller| _ = Meters::of(&early, controller));
        declaration.register();
        Metrics {
            declaration,
            meters,
            inner,
        }
    }
}

/// The service of a [`MetricsLayer`].
#[derive(Clone, Debug)]
pub struct Metrics<S> {
    declaration: Declaration,
    meters: Arc<OnceLock<Arc<Meters>>>,
    inner: S,
}

/// Made once the operator runs, since one that is made before there is a recorder records nothing.
#[derive(Debug)]
struct Meters {
    controller: Arc<str>,
    passes: [(&'static str, Counter); 6],
    triggers: [(&'static str, Counter); 6],
    retries: Counter,
    duration: Histogram,
    writes: Mutex<HashMap<(Kind, [&'static str; 2]), Counter>>,
}

impl Meters {
    fn of<'a>(cell: &'a OnceLock<Arc<Self>>, controller: &str) -> &'a Arc<Self> {
        cell.get_or_init(|| {
            describe_counter!("lapstrake_passes_total", "Passes, by how they ended.");
            describe_histogram!("lapstrake_pass_duration_seconds", "How long passes took, echoes and deferrals aside.");
            describe_counter!("lapstrake_retries_total", "Passes that retried a failed one.");
            describe_counter!("lapstrake_triggers_total", "Triggers that passes were started with.");
            describe_counter!("lapstrake_writes_total", "Writes, by whether they were sent.");
            let controller: Arc<str> = controller.into();
            let each = |name, label, value| (value, counter!(name, "controller" => controller.clone(), label => value));
            Arc::new(Self {
                passes: OUTCOMES.map(|outcome| each("lapstrake_passes_total", "outcome", outcome)),
                triggers: TRIGGERS.map(|trigger| each("lapstrake_triggers_total", "trigger", trigger)),
                retries: counter!("lapstrake_retries_total", "controller" => controller.clone()),
                duration: histogram!("lapstrake_pass_duration_seconds", "controller" => controller.clone()),
                writes: Mutex::default(),
                controller,
            })
        })
    }

    fn count_write(&self, write: &Write, outcome: &'static str) {
        let (kind, verb) = (write.target().kind(), write.body().verb());
        let register = || {
            let (controller, kind) = (self.controller.clone(), kind.name().to_owned());
            counter!("lapstrake_writes_total", "controller" => controller, "verb" => verb, "kind" => kind, "outcome" => outcome)
        };
        self.writes
            .lock()
            .entry((kind.clone(), [verb, outcome]))
            .or_insert_with(register)
            .increment(1);
    }
}

fn count(counters: &[(&str, Counter)], word: &str) {
    counters
        .iter()
        .filter(|(other, _)| *other == word)
        .for_each(|(_, counter)| counter.increment(1));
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
            let meters = Meters::of(&self.meters, cx.controller()).clone();
            req.triggers()
                .iter()
                .for_each(|trigger| count(&meters.triggers, trigger.word()));
            meters
                .retries
                .increment((cx.attempt() > 0 && req.triggers().contains(&Trigger::Timer)).into());
            let for_writes = meters.clone();
            cx.on_write(move |write, result| for_writes.count_write(write, ending(result)));
            let (began, pass) = (Instant::now(), self.inner.call(req));
            async move {
                let result = pass.await.map_err(Into::into);
                let outcome = super::outcome(&cx, &result);
                count(&meters.passes, outcome);
                if !matches!(outcome, "echo" | "deferred") {
                    meters.duration.record(began.elapsed());
                }
                result
            }
        })
    }
}
