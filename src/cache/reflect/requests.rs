//! Makes a single list or watch request, and applies the response to the cache.

use std::{io, time::Duration};

use futures::TryStreamExt;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt},
    time::{Instant, timeout},
};
use tokio_util::io::StreamReader;

use crate::{
    api::Call,
    cache::{Listing, Watch},
    error::{Error, ErrorKind, error_chain},
    object::{Cluster, Received, Snapshot, Version},
};

/// The most that is read of one watch event, which bounds the memory that an event can take.
///
/// [`Snapshot`] has a lower limit of its own. An object between the two limits is read, and is then
/// skipped as undecodable.
const MAX_EVENT_BYTES: u64 = 256 << 20;
/// The capacity to which the line buffer shrinks after a large event.
const USUAL_EVENT_BYTES: usize = 32 << 10;
/// How kube-apiserver begins the events that can carry the same object as the response to a write.
/// An event that is spelt differently is still handled, but cannot use the parse cache.
const WRITE_EVENT_PREFIXES: [&str; 2] = [
    r#"{"type":"MODIFIED","object":"#,
    r#"{"type":"ADDED","object":"#,
];
/// How long a watch may stay open past its `timeoutSeconds` before the connection counts as dead.
const TIMEOUT_GRACE: Duration = Duration::from_secs(15);

/// One line of the response to a watch request.
#[derive(Deserialize)]
struct Event<'a> {
    r#type: EventType,
    #[serde(borrow)]
    object: Received<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Watch {
    /// Lists the objects, and replaces the cache's contents with them.
    ///
    /// Returns `false`, and empties the cache, if the kind is optional and is not installed.
    pub(super) async fn list(&self, cluster: &Cluster, paged: bool) -> Result<bool, Error> {
        let history = self.0.store.read().history();
        let is_optional = self.scope().recheck.is_some();
        let slots = self.0.store.read().slots.wanted;
        let new_listing = || Listing {
            slots,
            ..Listing::default()
        };
        let mut listed = new_listing();
        match self.fetch_list(cluster, paged, &mut listed).await {
            Ok(version) => self.apply_list(listed, Some(version), &history),
            Err(error) if is_optional && error.kind() == ErrorKind::UnknownKind => {
                // A gateway that has lost its route also answers 404, but does so for every kind.
                // Before emptying the cache, check that a kind which always exists is still served.
                if !self.status().absent {
                    cluster.discover_uncached("v1", "Namespace").await?;
                }
                self.apply_list(new_listing(), None, &history);
            }
            Err(error) => return Err(error),
        }
        self.record_contact();
        Ok(!self.status().absent)
    }

    /// Reads every object in the watch's scope into `listed`, in the form in which it is cached,
    /// and returns the list's resourceVersion.
    async fn fetch_list(
        &self,
        cluster: &Cluster,
        paged: bool,
        listed: &mut Listing,
    ) -> Result<Version, Error> {
        let scope = self.scope();
        // Discovery needs no RBAC permission. A list of a missing kind could be refused with 403
        // before the server ever said that the kind does not exist.
        if scope.recheck.is_some() {
            cluster
                .discover_uncached(scope.kind.api_version(), scope.kind.name())
                .await?;
        }
        let slots = listed.slots;
        let collect = |object: Snapshot| {
            if let Some(division) = &scope.division
                && division.is_mislabelled(&object, slots)
            {
                listed
                    .mislabelled
                    .insert(object.key().clone(), object.clone());
            }
            if !scope.is_in_shard(&object) || !scope.is_in_slots(&object, slots) {
                return;
            }
            let object = scope.reduce(object);
            // Reusing unchanged objects saves a relist from holding two copies of the whole cache.
            let object = match self.get(object.key()) {
                Some(cached) if cached.is_same_as(&object) => cached,
                _ => object,
            };
            listed.objects.insert(object.key().clone(), object);
        };
        let request = || scope.call_in_slots("list", slots);
        cluster.list(&scope.kind, request, paged, collect).await
    }

    /// Watches from the last resourceVersion, and applies events until the server ends the request.
    ///
    /// `opened_at` is set when the server accepts the request, so that the caller has that time
    /// even if the watch fails later.
    pub(super) async fn follow(
        &self,
        cluster: &Cluster,
        opened_at: &mut Option<Instant>,
    ) -> Result<(), Error> {
        // The time limit is random, so that watches which start together do not end together.
        let seconds = fastrand::u64(240..290);
        let mut call = self
            .scope()
            .call_in_slots("watch", self.cached_slots())
            .param("watch", "true")
            .param("allowWatchBookmarks", "true")
            .param("resourceVersion", self.position().as_str())
            .param("timeoutSeconds", &seconds.to_string());
        let body = cluster.open(&mut call).await?.into_body();
        self.record_contact();
        *opened_at = Some(Instant::now());
        self.clear_failure();

        let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        let limit = Duration::from_secs(seconds) + TIMEOUT_GRACE;
        timeout(limit, self.read_events(reader, &call))
            .await
            .map_err(|_| call.unreachable("it went silent"))?
    }

    /// If the watch had failed, tells the subscribers and the log that it works again.
    fn clear_failure(&self) {
        if self.status().failure.is_none() {
            return;
        }
        for subscriber in self.0.subscribers.lock().iter() {
            subscriber.recovered();
        }
        self.update_status(|status| status.failure = None);
        tracing::info!(watch = %self.scope(), "the watch is back");
    }

    /// Applies each line of the response to a watch request, until the body ends.
    async fn read_events(
        &self,
        mut body: impl AsyncBufRead + Unpin,
        call: &Call<'_>,
    ) -> Result<(), Error> {
        let mut line = String::new();
        loop {
            line.clear();
            line.shrink_to(USUAL_EVENT_BYTES);
            match (&mut body).take(MAX_EVENT_BYTES).read_line(&mut line).await {
                Ok(0) => return Ok(()),
                Ok(_) => self.apply_line(&line, call)?,
                Err(error) => return Err(call.unreachable(error_chain(&error))),
            }
        }
    }

    /// Applies one watch event to the cache. Fails if the event is malformed or is an `ERROR`.
    fn apply_line(&self, line: &str, call: &Call<'_>) -> Result<(), Error> {
        self.record_contact();
        let object_text = WRITE_EVENT_PREFIXES
            .iter()
            .find_map(|prefix| line.strip_prefix(prefix)?.strip_suffix("}\n"));
        let already_parsed = object_text.and_then(|text| self.0.parse_cache.lock().take(text));
        if let Some(object) = already_parsed {
            self.apply_event(object, false);
            return Ok(());
        }

        // The parser's own message is left out of the error, because it may quote a Secret.
        let malformed = |_| call.error(ErrorKind::Decode, "an event was cut short or malformed");
        let event: Event<'_> = serde_json::from_str(line).map_err(malformed)?;
        let snapshot = || Snapshot::new(&self.scope().kind, &event.object).map_err(malformed);
        match event.r#type {
            EventType::Added | EventType::Modified => {
                let object = snapshot()?;
                if let Some(text) = object_text {
                    self.0.parse_cache.lock().note_event(text, &object);
                }
                self.apply_event(object, false);
            }
            EventType::Deleted => self.apply_event(snapshot()?, true),
            EventType::Bookmark => {
                let bookmark = snapshot()?;
                if !bookmark.version().as_str().is_empty() {
                    self.0.store.write().reach(bookmark.version().clone());
                }
            }
            EventType::Error => {
                let status = event.object.decode().map_err(malformed)?;
                return Err(call.refused(status));
            }
        }
        Ok(())
    }
}
