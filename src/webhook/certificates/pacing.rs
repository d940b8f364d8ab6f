//! Spaces out one replica's writes to one object. No I/O happens here.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::error::Error;

/// The wait after the first attempt that the watch does not follow up. Each later one is doubled.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// How many writes in a row may be undone before that counts as a fight with another writer.
const MAX_UNDONE: u32 = 10;
/// A write that stays for this long ends the row.
const PEACE: Duration = Duration::from_secs(60);
/// The wait before the first write in a fight. Each later one is doubled.
const FIRST_TRUCE: Duration = Duration::from_secs(5);
const LAST_TRUCE: Duration = Duration::from_secs(600);

/// The record of the writes to one object.
#[derive(Default)]
pub(super) struct Pacing {
    is_writing: bool,
    /// Whether the watch has shown a change since the last attempt began.
    has_changed: bool,
    retry_delay: Duration,
    retry_at: Option<Instant>,
    /// Why the last attempt failed, if it did and the write is still needed.
    pub(super) failure: Option<Arc<Error>>,
    /// When the last successful write ended, unless it is known to have been undone.
    written_at: Option<Instant>,
    /// How many writes in a row have been undone.
    undone: u32,
    truce_until: Option<Instant>,
}

impl Pacing {
    /// Records that the watch has shown another state of the object.
    pub(super) fn changed(&mut self) {
        self.has_changed = true;
        // A refusal is likely to be repeated, however often the object changes.
        if self.failure.is_none() {
            self.retry_at = None;
            self.retry_delay = Duration::ZERO;
        }
    }

    /// Records that the object needs no write.
    pub(super) fn rest(&mut self) {
        self.failure = None;
        self.retry_at = None;
        self.retry_delay = Duration::ZERO;
    }

    /// Records that the object lacks what this replica last wrote.
    pub(super) fn lacks_last_write(&mut self, now: Instant) {
        // Until the watch shows a change, it may only be behind.
        if self.is_writing || !self.has_changed {
            return;
        }
        let Some(written_at) = self.written_at.take() else {
            return;
        };
        if now.duration_since(written_at) >= PEACE {
            self.undone = 0;
        }
        self.undone = self.undone.saturating_add(1);
        self.truce_until = self.undone.checked_sub(MAX_UNDONE).map(|excess| {
            let truce = FIRST_TRUCE.saturating_mul(2_u32.saturating_pow(excess));
            now + truce.min(LAST_TRUCE)
        });
    }

    /// Returns `true` if somebody keeps undoing the writes.
    pub(super) fn is_contested(&self, now: Instant) -> bool {
        self.truce_until.is_some_and(|until| now < until + PEACE)
    }

    /// Returns the time before which no write may begin, if there is one.
    pub(super) fn held_until(&self) -> Option<Instant> {
        self.retry_at.max(self.truce_until)
    }

    /// Returns `true` if a write may begin now, and then expects a call of [`end`](Self::end).
    pub(super) fn begin(&mut self, now: Instant) -> bool {
        if self.is_writing || self.held_until().is_some_and(|until| now < until) {
            return false;
        }
        self.is_writing = true;
        self.has_changed = false;
        true
    }

    /// Records the end of an attempt. `Ok(false)` means that it was made from an outdated view.
    pub(super) fn end(&mut self, now: Instant, result: Result<bool, Error>) {
        self.is_writing = false;
        if matches!(result, Ok(true)) {
            self.written_at = Some(now);
        }
        self.failure = result.err().map(Arc::new);
        if self.failure.is_some() || !self.has_changed {
            self.retry_delay = (self.retry_delay * 2).clamp(FIRST_RETRY, LAST_RETRY);
            self.retry_at = Some(now + self.retry_delay);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    /// Writes as often as is allowed for a day, with each write undone after `stay`. Returns how
    /// many writes were made, and whether a fight is reported.
    fn writes_in_a_day(stay: Duration) -> (u32, bool) {
        let mut pacing = Pacing::default();
        let mut now = Instant::now();
        let end = now + Duration::from_secs(86_400);
        let mut writes = 0;
        while now < end {
            now = now.max(pacing.held_until().unwrap_or(now));
            assert!(pacing.begin(now));
            pacing.end(now, Ok(true));
            writes += 1;
            now += stay;
            pacing.changed();
            pacing.lacks_last_write(now);
        }
        (writes, pacing.is_contested(now))
    }

    #[test]
    fn a_fight_dies_down_and_a_rare_loss_is_no_fight() {
        let (writes, is_contested) = writes_in_a_day(Duration::from_millis(10));
        assert!(is_contested && writes < 170, "{writes}");
        assert_eq!(writes_in_a_day(PEACE), (1440, false));
    }

    #[test]
    fn only_a_lost_race_is_tried_again_as_soon_as_the_object_changes() {
        let now = Instant::now();
        let mut pacing = Pacing::default();
        assert!(pacing.begin(now) && !pacing.begin(now));
        pacing.end(now, Ok(false));
        assert!(!pacing.begin(now));
        pacing.changed();
        assert!(pacing.begin(now));
        pacing.end(now, Err(Error::new(ErrorKind::Forbidden, "")));
        pacing.changed();
        assert!(!pacing.begin(now) && pacing.begin(now + FIRST_RETRY));
    }
}
