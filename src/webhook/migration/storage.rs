//! Follows which versions a CRD stores, and narrows `status.storedVersions` when that is proved safe.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Method;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::{MANAGER, Migration, Report, sweep::read_page};
use crate::{
    api::Call,
    error::{Error, ErrorKind},
    object::{Cluster, Key, Kind, Version},
};

/// The CRD's annotation that holds a [`Mark`] while a migration is under way.
const MARK: &str = "lapstrake.dev/migration";

/// How long the other API servers are given to take in a storage version after one of them has. No
/// request can ask them all.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// How often the CRD is read while objects are rewritten.
const POLL_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_POLL_PERIOD: Duration = Duration::from_secs(60);

/// How often `storedVersions` is written if the CRD keeps changing in harmless ways.
const MAX_ATTEMPTS: usize = 5;

/// The proof that each object with a resourceVersion above `since` is stored at `version`. It holds for
/// the CRD with this `uid` and `generation`. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Mark {
    uid: String,
    generation: i64,
    version: String,
    since: String,
}

pub(super) struct Storage<'a> {
    migration: &'a Migration,
    cluster: &'a Cluster,
    /// The CRD as it was last read.
    crd: Crd,
    /// This is `None` unless objects must be rewritten.
    mark: Option<Mark>,
}

impl<'a> Storage<'a> {
    /// Waits until the installed CRD stores the version that the operator declares.
    pub(super) async fn when_ready(
        migration: &'a Migration,
        cluster: &'a Cluster,
        report: Report<'_>,
    ) -> Result<Self, Error> {
        let mut storage = Self {
            migration,
            cluster,
            crd: Crd::default(),
            mark: None,
        };
        let mut delay = POLL_PERIOD;
        loop {
            storage.crd = storage.read().await?;
            if storage.stores_ours(&storage.crd) {
                return Ok(storage);
            }
            let waiting = format!("waiting for the CRD to store {}", storage.version());
            tracing::warn!(crd = storage.crd.name_any(), "the migration is {waiting}");
            report(waiting);
            sleep(delay).await;
            delay = LONGEST_POLL_PERIOD.min(delay * 2);
        }
    }

    pub(super) fn crd(&self) -> &Crd {
        &self.crd
    }

    /// Returns the resourceVersion up to which objects may be stored at another version, or `None` if
    /// none is.
    pub(super) async fn begin(&mut self, report: Report<'_>) -> Result<Option<Version>, Error> {
        let status = self.crd.status.clone().unwrap_or_default();
        if status.stored_versions.unwrap_or_default() == [self.version()] {
            return Ok(None);
        }
        let saved = self.crd.annotations().get(MARK);
        let saved = saved.and_then(|text| serde_json::from_str::<Mark>(text).ok());
        let saved = saved.filter(|mark| {
            mark.version == self.version() && follows(&self.crd, &mark.uid, mark.generation)
        });
        let since = match saved {
            Some(mark) => mark.since,
            None => {
                report(format!(
                    "waiting for the API servers to store {}",
                    self.version()
                ));
                self.settle().await?;
                self.latest_version().await?
            }
        };
        let version = Version::from(since.as_str());
        self.mark = Some(Mark {
            uid: self.crd.uid().unwrap_or_default(),
            generation: self.crd.metadata.generation.unwrap_or_default(),
            version: self.version().into(),
            since,
        });
        self.observe().await?;
        Ok(Some(version))
    }

    /// Returns once it is no longer certain that the storage version has stayed the same.
    pub(super) async fn until_disturbed(&mut self) -> Error {
        while self.mark.is_some() {
            sleep(POLL_PERIOD).await;
            if let Err(error) = self.observe().await {
                return error;
            }
        }
        std::future::pending().await
    }

    /// Narrows `storedVersions` if the operator sees every object, and says where things stand.
    pub(super) async fn finish(&mut self) -> Result<String, Error> {
        let version = self.version();
        if self.mark.is_some() && self.migration.namespaces.is_some() {
            return Ok(format!(
                "migrated to {version} in the operator's namespaces only, so `storedVersions` is \
                 unchanged"
            ));
        }
        let mut attempts = 1;
        while self.mark.is_some() {
            self.observe().await?;
            let narrowed = json!({
                "metadata": {"resourceVersion": self.crd.metadata.resource_version},
                "status": {"storedVersions": [version]},
            });
            match self.patch(Some("status"), &narrowed).await {
                Ok(()) => self.mark = None,
                Err(error) if error.kind() == ErrorKind::Conflict && attempts < MAX_ATTEMPTS => {
                    attempts += 1;
                }
                Err(error) => return Err(error),
            }
        }
        self.save_mark().await?;
        Ok(format!("migrated to {version}"))
    }

