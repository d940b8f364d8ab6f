//! The oracles that look at the operator's writes, one after another.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    super::{
        fault::Plan,
        recording::{Actor, Deed, Effect, Recording, Write},
        state::{ClusterState, Id, Objects},
    },
    Finding, Judge, Oracle, is_secret,
    normal::{Normalizer, is_bookkeeping},
};

impl Judge<'_> {
    /// Returns the finding about the earliest write, if there is any.
    pub(super) fn judge_writes(&self) -> Option<Finding> {
        let findings = [
            self.extra(Oracle::ExtraCreation, "creates", |write| {
                write.effect == Effect::Created
            }),
            self.extra(Oracle::ExtraDeletion, "deletes", Write::is_deletion),
            self.loss(),
            self.changed_password(),
            self.invariant_broken_by_write(),
        ];
        findings
            .into_iter()
            .flatten()
            .min_by_key(|finding| finding.entries)
    }

    /// Returns the operator's writes in `run`, each with its step and the number of entries up to it.
    /// The writes of lapstrake's own bookkeeping, and to objects that the user ignores, are left out.
    fn operator_writes<'a>(&self, run: &'a Recording) -> Vec<(usize, usize, String, &'a Write)> {
        let bookkeeping: BTreeSet<Id> = run
            .all_seen()
            .filter(|object| is_bookkeeping(object))
            .map(Id::of)
            .collect();
        let mut writes = Vec::new();
        for (index, entry) in run.entries.iter().enumerate() {
            if let (Actor::Operator, Deed::Write(write)) = (entry.actor, &entry.deed) {
                let alias = self.baseline.names.alias(&write.id, &run.namespace);
                if !bookkeeping.contains(&write.id) && !self.rules.ignores(&alias, "") {
                    writes.push((entry.step, index + 1, alias, write));
                }
            }
        }
        writes
    }

    /// Looks for an object to which the operator `does` something more often than in any clean run.
    fn extra(&self, oracle: Oracle, does: &str, is_counted: fn(&Write) -> bool) -> Option<Finding> {
        if !matches!(self.plan, Plan::AtWrite(..)) {
            return None;
        }
        let clean_runs: Vec<_> = self
            .baseline
            .runs
            .iter()
            .map(|run| self.operator_writes(run))
            .collect();
        let mut counts = BTreeMap::<String, usize>::new();
        for (step, entries, alias, write) in self.operator_writes(self.run) {
            if !is_counted(write) {
                continue;
            }
            let count_in = |writes: &Vec<(usize, usize, String, &Write)>| {
                let so_far = writes.iter().filter(|(its_step, ..)| *its_step <= step);
                so_far
                    .filter(|(_, _, other, write)| *other == alias && is_counted(write))
                    .count()
            };
            let usual = clean_runs.iter().map(count_in).max().unwrap_or(0);
            let count = counts.entry(alias.clone()).or_default();
            *count += 1;
            if *count > usual {
                let summary = format!(
                    "the operator {does} {alias} {}, and {} in a clean run",
                    times(*count),
                    times(usual)
                );
                return Some(Finding::new(oracle, alias, summary, entries));
            }
        }
        None
    }

    /// Looks for a deletion that nothing but the fault has caused.
    ///
    /// An operator that sees an earlier spec rightly goes back to it, and one that is restored may make
    /// things anew. Even then it must keep the objects whose data cannot be made again.
    fn loss(&self) -> Option<Finding> {
        let holds_data = |id: &Id| id.is_core("persistentvolumeclaims") || id.is_core("secrets");
        let (at_step, is_lost): (usize, &dyn Fn(&Id) -> bool) = match self.plan {
            Plan::Recreate(step, Some(_))
                if self
                    .run
                    .rests
                    .iter()
                    .filter(|rest| rest.step == *step)
                    .count()
                    > 1 =>
            {
                (*step, &|_| true)
            }
            Plan::Rewind(step) | Plan::Restore(step, _) => (*step, &holds_data),
            _ => return None,
        };
        // What was made only for an earlier spec has to go again when the cache catches up.
        let mut rests = self.run.rests.iter();
        let before = rests.rfind(|rest| !self.has_struck_by(rest.entries))?;
        let mut writes = self.operator_writes(self.run).into_iter();
        let (_, entries, alias, _) = writes.find(|(step, entries, _, write)| {
            *step == at_step
                && self.has_struck_by(*entries)
                && write.is_deletion()
                && is_lost(&write.id)
                && before.objects.contains_key(&write.id)
        })?;
        let summary = format!("the operator deletes {alias}, which is still wanted");
        Some(Finding::new(Oracle::ExtraDeletion, alias, summary, entries))
    }

    /// Looks for a random secret that the operator replaces in an object that already has one.
    fn changed_password(&self) -> Option<Finding> {
        let normalizer = Normalizer::new(&self.baseline.names, self.run, &self.run.latest);
        let mut known = BTreeMap::<(&Id, String), BTreeSet<String>>::new();
        for (_, entries, alias, write) in self.operator_writes(self.run) {
            if write.effect == Effect::Created {
                known.retain(|(id, _), _| **id != write.id);
            }
            let Some(object) = &write.object else {
                continue;
            };
            for (path, value) in normalizer.fields_of(object) {
                if !is_secret(&alias, &path) || self.rules.ignores(&alias, &path) {
                    continue;
                }
                let random = self.baseline.random_words(&alias, &path, &value);
                let earlier = known.insert((&write.id, path.clone()), random.clone());
                if earlier.is_some_and(|earlier| !earlier.is_subset(&random)) {
                    let summary =
                        format!("the operator replaces the random value of {alias} {path}");
                    return Some(Finding::new(
                        Oracle::PasswordChanged,
                        alias,
                        summary,
                        entries,
                    ));
                }
            }
        }
        None
    }

    fn invariant_broken_by_write(&self) -> Option<Finding> {
        if self.rules.always.is_empty() {
            return None;
        }
        let mut state = ClusterState {
            namespace: self.run.namespace.clone(),
            objects: Objects::new(),
            outside: self.run.outside_at_start.clone(),
        };
        for (index, entry) in self.run.entries.iter().enumerate() {
            if let Some(rest) = self.run.rests.iter().find(|rest| rest.entries == index) {
                state.objects = rest.objects.clone();
                state.outside = rest.outside.clone();
            }
            let Deed::Write(write) = &entry.deed else {
                continue;
            };
            let mut holding = self.rules.always.clone();
            holding.retain(|(_, holds)| entry.actor == Actor::Operator && holds(&state));
            write.apply_to(&mut state.objects);
            if let Some((name, _)) = holding.iter().find(|(_, holds)| !holds(&state)) {
                let summary = format!("a write breaks the invariant {name:?}");
                return Some(Finding::new(Oracle::Invariant, name, summary, index + 1));
            }
        }
        None
    }
}

fn times(count: usize) -> String {
    match count {
        0 => "never".into(),
        1 => "once".into(),
        2 => "twice".into(),
        _ => format!("{count} times"),
    }
}
