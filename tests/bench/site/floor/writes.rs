//! The writes of the Site benchmark, as text that is filled in without being parsed or escaped.

use crate::{Site, connection::Connection};

const SITES: &str = "/apis/bench.example.com/v1/namespaces/default/sites";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const SERVICES: &str = "/api/v1/namespaces/default/services";

const METADATA: &str = r#"{"name":"$name",
    "labels":{"app.kubernetes.io/managed-by":"site-operator"},
    "ownerReferences":[{"apiVersion":"bench.example.com/v1","kind":"Site","name":"$name",
        "uid":"$uid","controller":true}]}"#;
const CONFIG_MAP: &str = r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":$metadata,
    "data":{"index.html":"$html"}}"#;
const DEPLOYMENT: &str = r#"{"apiVersion":"apps/v1","kind":"Deployment","metadata":$metadata,
    "spec":{"replicas":$replicas,"selector":{"matchLabels":{"site":"$name"}},
    "template":{"metadata":{"labels":{"site":"$name"}},"spec":{
        "containers":[{"name":"nginx","image":"nginx","resources":{"requests":{"cpu":"0.5"}},
            "volumeMounts":[{"name":"html","mountPath":"/usr/share/nginx/html"}]}],
        "volumes":[{"name":"html","configMap":{"name":"$name"}}]}}}}"#;
const SERVICE: &str = r#"{"apiVersion":"v1","kind":"Service","metadata":$metadata,
    "spec":{"clusterIP":"None","selector":{"site":"$name"},"ports":[{"port":80}]}}"#;
const STATUS: &str = r#"{"apiVersion":"bench.example.com/v1","kind":"Site",
    "status":{"observedGeneration":$generation,"configMap":"$name"}}"#;

#[derive(Clone, Copy)]
pub(crate) enum Write {
    AddFinalizer,
    ConfigMap,
    Deployment,
    Service,
    Status,
    RemoveFinalizer,
}

impl Write {
    /// Queues this write for `site`, and returns the id of its stream.
    pub(crate) fn send(self, site: &Site, connection: &mut Connection) -> u32 {
        let (collection, subresource, template) = match self {
            Self::AddFinalizer => {
                return set_finalizers(site, r#"["bench.example.com/cleanup"]"#, connection);
            }
            Self::RemoveFinalizer => return set_finalizers(site, "null", connection),
            Self::ConfigMap => (CONFIG_MAPS, "", CONFIG_MAP),
            Self::Deployment => (DEPLOYMENTS, "", DEPLOYMENT),
            Self::Service => (SERVICES, "", SERVICE),
            Self::Status => (SITES, "/status", STATUS),
        };
        let name = &site.metadata.name;
        let path =
            format!("{collection}/{name}{subresource}?fieldManager=site-operator&force=true");
        let mut body = String::with_capacity(1024);
        fill_in(template, site, &mut body);
        connection.send("PATCH", &path, "application/apply-patch+yaml", &body)
    }
}

fn set_finalizers(site: &Site, finalizers: &str, connection: &mut Connection) -> u32 {
    let path = format!("{SITES}/{}", site.metadata.name);
    let body = format!(r#"{{"metadata":{{"finalizers":{finalizers}}}}}"#);
    connection.send("PATCH", &path, "application/merge-patch+json", &body)
}

/// Appends `template` to `body`, with each `$word` replaced by that value of `site`.
fn fill_in(template: &str, site: &Site, body: &mut String) {
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('$') {
        body.push_str(before);
        rest = after.trim_start_matches(char::is_lowercase);
        match &after[..after.len() - rest.len()] {
            "metadata" => fill_in(METADATA, site, body),
            "name" => body.push_str(&site.metadata.name),
            "uid" => body.push_str(&site.metadata.uid),
            "generation" => body.push_str(&site.metadata.generation.to_string()),
            "html" => body.push_str(&site.spec.html),
            "replicas" => body.push_str(&site.spec.replicas.to_string()),
            word => unreachable!("a template names the unknown value {word}"),
        }
    }
    body.push_str(rest);
}
