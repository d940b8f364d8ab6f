//! Retries failed passes, with a delay that grows.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(RetryLayer::new());
//! ```
//!
//! With a limit, and an error that retrying cannot cure:
//!
//! ```
//! use lapstrake::{layers::retry::{Backoff, permanent}, prelude::*};
//!
//! let layer = RetryLayer::new().policy(Backoff::new(Duration::from_secs(2), Duration::from_secs(60))).max_retries(5);
//!
//! fn port(text: &str) -> Result<u16> {
//!     Ok(text.parse().map_err(permanent)?)
//! }
//! ```
//!
//! The layer neither sleeps nor calls inward twice. It sets the primary's timer and passes the error up, so the retry
//! gets a fresh object and holds no worker meanwhile. A new generation runs at once and starts the count afresh.
//! Other triggers run at once too, but neither use up a retry nor move the next. When there is no retry left,
//! triggers and the maximum interval still bring passes.

use std::{
    error::Error as StdError,
    fmt, iter,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use lapstrake::{
    Action, BoxError, Context, Declaration, Error, PassFuture, Recourse, Request, Result, Stack,
};
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "RetryLayer";

/// Decides when a failed pass is retried. Closures of the same shape as [`delay`](Self::delay) are policies.
pub trait Policy: Send + Sync + 'static {
    /// How long to wait before retry number `retry`, which counts from 1. `None` gives up.
    fn delay(&self, retry: u32, error: &BoxError) -> Option<Duration>;
}

impl<F: Fn(u32, &BoxError) -> Option<Duration> + Send + Sync + 'static> Policy for F {
    fn delay(&self, retry: u32, error: &BoxError) -> Option<Duration> {
        self(retry, error)
    }
}

/// A delay that doubles up to a cap. Each wait is cut by up to a fifth at random, so that objects which failed
/// together do not retry together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
}

impl Backoff {
    /// Starts at `first` and never passes `cap`. Both count as at least a millisecond, or failures would spin.
    pub fn new(first: Duration, cap: Duration) -> Self {
        let least = Duration::from_millis(1);
        Self {
            first: first.max(least),
            cap: cap.max(least),
        }
    }
}

/// From half a second to five minutes.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(500), Duration::from_secs(300))
    }
}

impl Policy for Backoff {
    fn delay(&self, retry: u32, _: &BoxError) -> Option<Duration> {
        let full = self
            .first
            .saturating_mul(2u32.saturating_pow(retry.saturating_sub(1)))
            .min(self.cap);
        Some(full - full.mul_f64(fastrand::f64() / 5.0))
    }
}

/// The policy of [`RetryLayer::new`].
fn by_recourse(retry: u32, error: &BoxError) -> Option<Duration> {
    let standard = Backoff::default();
    let first = match recourse(&**error) {
        Recourse::AwaitChange => Duration::from_secs(5),
        Recourse::Report => standard.cap,
        _ => standard.first,
    };
    Backoff { first, ..standard }.delay(retry, error)
}

