//! Tracks what responses have shown and a watch has yet to deliver. A state machine with no I/O.
//!
//! The response to a write or a direct read usually arrives before the matching watch event. If a
//! relist happens in between, that event never comes. The records kept here serve two purposes:
//!
//! - They say which primaries to reconcile again after a relist. For example, we create an object,
//!   someone deletes it, and the relist shows neither change.
//! - They reveal a restore of etcd, when a list contradicts an earlier response.

#[cfg(test)]
mod tests;

use std::{
    collections::{VecDeque, hash_map::Entry},
    mem,
    sync::Arc,
};

use foldhash::HashMap;

use crate::{
    object::{Key, Snapshot, Version},
    util::table,
};

/// How many responses one watch remembers. Beyond this limit the oldest response is forgotten, and
/// the next relist triggers every primary.
const MAX_RESPONSES: usize = 4096;

/// The queue of responses keeps at least this capacity, so that ordinary traffic never reallocates.
const MIN_CAPACITY: usize = 32;

/// A callback that queues a reconcile of the primary that received a response.
pub(crate) type Waker = Arc<dyn Fn() + Send + Sync>;

/// The object states and deletions that responses have shown ahead of one watch.
pub(super) struct PendingEvents {
    /// The responses whose events are still to come, in order of arrival. That is only roughly the
    /// order of their resourceVersions, because requests run concurrently.
    responses: VecDeque<Response>,
    /// An index of `responses` by key.
    by_key: HashMap<Key, KeyResponses>,
    /// How many of `responses` have each uid. No count is zero.
    by_uid: HashMap<Arc<str>, usize>,
    /// The greatest length of `responses`.
    limit: usize,
    /// Whether `limit` has forced a response out since the last list.
    overflowed: bool,
    /// The uid at each key that a response has shown to be deleted, until the watch agrees.
    deletions: HashMap<Key, Arc<str>>,
}

/// An object as a response showed it, and the callback for the primary that made the request.
struct Response {
    object: Snapshot,
    waker: Waker,
}

/// A summary of the pending responses for one key.
///
/// Responses leave the queue oldest first, so `latest` stays correct until `count` reaches zero.
struct KeyResponses {
    latest: Snapshot,
    count: usize,
}

/// What was known to have happened before a list was requested.
///
/// A list that contradicts these facts shows that etcd was restored from a backup, even if the
/// server's resourceVersions have caught up since.
#[derive(Debug, PartialEq)]
pub(super) struct KnownHistory {
    /// The highest resourceVersion that the watch or a pending response had shown.
    pub(super) newest: Version,
    /// The uid at each key that a response had shown to be deleted.
    pub(super) deleted: HashMap<Key, Arc<str>>,
}

/// What became of the pending responses when a list arrived.
pub(super) struct Settled {
    /// The responses whose events will never come, and whose state the list does not show either.
    pub(super) missed: Vec<Snapshot>,
    /// The callbacks of all the responses that were pending.
    pub(super) wakers: Vec<Waker>,
    /// Whether `missed` and `wakers` are incomplete, because too many responses were pending.
    pub(super) overflowed: bool,
}

impl PendingEvents {
    pub(super) fn new() -> Self {
        Self::with_limit(MAX_RESPONSES)
    }

    fn with_limit(limit: usize) -> Self {
        Self {
            responses: VecDeque::new(),
            by_key: HashMap::default(),
            by_uid: HashMap::default(),
            limit,
            overflowed: false,
            deletions: HashMap::default(),
        }
    }

    /// Remembers that a response showed `object`, until the watch reaches its resourceVersion or a
    /// list arrives.
    pub(super) fn expect_event(&mut self, object: Snapshot, waker: Waker) {
        if self.responses.len() == self.limit {
            self.forget_oldest();
            self.overflowed = true;
        }
        self.by_key
            .entry(object.key().clone())
            .and_modify(|responses| {
                responses.latest = object.clone();
                responses.count += 1;
            })
            .or_insert_with(|| KeyResponses {
                latest: object.clone(),
                count: 1,
            });
        *self.by_uid.entry(object.shared_uid().clone()).or_default() += 1;
        self.responses.push_back(Response { object, waker });
    }

