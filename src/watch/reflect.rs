//! The loop that keeps a watch's cache in step with the server.
//!
//! | What happens | Next step |
//! |---|---|
//! | A list completes | Watch from its version |
//! | An optional kind is not served | Empty the cache, and list again on its schedule |
//! | A list fails, on any page | List again from the start, after a back-off |
//! | The server ends the watch | Watch again from the position |
//! | The position is too old or too new, the kind is not served, or an event cannot be read | List again |
//! | The watch fails in any other way | Watch again from the position, after a back-off |

use std::{
    collections::BTreeMap,
    convert::Infallible,
    io,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::Watch;
use crate::{Cluster, Error, ErrorKind, Snapshot, report};

const FIRST_DELAY: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(15);
/// Whatever a user's schedule says.
const LEAST_RECHECK: Duration = Duration::from_millis(50);
/// A watch that lasted this long worked, and the back-off starts over. A list alone proves too little: a server
/// that lists but cannot watch would be listed without pause.
const STEADY: Duration = Duration::from_secs(5);
/// How long past its own time limit a watch may stay open before it counts as dead.
const GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    List,
    Follow,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: EventType,
    #[serde(borrow)]
    object: &'a RawValue,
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

#[derive(Deserialize)]
struct Bookmark {
    metadata: ListMeta,
}

impl Watch {
    /// Lists and watches for ever. When asked to catch up, it starts over with a list.
    pub(super) async fn reflect(self, cluster: Cluster, reporting: Arc<AtomicBool>) {
        let cluster = self.scope().kind.cluster().unwrap_or(&cluster);
        let mut contact = self.0.contact.subscribe();
        loop {
            let wanted = contact.borrow().wanted;
            let cycle = Cycle { watch: &self, cluster, reporting: &reporting, wanted, delay: FIRST_DELAY };
            tokio::select! {
                _ = contact.wait_for(|contact| contact.wanted != wanted).map(drop) => {}
                Err(payload) = AssertUnwindSafe(cycle.run()).catch_unwind() => {
                    let error = Error::cannot(ErrorKind::Panic, "watch", self.scope(), Error::from_panic(&*payload));
                    Cycle { watch: &self, cluster, reporting: &reporting, wanted, delay: MAX_DELAY }.fail(error).await;
                }
            }
        }
    }

    /// Says whether the kind is installed.
    async fn list(&self, cluster: &Cluster) -> Result<bool, Error> {
        let scope = self.scope();
        let mut listed = BTreeMap::new();
        let list = async {
            // A list would be refused for want of rights before the server said that there is no such kind.
            if scope.recheck.is_some() {
                cluster.discover_afresh(scope.kind.api_version(), scope.kind.name()).await?;
            }
            let each = |object: Snapshot| {
                if scope.is_in_shard(&object) {
                    let object = scope.reduce(object);
                    // Sharing what has not changed spares a relist from holding two copies of everything.
                    let object = self.get(object.key()).filter(|cached| cached.is_same_as(&object)).unwrap_or(object);
                    listed.insert(object.key().clone(), object);
                }
            };
            cluster.list(scope, each).await
        };
        match list.await {
            Ok(version) => self.take_list(listed, Some(version)),
            Err(error) if error.kind() != ErrorKind::UnknownKind || scope.recheck.is_none() => return Err(error),
            Err(_) => self.take_list(BTreeMap::new(), None),
        }
        self.hear();
        Ok(!self.contact().absent)
    }

    /// Takes in events until the server ends the watch.
    async fn follow(&self, cluster: &Cluster) -> Result<(), Error> {
        let kind = &self.scope().kind;
        let seconds = fastrand::u64(240..290);
        let mut call = self
            .scope()
            .call("watch")
            .param("watch", "true")
            .param("allowWatchBookmarks", "true")
            .param("resourceVersion", self.position().as_str())
            .param("timeoutSeconds", &seconds.to_string());
        let body = cluster.open(&mut call).await?.into_body().into_data_stream().map_err(io::Error::other);
        self.hear();
        if self.contact().failure.is_some() {
            self.update_contact(|contact| contact.failure = None);
            tracing::info!(watch = %self.scope(), "the watch is back");
        }
        let deadline = Instant::now() + Duration::from_secs(seconds) + GRACE;
        let mut lines = FramedRead::new(StreamReader::new(body), LinesCodec::new());
        while let Some(line) =
            timeout_at(deadline, lines.next()).await.map_err(|_| call.unreachable("it went silent"))?
        {
            let line = line.map_err(|error| call.unreachable(report(&error)))?;
            self.hear();
            // Not the parser's message, which may quote a Secret.
            let unreadable = |_| call.error(ErrorKind::Decode, "an event was cut short or malformed");
            let event: Event<'_> = serde_json::from_str(&line).map_err(unreadable)?;
            let json = event.object.get();
            match event.r#type {
                EventType::Added | EventType::Modified => {
                    self.take_event(Snapshot::parse(kind, json).map_err(unreadable)?, false);
                }
                EventType::Deleted => self.take_event(Snapshot::parse(kind, json).map_err(unreadable)?, true),
                EventType::Bookmark => {
                    let bookmark: Bookmark = serde_json::from_str(json).map_err(unreadable)?;
                    if let Some(version) = bookmark.metadata.resource_version {
                        self.0.store.write().reach(version.as_str().into());
                    }
                }
                EventType::Error => return Err(call.refused(serde_json::from_str(json).map_err(unreadable)?)),
            }
        }
        Ok(())
    }
}

