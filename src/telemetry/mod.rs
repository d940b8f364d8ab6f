//! Sets up logs and OpenTelemetry traces, and helps layers to open spans of their own.
//!
//! With the `otel` feature, one call configures logs and traces from environment variables. Keep
//! the guard that it returns until the program ends:
//!
//! ```no_run
//! # #[cfg(feature = "otel")] fn example() -> lapstrake::Result<()> {
//! let _telemetry = lapstrake::telemetry::init()?;
//! # Ok(()) }
//! ```
//!
//! [`record_failure`] and [`TraceParent`] are for layers, and need no feature.
//!
//! # Spans of your own layer
//!
//! lapstrake's spans use short field names, which keep log lines short, and the exporter translates
//! those names to OpenTelemetry attributes. Any span can opt in to that translation by having a
//! `tracing` target that starts with `lapstrake::`. Other spans keep their field names. As with any
//! target, a `RUST_LOG` directive for `lapstrake` then applies to the span too.
//!
//! ```
//! use lapstrake::{prelude::*, telemetry::record_failure};
//! use tracing::{Instrument, field::Empty};
//!
//! async fn backup<K: Object>(req: Request<K>, next: Next<K>) -> Result<Action> {
//!     let span = tracing::info_span!(
//!         target: "lapstrake::backup",
//!         "backup",
//!         // These two are exported as `k8s.namespace.name` and `lapstrake.object.name`.
//!         namespace = req.object().namespace(),
//!         name = req.object().name_any(),
//!         // This field is exported as it is.
//!         backup.bucket = "nightly",
//!         // `record_failure` fills in these two.
//!         error = Empty,
//!         "error.type" = Empty,
//!         // Log lines mention this span only at level `debug` or finer.
//!         lapstrake.detail = Empty,
//!     );
//!     let result = next.run(req).instrument(span.clone()).await;
//!     if let Err(error) = &result {
//!         record_failure(&span, &**error);
//!     }
//!     result
//! }
//! ```
//!
//! | Field | Exported attribute |
//! |---|---|
//! | `namespace` | `k8s.namespace.name` |
//! | `api_version`, `kind`, `name`, `uid`, `generation` | `lapstrake.object.FIELD` |
//! | `controller`, `outcome` | `lapstrake.FIELD` |
//! | `triggers`, `attempt` | `lapstrake.pass.FIELD` |
//! | `queued` | `lapstrake.pass.queue_wait` |
//! | `verb`, `subresource`, `mode`, `effect`, `conflicts` | `lapstrake.write.FIELD` |
//! | `error`, `target`, `trace_id` | None |
//! | Any other field, such as one with a dot in its name | The same name |
//!
//! If `kind` is a built-in kind that OpenTelemetry's semantic conventions cover, `name` and `uid`
//! are also exported under their conventional names, such as `k8s.deployment.name`.
//!
//! A span is exported under its own name, or under the value of its `otel.name` field. Two names
//! are expanded in a span that has opted in: `pass` with a `kind` field becomes `pass KIND`, and
//! `write` with `verb` and `kind` fields becomes `VERB KIND`, or `VERB KIND/status` if the span has
//! a `subresource`.
//!
//! These fields have an effect on every span, whatever its target:
//!
//! | Field | Effect |
//! |---|---|
//! | `lapstrake.detail`, left empty | Logs omit the span unless `RUST_LOG` enables `debug`. |
//! | `export = false` | The span is not exported. |
//! | `error` with `error.type` | The span gets the error status, with `error` as its message. |
//!
//! Declare `lapstrake.detail` on a span that is opened often. The logger formats a span's fields
//! when the span opens, even if nothing is ever logged inside it, and the field saves that work.
//! It has no effect on export.

#[cfg(feature = "otel")]
mod export;
#[cfg(feature = "otel")]
mod fields;
#[cfg(feature = "otel")]
mod otlp;
mod parent;
#[cfg(feature = "otel")]
mod setup;
#[cfg(feature = "otel")]
mod variables;

use std::error::Error as StdError;

pub use parent::TraceParent;
pub(crate) use parent::propagate;
#[cfg(feature = "otel")]
pub use setup::{Guard, init, layer, logs};
use tracing::{Span, field};

use crate::error::{Error, error_chain};

/// The most bytes of an error's text that are kept in a span, the inspector or a dry run's report.
const ERROR_BYTES: usize = 4096;

/// Records `error` in the fields `error` and `error.type` of `span`, so that the span is exported
/// with the error status.
///
/// The span must have declared both fields when it was opened, for example as
/// `tracing::field::Empty`. `error.type` is the [`ErrorKind`](crate::ErrorKind) of the first
/// lapstrake error in the chain of sources, or `_OTHER` if the chain has none.
pub fn record_failure(span: &Span, error: &(dyn StdError + 'static)) {
    if span.is_disabled() {
        return;
    }
    match Error::find(error) {
        Some(ours) => span.record("error.type", field::debug(ours.kind())),
        None => span.record("error.type", "_OTHER"),
    };
    span.record("error", truncated_error(error));
}

/// Formats an error and its sources as one string of at most [`ERROR_BYTES`].
pub(crate) fn truncated_error(error: &(dyn StdError + 'static)) -> String {
    truncate(error_chain(error), ERROR_BYTES)
}

/// Truncates `text` to at most `bytes` bytes. A text that had to be shortened ends in an ellipsis.
pub(crate) fn truncate(mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        text.truncate(text.floor_char_boundary(bytes - '…'.len_utf8()));
        text.push('…');
        text.shrink_to_fit();
    }
    text
}
