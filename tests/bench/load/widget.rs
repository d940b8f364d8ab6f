//! Defines the `Widget` kind and its ConfigMaps.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{CustomResource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};

/// The name of every Widget operator, and its field manager.
pub(crate) const MANAGER: &str = "widget-operator";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "bench.example.com", version = "v1", kind = "Widget")]
#[kube(namespaced, schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub(crate) struct WidgetSpec {
    /// The text that the Widget's ConfigMaps hold.
    value: String,
    /// The size of the Widget's set of ConfigMaps. The default is 1.
    children: Option<usize>,
    /// The name of a Secret that the Widget refers to.
    pub(crate) secret: Option<String>,
    /// How long the Widget's handler blocks its thread.
    pub(crate) block_seconds: Option<u64>,
}

impl Widget {
    /// Returns the Widget's only ConfigMap, which changes whenever `secret` does.
    pub(crate) fn config_map(&self, secret: Option<&Secret>) -> ConfigMap {
        self.child(self.name_any(), secret)
    }

    /// Returns the Widget's set of ConfigMaps.
    pub(crate) fn children(&self) -> Vec<ConfigMap> {
        (0..self.spec.children.unwrap_or(1))
            .map(|index| self.child(format!("{}-{index}", self.name_any()), None))
            .collect()
    }

    fn child(&self, name: String, secret: Option<&Secret>) -> ConfigMap {
        let version = secret.and_then(ResourceExt::resource_version);
        let data = [
            ("value".into(), self.spec.value.clone()),
            ("secretVersion".into(), version.unwrap_or_default()),
        ];
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name),
                ..Default::default()
            },
            data: Some(data.into()),
            ..Default::default()
        }
    }
}
