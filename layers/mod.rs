//! The built-in layers. Each uses only the public API that a layer of yours gets.
//!
//! A full stack has them in this order. Any can be left out, and a harmful order is refused at start-up.
//!
//! | Layer | Does |
//! |---|---|
//! | [`TraceLayer`] | A span for each pass, and a log line for each failure |
//! | [`MetricsLayer`] | Counts and times passes and writes |
//! | [`EventsLayer`] | Publishes failures and recoveries as Kubernetes Events |
//! | [`ReadAfterWriteLayer`] | Makes every read show our writes at once |
//! | [`OwnEventsLayer`] | Skips writes that would change nothing, and passes that only our own writes caused |
//! | [`RateLimitLayer`] | Postpones passes that come too often |
//! | [`RetryLayer`] | Retries failed passes with a growing delay |
//! | [`StatusLayer`] | Writes the status once per pass, with conditions, also after a failure |
//! | tower's own | `timeout`, `concurrency_limit`, `buffer`, `load_shed` and the rest |
//! | [`FinalizerLayer`] | Holds a deleted primary until its cleanup is done |
//! | [`WorkflowLayer`] | Keeps a graph of dependents, in order, and deletes those no longer wanted |

pub mod events;
pub mod finalizer;
pub mod metrics;
pub mod own_events;
pub mod rate_limit;
pub mod read_after_write;
pub mod retry;
pub mod status;
pub mod trace;
pub mod workflow;

pub use self::metrics::MetricsLayer;
pub use events::EventsLayer;
pub use finalizer::FinalizerLayer;
pub use own_events::OwnEventsLayer;
pub use rate_limit::RateLimitLayer;
pub use read_after_write::ReadAfterWriteLayer;
pub use retry::RetryLayer;
pub use status::StatusLayer;
pub use trace::TraceLayer;
pub use workflow::WorkflowLayer;

use lapstrake::{Action, Context, Declaration, Result};

/// How a pass ended, as spans and metrics have it.
fn outcome(cx: &Context, result: &Result<Action>) -> &'static str {
    result.as_ref().map_or(
        "failed",
        |action| if cx.is_echo() { "echo" } else { action.word() },
    )
}

/// The rules of every layer that writes or fails on its own account.
fn writing_layer(name: &'static str) -> Declaration {
    Declaration::new(name)
        .below(
            read_after_write::NAME,
            "it would read stale objects, and later reads would miss its writes",
        )
        .below(own_events::NAME, "its writes would trigger further passes")
        .below(rate_limit::NAME, "its writes would escape the rate limit")
        .below(retry::NAME, "its failures would escape the retry policy")
}

/// Keeps the extension traits to our types, so that they can grow.
mod sealed {
    pub trait Sealed {}

    impl Sealed for lapstrake::Context {}
    impl<K> Sealed for lapstrake::write::WriteCall<K> {}
}
