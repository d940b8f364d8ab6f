//! The lines in which due primaries wait, and whose turn it is.

use std::collections::BTreeMap;

use super::Uid;

/// While other lines have work too, all but one in this many reconciles are for fresh changes.
const TURNS_PER_ROUND: u32 = 4;

/// The urgency of a trigger. A primary with several triggers waits in the first of their lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// The lane for a change or a request that concerns one primary, or a few.
    Fresh,
    /// The lane for one change that concerns many primaries, as that of a shared Secret does.
    FanOut,
    /// The lane for retries, requeues and resyncs.
    Timer,
    /// The lane for triggers that come in bulk, as from a first list. Most of these need no work.
    Backlog,
}

impl Lane {
    /// One change is a fan-out if it triggers more primaries than this.
    const FEW: usize = 16;

    /// Returns the lane for one change that triggers this many `primaries`.
    pub(crate) fn for_change_to(primaries: usize) -> Self {
        if primaries > Self::FEW {
            Self::FanOut
        } else {
            Self::Fresh
        }
    }
}

/// One line of due primaries. Each lane has two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    /// Whether the line is for primaries whose last reconcile failed slowly.
    pub(super) fails_slowly: bool,
    pub(super) lane: Lane,
}

impl Line {
    /// The line that goes ahead of the others.
    const FRESH: Self = Self {
        fails_slowly: false,
        lane: Lane::Fresh,
    };
}

/// A place in a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub(super) line: Line,
    /// A serial number, which keeps each line in order of arrival.
    number: u64,
}

/// Says which of the due primaries may take a worker that is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Anyone,
    /// Any primary whose last reconcile did not fail slowly.
    NoSlowFailures,
    /// Only a fresh change that arrived after [`Lines::issued`] returned this number.
    FreshAfter(u64),
}

/// The primaries that are ready to start.
#[derive(Default)]
pub(super) struct Lines {
    waiting: BTreeMap<Ticket, Uid>,
    issued: u64,
    /// How many reconciles in a row have come from [`Line::FRESH`].
    fresh_streak: u32,
    /// The line other than [`Line::FRESH`] that had the last turn.
    last_other: Option<Line>,
}

impl Lines {
    /// Returns how many tickets have been issued.
    pub(super) fn issued(&self) -> u64 {
        self.issued
    }

    /// Returns a ticket for the end of `line`.
    pub(super) fn issue(&mut self, line: Line) -> Ticket {
        self.issued += 1;
        Ticket {
            line,
            number: self.issued,
        }
    }

    pub(super) fn insert(&mut self, ticket: Ticket, uid: Uid) {
        self.waiting.insert(ticket, uid);
    }

    pub(super) fn remove(&mut self, ticket: &Ticket) {
        self.waiting.remove(ticket);
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Returns the primary that should start next, among those that `admission` lets in.
    ///
    /// Fresh changes get most turns. The other lines share the rest equally, so that none starves.
    pub(super) fn next(&self, admission: Admission) -> Option<(&Ticket, &Uid)> {
        let admits_slow = match admission {
            Admission::FreshAfter(number) => return self.fresh_after(number),
            Admission::NoSlowFailures => false,
            Admission::Anyone => true,
        };
        let fresh = self.fresh_after(0);
        if fresh.is_some() && self.fresh_streak + 1 < TURNS_PER_ROUND {
            return fresh;
        }
        self.last_other
            .and_then(|line| self.first_behind(line, admits_slow))
            .or_else(|| self.first_behind(Line::FRESH, admits_slow))
            .or(fresh)
    }

    /// Records that `line` has had a turn.
    pub(super) fn count_turn(&mut self, line: Line) {
        if line == Line::FRESH {
            self.fresh_streak = (self.fresh_streak + 1).min(TURNS_PER_ROUND);
        } else {
            self.fresh_streak = 0;
            self.last_other = Some(line);
        }
    }

    /// Returns the first primary in [`Line::FRESH`] whose ticket has a higher number than this.
    fn fresh_after(&self, number: u64) -> Option<(&Ticket, &Uid)> {
        let from = Ticket {
            line: Line::FRESH,
            number: number + 1,
        };
        let first = self.waiting.range(from..).next();
        first.filter(|(ticket, _)| ticket.line == Line::FRESH)
    }

    /// Returns the first primary of the first line that sorts after `line` and is not empty.
    fn first_behind(&self, line: Line, admits_slow: bool) -> Option<(&Ticket, &Uid)> {
        let end_of_line = Ticket {
            line,
            number: u64::MAX,
        };
        let first = self.waiting.range(end_of_line..).next();
        // The lines of slow failures sort last, so no other line can be behind one of them.
        first.filter(|(ticket, _)| admits_slow || !ticket.line.fails_slowly)
    }
}
