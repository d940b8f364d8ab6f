//! The built-in layers. Each uses only the public API that a layer of yours gets.
//!
//! A full stack has them in this order. Any can be left out, and a harmful order is refused at start-up.
//!
//! | Layer | Does |
//! |---|---|
//! | [`TraceLayer`] | A span for each pass, and a log line for each failure |
//! | [`RateLimitLayer`] | Postpones passes that come too often |
//! | [`RetryLayer`] | Retries failed passes with a growing delay |
//! | tower's own | `timeout`, `concurrency_limit`, `buffer`, `load_shed` and the rest |
//! | [`FinalizerLayer`] | Holds a deleted primary until its cleanup is done |

pub mod finalizer;
pub mod rate_limit;
pub mod retry;
pub mod trace;

pub use finalizer::FinalizerLayer;
pub use rate_limit::RateLimitLayer;
pub use retry::RetryLayer;
pub use trace::TraceLayer;

use lapstrake::Declaration;

/// The rules of every layer that writes or fails on its own account.
fn writing_layer(name: &'static str) -> Declaration {
    Declaration::new(name)
        .below("RateLimitLayer", "its writes would escape the rate limit")
        .below("RetryLayer", "its failures would escape the retry policy")
}
