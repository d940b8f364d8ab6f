//! Fetches and keeps the schemas of the custom kinds whose applies cannot be matched without one.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use lapstrake::{Context, Kind};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{matcher::Hints, memory::LIFETIME};

/// How long applies are sent unmatched, after the API server has not given the schema of their kind.
const PAUSE_AFTER_MISS: Duration = Duration::from_secs(60);

/// The schemas that one layer has fetched. All its reconciles share one value.
#[derive(Clone, Debug, Default)]
pub(super) struct Schemas(Arc<Mutex<HashMap<Kind, Arc<SchemaCell>>>>);

/// The place for one kind's schema. It is locked during a request, so that reconciles share that.
type SchemaCell = tokio::sync::Mutex<Option<Fetched>>;

#[derive(Debug)]
struct Fetched {
    hints: Option<Arc<Hints>>,
    expires: Instant,
}

impl Schemas {
    /// Returns the hints of `kind`, or `None` if its schema cannot be had. That is no error, because
    /// sending the write is always correct.
    pub(super) async fn hints(&self, cx: &Context, kind: &Kind) -> Option<Arc<Hints>> {
        let cell = self.0.lock().entry(kind.clone()).or_default().clone();
        let mut fetched = cell.lock().await;
        if let Some(fetched) = &*fetched
            && Instant::now() < fetched.expires
        {
            return fetched.hints.clone();
        }
        let discovery = match kind.cluster() {
            Some(cluster) => cx.discovery().in_cluster(cluster),
            None => cx.discovery(),
        };
        let hints = match discovery.schema(kind.api_version(), kind.name()).await {
            Ok(schema) => schema.map(|schema| Arc::new(Hints::of(&schema))),
            Err(error) => {
                tracing::debug!(%error, "matching without the schema");
                None
            }
        };
        let lifetime = match hints {
            Some(_) => LIFETIME,
            None => PAUSE_AFTER_MISS,
        };
        *fetched = Some(Fetched {
            hints: hints.clone(),
            expires: Instant::now() + lifetime,
        });
        hints
    }
}
