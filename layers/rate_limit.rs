//! Postpones reconciles that come too often.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let second = Duration::from_secs(1);
//! let each_object = RateLimitLayer::new(5, second);
//! let and_all_together = RateLimitLayer::new(5, second).overall(100, second);
//! ```
//!
//! The limit is a sliding window: with a limit of `n` per `period`, at most `n` reconciles start
//! in any interval of that length.
//!
//! No work is dropped. The triggers of a postponed reconcile wait in the queue, where later
//! triggers merge with them. A postponed reconcile does not occupy a worker, and does not count as
//! a retry.

use std::{
    collections::{HashMap, VecDeque},
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{self, Poll},
    time::Duration,
};

use futures::{FutureExt, TryFutureExt};
use lapstrake::{Action, BoxError, Declaration, PassFuture, Request, Result, Stack};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Layer, Service};

/// The name by which the ordering rules of a [`Declaration`] refer to this layer.
pub const NAME: &str = "RateLimitLayer";

/// Limits the rate of reconciles for each primary, and optionally for all primaries together.
///
/// See the [module documentation](self) for details.
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    per_object: Rate,
    overall: Option<Rate>,
    declaration: Declaration,
}

/// A limit of `passes` reconciles in any interval of the length `period`.
#[derive(Clone, Copy, Debug)]
struct Rate {
    passes: usize,
    period: Duration,
}

impl RateLimitLayer {
    /// Creates a layer that lets each primary be reconciled at most `passes` times per `period`.
    ///
    /// If `passes` or `period` is zero, the controller refuses the stack with
    /// [`ErrorKind::Config`](lapstrake::ErrorKind::Config).
    pub fn new(passes: usize, period: Duration) -> Self {
        let per_object = Rate { passes, period };
        Self {
            per_object,
            overall: None,
            declaration: per_object.validate(Declaration::new(NAME)),
        }
    }

    /// Also limits all primaries together to `passes` reconciles per `period`. Primaries that have
    /// to wait for this limit take turns in the order in which they arrived.
    ///
    /// If `passes` or `period` is zero, the controller refuses the stack with
    /// [`ErrorKind::Config`](lapstrake::ErrorKind::Config).
    #[must_use]
    pub fn overall(self, passes: usize, period: Duration) -> Self {
        let overall = Rate { passes, period };
        Self {
            overall: Some(overall),
            declaration: overall.validate(self.declaration),
            ..self
        }
    }
}

impl Rate {
    /// Makes `declaration` refuse the stack if this rate has a count or a period of zero.
    fn validate(self, declaration: Declaration) -> Declaration {
        declaration
            .require(
                self.passes > 0,
                "a limit of 0 passes would let none run; give 1 or more",
            )
            .require(
                !self.period.is_zero(),
                "a period of 0 limits nothing; give a longer one",
            )
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        self.declaration.register();
        let limiter = Limiter {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            origin: Instant::now(),
            layer: self.clone(),
            overall: Mutex::default(),
        };
        RateLimit {
            limiter: Arc::new(limiter),
            inner,
        }
    }
}

/// The service that [`RateLimitLayer`] wraps around an inner service.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    limiter: Arc<Limiter>,
    inner: S,
}

impl<K, S: Stack<K>> Service<Request<K>> for RateLimit<S> {
    type Response = Action;
    type Error = BoxError;
    type Future = PassFuture;

    fn poll_ready(&mut self, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.inner.poll_ready(task).map_err(Into::into)
    }

    fn call(&mut self, req: Request<K>) -> PassFuture {
        self.limiter.layer.declaration.enter(req, |req| {
            let accounts = req.context().object_state::<Accounts>();
            let wait = {
                let mut by_limiter = accounts.by_limiter.lock();
                let account = by_limiter.entry(self.limiter.id).or_default();
                self.limiter.admit(account)
            };
            if wait.is_zero() {
                return self.inner.call(req).map_err(Into::into).left_future();
            }
            // `poll_ready` may have reserved capacity in the inner service, such as a permit of
            // `concurrency_limit`. Replacing the service with a clone releases that reservation.
            self.inner = self.inner.clone();
            ready(Ok(Action::Deferred(wait))).right_future()
        })
    }
}

/// Decides when reconciles may start. All clones of one [`RateLimit`] service share a limiter.
#[derive(Debug)]
struct Limiter {
    /// The key of this limiter in each primary's [`Accounts`]. It is unique in the process.
    id: u64,
    /// The instant from which the limiter measures all times. Times are `Duration`s because adding
    /// a huge period to a `Duration` can saturate, whereas adding it to an `Instant` panics.
    origin: Instant,
    layer: RateLimitLayer,
    overall: Mutex<Overall>,
}

