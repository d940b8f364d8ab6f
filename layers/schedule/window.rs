//! Maintenance windows, and the method with which code below the layer asks about them.

use std::{fmt, time::Duration};

use k8s_openapi::jiff::Timestamp;
use lapstrake::{Context, Error, ErrorKind};

use super::{
    super::sealed::Sealed,
    Cron,
    cron::whole_seconds,
    time::{Clock, timestamp, wake_at},
    timetable::{Second, Timetable},
};

/// A recurring period in which disruptive work is allowed.
///
/// ```
/// use lapstrake::{
///     layers::schedule::{Cron, Window},
///     prelude::*,
/// };
///
/// let saturday_night = Cron::new("0 22 * * SAT").in_zone("America/New_York");
/// let window = Window::new(saturday_night, Duration::from_secs(4 * 3600));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Window {
    opens: Cron,
    length: Duration,
}

impl Window {
    /// Creates a window that opens at each time of `opens`, and stays open for `length`.
    ///
    /// The length is elapsed time, also on a night when the clocks change. A window with an invalid
    /// expression or a length below one second is closed, and shows in `Ready`.
    pub fn new(opens: Cron, length: Duration) -> Self {
        Self { opens, length }
    }

    pub(super) fn parse(&self) -> Result<Openings, String> {
        let length = whole_seconds(self.length);
        if length == 0 {
            return Err("it is open for less than a second".into());
        }
        let timetable = self.opens.timetable()?;
        Ok(Openings { timetable, length })
    }
}

/// A valid window.
pub(super) struct Openings {
    timetable: Timetable,
    length: i64,
}

impl Openings {
    fn state(&self, now: Second) -> State {
        match self.timetable.at_or_before(now) {
            Some(opened) if now - opened < self.length => State::Open,
            _ => State::ClosedUntil(self.timetable.after(now).unwrap_or(Second::MAX)),
        }
    }
}

/// Whether a window is open, as [`ScheduleExt::window`] has found it.
///
/// It displays as, for example, `window "maintenance" is closed until 2026-03-29T01:00:00Z`. The
/// text stays the same while the window stays closed, so it can go in a condition.
#[derive(Clone, Debug)]
pub struct WindowState {
    name: String,
    state: State,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Open,
    ClosedUntil(Second),
    Invalid,
}

impl WindowState {
    /// Returns `true` if the window is open, or if the primary has no such window.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Returns when a closed window opens. Returns `None` if the window is open or invalid.
    pub fn opens_at(&self) -> Option<Timestamp> {
        match self.state {
            State::ClosedUntil(time) => Some(timestamp(time)),
            State::Open | State::Invalid => None,
        }
    }
}

impl fmt::Display for WindowState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window {:?} is ", self.name)?;
        match self.state {
            State::Open => f.write_str("open"),
            State::ClosedUntil(time) => write!(f, "closed until {}", timestamp(time)),
            State::Invalid => f.write_str("closed, because its schedule is invalid"),
        }
    }
}

/// A context extension that holds the primary's windows, each under its name. `None` stands for a
/// window that the primary does not have.
pub(super) struct Windows {
    pub(super) clock: Clock,
    pub(super) by_name: Vec<(String, Option<Result<Openings, String>>)>,
}

/// The method that [`ScheduleLayer`](super::ScheduleLayer) adds to a [`Context`].
pub trait ScheduleExt: Sealed {
    /// Tells whether the primary's [window](super::ScheduleLayer::window) called `name` is open now.
    /// If it is closed, the primary is reconciled when it opens.
    ///
    /// ```
    /// # use lapstrake::prelude::*;
    /// # async fn restart_the_database() {}
    /// # async fn example(cx: Context) -> Result<()> {
    /// let window = cx.window("maintenance")?;
    /// if window.is_open() {
    ///     restart_the_database().await;
    /// } else {
    ///     cx.set_condition("Ready", false, "Waiting", &window.to_string())?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Usage`] if no `ScheduleLayer` above the caller declares that window.
    fn window(&self, name: &str) -> Result<WindowState, Error>;
}

impl ScheduleExt for Context {
    fn window(&self, name: &str) -> Result<WindowState, Error> {
        let unknown = || {
            let cause = "no ScheduleLayer above this call declares it";
            Error::cannot(ErrorKind::Usage, "find window", format!("{name:?}"), cause)
                .remedy("add it with `ScheduleLayer::window`")
        };
        let windows = self.extension::<Windows>().ok_or_else(unknown)?;
        let found = windows.by_name.iter().find(|(other, _)| other == name);
        let (_, window) = found.ok_or_else(unknown)?;

        let now = (windows.clock)();
        let state = match window {
            None => State::Open,
            Some(Ok(openings)) => openings.state(now.as_second()),
            Some(Err(_)) => State::Invalid,
        };
        if let State::ClosedUntil(time) = state {
            wake_at(self, time, now);
        }
        let name = name.into();
        Ok(WindowState { name, state })
    }
}
