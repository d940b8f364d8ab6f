//! What a primary asks for: the times of a task, and what becomes of the runs that it misses.

use std::time::Duration;

use super::{machine::Rules, timetable::Timetable};

/// How late a run may start under [`Missed::Skip`], unless [`Cron::deadline`] says otherwise.
const ON_TIME: Duration = Duration::from_secs(60);

/// The largest number that [`Missed::RunUpTo`] accepts.
const MAX_CATCH_UP: u32 = 100;

/// The times at which a task runs or a window opens, as a cron expression in a time zone.
///
/// ```
/// use lapstrake::{
///     layers::schedule::{Cron, Missed},
///     prelude::*,
/// };
///
/// let nightly = Cron::new("30 2 * * MON-FRI")
///     .in_zone("Europe/Berlin")
///     .deadline(Duration::from_secs(4 * 3600));
/// let hourly = Cron::new("@hourly").if_missed(Missed::RunUpTo(24));
/// ```
///
/// The methods here never fail, because the text usually comes from a primary's spec. A mistake
/// shows in that primary's `Ready` condition.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cron {
    expression: String,
    zone: String,
    missed: Missed,
    deadline: Option<Duration>,
    pub(super) window: Option<String>,
}

/// What becomes of runs that could not start on time, for example because the operator was down.
/// Runs that are left out are reported in a `RunsSkipped` Event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// Leaves out a run that is more than a minute late, or is past the [`Cron::deadline`] if there
    /// is one.
    Skip,
    /// Makes up the latest run only, as a CronJob does.
    #[default]
    RunLatest,
    /// Makes up this many of the latest runs, oldest first. The number is from 1 to 100.
    RunUpTo(u32),
}

impl Cron {
    /// Creates a schedule from an expression of at most 256 bytes, in the syntax of a CronJob.
    ///
    /// That is five fields or a macro such as `@daily`, after an optional `CRON_TZ=ZONE` or
    /// `TZ=ZONE`. With six fields, the first is the second. The default time zone is UTC.
    pub fn new(expression: impl Into<String>) -> Self {
        Self {
            expression: expression.into(),
            zone: String::new(),
            missed: Missed::default(),
            deadline: None,
            window: None,
        }
    }

    /// Reads the expression in an IANA time zone, such as `Europe/Berlin`. An empty name counts as
    /// none.
    #[doc(alias = "timeZone")]
    pub fn in_zone(self, zone: impl Into<String>) -> Self {
        let zone = zone.into();
        Self { zone, ..self }
    }

    /// Sets what becomes of a task's missed runs. This has no effect on a window.
    pub fn if_missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Leaves out a run that cannot start within `deadline` of its scheduled time. A run that has
    /// started is retried past the deadline. This has no effect on a window.
    #[doc(alias = "startingDeadlineSeconds")]
    pub fn deadline(self, deadline: Duration) -> Self {
        let deadline = Some(deadline);
        Self { deadline, ..self }
    }

    /// Holds a task's runs and retries back while the [window](super::ScheduleLayer::window) called
    /// `window` is closed. When it opens, they count as [missed](Self::if_missed). This has no
    /// effect on a window.
    pub fn during(self, window: impl Into<String>) -> Self {
        let window = Some(window.into());
        Self { window, ..self }
    }

    /// Parses the expression, or returns what is wrong with it.
    pub(super) fn timetable(&self) -> Result<Timetable, String> {
        Timetable::parse(&self.expression, &self.zone)
    }

    /// Returns the rules for missed runs, or what is wrong with them.
    pub(super) fn rules(&self) -> Result<Rules, String> {
        let (backlog, deadline) = match self.missed {
            Missed::Skip => (1, self.deadline.or(Some(ON_TIME))),
            Missed::RunLatest => (1, self.deadline),
            Missed::RunUpTo(runs @ 1..=MAX_CATCH_UP) => (runs as usize, self.deadline),
            Missed::RunUpTo(runs) => {
                return Err(format!(
                    "it would make up {runs} missed runs, and the range is 1 to {MAX_CATCH_UP}"
                ));
            }
        };
        let deadline = deadline.map_or(i64::MAX, whole_seconds);
        Ok(Rules { backlog, deadline })
    }
}

pub(super) fn whole_seconds(duration: Duration) -> i64 {
    duration.as_secs().try_into().unwrap_or(i64::MAX)
}
