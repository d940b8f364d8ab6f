//! Decides which run of one task is due. It does no I/O and reads no clock.

use std::{iter, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

use super::timetable::{Second, Timetable};

/// How far one task has come for one primary. This is what the primary's record stores.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Progress {
    /// The [text](Timetable::text) of the schedule, or `None` while the task is suspended.
    #[serde(skip_serializing_if = "Option::is_none")]
    schedule: Option<String>,
    /// No run that is scheduled up to this time will be started any more. It never decreases, so a
    /// clock that is set back repeats nothing.
    pub(super) through: Second,
    /// The first scheduled time after `through`.
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<Second>,
    /// The run that has started and has not succeeded yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) started: Option<Second>,
    /// The last run that has succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) succeeded: Option<Second>,
}

/// Which of the runs that are due may still start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// How many of the latest runs are kept.
    pub(super) backlog: usize,
    /// How many seconds late a run may start.
    pub(super) deadline: i64,
}

/// Runs that will never succeed, which people must be told of.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Loss {
    /// The runs in this range were too late, or too many.
    Missed(RangeInclusive<Second>),
    /// The runs from this time on were due when the schedule was edited or suspended.
    Rescheduled(Second),
    /// This run had started, and has given way to later runs or to a suspension.
    Abandoned(Second),
}

impl Progress {
    /// Takes up `timetable`, or suspends the task if that is `None`. A schedule that is new, edited
    /// or resumed counts from `now`, so that it causes no run for a time in the past.
    pub(super) fn follow(&mut self, timetable: Option<&Timetable>, now: Second) -> Vec<Loss> {
        let schedule = timetable.map(|timetable| &timetable.text);
        if self.schedule.as_ref() == schedule {
            return Vec::new();
        }
        let overdue = self.next.filter(|next| *next <= now);
        let abandoned = self.started.take_if(|_| timetable.is_none());
        self.schedule = schedule.cloned();
        self.through = self.through.max(now);
        self.next = timetable.and_then(|timetable| timetable.after(self.through));
        let losses = [
            abandoned.map(Loss::Abandoned),
            overdue.map(Loss::Rescheduled),
        ];
        losses.into_iter().flatten().collect()
    }

    /// Returns `true` if a run has to be started, retried or given up.
    pub(super) fn has_work(&self, timetable: &Timetable, now: Second) -> bool {
        let next = timetable.after(self.through);
        self.started.is_some() || next.is_some_and(|next| next <= now)
    }

    /// Gives up the runs that `rules` exclude, and makes the oldest remaining run the started one.
    ///
    /// The search goes backwards from `now`, so its cost does not depend on the length of an outage.
    pub(super) fn advance(
        &mut self,
        timetable: &Timetable,
        rules: Rules,
        now: Second,
    ) -> Vec<Loss> {
        let Some(first) = timetable.after(self.through).filter(|first| *first <= now) else {
            return Vec::new();
        };
        let earliest = first.max(now.saturating_sub(rules.deadline));
        let earlier = |time: &Second| timetable.at_or_before(time - 1);
        let due: Vec<Second> = iter::successors(timetable.at_or_before(now), earlier)
            .take_while(|time| *time >= earliest)
            .take(rules.backlog)
            .collect();
        let oldest = due.last().copied();

        let mut losses = Vec::new();
        if due.len() == rules.backlog {
            losses.extend(self.started.take().map(Loss::Abandoned));
        }
        if oldest != Some(first) {
            let last = timetable.at_or_before(oldest.map_or(now, |oldest| oldest - 1));
            self.through = last.unwrap_or(first).max(first);
            losses.push(Loss::Missed(first..=self.through));
        }
        if let (None, Some(oldest)) = (self.started, oldest) {
            self.started = Some(oldest);
            self.through = oldest;
        }
        self.next = timetable.after(self.through);
        losses
    }

    /// Notes that the run which was scheduled for `time` has succeeded.
    pub(super) fn finish(&mut self, time: Second) {
        if self.started == Some(time) {
            self.succeeded = self.started.take();
        }
    }
}
