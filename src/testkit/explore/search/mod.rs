//! Runs an exploration from start to end: the clean runs, the plans, and the confirmation of failures.

mod generated;

use std::{io::Write, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use super::{
    Exploration, Explorer, Scenario,
    fault::Plan,
    judge::{Baseline, Finding, Judge, Verdict},
    plans,
    recording::{Actor, Halt, Recording},
    report::Failure,
    run,
    scenario::Action,
};
use crate::{
    error::{Error, ErrorKind},
    object::Cluster,
    testkit::{ControlPlane, Sandbox},
};

/// Clean runs start at least this far apart, so that a count of seconds differs between them.
const CLEAN_RUNS_APART: Duration = Duration::from_millis(1100);

/// How often progress is printed.
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

/// Of the plans that lead to one failure, this many are run again in search of one that repeats it.
const MAX_CANDIDATES: usize = 3;

/// How often a plan that has failed is run again.
const REPEATS: usize = 2;

struct Search<'a> {
    explorer: &'a Explorer<'a>,
    cluster: Cluster,
    /// The user's scenario, and the last step that deletes its primaries.
    scenario: Scenario,
    began: Instant,
}

pub(super) async fn search(explorer: &Explorer<'_>) -> Result<Exploration, Error> {
    let began = Instant::now();
    let own_plane;
    let plane = match explorer.plane {
        Some(plane) => plane,
        None => {
            own_plane = ControlPlane::start(&[]).await?;
            &own_plane
        }
    };
    let mut report = Exploration {
        test: explorer.test.clone(),
        ..Exploration::default()
    };
    let search = Search {
        explorer,
        cluster: prepare(explorer, plane, &mut report).await?,
        scenario: explorer.scenario.clone().then(Action::DeletePrimaries),
        began,
    };
    search.run(&mut report).await?;
    report.took = began.elapsed();
    Ok(report)
}

/// Installs what all runs share, and returns the client that they share.
async fn prepare(
    explorer: &Explorer<'_>,
    plane: &ControlPlane,
    report: &mut Exploration,
) -> Result<Cluster, Error> {
    let sandbox = Sandbox::on(plane).await?;
    let operator = run::build(&explorer.subject, sandbox.admin())?;
    report.operator.clone_from(&operator.name);
    if operator.has_webhooks() {
        report
            .not_covered
            .push("The operator's webhooks are not served.".into());
    }
    for yaml in &explorer.subject.given {
        sandbox.apply_yaml(yaml).await?;
    }
    if !operator.crds.is_empty() {
        sandbox
            .apply_yaml(&operator.without_webhooks().crds()?)
            .await?;
    }
    Ok(Cluster::new("", sandbox.admin()))
}

