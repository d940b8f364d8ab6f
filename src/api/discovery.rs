//! Asks an API server which kinds it serves, and what their schemas are.

use std::collections::HashMap;

use futures::future::try_join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIGroupList, APIResourceList};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::Call;
use crate::{
    error::{Error, ErrorKind},
    object::{Cluster, Kind},
};

/// The API discovery of one cluster, from [`Context::discovery`](crate::Context::discovery).
///
/// Every call asks the API server, and needs no RBAC permission. Keep the answers that you need in
/// each reconcile.
#[derive(Clone, Debug)]
pub struct Discovery {
    cluster: Cluster,
    /// Whether `cluster` is another cluster than the controller's.
    is_remote: bool,
}

/// The part of an OpenAPI v3 document that holds its schemas, which are left unparsed.
#[derive(Deserialize)]
struct OpenApi {
    #[serde(default)]
    components: Components,
}

#[derive(Default, Deserialize)]
struct Components {
    #[serde(default)]
    schemas: HashMap<String, Box<RawValue>>,
}

impl Discovery {
    pub(crate) fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            is_remote: false,
        }
    }

    /// Asks another cluster than the controller's. The kinds that are found belong to that cluster.
    #[must_use]
    pub fn in_cluster(self, cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            is_remote: true,
        }
    }

    /// Returns the names of all API groups. The first is the core group, whose name is empty.
    ///
    /// # Errors
    ///
    /// Fails with the error of the request, such as [`ErrorKind::Unreachable`].
    pub async fn groups(&self) -> Result<Vec<String>, Error> {
        let list: APIGroupList = self.get("the API groups", &["apis"]).await?;
        let named = list.groups.into_iter().map(|group| group.name);
        Ok([String::new()].into_iter().chain(named).collect())
    }

    /// Returns the kinds of an API group, once for each version that serves them, starting with the
    /// group's preferred version. A group that the API server does not have has no kinds.
    ///
    /// Kinds that cannot be listed and deleted, such as reviews and metrics, are left out.
    ///
    /// # Errors
    ///
    /// Fails with the error of a request, such as [`ErrorKind::Api`] if the group belongs to an
    /// aggregated API server that is down.
    pub async fn kinds(&self, group: &str) -> Result<Vec<Kind>, Error> {
        if group.is_empty() {
            return self.kinds_at("v1", &["api", "v1"]).await;
        }
        let path = ["apis", group];
        let Some(found) = self.get_if_served::<APIGroup>(group, &path).await? else {
            return Ok(Vec::new());
        };
        let mut versions = found.versions;
        versions.sort_by_key(|version| Some(version) != found.preferred_version.as_ref());
        let requests = versions.iter().map(|version| async {
            let path = ["apis", group, &version.version];
            self.kinds_at(&version.group_version, &path).await
        });
        Ok(try_join_all(requests).await?.concat())
    }

    /// Returns the OpenAPI v3 schema of the kind called `name`, or `None` if the API server has not
    /// published one. The schema of a new CRD appears a moment after the CRD is established.
    ///
    /// The request fetches the schemas of the whole `api_version`, which can take megabytes.
    ///
    /// # Errors
    ///
    /// Fails with the error of the request, such as [`ErrorKind::Unreachable`].
    pub async fn schema(&self, api_version: &str, name: &str) -> Result<Option<Value>, Error> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let path = match group {
            "" => vec!["openapi", "v3", "api", version],
            _ => vec!["openapi", "v3", "apis", group, version],
        };
        let Some(document) = self.get_if_served::<OpenApi>(api_version, &path).await? else {
            return Ok(None);
        };
        let suffix = format!(".{name}");
        let describes_kind = |schema: &Value| {
            let kinds = schema["x-kubernetes-group-version-kind"].as_array();
            let mut kinds = kinds.into_iter().flatten();
            kinds.any(|kind| kind["group"] == group && kind["kind"] == name)
        };
        let schemas = document.components.schemas.into_iter();
        Ok(schemas
            .filter(|(title, _)| title.ends_with(&suffix))
            .filter_map(|(_, schema)| serde_json::from_str(schema.get()).ok())
            .find(describes_kind))
    }

    async fn kinds_at(&self, api_version: &str, path: &[&str]) -> Result<Vec<Kind>, Error> {
        let served: Option<APIResourceList> = self.get_if_served(api_version, path).await?;
        let mut kinds = Vec::new();
        for resource in served.unwrap_or_default().resources {
            let has_verb = |wanted: &str| resource.verbs.iter().any(|verb| verb == wanted);
            if resource.name.contains('/') || !has_verb("list") || !has_verb("delete") {
                continue;
            }
            let mut kind = Kind::new(api_version, resource.kind, resource.name);
            if !resource.namespaced {
                kind = kind.cluster_scoped();
            }
            if self.is_remote {
                kind = kind.in_cluster(&self.cluster);
            }
            kinds.push(kind);
        }
        Ok(kinds)
    }

    /// Reads the document at `path`, or returns `None` if the API server does not have it.
    async fn get_if_served<T: DeserializeOwned>(
        &self,
        subject: &str,
        path: &[&str],
    ) -> Result<Option<T>, Error> {
        match self.get(subject, path).await {
            Err(error) if matches!(error.kind(), ErrorKind::UnknownKind | ErrorKind::Gone) => {
                // A gateway that has lost its route answers 404 too, but does so for every path.
                self.cluster.discover_uncached("v1", "Namespace").await?;
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Reads the document at `path`. An error calls the document `subject`.
    async fn get<T: DeserializeOwned>(&self, subject: &str, path: &[&str]) -> Result<T, Error> {
        let label = Kind::new(subject, "APIGroup", "");
        let mut call = Call::discovery(&label).at_path(path);
        let reply = self.cluster.send(&mut call).await?;
        serde_json::from_str(&reply.text).map_err(|error| call.unreachable(error))
    }
}
