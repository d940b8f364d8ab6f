//! The loop that keeps a watch's cache in step with the server.
//!
//! | What happens | Next step |
//! |---|---|
//! | A list completes | Watch from its version |
//! | An optional kind is not served | Empty the cache, and list again on its schedule |
//! | A list fails | List again after a back-off; in one piece if its continue token has expired |
//! | The server ends the watch | Watch again from the position; list again the third time running that it brought nothing |
//! | The watch is turned away with 429, or breaks within moments of an event | Watch again from the position, after a back-off |
//! | The watch fails in any other way | List again, after a back-off |
//!
//! While we were out of contact etcd may have been restored. A watch from our position would then be accepted, and
//! say nothing until the versions had caught up; and if they had already, only a list could tell.
//! So no pass starts between a request that gets no answer and the next list.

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

use futures::{FutureExt, TryStreamExt};
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    time::{Instant, sleep, timeout},
};
use tokio_util::io::StreamReader;

use super::{Watch, backoff::Backoff};
use crate::{
    api::Call,
    error::{Error, ErrorKind, error_chain},
    object::{Cluster, Received, Snapshot},
};

/// No server is restored and back this soon after it was last heard.
const MOMENT: Duration = Duration::from_secs(2);
const FUTILE_WATCHES: u32 = 3;
/// Bounds the memory that one event can take. Past `Snapshot`'s own limit it is set aside, and past this never read.
const EVENT_BYTES: u64 = 256 << 20;
const USUAL_EVENT_BYTES: usize = 32 << 10;
/// How kube-apiserver begins the events that a write can cause. Any other spelling is only slower.
const WRITTEN: [&str; 2] = [
    r#"{"type":"MODIFIED","object":"#,
    r#"{"type":"ADDED","object":"#,
];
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
    /// Lists and watches for ever. When asked to catch up, it starts over with a list.
    pub(super) async fn reflect(self, cluster: Cluster, reporting: Arc<AtomicBool>) {
        let cluster = self.scope().kind.cluster().unwrap_or(&cluster);
        let mut status = self.0.status.subscribe();
        loop {
            let wanted = status.borrow().wanted;
            let cycle = || Cycle {
                watch: &self,
                cluster,
                reporting: &reporting,
                wanted,
                backoff: Backoff::default(),
                futile: 0,
                paged: true,
            };
            let run = async {
                let Err(payload) = AssertUnwindSafe(cycle().run()).catch_unwind().await;
                cycle()
                    .fail(Error::cannot(
                        ErrorKind::Panic,
                        "watch",
                        self.scope(),
                        Error::from_panic(&*payload),
                    ))
                    .await;
                sleep(GRACE).await;
            };
            tokio::select! {
                biased;
                () = status.wait_for(|status| status.wanted != wanted).map(drop) => {}
                () = run => {}
            }
        }
    }

    /// Says whether the kind is installed.
    async fn list(&self, cluster: &Cluster, paged: bool) -> Result<bool, Error> {
        let scope = self.scope();
        let (mut listed, past) = (BTreeMap::new(), self.0.store.read().history());
        let list = async {
            // A list would be refused for want of rights before the server said that there is no such kind.
            if scope.recheck.is_some() {
                cluster
                    .discover_afresh(scope.kind.api_version(), scope.kind.name())
                    .await?;
            }
            let each = |object: Snapshot| {
                if scope.is_in_shard(&object) {
                    let object = scope.reduce(object);
                    // Sharing what has not changed spares a relist from holding two copies of everything.
                    let object = self
                        .get(object.key())
                        .filter(|cached| cached.is_same_as(&object))
                        .unwrap_or(object);
                    listed.insert(object.key().clone(), object);
                }
            };
            cluster
                .list(&scope.kind, || scope.call("list"), paged, each)
                .await
        };
        match list.await {
            Ok(version) => self.take_list(listed, Some(version), &past),
            Err(error) if error.kind() != ErrorKind::UnknownKind || scope.recheck.is_none() => {
                return Err(error);
            }
            Err(_) => {
                // A gateway that has lost its route says 404 too, but says it of everything.
                if !self.status().absent {
                    cluster.discover_afresh("v1", "Namespace").await?;
                }
                self.take_list(BTreeMap::new(), None, &past);
            }
        }
        self.hear();
        Ok(!self.status().absent)
    }

    /// Takes in events until the server ends the watch. It notes in `opened` when the server has taken it.
    async fn follow(&self, cluster: &Cluster, opened: &mut Option<Instant>) -> Result<(), Error> {
        let seconds = fastrand::u64(240..290);
        let mut call = self
            .scope()
            .call("watch")
            .param("watch", "true")
            .param("allowWatchBookmarks", "true")
            .param("resourceVersion", self.position().as_str())
            .param("timeoutSeconds", &seconds.to_string());
        let body = cluster
            .open(&mut call)
            .await?
            .into_body()
            .into_data_stream()
            .map_err(io::Error::other);
        self.hear();
        *opened = Some(Instant::now());
        if self.status().failure.is_some() {
            self.0
                .subscribers
                .lock()
                .iter()
                .for_each(|subscriber| subscriber.recovered());
            self.update_status(|status| status.failure = None);
            tracing::info!(watch = %self.scope(), "the watch is back");
        }
        let events = async {
            let (mut body, mut line) = (StreamReader::new(body), String::new());
            loop {
                line.clear();
                line.shrink_to(USUAL_EVENT_BYTES);
                match (&mut body).take(EVENT_BYTES).read_line(&mut line).await {
                    Ok(0) => return Ok(()),
                    Ok(_) => self.take_line(&line, &call)?,
                    Err(error) => return Err(call.unreachable(error_chain(&error))),
                }
            }
        };
        timeout(Duration::from_secs(seconds) + GRACE, events)
            .await
            .map_err(|_| call.unreachable("it went silent"))?
    }

    fn take_line(&self, line: &str, call: &Call<'_>) -> Result<(), Error> {
        self.hear();
        let written = WRITTEN
            .iter()
            .find_map(|opening| line.strip_prefix(opening)?.strip_suffix("}\n"));
        if let Some(object) = written.and_then(|text| self.0.parse_cache.lock().take(text)) {
            self.take_event(object, false);
            return Ok(());
        }
        // Not the parser's message, which may quote a Secret.
        let unreadable = |_| call.error(ErrorKind::Decode, "an event was cut short or malformed");
        let event: Event<'_> = serde_json::from_str(line).map_err(unreadable)?;
        let object = || Snapshot::new(&self.scope().kind, &event.object).map_err(unreadable);
        match event.r#type {
            EventType::Added | EventType::Modified => {
                let object = object()?;
                written
                    .into_iter()
                    .for_each(|text| self.0.parse_cache.lock().note_event(text, &object));
                self.take_event(object, false);
            }
            EventType::Deleted => self.take_event(object()?, true),
            EventType::Bookmark => {
                if let Some(version) =
                    Some(object()?.version()).filter(|version| !version.as_str().is_empty())
                {
                    self.0.store.write().reach(version.clone());
                }
            }
            EventType::Error => {
                return Err(call.refused(event.object.decode().map_err(unreadable)?));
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
    backoff: Backoff,
    /// How many watches running the server has closed at once, with no event.
    futile: u32,
    /// False after a list has outlived its continue token, as the next would too.
    paged: bool,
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
        let installed = match watch
            .list(self.cluster, std::mem::replace(&mut self.paged, true))
            .await
        {
            Ok(installed) => installed,
            Err(error) => {
                self.paged = error.code() != Some(410);
                self.fail(error).await;
                return Step::List;
            }
        };
        watch.update_status(|status| {
            // Only an open watch shows that all is well again, but start-up must not trip on an earlier failure.
            status.failure.take_if(|_| !installed || !status.synced);
            (status.synced, status.lost, status.answered) = (true, false, wanted);
        });
        if installed == missing_since.is_some() {
            tracing::info!(watch = %watch.scope(), installed, "an optional kind");
        }
        let Some(recheck) = watch.scope().recheck.as_ref().filter(|_| !installed) else {
            *missing_since = None;
            return Step::Follow;
        };
        sleep(
            (recheck.0)(missing_since.get_or_insert_with(Instant::now).elapsed())
                .max(LEAST_RECHECK),
        )
        .await;
        Step::List
    }

    async fn follow(&mut self) -> Step {
        let (mut opened, from) = (None, self.watch.position());
        let ended = self.watch.follow(self.cluster, &mut opened).await;
        // That is what a server does that cannot encode the next event, and only a list gets past it.
        let is_futile = ended.is_ok()
            && opened.is_some_and(|at| at.elapsed() < MOMENT)
            && self.watch.position() == from;
        self.futile = if is_futile { self.futile + 1 } else { 0 };
        if self.futile >= FUTILE_WATCHES {
            let cause = "the server keeps closing the watch with no event";
            self.fail(Error::cannot(
                ErrorKind::Api,
                "watch",
                self.watch.scope(),
                cause,
            ))
            .await;
            return Step::List;
        }
        if opened.is_some_and(|at| at.elapsed() >= STEADY) {
            self.backoff = Backoff::default();
        }
        let Err(error) = ended else {
            sleep(self.backoff.next(None)).await;
            return Step::Follow;
        };
        metrics::counter!("lapstrake_watch_restarts_total", "kind" => self.watch.scope().kind.label()).increment(1);
        // Routine: the server keeps only so much history, and optional kinds come and go.
        if error.code() == Some(410)
            || error.kind() == ErrorKind::UnknownKind && self.watch.scope().recheck.is_some()
        {
            tracing::debug!(%error, "listing again");
            sleep(self.backoff.next(None)).await;
            return Step::List;
        }
        let is_a_blip = error.kind() == ErrorKind::Unreachable
            && opened.is_some()
            && self.watch.silence() < MOMENT;
        let can_resume = error.code() == Some(429) || is_a_blip;
        self.fail_and_resume(error, can_resume).await
    }

    async fn fail(&mut self, error: Error) {
        self.fail_and_resume(error, false).await;
    }

    async fn fail_and_resume(&mut self, error: Error, can_resume: bool) -> Step {
        if self.reporting.load(Ordering::Relaxed) {
            tracing::warn!(%error, "the watch is down, and changes are not seen until it is back");
        }
        let wait = self.backoff.next(Some(&error));
        let is_unanswered = error.kind() == ErrorKind::Unreachable;
        let resumes = can_resume && !(is_unanswered && wait > MOMENT);
        self.watch.update_status(|status| {
            // Another cluster's outage must not hold up the work in ours.
            status.lost |= is_unanswered
                && !resumes
                && status.synced
                && self.watch.scope().kind.cluster().is_none();
            status.failure = Some(Arc::new(error));
        });
        sleep(wait).await;
        if resumes { Step::Follow } else { Step::List }
    }
}
