//! The requests that the machine asks for, and how they are stored in Leases.

use std::{collections::BTreeMap, time::Duration};

use http::Method;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::{Value, json};

use super::roster::{GROUP, Listing, Offer, Seat};
use crate::{
    api::Call,
    error::Error,
    object::{Key, SlotSet, Snapshot, Version},
    operator::lease::{Leases, Record, parse_shard_suffix},
};

/// The annotation that marks a Lease as a seat. It holds the name of the operator's gate.
const SEAT_OF: &str = "lapstrake.dev/replica-of";
/// The annotation that holds a replica's claims, as a [`SlotSet`] is written.
const CLAIMS: &str = "lapstrake.dev/slots";
/// The annotation that is `true` if a replica takes a share of the slots.
const AVAILABLE: &str = "lapstrake.dev/available";

/// A request about the operator's Leases. A `version` is a resourceVersion precondition, and `None`
/// in its place means that the Lease must not exist.
#[derive(Clone, Debug)]
pub(super) enum Request {
    List,
    /// Takes or renews a seat.
    WriteSeat {
        number: u32,
        version: Option<Version>,
        offer: Offer,
    },
    /// Clears the holder of a seat, which is either our own or has expired.
    Vacate {
        number: u32,
        version: Version,
    },
    TakeGate {
        version: Option<Version>,
        duration: Duration,
    },
    /// Renews the gate if the group still holds it. Replicas that do so at once do not conflict.
    RenewGate {
        duration: Duration,
    },
    ReleaseGate {
        version: Version,
    },
}

/// The response to a [`Request`] that has succeeded.
#[derive(Debug)]
pub(super) enum Answer {
    Listed(Listing),
    Written(Record),
}

/// Sends the requests of one replica.
pub(super) struct Sender {
    pub(super) leases: Leases,
    pub(super) identity: String,
    pub(super) lease_duration: Duration,
}

/// Returns the name of the seat `number` of the operator whose gate is called `gate`.
pub(super) fn seat_name(gate: &str, number: u32) -> String {
    format!("{gate}-replica-{number}")
}

impl Sender {
    pub(super) async fn send(&self, request: Request) -> Result<Answer, Error> {
        let gate = self.leases.key.name();
        let written = match request {
            Request::List => return self.list().await.map(Answer::Listed),
            Request::WriteSeat {
                number,
                version,
                offer,
            } => {
                let seat = self.seat(&self.identity, offer);
                self.write(&seat_name(gate, number), version, seat).await
            }
            Request::Vacate { number, version } => {
                let seat = self.seat("", Offer::default());
                self.write(&seat_name(gate, number), Some(version), seat)
                    .await
            }
            Request::TakeGate { version, duration } => {
                let mut lease = held_by(GROUP, duration);
                lease["spec"]["acquireTime"] = now();
                self.write(gate, version, lease).await
            }
            Request::RenewGate { duration } => self.renew_gate(duration).await,
            Request::ReleaseGate { version } => {
                let lease = held_by("", Duration::from_secs(1));
                self.write(gate, Some(version), lease).await
            }
        };
        Record::of(&written?).map(Answer::Written)
    }

    async fn list(&self) -> Result<Listing, Error> {
        let gate = self.leases.key.name();
        let mut listing = Listing::default();
        for lease in self.leases.list().await? {
            let name = lease.key().name();
            let Some(suffix) = name.strip_prefix(gate) else {
                continue;
            };
            if suffix.is_empty() {
                listing.gate = Some(Record::of(&lease)?);
            } else if parse_shard_suffix(suffix).is_some() {
                listing.shards.insert(name.into(), Record::of(&lease)?);
            } else if let Some(number) = suffix.strip_prefix("-replica-")
                && let Ok(number) = number.parse()
                && seat_name(gate, number) == name
            {
                let annotations = lease.annotations();
                if annotations.get(SEAT_OF).is_none_or(|owner| owner != gate) {
                    listing.foreign.insert(number);
                    continue;
                }
                let seat = Seat {
                    lease: Record::of(&lease)?,
                    offer: offer_in(&annotations),
                };
                listing.seats.insert(number, seat);
            }
        }
        Ok(listing)
    }

    fn seat(&self, holder: &str, offer: Offer) -> Value {
        let mut lease = held_by(holder, self.lease_duration);
        lease["metadata"]["annotations"] = json!({
            SEAT_OF: self.leases.key.name(),
            CLAIMS: offer.claims.to_string(),
            AVAILABLE: offer.is_available.to_string(),
        });
        lease
    }

    /// Merges `lease` into the Lease `name` if that is still at `version`, or creates the Lease.
    async fn write(
        &self,
        name: &str,
        version: Option<Version>,
        mut lease: Value,
    ) -> Result<Snapshot, Error> {
        let Some(version) = version else {
            lease["metadata"]["name"] = name.into();
            return self
                .call(name, Method::POST, "application/json", lease)
                .await;
        };
        lease["metadata"]["resourceVersion"] = version.as_str().into();
        let media_type = "application/merge-patch+json";
        self.call(name, Method::PATCH, media_type, lease).await
    }

    async fn renew_gate(&self, duration: Duration) -> Result<Snapshot, Error> {
        let patch = json!([
            {"op": "test", "path": "/spec/holderIdentity", "value": GROUP},
            {"op": "add", "path": "/spec/renewTime", "value": now()},
            {"op": "add", "path": "/spec/leaseDurationSeconds", "value": duration.as_secs()},
        ]);
        let gate = self.leases.key.name();
        let media_type = "application/json-patch+json";
        self.call(gate, Method::PATCH, media_type, patch).await
    }

    async fn call(
        &self,
        name: &str,
        method: Method,
        media_type: &'static str,
        body: Value,
    ) -> Result<Snapshot, Error> {
        let Leases { cluster, kind, .. } = &self.leases;
        let key = Key::new(self.leases.key.namespace(), name);
        let operation = if method == Method::POST {
            "create"
        } else {
            "patch"
        };
        let call = Call::object(operation, kind, &key);
        let mut call = call.sending(method, media_type, body.to_string().into_bytes());
        let reply = self.leases.with_timeout(cluster.send(&mut call)).await?;
        Snapshot::parse(kind, &reply.text).map_err(|error| call.unreachable(error))
    }
}

/// Reads a seat's offer. Claims that cannot be read count as claims to every slot, until the holder
/// writes them again or the seat expires.
fn offer_in(annotations: &BTreeMap<String, String>) -> Offer {
    let claims = annotations
        .get(CLAIMS)
        .and_then(|text| SlotSet::parse(text));
    Offer {
        is_available: annotations
            .get(AVAILABLE)
            .is_some_and(|text| text == "true"),
        claims: claims.unwrap_or(SlotSet::ALL),
    }
}

fn held_by(holder: &str, duration: Duration) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "spec": {
            "holderIdentity": holder,
            "leaseDurationSeconds": duration.as_secs(),
            "renewTime": now(),
        },
    })
}

/// Returns the time for people and for client-go to read. No decision here depends on it.
fn now() -> Value {
    json!(MicroTime(Timestamp::now()))
}
