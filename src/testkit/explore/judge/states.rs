//! The oracles that look at a state in which the operator has come to rest.

use std::collections::BTreeSet;

use super::{
    super::{
        fault::Plan,
        recording::{Actor, Effect, Recording, Rest, Write},
        state::{ClusterState, json_of},
    },
    Finding, Judge, Oracle, is_secret,
    normal::{Fields, Normalizer, OUTSIDE, State, is_bookkeeping, is_retained},
};
use crate::{error::ErrorKind, object::Snapshot, telemetry::truncate};

/// A value is shown with at most this many bytes.
const MAX_VALUE_BYTES: usize = 100;

/// One way in which a state differs from a clean run's.
struct Difference {
    alias: String,
    /// The path of the field, or nothing if the whole object is missing or surplus.
    path: String,
    line: String,
}

impl Judge<'_> {
    pub(super) fn judge_rest(&self, rest: &Rest) -> Option<Finding> {
        let is_mistake = self.scenario.steps[rest.step].may_fail;
        let mut failing = rest.failing.iter();
        if let Some(failing) =
            failing.find(|failing| !is_mistake || failing.kind == Some(ErrorKind::Panic))
        {
            let alias = self
                .baseline
                .names
                .alias(&failing.primary, &self.run.namespace);
            let summary = format!("the reconcile of {alias} keeps failing");
            let finding = Finding::new(Oracle::Failing, alias, summary, rest.entries);
            return Some(finding.with(vec![self.without_run(&failing.error)]));
        }
        let normalizer = Normalizer::new(&self.baseline.names, self.run, &rest.objects);
        let state = normalizer.state(rest);
        if rest.step + 1 == self.scenario.steps.len()
            && let Some(finding) = self.left_behind(rest, &normalizer)
        {
            return Some(finding);
        }
        if let Some(finding) = self.broken_invariant(rest) {
            return Some(finding);
        }
        if is_mistake
            || self
                .baseline
                .states
                .iter()
                .any(|run| run.len() <= rest.step)
        {
            return None;
        }
        self.difference(rest, &state)
            .or_else(|| self.disagreement(rest, &state))
            .or_else(|| self.not_replaced(rest))
    }

    /// Looks for an object that outlasts a step in which every clean run replaces it. A pod that has
    /// missed its restart looks like one that has had it, so no comparison of states shows this.
    fn not_replaced(&self, rest: &Rest) -> Option<Finding> {
        if !matches!(self.plan, Plan::AtWrite(..)) {
            return None;
        }
        let before = rest.step.checked_sub(1)?;
        // These are the aliases of which no object from before the step is left after it.
        let replaced_in = |run: &Recording| -> Option<BTreeSet<String>> {
            let (old, new) = (run.rests.get(before)?, run.rests.get(rest.step)?);
            let alias = |id| self.baseline.names.alias(id, &run.namespace);
            let mut replaced: BTreeSet<String> = old.objects.keys().map(alias).collect();
            for (id, object) in &old.objects {
                let is_kept = new.objects.get(id).map(Snapshot::uid) == Some(object.uid());
                if is_kept || is_bookkeeping(object) {
                    replaced.remove(&alias(id));
                }
            }
            Some(replaced)
        };
        let clean = self.baseline.runs.iter().map(replaced_in);
        let usual = clean.reduce(|a, b| Some(&a? & &b?))??;
        let mut kept = (&usual - &replaced_in(self.run)?).into_iter();
        let alias = kept.find(|alias| !self.rules.ignores(alias, ""))?;
        let step = rest.step + 1;
        let summary = format!("{alias} is not replaced in step {step}, as it is in a clean run");
        Some(Finding::new(
            Oracle::NotReplaced,
            alias,
            summary,
            rest.entries,
        ))
    }

    fn broken_invariant(&self, rest: &Rest) -> Option<Finding> {
        let state = ClusterState {
            namespace: self.run.namespace.clone(),
            objects: rest.objects.clone(),
            outside: rest.outside.clone(),
        };
        let (name, _) = self
            .rules
            .at_rest
            .iter()
            .find(|(_, holds)| !holds(&state))?;
        let summary = format!("the invariant {name:?} does not hold at rest");
        Some(Finding::new(Oracle::Invariant, name, summary, rest.entries))
    }

    /// Looks for what has outlived the primaries, and for a primary that has outlived its deletion.
    fn left_behind(&self, rest: &Rest, normalizer: &Normalizer<'_>) -> Option<Finding> {
        let made = self.run.created_by(Actor::Operator);
        let mut left = Vec::new();
        for (id, object) in &rest.objects {
            let alias = self.baseline.names.alias(id, &self.run.namespace);
            if object.is_terminating() {
                let finalizers = &json_of(object)["metadata"]["finalizers"];
                left.insert(
                    0,
                    (
                        alias.clone(),
                        format!("{alias} is held by the finalizers {finalizers}"),
                    ),
                );
            } else if made.contains(id) && !is_retained(object) {
                left.push((alias.clone(), format!("{alias} still exists")));
            }
        }
        left.retain(|(alias, _)| !self.rules.ignores(alias, ""));
        let at_start = normalizer.flatten(&self.run.outside_at_start);
        for difference in self.field_differences(
            OUTSIDE,
            OUTSIDE,
            &normalizer.flatten(&rest.outside),
            &at_start,
            "at the start",
        ) {
            left.push((difference.alias, difference.line));
        }
        let (subject, _) = left.first()?;
        let summary = match subject.as_str() {
            OUTSIDE => {
                "state outside the cluster is left after the primaries have been deleted".into()
            }
            alias => format!("{alias} is left after the primaries have been deleted"),
        };
        let finding = Finding::new(Oracle::LeftBehind, subject, summary, rest.entries);
        Some(finding.with(left.into_iter().map(|(_, line)| line).collect()))
    }

    fn difference(&self, rest: &Rest, state: &State) -> Option<Finding> {
        let clean = &self.baseline.states[0][rest.step];
        let mut differences = Vec::new();
        // What outlives the primaries cannot show an edit that the operator was never up to see.
        let has_missed_edit = rest.step + 1 == self.scenario.steps.len()
            && matches!(self.plan, Plan::Merge(_, last) if *last == rest.step);
        for key in BTreeSet::from_iter(state.keys().chain(clean.keys())) {
            if has_missed_edit
                && let Some(kept) = clean.get(key)
                && (kept.depends_on_history || self.is_claim_of_member(&kept.alias))
            {
                continue;
            }
            let (only, line) = match (state.get(key), clean.get(key)) {
                (Some(object), Some(clean)) => {
                    let fields = self.field_differences(
                        key,
                        &object.alias,
                        &object.fields,
                        &clean.fields,
                        "in a clean run",
                    );
                    differences.extend(
                        fields.into_iter().filter(|field| {
                            !self.baseline.presence_varies(&field.alias, &field.path)
                        }),
                    );
                    continue;
                }
                (Some(only), None) => (only, format!("{key} exists, and does not in a clean run")),
                (None, Some(only)) => (only, format!("{key} is missing")),
                (None, None) => continue,
            };
            let is_explained = (only.depends_on_history || self.is_spare_claim(&only.alias))
                && self.plan.changes_history();
            if !is_explained && !self.rules.ignores(&only.alias, "") {
                let (alias, path) = (only.alias.clone(), String::new());
                differences.push(Difference { alias, path, line });
            }
        }
        // A whole object says more than the fields that mention it.
        differences.sort_by_key(|difference| !difference.path.is_empty());
        let first = differences.first()?;
        let step = rest.step + 1;
        let (oracle, summary) = match self.plan {
            Plan::Clean => (
                Oracle::Unrepeatable,
                format!("two clean runs differ in {} after step {step}", first.alias),
            ),
            _ => (
                Oracle::StateDiffers,
                format!("{} is not as in a clean run after step {step}", first.alias),
            ),
        };
        // Two bugs can show in one object, so the field is part of the subject.
        let subject = format!("{} {}", first.alias, first.path);
        let finding = Finding::new(oracle, subject, summary, rest.entries);
        Some(
            finding.with(
                differences
                    .into_iter()
                    .map(|difference| difference.line)
                    .collect(),
            ),
        )
    }

    /// Returns `true` for a StatefulSet's claim that the operator has deleted neither here nor in
    /// the clean run. Kubernetes keeps it when its member goes, so it shows only what has been.
    fn is_spare_claim(&self, alias: &str) -> bool {
        self.is_claim_of_member(alias)
            && !self.has_write(alias, Actor::Operator, Write::is_deletion)
    }

    fn is_claim_of_member(&self, alias: &str) -> bool {
        self.has_write(alias, Actor::Cluster, |write| {
            write.effect == Effect::Created
        })
    }

    /// Returns `true` if `actor` has made such a write to `alias`, in this run or in the clean one.
    fn has_write(&self, alias: &str, actor: Actor, is_such: fn(&Write) -> bool) -> bool {
        [self.run, self.baseline.first()].into_iter().any(|run| {
            run.writes().any(|(entry, write)| {
                entry.actor == actor
                    && is_such(write)
                    && self.baseline.names.alias(&write.id, &run.namespace) == alias
            })
        })
    }

    /// Compares the fields of the object `key` with those that it has `elsewhere`.
    fn field_differences(
        &self,
        key: &str,
        alias: &str,
        fields: &Fields,
        expected: &Fields,
        elsewhere: &str,
    ) -> Vec<Difference> {
        let mut differences = Vec::new();
        for path in BTreeSet::from_iter(fields.keys().chain(expected.keys())) {
            let (found, expected) = (fields.get(path), expected.get(path));
            let is_masked =
                found.is_some() && expected.is_some() && self.baseline.value_varies(alias, path);
            if found == expected || is_masked || self.rules.ignores(alias, path) {
                continue;
            }
            // A value that is new in each run may be a password, whatever its field is called.
            let is_hidden = is_secret(alias, path) || self.baseline.value_varies(alias, path);
            let show = |value: Option<&String>, hidden: &str| match value {
                None => "missing".into(),
                Some(_) if is_hidden => hidden.to_owned(),
                Some(value) => format!(
                    "{:?}",
                    truncate(self.without_secrets(value), MAX_VALUE_BYTES)
                ),
            };
            let (found, expected) = (show(found, "set"), show(expected, "set to something else"));
            differences.push(Difference {
                alias: alias.into(),
                path: path.clone(),
                line: format!("{key} {path} is {found}, and {expected} {elsewhere}"),
            });
        }
        differences
    }

    /// Looks for two fields that hold one random value in the clean runs, and two different ones here.
    fn disagreement(&self, rest: &Rest, state: &State) -> Option<Finding> {
        let copies = self.baseline.copies(rest.step);
        let is_ignored = |(key, path): &(String, String)| {
            state
                .get(key)
                .is_some_and(|object| self.rules.ignores(&object.alias, path))
        };
        let (a, b) = copies
            .iter()
            .find(|(a, b)| !self.baseline.agree(state, a, b) && !is_ignored(a) && !is_ignored(b))?;
        let summary = format!(
            "{} {} and {} {} no longer hold the same value",
            a.0, a.1, b.0, b.1
        );
        Some(Finding::new(
            Oracle::CopiesDisagree,
            &a.0,
            summary,
            rest.entries,
        ))
    }
}
