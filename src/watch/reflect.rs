//! The loop that keeps a watch's cache in step with the server.
//!
//! | What happens | Next step |
//! |---|---|
//! | A list completes | Watch from its version |
//! | A list fails, on any page | List again from the start, after a back-off |
//! | The server ends the watch | Watch again from the position |
//! | The position is too old or too new, the kind is not served, or an event cannot be read | List again |
//! | The watch fails in any other way | Watch again from the position, after a back-off |

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{Scope, Watch};
use crate::{
    Error, ErrorKind, Snapshot,
    cluster::{Call, Cluster},
    report,
};

const FIRST_DELAY: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(15);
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
    /// Lists and watches for ever.
    pub(crate) async fn reflect(self, cluster: Arc<Cluster>) {
        let (mut step, mut delay) = (Step::List, FIRST_DELAY);
        loop {
            if step == Step::List {
                match self.list(&cluster).await {
                    Ok(()) => step = Step::Follow,
                    Err(error) => self.fail(error, &mut delay).await,
                }
                continue;
            }
            let began = Instant::now();
            let ended = self.follow(&cluster).await;
            if began.elapsed() >= STEADY {
                delay = FIRST_DELAY;
            }
            match ended {
                Ok(()) => back_off(&mut delay, Duration::ZERO).await,
                // Routine: the server keeps only so much history.
                Err(error) if error.code() == Some(410) => {
                    tracing::debug!(%error, "listing again");
                    step = Step::List;
                    back_off(&mut delay, Duration::ZERO).await;
                }
                Err(error) => {
                    if matches!(error.kind(), ErrorKind::UnknownKind | ErrorKind::Decode) || error.code() == Some(504) {
                        step = Step::List;
                    }
                    self.fail(error, &mut delay).await;
                }
            }
        }
    }

    async fn list(&self, cluster: &Cluster) -> Result<(), Error> {
        let Scope { kind, namespace } = self.scope();
        let mut listed = BTreeMap::new();
        let version = cluster
            .list(kind, namespace.as_deref(), |object| {
                // Sharing what has not changed spares a relist from holding two copies of everything.
                let object = self.get(object.key()).filter(|cached| cached.is_same_as(&object)).unwrap_or(object);
                listed.insert(object.key().clone(), object);
            })
            .await?;
        self.take_list(listed, version);
        self.0.contact.send_if_modified(|contact| !std::mem::replace(&mut contact.synced, true));
        Ok(())
    }

    /// Takes in events until the server ends the watch.
    async fn follow(&self, cluster: &Cluster) -> Result<(), Error> {
        let Scope { kind, namespace } = self.scope();
        let seconds = fastrand::u64(240..290);
        let mut call = Call::collection("watch", kind, namespace.as_deref())
            .param("watch", "true")
            .param("allowWatchBookmarks", "true")
            .param("resourceVersion", self.position().as_str())
            .param("timeoutSeconds", &seconds.to_string());
        let body = cluster.open(&mut call).await?.into_body().into_data_stream().map_err(io::Error::other);
        if self.0.contact.send_if_modified(|contact| contact.failure.take().is_some()) {
            tracing::info!(watch = %self.scope(), "the watch is back");
        }
        let deadline = Instant::now() + Duration::from_secs(seconds) + GRACE;
        let mut lines = FramedRead::new(StreamReader::new(body), LinesCodec::new());
        while let Some(line) =
            timeout_at(deadline, lines.next()).await.map_err(|_| call.unreachable("it went silent"))?
        {
            let line = line.map_err(|error| call.unreachable(report(&error)))?;
            // Not the parser's message, which may quote a Secret.
            let unreadable = |_| call.error(ErrorKind::Decode, "an event was cut short or malformed");
            let event: Event<'_> = serde_json::from_str(&line).map_err(unreadable)?;
            let json = event.object.get();
            match event.r#type {
                EventType::Added | EventType::Modified => {
                    self.take_event(&Snapshot::parse(kind, json).map_err(unreadable)?, false);
                }
                EventType::Deleted => self.take_event(&Snapshot::parse(kind, json).map_err(unreadable)?, true),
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

    async fn fail(&self, error: Error, delay: &mut Duration) {
        let asked = error.status().and_then(|status| status.details.as_ref()).map_or(0, |d| d.retry_after_seconds);
        // Before the first list, start-up decides whether to warn or to fail, so that the user gets one message.
        if self.0.contact.borrow().synced {
            tracing::warn!(%error, "the watch is down, and changes are not seen until it is back");
        }
        self.0.contact.send_modify(|contact| contact.failure = Some(Arc::new(error)));
        back_off(delay, Duration::from_secs(asked.into()).min(MAX_DELAY)).await;
    }
}

async fn back_off(delay: &mut Duration, at_least: Duration) {
    sleep(at_least.max(delay.mul_f64(0.5 + fastrand::f64() / 2.0))).await;
    *delay = (*delay * 2).min(MAX_DELAY);
}
