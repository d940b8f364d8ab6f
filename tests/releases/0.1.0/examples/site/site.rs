//! The `Site` kind, and the three objects that serve one.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "bench.example.com", version = "v1", kind = "Site", namespaced)]
#[kube(status = "SiteStatus", schema = "disabled")]
pub(crate) struct SiteSpec {
    html: String,
    replicas: i32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SiteStatus {
    pub(crate) observed_generation: Option<i64>,
    pub(crate) config_map: Option<String>,
}

impl Site {
    pub(crate) fn config_map(&self) -> serde_json::Result<ConfigMap> {
        from_value(json!({"metadata": {"name": self.name_any()}, "data": {"index.html": self.spec.html}}))
    }

    pub(crate) fn deployment(&self) -> serde_json::Result<Deployment> {
        let name = self.name_any();
        from_value(json!({"metadata": {"name": self.name_any()}, "spec": {
            "replicas": self.spec.replicas,
            "selector": {"matchLabels": {"site": name}},
            "template": {"metadata": {"labels": {"site": name}}, "spec": {
                "containers": [{
                    "name": "nginx",
                    "image": "nginx",
                    "resources": {"requests": {"cpu": "0.5"}},
                    "volumeMounts": [{"name": "html", "mountPath": "/usr/share/nginx/html"}],
                }],
                "volumes": [{"name": "html", "configMap": {"name": name}}],
            }},
        }}))
    }

    pub(crate) fn service(&self) -> serde_json::Result<Service> {
        from_value(json!({"metadata": {"name": self.name_any()}, "spec": {
            "clusterIP": "None",
            "selector": {"site": self.name_any()},
            "ports": [{"port": 80}],
        }}))
    }
}
