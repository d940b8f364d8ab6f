//! Words the error for a valid object that the live one cannot become. No value is quoted here.

use serde_json::Value;

use super::{
    super::{Write, field_set::Path},
    causes::{self, Cause},
    merge::Preview,
};
use crate::error::{Error, ErrorKind};

const RECREATE: &str = "state the present value again, or delete the object, \
    with whatever it holds, so that it is created anew";
const KEEP: &str = "state the present value again";

/// An error names at most this many of the changed fields below the field of one cause.
const MAX_FIELDS: usize = 5;

/// Returns the error for an apply that would change the immutable `field` of `live`, as `evidence` shows.
pub(in super::super) fn immutable(
    write: &Write,
    live: &Value,
    field: &str,
    evidence: &str,
) -> Error {
    let cause = format!("`{field}` is immutable, and {evidence}");
    write
        .error(ErrorKind::Usage, cause)
        .remedy(RECREATE)
        .with_immutable_field_in(live["metadata"]["uid"].as_str())
}

/// Returns the error for an apply that the API server refused, and that no removal gets through.
///
/// The API server's own words come last, because they can run to pages and may be cut off.
pub(super) fn stuck(
    write: &Write,
    refusal: &Error,
    preview: &Preview<'_>,
    is_partial: bool,
) -> Error {
    let Some(status) = refusal.status() else {
        return refusal.duplicate();
    };
    let causes = causes::of(refusal);
    let has_immutable_field = causes.iter().any(Cause::is_about_immutable_field);
    let mut findings = Vec::new();
    for cause in &causes {
        if has_immutable_field && !cause.is_about_immutable_field() {
            continue;
        }
        let finding = finding(cause, preview);
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    let can_be_replaced = !is_partial && !write.parts().is_primary;
    let remedy = if can_be_replaced { RECREATE } else { KEEP };
    let cause = format!(
        "{}; {remedy}. The server said: {} ({})",
        findings.join(", and "),
        status.message,
        status.code
    );
    let error = write
        .error(refusal.kind(), cause)
        .with_status(status.clone());
    // A CRD's transition rule has words of its own, so any objection that no removal answers counts
    // as being about an immutable field. But an unforced apply may not remove other managers'
    // fields, and an object that is too large is held up by their data.
    let is_transition_rule = write.is_forced() && !causes.iter().any(Cause::rules_out_removal);
    if has_immutable_field || is_transition_rule {
        error.with_immutable_field_in(preview.live["metadata"]["uid"].as_str())
    } else {
        error
    }
}

fn finding(cause: &Cause, preview: &Preview<'_>) -> String {
    let names = cause.names();
    let live = names.iter().fold(&preview.live, |value, name| &value[name]);
    let merged = names
        .iter()
        .fold(&preview.merged, |value, name| &value[name]);
    let mut changed = Vec::new();
    if live.is_object() && merged.is_object() {
        find_changes(&cause.field, live, merged, cause, &mut changed);
    }
    changed.truncate(MAX_FIELDS);

    let subject = if cause.field.is_empty() {
        "the object".to_owned()
    } else {
        format!("`{}`", cause.field)
    };
    let verdict = if cause.is_about_immutable_field() {
        "is immutable"
    } else {
        "is immutable, or conflicts with what the object already holds"
    };
    if changed.is_empty() {
        format!("{subject} {verdict}")
    } else {
        format!(
            "{subject} {verdict} (the apply changes {})",
            changed.join(", ")
        )
    }
}

/// Adds the fields below `path` in which `merged` differs from `live`.
fn find_changes(path: &str, live: &Value, merged: &Value, cause: &Cause, found: &mut Vec<String>) {
    let (Value::Object(live_fields), Value::Object(merged_fields)) = (live, merged) else {
        if !is_within(merged, live) {
            found.push(format!("`{}`", path.trim_start_matches('.')));
        }
        return;
    };
    let removed = live_fields
        .keys()
        .filter(|name| !merged_fields.contains_key(*name));
    for name in merged_fields.keys().chain(removed) {
        // The message for a StatefulSet lists the fields that may change, each in single quotes.
        if !cause.message.contains(&format!("'{name}'")) {
            find_changes(
                &format!("{path}.{name}"),
                &live[name],
                &merged[name],
                cause,
                found,
            );
        }
    }
}

/// Returns `true` if `live` is `stated` apart from defaults that the API server may have added.
fn is_within(stated: &Value, live: &Value) -> bool {
    match (stated, live) {
        (Value::Object(fields), Value::Object(_)) => fields
            .iter()
            .all(|(name, value)| is_within(value, &live[name])),
        (Value::Array(stated), Value::Array(live)) if stated.len() == live.len() => stated
            .iter()
            .zip(live)
            .all(|(stated, live)| is_within(stated, live)),
        _ => stated == live,
    }
}

/// Formats a path for a log line, as in `spec.ports[{"port":83}].name`.
pub(in super::super) fn describe(path: &Path) -> String {
    let mut text = String::new();
    for label in path {
        match label.split_once(':') {
            Some(("f", name)) => text.extend([".", name]),
            Some((_, key)) => text.extend(["[", key, "]"]),
            None => {}
        }
    }
    text.trim_start_matches('.').into()
}
