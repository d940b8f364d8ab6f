//! Asks the API server whether we have an RBAC permission.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::{Value, json};

use super::Call;
use crate::{
    error::Error,
    object::{Cluster, Kind},
};

/// One verb on one resource, in the form that a `SelfSubjectAccessReview` asks about.
pub(crate) struct Access<'a> {
    pub(crate) verb: &'a str,
    pub(crate) group: &'a str,
    /// The resource's plural name, followed by a slash and the subresource if there is one, as in
    /// `pods/status`.
    pub(crate) resource: &'a str,
    /// The namespace, or `None` to ask about all namespaces.
    pub(crate) namespace: Option<&'a str>,
    /// The name of one object, or `None` to ask about all objects.
    pub(crate) name: Option<&'a str>,
}

impl Access<'_> {
    /// Returns `true` if the cluster's client has this permission. Kubernetes lets every client ask
    /// about itself, so the question needs no RBAC permission of its own.
    pub(crate) async fn is_allowed(&self, cluster: &Cluster) -> Result<bool, Error> {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((self.resource, ""));
        let review = json!({
            "spec": {
                "resourceAttributes": {
                    "verb": self.verb,
                    "group": self.group,
                    "resource": resource,
                    "subresource": subresource,
                    "namespace": self.namespace,
                    "name": self.name,
                },
            },
        });
        let kind = Kind::of::<SelfSubjectAccessReview>();
        let mut call = Call::collection("create", &kind, None).sending(
            http::Method::POST,
            "application/json",
            review.to_string().into(),
        );
        let reply = cluster.send(&mut call).await?;
        let answer: Value = serde_json::from_str(&reply.text).unwrap_or_default();
        Ok(answer.pointer("/status/allowed") == Some(&Value::Bool(true)))
    }
}
