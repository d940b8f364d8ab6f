//! Derives the plans of an exploration from its clean runs.

use std::collections::BTreeSet;

use super::{
    fault::{Owners, Plan, Stale, Strike, WriteId},
    judge::{Baseline, Names, is_finished_work},
    recording::{Actor, Effect, Recording, Rest, Write},
    scenario::Scenario,
};

/// Returns every plan, with the earliest step and the simplest fault first.
///
/// `scenario` includes the last step, which deletes the primaries.
pub(super) fn derive(baseline: &Baseline, scenario: &Scenario) -> Vec<Plan> {
    let clean = baseline.first();
    let mut plans = at_writes(baseline);
    let last = scenario.steps.len() - 1;
    let mut children = BTreeSet::new();
    for (step, rest) in clean.rests.iter().enumerate() {
        if step > 0 {
            plans.push(Plan::Merge(step - 1, step));
        }
        if step > 1 && step < last {
            plans.push(Plan::Merge(0, step));
        }
        if step == last || scenario.steps[step].may_fail {
            continue;
        }
        for label in children_at(clean, &baseline.names, rest) {
            if children.insert(label.clone()) {
                plans.push(Plan::DeleteChild(step, label));
            }
        }
        let mut primaries = rest.objects.iter().filter(|(id, _)| clean.is_primary(id));
        let Some((_, primary)) = primaries.next() else {
            continue;
        };
        plans.push(Plan::Recreate(step, None));
        plans.push(Plan::Recreate(step, Some(Stale::Live)));
        if primary.finalizer_count() > 0 {
            plans.push(Plan::Recreate(step, Some(Stale::Terminating)));
        }
        if step > 0 {
            plans.push(Plan::Rewind(step));
        }
        plans.push(Plan::Restore(step, Owners::Kept));
        plans.push(Plan::Restore(step, Owners::Dropped));
    }
    // If the operator does not recover from a mistake, it is the clean run that ends badly. Any fault
    // that happens to cure it then differs, but only the plan that skips the mistake explains why.
    let skips_mistake =
        |plan: &Plan| matches!(plan, Plan::Merge(first, _) if scenario.steps[*first].may_fail);
    plans.sort_by_key(|plan| (last_step(plan), !skips_mistake(plan), plan.fault()));
    plans
}

/// Returns the last step that must be played before the plan's fault has struck.
fn last_step(plan: &Plan) -> usize {
    match plan {
        Plan::Clean => 0,
        Plan::AtWrite(_, write) => write.step,
        Plan::DeleteChild(step, _)
        | Plan::Merge(_, step)
        | Plan::Recreate(step, _)
        | Plan::Rewind(step)
        | Plan::Restore(step, _) => *step,
    }
}

/// Returns the faults at each write that every clean run has made.
fn at_writes(baseline: &Baseline) -> Vec<Plan> {
    let clean = baseline.first();
    let others: Vec<_> = baseline.runs[1..]
        .iter()
        .map(|run| operator_writes(run, &baseline.names))
        .collect();
    let mut plans = Vec::new();
    for (id, write) in operator_writes(clean, &baseline.names) {
        let is_usual =
            |writes: &Vec<(WriteId, &Write)>| writes.iter().any(|(other, _)| *other == id);
        if !others.iter().all(is_usual) {
            continue;
        }
        let mut strikes = vec![Strike::CrashBefore, Strike::Refuse];
        // After a write with no effect, a fault finds the same state as before it.
        if !matches!(write.effect, Effect::Unchanged | Effect::Refused(_)) {
            strikes.extend([Strike::CrashAfter, Strike::LoseAnswer]);
            if clean.watched.contains(&write.id.plural) {
                strikes.push(Strike::HoldWatch);
            }
        }
        plans.extend(
            strikes
                .into_iter()
                .map(|strike| Plan::AtWrite(strike, id.clone())),
        );
    }
    plans
}

/// Returns the operator's writes in `run`, each with the name that it has in any run.
fn operator_writes<'a>(run: &'a Recording, names: &Names) -> Vec<(WriteId, &'a Write)> {
    let mut writes: Vec<(WriteId, &Write)> = Vec::new();
    for (entry, write) in run
        .writes()
        .filter(|(entry, _)| entry.actor == Actor::Operator)
    {
        let mut id = WriteId {
            step: entry.step,
            verb: write.verb,
            target: names.alias(&write.id, &run.namespace) + &write.subresource,
            repeat: 0,
        };
        while writes.iter().any(|(earlier, _)| *earlier == id) {
            id.repeat += 1;
        }
        writes.push((id, write));
    }
    writes
}

/// Returns the labels of the objects at `rest` that the operator has made, and should make again.
fn children_at(clean: &Recording, names: &Names, rest: &Rest) -> Vec<String> {
    let made = clean.created_by(Actor::Operator);
    let mut labels = Vec::new();
    for (id, object) in &rest.objects {
        if made.contains(id) && !is_finished_work(object) && !id.is_core("namespaces") {
            labels.push(names.alias(id, &clean.namespace));
        }
    }
    labels
}
