//! Works out what an operator's migrations can reach, and runs each as a leader task.

use std::collections::BTreeSet;

use super::super::{Operator, Settings, TaskContext};
use crate::{
    controller::Pipeline,
    error::Result,
    object::{Cluster, Kind},
    source::NamespaceChoice,
    stack::{Right, RightScope},
    webhook::{AnyConversion, Collection, Migration},
};

/// Some namespaces, or `None` for all of them.
type Reach = Option<BTreeSet<String>>;

impl Operator {
    /// Returns the RBAC permissions that the migrations need if the operator runs with `settings`.
    pub(crate) fn migration_rights(&self, settings: &Settings) -> Vec<Right> {
        let mut rights = Vec::new();
        for conversion in &self.webhooks.conversions {
            let crds = self.crds_of(&conversion.hub.kind);
            let mut subresources = crds.flat_map(|crd| &crd.spec.versions);
            let has_status = subresources.any(|version| {
                let subresources = version.subresources.as_ref();
                subresources.is_some_and(|subresources| subresources.status.is_some())
            });
            if conversion.migration_rate > 0 {
                rights.extend(self.migration(conversion, settings).rights(has_status));
            }
        }
        rights
    }

    fn migration(&self, conversion: &AnyConversion, settings: &Settings) -> Migration {
        let hub = &conversion.hub.kind;
        let is_own =
            |kind: &Kind| kind.cluster().is_none() && hub.is(kind.api_version(), kind.name());
        let primaries = self.pipelines.iter().map(Pipeline::kind);
        let in_use = primaries.filter(|kind| is_own(kind));

        let mut reaches = self.pipelines.iter().map(|it| watched(it, settings));
        let reach = match reaches.next() {
            Some(first) => reaches.fold(first, union),
            None => Some(names(settings.namespace_names())).filter(|it| !it.is_empty()),
        };

        let patched = self.granted("patch", settings);
        let mut dependents = Vec::new();
        for (kind, listed) in self.granted("list", settings) {
            if let Some((_, patched)) = patched.iter().find(|(it, _)| is_same_resource(it, &kind))
                && !is_own(&kind)
            {
                let namespaces = intersection(listed, patched.clone()).map(Vec::from_iter);
                dependents.push(Collection { kind, namespaces });
            }
        }
        Migration {
            operator: self.name.clone(),
            conversion: conversion.clone(),
            namespaces: reach.filter(|_| hub.is_namespaced()).map(Vec::from_iter),
            in_use: in_use.map(|kind| kind.api_version().into()).collect(),
            dependents,
        }
    }

    /// Returns the kinds in this cluster on whose objects the controllers may use `verb`, and where.
    fn granted(&self, verb: &str, settings: &Settings) -> Vec<(Kind, Reach)> {
        let mut granted: Vec<(Kind, Reach)> = Vec::new();
        for pipeline in &self.pipelines {
            // A controller that was built from a finished service does not tell its permissions.
            let rights = pipeline.rights().unwrap_or_default();
            for right in rights.iter().chain(&self.rights) {
                let kind = &right.kind;
                let is_plain = right.subresource.is_none() && right.names.is_none();
                let is_one_kind_here = kind.cluster().is_none() && kind.plural() != "*";
                if !is_plain || !is_one_kind_here || !right.verbs.contains(&verb) {
                    continue;
                }
                let reach = match &right.reach {
                    _ if !kind.is_namespaced() => None,
                    RightScope::All => None,
                    RightScope::Watched | RightScope::Events => watched(pipeline, settings),
                    RightScope::Named(named) => Some(named.iter().cloned().collect()),
                    RightScope::Own => Some(names(vec![self.client.default_namespace()])),
                };
                match granted
                    .iter_mut()
                    .find(|(it, _)| is_same_resource(it, kind))
                {
                    Some((_, known)) => *known = union(known.take(), reach),
                    None => granted.push((kind.clone(), reach)),
                }
            }
        }
        granted
    }
}

/// The leader task that migrates the kind of the operator's conversion number `index`.
pub(super) async fn migrate(index: usize, cx: TaskContext, operator: Operator) -> Result<()> {
    let Some(conversion) = operator.webhooks.conversions.get(index) else {
        return Ok(());
    };
    if operator.settings.dry_run {
        return Ok(());
    }
    let migration = operator.migration(conversion, &operator.settings);
    let cluster = Cluster::of_operator(&operator.name, cx.client().clone());
    let report = |progress| cx.report(progress);
    Ok(migration.run(&cluster, &report).await?)
}

/// Returns the namespaces in which the manifests grant the permissions of `pipeline`.
fn watched(pipeline: &Pipeline, settings: &Settings) -> Reach {
    let choice = match settings.named_namespaces() {
        Some(namespaces) => namespaces.choice(),
        None => pipeline.namespaces().choice(),
    };
    match choice {
        NamespaceChoice::Only(names) if !names.is_empty() => Some(names),
        _ => None,
    }
}

fn is_same_resource(one: &Kind, other: &Kind) -> bool {
    one.is(other.api_version(), other.name())
}

fn names(names: Vec<&str>) -> BTreeSet<String> {
    names.into_iter().map(Into::into).collect()
}

fn union(one: Reach, other: Reach) -> Reach {
    Some(&one? | &other?)
}

fn intersection(one: Reach, other: Reach) -> Reach {
    match (one, other) {
        (Some(one), Some(other)) => Some(&one & &other),
        (one, other) => one.or(other),
    }
}
