//! Tells the time by the API server's clock, which is the one that judges a certificate.
//!
//! A replica that trusted its own clock could make certificates that are not valid yet, or take
//! good ones for expired and remove their CAs from the bundles.

use std::time::{Duration, SystemTime};

use k8s_openapi::jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};

/// A `Date` past the year 3000 is ignored, so that no sum of times can overflow.
const LAST_SECOND: i64 = 32_503_680_000;
const HALF_A_SECOND: Duration = Duration::from_millis(500);

/// This machine's clock, with a correction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Clock {
    correction: SignedDuration,
}

impl Clock {
    pub(super) fn now(self) -> SystemTime {
        let now = Timestamp::now();
        now.checked_add(self.correction).unwrap_or(now).into()
    }

    /// Returns a clock that agrees with the `Date` header of a response, to a request that was sent
    /// `elapsed` ago. That is this clock, unless the header proves it wrong.
    pub(super) fn corrected(self, date: &[u8], elapsed: Duration) -> Self {
        let date = DateTimeParser::new().parse_timestamp(date).ok();
        let Some(date) = date.filter(|date| (0..LAST_SECOND).contains(&date.as_second())) else {
            return self;
        };
        // The header is rounded down to a second, so an earlier correction may be half a second off.
        let middle = date + HALF_A_SECOND;
        let earliest = SystemTime::from(date - HALF_A_SECOND);
        let latest = earliest + 4 * HALF_A_SECOND + elapsed;
        if (earliest..=latest).contains(&self.now()) {
            return self;
        }
        let correction = middle.duration_since(Timestamp::now());
        Self { correction }
    }
}

/// Formats `time` for a message.
pub(super) fn display(time: SystemTime) -> String {
    Timestamp::try_from(time).map_or_else(|_| format!("{time:?}"), |time| time.to_string())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::fmt::rfc2822::DateTimePrinter;

    use super::*;

    /// The time that the test may take between making a header and reading it.
    const ELAPSED: Duration = Duration::from_secs(60);

    #[test]
    fn only_a_clock_that_the_server_proves_wrong_is_corrected() {
        let header = |time| DateTimePrinter::new().timestamp_to_rfc9110_string(&time);
        let local = Clock::default();
        let date = header(Timestamp::now()).unwrap();
        assert_eq!(local.corrected(date.as_bytes(), ELAPSED), local);
        for date in ["", "soon", "Fri, 01 Jan 9999 00:00:00 GMT"] {
            assert_eq!(local.corrected(date.as_bytes(), ELAPSED), local);
        }

        for hours in [-5000, 5000] {
            let server = Timestamp::now() + SignedDuration::from_hours(hours);
            let date = header(server).unwrap();
            let corrected = local.corrected(date.as_bytes(), ELAPSED);
            let error = Timestamp::try_from(corrected.now()).unwrap();
            assert!(error.duration_since(server).unsigned_abs() < ELAPSED);
            assert_eq!(corrected.corrected(date.as_bytes(), ELAPSED), corrected);
        }
    }
}
