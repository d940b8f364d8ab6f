//! Finds out whether a custom resource that has no status will ever get one.
//!
//! A readiness check is a plain function that cannot make requests. The workflow therefore runs it
//! with a task-local record of what is known, in which the check also leaves its question. The
//! workflow then reads the schema that was asked for, and runs the check again.

use std::{cell::RefCell, collections::HashMap, sync::Arc, time::Duration};

use lapstrake::{Cluster, Context, Error, ErrorKind, Kind};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

/// How long to wait for the API server to publish the schema of a kind. After that, the kind counts
/// as one on which nobody reports.
const PUBLICATION_DELAY: Duration = Duration::from_secs(15);

/// How often to look for a schema that has not been published.
const PUBLICATION_POLL_PERIOD: Duration = Duration::from_secs(1);

tokio::task_local! {
    static INQUIRY: Inquiry;
}

/// What a workflow knows about the status of custom kinds. All its reconciles share one value.
#[derive(Clone, Debug, Default)]
pub(in super::super) struct StatusSchemas(Arc<Mutex<HashMap<KindId, Knowledge>>>);

/// A kind at one version in one cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct KindId {
    cluster: Option<Cluster>,
    api_version: String,
    name: String,
}

#[derive(Clone, Copy, Debug)]
enum Knowledge {
    /// Whether the kind's schema has the fields in which a controller reports progress.
    Reports(bool),
    /// The API server has had no schema for the kind since this time.
    UnpublishedSince(Instant),
}

/// What one run of a check may know, and the kinds about which it has asked in vain.
struct Inquiry {
    schemas: StatusSchemas,
    cluster: Option<Cluster>,
    unanswered: RefCell<Vec<KindId>>,
}

/// Returns `true` unless it is known that no controller reports on objects of `kind`.
pub(super) fn expects_status(kind: &Kind) -> bool {
    let ask = |inquiry: &Inquiry| {
        let id = KindId::new(inquiry.cluster.as_ref(), kind);
        if let Some(Knowledge::Reports(reports)) = inquiry.schemas.0.lock().get(&id) {
            return *reports;
        }
        let mut unanswered = inquiry.unanswered.borrow_mut();
        if !unanswered.contains(&id) {
            unanswered.push(id);
        }
        true
    };
    INQUIRY.try_with(ask).unwrap_or(true)
}

impl StatusSchemas {
    /// Runs `check` on objects from `cluster`, and reads the schemas that it needs.
    pub(in super::super) async fn evaluate<T>(
        &self,
        cx: &Context,
        cluster: Option<&Cluster>,
        check: impl Fn() -> T,
    ) -> Result<T, Error> {
        let mut asked = Vec::new();
        loop {
            let inquiry = Inquiry {
                schemas: self.clone(),
                cluster: cluster.cloned(),
                unanswered: RefCell::default(),
            };
            let run = || (check(), INQUIRY.with(|inquiry| inquiry.unanswered.take()));
            let (result, mut unanswered) = INQUIRY.sync_scope(inquiry, run);
            unanswered.retain(|id| !asked.contains(id));
            if unanswered.is_empty() {
                return Ok(result);
            }
            for id in unanswered {
                // Schemas are rarely read, and boxing keeps the future of every node small.
                Box::pin(self.read(cx, &id)).await?;
                asked.push(id);
            }
        }
    }

    /// Records whether a controller reports on `kind`, for a caller that has the kind's CRD.
    pub(in super::super) fn learn(&self, cluster: Option<&Cluster>, kind: &Kind, reports: bool) {
        let id = KindId::new(cluster, kind);
        self.0.lock().insert(id, Knowledge::Reports(reports));
    }

    /// Returns `true` if an OpenAPI `schema` has the fields in which a controller reports progress.
    pub(in super::super) fn has_progress_fields(schema: &Value) -> bool {
        let fields = &schema["properties"]["status"]["properties"];
        !fields["conditions"].is_null() || !fields["observedGeneration"].is_null()
    }

    async fn read(&self, cx: &Context, id: &KindId) -> Result<(), Error> {
        let discovery = match &id.cluster {
            Some(cluster) => cx.discovery().in_cluster(cluster),
            None => cx.discovery(),
        };
        let schema = match discovery.schema(&id.api_version, &id.name).await {
            Err(error) if error.kind() == ErrorKind::Forbidden => None,
            result => result?,
        };
        let mut known = self.0.lock();
        let unpublished = Knowledge::UnpublishedSince(Instant::now());
        let knowledge = known.entry(id.clone()).or_insert(unpublished);
        match (schema, *knowledge) {
            (Some(schema), _) => {
                *knowledge = Knowledge::Reports(Self::has_progress_fields(&schema));
            }
            (None, Knowledge::UnpublishedSince(since)) if since.elapsed() < PUBLICATION_DELAY => {
                cx.wake_within(PUBLICATION_POLL_PERIOD);
            }
            (None, Knowledge::UnpublishedSince(_)) => *knowledge = Knowledge::Reports(false),
            (None, Knowledge::Reports(_)) => {}
        }
        Ok(())
    }
}

impl KindId {
    fn new(cluster: Option<&Cluster>, kind: &Kind) -> Self {
        Self {
            cluster: cluster.cloned(),
            api_version: kind.api_version().into(),
            name: kind.name().into(),
        }
    }
}
