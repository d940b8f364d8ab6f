//! Defines the `WebPage` kind, and the Kubernetes objects that serve a WebPage.

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Service},
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    CustomResource, ResourceExt,
    api::{DynamicObject, ObjectMeta},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};

/// The label that holds the name of the WebPage on each of its dependents and pods.
const PAGE_LABEL: &str = "example.com/page";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "WebPage",
    namespaced,
    status = "WebPageStatus"
)]
#[kube(printcolumn = r#"{"name": "URL", "type": "string", "jsonPath": ".status.url"}"#)]
pub(crate) struct WebPageSpec {
    /// The contents of `index.html`.
    pub(crate) html: String,
    /// The number of pods that serve the page.
    #[serde(default = "default_replicas")]
    pub(crate) replicas: u16,
}

fn default_replicas() -> u16 {
    1
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WebPageStatus {
    pub(crate) url: Option<String>,
    pub(crate) ready_replicas: Option<i32>,
    pub(crate) observed_generation: Option<i64>,
    pub(crate) conditions: Vec<Condition>,
}

impl WebPage {
    /// Returns the name and labels of each dependent. The workflow adds the namespace and the owner
    /// reference.
    fn dependent_metadata(&self) -> ObjectMeta {
        ObjectMeta {
            name: Some(self.name_any()),
            labels: Some([(PAGE_LABEL.into(), self.name_any())].into()),
            ..ObjectMeta::default()
        }
    }

    /// Returns the ConfigMap that holds the page's HTML.
    pub(crate) fn config_map(&self) -> ConfigMap {
        ConfigMap {
            metadata: self.dependent_metadata(),
            data: Some([("index.html".into(), self.spec.html.clone())].into()),
            ..ConfigMap::default()
        }
    }

    /// Returns the Deployment that runs the nginx `image` with the ConfigMap `html` mounted.
    pub(crate) fn deployment(
        &self,
        html: &ConfigMap,
        image: &str,
    ) -> serde_json::Result<Deployment> {
        let name = self.name_any();
        from_value(json!({
            "metadata": self.dependent_metadata(),
            "spec": {
                "replicas": self.spec.replicas,
                "selector": {"matchLabels": {PAGE_LABEL: name}},
                "template": {
                    "metadata": {"labels": {PAGE_LABEL: name}},
                    "spec": {
                        "containers": [{
                            "name": "nginx",
                            "image": image,
                            "volumeMounts": [
                                {"name": "html", "mountPath": "/usr/share/nginx/html"},
                            ],
                        }],
                        "volumes": [{"name": "html", "configMap": {"name": html.name_any()}}],
                    },
                },
            },
        }))
    }

    /// Returns the Service that selects the page's pods.
    pub(crate) fn service(&self) -> serde_json::Result<Service> {
        from_value(json!({
            "metadata": self.dependent_metadata(),
            "spec": {
                "selector": {PAGE_LABEL: self.name_any()},
                "ports": [{"name": "http", "port": 80}],
            },
        }))
    }

    /// Returns the ServiceMonitor that tells the Prometheus operator to scrape `service`.
    pub(crate) fn monitor(&self, service: &Service) -> DynamicObject {
        let spec = json!({
            "selector": {"matchLabels": {PAGE_LABEL: service.name_any()}},
            "endpoints": [{"port": "http"}],
        });
        DynamicObject {
            types: None,
            metadata: self.dependent_metadata(),
            data: json!({"spec": spec}),
        }
    }

    /// Returns the URL of the page inside the cluster.
    pub(crate) fn url(&self) -> String {
        let namespace = self.namespace().unwrap_or_default();
        format!("http://{}.{namespace}.svc", self.name_any())
    }
}