/// A watch's loop, from one first list on.
struct Cycle<'a> {
    watch: &'a Watch,
    cluster: &'a Cluster,
    /// Until start-up is over, it decides whether to warn or to fail, so that the user gets one message.
    reporting: &'a AtomicBool,
    /// The request to catch up that its lists answer.
    wanted: u64,
    delay: Duration,
}

impl Cycle<'_> {
    async fn run(mut self) -> Infallible {
        let (mut step, mut missing_since) = (Step::List, None);
        loop {
            step = match step {
                Step::List => self.list(&mut missing_since).await,
                Step::Follow => self.follow().await,
            }
        }
    }

    async fn list(&mut self, missing_since: &mut Option<Instant>) -> Step {
        let (watch, wanted) = (self.watch, self.wanted);
        let installed = match watch.list(self.cluster).await {
            Ok(installed) => installed,
            Err(error) => {
                self.fail(error).await;
                return Step::List;
            }
        };
        watch.update_contact(|contact| {
            // Only an open watch shows that all is well again, but start-up must not trip on an earlier failure.
            contact.failure.take_if(|_| !installed || !contact.synced);
            (contact.synced, contact.answered) = (true, wanted);
        });
        if installed == missing_since.is_some() {
            tracing::info!(watch = %watch.scope(), installed, "an optional kind");
        }
        let Some(recheck) = watch.scope().recheck.as_ref().filter(|_| !installed) else {
            *missing_since = None;
            return Step::Follow;
        };
        sleep((recheck.0)(missing_since.get_or_insert_with(Instant::now).elapsed()).max(LEAST_RECHECK)).await;
        Step::List
    }

    async fn follow(&mut self) -> Step {
        let began = Instant::now();
        let ended = self.watch.follow(self.cluster).await;
        if began.elapsed() >= STEADY {
            self.delay = FIRST_DELAY;
        }
        let Err(error) = ended else {
            self.back_off(Duration::ZERO).await;
            return Step::Follow;
        };
        metrics::counter!("lapstrake_watch_restarts_total", "kind" => self.watch.scope().kind.label()).increment(1);
        let is_removed = error.kind() == ErrorKind::UnknownKind;
        // Routine: the server keeps only so much history, and optional kinds come and go.
        if error.code() == Some(410) || is_removed && self.watch.scope().recheck.is_some() {
            tracing::debug!(%error, "listing again");
            self.back_off(Duration::ZERO).await;
            return Step::List;
        }
        let must_list = is_removed || error.kind() == ErrorKind::Decode || error.code() == Some(504);
        self.fail(error).await;
        if must_list { Step::List } else { Step::Follow }
    }

    async fn fail(&mut self, error: Error) {
        let asked =
            error.status().and_then(|status| status.details.as_ref()).map_or(0, |details| details.retry_after_seconds);
        if self.reporting.load(Ordering::Relaxed) {
            tracing::warn!(%error, "the watch is down, and changes are not seen until it is back");
        }
        self.watch.update_contact(|contact| contact.failure = Some(Arc::new(error)));
        self.back_off(Duration::from_secs(asked.into()).min(MAX_DELAY)).await;
    }

    async fn back_off(&mut self, at_least: Duration) {
        sleep(at_least.max(self.delay.mul_f64(0.5 + fastrand::f64() / 2.0))).await;
        self.delay = (self.delay * 2).min(MAX_DELAY);
    }
}
