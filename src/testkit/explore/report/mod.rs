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
    /// How many other plans have led to the same failure.
    pub(super) others: usize,
    /// Whether some further run of the plan has passed.
    pub(super) is_intermittent: bool,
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
            .map(|failure| self.name_of(&failure.plan))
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

    pub(super) fn plan_prefix(&self) -> String {
        let is_special = |c: char| !c.is_ascii_alphanumeric() && c != '-';
        format!("{}@", self.operator.replace(is_special, "_"))
    }

    fn replay_line(&self, plan: &Plan) -> String {
        let command = match &self.test {
            Some(test) => format!("cargo test -- --include-ignored --exact {test}"),
            None => std::env::args().collect::<Vec<_>>().join(" "),
        };
        format!("{REPLAY}={} {command}", self.name_of(plan))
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
        writeln!(
            f,
            "  Usual cause: {}",
            causes::usual_cause(plan, finding.oracle)
        )?;
        writeln!(f, "  Replay: {}", self.replay_line(plan))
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
        Ok(())
    }
}

impl fmt::Debug for Exploration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
