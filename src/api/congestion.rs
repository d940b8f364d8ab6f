//! Tells an overloaded API server from the other senders of 429, and says when to ask it again.

use std::time::Duration;

use kube::core::Status;

/// One call is sent again at most this often, and waits at most this long in all.
const MAX_RESENDS: u32 = 5;
const MAX_WAIT: Duration = Duration::from_secs(20);

/// The most jitter that is added to `Retry-After` before the first resend. It doubles with each.
const FIRST_JITTER: Duration = Duration::from_millis(250);

/// Returns `true` if a response says that the server had no capacity to process the request.
///
/// API Priority and Fairness answers 429 in plain text. A disruption budget, a webhook and a watch
/// cache that is starting also answer 429. Fewer requests would not help with those, and they all
/// send a `Status` that says who refused.
pub(super) fn is_congestion(status: &Status, body: &[u8]) -> bool {
    if status.code != 429 {
        return false;
    }
    if serde_json::from_slice::<Status>(body).is_err() {
        return true;
    }
    let has_cause = (status.details.as_ref()).is_some_and(|details| !details.causes.is_empty());
    let says = |text| status.message.contains(text);
    status.reason == "TooManyRequests" && !has_cause && !says(" denied ") && !says("initializing")
}

/// The resends that one call has had.
#[derive(Default)]
pub(super) struct Resends {
    count: u32,
    waited: Duration,
}

impl Resends {
    /// Returns how long to wait before the next resend, or `None` if the call must fail instead.
    pub(super) fn next_wait(&mut self, retry_after: Duration) -> Option<Duration> {
        let most_jitter = FIRST_JITTER * (1 << self.count);
        let wait = retry_after + most_jitter.mul_f64(0.2 + 0.8 * fastrand::f64());
        self.count += 1;
        self.waited += wait;
        (self.count <= MAX_RESENDS && self.waited <= MAX_WAIT).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_429_that_fewer_requests_would_avoid_is_congestion() {
        let status = |message: &str, causes| json!({"code": 429, "reason": "TooManyRequests", "message": message, "details": {"causes": causes}});
        let budget = json!([{"reason": "DisruptionBudget"}]);
        for (body, expected) in [
            (status("Too many requests", json!([])), true),
            (status("Cannot evict pod", budget), false),
            (status("storage is (re)initializing", json!([])), false),
            (
                status(r#"admission webhook "a" denied the request"#, json!([])),
                false,
            ),
        ] {
            let parsed = serde_json::from_value(body.clone()).unwrap();
            assert_eq!(
                is_congestion(&parsed, body.to_string().as_bytes()),
                expected,
                "{body}"
            );
        }
        let plain = |code| {
            is_congestion(
                &Status::failure("", "").with_code(code),
                b"Too many requests",
            )
        };
        assert!(plain(429) && !plain(503));
    }

    #[test]
    fn resends_wait_longer_than_asked_and_end() {
        let waits = |seconds| {
            let mut resends = Resends::default();
            Vec::from_iter(std::iter::from_fn(|| {
                resends.next_wait(Duration::from_secs(seconds))
            }))
        };
        assert_eq!([1, 8, 32].map(|seconds| waits(seconds).len()), [5, 2, 0]);
        assert!(waits(1).iter().all(|wait| *wait > Duration::from_secs(1)));
        assert_ne!(waits(1), waits(1));
    }
}
