//! Computes how long one watch waits before its next request. No I/O happens here.

use std::time::Duration;

use crate::error::{Error, Recourse};

/// The first delay. Each later delay is twice as long, up to a cap.
const FIRST_DELAY: Duration = Duration::from_millis(200);
/// How long an outage counts as short. Most outages are a restart of the API server, and end within
/// a minute.
const SHORT_OUTAGE: Duration = Duration::from_secs(60);
/// The longest delay while an outage is still short.
const SHORT_CAP: Duration = Duration::from_secs(4);
/// The longest delay once an outage has lasted for [`SHORT_OUTAGE`].
const LONG_CAP: Duration = Duration::from_secs(15);
/// The longest delay after a refusal that waiting alone cannot fix, such as 403 Forbidden.
const REFUSED_CAP: Duration = Duration::from_secs(30);

/// An exponential back-off with jitter. Replace it with the default value to start over.
#[derive(Default)]
pub(super) struct Backoff {
    /// The last delay, before jitter was applied.
    delay: Duration,
    /// The sum of all the waits so far, which estimates the length of the outage.
    waited: Duration,
    /// Whether the last request got no response from the API server itself.
    was_unanswered: bool,
}

impl Backoff {
    /// Returns how long to wait after a request that failed with `error`, or after a watch that
    /// ended normally if `error` is `None`.
    pub(super) fn next(&mut self, error: Option<&Error>) -> Duration {
        // The codes 502 to 504 are what a gateway sends when the server behind it does not answer.
        let is_unanswered =
            error.is_some_and(|error| matches!(error.code(), None | Some(502..=504)));
        let is_server_back = self.was_unanswered && !is_unanswered;
        self.was_unanswered = is_unanswered;
        // A server that has just restarted rejects requests for a moment. Keeping the long delay
        // from the outage would leave the watch down well after the server is ready.
        if is_server_back && self.delay > SHORT_CAP {
            self.delay = SHORT_CAP / 8;
        }

        let cap = match error.map(Error::recourse) {
            Some(Recourse::AwaitChange | Recourse::Report) => REFUSED_CAP,
            _ if self.waited < SHORT_OUTAGE => SHORT_CAP,
            _ => LONG_CAP,
        };
        self.delay = (self.delay * 2).clamp(FIRST_DELAY, cap);

        // The jittered delay is added to the server's `Retry-After`. Otherwise all the clients that
        // were given the same value would come back at the same moment.
        let retry_after = error.map(Error::retry_after).unwrap_or_default();
        let jittered = self.delay.mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = retry_after + jittered;
        self.waited += wait;
        wait
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;
    use crate::error::ErrorKind;

    fn response(kind: ErrorKind, code: u16) -> Error {
        Error::new(kind, "").with_status(Status::failure("", "").with_code(code))
    }

    #[test]
    fn delays_grow_with_the_outage_and_drop_when_the_server_answers() {
        let down = Error::new(ErrorKind::Unreachable, "");
        let mut backoff = Backoff::default();
        let waits: Vec<f64> = (0..60)
            .map(|_| backoff.next(Some(&down)).as_secs_f64())
            .collect();
        assert!(waits[0] <= 0.2, "{waits:?}");
        for wait in &waits[5..15] {
            assert!((2.0..=4.0).contains(wait), "{waits:?}");
        }
        for wait in &waits[50..] {
            assert!((7.5..=15.0).contains(wait), "{waits:?}");
        }
        assert_ne!(waits[58], waits[59]);

        let busy = response(ErrorKind::Api, 429);
        assert!(backoff.next(Some(&busy)) <= Duration::from_secs(1));
    }

    #[test]
    fn delays_after_a_refusal_grow_to_a_higher_cap() {
        let refused = response(ErrorKind::Forbidden, 403);
        let mut backoff = Backoff::default();
        let waits: Vec<Duration> = (0..20).map(|_| backoff.next(Some(&refused))).collect();
        let first_ten: Duration = waits[..10].iter().sum();
        assert!(first_ten > SHORT_OUTAGE / 2, "{waits:?}");
        assert!(waits[19] >= REFUSED_CAP / 2, "{waits:?}");
    }
}
