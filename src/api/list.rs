//! Lists the objects of a collection, page by page.

use std::time::Duration;

use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use tokio::time::sleep;

use super::{
    Call,
    cluster::with_timeout,
    page::{Malformed, PageParser},
};
use crate::{
    error::{Error, Recourse},
    object::{Cluster, Kind, Received, Snapshot, Version},
};

/// The number of objects in each page of a list, as the value of the `limit` parameter.
const PAGE_SIZE: &str = "500";
/// How many times in a row the request for one page is retried before the whole list fails.
const PAGE_RETRIES: u32 = 4;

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
        // How many objects of the current page `each` has been given. A page that is read again
        // starts with the same objects.
        let mut delivered = 0;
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
            let mut seen = 0;
            let deliver_once = |object| {
                seen += 1;
                if seen > delivered {
                    delivered = seen;
                    each(object);
                }
            };
            let page = match self.read_page(kind, &mut call, deliver_once).await {
                Ok(page) => page,
                Err(error) if may_retry && is_page_worth_retrying(&error) => {
                    failures += 1;
                    let backoff = Duration::from_millis(fastrand::u64(50..100) << failures);
                    sleep(error.retry_after() + backoff).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            failures = 0;
            delivered = 0;

            continue_token = page.continue_.filter(|token| !token.is_empty());
            if continue_token.is_none() {
                let version = page.resource_version.unwrap_or_default();
                return Ok(Version::from(version.as_str()));
            }
        }
    }

    /// Sends `call`, passes each object in the response to `each` as it arrives, and returns the
    /// metadata of the page.
    async fn read_page(
        &self,
        kind: &Kind,
        call: &mut Call<'_>,
        mut each: impl FnMut(Snapshot),
    ) -> Result<ListMeta, Error> {
        let mut body = self.open(call).await?.into_body();
        let mut each = |item: &Received<'_>| {
            each(Snapshot::new(kind, item).map_err(|_| Malformed)?);
            Ok(())
        };
        let unreadable = |error: Malformed| kube::Error::Service(error.into());
        let read = async {
            let mut parser = PageParser::default();
            while let Some(frame) = body.frame().await {
                if let Some(bytes) = frame?.data_ref() {
                    parser.push(bytes, &mut each).map_err(unreadable)?;
                }
                // A page that arrives faster than it is parsed must not hold the thread.
                tokio::task::coop::consume_budget().await;
            }
            parser.finish(&mut each).map_err(unreadable)
        };
        with_timeout(read)
            .await
            .map_err(|cause| call.unreachable(cause))
    }
}

/// Returns `true` if asking for the same page again may succeed. A 410 Gone response means that the
/// continue token has expired, and then only a new list can succeed.
fn is_page_worth_retrying(error: &Error) -> bool {
    error.recourse() == Recourse::RetrySoon && error.code() != Some(410)
}
