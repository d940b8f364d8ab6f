//! Reads live objects a page at a time, and finds the namespaces that a selector picks.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::ListMeta};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    api::Call,
    cache::Scope,
    error::Error,
    object::{Cluster, Kind, LabelSelector, Snapshot},
};

/// A whole page is held while its objects are tried, so it is smaller than those that fill a cache.
const PAGE_SIZE: &str = "100";

/// A list whose reader can await between pages, which the callback of `Cluster::list` cannot.
pub(super) struct Pages<'a> {
    kind: &'a Kind,
    namespace: Option<&'a str>,
    /// The continue token, which is empty for the first page and `None` after the last.
    token: Option<String>,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl<'a> Pages<'a> {
    pub(super) fn new(kind: &'a Kind, namespace: Option<&'a str>) -> Self {
        Self {
            kind,
            namespace,
            token: Some(String::new()),
        }
    }

    /// Returns the objects of the next page, or `None` if there is none.
    pub(super) async fn next(&mut self, cluster: &Cluster) -> Result<Option<Vec<Snapshot>>, Error> {
        let Some(token) = self.token.take() else {
            return Ok(None);
        };
        let mut call =
            Call::collection("list", self.kind, self.namespace).param("limit", PAGE_SIZE);
        if !token.is_empty() {
            call = call.param("continue", &token);
        }
        let reply = cluster.send(&mut call).await?;
        // The parser's message is left out, because it may quote a Secret.
        let malformed = |_| call.unreachable("the list is malformed");
        let page: Page<'_> = serde_json::from_str(&reply.text).map_err(malformed)?;
        self.token = page.metadata.continue_.filter(|token| !token.is_empty());
        let mut objects = Vec::new();
        for item in page.items.unwrap_or_default() {
            objects.push(Snapshot::parse(self.kind, item.get()).map_err(malformed)?);
        }
        Ok(Some(objects))
    }
}

/// Passes the metadata of each object of `kind` in the cluster that has `labels` to `each`.
pub(super) async fn list_metadata(
    cluster: &Cluster,
    kind: &Kind,
    labels: LabelSelector,
    each: impl FnMut(Snapshot),
) -> Result<(), Error> {
    let scope = Scope {
        labels,
        metadata_only: true,
        ..Scope::all(kind.clone())
    };
    cluster
        .list(kind, || scope.call("list"), true, each)
        .await?;
    Ok(())
}

/// Returns the names of the namespaces that have `labels`.
pub(super) async fn namespaces_with(
    cluster: &Cluster,
    labels: LabelSelector,
) -> Result<BTreeSet<String>, Error> {
    let mut names = BTreeSet::new();
    let note = |namespace: Snapshot| _ = names.insert(namespace.key().name().to_owned());
    list_metadata(cluster, &Kind::of::<Namespace>(), labels, note).await?;
    Ok(names)
}
