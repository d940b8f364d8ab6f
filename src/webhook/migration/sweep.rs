//! Visits each object that may need mending, a page at a time and at a limited rate.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Collection, MANAGER, Migration, Report,
    mend::{Mender, Patch},
};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind},
};

const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

const PAGE_SIZE: usize = 250;
/// How many objects are worked on at once.
const CONCURRENCY: usize = 4;
/// The most patches for one object. It needs up to four, and the rest are for conflicts.
const MAX_PATCHES: usize = 12;
/// How many failed objects are named in the error and in the log.
const MAX_NAMED: usize = 10;
/// How often the request for one page is repeated while the API server is busy.
const PAGE_RETRIES: u32 = 5;
const LOG_PERIOD: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub(super) struct Page {
    pub(super) metadata: ListMeta,
    items: Option<Vec<Value>>,
}

/// Reads the metadata of up to `limit` objects.
pub(super) async fn read_page(
    cluster: &Cluster,
    kind: &Kind,
    namespace: Option<&str>,
    limit: usize,
    token: Option<&str>,
) -> Result<Page, Error> {
    let mut retries = 0;
    loop {
        let mut call = Call::collection("list", kind, namespace)
            .accepting(METADATA_ONLY)
            .param("limit", &limit.to_string());
        if let Some(token) = token {
            call = call.param("continue", token);
        }
        match cluster.send(&mut call).await {
            Ok(reply) => return decode(kind, &reply.text),
            Err(error) if error.code() == Some(429) && retries < PAGE_RETRIES => {
                sleep(
                    error
                        .retry_after()
                        .max(Duration::from_millis(250 << retries)),
                )
                .await;
                retries += 1;
            }
            Err(error) => return Err(error),
        }
    }
}

fn decode<'a, T: Deserialize<'a>>(kind: &Kind, text: &'a str) -> Result<T, Error> {
    let cause = "the API server's answer is malformed, or is nested too deeply";
    serde_json::from_str(text).map_err(|_| Error::cannot(ErrorKind::Decode, "read", kind, cause))
}

pub(super) struct Sweep<'a> {
    migration: &'a Migration,
    cluster: &'a Cluster,
    mender: &'a Mender<'a>,
    report: Report<'a>,
    tally: Mutex<Tally>,
    next_write: Mutex<Instant>,
}

struct Tally {
    seen: usize,
    written: usize,
    failed: usize,
    /// The reasons for the first few failures, by object.
    named: BTreeMap<String, String>,
    logged_at: Instant,
}

impl Tally {
    fn summary(&self) -> String {
        let (seen, written, failed) = (self.seen, self.written, self.failed);
        format!("{seen} objects seen, {written} written, {failed} failed")
    }
}

impl<'a> Sweep<'a> {
    pub(super) fn new(
        migration: &'a Migration,
        cluster: &'a Cluster,
        mender: &'a Mender<'a>,
        report: Report<'a>,
    ) -> Self {
        metrics::describe_counter!(
            "lapstrake_migration_objects_total",
            "Objects that the migration of a CRD has looked at, by outcome."
        );
        Self {
            migration,
            cluster,
            mender,
            report,
            tally: Mutex::new(Tally {
                seen: 0,
                written: 0,
                failed: 0,
                named: BTreeMap::new(),
                logged_at: Instant::now(),
            }),
            next_write: Mutex::new(Instant::now()),
        }
    }

    /// Visits every object, and returns a summary. An object that fails does not stop the others, but
    /// makes this fail in the end.
    pub(super) async fn run(&self) -> Result<String, Error> {
        let own = Collection {
            kind: self.migration.target().clone(),
            namespaces: self.migration.namespaces.clone(),
        };
        self.visit_collection(&own).await?;
        for dependents in &self.migration.dependents {
            match self.visit_collection(dependents).await {
                // A kind that is not installed has no objects.
                Err(error) if error.kind() == ErrorKind::UnknownKind => {}
                result => result?,
            }
        }
        let tally = self.tally.lock();
        if tally.failed == 0 {
            return Ok(tally.summary());
        }
        let names: Vec<&str> = tally.named.keys().map(String::as_str).collect();
        let reason = tally.named.values().next().map_or("", String::as_str);
        let cause = format!(
            "{}, such as {}: {reason}",
            tally.summary(),
            names.join(", ")
        );
        let crd = self.migration.conversion.crd_name();
        Err(Error::cannot(ErrorKind::Api, "migrate", crd, cause))
    }

    async fn visit_collection(&self, collection: &Collection) -> Result<(), Error> {
        let Some(namespaces) = &collection.namespaces else {
            return self.visit_all(&collection.kind, None).await;
        };
        for namespace in namespaces {
            self.visit_all(&collection.kind, Some(namespace)).await?;
        }
        Ok(())
    }

