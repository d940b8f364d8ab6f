//! Interprets the `Status` with which the API server refuses a request.

use std::fmt::Write as _;

use kube::core::{Status, response::StatusCause};

use crate::{error::ErrorKind, object::Kind};

/// The API server's reasons for refusing a Secret. A reason comes before any other that it contains.
const KNOWN_REASONS: [&str; 14] = [
    "field is immutable when `immutable` is set",
    "field is immutable",
    "a valid config key must consist of alphanumeric characters, '-', '_' or '.'",
    "must be no more than 253 characters",
    "may not be more than 1048576 bytes",
    "may not be more than 262144 bytes",
    "Required value",
    "failed to create typed patch object",
    "field not declared in schema",
    "expected string",
    "illegal base64 data",
    "cannot unmarshal",
    "request is too large",
    "failed calling webhook",
];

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
        403 if status
            .message
            .contains("attempting to grant RBAC permissions") =>
        {
            (
                ErrorKind::Forbidden,
                Some(
                    "declare those rights with `Controller::uses`, or declare `escalate` (to write a \
                 role) or `bind` (to write a binding) on roles or clusterroles",
                ),
            )
        }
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
        422 if says_immutable(&status.message) => (
            ErrorKind::Api,
            Some("keep the present value, or delete the object and create it again"),
        ),
        _ => (ErrorKind::Api, None),
    }
}

/// Returns `true` if a message of the API server says that a field cannot be changed. No reason code
/// marks that, and the wording differs from kind to kind.
pub(crate) fn says_immutable(message: &str) -> bool {
    const WORDINGS: [&str; 7] = [
        "immutable",
        "may not change",
        "may not be changed",
        "cannot change",
        "cannot be changed",
        "are forbidden",
        "can not be less than",
    ];
    WORDINGS.iter().any(|wording| message.contains(wording))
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

/// Makes the paths in the refusal of a custom resource's status start at the object's root.
///
/// Older API servers, such as 1.30, give the paths of schema violations from within the status: they
/// say `conditions[0].message` for `status.conditions[0].message`.
pub(super) fn complete_status_paths(refusal: &mut Status, kind: &Kind) {
    const ROOT_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
    // The server's own validation begins with the kind. A webhook's causes have whole paths.
    let own_prefix = format!("{}.{} ", kind.name(), kind.group());
    if kind.is_built_in() || !refusal.message.starts_with(&own_prefix) {
        return;
    }
    let Some(details) = &mut refusal.details else {
        return;
    };
    for cause in &mut details.causes {
        let first = cause.field.split(['.', '[']).next().unwrap_or_default();
        if matches!(first, "" | "<nil>") || ROOT_FIELDS.contains(&first) {
            continue;
        }
        let violation = format!("{}: {}", cause.field, cause.message);
        for before in [" ", "["] {
            let (old, new) = (
                format!("{before}{violation}"),
                format!("{before}status.{violation}"),
            );
            refusal.message = refusal.message.replace(&old, &new);
        }
        cause.field.insert_str(0, "status.");
    }
}

/// Removes from `status` everything that could be one of a Secret's values, and keeps the reasons.
///
/// The API server quotes the values that it cannot parse or does not accept, and so may a webhook,
/// in any form. A message is therefore rebuilt from the parts that are known to hold no value.
pub(super) fn withhold_values(status: &mut Status) {
    let mut message = match denier(&status.message) {
        Some(denier) => format!("{denier} denied it, in words that may quote its values"),
        None => "the server refused it, in words that may quote its values".into(),
    };
    let causes = status.details.as_mut().map(|details| &mut details.causes);
    match causes.filter(|causes| !causes.is_empty()) {
        None => message += &with_colon(&known_reasons(&status.message)),
        Some(causes) => {
            for cause in causes {
                cause.message = reason_of(cause);
                let reason = with_colon(&cause.message);
                _ = write!(message, ", {} at `{}`{reason}", cause.reason, cause.field);
            }
        }
    }
    status.message = message;
}

/// Returns the words that name the admission webhook or policy which has denied a request.
fn denier(message: &str) -> Option<&str> {
    let (before, _) = message.split_once(" denied ")?;
    if before.starts_with("admission webhook ") {
        return Some(before);
    }
    let (_, policy) = before.split_once(" is forbidden: ")?;
    policy
        .starts_with("ValidatingAdmissionPolicy ")
        .then_some(policy)
}

/// Returns the part of a cause's message that says what is wrong.
fn reason_of(cause: &StatusCause) -> String {
    // The checks of the metadata quote the name or the label first, and then give a fixed text.
    if cause.field.starts_with("metadata.")
        && let Some(quoted) = cause.message.strip_prefix("Invalid value: \"")
        && let Some((_, reason)) = quoted.rsplit_once("\": ")
    {
        return reason.into();
    }
    // The parser's own message would quote a character of the value.
    if cause.message.contains("<secret contents redacted>") {
        return "it is not valid JSON".into();
    }
    known_reasons(&cause.message)
}

fn known_reasons(message: &str) -> String {
    let mut found: Vec<&str> = Vec::new();
    for reason in KNOWN_REASONS {
        if message.contains(reason) && !found.iter().any(|longer| longer.contains(reason)) {
            found.push(reason);
        }
    }
    found.join(": ")
}

fn with_colon(text: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    format!(": {text}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_old_server_s_paths_into_a_status_are_completed() {
        let causes = ["phase", "a[0].phase", "status.b", "metadata.uid", "<nil>"]
            .map(|field| json!({"field": field, "message": "Required value"}));
        let message =
            r#"Foo.a.io "x" is invalid: [phase: Required value, a[0].phase: Required value]"#;
        let refusal = json!({"message": message, "details": {"causes": causes}});
        let mut refusal: Status = serde_json::from_value(refusal).unwrap();
        complete_status_paths(&mut refusal, &Kind::new("a.io/v1", "Foo", "foos"));
        assert_eq!(
            refusal.message,
            r#"Foo.a.io "x" is invalid: [status.phase: Required value, status.a[0].phase: Required value]"#
        );
        let fields = refusal
            .details
            .unwrap()
            .causes
            .into_iter()
            .map(|it| it.field);
        assert_eq!(
            Vec::from_iter(fields),
            [
                "status.phase",
                "status.a[0].phase",
                "status.b",
                "metadata.uid",
                "<nil>"
            ]
        );
    }

    #[test]
    fn a_denial_of_a_secret_names_the_denier_and_none_of_its_words() {
        for denier in [
            r#"admission webhook "rules.example.com""#,
            r#"secrets "a" is forbidden: ValidatingAdmissionPolicy 'rules' with binding 'all'"#,
        ] {
            let message = format!("{denier} denied the request: hunter2 is denied as too short");
            let status = json!({"message": message, "details": {"causes": [{"message": message}]}});
            let mut status: Status = serde_json::from_value(status).unwrap();
            withhold_values(&mut status);
            assert!(status.message.contains("rules"), "{status:?}");
            assert!(!format!("{status:?}").contains("hunter2"), "{status:?}");
        }
    }
}
