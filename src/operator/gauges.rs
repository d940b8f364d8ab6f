//! The runtime's metrics that are read off its state and not counted as they happen.

use std::collections::HashMap;

use metrics::{Label, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use parking_lot::Mutex;

use crate::{controller::RunningController, queue::QueueStats};

/// The gauges that were last set. One that no longer applies goes to 0, since a recorder cannot drop it.
#[derive(Default)]
pub(super) struct Gauges(Mutex<Readings>);

type Readings = HashMap<(&'static str, Vec<Label>), f64>;

pub(super) fn describe() {
    describe_gauge!("lapstrake_leader", "1 while this replica may run passes.");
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
}

impl Gauges {
    pub(super) fn measure(
        &self,
        operator: &str,
        is_leading: bool,
        controllers: &[RunningController],
    ) {
        let mut last = self.0.lock();
        let mut readings = Readings::new();
        readings.insert(
            (
                "lapstrake_leader",
                vec![Label::new("operator", operator.to_owned())],
            ),
            f64::from(is_leading),
        );
        controllers
            .iter()
            .for_each(|controller| read(controller, &mut readings));
        last.retain(|key, _| !readings.contains_key(key));
        clear(&last);
        readings
            .iter()
            .for_each(|((name, labels), value)| gauge!(*name, labels.clone()).set(*value));
        *last = readings;
    }
}

fn read(running: &RunningController, readings: &mut Readings) {
    let controller = &running.state;
    running
        .order
        .layers()
        .iter()
        .for_each(|layer| layer.keep_up(&controller.name));
    let label = Label::new("controller", controller.name.clone());
    let QueueStats {
        primaries,
        failing,
        undecodable,
        due,
        running,
        oldest_pass,
    } = controller.queue.with(|queue, now| queue.stats(now));
    let counts = [
        ("lapstrake_primaries", primaries as f64),
        ("lapstrake_failing_primaries", failing as f64),
        ("lapstrake_undecodable_objects", undecodable as f64),
        ("lapstrake_queue_depth", due as f64),
        ("lapstrake_passes_in_flight", running as f64),
        (
            "lapstrake_oldest_pass_age_seconds",
            oldest_pass.as_secs_f64(),
        ),
    ];
    readings.extend(counts.map(|(name, value)| ((name, vec![label.clone()]), value)));

    // By kind and not by watch: a namespace is an object too, and they come and go.
    for watch in controller.sources.view().all() {
        let (kind, status) = (watch.scope().kind.label(), watch.status());
        counter!("lapstrake_watch_restarts_total", "kind" => kind.clone()).increment(0);
        let key = |name| (name, vec![label.clone(), Label::new("kind", kind.clone())]);
        *readings.entry(key("lapstrake_cache_objects")).or_default() += watch.size() as f64;
        *readings.entry(key("lapstrake_watches_down")).or_default() +=
            f64::from(!status.synced || status.failure.is_some());
        let longest = readings
            .entry(key("lapstrake_watch_silence_seconds"))
            .or_default();
        *longest = longest.max(if status.absent {
            0.0
        } else {
            watch.silence().as_secs_f64()
        });
    }
}

fn clear(readings: &Readings) {
    readings
        .keys()
        .for_each(|(name, labels)| gauge!(*name, labels.clone()).set(0));
}

impl Drop for Gauges {
    fn drop(&mut self) {
        clear(self.0.get_mut());
    }
}
