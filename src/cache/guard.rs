//! Calls users' functions in such a way that one bad object cannot stop a watch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{error::Error, object::Snapshot};

/// Calls `function`, which runs a user's code on `object`. If the function fails or panics, this
/// logs a warning and returns `None`.
///
/// Filters, mappings, indexes and transforms run on the watch's task, where a panic would end the
/// watch for every other object. `role` says in the warning which of them failed.
pub(crate) fn guarded<T>(
    object: &Snapshot,
    role: &str,
    function: impl FnOnce() -> Result<T, Error>,
) -> Option<T> {
    let error = match catch_unwind(AssertUnwindSafe(function)) {
        Ok(Ok(value)) => return Some(value),
        Ok(Err(error)) => error,
        Err(payload) => Error::from_panic(&*payload),
    };
    tracing::warn!(object = %object.target(), %error, "the {role} function gave no answer");
    None
}