    /// Forgets responses, oldest first, now that the watch has delivered every event up to
    /// `version`. A response that arrived out of order stays until those before it have gone.
    pub(super) fn delivered_up_to(&mut self, version: &Version) {
        while let Some(oldest) = self.responses.front()
            && oldest.object.version() <= version
        {
            self.forget_oldest();
        }
    }

    /// Removes the oldest response from the queue and from both indexes, and gives back the memory
    /// that a burst of responses has left unused.
    fn forget_oldest(&mut self) {
        let Some(Response { object, .. }) = self.responses.pop_front() else {
            return;
        };
        if let Entry::Occupied(mut responses) = self.by_key.entry(object.key().clone()) {
            responses.get_mut().count -= 1;
            if responses.get().count == 0 {
                responses.remove();
                table::trim(&mut self.by_key);
            }
        }
        if let Entry::Occupied(mut count) = self.by_uid.entry(object.shared_uid().clone()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
                table::trim(&mut self.by_uid);
            }
        }
        // A `VecDeque` shrinks to the exact capacity that is asked for. Waiting until that halves
        // the capacity keeps the average cost of a removal constant.
        let enough = (self.responses.len() * 2).max(MIN_CAPACITY);
        if self.responses.capacity() >= enough * 2 {
            self.responses.shrink_to(enough);
        }
    }

    /// Returns the object in the pending response for `key` that arrived last.
    pub(super) fn latest(&self, key: &Key) -> Option<&Snapshot> {
        self.by_key.get(key).map(|responses| &responses.latest)
    }

    /// Remembers that a response showed the object with `uid` to be deleted. `cached` is what the
    /// cache holds at `key`.
    ///
    /// The deletion of an unknown uid is ignored, because no event might ever clear its record.
    pub(super) fn expect_deletion(&mut self, key: &Key, uid: &Arc<str>, cached: Option<&Snapshot>) {
        if self.knows(uid, cached) {
            self.deletions.insert(key.clone(), uid.clone());
        }
    }

    /// Forgets the expected deletion of `object`, if any, now that it has left the cache.
    pub(super) fn deletion_delivered(&mut self, object: &Snapshot) {
        if self.deletions.get(object.key()) == Some(object.shared_uid()) {
            self.deletions.remove(object.key());
            table::trim(&mut self.deletions);
        }
    }

    /// Returns `true` if `uid` belongs to the `cached` object or to a pending response.
    fn knows(&self, uid: &str, cached: Option<&Snapshot>) -> bool {
        cached.is_some_and(|cached| cached.uid() == uid) || self.by_uid.contains_key(uid)
    }

    /// Returns the facts that a list requested from now on must agree with. `position` is the
    /// watch's last resourceVersion.
    pub(super) fn history(&self, position: &Version) -> KnownHistory {
        let mut newest = position;
        for response in &self.responses {
            if response.object.version() > newest {
                newest = response.object.version();
            }
        }
        KnownHistory {
            newest: newest.clone(),
            deleted: self.deletions.clone(),
        }
    }

    /// Compares the pending events with a list that was read at `version`. `listed` looks up an
    /// object in that list.
    ///
    /// Responses that are newer than the list stay pending, since the next watch will deliver their
    /// events. If resourceVersions `ran_backwards`, nothing stays pending.
    pub(super) fn settle<'a>(
        &mut self,
        listed: impl Fn(&Key) -> Option<&'a Snapshot>,
        version: &Version,
        ran_backwards: bool,
    ) -> Settled {
        let before = mem::replace(self, Self::with_limit(self.limit));
        let mut settled = Settled {
            missed: Vec::new(),
            wakers: Vec::new(),
            overflowed: before.overflowed,
        };
        for Response { object, waker } in before.responses {
            settled.wakers.push(waker.clone());
            let listed_version = listed(object.key()).map(Snapshot::version);
            if object.version() > version && !ran_backwards {
                self.expect_event(object, waker);
            } else if listed_version != Some(object.version()) {
                settled.missed.push(object);
            }
        }
        if !ran_backwards {
            for (key, uid) in &before.deletions {
                self.expect_deletion(key, uid, listed(key));
            }
        }
        settled
    }
}