impl Search<'_> {
    async fn run(&self, report: &mut Exploration) -> Result<(), Error> {
        let first = spaced(self.clean_run()).await?;
        let baseline = Baseline::learn(vec![first, self.clean_run().await?]);
        if self.report_clean_failure(&baseline, report) {
            report
                .gaps
                .push("No fault was tried, because the scenario goes wrong without any.".into());
            return Ok(());
        }
        let plans = self.choose_plans(&baseline, report);
        let baseline = self.try_and_confirm(baseline, plans, report).await?;
        self.try_generated(&baseline, report).await?;
        match self.replayed(report) {
            Some(name) if report.is_empty() && name != report.name_of(&Plan::Clean) => {
                let cause = "the operator no longer makes that write, or the scenario has changed";
                let error = Error::cannot(ErrorKind::Testkit, "replay", name, cause);
                Err(error.remedy("explore again without a replay"))
            }
            _ => Ok(()),
        }
    }

    /// Adds the results of `plans` to `report`, and returns the baseline with any further clean run.
    async fn try_and_confirm(
        &self,
        mut baseline: Baseline,
        plans: Vec<Plan>,
        report: &mut Exploration,
    ) -> Result<Baseline, Error> {
        let mut failed = self.try_all(&baseline, plans, report).await?;

        // A field that takes few values may have been alike in two clean runs by chance.
        if !failed.is_empty() {
            let mut runs = baseline.runs;
            runs.push(self.clean_run().await?);
            baseline = Baseline::learn(runs);
            if self.report_clean_failure(&baseline, report) {
                failed.clear();
            }
        }
        report.masked = baseline.masked();
        self.confirm_all(&baseline, failed, report).await?;
        Ok(baseline)
    }

    /// Returns the name of the plan to replay, if that is a plan for this operator.
    fn replayed(&self, report: &Exploration) -> Option<&str> {
        let name = self.explorer.replay.as_deref()?.trim();
        name.starts_with(&report.plan_prefix()).then_some(name)
    }

    async fn play(&self, plan: &Plan, baseline: Option<&Baseline>) -> Result<Recording, Error> {
        let names = baseline.map_or_else(Arc::default, |baseline| baseline.names.clone());
        run::play(
            &self.cluster,
            &self.explorer.subject,
            &self.scenario,
            plan,
            names,
        )
        .await
    }

    async fn clean_run(&self) -> Result<Recording, Error> {
        let run = self.play(&Plan::Clean, None).await?;
        let cannot =
            |cause: String| Error::cannot(ErrorKind::Testkit, "play", "the scenario", cause);
        if let Some(Halt::Unplayable(error)) = &run.halt {
            return Err(cannot(format!("step {} fails: {error}", run.step + 1)));
        }
        let has_written = run
            .writes()
            .any(|(entry, _)| entry.actor == Actor::Operator);
        let is_troubled =
            run.halt.is_some() || run.rests.iter().any(|rest| !rest.failing.is_empty());
        if !has_written && !is_troubled {
            return Err(cannot(
                "the operator writes nothing, so there is no place for a fault".into(),
            )
            .remedy(
                "apply a primary, and let the controller watch its client's default namespace",
            ));
        }
        Ok(run)
    }

    fn verdict(&self, baseline: &Baseline, plan: &Plan, run: &Recording) -> Verdict {
        let judge = Judge {
            baseline,
            scenario: &self.scenario,
            rules: &self.explorer.rules,
            plan,
            run,
        };
        judge.verdict()
    }

    /// Returns `true`, and adds the failure to `report`, if a clean run has gone wrong.
    fn report_clean_failure(&self, baseline: &Baseline, report: &mut Exploration) -> bool {
        for run in &baseline.runs {
            if let Verdict::Failed(finding) = self.verdict(baseline, &Plan::Clean, run) {
                report
                    .failures
                    .push(Failure::new(Plan::Clean, finding, run.clone()));
                return true;
            }
        }
        false
    }

    fn choose_plans(&self, baseline: &Baseline, report: &mut Exploration) -> Vec<Plan> {
        let mut plans = plans::derive(baseline, &self.scenario);
        if let Some(name) = self.replayed(report) {
            plans.retain(|plan| report.name_of(plan) == name);
            report
                .not_covered
                .push(format!("Every plan but {name}, which is being replayed."));
        }
        for fault in &self.explorer.skipped {
            plans.retain(|plan| plan.fault() != Some(*fault));
            report
                .not_covered
                .push(format!("The fault {fault:?}, which the test skips."));
        }
        plans
    }

    /// Returns how many runs can overlap, and says in `report` why if that is only one.
    fn concurrency(&self, clean: &Recording, report: &mut Exploration) -> usize {
        let reason = if let Some(kind) = clean
            .primary_kinds
            .iter()
            .find(|kind| !kind.is_namespaced())
        {
            format!("{kind} is cluster-scoped")
        } else if let Some(id) = clean.shared_object() {
            format!(
                "each writes {}, whose name has no $NAMESPACE in it",
                id.label(&clean.namespace)
            )
        } else {
            return self.explorer.concurrency;
        };
        progress(
            &report.operator,
            &format!("runs are made one at a time, because {reason}"),
        );
        1
    }

    /// Runs each plan once, and returns those that have failed, in the order of `plans`.
    async fn try_all(
        &self,
        baseline: &Baseline,
        plans: Vec<Plan>,
        report: &mut Exploration,
    ) -> Result<Vec<(Plan, Recording)>, Error> {
        let total = plans.len();
        let attempt = |(index, plan): (usize, Plan)| async move {
            if self.began.elapsed() >= self.explorer.time_limit {
                return Ok(None);
            }
            let mut run = self.play(&plan, Some(baseline)).await?;
            if run.struck_at.is_none() || matches!(run.halt, Some(Halt::Unplayable(_))) {
                run = self.play(&plan, Some(baseline)).await?;
            }
            Ok::<_, Error>(Some((index, plan, run)))
        };
        let concurrency = self.concurrency(baseline.first(), report);
        let mut runs = stream::iter(plans.into_iter().enumerate())
            .map(attempt)
            .buffer_unordered(concurrency);

        let mut failed = Vec::new();
        let mut printed_at = Instant::now();
        while let Some(result) = runs.next().await {
            let Some((index, plan, run)) = result? else {
                continue;
            };
            report.tried.extend(
                plan.fault()
                    .map(|fault| (fault, report.tried.get(&fault).unwrap_or(&0) + 1)),
            );
            match (self.verdict(baseline, &plan, &run), &run.halt) {
                (Verdict::Failed(_), _) => failed.push((index, plan, run)),
                (Verdict::AwaitsPerson(error), _) => {
                    report.not_covered.push(format!(
                        "What follows {plan}, since the operator waits for a person: {error}"
                    ));
                }
                // A step may need what the operator makes, and so cannot be played while that is down.
                // An operator may also hold up the deletion of a primary on purpose, as in a freeze.
                (Verdict::Passed, Some(Halt::Unplayable(error)))
                    if matches!(plan, Plan::Merge(..))
                        || matches!(plan, Plan::Recreate(..)) && run.has_terminating_primary() =>
                {
                    report
                        .not_covered
                        .push(format!("The case that {plan}: {error}"));
                }
                (Verdict::Passed, Some(Halt::Unplayable(error))) => {
                    report
                        .gaps
                        .push(format!("Could not play {}: {error}", report.name_of(&plan)));
                }
                (Verdict::Passed, _) if run.struck_at.is_none() => {
                    report.not_covered.push(format!(
                        "The case of {plan}, which the operator did not reach again."
                    ));
                }
                (Verdict::Passed, _) => {}
            }
            if printed_at.elapsed() >= PROGRESS_PERIOD {
                let text = format!(
                    "{} of {total} plans run, {} failed",
                    report.plans(),
                    failed.len()
                );
                progress(&report.operator, &text);
                printed_at = Instant::now();
            }
        }
        if report.plans() < total {
            let (untried, limit) = (total - report.plans(), self.explorer.time_limit);
            report.gaps.push(format!(
                "{untried} of {total} plans were not tried within the time limit of {limit:?}."
            ));
        }
        failed.sort_by_key(|(index, ..)| *index);
        Ok(failed
            .into_iter()
            .map(|(_, plan, run)| (plan, run))
            .collect())
    }

    /// Groups the failed runs by what went wrong, and reports the smallest plan of each group that
    /// fails again.
    async fn confirm_all(
        &self,
        baseline: &Baseline,
        failed: Vec<(Plan, Recording)>,
        report: &mut Exploration,
    ) -> Result<(), Error> {
        let mut groups: Vec<Vec<Failure>> = Vec::new();
        for (plan, run) in failed {
            let Verdict::Failed(finding) = self.verdict(baseline, &plan, &run) else {
                continue;
            };
            let group = groups
                .iter_mut()
                .find(|group| group[0].finding.is_same_failure(&finding));
            let failure = Failure::new(plan, finding, run);
            match group {
                Some(group) => group.push(failure),
                None => groups.push(vec![failure]),
            }
        }
        for mut group in groups {
            // The candidate that has failed again most often, with that count.
            let mut best = (0, 0);
            for (index, candidate) in group.iter().enumerate().take(MAX_CANDIDATES) {
                let repeats = self.count_repeats(baseline, candidate).await?;
                if repeats > best.1 {
                    best = (index, repeats);
                }
                if repeats == REPEATS {
                    break;
                }
            }
            let mut failure = group.swap_remove(best.0);
            failure.others = group.len();
            failure.is_intermittent = best.1 < REPEATS;
            report.failures.push(failure);
        }
        Ok(())
    }

    async fn count_repeats(&self, baseline: &Baseline, failure: &Failure) -> Result<usize, Error> {
        let mut repeats = 0;
        for _ in 0..REPEATS {
            let run = self.play(&failure.plan, Some(baseline)).await?;
            if let Verdict::Failed(finding) = self.verdict(baseline, &failure.plan, &run) {
                repeats += usize::from(finding.is_same_failure(&failure.finding));
            }
        }
        Ok(repeats)
    }
}

impl Failure {
    fn new(plan: Plan, finding: Finding, run: Recording) -> Self {
        Self {
            plan,
            finding,
            run,
            generated: None,
            others: 0,
            is_intermittent: false,
        }
    }
}

/// Makes a clean run, and returns when the next one may start.
async fn spaced<T>(run: impl Future<Output = T>) -> T {
    let next_start = Instant::now() + CLEAN_RUNS_APART;
    let recording = run.await;
    sleep_until(next_start).await;
    recording
}

/// Writes to standard error directly, because the test harness holds back what `eprintln!` prints.
fn progress(operator: &str, text: &str) {
    _ = writeln!(std::io::stderr(), "exploring {operator}: {text}");
}
