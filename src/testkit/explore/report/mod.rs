//! The result of an exploration, and the text in which a person reads it.

mod causes;
mod timeline;

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{Fault, REPLAY, fault::Plan, judge::Finding, recording::Recording};
use crate::error::{Error, ErrorKind};

/// A list in the report has at most this many lines, and then the number of the others.
const MAX_LINES: usize = 12;

/// What an exploration has found, and what it has not covered. Its `Display` form is the report.
///
/// The report never shows the data of a Secret, or a value that is new in each run.
#[derive(Default)]
pub struct Exploration {
    pub(super) operator: String,
    pub(super) test: Option<String>,
    pub(super) took: Duration,
    /// How many plans of each kind have been run.
    pub(super) tried: BTreeMap<Fault, usize>,
    /// How many generated edits have been tried.
    pub(super) edits: usize,
    pub(super) failures: Vec<Failure>,
    /// The reasons why the exploration cannot pass, although it may have found nothing.
    pub(super) gaps: Vec<String>,
    /// What has not been covered for a reason that is no fault of the exploration.
    pub(super) not_covered: Vec<String>,
    /// The fields that differ between clean runs, and so were not compared.
    pub(super) masked: Vec<String>,
}

/// One distinct failure, as the smallest plan that leads to it has shown it.
pub(super) struct Failure {
    pub(super) plan: Plan,
    pub(super) finding: Finding,
    pub(super) run: Recording,
    /// The edit that was added to the scenario, if there was one.
    pub(super) generated: Option<Generated>,
    /// How many other plans have led to the same failure.
    pub(super) others: usize,
    /// Whether some further run of the plan has passed.
    pub(super) is_intermittent: bool,
}

/// An edit that has been drawn from the schema, as the report names it.
#[derive(Clone)]
pub(super) struct Generated {
    pub(super) number: usize,
    /// The path of the field that is edited.
    pub(super) path: String,
    pub(super) text: String,
}

impl Exploration {
    /// Returns `true` if no run has failed, and no plan is left untried for lack of time.
    pub fn has_passed(&self) -> bool {
        self.failures.is_empty() && self.gaps.is_empty()
    }

    /// Returns how many plans have been run, not counting the clean runs and repeats.
    pub fn plans(&self) -> usize {
        self.tried.values().sum()
    }

    /// Returns the name of the smallest plan for each distinct failure, as
    /// [`Explorer::replay`](super::Explorer::replay) takes it.
    pub fn failed_plans(&self) -> Vec<String> {
        self.failures
            .iter()
            .map(|failure| self.name_of_failure(failure))
            .collect()
    }

    /// Returns this report if the exploration [has passed](Self::has_passed).
    ///
    /// # Errors
    ///
    /// Otherwise fails with [`ErrorKind::Testkit`], and the report as the message.
    pub fn into_result(self) -> Result<Self, Error> {
        if self.has_passed() {
            Ok(self)
        } else {
            Err(Error::new(ErrorKind::Testkit, self.to_string()))
        }
    }

    /// The operator's name is part of a plan's, so that a replay leaves a program's other
    /// explorations alone.
    pub(super) fn name_of(&self, plan: &Plan) -> String {
        format!("{}{}", self.plan_prefix(), plan.name())
    }

    pub(super) fn name_of_generated(&self, edit: &Generated) -> String {
        format!("{}edit-{}", self.plan_prefix(), edit.number)
    }

    fn name_of_failure(&self, failure: &Failure) -> String {
        match &failure.generated {
            Some(edit) => self.name_of_generated(edit),
            None => self.name_of(&failure.plan),
        }
    }

    /// Returns `true` if nothing has been tried, although there was time.
    pub(super) fn is_empty(&self) -> bool {
        self.tried.is_empty() && self.edits == 0 && self.gaps.is_empty()
    }

