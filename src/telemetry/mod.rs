//! Logs and OpenTelemetry traces.
//!
//! With the `otel` feature, one call sets both up from the environment. Keep what it gives until the program ends:
//!
//! ```no_run
//! # #[cfg(feature = "otel")] fn example() -> lapstrake::Result<()> {
//! let _telemetry = lapstrake::telemetry::init()?;
//! # Ok(()) }
//! ```
//!
//! The rest of this module is for layers that open spans of their own, and needs no feature.

#[cfg(feature = "otel")]
mod export;
#[cfg(feature = "otel")]
mod fields;
mod parent;
#[cfg(feature = "otel")]
mod setup;

use std::error::Error as StdError;

pub use parent::TraceParent;
pub(crate) use parent::propagate;
#[cfg(feature = "otel")]
pub use setup::{Guard, init, layer, logs};
use tracing::{Span, field};

use crate::error::{Error, error_chain};

/// The most of an error's text that a span, the inspector or a report keeps.
const ERROR_BYTES: usize = 4096;

/// Fills in the fields `error` and `error.type` of `span`, which must have declared them. It is then exported as failed.
pub fn record_failure(span: &Span, error: &(dyn StdError + 'static)) {
    if span.is_disabled() {
        return;
    }
    match Error::find(error) {
        Some(ours) => span.record("error.type", field::debug(ours.kind())),
        None => span.record("error.type", "_OTHER"),
    };
    span.record("error", brief(error));
}

pub(crate) fn brief(error: &(dyn StdError + 'static)) -> String {
    cut(error_chain(error), ERROR_BYTES)
}

/// `text` in at most `bytes`, with a mark where it was cut.
pub(crate) fn cut(mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        text.truncate(text.floor_char_boundary(bytes - '…'.len_utf8()));
        text.push('…');
        text.shrink_to_fit();
    }
    text
}
