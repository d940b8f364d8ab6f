//! The stand-in's answers to discovery requests.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};

use super::{Reply, api_version_in};
use crate::object::Kind;

/// Answers a request for `path`, which names no resource, as a server that has `kinds` and Namespace.
pub(super) fn answer(kinds: &[Kind], path: &str) -> Reply {
    let segments: Vec<&str> = path.split('/').skip(1).collect();
    let document = match segments.as_slice() {
        ["apis"] => {
            let names: BTreeSet<&str> = kinds.iter().map(Kind::group).collect();
            let groups = names.into_iter().filter_map(|name| group(kinds, name));
            Some(json!({"groups": Vec::from_iter(groups)}))
        }
        ["apis", name] => group(kinds, name),
        // No kind has a schema.
        ["openapi", ..] => None,
        _ => Some(resources(kinds, &api_version_in(path))),
    };
    document.map(Reply::ok).unwrap_or_else(|| Reply {
        code: StatusCode::NOT_FOUND,
        body: json!({"status": "Failure", "reason": "NotFound", "code": 404}),
    })
}

/// Returns the `APIGroup` called `name`, or `None` if it has no kind or is the core group.
fn group(kinds: &[Kind], name: &str) -> Option<Value> {
    let mut versions = BTreeMap::new();
    for kind in kinds.iter().filter(|kind| kind.group() == name) {
        let (_, version) = kind.api_version().split_once('/')?;
        let entry = json!({"groupVersion": kind.api_version(), "version": version});
        versions.insert(version, entry);
    }
    let versions = Vec::from_iter(versions.into_values());
    Some(json!({"name": name, "preferredVersion": versions.first()?, "versions": versions}))
}

/// Returns the `APIResourceList` of `api_version`.
fn resources(kinds: &[Kind], api_version: &str) -> Value {
    let namespace_kind = Kind::of::<Namespace>();
    let mut resources = BTreeMap::new();
    for kind in kinds.iter().chain([&namespace_kind]) {
        if kind.api_version() == api_version {
            let resource = json!({
                "name": kind.plural(),
                "singularName": "",
                "kind": kind.name(),
                "namespaced": kind.is_namespaced(),
                "verbs": ["create", "delete", "get", "list", "patch", "update", "watch"],
            });
            resources.insert(kind.plural(), resource);
        }
    }
    json!({"groupVersion": api_version, "resources": Vec::from_iter(resources.values())})
}
