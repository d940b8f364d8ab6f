//! Lists the objects of a collection, page by page.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use tokio::time::sleep;

use super::Call;
use crate::{
    error::{Error, Recourse},
    object::{Cluster, Kind, Received, Snapshot, Version},
};

/// The number of objects in each page of a list, as the value of the `limit` parameter.
const PAGE_SIZE: &str = "500";
/// How many times in a row the request for one page is retried before the whole list fails.
const PAGE_RETRIES: u32 = 4;

/// One page of the response to a list request.
#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<Received<'a>>>,
}

impl Cluster {
    /// Lists objects, passes each one to `each`, and returns the resourceVersion of the list.
    ///
    /// `request` builds the call, once for each page. If `paged` is `true`, the server is asked for
    /// pages of [`PAGE_SIZE`] objects, which are all read at the same resourceVersion.
    ///
    /// The request sets no `resourceVersion` parameter. The server therefore answers with its
    /// latest state, and a cache that is filled from the list never goes back to an older state.
    pub(crate) async fn list<'a>(
        &self,
        kind: &Kind,
        request: impl Fn() -> Call<'a>,
        paged: bool,
        mut each: impl FnMut(Snapshot),
    ) -> Result<Version, Error> {
        let mut continue_token: Option<String> = None;
        let mut failures = 0;
        loop {
            let mut call = request();
            if paged {
                call = call.param("limit", PAGE_SIZE);
            }
            if let Some(token) = &continue_token {
                call = call.param("continue", token);
            }
            // Pages after the first are retried here. If each failure restarted the whole list, a
            // list with many pages might never finish.
            let may_retry = continue_token.is_some() && failures < PAGE_RETRIES;
            let reply = match self.send(&mut call).await {
                Ok(reply) => reply,
                Err(error) if may_retry && is_page_worth_retrying(&error) => {
                    failures += 1;
                    let backoff = Duration::from_millis(fastrand::u64(50..100) << failures);
                    sleep(error.retry_after() + backoff).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            failures = 0;

            let page: Page<'_> =
                serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))?;
            for item in page.items.unwrap_or_default() {
                let object = Snapshot::new(kind, &item).map_err(|error| call.unreachable(error))?;
                each(object);
            }
            continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if continue_token.is_none() {
                let version = page.metadata.resource_version.unwrap_or_default();
                return Ok(Version::from(version.as_str()));
            }
        }
    }
}

/// Returns `true` if asking for the same page again may succeed. A 410 Gone response means that the
/// continue token has expired, and then only a new list can succeed.
fn is_page_worth_retrying(error: &Error) -> bool {
    error.recourse() == Recourse::RetrySoon && error.code() != Some(410)
}
