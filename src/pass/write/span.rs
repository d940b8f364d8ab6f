//! The tracing span that covers one write, from the innermost layer to the API server and back.

use tracing::{Span, field::Empty};

use super::{Outcome, Write, Written};
use crate::{
    error::{Error, ErrorKind},
    telemetry::record_failure,
};

/// Opens the span of `write`. `OwnEventsLayer` fills in the field `mode`.
pub(super) fn open(write: &Write) -> Span {
    let kind = write.target().kind();
    let key = write.target().key();
    let subresource = match write.body().subresource() {
        Some(subresource) => Some(subresource.name),
        None => write.is_status().then_some("status"),
    };
    tracing::info_span!(
        "write",
        verb = write.body().verb(),
        api_version = kind.api_version(),
        kind = kind.name(),
        namespace = key.namespace(),
        name = key.name(),
        subresource,
        mode = Empty,
        conflicts = Empty,
        outcome = Empty,
        effect = Empty,
        error = Empty,
        "error.type" = Empty,
        lapstrake.detail = Empty,
    )
}

/// Records in the current span how many of a write's requests met a conflict, if any did.
pub(super) fn record_conflicts(conflicts: u32) {
    if conflicts > 0 {
        Span::current().record("conflicts", i64::from(conflicts));
    }
}

/// Records in `span` how its write ended.
pub(super) fn close(span: &Span, result: &Result<Written, Error>) {
    span.record("outcome", ending(result.as_ref()));
    match result {
        Ok(written) if written.outcome() == Outcome::Skipped => {}
        Ok(written) => {
            span.record("effect", written.outcome().word());
        }
        Err(error) => record_failure(span, error),
    }
}

/// Returns the word by which spans and metrics report the result of a write: `sent`, `skipped`,
/// `conflicted` or `failed`.
pub fn ending(result: Result<&Written, &Error>) -> &'static str {
    match result {
        Ok(written) if written.outcome() == Outcome::Skipped => "skipped",
        Ok(_) => "sent",
        Err(error) if error.kind() == ErrorKind::Conflict => "conflicted",
        Err(_) => "failed",
    }
}
