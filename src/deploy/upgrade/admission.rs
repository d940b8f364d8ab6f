//! Sends live objects through the new mutators and validators, as an update that changes nothing.

use std::{collections::BTreeSet, panic::AssertUnwindSafe, sync::Arc, thread};

use futures::FutureExt;
use tokio::{runtime::Handle, sync::oneshot, time::timeout};

use super::{Severity, UpgradeCheck, listing::namespaces_with, versions::Versions};
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    object::{Cluster, Kind, LabelSelector, Snapshot},
    operator::Operator,
    webhook::{AnyAdmission, Sort, Verdict},
};

/// After this many time-outs a webhook is given no more objects, so that the check ends.
const MAX_TIME_OUTS: u32 = 3;

/// Returns the kinds of which an update goes through a validator.
pub(super) fn validated_kinds(operator: &Operator) -> impl Iterator<Item = &Kind> {
    let validators = operator.webhooks.of_sort(Sort::Validator);
    validators
        .filter(|validator| validator.sees_updates())
        .map(|validator| &validator.kind)
}

/// The webhooks that an update of one kind goes through, in the API server's order.
pub(super) struct Chain<'a> {
    versions: &'a Versions<'a>,
    links: Vec<Link>,
}

struct Link {
    admission: Arc<AnyAdmission>,
    /// What the report calls the webhook.
    title: String,
    labels: LabelSelector,
    /// The namespaces that the webhook selects, or `None` if it has no selector.
    namespaces: Option<BTreeSet<String>>,
    exempt_namespaces: Vec<String>,
    time_outs: u32,
}

impl<'a> Chain<'a> {
    /// Fails if the namespaces that a webhook selects cannot be listed.
    pub(super) async fn new(
        operator: &Operator,
        cluster: &Cluster,
        versions: &'a Versions<'a>,
        report: &mut UpgradeCheck,
    ) -> Result<Self, Error> {
        let mut admissions = operator.webhooks.admissions.clone();
        admissions.retain(|admission| admission.sees_updates() && versions.covers(&admission.kind));
        admissions.sort_by_key(|admission| admission.sort == Sort::Validator);
        let mut links = Vec::new();
        for admission in admissions {
            let title = match admission.sort {
                Sort::Mutator => format!("mutator {}", admission.qualified_name()),
                Sort::Validator => format!("validator {}", admission.qualified_name()),
            };
            let (namespace_labels, labels) = admission.selectors()?;
            let mut namespaces = None;
            if !namespace_labels.selects_all() {
                namespaces = Some(namespaces_with(cluster, namespace_labels).await?);
            }
            let exempt_namespaces =
                admission.exempt_namespaces(operator.client.default_namespace());
            if !exempt_namespaces.is_empty() && admission.kind.is_namespaced() {
                let names = exempt_namespaces.join(" and ");
                let cause =
                    format!("{title} was not given the objects in {names}, which it exempts");
                report.add(Severity::Note, cause);
            }
            links.push(Link {
                admission,
                title,
                labels,
                namespaces,
                exempt_namespaces,
                time_outs: 0,
            });
        }
        Ok(Self { versions, links })
    }

    /// Reports what the webhooks say to one object. `views` holds that object at each version.
    pub(super) async fn try_views(&mut self, views: &[Snapshot], report: &mut UpgradeCheck) {
        let mut mutated: Option<Snapshot> = None;
        for link in &mut self.links {
            let kind = &link.admission.kind;
            let has_version =
                |view: &&Snapshot| view.target().kind().api_version() == kind.api_version();
            // If there is no such view, the failure to convert has been reported.
            let Some(stored) = views.iter().find(has_version) else {
                continue;
            };
            let object = match &mutated {
                Some(mutated) => self.versions.view(mutated, kind),
                None => Ok(stored.clone()),
            };
            let outcome = match object {
                Ok(object) if !link.selects(stored) && !link.selects(&object) => continue,
                Ok(object) => link.call(stored.clone(), object).await,
                Err(error) => Err(error.into()),
            };
            mutated = link.record(stored, outcome, report).or(mutated);
        }
    }
}

impl Link {
    fn selects(&self, object: &Snapshot) -> bool {
        let key = object.key();
        let is_namespace = object.target().kind().is("v1", "Namespace");
        let namespace = key.namespace().or(is_namespace.then_some(key.name()));
        let is_in_reach = namespace.is_none_or(|namespace| {
            let selected = self.namespaces.as_ref();
            selected.is_none_or(|names| names.contains(namespace))
                && !self.exempt_namespaces.iter().any(|name| name == namespace)
        });
        is_in_reach && self.labels.matches(object)
    }

    /// Calls the webhook on a thread of its own, so that even one that blocks cannot stop the check.
    async fn call(
        &mut self,
        stored: Snapshot,
        object: Snapshot,
    ) -> Result<(Verdict, Option<Snapshot>)> {
        if self.time_outs >= MAX_TIME_OUTS {
            return Err(format!("it was given up after {MAX_TIME_OUTS} time-outs").into());
        }
        let admission = self.admission.clone();
        let limit = admission.timeout();
        let (mut sender, receiver) = oneshot::channel();
        let judge = async move {
            let judging = AssertUnwindSafe(admission.judge_stored(stored, object)).catch_unwind();
            let outcome = tokio::select! {
                outcome = judging => outcome,
                () = sender.closed() => return,
            };
            _ = sender.send(outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic).into())));
        };
        let runtime = Handle::current();
        thread::Builder::new().spawn(move || runtime.block_on(judge))?;
        let Ok(outcome) = timeout(limit, receiver).await else {
            self.time_outs += 1;
            let cause = format!("it gave no answer in {limit:?}");
            return Err(Error::new(ErrorKind::Unreachable, cause).into());
        };
        outcome?
    }

    /// Reports the webhook's answer about `stored`, and returns the object if it has been changed.
    fn record(
        &self,
        stored: &Snapshot,
        outcome: Result<(Verdict, Option<Snapshot>)>,
        report: &mut UpgradeCheck,
    ) -> Option<Snapshot> {
        let title = &self.title;
        let target = stored.target();
        // A webhook's own words may quote the object.
        let is_secret = self.admission.kind.is_secret();
        let (verdict, mutated) = match outcome {
            Ok(answer) => answer,
            Err(error) => {
                let cause = format!("some objects could not be tried against {title}");
                let detail = if is_secret {
                    String::new()
                } else {
                    error_chain(&*error)
                };
                report.add_object(Severity::Incomplete, cause, target, &detail);
                return None;
            }
        };
        let detail = if is_secret {
            AnyAdmission::denied_fields(&verdict).join(", ")
        } else if verdict.is_allowed() {
            String::new()
        } else {
            verdict.to_string()
        };
        if self.admission.has_match_conditions() && (!verdict.is_allowed() || mutated.is_some()) {
            let verb = if verdict.is_allowed() {
                "change"
            } else {
                "refuse"
            };
            let cause = format!(
                "{title} would {verb} some objects if its match conditions hold, and this check \
                 cannot evaluate those"
            );
            report.add_object(Severity::Unjudged, cause, target, &detail);
        } else if !verdict.is_allowed() {
            let cause = format!("{title} would refuse updates of some objects; correct them first");
            report.add_object(Severity::Failure, cause, target, &detail);
        }
        mutated
    }
}
