//! Turns times on the wall clock into the timers of primaries.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use lapstrake::Context;

use super::timetable::Second;

/// The longest that a primary waits before the layer reads the wall clock again. Timers follow the
/// monotonic clock, which ignores a step of the wall clock and stands still on a suspended machine.
const MAX_WAIT: Duration = Duration::from_secs(15 * 60);

pub(super) type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// Asks for a reconcile at `time`, or sooner if that is more than [`MAX_WAIT`] from `now`.
pub(super) fn wake_at(cx: &Context, time: Second, now: Timestamp) {
    let wait = Duration::try_from(now.duration_until(timestamp(time))).unwrap_or_default();
    cx.wake_within(wait.min(MAX_WAIT));
}

pub(super) fn timestamp(time: Second) -> Timestamp {
    Timestamp::from_second(time).unwrap_or(Timestamp::MAX)
}
