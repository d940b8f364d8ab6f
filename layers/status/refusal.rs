//! Reads what the API server's refusal of a status says about the fields in it.

use kube::core::response::StatusCause;
use lapstrake::{Error, ErrorKind};

/// Part of the message with which the API server refuses an apply whose body does not fit the
/// schema. The status code is 500, and the fields are named only in the message.
const BODY_MISMATCH: &str = "failed to create typed patch object";

/// What follows the path of a field that the schema lacks.
const UNDECLARED: &str = ": field not declared in schema";

/// Returns `true` if `error` is about what the status holds, so that another status may be accepted.
pub(super) fn is_about_content(error: &Error) -> bool {
    let Some(status) = error.status() else {
        return error.kind() == ErrorKind::Decode;
    };
    error.kind() == ErrorKind::TooLarge
        || matches!(status.code, 400 | 422)
        || status.message.contains(BODY_MISMATCH)
        || status.message.contains(UNDECLARED)
        // An admission webhook or policy chooses its own status code.
        || status.message.contains("denied the request")
        || status.message.contains("denied request")
}

/// Returns `true` if sending the same status again will fail until somebody changes something.
pub(super) fn is_lasting(error: &Error) -> bool {
    is_about_content(error) || matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NoStatus)
}

/// Returns the paths, such as `status.conditions[0].reason`, of the fields that an apply sent and
/// that the schema lacks.
pub(super) fn undeclared_fields(error: &Error) -> Vec<&str> {
    let message = message_of(error);
    if !message.contains(BODY_MISMATCH) {
        return Vec::new();
    }
    message
        .lines()
        .filter_map(|line| line.split_once(UNDECLARED))
        .filter_map(|(before, _)| before.rsplit_once(" ."))
        .map(|(_, path)| path)
        .collect()
}

/// Returns `true` if a schema lacks a field of the stored object, and not one of the request.
pub(super) fn is_about_stored_field(error: &Error) -> bool {
    let message = message_of(error);
    message.contains(UNDECLARED) && !message.contains(BODY_MISMATCH)
}

/// Returns the validation errors in `error`, each of which is about one field.
pub(super) fn causes(error: &Error) -> &[StatusCause] {
    match error.status().and_then(|status| status.details.as_ref()) {
        Some(details) => &details.causes,
        None => &[],
    }
}

/// Returns `true` if `error` names the field `name` of the status, or anything inside that field.
pub(super) fn names_field(error: &Error, name: &str) -> bool {
    let text = error.to_string();
    text.split(&format!("status.{name}"))
        .skip(1)
        .any(|rest| !rest.starts_with(char::is_alphanumeric))
}

/// Returns `reason` for a path such as `status.conditions[0].reason`, and `None` for a path that
/// does not lead into a condition.
pub(super) fn condition_field(path: &str) -> Option<&str> {
    let (_, field) = path.strip_prefix("status.conditions[")?.split_once("].")?;
    Some(field)
}

/// Returns 2 for a path such as `status.conditions[2].reason`.
pub(super) fn condition_index(path: &str) -> Option<usize> {
    let (index, _) = path.strip_prefix("status.conditions[")?.split_once(']')?;
    index.parse().ok()
}

fn message_of(error: &Error) -> &str {
    error.status().map_or("", |status| &status.message)
}
