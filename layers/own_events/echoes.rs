use std::{collections::VecDeque, time::Duration};

use lapstrake::{
    Trigger, Version,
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
    expires: Instant,
}

impl Echoes {
    pub(super) fn expect(&mut self, written: &Written, copies: usize, now: Instant) {
        let Some(uid) = written.target().uid() else { return };
        let deletion = (written.outcome() == Outcome::Deleted).then_some(None);
        for version in written.own_versions().iter().cloned().map(Some).chain(deletion) {
            if self.0.len() == LIMIT {
                self.0.pop_front();
            }
            self.0.push_back(Echo { uid: uid.into(), version, copies, expires: now + LIFETIME });
        }
    }

    /// The triggers that are not echoes.
    pub(super) fn remove_from<'a>(&mut self, triggers: &'a [Trigger], now: Instant) -> Vec<&'a Trigger> {
        let foreign = triggers.iter().filter(|trigger| !self.take(trigger)).collect();
        // A relist may have swallowed echoes, or found etcd restored, after which their versions will be used again.
        let lost = triggers.iter().any(|trigger| matches!(trigger, Trigger::Relisted | Trigger::Overflow));
        self.0.retain(|echo| !lost && echo.copies > 0 && echo.expires > now);
        if self.0.is_empty() {
            self.0 = VecDeque::new();
        }
        foreign
    }

    fn take(&mut self, trigger: &Trigger) -> bool {
        let (target, version) = match trigger {
            Trigger::Changed { target, version, .. } => (target, Some(version)),
            Trigger::Deleted { target, .. } => (target, None),
            _ => return false,
        };
        let echo = self.0.iter_mut().find(|echo| Some(&*echo.uid) == target.uid() && echo.version.as_ref() == version);
        echo.map(|echo| echo.copies = echo.copies.saturating_sub(1)).is_some()
    }
}
