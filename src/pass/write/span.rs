//! The span of one write. Layers fill in `mode`, and the base service `conflicts`.

use tracing::{Span, field::Empty};

use super::{Outcome, Write, Written};
use crate::{
    error::{Error, ErrorKind},
    telemetry::record_failure,
};

pub(super) fn open(write: &Write) -> Span {
    let (kind, key) = (write.0.target.kind(), write.0.target.key());
    tracing::info_span!(
        "write",
        verb = write.body().verb(),
        api_version = kind.api_version(),
        kind = kind.name(),
        namespace = key.namespace(),
        name = key.name(),
        subresource = write.0.status.then_some("status"),
        mode = Empty,
        conflicts = Empty,
        outcome = Empty,
        effect = Empty,
        error = Empty,
        "error.type" = Empty,
    )
}

pub(super) fn close(span: &Span, result: &Result<Written, Error>) {
    span.record("outcome", ending(result.as_ref()));
    match result {
        Ok(written) if written.outcome() == Outcome::Skipped => {}
        Ok(written) => _ = span.record("effect", written.outcome().word()),
        Err(error) => record_failure(span, error),
    }
}

/// How a write ended, as spans and metrics have it: `sent`, `skipped`, `conflicted` or `failed`.
pub fn ending(result: Result<&Written, &Error>) -> &'static str {
    match result.map(Written::outcome).map_err(Error::kind) {
        Ok(Outcome::Skipped) => "skipped",
        Ok(_) => "sent",
        Err(ErrorKind::Conflict) => "conflicted",
        Err(_) => "failed",
    }
}
