//! Asks the API server whether we have an RBAC permission.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::{Value, json};

use super::Call;
use crate::{
    error::Error,
    object::{Cluster, Kind},
};

/// One verb on one resource, as the server is asked about it. `None` is every namespace, or every name.
pub(crate) struct Access<'a> {
    pub(crate) verb: &'a str,
    pub(crate) group: &'a str,
    /// With any subresource after a `/`.
    pub(crate) resource: &'a str,
    pub(crate) namespace: Option<&'a str>,
    pub(crate) name: Option<&'a str>,
}

impl Access<'_> {
    /// Every client may ask this about itself.
    pub(crate) async fn is_allowed(&self, cluster: &Cluster) -> Result<bool, Error> {
        let Self {
            verb,
            group,
            resource,
            namespace,
            name,
        } = *self;
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": namespace, "name": name,
        }}});
        let reviews = Kind::of::<SelfSubjectAccessReview>();
        let call = Call::collection("create", &reviews, None);
        let mut call = call.sending(
            http::Method::POST,
            "application/json",
            review.to_string().into(),
        );
        let answer: Value =
            serde_json::from_str(&cluster.send(&mut call).await?.text).unwrap_or_default();
        Ok(answer["status"]["allowed"] == true)
    }
}
