//! Interprets the `Status` with which the API server refuses a request.

use std::fmt::Write as _;

use kube::core::Status;

use crate::{error::ErrorKind, object::Kind};

/// Returns the category of the API server's refusal of a request about objects of `kind`, and
/// advice on how to fix it, if there is any.
pub(super) fn classify(status: &Status, kind: &Kind) -> (ErrorKind, Option<&'static str>) {
    if is_too_large(status) {
        return (
            ErrorKind::TooLarge,
            Some("split the object, or keep the bulk of it outside the cluster"),
        );
    }
    match status.code {
        401 => (ErrorKind::Forbidden, Some("renew the credentials")),
        // A denial by RBAC reads `User "x" cannot get resource ...`. Other causes of a 403, such as
        // an exceeded quota, are not fixed by a permission.
        403 if status.message.contains(" cannot ") => (
            ErrorKind::Forbidden,
            Some("grant that right in a Role or ClusterRole"),
        ),
        403 => (ErrorKind::Forbidden, None),
        404 => match missing_resource(status) {
            None => (
                ErrorKind::UnknownKind,
                Some("install its CRD, or check the group and version"),
            ),
            Some(resource) if resource == kind.plural() => (ErrorKind::Gone, None),
            // An object of another kind is missing, such as the namespace.
            Some(_) => (ErrorKind::Api, None),
        },
        409 if status.is_already_exists() => (
            ErrorKind::AlreadyExists,
            Some("use `apply` to create or change it"),
        ),
        409 if has_cause(status, "FieldManagerConflict") => (
            ErrorKind::Conflict,
            Some("leave those fields out, or force the apply"),
        ),
        409 => (
            ErrorKind::Conflict,
            Some("read it again and repeat the change"),
        ),
        _ => (ErrorKind::Api, None),
    }
}

/// Returns `true` if the API server refused an object because of its size.
fn is_too_large(status: &Status) -> bool {
    let says = |text: &str| status.message.contains(text);
    let exceeds_request_limit = status.code == 413;
    // The limits of etcd and of its gRPC connection are reported as a plain 500.
    let exceeds_storage_limit =
        status.code == 500 && (says("request is too large") || says("ResourceExhausted"));
    // The limits on the data of a ConfigMap or Secret (1 MiB) and on annotations (256 KiB) are
    // reported as a 422 validation error.
    let exceeds_field_limit =
        has_cause(status, "FieldValueTooLong") && (says("1048576 bytes") || says("262144 bytes"));
    exceeds_request_limit || exceeds_storage_limit || exceeds_field_limit
}

fn has_cause(status: &Status, reason: &str) -> bool {
    let Some(details) = &status.details else {
        return false;
    };
    details.causes.iter().any(|cause| cause.reason == reason)
}

/// Returns the resource, such as `configmaps`, of the object that a 404 response names as missing.
/// Returns `None` if the response names no object, which means that the URL itself is not served.
fn missing_resource(status: &Status) -> Option<&str> {
    let details = status.details.as_ref()?;
    if details.name.is_empty() {
        return None;
    }
    // In a 404 response, the field called `kind` holds the resource's plural name.
    Some(&details.kind)
}

/// Replaces the messages in `status` with only the reason and the field path of each cause.
///
/// The API server quotes the values that it cannot parse or does not accept, and the values of a
/// Secret must not appear in errors.
pub(super) fn withhold_values(status: &mut Status) {
    status.message = "the server refused it, in words that may quote its values".into();
    let Some(details) = &mut status.details else {
        return;
    };
    for cause in &mut details.causes {
        cause.message.clear();
        _ = write!(status.message, ", {} at `{}`", cause.reason, cause.field);
    }
}
