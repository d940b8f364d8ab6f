//! Sets the gauges that report the state of an operator's queues, watches and Lease.
//!
//! These gauges are sampled at intervals and on each scrape, and not updated as events happen.

use std::collections::HashMap;

use metrics::{Label, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use parking_lot::Mutex;

use crate::{controller::RunningController, pass::ControllerState, queue::QueueStats};

/// The gauges of one running operator.
///
/// A metrics recorder cannot drop a series. A series that no longer applies is therefore set to 0,
/// and so is every series when this value is dropped.
#[derive(Default)]
pub(super) struct Gauges {
    /// The values that the last update set.
    last: Mutex<Readings>,
}

/// The identity of one time series: the name of a gauge, and its labels.
#[derive(PartialEq, Eq, Hash)]
struct Series {
    name: &'static str,
    labels: Vec<Label>,
}

/// The value of each time series at one moment.
type Readings = HashMap<Series, f64>;

/// Gives the metrics recorder the help text of each metric that the runtime itself reports.
pub(super) fn describe() {
    describe_gauge!("lapstrake_leader", "1 while this replica may run passes.");
    describe_gauge!(
        "lapstrake_shards",
        "The number of shards, each of which needs a leader. It is 1 with no shards."
    );
    describe_gauge!(
        "lapstrake_slots_served",
        "The slots, of 256, whose primaries this replica reconciles."
    );
    describe_gauge!(
        "lapstrake_primaries",
        "Primaries that the controller knows."
    );
    describe_gauge!(
        "lapstrake_failing_primaries",
        "Primaries whose last pass failed."
    );
    describe_gauge!(
        "lapstrake_undecodable_objects",
        "Primaries that are set aside because they do not decode."
    );
    describe_gauge!(
        "lapstrake_queue_depth",
        "Primaries that are due for a pass."
    );
    describe_gauge!("lapstrake_passes_in_flight", "Passes that are running.");
    describe_gauge!(
        "lapstrake_oldest_pass_age_seconds",
        "How long the oldest running pass has run."
    );
    describe_gauge!(
        "lapstrake_cache_objects",
        "Objects in the caches of a kind."
    );
    describe_gauge!(
        "lapstrake_watches_down",
        "Watches of a kind that are unsynced or failing."
    );
    describe_gauge!(
        "lapstrake_watch_silence_seconds",
        "The longest that a watch of a kind has heard nothing from the server."
    );
    describe_histogram!(
        "lapstrake_queue_wait_seconds",
        "How long a pass's oldest trigger waited for it."
    );
    describe_counter!(
        "lapstrake_watch_restarts_total",
        "Watches that ended with an error and were started again."
    );
    describe_counter!(
        "lapstrake_api_requests_total",
        "Requests to the API server. The code is none if no answer came."
    );
    describe_counter!(
        "lapstrake_api_warnings_total",
        "Warnings that came with the API server's responses."
    );
    describe_gauge!(
        "lapstrake_api_concurrency_limit",
        "Requests that may be in flight since the API server answered 429, or 0 for any number."
    );
}

impl Gauges {
    /// Sets every gauge from the present state of the operator called `operator`. `slots` is the
    /// number of slots that this replica serves, if the replicas balance slots.
    pub(super) fn update(
        &self,
        operator: &str,
        is_leading: bool,
        shards: u32,
        slots: Option<usize>,
        controllers: &[RunningController],
    ) {
        // A scrape and the periodic update can run at the same time. The lock is held throughout,
        // so that the older readings of one cannot overwrite the newer readings of the other.
        let mut last = self.last.lock();

        let mut readings = Readings::new();
        let series = |name| Series {
            name,
            labels: vec![Label::new("operator", operator.to_owned())],
        };
        let leader = series("lapstrake_leader");
        readings.insert(leader, if is_leading { 1.0 } else { 0.0 });
        readings.insert(series("lapstrake_shards"), shards.into());
        if let Some(slots) = slots {
            // A replica whose term has run out serves nothing, even before it has noticed.
            let served = if is_leading { slots as f64 } else { 0.0 };
            readings.insert(series("lapstrake_slots_served"), served);
        }
        for controller in controllers {
            // Layers can declare an upkeep function, which keeps their own metrics up to date.
            for layer in controller.order.layers().iter() {
                layer.run_upkeep(&controller.state.name);
            }
            read_queue(&controller.state, &mut readings);
            read_watches(&controller.state, &mut readings);
        }

        for series in last.keys() {
            if !readings.contains_key(series) {
                series.set(0.0);
            }
        }
        for (series, value) in &readings {
            series.set(*value);
        }
        *last = readings;
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        for series in self.last.get_mut().keys() {
            series.set(0.0);
        }
    }
}

impl Series {
    fn set(&self, value: f64) {
        gauge!(self.name, self.labels.clone()).set(value);
    }
}

/// Adds the gauges of the controller's work queue to `readings`.
fn read_queue(controller: &ControllerState, readings: &mut Readings) {
    let stats: QueueStats = controller.queue.with(|queue, now| queue.stats(now));
    let oldest_age = stats.oldest_reconcile.as_secs_f64();
    for (name, value) in [
        ("lapstrake_primaries", stats.primaries as f64),
        ("lapstrake_failing_primaries", stats.failing as f64),
        ("lapstrake_undecodable_objects", stats.undecodable as f64),
        ("lapstrake_queue_depth", stats.due as f64),
        ("lapstrake_passes_in_flight", stats.running as f64),
        ("lapstrake_oldest_pass_age_seconds", oldest_age),
    ] {
        let labels = vec![Label::new("controller", controller.name.clone())];
        readings.insert(Series { name, labels }, value);
    }
}

/// Adds the gauges of the controller's watches to `readings`.
///
/// The watches of one kind are combined into one series. A controller can have a watch in each
/// namespace, and namespaces come and go, so a series for each watch would grow without limit.
fn read_watches(controller: &ControllerState, readings: &mut Readings) {
    for watch in controller.sources.view().all() {
        let kind = watch.scope().kind.label();
        let status = watch.status();
        let series = |name| Series {
            name,
            labels: vec![
                Label::new("controller", controller.name.clone()),
                Label::new("kind", kind.clone()),
            ],
        };

        // Adding 0 creates a counter, so that Prometheus sees its first count as an increase.
        counter!("lapstrake_watch_restarts_total", "kind" => kind.clone()).increment(0);
        counter!("lapstrake_api_warnings_total", "kind" => kind.clone()).increment(0);

        let objects = series("lapstrake_cache_objects");
        *readings.entry(objects).or_default() += watch.size() as f64;

        let watches_down = series("lapstrake_watches_down");
        let watches_down = readings.entry(watches_down).or_default();
        if !status.synced || status.failure.is_some() {
            *watches_down += 1.0;
        }

        let longest_silence = series("lapstrake_watch_silence_seconds");
        let longest_silence = readings.entry(longest_silence).or_default();
        // An optional kind that is not installed has no open watch, so its silence means nothing.
        if !status.absent {
            *longest_silence = longest_silence.max(watch.silence().as_secs_f64());
        }
    }
}
