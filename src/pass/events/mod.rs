//! Publishes Kubernetes Events in the background, so that they never delay or fail a reconcile.

mod series;

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use kube::runtime::events::EventType;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Context;
use crate::{error::error_chain, telemetry::truncate};
use series::Series;

/// The longest `note` that the API server accepts in an Event.
const MAX_NOTE_BYTES: usize = 1024;

/// The longest `reason` that the API server accepts in an Event.
const MAX_REASON_BYTES: usize = 128;

/// The longest `reportingController` that the API server accepts, if that name has no prefix.
const MAX_REPORTER_CHARS: usize = 63;

/// How many Events with the same type and reason one primary can publish at once.
const BURST: u32 = 10;

/// Once a primary has used up a [`BURST`], it can publish one more such Event in each period.
const REFILL_PERIOD: Duration = Duration::from_secs(60);

/// How many pairs of type and reason are tracked for one primary. Without this limit, a handler
/// that makes up a new reason each time would escape the rate limit and use ever more memory.
const MAX_TOPICS: usize = 32;

/// How many of a controller's Events can wait to be published. Further Events are dropped.
const QUEUE_CAPACITY: usize = 1024;

/// How long to wait for the API server to accept one Event.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a controller that has stopped goes on publishing the Events that are still queued.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The shortest time between two warnings that a controller's Events were not published.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Queues the Kubernetes Events of one controller, and sends them to the API server.
pub(crate) struct Publisher {
    reporter: String,
    sender: mpsc::Sender<Arc<Series>>,
    /// This is locked for as long as `publish_during` runs, which is one term of leadership.
    receiver: tokio::sync::Mutex<mpsc::Receiver<Arc<Series>>>,
    /// When we last logged that an Event was not published.
    last_warning: Mutex<Option<Instant>>,
}

/// The rate limits on one primary's Events, by type and reason. This is kept in the primary's
/// per-object state.
#[derive(Default)]
struct Topics(HashMap<(EventType, String), Topic>);

/// The state of the Events that have the same primary, type and reason.
struct Topic {
    /// The latest Event. If the next Event has the same note, it is published by raising the count
    /// of this one, and not as a new Event.
    latest: Option<Arc<Series>>,
    /// When a whole [`BURST`] will be available again. Each Event moves this time forward by one
    /// [`REFILL_PERIOD`].
    refilled_at: Instant,
}

impl Publisher {
    /// Creates the publisher for the controller called `controller`.
    pub(crate) fn new(controller: &str) -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        Self {
            reporter: reporter_for(controller),
            sender,
            receiver: receiver.into(),
            last_warning: Mutex::default(),
        }
    }

    /// Queues an Event about the primary of `cx`, unless its reason is over the rate limit.
    pub(super) fn publish(&self, cx: &Context, type_: EventType, reason: &str, note: String) {
        let topics = cx.object_state::<Mutex<Topics>>();
        let now = Instant::now();
        let reason = truncate(reason.into(), MAX_REASON_BYTES);
        let note = truncate(note, MAX_NOTE_BYTES);

        let mut topics = topics.lock();
        let Some(topic) = topics.admit(type_, &reason, now) else {
            tracing::debug!(reason, "dropping an event that is over the limit");
            return;
        };
        topic.latest.take_if(|latest| latest.note != note);
        let series = topic
            .latest
            .get_or_insert_with(|| self.new_series(cx, type_, reason, note));
        self.enqueue(series.clone());
    }

    /// Queues a new Event about the primary of `cx`. It is not rate-limited, and is never counted
    /// as a repeat of an earlier Event.
    pub(super) fn publish_unlimited(
        &self,
        cx: &Context,
        type_: EventType,
        reason: &str,
        note: String,
    ) {
        let reason = truncate(reason.into(), MAX_REASON_BYTES);
        let note = truncate(note, MAX_NOTE_BYTES);
        self.enqueue(self.new_series(cx, type_, reason, note));
    }

    fn new_series(
        &self,
        cx: &Context,
        type_: EventType,
        reason: String,
        note: String,
    ) -> Arc<Series> {
        let client = cx.pass.controller.cluster.identified_client().clone();
        let primary = cx.primary().clone();
        Arc::new(Series::new(
            client,
            self.reporter.clone(),
            primary,
            type_,
            reason,
            note,
        ))
    }

    fn enqueue(&self, series: Arc<Series>) {
        if self.sender.try_send(series).is_err() {
            self.warn("too many are waiting");
        }
    }

    /// Runs `work` and returns its result. Queued Events are published while `work` runs, and those
    /// that are left get [`FLUSH_TIMEOUT`] more after it has finished.
    pub(crate) async fn publish_during<T>(&self, work: impl Future<Output = T>) -> T {
        let work_finished = CancellationToken::new();
        let mut publishing = pin!(self.publish_until(&work_finished));
        let mut work = pin!(work);
        let result = tokio::select! {
            biased;
            result = &mut work => result,
            () = &mut publishing => return work.await,
        };
        work_finished.cancel();
        _ = timeout(FLUSH_TIMEOUT, publishing).await;
        result
    }

    /// Publishes queued Events one at a time, until `stop` is cancelled and the queue is empty.
    async fn publish_until(&self, stop: &CancellationToken) {
        let mut receiver = self.receiver.lock().await;
        loop {
            let next = tokio::select! {
                biased;
                next = receiver.recv() => next,
                () = stop.cancelled() => None,
            };
            let Some(queued) = next else {
                break;
            };
            match timeout(REQUEST_TIMEOUT, queued.send()).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => self.warn(&error_chain(&error)),
                Err(_) => self.warn("the API server did not answer"),
            }
        }
    }

    /// Logs that an Event was not published, at most once in each [`WARNING_INTERVAL`].
    fn warn(&self, cause: &str) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!(
                controller = self.reporter,
                cause,
                "an event was not published"
            );
        }
    }
}

impl Topics {
    /// Counts one Event against the rate limit for its type and reason, and returns its topic.
    /// Returns `None` if the Event is over a limit and must be dropped.
    fn admit(&mut self, type_: EventType, reason: &str, now: Instant) -> Option<&mut Topic> {
        let key = (type_, reason.to_owned());
        if self.0.len() >= MAX_TOPICS && !self.0.contains_key(&key) {
            // Forgetting a topic whose whole burst is available again lets no extra Event through.
            self.0.retain(|_, topic| topic.refilled_at > now);
            if self.0.len() >= MAX_TOPICS {
                return None;
            }
        }
        let topic = self.0.entry(key).or_insert(Topic {
            latest: None,
            refilled_at: now,
        });
        let is_burst_used_up = topic.refilled_at > now + REFILL_PERIOD * (BURST - 1);
        if is_burst_used_up {
            return None;
        }
        topic.refilled_at = topic.refilled_at.max(now) + REFILL_PERIOD;
        Some(topic)
    }
}

/// Returns the reporter that names `controller` in its Events.
///
/// The API server accepts only a `reportingController` that would be a valid label key, so other
/// characters in the controller's name are replaced with hyphens.
fn reporter_for(controller: &str) -> String {
    let sanitised: String = controller
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
        .take(MAX_REPORTER_CHARS)
        .collect();
    match sanitised.trim_matches('-') {
        "" => "operator".into(),
        name => name.into(),
    }
}
