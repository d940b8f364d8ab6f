//! The oracles, which say whether a run has gone wrong. They do no I/O.

mod baseline;
mod names;
mod normal;
mod secrets;
mod states;
mod writes;

use super::{
    Rules,
    fault::Plan,
    recording::{Halt, Recording, Rest},
    scenario::Scenario,
};
use crate::error::ErrorKind;
pub(super) use baseline::Baseline;
pub(super) use names::Names;
pub(super) use normal::{is_finished_work, timeless};

/// The ways in which a run can go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Oracle {
    Unrepeatable,
    Stopped,
    Restless,
    Failing,
    ExtraCreation,
    ExtraDeletion,
    NotReplaced,
    PasswordChanged,
    CopiesDisagree,
    StateDiffers,
    LeftBehind,
    Invariant,
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub(super) oracle: Oracle,
    /// The object, field or invariant. Findings with one oracle and one subject count as one failure.
    pub(super) subject: String,
    /// One sentence, with no full stop, that says what is wrong.
    pub(super) summary: String,
    pub(super) details: Vec<String>,
    /// How many entries of the recording lead up to the finding.
    pub(super) entries: usize,
}

pub(super) enum Verdict {
    Passed,
    Failed(Finding),
    /// After a restore, the operator has refused to touch an object that it cannot prove to be its
    /// own, with this error. That is safe, but the rest of the run shows nothing.
    AwaitsPerson(String),
}

/// Judges one run against the clean runs.
pub(super) struct Judge<'a> {
    pub(super) baseline: &'a Baseline,
    pub(super) scenario: &'a Scenario,
    pub(super) rules: &'a Rules,
    pub(super) plan: &'a Plan,
    pub(super) run: &'a Recording,
}

impl Finding {
    fn new(
        oracle: Oracle,
        subject: impl Into<String>,
        summary: impl Into<String>,
        entries: usize,
    ) -> Self {
        Self {
            oracle,
            subject: subject.into(),
            summary: summary.into(),
            details: Vec::new(),
            entries,
        }
    }

    fn with(self, details: Vec<String>) -> Self {
        Self { details, ..self }
    }

    pub(super) fn is_same_failure(&self, other: &Self) -> bool {
        self.oracle == other.oracle && self.subject == other.subject
    }
}

impl Judge<'_> {
    /// Returns the first thing that has gone wrong. All that follows may be a consequence of that.
    pub(super) fn verdict(&self) -> Verdict {
        let of_writes = self.judge_writes();
        for rest in &self.run.rests {
            if let Some(finding) = of_writes
                .as_ref()
                .filter(|finding| finding.entries <= rest.entries)
            {
                return Verdict::Failed(finding.clone());
            }
            if let Some(error) = self.awaited_person(rest) {
                return Verdict::AwaitsPerson(error);
            }
            if let Some(finding) = self.judge_rest(rest) {
                return Verdict::Failed(finding);
            }
        }
        let entries = self.run.entries.len();
        let finding = match &self.run.halt {
            Some(Halt::Restless(reason)) => {
                let summary = format!("the operator does not come to rest: {reason}");
                Some(Finding::new(Oracle::Restless, "", summary, entries))
            }
            Some(Halt::Stopped(error)) => {
                let finding = Finding::new(Oracle::Stopped, "", "the operator stops", entries);
                Some(finding.with(vec![self.without_run(error)]))
            }
            Some(Halt::Unplayable(_)) | None => None,
        };
        of_writes
            .or(finding)
            .map_or(Verdict::Passed, Verdict::Failed)
    }

    fn awaited_person(&self, rest: &Rest) -> Option<String> {
        let is_restored =
            matches!(self.plan, Plan::Restore(..)) && self.has_struck_by(rest.entries);
        let mut failing = rest.failing.iter();
        let refusal = failing.find(|failing| failing.kind == Some(ErrorKind::Ownership))?;
        is_restored.then(|| self.without_run(&refusal.error))
    }

    fn has_struck_by(&self, entries: usize) -> bool {
        self.run.struck_at.is_some_and(|index| index < entries)
    }

    /// Returns `text` without the names and uids that are particular to this run, and without secrets.
    fn without_run(&self, text: &str) -> String {
        let normalizer = normal::Normalizer::new(&self.baseline.names, self.run, &self.run.latest);
        self.without_secrets(&normalizer.text(text))
    }
}

impl Rules {
    /// Returns `true` if the user has made an exception for `path` of the object `alias`. An empty
    /// path stands for the object itself.
    pub(super) fn ignores(&self, alias: &str, path: &str) -> bool {
        self.ignored.iter().any(|(pattern, field)| {
            let is_match = match pattern.strip_suffix('*') {
                Some(prefix) => alias.starts_with(prefix),
                None => alias == pattern,
            };
            is_match && baseline::is_below(path, field)
        })
    }
}

/// Returns `true` if the value of this field must not be shown.
fn is_secret(alias: &str, path: &str) -> bool {
    let path = path.to_lowercase();
    let is_named_so = ["password", "token", "secret", "credential"]
        .iter()
        .any(|word| {
            let mut names = path.rsplit('.');
            names
                .next()
                .is_some_and(|name| name.contains(word) && !name.ends_with("name"))
                || (path.ends_with("].value") && path.contains(word))
        });
    // kubectl's last applied configuration repeats a Secret's data in an annotation.
    let is_of_secret = alias.starts_with("secrets/")
        && (path.starts_with("data.") || path.contains("last-applied"));
    is_of_secret || is_named_so
}
