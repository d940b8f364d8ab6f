//! Postpones passes that come too often. Work is never dropped: triggers wait, and merge, until the pass may run.
//!
//! ```
//! use lapstrake::prelude::*;
//!
//! let second = Duration::from_secs(1);
//! let each_object = RateLimitLayer::new(5, second);
//! let and_all_together = RateLimitLayer::new(5, second).overall(100, second);
//! ```
//!
//! A limit of `n` per `period` lets no more than `n` passes start in any stretch of that length. A postponed pass
//! holds no worker and uses up no retry.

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

/// Limits the rate of passes. See the [module's docs](self).
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    per_object: Rate,
    overall: Option<Rate>,
    declaration: Declaration,
}

#[derive(Clone, Copy, Debug)]
struct Rate {
    passes: usize,
    period: Duration,
}

impl RateLimitLayer {
    /// Lets each primary have `passes` passes per `period`.
    pub fn new(passes: usize, period: Duration) -> Self {
        let per_object = Rate { passes, period };
        Self {
            per_object,
            overall: None,
            declaration: per_object.check(Declaration::new(NAME)),
        }
    }

    /// Also limits the passes of all primaries together. Those that must wait take their turns in order.
    #[must_use]
    pub fn overall(self, passes: usize, period: Duration) -> Self {
        let overall = Rate { passes, period };
        Self {
            overall: Some(overall),
            declaration: overall.check(self.declaration),
            ..self
        }
    }
}

impl Rate {
    fn check(self, declaration: Declaration) -> Declaration {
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
        static IDS: AtomicU64 = AtomicU64::new(0);
        self.declaration.register();
        let limiter = Limiter {
            id: IDS.fetch_add(1, Ordering::Relaxed),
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

/// The service of a [`RateLimitLayer`].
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
            let wait = self
                .limiter
                .admit(accounts.0.lock().entry(self.limiter.id).or_default());
            if wait.is_zero() {
                return self.inner.call(req).map_err(Into::into).left_future();
            }
            // Gives back any permit that the layers below hold for this pass.
            self.inner = self.inner.clone();
            ready(Ok(Action::Deferred(wait))).right_future()
        })
    }
}

/// Times are durations since `origin`, whose sums cannot overflow.
#[derive(Debug)]
struct Limiter {
    id: u64,
    origin: Instant,
    layer: RateLimitLayer,
    overall: Mutex<Overall>,
}

#[derive(Debug, Default)]
struct Overall {
    started: Window,
    /// Turns that have been handed out, so that each waiting primary wakes about once and none is overtaken for ever.
    booked: Window,
}

/// A primary's accounts, by limiter: a stack may have several.
#[derive(Default)]
struct Accounts(Mutex<HashMap<u64, Account>>);

#[derive(Default)]
struct Account {
    started: Window,
    has_turn: bool,
}

impl Limiter {
    /// Counts a pass and answers zero, or says how long it must wait.
    fn admit(&self, account: &mut Account) -> Duration {
        let now = self.origin.elapsed();
        let per_object = self.layer.per_object;
        let opens = account.started.opens(per_object);
        if opens > now {
            return opens - now;
        }
        if let Some(rate) = self.layer.overall {
            let mut overall = self.overall.lock();
            let mut opens = overall.started.opens(rate);
            if !std::mem::replace(&mut account.has_turn, true) {
                let turn = overall.booked.opens(rate).max(now);
                overall.booked.record(turn, rate);
                opens = opens.max(turn);
            }
            if opens > now {
                return opens - now;
            }
            overall.started.record(now, rate);
            account.has_turn = false;
        }
        account.started.record(now, per_object);
        Duration::ZERO
    }
}

/// The times of the latest passes, as many as the rate allows in a period.
#[derive(Debug, Default)]
struct Window(VecDeque<Duration>);

impl Window {
    /// When the next pass may start.
    fn opens(&self, rate: Rate) -> Duration {
        self.0
            .front()
            .filter(|_| self.0.len() >= rate.passes)
            .map_or(Duration::ZERO, |oldest| oldest.saturating_add(rate.period))
    }

    fn record(&mut self, at: Duration, rate: Rate) {
        if self.0.len() >= rate.passes {
            self.0.pop_front();
        }
        self.0.push_back(at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn no_stretch_of_one_period_has_more_passes_than_the_limit() {
        let (limiter, mut account) = (
            RateLimitLayer::new(2, 10 * SECOND).layer(()).limiter,
            Account::default(),
        );
        let mut admitted = Vec::new();
        for second in [0, 9, 9, 10, 11, 19, 20] {
            tokio::time::sleep_until(limiter.origin + second * SECOND).await;
            admitted.push(limiter.admit(&mut account).as_secs());
        }
        assert_eq!(admitted, [0, 0, 1, 0, 8, 0, 0]);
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