    async fn visit_all(&self, kind: &Kind, namespace: Option<&str>) -> Result<(), Error> {
        let mut token: Option<String> = None;
        loop {
            let page = read_page(self.cluster, kind, namespace, PAGE_SIZE, token.as_deref()).await;
            let page = match page {
                Ok(page) => page,
                // The token has expired. The API server offers another that goes on from the same
                // name at the present state, which is enough, because newer objects need no rewrite.
                Err(error) if error.code() == Some(410) && token.is_some() => {
                    let metadata = error.status().and_then(|status| status.metadata.clone());
                    token = metadata.and_then(|metadata| metadata.continue_);
                    sleep(Duration::from_millis(250)).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            stream::iter(page.items.unwrap_or_default())
                .map(Ok)
                .try_for_each_concurrent(CONCURRENCY, |listed| self.visit(kind, listed))
                .await?;
            token = page.metadata.continue_.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(());
            }
        }
    }

    /// Mends one object and counts the outcome. Fails only if the other objects would fail too.
    async fn visit(&self, kind: &Kind, listed: Value) -> Result<(), Error> {
        let metadata = &listed["metadata"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let key = Key::new(metadata["namespace"].as_str(), name);
        let mut result = Ok(false);
        if self.mender.may_need_work(kind, metadata) {
            result = self.mend(kind, &key).await;
        }
        let result = match result {
            Err(error) if error.kind() == ErrorKind::Gone => Ok(false),
            Err(error) if error.kind() == ErrorKind::Unreachable || error.code() == Some(429) => {
                sleep(error.retry_after()).await;
                return Err(error);
            }
            result => result,
        };

        let crd = self.migration.conversion.crd_name();
        let mut tally = self.tally.lock();
        tally.seen += 1;
        let outcome = match result {
            Ok(false) => "unchanged",
            Ok(true) => {
                tally.written += 1;
                "written"
            }
            Err(error) => {
                tally.failed += 1;
                if tally.named.len() < MAX_NAMED {
                    let object = format!("{kind} {key}");
                    tracing::error!(crd, object, %error, "an object cannot be migrated");
                    tally.named.insert(object, error.to_string());
                }
                "failed"
            }
        };
        if tally.logged_at.elapsed() >= LOG_PERIOD {
            tally.logged_at = Instant::now();
            tracing::info!(crd, "migrating: {}", tally.summary());
        }
        (self.report)(format!("migrating: {}", tally.summary()));
        let operator = self.migration.operator.clone();
        metrics::counter!(
            "lapstrake_migration_objects_total",
            "operator" => operator, "crd" => crd, "outcome" => outcome
        )
        .increment(1);
        Ok(())
    }

    /// Patches an object until it needs nothing more. Returns `true` if it needed anything.
    async fn mend(&self, kind: &Kind, key: &Key) -> Result<bool, Error> {
        let mut object = self.get(kind, key).await?;
        let mut is_written = false;
        for _ in 0..MAX_PATCHES {
            let Some(patch) = self.mender.next_patch(kind, &object, is_written)? else {
                return Ok(is_written);
            };
            object = match self.send(kind, key, patch).await {
                Ok(patched) => {
                    is_written = true;
                    patched
                }
                Err(error) if error.kind() == ErrorKind::Conflict => self.get(kind, key).await?,
                Err(error) => return Err(error),
            };
        }
        let cause = "others keep writing it at an old version, or faster than it can be patched";
        Err(Error::cannot(ErrorKind::Conflict, "migrate", key, cause))
    }

    async fn get(&self, kind: &Kind, key: &Key) -> Result<Value, Error> {
        // Waiting between the read and the write would cause conflicts, so the rate is kept here.
        let turn = *self.next_write.lock();
        sleep_until(turn).await;
        let mut call = Call::object("get", kind, key);
        decode(kind, &self.cluster.send(&mut call).await?.text)
    }

    /// Sends `patch`, and returns the patched object at the version of `kind`.
    async fn send(&self, kind: &Kind, key: &Key, patch: Patch) -> Result<Value, Error> {
        let body = patch.body.to_string().into();
        let mut call = Call::object("patch", patch.old_version.as_ref().unwrap_or(kind), key)
            .subresource(patch.subresource)
            .param("fieldManager", MANAGER)
            .sending(Method::PATCH, "application/merge-patch+json", body);
        self.count_write();
        let mut reply = self.cluster.send(&mut call).await?;
        if patch.old_version.is_some() {
            let mut call = Call::object("get", kind, key);
            reply = self.cluster.send(&mut call).await?;
        }
        decode(kind, &reply.text)
    }

    fn count_write(&self) {
        let interval = Duration::from_secs(1) / self.migration.conversion.migration_rate.max(1);
        let mut next_write = self.next_write.lock();
        *next_write = Instant::now().max(*next_write) + interval;
    }
}
