//! Proves a write needless from memory: sending the same request again, to the state that it
//! produced last time, changes nothing.
//!
//! That holds whatever the API server and its webhooks make of the request, so it needs no knowledge
//! of any kind of object. Only hashes are kept, and only in the operator's memory.

use std::{
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use lapstrake::{
    Snapshot, Version,
    write::{Body, Write, Written},
};
use tokio::time::Instant;

use super::last_writes::Attempt;

/// A change to a webhook or to a CRD's defaults can alter the effect of a request without any watch
/// event. The result of a request is therefore trusted only for this long.
pub(super) const LIFETIME: Duration = Duration::from_secs(3600);

/// Hashes objects, which other people can write. It is SipHash with a random key, so that nobody
/// can craft a change that leaves the hash as it was.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A request, and the state in which it left its object.
pub(super) struct Remembered {
    request: u64,
    /// The [`state_id`] of the response.
    state_id: u64,
    fingerprint: u64,
    expires: Instant,
}

impl Remembered {
    /// Returns `None` for a write that removed its object, or whose verb is not idempotent.
    pub(super) fn new(attempt: &Attempt<'_>, written: &Written, now: Instant) -> Option<Self> {
        let (Body::Apply(_) | Body::Update(_) | Body::MergePatch(_)) = attempt.write.body() else {
            return None;
        };
        Some(Self {
            request: attempt.request,
            state_id: state_id(attempt, written.version()),
            fingerprint: fingerprint(attempt.write, written.snapshot()?)?,
            expires: now + LIFETIME,
        })
    }

    /// Returns `true` if `attempt` repeats this request, and `live` is as this request left it.
    pub(super) fn proves_needless(&self, attempt: &Attempt<'_>, live: &Snapshot) -> bool {
        if self.request != attempt.request {
            return false;
        }
        let is_untouched = self.state_id == state_id(attempt, live.version());
        is_untouched || fingerprint(attempt.write, live) == Some(self.fingerprint)
    }

    pub(super) fn has_expired(&self, now: Instant) -> bool {
        self.expires <= now
    }
}

/// Hashes a resourceVersion together with the count of lists before `attempt`.
///
/// A resourceVersion identifies a state only until the next list, which may find that etcd has been
/// restored or that a CRD's defaults have changed.
fn state_id(attempt: &Attempt<'_>, version: &Version) -> u64 {
    HASHER.hash_one((version, attempt.lists))
}

/// Hashes every part of `object` that `write` could depend on or change.
///
/// Hashing only the fields that we own would not be enough. For example, the API server stores the
/// `stringData` of a Secret's patch in `data`, and a webhook may copy a field to another.
fn fingerprint(write: &Write, object: &Snapshot) -> Option<u64> {
    let mut hasher = HASHER.build_hasher();
    object.uid().hash(&mut hasher);
    for entry in object.managed_fields().ok()? {
        if entry.is_of(write.manager(), write.is_status()) {
            (&entry.operation, &entry.api_version, &entry.fields).hash(&mut hasher);
        }
    }
    if !write.is_status() {
        object.hash_content(&mut hasher);
    }
    // If a kind has no status subresource, a write to the object itself can change its status.
    let may_change_status = match write.body() {
        Body::Apply(sent) | Body::MergePatch(sent) => sent.get("status").is_some(),
        _ => true,
    };
    if may_change_status || write.is_status() {
        object.hash_status(&mut hasher);
    }
    Some(hasher.finish())
}
