use std::{collections::VecDeque, time::Duration};

use lapstrake::{
    Target, Trigger, Version,
    write::{Outcome, Written},
};
use tokio::time::Instant;

/// Forgetting an echo costs one pass, so these bounds need only be roomy.
const LIMIT: usize = 1024;
const LIFETIME: Duration = Duration::from_secs(600);

/// The events that one primary's writes are proved to cause, until they have come.
#[derive(Default)]
pub(super) struct Echoes(VecDeque<Echo>);

struct Echo {
    uid: Box<str>,
    /// `None` is the object's deletion. Its event has a version that no response tells, but a uid goes only once.
    version: Option<Version>,
    /// How many watches have yet to deliver it.
    copies: usize,
    /// How many lists those watches had taken in. After another, the version may be used again.
    lists: u64,
    expires: Instant,
}

impl Echoes {
    pub(super) fn expect(&mut self, written: &Written, copies: usize, lists: u64, now: Instant) {
        let Some(uid) = written.target().uid() else {
            return;
        };
        let deletion = (written.outcome() == Outcome::Deleted).then_some(None);
        for version in written
            .own_versions()
            .iter()
            .cloned()
            .map(Some)
            .chain(deletion)
        {
            if self.0.len() == LIMIT {
                self.0.pop_front();
            }
            self.0.push_back(Echo {
                uid: uid.into(),
                version,
                copies,
                lists,
                expires: now + LIFETIME,
            });
        }
    }

    /// The triggers that are not echoes.
    pub(super) fn remove_from<'a>(
        &mut self,
        triggers: &'a [Trigger],
        lists: impl Fn(&Target) -> u64,
        now: Instant,
    ) -> Vec<&'a Trigger> {
        let foreign = triggers
            .iter()
            .filter(|trigger| !self.take(trigger, &lists))
            .collect();
        // A relist may have swallowed echoes.
        let lost = triggers
            .iter()
            .any(|trigger| matches!(trigger, Trigger::Relisted | Trigger::Overflow));
        self.0
            .retain(|echo| !lost && echo.copies > 0 && echo.expires > now);
        if self.0.is_empty() {
            self.0 = VecDeque::new();
        }
        foreign
    }

    fn take(&mut self, trigger: &Trigger, lists: impl Fn(&Target) -> u64) -> bool {
        let (target, version) = match trigger {
            Trigger::Changed {
                target, version, ..
            } => (target, Some(version)),
            Trigger::Deleted { target, .. } => (target, None),
            _ => return false,
        };
        let echo = self.0.iter_mut().find(|echo| {
            Some(&*echo.uid) == target.uid()
                && echo.version.as_ref() == version
                && echo.lists == lists(target)
        });
        echo.map(|echo| echo.copies = echo.copies.saturating_sub(1))
            .is_some()
    }
}
