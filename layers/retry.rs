//! Retries failed reconciles with exponential back-off.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let stack = ServiceBuilder::new().layer(RetryLayer::new());
//! ```
//!
//! This example sets its own delays, limits the number of retries, and marks an error that
//! retrying cannot fix:
//!
//! ```
//! use lapstrake::{
//!     layers::retry::{Backoff, permanent},
//!     prelude::*,
//! };
//!
//! let backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
//! let layer = RetryLayer::new().policy(backoff).max_retries(5);
//!
//! fn port(text: &str) -> Result<u16> {
//!     Ok(text.parse().map_err(permanent)?)
//! }
//! ```
//!
//! The layer does not sleep, and does not call its inner service a second time. It sets the
//! primary's timer and returns the error to the layers above. The retry is therefore a new
//! reconcile, which gets the latest state of the object and occupies no worker while it waits.
//!
//! A change of the primary's `metadata.generation` is reconciled at once, and resets the count of
//! retries. Other triggers are reconciled at once too, but they do not count as retries and do not
//! move the pending retry. When no retries are left, triggers and the resync period still cause
//! reconciles.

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

/// Decides when a failed reconcile is retried.
///
/// Any closure of the form `|retry: u32, error: &BoxError| -> Option<Duration>` is a policy.
pub trait Policy: Send + Sync + 'static {
    /// Returns how long to wait before retrying after `error`, or `None` to stop retrying. `retry`
    /// is 1 for the first retry, 2 for the second, and so on.
    fn delay(&self, retry: u32, error: &BoxError) -> Option<Duration>;
}

impl<F: Fn(u32, &BoxError) -> Option<Duration> + Send + Sync + 'static> Policy for F {
    fn delay(&self, retry: u32, error: &BoxError) -> Option<Duration> {
        self(retry, error)
    }
}

/// A retry policy whose delay doubles with each retry, up to a cap.
///
/// Each delay is shortened by a random amount of up to a fifth, so that objects which failed at the
/// same time are not all retried at the same time.
#[doc(alias = "ExponentialBackoff")]
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
}

impl Backoff {
    /// Creates a policy whose delay starts at `first` and never exceeds `cap`.
    ///
    /// A value below one millisecond is raised to one millisecond, so that a failing reconcile
    /// cannot become a busy loop.
    pub fn new(first: Duration, cap: Duration) -> Self {
        let minimum = Duration::from_millis(1);
        Self {
            first: first.max(minimum),
            cap: cap.max(minimum),
        }
    }
}

/// The default back-off starts at half a second and is capped at five minutes.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(500), Duration::from_secs(300))
    }
}

impl Policy for Backoff {
    fn delay(&self, retry: u32, _: &BoxError) -> Option<Duration> {
        let doublings = retry.saturating_sub(1);
        let factor = 2u32.saturating_pow(doublings);
        let delay = self.first.saturating_mul(factor).min(self.cap);
        let jitter = delay.mul_f64(fastrand::f64() / 5.0);
        Some(delay - jitter)
    }
}

/// The default retry policy: an exponential back-off whose first delay is longer for errors that
/// are unlikely to go away soon.
fn default_policy(retry: u32, error: &BoxError) -> Option<Duration> {
    let standard = Backoff::default();
    let first = match recourse(&**error) {
        Recourse::AwaitChange => Duration::from_secs(5),
        Recourse::Report => standard.cap,
        _ => standard.first,
    };
    Backoff { first, ..standard }.delay(retry, error)
}

