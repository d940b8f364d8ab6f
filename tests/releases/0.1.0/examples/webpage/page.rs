//! The `WebPage` kind, and the objects that serve one.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    CustomResource, ResourceExt,
    api::{DynamicObject, ObjectMeta},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "WebPage", namespaced, status = "WebPageStatus")]
#[kube(printcolumn = r#"{"name": "URL", "type": "string", "jsonPath": ".status.url"}"#)]
pub(crate) struct WebPageSpec {
    pub(crate) html: String,
    #[serde(default = "one")]
    pub(crate) replicas: u16,
}

fn one() -> u16 {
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
    fn child(&self) -> ObjectMeta {
        let labels = Some([("example.com/page".into(), self.name_any())].into());
        ObjectMeta { name: Some(self.name_any()), labels, ..ObjectMeta::default() }
    }

    pub(crate) fn config_map(&self) -> ConfigMap {
        let data = Some([("index.html".into(), self.spec.html.clone())].into());
        ConfigMap { metadata: self.child(), data, ..ConfigMap::default() }
    }

    pub(crate) fn deployment(&self, html: &ConfigMap, image: &str) -> serde_json::Result<Deployment> {
        let name = self.name_any();
        from_value(json!({"metadata": self.child(), "spec": {
            "replicas": self.spec.replicas,
            "selector": {"matchLabels": {"example.com/page": name}},
            "template": {
                "metadata": {"labels": {"example.com/page": name}},
                "spec": {
                    "containers": [{
                        "name": "nginx",
                        "image": image,
                        "volumeMounts": [{"name": "html", "mountPath": "/usr/share/nginx/html"}],
                    }],
                    "volumes": [{"name": "html", "configMap": {"name": html.name_any()}}],
                },
            },
        }}))
    }

    pub(crate) fn service(&self) -> serde_json::Result<Service> {
        from_value(json!({"metadata": self.child(), "spec": {
            "selector": {"example.com/page": self.name_any()},
            "ports": [{"name": "http", "port": 80}],
        }}))
    }

    /// For clusters that run the Prometheus operator.
    pub(crate) fn monitor(&self, service: &Service) -> DynamicObject {
        let spec = json!({
            "selector": {"matchLabels": {"example.com/page": service.name_any()}},
            "endpoints": [{"port": "http"}],
        });
        DynamicObject { types: None, metadata: self.child(), data: json!({"spec": spec}) }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}.{}.svc", self.name_any(), self.namespace().unwrap_or_default())
    }
}
