use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "test.example.com",
    version = "v1",
    kind = "Foo",
    plural = "foos",
    namespaced,
    status = "FooStatus"
)]
#[kube(derive = "Default")]
pub(crate) struct FooSpec {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) value: String,
    /// The schema lets it be negative, which the Rust type does not.
    #[schemars(with = "Option<i64>")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) count: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FooStatus {
    pub(crate) value: Option<String>,
    pub(crate) count: Option<u32>,
    pub(crate) observed_generation: Option<i64>,
    pub(crate) conditions: Option<Vec<Condition>>,
}

/// Cluster-scoped, and with no status subresource.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Globe")]
pub(crate) struct GlobeSpec {
    pub(crate) value: String,
}

impl Foo {
    pub(crate) fn status(&self) -> FooStatus {
        self.status.clone().unwrap_or_default()
    }

    /// The status that says that this spec has been served.
    pub(crate) fn served(&self) -> FooStatus {
        FooStatus {
            value: Some(self.spec.value.clone()),
            observed_generation: self.metadata.generation,
            ..Default::default()
        }
    }
}