/// Returns what it would take for `error` to go away. An error with no lapstrake error in its chain
/// of causes is assumed to be temporary.
pub(super) fn recourse(error: &(dyn StdError + 'static)) -> Recourse {
    Error::find(error).map_or(Recourse::RetrySoon, Error::recourse)
}

/// Marks an error as permanent, so that [`RetryLayer`] does not retry the reconcile that returns
/// it. The primary is then reconciled again at its next trigger, or after the resync period.
///
/// The layer finds the mark anywhere in a chain of causes, even if the error is wrapped by `anyhow`
/// or by `#[error(transparent)]`.
#[doc(alias = "terminal")]
pub fn permanent(error: impl Into<BoxError>) -> Permanent {
    Permanent(Mark(error.into()))
}

/// An error that retrying cannot fix. The function [`permanent`] creates it.
#[derive(Debug, thiserror::Error)]
#[error("permanent failure")]
pub struct Permanent(#[source] Mark);

/// The type whose presence in a chain of causes shows that an error is permanent.
///
/// Wrappers such as `anyhow` and `#[error(transparent)]` hide the error that they wrap from
/// downcasts, but they expose its source. The mark is therefore the source of [`Permanent`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Mark(BoxError);

/// Returns `true` if `error`, or any of its causes, was marked with [`permanent`].
pub(super) fn is_permanent(error: &(dyn StdError + 'static)) -> bool {
    iter::successors(Some(error), |&error| error.source()).any(|error| error.is::<Mark>())
}

/// A context extension that lets the layers below ask whether a failure will be retried. It is
/// there only if the layer has a limit or a policy of the user's.
struct Retries(RetryLayer);

/// Returns `true` if the [`RetryLayer`] above has no retry left for a reconcile that fails with
/// `error`.
pub(super) fn is_exhausted(cx: &Context, error: &BoxError) -> bool {
    let retry = cx.attempt().saturating_add(1);
    cx.extension::<Retries>()
        .is_some_and(|retries| retries.0.delay(retry, error).is_none())
}

/// Retries failed reconciles with exponential back-off, or by a [`Policy`] of your own.
///
/// See the [module documentation](self) for details.
#[derive(Clone)]
pub struct RetryLayer {
    policy: Arc<dyn Policy>,
    max_retries: Option<u32>,
    /// Whether the retries of an error that is not permanent can come to an end.
    may_give_up: bool,
    declaration: Declaration,
}

impl RetryLayer {
    /// Creates a layer that retries without limit, with delays that double up to five minutes. The
    /// first delay depends on the error's [`Recourse`]:
    ///
    /// | Recourse | First delay |
    /// |---|---|
    /// | `RetrySoon`, and errors that do not come from lapstrake | 0.5 s |
    /// | `AwaitChange` | 5 s |
    /// | `Report` | 5 min |
    pub fn new() -> Self {
        Self {
            policy: Arc::new(default_policy),
            max_retries: None,
            may_give_up: false,
            declaration: Declaration::new(NAME),
        }
    }

    /// Sets the policy that chooses the delays. If the API server's error has a `Retry-After`, the
    /// layer waits for at least that time plus a random part of it, so that the reconciles which were
    /// refused together do not return together.
    #[must_use]
    pub fn policy(self, policy: impl Policy) -> Self {
        Self {
            policy: Arc::new(policy),
            may_give_up: true,
            ..self
        }
    }

    /// Stops retrying after `max_retries` retries, which is after `max_retries + 1` failures in a
    /// row.
    #[must_use]
    pub fn max_retries(self, max_retries: u32) -> Self {
        Self {
            max_retries: Some(max_retries),
            may_give_up: true,
            ..self
        }
    }

    /// Tells the controller when to retry a reconcile that failed with `error`, or not to retry it.
    fn schedule(&self, cx: &Context, error: &BoxError) {
        let retry = cx.attempt().saturating_add(1);
        let delay = self.delay(retry, error);
        match delay {
            Some(delay) => tracing::debug!(retry, ?delay, "asking for a retry"),
            None => tracing::info!(object = %cx.primary(), "asking for no further retry"),
        }
        cx.retry_after(delay);
    }

    /// Returns the delay before retry number `retry`, or `None` if there should be no such retry.
    fn delay(&self, retry: u32, error: &BoxError) -> Option<Duration> {
        let is_over_limit = self.max_retries.is_some_and(|max| retry > max);
        if is_permanent(&**error) || is_over_limit {
            return None;
        }
        let policy_delay = self.policy.delay(retry, error)?;
        let server_delay = Error::find(&**error).map_or(Duration::ZERO, Error::retry_after);
        Some(policy_delay.max(with_jitter(server_delay)))
    }
}

/// Lengthens the delay that the API server asked for by up to a half.
fn with_jitter(server_delay: Duration) -> Duration {
    server_delay.mul_f64(1.0 + fastrand::f64() / 2.0)
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RetryLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryLayer")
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

/// The service that [`RetryLayer`] wraps around an inner service.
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
            if self.layer.may_give_up {
                req.context().insert_extension(Retries(self.layer.clone()));
            }
            let guard = RetryOnDrop {
                layer: self.layer.clone(),
                cx: req.context().clone(),
                is_finished: false,
            };
            let reconcile = self.inner.call(req);
            async move {
                let result = reconcile.await.map_err(Into::into);
                guard.finish(&result);
                result
            }
        })
    }
}

/// A guard that schedules a retry if a reconcile's future is dropped before it has finished. That
/// happens when the reconcile panics, or when a timeout layer above the retry layer cancels it.
struct RetryOnDrop {
    layer: RetryLayer,
    cx: Context,
    is_finished: bool,
}

impl RetryOnDrop {
    /// Disarms the guard, and schedules a retry if the reconcile returned an error.
    fn finish(mut self, result: &Result<Action>) {
        // The flag is set first so that, if the user's policy panics, `drop` does not call the
        // policy again while the thread unwinds.
        self.is_finished = true;
        if let Err(error) = result {
            self.layer.schedule(&self.cx, error);
        }
    }
}

impl Drop for RetryOnDrop {
    fn drop(&mut self) {
        if !self.is_finished {
            let error = BoxError::from("the pass was cut short");
            self.layer.schedule(&self.cx, &error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_with_jitter() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        let error = BoxError::from("failed");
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
    fn jitter_is_added_to_the_servers_delay() {
        let asked = Duration::from_secs(2);
        let delays = [asked; 50].map(with_jitter);
        assert!(
            delays
                .iter()
                .all(|delay| (asked..=asked * 3 / 2).contains(delay))
        );
        assert!(delays.iter().any(|delay| *delay != delays[0]));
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
        let with_context = anyhow::Error::from(permanent("bad")).context("while working");
        assert!(is_permanent(&with_context.into()));
        assert!(!is_permanent(&"bad".into()));
        assert_eq!(
            lapstrake::error_chain(&permanent("bad port")),
            "permanent failure: bad port"
        );
    }
}