/// The state of the limit that applies to all primaries together.
#[derive(Debug, Default)]
struct Overall {
    /// When the latest reconciles started.
    started: Window,
    /// The start times that primaries have reserved. Giving each waiting primary its own start time
    /// means that it wakes about once, and that other primaries cannot overtake it for ever.
    reserved: Window,
}

/// One primary's rate-limiting state. It is kept for each limiter, because a stack may have several
/// rate limit layers.
#[derive(Default)]
struct Accounts {
    by_limiter: Mutex<HashMap<u64, Account>>,
}

/// What one limiter knows about one primary.
#[derive(Default)]
struct Account {
    /// When the primary's latest reconciles started.
    started: Window,
    /// Whether the primary has reserved a start time under the overall limit and not yet used it.
    has_reservation: bool,
}

impl Limiter {
    /// Returns how long a primary must wait before it is reconciled. If the wait is zero, the
    /// reconcile is counted as started.
    fn admit(&self, account: &mut Account) -> Duration {
        let now = self.origin.elapsed();
        let per_object = self.layer.per_object;
        let earliest_start = account.started.earliest_start(per_object);
        if earliest_start > now {
            return earliest_start - now;
        }
        if let Some(rate) = self.layer.overall {
            let wait = self.overall.lock().admit(account, rate, now);
            if !wait.is_zero() {
                return wait;
            }
        }
        account.started.record(now, per_object);
        Duration::ZERO
    }
}

impl Overall {
    /// Returns how long a primary must wait for the overall limit, and reserves a start time for
    /// the primary if it has none. If the wait is zero, the reconcile is counted as started.
    fn admit(&mut self, account: &mut Account, rate: Rate, now: Duration) -> Duration {
        let mut earliest_start = self.started.earliest_start(rate);
        if !account.has_reservation {
            let reservation = self.reserved.earliest_start(rate).max(now);
            self.reserved.record(reservation, rate);
            account.has_reservation = true;
            earliest_start = earliest_start.max(reservation);
        }
        if earliest_start > now {
            return earliest_start - now;
        }
        self.started.record(now, rate);
        account.has_reservation = false;
        Duration::ZERO
    }
}

/// A sliding window over the start times of reconciles.
#[derive(Debug, Default)]
struct Window {
    /// The latest start times, oldest first. There are at most as many as one period allows.
    starts: VecDeque<Duration>,
}

impl Window {
    /// Returns the earliest time at which another reconcile can start without exceeding `rate`.
    fn earliest_start(&self, rate: Rate) -> Duration {
        match self.starts.front() {
            Some(oldest) if self.is_full(rate) => oldest.saturating_add(rate.period),
            _ => Duration::ZERO,
        }
    }

    fn record(&mut self, start: Duration, rate: Rate) {
        if self.is_full(rate) {
            self.starts.pop_front();
        }
        self.starts.push_back(start);
    }

    fn is_full(&self, rate: Rate) -> bool {
        self.starts.len() >= rate.passes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn no_interval_of_one_period_has_more_reconciles_than_the_limit() {
        let limiter = RateLimitLayer::new(2, 10 * SECOND).layer(()).limiter;
        let mut account = Account::default();
        let mut waits = Vec::new();
        for second in [0, 9, 9, 10, 11, 19, 20] {
            tokio::time::sleep_until(limiter.origin + second * SECOND).await;
            waits.push(limiter.admit(&mut account).as_secs());
        }
        assert_eq!(waits, [0, 0, 1, 0, 8, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn primaries_take_turns_under_the_overall_limit_and_each_waits_once() {
        let limiter = RateLimitLayer::new(100, SECOND)
            .overall(2, SECOND)
            .layer(())
            .limiter;
        let mut accounts: Vec<Account> = (0..6).map(|_| Account::default()).collect();
        let waits: Vec<Duration> = accounts
            .iter_mut()
            .map(|account| limiter.admit(account))
            .collect();
        assert_eq!(waits, [0, 0, 1, 1, 2, 2].map(Duration::from_secs));
        for (account, wait) in accounts.iter_mut().zip(waits).skip(2) {
            tokio::time::sleep_until(limiter.origin + wait).await;
            assert_eq!(limiter.admit(account), Duration::ZERO);
        }
        assert_eq!(limiter.admit(&mut Account::default()), SECOND);
    }
}
