//! The contract between the server and each webhook that it serves.

use std::time::Duration;

use futures::future::BoxFuture;
use serde::Deserialize;

use crate::error::{Error, ErrorKind, Result};

/// One webhook, as the server sees it.
pub(crate) trait Endpoint: Send + Sync {
    /// Returns the path at which the webhook is served, such as `/validate/replicas`. Metrics, spans
    /// and the inspector name the webhook by this path.
    fn path(&self) -> String;

    /// Returns how long the API server waits for an answer.
    fn time_limit(&self) -> Duration;

    /// Decodes a review. An error, which must quote nothing of `body`, is answered with 400.
    fn accept(&self, body: &[u8]) -> Result<Accepted, Error>;
}

/// A review that has been decoded, and whose answer has yet to be worked out.
pub(crate) struct Accepted {
    /// What is being done, such as `create` or `convert`.
    pub(crate) operation: &'static str,
    /// The kind and the name of the object.
    pub(crate) subject: String,
    /// The name of the user who made the request, or nothing for a conversion.
    pub(crate) user: String,
    /// Whether the text of an error or a refusal may hold a Secret's values, and so must not be
    /// recorded.
    pub(crate) is_secret: bool,
    /// An error or a panic in this future is answered with 500.
    pub(crate) answer: BoxFuture<'static, Result<Answer>>,
}

/// A webhook's answer to a review.
pub(crate) struct Answer {
    /// The review with its response, as JSON.
    pub(crate) body: Vec<u8>,
    /// One word for metrics and spans, such as `allowed`.
    pub(crate) outcome: &'static str,
    /// The reason for a refusal.
    pub(crate) reason: Option<String>,
}

/// Decodes the body of a review. serde's own message may quote the body, so the error gives only the
/// place of the fault.
pub(crate) fn decode_review<'a, T: Deserialize<'a>>(
    name: &str,
    body: &'a [u8],
) -> Result<T, Error> {
    let mut json = serde_json::Deserializer::from_slice(body);
    let review = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let place = error.inner().column();
        let cause = if error.inner().is_data() {
            format!(
                "`{}` is missing a field or has the wrong type",
                error.path()
            )
        } else {
            format!("it is not valid JSON at column {place}")
        };
        malformed(name, cause)
    })?;
    json.end()
        .map_err(|_| malformed(name, "more text follows it"))?;
    Ok(review)
}

/// Returns the error for a body that is not a review of the kind `name`.
pub(crate) fn malformed(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::cannot(ErrorKind::Decode, "read the", name, cause)
}