pub(super) fn recourse(error: &(dyn StdError + 'static)) -> Recourse {
    Error::find(error).map_or(Recourse::RetrySoon, Error::recourse)
}

/// Marks an error as one that retrying cannot cure. The primary then waits for a trigger or the maximum interval.
///
/// The mark is found anywhere in a chain of causes, also under `anyhow` or `#[error(transparent)]`.
pub fn permanent(error: impl Into<BoxError>) -> Permanent {
    Permanent(Mark(error.into()))
}

/// The error that [`permanent`] makes.
#[derive(Debug, thiserror::Error)]
#[error("permanent failure")]
pub struct Permanent(#[source] Mark);

/// One level down, because wrappers hide the top error of a chain from downcasts.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Mark(BoxError);

pub(super) fn is_permanent(error: &(dyn StdError + 'static)) -> bool {
    iter::successors(Some(error), |&error| error.source()).any(|error| error.is::<Mark>())
}

/// Retries failed passes. See the [module's docs](self).
#[derive(Clone)]
pub struct RetryLayer {
    policy: Arc<dyn Policy>,
    max_retries: Option<u32>,
    declaration: Declaration,
}

impl RetryLayer {
    /// Retries for ever, with delays that double up to five minutes. The first depends on the error's [`Recourse`]:
    ///
    /// | Recourse | First delay |
    /// |---|---|
    /// | `RetrySoon`, and errors that are not the library's | 0.5 s |
    /// | `AwaitChange` | 5 s |
    /// | `Report` | 5 min |
    pub fn new() -> Self {
        Self {
            policy: Arc::new(by_recourse),
            max_retries: None,
            declaration: Declaration::new(NAME),
        }
    }

    /// Takes the delays from `policy`. None is shorter than the server's `Retry-After`.
    #[must_use]
    pub fn policy(self, policy: impl Policy) -> Self {
        Self {
            policy: Arc::new(policy),
            ..self
        }
    }

    /// Gives up after this many retries, and so one more failure than that.
    #[must_use]
    pub fn max_retries(self, max_retries: u32) -> Self {
        Self {
            max_retries: Some(max_retries),
            ..self
        }
    }

    fn schedule(&self, cx: &Context, error: &BoxError) {
        let retry = cx.attempt().saturating_add(1);
        let allowed = !is_permanent(&**error) && self.max_retries.is_none_or(|max| retry <= max);
        let delay = allowed.then(|| self.policy.delay(retry, error)).flatten();
        let delay = delay.map(|delay| {
            Error::find(&**error).map_or(delay, |error| delay.max(error.retry_after()))
        });
        match delay {
            Some(delay) => tracing::debug!(retry, ?delay, "asking for a retry"),
            None => tracing::info!(object = %cx.primary(), "asking for no further retry"),
        }
        cx.retry_after(delay);
    }
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RetryLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME)
            .field("max_retries", &self.max_retries)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retry<S>;

    fn layer(&self, inner: S) -> Retry<S> {
        self.declaration.register();
        Retry {
            layer: self.clone(),
            inner,
        }
    }
}

/// The service of a [`RetryLayer`].
#[derive(Clone, Debug)]
pub struct Retry<S> {
    layer: RetryLayer,
    inner: S,
}

impl<K, S: Stack<K>> Service<Request<K>> for Retry<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.layer.declaration.enter(req, |req| {
            let mut guard = RetryOnDrop(Some((self.layer.clone(), req.context().clone())));
            let pass = self.inner.call(req);
            async move {
                let result = pass.await.map_err(Into::into);
                guard.settle(result.as_ref().err());
                result
            }
        })
    }
}

/// Sets the retry also when the pass is dropped, by a time-out further out or by a panic.
struct RetryOnDrop(Option<(RetryLayer, Context)>);

impl RetryOnDrop {
    fn settle(&mut self, error: Option<&BoxError>) {
        if let (Some((layer, cx)), Some(error)) = (self.0.take(), error) {
            layer.schedule(&cx, error);
        }
    }
}

impl Drop for RetryOnDrop {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.settle(Some(&"the pass was cut short".into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_with_jitter() {
        let (backoff, error) = (
            Backoff::new(Duration::from_secs(1), Duration::from_secs(10)),
            "failed".into(),
        );
        for (retry, full) in [(1, 1.0), (2, 2.0), (4, 8.0), (5, 10.0), (u32::MAX, 10.0)] {
            let delays: Vec<f64> = (0..50)
                .map(|_| backoff.delay(retry, &error).unwrap().as_secs_f64())
                .collect();
            assert!(
                delays
                    .iter()
                    .all(|delay| (full * 0.8..=full).contains(delay)),
                "{retry}: {delays:?}"
            );
            assert!(delays.iter().any(|delay| *delay != delays[0]));
        }
    }

    #[test]
    fn the_permanent_mark_is_found_under_wrappers() {
        #[derive(Debug, thiserror::Error)]
        #[error(transparent)]
        struct Transparent(#[from] Permanent);

        let is_permanent = |error: &BoxError| is_permanent(&**error);
        assert!(is_permanent(&permanent("bad").into()));
        assert!(is_permanent(&Transparent(permanent("bad")).into()));
        assert!(is_permanent(&anyhow::Error::from(permanent("bad")).into()));
        assert!(is_permanent(
            &anyhow::Error::from(permanent("bad"))
                .context("while working")
                .into()
        ));
        assert!(!is_permanent(&"bad".into()));
        assert_eq!(
            lapstrake::error_chain(&permanent("bad port")),
            "permanent failure: bad port"
        );
    }
}
