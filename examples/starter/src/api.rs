//! The custom resource. Its doc comments become the descriptions in the CRD.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A web page, and the server that serves it.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Site",
    namespaced,
    status = "SiteStatus"
)]
pub struct SiteSpec {
    /// The contents of the page.
    pub html: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SiteStatus {
    /// The size of the page that is served.
    pub bytes: Option<i64>,
    // StatusLayer fills in the next two fields.
    pub observed_generation: Option<i64>,
    pub conditions: Vec<Condition>,
}