    /// Adds `part`, which is the exploration of one generated edit.
    pub(super) fn add_generated(&mut self, edit: &Generated, part: Self) {
        self.edits += 1;
        for (fault, count) in part.tried {
            *self.tried.entry(fault).or_default() += count;
        }
        let with_edit = |line| format!("Generated edit {}, of {}. {line}", edit.number, edit.path);
        self.gaps.extend(part.gaps.into_iter().map(with_edit));
        let not_covered = part.not_covered.into_iter();
        self.not_covered.extend(not_covered.map(with_edit));
        for mut failure in part.failures {
            let same = self.failures.iter_mut().find(|other| {
                let is_of_field = other
                    .generated
                    .as_ref()
                    .is_none_or(|it| it.path == edit.path);
                is_of_field && other.finding.is_same_failure(&failure.finding)
            });
            if let Some(same) = same {
                same.others += 1 + failure.others;
            } else {
                failure.generated = Some(edit.clone());
                self.failures.push(failure);
            }
        }
    }

    pub(super) fn plan_prefix(&self) -> String {
        let is_special = |c: char| !c.is_ascii_alphanumeric() && c != '-';
        format!("{}@", self.operator.replace(is_special, "_"))
    }

    fn replay_line(&self, failure: &Failure) -> String {
        let command = match &self.test {
            Some(test) => format!("cargo test -- --include-ignored --exact {test}"),
            None => std::env::args().collect::<Vec<_>>().join(" "),
        };
        format!("{REPLAY}={} {command}", self.name_of_failure(failure))
    }

    fn write_failure(
        &self,
        f: &mut fmt::Formatter<'_>,
        number: usize,
        failure: &Failure,
    ) -> fmt::Result {
        let Failure {
            plan,
            finding,
            run,
            others,
            ..
        } = failure;
        writeln!(f, "\nFailure {number}: {}", finding.summary)?;
        if let Some(Generated { text, .. }) = &failure.generated {
            writeln!(f, "  Generated edit: {text}, and that is then undone")?;
        }
        writeln!(f, "  Fault: {plan}")?;
        if *others > 0 {
            writeln!(f, "  Other plans that end in the same way: {others}")?;
        }
        if failure.is_intermittent {
            writeln!(
                f,
                "  This plan does not fail every time, so the operator has a race of its own."
            )?;
        }
        writeln!(f, "  Timeline:")?;
        for line in timeline::lines(run, finding.entries) {
            writeln!(f, "  {line}")?;
        }
        write_list(f, "  What is wrong:", &finding.details)?;
        let cause = match (&failure.generated, plan) {
            (Some(_), Plan::Clean) => causes::UNEXPECTED_VALUE,
            _ => causes::usual_cause(plan, finding.oracle),
        };
        writeln!(f, "  Usual cause: {cause}")?;
        writeln!(f, "  Replay: {}", self.replay_line(failure))
    }
}

fn write_list(f: &mut fmt::Formatter<'_>, heading: &str, lines: &[String]) -> fmt::Result {
    if !lines.is_empty() {
        writeln!(f, "{heading}")?;
    }
    for line in lines.iter().take(MAX_LINES) {
        writeln!(f, "    {line}")?;
    }
    if lines.len() > MAX_LINES {
        writeln!(f, "    and {} more", lines.len() - MAX_LINES)?;
    }
    Ok(())
}

impl fmt::Display for Exploration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.failures.len() {
            0 if self.gaps.is_empty() => "no failure".into(),
            0 => "no failure so far, but the exploration is incomplete".into(),
            1 => "1 failure".into(),
            count => format!("{count} distinct failures"),
        };
        let (operator, plans, seconds) = (&self.operator, self.plans(), self.took.as_secs_f64());
        writeln!(
            f,
            "Explored {operator} with {plans} plans in {seconds:.1} s: {verdict}."
        )?;
        for (index, failure) in self.failures.iter().enumerate() {
            self.write_failure(f, index + 1, failure)?;
        }
        write_list(f, "\nIncomplete:", &self.gaps)?;
        write_list(f, "\nNot covered:", &self.not_covered)?;
        write_list(
            f,
            "\nNot compared, because they differ between clean runs:",
            &self.masked,
        )?;
        if !self.tried.is_empty() {
            let counts = self
                .tried
                .iter()
                .map(|(fault, count)| format!("{fault:?} {count}"));
            write!(f, "\nPlans: {}.", Vec::from_iter(counts).join(", "))?;
        }
        if self.edits > 0 {
            write!(f, "\nGenerated edits: {}.", self.edits)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Exploration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
