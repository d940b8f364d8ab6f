//! The remembered proof: the same request, on the state that it produced last time, changes nothing.
//!
//! That holds whatever the server and its webhooks make of the request, so it needs no knowledge of any kind. Only
//! hashes are kept, and only in memory.

use std::{
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use foldhash::HashMap;
use lapstrake::{
    Error, Snapshot, Version,
    write::{Body, Write, Written},
};
use tokio::time::Instant;

/// A webhook or a CRD's defaults can change what a request comes to, with no event.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Keyed at random, so that nobody can craft a change that hashes like none.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
/// Quicker, and also seeded at random, for what only we and the primary's author choose.
static OWN_HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

#[derive(Default)]
pub(super) struct Memory(HashMap<u64, Record>);

struct Record {
    request: u64,
    /// It stands for one state only until the next list, which may find etcd restored or a schema changed.
    version: Version,
    lists: u64,
    fingerprint: u64,
    expires: Instant,
}

impl Memory {
    pub(super) fn proves_needless(
        &self,
        write: &Write,
        request: u64,
        live: &Snapshot,
        lists: u64,
    ) -> bool {
        self.0.get(&slot(write)).is_some_and(|record| {
            record.request == request
                && (record.version == *live.version() && record.lists == lists
                    || fingerprint(write, live) == Some(record.fingerprint))
        })
    }

    pub(super) fn record(
        &mut self,
        write: &Write,
        request: u64,
        written: &Written,
        lists: u64,
        now: Instant,
    ) {
        let repeatable = matches!(
            write.body(),
            Body::Apply(_) | Body::Update(_) | Body::MergePatch(_)
        );
        match written
            .snapshot()
            .filter(|_| repeatable)
            .and_then(|after| fingerprint(write, after))
        {
            Some(fingerprint) => {
                let record = Record {
                    request,
                    version: written.version().clone(),
                    lists,
                    fingerprint,
                    expires: now + LIFETIME,
                };
                self.0.insert(slot(write), record)
            }
            None => self.0.remove(&slot(write)),
        };
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.0.retain(|_, record| record.expires > now);
    }
}

/// Names what a write goes to, and as whom.
pub(super) fn slot(write: &Write) -> u64 {
    OWN_HASHER.hash_one((
        write.target().kind(),
        write.target().key(),
        write.is_status(),
        write.manager(),
    ))
}

/// Names what a write asks for.
pub(super) fn hash_request(write: &Write) -> Result<u64, Error> {
    let head = (write.body().verb(), write.is_forced());
    Ok(match (write.body(), write.live()) {
        (
            Body::Create(sent) | Body::Update(sent) | Body::Apply(sent) | Body::MergePatch(sent),
            _,
        ) => OWN_HASHER.hash_one((head, sent)),
        (Body::JsonPatch(edit), Some(live)) => {
            OWN_HASHER.hash_one((head, serde_json::to_vec(&*edit.changes(live)?).ok()))
        }
        _ => OWN_HASHER.hash_one(head),
    })
}

/// Hashes all that the write could depend on or change. That is more than our own fields: a Secret's `stringData`
/// is stored in `data`, which nobody owns.
fn fingerprint(write: &Write, object: &Snapshot) -> Option<u64> {
    let mut hasher = HASHER.build_hasher();
    object.uid().hash(&mut hasher);
    for ours in object
        .managed_fields()
        .ok()?
        .iter()
        .filter(|entry| entry.is_of(write.manager(), write.is_status()))
    {
        (&ours.operation, &ours.api_version, &ours.fields).hash(&mut hasher);
    }
    if !write.is_status() {
        object.hash_content(&mut hasher);
    }
    // A kind with no status subresource keeps its status with the rest.
    let reaches_status = match write.body() {
        Body::Apply(sent) | Body::MergePatch(sent) => sent.get("status").is_some(),
        _ => true,
    };
    if reaches_status || write.is_status() {
        object.hash_status(&mut hasher);
    }
    Some(hasher.finish())
}
