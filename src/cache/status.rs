//! Describes whether a watch is working, and whether its cache can be trusted.

use std::sync::Arc;

use tokio::time::Instant;

use crate::error::{Error, ErrorKind};

/// The health of one watch.
#[derive(Clone, Debug, Default)]
pub(crate) struct WatchStatus {
    /// Whether the first list has arrived.
    pub(crate) synced: bool,
    /// Whether the kind is optional and is not installed in the cluster.
    pub(crate) absent: bool,
    /// Why the last list or watch request failed. This is cleared when the watch works again.
    pub(crate) failure: Option<Arc<Error>>,
    /// Whether the server has been unreachable since the last list. The server may come back with
    /// etcd restored from a backup, and the cache would then be wrong instead of merely late.
    pub(crate) disconnected: bool,
    /// Whether the watch has ended because no controller uses it any more.
    pub(super) stopped: bool,
    /// When the watch sent its first list request.
    pub(super) first_listed_at: Option<Instant>,
    /// How many times the cache has been asked to catch up with the server by listing again.
    pub(super) catch_ups_requested: u64,
    /// How many of the requests to catch up were made before the last successful list began.
    pub(super) catch_ups_done: u64,
    /// How many times the watch's selector has become narrower, because slots were lost.
    pub(super) narrowings: u64,
}

impl WatchStatus {
    /// Returns `true` if the cache has synced, and neither a disconnection nor a request to catch
    /// up calls for another list.
    pub(crate) fn is_up_to_date(&self) -> bool {
        self.synced && !self.disconnected && self.catch_ups_done == self.catch_ups_requested
    }

    /// Returns `true` if the watch is down because its server is sick or cannot be reached. Another
    /// replica may then do better, which it would not after a refusal such as 403 Forbidden.
    pub(crate) fn has_lost_server(&self) -> bool {
        self.failure.as_ref().is_some_and(|error| {
            error.kind() == ErrorKind::Unreachable || error.code().is_some_and(|code| code >= 500)
        })
    }
}
