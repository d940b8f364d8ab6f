//! Tries the edits that are drawn from a CRD's schema, each as a short exploration of its own.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use serde_json::{Value, json};

use super::{
    super::{
        Exploration,
        edits::{self, Edit},
        fault::Plan,
        judge::Baseline,
        recording::{Actor, Halt},
        report::Generated,
        scenario::{Action, NAMESPACE},
        state::json_of,
    },
    Search, progress, spaced,
};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Snapshot},
};

/// The primary that is edited.
struct Edited {
    kind: Kind,
    /// The key with `$NAMESPACE` in it, so that it holds in every run.
    key: Key,
    label: String,
}

impl Search<'_> {
    /// Draws and tries the edits that the user has asked for, if any.
    pub(super) async fn try_generated(
        &self,
        baseline: &Baseline,
        report: &mut Exploration,
    ) -> Result<(), Error> {
        let Some((seed, count)) = self.explorer.generated else {
            return Ok(());
        };
        let (edited, primary) = self.primary_to_edit(baseline)?;
        let schema = self.schema_of(&edited.kind).await?;
        let namespace = &baseline.first().namespace;
        let object = json_of(primary).to_string().replace(namespace, NAMESPACE);
        let object = object.parse().unwrap_or_default();
        let is_fixed = |path: &str| self.explorer.rules.ignores(&edited.label, path);
        let edits = edits::draw(&schema, &object, seed, count, is_fixed);
        if edits.is_empty() && count > 0 {
            let gap = format!("The schema gives no edit of {}.", edited.label);
            report.gaps.push(gap);
        }
        for (index, edit) in edits.iter().enumerate() {
            let generated = Generated {
                number: index + 1,
                path: edit.path.clone(),
                text: format!("{} is patched with {}", edited.label, edit.patch),
            };
            let name = report.name_of_generated(&generated);
            if self.replayed(report).is_some_and(|other| other != name) {
                continue;
            }
            if self.began.elapsed() >= self.explorer.time_limit {
                let untried = edits.len() - index;
                report.gaps.push(format!(
                    "{untried} generated edits were not tried within the time limit."
                ));
                break;
            }
            let text = format!("generated edit {} of {}", index + 1, edits.len());
            progress(&report.operator, &text);
            let mut part = Exploration {
                operator: report.operator.clone(),
                ..Exploration::default()
            };
            self.try_edit(&edited, edit, &mut part).await?;
            report.add_generated(&generated, part);
        }
        Ok(())
    }

    /// Returns the first primary that the scenario has made and that outlives its steps.
    fn primary_to_edit<'a>(&self, baseline: &'a Baseline) -> Result<(Edited, &'a Snapshot), Error> {
        let clean = baseline.first();
        let made = clean.created_by(Actor::User);
        // The very last rest follows the deletion of the primaries.
        let rest = clean.rests.iter().nth_back(1);
        let mut objects = rest.into_iter().flat_map(|rest| &rest.objects);
        let Some((id, primary)) = objects.find(|(id, _)| clean.is_primary(id) && made.contains(id))
        else {
            return Err(cannot_generate("the scenario leaves no primary to edit"));
        };
        let in_any_run = |text: &str| text.replace(&clean.namespace, NAMESPACE);
        let namespace = id.key.namespace().map(in_any_run);
        let edited = Edited {
            kind: primary.target().kind().clone(),
            key: Key::new(namespace.as_deref(), &in_any_run(id.key.name())),
            label: id.label(&clean.namespace),
        };
        Ok((edited, primary))
    }

    async fn schema_of(&self, kind: &Kind) -> Result<Value, Error> {
        if kind.is_built_in() {
            return Err(cannot_generate(format!("{kind} has no CRD")));
        }
        let crds = Api::<CustomResourceDefinition>::all(self.cluster.client().clone());
        let name = format!("{}.{}", kind.plural(), kind.group());
        let crd = crds.get(&name).await.map_err(cannot_generate)?;
        let mut versions = crd.spec.versions.into_iter();
        let version = versions.find(|version| version.name == kind.version());
        let schema = version.and_then(|version| version.schema?.open_api_v3_schema);
        Ok(json!(schema))
    }

    /// Plays the user's steps, the edit and its undoing. The end must be as if the operator had never
    /// seen the edit. If the operator accepts the edit, its result must be as if it were made afresh.
    async fn try_edit(
        &self,
        edited: &Edited,
        edit: &Edit,
        report: &mut Exploration,
    ) -> Result<(), Error> {
        let patch =
            |patch: &Value| Action::Patch(edited.kind.clone(), edited.key.clone(), patch.clone());
        let steps = self.explorer.scenario.clone();
        let at = steps.steps.len();
        let mut search = Search {
            cluster: self.cluster.clone(),
            scenario: steps
                .then(patch(&edit.patch))
                .which_is_a_mistake()
                .then(patch(&edit.undo))
                .then(Action::DeletePrimaries),
            ..*self
        };
        let first = spaced(search.play(&Plan::Clean, None)).await?;
        if let Some(Halt::Unplayable(error)) = &first.halt {
            let step = if first.step == at {
                "it"
            } else {
                "its undoing"
            };
            let error = error.replace(&first.namespace, NAMESPACE);
            let refusal = format!("The API server refuses {step}: {error}");
            report.not_covered.push(refusal);
            return Ok(());
        }
        let mut plans = vec![Plan::Merge(at, at + 1)];
        if first.rests.get(at).is_some_and(|it| it.failing.is_empty()) {
            search.scenario.steps[at].may_fail = false;
            plans.push(Plan::Merge(0, at));
        }
        let baseline = Baseline::learn(vec![first, search.clean_run().await?]);
        if !search.report_clean_failure(&baseline, report) {
            search.try_and_confirm(baseline, plans, report).await?;
        }
        Ok(())
    }
}

fn cannot_generate(cause: impl ToString) -> Error {
    Error::cannot(ErrorKind::Testkit, "generate", "specs", cause.to_string())
}
