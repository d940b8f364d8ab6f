//! Sends one Event, or counts it as a repeat of the Event that was sent before.

use std::time::Duration;

use k8s_openapi::{
    api::{
        core::v1::ObjectReference,
        events::v1::{Event, EventSeries},
    },
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
    runtime::events::EventType,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::object::{Target, is_dns_subdomain};

/// A repeat that comes later than this after the previous one starts a new Event, as in client-go.
const SERIES_LIFETIME: Duration = Duration::from_secs(6 * 60);

/// An Event's name starts with at most this much of its primary's name. That leaves room, within the
/// limit of 253, for a dot and 16 hexadecimal digits.
const NAME_PREFIX_BYTES: usize = 236;

/// An Event about a primary, which can be sent any number of times.
pub(super) struct Series {
    client: Client,
    reporter: String,
    primary: Target,
    type_: EventType,
    reason: String,
    pub(super) note: String,
    sent: Mutex<Option<Sent>>,
}

/// The Event object that stands for a series in the cluster.
#[derive(Clone)]
struct Sent {
    name: String,
    count: i32,
    at: Instant,
}

impl Series {
    pub(super) fn new(
        client: Client,
        reporter: String,
        primary: Target,
        type_: EventType,
        reason: String,
        note: String,
    ) -> Self {
        Self {
            client,
            reporter,
            primary,
            type_,
            reason,
            note,
            sent: Mutex::default(),
        }
    }

    /// Raises the count of the series' Event object, or creates one if there is no recent one.
    pub(super) async fn send(&self) -> kube::Result<()> {
        // Events about a cluster-scoped object belong in the namespace `default`.
        let namespace = self.primary.key().namespace().unwrap_or("default");
        let events = Api::<Event>::namespaced(self.client.clone(), namespace);
        let now = Timestamp::now();

        let previous = self.sent.lock().clone();
        if let Some(previous) = previous.filter(|sent| sent.at.elapsed() < SERIES_LIFETIME) {
            let count = previous.count.saturating_add(1);
            let series = EventSeries {
                count,
                last_observed_time: MicroTime(now),
            };
            let patch = Patch::Merge(json!({"series": series}));
            match events
                .patch(&previous.name, &PatchParams::default(), &patch)
                .await
            {
                Ok(_) => {
                    self.remember(previous.name, count);
                    return Ok(());
                }
                // The Event has expired or been deleted, so the series starts again.
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                Err(error) => return Err(error),
            }
        }

        let name = event_name(self.primary.key().name(), now);
        events
            .create(&PostParams::default(), &self.to_event(&name, now))
            .await?;
        self.remember(name, 1);
        Ok(())
    }

    fn remember(&self, name: String, count: i32) {
        *self.sent.lock() = Some(Sent {
            name,
            count,
            at: Instant::now(),
        });
    }

    fn to_event(&self, name: &str, now: Timestamp) -> Event {
        let kind = self.primary.kind();
        let key = self.primary.key();
        let type_ = match self.type_ {
            EventType::Normal => "Normal",
            EventType::Warning => "Warning",
        };
        Event {
            metadata: ObjectMeta {
                name: Some(name.into()),
                ..ObjectMeta::default()
            },
            action: Some("Reconcile".into()),
            event_time: Some(MicroTime(now)),
            note: Some(self.note.clone()),
            reason: Some(self.reason.clone()),
            regarding: Some(ObjectReference {
                api_version: Some(kind.api_version().into()),
                kind: Some(kind.name().into()),
                namespace: key.namespace().map(Into::into),
                name: Some(key.name().into()),
                uid: self.primary.uid().map(Into::into),
                ..ObjectReference::default()
            }),
            reporting_controller: Some(self.reporter.clone()),
            reporting_instance: Some(self.reporter.clone()),
            type_: Some(type_.into()),
            ..Event::default()
        }
    }
}

/// Returns a name for an Event about the object called `primary`.
///
/// An Event's name must be a DNS subdomain. The name of a primary need not be one, as the
/// ClusterRole `system:viewer` shows, and it may take all of the 253 characters that are allowed.
fn event_name(primary: &str, now: Timestamp) -> String {
    let time = now.as_nanosecond();
    let plain = format!("{primary}.{time:x}");
    if is_dns_subdomain(&plain) {
        return plain;
    }
    let prefix: String = primary
        .chars()
        .map(|c| {
            if c.is_ascii_alphanumeric() {
                c.to_ascii_lowercase()
            } else {
                '-'
            }
        })
        .take(NAME_PREFIX_BYTES)
        .collect();
    match prefix.trim_matches('-') {
        "" => format!("{time:x}"),
        prefix => format!("{prefix}.{time:x}"),
    }
}
