//! How long one watch waits before it tries again. No I/O.

use std::time::Duration;

use crate::error::{Error, Recourse};

const FIRST: Duration = Duration::from_millis(200);
/// Most outages are a restart, and end within a minute.
const SHORT_OUTAGE: Duration = Duration::from_secs(60);
const SHORT_CAP: Duration = Duration::from_secs(4);
const LONG_CAP: Duration = Duration::from_secs(15);
/// For a refusal, which only a change in the cluster ends.
const REFUSED_CAP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Backoff {
    /// The last delay, before its jitter.
    delay: Duration,
    waited: Duration,
    was_unanswered: bool,
}

impl Backoff {
    /// With no `error`, the watch has ended in good order.
    pub(super) fn next(&mut self, error: Option<&Error>) -> Duration {
        // A server that has just come back turns requests away for a moment, and must not then be given up for long.
        let is_unanswered =
            error.is_some_and(|error| matches!(error.code(), None | Some(502..=504)));
        if std::mem::replace(&mut self.was_unanswered, is_unanswered)
            && !is_unanswered
            && self.delay > SHORT_CAP
        {
            self.delay = SHORT_CAP / 8;
        }
        let cap = match error.map(Error::recourse) {
            Some(Recourse::AwaitChange | Recourse::Report) => REFUSED_CAP,
            _ if self.waited < SHORT_OUTAGE => SHORT_CAP,
            _ => LONG_CAP,
        };
        self.delay = (self.delay * 2).clamp(FIRST, cap);
        // The jitter comes on top of what the server asks for, or all who were told the same would return together.
        let wait = error.map(Error::retry_after).unwrap_or_default()
            + self.delay.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.waited += wait;
        wait
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn delays_grow_to_a_cap_that_depends_on_the_failure_and_on_how_long_it_has_lasted() {
        let answer =
            |kind, code| Error::new(kind, "").with_status(Status::failure("", "").with_code(code));
        let (down, busy) = (
            Error::new(ErrorKind::Unreachable, ""),
            answer(ErrorKind::Api, 429),
        );
        let mut backoff = Backoff::default();
        let waits: Vec<f64> = (0..60)
            .map(|_| backoff.next(Some(&down)).as_secs_f64())
            .collect();
        assert!(
            waits[0] <= 0.2 && waits[5..15].iter().all(|wait| (2.0..=4.0).contains(wait)),
            "{waits:?}"
        );
        assert!(
            waits[50..].iter().all(|wait| (7.5..=15.0).contains(wait)) && waits[58] != waits[59],
            "{waits:?}"
        );
        assert!(backoff.next(Some(&busy)) <= Duration::from_secs(1));

        let (refused, mut backoff) = (answer(ErrorKind::Forbidden, 403), Backoff::default());
        let waits: Vec<Duration> = (0..20).map(|_| backoff.next(Some(&refused))).collect();
        assert!(
            waits[..10].iter().sum::<Duration>() > SHORT_OUTAGE / 2 && waits[19] >= REFUSED_CAP / 2,
            "{waits:?}"
        );
    }
}
