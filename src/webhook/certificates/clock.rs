//! Tells the time by the API server's clock, which is the one that judges a certificate.
//!
//! A replica that trusted its own clock could make certificates that are not valid yet, or take
//! good ones for expired and remove their CAs from the bundles.

use std::time::{Duration, SystemTime};

use k8s_openapi::jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};

/// A `Date` past the year 3000 is ignored, so that no sum of times can overflow.
const LAST_SECOND: i64 = 32_503_680_000;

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
        // The header is rounded down to a second.
        let earliest = SystemTime::from(date);
        let latest = earliest + Duration::from_secs(1) + elapsed;
        if (earliest..=latest).contains(&self.now()) {
            return self;
        }
        let middle = date + Duration::from_millis(500);
        let correction = middle.duration_since(Timestamp::now());
        Self { correction }
    }
}

/// Formats `time` for a message.
pub(super) fn display(time: SystemTime) -> String {
    Timestamp::try_from(time).map_or_else(|_| format!("{time:?}"), |time| time.to_string())
}