    fn version(&self) -> &'a str {
        self.migration.conversion.stored.version()
    }

    fn stores_ours(&self, crd: &Crd) -> bool {
        let mut versions = crd.spec.versions.iter();
        versions.any(|version| version.storage && version.name == self.version())
    }

    /// Reads the CRD again, and fails unless it has stored our version ever since the last read.
    async fn observe(&mut self) -> Result<(), Error> {
        let crd = self.read().await?;
        let uid = self.crd.uid().unwrap_or_default();
        let generation = self.crd.metadata.generation.unwrap_or_default();
        if !self.stores_ours(&crd) || !follows(&crd, &uid, generation) {
            let cause = "its storage version may have changed meanwhile";
            let error = Error::cannot(ErrorKind::Conflict, "migrate", crd.name_any(), cause);
            return Err(error.remedy("wait for the migration to start again"));
        }
        self.crd = crd;
        if let Some(mark) = &mut self.mark {
            mark.generation = self.crd.metadata.generation.unwrap_or_default();
            self.save_mark().await?;
        }
        Ok(())
    }

    /// Waits until no API server should still write objects at an earlier storage version.
    async fn settle(&mut self) -> Result<(), Error> {
        let mut taken_in_at: Option<Instant> = None;
        loop {
            if self.is_taken_in().await? {
                if taken_in_at.get_or_insert_with(Instant::now).elapsed() >= SETTLING_TIME {
                    return Ok(());
                }
            } else {
                taken_in_at = None;
            }
            sleep(POLL_PERIOD).await;
            self.observe().await?;
        }
    }

    /// Asks an API server's discovery whether it stores our version. One that does not say is believed.
    async fn is_taken_in(&self) -> Result<bool, Error> {
        let stored = &self.migration.conversion.stored;
        let digest = Sha256::digest(format!("{}/{}", stored.api_version(), stored.name()));
        let ours = STANDARD.encode(digest.get(..8).unwrap_or_default());

        let without_plural = Kind::new(self.migration.target().api_version(), stored.name(), "");
        let mut call = Call::collection("discover", &without_plural, None);
        let reply = self.cluster.send(&mut call).await?;
        let served: Value = reply.text.parse().unwrap_or_default();
        let mut resources = served["resources"].as_array().into_iter().flatten();
        let resource = resources.find(|resource| resource["name"] == stored.plural());
        let hash = resource.map(|resource| &resource["storageVersionHash"]);
        Ok(hash.is_some_and(|hash| hash.is_null() || *hash == ours))
    }

    /// Returns a resourceVersion that is no older than any object of the kind.
    async fn latest_version(&self) -> Result<String, Error> {
        let namespace = self.migration.namespaces.iter().flatten().next();
        let namespace = namespace.map(String::as_str);
        let page = read_page(self.cluster, self.migration.target(), namespace, 1, None).await?;
        Ok(page.metadata.resource_version.unwrap_or_default())
    }

    /// Brings the annotation up to date. An operator that sees only some namespaces may share the CRD
    /// with other installations, and leaves it alone.
    async fn save_mark(&mut self) -> Result<(), Error> {
        let text = self.mark.as_ref().map(|mark| json!(mark).to_string());
        if self.migration.namespaces.is_some() || self.crd.annotations().get(MARK) == text.as_ref()
        {
            return Ok(());
        }
        let patch = json!({"metadata": {"annotations": {MARK: text}}});
        self.patch(None, &patch).await
    }

    async fn read(&self) -> Result<Crd, Error> {
        let (kind, key) = self.address();
        let mut call = Call::object("get", &kind, &key);
        let reply = self.cluster.send(&mut call).await?;
        serde_json::from_str(&reply.text)
            .map_err(|error| Error::cannot(ErrorKind::Decode, "decode the CRD", key.name(), error))
    }

    async fn patch(&self, subresource: Option<&'static str>, patch: &Value) -> Result<(), Error> {
        let (kind, key) = self.address();
        let body = patch.to_string().into();
        let mut call = Call::object("patch", &kind, &key)
            .subresource(subresource)
            .param("fieldManager", MANAGER)
            .sending(Method::PATCH, "application/merge-patch+json", body);
        self.cluster.send(&mut call).await.map(drop)
    }

    fn address(&self) -> (Kind, Key) {
        let name = self.migration.conversion.crd_name();
        (Kind::of::<Crd>(), Key::new(None, &name))
    }
}

/// Returns `true` if `crd` is at most one change past `generation`. To change the storage version and
/// change it back takes two, whereas a new `caBundle` takes one.
fn follows(crd: &Crd, uid: &str, generation: i64) -> bool {
    let steps = crd
        .metadata
        .generation
        .and_then(|now| now.checked_sub(generation));
    crd.metadata.uid.as_deref() == Some(uid) && matches!(steps, Some(0 | 1))
}
