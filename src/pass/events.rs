//! Publishes Kubernetes Events beside the passes, so that no failure or delay of it can reach one.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use crate::{error::error_chain, pass::Context, telemetry::cut};

/// The server's limits.
const NOTE_BYTES: usize = 1024;
const REASON_BYTES: usize = 128;
/// One primary's events of one reason can come this many at once, and then one in each period.
const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);
/// Reasons that are made up on the spot must not escape the limit, or pile up.
const REASONS: usize = 32;
const QUEUE: usize = 1024;
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// One controller's queue of events.
pub(crate) struct Publisher {
    reporter: Reporter,
    sender: mpsc::Sender<Outgoing>,
    receiver: tokio::sync::Mutex<mpsc::Receiver<Outgoing>>,
    warned: Mutex<Option<Instant>>,
}

struct Outgoing(Recorder, Event, ObjectReference);

/// One primary's events, by type and reason.
#[derive(Default)]
struct Topics(Mutex<HashMap<(EventType, String), Topic>>);

struct Topic {
    /// A recorder folds events whatever their notes, so each new note gets a new one.
    latest: Option<(String, Recorder)>,
    /// When the whole burst is free again.
    rested: Instant,
}

impl Publisher {
    /// Queues an Event about the primary of `cx`, unless its reason is over the rate limit.
    pub(super) fn publish(&self, cx: &Context, sort: EventType, reason: &str, note: String) {
        let (publisher, topics, now) = (self, cx.object_state::<Topics>(), Instant::now());
        let (reason, note) = (cut(reason.into(), REASON_BYTES), cut(note, NOTE_BYTES));
        let (mut topics, key) = (topics.0.lock(), (sort, reason.clone()));
        if topics.len() >= REASONS && !topics.contains_key(&key) {
            topics.retain(|_, topic| topic.rested > now);
        }
        let has_room = topics.len() < REASONS || topics.contains_key(&key);
        let topic = has_room.then(|| {
            topics.entry(key).or_insert(Topic {
                latest: None,
                rested: now,
            })
        });
        let Some(topic) = topic.filter(|topic| topic.rested <= now + PERIOD * (BURST - 1)) else {
            return tracing::debug!(reason, "dropping an event that is over the limit");
        };
        topic.rested = topic.rested.max(now) + PERIOD;
        topic.latest.take_if(|(latest, _)| *latest != note);
        let (_, recorder) = topic.latest.get_or_insert_with(|| {
            (
                note.clone(),
                Recorder::new(cx.client().clone(), publisher.reporter.clone()),
            )
        });

        let primary = cx.primary();
        let regarding = ObjectReference {
            api_version: Some(primary.kind().api_version().into()),
            kind: Some(primary.kind().name().into()),
            namespace: primary.key().namespace().map(Into::into),
            name: Some(primary.key().name().into()),
            uid: primary.uid().map(Into::into),
            ..ObjectReference::default()
        };
        let event = Event {
            type_: sort,
            reason,
            note: Some(note),
            action: "Reconcile".into(),
            secondary: None,
        };
        if publisher
            .sender
            .try_send(Outgoing(recorder.clone(), event, regarding))
            .is_err()
        {
            publisher.warn("too many are waiting");
        }
    }

    pub(crate) fn new(controller: &str) -> Self {
        // The server takes only what could be the name of a label.
        let name: String = controller
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .take(63)
            .collect();
        let name = Some(name.trim_matches('-'))
            .filter(|name| !name.is_empty())
            .unwrap_or("operator");
        let (sender, receiver) = mpsc::channel(QUEUE);
        Self {
            reporter: name.into(),
            sender,
            receiver: receiver.into(),
            warned: Mutex::default(),
        }
    }

    /// Publishes, one event at a time, until `work` ends, and then for a moment more if any are left.
    pub(crate) async fn publish_during<T>(&self, work: impl Future<Output = T>) -> T {
        let ended = tokio_util::sync::CancellationToken::new();
        let mut publish = std::pin::pin!(async {
            let mut receiver = self.receiver.lock().await;
            loop {
                let next = tokio::select! {
                    biased;
                    next = receiver.recv() => next,
                    () = ended.cancelled() => None,
                };
                let Some(Outgoing(recorder, event, regarding)) = next else {
                    break;
                };
                match timeout(REQUEST_LIMIT, recorder.publish(&event, &regarding)).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => self.warn(&error_chain(&error)),
                    Err(_) => self.warn("the API server did not answer"),
                }
            }
        });
        let mut work = std::pin::pin!(work);
        let result = tokio::select! {
            biased;
            result = &mut work => result,
            () = &mut publish => return work.await,
        };
        ended.cancel();
        _ = timeout(FLUSH_LIMIT, publish).await;
        result
    }

    fn warn(&self, cause: &str) {
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= PERIOD) {
            *warned = Some(Instant::now());
            tracing::warn!(
                controller = self.reporter.controller,
                cause,
                "an event was not published"
            );
        }
    }
}
