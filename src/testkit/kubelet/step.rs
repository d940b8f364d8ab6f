//! The requests that the kubelet makes.

use http::Method;
use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};

use crate::{
    api::Call,
    error::Error,
    object::{Cluster, Key, Kind},
};

const FIELD_MANAGER: &str = "kubelet";

/// One request on behalf of a pod or a claim.
#[derive(Debug)]
pub(super) enum Step {
    /// Binds the pod to the node with this name.
    Bind(&'static str),
    /// Sends this merge patch to the object.
    Patch(Value),
    /// Merges this value into the object's status.
    SetStatus(Value),
    /// Deletes the object with no grace period.
    Remove,
    /// Applies this PersistentVolume.
    Provision(Value),
}

impl Step {
    /// Sends the request for `object`. Any change to `object` has a precondition, because the
    /// watch may be behind, and a StatefulSet gives a new pod the name of the old one.
    pub(super) async fn send(
        self,
        admin: &Cluster,
        kind: &Kind,
        object: &Value,
    ) -> Result<(), Error> {
        let metadata = &object["metadata"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let key = Key::new(metadata["namespace"].as_str(), name);
        let uid = &metadata["uid"];
        let locked = |mut patch: Value| {
            patch["metadata"]["resourceVersion"] = metadata["resourceVersion"].clone();
            patch
        };
        match self {
            Self::Bind(node) => {
                let binding = json!({
                    "apiVersion": "v1",
                    "kind": "Binding",
                    "metadata": {"name": name, "uid": uid},
                    "target": {"kind": "Node", "name": node},
                });
                let call = Call::object("bind", kind, &key).subresource(Some("binding"));
                send_json(admin, call, Method::POST, &binding).await
            }
            Self::Patch(patch) => merge(admin, kind, &key, None, &locked(patch)).await,
            Self::SetStatus(status) => {
                let patch = locked(json!({"status": status}));
                merge(admin, kind, &key, Some("status"), &patch).await
            }
            Self::Remove => {
                let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
                let call = Call::object("delete", kind, &key);
                send_json(admin, call, Method::DELETE, &options).await
            }
            Self::Provision(volume) => apply(admin, &Kind::of::<PersistentVolume>(), &volume).await,
        }
    }
}

async fn send_json(
    admin: &Cluster,
    call: Call<'_>,
    method: Method,
    body: &Value,
) -> Result<(), Error> {
    let mut call = call.sending(method, "application/json", body.to_string().into());
    admin.send(&mut call).await?;
    Ok(())
}

/// Sends a merge patch to an object, or to one of its subresources.
pub(super) async fn merge(
    admin: &Cluster,
    kind: &Kind,
    key: &Key,
    subresource: Option<&'static str>,
    patch: &Value,
) -> Result<(), Error> {
    let body = patch.to_string().into();
    let mut call = Call::object("patch", kind, key)
        .subresource(subresource)
        .param("fieldManager", FIELD_MANAGER)
        .sending(Method::PATCH, "application/merge-patch+json", body);
    admin.send(&mut call).await?;
    Ok(())
}

/// Applies a cluster-scoped object.
pub(super) async fn apply(admin: &Cluster, kind: &Kind, object: &Value) -> Result<(), Error> {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let key = Key::new(None, name);
    let mut call = Call::object("apply", kind, &key)
        .param("fieldManager", FIELD_MANAGER)
        .param("force", "true")
        .applying(object.to_string());
    admin.send(&mut call).await?;
    Ok(())
}

/// Returns the items of a JSON array, or none if `value` is anything else.
pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
