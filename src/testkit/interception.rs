//! The rules by which [`Traffic`](super::Traffic) holds back or fails an operator's requests.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio_util::sync::CancellationToken;

use super::{Exchange, eventually};
use crate::error::Error;

/// A handle to a rule that makes [`Traffic`](super::Traffic) hold back or fail matching traffic.
///
/// The rule applies until this handle is released or dropped. Any traffic that the rule was holding
/// back then continues.
#[derive(Debug)]
#[must_use = "an interception ends when it is dropped"]
pub struct Interception(Arc<RuleState>);

impl Interception {
    /// Limits the rule to the first `hits` requests, responses or events that match it. Later
    /// traffic is not intercepted.
    pub fn times(self, hits: usize) -> Self {
        self.0.max_hits.store(hits, Ordering::SeqCst);
        self
    }

    /// Returns how many requests, responses or watch events the rule has intercepted.
    pub fn hits(&self) -> usize {
        self.0.hits.load(Ordering::SeqCst)
    }

    /// Waits until the rule has intercepted a request, a response or a watch event.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Testkit`](crate::ErrorKind::Testkit) if nothing is intercepted
    /// within 60 seconds.
    pub async fn reached(&self) -> Result<(), Error> {
        eventually("traffic to intercept", || async {
            if self.hits() > 0 {
                Ok(())
            } else {
                Err("none yet")
            }
        })
        .await
    }

    /// Ends the rule, and lets any traffic that it was holding back continue. Dropping the
    /// interception has the same effect.
    pub fn release(self) {}
}

impl Drop for Interception {
    fn drop(&mut self) {
        self.0.released.cancel();
    }
}

/// A point in a request's life at which a rule can intercept it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The request has not yet been sent to the API server.
    Request,
    /// The API server has responded, and the operator has not yet received the response.
    Response,
    /// The API server has sent a watch event, and the operator has not yet received the event.
    Event,
}

/// What a rule does to the traffic that it intercepts.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    /// Delays the traffic until the rule is released.
    Hold,
    /// Answers the request with this HTTP status code, without sending it to the API server.
    Fail(u16),
    /// Gives the operator a connection error in place of the response.
    ResetConnection,
}

/// A rule that says which traffic to intercept, and what to do with that traffic.
pub(super) struct Rule {
    stages: &'static [Stage],
    filter: Box<dyn FnMut(&Exchange) -> bool + Send>,
    effect: Effect,
    state: Arc<RuleState>,
}

/// The part of a rule that the test can read and change through its [`Interception`].
#[derive(Debug)]
struct RuleState {
    hits: AtomicUsize,
    max_hits: AtomicUsize,
    /// This token is cancelled when the test releases or drops its [`Interception`].
    released: CancellationToken,
}

/// The outcome of a rule's intercepting a request, a response or a watch event.
pub(super) struct Hit {
    pub(super) effect: Effect,
    /// This token is cancelled when the rule is released, which ends a hold.
    pub(super) released: CancellationToken,
}

impl Rule {
    /// Creates a rule, and the handle through which the test controls the rule.
    pub(super) fn new(
        stages: &'static [Stage],
        filter: impl FnMut(&Exchange) -> bool + Send + 'static,
        effect: Effect,
    ) -> (Self, Interception) {
        let state = Arc::new(RuleState {
            hits: AtomicUsize::new(0),
            max_hits: AtomicUsize::new(usize::MAX),
            released: CancellationToken::new(),
        });
        let rule = Self {
            stages,
            filter: Box::new(filter),
            effect,
            state: state.clone(),
        };
        (rule, Interception(state))
    }

    pub(super) fn is_released(&self) -> bool {
        self.state.released.is_cancelled()
    }

    /// Counts and returns a hit if this rule applies to `exchange` at `stage`.
    pub(super) fn intercept(&mut self, stage: Stage, exchange: &Exchange) -> Option<Hit> {
        let state = &self.state;
        let has_hits_left =
            state.hits.load(Ordering::SeqCst) < state.max_hits.load(Ordering::SeqCst);
        // The test's filter may keep state, so it is called only if the rule could apply.
        let applies = self.stages.contains(&stage) && has_hits_left && (self.filter)(exchange);
        if !applies {
            return None;
        }
        state.hits.fetch_add(1, Ordering::SeqCst);
        Some(Hit {
            effect: self.effect,
            released: state.released.clone(),
        })
    }
}
