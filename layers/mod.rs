//! The built-in layers. They use only the public API, which your own layers can use too.
//!
//! A full stack has the layers in the order of this table, with the outermost layer first. You can
//! leave out the layers that you do not need. A controller refuses to start if the order of its
//! layers would break a guarantee.
//!
//! | Layer | What it does |
//! |---|---|
//! | [`TraceLayer`] | Opens a span for each reconcile, and logs each failure |
//! | [`MetricsLayer`] | Counts and times reconciles, and counts writes |
//! | [`EventsLayer`] | Publishes failures and recoveries as Kubernetes Events |
//! | [`ReadAfterWriteLayer`] | Makes every read show the controller's own writes at once |
//! | [`OwnEventsLayer`] | Skips needless writes, and reconciles that only our own writes caused |
//! | [`RateLimitLayer`] | Postpones reconciles that come too often |
//! | [`RetryLayer`] | Retries failed reconciles with exponential back-off |
//! | [`StatusLayer`] | Writes the status and conditions once per reconcile, even a failed one |
//! | tower's layers | `timeout`, `concurrency_limit`, `buffer`, `load_shed` and others |
//! | [`FinalizerLayer`] | Keeps a finalizer on each primary, and runs a cleanup on deletion |
//! | [`ScheduleLayer`] | Runs tasks on cron schedules, and keeps maintenance windows |
//! | [`WorkflowLayer`] | Manages a graph of dependents |
//!
//! Two layers can cause data to be deleted. [`WorkflowLayer`] deletes the dependents that are no
//! longer wanted, and [`FinalizerLayer`] lets the deletion of a primary finish once its cleanup is
//! done. The [`workflow`] and [`finalizer`] modules give the exact rules.

pub mod events;
mod field_set;
pub mod finalizer;
pub mod metrics;
pub mod own_events;
pub mod rate_limit;
pub mod read_after_write;
pub mod retry;
pub mod schedule;
mod small_map;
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
pub use schedule::ScheduleLayer;
pub use status::StatusLayer;
pub use trace::TraceLayer;
pub use workflow::WorkflowLayer;

use lapstrake::{Action, Context, Declaration, Result};

/// Returns the value of the `outcome` field of spans, and of the `outcome` label of metrics, for a
/// reconcile that ended with `result`.
fn outcome(cx: &Context, result: &Result<Action>) -> &'static str {
    match result {
        Err(_) => "failed",
        Ok(_) if cx.is_echo() => "echo",
        Ok(action) => action.word(),
    }
}

/// Declares a layer that sends writes of its own and can fail. Such a layer must be below the
/// layers that act on writes and failures, because they see only what comes from below them.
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

/// Stops other crates from implementing the layers' extension traits, so that a later release can
/// add methods to those traits without breaking any program.
mod sealed {
    pub trait Sealed {}

    impl Sealed for lapstrake::Context {}
    impl<K> Sealed for lapstrake::write::WriteCall<K> {}
}
